"""Runs the caller's logits post-processors, on threads of their own, for the logits that the engine reports.

A callback is called once for each token. Its last answer is kept, because a restarted engine may ask for it again.
"""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forebay.backends.scores import LOWEST
from forebay.engine.messages import EngineReport, Ids, ProcessedLogits
from forebay.library.host import Host
from forebay.runtime.errors import ForebayError, InvalidRequest, StartupError, quoted
from forebay.serving.output import SequenceOutput

log = logging.getLogger(__name__)
BATCHED = "batched"
FORBIDDEN = 4 * LOWEST
"""A forbidden token loses to a banned one. Even with a penalty, it beats those that a constraint has masked."""
LogitsArray = NDArray[np.float32]
PostProcessor = Callable[[int, LogitsArray, list[list[int]], None, int | None], object]
"""It takes the request's id, logits of shape [1, 1, vocabulary], the ids so far, no stream, and the client's id."""
BatchedPostProcessor = Callable[[list[int], list[LogitsArray], list[list[list[int]]], None, list[int | None]], object]


@dataclass(frozen=True)
class PostProcessedRequest:
    id: int
    client_id: int | None
    name: str
    input_ids: Ids
    """The ids that come before the output, in the callback's argument."""
    fail: Callable[[ForebayError], None]
    """The loop calls this to finish the request with an error."""


@dataclass
class _Sequence:
    request: PostProcessedRequest
    output: SequenceOutput
    calls: "SimpleQueue[list[_Call] | None]"
    position: int = -1
    """The position in the output that the callback was last called for."""
    answer: ProcessedLogits | None = None
    open: bool = True


@dataclass
class _Call:
    sequence: _Sequence
    position: int
    logits: LogitsArray

    @property
    def ids(self) -> list[list[int]]:
        return [[*self.sequence.request.input_ids, *self.sequence.output.tokens[: self.position]]]


class Callbacks:
    """The post-processors that requests may name."""

    def __init__(self, named: Mapping[str, PostProcessor] | None, batched: BatchedPostProcessor | None) -> None:
        named = named or {}
        if not (isinstance(named, Mapping) and all(map(callable, named.values()))):
            raise StartupError("logits_post_processor_map must be a dictionary of functions by name.")
        if BATCHED in named:
            raise StartupError(f"The name {BATCHED!r} stands for logits_post_processor_batched. Choose another.")
        if not (batched is None or callable(batched)):
            raise StartupError("logits_post_processor_batched must be a function.")
        self._named = dict(named)
        self._batched = batched

    def check_name(self, name: str) -> None:
        if name not in self._named and not (name == BATCHED and self._batched):
            keyword = "logits_post_processor_batched" if name == BATCHED else "logits_post_processor_map"
            problem = f"There is no logits post-processor named {quoted(name)}. Give it in {keyword}."
            raise InvalidRequest(problem, "logits_post_processor_name")

    def run(self, calls: list[_Call]) -> list[Any]:
        """Call one post-processor, which is the batched one if there are several calls. Return each call's logits."""
        requests = [call.sequence.request for call in calls]
        logits = [call.logits for call in calls]
        ids = [call.ids for call in calls]
        if requests[0].name == BATCHED and self._batched:
            self._batched([each.id for each in requests], logits, ids, None, [each.client_id for each in requests])
            return logits
        [request] = requests
        returned = self._named[request.name](request.id, logits[0], ids[0], None, request.client_id)
        return logits if returned is None else [returned]


class PostProcessors:
    """Each request has a thread, except that those of the batched post-processor share one.

    The methods without an underscore are for the loop.
    """

    def __init__(self, host: Host, callbacks: Callbacks) -> None:
        self._host = host
        self._callbacks = callbacks
        self._sequences: dict[int, _Sequence] = {}
        self._batched_calls: SimpleQueue[list[_Call] | None] | None = None
        self._batched_lock = threading.Lock()
        """The thread of requests that have been cancelled may still be in the callback when the next thread starts."""

    @contextmanager
    def serving(self, request: PostProcessedRequest, outputs: list[SequenceOutput]) -> Iterator[None]:
        batched = request.name == BATCHED
        calls = self._batched_calls if batched else None
        if calls is None:
            calls = SimpleQueue()
            threading.Thread(target=self._work, args=(calls, batched), name="forebay-logits", daemon=True).start()
        if batched:
            self._batched_calls = calls
        self._sequences |= {output.id: _Sequence(request, output, calls) for output in outputs}
        try:
            yield
        finally:
            for output in outputs:
                sequence = self._sequences.pop(output.id)
                sequence.open = False
                sequence.answer = None
            if not any(sequence.calls is calls for sequence in self._sequences.values()):
                calls.put(None)
                if batched:
                    self._batched_calls = None

    def on_report(self, report: EngineReport) -> None:
        by_thread: dict[SimpleQueue[list[_Call] | None], list[_Call]] = {}
        for logits in report.logits:
            sequence = self._sequences.get(logits.id)
            if sequence is None or sequence.output.finish:
                continue
            if logits.position > sequence.position:
                sequence.position = logits.position
                sequence.answer = None
                values = np.frombuffer(logits.values, np.float32).reshape(1, 1, -1).copy()
                by_thread.setdefault(sequence.calls, []).append(_Call(sequence, logits.position, values))
            elif sequence.answer:
                self._host.service.engine.send([sequence.answer])
        for queue, calls in by_thread.items():
            queue.put(calls)

    def _work(self, queue: "SimpleQueue[list[_Call] | None]", batched: bool) -> None:
        while (calls := queue.get()) is not None:
            if batched:
                with self._batched_lock:
                    self._process(calls)
            else:
                while calls:
                    self._process([calls.pop(0)])
            calls.clear()

    def _process(self, calls: list[_Call]) -> None:
        calls = [call for call in calls if call.sequence.open]
        if not calls:
            return
        outcomes: list[bytes | ForebayError]
        try:
            processed = self._callbacks.run(calls)
            outcomes = [_read(logits, call.logits.size) for call, logits in zip(calls, processed, strict=True)]
        except BaseException as error:
            log.exception("A logits post-processor raised an exception.")
            outcomes = [ForebayError(f"The logits post-processor raised {error!r}. See the log.")] * len(calls)
        positions = [(call.sequence, call.position) for call in calls]
        self._host.post_if_open(partial(self._deliver, positions, outcomes))

    def _deliver(self, positions: list[tuple[_Sequence, int]], outcomes: list[bytes | ForebayError]) -> None:
        for (sequence, position), outcome in zip(positions, outcomes, strict=True):
            if not sequence.open:
                continue
            if isinstance(outcome, ForebayError):
                sequence.request.fail(outcome)
            else:
                sequence.answer = ProcessedLogits(sequence.output.id, position, outcome)
                self._host.service.engine.send([sequence.answer])


def _read(processed: object, vocab: int) -> bytes | ForebayError:
    """Return the logits as the engine takes them, with finite numbers in place of infinite ones."""
    logits = np.asarray(processed, np.float32).reshape(-1)
    if logits.size != vocab:
        problem = f"gave an array of size {logits.size}, but the model has {vocab} logits. Change them in place"
    elif np.isnan(logits).any():
        problem = "gave NaN. Set a token's logit to -inf to forbid it"
    elif logits.max() <= LOWEST:
        problem = "forbade every token. Leave at least one"
    else:
        return np.where(logits <= LOWEST, np.float32(FORBIDDEN), np.minimum(logits, -LOWEST / 2)).tobytes()
    return ForebayError(f"The logits post-processor {problem}.")
