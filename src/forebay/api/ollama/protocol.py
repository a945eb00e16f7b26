"""The conventions of Ollama's routes: the shape of an error, and how times are written."""

from datetime import UTC, datetime

from forebay.api.ollama.schemas import OllamaError
from forebay.api.transport.http.router import AnyRoute, list_routes, public_message
from forebay.api.transport.routes import HttpProtocol, Json
from forebay.runtime.errors import Code, ForebayError

MANAGING_PATHS = "/api/pull", "/api/push", "/api/create", "/api/copy", "/api/delete", "/api/blobs"


def error_body(error: ForebayError) -> Json:
    return {"error": public_message(error)}


def timestamp(seconds: int) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _no_route(method: str, path: str, allowed_methods: list[str], routes: list[AnyRoute]) -> ForebayError:
    if path.startswith(MANAGING_PATHS):
        return ForebayError(
            "A client cannot add or remove models. Name them when you start `forebay serve`.", code=Code.NOT_FOUND
        )
    return list_routes(method, path, allowed_methods, routes)


OLLAMA = HttpProtocol(
    name="Ollama",
    error_body=error_body,
    prefix="/api/",
    no_route=_no_route,
    redirects_slashes=True,
    error_type=OllamaError,
)
