"""The sending side of a connection, which all its streams share."""

import asyncio

from forebay.api.transport.client_timer import ClientTimer
from forebay.api.transport.grpc.frames import DEFAULT_WINDOW, MAX_WINDOW, ErrorCode, ProtocolError

HIGH_WATER_BYTES = 8 << 10
"""Messages wait once the transport holds this much."""
MAX_BACKLOG_BYTES = 8 << 10
"""Acknowledgements and statuses do not wait. Once this much of them is stuck, the connection is not read."""


class FrameWriter:
    def __init__(self, transport: asyncio.Transport, client_timeout: float) -> None:
        self.client_timeout = client_timeout
        self.window = DEFAULT_WINDOW
        """The bytes of DATA that the client allows on the whole connection."""
        self.initial_stream_window = DEFAULT_WINDOW
        self.paused = False
        self.backlogged = False
        self.turn = asyncio.Lock()
        """Streams that have to wait take turns by this, a few frames at a time."""
        self._transport = transport
        self._loop = asyncio.get_running_loop()
        self._pending = b""
        self._backlog = 0
        self._changed = asyncio.Event()
        self._timer: ClientTimer | None = None
        transport.set_write_buffer_limits(HIGH_WATER_BYTES)

    def write(self, data: bytes) -> None:
        """Small writes are gathered until the event loop's next turn, so that they share one system call."""
        if not self._pending:
            self._loop.call_soon(self.flush)
        self._pending += data
        if len(self._pending) > HIGH_WATER_BYTES:
            self.flush()

    def flush(self) -> None:
        data = self._pending
        self._pending = b""
        if self.paused:
            self._backlog += len(data)
            self.backlogged = self._backlog > MAX_BACKLOG_BYTES
        if data and not self._transport.is_closing():
            self._transport.write(data)

    async def wait_until_drained(self) -> None:
        while self.paused:
            await self._wait_for_change()

    async def wait_for_room(self) -> None:
        while self.paused or self.window <= 0:
            await self._wait_for_change()

    def widen_window(self, increment: int) -> None:
        self.window += increment
        if self.window > MAX_WINDOW:
            raise ProtocolError("The connection's window is too wide.", ErrorCode.FLOW_CONTROL_ERROR)
        self._changed.set()

    def pause(self) -> None:
        self.paused = True
        self._timer = ClientTimer(self.client_timeout, self._transport.abort)

    def resume(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        self.paused = False
        self.backlogged = False
        self._backlog = 0
        self._changed.set()

    async def _wait_for_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()
