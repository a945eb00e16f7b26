"""Relays one response to its client, and moves the request to another replica if the first one dies.

The second replica sends the whole response again, without computing the tokens that are in the replay log. The relay
compares the bytes that the client already has and skips them, so a client never gets halves of two different responses.
"""

import asyncio
import hashlib
from collections.abc import Awaitable
from contextlib import suppress

from grpc import RpcError
from ray.exceptions import ObjectLostError, RayActorError, RayTaskError
from ray.serve.exceptions import BackPressureError, RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.types import Send

from forebay.api.transport.http.responses import FRAMINGS, KEEP_ALIVE_SECONDS, Framing, NamedEvent
from forebay.cluster.messages import ForwardedRequest, ResponsePart, RoutingHint
from forebay.runtime.errors import UNEXPECTED, Code, ForebayError, Overloaded

MAX_LOSSES = 3
"""A request fails once this many replicas have died without advancing it, since it may be the cause."""
MAX_REFUSALS = 3
"""A request that has not begun is refused once this many replicas have refused it, or all of them have."""
RETRY_SECONDS = 0.5
FULL = "Every replica is busy, and the queue is full. Retry shortly."
LOST = f"{MAX_LOSSES} replicas in a row ended while they had this request. See their logs."
DIFFERENT = "The request's replica ended, and another did not give the same answer so far. Send it again."


class _ReplicaFull(Exception):
    def __init__(self, replica: str) -> None:
        self.replica = replica


class Relay:
    def __init__(self, handle: DeploymentHandle, key: str, call: ForwardedRequest, send: Send) -> None:
        """`key` chooses the replica. With an empty one, the least busy replica gets the request."""
        self.status = 0
        """The response's status, once it has begun."""
        self._framing: Framing | None = None
        """This is set if the response is a stream."""
        self._keep_alive = b""
        self._handle = handle
        self._hint = RoutingHint(key)
        self._call = call
        self._send = send
        self._sent = 0
        self._digest = hashlib.sha256()
        self._tail = b""
        self._clock = asyncio.get_running_loop().time
        self._written_at = self._clock()

    async def run(self) -> None:
        """Raises `ForebayError`, perhaps after the answer has begun."""
        losses = 0
        while losses < MAX_LOSSES:
            before = self._sent
            try:
                return await self._attempt()
            except BackPressureError:
                await self._after_refusal(None)
            except _ReplicaFull as refusal:
                await self._after_refusal(refusal.replica)
            except (RayActorError, ObjectLostError, RpcError):  # Ray translates only gRPC's UNAVAILABLE.
                losses = 1 if self._sent > before else losses + 1
            except (RayServeException, RayTaskError) as error:
                raise ForebayError(
                    f"Ray could not serve the request ({type(error).__name__}). See its logs.", code=Code.UNAVAILABLE
                ) from None
        raise ForebayError(LOST, code=Code.UNAVAILABLE)

    async def end_with_error(self, error: bytes, event_name: str | None) -> None:
        """Ends a stream with an error's JSON. Any other answer is left unfinished, which its client notices."""
        if self._framing:
            event = NamedEvent(event_name, [error]) if event_name else [error]
            gap = b"" if self._is_between_events() else self._framing.closing
            await self._write(gap + b"".join(self._framing.frame(event)), last=True)

    def _is_between_events(self) -> bool:
        """A part may stop in the middle of an event."""
        return self._framing is not None and (not self._tail or self._tail.endswith(self._framing.closing))

    async def _after_refusal(self, replica: str | None) -> None:
        """Prepares the next attempt. `replica` is None if Ray's own queue was full. A begun answer never gives up."""
        full = self._hint.full
        if replica is not None and replica not in full and len(full) + 1 < MAX_REFUSALS:
            self._hint = RoutingHint(full=(*full, replica))
        elif self.status:
            self._hint = RoutingHint()
            await asyncio.sleep(RETRY_SECONDS)
        else:
            raise Overloaded(FULL) from None

    async def _attempt(self) -> None:
        to_skip = self._sent
        digest = hashlib.sha256()
        parts = self._hint.apply(self._handle).remote(
            self._call._replace(replay_entries=list(self._call.replay_entries))
        )
        try:
            while True:
                part = await self._wait_with_keep_alive(anext(parts))
                if part.broken:
                    raise ForebayError(UNEXPECTED)
                await self._begin(part)
                if part.replay_entries:
                    self._call.replay_entries.append(part.replay_entries)
                body = part.body
                if to_skip:
                    repeated = body[:to_skip]
                    body = body[to_skip:]
                    to_skip -= len(repeated)
                    digest.update(repeated)
                    too_short = to_skip and part.last
                    differs = not to_skip and digest.digest() != self._digest.digest()
                    if too_short or differs:
                        raise ForebayError(DIFFERENT, code=Code.UNAVAILABLE)
                self._sent += len(body)
                self._digest.update(body)
                await self._write(body, part.last)
                if part.last:
                    return
        except BaseException:
            with suppress(Exception):
                parts.cancel()
            raise

    async def _wait_with_keep_alive(self, coming: Awaitable[ResponsePart]) -> ResponsePart:
        """Waits for the next part. The keep-alives come from here, so they go on between replicas too."""
        task = asyncio.ensure_future(coming)
        try:
            while not task.done():
                left = self._written_at + KEEP_ALIVE_SECONDS - self._clock()
                if left > 0:
                    await asyncio.wait([task], timeout=left)
                elif self._is_between_events():
                    await self._write(self._keep_alive, False)
                else:
                    break
            return await task
        finally:
            if task.cancel():  # Ray turns that into an error of its own, which asyncio would log if nobody took it.
                task.add_done_callback(lambda _: task.cancelled() or task.exception())

    async def _begin(self, part: ResponsePart) -> None:
        if part.start and part.start[0] == 429:
            raise _ReplicaFull(part.replica)
        if part.start and not self.status:
            self.status, headers = part.start
            self._framing = FRAMINGS.get(dict(headers).get(b"content-type", b""))
            self._keep_alive = part.keep_alive
            await self._send({"type": "http.response.start", "status": self.status, "headers": headers})
        elif part.start and part.start[0] != self.status:
            raise ForebayError(DIFFERENT, code=Code.UNAVAILABLE)

    async def _write(self, body: bytes, last: bool) -> None:
        if body or last:
            await self._send({"type": "http.response.body", "body": body, "more_body": not last})
            self._tail = (self._tail + body[-2:])[-2:]
            self._written_at = self._clock()
