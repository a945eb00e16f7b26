"""What a model asks of its batcher. There are three: dynamic, and for sequences direct and oldest."""

from collections.abc import Iterator
from typing import Protocol

from forebay.pipelines.request import InferRequest


class Batcher(Protocol):
    max_batch_size: int
    """This is 0 if each request runs alone."""
    preserves_order: bool
    """Whether responses must go out in the order in which their batches started."""

    def next_batch(self, waiting: Iterator[InferRequest]) -> tuple[list[InferRequest], float]:
        """Choose among the requests that an instance could run, of which there is at least one.

        Return the batch, and the seconds for which it is worth waiting for a better one.
        """
        ...
