"""Divides the cores among the engines that have work.

Kernel threads poll at barriers and between steps, so two engines that each ran a thread on every core would keep
waiting for threads that have lost theirs. The thread count changes no result.
"""

from functools import partial

from forebay.serving.supervision.engine_client import EngineClient


class CoreShares:
    def __init__(self, cores: int) -> None:
        self._cores = cores
        self._busy: dict[EngineClient, int] = {}
        """The engines that have sequences, and the threads that each was started with."""

    def add(self, engine: EngineClient, threads: int) -> None:
        engine.on_busy.append(partial(self._set_busy, engine, threads))

    def _set_busy(self, engine: EngineClient, threads: int, busy: bool) -> None:
        if busy:
            self._busy[engine] = threads
        else:
            del self._busy[engine]
        engines = sorted(self._busy, key=self._busy.__getitem__)
        wanted = [self._busy[each] for each in engines]
        for each, share in zip(engines, divide_cores(self._cores, wanted), strict=True):
            each.limit_threads(share if share < self._busy[each] else None)


def divide_cores(cores: int, wanted: list[int]) -> list[int]:
    """Give equal shares, of at least one thread. `wanted` is in rising order, and what one leaves goes to the rest."""
    if len(wanted) == 1:
        return wanted
    shares: list[int] = []
    for index, threads in enumerate(wanted):
        equal = (cores - sum(shares)) // (len(wanted) - index)
        shares.append(max(1, min(threads, equal)))
    return shares
