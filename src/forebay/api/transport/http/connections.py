"""Accepting connections only while there are memory and descriptors for them, and keeping each one to its share."""

import asyncio
import errno
import logging
import select
import socket
import ssl
import struct
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

from starlette.types import ASGIApp, Scope
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.utils import get_local_addr, get_remote_addr
from uvicorn.server import ServerState

from forebay.api.transport.client_timer import ClientTimer
from forebay.api.transport.http.exchange import TAKE_BODY, Exchange, write_head
from forebay.api.transport.http.heads import Head, HeadReader
from forebay.api.transport.http.router import RouteTable, error_response
from forebay.api.transport.http.tls import TlsTransport
from forebay.api.transport.request_tracker import ID_HEADER, new_request_id
from forebay.memory.accounts import Account
from forebay.runtime.errors import UNEXPECTED, Code, EngineFailure, ForebayError

log = logging.getLogger(__name__)
MAX_KEPT_HEAD_BYTES = 2 << 10
"""A connection keeps its last request's parsed head, if that is no larger than this."""
KEEP_ALIVE_SECONDS = 75
"""Clients and load balancers drop idle connections sooner, so we never close one that they are about to use."""
OVERFLOW_SLOTS = 32
"""These slots are kept for when the rest are taken. A connection in one gets a single GET, so that health checks
still work, or else a 429."""
OVERFLOW_SECONDS = 2
LINGER_SECONDS = 2
IDLE_SECONDS = 1
"""A connection with no request for this long gives up its slot to a new one that needs it."""
ACCEPT_RETRY_SECONDS = 0.1
FULL = "The server has no room for another connection. Retry shortly."


@dataclass(frozen=True, kw_only=True)
class ConnectionConfig:
    app: ASGIApp
    uvicorn_state: ServerState
    """uvicorn keeps the Date header current here, and when it stops it waits for the connections and tasks here."""
    routes: RouteTable
    """The routes decide the shape of an error that a connection sends by itself."""
    client_timeout: float
    charge_bytes: int
    """Each connection is charged this much."""
    tls: ssl.SSLContext | None


class Acceptor:
    """Accepts connections in uvicorn's place, since uvicorn would accept them without limit."""

    def __init__(
        self, listener: socket.socket, account: Account, max_connections: int, config: ConnectionConfig
    ) -> None:
        """`max_connections` includes the overflow slots."""
        self.config = config
        self.idle: dict[Connection, float] = {}
        """The time since which each idle connection has had no request, earliest first."""
        self.silent: dict[Connection, None] = {}
        """The idle connections that have sent no byte in their first `IDLE_SECONDS`, oldest first."""
        self._listener = listener
        self._account = account
        self._loop = asyncio.get_running_loop()
        self._free_slots = max_connections - OVERFLOW_SLOTS
        self._free_overflow_slots = OVERFLOW_SLOTS
        self._opening: set[asyncio.Task[None]] = set()
        self._retry: asyncio.TimerHandle | None = None
        listener.setblocking(False)
        self._loop.add_reader(listener, self._accept)

    def close(self) -> None:
        if self._retry:
            self._retry.cancel()
            self._retry = None
        self._loop.remove_reader(self._listener)
        self._listener.close()
        for task in self._opening:
            task.cancel()

    def _accept(self) -> None:
        """Connections that find no slot wait in the system's backlog."""
        while True:
            victim = None if self._free_slots else self._choose_to_evict()
            if not (victim or self._free_slots or self._free_overflow_slots):
                return self._pause()
            try:
                sock, _ = self._listener.accept()
            except BlockingIOError:
                return None
            except OSError as error:
                if error.errno in (errno.EMFILE, errno.ENFILE):  # Something else has used up the descriptors.
                    victim = self._choose_to_evict()
                    if victim:
                        victim.evict()
                return self._pause()
            if victim:
                victim.evict()
            overflow = self._free_slots == 0
            if overflow:
                self._free_overflow_slots -= 1
            else:
                self._free_slots -= 1
            task = asyncio.create_task(self._open(sock, overflow))
            self._opening.add(task)
            task.add_done_callback(self._opening.discard)

    def _free_slot(self, overflow: bool) -> None:
        if overflow:
            self._free_overflow_slots += 1
        else:
            self._free_slots += 1
        self._resume()

    def _choose_to_evict(self) -> "Connection | None":
        """Return the connection that should give up its slot to a new one, if any.

        Silent connections go first, and the newest of them first, so that a flood of them displaces itself and not
        the pools that other clients opened before it.
        """
        while self.silent:
            connection = next(reversed(self.silent))
            if not connection.has_unread_input():
                return connection
            del self.silent[connection]
        now = self._loop.time()
        while self.idle:
            connection, since = next(iter(self.idle.items()))
            if now - since < IDLE_SECONDS:
                break
            if not connection.has_unread_input():
                return connection
            # The client is not idle: we are behind, as after a pause. Its connection goes to the back of the line.
            del self.idle[connection]
            self.idle[connection] = now
        return None

    def _pause(self) -> None:
        self._loop.remove_reader(self._listener)
        self._retry = self._loop.call_later(ACCEPT_RETRY_SECONDS, self._resume)

    def _resume(self) -> None:
        if self._retry:
            self._retry.cancel()
            self._retry = None
            self._loop.add_reader(self._listener, self._accept)

    async def _open(self, sock: socket.socket, overflow: bool) -> None:
        """However this fails, the socket is closed, and its slot and its charge are given back once."""
        with ExitStack() as undo, suppress(OSError):  # Most often the client has left already.
            undo.enter_context(sock)
            slot = undo.enter_context(ExitStack())
            slot.callback(self._free_slot, overflow)
            with suppress(EngineFailure):  # A stuck engine gives no pages back, and /health has to be able to say so.
                slot.enter_context(await self._account.reserve(self.config.charge_bytes))
            connection = (TlsConnection if self.config.tls else Connection)(self, slot, overflow)
            undo.callback(connection.release)
            await self._loop.connect_accepted_socket(lambda: connection, sock)
            undo.pop_all()


class Connection(asyncio.Protocol):
    """HTTP/1.1, with bounds on headers, buffers and a client's silences. Losing the connection cancels its request.

    A request that arrives in one read starts no timer, and one that repeats the last request's head is not parsed.
    """

    transport: asyncio.Transport

    def __init__(self, acceptor: Acceptor, slot: ExitStack, overflow: bool) -> None:
        """Closing `slot` gives back the connection's slot and its charge."""
        self._acceptor = acceptor
        self._config = acceptor.config
        self._loop = asyncio.get_running_loop()
        self._slot = slot
        self._overflow = overflow
        self._has_slot = True
        self._has_input = False
        self._discarding_input = False
        self._timers: dict[str, ClientTimer] = {}
        self._head_reader: HeadReader | None = None
        """This is set while a head is arriving."""
        self._last_head: Head | None = None
        self._exchange: Exchange | None = None
        """The latest request. It stays after it has been answered, since the rest of its body may still come."""
        self._task: asyncio.Task[None] | None = None
        self._next_request: asyncio.Future[tuple[Scope, Exchange]] | None = None
        """The task waits for this between requests, which is cheaper than a new task for each."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self.transport = transport
        transport.set_write_buffer_limits(0)
        self._flow = FlowControl(transport)
        self._scope: Scope = {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.3"},
            "scheme": "https" if self._config.tls else "http",
            "server": get_local_addr(transport),
            "client": get_remote_addr(transport),
        }
        self._config.uvicorn_state.connections.add(cast(Any, self))
        if self._overflow:
            self._timers["overflow"] = ClientTimer(OVERFLOW_SECONDS, self.evict)
        else:
            self._timers["silence"] = ClientTimer(IDLE_SECONDS, partial(self._acceptor.silent.setdefault, self))
            self._acceptor.idle[self] = self._loop.time()
        self._timers["keep-alive"] = ClientTimer(KEEP_ALIVE_SECONDS, self._close_unless_busy)

    def connection_lost(self, exc: Exception | None) -> None:
        self._config.uvicorn_state.connections.discard(cast(Any, self))
        self._flow.resume_writing()
        if self._exchange:
            self._exchange.disconnect()
        if self._task:
            self._task.cancel()
        # Each of these refers to the connection, and only a collection would free the cycle.
        self._exchange = self._task = self._next_request = None
        self.release()

    def release(self) -> None:
        while self._timers:
            self._timers.popitem()[1].cancel()
        if self._has_slot:
            self._has_slot = False
            self._acceptor.idle.pop(self, None)
            self._acceptor.silent.pop(self, None)
            self._slot.close()

    def shutdown(self) -> None:
        """uvicorn calls this when the server stops."""
        if self._exchange and not self._exchange.response_complete:
            self._exchange.keep_alive = False
        else:
            self.transport.close()

    def has_unread_input(self) -> bool:
        if self._discarding_input or self.transport.is_closing():
            return False
        poll = select.poll()
        poll.register(self.transport.get_extra_info("socket").fileno(), select.POLLIN)
        return bool(poll.poll(0))

    def evict(self) -> None:
        if not self._exchange:
            self._refuse(ForebayError(FULL, code=Code.OVERLOADED))
        self.transport.abort()
        self.release()

    def data_received(self, data: bytes) -> None:
        if not self._has_input:
            self._note_first_input()
        rest: bytes | None = data
        try:
            while rest and not self._discarding_input:
                exchange = self._exchange
                if exchange and not exchange.body_complete:
                    rest = exchange.feed(rest)
                elif exchange and not (exchange.response_complete and exchange.keep_alive):
                    rest = None if rest.strip(b"\r\n") else b""
                else:
                    rest = self._read_head(rest)
        except ForebayError as error:
            self._refuse(error)
        if rest is None:  # Pipelined requests could queue without limit. Closing tells the client to send them again.
            self._discarding_input = True
            self.shutdown()

    def pause_writing(self) -> None:
        self._flow.pause_writing()
        self._timers["write"] = ClientTimer(self._config.client_timeout, self._reset)

    def resume_writing(self) -> None:
        self._flow.resume_writing()
        self._cancel_timer("write")
        if self._exchange and self._exchange.response_complete:
            self._note_idle()

    def _read_head(self, data: bytes) -> bytes:
        """Start the request if its head is complete, and return the data that follows the head."""
        if not self._head_reader:
            head = self._last_head
            if head and data.startswith(head.raw):
                self._start_request(head)
                return data[len(head.raw) :]
            data = data.lstrip(b"\r\n")  # Some clients send an empty line after a body.
            if not data:
                return b""
            self._head_reader = HeadReader(self._scope)
        parsed = self._head_reader.feed(data)
        if not parsed:
            if "head" not in self._timers:
                self._timers["head"] = ClientTimer(self._config.client_timeout, self._refuse_late_head)
            return b""
        head, rest = parsed
        if self._overflow and head.scope["method"] != "GET":
            raise ForebayError(FULL, code=Code.OVERLOADED)
        self._head_reader = None
        self._cancel_timer("head")
        self._last_head = head if len(head.raw) <= MAX_KEPT_HEAD_BYTES else None
        self._start_request(head)
        return rest

    def _start_request(self, head: Head) -> None:
        self._acceptor.idle.pop(self, None)
        exchange = Exchange(head, self.transport, self._flow, self._config.uvicorn_state, self._on_response_complete)
        if self._overflow:
            exchange.keep_alive = False
        self._exchange = exchange
        scope = {**head.scope, TAKE_BODY: exchange.take_whole_body}
        if self._next_request:
            self._next_request.set_result((scope, exchange))
            self._next_request = None
        else:  # This is the first request, or the last one's handler is still tidying up.
            self._task = self._loop.create_task(self._serve(scope, exchange))

    async def _serve(self, scope: Scope, exchange: Exchange) -> None:
        task: Any = self._task
        running = self._config.uvicorn_state.tasks
        running.add(task)
        try:
            while True:
                await self._config.app(scope, exchange.receive, exchange.send)
                if self._task is not task or not exchange.response_complete:
                    break
                scope = {}  # An idle connection keeps nothing of its last request's handler.
                self._next_request = self._loop.create_future()
                scope, exchange = await self._next_request
        except asyncio.CancelledError:
            pass
        except Exception:
            log.exception("A request failed.")
        finally:
            running.discard(task)
            if not (exchange.response_complete or exchange.disconnected):
                if not exchange.response_started:
                    self._write_error(ForebayError(UNEXPECTED), scope["method"], scope["path"])
                elif scope["http_version"] == "1.0" and not self.transport.is_closing():
                    self._reset()  # An ordinary close would say that the body is complete.
                self.transport.close()

    def _on_response_complete(self) -> None:
        assert self._exchange
        if not self._exchange.keep_alive:
            self.transport.close()
        elif self._has_slot:
            self._flow.resume_reading()
            # Only an answer restarts this timer. If any byte did, the body of a refused request could trickle for ever.
            self._timers["keep-alive"].restart()
            self._note_idle()

    def _close_unless_busy(self) -> None:
        if self._head_reader or (self._exchange and not self._exchange.response_complete):
            self._timers["keep-alive"] = ClientTimer(KEEP_ALIVE_SECONDS, self._close_unless_busy)
        else:
            self.transport.close()

    def _cancel_timer(self, name: str) -> None:
        if name in self._timers:
            self._timers.pop(name).cancel()

    def _note_first_input(self) -> None:
        self._has_input = True
        self._cancel_timer("silence")
        self._acceptor.silent.pop(self, None)

    def _note_idle(self) -> None:
        if self._has_slot and not (self._overflow or self._flow.write_paused):
            self._acceptor.idle[self] = self._loop.time()

    def _reset(self) -> None:
        """Close with a TCP reset, so that the system lets go of the unread output too."""
        sock: Any = self.transport.get_extra_info("socket")
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.transport.abort()

    def _refuse_late_head(self) -> None:
        late = f"The request's headers did not arrive within {self._config.client_timeout:g} s. Send it again."
        self._refuse(ForebayError(late, code=Code.CLIENT_TIMEOUT))

    def _refuse(self, error: ForebayError) -> None:
        """Send an error, then discard input for a while: closing with some unread could make the client lose it."""
        if self._discarding_input or self.transport.is_closing():
            return
        self._discarding_input = True
        if self._exchange and not self._exchange.response_complete:
            self.transport.abort()  # The body is at fault, and its handler owns the response.
            return
        self._write_error(error, *(self._head_reader.method_and_url if self._head_reader else ("GET", "/")))
        self._timers["linger"] = ClientTimer(LINGER_SECONDS, self.transport.abort)

    def _write_error(self, error: ForebayError, method: str, path: str) -> None:
        response = error_response(self._config.routes.protocol(method, path), error)
        response.headers.update({"connection": "close", ID_HEADER: new_request_id()})
        if not self.transport.is_closing():
            self.transport.write(write_head(response.status_code, response.raw_headers) + response.body)


class TlsConnection(Connection):
    """A TLS connection holds its slot, and can be evicted from it, from before its handshake."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        assert self._config.tls
        self._tls = TlsTransport(transport, self._config.tls)
        super().connection_made(cast(asyncio.Transport, self._tls))
        self._timers["handshake"] = ClientTimer(self._config.client_timeout, transport.abort)

    def data_received(self, data: bytes) -> None:
        self._note_first_input()
        clear = self._tls.decrypt(data)
        if self._tls.established:
            self._cancel_timer("handshake")
        if clear:
            super().data_received(clear)
