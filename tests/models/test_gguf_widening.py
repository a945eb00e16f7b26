"""The rarer GGUF types, which are widened as they load, and the scales that NVFP4 files keep apart."""

import tracemalloc

import gguf
import numpy as np
import pytest

from benchmarks.backend import divergence
from forebay.backends.cpu.packing import STRIP, STRIP_COPIES
from forebay.cli import planner
from forebay.config.catalog import ModelSpec
from forebay.config.options import Options
from forebay.models.hub import locate
from forebay.models.model import tensors
from forebay.models.registry import read_model
from forebay.models.weights.formats import dequantize
from forebay.models.weights.gguf.weights import GgufWeights
from forebay.models.weights.gguf.widening import WIDENED, WidenedType
from tests.support.checkpoints import save_random
from tests.support.gguf_files import Kind, logits, write_gguf

pytestmark = pytest.mark.usefixtures("describing_in_process")
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8, "num_hidden_layers": 1}
ROUNDING_ONLY = "TQ1_0", "TQ2_0", "IQ1_S", "IQ3_S"
"""These types' values lie on an even grid, so only their factors are rounded."""


def random_records(name, count):
    """Returns random records whose scales are like those of a model."""
    kind = Kind[name]
    data = np.random.default_rng(0).integers(256, size=(20 * count, gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
    if name == "TQ2_0":
        return gguf.quantize(np.random.default_rng(0).normal(size=(count, 256)).astype(np.float32), kind)
    with np.errstate(all="ignore"):
        largest = abs(gguf.dequantize(data, kind)).max(axis=1)
    return data[(largest > 0.01) & (largest < 10)][:count]


@pytest.mark.parametrize("name", WIDENED)
def test_widening_adds_little_to_a_types_own_error(name):
    """No code of b bits has a root mean square error below 2**-b. A quarter of that adds 6% to its square."""
    data = random_records(name, 200)
    kind = WidenedType(name)
    expected = gguf.dequantize(data, Kind[name])
    errors = np.linalg.norm(dequantize(kind.decode(data), kind.format) - expected, axis=1)
    bits = 8 * kind.size / kind.weights
    assert len(data) == 200
    error = np.sqrt(np.mean((errors / np.linalg.norm(expected, axis=1)) ** 2))
    assert error < (0.02 if name in ROUNDING_ONLY else 2**-bits / 4)


def test_widening_a_strip_stays_within_the_planned_copies():
    data = np.resize(random_records("IQ2_XS", 50), (STRIP // 256, 74))
    kind = WidenedType("IQ2_XS")
    tracemalloc.start()
    kind.decode(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < STRIP * STRIP_COPIES / 2


def test_a_file_with_rarer_types_runs_and_its_plan_says_what_they_take(tmp_path, capsys):
    kinds = {"ffn_up": Kind.IQ3_S, "ffn_down": Kind.IQ3_S, "attn_q": Kind.TQ2_0, "ffn_gate": Kind.Q4_K}
    model = save_random(tmp_path, dtype="float32", **WIDE)
    path = write_gguf(tmp_path / "model.gguf", model, lambda name: kinds.get(name.split(".")[-2], Kind.Q8_0))
    assert divergence(*logits(path, model)) < 1e-3
    planner.run([ModelSpec("model", str(path), Options())], Options(), grpc=False)
    # There are 2 * 256**2 weights of IQ3_S, at 3.44 bits and then 5, and 256**2 of TQ2_0, at 2.06 and then 3.13.
    expected = "2 of IQ3_S to 4 bits, 1 of TQ2_0 to 2 bits. They take 0.10 MiB in memory, and 0.07 MiB in the file."
    assert expected in capsys.readouterr().out


def test_each_expert_of_an_nvfp4_tensor_has_its_own_overall_scale(tmp_path):
    model = save_random(tmp_path, "mixtral", "float32", num_local_experts=2, **WIDE)
    data = np.random.default_rng(0).integers(32, 127, size=(2, 256, 4 * 36), dtype=np.uint8)
    scales = np.float32([3e-4, 1e-3])
    name = "blk.0.ffn_down_exps"
    more = {f"{name}.weight": (data, Kind.NVFP4), f"{name}.scale": scales, f"{name}.input_scale": scales}
    folder = locate(str(write_gguf(tmp_path / "model.gguf", model, more=more)), None)
    needed = tensors(read_model(folder))
    source = GgufWeights(folder, needed)
    [down] = [weight for weight in needed if "w2" in weight.name]
    found = [dequantize(source.read(down.of_expert(index))[:], source.format_of(down)) for index in range(2)]
    np.testing.assert_allclose(found, gguf.dequantize(data, Kind.NVFP4) * scales[:, None, None], rtol=1e-3)
