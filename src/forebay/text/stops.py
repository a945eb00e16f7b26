"""Finds stop strings in a stream of text.

The stop that ends first wins, and the longest of those that end together. That is what reading one character at a time
would find, so the result does not depend on how the text was cut into pieces.
"""

from bisect import bisect_right
from collections.abc import Sequence


class StopStrings:
    def __init__(self, stops: Sequence[str], include_in_output: bool) -> None:
        self._stops = sorted(set(stops) - {""})
        self._include_in_output = include_in_output
        self._tail = ""  # The longest end of the text that could begin a stop.
        self.matched: str | None = None

    def push(self, text: str, active: bool = True) -> str:
        """The text that is now safe to emit. Unless `active`, a stop that ends within `text` does not count."""
        if self.matched is not None:
            return ""
        if not self._stops:
            return text
        seen = len(self._tail)
        window = self._tail + text
        if active and (span := self._first_stop(window, seen)):
            start, end = span
            self.matched, self._tail = window[start:end], ""
        else:
            start, end = self._tail_start(window), len(window)
            self._tail = window[start:]
        # A stop that will be shown gives no reason to hold its beginning back.
        return window[seen:end] if self._include_in_output else window[:start]

    def flush(self) -> str:
        """Ends the stream, giving up the text that was held back."""
        tail, self._tail = self._tail, ""
        return "" if self._include_in_output else tail

    def _first_stop(self, window: str, seen: int) -> tuple[int, int] | None:
        """The span of the winning stop, among those that end after the first `seen` characters."""
        starts = ((window.find(stop, max(0, seen - len(stop) + 1)), stop) for stop in self._stops)
        spans = [(start, start + len(stop)) for start, stop in starts if start >= 0]
        return min(spans, key=lambda span: (span[1], span[0]), default=None)

    def _tail_start(self, window: str) -> int:
        # A position that fails leaves the window for good, so a stream pays about one search per character.
        for start in range(len(window)):
            tail = window[start:]
            # If any stop extends the tail, the next one in sorted order does.
            after = bisect_right(self._stops, tail)
            if after < len(self._stops) and self._stops[after].startswith(tail):
                return start
        return len(window)
