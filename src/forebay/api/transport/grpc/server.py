"""The gRPC server: its port, the task of each call, and stopping."""

import asyncio
import socket
import ssl
import sys
from collections.abc import Collection
from typing import Any

from grpc import StatusCode

from forebay.api.transport.grpc.buffers import ReceiveBuffers
from forebay.api.transport.grpc.calls import GrpcCall, GrpcRoute
from forebay.api.transport.grpc.connection import LINGER_SECONDS, Connection, ConnectionConfig
from forebay.api.transport.grpc.guard import GrpcGuard
from forebay.api.transport.grpc.headers import MAX_METADATA_BYTES, NOT_GRPC_RESPONSE, encode_status
from forebay.api.transport.grpc.stream import Stream
from forebay.api.transport.request_tracker import STOPPING
from forebay.memory.limits import QUEUED_CALL_BYTES
from forebay.runtime.errors import StartupError, quoted
from forebay.serving.registry import ModelRegistry

BACKLOG = 4096
TCP_NOTSENT_LOWAT = 0x201 if sys.platform == "darwin" else 25
"""In conda's Python, `socket` lacks this option's name."""
UNSENT_BYTES = 64 << 10
"""The system takes no more of our output once this much waits in a socket. Left alone, it would take megabytes."""


class GrpcServer:
    def __init__(
        self,
        registry: ModelRegistry,
        routes: list[GrpcRoute],
        guard: GrpcGuard,
        *,
        listener: socket.socket,
        tls: ssl.SSLContext | None,
        client_timeout: float,
        max_connections: int,
    ) -> None:
        self._listener = listener
        self._registry = registry
        self._routes = {route.path: route for route in routes}
        self._guard = guard
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        queued_calls = registry.plan.fixed.get("repository", 0) // QUEUED_CALL_BYTES
        self._config = ConnectionConfig(
            start_call=self._start_call,
            client_timeout=client_timeout,
            max_connections=max_connections,
            max_streams=min(registry.limits.streams + queued_calls, 2**30),
            tls=tls,
            receive_buffers=ReceiveBuffers(listener, max_connections),
        )

    async def listen(self) -> None:
        """Connections inherit the socket's options. TCP's keep-alive finds the clients that have vanished."""
        listener = self._listener
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        listener.setsockopt(socket.IPPROTO_TCP, TCP_NOTSENT_LOWAT, UNSENT_BYTES)
        try:
            self._server = await self._loop.create_server(
                lambda: Connection(self._config), sock=listener, backlog=BACKLOG
            )
        except OSError as error:
            raise StartupError(
                f"The gRPC port was taken while the model loaded: {error.strerror}. Change --grpc-port."
            ) from None

    async def stop(self, grace_seconds: float) -> None:
        """Take no more calls. Those that are still open after `grace_seconds` fail as UNAVAILABLE."""
        self._server.close()
        connections = self._config.connections
        for connection in list(connections):
            connection.go_away(STOPPING)
        await _wait([connection.closed for connection in connections], grace_seconds)
        for connection in list(connections):
            connection.fail_calls(STOPPING)
        await _wait([connection.closed for connection in connections], LINGER_SECONDS)
        for connection in list(connections):
            connection.abort()
        await _wait(self._tasks, grace_seconds)

    def _start_call(self, stream: Stream) -> None:
        headers = stream.headers
        path = headers.metadata.get(":path", "")
        route = self._routes.get(path)
        if not headers.is_grpc:
            status = encode_status(StatusCode.INTERNAL, "This port serves only gRPC. Send HTTP requests to --port.")
            stream.finish(status, NOT_GRPC_RESPONSE)
        elif headers.size > MAX_METADATA_BYTES:
            stream.fail(StatusCode.RESOURCE_EXHAUSTED, f"The metadata is over {MAX_METADATA_BYTES} bytes. Send less.")
        elif not route:
            stream.fail(StatusCode.UNIMPLEMENTED, f"The server has no method {quoted(path)}.")
        else:
            stream.task = self._loop.create_task(self._serve(route, stream))

    async def _serve(self, route: GrpcRoute, stream: Stream) -> None:
        task = stream.task
        assert task
        self._tasks.add(task)
        try:
            call = GrpcCall(stream, self._registry, self._guard.tracker, self._config.client_timeout)
            await self._guard.serve(route, call)
        finally:
            self._tasks.remove(task)


async def _wait(futures: Collection[asyncio.Future[Any]], seconds: float) -> None:
    if futures:
        await asyncio.wait(futures, timeout=seconds)
