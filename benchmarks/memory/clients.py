"""One attempt at one request, through either protocol. It gives a digest of the answer, or says that it was refused."""

import asyncio
import hashlib
import re
import select
import socket
from dataclasses import dataclass
from typing import Any

import grpc
import httptools

from forebay.api.tgis.errors import OVERLOADED

REFUSED = "refused"
DROPPED = "dropped"
GRPC_REFUSALS = {
    grpc.StatusCode.RESOURCE_EXHAUSTED: f"Retry|{OVERLOADED}",
    grpc.StatusCode.UNAVAILABLE: "",
}
"""With what the message must hold. A client whose connection is turned away sees UNAVAILABLE."""


@dataclass(frozen=True, eq=False)
class Request:
    path: str
    """An HTTP path, or the name of a TGIS method."""
    body: bytes
    alone: bool = False
    """Whether it takes a gRPC connection of its own, as every HTTP request does."""
    unread: bool = False
    never_fits: bool = False
    """Whether TGIS's word for overload is its right answer, as it is for a batch that is larger than the queue."""


class Clients:
    def __init__(self, port: int, grpc_address: str) -> None:
        self._port = port
        self._grpc_address = grpc_address
        self._shared = self._channel()

    async def attempt(self, request: Request) -> str:
        if request.path.startswith("/"):
            with socket.socket() as link:
                link.setblocking(False)
                if request.unread:  # Linux would otherwise grow the buffer until it held the whole answer.
                    link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 32 << 10)
                return await self._post(link, request)
        channel = self._channel() if request.alone else self._shared
        try:
            return await _call(channel, request)
        finally:
            if request.alone:
                await channel.close()

    async def close(self) -> None:
        await self._shared.close()

    def _channel(self) -> grpc.aio.Channel:
        settings = {"enable_http_proxy": 0, "use_local_subchannel_pool": 1, "http2.bdp_probe": 0}
        return grpc.aio.insecure_channel(self._grpc_address, [(f"grpc.{name}", n) for name, n in settings.items()])

    async def _post(self, link: socket.socket, request: Request) -> str:
        loop = asyncio.get_running_loop()
        answer = _Answer()
        head = b"POST %b HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
        try:
            await loop.sock_connect(link, ("127.0.0.1", self._port))
            await loop.sock_sendall(link, head % (request.path.encode(), len(request.body)))
            await loop.sock_sendall(link, request.body)
        except ConnectionError:
            pass  # The server may have refused it before the body was sent. If so, that is there to be read.
        parser = httptools.HttpResponseParser(answer)
        while not answer.complete:
            try:
                data = await loop.sock_recv(link, 1 << 18)
            except ConnectionError as error:
                return repr(error)
            if not data:
                return "closed with no answer"
            parser.feed_data(data)
            if request.unread and parser.get_status_code() == 200:
                return await _wait_for_end(link)
        if (status := parser.get_status_code()) != 200:
            return REFUSED if status == 429 and b"rate_limit_error" in answer.body else f"status {status}"
        # The id, the time and the count of cached tokens may differ.
        start = answer.body.find(b'"choices"')
        end = answer.body.rfind(b',"prompt_tokens_details"')
        return hashlib.sha256(memoryview(answer.body)[max(start, 0) : end]).hexdigest()


async def _wait_for_end(link: socket.socket) -> str:
    """Without reading. The server resets a connection whose output is stuck, and closes one whose answer has left."""
    ends = select.poll()
    ends.register(link, select.POLLRDHUP)
    while not ends.poll(0):
        await asyncio.sleep(0.5)
    return DROPPED if link.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) else "closed without a reset"


class _Answer:
    def __init__(self) -> None:
        self.body = bytearray()
        self.complete = False

    def on_body(self, data: bytes) -> None:
        self.body += data

    def on_message_complete(self) -> None:
        self.complete = True


async def _call(channel: Any, request: Request) -> str:
    call = channel.unary_stream(f"/fmaas.GenerationService/{request.path}")(request.body)
    digest = hashlib.sha256()
    try:
        while (message := await call.read()) is not grpc.aio.EOF:
            digest.update(message)
            if request.unread:
                code = await call.code()
                return DROPPED if code is grpc.StatusCode.RESOURCE_EXHAUSTED else code.name
    except grpc.aio.AioRpcError as error:
        refused = error.code() in GRPC_REFUSALS and re.search(GRPC_REFUSALS[error.code()], error.details() or "")
        is_answer = request.never_fits and error.details() == OVERLOADED
        return REFUSED if refused and not is_answer else error.code().name
    return digest.hexdigest()
