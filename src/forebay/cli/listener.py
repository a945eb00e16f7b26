"""The ports. They are taken before anything is loaded, and served until a signal and the last request's finish."""

import asyncio
import gc
import ipaddress
import logging
import socket
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, ExitStack
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any, Protocol

import uvicorn
from starlette.types import ASGIApp

from forebay.api.app import ServerConfig
from forebay.api.transport.access import AccessPolicy
from forebay.api.transport.http.connections import Acceptor, ConnectionConfig
from forebay.api.transport.http.exchange import SOCKET_BUFFER_BYTES
from forebay.api.transport.http.guard import guard
from forebay.api.transport.http.router import Router, RouteTable
from forebay.api.transport.http.tls import read_tls_context
from forebay.api.transport.request_tracker import STOPPING, RequestTracker
from forebay.cli.descriptors import MIN_HTTP_CONNECTIONS, Connections, fit_connections, raise_open_file_limit
from forebay.cli.process import exit_at_once_on_signals
from forebay.config.server_options import AccessOptions, GrpcOptions, ProcessOptions
from forebay.memory.ledger import Ledger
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
    port: int | None
    """With None, the server has no main HTTP port."""
    grpc: GrpcOptions = field(default_factory=GrpcOptions)
    access: AccessOptions = field(default_factory=AccessOptions)
    process: ProcessOptions = field(default_factory=ProcessOptions)
    monitoring_only: bool = False
    """Whether the main HTTP port is TGIS's, which has only probes and /metrics."""
    plain_http: bool = False
    """Whether TLS is for gRPC alone, as it is in TGIS and Triton."""
    grpc_host: str | None = None
    """The address for gRPC, if that is not `host`."""
    metrics: tuple[str, int] | None = None
    """The host and the port of a second HTTP port, which has only /metrics."""
    main_port_has_metrics: bool = True
    """Triton's main HTTP port lacks /metrics, so that an operator can keep them private, or turn them off."""


@dataclass(frozen=True)
class Port:
    """A bound socket, and the rules for those who call it."""

    socket: socket.socket
    address: str
    policy: AccessPolicy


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
    """The bound sockets, and everything else about the ports that can be checked before a model loads."""

    def __init__(self, config: ListenConfig, held: ExitStack | AsyncExitStack) -> None:
        """Closing `held` closes the sockets."""
        self.config = config
        tls = read_tls_context(config.access)
        self.tls = None if config.plain_http else tls
        self.connection_bytes = TLS_CONNECTION_BYTES if self.tls else CONNECTION_BYTES
        raise_open_file_limit()
        wanted = {
            "--port": (config.host, config.port),
            "--grpc-port": (config.host if config.grpc_host is None else config.grpc_host, config.grpc.grpc_port),
            "--metrics-port": config.metrics or ("", None),
        }
        sockets: dict[str, socket.socket] = {}
        for flag, (host, number) in wanted.items():
            for other, taken in sockets.items():
                if taken.getsockname()[1] == number:
                    raise StartupError(f"{other} and {flag} are both {number}. Change one.")
            if number is not None:
                sockets[flag] = held.enter_context(bind(host, number, flag))
        remote_hosts = {wanted[flag][0] for flag, bound in sockets.items() if not _is_loopback(bound)}
        ports = {flag: self._port(bound, wanted[flag][0], bool(remote_hosts)) for flag, bound in sockets.items()}
        self.http = ports.get("--port")
        self.grpc = ports.get("--grpc-port")
        self.metrics = ports.get("--metrics-port")
        self.tracker = RequestTracker(config.process.log_requests)
        logs.handler.addFilter(self.tracker.add_id_to_record)
        if config.access.tls_client_ca:  # Clients need certificates, except on a plain HTTP port.
            serves_anyone = self.http and config.plain_http and not config.monitoring_only
            remote_hosts &= {config.host} if serves_anyone else set()
        if not config.access.api_key:
            for host in sorted(remote_hosts):
                log.warning("There is no --api-key, so whoever can reach %s can use this server.", host)

    def url(self, port: Port) -> str:
        return f"{'https' if self.tls else 'http'}://{port.address}"

    def _port(self, bound: socket.socket, host: str, some_port_is_remote: bool) -> Port:
        access = self.config.access
        loopback = _is_loopback(bound)
        if loopback and some_port_is_remote:  # The option is then meant for that other port.
            access = replace(access, allow_remote_admin=False)
        number = bound.getsockname()[1]
        address = f"[{host}]:{number}" if ":" in host else f"{host}:{number}"
        return Port(bound, address, AccessPolicy(access, host, loopback))


def _is_loopback(bound: socket.socket) -> bool:
    return ipaddress.ip_address(bound.getsockname()[0]).is_loopback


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
        if max_connections is None:
            planned = Connections(app.ledger["connections"].limit // listener.connection_bytes)
            max_connections = fit_connections(planned, opens_more=True).http
        super().__init__(uvicorn.Config(app.asgi, lifespan="off", ws="none", log_config=None, access_log=False))
        self._app = app
        self._listener = listener
        self._client_timeout = config.options.client_timeout
        self._stop_grpc = stop_grpc
        self._tracker = listener.tracker
        self._drain_seconds = listener.config.process.exit_timeout_secs
        self._acceptors: list[Acceptor] = []
        asyncio.get_running_loop().set_exception_handler(_log_stray_error)
        if listener.metrics:
            router = Router([route for route in app.routes.routes if route.path == "/metrics"])
            self._accept(listener.metrics, router, router, MIN_HTTP_CONNECTIONS)
            max_connections = max(MIN_HTTP_CONNECTIONS, max_connections - MIN_HTTP_CONNECTIONS)
            log.info("Metrics are at %s/metrics", listener.url(listener.metrics))
        if listener.http:
            asgi, routes = app.asgi, app.routes
            if not listener.config.main_port_has_metrics:
                asgi = routes = Router([route for route in routes.routes if route.path != "/metrics"])
            self._accept(listener.http, asgi, routes, max_connections)
        gc.freeze()  # Later collections then look only at what requests made.
        if listener.http:
            self._announce(config, listener.url(listener.http))

    def _accept(self, port: Port, asgi: ASGIApp, routes: RouteTable, max_connections: int) -> None:
        """Begin to serve an application on a port."""
        for buffer in (socket.SO_RCVBUF, socket.SO_SNDBUF):  # Connections inherit these sizes.
            port.socket.setsockopt(socket.SOL_SOCKET, buffer, SOCKET_BUFFER_BYTES)
        try:
            port.socket.listen(BACKLOG)
        except OSError as error:
            raise StartupError(
                f"{port.address} was taken while the model loaded: {error.strerror}. Choose another port."
            ) from None
        connection_config = ConnectionConfig(
            app=guard(asgi, routes, port.policy, self._tracker, self._app.tracer),
            uvicorn_state=self.server_state,
            routes=routes,
            client_timeout=self._client_timeout,
            charge_bytes=self._listener.connection_bytes,
            tls=self._listener.tls,
        )
        self._acceptors.append(
            Acceptor(port.socket, self._app.ledger["connections"], max_connections, connection_config)
        )

    def _announce(self, config: ServerConfig, url: str) -> None:
        if config.repository.model_repository:
            log.info("Serving the repository at %s/v2", url)
        if config.models:
            path = "health" if self._listener.config.monitoring_only else "v1"
            log.info("Serving %s at %s/%s", ", ".join(spec.name for spec in config.models), url, path)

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
        for acceptor in self._acceptors:
            acceptor.close()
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
        listener.bind((host, port))
    except OSError as error:
        raise StartupError(f"Cannot listen on {host} port {port}: {error.strerror}. Change --host or {flag}.") from None
    return listener
