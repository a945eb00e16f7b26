"""The two strategies of sequence batching. Each chooses among the next requests of one instance's sequences."""

import time
from collections.abc import Iterator

from forebay.pipelines.config import Config
from forebay.pipelines.request import InferRequest
from forebay.pipelines.scheduling.dynamic_batching import DynamicBatcher
from forebay.pipelines.signature import Signature


class DirectBatcher:
    """Every sequence that has a request runs, if its shapes are those of the request that has waited longest."""

    preserves_order = False

    def __init__(self, config: Config, signature: Signature) -> None:
        settings = config.sequence_batching.direct
        self.max_batch_size: int = config.max_batch_size
        self._signature = signature
        self._min_utilization: float = settings.minimum_slot_utilization
        self._max_delay_ns: int = 1000 * settings.max_queue_delay_microseconds

    def next_batch(self, waiting: Iterator[InferRequest]) -> tuple[list[InferRequest], float]:
        ready = list(waiting)
        key = self._signature.batch_key(ready[0].inputs)
        batch = [request for request in ready if self._signature.batch_key(request.inputs) == key]
        utilization = len(ready) / max(1, self.max_batch_size)
        if utilization + 1e-6 >= self._min_utilization:  # The config's value has only single precision.
            return batch, 0
        left_ns = min(request.arrived_ns for request in ready) + self._max_delay_ns - time.monotonic_ns()
        return batch, max(0, left_ns) / 1e9


def oldest_batcher(config: Config, signature: Signature) -> DynamicBatcher:
    """The oldest strategy is dynamic batching. It is offered one request of each sequence at a time."""
    return DynamicBatcher(config.sequence_batching.oldest, config.max_batch_size, signature)
