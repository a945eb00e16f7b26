"""`forebay serve`: take the ports, start the models, then listen."""

import asyncio
import gc
import ipaddress
import logging
import resource
import socket
import ssl
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, ExitStack, suppress
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import TYPE_CHECKING, Any

import uvicorn
import uvloop

from forebay import logs
from forebay.cli.signals import exit_at_once_on_signals
from forebay.doors.access import Access
from forebay.doors.http.answers import encode
from forebay.doors.http.connections import BUFFER, Acceptor
from forebay.doors.http.guard import guard
from forebay.doors.openai.app import create_app
from forebay.doors.openai.errors import explain
from forebay.doors.tls import read_context
from forebay.doors.traffic import STOPPING, Traffic
from forebay.errors import StartupError
from forebay.memory.limits import TLS_CONNECTION
from forebay.options import AccessOptions, GrpcOptions, Options, ProcessOptions, RepositoryOptions, changed, flag
from forebay.serving.site import Site, open_site

if TYPE_CHECKING:
    from forebay.cli.wing import Wing

log = logging.getLogger(__name__)
LAST_WORDS_SECONDS = 1
"""For errors to reach their clients after the deadline, and for gRPC's goodbyes."""
IDLE_CONNECTION_SECONDS = 75
"""Longer than clients and load balancers keep theirs, so that we never close one that they are about to use."""
BACKLOG = 4096
Stop = Callable[[float], Awaitable[None]]


@dataclass(frozen=True)
class Doors:
    host: str
    port: int
    grpc: GrpcOptions = field(default_factory=GrpcOptions)
    access: AccessOptions = field(default_factory=AccessOptions)
    process: ProcessOptions = field(default_factory=ProcessOptions)
    monitoring_only: bool = False
    """Whether the HTTP port is TGIS's: only probes and /metrics, and never TLS."""

    def address(self, port: int) -> str:
        return f"[{self.host}]:{port}" if ":" in self.host else f"{self.host}:{port}"


class Server(uvicorn.Server):
    """On a signal, new work is refused, and the rest gets a while and then an error. A second signal does not wait."""

    def __init__(
        self,
        site: Site,
        wing: "Wing | None",
        doors: Doors,
        listener: socket.socket,
        tls: ssl.SSLContext | None,
        access: Access,
        traffic: Traffic,
        timeout: float,
        stop_grpc: Stop | None,
    ) -> None:
        app = create_app(site, timeout, doors.monitoring_only, wing)
        settings = uvicorn.Config(
            guard(wing.beside(app) if wing else app, access, traffic, self._explain),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=IDLE_CONNECTION_SECONDS,
        )
        super().__init__(settings)
        self._site, self._wing, self._stop_grpc = site, wing, stop_grpc
        self._traffic, self._drain = traffic, doors.process.exit_timeout_secs
        if site.main:
            site.main.link.on_end.append(lambda _: setattr(self, "should_exit", True))
        try:
            listener.listen(BACKLOG)
        except OSError as error:
            raise StartupError(f"The port was taken while the model loaded: {error.strerror}. Change --port.") from None
        account, size = site.ledger["connections"], site.limits.connection
        self._acceptor = Acceptor(listener, account, size, settings, self.server_state, timeout, self._explain, tls)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.should_exit = self._site.stopping = True
        exit_at_once_on_signals()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._site.stopping = True
        if self._traffic.work:
            log.info("Stopping. Requests have %g s to finish; Ctrl-C again stops at once.", self._drain)
        if self._wing:
            self._wing.deadline = time.monotonic() + self._drain
        deadline = asyncio.create_task(self._end_requests())
        await self._traffic.drain(self._drain + LAST_WORDS_SECONDS)
        self._acceptor.close()
        await asyncio.gather(
            super().shutdown(sockets), *[self._stop_grpc(LAST_WORDS_SECONDS)] if self._stop_grpc else []
        )
        deadline.cancel()

    async def _end_requests(self) -> None:
        await asyncio.sleep(self._drain)
        for service in self._site.services:
            service.link.end(STOPPING)
        if self._wing:
            self._wing.repository.refuse_waiting(STOPPING)
        while True:
            await asyncio.sleep(LAST_WORDS_SECONDS)
            for connection in list(self.server_state.connections):  # Its client has stopped sending or reading.
                connection.transport.abort()

    def _explain(self, path: str, status: int, message: str) -> bytes:
        return encode({"error": message}) if self._wing and path.startswith("/v2") else explain(status, message)


def run(
    model: str | None,
    options: Options,
    doors: Doors,
    name: str | None = None,
    repository: RepositoryOptions | None = None,
) -> None:
    async def serve() -> None:
        asyncio.get_running_loop().set_exception_handler(_log_stray_error)
        async with AsyncExitStack() as held:
            site = await open_site(model, name, options, bool(open_grpc), sizes, held.enter_context(ExitStack()))
            if tls:
                site.limits = replace(site.limits, connection=TLS_CONNECTION)
                log.info("With TLS there is room for %d HTTP connections.", site.limits.connections)
            traffic = Traffic(lambda: site.stopping, doors.process.log_requests)
            logs.handler.addFilter(traffic.stamp)
            wing = await held.enter_async_context(Wing(site, repository, options)) if repository else None
            logs.expect_requests()
            stop_grpc = await open_grpc(site, wing, access, traffic, options.client_timeout) if open_grpc else None
            server = Server(site, wing, doors, listener, tls, access, traffic, options.client_timeout, stop_grpc)
            gc.freeze()  # Later collections then look only at what requests made.
            url = f"http{'s' * bool(tls)}://{doors.address(listener.getsockname()[1])}"
            if wing:
                log.info("Serving the repository at %s/v2", url)
            if site.main:
                log.info("Serving %s at %s/%s", site.main.name, url, "health" if doors.monitoring_only else "v1")
            await server.serve([])
            if site.main and site.main.link.ended not in (None, STOPPING):
                site.main.link.check()

    repository, sizes = repository if repository and repository.model_repository else None, None
    _check_purpose(model, name, options, doors.grpc, repository)
    tls = read_context(doors.access)
    tls = None if doors.monitoring_only else tls
    if repository:  # Imported only if wanted, and before the runtime is measured.
        from forebay.cli.wing import Wing, read_sizes

        sizes = read_sizes(repository)
    with suppress(ValueError, OSError):  # The usual soft limit, 1,024, is below the connections that we plan for.
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with ExitStack() as stack:
        listener, open_grpc = stack.enter_context(_bind(doors.host, doors.port, "--port")), None
        access = _read_access(doors, listener)
        if doors.grpc.grpc_port is not None:
            if doors.grpc.grpc_port == listener.getsockname()[1]:
                raise StartupError(f"--port and --grpc-port are both {doors.port}. Change one.")
            open_grpc = _prepare_grpc(
                doors, stack.enter_context(_bind(doors.host, doors.grpc.grpc_port, "--grpc-port"))
            )
        uvloop.run(serve())


def _log_stray_error(_: object, context: dict[str, Any]) -> None:
    """The usual handler would print the failed task, with its exception's message."""
    log.error("%s", context["message"], exc_info=context.get("exception"))


def _read_access(doors: Doors, listener: socket.socket) -> Access:
    loopback = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
    access = Access(doors.access, doors.host, loopback)
    if not (loopback or doors.access.api_key or doors.access.tls_client_ca):
        log.warning("There is no --api-key, so whoever can reach %s can use this server.", doors.host)
    return access


def _check_purpose(
    model: str | None, name: str | None, options: Options, grpc: GrpcOptions, repository: RepositoryOptions | None
) -> None:
    if model is not None:
        return
    if not repository:
        raise StartupError("There is nothing to serve. Give a MODEL, or --model-repository.")
    idle = [option for option in changed(options) if option not in ("memory", "threads", "client_timeout")]
    idle += [option for option in changed(grpc) if option.startswith("tgis")] + ["served_model_name"] * bool(name)
    if idle:
        raise StartupError(
            f"{flag(idle[0])} is for MODEL, and none is given. In a repository, model.json sets up a model."
        )
    if repository.repository_memory:
        raise StartupError("With no MODEL, the repository has all the memory. Give --memory for --repository-memory.")


def _prepare_grpc(
    doors: Doors, placeholder: socket.socket
) -> Callable[[Site, "Wing | None", Access, Traffic, float], Awaitable[Stop]]:
    """Imported only if wanted, and before the runtime is measured."""
    from forebay.doors.rpc.guard import Guard
    from forebay.doors.rpc.port import open_port, read_credentials
    from forebay.doors.tgis.door import Door
    from forebay.doors.tgis.schema import SERVICE

    credentials, address = read_credentials(doors.access), doors.address(placeholder.getsockname()[1])

    async def open_grpc(site: Site, wing: "Wing | None", access: Access, traffic: Traffic, timeout: float) -> Stop:
        placeholder.close()
        services = ({SERVICE: Door(site.main, doors.grpc).methods} if site.main else {}) | (wing.grpc() if wing else {})
        server = await open_port(site, services, address, credentials, Guard(access, traffic), timeout)
        log.info("Serving gRPC on %s%s", address, " with TLS" if credentials else "")
        stop: Stop = server.stop
        return stop

    return open_grpc


def _bind(host: str, port: int, flag: str) -> socket.socket:
    """A port in use is reported before any loading, and connections are refused until the model is ready."""
    if not host:  # It would mean every interface.
        raise StartupError("--host is empty. Give an address, such as 127.0.0.1.")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        for buffer in (socket.SO_RCVBUF, socket.SO_SNDBUF):  # Connections inherit them.
            listener.setsockopt(socket.SOL_SOCKET, buffer, BUFFER)
        listener.bind((host, port))
    except OSError as error:
        raise StartupError(f"Cannot listen on {host} port {port}: {error.strerror}. Change --host or {flag}.") from None
    return listener
