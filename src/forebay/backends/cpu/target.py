"""The CPU that kernels are compiled for, and the data layouts that kernels and their callers agree on."""

import os
from dataclasses import dataclass
from functools import cache

from llvmlite import binding as llvm

from forebay.errors import StartupError

PAGE = 32
"""Tokens in a KV page."""
SCALES = 4 * PAGE
"""Items set aside at the start of each head of a page, for a float32 scale for every key and value."""
SEGMENT = 1024
"""A tile reads its left operand in runs of this many values."""
STRIDE = SEGMENT + 16
"""Floats between that operand's rows. A constant needs no register per row, and the extra line spreads cache sets."""
QUERY_ROWS = 48
"""The most (token, head) queries in one attention job, which share each span of keys while it is in cache."""
COUNTS, HEADER, INSTRUCTION = 8, 4, 20
"""In 64-bit words: a run's row counts; an instruction's (kernel, count, rows per job, groups); it and its arguments."""
CLOCK = COUNTS - 1
"""The last of those counts is the clock to time instructions by, or -1."""
LOWEST = -1e30
"""The logit of a token that cannot be chosen. It is finite, so that inf and NaN always mean a fault."""


@dataclass(frozen=True)
class Isa:
    """An instruction set. A tile of `rows` x `panel` floats, a row of weights and a broadcast fill its registers."""

    panel: int
    rows: int
    baseline_cpu: str
    features: tuple[str, ...]


ISAS = {
    "avx512": Isa(32, 12, "skylake-avx512", ("avx512f", "avx512bw", "avx512dq", "avx512vl")),  # 24 of 32 registers
    "avx2": Isa(16, 6, "haswell", ("avx2", "fma", "f16c")),  # 12 of 16
    "neon": Isa(16, 5, "generic", ("neon",)),  # 20 of 32, since each row's broadcast takes a register here
}


@dataclass(frozen=True)
class Target:
    cpu: str
    features: str
    panel: int
    rows: int

    def padded(self, count: int) -> int:
        return -(-count // self.panel) * self.panel


@cache
def host() -> Target:
    """The best target that this CPU runs, or the lesser one that FOREBAY_CPU_ISA names."""
    if "aarch64" in llvm.get_process_triple() or "arm64" in llvm.get_process_triple():
        usable, cpu, features = ["neon"], llvm.get_host_cpu_name(), ""
    else:
        found = llvm.get_host_cpu_features()
        usable = [name for name, isa in ISAS.items() if all(map(found.get, isa.features))]
        cpu, features = llvm.get_host_cpu_name(), found.flatten()
    if not usable:
        raise StartupError(f"This CPU ({cpu}) has none of {', '.join(ISAS)}. Run Forebay on one that has.")
    name = os.environ.get("FOREBAY_CPU_ISA") or usable[0]
    if name not in usable:
        raise StartupError(f"FOREBAY_CPU_ISA is {name!r}, but this CPU runs only {', '.join(usable)}.")
    isa = ISAS[name]
    if name != usable[0]:
        cpu, features = isa.baseline_cpu, ""
    return Target(cpu, features, isa.panel, isa.rows)
