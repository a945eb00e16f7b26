"""Drafts tokens with a smaller model, which samples with the same settings and the same noise as the target model.

The draft model's KV goes by the target's page numbers, so it is held, shared, cached and evicted with those pages. The
draft model computes nothing for a sequence until a draft token is wanted, and must then catch up. If it has
recurrent layers, it catches up from its own state (`draft_states.py`).
"""

from collections.abc import Callable, Iterable
from dataclasses import replace

from forebay.backends.protocol import Backend, Chunk, SampleRow, SamplingParams
from forebay.engine.cache.manager import CacheManager
from forebay.engine.messages import DraftPass
from forebay.engine.sequence import Sequence
from forebay.engine.speculation.draft_states import DraftStates
from forebay.engine.speculation.speculator import Draft, Proposal
from forebay.engine.step_time import StepTimeModel

PRIOR = 0.75
MIN_HORIZON = 32
"""Catching up must pay within as many tokens as the sequence has generated so far, or this many."""
STALE_SECONDS = 60
"""After this long unused, the draft model's times are forgotten, or a slow spell would rule it out for good."""


class DraftModel:
    def __init__(
        self, backend: Backend, cache: CacheManager, target: StepTimeModel, vocab: int, clock: Callable[[], float]
    ) -> None:
        self._backend = backend
        self._cache = cache
        self._states = DraftStates(cache.pool, backend.state_pages) if backend.state_pages else None
        self._target = target
        self._vocab = min(vocab, backend.shape.vocab)
        self._clock = clock
        self._step_time = StepTimeModel(backend.costs)
        """Draft times are stored as multiples of the target's decode step, so they hold when the machine slows."""
        self._quickest = 0.0
        self._used_at = clock()
        self._passes: list[DraftPass] = []

    def warm_up(self) -> None:
        """Measure a step of one token. This writes to the first pages, so the pool must be empty."""
        saves = [(1, tuple(range(1, 1 + self._backend.state_pages)))] if self._states else []
        chunks = [Chunk([0], 0, 1, [[0]], [SampleRow(SamplingParams(), 1)], saves=saves)]
        self._quickest = min(self._run(chunks)[1] for _ in range(3))
        self._forget_times()

    def propose(self, draft: Draft) -> Proposal | None:
        sequence = draft.sequence
        length = len(sequence.tokens)
        if length > self._backend.shape.context:
            return None
        start = self._first_needed(draft)
        catching_up = self._step_time.relative_time(self._step_time.work(start, length - start, 1)) - 1
        horizon = min(sequence.remaining, max(sequence.generated, MIN_HORIZON))
        return Proposal(
            kind="model, later token" if draft.tokens else "model, first token",
            prior=PRIOR,
            work=self._step_time.work(length - 1, 1, 1),
            catch_up_time=self._step_time.decode_seconds * catching_up / horizon,
        )

    def relative_time(self, work: float) -> float:
        if self._clock() > self._used_at + STALE_SECONDS:
            self._forget_times()
        return self._step_time.seconds(work)

    def draft(self, proposals: dict[Draft, Proposal], relative_time: float) -> Iterable[int | None]:
        chunks: dict[Draft, Chunk] = {}
        budget = self._step_time.work_within(relative_time / self._step_time.decode_seconds)
        room = self._backend.step_tokens
        work = 0.0
        writing: set[int] = set()
        for draft in sorted(proposals, key=lambda draft: proposals[draft].catch_up_time):
            sequence = draft.sequence
            start = self._first_needed(draft)
            affordable = self._step_time.tokens_within(budget - work, start, scoring=False)
            end = min(len(sequence.tokens), start + room, start + affordable)
            pages = self._cache.draft_pages(sequence, start, end)
            if end > start and writing.isdisjoint(pages) and self._knows_tokens(sequence, start):
                samples = [replace(draft.samples[-1], top=None)] if end == len(sequence.tokens) else []
                chunk = Chunk(sequence.tokens, start, end, sequence.tables, samples)
                ready = self._states.attach(draft, chunk) if self._states else chunk
                if not ready:
                    continue
                chunks[draft] = ready
                work += self._step_time.work(start, end - start, len(samples))
                room -= end - start
                writing |= pages
        tokens: dict[Draft, int | None] = {}
        if chunks:
            sampled, spent = self._run(list(chunks.values()))
            self._step_time.observe(work, spent)
            tokens = dict(zip(chunks, sampled, strict=True))
            ids = [draft.sequence.request.id for draft, token in tokens.items() if token is not None]
            self._passes.append(DraftPass(spent * self._target.decode_seconds, ids))
        for draft, chunk in chunks.items():
            self._cache.commit_draft(draft.sequence, chunk.start, chunk.end)
            if self._states:
                self._states.release(draft)
        return map(tokens.get, proposals)

    def take_passes(self) -> list[DraftPass]:
        """The forward passes since this was last called."""
        passes = self._passes
        self._passes = []
        return passes

    def _first_needed(self, draft: Draft) -> int:
        """The first position that the draft model must compute. The last is computed in any case, for its logits."""
        if self._states:
            return self._states.position(draft)
        return min(self._cache.draft_computed(draft.sequence), len(draft.sequence.tokens) - 1)

    def _knows_tokens(self, sequence: Sequence, start: int) -> bool:
        """Two models with one tokenizer may still pad their vocabularies differently."""
        task = sequence.task
        banned = (*task.banned_ids, *task.banned_first_ids, *(word[-1] for word in task.bad_words))
        return max((*task.stop_ids, *task.params.logit_bias, *banned, *sequence.tokens[start:])) < self._vocab

    def _run(self, chunks: list[Chunk]) -> tuple[list[int | None], float]:
        """Returns each chunk's token, if it has one that the target knows, and the relative time taken."""
        began_at = self._clock()
        outputs = self._backend.submit(chunks)()
        self._used_at = self._clock()
        sampled = [output.sampled[0] if output.sampled else None for output in outputs]
        tokens = [each[0] if each and each[0] < self._vocab else None for each in sampled]
        return tokens, (self._used_at - began_at) / self._target.decode_seconds

    def _forget_times(self) -> None:
        self._step_time = StepTimeModel(self._backend.costs)
        self._step_time.observe(1, self._quickest)
        self._used_at = self._clock()
