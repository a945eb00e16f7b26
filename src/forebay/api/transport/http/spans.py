"""Plain ASGI middleware that gives each request a span. Probes, metrics and the page get none."""

from collections.abc import Awaitable
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from forebay.api.transport.http.router import RouteTable, route_path
from forebay.runtime.errors import Code
from forebay.runtime.spans import Tracer, serving


def with_spans(app: ASGIApp, routes: RouteTable, tracer: Tracer | None) -> ASGIApp:
    return _RequestSpans(app, routes, tracer) if tracer else app


@dataclass
class _RequestSpans:
    app: ASGIApp
    routes: RouteTable
    tracer: Tracer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = self.routes.find(scope["method"], route_path(scope)) if scope["type"] == "http" else None
        if not (route and route.has_span):
            return await self.app(scope, receive, send)
        span = self.tracer.request_span(route.span_name or f"{route.method} {route.path}", Headers(scope=scope))
        span.set({"http.request.method": route.method, "http.route": route.path})
        status = None

        def send_noting_status(message: Message) -> Awaitable[None]:  # This is no coroutine: it runs for every token.
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                span.set({"http.response.status_code": status})
            return send(message)

        with serving(span):
            await self.app(scope, receive, send_noting_status)
            if status is None:  # The client left while it was sending its body.
                span.fail(Code.CANCELLED)
            elif status >= 400:  # Only a gateway gets here without having recorded the error: it has relayed it.
                span.fail(Code.UNKNOWN)
        return None
