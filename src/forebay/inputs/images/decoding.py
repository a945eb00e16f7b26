"""Decodes an image to the upright RGB picture that a viewer shows on a white page.

Colour profiles are ignored, as they are by transformers.
"""

from itertools import product
from typing import TYPE_CHECKING

import numpy as np

from forebay.inputs.images.formats import PNG, Header, explaining_damage, open_picture
from forebay.inputs.images.image import Image

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

Size = tuple[int, int]
"""A width and a height, in pixels."""
STRIP_PIXELS = 1 << 20
_STRIP_COPIES = 5
"""A strip is cut out, gets an alpha channel, is laid over white and is turned, while the last one is still held."""
_FIXED_BYTES = 8 << 20
"""This covers the decoders' tables, threads and buffers of rows."""
_TRANSPOSES = {2: 0, 3: 3, 4: 1, 5: 5, 6: 4, 7: 6, 8: 2}
"""This maps EXIF's orientation to the value of `PIL.Image.Transpose` that undoes it."""
_PNG_DEPTH_OFFSET = 24
_BITS_PER_SAMPLE_TAG = 258


def decode(image: Image, size: Size, resample: int) -> "Picture":
    """Returns the picture, resized. Raises InvalidRequest if its pixels turn out to be damaged."""
    with explaining_damage(image.header.format):
        return _decode_and_resize_one_axis(image, size, resample).resize(size, resample)


def decoding_bytes(image: Image, size: Size) -> int:
    """Returns the most memory that `decode` takes."""
    source = (image.width, image.height)
    halfway = _picture_bytes(*_halfway(source, size))
    strip, resized_strip = _strip_sizes(source, size)
    strips = _STRIP_COPIES * _picture_bytes(*strip) + _picture_bytes(*resized_strip)
    decoding = image.header.decoder_bytes + strips
    return _overhead_bytes(source, size) + halfway + max(decoding, _picture_bytes(*size))


def resizing_bytes(source: Size, target: Size) -> int:
    """Returns the most memory that resizing takes, the picture and the result included."""
    pictures = (source, _halfway(source, target), target)
    return _overhead_bytes(source, target) + sum(_picture_bytes(*size) for size in pictures)


def _overhead_bytes(source: Size, target: Size) -> int:
    """pillow holds up to seven weights, as doubles, for each pixel along an axis."""
    return _FIXED_BYTES + 64 * (sum(source) + sum(target))


def _picture_bytes(width: int, height: int) -> int:
    """pillow pads a pixel to four bytes, and has a pointer for each row."""
    return (4 * width + 8) * height


def _is_height_first(source: Size, target: Size) -> bool:
    """pillow resizes one axis, rounds to bytes, and resizes the other. This is its rule for their order."""
    return source[1] - target[1] > max(0, 2 * (source[0] - target[0]))


def _halfway(source: Size, target: Size) -> Size:
    return (source[0], target[1]) if _is_height_first(source, target) else (target[0], source[1])


def _strip_sizes(source: Size, target: Size) -> tuple[Size, Size]:
    """Returns the size of a strip that spans the axis which is resized first, before and after that."""
    width, height = source
    if _is_height_first(source, target):
        columns = min(width, STRIP_PIXELS // height)
        return (columns, height), (columns, target[1])
    rows = min(height, STRIP_PIXELS // width)
    return (width, rows), (target[0], rows)


def _decode_and_resize_one_axis(image: Image, size: Size, resample: int) -> "Picture":
    """Converts, turns and resizes the picture strip by strip, so that a photo is never held twice at its full size."""
    from PIL.Image import new

    header = image.header
    source = (image.width, image.height)
    stored = open_picture(image.data, header.format)
    stored.load()
    if (stored.size[::-1] if header.is_on_its_side else stored.size) != source:
        raise ValueError("its header gives another size than its pixels have")
    if header.format is PNG:
        _scale_transparent_colour(stored, image.data[_PNG_DEPTH_OFFSET])
    halfway = new("RGB", _halfway(source, size))
    (width, height), _ = _strip_sizes(source, size)
    for left, top in product(range(0, image.width, width), range(0, image.height, height)):
        strip = _upright_strip(stored, header, left, top, min(left + width, source[0]), min(top + height, source[1]))
        resized = (strip.width, size[1]) if _is_height_first(source, size) else (size[0], strip.height)
        halfway.paste(strip.resize(resized, resample), (left, top))
    return halfway


def _upright_strip(stored: "Picture", header: Header, left: int, top: int, right: int, bottom: int) -> "Picture":
    """Returns this part of the upright picture, in RGB."""
    from PIL.Image import Transpose

    orientation = header.orientation
    if orientation in (2, 3, 6, 7):  # The left of the picture is stored last.
        left, right = header.width - right, header.width - left
    if orientation in (3, 4, 7, 8):  # So is the top.
        top, bottom = header.height - bottom, header.height - top
    strip = stored.crop((top, left, bottom, right) if header.is_on_its_side else (left, top, right, bottom))
    if strip.mode.startswith("I;16"):
        strip = _to_eight_bits(strip, getattr(stored, "tag_v2", {}).get(_BITS_PER_SAMPLE_TAG, (16,))[0])
    if strip.has_transparency_data:
        strip = _over_white(strip.convert("RGBA"))
    elif strip.mode != "RGB":
        strip = strip.convert("RGB")
    return strip if orientation == 1 else strip.transpose(Transpose(_TRANSPOSES[orientation]))


def _scale_transparent_colour(picture: "Picture", depth: int) -> None:
    """Puts a PNG's transparent colour on the scale of its decoded pixels, which pillow has made 8 bits deep."""
    colour = picture.info.get("transparency")
    if picture.mode == "RGB" and colour and depth == 16:
        picture.info["transparency"] = tuple(value >> 8 for value in colour)
    elif picture.mode == "L" and colour and colour < 2**depth:
        picture.info["transparency"] = colour * 255 // (2**depth - 1)


def _to_eight_bits(picture: "Picture", bits: int) -> "Picture":
    """Keeps the high byte of each grey value, as pillow does for colours. Its `convert` would clip at 255."""
    from PIL.Image import fromarray

    values = np.asarray(picture)
    grey = (values >> (bits - 8)).astype(np.uint8)
    if "transparency" in picture.info:
        grey[values == picture.info["transparency"]] = 255
    return fromarray(grey)


def _over_white(picture: "Picture") -> "Picture":
    from PIL.Image import new

    page = new("RGB", picture.size, "white")
    page.paste(picture, mask=picture)
    return page
