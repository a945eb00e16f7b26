"""`forebay serve`: take the ports, start the model, then listen."""

import asyncio
import gc
import logging
import resource
import socket
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from types import FrameType

import uvicorn
import uvloop

from forebay.cli.signals import exit_at_once_on_signals
from forebay.doors.http.connections import BUFFER, Acceptor
from forebay.doors.openai.app import create_app
from forebay.doors.openai.errors import explain
from forebay.errors import StartupError
from forebay.options import GrpcOptions, Options
from forebay.serving.service import Service
from forebay.serving.startup import open_service

log = logging.getLogger(__name__)
DRAIN_SECONDS = 5
IDLE_CONNECTION_SECONDS = 75
"""Longer than clients and load balancers keep theirs, so that we never close one that they are about to use."""
BACKLOG = 4096
Stop = Callable[[float], Awaitable[None]]


@dataclass(frozen=True)
class Doors:
    host: str
    port: int
    grpc: GrpcOptions = field(default_factory=GrpcOptions)
    monitoring_only: bool = False
    """Whether the HTTP port has only /health and /metrics."""

    def address(self, port: int) -> str:
        return f"[{self.host}]:{port}" if ":" in self.host else f"{self.host}:{port}"


class Server(uvicorn.Server):
    """On a signal, requests get a while to finish and then an error. A second signal does not wait."""

    def __init__(
        self, service: Service, listener: socket.socket, timeout: float, monitoring_only: bool, stop_grpc: Stop | None
    ) -> None:
        settings = uvicorn.Config(
            create_app(service, timeout, monitoring_only),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            timeout_keep_alive=IDLE_CONNECTION_SECONDS,
        )
        super().__init__(settings)
        self._service, self._stop_grpc = service, stop_grpc
        try:
            listener.listen(BACKLOG)
        except OSError as error:
            raise StartupError(f"The port was taken while the model loaded: {error.strerror}. Change --port.") from None
        self._acceptor = Acceptor(
            listener, service.ledger["connections"], settings, self.server_state, timeout, explain
        )

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.should_exit = True
        exit_at_once_on_signals()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._acceptor.close()
        self._service.link.stopping = True
        if self.server_state.tasks or self._service.ledger["queue"].used:
            log.info("Stopping. Requests have %d s to finish; Ctrl-C again stops at once.", DRAIN_SECONDS)
        deadline = asyncio.create_task(self._end_requests())
        await asyncio.gather(
            super().shutdown(sockets), *[self._stop_grpc(DRAIN_SECONDS + 1)] if self._stop_grpc else []
        )
        deadline.cancel()

    async def _end_requests(self) -> None:
        await asyncio.sleep(DRAIN_SECONDS)
        self._service.link.end("The server is stopping. Send the request again once it is back.")
        await asyncio.sleep(1)
        for connection in list(self.server_state.connections):  # Its client has stopped sending or reading.
            connection.transport.abort()


def run(model: str, options: Options, doors: Doors, name: str | None = None) -> None:
    async def serve() -> None:
        async with open_service(model, options, name, grpc=open_grpc is not None) as service:
            stop_grpc = await open_grpc(service, options.client_timeout) if open_grpc else None
            server = Server(service, listener, options.client_timeout, doors.monitoring_only, stop_grpc)
            gc.freeze()  # Later collections then look only at what requests made.
            url = f"http://{doors.address(listener.getsockname()[1])}"
            log.info("Serving %s at %s/%s", service.name, url, "health" if doors.monitoring_only else "v1")
            await server.serve([])

    with suppress(ValueError, OSError):  # The usual soft limit, 1,024, is below the connections that we plan for.
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with ExitStack() as stack:
        listener, open_grpc = stack.enter_context(_bind(doors.host, doors.port, "--port")), None
        if doors.grpc.grpc_port is not None:
            if doors.grpc.grpc_port == listener.getsockname()[1]:
                raise StartupError(f"--port and --grpc-port are both {doors.port}. Change one.")
            open_grpc = _prepare_grpc(
                doors, stack.enter_context(_bind(doors.host, doors.grpc.grpc_port, "--grpc-port"))
            )
        uvloop.run(serve())


def _prepare_grpc(doors: Doors, placeholder: socket.socket) -> Callable[[Service, float], Awaitable[Stop]]:
    """Imported only if wanted, and before the runtime is measured."""
    from forebay.doors.rpc.port import open_port, read_credentials
    from forebay.doors.tgis.door import Door
    from forebay.doors.tgis.schema import SERVICE

    credentials, address = read_credentials(doors.grpc), doors.address(placeholder.getsockname()[1])

    async def open_grpc(service: Service, timeout: float) -> Stop:
        placeholder.close()
        server = await open_port(service, {SERVICE: Door(service, doors.grpc).methods}, address, credentials, timeout)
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
