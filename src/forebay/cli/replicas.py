"""`forebay serve --replicas`: this process has the port and is the gateway, and Ray Serve has the replicas."""

import asyncio
from contextlib import ExitStack, closing
from importlib.util import find_spec

import uvloop

from forebay.api.app import ServerConfig
from forebay.cli.listener import HttpServer, ListenConfig, Listener
from forebay.cli.process import raise_on_signals
from forebay.cluster.connection import connected
from forebay.config.server_options import ClusterOptions
from forebay.runtime import logs
from forebay.runtime.errors import StartupError


def run(config: ServerConfig, listen: ListenConfig, cluster: ClusterOptions) -> None:
    async def serve() -> None:
        with closing(Gateway(handle, config)) as gateway:
            await HttpServer(listener, config, gateway).serve([])
        await asyncio.to_thread(deployment.close)  # Ray's router complains if its event loop ends first.

    if listen.grpc.grpc_port is not None:
        raise StartupError("Replicas are served over HTTP only. Leave --grpc-port out.")
    if not find_spec("ray"):
        raise StartupError("--replicas needs Ray Serve. Install Forebay with its ray extra: pip install '.[ray]'.")
    config.check_replicable()
    raise_on_signals()  # A signal then unwinds the stack, which deletes even replicas that are still starting.
    with ExitStack() as stack:
        listener = Listener(listen, stack)
        stack.enter_context(connected(cluster.ray_address))
        from forebay.cluster.deployment import deployed
        from forebay.cluster.gateway import Gateway

        deployment = stack.enter_context(ExitStack())
        handle = deployment.enter_context(deployed(config, cluster.counts, listen.process))
        logs.expect_requests()
        uvloop.run(serve())
