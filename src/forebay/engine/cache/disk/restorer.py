"""Reads a prefix back from the store, for sequences that the scheduler has admitted as if the store were empty.

Such a sequence sits out while a probe finds how far the store could take it, and then while those pages are put in the
pool as cached ones. It then looks in the pool again. Its own pages and state are valid throughout, so whatever goes
wrong, it simply computes what is missing.
"""

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from forebay.backends.protocol import Backend
from forebay.engine.cache.disk.store import Entry, PageStore
from forebay.engine.cache.manager import CacheManager
from forebay.engine.cache.resume import furthest_page
from forebay.engine.messages import DiskCacheStats
from forebay.engine.prompt_images import PromptImages
from forebay.engine.sequence import Sequence
from forebay.engine.state import Retention, State
from forebay.engine.step_time import StepTimeModel

log = logging.getLogger(__name__)
PROBE_SECONDS = 0.002
"""A step waits this long for its new probes. Most find nothing, and their sequences then need not sit it out."""
MAX_LAG_SECONDS = 1
"""Reading stops once the engine has waited this much longer for pages than it would have taken to compute them."""
RETRY_SECONDS = 30
"""After that, nothing is read for this long."""


class _Found(NamedTuple):
    resume_page: int
    known_pages: int
    """How many of the prompt's first pages an earlier sequence had too."""


@dataclass(eq=False)
class _DiskProbe:
    first_page: int
    keys: list[bytes]
    found: Future[_Found]
    sequences: dict[Sequence, None] = field(default_factory=dict)

    @property
    def missed(self) -> bool:
        return self.found.done() and self.found.result().resume_page <= self.first_page


@dataclass(eq=False)
class _Restore:
    """The reading of all that some sequences need to resume at one page."""

    page: int
    key: bytes
    """The key of the page before that one."""
    entries: Iterator[Entry]
    unrequested: int
    seconds_per_entry: float
    """The time to compute the skipped tokens, divided among the entries."""
    window_keys: list[bytes]
    """No sequence holds these pages yet, so they are protected."""
    sequences: dict[Sequence, None] = field(default_factory=dict)
    reading: int = 0
    state: State | None = None
    """The snapshot while it is incomplete. It is idle, so the pool may move or evict it."""
    state_parts: int = 0


class Restorer:
    def __init__(
        self,
        store: PageStore,
        manager: CacheManager,
        backend: Backend,
        buffers: list[memoryview],
        readers: Executor,
        step_time: StepTimeModel,
        clock: Callable[[], float],
    ) -> None:
        self._store = store
        self._manager = manager
        self._pool = manager.pool
        self._layout = manager.layout
        self._backend = backend
        self._buffers = buffers
        self._readers = readers
        self._step_time = step_time
        self._clock = clock
        self._probes: dict[tuple[int, bytes], _DiskProbe] = {}
        """The choices of one prompt share a probe. It goes by their first page and their last key."""
        self._new_probes: list[_DiskProbe] = []
        self._restores: dict[tuple[int, bytes], _Restore] = {}
        self._reads: dict[Future[bool], tuple[_Restore, Entry, memoryview]] = {}
        self._waiting: dict[Sequence, tuple[_DiskProbe | _Restore, int]] = {}
        """For each sequence, what it waits for, and how many tokens it had before."""
        self._lag = 0.0
        self._retry_at = 0.0

    def look_for(self, sequence: Sequence) -> None:
        """Start a probe for a sequence that has just been admitted, if it has whole pages left to skip."""
        size = self._layout.page_tokens
        first_page = sequence.computed // size
        limit = sequence.skippable // size
        if limit <= first_page or self._clock() < self._retry_at:
            return
        name = first_page, sequence.key(limit - 1, size)
        if name not in self._probes:
            keys = [sequence.key(index, size) for index in range(limit)]
            found = self._readers.submit(self._probe, first_page, keys, sequence.images)
            self._probes[name] = _DiskProbe(first_page, keys, found)
            self._new_probes.append(self._probes[name])
        self._probes[name].sequences[sequence] = None
        self._waiting[sequence] = self._probes[name], sequence.computed

    def forget(self, sequence: Sequence) -> None:
        """`advance` later drops any work that no sequence waits for."""
        if sequence in self._waiting:
            work, _ = self._waiting.pop(sequence)
            del work.sequences[sequence]

    def sitting_out(self) -> set[Sequence]:
        if self._new_probes:
            wait([probe.found for probe in self._new_probes], PROBE_SECONDS)
            for probe in self._new_probes:
                if probe.missed:
                    self._take_probe(probe)
            self._new_probes = []
        return {sequence for sequence in self._waiting if sequence.gap > 1}  # Others may have computed its prompt.

    def advance(self, seconds: float, stats: DiskCacheStats) -> None:
        """Put pages in the pool for up to that long, or until a sequence can go on."""
        deadline = self._clock() + seconds
        waiting = len(self._waiting)
        while self._probes or self._restores or self._reads:
            self._collect(deadline, stats)
            self._request_reads()
            for name, restore in list(self._restores.items()):
                if not (restore.sequences and (restore.unrequested or restore.reading)):
                    self._finish(self._restores.pop(name), stats)
            began_at = self._clock()
            if not self._waiting or len(self._waiting) < waiting or began_at >= deadline:
                break
            jobs: list[Future[Any]] = [*self._reads, *(probe.found for probe in self._probes.values())]
            wait(jobs, deadline - began_at, FIRST_COMPLETED)
            self._lag += min(self._clock(), deadline) - began_at
            if self._lag > MAX_LAG_SECONDS:
                self._give_up(stats)
        if not self._waiting:
            self._lag = 0

    def _probe(self, first_page: int, keys: list[bytes], images: PromptImages) -> _Found:
        """This runs on a reader's thread. The sequence holds the pages that it can see before `first_page`."""

        @cache
        def has_page(group: int, index: int) -> bool:
            return index < first_page or self._store.has(Entry(keys[index] + self._manager.key_suffixes[group]))

        def has_snapshot(index: int) -> bool:
            parts = range(self._layout.state_pages)
            return index <= first_page or all(self._store.has(Entry(keys[index - 1], part)) for part in parts)

        known_pages = next((index for index in range(first_page, len(keys)) if not has_page(0, index)), len(keys))
        return _Found(furthest_page(self._layout, images, len(keys), has_page, has_snapshot), known_pages)

    def _take_probe(self, probe: _DiskProbe) -> None:
        """Let a finished probe's sequences go on, or have them wait for what it has found."""
        del self._probes[probe.first_page, probe.keys[-1]]
        found = probe.found.result()
        restore = None if probe.missed else self._restore_for(probe, found.resume_page)
        for sequence in probe.sequences:
            self._manager.note_common_prefix(sequence, found.known_pages)
            _, computed = self._waiting.pop(sequence)
            if restore:
                restore.sequences[sequence] = None
                self._waiting[sequence] = restore, computed

    def _restore_for(self, probe: _DiskProbe, page: int) -> _Restore | None:
        """Returns None if the pool has no room for the pages that the sequences do not hold."""
        layout = self._layout
        keys = probe.keys
        name = probe.first_page, keys[page - 1]
        if name in self._restores:
            return self._restores[name]
        runs = [range(max(probe.first_page, policy.held(page, page).start), page) for policy in layout.policies]
        groups = list(zip(layout.windows, runs, self._manager.key_suffixes, strict=True))
        window_keys = [keys[index] + suffix for window, run, suffix in groups if window for index in run]
        if len(window_keys) - self._pool.count_held(window_keys) + layout.state_pages > self._pool.unclaimed:
            return None

        def entries() -> Iterator[Entry]:
            yield from (Entry(keys[index] + suffix) for _, run, suffix in groups for index in run)
            yield from (Entry(keys[page - 1], part) for part in range(layout.state_pages))

        count = sum(map(len, runs)) + layout.state_pages
        start = probe.first_page * layout.page_tokens
        seconds = self._step_time.seconds(self._step_time.work(start, page * layout.page_tokens - start, 0))
        self._pool.protect(window_keys)
        self._restores[name] = _Restore(page, keys[page - 1], entries(), count, seconds / max(count, 1), window_keys)
        return self._restores[name]

    def _collect(self, deadline: float, stats: DiskCacheStats) -> None:
        """Take in the finished probes, and the finished reads for which there is time, or at least one."""
        for name, probe in list(self._probes.items()):
            if not probe.sequences:
                self._probes.pop(name).found.cancel()
            elif probe.found.done():
                self._take_probe(probe)
        for read in [read for read in self._reads if read.done()]:
            restore, entry, buffer = self._reads.pop(read)
            restore.reading -= 1
            if not read.result():  # The rest is still read, which finds any other damaged files at once.
                stats.failures += 1
            elif restore.sequences:
                stats.read_bytes += len(buffer)
                self._lag = max(0, self._lag - restore.seconds_per_entry)
                self._insert(restore, entry, buffer)
            self._buffers.append(buffer)
            if self._clock() >= deadline:
                break

    def _request_reads(self) -> None:
        """The restore with the least left goes first. Others then find a common prefix in the pool."""
        for restore in sorted(self._restores.values(), key=lambda restore: restore.unrequested):
            while restore.sequences and restore.unrequested and self._buffers:
                entry = next(restore.entries)
                restore.unrequested -= 1
                if not self._refresh(entry):
                    buffer = self._buffers.pop()
                    read = self._readers.submit(self._read, entry, buffer, self._pool.find(entry.key))
                    self._reads[read] = restore, entry, buffer
                    restore.reading += 1

    def _read(self, entry: Entry, buffer: memoryview, likely_page: int | None) -> bool:
        """This runs on a reader's thread. After a start, the first touch of the pool can cost more than the reading."""
        if likely_page is not None:
            self._backend.populate_page(likely_page)
        return self._store.read(entry, buffer)

    def _refresh(self, entry: Entry) -> bool:
        """If the pool has the entry, make it the newest there. Returns whether it has."""
        if entry.state_part is None:
            cached = self._pool.is_cached(entry.key)
            if cached:
                self._pool.release([self._pool.claim(entry.key)])
            return cached
        snapshot = self._pool.snapshot(entry.key)
        if snapshot:
            self._pool.hold_state(snapshot)
            self._pool.release_state(snapshot)
        return snapshot is not None

    def _insert(self, restore: _Restore, entry: Entry, buffer: memoryview) -> None:
        pool = self._pool
        if self._refresh(entry):
            return
        if entry.state_part is not None:
            self._insert_state_part(restore, entry.state_part, buffer)
        elif pool.find(entry.key) is not None or pool.unclaimed:
            number = pool.claim(entry.key)
            self._backend.write_page(number, buffer)
            pool.fill(number, pool.page_tokens)
            pool.release([number])

    def _insert_state_part(self, restore: _Restore, part: int, buffer: memoryview) -> None:
        if not restore.state_parts:
            restore.state = self._pool.claim_state(self._layout.state_pages, evict_protected=True)
            if restore.state:
                self._pool.release_state(restore.state, keep=True)
        restore.state_parts += 1
        if restore.state and restore.state.pages:
            self._backend.write_page(restore.state.pages[part], buffer)

    def _finish(self, restore: _Restore, stats: DiskCacheStats) -> None:
        """Let the sequences go on from whatever has arrived."""
        state = restore.state
        if state and state.pages:
            self._pool.hold_state(state)
            if restore.state_parts == self._layout.state_pages:
                state.position = restore.page * self._layout.page_tokens
                self._pool.publish_state(state, restore.key).retain(Retention.KEPT)
            self._pool.release_state(state)
        for sequence in list(restore.sequences):
            _, computed = self._waiting[sequence]
            self.forget(sequence)
            if sequence.gap > 1:
                self._manager.look_again(sequence)
            skipped = min(sequence.computed, restore.page * self._layout.page_tokens) - computed
            stats.restored_tokens += max(0, skipped)
        self._pool.unprotect(restore.window_keys)

    def _give_up(self, stats: DiskCacheStats) -> None:
        """Reads that are under way keep their buffers until they return, and what they bring is dropped."""
        log.warning("Reading %s is slower than computing, so it stops for %d s.", self._store.folder, RETRY_SECONDS)
        stats.failures += 1
        self._retry_at = self._clock() + RETRY_SECONDS
        while self._restores:
            self._finish(self._restores.popitem()[1], stats)
        for sequence in list(self._waiting):
            self.forget(sequence)
