"""Keeps the running sequences' page tables, one for each cache group. It is the engine's only way to the pool.

A group's policy (`memory/kv_layout.py`) says which run of its pages a sequence holds. With full attention that is the
pages of all known tokens. With a sliding window it is the window and the next chunk, and the run moves on as tokens are
computed. Pages that it leaves behind stay cached until they are evicted, so later sequences can resume there.

They are most likely to resume where a running sequence branched off a common prefix, such as a system prompt. The
window at that point is evicted last, or a busy pool would lose it between arrivals and compute the whole prefix again.

A position is computed for all groups at once. If one group's page has been evicted, the other groups' cached slots
are therefore written again, with the same values.

A beam that forks holds the same pages as its parent. Both are about to write to the last of them, so the fork gets a
copy of that one, unless it is full.

`states.py` extends this for models with recurrent layers, and `encodings.py` for encoder-decoders. `tier.py` says how a
cache on disk stands behind it.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from forebay.backends.protocol import Chunk, EncoderChunk
from forebay.engine.cache.pool import PagePool
from forebay.engine.cache.resume import furthest_page
from forebay.engine.cache.tier import CacheTier
from forebay.engine.sequence import Sequence
from forebay.memory.kv_layout import KvLayout

NO_PAGE = 0
"""The entry for a page that has left the window. Back ends need a valid number there, and ignore what it holds."""


class Allocation(NamedTuple):
    """The pages that a waiting sequence would get if it were admitted."""

    resume_page: int
    """The index of the page at which it would start."""
    runs: list[range]
    """The indices that it would hold in each group."""
    keys: list[list[bytes]]
    """For each run, the keys of its first pages, which may be shared. The run's other pages are private."""
    state_pages: int
    encoder_keys: Collection[bytes] = ()
    """The keys of all the pages for an encoder's input."""

    @property
    def pages(self) -> int:
        return sum(map(len, self.runs)) + self.state_pages + len(self.encoder_keys)


class CacheManager:
    def __init__(self, layout: KvLayout, pages: int, causal: bool) -> None:
        """Unless the model is `causal`, a token's KV depends on later tokens too, so none is shared or cached."""
        self.layout = layout
        self.pool = PagePool(pages, layout.page_tokens)
        self.guaranteed_pages = pages
        """The part of the pool that will never be taken back. Any further pages are borrowed."""
        self.causal = causal
        self._page_tokens = layout.page_tokens
        self._policies = layout.policies
        self._windowed = any(layout.windows)
        self.key_suffixes = [group.to_bytes(2) if group else b"" for group in range(len(layout.windows))]
        """A page's key in the pool is its key in the sequence, followed by its group's suffix."""
        self.tier = CacheTier()
        self.fork_pages = len(layout.windows) + layout.state_pages
        """The pages that a fork needs of its own, to compute its first token."""
        self._copies: list[dict[int, int]] = []

    @property
    def held(self) -> int:
        return self.pool.held

    @property
    def available(self) -> int:
        return self.pool.available

    def look_up(self, sequence: Sequence) -> Allocation:
        """Find where a waiting sequence can resume. The answer holds until a page is claimed."""
        shareable = self._shareable_pages(sequence)
        resume_page = self._resume_page(sequence, shareable)
        total = self.layout.pages_for(len(sequence.tokens))
        runs = [policy.held(resume_page, total) for policy in self._policies]
        keys = [
            [sequence.key(index, self._page_tokens) + suffix for index in range(run.start, min(run.stop, shareable))]
            for run, suffix in zip(runs, self.key_suffixes, strict=True)
        ]
        return Allocation(resume_page, runs, keys, self.layout.state_pages)

    def has_cached(self, sequence: Sequence, position: int) -> bool:
        """Whether the sequence can probably skip the token at this position. Only `look_up` can tell for sure."""
        index = position // self._page_tokens
        return index < self._shareable_pages(sequence) and self.pool.is_cached(sequence.key(index, self._page_tokens))

    def cost(self, *allocations: Allocation) -> int:
        """How many of the available pages the allocations take together. Those that others hold already are free."""
        keys = [key for each in allocations for run in (*each.keys, each.encoder_keys) for key in run]
        distinct = set(keys)
        return sum(each.pages for each in allocations) - len(keys) + len(distinct) - self.pool.count_held(distinct)

    def admit(self, sequence: Sequence, allocation: Allocation) -> None:
        """Give the sequence its pages, and skip what they hold. The caller has checked the cost."""
        if not sequence.preemptions:
            sequence.branch_page = self._known_pages(sequence, allocation)
        self.pool.protect(self._branch_keys(sequence))
        self._claim_allocation(sequence, allocation)
        self.catch_up(sequence)
        self.tier.admitted(sequence)

    def fork(self, parent: Sequence, child: Sequence) -> None:
        """Give a new beam the pages of one that has computed the same tokens. The caller has checked `fork_pages`."""
        child.computed = parent.computed
        child.first_held = list(parent.first_held)
        child.tables = [list(table) for table in parent.tables]
        whole_pages, slots = divmod(parent.computed, self._page_tokens)
        for table, first in zip(child.tables, child.first_held, strict=True):
            self.pool.hold(table[first:whole_pages])
        if slots:
            copies = {table[-1]: self.pool.claim() for table in parent.tables}
            for table in child.tables:
                table[-1] = copies[table[-1]]
                self.pool.fill(table[-1], slots)
            self._copies.append(copies)
        self.pool.protect(self._branch_keys(child))
        self.tier.forked(parent, child)

    def take_copies(self) -> list[dict[int, int]]:
        """For each fork since the last call, the pages that the back end must copy before anything else is done."""
        copies = self._copies
        self._copies = []
        return copies

    def prune(self, beam: Sequence) -> None:
        """Release a beam that its search has dropped."""
        self.release(beam)

    def look_again(self, sequence: Sequence) -> None:
        """Have a running sequence skip to the furthest place that has been cached since it was admitted."""
        self._resume_later(sequence)
        self.catch_up(sequence)

    def note_common_prefix(self, sequence: Sequence, pages: int) -> None:
        """The sequence has that many pages in common with an earlier one. Only recurrent states have a use for this."""

    def catch_up(self, sequence: Sequence) -> bool:
        """Skip the tokens that another holder of the sequence's pages has computed. Returns whether there were any."""
        position = sequence.computed
        capacity = self.capacity(sequence)
        while position < capacity:
            index, slot = divmod(position, self._page_tokens)
            filled = self.pool.min_filled(sequence.tables, index)
            if filled == slot:
                break
            position += filled - slot
        position = sequence.images.cut_before(position)
        if position == sequence.computed:
            return False
        sequence.skip_to(position)
        if self._windowed:
            self._slide(sequence)
        return True

    def capacity(self, sequence: Sequence) -> int:
        """The position up to which the sequence has pages in every group. The last has the narrowest window."""
        return len(sequence.tables[-1]) * self._page_tokens

    def lacking_pages(self, sequences: Iterable[Sequence]) -> list[Sequence]:
        """The sequences that have known tokens past their capacity. A running search's beam may have no pages yet."""
        size = self._page_tokens
        return [each for each in sequences if not each.tables or len(each.tokens) > len(each.tables[-1]) * size]

    def extend(self, sequence: Sequence) -> bool:
        """Take pages for the known tokens, as far as the policies and the pool allow.

        Returns whether at least the shortest chunk has its pages.
        """
        if not sequence.tables:
            allocation = self.look_up(sequence)
            if self.cost(allocation) > self.available:
                return False
            self.admit(sequence, allocation)
        self._claim(sequence, len(sequence.tokens))
        while sequence.gap > 1 and self.catch_up(sequence):
            self._claim(sequence, len(sequence.tokens))
        return sequence.computed + sequence.min_chunk <= self.capacity(sequence)

    def reserve_draft(self, sequence: Sequence) -> bool:
        """Find a slot for one more token, if there is one without preemption. `commit` returns unused pages."""
        if len(sequence.tokens) == self.capacity(sequence):
            self._claim(sequence, len(sequence.tokens) + 1)
        return len(sequence.tokens) < self.capacity(sequence)

    def can_append(self, sequences: Iterable[Sequence]) -> bool:
        """Whether the pool has pages for one more token of each sequence."""
        full = sum(len(sequence.tokens) == self.capacity(sequence) for sequence in sequences)
        return full * len(self._policies) <= self.pool.available

    def reserve_writes(self, sequence: Sequence, count: int, writing: set[int]) -> int:
        """How many of its next `count` tokens the sequence may compute in a step that writes to the pages `writing`.

        It stops short of a shared page that another sequence is writing or has begun, and short of a bidirectional
        image that it cannot finish. Its own pages join the set.
        """
        start = sequence.computed
        images = sequence.images
        end = images.cut_before(min(start + count, self.capacity(sequence)))
        indices = self._indices(start, end)
        for index in indices:
            pages = [table[index] for table in sequence.tables]
            page_start = index * self._page_tokens
            begun = page_start > start and images.can_cut(page_start) and self._can_skip_in(sequence, index)
            if begun or not writing.isdisjoint(pages):
                return max(0, images.cut_before(page_start) - start)
            writing.update(pages)
        return end - start

    def sitting_out(self) -> set[Sequence]:
        """The sequences that cannot take part in the step being planned, although they have their pages."""
        return self.tier.restoring()

    def may_sit_out(self, sequence: Sequence) -> bool:
        """Whether a step could leave out a sequence that has only its last token to compute."""
        return False

    def encoder_pages(self, sequences: Iterable[Sequence]) -> int:
        """How many pages these sequences need together for their encoder's inputs."""
        return 0

    def commit_encoder(self, sequence: Sequence, chunk: EncoderChunk) -> None:
        """Record that the step being planned has this chunk of the sequence's encoder."""

    def leaders(self, prompts: list[Sequence]) -> list[Sequence]:
        """The sequences that take these prompts' turns. Any holder of a shared KV page can fill it, so each its own."""
        return prompts

    def with_states(self, sequences: list[Sequence], chunks: list[Chunk]) -> list[Chunk]:
        """A planned step's chunks, with the recurrent states that they read and write."""
        return chunks

    def with_drafts(self, sequence: Sequence, chunk: Chunk) -> Chunk:
        """A chunk that has been lengthened by draft tokens, with the states that it must then write."""
        return chunk

    def commit(self, sequence: Sequence, start: int, end: int) -> None:
        """Record a finished chunk, in which the tokens before `sequence.computed` count. Free what is not needed."""
        size = self._page_tokens
        for index in self._indices(start, end):
            filled = min(size, max(0, sequence.computed - index * size))
            for table in sequence.tables:
                self.pool.fill(table[index], filled)
            if filled == size and self.causal:
                for table, suffix in zip(sequence.tables, self.key_suffixes, strict=True):
                    self.pool.publish(table[index], sequence.key(index, size) + suffix)
        self.tier.computed(sequence, start)
        needed = self.layout.pages_for(len(sequence.tokens))
        if len(sequence.tables[0]) > needed:  # These pages were taken for draft tokens that have been rejected.
            self._truncate(sequence, needed)
        if self._windowed and sequence.computed // size > start // size:
            self._slide(sequence)

    def release(self, sequence: Sequence) -> None:
        self.tier.released(sequence)
        self._truncate(sequence, 0)
        self.pool.unprotect(self._branch_keys(sequence))
        while sequence.draft_states:
            self.pool.discard_state(sequence.draft_states.pop())
        sequence.tables = []
        sequence.computed = 0

    def share(self, sequence: Sequence) -> float:
        """About how many pages count against the sequence, if shared ones are divided among their holders."""
        return self.layout.state_pages + sum(
            count * self.pool.share(sequence.tables[group], sequence.first_held[group])
            for group, count in self.layout.alike.items()
        )

    def resize(self, pages: int, guaranteed_pages: int) -> None:
        """The caller has compacted the pool to this size."""
        self.pool.size = pages
        self.guaranteed_pages = guaranteed_pages

    def compact(self, pages: int, running: Collection[Sequence]) -> dict[int, int]:
        """Move everything into the pool's first pages, evicting what does not fit. Returns the moves."""
        moves = self.pool.compact(pages)
        if moves:
            for sequence in running:
                for table in sequence.tables:
                    table[:] = [moves.get(page, page) for page in table]
        return moves

    def draft_computed(self, sequence: Sequence) -> int:
        """How many tokens have the draft model's KV. With a draft model, there is one group and it frees nothing."""
        [table] = sequence.tables
        count = 0
        for page in table:
            slots = self.pool.draft_filled(page)
            count += slots
            if slots < self._page_tokens:
                break
        return count

    def draft_pages(self, sequence: Sequence, start: int, end: int) -> set[int]:
        """The pages to which the draft model writes when it computes these positions."""
        [table] = sequence.tables
        return {table[index] for index in self._indices(start, end)}

    def commit_draft(self, sequence: Sequence, start: int, end: int) -> None:
        """Record that the draft model has computed these positions."""
        [table] = sequence.tables
        for index in self._indices(start, end):
            self.pool.fill_draft(table[index], min(self._page_tokens, end - index * self._page_tokens))

    def _indices(self, start: int, end: int) -> range:
        """The indices of the pages that hold these positions."""
        return range(start // self._page_tokens, -(-end // self._page_tokens))

    def _shareable_pages(self, sequence: Sequence) -> int:
        return sequence.skippable // self._page_tokens if self.causal else 0

    def _known_pages(self, sequence: Sequence, allocation: Allocation) -> int:
        """How many of its first pages a waiting sequence has in common with running or cached ones."""
        return allocation.runs[0].start + self.pool.count_known(allocation.keys[0])

    def _can_skip_in(self, sequence: Sequence, index: int) -> bool:
        """Whether `catch_up` would skip some tokens if the sequence stood at the start of this page."""
        return self.pool.min_filled(sequence.tables, index) > 0

    def _claim_allocation(self, sequence: Sequence, allocation: Allocation) -> None:
        resume_page, runs, keys, *_ = allocation
        sequence.first_held = [run.start for run in runs]
        # The cached pages of all groups are claimed first, since claiming an empty page could evict one of them.
        sequence.tables = [
            [NO_PAGE] * run.start + [self.pool.claim(key) for key in own[: resume_page - run.start]]
            for run, own in zip(runs, keys, strict=True)
        ]
        for table, run, own in zip(sequence.tables, runs, keys, strict=True):
            table += map(self.pool.claim, own[resume_page - run.start :])
            table += [self.pool.claim() for _ in range(len(table), run.stop)]
        sequence.skip_to(resume_page * self._page_tokens)

    def _branch_keys(self, sequence: Sequence) -> list[bytes]:
        """The keys of the windows' pages that another sequence needs to resume where this one branched off."""
        return [
            sequence.key(index, self._page_tokens) + suffix
            for window, policy, suffix in zip(self.layout.windows, self._policies, self.key_suffixes, strict=True)
            if window
            for index in policy.held(sequence.branch_page, sequence.branch_page)
        ]

    def _resume_page(self, sequence: Sequence, limit: int) -> int:
        """The index at which a sequence starts. If it holds all its pages, `catch_up` finds the cached ones."""
        if not (self._windowed or self.layout.state_pages):
            return 0
        size = self._page_tokens
        return furthest_page(
            self.layout,
            sequence.images,
            limit,
            lambda group, index: self.pool.is_cached(sequence.key(index, size) + self.key_suffixes[group]),
            lambda index: self.pool.snapshot(sequence.key(index - 1, size)) is not None,
        )

    def _resume_later(self, sequence: Sequence) -> bool:
        """Exchange a running sequence's pages for those of a later place to resume. Returns whether there was one."""
        allocation = self.look_up(sequence)
        if allocation.resume_page * self._page_tokens <= sequence.computed or not self._fits(sequence, allocation):
            return False
        self._truncate(sequence, 0)
        self._claim_allocation(sequence, allocation)
        return True

    def _fits(self, sequence: Sequence, allocation: Allocation) -> bool:
        """Whether a running sequence can exchange its KV pages for an allocation's."""
        tables = zip(sequence.tables, sequence.first_held, strict=True)
        own = {page for table, first in tables for page in table[first:]}
        claimed_again = sum(self.pool.count_private_keys(keys, own) for keys in allocation.keys)
        cost = self.cost(allocation) - allocation.state_pages + claimed_again
        return cost <= self.pool.available + self.pool.count_private(own)

    def _claim(self, sequence: Sequence, length: int) -> None:
        """Lengthen the tables towards `length` tokens, one index at a time, as far as the policies and pool allow."""
        narrowest = self._policies[-1].held(sequence.computed // self._page_tokens, self.layout.pages_for(length))
        shareable = self._shareable_pages(sequence)
        for index in range(len(sequence.tables[-1]), narrowest.stop):
            groups = [group for group, table in enumerate(sequence.tables) if len(table) == index]
            key = sequence.key(index, self._page_tokens) if index < shareable else None
            keys = [key + self.key_suffixes[group] if key else None for group in groups]
            if len(keys) - self.pool.count_held(keys) > self.pool.available:
                break
            for group, own in zip(groups, keys, strict=True):
                sequence.tables[group].append(self.pool.claim(own))

    def _slide(self, sequence: Sequence) -> None:
        """Release the pages that have left their group's window."""
        current = sequence.computed // self._page_tokens
        first_held = [policy.held(current, current).start for policy in self._policies]
        self._release_runs(sequence, list(map(range, sequence.first_held, first_held)))
        for table, old, new in zip(sequence.tables, sequence.first_held, first_held, strict=True):
            table[old:new] = [NO_PAGE] * (new - old)
        sequence.first_held = first_held

    def _truncate(self, sequence: Sequence, length: int) -> None:
        """Release the pages from index `length` on."""
        tables = zip(sequence.tables, sequence.first_held, strict=True)
        self._release_runs(sequence, [range(max(first, length), len(table)) for table, first in tables])
        for table in sequence.tables:
            del table[length:]

    def _release_runs(self, sequence: Sequence, runs: list[range]) -> None:
        """Release a run of each table. Later indices go first in all groups, so a prefix outlives what follows it."""
        entries = [(index, table[index]) for table, run in zip(sequence.tables, runs, strict=True) for index in run]
        self.pool.release([page for _, page in sorted(entries, reverse=True)])
