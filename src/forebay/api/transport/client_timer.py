"""Time limits on clients. They count only the time during which this process was running.

A server that was paused (SIGSTOP, a frozen container, swapping, a blocked event loop) has read and written nothing
meanwhile, so that time must not count against its clients.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

STEPS = 16
"""A limit is waited out in this many steps, so a pause that goes unnoticed costs a client about one of them."""
MAX_LATENESS_SECONDS = 0.25
"""A step that ends later than this after it was due contained a pause, and does not count."""


class ClientTimer:
    """Like `loop.call_later`, but a pause of the server postpones the call."""

    def __init__(self, seconds: float, expire: Callable[[], object]) -> None:
        self._loop = asyncio.get_running_loop()
        self._seconds = seconds
        self._seconds_left = seconds
        self._restarted = False
        self._max_step = seconds / STEPS
        self._expire = expire
        self._begin_step()

    @property
    def seconds_left(self) -> float:
        elapsed = self._loop.time() - self._step_began
        if elapsed > self._step + MAX_LATENESS_SECONDS:
            # The event loop needs a moment to handle what arrived during the pause.
            return max(self._seconds_left, MAX_LATENESS_SECONDS)
        return self._seconds_left - elapsed

    def restart(self) -> None:
        """Give the whole time again, from the end of the current step. This is far cheaper than a new timer."""
        self._restarted = True

    def cancel(self) -> None:
        self._handle.cancel()

    def _begin_step(self) -> None:
        self._step = min(self._max_step, self._seconds_left)
        self._step_began = self._loop.time()
        self._handle = self._loop.call_later(self._step, self._end_step)

    def _end_step(self) -> None:
        self._seconds_left = self._seconds if self._restarted else self.seconds_left
        self._restarted = False
        if self._seconds_left > 0.001:  # The event loop's timers are no finer than this.
            self._begin_step()
        else:
            self._expire()


@asynccontextmanager
async def client_timeout(seconds: float) -> AsyncIterator[ClientTimer]:
    """Like `asyncio.timeout`, but a pause of the server postpones the `TimeoutError`."""
    async with asyncio.timeout(None) as timeout:
        timer = ClientTimer(seconds, lambda: timeout.reschedule(0))
        try:
            yield timer
        finally:
            timer.cancel()
