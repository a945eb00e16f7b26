"""Passing lines to the routes, enough at once to keep the engine full. Each is charged as a connection would be."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from tempfile import SpooledTemporaryFile
from typing import IO

import msgspec
from starlette.types import ASGIApp, Message

from forebay.api.batch.index import LineIndex
from forebay.api.batch.lines import BatchRequest, LineError
from forebay.api.batch.output import OutputFile
from forebay.api.transport.http.inside import ask
from forebay.api.transport.http.responses import encode
from forebay.memory.limits import CONNECTION_BYTES
from forebay.serving.registry import ModelRegistry

log = logging.getLogger(__name__)
# While the queue is full, the wait between tries doubles from the first of these to the second.
MIN_RETRY_SECONDS = 0.01
MAX_RETRY_SECONDS = 1.0
HEADERS = [(b"content-type", b"application/json")]
FAILED = {
    "message": "The request failed. The cause is on standard error.",
    "type": "server_error",
    "param": None,
    "code": "server_error",
}


@dataclass(frozen=True)
class BatchRunner:
    registry: ModelRegistry
    app: ASGIApp
    output: OutputFile
    report: Callable[[int, LineError | None], None]

    async def run(self, index: LineIndex, concurrency: int) -> None:
        slots = asyncio.Semaphore(concurrency)
        connections = self.registry.ledger["connections"]
        try:
            async with asyncio.TaskGroup() as lines:
                for line in index.pending():
                    await slots.acquire()
                    held = ExitStack()
                    held.callback(slots.release)
                    size = CONNECTION_BYTES + line.size
                    charge = held.enter_context(await connections.reserve(min(size, connections.largest)))
                    charge.resize(size)  # A line with large images may need more than any reservation gets.
                    lines.create_task(self._answer(line.number, index.read(line), held))
        except ExceptionGroup as failures:  # A full disk or a lost engine fails many lines in one way.
            raise failures.exceptions[0] from None

    async def _answer(self, number: int, request: BatchRequest, held: ExitStack) -> None:
        with held, SpooledTemporaryFile(CONNECTION_BYTES // 2, dir=str(self.output.path.parent)) as body:
            # Hash the adapter before it is used, so that a change in the meantime is noticed.
            self.output.provenance.fingerprint(request.addons)
            wait = MIN_RETRY_SECONDS
            while (status := await self._post(request, body)) == 429:
                await asyncio.sleep(wait)
                wait = min(2 * wait, MAX_RETRY_SECONDS)
            fault = None
            if status != 200:
                self.registry.find(None).engine.check()
                body.seek(0)
                fault = _read_error(body.read())
            self.output.add_response(number, request, status, body, fault)
            self.report(number, fault)

    async def _post(self, request: BatchRequest, body: IO[bytes]) -> int:
        """Write the response into `body`, and return its status."""
        status = 0

        def begin(new_status: int) -> None:
            nonlocal status
            status = new_status
            body.seek(0)
            body.truncate()

        async def send(message: Message) -> None:
            if message["type"] == "http.response.start":
                begin(message["status"])
            else:
                body.write(message["body"])

        try:
            await ask(self.app, "POST", request.url, b"", HEADERS, request.body, send)
        except OSError:
            raise
        except Exception:  # As over HTTP, a bug fails only its own request.
            log.exception("The request %r failed.", request.custom_id)
            status = 500
        if status == 500:
            begin(500)
            body.write(encode({"error": FAILED}))
        return status


def _read_error(response: bytes) -> LineError:
    body = msgspec.json.decode(response)
    if "error_type" in body:  # The errors of /rerank have TEI's shape.
        return LineError(body["error_type"], body["error"])
    return LineError(body["error"]["type"], body["error"]["message"])
