"""The checks that a request passes before its route sees it or its body is read. They are plain ASGI middleware."""

import asyncio
import time
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from forebay.api.transport.access import AccessLevel, AccessPolicy
from forebay.api.transport.http.heads import once_per_head
from forebay.api.transport.http.router import RouteTable, error_response, route_path
from forebay.api.transport.http.spans import with_spans
from forebay.api.transport.request_tracker import ID_HEADER, RequestTracker
from forebay.api.transport.routes import Probe
from forebay.runtime.errors import ForebayError
from forebay.runtime.spans import Tracer
from forebay.serving.client import CLIENT, Client

LINGER_SECONDS = 2
CLIENT_CLOSED_REQUEST = 499
"""The log shows this status for a request whose client left before it had one."""
EXPOSED_HEADERS = ID_HEADER, "retry-after", "inference-header-content-length"
_ID_HEADER_BYTES = ID_HEADER.encode()


def guard(
    app: ASGIApp, routes: RouteTable, policy: AccessPolicy, tracker: RequestTracker, tracer: Tracer | None = None
) -> ASGIApp:
    app = _AccessCheck(app, routes, policy, tracker)
    if policy.origins:
        # CORS comes first, since a preflight has no key and a page must be able to read a refusal.
        app = CORSMiddleware(
            app,
            allow_origins=policy.origins,
            allow_methods=["*"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=EXPOSED_HEADERS,
        )
    return with_spans(_RequestLog(app, tracker), routes, tracer)


@dataclass
class _RequestLog:
    """Gives each request an id, which its response carries, and a line in the log."""

    app: ASGIApp
    tracker: RequestTracker

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self.app(scope, receive, send)
        request_id = self.tracker.assign_id(once_per_head(scope, _given_id))
        status = CLIENT_CLOSED_REQUEST
        started_at = time.monotonic()

        def send_with_id(message: Message) -> Awaitable[None]:  # This is no coroutine, since it runs for every token.
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message.get("headers", ()), (_ID_HEADER_BYTES, request_id.encode())]
            return send(message)

        try:
            return await self.app(scope, receive, send_with_id)
        finally:
            self.tracker.log_request(scope.get("method", ""), scope["path"], status, started_at)


def _given_id(scope: Scope) -> str:
    return Headers(scope=scope).get(ID_HEADER, "")


class _Admission(NamedTuple):
    """The terms on which a request has passed the checks of its origin and its key."""

    client: Client
    is_work: bool
    needs_running_server: bool


@dataclass
class _AccessCheck:
    app: ASGIApp
    routes: RouteTable
    policy: AccessPolicy
    tracker: RequestTracker

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self.app(scope, receive, send)
        try:
            admission = once_per_head(scope, self._admit)
            if admission.needs_running_server:
                self.tracker.check_running()
        except ForebayError as refusal:
            protocol = self.routes.protocol(scope.get("method", ""), route_path(scope))
            return await _refuse(error_response(protocol, refusal), receive, send)
        CLIENT.set(admission.client)
        if not admission.is_work:
            return await self.app(scope, receive, send)
        task = asyncio.current_task()
        assert task
        self.tracker.in_flight.add(task)  # `track` would wait for the task, which goes on to the next request.
        try:
            return await self.app(scope, receive, send)
        finally:
            self.tracker.in_flight.discard(task)

    def _admit(self, scope: Scope) -> _Admission:
        path = route_path(scope)
        headers = Headers(scope=scope)
        authorization = _authorization(headers)
        level = self.routes.access_level(scope.get("method", ""), path)
        if level is not AccessLevel.OPEN:
            self.policy.check_origin(headers.get("host", ""), headers.get("origin"), headers.get("sec-fetch-site"))
        self.policy.check_key(level, authorization)
        client = self.policy.identify(authorization, scope["client"][0] if scope.get("client") else "")
        if level in (AccessLevel.WORK, AccessLevel.CHANGE):
            return _Admission(client, is_work=True, needs_running_server=True)
        route = self.routes.find("GET", path)
        return _Admission(client, is_work=False, needs_running_server=bool(route and route.probe is Probe.READINESS))


def _authorization(headers: Headers) -> str:
    """Anthropic's clients send their key as x-api-key, on every route. That counts if there is no Authorization."""
    return headers.get("authorization") or f"Bearer {headers.get('x-api-key', '')}"


async def _refuse(response: Response, receive: Receive, send: Send) -> None:
    stopping = response.status_code == 503
    if stopping:  # Closing sends the client's next try through its load balancer again.
        response.headers["connection"] = "close"
    await send({"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers})
    await send({"type": "http.response.body", "body": response.body, "more_body": True})
    with suppress(TimeoutError):  # Closing with input unread could make the client lose this response.
        async with asyncio.timeout(LINGER_SECONDS):
            while stopping and (await receive()).get("more_body"):
                pass
    await send({"type": "http.response.body"})
