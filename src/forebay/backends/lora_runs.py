"""Which of a step's rows each LoRA adapter applies to."""

from collections.abc import Mapping, Sequence
from itertools import groupby

from forebay.backends.protocol import Chunk


def loras_of(chunks: Sequence[Chunk]) -> list[int | None]:
    """The adapter of each of a step's tokens."""
    return [chunk.lora for chunk in chunks for _ in range(chunk.start, chunk.end)]


def runs_of(loras: Sequence[int | None], longest: int, places: Mapping[int, int]) -> list[tuple[int, int, int]]:
    """Neighbouring rows that share an adapter, as the first, their count, and where that adapter's blob is."""
    runs, stop = [], 0
    for lora, rows in groupby(loras):
        start, stop = stop, stop + len(list(rows))
        if lora is not None:
            runs += [(first, min(longest, stop - first), places[lora]) for first in range(start, stop, longest)]
    return runs
