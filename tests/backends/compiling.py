"""`python -m tests.backends.compiling 90` loads and drives models as a GPU would, but compiles in place of launching.

Tensors have shapes and no memory. It prints a line of JSON for each variant of a kernel that was asked for. Compiling
every variant would take minutes, so one is compiled only if it has a trait that no earlier one had.
"""

import gc
import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.backend import with_state
from benchmarks.gpu.shapes import SHAPES, Random
from forebay.backends.loading import BackendConfig, ModelFiles
from forebay.backends.protocol import Chunk, EncoderChunk, SampleRow, SamplingParams, ViewChunk
from forebay.backends.torch import kernels
from forebay.backends.torch.devices import Device
from forebay.backends.torch.loader import FULL_SAMPLE, TorchLoader
from forebay.backends.torch.packed import PackedMatrix
from forebay.backends.torch.sizes import PAGE
from forebay.backends.torch.staging import Staging
from forebay.config.options import Placement
from forebay.memory.gpu import Card
from forebay.models.registry import all_families, build_model
from forebay.models.weights.formats import (
    FLOAT16,
    FP8,
    IQ4,
    MXFP4,
    Q2_HALVES,
    Q6_HALVES,
)
from tests.support.blocks import Coded

GPT2 = {"model_type": "gpt2", "n_embd": 768, "n_head": 12, "n_layer": 2, "vocab_size": 50_257, "n_positions": 1024}
CAPPED = SHAPES["Qwen3-0.6B"] | {"model_type": "gemma2", "hidden_activation": "relu", "sliding_window": 99}
BERT = {
    "model_type": "bert",
    "vocab_size": 30_522,
    "hidden_size": 384,
    "num_attention_heads": 12,
    "intermediate_size": 1536,
}
NARROW = {"vocab_size": 1023, "hidden_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 2}
NARROW |= {"intermediate_size": 1024, "max_position_embeddings": 8192}
WIDE_HEADS = NARROW | {
    "model_type": "gemma4_text",
    "vocab_size_per_layer_input": 1024,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
}
SINKS = NARROW | {"model_type": "gpt_oss", "num_local_experts": 32}
DELTA_NET = NARROW | {
    "model_type": "qwen3_5_moe_text",
    "num_experts": 64,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "full_attention_interval": 2,
}
MAMBA = NARROW | {
    "model_type": "granitemoehybrid",
    "num_local_experts": 0,
    "mamba_n_heads": 32,
    "mamba_d_state": 128,
    "layer_types": ["mamba", "attention"],
}
ALIBI = {"model_type": "bloom", "hidden_size": 768, "n_head": 12, "vocab_size": 50_257}
T5 = {"model_type": "t5", "vocab_size": 1023, "d_model": 1024, "num_layers": 2, "feed_forward_proj": "gated-gelu"}
QWEN_TOWER = {"model_type": "qwen3_5_moe", "vision_config": {"depth": 1}}
GEMMA_TOWER = {"model_type": "gemma4", "vision_config": {"num_hidden_layers": 1, "use_clipped_linears": True}}
"""Their heads have the real sizes, 72 and 64."""


class Case(NamedTuple):
    config: dict
    dtype: str
    invariant: bool = False
    lora_rank: int = 0
    formats: dict | None = None
    """The weights whose names hold one of these keys are quantized."""
    tower: dict | None = None

    def build(self):
        text = self.config | {"num_hidden_layers": 2}
        model = build_model(text)
        if not self.tower:
            return model
        fields = self.tower | {"text_config": text, "max_view_tokens": 70, "pixel_scaling": ((1, 1, 1), (0, 0, 0))}
        return all_families()[self.tower["model_type"]].with_tower(model, fields)


MODELS = {
    80: [
        Case(MAMBA, "bfloat16", formats={"embed": FP8, "v_proj": replace(Q6_HALVES, reordered=True)}),
        Case(GPT2, "float16", invariant=True, lora_rank=512),
        Case(ALIBI, "float16", invariant=True),
        Case(WIDE_HEADS, "bfloat16", invariant=True, tower=GEMMA_TOWER),
        Case(SINKS, "bfloat16", formats={".experts": MXFP4}),
    ],
    90: [
        Case(CAPPED, "bfloat16", lora_rank=64),
        Case(T5, "float16"),
        Case(BERT, "float16", invariant=True),
        Case(
            DELTA_NET,
            "bfloat16",
            formats={
                "embed_tokens": Q2_HALVES,
                ".experts": IQ4,
                "v_proj": replace(IQ4, reordered=True),
                "linear_fc2": IQ4,
            },
            tower=QWEN_TOWER,
        ),
    ],
}
"""Each target gets every kernel, and each option one target: the largest tiles go where shared memory is scarcest."""


class Unread(Random):
    def __init__(self, formats):
        super().__init__()
        self._formats = formats or {}

    def format_of(self, tensor):
        chosen = [format for part, format in self._formats.items() if part in tensor.name]
        return chosen[0] if chosen and len(tensor.shape) == 2 else self.format

    def read(self, tensor):
        format = self.format_of(tensor)
        return coded_row(format, tensor.shape[1]) if format.scales else np.empty(tensor.shape, FLOAT16.dtype)


@cache
def coded_row(format, inputs):
    return Coded(format, np.random.default_rng(0), 1, inputs)


class Hollow(Device):
    card = Card("Stand-in", 80 << 30, 80 << 30)
    kernels = kernels

    def pool(self, size):
        return torch.empty(size, dtype=torch.uint8, device="meta"), lambda _: None

    def empty_cache(self):
        pass

    def capture(self, works):
        for _, work in works:
            work()
        return [lambda: None] * len(works)


def traffic(backend):
    rng = np.random.default_rng(0)
    tables = [range(16)] * len(backend.cache_groups)
    for counts in ([1], [3] * 5, [513], [16, 1, 1000], [1024] * 4, [4] * 129, [1] * 256):
        if not backend.costs.causal:
            backend.submit([Chunk([0] * 512, 0, min(n, 512), tables) for n in counts])()
            continue
        settings = [
            (rng.choice([SamplingParams(), FULL_SAMPLE.params]), rng.choice([None, 0, 1, 7]), rng.integers(3))
            for _ in counts
        ]
        samples = [SampleRow(params, 1, top=top, allowed=b"mask" * words) for params, top, words in settings]
        chunks = [Chunk([0] * 1024, 0, n, tables, [d], range(n // 9)) for n, d in zip(counts, samples, strict=True)]
        if passes := backend.costs.encoder_passes:
            backend.encode([EncoderChunk([0] * n, range(-(-n // PAGE)), 1, passes) for n in counts])
            chunks = [replace(chunk, encoder_table=range(16), encoder_length=1000) for chunk in chunks]
        backend.submit([with_state(backend, chunk) for chunk in chunks])()


def image_traffic(backend):
    vision = backend.shape.vision
    for rows, columns in (1, 1), (1, 5), (3, 7), (7, 10):
        size = rows * vision.patch * vision.merge, columns * vision.patch * vision.merge
        table = range(-(-vision.patches(size) // PAGE))
        for start, end in (0, 1), (1, vision.tiles(size)), (0, vision.tiles(size)):
            backend.encode_views([ViewChunk(size, table, start, end, bytes(3 * size[0] * size[1]))])
            backend.submit([])()


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    loops = re.findall(r"(?s)scf\.for.*?scf\.yield", kernel.asm["ttgir"])
    return {
        "target": re.search(r"\.target sm_(\d+)", kernel.asm["ptx"])[1],
        "shared": kernel.metadata.shared,
        "stages": kernel.metadata.num_stages,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilt": int(re.search(r"STACK:(\d+)", usage)[1]),
        "matrix_units": "mma" in kernel.asm["ptx"],
        "prefetches": "cp.async" in kernel.asm["ptx"],
        "flushes_subnormals": bool(re.search(r"(mul|fma)\.[\w.]*ftz", kernel.asm["ptx"])),
        "stalls": re.findall(r"tt\.load|ttg\.local_alloc", loops[-1]) if loops else [],
    }


def traits_of(name, types, fixed):
    """A trait is an argument's type or constant value. The product has so many that only these count."""
    if name == "_product":
        kind = "dense" if "counts" in fixed else "grouped"
        return {(name, each) for each in (fixed["FORMAT"], (fixed["ROWS"], fixed["OUTPUTS"]), kind)}
    return {(name, *each) for each in (types | fixed).items()}


def main(capability):
    gc.disable()  # This process is short, and each collection would walk all of PyTorch.
    triton.knobs.compilation.disable_line_info = True
    target = GPUTarget("cuda", capability, 32)
    seen = set()
    late = False
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )
    sampled = set()
    run = triton.JITFunction.run
    build = triton.JITFunction._do_compile

    def build_some(self, key, signature, device, constexprs, *others):
        if (self, key) in seen:
            return None
        seen.add((self, key))
        facts = {"name": self.__name__, "late": late}
        fixed = {self.arg_names[path[0]]: value for path, value in constexprs.items()}
        traits = traits_of(self.__name__, signature, fixed)
        if traits <= sampled:
            print(json.dumps(facts))
            return None
        sampled.update(traits)
        kernel = build(self, key, signature, device, constexprs, *others)
        print(json.dumps(facts | describe(kernel)))
        return kernel

    triton.JITFunction.run = lambda self, *arguments, **options: run(self, *arguments, **options | {"warmup": True})
    triton.JITFunction._do_compile = build_some
    Staging.fetch = lambda _, tensor: torch.ones(tensor.shape, dtype=tensor.dtype).numpy()
    PackedMatrix.write = lambda *_: None
    for case in MODELS[capability]:
        model = ModelFiles(case.build(), Unread(case.formats))
        late = False
        options = Placement(dtype=case.dtype, batch_invariant=case.invariant)
        backend_config = BackendConfig(options, 1, 256, 0, lora_rank=case.lora_rank, lora_bytes=1 << 20)
        backend = TorchLoader([model], backend_config, Hollow("meta")).load().backend
        late = True
        traffic(backend)
        if case.tower:
            image_traffic(backend)


if __name__ == "__main__":
    main(int(sys.argv[1]))
