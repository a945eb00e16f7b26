"""Accepting connections only while there is memory for them, and keeping each one to its share."""

import asyncio
import socket
import ssl
import struct
import time
from contextlib import suppress
from http import HTTPStatus
from typing import Any, cast

import httptools
from uvicorn import Config
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from forebay.doors.http.encrypted import Encrypted
from forebay.doors.http.guard import Explain
from forebay.doors.traffic import ID, new_id
from forebay.errors import EngineFailure
from forebay.memory.ledger import Account, Charge

BUFFER = 16 << 10
"""Of a socket, each way. Linux doubles it, and left alone would let it grow to megabytes."""
MOST_HEAD_BYTES, MOST_HEADERS = 16 << 10, 100
VISITORS = 32
"""Places kept for when the rest are taken. A visitor gets one GET, so health checks still work, or else a 429."""
VISIT_SECONDS = 2
IDLE_SECONDS = 1
"""A connection with no request for this long gives up its place to a new one that needs it."""
FULL = "The server has no room for another connection. Retry shortly."


class Acceptor:
    """Each connection is charged `size` bytes of the account."""

    def __init__(
        self,
        listener: socket.socket,
        account: Account,
        size: int,
        config: Config,
        state: ServerState,
        timeout: float,
        explain: Explain,
        tls: ssl.SSLContext | None,
    ) -> None:
        self.config, self.state, self.timeout, self.explain = config, state, timeout, explain
        self.idle: dict[Connection, float] = {}
        """Since when, longest first."""
        self._listener, self._account, self._loop = listener, account, asyncio.get_running_loop()
        self._size, self._tls = size, tls
        self._room = {False: account.limit // size - VISITORS, True: VISITORS}
        self._opening: set[asyncio.Task[None]] = set()
        self._pause: asyncio.TimerHandle | None = None
        listener.setblocking(False)
        self._loop.add_reader(listener, self._accept)

    def close(self) -> None:
        if self._pause:
            self._pause.cancel()
            self._pause = None
        self._loop.remove_reader(self._listener)
        self._listener.close()
        for task in self._opening:
            task.cancel()

    def vacate(self, visitor: bool) -> None:
        self._room[visitor] += 1
        self._resume()

    def _accept(self) -> None:
        """Those that find no place wait in the system's backlog."""
        while True:
            oldest = next(iter(self.idle), None)
            spare = oldest if oldest and time.monotonic() - self.idle[oldest] >= IDLE_SECONDS else None
            if not (spare or any(self._room.values())):
                return self._wait()
            try:
                link, _ = self._listener.accept()
            except BlockingIOError:
                return None
            except OSError:  # Most often there is no file descriptor left.
                return self._wait()
            if spare and not self._room[False]:
                spare.evict()
            visitor = not self._room[False]
            self._room[visitor] -= 1
            self._opening.add(task := asyncio.create_task(self._open(link, visitor)))
            task.add_done_callback(self._opening.discard)

    def _wait(self) -> None:
        self._loop.remove_reader(self._listener)
        self._pause = self._loop.call_later(0.1, self._resume)

    def _resume(self) -> None:
        if self._pause:
            self._pause.cancel()
            self._pause = None
            self._loop.add_reader(self._listener, self._accept)

    async def _open(self, link: socket.socket, visitor: bool) -> None:
        charge = None
        with suppress(EngineFailure):  # A stuck engine gives no pages back, and /health has to be able to say so.
            charge = await self._account.reserve(self._size)
        connection = TlsConnection(self, charge, visitor, self._tls) if self._tls else Connection(self, charge, visitor)
        try:
            await self._loop.connect_accepted_socket(lambda: connection, link)
        except OSError:
            link.close()
            connection.leave()


class Connection(HttpToolsProtocol):
    """uvicorn's protocol, with bounds on headers, buffers and a client's silences. Its end cancels its request."""

    def __init__(self, acceptor: Acceptor, charge: Charge | None, visitor: bool) -> None:
        super().__init__(acceptor.config, acceptor.state, {})
        self._acceptor, self._charge, self._visitor = acceptor, charge, visitor
        self._placed, self._deaf, self._since_body = True, False, 0
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._request: asyncio.Task[Any] | None = None
        self.url = b""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app = self._serve
        transport.set_write_buffer_limits(0)
        if self._visitor:
            self._timers["visit"] = self.loop.call_later(VISIT_SECONDS, self.evict)
        else:
            self._acceptor.idle[self] = time.monotonic()
            self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self.transport.close)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._unset_keepalive_if_required()
        self.app = self.config.loaded_app  # Or only a collection could free this object.
        if self._request:
            self._request.cancel()
        self.leave()

    def leave(self) -> None:
        for timer in self._timers.values():
            timer.cancel()
        if self._placed:
            self._placed = False
            self._acceptor.idle.pop(self, None)
            self._acceptor.vacate(self._visitor)
            if self._charge:
                self._charge.release()

    def evict(self) -> None:
        if self.cycle is None:
            self._refuse(429, FULL)
        self.transport.abort()
        self.leave()

    def data_received(self, data: bytes) -> None:
        if self._deaf:
            return
        self._since_body += len(data)
        try:
            try:
                self.parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                self._decline_upgrade(data[upgrade.args[0] :])
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._refuse(400, "The request is not valid HTTP/1.1. Check the client, and that its URL is http://.")
        if self._since_body > MOST_HEAD_BYTES:
            self._refuse_head()

    def on_message_begin(self) -> None:
        self._unset_keepalive_if_required()  # Not on any byte: the body of a refused request could trickle for ever.
        if self.cycle and not self.cycle.response_complete:
            # uvicorn would queue pipelined requests without limit. Closing tells their client to send them again.
            self._deaf, self.cycle.keep_alive = True, False
        elif "head" not in self._timers:
            late = f"The request's headers did not arrive within {self._acceptor.timeout:g} s. Send it again."
            self._timers["head"] = self.loop.call_later(self._acceptor.timeout, self._refuse, 408, late)
        super().on_message_begin()

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) >= MOST_HEADERS:
            self._refuse_head()
        if not self._deaf:
            super().on_header(name, value)

    def on_headers_complete(self) -> None:
        self._since_body = 0
        if len(self.url) + sum(len(name) + len(value) for name, value in self.headers) > MOST_HEAD_BYTES:
            self._refuse_head()
        if self._visitor and self.parser.get_method() != b"GET":
            self._refuse(429, FULL)
        if not (self._deaf or self.parser.should_upgrade()):
            self._timers.pop("head").cancel()
            self._acceptor.idle.pop(self, None)
            super().on_headers_complete()
            self.cycle.keep_alive &= not self._visitor

    def on_body(self, body: bytes) -> None:
        self._since_body = 0
        if not self._deaf:
            super().on_body(body)
            if len(self.cycle.body) >= BUFFER and not self.cycle.response_complete:
                self.flow.pause_reading()

    def on_message_complete(self) -> None:
        self._since_body = 0
        if not (self._deaf or self.parser.should_upgrade()):
            super().on_message_complete()
            self.flow.resume_reading()  # That is how we learn that the client has left.

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._note_if_idle()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._timers["write"] = self.loop.call_later(self._acceptor.timeout, self._drop)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._timers.pop("write").cancel()
        self._note_if_idle()

    async def _serve(self, *arguments: Any) -> None:
        self._request = task = asyncio.current_task()
        try:
            with suppress(asyncio.CancelledError):
                if self._placed:
                    await self.config.loaded_app(*arguments)
        finally:
            if self._request is task:
                self._request = None

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's client offers HTTP/2 this way. The parser then skips the body, so it is given the request anew."""
        head = [b"%b %b HTTP/1.1" % (self.parser.get_method(), self.url)]
        head += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.parser.feed_data(b"\r\n".join([*head, b"", rest]))

    def _note_if_idle(self) -> None:
        if (
            self.cycle
            and self.cycle.response_complete
            and self._placed
            and not (self._visitor or self.flow.write_paused)
        ):
            self._acceptor.idle[self] = time.monotonic()

    def _drop(self) -> None:
        """With a reset, so that the system lets go of the unread output too."""
        link: Any = self.transport.get_extra_info("socket")
        link.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.transport.abort()

    def _refuse_head(self) -> None:
        self._refuse(
            431, f"The request has over {MOST_HEADERS} headers, or {MOST_HEAD_BYTES} bytes of them. Send fewer."
        )

    def _refuse(self, status: int, message: str) -> None:
        """Input is then discarded for a while: closing with some unread could make the client lose this answer."""
        if self._deaf or self.transport.is_closing():
            return
        self._deaf = True
        if self.cycle and not self.cycle.response_complete:  # The fault is in its body, and it has its own answer.
            self.transport.abort()
            return
        body = self._acceptor.explain(self.url.decode("latin-1"), status, message)
        head = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}", "content-type: application/json", "connection: close"]
        head += [f"content-length: {len(body)}", f"{ID}: {new_id()}", *["retry-after: 1"] * (status == 429)]
        self.transport.write("\r\n".join([*head, "", ""]).encode() + body)
        self._timers["linger"] = self.loop.call_later(VISIT_SECONDS, self.transport.abort)


class TlsConnection(Connection):
    """It has its place, and can lose it, from before its handshake."""

    def __init__(self, acceptor: Acceptor, charge: Charge | None, visitor: bool, context: ssl.SSLContext) -> None:
        super().__init__(acceptor, charge, visitor)
        self._context = context

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._tls = Encrypted(transport, self._context)
        super().connection_made(cast(asyncio.Transport, self._tls))
        self._timers["handshake"] = self.loop.call_later(self._acceptor.timeout, transport.abort)

    def data_received(self, data: bytes) -> None:
        clear = self._tls.decrypt(data)
        if self._tls.established and (timer := self._timers.pop("handshake", None)):
            timer.cancel()
        if clear:
            super().data_received(clear)
