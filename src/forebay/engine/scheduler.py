"""Decides what each step computes. It counts tokens: a decode and a prompt chunk differ only in their length.

A running sequence holds pages for all its known tokens, and a waiting one holds none. Steps run in order, so a page
may go to a later step while an earlier one still writes to it.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

from forebay.backends.protocol import Chunk, Outcome
from forebay.engine.guides import Guide
from forebay.engine.messages import Submit, Update
from forebay.engine.pace import Pace
from forebay.engine.pages import PagePool
from forebay.engine.policies import Policy
from forebay.engine.rows import Rows
from forebay.engine.sequence import Sequence
from forebay.engine.waiting import WaitingQueue

MOST_PASSES = 3
"""Short prompts go first, but the oldest prompt gets at least one step in every four."""
MOST_PREEMPTIONS = 3
"""Then a sequence outranks all priorities. A long prompt could otherwise lose its pages before every first token."""


@dataclass
class Plan:
    sequences: list[Sequence] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    tokens: int = 0
    work: float = 0
    decodes: int = 0
    """Chunks that are just the last token of a sequence that has begun its output."""
    owed: float = 0
    """The part of `work` that no allowance limits: that of single tokens."""
    foreseen: list[tuple[int, Sequence, Chunk]] | None = None

    def live(self) -> list[tuple[int, Sequence, Chunk]]:
        """With their places, those that have not given up their pages since. The others' outcomes are dropped."""
        return [entry for entry in zip(count(), self.sequences, self.chunks) if entry[1].pages is entry[2].pages]


class Scheduler:
    def __init__(
        self, pool: PagePool, pace: Pace, policy: Policy, most_running: int, step_tokens: int, lockstep: bool
    ) -> None:
        """In `lockstep`, nobody is admitted until all who were admitted together have ended."""
        self.pool, self.waiting = pool, WaitingQueue()
        self.running: dict[int, Sequence] = {}
        self.preemptions = 0
        self._pace, self._policy, self._most_running, self._step_tokens = pace, policy, most_running, step_tokens
        self._sequences: dict[int, Sequence] = {}
        self._drafted: dict[int, Sequence] = {}
        self._arrivals = count()
        self._passes, self._lockstep = 0, lockstep

    @property
    def idle(self) -> bool:
        return not self._sequences

    def add(self, request: Submit, rows: Rows | None, guide: Guide | None = None) -> None:
        sequence = self._sequences[request.id] = Sequence(request, next(self._arrivals), rows, guide)
        self.waiting.add(sequence)
        if request.draft:
            self._drafted[request.id] = sequence

    def remove(self, request_id: int) -> None:
        """The one way out, for a finish or a cancellation. The two may cross, so an unknown id is no fault."""
        self._drafted.pop(request_id, None)
        if sequence := self._sequences.pop(request_id, None):
            if request_id in self.running:
                self._vacate(sequence)
            else:
                self.waiting.remove(sequence)

    def compact(self, pages: int) -> dict[int, int]:
        """Get everything into the pool's first pages, by preemption if eviction is not enough. Returns the moves."""
        while self.pool.held > pages:
            self._preempt_last()
        moves = self.pool.compact(pages)
        for sequence in self.running.values() if moves else ():
            sequence.pages[:] = [moves.get(page, page) for page in sequence.pages]
        return moves

    def plan(self) -> Plan:
        self._grow()
        if not (self._lockstep and self.running):
            self._admit()
        plan, prompts = Plan(), []
        for sequence in self.running.values():
            self._catch_up(sequence)
            if sequence.gap == 1:
                self._include(plan, sequence, 1)
                plan.decodes += sequence.generated > 0
            else:
                prompts.append(sequence)
        plan.owed = plan.work
        if prompts:
            self._include_prompts(plan, prompts)
        return plan

    def room_for_guesses(self, plan: Plan) -> float:
        return min(self._step_tokens - plan.tokens, self._policy.lead(self.pool, self.running.values()))

    def foresee(self, plan: Plan, unless: Callable[[Plan], bool]) -> bool:
        """Move on as if a running step were done, so that the next can be planned. No command may precede `record`.

        It refuses, and changes nothing, if what comes next depends on the step's tokens or needs a preemption.
        """
        live, size = plan.live(), self.pool.page_tokens
        if not all(len(chunk.draws) <= 1 and sequence.foreseeable for _, sequence, chunk in live):
            return False
        if sum(len(sequence.tokens) == len(sequence.pages) * size for _, sequence, _ in live) > self.pool.available:
            return False
        if any(sequence.generated < len(sequence.request.draft) for sequence in self._drafted.values()) or unless(plan):
            return False
        for place, sequence, chunk in live:
            sequence.foresee(chunk, place)
            self._fill(sequence, chunk)
            if not sequence.gap:
                self.remove(sequence.request.id)
        plan.foreseen = live
        return True

    def record(self, plan: Plan, outcomes: list[Outcome]) -> list[Update]:
        updates = []
        for place, sequence, chunk in plan.live() if plan.foreseen is None else plan.foreseen:
            if plan.foreseen:
                update = sequence.confirm(chunk, outcomes[place])
            else:
                update = sequence.record(chunk, outcomes[place])
                self._fill(sequence, chunk)
            if update:
                updates.append(update)
                if update.finish:
                    self.remove(update.id)
        return updates

    def _fill(self, sequence: Sequence, chunk: Chunk) -> None:
        size = self.pool.page_tokens
        for index in self.pool.span(chunk.start, chunk.end):
            filled = min(size, max(0, sequence.computed - index * size))
            self.pool.fill(sequence.pages[index], filled)
            if filled == size and not sequence.request.pooled:
                self.pool.publish(sequence.pages[index], sequence.key(index, size))
        if len(sequence.pages) > (needed := -(-len(sequence.tokens) // size)):  # They were taken for guesses.
            self.pool.release(sequence.pages[needed:])
            del sequence.pages[needed:]

    def _grow(self) -> None:
        """Find a page for each new token that needs one, preempting from the back of the ranking."""
        short = [s for s in self.running.values() if len(s.tokens) > len(s.pages) * self.pool.page_tokens]
        for sequence in sorted(short, key=lambda s: s.rank):
            while sequence.pages and not self.pool.available:
                self._preempt_last()
            if sequence.pages:
                sequence.pages.append(self.pool.claim())

    def _preempt_last(self) -> None:
        """Its tokens and seed stay, so it resumes exactly, from whatever of its KV is still cached by then."""
        sequence = max(self.running.values(), key=lambda s: s.rank)
        self._vacate(sequence)
        sequence.preemptions += 1
        sequence.overdue |= sequence.preemptions >= MOST_PREEMPTIONS
        self.waiting.add(sequence)
        self.preemptions += 1

    def _vacate(self, sequence: Sequence) -> None:
        del self.running[sequence.request.id]
        self.pool.release(sequence.pages)
        sequence.pages, sequence.computed = [], 0

    def _admit(self) -> None:
        """Nobody passes a sequence that does not fit yet, or a large one could wait for ever."""
        size = self.pool.page_tokens
        while self.waiting and len(self.running) < self._most_running:
            sequence = self.waiting.first
            pages = len(self.pool.span(0, len(sequence.tokens)))
            keys = [sequence.key(index, size) for index in range(sequence.skippable // size)]
            if not self._policy.admits(self.pool, self.running.values(), sequence, pages - self.pool.count_held(keys)):
                return
            self.running[sequence.request.id] = self.waiting.pop()
            sequence.pages = [*map(self.pool.claim, keys), *(self.pool.claim() for _ in range(pages - len(keys)))]
            sequence.admitted_at = sequence.admitted_at or time.monotonic()

    def _catch_up(self, sequence: Sequence) -> None:
        """Skip the tokens that the cache, or a sequence sharing its pages, has already computed."""
        size, before = self.pool.page_tokens, sequence.computed
        while True:
            index, slot = divmod(sequence.computed, size)
            if (ahead := self.pool.filled(sequence.pages[index]) - slot) == 0:
                break
            sequence.computed += ahead
        if not sequence.preemptions:
            sequence.cached += sequence.computed - before

    def _include(self, plan: Plan, sequence: Sequence, tokens: int) -> Chunk:
        chunk = sequence.chunk(tokens)
        plan.sequences.append(sequence)
        plan.chunks.append(chunk)
        plan.tokens += tokens
        plan.work += self._pace.work(chunk.start, tokens, len(chunk.scored) + len(chunk.draws))
        return chunk

    def _include_prompts(self, plan: Plan, prompts: list[Sequence]) -> None:
        size = self.pool.page_tokens
        allowance = self._pace.allowance(plan.owed, streaming=bool(plan.chunks))
        writing: set[int] = set()
        for sequence in self._in_turn(prompts):
            affordable = self._pace.tokens_within(allowance - plan.work, sequence.computed, sequence.scoring)
            least = sequence.gap if sequence.request.pooled else 1
            tokens = min(sequence.gap, self._step_tokens - plan.tokens, max(affordable, 0 if writing else least))
            if tokens < least:
                break
            span = self.pool.span(sequence.computed, sequence.computed + tokens)
            for index in span:  # Stop short of a shared page that another sequence is writing or has begun.
                page = sequence.pages[index]
                if page in writing or (index > span.start and self.pool.filled(page)):
                    tokens = index * size - sequence.computed
                    break
                writing.add(page)
            if tokens > 0 and self._include(plan, sequence, tokens).draws:
                allowance = self._pace.allowance(plan.owed, streaming=True)  # Its first token is not kept waiting.

    def _in_turn(self, prompts: list[Sequence]) -> list[Sequence]:
        prompts = sorted(prompts, key=lambda s: (*s.rank[:2], s.gap, s.arrival))
        oldest = min(prompts, key=lambda s: s.arrival)
        if prompts[0] is not oldest and self._passes < MOST_PASSES:
            self._passes += 1
            return prompts
        self._passes = 0
        return [oldest, *(s for s in prompts if s is not oldest)]
