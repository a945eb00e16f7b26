"""The HTTP port. It is taken before anything is loaded, and served until a signal and the last request's finish."""

import asyncio
import gc
import ipaddress
import logging
import socket
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Protocol

import uvicorn
from starlette.types import ASGIApp

from forebay.api.app import ServerConfig
from forebay.api.transport.access import AccessPolicy
from forebay.api.transport.http.connections import Acceptor, ConnectionConfig
from forebay.api.transport.http.exchange import SOCKET_BUFFER_BYTES
from forebay.api.transport.http.guard import guard
from forebay.api.transport.http.router import RouteTable
from forebay.api.transport.http.tls import read_tls_context
from forebay.api.transport.request_tracker import STOPPING, RequestTracker
from forebay.cli.descriptors import Connections, fit_connections, raise_open_file_limit
from forebay.cli.process import exit_at_once_on_signals
from forebay.config.server_options import AccessOptions, GrpcOptions, ProcessOptions
from forebay.memory.accounts import Ledger
from forebay.memory.limits import CONNECTION_BYTES, TLS_CONNECTION_BYTES
from forebay.runtime import logs
from forebay.runtime.errors import StartupError
from forebay.runtime.spans import Tracer

log = logging.getLogger(__name__)
GRACE_SECONDS = 1
"""After the deadline for stopping, errors get this long to reach their clients, and gRPC to close its connections."""
BACKLOG = 4096
StopGrpc = Callable[[float], Awaitable[None]]


@dataclass(frozen=True)
class ListenConfig:
    host: str
    port: int
    grpc: GrpcOptions = field(default_factory=GrpcOptions)
    access: AccessOptions = field(default_factory=AccessOptions)
    process: ProcessOptions = field(default_factory=ProcessOptions)
    monitoring_only: bool = False
    """Whether the HTTP port is TGIS's, which has only probes and /metrics, and never TLS."""

    def address(self, port: int) -> str:
        return f"[{self.host}]:{port}" if ":" in self.host else f"{self.host}:{port}"


class ServedApp(Protocol):
    """The application behind the port: a server's own, or a cluster's gateway."""

    ledger: Ledger
    routes: RouteTable
    tracer: Tracer | None

    @property
    def asgi(self) -> ASGIApp: ...

    def begin_stopping(self, seconds: float) -> None: ...

    def end_requests(self, reason: str) -> None: ...


class Listener:
    """The bound socket, and everything else about the port that can be checked before a model loads."""

    def __init__(self, config: ListenConfig) -> None:
        self.config = config
        tls = read_tls_context(config.access)
        self.tls = None if config.monitoring_only else tls
        self.connection_bytes = TLS_CONNECTION_BYTES if self.tls else CONNECTION_BYTES
        raise_open_file_limit()
        self.socket = bind(config.host, config.port, "--port")
        address, self.port = self.socket.getsockname()[:2]
        self.url = f"{'https' if self.tls else 'http'}://{config.address(self.port)}"
        loopback = ipaddress.ip_address(address).is_loopback
        self.policy = AccessPolicy(config.access, config.host, loopback)
        self.tracker = RequestTracker(config.process.log_requests)
        logs.handler.addFilter(self.tracker.add_id_to_record)
        if not (loopback or config.access.api_key or config.access.tls_client_ca):
            log.warning("There is no --api-key, so whoever can reach %s can use this server.", config.host)


class HttpServer(uvicorn.Server):
    """The first signal refuses new work, and gives the rest a while before it fails. A second one does not wait."""

    def __init__(
        self,
        listener: Listener,
        config: ServerConfig,
        app: ServedApp,
        stop_grpc: StopGrpc | None = None,
        max_connections: int | None = None,
    ) -> None:
        """A gateway has no memory plan, and leaves `max_connections` to follow from its account."""
        account = app.ledger["connections"]
        if max_connections is None:
            planned = Connections(account.limit // listener.connection_bytes)
            max_connections = fit_connections(planned, has_workers=True).http
        guarded = guard(app.asgi, app.routes, listener.policy, listener.tracker, app.tracer)
        super().__init__(uvicorn.Config(guarded, lifespan="off", ws="none", log_config=None, access_log=False))
        self._app = app
        self._stop_grpc = stop_grpc
        self._tracker = listener.tracker
        self._drain_seconds = listener.config.process.exit_timeout_secs
        asyncio.get_running_loop().set_exception_handler(_log_stray_error)
        try:
            listener.socket.listen(BACKLOG)
        except OSError as error:
            raise StartupError(f"The port was taken while the model loaded: {error.strerror}. Change --port.") from None
        connection_config = ConnectionConfig(
            app=guarded,
            uvicorn_state=self.server_state,
            routes=app.routes,
            client_timeout=config.options.client_timeout,
            charge_bytes=listener.connection_bytes,
            tls=listener.tls,
        )
        self._acceptor = Acceptor(listener.socket, account, max_connections, connection_config)
        gc.freeze()  # Later collections then look only at what requests made.
        if config.repository.model_repository:
            log.info("Serving the repository at %s/v2", listener.url)
        if config.models:
            path = "health" if listener.config.monitoring_only else "v1"
            log.info("Serving %s at %s/%s", ", ".join(spec.name for spec in config.models), listener.url, path)

    def stop(self) -> None:
        self.should_exit = True
        self._tracker.stopping = True
        self._app.begin_stopping(self._drain_seconds)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.stop()
        exit_at_once_on_signals()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self._tracker.in_flight:
            log.info("Stopping. Requests have %g s to finish; Ctrl-C again stops at once.", self._drain_seconds)
        deadline = asyncio.create_task(self._end_requests_at_deadline())
        await self._tracker.drain(self._drain_seconds + GRACE_SECONDS)
        self._acceptor.close()
        stopping: list[Awaitable[None]] = [super().shutdown(sockets)]
        if self._stop_grpc:
            stopping.append(self._stop_grpc(GRACE_SECONDS))
        await asyncio.gather(*stopping)
        deadline.cancel()

    async def _end_requests_at_deadline(self) -> None:
        await asyncio.sleep(self._drain_seconds)
        self._app.end_requests(STOPPING)
        while True:
            await asyncio.sleep(GRACE_SECONDS)
            # The clients that remain have stopped sending or reading.
            for connection in list(self.server_state.connections):
                connection.transport.abort()


def _log_stray_error(_: object, context: dict[str, Any]) -> None:
    """asyncio's own handler would print the failed task with its exception's message, which could quote a prompt."""
    log.error("%s", context["message"], exc_info=context.get("exception"))


def bind(host: str, port: int, flag: str) -> socket.socket:
    """Bind without listening, so a port in use is reported before any loading and clients are refused until then."""
    if not host:  # An empty host would mean every interface.
        raise StartupError("--host is empty. Give an address, such as 127.0.0.1.")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        for buffer in (socket.SO_RCVBUF, socket.SO_SNDBUF):  # Connections inherit these sizes.
            listener.setsockopt(socket.SOL_SOCKET, buffer, SOCKET_BUFFER_BYTES)
        listener.bind((host, port))
    except OSError as error:
        raise StartupError(f"Cannot listen on {host} port {port}: {error.strerror}. Change --host or {flag}.") from None
    return listener
