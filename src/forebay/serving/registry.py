"""A server's models by name, with the memory plan and the accounts that all its APIs share."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial

from prometheus_client import CollectorRegistry, Metric

from forebay.config.catalog import ModelSpec
from forebay.config.options import Options
from forebay.memory import heap
from forebay.memory.accounts import Charge
from forebay.memory.ledger import Ledger
from forebay.memory.limits import MemoryLimits, RepositorySizes
from forebay.memory.machine import choose_budget, usable_cores
from forebay.memory.plan import BasePlan, plan_repository
from forebay.runtime.errors import Code, ForebayError, Overloaded, UnknownModel
from forebay.runtime.pins import Pins
from forebay.serving.listing import ListedModel
from forebay.serving.loader import ModelLoader
from forebay.serving.metrics import merged, watch_memory
from forebay.serving.planning import is_single_model, plan_server
from forebay.serving.service import ModelService
from forebay.serving.shared_models import SharedModels
from forebay.serving.startup import Startup
from forebay.serving.supervision.engine_client import EngineFactory
from forebay.serving.supervision.engine_process import EngineProcess

log = logging.getLogger(__name__)
GENERATIVE_TASKS = "chat", "completion"
LATEST = ":latest"
CONNECTION_SHARE = 3 / 4
"""One of several models may take this much of the connections that the others' requests leave."""


class ModelRegistry:
    """Finds the model that a request names, and loads it if need be. `open_registry` makes one."""

    plan: BasePlan
    limits: MemoryLimits
    ledger: Ledger

    def __init__(self, specs: Sequence[ModelSpec], loader: ModelLoader) -> None:
        self.default: ModelService | None = None
        """The model of a server that lists just one and keeps it loaded. Its plan and its ledger are the server's."""
        self.stopping = False
        """This is set once the server has begun to let its last requests finish."""
        self.collectors: list[Callable[[], Iterable[Metric]]] = []
        self.on_load: list[Callable[[ModelService], None]] = []
        """These observers are told of each model that has been loaded on demand."""
        self.listed = [ListedModel(spec) for spec in specs]
        """The models that the operator has listed, as opposed to those of a repository."""
        self._loader = loader
        self._shared: SharedModels | None = None
        self._published: dict[str, ListedModel] = {}

    @property
    def models(self) -> list[ListedModel]:
        return [*self.listed, *self._published.values()]

    @property
    def services(self) -> list[ModelService]:
        """The models that are loaded."""
        return [model.service for model in self.models if model.service]

    def own_name(self, name: str) -> str:
        """Return the name of the model or adapter that a request means. Ollama's clients add or drop a tag."""
        other_spelling = name.removesuffix(LATEST) if name.endswith(LATEST) else name + LATEST
        for spelling in (name, other_spelling):
            for model in self.models:
                if spelling in model.names:
                    return model.name
            if any(spelling in model.adapters for model in self.models):
                return spelling
        raise self._unknown(f"The model {name[:200]!r} does not exist.")

    def resolve(self, name: str | None, tasks: Sequence[str] = ()) -> ListedModel:
        """Return the model that has this name, alias or adapter, without loading it.

        No name means the first listed model that has the first of the `tasks`, or else the next of them. With no
        `tasks`, it means the first that generates.
        """
        models = self.models
        if name:
            name = self.own_name(name)
            named = [model for model in models if model.name == name]
            return (named or [model for model in models if name in model.adapters])[0]
        if not self.listed and len(models) != 1:
            raise self._unknown("The request names no model.")
        preferences = [(task,) for task in tasks] if tasks else [GENERATIVE_TASKS]
        return next((model for wanted in preferences for model in self.listed if model.task in wanted), models[0])

    def find(self, name: str | None) -> ModelService:
        """Return a model that is loaded. The caller must be done with it before it next waits for anything."""
        model = self.resolve(name)
        if not model.service:
            raise ForebayError(f"The model {model.name!r} is not loaded. Send it a request.", code=Code.UNAVAILABLE)
        return model.service

    async def acquire(
        self, name: str | None, held: ExitStack, charge: Charge | None = None, tasks: Sequence[str] = ()
    ) -> ModelService:
        """Find a model, wait for any load, and keep it loaded until `held` is closed.

        `charge` is for the request's decoded body. If the request has to wait, it moves to the `waiting` account.
        """
        model = self.resolve(name, tasks)
        shared = self._shared if model in self.listed else None
        if shared:
            self._check_connections(model)
            await shared.wait_until_ready(model, charge)
        assert model.service
        model.active += 1
        model.pins.pin()
        held.callback(self._release, model, shared)
        if shared:
            shared.note_use(model)
        return model.service

    async def unload_if_idle(self, model: ListedModel) -> bool:
        """Unload a model that loads on demand, unless a request is using it. Return whether it is unloaded now."""
        if self._shared and model.spec.on_demand:
            await self._shared.unload_if_idle(model)
        return model.service is None

    async def load(
        self,
        name: str,
        source: str,
        options: Options,
        *,
        reserve: Callable[[Startup], Awaitable[None]],
        default_gpu_memory: str | None = None,
    ) -> ModelService:
        """Start a repository's model. Requests can name it once it has been published."""
        start = partial(self._loader.new_startup, source, options, guest=True, default_gpu_memory=default_gpu_memory)
        return await self._loader.load(name, start, reserve)

    async def unload(self, service: ModelService) -> None:
        """Stop a repository's model, and wait until its memory is free."""
        self.withdraw(service)
        await self._loader.unload(service)

    def publish(self, service: ModelService, options: Options, pins: Pins) -> None:
        """Give the model's name to this service. Each request that uses it holds one of the `pins`."""
        model = ListedModel(ModelSpec(service.name, service.source, options), created=service.created, pins=pins)
        model.serve(service)
        self._published[service.name] = model

    def withdraw(self, service: ModelService) -> None:
        if service in self.services:
            del self._published[service.name]

    def fault(self) -> str | None:
        """Return what makes the server unhealthy. Among several models, that is one that stays loaded and has ended."""
        if self.default:
            return self.default.engine.fault()
        ended = (model for model in self.listed if model.error and not model.spec.on_demand)
        return next((f"{model.name}: {model.error}" for model in ended), None)

    def collect(self) -> Iterator[Metric]:
        collectors = *(service.metrics.registry.collect for service in self.services), *self.collectors
        return merged(metric for collect in collectors for metric in collect())

    def shut_down(self, reason: str) -> None:
        """Fail every request, present and future."""
        if self._shared:
            self._shared.shut_down(reason)
        for service in self.services:
            service.engine.shut_down(reason)

    async def stop(self) -> None:
        """Abandon any load, and let the listed models finish writing to --kv-cache-dir."""
        if self._shared:
            await self._shared.stop()
        await asyncio.gather(*(model.service.engine.flush() for model in self.listed if model.service))

    async def start(
        self, options: Options, grpc: bool, repository: RepositorySizes | None, span_bytes: int, stack: ExitStack
    ) -> None:
        """Plan the server's memory, and load the models that stay loaded.

        Nothing is being served yet, so models start on this thread, where Ctrl-C interrupts a download.
        """
        specs = [model.spec for model in self.listed]
        if is_single_model(specs):
            [model] = self.listed
            startup = self._loader.new_startup(
                model.spec.source, model.spec.options, stack, grpc=grpc, repository=repository, span_bytes=span_bytes
            )
            self.default = await self._loader.finish(model.name, startup)
            model.serve(self.default)
            self.plan = self.default.plan
            self.limits = self.plan.limits
            self.ledger = self.default.ledger
            return
        heap.tidy()
        budget = choose_budget(options.memory)
        if not self.listed:
            self._adopt(plan_repository(budget, heap.resident(), grpc, repository or RepositorySizes(), span_bytes))
            return
        plan = plan_server(specs, budget, heap.resident(), grpc, repository, span_bytes)
        self._adopt(plan)
        self._shared = SharedModels(self.listed, plan, self.ledger, self._loader, self.on_load)
        await self._shared.start(stack)

    def _adopt(self, plan: BasePlan) -> None:
        """Open the accounts of a plan that belongs to no single model."""
        log.info("%s", plan)
        self.plan = plan
        self.limits = plan.limits
        self.ledger = Ledger(plan.limits.accounts, 0, None)
        gauges = CollectorRegistry()
        watch_memory(gauges, "", plan, self.ledger)
        self.collectors.append(gauges.collect)

    def _unknown(self, problem: str) -> UnknownModel:
        names = " or ".join(repr(model.name) for model in self.models)
        remedy = f"Use {names}." if names else "No language model is loaded."
        return UnknownModel(f"{problem} {remedy}", "model")

    def _check_connections(self, model: ListedModel) -> None:
        """Keep one model's queue from taking every connection, and with them the way to the other models."""
        others = sum(other.users for other in self.listed if other is not model)
        if model.users and model.users >= (self.limits.connections - others) * CONNECTION_SHARE:
            raise Overloaded(f"The model {model.name!r} has {model.users} requests already. Retry shortly.")

    def _release(self, model: ListedModel, shared: SharedModels | None) -> None:
        model.active -= 1
        model.pins.unpin()
        if shared:
            shared.note_use(model)


async def open_registry(
    specs: Sequence[ModelSpec],
    options: Options,
    grpc: bool,
    repository: RepositorySizes | None,
    stack: ExitStack,
    new_engine: EngineFactory = EngineProcess,
    span_bytes: int = 0,
) -> ModelRegistry:
    """`options` give the server's memory and threads. Await the registry's `stop`, and then close the `stack`."""
    loader = stack.enter_context(closing(ModelLoader(new_engine, options.threads or usable_cores())))
    registry = ModelRegistry(specs, loader)
    await registry.start(options, grpc, repository, span_bytes, stack)
    return registry
