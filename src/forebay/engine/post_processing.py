"""Sends a sequence's logits to the caller's post-processor, and samples its token from the logits that come back.

Meanwhile all of the sequence's tokens are computed, so steps go on without it. If the answer is slow, the sequence
gives up its place and its pages, and queues again once the answer has come.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from forebay.backends.protocol import Backend, ChunkOutput
from forebay.engine.messages import Logits, ProcessedLogits, SequenceUpdate
from forebay.engine.scheduler import Scheduler
from forebay.engine.sequence import Sequence
from forebay.engine.step_plan import StepPlan

MAX_HOLD_SECONDS = 1
"""A sequence keeps its place and its pages for this long while it waits for its post-processor."""


@dataclass
class _Exchange:
    """The logits for one token of a sequence, from when they are sent until the token is sampled."""

    sequence: Sequence
    sent_at: float
    answer: bytes = b""
    set_aside: bool = False


class PostProcessing:
    def __init__(self, scheduler: Scheduler, backend: Backend, clock: Callable[[], float]) -> None:
        self._scheduler = scheduler
        self._backend = backend
        self._clock = clock
        self._exchanges: dict[int, _Exchange] = {}
        self._unsent: list[Logits] = []
        self._set_aside: list[int] = []

    @property
    def in_use(self) -> bool:
        """Whether a running sequence has a post-processor. Steps must not overlap then, as `Backend.sample` asks."""
        return any(sequence.task.post_processed for sequence in self._scheduler.running.values())

    @property
    def blocks_all(self) -> bool:
        """Whether there are running sequences, and each is waiting for its post-processor."""
        running = self._scheduler.running
        return bool(running) and all(id in self._exchanges and not self._exchanges[id].answer for id in running)

    def note_outputs(self, plan: StepPlan, outputs: list[ChunkOutput]) -> None:
        """Take the logits of a step that has been recorded. Those computed again after a preemption are dropped."""
        for sequence, output in zip(plan.sequences, outputs, strict=True):
            id = sequence.request.id
            exchange = self._exchanges.get(id)
            if id not in self._scheduler.running:
                if exchange and not exchange.set_aside:  # A sequence that is set aside is held only by its exchange.
                    self.forget(id)
            elif output.logits and not exchange:
                self._exchanges[id] = _Exchange(sequence, self._clock())
                self._unsent.append(Logits(id, sequence.generated, output.logits))

    def take_logits(self) -> list[Logits]:
        unsent = self._unsent
        self._unsent = []
        return unsent

    def take_set_aside(self) -> list[int]:
        ids = self._set_aside
        self._set_aside = []
        return ids

    def answer(self, logits: ProcessedLogits) -> None:
        """An answer may cross a cancellation, or have been meant for an engine that has since crashed."""
        exchange = self._exchanges.get(logits.id)
        if exchange and exchange.sequence.generated == logits.position:
            exchange.answer = logits.values
            if exchange.set_aside:
                exchange.set_aside = False
                self._scheduler.enqueue(exchange.sequence)

    def forget(self, id: int) -> None:
        self._exchanges.pop(id, None)

    def advance(self) -> list[SequenceUpdate]:
        """Sample from the answers that have come, and set aside the sequences whose answers are overdue."""
        updates = []
        for id, exchange in list(self._exchanges.items()):
            if exchange.answer:
                if not exchange.sequence.gap:  # A preempted sequence must get its pages back first.
                    del self._exchanges[id]
                    updates.append(self._sample(exchange.sequence, exchange.answer))
            elif not exchange.set_aside and self._clock() > exchange.sent_at + MAX_HOLD_SECONDS:
                exchange.set_aside = True
                exchange.sequence.preemptions += 1
                self._scheduler.remove(id)
                self._set_aside.append(id)
        return updates

    def _sample(self, sequence: Sequence, logits: bytes) -> SequenceUpdate:
        empty = sequence.chunk(0)
        self._scheduler.masks.charge(sequence)
        last_token = replace(empty, start=empty.end - 1)
        [output] = self._backend.sample(last_token, logits)()
        update = sequence.record(empty, output)
        assert update
        if update.finish:
            self._scheduler.remove(update.id)
        return update
