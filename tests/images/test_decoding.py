"""Each kind of file that people have gives the upright RGB picture, and a bad one is refused from its header."""

import base64
import io
import struct
import subprocess
import sys
import zlib
from types import SimpleNamespace
from urllib.parse import quote

import numpy as np
import PIL.Image
import pytest

from forebay.inputs.images import Image
from forebay.inputs.images.decoding import decode
from forebay.runtime.errors import InvalidRequest

RGB = np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8)
GREY = RGB[..., 0]
ALPHA = RGB[::-1, :, 1]
LOSSY = {"JPEG", "MPO", "AVIF"}
STORED = {
    1: lambda upright: upright,
    2: np.fliplr,
    3: lambda upright: np.rot90(upright, 2),
    4: np.flipud,
    5: lambda upright: upright.swapaxes(0, 1),
    6: np.rot90,
    7: lambda upright: np.rot90(upright, 2).swapaxes(0, 1),
    8: lambda upright: np.rot90(upright, -1),
}
"""What a camera stores for each of EXIF's orientations."""


def saved(picture, format, **options):
    if isinstance(picture, np.ndarray):
        picture = PIL.Image.fromarray(np.ascontiguousarray(picture))
    file = io.BytesIO()
    picture.save(file, format, **options)
    return file.getvalue()


def pixels(data):
    image = Image.from_bytes(data)
    decoded = np.asarray(decode(image, (image.width, image.height), PIL.Image.LANCZOS))
    assert decoded.shape == (image.height, image.width, 3)
    return decoded


def exif(orientation):
    tags = PIL.Image.Exif()
    tags[0x0112] = orientation
    return tags


def chunk(name, body):
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))


def png(width, height, depth, colour_type, rows, before=b"", after=b""):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0))
    data = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + bytes(row) for row in rows)))
    return b"\x89PNG\r\n\x1a\n" + header + before + data + after + chunk(b"IEND", b"")


def as_rgb(grey):
    return np.stack([grey] * 3, axis=-1)


@pytest.mark.parametrize("format", ["JPEG", "MPO", "PNG", "WEBP", "AVIF", "TIFF"])
def test_every_orientation_gives_the_upright_picture(format):
    upright = np.array([[0, 50, 100], [150, 200, 250]], np.uint8).repeat(16, 0).repeat(16, 1)
    options = {"save_all": True, "append_images": [PIL.Image.new("RGB", (8, 8))]} if format == "MPO" else {}
    for orientation, store in STORED.items():
        data = saved(as_rgb(store(upright)), format, exif=exif(orientation), lossless=True, **options)
        np.testing.assert_allclose(pixels(data), as_rgb(upright).astype(int), atol=12 if format in LOSSY else 0)


def test_a_pngs_exif_may_follow_its_pixels_and_be_damaged():
    rows = np.rot90(RGB).reshape(40, -1).copy()
    after = chunk(b"eXIf", exif(6).tobytes()[6:])
    np.testing.assert_array_equal(pixels(png(24, 40, 8, 2, rows, after=after)), RGB)
    np.testing.assert_array_equal(pixels(png(24, 40, 8, 2, rows, after=chunk(b"eXIf", b"junk"))), np.rot90(RGB))


def test_a_pngs_text_is_never_inflated():
    text = chunk(b"zTXt", b"workflow\0\0" + zlib.compress(bytes(2 << 20)))
    np.testing.assert_array_equal(pixels(png(40, 24, 8, 0, GREY.copy(), before=text)), as_rgb(GREY))


@pytest.mark.parametrize("format", ["PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("colours", [RGB, GREY[..., None]], ids=["rgb", "grey"])
def test_transparency_lies_over_white(format, colours):
    opacity = ALPHA[..., None] / 255
    expected = np.broadcast_to(colours * opacity + 255 * (1 - opacity), RGB.shape)
    np.testing.assert_allclose(pixels(saved(np.dstack([colours, ALPHA]), format, lossless=True)), expected, atol=0.51)


@pytest.mark.parametrize("format", ["PNG", "GIF"])
def test_a_palette_and_its_transparent_entry(format):
    palette = RGB.reshape(-1, 3)[:256].copy()
    picture = PIL.Image.fromarray(GREY.copy())
    picture.putpalette(palette.tobytes())
    np.testing.assert_array_equal(pixels(saved(picture, format)), palette[GREY])
    palette[GREY[0, 0]] = 255
    np.testing.assert_array_equal(pixels(saved(picture, format, transparency=int(GREY[0, 0]))), palette[GREY])


@pytest.mark.parametrize(
    ("depth", "colour_type", "row", "transparent", "kept"),
    [
        (1, 0, [0b01000000], [0], 255),
        (2, 0, [0b01100000], [1], 170),
        (4, 0, [0x37], [3], 119),
        (8, 0, [3, 7], [3], 7),
        (16, 0, [3, 9, 7, 9], [0x0309], 7),
        (8, 2, [1, 2, 3, 7, 7, 7], [1, 2, 3], 7),
        (16, 2, [1, 9, 2, 9, 3, 9, 7, 9, 7, 9, 7, 9], [0x0109, 0x0209, 0x0309], 7),
    ],
)
def test_a_pngs_transparent_colour_at_every_depth(depth, colour_type, row, transparent, kept):
    before = chunk(b"tRNS", np.array(transparent, ">u2").tobytes())
    assert pixels(png(2, 1, depth, colour_type, [row], before)).tolist() == [[[255] * 3, [kept] * 3]]


@pytest.mark.parametrize(
    ("picture", "format", "expected"),
    [
        (RGB, "BMP", RGB),
        (GREY, "PNG", as_rgb(GREY)),
        (GREY > 127, "PNG", as_rgb(GREY > 127) * 255),
        (GREY > 127, "TIFF", as_rgb(GREY > 127) * 255),
        (GREY * np.uint16(257), "PNG", as_rgb(GREY)),
        ((GREY * np.uint16(256)).astype(">u2"), "TIFF", as_rgb(GREY)),
        (PIL.Image.fromarray(RGB).convert("CMYK"), "TIFF", RGB),
    ],
    ids=["bmp", "grey", "1 bit", "1-bit tiff", "16 bits", "16-bit tiff", "cmyk"],
)
def test_other_kinds_of_pixels(picture, format, expected):
    np.testing.assert_array_equal(pixels(saved(picture, format)), expected)


def test_a_cmyk_jpeg_is_not_inverted():
    data = saved(PIL.Image.new("CMYK", (16, 16), (0, 255, 255, 55)), "JPEG", progressive=True)
    np.testing.assert_allclose(pixels(data)[8, 8], [200, 0, 0], atol=3)


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "TIFF"])
def test_an_animation_gives_its_first_frame(format):
    later = [PIL.Image.new("L", (40, 24), 9)]
    data = saved(GREY, format, save_all=True, append_images=later, lossless=True, loop=0)
    np.testing.assert_array_equal(pixels(data), as_rgb(GREY))


@pytest.mark.parametrize("orientation", STORED)
def test_a_picture_of_several_strips_is_resized_as_a_whole_one_is(monkeypatch, orientation):
    monkeypatch.setattr("forebay.inputs.images.decoding.STRIP_PIXELS", 280)
    image = Image.from_bytes(saved(STORED[orientation](RGB), "PNG", exif=exif(orientation)))
    for size in [(35, 13), (35, 14), (50, 25), *np.random.default_rng(orientation).integers(1, 70, (40, 2)).tolist()]:
        expected = PIL.Image.fromarray(RGB).resize(size, PIL.Image.LANCZOS)
        np.testing.assert_array_equal(decode(image, tuple(size), PIL.Image.LANCZOS), expected)


@pytest.mark.parametrize("slice_characters", [1, 7, 10_000])
def test_base64_in_every_spelling(monkeypatch, slice_characters):
    monkeypatch.setattr("forebay.inputs.images.image.SLICE_CHARACTERS", slice_characters)
    monkeypatch.setattr("forebay.inputs.images.image.time", SimpleNamespace(sleep=lambda _: None))
    for extra in (b"", b"\0", b"\0\0"):  # Each length has its own padding.
        data = saved(RGB, "PNG") + extra
        text = base64.b64encode(data).decode()
        spellings = [
            base64.encodebytes(data).decode().replace("\n", "\r\n"),
            base64.urlsafe_b64encode(data).decode().rstrip("="),
            f"data:image/jpeg;base64,{text}\n",
            f" DATA:application/octet-stream;charset=utf-8;BASE64,{quote(text, safe='')}",
        ]
        assert [Image.from_base64(spelling).data for spelling in spellings] == [data] * 4


@pytest.mark.parametrize("text", ["photo.png", "é", "A", "data:image/png,abcd", "data:image/png;base64,AA==AA"])
def test_what_is_not_base64_is_refused(text):
    with pytest.raises(InvalidRequest, match="base64") as raised:
        Image.from_base64(text, "images[0]")
    assert raised.value.field == "images[0]"


@pytest.mark.parametrize(
    ("data", "named"),
    [
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC"),
        (b'<?xml version="1.0"?>\n<svg xmlns="http://www.w3.org/2000/svg"/>', "SVG"),
        (b"%PDF-1.7", "PDF"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "PostScript"),
        (b"P5 1 1 255 a", "unknown format"),
        (b"", "empty"),
        (saved(GREY.astype(np.float32), "TIFF"), "32-bit"),
        (b"\xff\xd8\xff\xfe\0\2" + bytes(100_000), "header is too long"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_refused_by_name(data, named):
    with pytest.raises(InvalidRequest, match=named):
        Image.from_bytes(data)


def patched(data, offset, value):
    return data[:offset] + value + data[offset + len(value) :]


def test_too_many_pixels_are_refused_from_the_header():
    jpeg, gif, avif = (saved(RGB, format) for format in ("JPEG", "GIF", "AVIF"))
    side = 16_000
    files = [
        png(side, side, 8, 2, []),
        png(70_000, 1, 8, 2, []),
        patched(jpeg, jpeg.index(b"\xff\xc0") + 5, struct.pack(">HH", side, side)),
        patched(gif, 6, struct.pack("<HH", side, side)),
        patched(gif, gif.index(b",\0\0\0\0") + 5, struct.pack("<HH", side, side)),
        patched(avif, avif.index(b"ispe") + 8, struct.pack(">II", side, side)),
        patched(saved(RGB, "BMP"), 18, struct.pack("<II", side, side)),
        patched(saved(RGB, "WEBP"), 26, struct.pack("<HH", side, side)),
        patched(saved(RGB, "WEBP", lossless=True), 21, struct.pack("<I", side | side << 14)),
        patched(saved(RGB, "WEBP", exif=exif(6)), 24, side.to_bytes(3, "little") * 2),
    ]
    for data in files:
        with pytest.raises(InvalidRequest, match="Scale it down"):
            Image.from_bytes(data)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF"])
def test_a_file_that_is_cut_short_is_refused_without_decoding(format):
    data = saved(RGB, format)
    with pytest.raises(InvalidRequest, match="Send a complete file"):
        Image.from_bytes(data[: len(data) * 3 // 4])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF"])
def test_any_damage_gives_a_picture_of_the_headers_size_or_a_refusal(format):
    rng = np.random.default_rng(1)
    data = saved(RGB, format, exif=exif(6))
    refusals = 0
    for _ in range(60):
        offset = rng.integers(rng.choice([40, len(data)]))
        try:
            pixels(patched(data, offset, rng.bytes(2)))
        except InvalidRequest:
            refusals += 1
    assert refusals


MEASURE = """
import ctypes
import sys
from pathlib import Path
import PIL.Image
from forebay.inputs.images import Image
from forebay.inputs.images.families import Gemma3Processor


def status(name):
    return int(Path("/proc/self/status").read_text().split(name)[1].split()[0]) << 10

limit = PIL.Image.MAX_IMAGE_PIXELS
processor = Gemma3Processor(placeholder="", image_token="", text="", resample=2, token_side=56, max_tokens=256)
for path in sys.argv[1:]:
    image = Image.from_bytes(Path(path).read_bytes())
    layout = processor.layout(image.width, image.height)
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS:")
    processor.pixels(image, layout)
    assert status("VmHWM:") - before <= processor.peak_bytes(image, layout), path
assert PIL.Image.MAX_IMAGE_PIXELS == limit and "torch" not in sys.modules
"""


def test_decoding_stays_within_its_bound_and_needs_no_pytorch(tmp_path):
    picture = PIL.Image.new("RGB", (2400, 1800), "teal")
    files = {
        "turned.jpg": saved(picture, "JPEG", exif=exif(6)),
        "progressive.jpg": saved(picture, "JPEG", progressive=True, subsampling=0),
        "transparent.png": saved(picture, "PNG", transparency=(1, 2, 3), compress_level=1),
        "lossy.webp": saved(picture, "WEBP", method=0),
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    subprocess.run([sys.executable, "-c", MEASURE, *files], cwd=tmp_path, check=True)


def test_a_comment_neither_hides_a_jpegs_scans_nor_counts_as_scans():
    file = io.BytesIO()
    PIL.Image.fromarray(GREY).save(file, "JPEG", progressive=True)
    start, end = file.getvalue()[:-2], b"\xff\xd9"

    def comment(text):
        return b"\xff\xfe" + struct.pack(">H", 2 + len(text)) + text

    scan = start[start.rindex(b"\xff\xda") :]
    with pytest.raises(InvalidRequest, match="over 100 scans"):
        Image.from_bytes(start + comment(end) + scan * 101 + end)
    assert Image.from_bytes(start + comment(b"\xff\xda" * 101) + end).width == 40
