"""The ways in which a body can ask for structured output."""

from typing import Any

from msgspec import Struct

from forebay.outputs.grammars import Kind
from forebay.runtime.errors import InvalidRequest

Schema = dict[str, Any] | bool | str
Constraints = dict[str, tuple[Kind, object]]
"""Maps each field that asks for a constraint to the constraint's kind and its value."""


class NamedSchema(Struct):
    schema: Schema | None = None
    strict: bool | None = None


class ResponseFormat(Struct):
    type: str
    json_schema: NamedSchema | None = None
    schema: Schema | None = None
    """llama.cpp's clients put the schema here."""
    strict: bool | None = None

    def is_strict(self) -> bool:
        return bool(self.strict or (self.json_schema and self.json_schema.strict))

    def given_schema(self) -> Schema | None:
        nested = self.json_schema.schema if self.json_schema else None
        if nested is not None and self.schema not in (None, nested):
            raise InvalidRequest("response_format has two different schemas. Leave one out.", "response_format")
        return self.schema if nested is None else nested


class StructuredOutputs(Struct):
    json: Schema | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None


def format_constraints(name: str, format_type: str, schema: Schema | None) -> Constraints:
    """Translate a response format, which is in the field `name`."""
    match format_type:
        case "text" if schema is None:
            return {}
        case "text":
            raise InvalidRequest(f"{name} has a schema, but its type is text. Set the type to json_schema.", name)
        case "json_object" if schema is None or schema == {}:
            return {name: ("json_schema", {"type": "object"})}
        case "json_object" | "json_schema" if schema is not None:
            return {name: ("json_schema", schema)}
        case "json_schema":
            raise InvalidRequest(f"{name} has type json_schema, but no schema. Add one.", name)
    raise InvalidRequest(
        f"Forebay does not implement a {name} of type {format_type[:64]}. Use text, json_object or json_schema.", name
    )
