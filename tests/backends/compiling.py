"""`python -m tests.backends.compiling 90` loads and drives models as a GPU would, but compiles in place of launching.

Tensors have shapes and no memory. It prints a line of JSON for each kernel that it compiled.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.gpu.shapes import SHAPES, Random
from forebay.backends.loading import Brief, Stored
from forebay.backends.protocol import Chunk, Draw, Sampler
from forebay.backends.torch import kernels
from forebay.backends.torch.devices import Device
from forebay.backends.torch.loader import EVERYTHING, TorchLoader
from forebay.backends.torch.staging import Staging
from forebay.memory.gpu import Card
from forebay.models.formats import FLOAT16
from forebay.models.registry import build_model
from forebay.options import Placement

GPT2 = {"model_type": "gpt2", "n_embd": 768, "n_head": 12, "n_layer": 2, "vocab_size": 50_257, "n_positions": 1024}
WIDE = SHAPES["Llama-3.1-8B"] | {"model_type": "mistral", "head_dim": 256, "hidden_act": "relu", "sliding_window": 99}
MODELS = [
    (SHAPES["Llama-3.1-8B"], {"dtype": "bfloat16"}),
    (SHAPES["Qwen3-0.6B"], {"dtype": "bfloat16", "batch_invariant": True}),
    (GPT2, {"dtype": "float16"}),
    (GPT2, {"dtype": "float16", "batch_invariant": True}),
    (WIDE, {"dtype": "bfloat16"}),
]


class Unread(Random):
    def read(self, tensor):
        return np.empty(tensor.shape, FLOAT16.dtype)


class Hollow(Device):
    card, kernels = Card("Stand-in", 80 << 30, 80 << 30), kernels

    def pool(self, size):
        return torch.empty(size, dtype=torch.uint8, device="meta"), lambda _: None

    def capture(self, works):
        for _, work in works:
            work()
        return [lambda: None] * len(works)


def traffic(backend):
    rng = np.random.default_rng(0)
    for counts in ([1], [3] * 5, [513], [16, 1, 1000], [1024] * 4, [4] * 129, [1] * 256):
        draws = [Draw(rng.choice([Sampler(), EVERYTHING]), 1, top=rng.choice([None, 0, 1, 7])) for _ in counts]
        chunks = [Chunk([0] * 1024, 0, n, range(16), [d], range(n // 9)) for n, d in zip(counts, draws, strict=True)]
        backend.submit(chunks)()


def describe(kernel, late):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return {
        "name": kernel.name,
        "late": late,
        "target": re.search(r"\.target sm_(\d+)", kernel.asm["ptx"])[1],
        "shared": kernel.metadata.shared,
        "stages": kernel.metadata.num_stages,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilt": int(re.search(r"STACK:(\d+)", usage)[1]),
        "matrix_units": "mma" in kernel.asm["ptx"],
        "prefetches": "cp.async" in kernel.asm["ptx"],
    }


def main(capability):
    target, seen, late = GPUTarget("cuda", capability, 32), set(), False
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )
    run = triton.JITFunction.run

    def compile_only(self, *arguments, **options):
        if (kernel := run(self, *arguments, **options | {"warmup": True})) not in seen:
            seen.add(kernel)
            print(json.dumps(describe(kernel, late)))

    triton.JITFunction.run = compile_only
    Staging.fetch = lambda _, tensor: torch.ones(tensor.shape, dtype=tensor.dtype).numpy()
    for config, options in MODELS:
        model = Stored(build_model(config | {"num_hidden_layers": 2}), Unread())
        late = False
        backend = TorchLoader([model], Brief(Placement(**options), 1, 256, 0), Hollow("meta")).load().backend
        late = True
        traffic(backend)


if __name__ == "__main__":
    main(int(sys.argv[1]))
