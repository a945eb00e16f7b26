"""The conventions of OpenAI's routes, of which the chief one is the shape of an error."""

from forebay.api.openai.schemas import OpenAIError, refine_schemas
from forebay.api.transport.http.router import STATUSES, list_routes, public_message
from forebay.api.transport.routes import HttpProtocol, Json
from forebay.runtime.errors import Code, ForebayError

ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}
ERROR_CODES = {
    Code.CONTEXT_LENGTH_EXCEEDED: "context_length_exceeded",
    Code.MODEL_NOT_FOUND: "model_not_found",
    Code.NOT_FOUND: "unknown_url",
    Code.UNAUTHENTICATED: "invalid_api_key",
    Code.OVERLOADED: "rate_limit_exceeded",
    Code.INTERNAL: "server_error",
    Code.UNAVAILABLE: "server_error",
    Code.ENGINE_FAILURE: "server_error",
}
"""Any other error's code is null, as it is for most of OpenAI's errors."""


def error_body(error: ForebayError) -> Json:
    status = STATUSES[error.code]
    return {
        "error": {
            "message": public_message(error),
            "type": ERROR_TYPES.get(status, "invalid_request_error"),
            "param": error.field,
            "code": _error_code(error),
        }
    }


def _error_code(error: ForebayError) -> str | None:
    if error.code is Code.NOT_FOUND and error.field:  # The route exists, but not what one of its fields names.
        return "previous_response_not_found" if error.field == "previous_response_id" else "not_found"
    return ERROR_CODES.get(error.code)


OPENAI = HttpProtocol(
    name="OpenAI",
    error_body=error_body,
    prefix="",
    no_route=list_routes,
    redirects_slashes=True,
    error_type=OpenAIError,
    refine_schemas=refine_schemas,
)
