"""Anthropic's messages and content blocks, and their translation to a chat's messages.

A conversation that only grows must give a prompt that only grows, or the prefix cache misses on every turn. So nothing
that comes later in a conversation changes how its earlier turns are translated.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby, takewhile
from typing import Any, Literal

from msgspec import Struct

from forebay.api.chats import ATTACHMENT_NOTE
from forebay.inputs.chat.content import join_contents
from forebay.inputs.chat.messages import Message
from forebay.runtime.errors import InvalidRequest

BILLING_HEADER = re.compile(r'x-anthropic-billing-header:[^"\\\n]*\n*')
"""Claude Code opens its system prompt with this line, which differs between conversations or even requests.
The pattern also finds it in JSON that has not been decoded."""


class TextBlock(Struct, tag="text"):
    text: str


class ImageBlock(Struct, tag="image"):
    """An image is refused, unless it is in a tool's result."""


class DocumentSource(Struct):
    type: str
    data: str = ""
    content: str | list[TextBlock | ImageBlock] = ""


class CitationSwitch(Struct):
    enabled: bool | None = None


class DocumentBlock(Struct, tag="document"):
    source: DocumentSource
    title: str | None = None
    context: str | None = None
    citations: CitationSwitch | None = None


class SearchResultBlock(Struct, tag="search_result"):
    source: str
    title: str
    content: list[TextBlock]
    citations: CitationSwitch | None = None


class ToolReferenceBlock(Struct, tag="tool_reference"):
    tool_name: str


class ThinkingBlock(Struct, tag="thinking"):
    thinking: str
    signature: str | None = None


class RedactedThinkingBlock(Struct, tag="redacted_thinking"):
    """Only Anthropic can read this, so it is left out of the prompt."""


class ToolUseBlock(Struct, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]


class ToolResultBlock(Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[TextBlock | ImageBlock | DocumentBlock | SearchResultBlock | ToolReferenceBlock] | None = None
    is_error: bool | None = None


Block = (
    TextBlock
    | ImageBlock
    | DocumentBlock
    | SearchResultBlock
    | ToolReferenceBlock
    | ThinkingBlock
    | RedactedThinkingBlock
    | ToolUseBlock
    | ToolResultBlock
)


class AnthropicMessage(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block]


_Located = tuple[str, Block, str]
"""A block, after its message's role, and before the field by which errors name it."""


def to_chat_messages(system: str | list[TextBlock] | None, messages: list[AnthropicMessage]) -> list[Message]:
    """Neighbouring messages of one side make one turn, as they do for Anthropic."""
    blocks = [("system", block, field) for block, field in _located(system, "system")]
    for index, message in enumerate(messages):
        blocks += [(message.role, *each) for each in _located(message.content, f"messages[{index}].content")]
    opening = list(takewhile(lambda each: each[0] == "system", blocks))
    instructions = join_contents(*(_without_billing_header(_text(block, field)) for _, block, field in opening))
    chat: list[Message] = [{"role": "system", "content": instructions}] if instructions else []
    for is_reply, turn in groupby(blocks[len(opening) :], lambda each: each[0] == "assistant"):
        translate = _assistant_turn if is_reply else _user_turn
        chat += translate(turn)
    return chat


def _without_billing_header(text: str) -> str:
    header = BILLING_HEADER.match(text)
    return text[header.end() :] if header else text


def _located(content: str | Iterable[Block] | None, field: str) -> Iterator[tuple[Block, str]]:
    if isinstance(content, str):
        yield TextBlock(content), field
    else:
        yield from ((block, f"{field}[{index}]") for index, block in enumerate(content or ()))


def _assistant_turn(blocks: Iterable[_Located]) -> list[Message]:
    texts = []
    thoughts = []
    calls = []
    for _, block, field in blocks:
        if isinstance(block, ThinkingBlock):
            thoughts.append(block.thinking)
        elif isinstance(block, ToolUseBlock):
            function = {"name": block.name, "arguments": block.input}
            calls.append({"id": block.id, "type": "function", "function": function})
        elif not isinstance(block, RedactedThinkingBlock):
            texts.append(_text(block, field))
    thought = join_contents(*thoughts) or None
    return [{"role": "assistant", "content": join_contents(*texts), "reasoning_content": thought, "tool_calls": calls}]


def _user_turn(blocks: Iterable[_Located]) -> list[Message]:
    """Return a message for each tool result, and one for each run of the user's other blocks.

    Claude Code adds a system message after every tool result. Moving those to the top would change the prompt's
    beginning on every turn, and many templates refuse them where they are. So each joins the message before it, or the
    next one if it follows the assistant's.
    """
    turn: list[tuple[Message, list[str]]] = []
    leading: list[str] = []
    for role, block, field in blocks:
        if role == "user" and isinstance(block, ToolResultBlock):
            text = _result_text(block, field)
            result = {"role": "tool", "tool_call_id": block.tool_use_id}
            turn.append((result, [f"Error: {text}" if block.is_error else text]))
            continue
        if role == "user" and not (turn and turn[-1][0]["role"] == "user"):
            turn.append(({"role": "user"}, []))
        texts = turn[-1][1] if turn else leading
        texts.append(_text(block, field))
    turn = turn or [({"role": "user"}, [])]
    _, first_texts = turn[0]
    first_texts[:0] = leading
    return [message | {"content": join_contents(*texts)} for message, texts in turn]


def _result_text(result: ToolResultBlock, field: str) -> str:
    blocks = _located(result.content, f"{field}.content")
    return join_contents(*(ATTACHMENT_NOTE if _is_attachment(block) else _text(block, at) for block, at in blocks))


def _is_attachment(block: Block) -> bool:
    if isinstance(block, DocumentBlock):
        return block.source.type not in ("text", "content")
    return isinstance(block, ImageBlock)


def _joined_text(content: str | Iterable[Block] | None, field: str) -> str:
    return join_contents(*(_text(*each) for each in _located(content, field)))


def _text(block: Block, field: str) -> str:
    """Return what the model reads of a block."""
    match block:
        case TextBlock(text):
            return text
        case ToolReferenceBlock(name):
            return f"The tool {name} is available."
        case ImageBlock():
            raise InvalidRequest(f"{field} is an image, and Forebay reads only text. Leave it out.", field)
        case DocumentBlock(citations=CitationSwitch(True)) | SearchResultBlock(citations=CitationSwitch(True)):
            raise InvalidRequest(f"Forebay does not implement citations. Turn them off in {field}.", field)
        case DocumentBlock(source) if not _is_attachment(block):
            body = source.data or _joined_text(source.content, f"{field}.source.content")
            return join_contents(block.title or "", block.context or "", body)
        case DocumentBlock():
            raise InvalidRequest(
                f'{field} is a PDF, a URL or a file, and Forebay reads only text. Send a source of type "text".', field
            )
        case SearchResultBlock():
            return join_contents(block.title, block.source, _joined_text(block.content, f"{field}.content"))
    role = "user" if isinstance(block, ToolResultBlock) else "assistant"
    raise InvalidRequest(f"{field} is a {block.__struct_config__.tag} block. Move it to the {role}'s message.", field)
