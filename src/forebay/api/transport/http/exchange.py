"""One request's body and its response on an HTTP/1.1 connection, as ASGI's `receive` and `send`."""

import asyncio
from collections.abc import Callable, Sequence
from http import HTTPStatus

import httptools
from starlette.types import Message
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.server import ServerState

from forebay.api.transport.http.heads import MAX_HEAD_BYTES, Head, head_too_large, invalid_http

SOCKET_BUFFER_BYTES = 16 << 10
"""The size of a socket's buffer each way. Linux doubles it, and left alone would let it grow to megabytes."""
TAKE_BODY = "forebay.take_body"
"""A request's ASGI scope has `Exchange.take_whole_body` under this key."""
_STATUS_LINES = {status.value: b"HTTP/1.1 %d %b" % (status, status.phrase.encode()) for status in HTTPStatus}
_CONTROL_CHARACTERS = bytes([*range(9), *range(10, 32), 127])


def write_head(status: int, headers: Sequence[tuple[bytes, bytes]]) -> bytes:
    lines = b"\r\n".join(map(b": ".join, headers))
    if len(lines) - len(lines.translate(None, _CONTROL_CHARACTERS)) != 2 * (len(headers) - 1):
        raise ValueError("A response's header has a control character.")
    return b"%b\r\n%b\r\n\r\n" % (_STATUS_LINES.get(status) or b"HTTP/1.1 %d " % status, lines)


class _ChunkedBody:
    """Collects what a parser finds in a chunked body."""

    def __init__(self) -> None:
        self.data = bytearray()
        self.complete = False
        self.followed = False
        """Whether another request has begun after this one."""
        self.framing_bytes = 0
        """The bytes that have been received since the last of the body's data."""

    def on_message_begin(self) -> None:
        self.followed = self.complete

    def on_body(self, data: bytes) -> None:
        self.framing_bytes = 0
        if not self.complete:
            self.data += data

    def on_message_complete(self) -> None:
        self.framing_bytes = 0
        self.complete = True


class Exchange:
    def __init__(
        self,
        head: Head,
        transport: asyncio.Transport,
        flow: FlowControl,
        server_state: ServerState,
        on_response_complete: Callable[[], None],
    ) -> None:
        self.keep_alive = head.keep_alive
        self.body_complete = head.body_length == 0
        self.response_started = False
        self.response_complete = False
        self.disconnected = False
        self._head = head
        self._transport = transport
        self._flow = flow
        self._server_state = server_state
        self._on_response_complete = on_response_complete
        self._owes_continue = head.expects_continue
        self._body = b""
        """The part of the body that has arrived and not been read."""
        self._end_was_read = False
        self._body_left = head.body_length or 0
        self._changed: asyncio.Event | None = None
        self._unsent_head = b""
        self._response_left: int | None = None
        """The bytes that the response's Content-Length still promises, or None if it has none."""
        self._sends_chunks = False
        self._sends_body = head.scope["method"] != "HEAD"
        if head.body_length is None:
            self._chunks = _ChunkedBody()
            self._chunk_parser = httptools.HttpRequestParser(self._chunks)
            self._chunk_parser.feed_data(b"POST / HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n")

    def feed(self, data: bytes) -> bytes | None:
        """Take in the body, and return the data after it, or None if a further request in that data has been lost."""
        rest: bytes | None
        if self._head.body_length is None:
            piece, rest = self._decode_chunks(data)
        else:
            piece = data[: self._body_left]
            rest = data[self._body_left :]
            self._body_left -= len(piece)
            self.body_complete = not self._body_left
        if not self.response_complete:
            self._body += piece
            # Reading goes on after the body's end, since that is how we learn that the client has left.
            if not self.body_complete and len(self._body) >= SOCKET_BUFFER_BYTES:
                self._flow.pause_reading()
            if self._changed:
                self._changed.set()
        return rest

    def disconnect(self) -> None:
        self.disconnected = True
        if self._changed:
            self._changed.set()

    def take_whole_body(self) -> bytes | None:
        """Return all of the unread body if its end has arrived, or else None. Its reader then needs no timer."""
        return self._take_body() if self.body_complete else None

    async def receive(self) -> Message:
        if self._owes_continue and not (self.response_started or self._transport.is_closing()):
            self._owes_continue = False
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        self._flow.resume_reading()
        while not (self.disconnected or self.response_complete):
            if self._body or (self.body_complete and not self._end_was_read):
                return {"type": "http.request", "body": self._take_body(), "more_body": not self.body_complete}
            self._changed = self._changed or asyncio.Event()
            self._changed.clear()
            await self._changed.wait()
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        if self._flow.write_paused and not self.disconnected:
            await self._flow.drain()
        if self.disconnected:
            return
        if not self.response_started:
            self._start_response(message["status"], message.get("headers", ()))
            return
        if self.response_complete:
            raise RuntimeError("The response is complete already.")
        data = message.get("body", b"")
        more = message.get("more_body", False)
        if not self._sends_body:
            data = b""
        elif self._sends_chunks:
            data = (b"%x\r\n%b\r\n" % (len(data), data) if data else b"") + (b"" if more else b"0\r\n\r\n")
        elif self._response_left is not None:
            self._response_left -= len(data)
            if self._response_left < 0 or (self._response_left and not more):
                raise RuntimeError("The response's length differs from its Content-Length.")
        self._transport.write(self._unsent_head + data)
        self._unsent_head = b""
        if not more:
            self.response_complete = True
            self._body = b""
            if self._changed:
                self._changed.set()
            self._on_response_complete()

    def _take_body(self) -> bytes:
        self._end_was_read = self.body_complete
        body = self._body
        self._body = b""
        return body

    def _start_response(self, status: int, given: Sequence[tuple[bytes, bytes]]) -> None:
        """A head that has a Content-Length waits for the body, so that both go in one write. A stream's does not."""
        headers = [*self._server_state.default_headers, *given]
        by_name = dict(given)
        if b"connection" in by_name and b"close" in by_name[b"connection"].lower():
            self.keep_alive = False
        elif not self.keep_alive:
            headers.append((b"connection", b"close"))
        if status in (204, 304):
            self._sends_body = False
        if b"content-length" in by_name:
            self._response_left = int(by_name[b"content-length"])
            self._unsent_head = write_head(status, headers)
        else:
            # HTTP/1.0 has no chunks. Its body ends when the connection closes.
            self._sends_chunks = self._sends_body and self._head.scope["http_version"] == "1.1"
            if self._sends_chunks and b"transfer-encoding" not in by_name:
                headers.append((b"transfer-encoding", b"chunked"))
            self._transport.write(write_head(status, headers))
        self.response_started = True

    def _decode_chunks(self, data: bytes) -> tuple[bytes, bytes | None]:
        chunks = self._chunks
        chunks.framing_bytes += len(data)
        try:
            self._chunk_parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            if not chunks.complete:
                raise invalid_http() from None
            chunks.followed = True
        if chunks.framing_bytes > MAX_HEAD_BYTES:
            raise head_too_large()
        self.body_complete = chunks.complete
        piece = bytes(chunks.data)
        chunks.data.clear()
        return piece, None if chunks.followed else b""
