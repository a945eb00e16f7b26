"""A picture as it waits in a request: its file's bytes, and what the file's header says."""

import binascii
import hashlib
from dataclasses import dataclass, field
from urllib.parse import unquote_to_bytes

from forebay.inputs.images.formats import Header, read_header
from forebay.runtime.errors import InvalidRequest

_URL_SAFE_TO_STANDARD = bytes.maketrans(b"-_", b"+/")
_WHITESPACE = b" \t\r\n"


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
    encoded = text.encode(errors="replace").lstrip()
    if encoded[:5].lower() == b"data:":
        media_type, _, encoded = encoded.partition(b",")
        if not media_type.rstrip().lower().endswith(b";base64"):
            raise InvalidRequest("The image's data URL must look like data:image/png;base64,DATA.", field)
        for escape in (b"%2B", b"%2F", b"%3D", b"%0A", b"%0D"):  # A URL encoder may have been through it.
            character = unquote_to_bytes(escape)
            encoded = encoded.replace(escape, character).replace(escape.lower(), character)
    encoded = encoded.translate(_URL_SAFE_TO_STANDARD, _WHITESPACE).rstrip(b"=")
    try:
        return binascii.a2b_base64(encoded + b"=" * (-len(encoded) % 4), strict_mode=True)
    except binascii.Error:
        raise InvalidRequest(
            "The image is not valid base64. Send the file's bytes in base64, not its name.", field
        ) from None
