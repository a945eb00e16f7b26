"""Opens the image formats that Forebay takes, and learns a picture's size without decoding it.

A file's first bytes choose one of pillow's decoders. `PIL.Image.open` is not used: it knows formats that run other
programs, and its limit on pixels is a global that belongs to the program that embeds Forebay.
"""

import importlib
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import SEEK_CUR, BytesIO
from itertools import chain
from typing import TYPE_CHECKING, cast

from forebay.config.options import MAX_IMAGE_PIXELS
from forebay.runtime.errors import InvalidRequest

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile

MAX_SIDE = 65_535
MAX_HEADER_READS = 50_000
"""pillow parses headers in Python, some a byte at a time. This many reads take it about 50 ms."""
MAX_PNG_CHUNKS = 200_000
MAX_JPEG_SCANS = 100
"""A progressive JPEG has about ten. Each is a pass over the whole picture, and may take only a few bytes."""
_START_OF_SCAN, _END_OF_IMAGE = b"\xff\xda", b"\xff\xd9"
_JPEG_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd8-\xfe]")
"""One of these ends a scan's data. Restart markers do not."""
_SEARCH_BYTES = 256 << 10
"""A search holds the GIL, so it covers no more than this at once."""
_ORIENTATION_TAG = 0x0112
_SIDEWAYS = (5, 6, 7, 8)
_TILE_WIDTH_TAG, _TILE_LENGTH_TAG = 322, 323
_TIFF_EXTENT_TAGS = (273, 279), (324, 325)
"""These hold the offsets and the lengths of a TIFF's strips, and of its tiles."""


@dataclass(frozen=True, slots=True)
class Format:
    name: str
    plugin: str
    """The prefix of the names of pillow's module and class."""
    signature: bytes
    """A regular expression for the start of a file."""
    bytes_per_pixel: int
    """The most memory that decoding takes, the decoded picture included."""
    file_copies: int
    """The most copies of the file that decoding makes."""


JPEG = Format("JPEG", "Jpeg", rb"\xff\xd8\xff", 4, 0)
PNG = Format("PNG", "Png", rb"\x89PNG\r\n\x1a\n", 4, 2)
WEBP = Format("WebP", "WebP", rb"RIFF....WEBP", 21, 3)
GIF = Format("GIF", "Gif", rb"GIF8[79]a", 4, 0)
AVIF = Format("AVIF", "Avif", rb"....ftyp(.{4}){0,12}avi[fs]", 28, 2)
BMP = Format("BMP", "Bmp", rb"BM.{13}\0\0\0", 4, 0)
TIFF = Format("TIFF", "Tiff", rb"II[*+]\0|MM\0[*+]", 16, 2)
FORMATS = (JPEG, PNG, WEBP, GIF, AVIF, BMP, TIFF)
_OTHER_FORMATS = {
    "HEIC": rb"....ftyp(hei[cxms]|hev[cx]|mif1|msf1)",
    "SVG": rb".*<svg",
    "PDF": rb"%PDF",
    "PostScript": rb"%!PS|\xc5\xd0\xd3\xc6",
    "JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "HTML": rb"(?i)\s*<(!doctype )?html",
}
_CUT_SHORT = "the file is cut short"
_REMEDY = "Send a JPEG, PNG, WebP, GIF, AVIF, BMP or TIFF file."


@dataclass(frozen=True, slots=True)
class Header:
    format: Format
    width: int
    height: int
    """The size of the upright picture."""
    orientation: int
    """EXIF's number for the turn that makes the decoded picture upright. 1 is none."""
    decoder_bytes: int
    """The most memory that the format's decoder takes, the decoded picture included."""

    @property
    def is_on_its_side(self) -> bool:
        return self.orientation in _SIDEWAYS


def read_header(data: bytes) -> Header:
    kind = _identify(data)
    with explaining_damage(kind), open_picture(data, kind, _HeaderStream) as picture:
        width, height = picture.size
        _refuse_size(width, height)
        if picture.mode in ("I", "F"):
            raise InvalidRequest("The image has signed or 32-bit samples, which define no white. Save it with 8 bits.")
        if _is_cut_short(picture, kind, data):
            raise EOFError(_CUT_SHORT)
        decoder_bytes = _decoder_bytes(picture, kind, data)
        orientation = 1 if kind is TIFF else _orientation(picture)  # pillow turns a TIFF by itself.
        if orientation in _SIDEWAYS:
            width, height = height, width
        return Header(kind, width, height, orientation, decoder_bytes)


def open_picture(data: bytes, kind: Format, stream: type[BytesIO] = BytesIO) -> "ImageFile":
    """Returns the file's first frame, not yet decoded."""
    # pillow may allocate a canvas as it opens these three, so their sizes are checked before it sees them.
    if kind is PNG:
        _refuse_size(*struct.unpack_from(">II", data, 16))
        data = _essential_png(data)
    elif kind is GIF:
        _refuse_size(*_gif_size(data))
    elif kind is WEBP:
        _refuse_size(*_webp_size(data))
    plugin = importlib.import_module(f"PIL.{kind.plugin}ImagePlugin")
    picture: ImageFile = getattr(plugin, f"{kind.plugin}ImageFile")(stream(data))
    return picture


@contextmanager
def explaining_damage(kind: Format) -> Iterator[None]:
    """Reports a decoder's failure as the request's fault. pillow raises a dozen types of error for damaged files."""
    try:
        yield
    except (InvalidRequest, MemoryError):
        raise
    except Exception as error:
        cause = str(error)[:200].rstrip(".")
        raise InvalidRequest(f"The {kind.name} image cannot be read: {cause}. Send a complete file.") from None


class _HeaderStream(BytesIO):
    reads = 0

    def read(self, size: int | None = -1, /) -> bytes:
        self.reads += 1
        if self.reads > MAX_HEADER_READS:
            raise InvalidRequest("The image's header is too long. Save the image again without its metadata.")
        return super().read(size)


def _identify(data: bytes) -> Format:
    start = data[:1024]
    for kind in FORMATS:
        if re.match(kind.signature, start, re.DOTALL):
            return kind
    for name, signature in _OTHER_FORMATS.items():
        if re.match(signature, start, re.DOTALL):
            raise InvalidRequest(f"The image is in the {name} format, which Forebay does not read. {_REMEDY}")
    raise InvalidRequest(f"The image is {'in an unknown format' if data else 'empty'}. {_REMEDY}")


def _refuse_size(width: int, height: int) -> None:
    if width * height > MAX_IMAGE_PIXELS or max(width, height) > MAX_SIDE:
        raise InvalidRequest(
            f"The image has {width} x {height} pixels, but the limit is {MAX_IMAGE_PIXELS:,} in all and {MAX_SIDE:,} "
            "on a side. Scale it down."
        )


def _orientation(picture: "ImageFile") -> int:
    from PIL import Image

    try:
        value = Image.Image.getexif(picture).get(_ORIENTATION_TAG)  # A PNG's own method decodes the picture.
    except Exception:  # Viewers show a photo whose metadata is damaged.
        return 1
    return value if isinstance(value, int) and 1 <= value <= 8 else 1


def _is_cut_short(picture: "ImageFile", kind: Format, data: bytes) -> bool:
    """Returns whether the first frame's data runs past the file's end. The other formats find out as they open."""
    if kind is GIF:
        position = picture.tile[0].offset
        while position < len(data) and data[position]:  # Each block starts with its length, and the last is empty.
            position += 1 + data[position]
        return position >= len(data)
    if kind is AVIF:
        return _ends_within_box(data)
    if kind is BMP and picture.tile[0].codec_name == "raw":
        _, row_bytes, _ = cast(tuple[str, int, int], picture.tile[0].args)
        return picture.tile[0].offset + row_bytes * (picture.height - 1) >= len(data)
    tags = getattr(picture, "tag_v2", {})
    extents = (zip(tags.get(offsets, ()), tags.get(sizes, ()), strict=False) for offsets, sizes in _TIFF_EXTENT_TAGS)
    return any(offset + size > len(data) for offset, size in chain(*extents))


def _ends_within_box(data: bytes) -> bool:
    """An AVIF file is a row of boxes, each of which starts with its length and name. The pixels are in `mdat`."""
    stream = _HeaderStream(data)
    while len(start := stream.read(8)) == 8:
        length, name = struct.unpack(">I4s", start)
        if name == b"mdat" or length < 8:
            return stream.tell() - 8 + int(length) > len(data)
        stream.seek(length - 8, SEEK_CUR)
    return False


def _decoder_bytes(picture: "ImageFile", kind: Format, data: bytes) -> int:
    width, height = picture.size
    pixels = (width + 32) * (height + 32)  # Decoders work on whole blocks, and keep some rows beside the picture.
    total = pixels * kind.bytes_per_pixel + len(data) * kind.file_copies
    if kind is JPEG and _has_several_scans(picture, data):  # The decoder then keeps 16 bits for every sample.
        total += pixels * 2 * len(picture.getbands())
    if tags := getattr(picture, "tag_v2", None):  # A TIFF's tile may be larger than the picture.
        tile = int(tags.get(_TILE_WIDTH_TAG, 0)), int(tags.get(_TILE_LENGTH_TAG, 0))
        _refuse_size(*tile)
        total += tile[0] * tile[1] * 8
    return total


def _has_several_scans(picture: "ImageFile", data: bytes) -> bool:
    """Takes a JPEG that has just been opened, and so has been read up to the data of its first scan."""
    assert picture.fp
    start = picture.fp.tell()
    _check_scans(data, start)
    scan_header_bytes = 8 + 2 * len(picture.getbands())  # It is shorter if the scan lacks a channel.
    return "progressive" in picture.info or not data.startswith(_START_OF_SCAN, start - scan_header_bytes)


def _check_scans(data: bytes, position: int) -> None:
    """Follows a JPEG's segments from its first scan to its end. Bytes within a comment or a table are no markers."""
    scans = 0
    for _ in range(MAX_HEADER_READS):
        if position >= len(data):
            raise EOFError(_CUT_SHORT)
        marker = _JPEG_MARKER.search(data, position, position + _SEARCH_BYTES + 1)
        if not marker:
            position += _SEARCH_BYTES
            continue
        if marker[0] == _END_OF_IMAGE:
            return
        scans += marker[0] == _START_OF_SCAN
        if scans > MAX_JPEG_SCANS:
            raise ValueError(f"it has over {MAX_JPEG_SCANS} scans")
        position = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2])
    raise ValueError(f"it has over {MAX_HEADER_READS:,} segments")


def _essential_png(data: bytes) -> bytes:
    """Returns the file with only the chunks that define its first frame, and with its EXIF ahead of the pixels.

    pillow finds EXIF that follows the pixels only by decoding them. It also inflates text and colour profiles,
    which may be 64 MiB, and refuses a file in which one of them is over 1 MiB.
    """
    view = memoryview(data)
    chunks: dict[bytes, list[memoryview]] = {name: [] for name in (b"IHDR", b"PLTE", b"tRNS", b"eXIf", b"IDAT")}
    start = 8
    for _ in range(MAX_PNG_CHUNKS):
        if start + 12 > len(data):
            raise EOFError(_CUT_SHORT)
        length, name = struct.unpack_from(">I4s", data, start)
        chunk = view[start : start + 12 + length]
        start += 12 + length
        if name == b"IEND":
            return b"".join([view[:8], *(part for parts in chunks.values() for part in parts), chunk])
        if name == b"IDAT" or chunks.get(name) == []:
            chunks[name].append(chunk)
    raise ValueError(f"it has over {MAX_PNG_CHUNKS:,} chunks")


def _gif_size(data: bytes) -> tuple[int, int]:
    """Returns the size of the screen, widened to hold the first frame as pillow widens it."""
    stream = _HeaderStream(data)
    width, height, flags = struct.unpack("<6xHHB2x", stream.read(13))
    if flags & 0x80:
        stream.read(6 << (flags & 7))  # The palette.
    while (introducer := stream.read(1)) != b",":
        if introducer == b"!":  # An extension is a label, then blocks up to an empty one.
            stream.read(1)
            while stream.read(int.from_bytes(stream.read(1))):
                pass
        elif not introducer:
            raise EOFError(_CUT_SHORT)
    left, top, frame_width, frame_height = struct.unpack("<4H", stream.read(8))
    return max(width, left + frame_width), max(height, top + frame_height)


def _webp_size(data: bytes) -> tuple[int, int]:
    if data[12:16] == b"VP8X":
        return int.from_bytes(data[24:27], "little") + 1, int.from_bytes(data[27:30], "little") + 1
    if data[12:16] == b"VP8L":
        (bits,) = struct.unpack_from("<I", data, 21)
        return (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
    width, height = struct.unpack_from("<HH", data, 26)
    return width & 0x3FFF, height & 0x3FFF
