"""Things that the engine holds between requests: a bounded LRU, in which those that requests are using are pinned."""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from forebay.engine.messages import Drop
from forebay.memory.ledger import Account, Charge
from forebay.serving.link import Link

A = TypeVar("A")
T = TypeVar("T")

ENTRY_BYTES = 8 << 10
"""The records of an entry in both processes, and the rounding of its parts."""
MOST_OVERTAKES = 64
"""Hits pass a miss that waits for room only so often, or entries that are never unpinned could starve it."""


@dataclass(frozen=True)
class Item(Generic[A, T]):
    """Something that has been found and measured, but may not be loaded."""

    key: Hashable
    size: int
    about: A
    load: Callable[[A, int], Awaitable[T]]
    """Gives it to the engine under an id, and returns what sequences name it by."""


@dataclass
class _Entry:
    item: Item[Any, Any]
    id: int
    loaded: "asyncio.Task[Any]" = field(init=False)
    pins: int = 0
    charge: Charge | None = None

    def release(self, *_: object) -> None:
        if self.charge:
            self.charge.release()


class Shelf:
    def __init__(self, account: Account, link: Link) -> None:
        self.capacity = account.largest = account.limit
        self._account, self._link = account, link
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._used = self._overtakes = 0
        self._line, self._unpinned = asyncio.Lock(), asyncio.Event()
        link.on_restart.append(self._forget)

    @property
    def pinned_bytes(self) -> int:
        return sum(entry.item.size for entry in self._entries.values() if entry.pins)

    def get(self, key: Hashable) -> Item[Any, Any] | None:
        entry = self._entries.get(key)
        return entry.item if entry else None

    async def pin(self, item: Item[A, T], held: ExitStack) -> T:
        """Have the engine hold it until `held` is closed. This waits while the shelf is full of pinned entries."""
        entry = self._entries.get(item.key)
        if entry and self._overtakes < MOST_OVERTAKES:
            self._overtakes += self._line.locked()
        else:
            async with self._line:
                try:
                    entry = await self._enter(item)
                finally:
                    self._overtakes = 0
        entry.pins += 1
        with self._link.giving(held), ExitStack() as attempt:
            attempt.callback(self._unpin, entry)
            loaded: T = await asyncio.shield(entry.loaded)
            held.push(attempt.pop_all())
        return loaded

    def discard(self, unwanted: Callable[[Hashable], bool]) -> None:
        """Those that are in use are left to age."""
        for entry in [entry for key, entry in self._entries.items() if not entry.pins and unwanted(key)]:
            self._drop(entry)

    async def _enter(self, item: Item[Any, Any]) -> _Entry:
        while item.key not in self._entries:
            if self._used + item.size <= self.capacity:
                entry = self._entries[item.key] = _Entry(item, self._link.new_id())
                entry.loaded = asyncio.create_task(self._load(entry))
                self._used += item.size
            elif oldest := next((entry for entry in self._entries.values() if not entry.pins), None):
                self._drop(oldest)
            else:
                self._unpinned.clear()
                await self._unpinned.wait()
        return self._entries[item.key]

    async def _load(self, entry: _Entry) -> Any:
        entry.charge = await self._account.reserve(entry.item.size)
        return await entry.item.load(entry.item.about, entry.id)

    def _unpin(self, entry: _Entry) -> None:
        entry.pins -= 1
        if self._entries.get(entry.item.key) is not entry:
            return
        self._entries.move_to_end(entry.item.key)
        if not entry.pins:
            if not entry.loaded.done() or entry.loaded.cancelled() or entry.loaded.exception():
                self._drop(entry)
            self._unpinned.set()

    def _forget(self) -> None:
        """Pins of the last engine's entries hold nothing. A load that is under way runs out, unheard."""
        for entry in self._entries.values():
            entry.loaded.add_done_callback(entry.release)
        self._entries.clear()
        self._used = 0
        self._unpinned.set()

    def _drop(self, entry: _Entry) -> None:
        del self._entries[entry.item.key]
        self._used -= entry.item.size
        entry.loaded.cancel()
        if entry.charge:
            self._link.send([Drop(entry.id)])
            self._link.after_commands(entry.release)
