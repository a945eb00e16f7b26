"""The conventions of Anthropic's routes, of which the chief one is the shape of an error."""

from forebay.api.anthropic.schemas import AnthropicError
from forebay.api.transport.http.router import STATUSES, list_routes, public_message
from forebay.api.transport.routes import HttpProtocol, Json
from forebay.runtime.errors import Code, ForebayError, Reason

ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "api_error",
}


def error_body(error: ForebayError) -> Json:
    status = STATUSES[error.code]
    message = public_message(error)
    if error.code is Code.CONTEXT_LENGTH_EXCEEDED:
        message = _overflow_message(error)
    return {"type": "error", "error": {"type": ERROR_TYPES.get(status, "invalid_request_error"), "message": message}}


def _overflow_message(error: ForebayError) -> str:
    """Claude Code compacts its history when it reads these words, and takes the two numbers from them."""
    match error.reason, error.facts:
        case Reason.INPUT_TOO_LONG, {"input_tokens": int(tokens), "limit": int(context)}:
            return f"prompt is too long: {tokens} tokens > {context - 1} maximum"  # The reply needs one token.
    return f"prompt is too long. {error}"


ANTHROPIC = HttpProtocol(
    name="Anthropic",
    error_body=error_body,
    prefix="/v1/messages",
    no_route=list_routes,
    redirects_slashes=True,
    error_event="error",
    error_type=AnthropicError,
)
