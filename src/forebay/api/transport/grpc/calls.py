"""A gRPC call whose messages are charged to the memory accounts, and the routes that serve such calls."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from google.protobuf.message import DecodeError

from forebay.api.transport.access import AccessLevel
from forebay.api.transport.grpc.reader import PREFIX, MessageReader, check_size
from forebay.api.transport.grpc.stream import WINDOW_BYTES, Stream
from forebay.api.transport.grpc.wire import append
from forebay.api.transport.request_tracker import RequestTracker
from forebay.api.transport.routes import Protocol, Route
from forebay.config.sizes import format_size
from forebay.memory.accounts import Charge
from forebay.memory.limits import PROTOBUF_EXPANSION, REPLY_COPIES, STREAM_BYTES
from forebay.runtime.errors import InvalidRequest, Overloaded, TooLarge
from forebay.serving.client import CLIENT
from forebay.serving.registry import ModelRegistry

MessageWriter = Callable[[bytearray], Iterable[int]]
"""Appends a message to a buffer, and yields the buffer's length every so often. It may be run more than once."""
SMALL_REPLY_BYTES = 4 << 10
"""The call's own charge covers a reply of up to this size."""
STEPS_PER_YIELD = 64
"""Other tasks get to run after this many steps of a `MessageWriter`."""


class GrpcCall:
    charge: Charge | None = None
    """The charge that `parsed` holds, for a call that has to wait for its model to load."""

    def __init__(self, stream: Stream, registry: ModelRegistry, tracker: RequestTracker, client_timeout: float) -> None:
        self.stream = stream
        self.metadata = stream.headers.metadata
        self.reader = MessageReader(stream, client_timeout)
        self.tracker = tracker
        self._ledger = registry.ledger
        self._limits = registry.limits

    async def serve(self, method: "GrpcMethod") -> None:
        if method.charges_itself:
            return await method.serve(self)
        streams = self._ledger["streams"]
        if not streams.has_room(STREAM_BYTES):
            raise Overloaded(f"The server has {self._limits.streams} calls open, which is its limit. Retry shortly.")
        self.parsed = ExitStack()
        """Holds the charge for the last message received. Close it once nothing refers to that message."""
        with await streams.reserve(STREAM_BYTES), self.parsed:
            return await method.serve(self)

    async def receive(self, message_type: Any) -> Any:
        """Return the next message, or None if the client has sent its last."""
        self.parsed.close()
        reader = self.reader
        if not await reader.next_message():
            return None
        max_bytes = self._limits.message
        check_size(reader.size, max_bytes)
        with ExitStack() as held:
            # The call's own charge covers a message that fits in its window, so that never waits behind an upload.
            if reader.size > WINDOW_BYTES or reader.compressed:
                room = reader.size + (max_bytes if reader.compressed else 0)
                held.enter_context(await self._ledger["messages"].reserve(room, client=CLIENT.get().id))
            data = await reader.read(max_bytes)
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

    async def send(self, data: bytes) -> None:
        """Send a message that the caller has charged, and return once it has left. Replies are never compressed."""
        await self.stream.send(PREFIX.pack(False, len(data)), data)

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
    charges_itself: bool = False
    """Whether the method charges its calls to a repository. It then reads with `GrpcCall.reader`, not `receive`."""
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
