"""A request to the routes from within the process, with no socket."""

import asyncio

from starlette.types import ASGIApp, Message, Send

Headers = list[tuple[bytes, bytes]]


async def ask(
    app: ASGIApp, method: str, path: str, query: bytes, headers: Headers, body: bytes | memoryview, send: Send
) -> None:
    """The request's client never disconnects. To abandon the request, cancel the task."""
    incoming = asyncio.Queue[Message]()
    incoming.put_nowait({"type": "http.request", "body": body, "more_body": False})
    headers = [*headers, (b"content-length", b"%d" % len(body))]
    scope = {"type": "http", "method": method, "path": path, "query_string": query, "headers": headers}
    await app(scope, incoming.get, send)
