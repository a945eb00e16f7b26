"""Reads the settings of a checkpoint's image processor. The defaults are those of transformers' classes.

`inputs.images` resizes a picture by these settings. The vision tower normalizes it, so pixels travel as bytes.
"""

from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct, field

from forebay.models.files import parse, read_settings
from forebay.runtime.errors import StartupError

PREPROCESSOR_CONFIG = "preprocessor_config.json"
PROCESSOR_CONFIG = "processor_config.json"
LANCZOS, BILINEAR, BICUBIC = 1, 2, 3
"""These are pillow's numbers for its filters, which checkpoints store."""
QWEN_MIN_PIXELS, QWEN_MAX_PIXELS = 2**16, 2**24
"""The checkpoints of Qwen3-VL and Qwen3.5 have this range."""

Size = Annotated[int, Meta(gt=0)]
Filter = Annotated[int, Meta(ge=0, le=5)]
Channels = tuple[float, float, float]


class Preprocessor(Struct, frozen=True, kw_only=True):
    do_resize: bool = True
    resample: Filter = BICUBIC
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = True
    image_mean: Channels | float = 0.5
    image_std: Channels | float = 0.5

    def normalization(self) -> tuple[Channels, Channels]:
        """Returns each channel's scale and offset: the tower's input is `byte * scale + offset`."""
        factor = self.rescale_factor if self.do_rescale else 1.0
        mean = _channels(self.image_mean if self.do_normalize else 0.0)
        std = _channels(self.image_std if self.do_normalize else 1.0)
        scale = (factor / std[0], factor / std[1], factor / std[2])
        offset = (-mean[0] / std[0], -mean[1] / std[1], -mean[2] / std[2])
        return scale, offset


class LongestEdge(Struct, frozen=True):
    longest_edge: Size


class Idefics3Preprocessor(Preprocessor, frozen=True, kw_only=True):
    resample: Filter = LANCZOS
    size: LongestEdge = LongestEdge(4 * 364)
    max_image_size: LongestEdge = LongestEdge(364)
    """The side of a tile."""
    do_image_splitting: bool = True


class PixelRange(Struct, frozen=True):
    min_pixels: Size = field(default=56 * 56, name="shortest_edge")
    max_pixels: Size = field(default=28 * 28 * 1280, name="longest_edge")


class QwenPreprocessor(Preprocessor, frozen=True, kw_only=True):
    image_mean: Channels | float = (0.48145466, 0.4578275, 0.40821073)
    image_std: Channels | float = (0.26862954, 0.26130258, 0.27577711)
    size: PixelRange = PixelRange()
    min_pixels: Size | None = None
    max_pixels: Size | None = None
    """Older checkpoints have these two, which outrank `size`."""


class Gemma3Preprocessor(Preprocessor, frozen=True, kw_only=True):
    """`do_pan_and_scan` is left out: transformers' processor turns it off, whatever the checkpoint says."""

    resample: Filter = BILINEAR


class Gemma4Preprocessor(Preprocessor, frozen=True, kw_only=True):
    do_normalize: bool = False
    image_mean: Channels | float = 0.0
    image_std: Channels | float = 1.0
    max_soft_tokens: Size = 280


_BY_MODEL_TYPE: dict[str, type[Preprocessor]] = {
    **dict.fromkeys(("idefics3", "smolvlm"), Idefics3Preprocessor),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), QwenPreprocessor),
    "gemma3": Gemma3Preprocessor,
    **dict.fromkeys(("gemma4", "gemma4_unified"), Gemma4Preprocessor),
}


def read_preprocessor(folder: Path) -> Preprocessor:
    """Returns the settings for the model in the folder, which must have a vision tower."""
    config = read_settings(folder / "config.json")
    model_type = str(config.get("model_type"))
    if model_type not in _BY_MODEL_TYPE:
        raise StartupError(f"Forebay cannot prepare images for {model_type} models.")
    nested = read_settings(folder / PROCESSOR_CONFIG).get("image_processor")
    settings = nested if isinstance(nested, dict) else read_settings(folder / PREPROCESSOR_CONFIG)
    kind = _BY_MODEL_TYPE[model_type]
    given = {name: value for name, value in settings.items() if value is not None} or _published(kind, config)
    return parse(given, kind, PROCESSOR_CONFIG if nested else PREPROCESSOR_CONFIG)


def _published(kind: type[Preprocessor], config: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings of the family's own checkpoints, for a model that a trainer saved without any."""
    if kind is QwenPreprocessor:
        return {"image_mean": 0.5, "image_std": 0.5, "min_pixels": QWEN_MIN_PIXELS, "max_pixels": QWEN_MAX_PIXELS}
    if kind is Idefics3Preprocessor:
        return tiling_settings((config.get("vision_config") or {}).get("image_size", 224))
    return {}


def tiling_settings(tile: int, longest_edge: int | None = None) -> dict[str, Any]:
    """Returns Idefics3's settings. The published checkpoints scale a picture to four tiles on its long side."""
    return {"max_image_size": {"longest_edge": tile}, "size": {"longest_edge": longest_edge or 4 * tile}}


def _channels(value: Channels | float) -> Channels:
    return value if isinstance(value, tuple) else (value, value, value)
