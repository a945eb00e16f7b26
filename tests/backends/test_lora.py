"""LoRA adapters on both back ends: against peft, and bit for bit against themselves."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
import psutil
import pytest

from benchmarks.backend import all_logits, divergence, page_tables
from forebay.backends.protocol import Chunk, SampleRow, SamplingParams
from forebay.backends.torch import sizes
from forebay.backends.torch.devices import Device
from forebay.models.adapters.lora_layout import layout
from forebay.models.hub import locate
from forebay.models.registry import read_model
from tests.support.checkpoints import GEMMA, GRANITE, save_random
from tests.support.devices import GPU, ON_GPU, Stream, open_torch, triton_device
from tests.support.engines import open_backend
from tests.support.gguf_files import write_gguf
from tests.support.loras import add_lora, peft_logits, save_lora

IDS = np.random.default_rng(0).integers(0, 211, 200).tolist()
PATTERNS = {
    "rank_pattern": {r"layers\.1\..*_proj": 19, "v_proj": 1, "^model.layers.0.mlp.up_proj": 7, "proj": 9},
    "alpha_pattern": {"[qk]_proj": 11, "k_proj": 1, r"0\.mlp\.down_proj": -2.5},
}
CASES = {
    "llama-patterns": ("llama", {"attention_bias": True, "mlp_bias": True}, PATTERNS | {"use_rslora": True}),
    "llama": ("llama", {"head_dim": 32}, {"target_modules": ["q_proj", "v_proj", "up_proj"], "dtype": "bfloat16"}),
    "granite": (
        "granite",
        GRANITE,
        {"target_modules": ["o_proj", "down_proj"], "layers_to_transform": 1, "dtype": "float16"},
    ),
    "gemma2": ("gemma2", GEMMA | {"final_logit_softcapping": 4.0}, {"r": 32, "lora_alpha": 16}),
    "phi3": ("phi3", {}, {"rank_pattern": {"gate_up_proj": 5}}),
    "gpt2": ("gpt2", {}, {"fan_in_fan_out": True}),
    "neox": ("gpt_neox", {}, {}),
    "bigcode": ("gpt_bigcode", {}, {"target_modules": ["c_attn"]}),
}


def torch_logits(backend, ids, lora):
    backend.submit([Chunk([*ids, 0], 0, len(ids), page_tables(backend, len(ids)), scored=range(len(ids)), lora=lora)])()
    return backend.buffers.logits[: len(ids)].cpu().numpy().copy()


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    family, config, options = CASES[request.param]
    base = tmp_path_factory.mktemp("base")
    save_random(base, family, "float16", **config)
    return base, save_lora(base, base / "lora", **options), peft_logits(base, base / "lora", IDS[:60])


def test_the_cpu_matches_peft(case):
    base, lora, expected = case
    with open_backend(base, lora_rank=32, dtype="float32") as backend:
        add_lora(backend, 0, base, lora)
        found, without = (all_logits(backend, IDS[:60], lora=id) for id in (0, None))
    np.testing.assert_allclose(found, expected, atol=0.02)  # Float16 moves each weight of an adapter by 3e-4 of it.
    assert divergence(expected, found) < 1e-3 * divergence(expected, without)


def check_torch(case, device, length):
    base, lora, expected = case
    backend = open_torch(base, device, lora_rank=32)
    add_lora(backend, 0, base, lora)
    found, without = (torch_logits(backend, IDS[:length], id) for id in (0, None))
    assert divergence(expected[:length], found) < 1e-3 * divergence(expected[:length], without)


def test_the_plain_kernels_match_peft(case):
    check_torch(case, Device(), 60)


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES if ON_GPU else ["llama-patterns"], indirect=True)
def test_the_triton_kernels_match_peft(case):
    check_torch(case, triton_device(), 60 if ON_GPU else 2)


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    """Keys fill whole panels and the MLP does not, and quantizing gives queries another format than keys."""
    base = tmp_path_factory.mktemp("base")
    save_random(base, head_dim=16)
    options = [
        PATTERNS,
        {"target_modules": ["k_proj", "gate_proj"]},
        {"layers_to_transform": 1, "target_modules": ["o_proj"]},
    ]
    return base, [save_lora(base, base / str(id), id, **each) for id, each in enumerate(options)]


def test_quantized_weights_take_adapters(three):
    base, (lora, *_) = three
    with open_backend(base, lora_rank=19, quantize="int4") as backend:
        add_lora(backend, 0, base, lora)
        found, without = (all_logits(backend, IDS[:60], lora=id) for id in (0, None))
    expected = peft_logits(base, lora, IDS[:60])
    assert divergence(expected, found) < 0.2 * divergence(expected, without)


def test_gguf_weights_take_adapters(tmp_path, monkeypatch):
    """The file has the rows of queries and keys in another order than the adapter."""
    monkeypatch.setattr("forebay.models.weights.gguf.folder.cache_folder", lambda: tmp_path / "cache")
    path = tmp_path / "model.gguf"
    write_gguf(path, save_random(tmp_path, dtype="float32"))
    lora = save_lora(tmp_path, tmp_path / "lora")
    with open_backend(path, lora_rank=4) as backend:
        add_lora(backend, 0, locate(str(path), None), lora)
        np.testing.assert_allclose(
            all_logits(backend, IDS[:60], lora=0), peft_logits(tmp_path, lora, IDS[:60]), atol=0.02
        )


@pytest.fixture(params=["16 bits", "4 bits", "stream", GPU])
def opened(request, three, monkeypatch, few_graphs):
    if "bits" in request.param:
        return partial(open_backend, three[0], **{"quantize": "int4"} if request.param == "4 bits" else {})
    monkeypatch.setattr(sizes, "BOUNCE_BYTES", 5000)
    kind = Stream if request.param == "stream" else triton_device
    return lambda **options: nullcontext(open_torch(three[0], kind(), batch_invariant=True, **options))


def whole(index, lora):
    length = (70, 1, 13, 33, 2, 17)[index]
    samples = [SampleRow(SamplingParams(seed=index), 0, top=2)]
    pages = range(3 * index, 3 * index + 3)
    return Chunk(IDS[index:], 0, length, [pages], samples, range(length - 1), lora=lora)


def in_random_steps(backend, chunks, rng):
    done = [0] * len(chunks)
    results = [(b"", [])] * len(chunks)
    while left := [index for index in rng.permutation(len(chunks)) if done[index] < chunks[index].end]:
        step = []
        for index in left:
            chunk = chunks[index]
            start = done[index]
            end = min(chunk.end, start + int(rng.choice([1, 5, 60])))
            done[index] = end
            samples = chunk.samples if end == chunk.end else []
            scored = range(start, min(end, chunk.end - 1))
            step.append(replace(chunk, start=start, end=end, scored=scored, samples=samples))
        for index, output in zip(left, backend.submit(step)(), strict=True):
            results[index] = results[index][0] + output.scores, output.sampled
    return results


def alone(backend, chunk):
    [output] = backend.submit([chunk])()
    assert output.finite and None not in output.sampled
    return output.scores, output.sampled


def test_a_rows_bits_depend_on_its_own_adapter_alone(opened, three):
    base, loras = three
    rng = np.random.default_rng(0)
    chunks = [whole(index, lora) for index, lora in enumerate([0, 1, None, 2, 0, 1])]
    with opened() as off:
        bare = [alone(off, replace(chunk, lora=None)) for chunk in chunks]
    for threads in (1, 2):
        with opened(lora_rank=19, threads=threads) as backend:
            for id, lora in enumerate(loras):
                add_lora(backend, id, base, lora)
            if threads == 1:
                expected = [alone(backend, chunk) for chunk in chunks]
            assert in_random_steps(backend, chunks, rng) == expected
    assert [own == other for own, other in zip(expected, bare, strict=True)] == [c.lora is None for c in chunks]


def test_adapters_come_and_go_beside_a_step_in_flight(opened, three):
    base, loras = three
    rng = np.random.default_rng(1)
    with opened(lora_rank=19) as backend:
        for id, lora in enumerate(loras):
            add_lora(backend, id, base, lora)
        live = {id: id for id in range(3)}
        expected = [alone(backend, whole(2, id)) for id in live]
        for id in range(3, 12):
            kinds = list(live.values())
            collect = backend.submit([replace(whole(2, each), tables=[[i]]) for i, each in enumerate(live)])
            dropped = list(live)[rng.integers(3)]
            backend.drop_lora(dropped)
            live[id] = int(rng.integers(3))
            add_lora(backend, id, base, loras[live[id]])
            del live[dropped]
            assert [(output.scores, output.sampled) for output in collect()] == [expected[kind] for kind in kinds]


@pytest.mark.parametrize("device", [None, Device])
def test_dropping_hands_memory_back(three, device):
    base = three[0]
    weights = read_model(three[0]).adaptable_weights
    ranks = [8000] * len(weights)
    size = layout(weights, ranks).size
    options = {"lora_rank": 8000, "lora_bytes": size}
    with (
        nullcontext(open_torch(base, device(), **options)) if device else open_backend(base, lora_rank=8000) as backend
    ):
        backend.add_lora(0, ranks)
        backend.fill_lora(0, 0, bytes(size))
        before = psutil.Process().memory_info().rss
        backend.drop_lora(0)
        assert before - psutil.Process().memory_info().rss > 0.8 * size > 20 << 20
