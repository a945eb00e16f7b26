"""The cache manager of a hybrid model, whose sequences have a recurrent state beside their KV pages.

A state cannot be cut back to fewer tokens, so a sequence resumes only where there is a snapshot. Snapshots are taken at
the ends of pages, and go by those pages' keys. A sequence keeps one at each place where a later prompt is likely to
branch off: the end of a prefix that it has in common with others, the end of its prompt, and the points that its
request names. It also has a provisional one at the last page that it has completed, which is the one that remains at
the end of its reply, or when it is preempted or cancelled.

A prompt's last token is computed for its logits, so a prompt that ends exactly at a snapshot cannot use it. The
snapshots at a common prefix and at a prompt's end therefore have a fallback, which is another one a page earlier.

Each running sequence has the pages of one state reserved, and nothing else about states can keep a request waiting.
A sequence's state may be a snapshot, in which case its next chunk writes to another state, or takes the snapshot over
if there is no room for one. Further states are claimed only once a step has been planned, from whatever is left, and
are held only until that step is recorded. Beams that fork share their state in the same way, so it is never copied.

A snapshot that has been reused, or is at the end of a common prefix, is protected, with the KV pages that it needs.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from forebay.backends.protocol import MAX_SAVES, Chunk
from forebay.engine.cache.branches import Branches
from forebay.engine.cache.manager import Allocation, CacheManager
from forebay.engine.sequence import Sequence
from forebay.engine.state import Retention, State
from forebay.memory.kv_layout import KvLayout

MAX_DRAFT_SHARE = 1 / 4
"""The states for draft tokens may take this much of the pages that no sequence needs, so most of the cache stays."""


@dataclass(slots=True)
class _SequenceStates:
    current: State | None = None
    """The state after the computed tokens, if there are any."""
    writing: list[State] = field(default_factory=list)
    """The states that the planned chunk writes, in order. The last may be the current one."""
    spare: list[State] = field(default_factory=list)
    """A state for each draft token, until the chunk is lengthened."""
    kept: set[int] = field(default_factory=set)
    """The positions at which a snapshot is to be kept."""
    common: set[int] = field(default_factory=set)
    """Those of them that end a prefix which the sequence has in common with others."""
    latest: int = 0
    """The position of the sequence's last snapshot."""


class HybridCacheManager(CacheManager):
    def __init__(self, layout: KvLayout, pages: int, causal: bool) -> None:
        super().__init__(layout, pages, causal)
        self._states: dict[Sequence, _SequenceStates] = {}
        self._branches = Branches(layout.page_tokens)
        self._resumed: dict[Sequence, int] = {}
        """The sequences that have computed nothing since they resumed or forked, and the steps that each sat out."""
        self._overtaken: set[Sequence] = set()
        """The sequences that may find a later snapshot, because another has passed or left their branch."""
        self._draft_pages = 0
        """The pages that the step being planned has claimed for the states of draft tokens."""

    def admit(self, sequence: Sequence, allocation: Allocation) -> None:
        self.pool.reserved += self.layout.state_pages
        states = _SequenceStates()
        self._states[sequence] = states
        super().admit(sequence, allocation)
        if self.causal:
            size = self._page_tokens
            named = [position - position % size for position in sequence.request.branch_points]
            states.common = {sequence.branch_page * size}
            states.kept = {*named, *states.common, self._prompt_end(sequence)}
            self._branches.add(sequence)

    def fork(self, parent: Sequence, child: Sequence) -> None:
        states = self._states[parent]
        assert states.current
        self.pool.reserved += self.layout.state_pages
        self.pool.hold_state(states.current)
        self._states[child] = replace(states, writing=[], spare=[], kept=set(states.kept), common=set(states.common))
        self._resumed[parent] = 0
        self._resumed[child] = 0
        super().fork(parent, child)

    def prune(self, beam: Sequence) -> None:
        """No later prompt will continue this beam, so its provisional snapshot is not made to last."""
        self._states[beam].latest = 0
        super().prune(beam)

    def catch_up(self, sequence: Sequence) -> bool:
        """Resume from a snapshot that another sequence has taken further along a common prefix."""
        if sequence not in self._overtaken:
            return False
        self._overtaken.remove(sequence)
        return self._resume_later(sequence)

    def note_common_prefix(self, sequence: Sequence, pages: int) -> None:
        self._states[sequence].common.add(pages * self._page_tokens)

    def reserve_draft(self, sequence: Sequence) -> bool:
        """A draft token also needs a state, which keeps the one before it in case it is rejected."""
        states = self._states[sequence]
        if not super().reserve_draft(sequence):
            return False
        drafted = len(sequence.tokens) - states.writing[-1].position
        if len(states.spare) > drafted:
            return True
        if len(states.writing) + drafted >= MAX_SAVES:
            return False
        if self._draft_pages > MAX_DRAFT_SHARE * (self.pool.size - self.pool.held):
            return False
        spare = self.pool.claim_state(self.layout.state_pages, evict_protected=False)
        if spare:
            states.spare.append(spare)
            self._draft_pages += self.layout.state_pages
        return spare is not None

    def sitting_out(self) -> set[Sequence]:
        """Sequences that share a snapshot need one more state than they have reserved, if all are to move at once.

        Without room for it, the longest prompt sits out first. Then they take turns, or short ones could starve it.
        """
        sharers = defaultdict(list)
        for sequence in self._resumed:
            snapshot = self._states[sequence].current
            if snapshot and snapshot.holders > 1:
                sharers[snapshot].append(sequence)
        if len(sharers) * self.layout.state_pages <= self.pool.available:
            return super().sitting_out()
        sitting_out = {max(group, key=lambda s: (-self._resumed[s], s.gap, s.rank)) for group in sharers.values()}
        for sequence in sitting_out:
            self._resumed[sequence] += 1
        return sitting_out | super().sitting_out()

    def may_sit_out(self, sequence: Sequence) -> bool:
        return sequence in self._resumed

    def leaders(self, prompts: list[Sequence]) -> list[Sequence]:
        return self._branches.leaders(prompts)

    def with_states(self, sequences: list[Sequence], chunks: list[Chunk]) -> list[Chunk]:
        """The states that the chunks cannot do without are claimed first, so that snapshots get only what is left."""
        self._draft_pages = 0
        rows = [(sequence, self._states[sequence], chunk) for sequence, chunk in zip(sequences, chunks, strict=True)]
        for _, states, chunk in sorted(rows, key=lambda row: _can_overwrite(row[1].current)):
            final = self._final_state(states.current)
            final.position = chunk.end
            states.writing = [final]
        size = self._page_tokens
        for sequence, _, chunk in rows:
            if self.causal and chunk.end // size > chunk.start // size:
                self._claim_snapshots(sequence, chunk)
        return [_with_saves(chunk, states) for _, states, chunk in rows]

    def with_drafts(self, sequence: Sequence, chunk: Chunk) -> Chunk:
        """The chunk writes the state after each token, so the sequence can go on from the last accepted one."""
        states = self._states[sequence]
        final = states.writing.pop()
        for position in range(final.position, chunk.end):
            state = states.spare.pop()
            state.position = position
            states.writing.append(state)
        final.position = chunk.end
        states.writing.append(final)
        return _with_saves(chunk, states)

    def commit(self, sequence: Sequence, start: int, end: int) -> None:
        states = self._states[sequence]
        if self._resumed.pop(sequence, None) is not None and not start % self._page_tokens:
            self.tier.snapshot_kept(sequence, start // self._page_tokens, new=False)
        if states.current and states.current is not states.writing[-1]:
            self.pool.release_state(states.current)
        for state in states.writing:
            if state.position <= sequence.computed and not state.position % self._page_tokens and self.causal:
                self._publish(sequence, state)
            if state.position == sequence.computed:
                states.current = state
            else:
                self.pool.release_state(state)
        states.writing = []
        while states.spare:
            self.pool.release_state(states.spare.pop())
        self._overtaken.update(self._branches.advance(sequence))
        super().commit(sequence, start, end)

    def release(self, sequence: Sequence) -> None:
        """The sequence's snapshots become the newest in the cache, but for the KV pages that they depend on."""
        states = self._states.pop(sequence)
        self._resumed.pop(sequence, None)
        self._overtaken.discard(sequence)
        self._overtaken.update(self._branches.remove(sequence))
        self.pool.reserved -= self.layout.state_pages
        for state in dict.fromkeys([states.current, *states.writing]):
            if state:
                self.pool.release_state(state)
        reached = [position for position in {states.latest, *states.kept} if position <= sequence.computed]
        for position in sorted(reached, reverse=True):
            snapshot = self._snapshot(sequence, position // self._page_tokens)
            if snapshot:
                snapshot.retain(Retention.KEPT)
                self.pool.hold_state(snapshot)
                self.pool.release_state(snapshot)
                self.tier.snapshot_kept(sequence, position // self._page_tokens, new=False)
        super().release(sequence)

    def compact(self, pages: int, running: Collection[Sequence]) -> dict[int, int]:
        """If a step that has been submitted holds more states than fit, each sequence keeps only its final one."""
        if self.pool.size - self.pool.unclaimed > pages:
            for states in (each for each in self._states.values() if each.writing):
                final = states.writing.pop()
                for state in [states.current, *states.writing]:
                    if state and state is not final:
                        self.pool.release_state(state)
                states.current = None
                states.writing = [final]
        return super().compact(pages, running)

    def _resume_later(self, sequence: Sequence) -> bool:
        resumed = super()._resume_later(sequence)
        if resumed:
            self._overtaken.update(self._branches.advance(sequence))
        return resumed

    def _known_pages(self, sequence: Sequence, allocation: Allocation) -> int:
        indices = range(allocation.resume_page, self._shareable_pages(sequence))
        return indices.start + self.pool.count_known(sequence.key(index, self._page_tokens) for index in indices)

    def _can_skip_in(self, sequence: Sequence, index: int) -> bool:
        return False

    def _claim_allocation(self, sequence: Sequence, allocation: Allocation) -> None:
        """A snapshot at a point that the request names counts as reused too: the conversation will come back to it."""
        states = self._states[sequence]
        if states.current:
            self.pool.release_state(states.current)
        resume_page = allocation.resume_page
        for position in sequence.request.branch_points:
            if position // self._page_tokens < resume_page:
                self._protect(sequence, position // self._page_tokens, Retention.REUSED)
        states.current = self._snapshot(sequence, resume_page)
        if states.current:
            if states.current.next_token != sequence.tokens[states.current.position]:
                self._protect_fallback(sequence, resume_page)  # The common prefix ends exactly at the snapshot.
            self._protect(sequence, resume_page, Retention.REUSED)
            self.pool.hold_state(states.current)
            self._resumed[sequence] = 0
        super()._claim_allocation(sequence, allocation)

    def _snapshot(self, sequence: Sequence, page: int) -> State | None:
        """The snapshot at the start of the page with this index, if there is one."""
        return self.pool.snapshot(sequence.key(page - 1, self._page_tokens)) if page > 0 else None

    def _prompt_end(self, sequence: Sequence) -> int:
        """The last position at which the same prompt could resume."""
        return (len(sequence.request.prompt) - 1) // self._page_tokens * self._page_tokens

    def _protect(self, sequence: Sequence, page: int, retention: Retention) -> None:
        """Protect the snapshot at the start of a page, if there is one."""
        snapshot = self._snapshot(sequence, page)
        if snapshot:
            groups = zip(self._policies, self.key_suffixes, strict=True)
            visible = sorted((index, suffix) for policy, suffix in groups for index in policy.held(page, page))
            keys = [sequence.key(index, self._page_tokens) + suffix for index, suffix in visible]
            snapshot.retain(retention)
            self.pool.protect_snapshot(snapshot, keys)

    def _protect_fallback(self, sequence: Sequence, page: int) -> None:
        """Protect the snapshot before the one at this page. The later one protects the KV pages of both."""
        fallback = self._snapshot(sequence, page - 1)
        if fallback:
            fallback.retain(Retention.KEPT)
            self.pool.protect_snapshot(fallback, [])

    def _final_state(self, current: State | None) -> State:
        """The state that a chunk leaves its sequence in."""
        if current and not current.key and _can_overwrite(current):
            return current
        needed = not _can_overwrite(current)
        urgent = needed or (current is not None and self.pool.is_protected(current))
        state = self.pool.claim_state(self.layout.state_pages, evict_protected=urgent)
        if state:
            return state
        assert current and not needed, "A running sequence has a state reserved"
        self.pool.unpublish_state(current)
        return current

    def _claim_snapshots(self, sequence: Sequence, chunk: Chunk) -> None:
        """Claim states for the snapshots within a chunk. One at its end needs none: it is the final state."""
        states = self._states[sequence]
        size = self._page_tokens
        states.common.update(self._branches.positions(sequence))
        states.kept |= states.common
        common = sorted(states.common)
        fallbacks = [position - size for position in [*common, self._prompt_end(sequence)]]
        wanted = dict.fromkeys([*common, *sorted(states.kept), chunk.end - chunk.end % size, *fallbacks])
        for position in [position for position in wanted if chunk.start < position < chunk.end][: MAX_SAVES - 1]:
            existing = self._snapshot(sequence, position // size)
            if existing:
                self._keep(sequence, existing)
                continue
            state = self.pool.claim_state(self.layout.state_pages, evict_protected=position in states.common)
            if state:
                state.position = position
                states.writing.append(state)
        states.writing.sort(key=lambda state: state.position)

    def _keep(self, sequence: Sequence, snapshot: State) -> None:
        """Make a snapshot last at least as long as its position in this sequence calls for."""
        states = self._states[sequence]
        size = self._page_tokens
        position = snapshot.position
        if position in states.common:
            self._protect(sequence, position // size, Retention.KEPT)
        elif position + size in states.common:
            self._protect_fallback(sequence, position // size + 1)
        elif position in states.kept:
            snapshot.retain(Retention.KEPT)
        elif position + size == self._prompt_end(sequence):
            snapshot.retain(Retention.FALLBACK)

    def _publish(self, sequence: Sequence, state: State) -> None:
        """Make a written state a snapshot, in place of the sequence's provisional one."""
        states = self._states[sequence]
        key = sequence.key(state.position // self._page_tokens - 1, self._page_tokens)
        state.next_token = sequence.tokens[state.position] if state.position < len(sequence.tokens) else None
        self._keep(sequence, self.pool.publish_state(state, key))
        if state.retention is not Retention.PROVISIONAL:
            self.tier.snapshot_kept(sequence, state.position // self._page_tokens, new=True)
        earlier = self._snapshot(sequence, states.latest // self._page_tokens)
        if earlier and earlier.retention is Retention.PROVISIONAL and not earlier.holders:
            self.pool.discard_state(earlier)
        states.latest = state.position


def _can_overwrite(state: State | None) -> bool:
    return state is not None and state.holders == 1


def _with_saves(chunk: Chunk, states: _SequenceStates) -> Chunk:
    saves = [(state.position, state.pages) for state in states.writing]
    return replace(chunk, state=states.current.pages if states.current else (), saves=saves)
