"""Holds a request's pieces for a reader on another thread. The loop never waits for that reader."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from typing import cast

from forebay.library.host import Host
from forebay.library.inputs import PreparedInput
from forebay.library.job import RequestJob
from forebay.library.outputs import Output, Piece, Reason, RequestStatus
from forebay.library.perf_metrics import SequenceTimer, StepRecorder
from forebay.outputs.parser import ReplyParser
from forebay.serving.output import TokenEvent


class Mailbox(RequestJob):
    def __init__(self, host: Host, recorder: StepRecorder) -> None:
        super().__init__(host)
        self._recorder = recorder
        self._halt_reason: Reason | None = None
        self.status = RequestStatus.RUNNING
        self._pieces: list[Piece] = []
        self._taken = 0
        self._error: BaseException | None = None
        self._lock = threading.RLock()
        self._on_piece: list[Callable[[], object]] = []
        self._on_done: list[Callable[[], object]] = []

    def start_prepared(self, prepared: PreparedInput, line: asyncio.Lock) -> None:
        self._request = prepared.request
        self._timers = [SequenceTimer(prepared.times) for _ in range(prepared.request.sampling.n)]
        self.start(prepared.request, line)

    def watching(self) -> AbstractContextManager[None]:
        return self._recorder.recording(self.outputs, self._timers)

    def on_event(self, event: TokenEvent) -> None:
        scored = event.token is not None and self._request.sampling.logprobs is not None
        piece = Piece(
            text=event.text,
            token_id=event.token,
            logprob=event.score if scored else None,
            finish_reason=cast(Reason | None, event.finish),
            choice=event.output.index,
        )
        with self._lock:
            if self.running:
                self._pieces.append(piece)
                self._wake()

    def on_done(self, error: BaseException | None) -> None:
        with self._lock:
            if not self.running:
                return
            self._error = error
            if error:
                self.status = RequestStatus.FAILED
            elif self._cancelled:
                self.status = RequestStatus.CANCELLED
            else:
                self.status = RequestStatus.FINISHED
            self._wake()

    @property
    def running(self) -> bool:
        return self.status is RequestStatus.RUNNING

    @property
    def has_unread(self) -> bool:
        return self._taken < len(self._pieces)

    def halt(self, status: RequestStatus, discard_unread: bool = False, reason: Reason | None = None) -> None:
        """Stop the request now. With `discard_unread` it stops where its reader is, even if it has finished since.

        The output's finish reason is the name of the status, unless there is another `reason`.
        """
        with self._lock:
            if discard_unread:
                del self._pieces[self._taken :]
            if discard_unread or self.running:
                self.status = status
                self._halt_reason = reason
                self._error = None
                self._wake()
        self.cancel()

    def when_ready(self, callback: Callable[[], object], whole: bool = False) -> None:
        """Call back once, on any thread, when the request is over or, unless `whole`, has something to read."""
        with self._lock:
            if self._ready(whole):
                callback()
            else:
                (self._on_done if whole else self._on_piece).append(callback)

    def wait(self, whole: bool = False, timeout: float | None = None) -> None:
        if self._ready(whole):
            return
        self._host.check_process()
        ready = threading.Event()
        self.when_ready(ready.set, whole)
        try:
            if not ready.wait(timeout):
                raise TimeoutError(f"The request is still running after {timeout} s.")
        finally:
            self._forget(ready.set)

    async def wait_async(self, whole: bool = False) -> None:
        def wake() -> None:
            with suppress(RuntimeError):  # The caller's loop has closed.
                loop.call_soon_threadsafe(ready.set)

        self._host.check_process()
        loop = asyncio.get_running_loop()
        ready = asyncio.Event()
        self.when_ready(wake, whole)
        try:
            await ready.wait()
        finally:
            self._forget(wake)

    def take(self, limit: int | None = None) -> list[Piece] | None:
        """Return the unread pieces. After the last piece, return None, or raise if the request failed."""
        with self._lock:
            if not self.has_unread and not self.running:
                self._raise_if_failed()
                return None
            pieces = self._pieces[self._taken : None if limit is None else self._taken + limit]
            self._taken += len(pieces)
            return pieces

    def next(self) -> Piece | None:
        while (pieces := self.take(1)) == []:
            self.wait()
        return pieces[0] if pieces else None

    async def next_async(self) -> Piece | None:
        while (pieces := self.take(1)) == []:
            await self.wait_async()
        return pieces[0] if pieces else None

    def output(self) -> Output:
        """Return the whole output of a request that is over."""
        self._raise_if_failed()
        first, *others = map(self._choice_output, range(self._request.sampling.n))
        return replace(first, others=tuple(others))

    def _choice_output(self, index: int) -> Output:
        """Build the output from the pieces, since the caller may have stopped short of what the sequence made."""
        [prompt] = self._request.prompts
        sampling = self._request.sampling
        pieces = [piece for piece in self._pieces if piece.choice == index]
        sequence = self.outputs[index] if pieces else None
        finish = pieces[-1].finish_reason if self.status is RequestStatus.FINISHED else None
        text = "".join(piece.text for piece in pieces)
        deltas = [each for each in ReplyParser(prompt.reply_format).push(text, last=True) if each.stage == "delta"]
        calls = [each for each in deltas if each.block.kind == "call"]
        token_ids = [piece.token_id for piece in pieces if piece.token_id is not None]
        scores = None if sampling.logprobs is None else [piece.logprob for piece in pieces if piece.logprob]
        cumulative_logprob = sequence.beam_logprob if sequence and finish else None
        if cumulative_logprob is None and scores is not None:
            cumulative_logprob = sum(score.logprob for score in scores)
        timer = self._timers[index]
        return Output(
            text=text,
            content="".join(each.text for each in deltas if each.block.kind == "content"),
            reasoning=next((each.text for each in deltas if each.block.kind == "reasoning"), None),
            tool_calls=[sequence.tool_call(each.block, each.text) for each in calls] if sequence else [],
            token_ids=token_ids,
            finish_reason=finish or self._halt_reason or cast(Reason, self.status.value),
            stop_reason=sequence.stop_reason if sequence and finish else None,
            logprobs=scores,
            prompt_token_ids=list(prompt.ids),
            prompt_logprobs=list(sequence.prompt_scores) if sequence and sampling.prompt_logprobs is not None else None,
            cached_tokens=sequence.cached_tokens if sequence else 0,
            drafted_tokens=sequence.drafted_tokens if sequence else 0,
            accepted_tokens=sequence.accepted_tokens if sequence else 0,
            score=sequence.beam_score if sequence and finish else None,
            cumulative_logprob=cumulative_logprob,
            perf_metrics=timer.metrics(len(token_ids), sequence.detokenizing_seconds if sequence else 0),
            draft_metrics=timer.draft_metrics(),
        )

    def _raise_if_failed(self) -> None:
        if self._error:
            raise self._error

    def _ready(self, whole: bool) -> bool:
        return not self.running or (self.has_unread and not whole)

    def _wake(self) -> None:
        while self._on_piece:
            self._on_piece.pop(0)()
        while self._on_done and not self.running:
            self._on_done.pop(0)()

    def _forget(self, callback: Callable[[], object]) -> None:
        with self._lock:
            for callbacks in (self._on_piece, self._on_done):
                if callback in callbacks:
                    callbacks.remove(callback)
