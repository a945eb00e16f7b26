"""Reading a file of requests, a line at a time."""

import codecs
import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import BinaryIO, NamedTuple

import msgspec
from msgspec import Raw

from forebay.api.transport.http.bodies import replace_lone_surrogates
from forebay.config.sizes import format_size
from forebay.memory.limits import IMAGE_BODY, MIB

URLS = (
    *("/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/responses"),
    *("/rerank", "/v1/rerank", "/v2/rerank", "/score", "/v1/score", "/classify"),
)
MAX_LINE_LENGTH = IMAGE_BODY.max_mib * MIB
"""Lines are indexed before the model is known, so this is the most that any model takes. Routes apply their own."""
MAX_ID_LENGTH = 1024
NULL = Raw(b"null")
IMAGE_PART = re.compile(rb'"type"\s*:\s*"(?:image|image_url|input_image)"')
"""This cannot match inside a string, where quotes are escaped."""


class BatchLine(NamedTuple):
    number: int
    offset: int
    size: int
    head: bytes
    """The line's bytes, or only the first of them if it is too long."""
    has_newline: bool


class Addons(NamedTuple):
    """What a line uses beside the language model. Its `model` may name a LoRA adapter."""

    model: str | None = None
    prefix_id: str | None = None
    has_images: bool = False


@dataclass(frozen=True)
class BatchRequest:
    custom_id: str
    url: str
    body: memoryview
    """A part of the line, not a copy."""
    model: str | None
    prefix_id: str | None

    @cached_property
    def addons(self) -> Addons:
        return Addons(self.model, self.prefix_id, IMAGE_PART.search(self.body) is not None)

    @property
    def digest(self) -> str:
        digest = hashlib.sha256(msgspec.json.encode([self.custom_id, self.url]))
        digest.update(self.body)
        return digest.hexdigest()[:32]


@dataclass(frozen=True)
class LineError:
    code: str
    message: str
    custom_id: str | None = None


class _Envelope(msgspec.Struct):
    """Fields stay undecoded, so that one bad field does not hide the custom_id, nor a huge one take memory."""

    custom_id: Raw = NULL
    method: Raw = NULL
    url: Raw = NULL
    body: Raw = NULL


class _Body(msgspec.Struct):
    model: Raw = NULL
    prefix_id: Raw = NULL
    stream: Raw = NULL


def read_lines(file: BinaryIO, max_head: int) -> Iterator[BatchLine]:
    """Yield the lines that are not blank, each with no more than its first `max_head` bytes."""
    number = 0
    offset = 0
    while head := file.readline(max_head):
        number += 1
        size = len(head)
        piece = head
        while not piece.endswith(b"\n") and (piece := file.readline(MIB)):
            size += len(piece)
        if size > len(head) or head.removeprefix(codecs.BOM_UTF8).strip():
            yield BatchLine(number, offset, size, head, piece.endswith(b"\n"))
        offset += size


def parse(line: BatchLine) -> BatchRequest | LineError:
    if line.size > len(line.head):
        return LineError(
            "line_too_long", f"The line is over the limit of {format_size(MAX_LINE_LENGTH)}. Send less at once."
        )
    try:
        fields = _decode(line.head)
    except UnicodeDecodeError as error:
        return LineError("invalid_encoding", f"The line is not UTF-8 (byte {error.start}). Save the file as UTF-8.")
    except (msgspec.DecodeError, RecursionError) as error:
        return LineError(
            "invalid_json_line", f"The line is not a JSON object ({error}). Put one whole object on each line."
        )
    custom_id = _text(fields.custom_id)
    if not custom_id or len(custom_id) > MAX_ID_LENGTH:
        return LineError(
            "invalid_custom_id", f"The line needs a custom_id: a string of 1 to {MAX_ID_LENGTH} characters."
        )
    if _text(fields.method) != "POST":
        return LineError("invalid_method", f'The method is {_shown(fields.method)}, but must be "POST".', custom_id)
    url = _text(fields.url)
    if url not in URLS:
        return LineError(
            "invalid_url", f"The url is {_shown(fields.url)}, but must be one of {', '.join(URLS)}.", custom_id
        )
    body = memoryview(fields.body)
    if body[0] != ord("{"):
        return LineError("invalid_body", f"The body is {_shown(fields.body)}, but must be a JSON object.", custom_id)
    settings = msgspec.json.decode(body, type=_Body)
    if settings.stream == Raw(b"true"):
        return LineError("invalid_body", "A batch cannot stream. Leave stream out of the body.", custom_id)
    return BatchRequest(custom_id, url, body, _text(settings.model) or None, _text(settings.prefix_id) or None)


def _decode(source: bytes) -> _Envelope:
    """A lone surrogate's escape becomes U+FFFD, as it does over HTTP."""
    line = memoryview(source)[len(codecs.BOM_UTF8) if source.startswith(codecs.BOM_UTF8) else 0 :]
    utf8 = codecs.getincrementaldecoder("utf-8")()  # msgspec does not check the fields that stay undecoded.
    for start in range(0, len(line), MIB):
        unfinished, _ = utf8.getstate()
        try:
            utf8.decode(line[start : start + MIB], final=start + MIB >= len(line))
        except UnicodeDecodeError as error:
            error.start += start - len(unfinished)
            raise
    try:
        return msgspec.json.decode(line, type=_Envelope)
    except msgspec.DecodeError:
        repaired = bytearray(line)
    for _step in replace_lone_surrogates(memoryview(repaired)):
        pass
    return msgspec.json.decode(repaired, type=_Envelope)


def _text(value: Raw) -> str:
    """Return the value if it is a string, and otherwise an empty string."""
    try:
        return msgspec.json.decode(value, type=str)
    except msgspec.DecodeError:
        return ""


def _shown(value: Raw) -> str:
    return "missing" if value == NULL else bytes(value)[:80].decode(errors="ignore")
