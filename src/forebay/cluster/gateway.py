"""The gateway in front of the replicas. It loads no model: it reads a body, picks a replica and relays the response."""

import asyncio
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Metric, generate_latest
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from forebay.api.app import ServerConfig, route_table
from forebay.api.transport.access import AccessLevel
from forebay.api.transport.http.bodies import pieces
from forebay.api.transport.http.exchange import SOCKET_BUFFER_BYTES
from forebay.api.transport.http.router import error_response, route_path
from forebay.api.transport.routes import Probe
from forebay.cluster.messages import ForwardedRequest, RoutingHint
from forebay.cluster.relay import Relay
from forebay.cluster.routing import prefix_key
from forebay.memory.ledger import Ledger
from forebay.memory.limits import DEFAULT_MAX_BODY, IMAGE_BODY, MIB, MIN_DEFAULT_TENSOR_BODY
from forebay.runtime.errors import Code, ForebayError, Overloaded
from forebay.runtime.spans import SPAN
from forebay.serving.client import CLIENT
from forebay.serving.metrics import merged

ACCOUNTS = {"connections": 512 * MIB, "bodies": 512 * MIB}
BODY_COPIES = 2
"""The gateway keeps one copy of a body until the response has finished, and Ray has another."""
FORWARDED_HEADERS = b"content-type", b"content-encoding", b"accept-encoding", b"inference-header-content-length"
BROADCAST_SECONDS = 2
"""The wait for every replica to answer a health check, before they are asked one by one."""
QUERY_SECONDS = 8
"""The wait for a question that gets no second try. Prometheus gives a scrape 10 s."""
NO_METRICS = f"A replica gave no metrics within {QUERY_SECONDS} s, or none is running. See `serve status`."
READ_ONLY = "Replicas cannot be changed while they run, since a new one would lack the change. Deploy them again."


@dataclass(eq=False)
class _Collected:
    metrics: list[list[Metric]]

    def collect(self) -> Iterator[Metric]:
        return merged(metric for each in self.metrics for metric in each)


class Gateway:
    def __init__(self, replicas: DeploymentHandle, config: ServerConfig) -> None:
        self.ledger = Ledger(ACCOUNTS, 0, None)
        self.tracer = config.otlp.open_tracer()
        self._replicas = replicas
        self._config = config
        self.routes = route_table(config)
        self._answer = replicas.options(method_name="answer", stream=True)
        sizes = config.sizes
        self._max_kserve_body = (sizes.request or MIN_DEFAULT_TENSOR_BODY) if sizes else DEFAULT_MAX_BODY
        # Only a replica knows whether its model takes images, and it applies its own limit too.
        may_take_images = sizes or any(spec.options.max_images for spec in config.models)
        self._max_body = IMAGE_BODY.max_mib * MIB if may_take_images else DEFAULT_MAX_BODY
        self._in_flight: set[asyncio.Timeout] = set()
        self._stop_reason = ""

    def close(self) -> None:
        if self.tracer:
            self.tracer.close()

    def begin_stopping(self, seconds: float) -> None:
        """Does nothing, since the replicas are deleted after the gateway has stopped."""

    def end_requests(self, reason: str) -> None:
        self._stop_reason = reason
        for wait in self._in_flight:
            wait.reschedule(0)

    async def asgi(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        path = route_path(scope)
        relay = None
        try:
            response = await self._answer_locally(request.method, path)
            if response:
                await response(scope, receive, send)
                return
            with ExitStack() as held:
                async with asyncio.timeout(None) as wait:
                    self._in_flight.add(wait)
                    held.callback(self._in_flight.remove, wait)
                    call = await self._read(request, path, held)
                    posted = call.method == "POST"
                    key = prefix_key(path, call.body, call.client.cache_scope) if posted else "one replica"
                    relay = Relay(self._answer, key, call, send)
                    await relay.run()
            return
        except ClientDisconnect:
            return
        except TimeoutError:
            failure = ForebayError(self._stop_reason, code=Code.UNAVAILABLE)
        except ForebayError as error:
            failure = ForebayError(str(error), code=error.code)  # The traceback would keep the body in memory.
        protocol = self.routes.protocol(request.method, path)
        response = error_response(protocol, failure)
        if relay and relay.status:
            await relay.end_with_error(bytes(response.body), protocol.error_event)
        else:
            await response(scope, receive, send)

    async def _answer_locally(self, method: str, path: str) -> Response | None:
        """Answers the requests that concern all the replicas, and returns None for any other."""
        if self.routes.access_level(method, path) is AccessLevel.CHANGE:
            raise ForebayError(READ_ONLY, code=Code.UNSUPPORTED)
        route = self.routes.find(method, path)
        if route is None:
            return None
        if route.probe is Probe.READINESS:
            question = "healthy" if route.path == "/health" else "ready"
            if not await self._any_replica(question):
                raise ForebayError("No replica is ready. See `serve status`.", code=Code.UNAVAILABLE)
        if route.probe:
            return Response()
        if route.path == "/metrics":
            metrics = await self._broadcast("metrics", QUERY_SECONDS)
            if not metrics:
                raise ForebayError(NO_METRICS, code=Code.UNAVAILABLE)
            return Response(generate_latest(_Collected(metrics)), media_type=CONTENT_TYPE_PLAIN_0_0_4)
        return None

    async def _any_replica(self, method: str) -> bool:
        """Returns whether any replica answers the method with True.

        A broadcast fails as a whole if one replica hangs. Three replicas are then asked separately, together.
        """

        async def routed(index: int) -> bool:
            with suppress(RayError, RayServeException):
                return bool(await RoutingHint(index=index).apply(self._replicas.options(method_name=method)).remote())
            return False

        answers = await self._broadcast(method, BROADCAST_SECONDS)
        if answers:
            return any(answers)
        calls = [asyncio.create_task(routed(index)) for index in range(3)]
        try:
            for answer in asyncio.as_completed(calls, timeout=QUERY_SECONDS):
                with suppress(TimeoutError):
                    if await answer:
                        return True
            return False
        finally:
            for call in calls:
                call.cancel()

    async def _broadcast(self, method: str, seconds: float) -> list[Any]:
        with suppress(TimeoutError, RayError, RayServeException):
            asked = self._replicas.broadcast(method)
            answers = await asked.results_async(timeout_s=seconds, return_exceptions=True)
            return [answer for answer in answers if not isinstance(answer, BaseException)]
        return []

    async def _read(self, request: Request, path: str, held: ExitStack) -> ForwardedRequest:
        body = bytearray()
        account = self.ledger["bodies"]
        client = CLIENT.get()
        largest = min(
            self._max_kserve_body if path.startswith("/v2") else self._max_body, account.largest // BODY_COPIES
        )
        async for piece in pieces(request, largest, self._config.options.client_timeout):
            if len(body) + len(piece) > SOCKET_BUFFER_BYTES:
                size = BODY_COPIES * len(piece)
                if not account.has_room(size, client.id):
                    raise Overloaded("Too many large requests are under way. Retry shortly.")
                held.enter_context(await account.reserve(size, client=client.id))
            body += piece
        headers = [(name, value) for name, value in request.headers.raw if name in FORWARDED_HEADERS]
        span = SPAN.get()
        if span:  # A span that is not recording counts too, so that the replica follows the sampler's decision.
            headers += [(name.encode(), value.encode()) for name, value in span.headers().items()]
        return ForwardedRequest(
            method=request.method,
            path=path,
            query=request.scope["query_string"],
            headers=headers,
            body=bytes(body),
            nonce=secrets.token_hex(16),
            created=int(time.time()),
            replay_entries=[],
            client=client,
        )
