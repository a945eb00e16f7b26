"""TGIS's wording for our errors. Its clients compare messages exactly, so these have no remedies and no full stops."""

from forebay.api.transport.routes import Protocol
from forebay.runtime.errors import Code, ForebayError, Reason

OVERLOADED = "Model is overloaded"
_PREFIX = "can't retrieve prompt prefix with id '{id}': "
_PREFIX_EXCEPTION = _PREFIX + "Unexpected <class 'Exception'>: "
"""TGIS's shards raise a plain exception for most faults of a prefix, and gRPC's server puts these words before it."""

TEMPLATES = {
    Reason.TOO_MANY_SEQUENCES: OVERLOADED,
    Reason.MIN_TOKENS_OVER_MAX: "min_new_tokens must be <= max_new_tokens",
    Reason.INPUT_TOO_LONG: "input tokens ({input_tokens}) plus prefix length ({prefix_tokens}) must be < {limit}",
    Reason.NO_ROOM_FOR_MIN_TOKENS: (
        "input tokens ({input_tokens}) plus prefix length ({prefix_tokens}) plus min_new_tokens ({min_tokens}) "
        "must be <= {limit}"
    ),
    Reason.PREFIX_NOT_FOUND: _PREFIX + 'prefix id "{id}" not found',
    Reason.PREFIX_INVALID_ID: (
        _PREFIX_EXCEPTION + "Invalid prefix id {id}, must contain only alphanumeric, _ and - and /"
    ),
    Reason.PREFIX_OUTSIDE_STORE: _PREFIX_EXCEPTION + "Invalid prefix id {id}",
    Reason.PREFIX_NOT_A_MATRIX: _PREFIX_EXCEPTION + "Invalid prefix embedding tensor",
    Reason.PREFIX_WRONG_LENGTH: _PREFIX_EXCEPTION + "Invalid prefix embedding length of {length}",
    Reason.PREFIX_ODD_LENGTH: _PREFIX_EXCEPTION + "Encoder/decoder prefix tensor must be of even length",
    Reason.PREFIX_WRONG_WIDTH: (
        _PREFIX_EXCEPTION + "Prefix embedding tensor dim {width} does not match model ({hidden_size})"
    ),
    Reason.PREFIX_NOT_FINITE: _PREFIX_EXCEPTION + "Prefix contains non-finite elements",
    Reason.PREFIX_PEFT_FOR_ENCODER_DECODER: (
        _PREFIX_EXCEPTION + "encoder-decoder architectures not supported for peft models"
    ),
    Reason.PREFIX_UNUSABLE: _PREFIX + "{message}",
}
OUT_OF_RANGE = {"top_p": "top_p must be > 0.0 and <= 1.0", "typical_p": "typical_p must be <= 1.0"}
"""`Sampling` has the same bounds for these fields as TGIS."""


def tgis_message(error: ForebayError) -> str:
    """Return what TGIS says in the error's situation. An error that TGIS does not have keeps our message."""
    if error.reason:
        return TEMPLATES[error.reason].format(message=error, **error.facts)
    if error.code is Code.OVERLOADED:
        return OVERLOADED
    if error.code is Code.ENGINE_FAILURE:
        return f"Request failed during generation: {error}"
    return OUT_OF_RANGE.get(error.field or "", str(error))


TGIS = Protocol(name="TGIS", error_body=tgis_message)
