"""The images that a Python caller gives, as an argument or inside messages."""

import re
from collections.abc import Mapping
from typing import Any

from forebay.inputs.chat.image_parts import ImageSource, Part, image_part
from forebay.inputs.chat.messages import Message
from forebay.inputs.images import Image
from forebay.inputs.images.local import read_image

_URL = re.compile(r"data:|https?://", re.IGNORECASE)
_OBJECT_TYPES = "image", "image_pil"
"""transformers' and vLLM's parts of these types hold a picture under a key of the same name."""
_MAX_DEPTH = 4
"""A part is at most this deep: in a content, in a message, in a chat, in a list of chats."""


def read_images(given: Any) -> list[Part]:
    """Read the argument `images`, which is one image or a list. Here a string that is not a URL is a path."""
    each = [] if given is None else given if isinstance(given, list | tuple) else [given]
    parts = []
    for index, image in enumerate(each):
        field = f"images[{index}]"
        is_url = isinstance(image, str) and _URL.match(image)
        parts.append(image_part(ImageSource(image) if is_url else read_image(image, field), field))
    return parts


class ImagesInMessages:
    """Keeps the image objects in messages aside while the rest is copied into plain types.

    A string in a message is never taken for a path, so a program may pass on messages that it does not trust.
    """

    def __init__(self) -> None:
        self._objects: list[object] = []

    def take_out(self, value: Any, depth: int = 0) -> Any:
        """Return a copy of any nesting of messages, with a number in place of each image object."""
        if depth > _MAX_DEPTH:
            return value
        if isinstance(value, list | tuple):
            return [self.take_out(item, depth + 1) for item in value]
        if not isinstance(value, Mapping):
            return value
        kind = value.get("type")
        picture = value.get(kind) if kind in _OBJECT_TYPES else None
        if picture is not None and not isinstance(picture, str):
            self._objects.append(picture)
            others = {key: item for key, item in value.items() if key != kind}
            return others | {"type": "image", "image": len(self._objects) - 1}
        if isinstance(value.get("content"), list | tuple):
            return {**value, "content": self.take_out(value["content"], depth + 1)}
        return value

    def put_back(self, messages: list[Message]) -> None:
        """Read each numbered object into its part. The messages are a copy of what `take_out` returned."""
        for index, message in enumerate(messages):
            for place, part in enumerate(message["content"] if isinstance(message.get("content"), list) else ()):
                if part["type"] == "image" and isinstance(part.get("image"), int):
                    picture = self._objects[part["image"]]
                    field = f"messages[{index}].content[{place}]"
                    part["image"] = picture if isinstance(picture, Image | ImageSource) else read_image(picture, field)
