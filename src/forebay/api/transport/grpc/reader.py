"""Reading a call's messages. A message's size comes first, so it is checked and charged before its bytes are let in."""

import asyncio
import struct

from forebay.api.transport.client_timer import client_timeout
from forebay.api.transport.grpc.stream import WINDOW_BYTES, Stream
from forebay.api.transport.inflater import Inflater
from forebay.config.sizes import format_size
from forebay.memory.accounts import Charge
from forebay.memory.limits import MIB, MIN_BYTES_PER_SECOND
from forebay.runtime.errors import Code, ForebayError, InvalidRequest, TooLarge

PREFIX = struct.Struct(">?I")
"""Each message starts with whether it is compressed, and its size."""
FIRST_STEP_BYTES = MIB
MAX_STEP_BYTES = 16 * MIB
"""A large message is let in by steps that double, so a client holds little more memory than it has filled."""
MESSAGES_PER_YIELD = 8
HEAD_BYTES = 4 << 10


class MessageReader:
    compressed = False
    size = 0
    """The bytes of the current message, as it is sent."""
    head = b""
    """The first bytes of a message that `read` has refused, inflated. They may tell whose message it was."""

    def __init__(self, stream: Stream, timeout: float) -> None:
        self._stream = stream
        self._timeout = timeout
        self._count = 0
        self._unread = 0

    async def next_message(self, may_be_idle: bool = False) -> bool:
        """Wait for a message to begin. Return False if the client has sent its last."""
        stream = self._stream
        self._count += 1
        if self._count % MESSAGES_PER_YIELD == 0:  # A window holds thousands of empty messages.
            await asyncio.sleep(0)
        while self._unread:  # This is the rest of a message that was refused.
            await self._fill(min(self._unread, WINDOW_BYTES))
            self._take()
        if len(stream.buffer) < PREFIX.size:
            await (stream.fill(1) if may_be_idle else self._wait_for(1))
            if not stream.buffer:
                return False
            await self._fill(PREFIX.size)
        self.compressed, self.size = PREFIX.unpack_from(stream.buffer)
        del stream.buffer[: PREFIX.size]
        self._unread = self.size
        return True

    async def read(self, max_bytes: int, charge: Charge | None = None, remedy: str = "") -> bytearray:
        """Return the message that has begun. `max_bytes` limits it both before and after it is inflated.

        A `charge` grows by whatever the message takes beyond the stream's window. Without one, the caller has set that
        memory aside. After a refusal, the next message can still be read.
        """
        self.head = b""
        stream = self._stream
        if len(stream.buffer) < self.size:
            await self._fill(min(self.size, WINDOW_BYTES))
        if self.size <= min(WINDOW_BYTES, max_bytes) and not self.compressed:
            return self._take()
        head = stream.buffer[: min(self.size, HEAD_BYTES)]
        try:
            check_size(self.size, max_bytes, remedy)
            await self._receive_in_steps(charge)
            return await self._inflate(max_bytes, charge, remedy) if self.compressed else self._take()
        except ForebayError:
            self._take()
            self.head = bytes(next(self._inflater().feed(head), b"")[:HEAD_BYTES] if self.compressed else head)
            raise

    def _take(self) -> bytearray:
        """Take as much of the current message as has arrived."""
        data = self._stream.take(self._unread)
        self._unread -= len(data)
        return data

    async def _receive_in_steps(self, charge: Charge | None) -> None:
        allowed = min(self.size, WINDOW_BYTES)
        if charge:
            charge.check(self.size - allowed)
        while allowed < self.size:
            step = min(self.size - allowed, max(FIRST_STEP_BYTES, allowed), MAX_STEP_BYTES)
            if charge:
                charge.grow(step)
            allowed += step
            await self._fill(allowed)

    def _inflater(self) -> Inflater:
        return Inflater(self._stream.headers.metadata.get("grpc-encoding", "identity"))

    async def _inflate(self, max_bytes: int, charge: Charge | None, remedy: str) -> bytearray:
        inflater = self._inflater()
        message = bytearray()
        for piece in inflater.feed(self._take()):
            check_size(len(message) + len(piece), max_bytes, remedy)
            if charge:
                charge.grow(len(piece))
            message += piece
            await asyncio.sleep(0)
        inflater.finish()
        return message

    async def _fill(self, size: int) -> None:
        await self._wait_for(size)
        if len(self._stream.buffer) < size:
            raise InvalidRequest("The call ended in the middle of a message. Check the client.")

    async def _wait_for(self, size: int) -> None:
        missing = size - len(self._stream.buffer)
        if missing <= 0:
            return
        seconds = self._timeout + missing / MIN_BYTES_PER_SECOND
        try:
            async with client_timeout(seconds):
                await self._stream.fill(size)
        except TimeoutError:
            late = f"The request did not arrive within {seconds:.0f} s. Send it again."
            raise ForebayError(late, code=Code.CLIENT_TIMEOUT) from None


def check_size(size: int, max_bytes: int, remedy: str = "") -> None:
    if size > max_bytes:
        raise TooLarge(f"The request is over the limit of {format_size(max_bytes)}. Send less at once{remedy}.")
