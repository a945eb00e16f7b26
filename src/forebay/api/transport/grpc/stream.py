"""One HTTP/2 stream: a call's bytes in both directions, under flow control.

A client may send `WINDOW_BYTES` that nobody has asked for. It gets a wider window only from `fill`, whose caller has
charged the memory by then.
"""

import asyncio
from collections.abc import Callable, Sequence

from grpc import StatusCode

from forebay.api.transport.client_timer import ClientTimer
from forebay.api.transport.grpc import frames
from forebay.api.transport.grpc.frames import MAX_FRAME_BYTES, ErrorCode, ProtocolError, frame
from forebay.api.transport.grpc.headers import RESPONSE, RequestHeaders, encode_status
from forebay.api.transport.grpc.output import FrameWriter
from forebay.memory.limits import MIN_BYTES_PER_SECOND

WINDOW_BYTES = 32 << 10
TURN_BYTES = 4 * MAX_FRAME_BYTES
"""A stream sends this much of a large message, and then lets the other streams and tasks have a turn."""


class Stream:
    # Most calls never set these, so they are not written for each one.
    _ignores_input = False
    _wanted = 0
    _filled: asyncio.Future[None] | None = None
    _window_widened: asyncio.Event | None = None
    _deadline: asyncio.TimerHandle | None = None

    def __init__(
        self, id: int, headers: RequestHeaders, address: str, output: FrameWriter, on_close: Callable[[int], None]
    ) -> None:
        self.id = id
        self.headers = headers
        self.address = address
        self.task: asyncio.Task[None] | None = None
        """The task that serves the call. It is cancelled if anything else closes the stream."""
        self.buffer = bytearray()
        """The bytes that have arrived, and have not been taken."""
        self.input_ended = False
        self.receive_window = WINDOW_BYTES
        self._send_credit = 0
        """The window for sending, less its initial size, which the client may change at any time."""
        self._output = output
        self._on_close = on_close
        self._responded = False
        self._closed = False
        if headers.timeout is not None:
            late = StatusCode.DEADLINE_EXCEEDED, "Deadline Exceeded"
            self._deadline = asyncio.get_running_loop().call_later(headers.timeout, self.fail, *late)

    def receive(self, data: bytes, padding: int, last: bool) -> None:
        if self.input_ended:
            raise ProtocolError("A stream goes on after its end.", ErrorCode.STREAM_CLOSED)
        self.input_ended = last
        self.receive_window -= len(data)
        if padding and not last:
            self._output.write(frames.window_update(self.id, padding))
        if not self._ignores_input:
            self.buffer += data
        if self._filled and not self._filled.done() and (last or len(self.buffer) >= self._wanted):
            self._filled.set_result(None)

    async def fill(self, size: int) -> None:
        """Let the client send until the buffer has `size` bytes, and wait for them or for the end of the input."""
        if self.input_ended or self._closed or len(self.buffer) >= size:
            return
        allowed = len(self.buffer) + self.receive_window
        if allowed < max(size, WINDOW_BYTES // 2):
            increment = max(size, WINDOW_BYTES) - allowed
            self.receive_window += increment
            self._output.write(frames.window_update(self.id, increment))
        self._wanted = size
        self._filled = asyncio.get_running_loop().create_future()
        await self._filled

    def take(self, size: int) -> bytearray:
        """Remove up to `size` bytes from the start of the buffer. A large message is not copied."""
        taken = self.buffer
        if 2 * size < len(taken):
            taken = taken[:size]
            del self.buffer[:size]
        else:
            self.buffer = taken[size:]
            del taken[size:]
        return taken

    def ignore_further_input(self) -> None:
        self._ignores_input = True
        self.buffer.clear()

    def widen_window(self, increment: int) -> None:
        self._send_credit += increment
        if self._send_window() > frames.MAX_WINDOW:
            raise ProtocolError("A stream's window is too wide.", ErrorCode.FLOW_CONTROL_ERROR)
        if self._window_widened:
            self._window_widened.set()

    async def send(self, prefix: bytes, message: bytes) -> None:
        """Return once the message has left. One task at a time may call this."""
        if self._closed:
            return
        output = self._output
        head = b"" if self._responded else frame(frames.HEADERS, frames.END_HEADERS, self.id, RESPONSE)
        self._responded = True
        size = len(prefix) + len(message)
        if size <= min(MAX_FRAME_BYTES, output.window, self._send_window()) and not output.paused:
            self._spend(size)
            output.write(head + frame(frames.DATA, 0, self.id, prefix + message))
            return
        output.write(head)
        timer = ClientTimer(output.client_timeout + size / MIN_BYTES_PER_SECOND, self._drop_slow_reader)
        try:
            await self._send_in_turns([memoryview(prefix), memoryview(message)])
        finally:
            timer.cancel()

    def finish(self, trailers: bytes, response: bytes = RESPONSE) -> None:
        """End the stream with a block of trailers. If it has sent no response headers, they go in that block too."""
        if not self._closed:
            block = trailers if self._responded else response + trailers
            self._output.write(frame(frames.HEADERS, frames.END_HEADERS | frames.END_STREAM, self.id, block))
            if not self.input_ended:
                self._output.write(frames.reset(self.id, ErrorCode.NO_ERROR))
            self._close()

    def fail(self, status: StatusCode, details: str) -> None:
        """End the call from outside its task."""
        self._cancel_task()
        self.finish(encode_status(status, details))

    def abandon(self) -> None:
        """End the call without a word, since the stream has been reset or the connection lost."""
        self._cancel_task()
        self._close()

    def _cancel_task(self) -> None:
        if self.task:
            self.task.cancel()

    def _close(self) -> None:
        if not self._closed:
            self._closed = True
            self.task = None
            if self._deadline:
                self._deadline.cancel()
                self._deadline = None
            self._on_close(self.id)

    def _drop_slow_reader(self) -> None:
        """A status would wait behind the unread messages, so the stream is reset. Clients see RESOURCE_EXHAUSTED."""
        if not self._closed:
            self._output.write(frames.reset(self.id, ErrorCode.ENHANCE_YOUR_CALM))
            self.abandon()

    def _send_window(self) -> int:
        return self._output.initial_stream_window + self._send_credit

    def _spend(self, size: int) -> None:
        self._send_credit -= size
        self._output.window -= size

    async def _send_in_turns(self, parts: list[memoryview]) -> None:
        output = self._output
        while parts:
            while self._send_window() <= 0:
                self._window_widened = asyncio.Event()
                await self._window_widened.wait()
            async with output.turn:
                await output.wait_for_room()
                if self._closed:
                    return
                parts = self._write_frames(parts, min(TURN_BYTES, output.window, self._send_window()))
                await output.wait_until_drained()
            if parts:
                await asyncio.sleep(0)

    def _write_frames(self, parts: Sequence[memoryview], room: int) -> list[memoryview]:
        """Write as much of the parts as there is room for, and return the rest."""
        written = []
        rest = []
        for part in parts:
            while part and room > 0:
                size = min(len(part), room, MAX_FRAME_BYTES)
                written.append(frame(frames.DATA, 0, self.id, part[:size]))
                self._spend(size)
                room -= size
                part = part[size:]
            if part:
                rest.append(part)
        self._output.write(b"".join(written))
        return rest
