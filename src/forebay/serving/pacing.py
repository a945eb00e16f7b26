"""Spreads a beam search's long updates over turns of the event loop.

A search that ends can report thousands of tokens for each choice at once, and detokenizing them in one go would pause
every other client.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from forebay.engine.messages import BeamUpdate, SequenceUpdate

PART_TOKENS = 32
PARTS_PER_TURN = 16


class UpdatePacer:
    """Delivers each sequence's updates in order. One that is short, or is not a search's, waits for no other's."""

    def __init__(self, deliver: Callable[[SequenceUpdate], None]) -> None:
        self._deliver = deliver
        self._backlogs: dict[int, deque[SequenceUpdate]] = {}
        self._next_turn: asyncio.Handle | None = None

    def add(self, update: SequenceUpdate) -> None:
        if not update.beam or (len(update.tokens) <= PART_TOKENS and update.id not in self._backlogs):
            self._deliver(update)
            return
        self._backlogs.setdefault(update.id, deque()).extend(_parts(update, update.beam.length))
        self._schedule()

    def clear(self) -> None:
        """Drop what has not been delivered. A search that begins again reports it again."""
        self._backlogs.clear()

    def _schedule(self) -> None:
        if self._backlogs and not self._next_turn:
            self._next_turn = asyncio.get_running_loop().call_soon(self._take_turn)

    def _take_turn(self) -> None:
        self._next_turn = None
        for _ in range(PARTS_PER_TURN):
            if not self._backlogs:
                break
            id = next(iter(self._backlogs))
            backlog = self._backlogs.pop(id)
            part = backlog.popleft()
            if backlog:
                self._backlogs[id] = backlog  # It goes to the back, so that sequences take turns.
            self._deliver(part)
        self._schedule()


def _parts(update: SequenceUpdate, searched: int) -> Iterator[SequenceUpdate]:
    """The first part has the prompt's scores. The last has the finish and the beam's score."""
    count = max(len(update.tokens), 1)
    score_bytes = len(update.scores) // count
    for start in range(0, count, PART_TOKENS):
        end = start + PART_TOKENS
        part = replace(
            update,
            tokens=update.tokens[start:end],
            scores=update.scores[start * score_bytes : end * score_bytes],
            prompt_scores=b"" if start else update.prompt_scores,
        )
        yield part if end >= count else replace(part, finish=None, beam=BeamUpdate(searched))
