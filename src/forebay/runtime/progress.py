"""The progress of slow work at start-up: a bar on a terminal, and otherwise a few lines in the log."""

import logging
import sys
import threading
import time
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

log = logging.getLogger(__name__)
QUIET_SECONDS = 0.5
"""Work that ends sooner shows nothing."""
LINE_SECONDS = 5
MAX_LINES = 10


class _Bar(tqdm):  # type: ignore[misc]
    monitor_interval = 0  # Otherwise tqdm leaves a thread behind.


_Bar.set_lock(threading.RLock())  # tqdm's own lock would import multiprocessing, and create a semaphore.


class LoggedProgress(_Bar):
    """A bar that logs a line for each tenth of the work, but no more often than every LINE_SECONDS."""

    def __init__(self, iterable: Iterable[Any] | None = None, **settings: Any) -> None:
        self._next_line_at = time.monotonic() + QUIET_SECONDS
        self._logged_step = -1
        super().__init__(iterable, **{"disable": False} | settings | {"leave": False})

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        """tqdm calls this to draw the bar. Returning False tells it that there is nothing on the screen to erase."""
        if not self.total or not 0 < self.n < self.total:
            return False
        step = MAX_LINES * self.n // self.total
        if step > self._logged_step and time.monotonic() >= self._next_line_at:
            self._logged_step = step
            self._next_line_at = time.monotonic() + LINE_SECONDS
            log.info("%s: %d%%", self.desc, 100 * self.n // self.total)
        return False


def on_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


def progress(description: str, iterable: Iterable[Any] | None = None, total: int | None = None) -> Any:
    """Return a tqdm bar. Either iterate over it, or enter it and `update` it until it reaches `total`."""
    if not on_terminal():
        return LoggedProgress(iterable, desc=description, total=total)
    layout = "{l_bar}{bar}| {elapsed}, {remaining} left"
    return _Bar(iterable, desc=description, total=total, delay=QUIET_SECONDS, bar_format=layout)
