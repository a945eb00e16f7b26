"""The queue of sequences that hold no pages. Priority decides, but the oldest is overtaken only so often."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from operator import attrgetter

from forebay.engine.sequence import Sequence

MOST_OVERTAKES = 32
_RANK, _ARRIVAL = attrgetter("rank"), attrgetter("arrival")


class WaitingQueue:
    def __init__(self) -> None:
        self._by_rank: list[Sequence] = []
        self._by_age: list[Sequence] = []
        self._overtakes = 0

    def __len__(self) -> int:
        return len(self._by_age)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._by_age)

    @property
    def first(self) -> Sequence:
        return self._by_rank[0]

    def add(self, sequence: Sequence) -> None:
        insort(self._by_rank, sequence, key=_RANK)
        insort(self._by_age, sequence, key=_ARRIVAL)

    def remove(self, sequence: Sequence) -> None:
        del self._by_rank[bisect_left(self._by_rank, sequence.rank, key=_RANK)]
        del self._by_age[bisect_left(self._by_age, sequence.arrival, key=_ARRIVAL)]

    def pop(self) -> Sequence:
        first, oldest = self.first, self._by_age[0]
        self.remove(first)
        self._overtakes = 0 if first is oldest else self._overtakes + 1
        if self._overtakes >= MOST_OVERTAKES:
            self.remove(oldest)
            oldest.overdue = True
            self.add(oldest)
        return first
