"""Divides a step's budget among the running sequences: first the decodes that it owes, then the others and prompts.

It counts tokens: a decode and a prompt chunk differ only in their length. An encoder-decoder's input is a prompt like
any other, whose turns go first to the encoder's tiles and then to the decoder's tokens. A prompt with images
spends its turn on the tokens that are ready, and then on the vision tower's tiles for its next views.

A bidirectional image cannot be cut between its tokens. If it is too much for one step, it goes through a few of the
decoder's blocks in each. Its sequence and its pages count nothing as computed until the last block, so the work can be
dropped at any time. One image is suspended at a time, and a prompt that has to wait for it gives it its turn.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import count
from typing import NamedTuple

from forebay.backends.protocol import Chunk, EncoderChunk, ViewChunk
from forebay.engine.cache.manager import CacheManager
from forebay.engine.fairness import FairQueue
from forebay.engine.images.tower import TowerScheduler
from forebay.engine.images.views import View
from forebay.engine.mask_budget import MaskBudget
from forebay.engine.sequence import Sequence
from forebay.engine.step_time import MAX_STREAMING_TIME, StepTimeModel

MAX_SKIPPED_TURNS = 3
"""Short prompts go first, but the oldest prompt gets at least one step in every four."""

Row = tuple[int, Sequence, Chunk]
"""A chunk with its index in the step and its sequence."""


class _Suspended(NamedTuple):
    """An image that has been planned through some of the decoder's blocks."""

    tables: list[list[int]]
    start: int
    next_block: int

    def belongs_to(self, sequence: Sequence) -> bool:
        """A sequence gets new tables whenever it gives up its pages."""
        return sequence.tables is self.tables and sequence.computed == self.start


@dataclass
class StepPlan:
    sequences: list[Sequence] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    encoder_chunks: dict[Sequence, EncoderChunk] = field(default_factory=dict)
    """The encoder's work, which runs before the `chunks`, by the sequence that had the turn."""
    encoded: dict[int, range] = field(default_factory=dict)
    """The same work as a share of the input's tokens, by the sequence's id. Work on images counts as none."""
    view_chunks: dict[View, ViewChunk] = field(default_factory=dict)
    """The vision tower's work. Its outputs are for later steps."""
    unfinished: Chunk | None = None
    """An image that the step leaves suspended. It is submitted after the `chunks`, and has nothing to record."""
    tokens: int = 0
    work: float = 0
    decodes: int = 0
    """The number of chunks that are just the last token of a sequence that has begun its output."""
    owed: float = 0
    """The part of `work` that no budget limits: that of the single tokens which fairness guarantees."""
    advanced: list[Row] | None = None
    """The rows that were live when `advance_early` moved on, if it did."""

    @property
    def empty(self) -> bool:
        return not (self.chunks or self.encoder_chunks or self.view_chunks or self.unfinished)

    @property
    def has_blocks(self) -> bool:
        return bool(self.unfinished) or any(chunk.blocks for chunk in self.chunks)

    @property
    def only_images(self) -> bool:
        """Whether the step has just the tower's tiles and an image's blocks."""
        return not self.encoder_chunks and all(chunk.blocks for chunk in self.chunks)

    @property
    def abandoned(self) -> bool:
        """Whether all its sequences have left since it was planned. Work on images is kept in any case."""
        if self.view_chunks or self.unfinished:
            return False
        return not (self.live() or any(sequence.tables for sequence in self.encoder_chunks))

    def add(self, sequence: Sequence, chunk: Chunk) -> None:
        self.sequences.append(sequence)
        self.chunks.append(chunk)
        self.tokens += chunk.end - chunk.start

    def reached(self, rows: Iterable[tuple[Sequence, Chunk]]) -> dict[int, int]:
        """How many tokens of input and output the step leaves computed, for the encoder's work and for these rows."""
        reached = {id: tokens.stop for id, tokens in self.encoded.items()}
        return reached | {sequence.request.id: sequence.position_for_client(chunk.end) for sequence, chunk in rows}

    def live(self) -> list[Row]:
        """The rows whose sequences still hold the pages that they were planned with. Other outputs are dropped."""
        return [row for row in zip(count(), self.sequences, self.chunks) if row[1].tables is row[2].tables]


class StepPlanner:
    def __init__(
        self,
        cache: CacheManager,
        tower: TowerScheduler | None,
        step_time: StepTimeModel,
        queue: FairQueue,
        masks: MaskBudget,
        decodes_may_wait: bool,
    ) -> None:
        """Unless `decodes_may_wait`, a step owes every running sequence its next token."""
        self._cache = cache
        self._tower = tower
        self._step_time = step_time
        self._queue = queue
        self._masks = masks
        self._decodes_may_wait = decodes_may_wait
        self._skipped_turns = 0
        self._plans = 0
        self._suspended: _Suspended | None = None

    def plan(self, ready: list[Sequence], further_beams: list[Sequence]) -> StepPlan:
        """Plan a step for sequences that have their pages. `ready` has one beam of each search."""
        self._plans += 1
        decodes = []
        prompts = []
        for sequence in (*ready, *further_beams):
            if sequence.gap == 1 and not (sequence.encoder_gap or sequence.has_images_ahead):
                decodes.append(sequence)
            else:
                prompts.append(sequence)
        if self._tower:
            prompts = self._without_stalled(self._tower, prompts)
        if self._suspended and not any(map(self._suspended.belongs_to, prompts)):
            self._suspended = None
        plan = StepPlan()
        self._masks.begin_step(decodes + prompts, MAX_STREAMING_TIME * self._step_time.decode_seconds)
        self._include_decodes(plan, decodes, set(further_beams), beside_prompts=bool(prompts))
        if prompts:
            self._include_prompts(plan, prompts)
        plan.chunks = self._cache.with_states(plan.sequences, plan.chunks)
        self._masks.repay(self._step_time.seconds(plan.work))
        return plan

    def _without_stalled(self, tower: TowerScheduler, prompts: list[Sequence]) -> list[Sequence]:
        """Assign the tower's work, and leave out the prompts that can only wait for it or for pixels."""
        tower.assign([sequence for sequence in self._cache.leaders(prompts) if sequence.has_images_ahead])
        return [sequence for sequence in prompts if not sequence.has_images_ahead or tower.can_advance(sequence)]

    def _chunk(self, sequence: Sequence, tokens: int) -> Chunk:
        chunk = sequence.chunk(tokens)
        if self._tower and sequence.has_images_ahead:
            chunk = self._tower.with_outputs(sequence, chunk)
        sequence.last_step = self._plans
        self._masks.charge(sequence)
        return chunk

    def _include(self, plan: StepPlan, sequence: Sequence, tokens: int) -> Chunk:
        chunk = self._chunk(sequence, tokens)
        plan.add(sequence, chunk)
        logit_rows = len(chunk.scored) + len(chunk.samples)
        plan.work += self._step_time.work(chunk.start, tokens, logit_rows, chunk.encoder_length)
        return chunk

    def _needs_blocks(self, sequence: Sequence, work: float) -> bool:
        """Whether the sequence is at an image that is suspended, or that can be and is more than this much work."""
        if self._step_time.blocks == 1 or sequence.min_chunk == 1:
            return False
        if self._suspended and self._suspended.belongs_to(sequence):
            return True
        return self._step_time.tokens_within(work, sequence.computed, sequence.scoring) < sequence.min_chunk

    def _include_blocks(
        self, plan: StepPlan, sequence: Sequence, budget: float, min_blocks: int, writing: set[int]
    ) -> None:
        """Take the sequence's next image through as many blocks as the budget allows."""
        start = sequence.computed
        tokens = sequence.min_chunk
        if plan.has_blocks or plan.tokens + tokens > self._cache.layout.step_tokens:
            return
        if tokens == sequence.gap and not self._masks.allows(sequence):
            return
        first = self._suspended.next_block if self._suspended else 0
        affordable = self._step_time.blocks_within(budget - plan.work, start, tokens, sequence.scoring, first)
        blocks = range(first, first + max(min_blocks, affordable))
        if not (blocks and self._cache.reserve_writes(sequence, tokens, writing)):
            return
        chunk = replace(self._chunk(sequence, tokens), blocks=blocks)
        plan.work += self._step_time.blocks_work(start, tokens, len(chunk.scored) + len(chunk.samples), blocks)
        if blocks.stop < self._step_time.blocks:
            plan.unfinished = chunk
            plan.encoded[sequence.request.id] = range(start, start)
            self._suspended = _Suspended(sequence.tables, start, blocks.stop)
        else:
            plan.add(sequence, chunk)
            self._suspended = None

    def _include_encoder(self, plan: StepPlan, sequence: Sequence, budget: float, min_tiles: int) -> None:
        """Include as much as the budget allows of any work that the encoder has left for the sequence."""
        encoding = sequence.encoding
        if not (encoding and encoding.gap):
            return
        page_tokens = self._cache.layout.page_tokens
        tiles = max(min_tiles, self._step_time.tiles_within(budget - plan.work, encoding, page_tokens))
        if tiles:
            plan.work += self._step_time.encoder_work(encoding, page_tokens, tiles)
            chunk = sequence.encoder_chunk(tiles, page_tokens)
            plan.encoder_chunks[sequence] = chunk
            plan.encoded[sequence.request.id] = range(encoding.tokens_for(chunk.start), encoding.tokens_for(chunk.end))
            self._cache.commit_encoder(sequence, chunk)

    def _include_views(self, plan: StepPlan, sequence: Sequence, budget: float, min_tiles: int) -> bool:
        """Include as much as the budget allows of the tower's work for the sequence. Returns whether all of it fit."""
        if not self._tower:
            return True
        for view in self._tower.unfinished(sequence):
            tiles = max(min_tiles, self._tower.tiles_within(view, budget - plan.work))
            min_tiles = 0
            if tiles:
                plan.work += self._tower.work(view, tiles)
                plan.view_chunks[view] = self._tower.next_chunk(view, tiles)
                plan.encoded[sequence.request.id] = range(sequence.computed, sequence.computed)
            if view.has_tiles_left:
                return False
        return True

    def _include_decodes(
        self, plan: StepPlan, decodes: list[Sequence], further_beams: set[Sequence], beside_prompts: bool
    ) -> None:
        """Include the decodes that the step owes. The others take turns in its budget, or in half of that.

        A search is owed what one sequence is, so its `further_beams` are among the others.
        """
        unowed = [sequence for sequence in decodes if sequence in further_beams]
        decodes = [sequence for sequence in decodes if sequence not in further_beams]

        def include(sequence: Sequence) -> None:
            if self._masks.allows(sequence):
                self._include(plan, sequence, 1)
                if sequence.generated:
                    plan.decodes += 1

        # Choices with a slow grammar keep their order, so that the first reaches the limit that fails them all.
        slow_requests = {s.group for s in decodes if s.matcher and s.matcher.slow}
        slow_steps: dict[int, int] = {}
        for sequence in (s for s in decodes if s.group in slow_requests):
            slow_steps[sequence.group] = max(sequence.last_step, slow_steps.get(sequence.group, -1))
        decodes.sort(key=lambda s: slow_steps.get(s.group, s.last_step))
        owed, optional = self._queue.share_decodes(decodes) if self._decodes_may_wait else (decodes, [])
        for sequence in owed:
            include(sequence)
        plan.owed = plan.work
        limit = self._step_time.work_budget(plan.owed, streaming=True)
        if beside_prompts:
            limit = (plan.owed + limit) / 2
        for sequence in sorted(optional + unowed, key=lambda s: s.last_step) if unowed else optional:
            if plan.work >= limit:
                break
            include(sequence)

    def _include_prompts(self, plan: StepPlan, prompts: list[Sequence]) -> None:
        """Give the prompts, in turn, what is left of the step's budget. The first gets a chunk even if none is."""
        budget = self._step_time.work_budget(plan.owed, streaming=bool(plan.chunks))
        writing: set[int] = set()
        decode_work = plan.work
        prompts = self._in_turn(prompts)
        self._queue.note_prefill(prompts[0])
        for turn, sequence in enumerate(self._cache.leaders(prompts)):
            self._include_encoder(plan, sequence, budget, min_tiles=0 if turn else 1)
            if sequence.encoder_gap:
                break
            ready = self._tower.ready_tokens(sequence) if self._tower else sequence.gap
            first = not (writing or plan.view_chunks)
            if ready and self._needs_blocks(sequence, budget - plan.work):
                owner = next(filter(self._suspended.belongs_to, prompts)) if self._suspended else sequence
                self._include_blocks(plan, owner, budget, 1 if first else 0, writing)
            elif ready:
                tokens = min(ready, self._affordable_tokens(plan, sequence, budget, first))
                if not tokens:
                    break
                if not self._masks.allows(sequence):  # The last token needs a mask.
                    tokens = min(tokens, sequence.gap - 1)
                tokens = self._cache.reserve_writes(sequence, tokens, writing)
                if tokens and self._include(plan, sequence, tokens).samples:
                    # The step has a first token to deliver, so it is kept as short as one with streams.
                    budget = self._step_time.work_budget(plan.owed, streaming=True)
            if not self._include_views(plan, sequence, budget, min_tiles=1 if plan.work == decode_work else 0):
                break

    def _affordable_tokens(self, plan: StepPlan, sequence: Sequence, budget: float, first: bool) -> int:
        """The longest chunk that the step has room for, or 0. The `first` prompt's shortest may exceed the budget."""
        # Unless the model is causal, every token sees every other, so a sequence cannot be cut.
        min_tokens = sequence.min_chunk if self._cache.causal else sequence.gap
        left = budget - plan.work
        tokens = self._step_time.tokens_within(left, sequence.computed, sequence.scoring, sequence.encoder_length)
        if first:
            tokens = max(tokens, min_tokens)
        tokens = min(tokens, self._cache.layout.step_tokens - plan.tokens)
        return tokens if tokens >= min_tokens else 0

    def _in_turn(self, prompts: list[Sequence]) -> list[Sequence]:
        prompts = self._queue.order_prompts(prompts)
        oldest = min(prompts, key=lambda s: s.arrival)
        if prompts[0] is not oldest and self._skipped_turns < MAX_SKIPPED_TURNS:
            self._skipped_turns += 1
            return prompts
        self._skipped_turns = 0
        return [oldest, *(s for s in prompts if s is not oldest)]
