"""A client of every protocol. Anything but an answer is raised as one of three errors, the same for HTTP and gRPC."""

import asyncio
import itertools
import json
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import grpc
import httpx
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

from forebay.api.tgis import MESSAGES, SERVICE
from forebay.api.tgis.errors import OVERLOADED

Code = grpc.StatusCode
JSON = {"Content-Type": "application/json"}
STATUSES = {Code.INVALID_ARGUMENT: 400, Code.NOT_FOUND: 404, Code.RESOURCE_EXHAUSTED: 429, Code.UNAVAILABLE: 503}
CLIENTS_ERRORS = "context_length_exceeded", "invalid_request_error"
"""An error inside a stream has no status. These blame the request."""


class Refused(Exception):
    """The server is overloaded, and says so."""


class Rejected(Exception):
    """The server blames the request."""


class Fault(Exception):
    """Whatever a server should never do."""


def error_for(status: int, message: str) -> Exception:
    if status in (429, 503) and ("Retry" in message or OVERLOADED in message):
        return Refused(message)
    return Rejected(message) if 400 <= status < 500 else Fault(f"status {status}: {message}")


def check(holds: object, otherwise: str) -> None:
    if not holds:
        raise Fault(otherwise)


class SoakClient:
    def __init__(self, port: int, channel: grpc.aio.Channel) -> None:
        self._port = port
        self.channel = channel
        self.kserve = GRPCInferenceServiceStub(channel)
        self._compressions = itertools.cycle(grpc.Compression)
        limits = httpx.Limits(max_connections=None)
        self.http = httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", timeout=None, trust_env=False, limits=limits)

    async def post(self, path: str, body: object) -> Any:
        """The answer's JSON, or a list of its events'."""
        async with self.http.stream("POST", path, content=_encoded(body), headers=JSON) as response:
            kind = response.headers.get("content-type", "")
            if kind.startswith("text/event-stream"):
                data = [line[6:] for line in await _lines(response) if line.startswith(b"data: ")]
            elif kind.startswith("application/x-ndjson"):
                data = await _lines(response)
            else:
                await response.aread()
                if response.status_code != 200:
                    raise error_for(response.status_code, response.text)
                return response.json() if response.content.startswith((b"{", b"[")) else None
        events = [json.loads(each) for each in data if each != b"[DONE]"]
        check(events, "a stream with no events")
        for event in events:
            if event.get("error") or event.get("response", {}).get("error"):
                text = str(event.get("error") or event["response"]["error"])
                raise error_for(400 if any(code in text for code in CLIENTS_ERRORS) else 503, text)
        return events

    async def break_off(self, path: str, body: object, share: float) -> None:
        """Sends that share of a request, and is gone."""
        data = _encoded(body)
        head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
        whole = f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data
        _, writer = await asyncio.open_connection("127.0.0.1", self._port)
        try:
            writer.write(whole[: round(share * len(whole))])
            await asyncio.sleep(0.02)
        finally:
            writer.transport.abort()

    async def tgis(self, method: str, request: dict[str, Any] | bytes) -> list[Any]:
        descriptor = SERVICE.methods_by_name[method]
        takes = MESSAGES[descriptor.input_type.name]
        gives = MESSAGES[descriptor.output_type.name]
        data = request if isinstance(request, bytes) else takes(**request).SerializeToString()
        call = self.channel.unary_stream(f"/{SERVICE.full_name}/{method}", response_deserializer=gives.FromString)
        with grpc_errors():
            return [message async for message in call(data, compression=self.next_compression())]

    async def stream_infer(self, requests: list[Any]) -> list[Any]:
        """Errors come as messages. gRPC's client would show one that ended the call in mid-write as INTERNAL."""
        with grpc_errors():
            call = self.kserve.ModelStreamInfer(iter(requests), compression=self.next_compression())
            answers = [answer async for answer in call]
        for message in filter(None, (answer.error_message for answer in answers)):
            raise error_for(404 if "unknown model" in message or "START flag" in message else 503, message)
        return [answer.infer_response for answer in answers]

    def next_compression(self) -> grpc.Compression:
        """gRPC calls take turns with none, deflate and gzip."""
        return next(self._compressions)


@contextmanager
def grpc_errors() -> Iterator[None]:
    try:
        yield
    except grpc.aio.AioRpcError as error:
        raise error_for(STATUSES.get(error.code(), 500), f"{error.code().name} {error.details()}") from None


def open_channel(address: str) -> grpc.aio.Channel:
    return grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)])


@asynccontextmanager
async def open_client(port: int, channel: grpc.aio.Channel) -> AsyncIterator[SoakClient]:
    async with (client := SoakClient(port, channel)).http:
        yield client


async def _lines(response: httpx.Response) -> list[bytes]:
    """httpx's own lines also end at Unicode's separators, which a random model writes."""
    return (await response.aread()).splitlines()


def _encoded(body: object) -> bytes:
    return body if isinstance(body, bytes) else json.dumps(body).encode()
