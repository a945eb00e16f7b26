"""Finds the images in a JSON body without decoding it, so that they are neither charged nor limited as text is.

Every search here is for one byte, which runs at the speed of memory. A regular expression would hold the interpreter's
lock for a tenth of a second over a few photos.
"""

from collections.abc import Iterator

import numpy as np

MIN_LENGTH = 8 << 10
"""A shorter string counts as text."""
MAX_PREFIX = 256
"""A data URL's comma is within this many bytes of its start."""
_NOT_BASE64 = b" ", b",", b":", b"[", b"{"
_BACKSLASH = ord("\\")


def split_off_base64(body: bytes | bytearray) -> tuple[list[memoryview], int]:
    """Return the pieces of the body that are left if its long base64 strings are emptied, and those strings' size."""
    view = memoryview(body)
    pieces = []
    position = 0
    for start, end in _base64_ranges(body):
        pieces.append(view[position:start])
        position = end
    pieces.append(view[position:])
    return pieces, len(body) - sum(map(len, pieces))


def _base64_ranges(body: bytes | bytearray) -> Iterator[tuple[int, int]]:
    closing = 0
    while (inside := closing + MIN_LENGTH) < len(body):
        opening = body.rfind(b'"', closing, inside)
        closing = body.find(b'"', inside)
        if closing < 0:
            return
        if opening < 0 or closing - opening <= MIN_LENGTH or _BACKSLASH in (body[opening - 1], body[closing - 1]):
            continue
        start = max(opening, body.find(b",", opening, opening + MAX_PREFIX)) + 1
        if not any(body.find(byte, start, closing) >= 0 for byte in _NOT_BASE64) and _is_narrow(body, opening, closing):
            yield start, closing


def _is_narrow(body: bytes | bytearray, start: int, end: int) -> bool:
    """Whether Python keeps this string in one byte for each character. .NET's clients escape base64's plus signs."""
    if np.frombuffer(body, np.uint8, end - start, start).max() >= 0x80:
        return False
    has_escapes = body.find(b"\\", start, end) >= 0
    return not has_escapes or body.count(b"\\u", start, end) == body.count(b"\\u00", start, end)
