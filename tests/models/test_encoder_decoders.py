import numpy as np
import pytest

from benchmarks.backend import all_logits
from tests.support.encoder_decoders import ENCODER_DECODERS, encode, expected_logits, save_encoder_decoder
from tests.support.engines import open_backend


@pytest.mark.parametrize("name", ENCODER_DECODERS)
def test_every_family_and_option(tmp_path, name):
    oracle = save_encoder_decoder(tmp_path, name)
    ids, dec = (
        np.random.default_rng(0).integers(0, 211, 600).tolist(),
        np.random.default_rng(1).integers(0, 211, 150).tolist(),
    )
    with open_backend(tmp_path, activations="float32") as backend:
        for n in 600, 37:
            found = all_logits(backend, dec, **encode(backend, ids[:n], 20))
            assert np.abs(found - expected_logits(oracle, ids[:n], dec)).max() < 3e-4
