"""A picture as it waits in a request: its file's bytes, and what the file's header says."""

import binascii
import hashlib
import re
import time
from dataclasses import dataclass, field
from io import BytesIO

from forebay.inputs.images.formats import Header, read_header
from forebay.runtime.errors import InvalidRequest

_URL_SAFE_TO_STANDARD = bytes.maketrans(b"-_", b"+/")
_WHITESPACE = b" \t\r\n"
_URL_ESCAPES = {b"%2B": b"+", b"%2F": b"/", b"%3D": b"=", b"%0A": b"", b"%0D": b""}
_DATA_URL = re.compile(r"\s{0,99}data:(?P<type>[^,]{0,999}),?", re.IGNORECASE)
SLICE_CHARACTERS = 1 << 17
"""Decoding in slices bounds both the copies of the text and the time for which a thread holds the GIL."""
_HANDOVER_SECONDS = 1e-5
"""A pause after each slice hands the GIL to the event loop, which would otherwise wait 5 ms for it at every socket."""


@dataclass(frozen=True, slots=True)
class Image:
    """A compressed picture. Making one decodes nothing, but hashes every byte, so do it off the event loop."""

    data: bytes = field(repr=False, compare=False)
    digest: bytes
    """The SHA-256 of `data`."""
    header: Header

    @classmethod
    def from_bytes(cls, data: bytes, field: str | None = None) -> "Image":
        """Raises InvalidRequest, naming `field`, unless the bytes are a file of a known format and a bounded size."""
        try:
            header = read_header(data)
        except InvalidRequest as error:
            error.field = field
            raise
        return cls(data, hashlib.sha256(data).digest(), header)

    @classmethod
    def from_base64(cls, text: str, field: str | None = None) -> "Image":
        """Takes bare base64 or a data URL."""
        return cls.from_bytes(decode_base64(text, field), field)

    @property
    def width(self) -> int:
        """The width of the upright picture."""
        return self.header.width

    @property
    def height(self) -> int:
        return self.header.height


def decode_base64(text: str, field: str | None = None) -> bytes:
    """Returns the bytes of bare base64 or of a data URL, whose media type is ignored.

    The base64 may have line breaks, lack its padding, or use the URL-safe alphabet.
    """
    url = _DATA_URL.match(text)
    if url and not url["type"].rstrip().lower().endswith(";base64"):
        raise InvalidRequest("The image's data URL must look like data:image/png;base64,DATA.", field)
    decoded = BytesIO()
    pending = b""
    try:
        for start in range(url.end() if url else 0, len(text), SLICE_CHARACTERS):
            pending = _standardize(pending + text[start : start + SLICE_CHARACTERS].encode("ascii"))
            whole = max(0, len(pending) - 6) // 4 * 4  # The rest may hold padding, and half of a URL's escape.
            decoded.write(binascii.a2b_base64(pending[:whole], strict_mode=True))
            pending = pending[whole:]
            time.sleep(_HANDOVER_SECONDS)
        pending = pending.rstrip(b"=")
        decoded.write(binascii.a2b_base64(pending + b"=" * (-len(pending) % 4), strict_mode=True))
    except ValueError:
        raise InvalidRequest(
            "The image is not valid base64. Send the file's bytes in base64, not its name.", field
        ) from None
    return decoded.getvalue()


def _standardize(encoded: bytes) -> bytes:
    if b"%" in encoded:  # A URL encoder has been through it.
        for escape, character in _URL_ESCAPES.items():
            encoded = encoded.replace(escape, character).replace(escape.lower(), character)
    return encoded.translate(_URL_SAFE_TO_STANDARD, _WHITESPACE)
