"""The rules that several APIs share when they translate a chat or its reply."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import msgspec

from forebay.inputs.chat.messages import Message
from forebay.inputs.tools import Tools
from forebay.serving.request import Chat

INVALID_KEY = "INVALID_JSON"
ATTACHMENT_NOTE = "[The tool returned a file, which you cannot see.]"
"""This stands in for a file in a tool's result. An agent would send a refused result again in every later turn."""


def chat_with_prefill(
    messages: list[Message], variables: dict[str, Any], tools: Tools | None, may_call: bool = True
) -> Chat:
    """The model continues a last message of the assistant's, unless that has tool calls. An empty one is left out."""
    is_prefill = bool(messages) and messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls")
    continues = is_prefill and bool(messages[-1]["content"])
    return Chat(
        messages[:-1] if is_prefill and not continues else messages,
        add_generation_prompt=not continues,
        continue_final_message=continues,
        variables=variables,
        tools=tools,
        may_call=may_call,
    )


def arguments_object(texts: Iterable[str]) -> msgspec.Raw | dict[str, str]:
    """Return a tool call's arguments as a JSON object.

    Arguments that are cut off or malformed are given as text under `INVALID_KEY`, so they never pass for whole ones.
    """
    text = "".join(texts)
    with suppress(msgspec.DecodeError, RecursionError):
        compact = msgspec.json.format(text, indent=-1)  # This checks the syntax without building the values.
        if compact.startswith("{"):
            return msgspec.Raw(compact)
    return {INVALID_KEY: text}
