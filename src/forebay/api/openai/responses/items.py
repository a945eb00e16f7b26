"""The items of a request's input, and the chat's messages that they amount to."""

from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from forebay.api.chats import ATTACHMENT_NOTE
from forebay.api.openai.fields import convert
from forebay.api.openai.responses.tools import function_name
from forebay.api.transport.routes import Json
from forebay.inputs.chat.content import as_parts, as_string
from forebay.inputs.chat.image_parts import is_image
from forebay.inputs.chat.messages import Message, Part, Turn, read_parts
from forebay.runtime.errors import InvalidRequest
from forebay.serving.image_loader import TEXT_ONLY_NOTE

_PROTOCOL_FIELDS = {"id", "status", "annotations", "logprobs", "phase"}
"""These fields of items and parts say nothing to a template."""
_HOSTED_CALLS = "web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call"
"""A conversation that began on another server may record these. They are left out, as their tools are."""


class Item(Struct):
    """The known fields of an item. A message's other fields reach the template too."""

    type: str | None = None
    id: str | None = None
    role: str | None = None
    content: str | list[Part] | None = None
    summary: list[Part] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | None = None
    input: str | None = None
    output: str | list[Part] | None = None


def is_reference(item: Json) -> bool:
    """Whether the item only names a stored one. A reference may leave its type out."""
    return item.get("type") == "item_reference" or (item.get("type") is None and item.keys() - {"type"} == {"id"})


def without_attachments(item: Json, takes_images: bool) -> Json:
    """Put a note in place of whatever the model cannot see of a tool's output, so that the store need not keep it."""

    def visible(part: Json) -> Json:
        if part["type"] == "input_file" or (part["type"] == "input_image" and not part.get("image_url")):
            return {"type": "text", "text": ATTACHMENT_NOTE}
        if part["type"] == "input_image" and not takes_images:
            return {"type": "text", "text": TEXT_ONLY_NOTE}
        return part

    return item | {"output": list(map(visible, item["output"]))} if isinstance(item.get("output"), list) else item


def to_messages(items: Iterable[tuple[str, Json]]) -> list[Message]:
    """Take items that fit `Item` and are no references, each after the name of its field."""
    turns: list[Message] = []
    for field, item in items:
        _add_item(turns, item, field)
    return turns


def _add_item(turns: list[Message], item: Json, field: str) -> None:
    """Reasoning, a message and calls are separate items, but one turn of the assistant's."""

    def required(name: str) -> Any:
        value = item.get(name)
        if value is None:
            raise InvalidRequest(f"{field}.{name} is missing. Add it.", f"{field}.{name}")
        return _as_content(value, f"{field}.{name}")

    match kind := item.get("type") or "message":
        case "message":
            message = _for_template(item) | {"role": required("role"), "content": required("content")}
            message.pop("type", None)
            convert(message, Turn, field)
            _add_message(turns, message)
        case "reasoning":
            source = "content" if item.get("content") else "summary"
            text = required(source) if item.get(source) else ""
            if isinstance(text, list) and any(map(is_image, text)):
                raise InvalidRequest(f"{field}.{source} has an image. Move it to a message.", f"{field}.{source}")
            if text:
                thought = text if isinstance(text, str) else "\n".join(part[part["type"]] for part in text)
                _assistant_turn(turns, "reasoning", "content", "tool_calls")["reasoning"] = thought
        case "function_call" | "custom_tool_call":
            function = {
                "name": function_name(required("name"), item.get("namespace")),
                "arguments": required("arguments") if kind == "function_call" else {"input": required("input")},
            }
            call = {"id": required("call_id"), "type": "function", "function": function}
            _assistant_turn(turns).setdefault("tool_calls", []).append(call)
        case "function_call_output" | "custom_tool_call_output":
            turns.append({"role": "tool", "content": required("output"), "tool_call_id": required("call_id")})
        case _ if kind not in _HOSTED_CALLS:
            raise InvalidRequest(
                f"Forebay does not implement items of type {kind[:64]}. "
                "Send messages, reasoning, calls of functions or custom tools, and their outputs.",
                f"{field}.type",
            )


def _add_message(turns: list[Message], message: Message) -> None:
    if message["role"] != "assistant":
        turns.append(message)
    elif turns and turns[-1].get("tool_calls") and turns[-1].get("content"):
        # Templates need a call's output to follow the call's own turn, so more text must not begin another.
        turns[-1]["content"] = as_parts(turns[-1]["content"])
        turns[-1]["content"] += as_parts(message["content"])
    else:
        _assistant_turn(turns, *(message.keys() - {"role"})).update(message)


def _assistant_turn(turns: list[Message], *empty_fields: str) -> Message:
    """Return the last turn if it is the assistant's and has none of these fields, or else a new one."""
    if not turns or turns[-1]["role"] != "assistant" or any(turns[-1].get(name) for name in empty_fields):
        turns.append({"role": "assistant"})
    return turns[-1]


def _as_content(given: str | list[Json], field: str) -> str | list[Json]:
    """Parts that hold nothing but text are joined."""
    if isinstance(given, str):
        return given
    parts = list(map(_for_template, read_parts(given, field)))
    return as_string(parts) if all(part.keys() == {"type", "text"} for part in parts) else parts


def _for_template(fields: Json) -> Json:
    return {key: value for key, value in fields.items() if value is not None and key not in _PROTOCOL_FIELDS}
