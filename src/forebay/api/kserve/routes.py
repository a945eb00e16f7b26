"""The table of the routes under /v2. Their handlers are in `http_inference.py` and `http_control.py`."""

from collections.abc import Awaitable, Callable

from starlette.requests import Request
from starlette.types import Send

from forebay.api.kserve import schemas
from forebay.api.kserve.control import Control
from forebay.api.kserve.http_control import ControlHandlers, Index, Parameters, PoolSize, RegisterRegion
from forebay.api.kserve.http_inference import InferenceHandlers
from forebay.api.kserve.http_requests import Infer
from forebay.api.kserve.shared_tensors import no_cuda_memory
from forebay.api.transport.access import AccessLevel
from forebay.api.transport.http.responses import EVENT_STREAM, send_json, send_parts
from forebay.api.transport.http.router import AnyRoute, BoundRoute, HttpRoute, bind
from forebay.api.transport.routes import HttpProtocol, Json, Operation, Probe, Route
from forebay.pipelines.config.limits import PoolName, QueueLimits
from forebay.pipelines.repository.manager import Repository
from forebay.runtime.errors import Code, ForebayError, quoted
from forebay.serving.registry import ModelRegistry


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
