"""Notices an engine that owes a report and sends none. With nothing owed, it sets no timer."""

import asyncio
from collections.abc import Callable


class Watchdog:
    def __init__(self, shortest_step: float, on_stall: Callable[[], None]) -> None:
        self._shortest_step = self._last_step = shortest_step
        self._on_stall = on_stall
        self._timer: asyncio.TimerHandle | None = None
        self._report_due = False
        self._silent_seconds = 0

    def expect_report(self) -> None:
        """The report stays due even if the clients that were waiting for it give up."""
        self._report_due = True
        self._timer = self._timer or asyncio.get_running_loop().call_later(1, self._tick)

    def heard(self, step_seconds: float | None) -> None:
        self._report_due = False
        self._silent_seconds, self._last_step = 0, step_seconds or self._last_step

    def _tick(self) -> None:
        """Ticks are counted, not the clock, so that a pause of this process is not blamed on the engine."""
        self._timer = None
        if not self._report_due:
            return
        self._silent_seconds += 1
        # No step is planned to last much over 32 of the shortest, or over 4 of the one before it.
        if self._silent_seconds <= max(10, 200 * self._shortest_step, 20 * self._last_step):
            self.expect_report()
        else:
            self._on_stall()
