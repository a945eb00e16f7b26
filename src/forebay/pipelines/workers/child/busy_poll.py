"""Polling for a worker's next command under dense traffic, since waking from sleep takes about 40 µs."""

import os
import select
import socket
import time
from collections.abc import Sized

MAX_POLL_NS = 400_000
"""A worker polls for this long at most, and only if its last wait was shorter."""
MAX_YIELD_NS = 1_000_000
PAUSE_NS = 250_000_000
"""On a crowded core a sleeper is run sooner than a poller. So after a yield over `MAX_YIELD_NS`, polling pauses."""


class BusyPoll:
    def __init__(self, sock: socket.socket) -> None:
        self._poller = select.poll()
        self._poller.register(sock, select.POLLIN)
        self._started_ns = 0
        self._last_wait_ns = MAX_POLL_NS
        self._paused_until_ns = 0

    def begin_wait(self, commands: Sized, may_poll: bool = True) -> None:
        """Poll, if that is worth it, until the socket has input or another thread has put some in `commands`."""
        now_ns = self._started_ns = time.monotonic_ns()
        if not may_poll or self._last_wait_ns >= MAX_POLL_NS or now_ns < self._paused_until_ns:
            return
        while now_ns - self._started_ns < MAX_POLL_NS and not (len(commands) or self._poller.poll(0)):
            yielded_ns = now_ns
            os.sched_yield()
            now_ns = time.monotonic_ns()
            if now_ns - yielded_ns > MAX_YIELD_NS:
                self._paused_until_ns = now_ns + PAUSE_NS

    def end_wait(self) -> None:
        self._last_wait_ns = time.monotonic_ns() - self._started_ns
