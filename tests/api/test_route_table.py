"""Every route's access level, and what a request that has no route gets."""

import asyncio
import json
from unittest.mock import MagicMock

import pytest

from forebay.api.app import ServerConfig, create_router, route_table
from forebay.api.kserve import routes as kserve
from forebay.api.kserve.grpc_service import InferenceService
from forebay.api.openai.protocol import OPENAI
from forebay.api.tgis.service import GenerationService
from forebay.api.transport.access import AccessLevel
from forebay.api.transport.grpc import guard as grpc_guard
from forebay.api.transport.grpc.calls import GrpcMethod, grpc_route
from forebay.api.transport.grpc.standard import standard_routes
from forebay.api.transport.http import router as http_router
from forebay.api.transport.http.inside import ask
from forebay.api.transport.routes import Route
from forebay.config.catalog import ModelSpec
from forebay.config.options import Options
from forebay.config.server_options import RepositoryOptions
from forebay.runtime.errors import UNEXPECTED, Code

HTTP_LEVELS = {
    AccessLevel.OPEN: "GET /  GET /page/{name:path}  GET /live  GET /health  GET /v2/health/live  GET /v2/health/ready",
    AccessLevel.READ: """
        GET /v1/models  GET /v1/models/{name:path}  GET /tokenizer_info  GET /metrics  GET /status  GET /openapi.json
        GET /v1/responses/{response_id}
        GET /api/tags  GET /api/ps  GET /api/version
        GET /v2  GET /v2/models/stats  GET MODEL  GET MODEL/ready  GET MODEL/config  GET MODEL/stats
        GET /v2/models/{name}/limits  GET /v2/resources  GET /v2/resources/{pool}
        GET /v2/systemsharedmemory/status  GET /v2/systemsharedmemory/region/{region}/status
        GET /v2/cudasharedmemory/status  GET /v2/logging  GET /v2/trace/setting  GET /v2/models/{name}/trace/setting
    """,
    AccessLevel.WORK: """
        POST /v1/chat/completions  POST /v1/completions  POST /v1/responses  POST /v1/embeddings
        DELETE /v1/responses/{response_id}
        POST /v1/rerank  POST /v2/rerank  POST /rerank  POST /score  POST /v1/score  POST /classify
        POST /embed  POST /predict
        POST /tokenize  POST /detokenize  POST /v1/messages  POST /v1/messages/count_tokens
        POST /api/chat  POST /api/generate  POST /api/embed  POST /api/embeddings  POST /api/show
        POST MODEL/infer  POST MODEL/generate  POST MODEL/generate_stream  POST /v2/repository/index
        POST /v2/systemsharedmemory/region/{region}/register  POST /v2/systemsharedmemory/region/{region}/unregister
        POST /v2/systemsharedmemory/unregister  POST /v2/cudasharedmemory/unregister
        POST /v2/logging  POST /v2/trace/setting  POST /v2/models/{name}/trace/setting
    """,
    AccessLevel.CHANGE: """
        POST /v1/load_lora_adapter  POST /v1/unload_lora_adapter
        POST /v2/repository/models/{name}/load  POST /v2/repository/models/{name}/unload
        PUT /v2/models/{name}/limits  DELETE /v2/models/{name}/limits
        PUT /v2/resources/{pool}  DELETE /v2/resources/{pool}
    """,
}
GRPC_LEVELS = {
    AccessLevel.OPEN: "Check Watch ServerLive ServerReady",
    AccessLevel.READ: "ServerReflectionInfo",
    AccessLevel.WORK: """
        Generate GenerateStream Tokenize ModelInfo
        ModelInfer ModelStreamInfer ServerMetadata ModelReady ModelMetadata ModelConfig ModelStatistics RepositoryIndex
        SystemSharedMemoryStatus SystemSharedMemoryRegister SystemSharedMemoryUnregister
        CudaSharedMemoryStatus CudaSharedMemoryRegister CudaSharedMemoryUnregister TraceSetting LogSettings
    """,
    AccessLevel.CHANGE: "RepositoryModelLoad RepositoryModelUnload",
}


@pytest.fixture(scope="module")
def router():
    """A server's router with every route, whose handlers have no models behind them."""
    repository_api = MagicMock(routes=kserve.bind_routes(MagicMock(), MagicMock(), 1))
    return create_router(MagicMock(), 1, repository_api)


def levels(table):
    return {(route.method, route.path): route.access for route in table.routes}


def respond(router, method, path):
    messages = []

    async def send(message):
        messages.append(message)

    asyncio.run(ask(router, method, path, b"", [], b"", send))
    return messages[0]["status"], dict(messages[0]["headers"]), messages[1]["body"]


def test_a_route_cannot_be_made_without_an_access_level():
    with pytest.raises(TypeError, match="access"):
        Route(method="POST", path="/v1/models/load", handler=print, protocol=OPENAI)
    with pytest.raises(TypeError, match="access"):
        grpc_route("fmaas.GenerationService", "Load", GrpcMethod(print))


def test_each_http_route_has_its_level_in_a_server_and_in_a_gateway(router, tmp_path):
    expected = {
        (method, path.replace("MODEL", model)): level
        for level, text in HTTP_LEVELS.items()
        for method, path in zip(text.split()[::2], text.split()[1::2], strict=True)
        for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
    }
    gateway = route_table(
        ServerConfig(
            (ModelSpec("model", "model", Options()),), Options(), RepositoryOptions(model_repository=[str(tmp_path)])
        )
    )
    assert levels(router) == expected
    assert levels(gateway) == expected


def test_each_grpc_method_has_its_level():
    routes = [
        *GenerationService.routes(MagicMock()),
        *InferenceService.routes(MagicMock()),
        *standard_routes(MagicMock(), []),
    ]
    expected = {(name, level) for level, names in GRPC_LEVELS.items() for name in names.split()}
    assert {(route.path.rpartition("/")[2], route.access) for route in routes} == expected


@pytest.mark.parametrize(
    ("method", "path", "level"),
    [
        ("HEAD", "/health", AccessLevel.OPEN),
        ("OPTIONS", "/health", AccessLevel.OPEN),
        ("GET", "/health/", AccessLevel.READ),
        ("OPTIONS", "/v1/load_lora_adapter", AccessLevel.READ),
        ("POST", "/health", AccessLevel.WORK),
        ("POST", "/v1/load_lora_adapter\n", AccessLevel.CHANGE),
        ("PATCH", "/absent", AccessLevel.CHANGE),
        ("DELETE", "/health", AccessLevel.CHANGE),
    ],
)
def test_other_methods_and_spellings_are_guarded(router, method, path, level):
    assert router.access_level(method, path) is level


def test_a_request_with_no_route_is_answered_by_the_protocol_of_its_path(router):
    status, headers, body = respond(router, "GET", "/tokenize")
    assert (status, headers[b"allow"]) == (405, b"POST")
    assert json.loads(body)["error"]["message"].startswith("There is no route GET /tokenize. Use one of: POST /v1/chat")
    status, headers, body = respond(router, "POST", "/v2/resources/card")
    assert (status, headers[b"allow"]) == (405, b"DELETE, GET, HEAD, PUT")
    assert json.loads(body) == {"error": "This route does not take that method. Use DELETE, GET, HEAD, PUT."}
    status, headers, _ = respond(router, "GET", "/health/")
    assert (status, headers[b"location"]) == (307, b"/health")
    statuses = {"/v2/health/live/": 404, "/v2/cudasharedmemory/a": 501, "/page/absent.js": 404, "/page/index.html": 404}
    assert {path: respond(router, "GET", path)[0] for path in statuses} == statuses


@pytest.mark.parametrize(
    ("monitoring_only", "path"),
    [(False, "/v2/health/live"), (False, "/v2/health/ready"), (True, "/v2/health/ready"), (True, "/")],
)
def test_a_probe_needs_no_key_to_learn_that_its_path_is_not_served(monitoring_only, path):
    router = create_router(MagicMock(), 1, monitoring_only=monitoring_only)
    assert router.access_level("GET", path) is AccessLevel.OPEN
    status, _, body = respond(router, "GET", path)
    assert (status, json.loads(body)["error"]["code"]) == (404, "unknown_url")


def test_an_unexpected_error_is_a_500_unless_the_response_has_begun():
    async def fail(request, send):
        if request.path_params["when"] == "late":
            await send({"type": "http.response.start", "status": 200, "headers": []})
        raise KeyError("private")

    router = http_router.Router([Route("GET", "/{when}", fail, AccessLevel.READ, OPENAI)])
    status, _, body = respond(router, "GET", "/early")
    assert (status, json.loads(body)["error"]["message"]) == (500, UNEXPECTED)
    with pytest.raises(KeyError):  # The HTTP server then closes the connection, and a replica reports it broken.
        respond(router, "GET", "/late")


def test_every_code_has_a_status_on_both_transports():
    assert http_router.STATUSES.keys() == grpc_guard.STATUSES.keys() == set(Code)
