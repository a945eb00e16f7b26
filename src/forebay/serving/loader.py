"""Starts and stops a server's engines, whether the command line, a configuration file or a repository lists them."""

from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

from forebay.runtime.threads import in_thread
from forebay.serving.cores import CoreShares
from forebay.serving.service import ModelService
from forebay.serving.startup import Startup
from forebay.serving.supervision.engine_client import EngineFactory

_STARTER = ThreadPoolExecutor(1, "start-model")


class ModelLoader:
    def __init__(self, new_engine: EngineFactory, cores: int) -> None:
        self.new_startup = partial(Startup, new_engine=new_engine)
        self._cores = CoreShares(cores)
        self._loaded: dict[ModelService, ExitStack] = {}

    async def finish(self, name: str, startup: Startup) -> ModelService:
        """Load the weights of a model that has been started, and give it a share of the cores."""
        service = await startup.finish(name)
        if not service.plan.gpu:
            self._cores.add(service.engine, startup.threads)
        return service

    async def load(
        self, name: str, start: Callable[[ExitStack], Startup], reserve: Callable[[Startup], Awaitable[None]]
    ) -> ModelService:
        """Load a model while the server is running. `reserve` sets its part of the budget aside before weights load."""
        stack = ExitStack()
        startup: Startup | None = None

        def start_on_thread() -> Startup:
            nonlocal startup
            try:
                startup = start(stack)
            except BaseException:
                stack.close()  # This waits for the engine to exit, so it belongs on the same thread.
                raise
            return startup

        try:
            startup = await in_thread(_STARTER, start_on_thread)
            await reserve(startup)
            service = await self.finish(name, startup)
        except BaseException:
            with stack:
                if startup:
                    await startup.stop_engine()
            raise
        self._loaded[service] = stack
        return service

    async def unload(self, service: ModelService) -> None:
        """Stop a model that `load` gave, and wait until its engine's memory is free."""
        with self._loaded.pop(service):
            await service.engine.stop()
        service.ledger.close()

    def close(self) -> None:
        while self._loaded:
            self._loaded.popitem()[1].close()
