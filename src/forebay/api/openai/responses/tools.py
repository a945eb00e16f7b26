"""The kinds of tool in the Responses API, as the plain functions that a chat template knows.

A custom tool becomes a function with one string parameter, and a namespace's tool gets the namespace in its name.
"""

import json
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from forebay.api.openai.fields import convert
from forebay.api.transport.routes import Json
from forebay.inputs.chat.messages import replace_surrogates
from forebay.inputs.tools import MAX_NAME_LENGTH, Choice, Tools, read_tools
from forebay.runtime.errors import InvalidRequest, quoted

SEPARATOR = "__"
CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The tool's whole input."}},
    "required": ["input"],
}
_CALLABLE_TYPES = "function", "custom"
_PROTOCOL_FIELDS = "type", "defer_loading"
"""These fields of a function say nothing to a model. Every tool is in the prompt from the start."""
_ORIGIN_BYTES = 256
"""An entry of `Toolbox.origins` takes this much, apart from its strings."""


class _Tool(Struct):
    type: str = "function"
    name: str | None = None
    namespace: str | None = None
    """Only a tool that `tool_choice` names has this."""


class _Format(Struct):
    type: Literal["text", "grammar"]
    syntax: str = "lark"
    definition: str = ""


class _Custom(Struct):
    description: str | None = None
    format: _Format | None = None


class _Namespace(Struct):
    name: str
    tools: list[dict[str, Any]]
    description: str | None = None


class _AllowedTools(Struct):
    tools: list[_Tool]
    mode: Literal["auto", "required"] = "auto"


class DeclaredTool(NamedTuple):
    """The tool that one of the model's functions stands for."""

    name: str
    namespace: str | None = None
    custom: bool = False


class _Offer(NamedTuple):
    function: Json
    field: str
    origin: DeclaredTool


class Toolbox:
    """A request's `tools`, less the hosted ones."""

    def __init__(self, tools: list[Json]) -> None:
        self.offered: list[Json] = []
        """The tools that the model is shown, as the request wrote them."""
        self._offers: list[_Offer] = []
        for index, tool in enumerate(tools):
            offers = _read_tool(tool, f"tools[{index}]")
            if offers:
                self.offered.append(tool)
                self._offers += offers

    def origins(self) -> dict[str, DeclaredTool]:
        """Map the name of each function that does not simply stand for itself to its tool."""
        return {
            offer.function["name"]: offer.origin
            for offer in self._offers
            if offer.origin.namespace or offer.origin.custom
        }

    def for_chat(self, choice: Choice | None, parallel: bool | None) -> Tools | None:
        offers = self._offers
        if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
            allowed = convert(choice, _AllowedTools, "tool_choice")
            names = {_chosen_name(tool) for tool in allowed.tools if tool.type in _CALLABLE_TYPES}
            offers = [offer for offer in offers if offer.function["name"] in names]
            choice = allowed.mode
        elif isinstance(choice, dict):
            choice = {"type": "function", "function": {"name": _chosen_name(convert(choice, _Tool, "tool_choice"))}}
        if choice == "required" and not offers:
            raise InvalidRequest(
                "tool_choice demands a call, but there is no function or custom tool to call, and Forebay runs no "
                "hosted tools. Add a function.",
                "tool_choice",
            )
        given = [{"type": "function", "function": offer.function} for offer in offers]
        return read_tools(given, choice, parallel, [offer.field for offer in offers])


def origins_size(origins: dict[str, DeclaredTool]) -> int:
    """Return an upper bound on the bytes that `origins` takes. A function's name contains both of its tool's."""
    return sum(_ORIGIN_BYTES + 2 * sys.getsizeof(name) for name in origins)


def function_name(name: str, namespace: str | None) -> str:
    """Return the name by which the model knows a tool. Some of Codex's namespaces already end in the separator."""
    return f"{namespace.removesuffix(SEPARATOR)}{SEPARATOR}{name}" if namespace else name


def _chosen_name(tool: _Tool) -> str:
    if tool.type not in _CALLABLE_TYPES:
        raise InvalidRequest(
            f"tool_choice demands a tool of type {quoted(tool.type)}, which Forebay cannot run. "
            "Choose a function or a custom tool.",
            "tool_choice",
        )
    return function_name(tool.name or "", tool.namespace)


def _read_tool(tool: Json, field: str, namespace: str | None = None) -> list[_Offer]:
    known = convert(tool, _Tool, field)
    if known.type == "namespace" and namespace is None:
        return _read_namespace(convert(tool, _Namespace, field), field)
    if known.type not in _CALLABLE_TYPES:
        # OpenAI keeps adding hosted tools, so they are not listed here. None has a name, as a client's own tool does.
        if known.name is None:
            return []
        raise InvalidRequest(
            f"{field} cannot have the type {quoted(known.type)}. Send a function or a custom tool.", field
        )
    if not known.name:
        raise InvalidRequest(f"{field} needs a name. Put a function's fields in the tool itself.", field)
    if known.type == "custom":
        function = {"name": known.name, **_describe_custom(convert(tool, _Custom, field))}
    else:
        function = {key: value for key, value in tool.items() if key not in _PROTOCOL_FIELDS and value is not None}
    function["name"] = function_name(known.name, namespace)
    return [_Offer(function, field, DeclaredTool(known.name, namespace, known.type == "custom"))]


def _read_namespace(namespace: _Namespace, field: str) -> list[_Offer]:
    """The namespace's description goes before its first tool's, so that the prompt has it only once."""
    if len(namespace.name) > MAX_NAME_LENGTH:  # The name is copied for each of the tools.
        raise InvalidRequest(f"{field} needs a name of at most {MAX_NAME_LENGTH} characters.", field)
    offers = [
        offer
        for index, tool in enumerate(namespace.tools)
        for offer in _read_tool(tool, f"{field}.tools[{index}]", namespace.name)
    ]
    if offers and namespace.description:
        first = offers[0].function
        first["description"] = f"{namespace.description}\n\n{first.get('description', '')}".rstrip()
    return offers


def _describe_custom(tool: _Custom) -> Json:
    paragraphs = [tool.description] if tool.description else []
    if tool.format and tool.format.type == "grammar":
        paragraphs.append(f"The input must match this {tool.format.syntax} grammar:\n{tool.format.definition}")
    return {"description": "\n\n".join(paragraphs), "parameters": CUSTOM_PARAMETERS}


_INPUT_OPENER = re.compile(r'\s*\{\s*"input"\s*:\s*"')
_MAX_OPENER_LENGTH = 64
_STRING_PIECE = re.compile(
    r'(?P<plain>[^"\\]+)|(?P<closer>")|(?P<escape>\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}'
    r'|\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])|\\'
)
_MAX_ESCAPE_LENGTH = len(r"\ud83c\udf0a")


class CustomInputReader:
    """Takes a custom tool's input out of the arguments `{"input": "..."}` as they arrive, wherever they were cut.

    Arguments of any other shape are given as they are, so that the tool can tell the model what is wrong with them.
    """

    def __init__(self) -> None:
        self._state: Literal["opener", "string", "other", "closed"] = "opener"
        self._pending = ""

    def push(self, text: str, last: bool = False) -> str:
        """Return the part of the input that has become certain."""
        text = self._pending + text
        self._pending = ""
        if self._state == "opener":
            opener = _INPUT_OPENER.match(text, endpos=_MAX_OPENER_LENGTH)
            if opener:
                self._state = "string"
                text = text[opener.end() :]
            elif last or len(text) >= _MAX_OPENER_LENGTH:
                self._state = "other"
            else:
                self._pending = text
        if self._state == "string":
            return "".join(self._unescape(text, last))
        return text if self._state == "other" else ""

    def _unescape(self, text: str, last: bool) -> Iterator[str]:
        for piece in _STRING_PIECE.finditer(text):
            if piece["closer"]:
                self._state = "closed"
                return
            if not (piece["plain"] or last) and len(text) - piece.start() < _MAX_ESCAPE_LENGTH:
                self._pending = text[piece.start() :]
                return
            yield replace_surrogates(json.loads(f'"{piece[0]}"')) if piece["escape"] else piece[0]


def custom_input(arguments: Iterable[str]) -> Iterator[str]:
    """Give a custom tool's input in parts, from the parts of its function's arguments."""
    reader = CustomInputReader()
    yield from map(reader.push, arguments)
    yield reader.push("", last=True)
