"""The memory that the engine needs for images in this machine's own memory, on any device."""

from forebay.memory.limits import MIB
from forebay.models.vision import VisionShape

SPARE_BYTES = 32 * MIB
"""The image cache holds this much beyond the largest view. That is two of SmolVLM's photos while the tower runs."""


def image_cache_bytes(vision: VisionShape) -> int:
    """Return the size of the engine's cache, which holds views' pixels and then the tower's outputs."""
    return 3 * vision.patch**2 * vision.max_patches + 4 * vision.output_width * vision.max_tokens + SPARE_BYTES


def image_memory(vision: VisionShape | None, step_tokens: int) -> int:
    """Return the size of the cache, and of the copies of outputs that two overlapping steps carry."""
    return image_cache_bytes(vision) + 2 * step_tokens * 4 * vision.output_width if vision else 0
