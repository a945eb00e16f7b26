"""The functions that a chat offers its model, and which of them it may or must call."""

import base64
import hashlib
import re
from dataclasses import dataclass
from typing import Any, Literal

from forebay.runtime.errors import InvalidRequest

Schema = dict[str, Any]
Choice = str | dict[str, Any]
NAME = re.compile(r"[\w.:/-]+")
MAX_NAME_LENGTH = 128
SHORT_ID = "[A-Za-z0-9]{9}"
"""Mistral's templates refuse any other id."""
_COMPOSITE = frozenset({
    "$ref", "allOf", "anyOf", "oneOf", "if", "dependencies", "dependentSchemas",
    "patternProperties", "propertyNames", "unevaluatedProperties",
})  # fmt: skip
"""With any of these, a schema may have parameters that `properties` does not name."""


@dataclass(frozen=True)
class Function:
    name: str
    parameters: Schema
    strict: bool
    field: str
    """The request field that defined the function, for error messages."""

    def closed(self) -> Schema:
        """Returns the schema of the parameters, forbidding unnamed ones unless the schema allows or needs them."""
        schema = self.parameters | {"type": "object"}
        named = schema.get("properties") or {}
        required = schema.get("required") or []
        whole = isinstance(required, list) and all(isinstance(name, str) and name in named for name in required)
        if not whole or not _COMPOSITE.isdisjoint(schema) or (schema.get("minProperties") and not named):
            return schema
        return {"additionalProperties": False} | schema


@dataclass(frozen=True)
class Tools:
    given: list[dict[str, Any]]
    """The tools as the caller wrote them, which is how templates get them."""
    callable: list[Function]
    """The functions that `choice` lets the model call."""
    choice: Literal["none", "auto", "required", "named"]
    parallel: bool

    @property
    def forced(self) -> bool:
        return self.choice in ("required", "named")


def is_name(text: str) -> bool:
    return len(text) <= MAX_NAME_LENGTH and bool(NAME.fullmatch(text))


def short_id(id: str) -> str:
    """Maps any call id to one that fits `SHORT_ID`, always to the same one."""
    if re.fullmatch(SHORT_ID, id):
        return id
    return base64.b32encode(hashlib.sha256(id.encode()).digest())[:9].decode()


def read_tools(
    given: list[dict[str, Any]] | None, choice: Choice | None, parallel: bool | None, fields: list[str] | None = None
) -> Tools | None:
    """Validates the `tools`, `tool_choice` and `parallel_tool_calls` fields of an OpenAI chat.

    An API whose list of tools is not the same as `given` passes `fields`, the name that errors give each tool.
    """
    functions: dict[str, Function] = {}
    for index, tool in enumerate(given or ()):
        function = _read_function(tool, fields[index] if fields else f"tools[{index}]")
        if functions.setdefault(function.name, function) is not function:
            raise InvalidRequest(f"Two tools are named {function.name}. Rename one.", function.field)
    several = parallel is not False
    match choice:
        case None | "auto" | "none" if not given:
            return None
        case None | "auto" if given:
            return Tools(given, list(functions.values()), "auto", several)
        case "none" if given:
            return Tools(given, [], "none", several)
        case "required" if given:
            return Tools(given, list(functions.values()), "required", several)
        case {"type": "function", "function": {"name": str(name)}} if given and name in functions:
            return Tools(given, [functions[name]], "named", False)
        case "required" | {"type": "function", "function": {"name": str()}}:
            raise InvalidRequest("tool_choice demands a function that tools lacks. Add it to tools.", "tool_choice")
    raise InvalidRequest('tool_choice must be "auto", "none", "required", or one function by name.', "tool_choice")


def _read_function(tool: dict[str, Any], field: str) -> Function:
    if tool.get("type", "function") != "function":
        kind = str(tool["type"])[:MAX_NAME_LENGTH]
        raise InvalidRequest(f"Forebay does not implement tools of type {kind}. Send only functions.", field)
    function = tool.get("function")
    if not isinstance(function, dict):
        raise InvalidRequest(f'{field} must be {{"type": "function", "function": {{"name": ...}}}}.', field)
    name = function.get("name")
    strict = function.get("strict")
    parameters = {} if function.get("parameters") is None else function["parameters"]
    if not (isinstance(name, str) and is_name(name)):
        raise InvalidRequest(f"{field} needs a name of 1 to {MAX_NAME_LENGTH} letters, digits and _-.:/ marks.", field)
    if not isinstance(strict, bool | None):
        raise InvalidRequest(f"strict in {field} must be true or false.", field)
    if not (
        isinstance(parameters, dict)
        and parameters.get("type", "object") == "object"
        and isinstance(parameters.get("properties") or {}, dict)
    ):
        raise InvalidRequest(f"The parameters of {field} must be the JSON Schema of an object.", field)
    return Function(name, parameters, bool(strict), field)
