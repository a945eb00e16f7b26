"""Decides what the disk keeps of each sequence, and with what rank."""

import time
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from forebay.backends.protocol import Backend
from forebay.engine.cache.disk.restorer import Restorer
from forebay.engine.cache.disk.saver import Saver
from forebay.engine.cache.disk.store import Entry, PageStore
from forebay.engine.cache.manager import CacheManager
from forebay.engine.cache.tier import CacheTier
from forebay.engine.messages import DiskCacheStats
from forebay.engine.sequence import Sequence
from forebay.engine.step_time import StepTimeModel
from forebay.memory import heap
from forebay.memory.disk_buffers import READERS, buffer_pages

MIN_TOKENS = 256
"""A shorter sequence never touches the disk. It is computed in a step or two, and would only wear the disk."""
NANOSECONDS_PER_PAGE = 1000
"""Each page ranks this much below the one before it, so a prefix outlives what follows it."""


@dataclass(slots=True)
class _Progress:
    admitted_at: int = field(default_factory=time.time_ns)
    kept_pages: int = 0

    def rank(self, index: int) -> int:
        return self.admitted_at - index * NANOSECONDS_PER_PAGE


class DiskCache(CacheTier):
    def __init__(
        self,
        store: PageStore,
        manager: CacheManager,
        backend: Backend,
        step_time: StepTimeModel,
        clock: Callable[[], float],
    ) -> None:
        count = buffer_pages(manager.layout, backend.page_bytes)
        size = backend.page_bytes
        memory = memoryview(heap.map_zeroed(2 * count * size))
        buffers = [memory[start : start + size] for start in range(0, len(memory), size)]
        readers: Executor = ThreadPoolExecutor(READERS, "kv-reader")
        writer: Executor = ThreadPoolExecutor(1, "kv-writer")
        writer.submit(store.trim)
        self._store = store
        self._manager = manager
        self._layout = manager.layout
        self._saver = Saver(store, manager.pool, backend, buffers[:count], writer, lambda: self.wake())
        self._restorer = Restorer(store, manager, backend, buffers[count:], readers, step_time, clock)
        self._progress: dict[Sequence, _Progress] = {}
        self._stats = DiskCacheStats()

    def admitted(self, sequence: Sequence) -> None:
        self._progress[sequence] = _Progress()
        if len(sequence.tokens) >= MIN_TOKENS:
            self._restorer.look_for(sequence)

    def forked(self, parent: Sequence, child: Sequence) -> None:
        self._progress[child] = replace(self._progress[parent])

    def restoring(self) -> set[Sequence]:
        return self._restorer.sitting_out()

    def computed(self, sequence: Sequence, start: int) -> None:
        """The pages that the sequence has skipped are kept too, so a prefix that the pool serves stays on the disk."""
        size = self._layout.page_tokens
        progress = self._progress[sequence]
        whole_pages = sequence.computed // size
        if whole_pages <= progress.kept_pages or len(sequence.tokens) < MIN_TOKENS:
            return
        first_new = start // size
        for policy, suffix in zip(self._layout.policies, self._manager.key_suffixes, strict=True):
            first_visible = policy.held(first_new, first_new).start
            for index in range(max(progress.kept_pages, first_visible), whole_pages):
                entry = Entry(sequence.key(index, size) + suffix)
                self._saver.keep(entry, progress.rank(index), new=index >= first_new)
        progress.kept_pages = whole_pages

    def snapshot_kept(self, sequence: Sequence, page: int, *, new: bool) -> None:
        size = self._layout.page_tokens
        if page * size >= MIN_TOKENS:
            rank = self._progress[sequence].rank(page)
            for part in range(self._layout.state_pages):
                self._saver.keep(Entry(sequence.key(page - 1, size), part), rank, new=new)

    def released(self, sequence: Sequence) -> None:
        del self._progress[sequence]
        self._restorer.forget(sequence)

    def restore(self, seconds: float) -> None:
        self._restorer.advance(seconds, self._stats)

    def save(self) -> None:
        self._saver.advance(self._stats)

    def saving(self) -> bool:
        return self._saver.busy

    def take_stats(self) -> DiskCacheStats:
        stats = self._stats
        self._stats = DiskCacheStats()
        stats.stored_bytes = self._store.stored_bytes
        stats.writing = self.saving()
        return stats
