"""A server's settings, and the application that is built from them: its models and each API's routes, but no ports."""

import sys
import time
from contextlib import AsyncExitStack, ExitStack
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

from forebay.api.anthropic import routes as anthropic
from forebay.api.monitoring import routes as monitoring
from forebay.api.ollama import routes as ollama
from forebay.api.openai import routes as openai
from forebay.api.openai.protocol import OPENAI
from forebay.api.openai.responses.routes import ResponsesApi
from forebay.api.page import routes as page
from forebay.api.retrieval import routes as retrieval
from forebay.api.transport.access import AccessLevel
from forebay.api.transport.http.json_post import ModelApi
from forebay.api.transport.http.router import AnyRoute, Router, RouteTable, bind, not_found
from forebay.api.transport.routes import Probe, Route
from forebay.config.catalog import ModelSpec
from forebay.config.options import Options, changed, flag
from forebay.config.server_options import OtlpOptions, RepositoryOptions
from forebay.memory.limits import KIB, MAX_TENSOR_BODY, MIB, RepositorySizes
from forebay.memory.machine import read_budget
from forebay.runtime import logs
from forebay.runtime.errors import StartupError
from forebay.runtime.spans import Tracer
from forebay.serving.registry import ModelRegistry, open_registry
from forebay.serving.shared_options import fit_shared_options
from forebay.serving.supervision.engine_client import EngineFactory
from forebay.serving.supervision.engine_process import EngineProcess

if TYPE_CHECKING:  # At run time, only a server that has a repository pays for importing KServe and the pipelines.
    from forebay.api.kserve.repository_api import RepositoryApi

OPTIONS_WITHOUT_MODEL = "memory", "threads", "device", "client_timeout"
MODEL_ROUTES = [*openai.ROUTES, *retrieval.ROUTES, *anthropic.ROUTES, *ollama.ROUTES]
# A probe has no key, so it gets its 404 without one from a server that has no page or no repository.
ABSENT_PAGE: list[AnyRoute] = [Route("GET", route.path, not_found, AccessLevel.OPEN, OPENAI) for route in page.ROUTES]
ABSENT_KSERVE_PROBES: list[AnyRoute] = [
    Route("GET", "/v2/health/live", not_found, AccessLevel.OPEN, OPENAI, probe=Probe.LIVENESS),
    Route("GET", "/v2/health/ready", not_found, AccessLevel.OPEN, OPENAI, probe=Probe.READINESS),
]
"""A gateway answers every probe itself, so there these two succeed."""


@dataclass(frozen=True)
class ServerConfig:
    models: tuple[ModelSpec, ...]
    options: Options
    """The server's budget and cores, and the options that its models have unless they set their own."""
    repository: RepositoryOptions
    otlp: OtlpOptions = field(default_factory=OtlpOptions)
    new_engine: EngineFactory = EngineProcess

    def __post_init__(self) -> None:
        if self.models:
            return
        if not self.repository.model_repository:
            raise StartupError("There is nothing to serve. Give a MODEL, --config or --model-repository.")
        refuse_without_model([option for option in changed(self.options) if option not in OPTIONS_WITHOUT_MODEL])
        if self.repository.repository_memory:
            raise StartupError(
                "With no MODEL, the repository has all the memory. Give --memory for --repository-memory."
            )

    @property
    def sizes(self) -> RepositorySizes | None:
        """The repository's sizes, or None if there is no repository."""
        if not self.repository.model_repository:
            return None
        if sys.platform != "linux":
            raise StartupError("--model-repository needs Linux, for its shared memory.")
        return RepositorySizes(
            _read_size(self.repository.repository_memory, "--repository-memory", 2**50),
            _read_size(self.repository.max_request_size, "--max-request-size", MAX_TENSOR_BODY),
        )

    def with_options(self, **values: Any) -> Self:
        """Return a copy in which the server has these options, and so has each model that does not set its own."""
        models = []
        for spec in self.models:
            inherited = {name: value for name, value in values.items() if name not in spec.own_options}
            models.append(replace(spec, options=replace(spec.options, **inherited)))
        return replace(self, models=tuple(models), options=replace(self.options, **values))

    def check_replicable(self) -> None:
        loads_adapters = any(spec.options.allow_lora_loading for spec in self.models)
        if loads_adapters or self.repository.model_control_mode == "explicit":
            given = "--allow-lora-loading" if loads_adapters else "--model-control-mode explicit"
            raise StartupError(f"With replicas, a load would reach only one of them. Leave {given} out.")
        if self.repository.allow_client_shm:
            raise StartupError("With replicas, a region would reach only one of them. Leave --allow-client-shm out.")
        if any(":" in spec.options.device for spec in self.models):
            raise StartupError("Ray chooses each replica's GPU. Give --device cuda.")


def refuse_without_model(given_options: list[str]) -> None:
    if given_options:
        raise StartupError(
            f"{flag(given_options[0])} is for MODEL, and none is given. In a repository, model.json sets up a model."
        )


def _read_size(text: str | None, flag: str, max_bytes: int) -> int | None:
    if text is None:
        return None
    size = read_budget(text, flag)
    if not 64 * KIB <= size <= max_bytes:
        raise StartupError(f"{flag} is {text}, but must be from 64KiB to {max_bytes // MIB}MiB.")
    return size


def route_table(config: ServerConfig) -> RouteTable:
    """Return the routes that `create_router` serves, for a gateway that guards them but has no models to run them.

    The gateway's spans are named after their routes, so that a trace has only one `llm_request`, which is a replica's.
    """
    routes: list[AnyRoute] = [replace(route, span_name=None) for route in (*MODEL_ROUTES, *ResponsesApi(None).routes())]
    routes += [*monitoring.ROUTES, *page.ROUTES]
    if not config.repository.model_repository:
        return RouteTable(routes + ABSENT_KSERVE_PROBES)
    from forebay.api.kserve import routes as kserve

    return RouteTable(routes + kserve.ROUTES)


def create_router(
    registry: ModelRegistry,
    client_timeout: float,
    repository_api: "RepositoryApi | None" = None,
    monitoring_only: bool = False,
    stores_responses: bool = False,
) -> Router:
    monitor = monitoring.Monitoring(registry, repository_api.status if repository_api else None)
    if monitoring_only:
        return Router([*bind(monitoring.HEALTH_ROUTES, monitor), *ABSENT_PAGE, *ABSENT_KSERVE_PROBES])
    responses = ResponsesApi(registry.ledger if stores_responses else None)
    return Router(
        [
            *bind([*MODEL_ROUTES, *responses.routes()], ModelApi(registry, client_timeout)),
            *bind(monitoring.ROUTES, monitor),
            *bind(page.ROUTES, page.PageFiles()),
            *(repository_api.routes if repository_api else ABSENT_KSERVE_PROBES),
        ]
    )


class Application:
    def __init__(
        self, registry: ModelRegistry, repository_api: "RepositoryApi | None", router: Router, tracer: Tracer | None
    ) -> None:
        self.tracer = tracer
        self.registry = registry
        self.repository_api = repository_api
        self.asgi = router
        self.routes: RouteTable = router
        self.ledger = registry.ledger

    @classmethod
    async def open(
        cls,
        config: ServerConfig,
        held: AsyncExitStack,
        grpc: bool = False,
        monitoring_only: bool = False,
        replica: bool = False,
    ) -> Self:
        """Start the models. Closing `held` stops them."""
        sizes = config.sizes
        if sizes:  # The import comes before the registry measures the runtime's memory.
            from forebay.api.kserve.repository_api import RepositoryApi
        stack = held.enter_context(ExitStack())
        tracer = config.otlp.open_tracer()
        if tracer:
            stack.callback(tracer.close)
        specs = fit_shared_options(config.models, config.options)
        registry = await open_registry(
            specs, config.options, grpc, sizes, stack, config.new_engine, config.otlp.span_bytes
        )
        held.push_async_callback(registry.stop)
        repository_api = None
        if sizes:
            repository_api = await held.enter_async_context(
                RepositoryApi(registry, config.repository, config.options, replica)
            )
        router = create_router(
            registry, config.options.client_timeout, repository_api, monitoring_only, stores_responses=not replica
        )
        logs.expect_requests()
        return cls(registry, repository_api, router, tracer)

    def begin_stopping(self, seconds: float) -> None:
        self.registry.stopping = True
        if self.repository_api:
            self.repository_api.deadline = time.monotonic() + seconds

    def end_requests(self, reason: str) -> None:
        self.registry.shut_down(reason)
        if self.repository_api:
            self.repository_api.repository.refuse_waiting(reason)
