"""Checks of single fields, which the bodies of several APIs share."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from forebay.api.transport.http.bodies import invalid_field
from forebay.runtime.errors import InvalidRequest

TopCount = Annotated[int, Meta(ge=0, le=20)]


def open_schema(struct: type[Struct]) -> Meta:
    """Describe a dict by a struct's fields. Decoding it as that struct would drop any other fields that it has."""
    _, schemas = msgspec.json.schema_components([struct])

    def inlined(value: Any) -> Any:
        if isinstance(value, dict) and "$ref" in value:
            return inlined(schemas[value["$ref"].rpartition("/")[2]])
        if isinstance(value, dict):
            return {key: inlined(item) for key, item in value.items()}
        return list(map(inlined, value)) if isinstance(value, list) else value

    return Meta(extra_json_schema=inlined(schemas[struct.__name__]))


def convert(value: object, to_type: Any, field: str) -> Any:
    """Convert one field's value, or refuse it by the field's name."""
    try:
        return msgspec.convert(value, to_type)
    except msgspec.ValidationError as error:
        raise invalid_field(error, within=field) from None


def refuse(name: str, value: object, *harmless: object) -> None:
    if value not in (None, *harmless):
        raise InvalidRequest(f"Forebay does not implement {name}. Leave it out.", name)


def refuse_penalty_window(name: str, tokens: float | None) -> None:
    if tokens not in (None, -1):
        raise InvalidRequest(
            f"Forebay does not implement {name}: penalties have no window. Leave it out, or set it to -1.", name
        )


def chat_logprobs(logprobs: bool | None, top_logprobs: int | None) -> int | None:
    """Translate a chat's two fields to `Sampling.logprobs`."""
    if top_logprobs and not logprobs:
        raise InvalidRequest("top_logprobs needs logprobs set to true.", "top_logprobs")
    return (top_logprobs or 0) if logprobs else None
