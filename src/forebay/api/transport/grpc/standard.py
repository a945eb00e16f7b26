"""gRPC's own services: health and reflection."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from google.protobuf import descriptor_pool
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from forebay.api.transport.access import AccessLevel
from forebay.api.transport.grpc.calls import GrpcCall, GrpcMethod, GrpcRoute, grpc_route
from forebay.runtime.errors import Code, ForebayError
from forebay.serving.registry import ModelRegistry

Health = health_pb2.HealthCheckResponse
WATCH_SECONDS = 0.5


def standard_routes(registry: ModelRegistry, other_services: list[Any]) -> list[GrpcRoute]:
    """`other_services` are the descriptors of the services that the server has beside these."""
    services = [
        *other_services,
        *health_pb2.DESCRIPTOR.services_by_name.values(),
        *reflection_pb2.DESCRIPTOR.services_by_name.values(),
    ]
    health = _HealthService(registry, services)
    reflect = GrpcMethod(_ReflectionService(services).reflect)
    return [
        grpc_route("grpc.health.v1.Health", "Check", GrpcMethod(health.check), AccessLevel.OPEN),
        grpc_route("grpc.health.v1.Health", "Watch", GrpcMethod(health.watch), AccessLevel.OPEN),
        # Reflection's two versions differ only in name.
        grpc_route("grpc.reflection.v1alpha.ServerReflection", "ServerReflectionInfo", reflect, AccessLevel.READ),
        grpc_route("grpc.reflection.v1.ServerReflection", "ServerReflectionInfo", reflect, AccessLevel.READ),
    ]


class _HealthService:
    def __init__(self, registry: ModelRegistry, services: list[Any]) -> None:
        self._registry = registry
        self._names = {"", *(service.full_name for service in services)}

    async def check(self, call: GrpcCall) -> None:
        if not await self._asks_for_known_service(call):
            raise ForebayError("The server has no such service.", code=Code.NOT_FOUND)
        await call.reply(Health(status=self._status()))

    async def watch(self, call: GrpcCall) -> None:
        known = await self._asks_for_known_service(call)
        last_sent = None
        while True:
            status = self._status() if known else Health.SERVICE_UNKNOWN
            if status != last_sent:
                await call.reply(Health(status=status))
                last_sent = status
            if self._registry.stopping and last_sent != Health.SERVING:
                return
            await asyncio.sleep(WATCH_SECONDS)

    async def _asks_for_known_service(self, call: GrpcCall) -> bool:
        with call.parsed:
            return (await call.request(health_pb2.HealthCheckRequest)).service in self._names

    def _status(self) -> Any:
        return Health.NOT_SERVING if self._registry.fault() or self._registry.stopping else Health.SERVING


class _ReflectionService:
    def __init__(self, services: list[Any]) -> None:
        pool = descriptor_pool.DescriptorPool()
        for service in services:
            for file in (*service.file.dependencies, service.file):
                pool.AddSerializedFile(file.serialized_pb)
        self._servicer = reflection.aio.ReflectionServicer([service.full_name for service in services], pool)
        self._methods = {method.full_name for service in services for method in service.methods}

    async def reflect(self, call: GrpcCall) -> None:
        async for response in self._servicer.ServerReflectionInfo(self._requests(call), None):
            await call.reply(response)

    async def _requests(self, call: GrpcCall) -> AsyncIterator[Any]:
        while (request := await call.receive(reflection_pb2.ServerReflectionRequest)) is not None:
            symbol = request.file_containing_symbol
            if symbol in self._methods:  # The pool finds every symbol but a method, so it is asked for the service.
                request.file_containing_symbol = symbol.rpartition(".")[0]
            yield request
