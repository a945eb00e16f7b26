"""A request that has a place in the queue, from then until its last event has been read."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from copy import copy
from pathlib import Path
from typing import Protocol, Self

from forebay.runtime.errors import ForebayError
from forebay.serving.client import Client
from forebay.serving.output import SequenceOutput, TokenEvent
from forebay.serving.output_text import TextAllowance
from forebay.serving.request import CheckedRequest
from forebay.serving.supervision.crash_isolation import CrashRecord
from forebay.serving.supervision.replay import ReplayLog

EVENTS_PER_TURN = 1024
"""Reading through a whole answer lets the event loop run after this many events."""


class GenerationRunner(Protocol):
    """The part of the `Dispatcher` that a generation calls."""

    async def start(self, generation: "Generation") -> None: ...

    def close(self, generation: "Generation") -> None: ...


class Generation:
    """A submitted request. It starts when it is first read, and leaving its `with` block cancels what is unfinished.

    Iterating gives the events of all its sequences as they come. For a whole answer, await `finished` instead, and
    then read the `outputs`.
    """

    def __init__(
        self,
        request: CheckedRequest,
        outputs: list[SequenceOutput],
        *,
        id: str,
        client: Client,
        lora_folder: Path | None,
        replay_log: ReplayLog | None,
        runner: GenerationRunner,
    ) -> None:
        self.request = request
        self.outputs = outputs
        self.id = id
        self.client = client
        self.lora_folder = lora_folder
        self.created = replay_log.created if replay_log else int(time.time())
        self._replay_log = replay_log
        self._replayed = deque(replay_log.restore(id, outputs) if replay_log else ())
        """The output of each event that another replica gave. Those events are given again in the same order."""
        self._runner = runner

        # The dispatcher keeps these up to date.
        self.unfinished = sum(1 for output in outputs if not output.finish)
        self.text_allowance: TextAllowance | None = None
        """This is set once the request has the memory for its output."""
        self.sent_digests: list[bytes] | None = None
        """Once an engine has been given the request, these identify the soft prompt and the adapter that it got."""
        self.crash_record: CrashRecord | None = None
        self.while_running = ExitStack()
        """These resources are held until the engine has been told that the request is over."""
        self.while_open = ExitStack()
        """These charges are held until the generation is closed and the engine has let go of it."""
        self.on_close: list[Callable[[Generation], None]] = []
        """These are called as the `with` block is left, with the outputs as they stand."""

        self._started = False
        self._failure: ForebayError | None = None
        self._readers: dict[SequenceOutput, Iterator[TokenEvent]] = {}
        self._unread: dict[SequenceOutput, None] = {}
        self._changed = asyncio.Event()

    @property
    def admitted(self) -> bool:
        """Whether the request has the memory for its output."""
        return self.text_allowance is not None

    def unfinished_outputs(self) -> list[SequenceOutput]:
        return [output for output in self.outputs if not output.finish]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._runner.close(self)
        for callback in self.on_close:
            callback(self)

    async def start(self) -> None:
        """Wait for the grammar, the adapter and room for the whole output, then give the request to the engine.

        Reading does this too. Call it first to learn of an early failure before any answer has been sent.
        """
        if not self._started:
            self._started = True
            await self._runner.start(self)

    async def start_stream(self) -> None:
        """Like `start`, but a request with images also waits for its first event.

        A file can be damaged behind a sound header. Only decoding shows that, and the engine decides when to decode.
        """
        await self.start()
        if self.request.image_bytes:
            while not (self._unread or self._replayed) and await self._wait():
                pass

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> TokenEvent:
        if not self._started:
            await self.start()
        if self._replayed:
            return self._read(self._replayed.popleft())
        while not self._unread:
            if not await self._wait():
                raise StopAsyncIteration
        output = next(iter(self._unread))
        del self._unread[output]
        event = self._read(output)
        if event.position + 1 < output.event_count:
            self._unread[output] = None  # It goes to the back, so that sequences take turns.
        if self._replay_log:
            self._replay_log.note(self.id, event)
        return event

    async def finished(self) -> None:
        """Wait until every sequence has finished, and its `kinds`, `last_block` and `reasoning_tokens` are known."""
        await self.start()
        while await self._wait():
            pass
        events_read = 0
        for output in self.outputs:
            for event in output.events():
                output.summarize(event)
                events_read += 1
                if events_read % EVENTS_PER_TURN == 0:
                    await asyncio.sleep(0)
                if output.last_block and not output.reply_format:  # A plain reply has only one block.
                    break

    def notify(self, output: SequenceOutput) -> None:
        """Tell the reader that an output has new events."""
        self._unread[output] = None
        self._changed.set()

    def fail(self, error: ForebayError) -> None:
        self._failure = copy(error)  # The copy has no traceback, which would make a reference cycle.
        self._changed.set()

    def raise_if_failed(self) -> None:
        if self._failure:
            raise copy(self._failure)

    def _read(self, output: SequenceOutput) -> TokenEvent:
        if output not in self._readers:
            self._readers[output] = output.events()
        event = next(self._readers[output])
        output.summarize(event)
        return event

    async def _wait(self) -> bool:
        """Wait for a change. Return false at once if nothing is unfinished."""
        self.raise_if_failed()
        if not self.unfinished:
            return False
        self._changed.clear()
        await self._changed.wait()
        return True
