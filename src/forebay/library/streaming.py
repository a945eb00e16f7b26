"""Streamers, each of which is called on a thread of its own."""

import inspect
import threading
from collections.abc import Callable
from enum import Enum
from typing import Protocol, runtime_checkable

import numpy as np

from forebay.library.mailbox import Mailbox
from forebay.library.outputs import Piece, Reason, RequestStatus
from forebay.runtime.errors import InvalidRequest


class StreamStatus(Enum):
    RUNNING = 0
    STOP = 1
    """Stop the request. In a conversation, the turn stays."""
    CANCEL = 2
    """Stop the request. In a conversation, the turn is forgotten."""
    TOOL_CALL_STOP = 3
    """Do as STOP does, but with the finish reason "tool_calls"."""


@runtime_checkable
class TokenStreamer(Protocol):
    def write(self, token_ids: list[int], /) -> StreamStatus | bool | None: ...

    def end(self) -> object: ...


Streamer = Callable[[str], object] | TokenStreamer


def check_streamer(streamer: object) -> None:
    parts = (streamer.write, streamer.end) if isinstance(streamer, TokenStreamer) else (streamer,)
    if isinstance(streamer, type) or not all(map(callable, parts)):
        problem = "must be a function that takes text, or an object with write(token_ids) and end()"
    elif any(map(inspect.iscoroutinefunction, parts)):
        problem = "runs on a thread, so it cannot be async. Use stream_async instead"
    else:
        return
    raise InvalidRequest(f"A streamer {problem}.", "streamer")


class StreamerThread:
    """Gives a streamer the pieces of its mailboxes, one mailbox after another, and then calls `on_done`."""

    def __init__(
        self, streamer: Streamer, mailboxes: list[Mailbox], on_done: Callable[[BaseException | None], None]
    ) -> None:
        self._streamer = streamer
        self._mailboxes = mailboxes
        self._on_done = on_done
        self._thread = threading.Thread(target=self._run, name="forebay-streamer", daemon=True)

    def start(self) -> None:
        """Start the thread, unless it has been started already."""
        if self._thread.ident is None:
            self._thread.start()

    def join(self, timeout: float | None) -> None:
        self._thread.join(timeout)

    def _run(self) -> None:
        try:
            try:
                self._deliver()
            finally:
                if isinstance(self._streamer, TokenStreamer):
                    self._streamer.end()
        except BaseException as error:
            self._on_done(error)
        else:
            self._on_done(None)

    def _deliver(self) -> None:
        write = self._writer()
        delivered = 0
        status = RequestStatus.CANCELLED
        reason: Reason | None = None
        try:
            for mailbox in self._mailboxes:
                while piece := mailbox.next():
                    verdict = write(piece)
                    if verdict is StreamStatus.CANCEL:
                        return
                    if verdict is StreamStatus.TOOL_CALL_STOP:
                        reason = "tool_calls"
                    if reason or verdict is StreamStatus.STOP or verdict is True or verdict is np.True_:
                        status = RequestStatus.STOPPED
                        return
                delivered += 1
        finally:
            for mailbox in self._mailboxes[delivered:]:
                mailbox.halt(status, discard_unread=True, reason=reason)
                reason = None  # The call was in the first of these outputs.

    def _writer(self) -> Callable[[Piece], object]:
        streamer = self._streamer
        if isinstance(streamer, TokenStreamer):
            return lambda piece: None if piece.token_id is None else streamer.write([piece.token_id])
        return lambda piece: streamer(piece.text) if piece.text else None
