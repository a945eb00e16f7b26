"""JSON request bodies: read once there is room for their bytes, and decoded once there is room for their values."""

import asyncio
import codecs
import json
import math
import re
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import msgspec
from starlette.requests import ClientDisconnect, Request

from forebay.api.transport.client_timer import client_timeout
from forebay.api.transport.http.base64_strings import MIN_LENGTH, split_off_base64
from forebay.api.transport.http.exchange import SOCKET_BUFFER_BYTES, TAKE_BODY
from forebay.config.sizes import format_size
from forebay.memory.accounts import Account, Charge
from forebay.memory.limits import BASE64_EXPANSION, JSON_EXPANSION, MIN_BYTES_PER_SECOND
from forebay.runtime.errors import Code, ForebayError, InvalidRequest
from forebay.runtime.threads import in_thread
from forebay.serving.client import CLIENT

T = TypeVar("T")
MAX_CONTAINERS = 1 << 16
"""Decoding holds the interpreter's lock, and 8 MiB of empty arrays would pause every stream for 4 s."""
VALUE_BYTES = 96
"""A list's item, a key or a value takes this much once it is decoded, with the copy that an API makes."""
CONTAINER_BYTES = 512
"""An array or an object takes this much, likewise."""
MAX_PATH_LENGTH = 256
SCAN_BYTES = 32 << 10
ESCAPES_PER_YIELD = 1024
# The first two alternatives consume what only looks like a lone surrogate: an escaped backslash, and a whole pair.
_SURROGATE_ESCAPE = re.compile(
    rb"\\(?:\\|u[dD](?:[89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|(?P<lone>[89a-fA-F][0-9a-fA-F]{2})))"
)
_EXPLAINER = ThreadPoolExecutor(1, "explain")


@dataclass(frozen=True)
class BodyReader:
    bodies: Account
    parsing: Account
    max_bytes: int
    timeout: float
    max_text_bytes: int | None = None
    """A lower limit on the part of a body that is not images."""

    async def read(self, request: Request, body_type: type[T], held: ExitStack) -> tuple[T, Charge]:
        """Return the body and its charge, which lasts until `held` closes and has room for rendering its text."""
        with ExitStack() as raw:
            body = await self._receive(request, raw)
            rest, image_bytes = without_images(body, self.max_text_bytes)
            text_bytes = image_bytes + text_size(rest)
            containers, value_bytes = weigh(rest)
            del rest  # It is a copy, which no charge covers during the wait.
            max_charge = self.parsing.largest
            size = min(text_bytes + value_bytes, max_charge)
            charge = held.enter_context(await self.parsing.reserve(size, client=CLIENT.get().id))
            if containers > MAX_CONTAINERS or text_bytes + value_bytes > max_charge:
                # The quick estimate counted the punctuation inside strings too.
                containers, value_bytes = weigh_outside_strings(without_images(body)[0])
                if containers > MAX_CONTAINERS:
                    raise _too_large(f"has over {MAX_CONTAINERS} arrays and objects")
                if text_bytes + value_bytes > max_charge:
                    raise _too_large(f"has more values than fit in {format_size(max_charge)} once decoded")
            return await decode(body, body_type, explain=not image_bytes), charge

    async def _receive(self, request: Request, held: ExitStack) -> bytearray:
        """A body that fits in its connection's buffer needs no charge, so it never waits behind a slow upload."""
        body = bytearray()
        async for piece in pieces(request, self.max_bytes, self.timeout):
            if len(body) <= SOCKET_BUFFER_BYTES < len(body) + len(piece):
                declared = int(request.headers.get("content-length", self.max_bytes))
                size = declared * 9 // 8  # A growing bytearray allocates an eighth ahead.
                held.enter_context(await self.bodies.reserve(size, client=CLIENT.get().id))
            body += piece
        return body


def take_arrived(request: Request) -> bytes | None:
    """Return a body that has all arrived, as a small one usually has by the time that its handler starts."""
    take = request.scope.get(TAKE_BODY)
    return take() if take else None


async def pieces(request: Request, max_bytes: int, timeout: float, remedy: str = "") -> AsyncIterator[bytes]:
    """Yield a body as it arrives. Only the time spent waiting for the client counts against its timeout."""
    check_length(int(request.headers.get("content-length", 0)), max_bytes, remedy)
    arrived = take_arrived(request)
    if arrived is not None:
        check_length(len(arrived), max_bytes, remedy)
        yield arrived
        return
    size = 0
    seconds_left = timeout
    more = True
    while more:
        try:
            async with client_timeout(seconds_left) as timer:
                message = await request.receive()
        except TimeoutError:
            late = (
                f"The request body did not arrive within {timeout + size / MIN_BYTES_PER_SECOND:.0f} s. Send it again."
            )
            raise ForebayError(late, code=Code.CLIENT_TIMEOUT) from None
        if message["type"] != "http.request":
            raise ClientDisconnect
        seconds_left = timer.seconds_left + len(message["body"]) / MIN_BYTES_PER_SECOND
        more = message["more_body"]
        size += len(message["body"])
        check_length(size, max_bytes, remedy)
        yield message["body"]


def check_length(length: int, max_bytes: int, remedy: str = "") -> None:
    if length > max_bytes:
        raise _too_large(f"is over the limit of {format_size(max_bytes)}", remedy)


def _too_large(problem: str, remedy: str = "") -> ForebayError:
    return ForebayError(f"The request body {problem}. Send less at once{remedy}.", code=Code.BODY_TOO_LARGE)


def without_images(source: bytes | bytearray, max_bytes: int | None = None) -> tuple[bytes | bytearray, int]:
    """Return some JSON with its long base64 strings emptied, and the bytes that those take as they are decoded."""
    if len(source) <= MIN_LENGTH:
        return source, 0
    rest, base64_bytes = split_off_base64(source)
    if max_bytes and len(source) - base64_bytes > max_bytes:
        raise _too_large(f"has over {format_size(max_bytes)} that is not images")
    return b"".join(rest) if base64_bytes else source, int(BASE64_EXPANSION * base64_bytes)


def text_size(source: bytes | bytearray) -> int:
    """Return the bytes that the text in some JSON takes once it is decoded, with room to render and tokenize it."""
    narrow = source.isascii() and b"\\u" not in source  # One emoji makes every character of a string 4 bytes.
    return len(source) * (JSON_EXPANSION // 2 if narrow else JSON_EXPANSION - 1)


def weigh(source: bytes | bytearray) -> tuple[int, int]:
    """Return upper bounds on the arrays and objects in some JSON, and on its decoded bytes apart from its text."""
    containers = source.count(b"[") + source.count(b"{")
    return containers, CONTAINER_BYTES * containers + VALUE_BYTES * (source.count(b",") + source.count(b":"))


def weigh_outside_strings(body: bytes | bytearray) -> tuple[int, int]:
    """Like `weigh`, but slower, and without counting the punctuation inside strings."""
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    containers = 0
    value_bytes = 0
    quotes = 0
    for start in range(0, len(unescaped), SCAN_BYTES):
        parts = bytes(unescaped[start : start + SCAN_BYTES]).split(b'"')
        more_containers, more_bytes = weigh(b"".join(parts[quotes % 2 :: 2]))
        containers += more_containers
        value_bytes += more_bytes
        quotes += len(parts) - 1
    return containers, value_bytes


async def decode(body: bytes | bytearray | memoryview, body_type: type[T], explain: bool) -> T:
    """Decode JSON. A lone surrogate's escape becomes U+FFFD, and is overwritten in `body` if that is writable.

    With `explain`, a syntax error is traced to its field, which takes the memory of decoding everything.
    """
    source = memoryview(body)
    if bytes(source[: len(codecs.BOM_UTF8)]) == codecs.BOM_UTF8:
        source = source[len(codecs.BOM_UTF8) :]
    try:
        try:
            return msgspec.json.decode(source, type=body_type)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:  # Only a body that fails pays for the search for surrogates.
            if source.readonly:
                source = memoryview(bytearray(source))
                body = source
        for _ in replace_lone_surrogates(source):
            await asyncio.sleep(0)
        return msgspec.json.decode(source, type=body_type)
    except msgspec.ValidationError as error:
        raise invalid_field(error) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise await in_thread(_EXPLAINER, partial(_explain, body if explain else b"", str(error))) from None


def replace_lone_surrogates(source: memoryview) -> Iterator[None]:
    """Overwrite each lone surrogate's escape with U+FFFD's, which has the same length, so nothing is copied.

    A JavaScript client that shortens a text can cut an emoji in two, and write the remaining half as an escape such
    as `\\ud83c`. JSON's grammar allows that, but msgspec refuses it, so it has to be mended before decoding.

    The work happens as the result is iterated. It yields every so often, so that a caller can let other tasks run.
    """
    for count, escape in enumerate(_SURROGATE_ESCAPE.finditer(source), 1):
        if escape["lone"]:
            source[escape.start() : escape.end()] = rb"\ufffd"
        if count % ESCAPES_PER_YIELD == 0:
            yield


def invalid_field(error: msgspec.ValidationError, within: str = "") -> InvalidRequest:
    """Reword msgspec's error. `within` is the path of the value that was checked, if that is not the whole body."""
    problem, _, location = str(error).replace("`", "").partition(" - at ")
    path = within + location.rpartition("$")[2].removesuffix("[...]")
    if missing := re.fullmatch(r"Object missing required field (\w+)", problem):
        path = f"{path}.{missing[1]}"
        problem = "This field is required"
    field = path.removeprefix(".") or None
    return InvalidRequest(f"{field or 'The request body'} is invalid. {problem}.", field)


def _explain(body: bytes | bytearray | memoryview, error: str) -> InvalidRequest:
    """Many clients write NaN. Python's lenient parser can tell which field holds one."""
    try:
        text = str(body, "utf-8-sig")
    except UnicodeDecodeError as unicode_error:
        return InvalidRequest(f"The request body is not UTF-8 (byte {unicode_error.start}). Send it as UTF-8.")
    with suppress(ValueError, RecursionError):
        for path in _non_finite_paths(json.loads(text), ""):
            field = path.removeprefix(".").encode(errors="replace").decode() or None
            return InvalidRequest(
                f"{field or 'The request body'} holds NaN or an infinity, which JSON does not allow. Remove it.", field
            )
    return InvalidRequest(f"The request body is not valid JSON ({error}). Send one JSON object.")


def _non_finite_paths(value: object, path: str) -> Iterator[str]:
    if isinstance(value, float) and not math.isfinite(value):
        yield path
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _non_finite_paths(item, f"{path}.{key[:64]}"[:MAX_PATH_LENGTH])
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _non_finite_paths(item, f"{path}[{index}]"[:MAX_PATH_LENGTH])
