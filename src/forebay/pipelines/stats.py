"""The statistics of one version of a model, in the shape of Triton's statistics extension."""

import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import msgspec

from forebay.pipelines.request import InferRequest
from forebay.runtime.errors import Code

PHASES = "compute_input", "compute_infer", "compute_output"
FAILURE_REASONS = {Code.UNAVAILABLE: "REJECTED", Code.CANCELLED: "CANCELED", Code.INTERNAL: "BACKEND"}
"""These are Triton's labels for failures. Any other code is "OTHER"."""


class Duration(msgspec.Struct):
    count: int
    ns: int

    def add(self, ns: int) -> None:
        self.count += 1
        self.ns += ns


class ModelStats:
    def __init__(self) -> None:
        self.durations = _durations("success", "fail", "queue", *PHASES, "cache_hit", "cache_miss")
        self.failures: Counter[str] = Counter()
        self.inferences = 0
        """The sum of the batch sizes of the requests that succeeded."""
        self.executions = 0
        self._last_inference_ms = 0
        self._by_batch_size: defaultdict[int, dict[str, Duration]] = defaultdict(lambda: _durations(*PHASES))

    def record_failure(self, code: Code, ns: int = 0) -> None:
        self.durations["fail"].add(ns)
        self.failures[FAILURE_REASONS.get(code, "OTHER")] += 1

    def record_request(self, request: InferRequest) -> None:
        """Count a request that has finished."""
        ns = time.monotonic_ns() - request.arrived_ns
        self._last_inference_ms = time.time_ns() // 10**6
        if request.error:
            self.record_failure(request.error.code, ns)
        else:
            self.inferences += request.batch_size
            self.durations["success"].add(ns)
            self.durations["queue"].add(request.started_ns - request.arrived_ns)

    def record_execution(self, batch: Sequence[InferRequest], phase_ns: Sequence[int]) -> None:
        self.executions += 1
        rows = 0
        for request in batch:
            rows += request.batch_size
        of_this_size = self._by_batch_size[rows]
        for index, phase in enumerate(PHASES):  # This avoids six calls of `add`, since it runs for every execution.
            of_requests = self.durations[phase]
            of_requests.count += len(batch)
            of_requests.ns += phase_ns[index] * len(batch)
            of_executions = of_this_size[phase]
            of_executions.count += 1
            of_executions.ns += phase_ns[index]

    def as_dict(self) -> dict[str, Any]:
        return {
            "last_inference": self._last_inference_ms,
            "inference_count": self.inferences,
            "execution_count": self.executions,
            "inference_stats": msgspec.to_builtins(self.durations),
            "batch_stats": [
                {"batch_size": size} | msgspec.to_builtins(phases)
                for size, phases in sorted(self._by_batch_size.items())
            ],
        }


def _durations(*names: str) -> dict[str, Duration]:
    return {name: Duration(count=0, ns=0) for name in names}
