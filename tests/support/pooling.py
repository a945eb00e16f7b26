"""Running models that have a pooling head on either back end."""

from contextlib import nullcontext

import numpy as np

from forebay.backends.protocol import Chunk, PoolingParams
from forebay.backends.torch.devices import Device
from tests.support.devices import open_torch
from tests.support.engines import open_backend

TOLERANCES = {"cpu": 1e-4, "torch": 6e-3}
"""In float32 only the order of sums differs. The PyTorch back end has 16 bits, and states of about 3 round by 1e-3."""


def opened(kind, folder):
    if kind == "cpu":
        return open_backend(folder, dtype="float32", activations="float32")
    return nullcontext(open_torch(folder, Device(), dtype="float16"))


def texts(*lengths):
    """Returns random ids without RoBERTa's padding token, which has no position of its own in transformers."""
    return [np.random.default_rng(length).integers(5, 211, length).tolist() for length in lengths]


def vectors(backend, sequences, **pooling):
    """Returns the sequences' vectors, from one step."""
    chunks = []
    taken = 0
    for ids in sequences:
        pages = range(taken, taken + -(-len(ids) // backend.page_tokens))
        taken = pages.stop
        chunks.append(Chunk(ids, 0, len(ids), [pages], pooling=PoolingParams(**pooling)))
    outcomes = backend.submit(chunks)()
    assert all(outcome.finite for outcome in outcomes)
    return np.array([np.frombuffer(outcome.vector, np.float32) for outcome in outcomes])
