"""Responses of any size in constant memory: JSON that is made as it is sent, whole or as a stream of events."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from types import GeneratorType

import msgspec
from starlette.responses import Response
from starlette.types import Send

EVENT_STREAM = "text/event-stream"
NDJSON = "application/x-ndjson"
KEEP_ALIVE_SECONDS = 5
KEEP_ALIVE = "forebay.keep_alive"
"""A stream's first ASGI message has its keep-alive under this key, and a message that sends one has True there.

A replica leaves keep-alives out, since their timing differs between runs, and its gateway sends them instead.
"""
COMMENT = b": waiting\n\n"
PIECE = 8 << 10
"""This many bytes are made and sent between two turns of the event loop."""
MAX_PARTS = 1024
"""A piece ends after this many parts too, since tokens that add no text take time all the same."""
_TEXT_SLICE = PIECE // 8
"""This many characters fit in a piece even if each is escaped."""


@dataclass(frozen=True, slots=True)
class Items:
    """A JSON array whose items are small, and are made one at a time."""

    items: Iterable[object]


@dataclass(frozen=True, slots=True)
class Text:
    """A JSON string that is made from its parts."""

    parts: Iterable[str]


@dataclass(frozen=True, slots=True)
class Encoded:
    """A value that is JSON already, in parts."""

    parts: Iterable[bytes]


@dataclass(frozen=True, slots=True)
class NamedEvent:
    """The parts of a server-sent event that has a name."""

    name: str
    parts: Iterable[bytes]

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.parts)


@dataclass(frozen=True, slots=True)
class Framing:
    """How the events of a stream are told apart."""

    media_type: str
    opening: bytes
    closing: bytes

    def frame(self, event: Iterable[bytes]) -> Iterator[bytes]:
        name = f"event: {event.name}\n".encode() if isinstance(event, NamedEvent) else b""
        return chain([name, self.opening], event, [self.closing])


SERVER_SENT_EVENTS = Framing(EVENT_STREAM, b"data: ", b"\n\n")
JSON_LINES = Framing(NDJSON, b"", b"\n")
FRAMINGS = {framing.media_type.encode(): framing for framing in (SERVER_SENT_EVENTS, JSON_LINES)}
encode = msgspec.json.Encoder().encode


def json_response(content: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(encode(content), status, headers, "application/json")


def json_parts(value: object) -> Iterator[bytes]:
    """Encode a value lazily. It may have `Items`, `Text` and `Encoded` anywhere in its dicts, lists and generators."""
    match value:
        case Text(parts):
            yield b'"'
            for part in parts:
                for start in range(0, len(part) or 1, _TEXT_SLICE):
                    yield encode(part[start : start + _TEXT_SLICE])[1:-1]
            yield b'"'
        case Items(items):
            yield b"["
            for index, item in enumerate(items):
                yield b"," + encode(item) if index else encode(item)
            yield b"]"
        case Encoded(parts):
            yield from parts
        case list() | GeneratorType():
            yield b"["
            for index, item in enumerate(value):
                yield b"," if index else b""
                yield from json_parts(item)
            yield b"]"
        case dict():
            yield b"{"
            for index, (key, item) in enumerate(value.items()):
                yield b"%b%b:" % (b"," if index else b"", encode(key))
                yield from json_parts(item)
            yield b"}"
        case _:
            yield encode(value)


async def send_json(send: Send, value: object) -> None:
    await send_parts(send, json_parts(value), {b"content-type": b"application/json"})


async def send_whole(send: Send, body: bytes, headers: dict[bytes, bytes]) -> None:
    length = (b"content-length", b"%d" % len(body))
    await send({"type": "http.response.start", "status": 200, "headers": [*headers.items(), length]})
    await send({"type": "http.response.body", "body": body})


async def send_parts(send: Send, parts: Iterable[bytes | memoryview], headers: dict[bytes, bytes]) -> None:
    """A response that fits in one piece gets a Content-Length, and a longer one is chunked."""
    for index, (piece, more) in enumerate(_pieces(parts)):
        if index == 0:
            length = {} if more else {b"content-length": b"%d" % len(piece)}
            await send({"type": "http.response.start", "status": 200, "headers": [*(headers | length).items()]})
        await _write(send, piece, more)
        if more:
            await asyncio.sleep(0)


async def send_events(
    send: Send,
    events: AsyncIterator[Iterable[bytes]],
    framing: Framing = SERVER_SENT_EVENTS,
    keep_alive: Iterable[bytes] | None = None,
) -> None:
    """Send events, each of which comes in parts.

    The `keep_alive` event, or else a comment, fills silences, so that nothing times out during a long prompt.
    """
    filler = COMMENT if keep_alive is None else b"".join(framing.frame(keep_alive))
    sent_recently = False
    within_event = False

    async def fill_silences() -> None:
        nonlocal sent_recently
        while True:
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            if not (sent_recently or within_event):
                await send({"type": "http.response.body", "body": filler, "more_body": True, KEEP_ALIVE: True})
            sent_recently = False

    media_type = framing.media_type.encode()
    headers = [(b"content-type", media_type), (b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]
    await send({"type": "http.response.start", "status": 200, "headers": headers, KEEP_ALIVE: filler})
    filling = asyncio.create_task(fill_silences())
    bytes_since_yield = 0
    try:
        async for parts in events:
            sent_recently = True
            within_event = True
            for piece, more in _pieces(framing.frame(parts)):
                await _write(send, piece)
                bytes_since_yield += len(piece)
                if more or bytes_since_yield >= PIECE:
                    bytes_since_yield = 0
                    await asyncio.sleep(0)
            within_event = False
    finally:
        filling.cancel()
    await _write(send, b"", more=False)


def _pieces(parts: Iterable[bytes | memoryview]) -> Iterator[tuple[bytes, bool]]:
    """Join parts into pieces, and yield each with whether another follows."""
    piece = bytearray()
    for count, part in enumerate(parts, 1):
        if len(piece) >= PIECE or count % MAX_PARTS == 0:
            yield bytes(piece), True
            piece.clear()
        piece += part
    yield bytes(piece), False


async def _write(send: Send, body: bytes, more: bool = True) -> None:
    await send({"type": "http.response.body", "body": body, "more_body": more})
