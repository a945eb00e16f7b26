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
from forebay.inputs.chat.content import as_parts, as_string, join_contents
from forebay.inputs.chat.image_parts import ImageSource, Part, image_part, is_image
from forebay.inputs.chat.messages import Message
from forebay.runtime.errors import InvalidRequest

BILLING_HEADER = re.compile(r'x-anthropic-billing-header:[^"\\\n]*\n*')
"""Claude Code opens its system prompt with this line, which differs between conversations or even requests.
The pattern also finds it in JSON that has not been decoded."""


class TextBlock(Struct, tag="text"):
    text: str


class ImageBlockSource(Struct):
    """The file's own bytes tell its format, so `media_type` is not read."""

    type: str
    data: str = ""
    url: str = ""


class ImageBlock(Struct, tag="image"):
    source: ImageBlockSource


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
_Piece = str | Part
"""The model reads a block as texts and images."""


def to_chat_messages(system: str | list[TextBlock] | None, messages: list[AnthropicMessage]) -> list[Message]:
    """Neighbouring messages of one side make one turn, as they do for Anthropic."""
    blocks = [("system", block, field) for block, field in _located(system, "system")]
    for index, message in enumerate(messages):
        blocks += [(message.role, *each) for each in _located(message.content, f"messages[{index}].content")]
    opening = list(takewhile(lambda each: each[0] == "system", blocks))
    instructions = _content(
        _without_billing_header(piece) if isinstance(piece, str) else piece
        for _, block, field in opening
        for piece in _pieces(block, field)
    )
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
    pieces: list[_Piece] = []
    thoughts = []
    calls = []
    for _, block, field in blocks:
        if isinstance(block, ThinkingBlock):
            thoughts.append(block.thinking)
        elif isinstance(block, ToolUseBlock):
            function = {"name": block.name, "arguments": block.input}
            calls.append({"id": block.id, "type": "function", "function": function})
        elif not isinstance(block, RedactedThinkingBlock):
            pieces += _pieces(block, field)
    thought = join_contents(*thoughts) or None
    return [{"role": "assistant", "content": _content(pieces), "reasoning_content": thought, "tool_calls": calls}]


def _user_turn(blocks: Iterable[_Located]) -> list[Message]:
    """Return a message for each tool result, and one for each run of the user's other blocks.

    Claude Code adds a system message after every tool result. Moving those to the top would change the prompt's
    beginning on every turn, and many templates refuse them where they are. So each joins the message before it, or the
    next one if it follows the assistant's.
    """
    turn: list[tuple[Message, list[_Piece]]] = []
    leading: list[_Piece] = []
    for role, block, field in blocks:
        if role == "user" and isinstance(block, ToolResultBlock):
            turn.append(({"role": "tool", "tool_call_id": block.tool_use_id}, _result_pieces(block, field)))
            continue
        if role == "user" and not (turn and turn[-1][0]["role"] == "user"):
            turn.append(({"role": "user"}, []))
        pieces = turn[-1][1] if turn else leading
        pieces += _pieces(block, field)
    turn = turn or [({"role": "user"}, [])]
    _, first_pieces = turn[0]
    first_pieces[:0] = leading
    return [message | {"content": _content(pieces)} for message, pieces in turn]


def _content(pieces: Iterable[_Piece]) -> str | list[Part]:
    """Join neighbouring texts. The content is one string unless it has an image."""
    parts: list[Part] = []
    for piece_type, run in groupby(filter(None, pieces), type):
        alike: list[Any] = list(run)
        parts += as_parts(join_contents(*alike)) if piece_type is str else alike
    return parts if any(map(is_image, parts)) else as_string(parts)


def _result_pieces(result: ToolResultBlock, field: str) -> list[_Piece]:
    pieces: list[_Piece] = []
    for block, at in _located(result.content, f"{field}.content"):
        pieces += [ATTACHMENT_NOTE] if _is_unreadable(block) else filter(None, _pieces(block, at))
    if result.is_error:
        first_text = pieces.pop(0) if pieces and isinstance(pieces[0], str) else ""
        pieces.insert(0, f"Error: {first_text}")
    return pieces


def _is_unreadable(block: Block) -> bool:
    """Whether the block is a PDF, or a file that only Anthropic's servers have."""
    if isinstance(block, DocumentBlock):
        return block.source.type not in ("text", "content")
    return isinstance(block, ImageBlock) and block.source.type not in ("base64", "url")


def _inner_pieces(content: str | Iterable[Block], field: str) -> list[_Piece]:
    return [piece for each in _located(content, field) for piece in _pieces(*each)]


def _pieces(block: Block, field: str) -> list[_Piece]:
    """Return what the model reads of a block."""
    match block:
        case TextBlock(text):
            return [text]
        case ToolReferenceBlock(name):
            return [f"The tool {name} is available."]
        case ImageBlock(image) if not _is_unreadable(block):
            return [image_part(ImageSource(image.url if image.type == "url" else image.data), field)]
        case ImageBlock():
            raise InvalidRequest(f'Forebay stores no files. Give {field} a source of type "base64".', field)
        case DocumentBlock(citations=CitationSwitch(True)) | SearchResultBlock(citations=CitationSwitch(True)):
            raise InvalidRequest(f"Forebay does not implement citations. Turn them off in {field}.", field)
        case DocumentBlock(source) if not _is_unreadable(block):
            body = _inner_pieces(source.data or source.content, f"{field}.source.content")
            return [block.title or "", block.context or "", *body]
        case DocumentBlock():
            raise InvalidRequest(
                f'{field} is a PDF, a URL or a file, which Forebay does not read. Send a source of type "text".', field
            )
        case SearchResultBlock():
            return [block.title, block.source, *_inner_pieces(block.content, f"{field}.content")]
    role = "user" if isinstance(block, ToolResultBlock) else "assistant"
    raise InvalidRequest(f"{field} is a {block.__struct_config__.tag} block. Move it to the {role}'s message.", field)
