"""Runs requests from their start to their finish, through as many engines as that takes.

The server process has every token that was reported, and a draw depends only on the tokens and the seed, so a new
engine goes on exactly where a crashed one stopped. A beam search begins again, and leaves out the tokens that it has
given. New requests wait until the interrupted ones are back in the engine.
"""

import asyncio
import logging
import time
from contextlib import suppress
from functools import partial

from forebay.engine.messages import Cancel, EngineReport, SequenceUpdate
from forebay.runtime.errors import EngineFailure, ForebayError
from forebay.serving.generation import Generation
from forebay.serving.metrics import Metrics
from forebay.serving.output import SequenceOutput
from forebay.serving.pacing import UpdatePacer
from forebay.serving.pixels import PixelSource
from forebay.serving.preparer import RequestPreparer
from forebay.serving.supervision.crash_isolation import CrashRecord
from forebay.serving.supervision.engine_client import EngineClient

log = logging.getLogger(__name__)
POISON = "This request stopped the engine repeatedly, so it was failed. Please report it, with the server's log."
NOT_RESUMED = "The engine was restarted, and this request could not go on. The cause is in the log. Send it again."
MIN_PREPARING_SECONDS = 0.5
"""However near its deadline, a request gets this long to load its grammar and adapter, and to find memory."""


class Dispatcher:
    def __init__(
        self, engine: EngineClient, preparer: RequestPreparer, metrics: Metrics, pixels: PixelSource | None = None
    ) -> None:
        self.sequences = 0
        """The number of unfinished sequences, in the engine or waiting for it."""
        self._engine = engine
        self._preparer = preparer
        self._metrics = metrics
        self._pixels = pixels
        self._in_engine: dict[int, tuple[SequenceOutput, Generation]] = {}
        """The sequences that the engine has been given and has not finished, by id."""
        self._pacer = UpdatePacer(self._on_update)
        self._starting: dict[Generation, asyncio.Timeout] = {}
        self._suspended: dict[Generation, CrashRecord] = {}
        """The requests that a crash has interrupted."""
        self._overdue: set[Generation] = set()
        """The requests that are past their deadline, and have sequences that are owed a first token."""
        self._isolated: Generation | None = None
        """The suspect that is being retried with no other suspect in the engine."""
        self._left_waiting = 0
        """The number of sequences that the engine's last step left waiting during that retry."""
        self._resuming: asyncio.Task[None] | None = None
        self._accepting = asyncio.Event()
        self._accepting.set()
        engine.on_report.append(self._on_report)
        engine.on_crash.append(self._suspend)
        engine.on_restart.append(self._on_restart)
        engine.on_shutdown.append(self._fail_all)

    @property
    def outside_engine(self) -> int:
        """The number of sequences that wait in the server process."""
        return self.sequences - len(self._in_engine)

    def unfinished(self) -> list[SequenceOutput]:
        waiting = [output for generation in {*self._starting, *self._suspended} for output in generation.outputs]
        return [*waiting, *(output for output, _ in self._in_engine.values())]

    async def start(self, generation: Generation) -> None:
        """Return once the engine has the request, or its deadline has passed."""
        self._engine.check()
        deadline = generation.request.deadline
        seconds = None if deadline is None else max(deadline - time.monotonic(), MIN_PREPARING_SECONDS)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds) as timeout:
                    self._starting[generation] = timeout
                    while generation.unfinished and generation.sent_digests is None:
                        if self._accepting.is_set():
                            await self._send(generation)
                        else:
                            await self._accepting.wait()
        finally:
            del self._starting[generation]
        generation.raise_if_failed()
        if deadline is not None and generation.unfinished:
            timer = asyncio.get_running_loop().call_later(deadline - time.monotonic(), self._expire, generation)
            generation.while_running.callback(timer.cancel)

    def close(self, generation: Generation) -> None:
        self._abort(generation)
        self._engine.after_commands(generation.while_open.close)

    async def _send(self, generation: Generation) -> None:
        sequences = await self._preparer.prepare(generation)
        if sequences:
            self._in_engine |= {output.id: (output, generation) for output in generation.unfinished_outputs()}
            self._engine.send(sequences)

    def _on_report(self, report: EngineReport) -> None:
        self._metrics.on_report(report)
        if report.step:
            self._left_waiting = report.waiting
        for id, computed in report.prefilled.items():
            if id in self._in_engine:
                output, _ = self._in_engine[id]
                if not (output.begun or output.progress):  # The exact time comes with the first token.
                    output.admitted_at = time.monotonic() - (report.step.seconds if report.step else 0)
                output.begun = True
                if not output.tokens:
                    self._metrics.on_prefill(output, computed - output.request.soft_prompt_length)
        for update in report.updates:
            self._pacer.add(update)
        for request in report.pixel_requests:
            if self._pixels and request.sequence in self._in_engine:
                output, generation = self._in_engine[request.sequence]
                prompt = generation.request.prompts[output.prompt_index]
                self._pixels.answer(request, prompt, generation, partial(self._fail, generation))
        for generation in list(self._overdue):
            self._expire(generation, queue_waits=bool(report.step and report.waiting))
        isolated = self._isolated
        if isolated and isolated.crash_record and any(output.id in report.set_aside for output in isolated.outputs):
            isolated.crash_record.cleared.set()  # Its strikes stay, but nobody waits for its slow post-processor.

    def _on_update(self, update: SequenceUpdate) -> None:
        if update.id not in self._in_engine:  # The update crossed with the sequence's cancellation.
            return
        output, generation = self._in_engine[update.id]
        previous_count = len(output.tokens)
        previous_time = output.last_token_at
        try:
            has_news = output.advance(update, generation.text_allowance)
        except ForebayError as error:
            self._fail(generation, error)
            return
        if generation.crash_record:
            generation.crash_record.note_progress(output)
        if not has_news:
            return
        self._metrics.on_tokens(output, previous_count, previous_time)
        generation.notify(output)
        if update.finish:
            del self._in_engine[update.id]
        if output.finish:
            self._retire(generation, [output])

    def _retire(self, generation: Generation, outputs: list[SequenceOutput]) -> None:
        """Stop counting these sequences, and cancel any that the engine has. Every sequence leaves by this way."""
        self._engine.send([Cancel(output.id) for output in outputs if self._in_engine.pop(output.id, None)])
        generation.unfinished -= len(outputs)
        self.sequences -= len(outputs)
        if not generation.unfinished:
            self._overdue.discard(generation)
            self._preparer.abandon(generation)
            if self._pixels:
                self._pixels.abandon(generation)
            generation.while_running.close()
            if generation.crash_record:
                self._suspended.pop(generation, None)
                generation.crash_record.cleared.set()

    def _abort(self, generation: Generation) -> None:
        if generation.unfinished:
            self._metrics.on_abort(generation.unfinished)
            self._retire(generation, generation.unfinished_outputs())

    def _expire(self, generation: Generation, queue_waits: bool = False) -> None:
        """Finish the sequences of a request whose deadline has passed, except those that are owed a first token.

        A sequence is owed one while the engine has it, unless it has yet to begin and a step has just left sequences
        in the queue (`queue_waits`). It is then taken to be one of those.
        """
        expired = [
            output
            for output in generation.unfinished_outputs()
            if output.progress or output.id not in self._in_engine or (queue_waits and not output.begun)
        ]
        self._overdue.add(generation)
        if not expired:
            return
        self._metrics.on_abort(len(expired))
        self._retire(generation, expired)
        for output in expired:
            output.expire()
            generation.notify(output)

    def _fail(self, generation: Generation, error: ForebayError) -> None:
        generation.fail(error)
        self._abort(generation)

    def _fail_all(self, reason: str) -> None:
        for generation in {*self._running(), *self._suspended}:
            self._fail(generation, EngineFailure(reason))
        for generation, timeout in self._starting.items():
            generation.fail(EngineFailure(reason))
            if not timeout.expired():
                timeout.reschedule(0)

    def _running(self) -> set[Generation]:
        return {generation for _, generation in self._in_engine.values()}

    def _suspend(self, killed: bool) -> None:
        """Hold on to the requests that a crash has interrupted, and count the crash against each."""
        self._accepting.clear()
        if self._resuming:
            self._resuming.cancel()
        isolated = self._isolated
        self._isolated = None
        if isolated and isolated.unfinished <= self._left_waiting < len(self._in_engine):
            isolated = None  # It was still waiting behind others, so the crash says nothing about it.
        for generation in {*self._running(), *self._preparer.abandon_all()}:
            record = generation.crash_record or CrashRecord()
            generation.crash_record = record
            record.add(killed, generation.unfinished_outputs(), generation is isolated)
            if generation.admitted or record.is_suspect:  # Any other request starts again, like a new one.
                self._suspended[generation] = record
        self._in_engine.clear()
        self._pacer.clear()
        if isolated in self._suspended and self._suspended[isolated].is_poison:
            log.error("A request has stopped the engine repeatedly, and has been failed.")
            self._engine.restart_limit.forgive_one()
            self._fail(isolated, EngineFailure(POISON))
        for generation in list(self._overdue):
            self._expire(generation)

    def _on_restart(self) -> None:
        self._resuming = asyncio.create_task(self._resume())

    async def _resume(self) -> None:
        """Give the suspended requests to the new engine.

        Suspects go first, one at a time, so that other requests' prompts cannot keep one from being cleared. Requests
        that still need room for their output go last, since only the others can free that room.
        """

        def order(generation: Generation) -> tuple[bool, bool, int]:
            suspect = self._suspended[generation].is_suspect
            return not generation.admitted, not suspect, generation.outputs[0].id

        for generation in sorted(self._suspended, key=order):
            record = self._suspended.get(generation)
            if record is None:
                continue
            self._isolated = generation if record.is_suspect else None
            self._left_waiting = 0
            try:
                await self._send(generation)
            except ForebayError as error:
                self._fail(generation, error)
            except Exception:
                log.exception("Resuming a request failed.")
                self._fail(generation, EngineFailure(NOT_RESUMED))
            self._suspended.pop(generation, None)
            if self._isolated:
                await record.cleared.wait()
        self._isolated = None
        self._accepting.set()
