"""Each family's rule for the size of an image's views. With no ceiling on tokens, they are transformers' sizes."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from forebay.inputs.images.decoding import Size
from forebay.inputs.images.processor import ImageProcessor, Layout, View
from forebay.models.files import read_settings
from forebay.models.preprocessor import (
    PREPROCESSOR_CONFIG,
    Gemma4Preprocessor,
    Idefics3Preprocessor,
    QwenPreprocessor,
    read_preprocessor,
)
from forebay.runtime.errors import StartupError

QWEN_DEFAULT_MAX_TOKENS = 2048
"""Qwen's checkpoints allow 16,384, and the tower's attention grows with the square. A 1920 x 1080 screenshot fits."""
QWEN_LOW_DETAIL_TOKENS = 256
"""That is 512 x 512 pixels, the size of OpenAI's low detail."""
GEMMA4_BUDGETS = (70, 140, 280, 560, 1120)
"""The numbers of tokens that Gemma 4 was trained with."""
IDEFICS3_MAX_SIDE = 4096


@dataclass(frozen=True, kw_only=True)
class Idefics3Processor(ImageProcessor):
    """Cuts the picture into square tiles, and adds a global view of the same size."""

    tile: int
    tokens_per_side: int
    longest_edge: int
    max_views: int

    @property
    def max_view_tokens(self) -> int:
        return self.tokens_per_side**2

    @property
    def max_image_tokens(self) -> int:
        columns, rows = self._count_tiles(*_with_longest_edge(1, 1, self.longest_edge))
        return min(self.max_views, columns * rows + 1) * self.max_view_tokens

    def layout(self, width: int, height: int, low_detail: bool = False) -> Layout:
        grid = (self.tokens_per_side, self.tokens_per_side)
        global_view = View(self.tile, self.tile, grid)
        global_text = f"<fake_token_around_image><global-img>{self.image_token}<fake_token_around_image>"
        max_tiles = 0 if low_detail else self.max_views - 1
        for edge in range(self.longest_edge, 0, -self.tile):
            scaled = _with_longest_edge(width, height, edge)
            columns, rows = self._count_tiles(*scaled)
            if 1 < rows * columns <= max_tiles:
                break
        else:
            return Layout(global_text, (global_view,), (_with_longest_edge(width, height, self.longest_edge),))
        text = ""
        tiles = []
        for row in range(rows):
            for column in range(columns):
                text += f"<fake_token_around_image><row_{row + 1}_col_{column + 1}>{self.image_token}"
                tiles.append(View(self.tile, self.tile, grid, (column * self.tile, row * self.tile)))
            text += "\n"
        return Layout(
            f"{text}\n{global_text}", (*tiles, global_view), (scaled, (columns * self.tile, rows * self.tile))
        )

    def _count_tiles(self, width: int, height: int) -> tuple[int, int]:
        """Returns the columns and rows: the long side grows to whole tiles, and the short side follows it."""
        ratio = width / height
        if width >= height:
            columns = math.ceil(width / self.tile)
            return columns, max(1, math.ceil(int(columns * self.tile / ratio) / self.tile))
        rows = math.ceil(height / self.tile)
        return max(1, math.ceil(int(rows * self.tile * ratio) / self.tile)), rows


def _with_longest_edge(width: int, height: int, edge: int) -> Size:
    """Scales the size up or down, and rounds the short side up to an even number."""
    width, height = _scale(width, height, edge, multiple=2)
    return _scale(width, height, IDEFICS3_MAX_SIDE, multiple=1) if edge > IDEFICS3_MAX_SIDE else (width, height)


def _scale(width: int, height: int, edge: int, multiple: int) -> Size:
    ratio = width / height
    short = int(edge / ratio) if width >= height else int(edge * ratio)
    short = max(1, short + short % multiple)
    return (edge, short) if width >= height else (short, edge)


@dataclass(frozen=True, kw_only=True)
class SingleViewProcessor(ImageProcessor):
    """Gives the tower the whole picture, resized to a grid of squares that each become a token."""

    token_side: int
    """The side of such a square, in pixels."""
    max_tokens: int
    text: str

    @property
    def max_view_tokens(self) -> int:
        return self.max_tokens

    @property
    def max_image_tokens(self) -> int:
        return self.max_tokens

    def _layout_of(self, rows: int, columns: int) -> Layout:
        size = (columns * self.token_side, rows * self.token_side)
        return Layout(self.text, (View(*size, (rows, columns)),), (size,))


@dataclass(frozen=True, kw_only=True)
class QwenProcessor(SingleViewProcessor):
    """Keeps the picture's own size, within a range of areas."""

    min_pixels: int
    max_pixels: int

    @property
    def marker(self) -> str:
        return f"<|vision_start|>{self.placeholder}<|vision_end|>"

    def layout(self, width: int, height: int, low_detail: bool = False) -> Layout:
        side = self.token_side
        max_tokens = min(self.max_tokens, QWEN_LOW_DETAIL_TOKENS) if low_detail else self.max_tokens
        max_pixels = max_tokens * side**2 if max_tokens < self.max_pixels // side**2 else self.max_pixels
        rows = round(height / side)
        columns = round(width / side)
        is_too_large = rows * columns * side**2 > max_pixels
        if rows * columns * side**2 < self.min_pixels and not is_too_large:
            growth = math.sqrt(self.min_pixels / (height * width))
            rows = math.ceil(height * growth / side)
            columns = math.ceil(width * growth / side)
        if is_too_large or rows * columns > max_tokens:
            shrinkage = math.sqrt(height * width / max_pixels)
            rows = _clamp(math.floor(height / shrinkage / side), max_tokens)
            columns = _clamp(math.floor(width / shrinkage / side), max_tokens)
        return self._layout_of(rows, columns)


@dataclass(frozen=True, kw_only=True)
class Gemma3Processor(SingleViewProcessor):
    """Stretches every picture to one square."""

    def layout(self, width: int, height: int, low_detail: bool = False) -> Layout:
        side = math.isqrt(self.max_tokens)
        return self._layout_of(side, side)


@dataclass(frozen=True, kw_only=True)
class Gemma4Processor(SingleViewProcessor):
    """Scales every picture up or down to fill a budget of tokens."""

    def layout(self, width: int, height: int, low_detail: bool = False) -> Layout:
        budget = min(self.max_tokens, GEMMA4_BUDGETS[0]) if low_detail else self.max_tokens
        factor = math.sqrt(budget * self.token_side**2 / (height * width))
        rows = _clamp(math.floor(factor * height / self.token_side), budget)
        columns = _clamp(math.floor(factor * width / self.token_side), budget)
        return self._layout_of(rows, columns)


def _clamp(count: int, most: int) -> int:
    """Bounds a side of a thin picture's grid: it is one token across, and no longer than all of its tokens."""
    return min(max(count, 1), most)


def load_processor(folder: Path, max_tokens: int | None = None) -> ImageProcessor:
    """Returns the processor of a model that has a vision tower. `max_tokens` is --image-max-tokens."""
    settings = read_preprocessor(folder)
    if not settings.do_resize:
        raise StartupError("The model's image processor sets do_resize to false, which Forebay lacks. Set it to true.")
    config = read_settings(folder / "config.json")
    tokens = _named_tokens(folder)
    if isinstance(settings, Idefics3Preprocessor):
        processor: ImageProcessor = _idefics3(settings, config, tokens, max_tokens)
    elif isinstance(settings, QwenPreprocessor):
        processor = _qwen(settings, config, tokens, max_tokens)
    elif isinstance(settings, Gemma4Preprocessor):
        processor = _gemma4(settings, config, tokens, max_tokens)
    else:
        processor = _gemma3(settings.resample, config, tokens)
    if max_tokens and processor.max_image_tokens > max_tokens:
        raise StartupError(
            f"--image-max-tokens is {max_tokens}, but this model needs {processor.max_image_tokens} for an image. "
            "Raise it, or leave it out."
        )
    return processor


def _named_tokens(folder: Path) -> dict[str, str]:
    """Returns the tokens that tokenizer_config.json names, such as `boi_token`."""
    settings = read_settings(folder / "tokenizer_config.json")
    groups = (settings.get("extra_special_tokens"), settings.get("model_specific_special_tokens"), settings)
    named = (item for group in groups if isinstance(group, dict) for item in group.items())
    return {name: token for name, token in named if isinstance(token, str)}


def _vision(config: dict[str, Any], name: str, default: int) -> int:
    """Returns a field of the tower's config. The tower decides how many pixels make a token."""
    return int((config.get("vision_config") or {}).get(name) or default)


def _idefics3(
    settings: Idefics3Preprocessor, config: dict[str, Any], tokens: dict[str, str], max_tokens: int | None
) -> ImageProcessor:
    tile = settings.max_image_size.longest_edge
    patch = _vision(config, "patch_size", 32)
    tower_side = _vision(config, "image_size", 224)
    if tile // patch != tower_side // patch:
        raise StartupError(
            f"The model's image processor makes tiles of {tile} pixels, but its vision tower takes {tower_side}. "
            f"Set max_image_size in {PREPROCESSOR_CONFIG} to that."
        )
    tokens_per_side = tile // patch // int(config.get("scale_factor", 2))
    max_views = max(1, max_tokens // tokens_per_side**2) if max_tokens else IDEFICS3_MAX_SIDE**2
    image_token = tokens.get("image_token", "<image>")
    return Idefics3Processor(
        placeholder=image_token,
        image_token=image_token,
        resample=settings.resample,
        tile=tile,
        tokens_per_side=tokens_per_side,
        longest_edge=settings.size.longest_edge,
        max_views=max_views if settings.do_image_splitting else 1,
    )


def _qwen(
    settings: QwenPreprocessor, config: dict[str, Any], tokens: dict[str, str], max_tokens: int | None
) -> ImageProcessor:
    token_side = _vision(config, "patch_size", 16) * _vision(config, "spatial_merge_size", 2)
    max_pixels = settings.max_pixels or settings.size.max_pixels
    image_token = tokens.get("image_token", "<|image_pad|>")
    return QwenProcessor(
        placeholder=image_token,
        image_token=image_token,
        text=image_token,
        resample=settings.resample,
        token_side=token_side,
        max_tokens=min(max_tokens or QWEN_DEFAULT_MAX_TOKENS, max(1, max_pixels // token_side**2)),
        min_pixels=settings.min_pixels or settings.size.min_pixels,
        max_pixels=max_pixels,
    )


def _gemma3(resample: int, config: dict[str, Any], tokens: dict[str, str]) -> ImageProcessor:
    count = int(config.get("mm_tokens_per_image", 256))
    begin = tokens.get("boi_token", "<start_of_image>")
    image_token = tokens.get("image_token", "<image_soft_token>")
    end = tokens.get("eoi_token", "<end_of_image>")
    return Gemma3Processor(
        placeholder=begin,
        image_token=image_token,
        text=f"\n\n{begin}{image_token}{end}\n\n",
        resample=resample,
        token_side=_vision(config, "image_size", 224) // math.isqrt(count),
        max_tokens=count,
    )


def _gemma4(
    settings: Gemma4Preprocessor, config: dict[str, Any], tokens: dict[str, str], max_tokens: int | None
) -> ImageProcessor:
    budget = settings.max_soft_tokens
    if max_tokens:
        budget = max((each for each in GEMMA4_BUDGETS if each <= max_tokens), default=min(budget, GEMMA4_BUDGETS[0]))
    image_token = tokens.get("image_token", "<|image|>")
    return Gemma4Processor(
        placeholder=image_token,
        image_token=image_token,
        text=tokens.get("boi_token", "<|image>") + image_token + tokens.get("eoi_token", "<image|>"),
        resample=settings.resample,
        token_side=_vision(config, "patch_size", 16) * _vision(config, "pooling_kernel_size", 3),
        max_tokens=budget,
    )
