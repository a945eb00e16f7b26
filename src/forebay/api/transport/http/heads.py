"""A request's head, which is its first line and its headers, and the work that depends on nothing else.

A client that calls one model sends the same head again and again. A connection therefore keeps its last head, and
whatever was derived from that: the route, the access decision, the headers that a handler needs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import unquote

import httptools
from starlette.types import Scope

from forebay.runtime.errors import Code, ForebayError, InvalidRequest

T = TypeVar("T")
MAX_HEAD_BYTES = 16 << 10
MAX_HEADERS = 100
DERIVED = "forebay.derived"
"""Requests with the same head on one connection share the dictionary under this key of their ASGI scopes."""
_HEAD_END = b"\r\n\r\n"


@dataclass(frozen=True, slots=True)
class Head:
    raw: bytes
    scope: Scope
    """Each request gets a copy of this."""
    body_length: int | None
    """This is None if the body is chunked."""
    keep_alive: bool
    expects_continue: bool


def once_per_head(scope: Scope, derive: Callable[[Scope], T]) -> T:
    """Return `derive(scope)`, which must depend only on the head and the connection. Later requests share it."""
    derived: dict[object, T] | None = scope.get(DERIVED)
    if derived is None:  # The request did not come through one of our connections.
        return derive(scope)
    if derive not in derived:
        derived[derive] = derive(scope)
    return derived[derive]


def invalid_http() -> ForebayError:
    return InvalidRequest("The request is not valid HTTP/1.1. Check the client, and that its URL is http://.")


def head_too_large() -> ForebayError:
    message = f"The request has over {MAX_HEADERS} headers, or {MAX_HEAD_BYTES} bytes of them. Send fewer."
    return ForebayError(message, code=Code.HEADERS_TOO_LARGE)


class _Fields:
    """Collects what the parser finds. It has no reference to the parser, so that the two form no cycle."""

    def __init__(self) -> None:
        self.url = b""
        self.headers: list[tuple[bytes, bytes]] = []

    def on_url(self, piece: bytes) -> None:
        self.url += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) <= MAX_HEADERS:
            self.headers.append((name.lower(), value.rstrip(b" \t")))


class HeadReader:
    """Parses one head as it arrives, so that what is not HTTP is refused from its first bytes."""

    def __init__(self, connection_scope: Scope) -> None:
        self._connection_scope = connection_scope
        self._raw = bytearray()
        self._fields = _Fields()
        self._parser = httptools.HttpRequestParser(self._fields)

    @property
    def method_and_url(self) -> tuple[str, str]:
        """These are as much as has arrived."""
        return self._parser.get_method().decode(), self._fields.url.decode("latin-1")

    def feed(self, data: bytes) -> tuple[Head, bytes] | None:
        """Return the head once it is complete, with the data that follows it. Raise if it is invalid or too large."""
        start = len(self._raw)
        self._raw += data[: MAX_HEAD_BYTES - start]
        end = self._raw.find(_HEAD_END, max(0, start - len(_HEAD_END)))
        if end >= 0:
            del self._raw[end + len(_HEAD_END) :]
        used = len(self._raw) - start
        try:
            self._parser.feed_data(data[:used])
        except httptools.HttpParserUpgrade:
            pass  # Java's client offers HTTP/2 this way. We decline by answering in HTTP/1.1.
        except httptools.HttpParserError:
            raise invalid_http() from None
        if len(self._fields.headers) > MAX_HEADERS or (end < 0 and len(self._raw) == MAX_HEAD_BYTES):
            raise head_too_large()
        if end < 0:
            return None
        try:
            return self._head(), data[used:]
        except (httptools.HttpParserError, ValueError):
            raise invalid_http() from None

    def _head(self) -> Head:
        url = httptools.parse_url(self._fields.url)
        raw_path = url.path or b"/"
        version = self._parser.get_http_version()
        headers = dict(self._fields.headers)
        scope: dict[str, Any] = {
            **self._connection_scope,
            "http_version": version,
            "method": self._parser.get_method().decode(),
            "path": unquote(raw_path.decode("ascii")),
            "raw_path": raw_path,
            "query_string": url.query or b"",
            "headers": self._fields.headers,
            DERIVED: {},
        }
        # The parser has refused any transfer coding that does not end in chunked, and one that comes with a length.
        chunked = any(name == b"transfer-encoding" and value for name, value in self._fields.headers)
        closes = any(name == b"connection" and b"close" in value.lower() for name, value in self._fields.headers)
        return Head(
            raw=bytes(self._raw),
            scope=scope,
            body_length=None if chunked else int(headers.get(b"content-length", 0)),
            keep_alive=version == "1.1" and not closes,
            expects_continue=version == "1.1" and headers.get(b"expect", b"").lower() == b"100-continue",
        )
