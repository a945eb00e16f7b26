"""The soft prompts that the engine holds: a bounded LRU, in which those that requests are using are pinned."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path

from forebay.adapters.store import FIELD, Replaced, Store, Version
from forebay.engine.messages import DropRows, Embeddings
from forebay.errors import InvalidRequest, Overloaded, StartupError
from forebay.memory.ledger import Charge, Ledger
from forebay.memory.limits import MIB
from forebay.options import Options
from forebay.serving.link import Link
from forebay.serving.threads import in_thread

ENTRY_BYTES = 8 << 10
"""The records of an entry in both processes, and the rounding of its parts."""
READER_BYTES = 4 * MIB
"""For the metadata that two loads parse, and their parts on the way to the engine."""
MOST_OVERTAKES = 64
"""Hits pass a miss that waits for room only so often, or entries that are never unpinned could starve it."""


@dataclass(frozen=True)
class Settings:
    root: Path
    width: int
    capacity: int
    most_tokens: int | None

    @staticmethod
    def of(options: Options, width: int) -> "Settings | None":
        if not options.prefix_store_path:
            return None
        root = Path(options.prefix_store_path).absolute()
        if not root.is_dir():
            raise StartupError(f"--prefix-store-path is {root}, which is no folder. Make it, or leave the flag empty.")
        return Settings(root, width, options.prompt_cache_size_mb * MIB, options.max_prompt_prefix_length)

    def size(self, length: int) -> int:
        return ENTRY_BYTES + 4 * self.width * length * 257 // 256

    def longest(self, context: int) -> int:
        fitting = (self.capacity - ENTRY_BYTES) * 256 // 257 // (4 * self.width)
        return min(self.most_tokens or -(-context // 2), fitting)

    def most_stored(self, context: int) -> int:
        return max(4 * self.width * self.longest(context), MIB)

    def accounts(self, context: int) -> dict[str, int]:
        return {"adapters": self.capacity, "loading": self.most_stored(context) + READER_BYTES}


@dataclass(frozen=True)
class SoftPrompt:
    """One that has been found and measured, but may not be loaded."""

    id: str
    version: Version
    length: int
    stored_bytes: int


@dataclass
class _Entry:
    prompt: SoftPrompt
    number: int
    size: int
    loaded: "asyncio.Task[Embeddings]"
    pins: int = 0
    charge: Charge | None = None


class SoftPrompts:
    def __init__(self, settings: Settings, context: int, ledger: Ledger, link: Link) -> None:
        if settings.most_tokens and settings.most_tokens >= context:
            raise StartupError(
                f"--max-prompt-prefix-length is {settings.most_tokens}, but the context is {context} tokens. Lower it."
            )
        self._settings, self._link = settings, link
        self._store = Store(settings.root, settings.width, settings.longest(context), settings.most_stored(context))
        self._account, self._loading = ledger["adapters"], ledger["loading"]
        for account in (self._account, self._loading):
            account.largest = account.limit
        self._entries: OrderedDict[Version, _Entry] = OrderedDict()
        self._numbers, self._used, self._overtakes = count(), 0, 0
        self._line, self._unpinned = asyncio.Lock(), asyncio.Event()
        self._finder, self._reader = ThreadPoolExecutor(1, "find-prefix"), ThreadPoolExecutor(1, "read-prefix")
        self.observers: list[Callable[[float | None], None]] = []
        """Told how long each load took, or None if it failed."""

    @property
    def pinned_bytes(self) -> int:
        return sum(entry.size for entry in self._entries.values() if entry.pins)

    async def find(self, id: str) -> SoftPrompt:
        """Every request looks at the file, so a replaced one is noticed at once."""

        def look() -> SoftPrompt:
            version = self._store.locate(id)
            known = self._entries.get(version)
            return known.prompt if known else SoftPrompt(id, version, *self._store.measure(id, version))

        try:
            return await asyncio.wrap_future(self._finder.submit(look))
        except InvalidRequest:
            self._tell(None)
            raise

    async def pin(self, prompt: SoftPrompt, held: ExitStack) -> Embeddings:
        """Have the engine hold it until `held` is closed. This waits while the cache is full of pinned entries."""
        while True:
            with suppress(Replaced), ExitStack() as attempt:
                embeddings = await self._pin(prompt, attempt)
                held.push(attempt.pop_all())
                return embeddings
            length, prompt = prompt.length, await self.find(prompt.id)
            if prompt.length != length:  # The request was measured and queued by that.
                raise Overloaded(f"The prefix {prompt.id!r} changed its length while the request waited. Retry it.")

    def close(self) -> None:
        for threads in (self._finder, self._reader):
            threads.shutdown(wait=False, cancel_futures=True)

    async def _pin(self, prompt: SoftPrompt, held: ExitStack) -> Embeddings:
        entry = self._entries.get(prompt.version)
        if entry and self._overtakes < MOST_OVERTAKES:
            self._overtakes += self._line.locked()
        else:
            async with self._line:
                try:
                    entry = await self._enter(prompt)
                finally:
                    self._overtakes = 0
        entry.pins += 1
        held.callback(self._unpin, entry)
        return await asyncio.shield(entry.loaded)

    async def _enter(self, prompt: SoftPrompt) -> _Entry:
        size = self._settings.size(prompt.length)
        while prompt.version not in self._entries:
            if self._used + size <= self._settings.capacity:
                entry = _Entry(prompt, next(self._numbers), size, asyncio.create_task(self._load(prompt.version)))
                self._entries[prompt.version] = entry
                self._used += size
            elif oldest := next((entry for entry in self._entries.values() if not entry.pins), None):
                self._drop(oldest)
            else:
                self._unpinned.clear()
                await self._unpinned.wait()
        return self._entries[prompt.version]

    async def _load(self, version: Version) -> Embeddings:
        entry = self._entries[version]
        prompt, began = entry.prompt, time.monotonic()
        entry.charge = await self._account.reserve(entry.size)
        read = partial(self._store.read, prompt.id, version, (prompt.length, prompt.stored_bytes))
        with await self._loading.reserve(prompt.stored_bytes + READER_BYTES // 2):
            try:
                rows, digest = await in_thread(self._reader, read)
            except InvalidRequest:
                self._tell(None)
                raise
            await self._link.send_rows(entry.number, rows)
        self._tell(time.monotonic() - began)
        return Embeddings(entry.number, prompt.length, digest)

    def _unpin(self, entry: _Entry) -> None:
        entry.pins -= 1
        self._entries.move_to_end(entry.prompt.version)
        if not entry.pins:
            if not entry.loaded.done() or entry.loaded.exception():
                self._drop(entry)
            self._unpinned.set()

    def _drop(self, entry: _Entry) -> None:
        del self._entries[entry.prompt.version]
        self._used -= entry.size
        entry.loaded.cancel()
        if entry.charge:
            self._link.send([DropRows(entry.number)])
            self._link.after_commands(entry.charge.release)

    def _tell(self, seconds: float | None) -> None:
        for observer in self.observers:
            observer(seconds)


def store_is_off() -> InvalidRequest:
    return InvalidRequest("This server has no prefix store. Leave prefix_id out, or set PREFIX_STORE_PATH.", FIELD)
