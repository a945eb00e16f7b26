"""The slots of a stateful model. A sequence waits for one in the backlog, and keeps it to its end."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from heapq import heappop, heappush
from typing import NamedTuple

from forebay.pipelines.workers.model import InstanceHandle


class Slot(NamedTuple):
    handle: InstanceHandle
    position: int
    """Under the direct strategy, this is the sequence's row in every batch."""


@dataclass
class _Positions:
    """Those of one instance. The lowest free one is taken, which keeps a batch's null requests few."""

    used: int = 0
    freed: list[int] = field(default_factory=list)

    def take(self) -> int:
        self.used += 1
        return heappop(self.freed) if self.freed else self.used - 1

    def release(self, position: int) -> None:
        self.used -= 1
        heappush(self.freed, position)


class SlotPool:
    def __init__(self, handles: list[InstanceHandle], per_instance: int, has_memory: Callable[[], bool]) -> None:
        """`has_memory` tells whether the state of one more sequence would fit. A first sequence does not ask."""
        self.backlog: OrderedDict[Callable[[], None], None] = OrderedDict()
        """When a slot is free, the first of these is taken out and called."""
        self._handles = handles
        self._per_instance = per_instance
        self._has_memory = has_memory
        self._positions: defaultdict[InstanceHandle, _Positions] = defaultdict(_Positions)
        self._used = 0

    @property
    def has_free(self) -> bool:
        return bool(self._with_room()) and (not self._used or self._has_memory())

    def take(self) -> Slot:
        """Take a slot of the instance with the fewest sequences. One whose worker is restarting comes last."""
        handle = min(self._with_room(), key=lambda each: (not each.instance.serving, self._positions[each].used))
        self._used += 1
        return Slot(handle, self._positions[handle].take())

    def release(self, slot: Slot) -> None:
        self._used -= 1
        self._positions[slot.handle].release(slot.position)
        self.serve_backlog()

    def serve_backlog(self) -> None:
        while self.backlog and self.has_free:
            on_free, _ = self.backlog.popitem(last=False)
            on_free()

    def _with_room(self) -> list[InstanceHandle]:
        """An instance that cannot be restarted gets sequences only if none can be, so that they fail and say so."""
        usable = [handle for handle in self._handles if not handle.restart_error] or self._handles
        return [handle for handle in usable if self._positions[handle].used < self._per_instance]
