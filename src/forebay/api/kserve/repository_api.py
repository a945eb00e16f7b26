"""The part of a server that has a model repository: its models, and KServe's routes to them."""

import asyncio
import logging
import time
from functools import partial
from typing import Any, Self

from forebay.api.kserve.grpc_service import SERVICE, InferenceService
from forebay.api.kserve.routes import bind_routes
from forebay.api.monitoring.repository_status import read_repository_status
from forebay.api.monitoring.status import RepositoryStatus
from forebay.api.transport.grpc.calls import GrpcRoute
from forebay.config.options import Options
from forebay.config.server_options import RepositoryOptions
from forebay.memory.machine import usable_cores
from forebay.pipelines.repository.manager import Repository
from forebay.pipelines.repository.metrics import collect
from forebay.serving.registry import ModelRegistry

log = logging.getLogger(__name__)
MIN_FINALIZE_SECONDS = 2


class RepositoryApi:
    def __init__(self, registry: ModelRegistry, given: RepositoryOptions, options: Options, replica: bool) -> None:
        self._registry = registry
        self.repository = Repository(given, registry, options.threads or usable_cores(), options.device, replica)
        self.routes = bind_routes(registry, self.repository, options.client_timeout)
        self.deadline = 0.0
        """When the server stops, models may finalize until this time, and for a moment in any case."""
        registry.collectors.append(partial(collect, self.repository))

    async def __aenter__(self) -> Self:
        try:
            await self.repository.start()
        except BaseException:
            await self.repository.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            await asyncio.wait_for(self.repository.close(), max(self.deadline - time.monotonic(), MIN_FINALIZE_SECONDS))
        except TimeoutError:
            log.warning("Some models were still busy, and have been killed. To wait, raise --exit-timeout-secs.")

    def status(self) -> RepositoryStatus:
        return read_repository_status(self.repository)

    def grpc(self) -> dict[Any, list[GrpcRoute]]:
        return {SERVICE: InferenceService(self._registry, self.repository).routes()}
