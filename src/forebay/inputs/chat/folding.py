"""Chooses the rewrites of a chat that its template needs in order to write every message, in order.

A template's source does not show what it drops, so the choice is made by trial. A probe is a copy of the chat with a
numbered tag in place of each text. Rewrites are added until the probe's prompt has every tag, and those that were not
needed are then taken out again. A chat that the template renders whole is left as it is.
"""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache
from typing import Literal

from forebay.inputs.chat import layout as turns
from forebay.inputs.chat import tool_prompts as tools
from forebay.inputs.chat.image_tags import images_to_user
from forebay.inputs.chat.layout import SYSTEM_ROLES, ChatLayout, Rewrite
from forebay.inputs.chat.messages import Message
from forebay.inputs.formats.reasoning import HARMONY_MESSAGES
from forebay.runtime.errors import InvalidRequest

# A tag in the Python repr of a whole part does not count: the model would read its text quoted and escaped.
_TAG = re.compile(r"7305918(?<!'text': 'Text 7305918)(\d+)4620")
_WITNESS = re.compile(r"7305919(\d+)4620")
# Rewrites are tried and applied in this order, which ends with those that change a chat most.
_REWRITES: tuple[Rewrite, ...] = (
    turns.parts_as_text,
    images_to_user,
    tools.shorten_ids,
    tools.name_in_ids,
    tools.null_content,
    tools.remarks_as_thoughts,
    turns.merge_opening_system_messages,
    turns.later_system_messages_as_user,
    turns.unknown_roles_as_user,
    turns.join_parts,
    tools.complete_tools,
    tools.arguments_as_objects,
    tools.one_call_per_turn,
    turns.fill_empty_replies,
    tools.reply_before_user,
    tools.content_before_calls,
    turns.system_messages_as_user,
    tools.content_into_previous_turn,
    turns.add_empty_thoughts,
    tools.arguments_as_strings,
    tools.calls_as_content,
    turns.thoughts_as_content,
    tools.results_as_user,
    turns.merge_repeated_roles,
    turns.open_with_user,
    turns.list_documents,
    tools.list_tools,
    tools.empty_tool_list,
    turns.strings_as_parts,
    turns.as_one_message,
)
_NEVER_TRIED = (
    turns.thoughts_as_content,
    turns.list_documents,
    tools.name_in_ids,
    tools.null_content,
    tools.remarks_as_thoughts,
)
"""The probe cannot show that these are needed. `_required_rewrites` adds them."""


def choose_rewrites(layout: ChatLayout, render: Callable[[ChatLayout], str]) -> frozenset[Rewrite]:
    """If the template fails however the chat is rewritten, rendering the result will raise its own error."""
    probe = _Probe(layout)
    required = _required_rewrites(layout)

    @cache
    def lost(rewrites: frozenset[Rewrite]) -> list[_Tag] | None:
        try:
            prompt = render(probe.with_witnesses(rewritten(probe.layout, rewrites)))
        except Exception:  # A template can make Python raise anything.
            return None
        return probe.lost_from(prompt, thoughts_moved=turns.parts_as_text in rewrites)

    if lost(required) == []:
        return required
    chosen = required
    current = rewritten(probe.layout, chosen)
    for rewrite in _REWRITES:
        if rewrite in chosen or rewrite in _NEVER_TRIED:
            continue
        changed = rewritten(probe.layout, chosen | {rewrite})
        if changed == current:
            continue
        chosen |= {rewrite}
        current = changed
        if lost(chosen) == []:
            # One rewrite can be needed only to make up for another, so removing goes on until nothing more can go.
            while spare := next(
                (each for each in reversed(_REWRITES) if each in chosen - required and lost(chosen - {each}) == []),
                None,
            ):
                chosen -= {spare}
            return chosen
    missing = lost(required)
    if missing and len(missing) < len(probe.tags):  # A template that writes no message at all is meant to.
        field = f"messages[{missing[0].message}]"
        raise InvalidRequest(
            f"The chat template leaves out {field}, and has no other place for it. Use another template.", field
        )
    return required


def rewritten(layout: ChatLayout, rewrites: Collection[Rewrite]) -> ChatLayout:
    for rewrite in _REWRITES:
        if rewrite in rewrites:
            layout = rewrite(layout)
    return layout


def _required_rewrites(layout: ChatLayout) -> frozenset[Rewrite]:
    """The rewrites that the template is known to need, whether or not a text would be lost without them."""
    template = layout.template
    formats = layout.formats
    required = set(formats.call_rewrites)
    if formats.tools.short_ids:
        required.add(tools.shorten_ids)
    if formats.reasoning is HARMONY_MESSAGES and template.reads_thoughts:
        required.add(tools.remarks_as_thoughts)
    if formats.thoughts_in_content:
        required.add(turns.thoughts_as_content)
    if layout.variables.get("documents") and not template.reads_documents:
        required.add(turns.list_documents)
    if layout.tools and not template.tools_variable:
        required.add(tools.list_tools)
    # A template that knows nothing of tools has its model follow our instructions, so the history must follow them too.
    if layout.tools and not formats.writes_calls:
        if not (template.tools_variable and template.reads_tool_calls):
            required.add(tools.calls_as_content)
        if not template.tools_variable:
            required.add(tools.results_as_user)
    return frozenset(required)


_Kind = Literal["text", "thought", "call", "image"]
_KIND_OF_PART: dict[str, _Kind] = {"thinking": "thought", "image": "image"}


@dataclass(frozen=True, slots=True)
class _Tag:
    kind: _Kind
    message: int
    rank: int | None
    """The tag must come after every tag of a lower rank. With None, it may be anywhere."""


class _Probe:
    def __init__(self, layout: ChatLayout) -> None:
        self.tags: list[_Tag] = []
        messages: list[Message] = []
        rank = 0
        for index, message in enumerate(layout.messages):
            # Some templates sort a turn's results by their calls.
            if not (messages and message["role"] == messages[-1]["role"] == "tool"):
                rank += 1
            # Mistral's older templates put the system prompt in the last turn, as their models were trained.
            is_system_prompt = index == 0 and message["role"] in SYSTEM_ROLES
            messages.append(self._tagged(message, index, None if is_system_prompt else rank))
        self.layout = layout.with_messages(messages)
        self._images = [number for number, tag in enumerate(self.tags) if tag.kind == "image"]

    def with_witnesses(self, layout: ChatLayout) -> ChatLayout:
        """Puts a numbered text after each image's part. Placeholders are all alike, so only these show their order."""

        def with_witness(part: dict[str, str]) -> list[dict[str, str]]:
            if part["type"] != "image":
                return [part]
            return [part, {"type": "text", "text": part["image"].replace("7305918", "7305919", 1)}]

        def rewrite(message: Message) -> Message:
            if isinstance(message["content"], str):
                return message
            return message | {"content": [each for part in message["content"] for each in with_witness(part)]}

        return layout.map(rewrite) if self._images else layout

    def lost_from(self, prompt: str, thoughts_moved: bool) -> list[_Tag]:
        """The tags that are missing or out of order. A template may drop thoughts that it got in its own way."""
        places: defaultdict[str, list[int]] = defaultdict(list)
        for match in _TAG.finditer(prompt):
            places[match[1]].append(match.start())
        has_images = self._has_placeholders(prompt, [each for each in self._images if not places[str(each)]])
        lost = []
        rank = 0
        start = 0
        end = 0
        for number, tag in enumerate(self.tags):
            if tag.kind == "thought" and thoughts_moved:
                continue
            if tag.kind == "image":
                lost += [] if has_images else [tag]
                continue
            found = places[str(number)]
            if tag.rank is not None:
                if tag.rank > rank:
                    rank = tag.rank
                    start = end
                found = found[bisect_left(found, start) :]
                end = max([end, *found[:1]])
            if not found:
                lost.append(tag)
        return lost

    def _has_placeholders(self, prompt: str, images: list[int]) -> bool:
        """Whether the template wrote one placeholder for each of these images, in order, and no other.

        The rest of the images are in the prompt as their tags.
        """
        placeholder = self.layout.image_placeholder
        if not (self._images and placeholder):
            return False
        wanted = set(images)
        written = [number for number in map(int, _WITNESS.findall(prompt)) if number in wanted]
        return written == images and prompt.count(placeholder) == len(images)

    def _tagged(self, message: Message, index: int, rank: int | None) -> Message:
        def tag(kind: _Kind) -> str:
            self.tags.append(_Tag(kind, index, rank if kind == "text" else None))
            return f"Text 7305918{len(self.tags) - 1}4620."

        def tagged_text(text: str, kind: _Kind = "text") -> str:
            return tag(kind) if text.strip() else text

        def tagged_part(part: dict[str, str]) -> dict[str, str]:
            key = part["type"]
            return part | {key: tagged_text(part[key], _KIND_OF_PART.get(key, "text"))}

        def tagged_arguments(arguments: object) -> object:
            if isinstance(arguments, dict):
                return arguments | {"probe": tag("call")}
            return tag("call") if isinstance(arguments, str) else [tag("call")]

        content = message["content"]
        tagged = dict(message)
        tagged["content"] = tagged_text(content) if isinstance(content, str) else list(map(tagged_part, content))
        if message.get("refusal"):
            tagged["refusal"] = tagged_text(message["refusal"])
        return tools.map_arguments(tagged, tagged_arguments)
