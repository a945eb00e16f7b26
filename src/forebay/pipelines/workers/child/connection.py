"""The worker's side of its socket.

There is no reader thread. Whichever thread needs a message reads the socket, so none waits for a thread to wake.
"""

import select
import socket
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from weakref import WeakValueDictionary

from forebay.pipelines.workers import wire
from forebay.runtime.errors import Code, ForebayError


class WorkerError(ForebayError):
    """A fault that the worker has found in a model or a request. The client gets its code and message as they are.

    Any other exception is the model's own. That includes a `ForebayError`, since a model may use Forebay as a library.
    """

    code = Code.INVALID_ARGUMENT


@dataclass
class WorkState:
    """The flow control and the cancellation of one request."""

    window: int
    window_used: int = 0
    cancelled: bool = False


class ServerConnection:
    def __init__(self, sock: socket.socket) -> None:
        self.unfinished: dict[int, WorkState] = {}
        self.call_keys = count()
        self.executing = threading.Lock()
        self._socket = sock
        self._unpacker = wire.Unpacker(wire.ToWorker)
        self._sending = threading.Lock()
        self._changed = threading.Condition()
        self._reading = False
        self._commands: deque[wire.WorkerMessage] = deque()
        self._call_responses: WeakValueDictionary[int, deque[wire.WorkResponse]] = WeakValueDictionary()
        """A call's responses are kept only while the model can still read them."""
        self._cancellable: WeakValueDictionary[int, WorkState] = WeakValueDictionary()
        """The unfinished requests, and also the failed ones for as long as the model can still send for them."""

    def send(self, message: wire.WorkerMessage) -> None:
        pieces = wire.pack(message)
        with self._sending:
            for data, blobs in pieces:
                rest = wire.send_some(self._socket, data, blobs)
                if rest:
                    self._socket.sendall(rest)

    def next_command(self) -> wire.WorkerMessage:
        self._wait_until(lambda: bool(self._commands))
        return self._commands.popleft()

    def send_response(self, response: wire.WorkResponse, state: WorkState) -> None:
        """Send a response by itself. This waits while the request's reader is a whole window behind."""
        if response.outputs:
            self._wait_until(lambda: state.window_used < state.window or state.cancelled)
            with self._changed:
                state.window_used += wire.credit_cost(response, state.window)
        self.send(response)
        if response.final:
            self.unfinished.pop(response.key, None)

    def abandon(self, response: wire.WorkResponse) -> None:
        """Finish a request that the model has let go of, unless the execution that had it finishes it."""
        with self.executing:
            if self.unfinished.pop(response.key, None):
                self.send(response)

    def call(self, call: wire.ModelCall | wire.Query) -> Callable[[], wire.WorkResponse]:
        """Call another model or ask the server, and return a function that waits for its next response."""
        responses: deque[wire.WorkResponse] = deque()

        def next_response() -> wire.WorkResponse:
            self._wait_until(lambda: bool(responses))
            return responses.popleft()

        self._call_responses[call.key] = responses
        self.send(call)
        return next_response

    def poll(self) -> None:
        """Take in whatever messages have come, without waiting for more."""
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        self._wait_until(lambda: self._reading or not poller.poll(0))

    def _wait_until(self, satisfied: Callable[[], bool]) -> None:
        with self._changed:
            while not satisfied():
                if self._reading:
                    self._changed.wait()
                    continue
                self._reading = True
                self._changed.release()
                try:
                    is_open = self._unpacker.receive(self._socket)
                finally:
                    self._changed.acquire()
                    self._reading = False
                    self._changed.notify_all()
                if not is_open:
                    raise SystemExit
                self._route_messages()

    def _route_messages(self) -> None:
        for message in self._unpacker:
            match message:
                case wire.Credit(key, amount):
                    if state := self.unfinished.get(key):
                        state.window_used -= amount
                case wire.CancelWork(key):
                    if state := self._cancellable.get(key):
                        state.cancelled = True
                case wire.WorkResponse(key):
                    self._call_responses.get(key, deque()).append(message)
                case wire.Execute(batch):
                    for work in batch:
                        state = WorkState(work.window)
                        self.unfinished[work.key] = state
                        self._cancellable[work.key] = state
                    self._commands.append(message)
                case _:
                    self._commands.append(message)
