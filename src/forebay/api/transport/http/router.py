"""Finding an HTTP request's route, calling its handler, and turning errors into responses."""

import logging
import traceback
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from starlette.datastructures import URL
from starlette.requests import ClientDisconnect, Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import compile_path
from starlette.types import Message, Receive, Scope, Send

from forebay.api.transport.access import AccessLevel
from forebay.api.transport.http.heads import once_per_head
from forebay.api.transport.http.responses import json_response
from forebay.api.transport.refusals import count_if_refusal
from forebay.api.transport.routes import HttpProtocol, Route
from forebay.runtime.errors import UNEXPECTED, Code, ForebayError, InvalidRequest
from forebay.runtime.spans import record_error

log = logging.getLogger(__name__)
S = TypeVar("S")
HttpRoute = Route[Callable[[S, Request, Send], Awaitable[Response | None]], HttpProtocol]
"""A handler takes its API's state first. It returns a response, or sends one itself and returns None."""
BoundRoute = Route[Callable[[Request, Send], Awaitable[Response | None]], HttpProtocol]
AnyRoute = Route[Any, HttpProtocol]

STATUSES = {
    Code.INVALID_ARGUMENT: 400,
    Code.CONTEXT_LENGTH_EXCEEDED: 400,
    Code.TOO_LARGE: 400,
    Code.ALREADY_EXISTS: 400,
    Code.CANCELLED: 400,
    Code.UNAUTHENTICATED: 401,
    Code.PERMISSION_DENIED: 403,
    Code.NOT_FOUND: 404,
    Code.MODEL_NOT_FOUND: 404,
    Code.METHOD_NOT_ALLOWED: 405,
    Code.CLIENT_TIMEOUT: 408,
    Code.BODY_TOO_LARGE: 413,
    Code.UNSUPPORTED_ENCODING: 415,
    Code.OVERLOADED: 429,
    Code.HEADERS_TOO_LARGE: 431,
    Code.INTERNAL: 500,
    Code.UNKNOWN: 500,
    Code.UNSUPPORTED: 501,
    Code.UNAVAILABLE: 503,
    Code.ENGINE_FAILURE: 503,
}
ERROR_HEADERS = {
    Code.UNAUTHENTICATED: {"www-authenticate": "Bearer"},
    Code.CLIENT_TIMEOUT: {"connection": "close"},
    Code.OVERLOADED: {"retry-after": "1"},
}


def error_response(protocol: HttpProtocol, error: ForebayError) -> Response:
    record_error(error.code, str(error))
    count_if_refusal(error.code)
    return json_response(protocol.error_body(error), STATUSES[error.code], ERROR_HEADERS.get(error.code))


def public_message(error: ForebayError) -> str:
    """Return an error's message, unless the server is at fault. That cause belongs in the log."""
    return UNEXPECTED if STATUSES[error.code] == 500 else str(error)


def list_routes(method: str, path: str, allowed_methods: list[str], routes: list[AnyRoute]) -> ForebayError:
    """Make the error for a request that has no route, which lists those of its API."""
    known = ", ".join(f"{route.method} {compile_path(route.path)[1]}" for route in routes if route.operation)
    return ForebayError(
        f"There is no route {method} {path[:200]}. Use one of: {known}.",
        code=Code.METHOD_NOT_ALLOWED if allowed_methods else Code.NOT_FOUND,
    )


def route_path(scope: Scope) -> str:
    """Return the request's path without the prefix that a proxy serves the application under."""
    path: str = scope["path"]
    root = scope.get("root_path", "")
    return path.removeprefix(root) if path.startswith(f"{root}/") else path


def bind(routes: Iterable[HttpRoute[S]], state: S) -> list[BoundRoute]:
    """Give each handler its API's state. Routes are declared without it, since a cluster's gateway has none."""
    bound: Any = [replace(route, handler=partial(route.handler, state)) for route in routes]
    return list(bound)


class RouteTable:
    """Looks routes up by method and path. Where several routes match, the first one wins."""

    def __init__(self, routes: Iterable[AnyRoute]) -> None:
        self.routes = list(routes)
        self._patterns = [(compile_path(route.path)[0], route) for route in self.routes]
        protocols = {route.protocol for route in self.routes}
        self._protocols = sorted(protocols, key=lambda protocol: len(protocol.prefix), reverse=True)

    def match(self, method: str, path: str) -> tuple[AnyRoute, dict[str, str]] | None:
        """Return the route and its path parameters."""
        method = "GET" if method == "HEAD" else method
        for pattern, route in self._patterns:
            if route.method == method and (found := pattern.match(path)):
                return route, found.groupdict()
        return None

    def find(self, method: str, path: str) -> AnyRoute | None:
        found = self.match(method, path)
        return found[0] if found else None

    def access_level(self, method: str, path: str) -> AccessLevel:
        """A request that has no route needs the key of what it seems to ask for, even to get its 404 or 405."""
        method = "GET" if method in ("HEAD", "OPTIONS") else method
        route = self.find(method, path)
        if route:
            return route.access
        if method == "GET":
            return AccessLevel.READ
        changing = [route for route in self.routes if route.method == method and route.access is AccessLevel.CHANGE]
        if method != "POST" or any(path.startswith(route.path.partition("{")[0]) for route in changing):
            return AccessLevel.CHANGE
        return AccessLevel.WORK

    def protocol(self, method: str, path: str) -> HttpProtocol:
        route = self.find(method, path)
        if route:
            return route.protocol
        return next(protocol for protocol in self._protocols if path.startswith(protocol.prefix))

    def allowed_methods(self, path: str) -> list[str]:
        methods = {route.method for pattern, route in self._patterns if pattern.match(path)}
        return sorted(methods | {"HEAD"} if "GET" in methods else methods)


class Router(RouteTable):
    """The ASGI application. A handler finds it as `request.app`."""

    def __init__(self, routes: Iterable[BoundRoute]) -> None:
        super().__init__(routes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        found = once_per_head(scope, self._match_request)
        scope["app"] = self
        response: Response | None
        if found:
            route, scope["path_params"] = found
            response = await _handle(route, Request(scope, receive), send)
        else:
            response = self._redirect(scope) or self.no_route(scope, self.allowed_methods(route_path(scope)))
        if response:
            await response(scope, receive, send)

    def no_route(self, scope: Scope, allowed_methods: list[str]) -> Response:
        """Return a 404, or a 405 if the path has other methods."""
        protocol = self.protocol(scope["method"], route_path(scope))
        own_routes = [route for route in self.routes if route.protocol is protocol]
        error = protocol.no_route(scope["method"], scope["path"], allowed_methods, own_routes)
        response = error_response(protocol, error)
        if allowed_methods:
            response.headers["allow"] = ", ".join(allowed_methods)
        return response

    def _match_request(self, scope: Scope) -> tuple[AnyRoute, dict[str, str]] | None:
        return self.match(scope["method"], route_path(scope))

    def _redirect(self, scope: Scope) -> Response | None:
        path = route_path(scope)
        if self.allowed_methods(path) or not self.protocol(scope["method"], path).redirects_slashes:
            return None
        if not self.allowed_methods(path.rstrip("/")):
            return None
        return RedirectResponse(URL(scope={**scope, "path": scope["path"].rstrip("/")}))


async def not_found(request: Request, send: Send) -> Response:
    """Answer as if no route had matched."""
    router: Router = request.app
    return router.no_route(request.scope, allowed_methods=[])


async def _handle(route: BoundRoute, request: Request, send: Send) -> Response | None:
    """Return what is left to send. An error that comes after the status is raised, which breaks the connection."""
    started = False

    def tracking_send(message: Message) -> Awaitable[None]:  # This is no coroutine, since it runs for every token.
        nonlocal started
        started = True
        return send(message)

    try:
        return await route.handler(request, tracking_send)
    except ClientDisconnect:
        return None
    except Exception as error:
        if started:
            raise
        response = error_response(route.protocol, _for_client(error))
        # Sending may take long, and the frames still refer to the request's body, whose charge has been released.
        traceback.clear_frames(error.__traceback__)
        return response


def _for_client(error: Exception) -> ForebayError:
    if isinstance(error, ForebayError):
        return error
    if isinstance(error, RecursionError):
        return InvalidRequest("The request body is nested too deeply. Flatten it.")
    log.error("A request failed.", exc_info=error)
    return ForebayError(UNEXPECTED)
