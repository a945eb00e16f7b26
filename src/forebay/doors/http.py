"""HTTP plumbing for doors: bounded JSON bodies, event streams, and work that ends when its client leaves."""

import asyncio
import json
import math
import re
from collections.abc import AsyncIterator, Coroutine, Iterator
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Send

from forebay.errors import InvalidRequest

T = TypeVar("T")
MAX_BODY = 8 << 20
MOST_CONTAINERS = 1 << 16
"""Decoding holds the interpreter's lock, and 8 MiB of empty arrays would pause every stream for 4 s."""
KEEP_ALIVE_SECONDS = 5
_SURROGATE = re.compile("[\ud800-\udfff]")


def json_response(content: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


async def read_json(request: Request, kind: type[T]) -> T:
    too_large = HTTPException(413, f"The request body is over the limit of {MAX_BODY >> 20} MiB. Send less at once.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY:
        raise too_large
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > MAX_BODY:
            raise too_large
    try:
        text = body.decode("utf-8-sig")
        if _containers(text) > MOST_CONTAINERS and _containers(_without_strings(text)) > MOST_CONTAINERS:
            raise HTTPException(413, f"The request has over {MOST_CONTAINERS} arrays and objects. Send less at once.")
        return msgspec.json.decode(text, type=kind)
    except UnicodeDecodeError as error:
        raise InvalidRequest(f"The request body is not UTF-8 (byte {error.start}). Send it as UTF-8.") from None
    except RecursionError:
        raise InvalidRequest("The request body is nested too deeply. Flatten it.") from None
    except msgspec.ValidationError as error:
        raise invalid_field(error) from None
    except msgspec.DecodeError as error:
        raise await asyncio.to_thread(_explain, text, error) from None


def _containers(text: str) -> int:
    return text.count("[") + text.count("{")


def _without_strings(text: str) -> str:
    return "".join(text.replace("\\\\", "").replace('\\"', "").split('"')[::2])


def invalid_field(error: msgspec.ValidationError, within: str = "") -> InvalidRequest:
    problem, _, place = str(error).replace("`", "").partition(" - at ")
    path = within + place.rpartition("$")[2].removesuffix("[...]")
    if missing := re.fullmatch(r"Object missing required field (\w+)", problem):
        path, problem = f"{path}.{missing[1]}", "This field is required"
    field = path.removeprefix(".") or None
    return InvalidRequest(f"{field or 'The request body'} is invalid. {problem}.", field)


def _explain(text: str, error: msgspec.DecodeError) -> InvalidRequest:
    """Many clients write NaN and lone surrogates. Python's lenient parser can tell which field holds one."""
    with suppress(ValueError, RecursionError):
        for path, problem in _faults(json.loads(text), ""):
            field = path.removeprefix(".").encode(errors="replace").decode() or None
            return InvalidRequest(f"{field or 'The request body'} holds {problem}. Remove it.", field)
    return InvalidRequest(f"The request body is not valid JSON ({error}). Send one JSON object.")


def _faults(value: object, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, float) and not math.isfinite(value):
        yield path, "NaN or an infinity, which JSON does not allow"
    elif isinstance(value, str) and _SURROGATE.search(value):
        yield path, "a lone surrogate, which is not a character"
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _faults(key, path)
            yield from _faults(item, f"{path}.{key[:64]}")
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _faults(item, f"{path}[{index}]")


async def while_connected(receive: Receive, work: Coroutine[Any, Any, None]) -> None:
    """Run `work`, once the body has been read, and cancel it if the client goes away."""

    async def departure() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, leaving = asyncio.create_task(work), asyncio.create_task(departure())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            working.result()
    finally:
        working.cancel()
        leaving.cancel()


async def send_events(send: Send, events: AsyncIterator[bytes]) -> None:
    """Server-sent events. Comments fill silences, so that nothing on the way times out during a long prompt."""
    silent = True

    async def write(body: bytes, more: bool = True) -> None:
        await send({"type": "http.response.body", "body": body, "more_body": more})

    async def keep_alive() -> None:
        nonlocal silent
        while True:
            silent = True
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            if silent:
                await write(b": waiting\n\n")

    headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    comments = asyncio.create_task(keep_alive())
    try:
        async for data in events:
            silent = False
            await write(b"data: " + data + b"\n\n")
    finally:
        comments.cancel()
    await write(b"", more=False)
