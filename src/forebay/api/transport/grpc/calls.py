"""A gRPC call whose messages are charged to the memory accounts, and the routes that serve such calls.

Every method is served as a stream, which is the same on the wire. That way nothing is read before there is room for
it, and we see when a reply has left.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from forebay.api.transport.access import AccessLevel
from forebay.api.transport.client_timer import ClientTimer
from forebay.api.transport.grpc.hang_up import hang_up
from forebay.api.transport.grpc.wire import append
from forebay.api.transport.request_tracker import RequestTracker
from forebay.api.transport.routes import Protocol, Route
from forebay.config.sizes import format_size
from forebay.memory.accounts import Charge
from forebay.memory.limits import MIN_BYTES_PER_SECOND, PROTOBUF_EXPANSION, REPLY_COPIES, STREAM_BYTES
from forebay.runtime.errors import Code, ForebayError, InvalidRequest, Overloaded, TooLarge
from forebay.serving.client import CLIENT
from forebay.serving.registry import ModelRegistry

MessageWriter = Callable[[bytearray], Iterable[int]]
"""Appends a message to a buffer, and yields the buffer's length every so often. It may be run more than once."""
SMALL_REPLY_BYTES = 4 << 10
"""The call's own charge covers a reply of up to this size."""
STEPS_PER_YIELD = 64
"""Other tasks get to run after this many steps of a `MessageWriter`."""
CROWDED_SECONDS = 2
"""A silent client gets only this long while other calls wait for room to read."""


class GrpcCall:
    slot: Charge
    """The call's place among the open calls. A method that charges the call elsewhere may release it."""

    def __init__(
        self, context: Any, registry: ModelRegistry, tracker: RequestTracker, port: int, client_timeout: float
    ) -> None:
        self.context = context
        self.tracker = tracker
        self.parsed = ExitStack()
        """Holds the charge for the last message received. Close it once nothing refers to that message."""
        self.charge: Charge | None = None
        """That charge itself, for a call that has to wait for its model to load."""
        self._ledger = registry.ledger
        self._limits = registry.limits
        self._port = port
        self._timeout = client_timeout
        self._unary_reply = b""

    async def serve(self, method: "GrpcMethod") -> bytes | None:
        """Run the method, and return its reply if it is unary."""
        streams = self._ledger["streams"]
        if not streams.has_room(STREAM_BYTES):
            raise Overloaded(f"The server has {self._limits.streams} calls open, which is its limit. Retry shortly.")
        self.slot = await streams.reserve(STREAM_BYTES)
        with self.slot, self.parsed:
            await method.serve(self)
        return self._unary_reply if method.unary else None

    async def receive(self, message_type: Any) -> Any:
        """Return the next message, or None if the client has sent its last."""
        self.parsed.close()
        with await self.room_to_read():
            data = await self.read()
            if data is None:
                return None
            max_bytes = self._limits.message
            if len(data) > max_bytes:
                raise TooLarge(f"The request is over the limit of {format_size(max_bytes)}. Send less at once.")
            size = PROTOBUF_EXPANSION * len(data)
            self.charge = await self._ledger["parsing"].reserve(size, client=CLIENT.get().id)
            self.parsed.enter_context(self.charge)
            try:
                return message_type.FromString(data)
            except DecodeError:
                name = message_type.DESCRIPTOR.name
                raise InvalidRequest(f"The request is not a valid {name}. Check the client.") from None

    async def request(self, message_type: Any) -> Any:
        """Return the message of a method that takes exactly one."""
        message = await self.receive(message_type)
        if message is None:
            raise InvalidRequest(f"The call has no request. Send one {message_type.DESCRIPTOR.name}.")
        return message

    async def reply(self, message: Any) -> None:
        await self.write(lambda out: [append(out, message)])

    async def write(self, writer: MessageWriter) -> None:
        """A reply's size is known only once it is made, so one that outgrows its charge starts again with more."""
        max_bytes = self._limits.reply
        allowed = SMALL_REPLY_BYTES
        sent = await self._try_write(writer, allowed)
        while not sent:
            if allowed >= max_bytes:
                raise TooLarge(f"The reply would be over the limit of {format_size(max_bytes)}. Ask for less at once.")
            allowed = min(4 * allowed, max_bytes)
            with await self._ledger["replies"].reserve(REPLY_COPIES * allowed, client=CLIENT.get().id):
                sent = await self._try_write(writer, allowed)

    async def room_to_read(self) -> Charge:
        return await self._ledger["messages"].reserve(2 * self._limits.any_message)

    async def send(self, data: bytes) -> None:
        """Send bytes that the caller has charged."""
        timer = self._hang_up_unless_read(data)
        try:
            await self.context.write(data)
        finally:
            timer.cancel()

    def finish(self, data: bytes, release: Callable[[], object]) -> None:
        """Set the reply of a unary method. `release` is called once the reply has left, or never will."""
        self._unary_reply = data
        timer = self._hang_up_unless_read(data)

        def on_done(_: object) -> None:
            release()
            timer.cancel()

        task = asyncio.current_task()
        assert task
        task.add_done_callback(on_done)

    async def read(self) -> bytes | None:
        """A pending read holds room for the largest message, so a silent client gives way to calls that wait."""
        allowed_seconds = min(self._timeout, CROWDED_SECONDS)
        timer: ClientTimer

        def expire_or_extend() -> None:
            nonlocal allowed_seconds, timer
            if allowed_seconds >= self._timeout or self._ledger["messages"].waiting:
                timeout.reschedule(0)
            else:
                timer = ClientTimer(min(self._timeout - allowed_seconds, CROWDED_SECONDS), expire_or_extend)
                allowed_seconds = min(self._timeout, allowed_seconds + CROWDED_SECONDS)

        timer = ClientTimer(allowed_seconds, expire_or_extend)
        try:
            async with asyncio.timeout(None) as timeout:
                data = await self.context.read()
        except TimeoutError:
            raise ForebayError(
                f"The request did not arrive within {allowed_seconds:.0f} s. Send it again.", code=Code.CLIENT_TIMEOUT
            ) from None
        finally:
            timer.cancel()
        return None if data is grpc.aio.EOF else data

    def _hang_up_unless_read(self, data: bytes) -> ClientTimer:
        # The timer must not refer to this object, which would keep a unary reply alive with it.
        context = self.context
        port = self._port
        return ClientTimer(self._timeout + len(data) / MIN_BYTES_PER_SECOND, lambda: hang_up(port, context.peer()))

    async def _try_write(self, writer: MessageWriter, allowed: int) -> bool:
        out = bytearray()
        for step, length in enumerate(writer(out), 1):
            if length > allowed:
                return False
            if step % STEPS_PER_YIELD == 0:
                await asyncio.sleep(0)
        await self.send(bytes(out))
        return True


@dataclass(frozen=True)
class GrpcMethod:
    serve: Callable[[GrpcCall], Awaitable[None]]
    unary: bool = False
    """Whether its one reply leaves with its status, through `GrpcCall.finish`. That saves gRPC's core a round."""
    long_lived: bool = False
    """Whether a call may be idle for hours. A stopping server then waits only for the tasks that the method tracks."""


GrpcRoute = Route[GrpcMethod, Protocol]
GRPC = Protocol(name="gRPC", error_body=str)


def grpc_route(
    service: str,
    name: str,
    method: GrpcMethod,
    access: AccessLevel,
    protocol: Protocol = GRPC,
    span_name: str | None = None,
) -> GrpcRoute:
    return Route("POST", f"/{service}/{name}", method, access, protocol, span_name=span_name)
