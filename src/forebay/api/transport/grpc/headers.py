"""A call's request headers, and the header blocks of its response."""

import logging
import re
import string
from dataclasses import dataclass
from urllib.parse import quote

import hpack
from grpc import StatusCode

from forebay.api.transport.grpc.frames import ErrorCode, ProtocolError

logging.getLogger("hpack").setLevel(logging.INFO)  # Below that it logs every header, and so the API keys.

MAX_METADATA_BYTES = 8 << 10
"""A call with more is refused. As in HTTP/2, each header counts for its name, its value and 32 bytes."""
MAX_BLOCK_BYTES = 32 << 10
"""Headers over this size are not decoded. That leaves HPACK's table unknown, so it ends the connection."""
MAX_REMEMBERED_BYTES = 4 << 10
MAX_DETAILS_BYTES = 7200
"""A client drops trailers of over 8 KiB."""
_TIMEOUT = re.compile(r"([0-9]{1,18})([HMSmun])")
_UNIT_SECONDS = {"H": 3600, "M": 60, "S": 1, "m": 1e-3, "u": 1e-6, "n": 1e-9}
_MAX_TIMEOUT_SECONDS = 1e8
_UNESCAPED = string.punctuation.replace("%", " ")


@dataclass(frozen=True, slots=True)
class RequestHeaders:
    metadata: dict[str, str]
    """Every header, by its name. Calls that sent the same block share this, so nothing may change it."""
    size: int
    is_grpc: bool
    timeout: float | None
    """The seconds from the call's arrival to its deadline."""


class HeaderDecoder:
    """Decodes the header blocks of one connection.

    A client sends the same block for call after call. A block means the same for as long as HPACK's table stays the
    same, so until that changes, the block is decoded only once.
    """

    def __init__(self) -> None:
        self.remembered: dict[bytes, RequestHeaders] = {}
        self._remembered_bytes = 0
        self._decoder = hpack.Decoder(MAX_BLOCK_BYTES)

    def decode(self, block: bytes) -> RequestHeaders:
        table = self._decoder.header_table
        before = table.maxsize, list(table.dynamic_entries)
        try:
            fields = self._decoder.decode(block, raw=True)
        except hpack.OversizedHeaderListError:
            raise headers_too_large() from None
        except hpack.HPACKError:
            raise ProtocolError("A header block is not valid HPACK.", ErrorCode.COMPRESSION_ERROR) from None
        headers = _read_fields([(str(name, "latin-1"), str(value, "latin-1")) for name, value in fields])
        size = len(block) + headers.size
        same_table = before == (table.maxsize, list(table.dynamic_entries))
        if not same_table or self._remembered_bytes + size > MAX_REMEMBERED_BYTES:
            self.remembered.clear()
            self._remembered_bytes = 0
        if same_table and headers.is_grpc and size <= MAX_REMEMBERED_BYTES:
            self.remembered[block] = headers
            self._remembered_bytes += size
        return headers


def headers_too_large() -> ProtocolError:
    return ProtocolError(f"A call has over {MAX_BLOCK_BYTES} bytes of headers.", ErrorCode.ENHANCE_YOUR_CALM)


def _read_fields(fields: list[tuple[str, str]]) -> RequestHeaders:
    metadata = dict(fields)
    size = sum(len(name) + len(value) + 32 for name, value in fields)
    is_grpc = metadata.get(":method") == "POST" and metadata.get("content-type", "").startswith("application/grpc")
    given = _TIMEOUT.fullmatch(metadata.get("grpc-timeout", ""))
    timeout = min(int(given[1]) * _UNIT_SECONDS[given[2]], _MAX_TIMEOUT_SECONDS) if given else None
    return RequestHeaders(metadata, size, is_grpc, timeout)


def encode(fields: dict[str, str]) -> bytes:
    """Encode headers without HPACK's table, so that the bytes are valid on any connection at any time."""
    return hpack.Encoder().encode([hpack.NeverIndexedHeaderTuple(*field) for field in fields.items()], huffman=False)


def encode_status(status: StatusCode, details: str = "") -> bytes:
    fields = {"grpc-status": str(status.value[0])}
    if details:
        fields["grpc-message"] = _escape(details[:MAX_DETAILS_BYTES])
    return encode(fields)


def _escape(details: str) -> str:
    """Percent-encode as much of the text as fits. A header's value may not begin or end with a space."""
    escaped = re.sub(r"^ | $", "%20", quote(details, _UNESCAPED, errors="replace"))
    return escaped if len(escaped) <= MAX_DETAILS_BYTES else _escape(details[: len(details) * 3 // 4])


_EMPTY_TABLE = b"\x20"
"""This sets the size of our HPACK table to 0, which satisfies any limit that a client has set on it."""
RESPONSE = _EMPTY_TABLE + encode(
    {":status": "200", "content-type": "application/grpc", "grpc-accept-encoding": "identity,deflate,gzip"}
)
NOT_GRPC_RESPONSE = _EMPTY_TABLE + encode({":status": "415"})
STATUS_OK = encode_status(StatusCode.OK)
