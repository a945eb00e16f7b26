"""Gives each of a chat's images its tokens in the prompt. Only the images' sizes are needed, so nothing is decoded.

The prompt is tokenized with one image token for each view, and those are then repeated. A long history of screenshots
therefore costs little more to tokenize than its text.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from forebay.config.sizes import format_size
from forebay.engine.messages import Ids, ImageSpan
from forebay.inputs.chat.image_parts import Part
from forebay.inputs.images import Image, ImageProcessor, Layout
from forebay.runtime.errors import Code, InvalidRequest
from forebay.serving.charges import decoding_charge
from forebay.serving.limits import ModelLimits, describe_images
from forebay.serving.request import Prompt, PromptImage

MAX_CONTEXTS = 4
"""Images that would fill the context this many times over are refused even by the routes that only count tokens."""


class PlannedImage(NamedTuple):
    image: Image
    layout: Layout
    field: str


def plan_images(parts: list[Part], processor: ImageProcessor, limits: ModelLimits) -> list[PlannedImage]:
    """Return the layout of each part's image, or refuse images that could never be decoded or kept."""
    assert limits.images
    files: dict[bytes, Image] = {}  # Agents send the same screenshot many times, and one copy of it is enough.
    planned = []
    for part in parts:
        image = files.setdefault(part["image"].digest, part["image"])
        field = part["field"]
        layout = processor.layout(image.width, image.height, low_detail=part.get("detail") == "low")
        limits.images.check_size(image, decoding_charge(processor, image, layout), field)
        planned.append(PlannedImage(image, layout, field))
    size = sum(len(image.data) for image in files.values())
    if size > limits.images.max_bytes:
        raise InvalidRequest(
            f"The request's images take {format_size(size)}, and this server gives one request "
            f"{format_size(limits.images.max_bytes)}. Send fewer or smaller files, or raise --memory.",
            "messages",
            Code.CONTEXT_LENGTH_EXCEEDED,  # Agents then shorten their history.
        )
    tokens = sum(each.layout.tokens for each in planned)
    if tokens > MAX_CONTEXTS * limits.max_model_len:
        raise limits.too_long(describe_images(len(planned), tokens), "messages")
    return planned


def with_images(prompt: Prompt, images: Sequence[PlannedImage], processor: ImageProcessor, image_id: int) -> Prompt:
    """Repeat each of the prompt's image tokens as often as its view has tokens, and record those spans."""
    short = Ids(prompt.ids)
    if short.count(image_id) != sum(len(each.layout.views) for each in images):
        raise InvalidRequest(
            f"The chat template wrote {processor.image_token} where there is no image. Use another template.",
            "messages",
        )
    ids = Ids()
    placed = []
    points = prompt.branch_points
    start = 0
    for number, (image, layout, field) in enumerate(images):
        spans = []
        for index, view in enumerate(layout.views):
            end = short.index(image_id, start)
            ids += short[start:end]
            digest = processor.digest(image, layout, index)
            spans.append(ImageSpan(len(ids), view.tokens, digest, (view.height, view.width), view.grid, number))
            points = tuple(point + view.tokens - 1 if point > len(ids) else point for point in points)
            ids += Ids([image_id]) * view.tokens
            start = end + 1
        placed.append(PromptImage(image, layout, field, tuple(spans)))
    return replace(prompt, ids=ids + short[start:], images=tuple(placed), branch_points=points)
