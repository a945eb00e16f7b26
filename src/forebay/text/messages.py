"""Puts OpenAI-style messages into the form that chat templates expect. The caller's messages are never changed."""

import json
from typing import Any

import msgspec
from msgspec import Struct

from forebay.errors import InvalidRequest

Message = dict[str, Any]


class Part(Struct):
    type: str
    text: str | None = None


class Turn(Struct, omit_defaults=True):
    """A message as a caller gives it."""

    role: str
    content: str | list[Part] | None = None
    name: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


def as_messages(messages: list[Turn]) -> list[Message]:
    for index, message in enumerate(messages):
        for place, part in enumerate(message.content if isinstance(message.content, list) else ()):
            if part.type != "text" or part.text is None:
                field = f"messages[{index}].content[{place}]"
                raise InvalidRequest(f'{field} is not text. Send parts as {{"type": "text", "text": ...}}.', field)
    plain: list[Message] = msgspec.to_builtins(messages)
    return plain


def normalize(messages: list[Message], keep_developer_role: bool) -> list[Message]:
    """Copies in which every key has a value and `content` is always there."""
    return [_normalize(message, index, keep_developer_role) for index, message in enumerate(messages)]


def _normalize(original: Message, index: int, keep_developer_role: bool) -> Message:
    # Templates test whether a key is present, not whether it holds anything.
    message = {key: value for key, value in original.items() if value is not None or key == "content"}
    if message.get("content") is None:
        message["content"] = ""
    if message["role"] == "developer" and not keep_developer_role:
        message["role"] = "system"
    if message.get("tool_calls"):
        message["tool_calls"] = [
            _parse_arguments(call, f"messages[{index}].tool_calls[{number}].function.arguments")
            for number, call in enumerate(message["tool_calls"])
        ]
    else:
        message.pop("tool_calls", None)
    for key in ("reasoning_content", "thinking", "reasoning"):
        if key in message:
            return {"thinking": message[key]} | message | {"reasoning_content": message[key]}
    return message


def _parse_arguments(call: Any, field: str) -> Any:
    match call:
        case {"function": {"arguments": str(arguments)} as function}:
            try:
                return {**call, "function": {**function, "arguments": json.loads(arguments.strip() or "{}")}}
            except (ValueError, RecursionError) as error:
                raise InvalidRequest(f"{field} must hold JSON: {error}.", field) from error
    return call
