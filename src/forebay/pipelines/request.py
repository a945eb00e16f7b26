"""One request to one model, and the responses that wait for its reader. A request finishes exactly once."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Protocol, Self

from forebay.memory.accounts import Account
from forebay.pipelines.tensors import ErrorInfo, Parameters, Tensors, charge_all
from forebay.runtime.errors import Code, ForebayError, InvalidRequest
from forebay.runtime.spans import Span, current_span
from forebay.serving.client import CLIENT
from forebay.serving.supervision.replay import REPLAY_LOG

DEFAULT_WINDOW = 32
CANCELLED = ErrorInfo(Code.CANCELLED, "The request was cancelled.")


class Origin(Enum):
    """The sender of a request. Work that is not a client's has been admitted already, so no queue refuses it."""

    CLIENT = auto()
    STEP = auto()
    """A step of an ensemble."""
    CALL = auto()
    """A call from a Python model."""


class Dependency(Protocol):
    """A model that other work waits for. Following these waits shows a deadlock before it happens."""

    def can_progress(self, waiting: frozenset["Dependency"] = frozenset()) -> bool:
        """Whether the model's queue will move, given that the models in `waiting` wait for it."""
        ...


@dataclass(slots=True)
class InferResponse:
    outputs: Tensors = field(default_factory=dict)
    parameters: Parameters = field(default_factory=dict)
    error: ErrorInfo | None = None
    final: bool = True
    on_read: Callable[[], None] | None = None
    """This is called when the reader takes the response or leaves, so that its producer may go on."""

    def check(self) -> Self:
        """Raise the response's error, if it has one."""
        if self.error:
            raise ForebayError(self.error.message, code=self.error.code)
        return self

    def mark_read(self) -> Self:
        on_read = self.on_read
        self.on_read = None
        if on_read:
            on_read()
        return self


class InferRequest:
    """The reader enters a request with `with`, calls `next_response` until one is final, and cancels by leaving."""

    output_account: Account
    """The outputs are charged here. It is the model's own account, or for a step the ensemble's."""

    def __init__(
        self,
        inputs: Tensors,
        requested_outputs: Collection[str] = (),
        id: str = "",
        parameters: Parameters | None = None,
        origin: Origin = Origin.CLIENT,
    ) -> None:
        self.inputs = inputs
        self.requested_outputs = list(requested_outputs)
        """If this is empty, the model fills it with all of its outputs."""
        self.id = id
        self.parameters = parameters or {}
        self.origin = origin
        self.priority = self._whole_number("priority") if parameters else 0
        self.timeout = self._whole_number("timeout") / 1e6 if parameters else 0
        """The most seconds to wait in the queue, or 0 if the request sets no limit."""
        self.batch_size = 1
        self.client = CLIENT.get()
        self.replay_log = REPLAY_LOG.get()
        self.parent_span = current_span()
        self.span_name = ""
        """The model that is given the request sets this."""
        self._span: Span | None = None

        self.window = DEFAULT_WINDOW
        """How many responses a decoupled model may be ahead of the reader."""
        self.consumers: Collection[Dependency] = ()
        """The models that must work before the reader can take more responses."""
        self.depth = 0
        """How many streams may be waiting for this request. A stream waits only for work deeper than its own."""
        self.follows: InferRequest | None = None
        """The previous request to this model on the same stream. A cache hit must not overtake it."""

        self.arrived_ns = time.monotonic_ns()
        self.started_ns = 0
        """This stays 0 for as long as the request is queued."""
        self.finished = False
        self.cancelled = False
        self.error: ErrorInfo | None = None
        self.on_cancel: Callable[[], object] | None = None
        """Whoever has the request at the moment sets this: a queue, a worker or a task."""
        self.on_answer: Callable[[InferResponse], None] | None = None
        """The response cache sets this, to see the response before the reader takes its tensors."""
        self.on_finish: list[Callable[[InferRequest], object]] = []
        self._unread: deque[InferResponse] = deque()
        self._responded: asyncio.Future[None] | None = None

    @property
    def span(self) -> Span | None:
        """The request's own span. It is made on first use, so that a queued request takes no memory for one."""
        if self.parent_span and not self._span:
            self._span = self.parent_span.child(self.span_name, self.arrived_ns / 1e9)
        return self._span

    @property
    def exhausted(self) -> bool:
        """Whether the request has finished, and the reader has taken all of its outputs and errors."""
        return self.finished and not any(response.outputs or response.error for response in self._unread)

    @property
    def unread_count(self) -> int:
        return len(self._unread)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def respond(self, response: InferResponse) -> None:
        if self.finished:
            return
        if self.cancelled:
            response.mark_read()
        else:
            charge_all(response.outputs, self.output_account)
            if self.on_answer:
                self.on_answer(response)
            self._unread.append(response)
            if self._responded and not self._responded.done():
                self._responded.set_result(None)
        if response.final:
            self._finish(CANCELLED if self.cancelled else response.error)

    async def next_response(self) -> InferResponse:
        while not self._unread:
            self._responded = asyncio.get_running_loop().create_future()
            await self._responded
        return self._unread.popleft().mark_read()

    def cancel(self) -> None:
        """Drop the unread responses. The request finishes at once, or if a worker has it, when that answers."""
        while self._unread:
            self._unread.popleft().mark_read()
        if not (self.finished or self.cancelled):
            self.cancelled = True
            if self.on_cancel:
                self.on_cancel()

    def _finish(self, error: ErrorInfo | None) -> None:
        self.finished = True
        self.error = error
        self.inputs = {}
        self.on_cancel = None
        self.follows = None
        callbacks = self.on_finish
        self.on_finish = []
        for callback in callbacks:
            callback(self)

    def _whole_number(self, parameter: str) -> int:
        value = self.parameters.get(parameter, 0)
        if type(value) is not int or not 0 <= value < 2**64:
            raise InvalidRequest(f"The parameter {parameter} must be a whole number, 0 or more.")
        return value
