"""Keeps requests that need the vision tower out of the scheduler's queue until the tower is nearly ready for them.

A running sequence holds a place and KV pages. Without this gate, a burst of photos would take all of those only to wait
for the tower, and a request with text alone would wait for the whole burst.
"""

from bisect import insort
from collections import Counter
from collections.abc import Callable, Iterator
from operator import attrgetter

from forebay.engine.cache.manager import CacheManager
from forebay.engine.sequence import Sequence

MAX_PASSED = 16
"""The most requests that have passed the gate and still need the tower. They also take at most half the places."""
MAX_PASSED_PER_CLIENT = 4
MIN_PASSED = 2
"""Beyond this many, they take at most half the KV pool. With one, a long request would shut out all other clients."""
_RANK = attrgetter("rank")


class TowerGate:
    def __init__(self, cache: CacheManager, max_running: int, needs_tower: Callable[[Sequence], bool]) -> None:
        self._cache = cache
        self._limit = min(MAX_PASSED, max(1, max_running // 2))
        self._needs_tower = needs_tower
        self._queues: dict[int, list[Sequence]] = {}
        """Each client's waiting sequences by rank. The client that has gone longest without a turn is first."""
        self._passed: dict[int, Sequence] = {}
        """The first sequence of each request that has passed. The request's other choices share its views."""

    def __len__(self) -> int:
        return sum(map(len, self._queues.values()))

    def detain(self, sequence: Sequence) -> bool:
        """Keep a new sequence here if it needs the tower. Returns whether it does."""
        if sequence.group in self._passed or not self._needs_tower(sequence):
            return False
        insort(self._queues.setdefault(sequence.request.client, []), sequence, key=_RANK)
        return True

    def remove(self, sequence: Sequence) -> bool:
        """Forget a sequence that has ended. Returns whether it was waiting here."""
        if self._passed.get(sequence.group) is sequence:
            del self._passed[sequence.group]
        queue = self._queues.get(sequence.request.client, []) if sequence.images.spans else []
        if sequence not in queue:
            return False
        queue.remove(sequence)
        if not queue:
            del self._queues[sequence.request.client]
        return True

    def release(self) -> Iterator[Sequence]:
        """Yield the sequences whose turn has come. The client with the fewest requests beyond the gate goes first."""
        self._passed = {group: first for group, first in self._passed.items() if self._needs_tower(first)}
        while self._queues and len(self._passed) < self._limit:
            passed = Counter(sequence.request.client for sequence in self._passed.values())
            client = min(self._queues, key=passed.__getitem__)
            if passed[client] >= MAX_PASSED_PER_CLIENT or not self._has_pages_for(self._queues[client][0]):
                return
            queue = self._queues.pop(client)
            first = queue[0]
            if self._needs_tower(first):  # An earlier request may have had the same images.
                self._passed[first.group] = first
            if others := [sequence for sequence in queue if sequence.group != first.group]:
                self._queues[client] = others
            yield from (sequence for sequence in queue if sequence.group == first.group)

    def _has_pages_for(self, newcomer: Sequence) -> bool:
        pages = sum(self._cache.layout.peak_pages(len(each.tokens)) for each in (*self._passed.values(), newcomer))
        return len(self._passed) < MIN_PASSED or 2 * pages <= self._cache.pool.size
