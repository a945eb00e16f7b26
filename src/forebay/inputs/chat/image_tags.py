"""Takes a chat's images through its template, and finds where each one ends up in the prompt.

The template never sees a picture. An image's part holds a tag instead, which no client can guess. A template that knows
images writes its placeholder for such a part. Wherever parts are joined into a string, the tag stands in the text.
"""

import re
import secrets
from typing import NamedTuple

from forebay.inputs.chat.content import as_parts
from forebay.inputs.chat.image_parts import Part, image_parts, is_image
from forebay.inputs.chat.layout import ChatLayout
from forebay.inputs.chat.messages import Message
from forebay.inputs.images import ImageProcessor
from forebay.runtime.errors import InvalidRequest

MOVED_NOTE = "[Image attached to the user's message]"
"""This text takes the place of an image that has been moved."""
_TAG = r"8416027(?P<secret>\d{20})(?P<index>\d+)x"  # Digits survive JSON, repr and changes of case.


class PlacedImages(NamedTuple):
    prompt: str
    order: list[int]
    """The index of each image in the prompt, from first to last. A template may write one twice."""
    position: int
    """The character in this prompt that corresponds to the position that was given."""


class TaggedChat:
    """A chat's `messages`, with a tag in place of each image."""

    def __init__(self, messages: list[Message]) -> None:
        self._secret = f"{secrets.randbits(64):020}"
        self._count = 0
        self.messages = [
            message | {"content": list(map(self._tagged, message["content"]))}
            if isinstance(message.get("content"), list)
            else message
            for message in messages
        ]

    def place(self, prompt: str, processor: ImageProcessor, texts: list[str], position: int) -> PlacedImages:
        """Writes each image's text into the rendered prompt, and follows a `position` through that."""
        pattern = f"{_TAG}|{re.escape(processor.placeholder)}"
        matches = [match for match in re.finditer(pattern, prompt) if match["secret"] in (None, self._secret)]
        tagged = {int(match["index"]) for match in matches if match["index"]}
        # `folding.py` has made sure that the template writes these in order.
        by_template = [index for index in range(self._count) if index not in tagged]
        placeholders = sum(not match["index"] for match in matches)
        if placeholders != len(by_template):
            raise InvalidRequest(
                f"The chat template wrote {placeholders} image placeholders for {len(by_template)} images. "
                "Put the images in the user's messages, or use another template.",
                "messages",
            )
        remaining = iter(by_template)
        pieces = []
        order = []
        start = 0
        shift = 0
        for match in matches:
            index = int(match["index"]) if match["index"] else next(remaining)
            text = texts[index]
            if match["index"]:
                text = processor.marker.replace(processor.placeholder, text)
            pieces += [prompt[start : match.start()], text]
            order.append(index)
            start = match.end()
            if start <= position:
                shift += len(text) - len(match[0])
            elif match.start() < position:
                position = match.start()
        return PlacedImages("".join([*pieces, prompt[start:]]), order, position + shift)

    def _tagged(self, part: Part) -> Part:
        if not is_image(part):
            return part
        self._count += 1
        return {"type": "image", "image": f"8416027{self._secret}{self._count - 1}x"}


def images_to_user(layout: ChatLayout) -> ChatLayout:
    """Moves the images of every other role to the user's next turn, in order. That turn is added if need be."""
    messages: list[Message] = []
    moved: list[Part] = []
    for message in layout.messages:
        images = image_parts([message])
        if moved and message["role"] == "user":
            message = message | {"content": [*moved, *as_parts(message["content"])]}
            moved = []
        elif moved and message["role"] == "assistant":
            messages.append({"role": "user", "content": moved})
            moved = []
        if images and message["role"] != "user":
            moved += images
            note = {"type": "text", "text": MOVED_NOTE}
            message = message | {"content": [note if is_image(part) else part for part in message["content"]]}
        messages.append(message)
    if moved:  # A final reply may be one to continue, so it stays last.
        place = len(messages) - (messages[-1]["role"] == "assistant")
        messages.insert(place, {"role": "user", "content": moved})
    return layout.with_messages(messages)
