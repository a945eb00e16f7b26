"""`forebay serve`: take the port, start the model, then listen."""

import logging
import socket

import uvicorn
import uvloop

from forebay.doors.openai.app import create_app
from forebay.errors import StartupError
from forebay.options import Options
from forebay.serving.startup import open_service

log = logging.getLogger(__name__)
DRAIN_SECONDS = 5
IDLE_CONNECTION_SECONDS = 75
"""Longer than clients and load balancers keep theirs, so that we never close one that they are about to use."""


def run(model: str, options: Options, host: str, port: int, name: str | None) -> None:
    async def serve(listener: socket.socket) -> None:
        async with open_service(model, options, name) as service:
            settings = uvicorn.Config(
                create_app(service),
                lifespan="off",
                ws="none",
                log_config=None,
                access_log=False,
                timeout_keep_alive=IDLE_CONNECTION_SECONDS,
                timeout_graceful_shutdown=DRAIN_SECONDS,
            )
            _listen(listener, settings.backlog)
            address = f"[{host}]" if ":" in host else host
            log.info("Serving %s at http://%s:%d/v1", service.name, address, listener.getsockname()[1])
            await uvicorn.Server(settings).serve([listener])

    with _bind(host, port) as listener:
        uvloop.run(serve(listener))


def _bind(host: str, port: int) -> socket.socket:
    """A port in use is reported before any loading, and connections are refused until the model is ready."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        raise StartupError(f"Cannot listen on {host} port {port}: {error.strerror}. Change --host or --port.") from None
    return listener


def _listen(listener: socket.socket, backlog: int) -> None:
    try:
        listener.listen(backlog)
    except OSError as error:
        raise StartupError(f"The port was taken while the model loaded: {error.strerror}. Change --port.") from None
