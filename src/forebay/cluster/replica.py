"""A replica: a whole server, without listening ports, in a Ray actor."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, suppress

from prometheus_client import Metric
from ray import serve
from starlette.types import Message

from forebay.api.app import Application, ServerConfig
from forebay.api.transport.http.inside import Headers, ask
from forebay.api.transport.http.responses import KEEP_ALIVE
from forebay.api.transport.http.spans import with_spans
from forebay.cluster.messages import ForwardedRequest, ResponsePart
from forebay.config.server_options import ProcessOptions
from forebay.memory.limits import CONNECTION_BYTES
from forebay.serving.client import CLIENT
from forebay.serving.supervision.replay import REPLAY_LOG, ReplayLog

log = logging.getLogger(__name__)
GAP_SECONDS = 0.04
"""The least time between two parts of a stream. Each part is a call through Ray, which costs far more than an event."""


class Replica:
    async def __init__(self, config: ServerConfig, process: ProcessOptions) -> None:  # type: ignore[misc]
        process.apply()
        self._id = serve.get_replica_context().replica_id.unique_id
        self._held = AsyncExitStack()
        self._opening = asyncio.create_task(Application.open(config, self._held, replica=True))
        await asyncio.wait([self._opening])
        if self._opening.cancelled():
            return
        self._app = self._opening.result()
        self._asgi = with_spans(self._app.asgi, self._app.routes, self._app.tracer)
        for model in self._app.registry.listed:
            if model.service:  # It stays loaded, so only a new replica could bring it back.
                model.service.engine.on_shutdown.append(_exit_replica)

    async def __del__(self) -> None:
        """Ray also calls this on a replica that is still loading, and then takes the loop's threads away."""
        self._opening.cancel()
        await asyncio.wait([self._opening])
        await self._held.aclose()

    async def healthy(self) -> bool:
        return not self._app.registry.fault()

    async def ready(self) -> bool:
        """Returns KServe's readiness, which also needs every model of the repository."""
        api = self._app.repository_api
        return await self.healthy() and (not api or await api.repository.ready())

    async def metrics(self) -> list[Metric]:
        metrics = list(self._app.registry.collect())
        label = {"replica": self._id}
        for metric in metrics:
            metric.samples = [sample._replace(labels=sample.labels | label) for sample in metric.samples]
        return metrics

    async def answer(self, call: ForwardedRequest) -> AsyncIterator[ResponsePart]:
        outbox = _Outbox(ReplayLog(call.nonce, call.created, call.replay_entries))
        task = asyncio.create_task(self._run(call, outbox))
        try:
            while True:
                part = await outbox.take()
                yield part._replace(replica=self._id) if part.start else part
                if part.last:
                    return
        finally:
            task.cancel()

    async def _run(self, call: ForwardedRequest, outbox: "_Outbox") -> None:
        REPLAY_LOG.set(outbox.replay_log)
        CLIENT.set(call.client)
        try:
            with await self._app.registry.ledger["connections"].reserve(CONNECTION_BYTES):
                await ask(self._asgi, call.method, call.path, call.query, call.headers, call.body, outbox.send)
        except Exception:
            log.exception("A request failed.")
        finally:
            outbox.close()


def _exit_replica(reason: str) -> None:
    """Exits the replica, so that the gateway moves its streams and Ray starts another."""
    log.error("%s", reason)
    os._exit(1)


class _Outbox:
    """Collects a response's bytes into parts. When it is full it blocks the writer, as a socket would."""

    def __init__(self, replay_log: ReplayLog) -> None:
        self.replay_log = replay_log
        self._body = bytearray()
        self._start: tuple[int, Headers] | None = None
        self._keep_alive = b""
        self._started = False
        self._complete = False
        self._closed = False
        self._is_first_part = True
        self._has_data = asyncio.Event()
        self._flush_now = asyncio.Event()
        self._has_room = asyncio.Event()

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            if self._started:
                raise RuntimeError("The answer has already begun.")
            self._start = (message["status"], list(message["headers"]))
            self._keep_alive = message.get(KEEP_ALIVE, b"")
            self._started = True
            return
        self._complete = not message.get("more_body")
        if not message.get(KEEP_ALIVE):
            self._body += message.get("body", b"")
        self._has_data.set()
        if len(self._body) >= CONNECTION_BYTES // 2:
            self._flush_now.set()
            self._has_room.clear()
            await self._has_room.wait()

    def close(self) -> None:
        self._closed = True
        self._has_data.set()
        self._flush_now.set()

    async def take(self) -> ResponsePart:
        if not self._is_first_part:
            with suppress(TimeoutError):
                async with asyncio.timeout(GAP_SECONDS):
                    await self._flush_now.wait()
        await self._has_data.wait()
        broken = self._closed and not self._complete
        entries = self.replay_log.take()
        part = ResponsePart(self._start, bytes(self._body), entries, self._closed, broken, keep_alive=self._keep_alive)
        self._start = None
        self._keep_alive = b""
        self._is_first_part = False
        self._body.clear()
        self._has_data.clear()
        self._flush_now.clear()
        self._has_room.set()
        return part
