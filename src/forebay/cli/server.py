"""`forebay serve`: take the ports, start the models, then listen."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace

import uvloop

from forebay.api.app import Application, ServerConfig, refuse_without_model
from forebay.api.transport.http.tls import read_tls_context
from forebay.api.transport.request_tracker import STOPPING
from forebay.cli.descriptors import Connections, fit_connections
from forebay.cli.listener import HttpServer, ListenConfig, Listener, Port, StopGrpc
from forebay.config.options import changed

log = logging.getLogger(__name__)
StartGrpc = Callable[[Application, int], Awaitable[StopGrpc]]
"""Starts the gRPC server for an application, with a limit on its connections."""


def run(config: ServerConfig, listen: ListenConfig) -> None:
    async def serve() -> None:
        async with open_server(config, listen) as server:
            await server.serve([])

    uvloop.run(serve())


@asynccontextmanager
async def open_server(config: ServerConfig, listen: ListenConfig) -> AsyncIterator[HttpServer]:
    """Take the ports and start the models. The caller then awaits the server's `serve`."""
    if not config.models:
        refuse_without_model([option for option in changed(listen.grpc) if option.startswith("tgis")])
    async with AsyncExitStack() as held:
        listener = Listener(listen, held)
        start_grpc = _prepare_grpc(listener, listener.grpc, config) if listener.grpc else None
        app = await Application.open(config, held, start_grpc is not None, listen.monitoring_only)
        connections = _limit_connections(app, listener, config)
        stop_grpc = await start_grpc(app, connections.grpc) if start_grpc else None
        server = HttpServer(listener, config, app, stop_grpc, connections.http)
        service = app.registry.default
        if service:
            service.engine.on_shutdown.append(lambda _: server.stop())
        yield server
        if service and service.engine.shutdown_reason != STOPPING:
            service.engine.check()


def _limit_connections(app: Application, listener: Listener, config: ServerConfig) -> Connections:
    """Return how many connections fit in both the memory plan and the limit on open files."""
    limits = replace(app.registry.limits, connection=listener.connection_bytes)
    if listener.tls:
        log.info("With TLS there is room for %d HTTP connections.", limits.connections)
    grpc_connections = limits.grpc_connections // 2 if listener.config.access.tls_cert else limits.grpc_connections
    planned = Connections(limits.connections, grpc_connections)
    fetches = any(spec.options.allowed_media_domains for spec in config.models)
    connections = fit_connections(planned, opens_more=fetches or app.repository_api is not None)
    # A repository shares the HTTP connections among its models by this figure.
    accounts = limits.accounts | {"connections": connections.http * listener.connection_bytes}
    app.registry.limits = replace(limits, accounts=accounts)
    return connections


def _prepare_grpc(listener: Listener, port: Port, config: ServerConfig) -> StartGrpc:
    """Import gRPC, which only a server that wants it pays for, before the runtime's memory is measured."""
    from forebay.api.tgis import SERVICE
    from forebay.api.tgis.service import GenerationService
    from forebay.api.transport.grpc.guard import GrpcGuard
    from forebay.api.transport.grpc.server import GrpcServer
    from forebay.api.transport.grpc.standard import standard_routes

    listen = listener.config
    tls = read_tls_context(listen.access, "h2")

    async def start_grpc(app: Application, max_connections: int) -> StopGrpc:
        services = {}
        if config.models:
            services[SERVICE] = GenerationService(app.registry, listen.grpc).routes()
        if app.repository_api:
            services |= app.repository_api.grpc()
        routes = [route for own_routes in services.values() for route in own_routes]
        server = GrpcServer(
            app.registry,
            routes + standard_routes(app.registry, list(services)),
            GrpcGuard(port.policy, listener.tracker, app.tracer),
            listener=port.socket,
            tls=tls,
            client_timeout=config.options.client_timeout,
            max_connections=max_connections,
        )
        await server.listen()
        log.info("Serving gRPC on %s%s", port.address, " with TLS" if tls else "")
        return server.stop

    return start_grpc
