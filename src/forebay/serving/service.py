"""A started model: admits requests, routes the engine's updates to them, and knows whether the engine is well."""

import logging
import time

from forebay.engine.messages import Cancel, Ready, Report
from forebay.errors import EngineFailure, InvalidRequest, Overloaded
from forebay.serving.engine_process import EngineProcess
from forebay.serving.generation import Choice, Generation
from forebay.serving.metrics import Metrics
from forebay.serving.prompts import Prompts
from forebay.serving.request import Prompt, Sampling
from forebay.serving.watchdog import Watchdog

log = logging.getLogger(__name__)
STALLED = "The engine has stopped making steps. Restart the server if this lasts."


class Service:
    def __init__(
        self, name: str, source: str, engine: EngineProcess, ready: Ready, prompts: Prompts, capacity: int
    ) -> None:
        self.name, self.source, self.prompts, self.rules = name, source, prompts, prompts.rules
        self.metrics = Metrics(name, ready.plan)
        self._engine, self._capacity = engine, capacity
        self._live: dict[int, tuple[Choice, Generation]] = {}
        self._next_id = 0
        self._lost: str | None = None
        self._watchdog = Watchdog(ready.step_seconds, self._on_stall)

    def fault(self) -> str | None:
        """What is wrong with the engine, if anything."""
        return self._lost or (STALLED if self._watchdog.stalled else None)

    def check_room(self, sequences: int, field: str = "n") -> None:
        """Doors call this before preparing prompts too, so that an overloaded server refuses cheaply."""
        if fault := self.fault():
            raise EngineFailure(fault)
        if sequences > self._capacity:
            raise InvalidRequest(
                f"The request has {sequences} sequences (prompts times n), and this server holds {self._capacity}. "
                "Send it in parts.",
                field,
            )
        if len(self._live) + sequences > self._capacity:
            raise Overloaded(f"The queue is full, with {len(self._live)} sequences in the server. Retry shortly.")

    def generate(self, prompts: list[Prompt], sampling: Sampling, usual_tokens: int | None = None) -> Generation:
        """Start `n` choices for each prompt: all of them, or none. Choice i of prompt p has index p * n + i."""
        self.check_room(len(prompts) * sampling.n)
        requests = self.rules.submissions(self._next_id, prompts, sampling, usual_tokens)
        self._next_id += len(requests)
        now = time.monotonic()
        choices = [Choice(i, request, sampling, self.prompts.tokenizer, now) for i, request in enumerate(requests)]
        generation = Generation(choices, self._cancel)
        self._live |= {choice.request.id: (choice, generation) for choice in choices}
        self._engine.send(requests)
        self._watchdog.expect_report()
        return generation

    async def listen(self) -> None:
        cause = "an internal error; see the server's log"
        try:
            cause = await self._engine.listen(self._on_report)
            log.error("The engine has ended: %s.", cause)
        except Exception:
            log.exception("Handling the engine's report failed.")
        self.end(f"The engine has ended ({cause}). Restart the server.")
        self._on_report(Report())  # Nothing runs any more, and nothing is owed.

    def end(self, reason: str) -> None:
        """Fail every request, present and future."""
        self._lost = reason
        self._fail_all(reason)

    def _fail_all(self, reason: str) -> None:
        for generation in {generation for _, generation in self._live.values()}:
            self._fail(generation, EngineFailure(reason))

    def _fail(self, generation: Generation, failure: EngineFailure) -> None:
        generation.put(failure)
        self._cancel(generation)

    def _on_stall(self) -> None:
        log.error(STALLED)
        self._fail_all(STALLED)

    def _cancel(self, generation: Generation) -> None:
        ids = [choice.request.id for choice in generation.choices]
        if unfinished := [Cancel(id) for id in ids if self._live.pop(id, None)]:
            self.metrics.on_abort(len(unfinished))
            self._engine.send(unfinished)

    def _on_report(self, report: Report) -> None:
        self._watchdog.heard(report.step_seconds)
        self.metrics.on_report(report)
        for update in report.updates:
            if update.id not in self._live:  # It crossed with its cancellation.
                continue
            choice, generation = self._live[update.id]
            previous_at = choice.last_at
            try:
                event = choice.advance(update)
            except EngineFailure as failure:
                self._fail(generation, failure)
                continue
            if event:
                self.metrics.on_event(choice, event, previous_at)
                generation.put(event)
                if event.finish:
                    del self._live[update.id]
                    if not update.finish:
                        self._engine.send([Cancel(update.id)])
        if self._live or report.running or report.waiting:
            self._watchdog.expect_report()
