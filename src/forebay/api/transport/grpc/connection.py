"""One HTTP/2 connection: it reads the client's frames, and hands each new stream to the server.

A connection holds at most one read of unparsed input and one header block. It parses only so many frames in a turn of
the event loop, and none while the client leaves our answers unread. So a flood of pings, settings, resets or empty
frames slows only its own connection, and takes no memory.
"""

import asyncio
import ssl
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import cast

from grpc import StatusCode

from forebay.api.transport.client_timer import ClientTimer
from forebay.api.transport.grpc import frames
from forebay.api.transport.grpc.buffers import ReceiveBuffers
from forebay.api.transport.grpc.frames import FRAME_HEADER, ErrorCode, ProtocolError, Setting
from forebay.api.transport.grpc.headers import MAX_BLOCK_BYTES, MAX_METADATA_BYTES, HeaderDecoder, headers_too_large
from forebay.api.transport.grpc.output import FrameWriter
from forebay.api.transport.grpc.stream import WINDOW_BYTES, Stream
from forebay.api.transport.http.tls import TlsTransport

READ_BYTES = 16 << 10
MAX_READ_BYTES = 128 << 10
"""A read may be this large while a message arrives whose charge covers it."""
FRAMES_PER_TURN = 32
HEADER_BYTES_PER_FRAME = 64
"""Decoding this much of a header block counts as one more frame in a turn."""
IDLE_SECONDS = 300
LINGER_SECONDS = 0.25
"""After a GOAWAY, a connection outlasts its last call by this long. A reset could make the client lose that answer."""


@dataclass(frozen=True, kw_only=True)
class ConnectionConfig:
    """What all the connections of a server share."""

    start_call: Callable[[Stream], None]
    client_timeout: float
    max_connections: int
    max_streams: int
    tls: ssl.SSLContext | None
    receive_buffers: ReceiveBuffers
    connections: set["Connection"] = field(default_factory=set)
    read_buffer: memoryview = field(default_factory=lambda: memoryview(bytearray(MAX_READ_BYTES)))


@dataclass
class _PartialHeaders:
    stream_id: int
    flags: int
    block: bytearray


class Connection(asyncio.BufferedProtocol):
    def __init__(self, config: ConnectionConfig) -> None:
        self._config = config
        self._loop = asyncio.get_running_loop()
        self.closed: asyncio.Future[None] = self._loop.create_future()
        self._tls: TlsTransport | None = None
        self._decoder = HeaderDecoder()
        self._streams: dict[int, Stream] = {}
        self._last_stream_id = 0
        self._read_bytes = READ_BYTES
        self._unparsed = b""
        self._partial_headers: _PartialHeaders | None = None
        self._frames_left = 0
        self._reading = True
        self._greeted = False
        self._settings_acknowledged = False
        self._receive_window = frames.DEFAULT_WINDOW
        self._going_away = False
        self._idle_since = self._loop.time()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        config = self._config
        self._transport = cast(asyncio.Transport, transport)
        if config.tls:
            self._tls = TlsTransport(self._transport, config.tls)
            self._transport = cast(asyncio.Transport, self._tls)
        self._output = FrameWriter(self._transport, config.client_timeout)
        self._timer: ClientTimer | asyncio.TimerHandle = ClientTimer(config.client_timeout, self.abort)
        """This limits the handshake, and after that the time without a call."""
        self._socket = transport.get_extra_info("socket")
        peer = transport.get_extra_info("peername")
        if peer and len(config.connections) < config.max_connections:
            self._address: str = peer[0]
            config.connections.add(self)
            config.receive_buffers.add(self._socket)
        else:
            self.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._abandon_streams()
        self._timer.cancel()
        self._output.resume()
        self._unparsed = b""
        self._config.connections.discard(self)
        self._config.receive_buffers.discard(self._socket)
        self.closed.set_result(None)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._config.read_buffer[: self._read_bytes]

    def buffer_updated(self, nbytes: int) -> None:
        data = self._config.read_buffer[:nbytes]
        self._unparsed += self._tls.decrypt(bytes(data)) if self._tls else data
        self._take_turn()

    def pause_writing(self) -> None:
        self._output.pause()

    def resume_writing(self) -> None:
        self._output.resume()
        if not self._reading:
            self._loop.call_soon(self._take_turn)

    def go_away(self, reason: str) -> None:
        """Tell the client to start no more calls here, and close once those under way have ended."""
        if not self._greeted:
            self.abort()
        elif not self._going_away:
            self._going_away = True
            self._output.write(frames.go_away(self._last_stream_id, ErrorCode.NO_ERROR, reason))
            self._check_idle()

    def fail_calls(self, reason: str) -> None:
        for stream in list(self._streams.values()):
            stream.fail(StatusCode.UNAVAILABLE, reason)

    def abort(self) -> None:
        self._transport.abort()

    def _take_turn(self) -> None:
        if self._transport.is_closing():
            return
        try:
            if self._greeted or self._read_preface():
                self._read_frames()
        except ProtocolError as error:
            self._output.write(frames.go_away(self._last_stream_id, error.code, str(error)))
            self._abandon_streams()
            self._close()
            return
        if self._transport.is_closing():
            return
        if self._output.backlogged or (self._greeted and self._frames_left <= 0):
            self._reading = False
            self._transport.pause_reading()
            if not self._output.backlogged:
                self._loop.call_soon(self._take_turn)
        elif not self._reading:
            self._reading = True
            self._transport.resume_reading()

    def _read_preface(self) -> bool:
        if not frames.PREFACE.startswith(self._unparsed[: len(frames.PREFACE)]):
            raise ProtocolError("This port serves gRPC, over HTTP/2.")
        if len(self._unparsed) < len(frames.PREFACE):
            return False
        self._unparsed = self._unparsed[len(frames.PREFACE) :]
        self._greeted = True
        settings = {
            Setting.MAX_CONCURRENT_STREAMS: self._config.max_streams,
            Setting.INITIAL_WINDOW_SIZE: WINDOW_BYTES,
            Setting.MAX_HEADER_LIST_SIZE: MAX_METADATA_BYTES,
        }
        self._output.write(frames.settings(settings))
        self._check_idle()
        return True

    def _read_frames(self) -> None:
        data = self._unparsed
        start = 0
        self._frames_left = FRAMES_PER_TURN
        while len(data) - start >= FRAME_HEADER.size and self._frames_left > 0 and not self._output.backlogged:
            size_and_kind, flags, stream_id = FRAME_HEADER.unpack_from(data, start)
            size = size_and_kind >> 8
            kind = size_and_kind & 255
            if size > frames.MAX_FRAME_BYTES:
                raise ProtocolError(f"A frame is over {frames.MAX_FRAME_BYTES} bytes.", ErrorCode.FRAME_SIZE_ERROR)
            stop = start + FRAME_HEADER.size + size
            if stop > len(data):
                break
            if self._partial_headers and kind != frames.CONTINUATION:
                raise ProtocolError("Another frame interrupts a header block.")
            handler = _HANDLERS.get(kind)
            if handler:
                handler(self, flags, stream_id & frames.WITHOUT_RESERVED_BIT, data[stop - size : stop])
            start = stop
            self._frames_left -= 1
        self._unparsed = data[start:]

    def _find(self, stream_id: int) -> Stream | None:
        """Return None for a stream that has closed. The client may not have known that when it sent its frame."""
        if stream_id > self._last_stream_id or stream_id % 2 == 0:
            raise ProtocolError("A frame is for a stream that was never opened.")
        return self._streams.get(stream_id)

    def _on_data(self, flags: int, stream_id: int, payload: bytes) -> None:
        stream = self._find(stream_id)
        size = len(payload)
        self._receive_window -= size
        # Until the client has our settings, a stream has the default window, and the connection's is the bound.
        over_stream_window = stream and self._settings_acknowledged and size > max(0, stream.receive_window)
        if over_stream_window or self._receive_window < 0:
            raise ProtocolError("The client sent more than its window.", ErrorCode.FLOW_CONTROL_ERROR)
        if self._receive_window < frames.MAX_WINDOW // 2 and self._settings_acknowledged:
            self._open_receive_window()
        if flags & frames.PADDED:
            payload = frames.without_padding(payload)
        if stream:
            stream.receive(payload, size - len(payload), bool(flags & frames.END_STREAM))
            self._read_bytes = max(READ_BYTES, stream.receive_window)

    def _open_receive_window(self) -> None:
        """The streams' windows bound the memory. A narrow one for the connection would let one call block the rest."""
        self._output.write(frames.window_update(0, frames.MAX_WINDOW - self._receive_window))
        self._receive_window = frames.MAX_WINDOW

    def _on_headers(self, flags: int, stream_id: int, payload: bytes) -> None:
        if stream_id % 2 == 0:
            raise ProtocolError("A client's streams must have odd ids.")
        if flags & frames.PADDED:
            payload = frames.without_padding(payload)
        if flags & frames.HAS_PRIORITY:
            frames.check_size(payload[: frames.PRIORITY_BYTES], frames.PRIORITY_BYTES)
            payload = payload[frames.PRIORITY_BYTES :]
        if flags & frames.END_HEADERS:
            self._on_header_block(flags, stream_id, payload)
        else:
            self._partial_headers = _PartialHeaders(stream_id, flags, bytearray(payload))

    def _on_continuation(self, flags: int, stream_id: int, payload: bytes) -> None:
        partial = self._partial_headers
        if not partial or partial.stream_id != stream_id:
            raise ProtocolError("A CONTINUATION frame follows no headers of its stream.")
        if len(partial.block) + len(payload) > MAX_BLOCK_BYTES:
            raise headers_too_large()
        partial.block += payload
        if flags & frames.END_HEADERS:
            self._partial_headers = None
            self._on_header_block(partial.flags, stream_id, bytes(partial.block))

    def _on_header_block(self, flags: int, stream_id: int, block: bytes) -> None:
        """Even a block that we have no use for is decoded, since it may change HPACK's table."""
        headers = self._decoder.remembered.get(block)
        if not headers:
            headers = self._decoder.decode(block)
            self._frames_left -= len(block) // HEADER_BYTES_PER_FRAME
        if stream_id > self._last_stream_id:
            self._last_stream_id = stream_id
            if self._going_away or len(self._streams) >= self._config.max_streams:
                self._output.write(frames.reset(stream_id, ErrorCode.REFUSED_STREAM))
                return
            stream = Stream(stream_id, headers, self._address, self._output, self._forget)
            stream.input_ended = bool(flags & frames.END_STREAM)
            self._streams[stream_id] = stream
            self._config.start_call(stream)
        elif stream_id in self._streams:
            if not flags & frames.END_STREAM:
                raise ProtocolError("A stream goes on after its trailers.")
            self._streams[stream_id].receive(b"", 0, True)

    def _on_reset(self, flags: int, stream_id: int, payload: bytes) -> None:
        frames.check_size(payload, 4)
        stream = self._find(stream_id)
        if stream:
            stream.abandon()

    def _on_settings(self, flags: int, stream_id: int, payload: bytes) -> None:
        if stream_id:
            raise ProtocolError("A SETTINGS frame names a stream.")
        if flags & frames.ACK:
            frames.check_size(payload, 0)
            if not self._settings_acknowledged:
                self._settings_acknowledged = True
                self._open_receive_window()
            return
        frames.check_size(payload, len(payload) - len(payload) % frames.SETTING.size)
        settings = dict(frames.SETTING.iter_unpack(payload))
        if not frames.MAX_FRAME_BYTES <= settings.get(Setting.MAX_FRAME_SIZE, frames.MAX_FRAME_BYTES) < 1 << 24:
            raise ProtocolError("SETTINGS_MAX_FRAME_SIZE is out of range.")
        window = settings.get(Setting.INITIAL_WINDOW_SIZE, self._output.initial_stream_window)
        if window > frames.MAX_WINDOW:
            raise ProtocolError("SETTINGS_INITIAL_WINDOW_SIZE is out of range.", ErrorCode.FLOW_CONTROL_ERROR)
        self._output.write(frames.frame(frames.SETTINGS, frames.ACK, 0))
        if window != self._output.initial_stream_window:
            self._output.initial_stream_window = window
            self._frames_left = 0  # This visits every stream, which is enough for one turn.
            for stream in self._streams.values():
                stream.widen_window(0)

    def _on_ping(self, flags: int, stream_id: int, payload: bytes) -> None:
        frames.check_size(payload, 8)
        if stream_id:
            raise ProtocolError("A PING frame names a stream.")
        if not flags & frames.ACK:
            self._output.write(frames.frame(frames.PING, frames.ACK, 0, payload))

    def _on_window_update(self, flags: int, stream_id: int, payload: bytes) -> None:
        frames.check_size(payload, 4)
        increment = int.from_bytes(payload) & frames.WITHOUT_RESERVED_BIT
        if not increment:
            raise ProtocolError("A WINDOW_UPDATE frame adds nothing.")
        receiver = self._find(stream_id) if stream_id else self._output
        if receiver:
            receiver.widen_window(increment)

    def _on_push_promise(self, flags: int, stream_id: int, payload: bytes) -> None:
        raise ProtocolError("A client may not push.")

    def _forget(self, stream_id: int) -> None:
        del self._streams[stream_id]
        self._read_bytes = READ_BYTES
        self._idle_since = self._loop.time()
        if self._going_away and not self._streams:
            self._check_idle()

    def _abandon_streams(self) -> None:
        for stream in list(self._streams.values()):
            stream.abandon()

    def _check_idle(self) -> None:
        self._timer.cancel()
        seconds_left = LINGER_SECONDS if self._going_away else IDLE_SECONDS
        if not self._streams:
            seconds_left -= self._loop.time() - self._idle_since
        if seconds_left > 0:
            self._timer = self._loop.call_later(seconds_left, self._check_idle)
        elif self._going_away:
            self._close()
        else:
            self.go_away("The connection was idle.")

    def _close(self) -> None:
        """Closing waits for the output to leave, which it never does if the client has stopped reading."""
        self._timer.cancel()
        self._timer = self._loop.call_later(LINGER_SECONDS, self.abort)
        self._output.flush()
        self._transport.close()


# PRIORITY and unknown frames are ignored. So is GOAWAY, which concerns only the streams that a server opens.
_HANDLERS: dict[int, Callable[[Connection, int, int, bytes], None]] = {
    frames.DATA: Connection._on_data,
    frames.HEADERS: Connection._on_headers,
    frames.CONTINUATION: Connection._on_continuation,
    frames.RST_STREAM: Connection._on_reset,
    frames.SETTINGS: Connection._on_settings,
    frames.PING: Connection._on_ping,
    frames.WINDOW_UPDATE: Connection._on_window_update,
    frames.PUSH_PROMISE: Connection._on_push_promise,
}
