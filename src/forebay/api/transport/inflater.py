"""Inflating a compressed request in pieces, so that its reader can refuse it before it has taken much memory."""

import zlib
from collections.abc import Iterator

from forebay.runtime.errors import Code, ForebayError, InvalidRequest, quoted

PIECE_BYTES = 256 << 10


class Inflater:
    def __init__(self, encoding: str) -> None:
        if encoding not in ("gzip", "deflate"):
            raise ForebayError(
                f"The encoding {quoted(encoding)} is not implemented. Use gzip or deflate.",
                code=Code.UNSUPPORTED_ENCODING,
            )
        self._encoding = encoding
        self._zlib = zlib.decompressobj(32 + zlib.MAX_WBITS)  # This reads either format.

    def feed(self, data: bytes | bytearray) -> Iterator[bytes]:
        """Yield what the data inflates to. No step takes in or gives out more than `PIECE_BYTES`."""
        for start in range(0, len(data), PIECE_BYTES):
            rest = data[start : start + PIECE_BYTES]
            while piece := self._inflate(rest):
                yield piece
                rest = self._zlib.unconsumed_tail

    def finish(self) -> None:
        if not self._zlib.eof:
            raise self._invalid("it stops short")

    def _inflate(self, data: bytes | bytearray) -> bytes:
        try:
            piece = self._zlib.decompress(data, PIECE_BYTES)
        except zlib.error as error:
            raise self._invalid(str(error)) from None
        if self._zlib.unused_data:
            raise self._invalid("there is more after its end")
        return piece

    def _invalid(self, cause: str) -> InvalidRequest:
        return InvalidRequest(f"The request is not valid {self._encoding}: {cause}. Check the client.")
