"""How much of this machine a result used."""

from dataclasses import dataclass
from typing import Any

from forebay.backends.cpu import roofline
from forebay.backends.cpu.backend import CpuBackend
from forebay.bench.workloads import Workload
from forebay.memory.machine import free_memory


@dataclass(frozen=True)
class Limits:
    backend: CpuBackend
    """It is only recorded, for its counts."""
    machine: roofline.Roofline

    @classmethod
    def measure(cls, backend: CpuBackend, threads: int) -> "Limits":
        [(operand, _)] = backend.read.most_common(1)
        return cls(backend, roofline.measure(operand, threads, min(1 << 30, free_memory() // 4)))

    def shares(self, workload: Workload, result: dict[str, Any]) -> dict[str, float]:
        """Of bandwidth: the weights over the median step. Of arithmetic: the work needed over the whole time."""
        costs, shared, served = self.backend.costs, workload.shared_tokens, workload.requests - result["failed"]
        length = shared + workload.prompt_tokens + workload.output_tokens - 1
        tokens, pairs = shared + served * (length - shared), (shared**2 + served * (length**2 - shared**2)) / 2
        work = tokens + costs.attention * pairs + costs.logits * result["output_tokens"]
        step = result["inter_token_ms"]["p50"] / 1000
        return {
            "bandwidth_share": step and self.backend.read.total() / step / self.machine.bytes_per_second,
            "arithmetic_share": 2
            * self.backend.products
            * work
            / result["seconds"]
            / self.machine.operations_per_second,
        }
