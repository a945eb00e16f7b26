"""Decodes an image to the upright RGB picture that a viewer shows on a white page.

Colour profiles are ignored, as they are by transformers.
"""

from typing import TYPE_CHECKING

import numpy as np

from forebay.inputs.images.formats import PNG, explaining_damage, open_picture
from forebay.inputs.images.image import Image

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

PIXEL_BYTES = 4
"""pillow pads an RGB pixel to a word."""
_FIXED_BYTES = 8 << 20
"""This covers the decoders' tables, threads and buffers of rows."""
_TRANSPOSES = {2: 0, 3: 3, 4: 1, 5: 5, 6: 4, 7: 6, 8: 2}
"""This maps EXIF's orientation to the value of `PIL.Image.Transpose` that undoes it."""
_PNG_DEPTH_OFFSET = 24
_BITS_PER_SAMPLE_TAG = 258


def decode(image: Image) -> "Picture":
    """Raises InvalidRequest if the pixels turn out to be damaged."""
    from PIL.Image import Transpose

    header = image.header
    with explaining_damage(header.format):
        picture: Picture = open_picture(image.data, header.format)
        picture.load()
        if header.format is PNG:
            _scale_transparent_colour(picture, image.data[_PNG_DEPTH_OFFSET])
        # Each step rebinds `picture`, so that no more than two copies exist at once.
        if picture.mode.startswith("I;16"):
            picture = _to_eight_bits(picture)
        if picture.has_transparency_data:
            if picture.mode != "RGBA":
                picture = picture.convert("RGBA")
            picture = _over_white(picture)
        elif picture.mode != "RGB":
            picture = picture.convert("RGB")
        if header.orientation != 1:
            picture = picture.transpose(Transpose(_TRANSPOSES[header.orientation]))
        if picture.size != (header.width, header.height):
            raise ValueError("its header gives another size than its pixels have")
        return picture._new(picture.im)  # The file's object would keep its decoder's buffers.


def decoding_bytes(image: Image) -> int:
    """Returns the most memory that `decode` takes. Decoders copy the file, and a conversion makes a second picture."""
    header = image.header
    is_copied = header.orientation != 1 or not header.is_plain_rgb
    second_picture = picture_bytes(header.width, header.height) if is_copied else 0
    return _FIXED_BYTES + 3 * len(image.data) + header.decoder_bytes + second_picture


def picture_bytes(width: int, height: int) -> int:
    """Returns the memory of one of pillow's pictures, which has a pointer for each row."""
    return (width * PIXEL_BYTES + 8) * height


def _scale_transparent_colour(picture: "Picture", depth: int) -> None:
    """Puts a PNG's transparent colour on the scale of its decoded pixels, which pillow has made 8 bits deep."""
    colour = picture.info.get("transparency")
    if picture.mode == "RGB" and colour and depth == 16:
        picture.info["transparency"] = tuple(value >> 8 for value in colour)
    elif picture.mode == "L" and colour and colour < 2**depth:
        picture.info["transparency"] = colour * 255 // (2**depth - 1)


def _to_eight_bits(picture: "Picture") -> "Picture":
    """Keeps the high byte of each grey value, as pillow does for colours. Its `convert` would clip at 255."""
    from PIL.Image import fromarray

    bits = getattr(picture, "tag_v2", {}).get(_BITS_PER_SAMPLE_TAG, (16,))[0]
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
