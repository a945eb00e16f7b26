"""Reads the images that the process's owner gives: files, pillow's images and arrays. No client's input comes here."""

import os
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np

from forebay.config.sizes import format_size
from forebay.inputs.images.image import Image
from forebay.runtime.errors import InvalidRequest, quoted

MAX_FILE_BYTES = 256 << 20
_PNG_MODES = "1", "L", "LA", "I;16", "P", "RGB", "RGBA"


def read_image(given: object, field: str) -> Image:
    """Take a file's path or bytes, a pillow image, or anything that NumPy reads as an array of uint8 pixels."""
    if isinstance(given, str | os.PathLike):
        data = _read_file(Path(given), field)
    elif isinstance(given, bytes | bytearray | memoryview):
        data = bytes(given)
    else:
        data = _as_png(given, field)
    try:
        return Image.from_bytes(data, field)
    except InvalidRequest as error:
        error.args = (f"{field}: {error}",)
        raise


def _read_file(path: Path, field: str) -> bytes:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InvalidRequest(f"Cannot read {quoted(path)}: {cause}. Give the path of an image file.", field) from None
    if len(data) > MAX_FILE_BYTES:
        raise InvalidRequest(f"{quoted(path)} is over {format_size(MAX_FILE_BYTES)}. Scale the image down.", field)
    return data


def _as_png(given: object, field: str) -> bytes:
    """An image waits in the queue as a file, so pixels are compressed without loss."""
    from PIL import Image as Pillow
    from PIL import ImageOps

    picture = given if isinstance(given, Pillow.Image) else Pillow.fromarray(_pixels(given, field))
    file = BytesIO()
    try:
        upright = ImageOps.exif_transpose(picture)
        storable = upright if upright.mode in _PNG_MODES else upright.convert("RGBA")
        storable.save(file, "PNG", compress_level=1)
    except (OSError, ValueError) as error:  # pillow decodes a file only when its pixels are first used.
        raise InvalidRequest(f"{field} cannot be read: {error}. Give a whole image that is open.", field) from None
    return file.getvalue()


def _pixels(given: object, field: str) -> Any:
    pixels = np.asarray(given) if hasattr(given, "__array__") else np.empty(0)
    if pixels.ndim == 4 and len(pixels) == 1:  # OpenVINO GenAI's samples make a batch of one.
        pixels = pixels[0]
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    has_image_shape = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in (3, 4))
    if pixels.dtype != np.uint8 or not has_image_shape or not pixels.size:
        raise InvalidRequest(
            f"{field} is not an image. Give a path, a file's bytes, a pillow image, "
            "or a uint8 array of shape (height, width, 3).",
            field,
        )
    return pixels
