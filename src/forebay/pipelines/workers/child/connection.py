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
from forebay.pipelines.workers.child.busy_poll import BusyPoll
from forebay.runtime.errors import Code, ForebayError


class WorkerError(ForebayError):
    """A fault that the worker has found in a model or a request. The client gets its code and message as they are.

    Any other exception is the model's own. That includes a `ForebayError`, since a model may use Forebay as a library.
    """

    code = Code.INVALID_ARGUMENT


@dataclass(slots=True, weakref_slot=True)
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
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._reading = False
        self._waiting_threads = 0
        self._drops_ahead = False
        self._last_was_ahead = False
        self._busy_poll = BusyPoll(sock)
        self._commands: deque[wire.WorkerMessage] = deque()
        self._call_responses: WeakValueDictionary[int, deque[wire.WorkResponse]] = WeakValueDictionary()
        """A call's responses are kept only while the model can still read them."""
        self._failed: WeakValueDictionary[int, WorkState] = WeakValueDictionary()
        """A request that has failed can be cancelled for as long as the model can still send for it."""

    def send(self, message: wire.WorkerMessage) -> None:
        pieces = wire.pack(message)
        with self._sending:
            for data, blobs in pieces:
                rest = wire.send_some(self._socket, data, blobs)
                if rest:
                    self._socket.sendall(rest)

    def next_command(self) -> wire.WorkerMessage:
        """A request that was sent ahead comes as an `Execute` of its own, unless it has been dropped."""
        while True:
            if not self._commands:
                # After a request that was sent ahead, several clients are at work, and have better uses for the core.
                self._busy_poll.begin_wait(self._commands, may_poll=not self._last_was_ahead)
                self._wait_until(self._commands.__len__)
                self._busy_poll.end_wait()
            command = self._commands.popleft()
            self._last_was_ahead = isinstance(command, wire.Work)
            if not isinstance(command, wire.Work):
                if isinstance(command, wire.Execute):
                    self._drops_ahead = False
                return command
            if not self._drops_ahead:
                return wire.Execute([command])
            self.unfinished.pop(command.key, None)

    def finish_execution(self, responses: list[wire.WorkResponse], phase_ns: tuple[int, int, int]) -> None:
        for response in responses:
            state = self.unfinished.pop(response.key, None)
            if state and response.error:
                self._failed[response.key] = state
        self._drops_ahead = not wire.is_quick(responses, sum(phase_ns))
        self.send(wire.Executed(responses, phase_ns, self._drops_ahead))

    def send_response(self, response: wire.WorkResponse, state: WorkState) -> None:
        """Send a response by itself. This waits while the request's reader is a whole window behind."""
        if response.outputs:
            self._wait_until(lambda: state.window_used < state.window or state.cancelled)
            with self._lock:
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

    def _wait_until(self, satisfied: Callable[[], object]) -> None:
        with self._lock:
            while not satisfied():
                if self._reading:
                    self._waiting_threads += 1
                    self._changed.wait()
                    self._waiting_threads -= 1
                    continue
                self._reading = True
                self._lock.release()
                try:
                    is_open = self._unpacker.receive(self._socket)
                finally:
                    self._lock.acquire()
                    self._reading = False
                    if self._waiting_threads:
                        self._changed.notify_all()
                if not is_open:
                    raise SystemExit
                self._route_messages()

    def _route_messages(self) -> None:
        for message in self._unpacker:
            match message:
                case wire.Execute():
                    for work in message.batch:
                        self.unfinished[work.key] = WorkState(work.window)
                    self._commands.append(message)
                case wire.ExecuteAhead():
                    for work in message.works:
                        self.unfinished[work.key] = WorkState(work.window)
                    self._commands += message.works
                case wire.Credit(key, amount):
                    if state := self.unfinished.get(key):
                        state.window_used -= amount
                case wire.CancelWork(key):
                    if state := self.unfinished.get(key) or self._failed.get(key):
                        state.cancelled = True
                case wire.WorkResponse(key):
                    self._call_responses.get(key, deque()).append(message)
                case _:
                    self._commands.append(message)
