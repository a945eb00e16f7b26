"""`forebay serve`: take the port, start the model, then listen."""

import asyncio
import logging
import socket
from types import FrameType

import uvicorn
import uvloop

from forebay.cli.signals import exit_at_once_on_signals
from forebay.doors.openai.app import create_app
from forebay.errors import StartupError
from forebay.options import Options
from forebay.serving.service import Service
from forebay.serving.startup import open_service

log = logging.getLogger(__name__)
DRAIN_SECONDS = 5
IDLE_CONNECTION_SECONDS = 75
"""Longer than clients and load balancers keep theirs, so that we never close one that they are about to use."""


class Server(uvicorn.Server):
    """On a signal, requests get a while to finish and then an error. A second signal does not wait."""

    def __init__(self, service: Service) -> None:
        settings = uvicorn.Config(
            create_app(service),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            timeout_keep_alive=IDLE_CONNECTION_SECONDS,
        )
        super().__init__(settings)
        self._service = service

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.should_exit = True
        exit_at_once_on_signals()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self.server_state.tasks:
            log.info("Stopping. Requests have %d s to finish; Ctrl-C again stops at once.", DRAIN_SECONDS)
        deadline = asyncio.create_task(self._end_requests())
        await super().shutdown(sockets)
        deadline.cancel()

    async def _end_requests(self) -> None:
        await asyncio.sleep(DRAIN_SECONDS)
        self._service.end("The server is stopping. Send the request again once it is back.")
        await asyncio.sleep(1)
        for connection in list(self.server_state.connections):  # Its client has stopped sending or reading.
            connection.transport.abort()


def run(model: str, options: Options, host: str, port: int, name: str | None) -> None:
    async def serve(listener: socket.socket) -> None:
        async with open_service(model, options, name) as service:
            server = Server(service)
            _listen(listener, server.config.backlog)
            address = f"[{host}]" if ":" in host else host
            log.info("Serving %s at http://%s:%d/v1", service.name, address, listener.getsockname()[1])
            await server.serve([listener])

    with _bind(host, port) as listener:
        uvloop.run(serve(listener))


def _bind(host: str, port: int) -> socket.socket:
    """A port in use is reported before any loading, and connections are refused until the model is ready."""
    if not host:  # It would mean every interface.
        raise StartupError("--host is empty. Give an address, such as 127.0.0.1.")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except OSError as error:
        raise StartupError(f"Cannot listen on {host} port {port}: {error.strerror}. Change --host or --port.") from None
    return listener


def _listen(listener: socket.socket, backlog: int) -> None:
    try:
        listener.listen(backlog)
    except OSError as error:
        raise StartupError(f"The port was taken while the model loaded: {error.strerror}. Change --port.") from None
