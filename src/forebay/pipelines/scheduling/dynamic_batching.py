"""The choice of which waiting requests run together, under a config's `dynamic_batching`."""

import time
from collections.abc import Iterator
from typing import Any

from forebay.pipelines.request import InferRequest
from forebay.pipelines.signature import Signature


class DynamicBatcher:
    def __init__(self, settings: Any, max_batch_size: int, signature: Signature) -> None:
        """`settings` is a config's `dynamic_batching`, or its `sequence_batching.oldest`, which has the same fields."""
        self.max_batch_size = max_batch_size
        """This is 0 if each request runs alone."""
        self.preserves_order: bool = settings.preserve_ordering
        self._signature = signature
        self._preferred_sizes = set(settings.preferred_batch_size) or {self.max_batch_size}
        self._max_delay_ns = 1000 * settings.max_queue_delay_microseconds

    def next_batch(self, waiting: Iterator[InferRequest]) -> tuple[list[InferRequest], float]:
        """Return the next batch, and the seconds for which it is worth waiting for a better one."""
        first = next(waiting)
        batch = [first]
        if not self.max_batch_size:
            return batch, 0
        size = first.batch_size
        key = self._signature.batch_key(first.inputs)
        preferred_length = 1 if size in self._preferred_sizes else 0  # Of the longest prefix with a preferred size.
        can_grow = True
        for request in waiting:
            if size + request.batch_size > self.max_batch_size or self._signature.batch_key(request.inputs) != key:
                can_grow = False
                break
            batch.append(request)
            size += request.batch_size
            if size in self._preferred_sizes:
                preferred_length = len(batch)
        left_ns = min(request.arrived_ns for request in batch) + self._max_delay_ns - time.monotonic_ns()
        if preferred_length and (left_ns > 0 or not self._max_delay_ns):
            return batch[:preferred_length], 0
        if can_grow and size < max(self._preferred_sizes) and left_ns > 0:
            return batch, left_ns / 1e9
        return batch, 0
