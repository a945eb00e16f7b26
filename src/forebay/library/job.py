"""One request on its way through the service, with its events handed on as they come."""

import asyncio
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager

from forebay.library.host import CLOSED, Host
from forebay.runtime.errors import Closed
from forebay.serving.output import SequenceOutput, TokenEvent
from forebay.serving.request import CheckedRequest


class RequestJob(ABC):
    """Once started, a job calls `on_event` for each event and then `on_done` once, on the loop. Neither may block.

    Whatever a job has handed on is the caller's memory, so an answer that nobody reads holds none of the budget.
    """

    def __init__(self, host: Host) -> None:
        self.outputs: list[SequenceOutput] = []
        self._host = host
        self._cancelled = False
        self._task: asyncio.Task[None] | None = None

    @abstractmethod
    def watching(self) -> AbstractContextManager[None]:
        """Return a block for the request to run in. The `outputs` are known by then, and have not started."""

    @abstractmethod
    def on_event(self, event: TokenEvent) -> None: ...

    @abstractmethod
    def on_done(self, error: BaseException | None) -> None:
        """There is no error if the request finished or was cancelled."""

    def start(self, request: CheckedRequest, line: asyncio.Lock) -> None:
        """Call this on the loop. Jobs that share a `line` wait in order for room in the queue."""
        self._task = asyncio.create_task(self._run(request, line))
        self._task.add_done_callback(self._done)
        self._apply_cancellation()

    def cancel(self) -> None:
        """Any thread may call this, at any time."""
        if not self._cancelled and not (self._task and self._task.done()):
            self._cancelled = True
            self._host.post_if_open(self._apply_cancellation)

    def _apply_cancellation(self) -> None:
        if self._task and self._cancelled:
            self._task.cancel()

    async def _run(self, request: CheckedRequest, line: asyncio.Lock) -> None:
        async with line:
            generation = await self._host.service.submit(request)
        with generation:
            self.outputs = generation.outputs
            with self.watching():
                async for event in generation:
                    self.on_event(event)

    def _done(self, task: asyncio.Task[None]) -> None:
        if task.cancelled():
            self.on_done(None if self._cancelled else Closed(CLOSED))
        else:
            self.on_done(task.exception())
