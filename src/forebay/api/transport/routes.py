"""Routes as data. The guards, the routers and the OpenAPI document all read the same `Route` values."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Generic, TypeVar

from forebay.api.transport.access import AccessLevel
from forebay.runtime.errors import ForebayError

H = TypeVar("H", covariant=True)
Json = dict[str, Any]


@dataclass(frozen=True, kw_only=True, eq=False)
class Protocol:
    """The conventions that the routes of one API share."""

    name: str
    error_body: Callable[[ForebayError], Any]
    """Write an error as this API's clients read it: as JSON over HTTP, and as the status's details over gRPC."""


@dataclass(frozen=True, kw_only=True, eq=False)
class HttpProtocol(Protocol):
    prefix: str
    """A path that no route has is answered by the protocol with the longest prefix of that path."""
    no_route: Callable[[str, str, list[str], list["Route[Any, HttpProtocol]"]], ForebayError]
    """Make that answer from the method, the path, the methods that the path does allow, and the protocol's routes."""
    redirects_slashes: bool = False
    """Whether a route's path with a trailing slash is redirected to the route."""
    error_event: str | None = None
    """The name of the server-sent event that holds an error, if this API's clients need one."""
    error_type: type
    """The type that describes `error_body` in the OpenAPI document."""
    refine_schemas: Callable[[dict[str, Json]], None] = lambda schemas: None
    """Add to the document's schemas, given by their types' names, what the protocol checks beyond those types."""
    parameter_types: Mapping[str, Any] = field(default_factory=dict)
    """The types of the path parameters that are not plain strings."""


P = TypeVar("P", bound=Protocol, covariant=True)


@dataclass(frozen=True)
class Operation:
    """A route's entry in the OpenAPI document. `response` and `body` are the types of their JSON."""

    summary: str
    response: Any = None
    body: Any = None
    media_types: tuple[str, ...] = ()
    """The response's media types other than JSON."""
    example: Json | None = None
    optional_body: bool = False
    query: tuple[str, ...] = ()


class Probe(Enum):
    LIVENESS = auto()
    READINESS = auto()
    """A readiness probe fails once the server has begun to stop."""


@dataclass(frozen=True)
class Route(Generic[H, P]):
    """One HTTP method on one path, or one gRPC method, which is a POST to /SERVICE/METHOD."""

    method: str
    path: str
    handler: H
    access: AccessLevel
    """There is no default, so that nobody adds a route without deciding who may call it."""
    protocol: P
    operation: Operation | None = None
    """A route without one is left out of the OpenAPI document."""
    probe: Probe | None = None
    span_name: str | None = None
    """The name of a request's OpenTelemetry span, if it is not to be named after the route."""

    @property
    def has_span(self) -> bool:
        """Probes, metrics and the page are polled all the time, and their spans would drown the others."""
        return self.access in (AccessLevel.WORK, AccessLevel.CHANGE)
