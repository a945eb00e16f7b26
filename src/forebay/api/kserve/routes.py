"""The routes under /v2."""

import base64
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import msgspec
from starlette.requests import Request
from starlette.types import Send

from forebay.api.kserve import schemas, settings
from forebay.api.kserve.control import FILE_PREFIX, Control
from forebay.api.kserve.http_inference import InferenceHandlers
from forebay.api.kserve.http_requests import Infer, read_control, receive_body
from forebay.api.kserve.shared_tensors import no_cuda_memory
from forebay.api.transport.access import AccessLevel
from forebay.api.transport.http.responses import EVENT_STREAM, send_json, send_parts
from forebay.api.transport.http.router import AnyRoute, BoundRoute, HttpRoute, bind
from forebay.api.transport.routes import HttpProtocol, Json, Operation, Probe, Route
from forebay.memory.accounts import Charge
from forebay.memory.limits import RAISE_REQUEST_SIZE
from forebay.pipelines.config import as_dict
from forebay.pipelines.config.limits import Count, PoolName, QueueLimits
from forebay.pipelines.repository.manager import Repository
from forebay.runtime.errors import Code, ForebayError, InvalidRequest, quoted
from forebay.serving.registry import ModelRegistry

T = TypeVar("T")


class Index(msgspec.Struct):
    ready: bool = False


class Parameters(msgspec.Struct):
    parameters: dict[str, Any] = {}


class PoolSize(msgspec.Struct, forbid_unknown_fields=True):
    size: Count


class RegisterRegion(msgspec.Struct):
    key: str
    byte_size: int
    offset: int = 0


class ControlHandlers:
    """The routes that run no model. Each returns its JSON, or None for an empty answer."""

    def __init__(self, control: Control, timeout: float) -> None:
        self._control = control
        self._repository = control.repository
        self._timeout = timeout
        self._bodies = control.repository.memory.inputs.share()

    async def live(self, _: Request) -> None:
        """The server is live even while an engine restarts, which a supervisor must not cut short."""

    async def ready(self, _: Request) -> None:
        if not await self._control.ready():
            raise InvalidRequest("The server is not ready. See /v2/repository/index.")

    async def model_ready(self, request: Request) -> None:
        if not await self._control.model_ready(*_name_and_version(request)):
            raise InvalidRequest("The model is not ready. See /v2/repository/index.")

    async def server(self, _: Request) -> Json:
        return self._control.server_metadata()

    async def metadata(self, request: Request) -> Json:
        return self._control.model_metadata(*_name_and_version(request))

    async def config(self, request: Request) -> Json:
        return as_dict(self._control.find(*_name_and_version(request)).config)

    async def statistics(self, request: Request) -> Json:
        return self._control.statistics(*_name_and_version(request))

    async def index(self, request: Request) -> list[dict[str, str]]:
        return await self._control.index((await self._read(request, Index)).ready)

    async def load(self, request: Request) -> None:
        with Charge(self._bodies) as charge:
            parameters = (await self._read_charged(request, Parameters, charge)).parameters
            try:
                for name in (name for name in parameters if name.startswith(FILE_PREFIX)):
                    parameters[name] = base64.b64decode(parameters[name])
            except (ValueError, TypeError):
                raise InvalidRequest(f"The parameter {quoted(name)} must be in base64.") from None
            await self._control.load(request.path_params["name"], parameters)

    async def unload(self, request: Request) -> None:
        given = await self._read(request, Parameters)
        await self._control.unload(request.path_params["name"], given.parameters)

    async def limits(self, request: Request) -> Json:
        model = self._control.find(*_name_and_version(request))
        return {"limits": {name: getattr(model.limits, name) for name in model.LIMITS}, "load": model.current_load()}

    async def change_limits(self, request: Request) -> Json:
        changes = await self._read(request, dict[str, Any])
        self._repository.change_limits(self._control.find(*_name_and_version(request)), changes)
        return await self.limits(request)

    async def reset_limits(self, request: Request) -> Json:
        model = self._control.find(*_name_and_version(request))
        self._repository.change_limits(model, dict.fromkeys(model.LIMITS))
        return await self.limits(request)

    async def pools(self, _: Request) -> dict[str, Json]:
        resources = self._repository.resources
        return {name: {"size": size, "used": resources.used[name]} for name, size in sorted(resources.sizes().items())}

    async def pool(self, request: Request) -> Json:
        name = _pool_name(request)
        pools = await self.pools(request)
        if name not in pools:
            raise ForebayError(f"There is no pool {name!r}. GET /v2/resources lists them.", code=Code.NOT_FOUND)
        return pools[name]

    async def resize_pool(self, request: Request) -> Json:
        self._repository.resources.resize(_pool_name(request), (await self._read(request, PoolSize)).size)
        return await self.pool(request)

    async def remove_pool(self, request: Request) -> None:
        await self.pool(request)  # This raises if there is no such pool.
        self._repository.resources.resize(_pool_name(request), None)

    async def regions(self, request: Request) -> object:
        return self._repository.regions.status(request.path_params.get("region", ""))

    async def register_region(self, request: Request) -> None:
        given = await self._read(request, RegisterRegion)
        await self._repository.regions.register(request.path_params["region"], given.key, given.offset, given.byte_size)

    async def unregister_regions(self, request: Request) -> None:
        self._repository.regions.unregister(request.path_params.get("region", ""))

    async def cuda_regions(self, _: Request) -> object:
        return []

    async def unregister_cuda_regions(self, _: Request) -> None:
        """Clients clear their CUDA regions when they start, and there are never any."""

    async def trace_settings(self, request: Request) -> Json:
        changes = await self._read(request, dict[str, Any])
        return settings.trace_settings(self._control, request.path_params.get("name", ""), changes)

    async def log_settings(self, request: Request) -> Json:
        return settings.log_settings(await self._read(request, dict[str, Any]))

    async def _read(self, request: Request, body_type: type[T]) -> T:
        with Charge(self._bodies) as charge:
            return await self._read_charged(request, body_type, charge)

    async def _read_charged(self, request: Request, body_type: type[T], charge: Charge) -> T:
        limits = self._control.registry.limits
        max_bytes = limits.tensor_body
        remedy = RAISE_REQUEST_SIZE
        if not self._repository.options.allow_model_upload:
            max_bytes = min(max_bytes, limits.text_body)
            remedy = ""
        return await read_control(
            await receive_body(request, charge, max_bytes, self._timeout, remedy), body_type, charge
        )


def _no_route(method: str, path: str, allowed_methods: list[str], routes: list[AnyRoute]) -> ForebayError:
    if allowed_methods:
        message = f"This route does not take that method. Use {', '.join(allowed_methods)}."
        return ForebayError(message, code=Code.METHOD_NOT_ALLOWED)
    if path.startswith("/v2/cudasharedmemory/"):
        return no_cuda_memory()
    return ForebayError(f"There is no route {quoted(path)}. A model's begin with /v2/models/NAME.", code=Code.NOT_FOUND)


KSERVE = HttpProtocol(
    name="KServe",
    error_body=lambda error: {"error": str(error)},
    prefix="/v2",
    no_route=_no_route,
    error_type=schemas.KServeError,
    refine_schemas=schemas.refine_schemas,
    parameter_types={"pool": PoolName},
)
MODEL_PATHS = "/v2/models/{name}", "/v2/models/{name}/versions/{version}"
TRACE_PATHS = ["/v2/trace/setting", "/v2/models/{name}/trace/setting"]


def _control(
    method: str,
    path: str,
    call: Callable[[ControlHandlers, Request], Awaitable[object]],
    access: AccessLevel,
    operation: Operation,
    probe: Probe | None = None,
) -> HttpRoute[ControlHandlers]:
    async def handle(handlers: ControlHandlers, request: Request, send: Send) -> None:
        answer = await call(handlers, request)
        if answer is None:
            await send_parts(send, (), {})
        else:
            await send_json(send, answer)

    return Route(method, path, handle, access=access, protocol=KSERVE, operation=operation, probe=probe)


INFERENCE_ROUTES: list[HttpRoute[InferenceHandlers]] = [
    Route("POST", path + suffix, handler, access=AccessLevel.WORK, protocol=KSERVE, operation=operation)
    for suffix, handler, operation in [
        (
            "/infer",
            InferenceHandlers.infer,
            Operation("Run a model", schemas.Inferred, Infer, ("application/octet-stream",)),
        ),
        (
            "/generate",
            InferenceHandlers.generate,
            Operation("Run a model on plain JSON", schemas.Generated, schemas.Generate),
        ),
        (
            "/generate_stream",
            InferenceHandlers.generate_stream,
            Operation("Stream a model's responses", None, schemas.Generate, (EVENT_STREAM,)),
        ),
    ]
    for path in MODEL_PATHS
]
CONTROL_ROUTES = [
    _control(
        "GET", "/v2", ControlHandlers.server, AccessLevel.READ, Operation("Describe the server", schemas.ServerMetadata)
    ),
    _control(
        "GET",
        "/v2/health/live",
        ControlHandlers.live,
        AccessLevel.OPEN,
        Operation("Whether the server is live"),
        Probe.LIVENESS,
    ),
    _control(
        "GET",
        "/v2/health/ready",
        ControlHandlers.ready,
        AccessLevel.OPEN,
        Operation("Whether every model is ready"),
        Probe.READINESS,
    ),
    _control(
        "GET",
        "/v2/models/stats",
        ControlHandlers.statistics,
        AccessLevel.READ,
        Operation("Every model's statistics", schemas.Statistics),
    ),
    *(
        _control("GET", path + suffix, call, AccessLevel.READ, operation)
        for suffix, call, operation in [
            ("", ControlHandlers.metadata, Operation("Describe a model", schemas.ModelMetadata)),
            ("/ready", ControlHandlers.model_ready, Operation("Whether a model is ready")),
            ("/config", ControlHandlers.config, Operation("A model's config", schemas.ModelConfig)),
            ("/stats", ControlHandlers.statistics, Operation("A model's statistics", schemas.Statistics)),
        ]
        for path in MODEL_PATHS
    ),
    _control(
        "GET",
        "/v2/models/{name}/limits",
        ControlHandlers.limits,
        AccessLevel.READ,
        Operation("A model's limits and load", schemas.LimitsAndLoad),
    ),
    _control(
        "PUT",
        "/v2/models/{name}/limits",
        ControlHandlers.change_limits,
        AccessLevel.CHANGE,
        Operation("Change some of a model's limits", schemas.LimitsAndLoad, QueueLimits, optional_body=True),
    ),
    _control(
        "DELETE",
        "/v2/models/{name}/limits",
        ControlHandlers.reset_limits,
        AccessLevel.CHANGE,
        Operation("Return to the config's limits", schemas.LimitsAndLoad),
    ),
    _control(
        "GET",
        "/v2/resources",
        ControlHandlers.pools,
        AccessLevel.READ,
        Operation("List resource pools", dict[str, schemas.PoolUse]),
    ),
    _control(
        "GET",
        "/v2/resources/{pool}",
        ControlHandlers.pool,
        AccessLevel.READ,
        Operation("A pool's size and use", schemas.PoolUse),
    ),
    _control(
        "PUT",
        "/v2/resources/{pool}",
        ControlHandlers.resize_pool,
        AccessLevel.CHANGE,
        Operation("Set a pool's size", schemas.PoolUse, PoolSize),
    ),
    _control(
        "DELETE",
        "/v2/resources/{pool}",
        ControlHandlers.remove_pool,
        AccessLevel.CHANGE,
        Operation("Forget the size that was set"),
    ),
    _control(
        "POST",
        "/v2/repository/index",
        ControlHandlers.index,
        AccessLevel.WORK,
        Operation("List the repository", list[schemas.IndexEntry], Index, optional_body=True),
    ),
    _control(
        "POST",
        "/v2/repository/models/{name}/load",
        ControlHandlers.load,
        AccessLevel.CHANGE,
        Operation("Load or reload a model", None, Parameters, optional_body=True),
    ),
    _control(
        "POST",
        "/v2/repository/models/{name}/unload",
        ControlHandlers.unload,
        AccessLevel.CHANGE,
        Operation("Unload a model", None, Parameters, optional_body=True),
    ),
]
CONTROL_ROUTES += [
    _control(method, path, call, AccessLevel.READ if method == "GET" else AccessLevel.WORK, operation)
    for method, paths, call, operation in [
        (
            "GET",
            ["/v2/systemsharedmemory/status", "/v2/systemsharedmemory/region/{region}/status"],
            ControlHandlers.regions,
            Operation("Describe the client's shared memory regions", list[schemas.RegionStatus]),
        ),
        (
            "POST",
            ["/v2/systemsharedmemory/region/{region}/register"],
            ControlHandlers.register_region,
            Operation("Register a region of system shared memory", None, RegisterRegion),
        ),
        (
            "POST",
            ["/v2/systemsharedmemory/unregister", "/v2/systemsharedmemory/region/{region}/unregister"],
            ControlHandlers.unregister_regions,
            Operation("Unregister the client's shared memory regions"),
        ),
        (
            "GET",
            ["/v2/cudasharedmemory/status"],
            ControlHandlers.cuda_regions,
            Operation("List CUDA regions, of which there are none", list[Json]),
        ),
        (
            "POST",
            ["/v2/cudasharedmemory/unregister"],
            ControlHandlers.unregister_cuda_regions,
            Operation("Unregister all CUDA regions"),
        ),
        ("GET", TRACE_PATHS, ControlHandlers.trace_settings, Operation("The trace settings", schemas.Settings)),
        (
            "POST",
            TRACE_PATHS,
            ControlHandlers.trace_settings,
            Operation("Confirm the trace settings", schemas.Settings, schemas.Settings, optional_body=True),
        ),
        ("GET", ["/v2/logging"], ControlHandlers.log_settings, Operation("The log settings", schemas.Settings)),
        (
            "POST",
            ["/v2/logging"],
            ControlHandlers.log_settings,
            Operation("Confirm the log settings", schemas.Settings, schemas.Settings, optional_body=True),
        ),
    ]
    for path in paths
]
ROUTES: list[AnyRoute] = [*INFERENCE_ROUTES, *CONTROL_ROUTES]


def bind_routes(registry: ModelRegistry, repository: Repository, timeout: float) -> list[BoundRoute]:
    control = Control(registry, repository)
    return bind(INFERENCE_ROUTES, InferenceHandlers(control, timeout)) + bind(
        CONTROL_ROUTES, ControlHandlers(control, timeout)
    )


def _name_and_version(request: Request) -> tuple[str, str]:
    return request.path_params.get("name", ""), request.path_params.get("version", "")


def _pool_name(request: Request) -> str:
    try:
        name: str = msgspec.convert(request.path_params["pool"], PoolName)
    except msgspec.ValidationError:
        raise InvalidRequest("A pool's name is up to 128 letters, digits, dots, dashes and underscores.") from None
    return name
