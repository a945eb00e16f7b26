"""The part of a message that holds an image. Every API writes it in this one form."""

from dataclasses import dataclass, field
from typing import Any

from forebay.inputs.images import Image

Part = dict[str, Any]


@dataclass(frozen=True, slots=True)
class ImageSource:
    """An image as a client sent it: a data URL, bare base64, or a URL to fetch. It is never a file's path."""

    text: str = field(repr=False)


def image_part(image: ImageSource | Image, field: str, detail: object = None) -> Part:
    """Errors call the image by the name `field`. Of OpenAI's values of `detail`, only "low" changes anything."""
    return {"type": "image", "image": image, "field": field} | ({"detail": "low"} if detail == "low" else {})


def is_image(part: Part) -> bool:
    return bool(part["type"] == "image")


def image_parts(messages: list[dict[str, Any]]) -> list[Part]:
    """Returns the parts that hold images, in the chat's order."""
    lists = (message["content"] for message in messages if isinstance(message.get("content"), list))
    return [part for parts in lists for part in parts if is_image(part)]


def images_then_text(images: list[Part], text: str) -> str | list[Part]:
    """The content of a message from an API that lists images apart from the text. Models are trained on this order."""
    if not images:
        return text
    return [*images, {"type": "text", "text": text}] if text else list(images)
