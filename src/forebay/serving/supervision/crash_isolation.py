"""Telling from the engine's crashes whether one request causes them, or the engine cannot run at all.

Both are counted in strikes. A crash, a stall or a failed start is one strike. A kill from outside is seldom anybody's
fault, so it takes `KILLS_PER_STRIKE` of those to make one.
"""

import asyncio
import time
from collections.abc import Iterable

from forebay.serving.output import SequenceOutput

KILLS_PER_STRIKE = 3
MAX_ENGINE_STRIKES = 5
STEADY_SECONDS = 60
"""An engine that has run for this long clears the strikes of those before it, even if it has made no step."""
TOKENS_TO_CLEAR = 2
"""Two more tokens clear a suspect, since two steps may have been in flight at the crash."""


class CrashRecord:
    """The strikes against one request. They are cleared once every choice has got past where it was at the crash.

    Every request that was in the engine gets the first strike, and is then resumed in isolation from other suspects.
    Only a crash during that isolation gives it the second, which fails it.
    """

    def __init__(self) -> None:
        self.cleared = asyncio.Event()
        self._strikes = 0
        self._kills = 0
        self._lengths_to_reach: dict[SequenceOutput, int] = {}

    @property
    def is_suspect(self) -> bool:
        return self._strikes >= 1

    @property
    def is_poison(self) -> bool:
        return self._strikes >= 2

    def add(self, killed: bool, unfinished: Iterable[SequenceOutput], isolated: bool) -> None:
        """Record that the engine exited while it had the request's `unfinished` choices."""
        self._lengths_to_reach = {choice: choice.progress + TOKENS_TO_CLEAR for choice in unfinished}
        self.cleared.clear()
        if self.is_suspect and not isolated:
            return
        if killed and self._kills + 1 < KILLS_PER_STRIKE:
            self._kills += 1
        else:
            self._kills = 0
            self._strikes += 1

    def note_progress(self, choice: SequenceOutput) -> None:
        if choice.finish or choice.progress >= self._lengths_to_reach.get(choice, 0):
            self._lengths_to_reach.pop(choice, None)
        if not self._lengths_to_reach:
            self._strikes = 0
            self._kills = 0
            self.cleared.set()


class RestartLimit:
    """The strikes against the engine itself: its exits and failed starts in a row, with no step between them."""

    def __init__(self) -> None:
        self.exits = 0
        self._strikes = 0
        self._kills = 0
        self._running_since: float | None = None

    @property
    def reached(self) -> bool:
        return self._strikes >= MAX_ENGINE_STRIKES

    @property
    def backoff_seconds(self) -> float:
        """The time to wait before the next start."""
        return max(0, self._strikes - 1) / 2

    def add(self, killed: bool) -> None:
        if self._running_since is not None and time.monotonic() - self._running_since > STEADY_SECONDS:
            self.clear()
        self._running_since = None
        self.exits += 1
        if killed:
            self._kills += 1
        if not killed or self._kills % KILLS_PER_STRIKE == 0:
            self._strikes += 1

    def started(self) -> None:
        self._running_since = time.monotonic()

    def forgive_one(self) -> None:
        """Count a poisonous request's two strikes as one, so that a client's retries do not stop the server."""
        self._strikes = max(0, self._strikes - 1)

    def clear(self) -> None:
        self.exits = 0
        self._strikes = 0
        self._kills = 0
