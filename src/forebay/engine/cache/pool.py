"""The pool of KV pages, which is also the prefix cache.

A page gets its key, a hash of all the tokens up to its end, as soon as those tokens are known, which for a prompt is
before any is computed. Sequences with a common prefix therefore hold the same pages from the start, and whichever of
them has its turn fills the next slots for all.

Every page is held, or idle (cached, and evicted oldest first), or blank, or has never been touched. Idle pages whose
keys are protected are evicted only when there are no others.

A recurrent state takes many pages, which are held, idle and evicted together. They have no records of their own.
"""

from bisect import bisect_left
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile

from forebay.engine.state import Retention, State


@dataclass(slots=True)
class _Page:
    holders: int = 0
    filled: int = 0
    """How many of the page's first slots have their KV."""
    draft_filled: int = 0
    """How many have the draft model's KV too. That model catches up only when it is used."""
    key: bytes | None = None


class PagePool:
    def __init__(self, size: int, page_tokens: int) -> None:
        self.size = size
        self.page_tokens = page_tokens
        self._touched: list[_Page] = []
        self._by_key: dict[bytes, int] = {}
        self._idle: OrderedDict[int | State, None] = OrderedDict()
        self._idle_protected: OrderedDict[int | State, None] = OrderedDict()
        self._protections: Counter[bytes] = Counter()
        self._blank: list[int] = []
        self._held_for_kv = 0
        self._held_for_states = 0
        self.reserved = 0
        """The pages that are promised for states. Until they are claimed, they may stay in use as cache."""
        self._states: set[State] = set()
        self._snapshots: dict[bytes, State] = {}
        self._protected_snapshots: OrderedDict[State, list[bytes]] = OrderedDict()
        """Each protected snapshot, least recently used first, with the keys of the KV pages that it needs."""
        self._protected_for_snapshots = 0
        """The pages of those snapshots and of their KV, with shared pages counted for each snapshot."""

    @property
    def held(self) -> int:
        """The pages that only a preemption can free. States beyond those reserved are held for one step at most."""
        return self._held_for_kv + self.reserved

    @property
    def available(self) -> int:
        return min(self.size - self.held, self.unclaimed)

    @property
    def unclaimed(self) -> int:
        """The pages that nothing holds at this moment, including any that are reserved."""
        return self.size - self._held_for_kv - self._held_for_states

    @property
    def touched(self) -> range:
        return range(len(self._touched))

    def is_cached(self, key: bytes) -> bool:
        """Whether a page has this key and all its slots are filled."""
        return key in self._by_key and self.filled(self._by_key[key]) == self.page_tokens

    def find(self, key: bytes) -> int | None:
        """The page with this key, filled or not. Any later claim or compaction may invalidate the answer."""
        return self._by_key.get(key)

    def count_held(self, keys: Iterable[bytes | None]) -> int:
        """How many of these pages could be claimed at no cost, since a sequence holds them already."""
        return sum(key in self._by_key and self._touched[self._by_key[key]].holders > 0 for key in keys)

    def count_private(self, numbers: Iterable[int]) -> int:
        """How many of these held pages have no second holder."""
        return sum(self._touched[number].holders == 1 for number in numbers)

    def count_private_keys(self, keys: Iterable[bytes], numbers: set[int]) -> int:
        """How many of these keys belong to one of those held pages, and to one that has no second holder."""
        return self.count_private(self._by_key[key] for key in keys if self._by_key.get(key) in numbers)

    def count_known(self, keys: Iterable[bytes]) -> int:
        """How many of these keys, from the first, have a page. It may not have been filled yet."""
        return len(list(takewhile(self._by_key.__contains__, keys)))

    def share(self, table: Sequence[int], first: int) -> float:
        """About how many of a table's pages from index `first` count against it, if shared ones are divided up."""
        private = bisect_left(table, True, lo=first, key=lambda number: self._touched[number].holders == 1)
        shared = (private - first) / self._touched[table[private - 1]].holders if private > first else 0
        return len(table) - private + shared

    def claim(self, key: bytes | None = None) -> int:
        """Hold the page with this key, or else an empty one. The caller has checked `available`."""
        number = self._by_key.get(key) if key else None
        if number is None:
            number = self._empty_page()
            if key:
                self.publish(number, key)
        self._idle.pop(number, None)
        self._idle_protected.pop(number, None)
        page = self._touched[number]
        if not page.holders:
            self._held_for_kv += 1
        page.holders += 1
        return number

    def hold(self, numbers: Iterable[int]) -> None:
        """Take one more hold on each of these pages, which are held already."""
        for number in numbers:
            self._touched[number].holders += 1

    def publish(self, number: int, key: bytes) -> None:
        """Let other sequences find the page by its key, unless another page has that key."""
        if self._by_key.setdefault(key, number) == number:
            self._touched[number].key = key

    def filled(self, number: int) -> int:
        return self._touched[number].filled

    def min_filled(self, tables: Iterable[Sequence[int]], index: int) -> int:
        """How many slots are filled in every table's page at this index."""
        slots = self.page_tokens
        for table in tables:
            filled = self._touched[table[index]].filled
            if filled < slots:
                slots = filled
        return slots

    def fill(self, number: int, slots: int) -> None:
        """Record that the page's first slots have been computed. Any draft KV past them is of rejected tokens."""
        page = self._touched[number]
        if slots >= page.filled:
            page.filled = slots
            page.draft_filled = min(slots, page.draft_filled)

    def clear(self, number: int) -> None:
        """Record that a held page is about to be overwritten, so that none of its slots counts as computed."""
        self._touched[number].filled = 0

    def draft_filled(self, number: int) -> int:
        return self._touched[number].draft_filled

    def fill_draft(self, number: int, slots: int) -> None:
        self._touched[number].draft_filled = slots

    def release(self, numbers: Iterable[int]) -> None:
        """Give up one hold on each page. Pages that become idle will be evicted in this order."""
        for number in numbers:
            page = self._touched[number]
            page.holders -= 1
            if page.holders:
                continue
            self._held_for_kv -= 1
            if page.key and page.filled == self.page_tokens:
                idle = self._idle_protected if page.key in self._protections else self._idle
                idle[number] = None
            else:
                self._erase(number)
                self._blank.append(number)

    def protect(self, keys: Iterable[bytes]) -> None:
        """Have the pages with these keys evicted last, from the next time that they are released."""
        self._protections.update(keys)

    def unprotect(self, keys: Iterable[bytes]) -> None:
        """Undo one `protect`."""
        for key in keys:
            self._protections[key] -= 1
            if self._protections[key]:
                continue
            del self._protections[key]
            number = self._by_key.get(key)
            if number is not None and number in self._idle_protected:
                del self._idle_protected[number]
                self._idle[number] = None

    def claim_state(self, count: int, *, evict_protected: bool) -> State | None:
        """Hold `count` empty pages as a state, if the pool has them."""
        if count > self.unclaimed or not (evict_protected or self._has_unprotected(count)):
            return None
        state = State(tuple([self._empty_page() for _ in range(count)]))
        self._states.add(state)
        self._held_for_states += count
        return state

    def hold_state(self, state: State) -> None:
        if not state.holders:
            self._idle.pop(state, None)
            self._idle_protected.pop(state, None)
            self._held_for_states += len(state.pages)
        state.holders += 1

    def release_state(self, state: State, *, keep: bool = False) -> None:
        """Give up one hold. The last leaves a snapshot idle, and discards any other state unless told to `keep` it."""
        state.holders -= 1
        if state.holders:
            return
        self._held_for_states -= len(state.pages)
        protected = state in self._protected_snapshots
        idle = self._idle_protected if protected else self._idle
        idle[state] = None
        if state.retention is (Retention.KEPT if protected else Retention.FALLBACK):  # It is the least in its queue.
            idle.move_to_end(state, last=False)
        if not (state.key or keep):
            self.discard_state(state)

    def discard_state(self, state: State) -> None:
        """Free a state that nobody holds. It may have been evicted already."""
        self.unpublish_state(state)
        self._idle.pop(state, None)
        self._states.discard(state)
        self._blank += state.pages
        state.pages = ()

    def snapshot(self, key: bytes) -> State | None:
        return self._snapshots.get(key)

    def publish_state(self, state: State, key: bytes) -> State:
        """Make a held state the snapshot with this key, unless there is one. Returns the one that has the key."""
        snapshot = self._snapshots.setdefault(key, state)
        snapshot.key = key
        return snapshot

    def unpublish_state(self, state: State) -> None:
        """Make a snapshot an ordinary state again, which its only holder may overwrite."""
        self._unprotect_snapshot(state)
        if state.key:
            del self._snapshots[state.key]
        state.key = None
        state.retention = Retention.PROVISIONAL

    def protect_snapshot(self, snapshot: State, keys: list[bytes]) -> None:
        """Have a snapshot evicted last, and likewise the KV pages with these keys.

        Beyond half of the pool the least recently protected lose that, or new snapshots would never last until reused.
        Those that have yet to be reused lose it first.
        """
        self.hold_state(snapshot)
        if snapshot not in self._protected_snapshots:
            self._protected_snapshots[snapshot] = []
            self._protected_for_snapshots += len(snapshot.pages)
        if not self._protected_snapshots[snapshot]:
            self._protected_snapshots[snapshot] = keys
            self._protected_for_snapshots += len(keys)
            self.protect(keys)
        self._protected_snapshots.move_to_end(snapshot)
        self.release_state(snapshot)
        while self._protected_for_snapshots > self.size // 2:
            weakest = min(self._protected_snapshots, key=lambda each: each.retention)
            if weakest is snapshot and snapshot.retention is Retention.REUSED:
                break
            self._unprotect_snapshot(weakest)

    def is_protected(self, snapshot: State) -> bool:
        return snapshot in self._protected_snapshots

    def compact(self, count: int) -> dict[int, int]:
        """Evict and renumber until only the first `count` pages are touched. Returns the moves, old to new."""
        if self.size - self.unclaimed > count:
            raise ValueError("Too many pages are held")
        while len(self._touched) - len(self._blank) > count:
            self._evict()
        blank = set(self._blank)
        self._blank = [number for number in self._blank if number < count]
        moves = {number: self._blank.pop() for number in self.touched[count:] if number not in blank}
        for old, new in moves.items():
            page = self._touched[old]
            self._touched[new] = page
            if page.key:
                self._by_key[page.key] = new
        if moves:
            self._idle = _renumbered(self._idle, moves)
            self._idle_protected = _renumbered(self._idle_protected, moves)
            for state in self._states:
                state.pages = tuple(moves.get(number, number) for number in state.pages)
        del self._touched[count:]
        return moves

    def _empty_page(self) -> int:
        if not self._blank:
            if len(self._touched) < self.size:
                self._touched.append(_Page())
                return len(self._touched) - 1
            self._evict()
        return self._blank.pop()

    def _evict(self) -> None:
        """Make the oldest idle page blank, or all the pages of a state if that is older."""
        oldest, _ = (self._idle or self._idle_protected).popitem(last=False)
        if isinstance(oldest, State):
            self.discard_state(oldest)
        else:
            self._erase(oldest)
            self._blank.append(oldest)

    def _has_unprotected(self, count: int) -> bool:
        """Whether that many pages can be claimed without evicting anything that is protected."""
        missing = count - len(self._blank) - (self.size - len(self._touched))
        for entry in self._idle:
            if missing <= 0:
                break
            missing -= len(entry.pages) if isinstance(entry, State) else 1
        return missing <= 0

    def _unprotect_snapshot(self, snapshot: State) -> None:
        keys = self._protected_snapshots.pop(snapshot, None)
        if keys is None:
            return
        self._protected_for_snapshots -= len(snapshot.pages) + len(keys)
        if snapshot in self._idle_protected:
            del self._idle_protected[snapshot]
            self._idle[snapshot] = None
        self.unprotect(reversed(keys))

    def _erase(self, number: int) -> None:
        key = self._touched[number].key
        if key:
            del self._by_key[key]
        self._touched[number] = _Page()


def _renumbered(idle: OrderedDict[int | State, None], moves: dict[int, int]) -> OrderedDict[int | State, None]:
    return OrderedDict.fromkeys(entry if isinstance(entry, State) else moves.get(entry, entry) for entry in idle)
