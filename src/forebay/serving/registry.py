"""A server's language models by name, with the memory plan and the accounts that all its APIs share."""

import logging
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

from prometheus_client import CollectorRegistry, Metric

from forebay.config.options import Options
from forebay.memory import heap
from forebay.memory.accounts import Ledger
from forebay.memory.limits import MemoryLimits, RepositorySizes
from forebay.memory.machine import choose_budget
from forebay.memory.plan import BasePlan, plan_repository
from forebay.runtime.errors import UnknownModel
from forebay.runtime.pins import Pins
from forebay.runtime.threads import in_thread
from forebay.serving.metrics import merged, watch_memory
from forebay.serving.service import ModelService
from forebay.serving.startup import Startup
from forebay.serving.supervision.engine_client import EngineFactory
from forebay.serving.supervision.engine_process import EngineProcess

log = logging.getLogger(__name__)
_STARTER = ThreadPoolExecutor(1, "start-model")


class ModelRegistry:
    """Loads models, and finds the one that a request names. `open_registry` makes one."""

    plan: BasePlan
    limits: MemoryLimits
    ledger: Ledger

    def __init__(self, new_engine: EngineFactory) -> None:
        self.default: ModelService | None = None
        """The model that the server was started with. It answers a request that names no model."""
        self.stopping = False
        """This is set once the server has begun to let its last requests finish."""
        self.collectors: list[Callable[[], Iterable[Metric]]] = []
        self._new_engine = new_engine
        self._loaded: dict[ModelService, ExitStack] = {}
        self._published: dict[str, tuple[ModelService, Pins]] = {}

    @property
    def services(self) -> list[ModelService]:
        return [service for service, _ in self._published.values()]

    async def load(
        self,
        name: str,
        source: str,
        options: Options,
        *,
        reserve: Callable[[Startup], Awaitable[None]] | None = None,
        default_gpu_memory: str | None = None,
        grpc: bool = False,
        repository: RepositorySizes | None = None,
        span_bytes: int = 0,
    ) -> ModelService:
        """Start a model. Requests can name it once it has been published.

        A model that joins a running server gives `reserve`, which sets its part of the budget aside before any weights
        load. Without that, the model's plan is for the whole server, with room for `grpc`, a `repository` and spans.
        """
        stack = ExitStack()
        startup: Startup | None = None

        def start() -> Startup:
            nonlocal startup
            try:
                startup = Startup(
                    source,
                    options,
                    stack,
                    guest=reserve is not None,
                    grpc=grpc,
                    repository=repository,
                    span_bytes=span_bytes,
                    default_gpu_memory=default_gpu_memory,
                    new_engine=self._new_engine,
                )
            except BaseException:
                stack.close()  # This waits for the engine to exit, so it belongs on the same thread.
                raise
            return startup

        try:
            if reserve:
                startup = await in_thread(_STARTER, start)
                await reserve(startup)
            else:
                startup = start()  # Nothing is being served yet, and on this thread Ctrl-C interrupts a download.
            service = await startup.finish(name)
        except BaseException:
            with stack:
                if startup:
                    await startup.stop_engine()
            raise
        self._loaded[service] = stack
        return service

    async def unload(self, service: ModelService) -> None:
        """Stop a model's engine, and wait until its memory is free."""
        self.withdraw(service)
        with self._loaded.pop(service):
            await service.engine.stop()

    def publish(self, service: ModelService, pins: Pins) -> None:
        """Give the model's name to this service. Each request that uses it holds one of the `pins`."""
        self._published[service.name] = service, pins

    def withdraw(self, service: ModelService) -> None:
        if service in self.services:
            del self._published[service.name]

    def find(self, name: str | None) -> ModelService:
        """Return the model that has this name or an adapter of this name. No name means the default or only model."""
        if not name and (self.default or len(self._published) == 1):
            return self.default or self.services[0]
        if name in self._published:
            return self._published[name][0]
        for service in self.services:
            if service.loras and name in service.loras.named:
                return service
        problem = f"The model {name[:200]!r} does not exist." if name else "The request names no model."
        names = " or ".join(map(repr, self._published))
        remedy = f"Use {names}." if names else "No language model is loaded."
        raise UnknownModel(f"{problem} {remedy}", "model")

    @contextmanager
    def use(self, name: str | None) -> Iterator[ModelService]:
        """Find a model, and keep it loaded until the block is left."""
        service, pins = self._published[self.find(name).name]
        pins.pin()
        try:
            yield service
        finally:
            pins.unpin()

    def fault(self) -> str | None:
        """Return what is wrong with the default model's engine, on which the server's health depends."""
        return self.default.engine.fault() if self.default else None

    def collect(self) -> Iterator[Metric]:
        collectors = *(service.metrics.registry.collect for service in self.services), *self.collectors
        return merged(metric for collect in collectors for metric in collect())

    def close(self) -> None:
        while self._loaded:
            self._loaded.popitem()[1].close()


async def open_registry(
    model: str | None,
    name: str | None,
    options: Options,
    grpc: bool,
    repository: RepositorySizes | None,
    stack: ExitStack,
    new_engine: EngineFactory = EngineProcess,
    span_bytes: int = 0,
) -> ModelRegistry:
    """Plan the server's memory, around its default model if it has one. The `stack` closes the registry."""
    registry = stack.enter_context(closing(ModelRegistry(new_engine)))
    if model is None:
        heap.tidy()
        budget = choose_budget(options.memory)
        registry.plan = plan_repository(budget, heap.resident(), grpc, repository or RepositorySizes(), span_bytes)
        registry.ledger = Ledger(registry.plan.limits.accounts, 0, None)
        log.info("%s", registry.plan)
        gauges = CollectorRegistry()
        watch_memory(gauges, "", registry.plan, registry.ledger)
        registry.collectors.append(gauges.collect)
    else:
        registry.default = await registry.load(
            name or model, model, options, grpc=grpc, repository=repository, span_bytes=span_bytes
        )
        registry.publish(registry.default, Pins())
        registry.plan = registry.default.plan
        registry.ledger = registry.default.ledger
    registry.limits = registry.plan.limits
    return registry
