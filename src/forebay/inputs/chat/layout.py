"""A chat on its way to a template, and the rewrites of its turns for templates that have no place for some of them.

A rewrite returns a new layout and changes nothing in the one that it is given. What it does depends on the roles and on
which texts are empty, never on what they say, so `folding.py` can try it on a copy with other texts.
"""

import json
from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from itertools import groupby, takewhile
from typing import Any, Self

from forebay.inputs.chat.content import WRITTEN_TYPES, as_parts, as_string, join_contents
from forebay.inputs.chat.messages import Message, thought_of, with_thought, without_thought
from forebay.inputs.chat.sandbox import CompiledTemplate
from forebay.inputs.formats.description import ReasoningFormat, ToolCallFormat

SYSTEM_ROLES = "system", "developer"
BLANK = " "
"""A reply that says nothing. Some templates refuse an empty one."""
_PLAIN_ROLES = (*SYSTEM_ROLES, "user", "assistant")


@dataclass(frozen=True, kw_only=True)
class TemplateFormats:
    """How a template's model writes its replies, and what the template needs in order to write earlier ones."""

    reasoning: ReasoningFormat
    tools: ToolCallFormat
    writes_calls: bool = False
    """Whether the template itself writes calls, in a known format."""
    call_rewrites: frozenset["Rewrite"] = frozenset()
    thoughts_in_content: bool = False
    """Whether the template finds a thought only in a message's content."""


@dataclass(frozen=True, kw_only=True)
class ChatLayout:
    template: CompiledTemplate
    formats: TemplateFormats
    messages: list[Message]
    """The messages, after `messages.normalize`."""
    variables: dict[str, Any]
    tools: list[dict[str, Any]] | None
    may_call: bool
    image_placeholder: str | None = None
    """What the template writes for an image's part, if the model takes images."""
    null_content: bool = False
    """Whether the template gets None for the empty content of a message with calls."""

    @property
    def is_plain(self) -> bool:
        """Whether the chat has only the usual roles, each with a string, and no tools or variables."""
        if self.variables or self.tools:
            return False
        return all(
            len(message) == 2 and message["role"] in _PLAIN_ROLES and isinstance(message["content"], str)
            for message in self.messages
        )

    def with_messages(self, messages: list[Message]) -> Self:
        return replace(self, messages=messages)

    def map(self, change: Callable[[Message], Message]) -> Self:
        return self.with_messages(list(map(change, self.messages)))


Rewrite = Callable[[ChatLayout], ChatLayout]


def add_instructions(layout: ChatLayout, instructions: str) -> ChatLayout:
    """The text joins the first message. No system message is added, since some templates refuse one."""
    first, *rest = layout.messages
    if first["role"] == "assistant":  # The text must not read as the model's own, or be dropped with its thought.
        return layout.with_messages([{"role": "user", "content": instructions}, *layout.messages])
    texts = (first["content"], instructions) if first["role"] in SYSTEM_ROLES else (instructions, first["content"])
    return layout.with_messages([first | {"content": join_contents(*texts)}, *rest])


def enclose(tag: str, text: str) -> str:
    """Puts a client's text between tags. A closing tag in it gets a backslash, which keeps JSON's meaning."""
    inner = text.replace(f"/{tag}>", f"\\/{tag}>")
    return f"<{tag}>\n{inner}\n</{tag}>"


def list_documents(layout: ChatLayout) -> ChatLayout:
    documents = json.dumps(layout.variables["documents"], ensure_ascii=False)
    return add_instructions(layout, enclose("documents", documents))


def parts_as_text(layout: ChatLayout) -> ChatLayout:
    """Refusals become text. So do thinking parts, unless the template has its own way with an assistant's thoughts."""
    takes_thoughts = bool(layout.formats.reasoning.opener) or layout.template.reads_thoughts

    def rewrite(message: Message) -> Message:
        message = dict(message)
        if message.get("refusal"):
            parts = as_parts(message["content"]) if message["content"] else []
            message["content"] = [*parts, {"type": "text", "text": message.pop("refusal")}]
        if isinstance(message["content"], str):
            return message
        parts = message["content"]
        thoughts = [part["thinking"] for part in parts if part["type"] == "thinking"]
        if thoughts and takes_thoughts and message["role"] == "assistant":
            message = with_thought(message, thought_of(message) or "\n".join(thoughts))
            parts = [part for part in parts if part["type"] != "thinking"]
        texts = [
            part if part["type"] in WRITTEN_TYPES else {"type": "text", "text": part[part["type"]]} for part in parts
        ]
        return message | {"content": texts or ""}

    return layout.map(rewrite)


def thoughts_as_content(layout: ChatLayout) -> ChatLayout:
    """Puts a thought back where the model wrote it. The template then keeps or drops it as it does any other."""

    def rewrite(message: Message) -> Message:
        thought = thought_of(message)
        if not thought or message["role"] != "assistant":
            return message
        block = layout.formats.reasoning.opener + thought + layout.formats.reasoning.closer
        return without_thought(message) | {"content": block + as_string(message["content"])}

    return layout.map(rewrite)


def add_empty_thoughts(layout: ChatLayout) -> ChatLayout:
    """Gives every assistant message a reasoning field, which some templates demand."""
    return layout.map(
        lambda message: with_thought(message, thought_of(message) or "") if message["role"] == "assistant" else message
    )


def fill_empty_replies(layout: ChatLayout) -> ChatLayout:
    def rewrite(message: Message) -> Message:
        is_empty = message["role"] == "assistant" and not message["content"] and "tool_calls" not in message
        return message | {"content": BLANK} if is_empty else message

    return layout.map(rewrite)


def join_parts(layout: ChatLayout) -> ChatLayout:
    return layout.map(lambda message: message | {"content": as_string(message["content"])})


def strings_as_parts(layout: ChatLayout) -> ChatLayout:
    """Wraps each string in a list, for templates that count parts and would otherwise count characters."""
    return layout.map(lambda message: message | {"content": as_parts(message["content"])})


def merge_opening_system_messages(layout: ChatLayout) -> ChatLayout:
    opening = _opening_system_messages(layout)
    return layout.with_messages([_merge(opening), *layout.messages[len(opening) :]]) if opening else layout


def later_system_messages_as_user(layout: ChatLayout) -> ChatLayout:
    opening = _opening_system_messages(layout)
    return layout.with_messages([*opening, *as_user(layout.messages[len(opening) :], SYSTEM_ROLES)])


def system_messages_as_user(layout: ChatLayout) -> ChatLayout:
    return layout.with_messages(as_user(layout.messages, SYSTEM_ROLES))


def unknown_roles_as_user(layout: ChatLayout) -> ChatLayout:
    unknown = {message["role"] for message in layout.messages} - {*_PLAIN_ROLES, "tool"}
    return layout.with_messages(as_user(layout.messages, unknown))


def merge_repeated_roles(layout: ChatLayout) -> ChatLayout:
    """Merges neighbours of one role, for templates that need roles to alternate. Tool results stay apart."""
    messages: list[Message] = []
    for role, group in groupby(layout.messages, lambda message: message["role"]):
        run = list(group)
        messages += run if role == "tool" else [_merge(run)]
    return layout.with_messages(messages)


def open_with_user(layout: ChatLayout) -> ChatLayout:
    """Adds an empty user turn, for templates that need one before the assistant's first."""
    opening = _opening_system_messages(layout)
    rest = layout.messages[len(opening) :]
    if rest and rest[0]["role"] == "user":
        return layout
    return layout.with_messages([*opening, {"role": "user", "content": ""}, *rest])


def as_one_message(layout: ChatLayout) -> ChatLayout:
    """Turns the chat into a transcript, for templates that read only one message."""
    if len(layout.messages) == 1:
        return layout.map(lambda message: message | {"role": "user"})
    transcript = join_contents(*(f"{each['role']}: {as_string(each['content'])}" for each in layout.messages))
    return layout.with_messages([{"role": "user", "content": transcript}])


def as_user(messages: list[Message], roles: Container[str]) -> list[Message]:
    """Messages with these roles become the user's, and join any of the user's that are next to them."""
    result: list[Message] = []
    for _, group in groupby(messages, lambda message: message["role"] == "user" or message["role"] in roles):
        run = list(group)
        if any(message["role"] in roles for message in run):
            users = [message for message in run if message["role"] == "user"]
            fields = users[0] if users else {"role": "user"}
            run = [fields | {"content": join_contents(*(message["content"] for message in run))}]
        result += run
    return result


def _opening_system_messages(layout: ChatLayout) -> list[Message]:
    return list(takewhile(lambda message: message["role"] in SYSTEM_ROLES, layout.messages))


def _merge(messages: list[Message]) -> Message:
    if len(messages) == 1:
        return messages[0]
    merged = {key: value for message in messages for key, value in message.items()}
    merged["role"] = messages[0]["role"]
    merged["content"] = join_contents(*(message["content"] for message in messages))
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    if calls:
        merged["tool_calls"] = calls
    thought = join_contents(*(thought_of(message) or "" for message in messages))
    return with_thought(merged, thought) if thought else merged
