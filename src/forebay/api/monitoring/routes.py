"""The routes that report on the server. They write their errors as OpenAI does."""

from collections.abc import Callable
from functools import partial

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from forebay.api.monitoring.model_gauges import model_gauges
from forebay.api.monitoring.openapi import build_document
from forebay.api.monitoring.status import RepositoryStatus, Status, read_status
from forebay.api.openai.protocol import OPENAI
from forebay.api.transport.access import AccessLevel
from forebay.api.transport.http.responses import json_response
from forebay.api.transport.http.router import HttpRoute
from forebay.api.transport.refusals import REFUSALS
from forebay.api.transport.routes import Json, Operation, Probe, Route
from forebay.runtime.errors import EngineFailure
from forebay.serving.registry import ModelRegistry


class Monitoring:
    def __init__(self, registry: ModelRegistry, repository_status: Callable[[], RepositoryStatus] | None) -> None:
        self._registry = registry
        self._repository_status = repository_status
        self._document: bytes | None = None
        registry.collectors.append(REFUSALS.collect)
        registry.collectors.append(partial(model_gauges, registry))

    async def live(self, request: Request, send: Send) -> Response:
        return Response()

    async def health(self, request: Request, send: Send) -> Response:
        fault = self._registry.fault()
        if fault:
            raise EngineFailure(fault)
        return Response()

    async def metrics(self, request: Request, send: Send) -> Response:
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def status(self, request: Request, send: Send) -> Response:
        repository = self._repository_status() if self._repository_status else None
        has_metrics = any(route.path == "/metrics" for route in request.app.routes)
        return json_response(read_status(self._registry, repository, has_metrics))

    async def openapi(self, request: Request, send: Send) -> Response:
        if self._document is None:
            self._document = build_document(request.app.routes)
        return Response(self._document, media_type="application/json")


HEALTH_ROUTES: list[HttpRoute[Monitoring]] = [
    Route(
        "GET",
        "/live",
        Monitoring.live,
        access=AccessLevel.OPEN,
        protocol=OPENAI,
        operation=Operation("Whether the server's process runs"),
        probe=Probe.LIVENESS,
    ),
    Route(
        "GET",
        "/health",
        Monitoring.health,
        access=AccessLevel.OPEN,
        protocol=OPENAI,
        operation=Operation("Whether the server can take requests"),
        probe=Probe.READINESS,
    ),
    Route(
        "GET",
        "/metrics",
        Monitoring.metrics,
        access=AccessLevel.READ,
        protocol=OPENAI,
        operation=Operation("Prometheus metrics", media_types=("text/plain",)),
    ),
]
"""The HTTP port of TGIS's launcher has only these routes."""
ROUTES: list[HttpRoute[Monitoring]] = [
    Route(
        "GET",
        "/status",
        Monitoring.status,
        access=AccessLevel.READ,
        protocol=OPENAI,
        operation=Operation("What the page shows", Status),
    ),
    Route(
        "GET",
        "/openapi.json",
        Monitoring.openapi,
        access=AccessLevel.READ,
        protocol=OPENAI,
        operation=Operation("This document", Json),
    ),
    *HEALTH_ROUTES,
]
