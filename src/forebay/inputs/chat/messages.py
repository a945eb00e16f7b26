"""Puts OpenAI-style messages into the form that chat templates expect. The caller's messages are never changed."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

from msgspec import Struct

from forebay.inputs.chat.image_parts import ImageSource, image_part
from forebay.inputs.images import Image
from forebay.runtime.errors import InvalidRequest

T = TypeVar("T")
Message = dict[str, Any]
THOUGHT_FIELDS = "reasoning_content", "thinking", "reasoning"
_MEDIA_KEYS = "image", "image_url", "video", "video_url", "audio", "audio_url"
"""Qwen's templates write a placeholder for any part that has such a key, whatever its type."""
_TEXT_TYPES = "text", "input_text", "output_text", "reasoning_text", "summary_text"


class Part(Struct):
    """The known fields of a part of a message's content. Any others reach the template too."""

    type: str
    text: str | None = None
    refusal: str | None = None
    thinking: str | list[dict[str, Any]] | None = None
    image_url: str | dict[str, Any] | None = None


class Turn(Struct):
    """The known fields of a message. Any others reach the template too."""

    role: str
    content: str | list[Part] | None = None
    name: str | None = None
    refusal: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


def as_messages(given: list[Message]) -> list[Message]:
    """Takes messages that fit `Turn`, and checks their parts."""
    return [
        message | {"content": read_parts(message["content"], f"messages[{index}].content")}
        if isinstance(message.get("content"), list)
        else message
        for index, message in enumerate(given)
    ]


def read_parts(parts: list[dict[str, Any]], field: str) -> list[dict[str, Any]]:
    """Copies whose type is "text", "refusal" or "thinking", each with a string in the field of that name.

    An image, in any of the forms that clients send, becomes an `image_part`.
    """
    return [_read_part(part, f"{field}[{place}]") for place, part in enumerate(parts)]


def _read_part(given: dict[str, Any], field: str) -> dict[str, Any]:
    part = {key: value for key, value in given.items() if value is not None}
    without_media = {key: value for key, value in part.items() if key not in _MEDIA_KEYS}
    match part:
        case {"type": kind, "text": str()} if kind in _TEXT_TYPES:
            return without_media | {"type": "text"}
        case {"type": "refusal", "refusal": str()} | {"type": "thinking", "thinking": str()}:
            return without_media
        case {"type": "thinking", "thinking": list(chunks)}:  # Mistral's clients send a list of text parts.
            texts = [chunk.get("text") if isinstance(chunk, dict) else None for chunk in chunks]
            if all(isinstance(text, str) for text in texts):
                return without_media | {"thinking": "".join(filter(None, texts))}
        case {"type": "image_url" | "input_image", "image_url": {"url": str(url)} as image}:
            return image_part(ImageSource(url), field, image.get("detail"))
        case (
            {"type": "image_url" | "input_image", "image_url": str(url)}
            | {"type": "image", "image": str(url)}
            | {"type": "image", "url": str(url)}
        ):
            return image_part(ImageSource(url), field, part.get("detail"))
        case {"type": "image", "image": ImageSource() | Image() as image}:  # No JSON can hold one of these.
            return image_part(image, part.get("field", field), part.get("detail"))
        case {"type": "image_url" | "input_image" | "image"}:
            raise InvalidRequest(
                f"{field} has no image_url, and Forebay stores no files. Give a data URL there.", field
            )
    raise InvalidRequest(f'{field} is neither text nor an image. Send parts as {{"type": "text", "text": ...}}.', field)


def normalize(messages: list[Message], keep_developer_role: bool) -> list[Message]:
    """Copies in which every key has a value and `content` is always there."""
    return [_normalize(message, keep_developer_role) for message in messages]


def thought_of(message: Message) -> str | None:
    thoughts = [message[key] for key in THOUGHT_FIELDS if isinstance(message.get(key), str)]
    return next(filter(None, thoughts), "") if thoughts else None


def with_thought(message: Message, thought: str) -> Message:
    """Templates differ in which field they read."""
    return {"thinking": thought} | message | dict.fromkeys(THOUGHT_FIELDS, thought)


def without_thought(message: Message) -> Message:
    return {key: value for key, value in message.items() if key not in THOUGHT_FIELDS}


def is_named_call(call: dict[str, Any]) -> bool:
    return isinstance(call.get("function"), dict) and isinstance(call["function"].get("name"), str)


def replace_surrogates(text: str) -> str:
    """Replaces each lone surrogate, which no tokenizer accepts, with U+FFFD."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def map_strings(value: T, change: Callable[[str], str]) -> T:
    """A copy of JSON-like data, nested to any depth, in which every string and key has been changed."""
    root = [value]
    pending: list[Any] = [root]
    while pending:
        holder = pending.pop()
        for place in holder if isinstance(holder, dict) else range(len(holder)):
            item = holder[place]
            if isinstance(item, str):
                holder[place] = change(item)
            elif isinstance(item, list | tuple):
                holder[place] = list(item)
                pending.append(holder[place])
            elif isinstance(item, dict):
                holder[place] = {change(key) if isinstance(key, str) else key: each for key, each in item.items()}
                pending.append(holder[place])
    return root[0]


def _normalize(original: Message, keep_developer_role: bool) -> Message:
    # Templates test whether a key is present, not whether it holds anything.
    message = {"role": original["role"], "content": ""}
    message |= {key: value for key, value in original.items() if value is not None}
    if message["role"] == "developer" and not keep_developer_role:
        message["role"] = "system"
    if message.get("tool_calls"):
        message["tool_calls"] = list(map(_normalize_call, message["tool_calls"]))
    elif isinstance(message.get("function_call"), dict):
        message["tool_calls"] = [_normalize_call({"type": "function", "function": message.pop("function_call")})]
    else:
        message.pop("tool_calls", None)
    thought = thought_of(message)
    return message if thought is None else with_thought(message, thought)


def _normalize_call(call: dict[str, Any]) -> dict[str, Any]:
    match call:
        case {"function": dict(function)}:
            pass
        case {"custom": {"name": name, "input": text}}:
            function = {"name": name, "arguments": {"input": text}}
        case {"name": name}:
            function = {"name": name, "arguments": call.get("arguments")}
        case _:
            return call
    # Some templates print the whole function, so it must be as the model wrote it. The openai client sends the
    # arguments before the name, and its helpers add `parsed_arguments`.
    written = {"name": function.get("name"), "arguments": _parse_arguments(function.get("arguments"))}
    return call | {"function": written}


def _parse_arguments(arguments: object) -> object:
    """Arguments that were cut off or are not JSON stay a string, so that the model sees what it wrote."""
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments.strip() or "{}")
        except (ValueError, RecursionError):
            return arguments
    return {} if arguments is None else arguments
