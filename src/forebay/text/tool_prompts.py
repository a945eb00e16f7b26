"""Puts into the messages themselves whatever a template cannot say about tools: their list, calls and results."""

import json
from typing import Any

from forebay.errors import InvalidRequest
from forebay.text.content import as_string
from forebay.text.dialects import TAUGHT, Dialect, short_id
from forebay.text.messages import Message
from forebay.text.sandbox import CompiledTemplate
from forebay.text.tools import Tools

_INSTRUCTIONS = """\
You can call these functions:
<tools>
{functions}
</tools>
To call one, write its name and arguments like this, and end your message. The result will come in the next one.
{example}"""


def adapt(chat: list[Message], tools: Tools | None, template: CompiledTemplate) -> list[Message]:
    """Takes normalized messages, and may change them."""
    if template.dialect.short_ids:
        chat = list(map(_with_short_ids, chat))
    if not tools:
        return chat
    # A template that cannot list tools has its model follow our instructions, so the history must follow them too.
    if not (template.tools_variable and template.reads_tool_calls):
        for index, message in enumerate(chat):
            _write_calls(message, template.dialect, f"messages[{index}].tool_calls")
    if not (template.tools_variable and template.knows_tool_role):
        chat = _results_as_questions(chat)
    if not template.tools_variable and tools.callable:
        _instruct(chat, tools)
    return chat


def _join(*contents: Any) -> str:
    return "\n\n".join(filter(None, map(as_string, contents)))


def _instruct(chat: list[Message], tools: Tools) -> None:
    """No system message is added, since some templates refuse one."""
    instructions = _INSTRUCTIONS.format(
        functions="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools.given),
        example=TAUGHT.write([("function_name", {"parameter": "value"})]),
    )
    first = chat[0]
    texts = first["content"], instructions
    first["content"] = _join(*(texts if first["role"] in ("system", "developer") else reversed(texts)))


def _write_calls(message: Message, dialect: Dialect, field: str) -> None:
    calls = []
    for number, call in enumerate(message.pop("tool_calls", ())):
        match call:
            case {"function": {"name": str(name)} as function}:
                calls.append((name, function.get("arguments") or {}))
            case _:
                raise InvalidRequest(f"{field}[{number}] needs a function with a name.", f"{field}[{number}]")
    if calls:
        message["content"] = _join(message["content"], dialect.write(calls))


def _results_as_questions(chat: list[Message]) -> list[Message]:
    """Results join each other and a question that follows, since some templates insist that roles alternate."""
    turns: list[Message] = []
    texts: list[Any] = []
    for message in chat:
        if message["role"] == "tool":
            texts.append(f"<tool_response>\n{as_string(message['content'])}\n</tool_response>")
            continue
        if texts and message["role"] == "user":
            message["content"] = _join(*texts, message["content"])
        elif texts:
            turns.append({"role": "user", "content": _join(*texts)})
        texts.clear()
        turns.append(message)
    return [*turns, {"role": "user", "content": _join(*texts)}] if texts else turns


def _with_short_ids(message: Message) -> Message:
    def shortened(holder: dict[str, Any], key: str) -> dict[str, Any]:
        return holder | {key: short_id(holder[key])} if isinstance(holder.get(key), str) else holder

    if "tool_calls" in message:
        message["tool_calls"] = [shortened(call, "id") for call in message["tool_calls"]]
    return shortened(message, "tool_call_id")
