"""Tokens' scores, which stay packed from the back end to the API: as objects they would take 15 times the memory.

A record is pairs of an int32 and a float32. The first pair is the token's rank and log probability, and each further
pair is an alternative's id and log probability.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

MAX_ALTERNATIVES = 80
IMPOSSIBLE = -1e29
"""A log probability below this pads a record that has too few alternatives."""
LOWEST = -1e30
"""The logit of a token that cannot be chosen. It is finite, so that inf and NaN always mean a fault."""
MASKED = 1000 * LOWEST
"""The logit of a token outside a sample's mask. It loses even to a banned token, at any temperature."""
MAX_FAVOUR = 1e20
"""This bonus decides any sample, and is far enough from LOWEST that other tokens keep their scores."""
_PAIR = struct.Struct("if")


@dataclass(frozen=True, slots=True)
class Score:
    """A token's score. Ranks start at 1, and `top` has the likeliest alternative first."""

    logprob: float
    rank: int
    top: list[tuple[int, float]]


def record_size(top: int | None) -> int:
    return 0 if top is None else _PAIR.size * (1 + top)


def alternatives(record: bytes) -> list[tuple[int, float]]:
    """Return the id and log probability of each token that a record lists as possible, likeliest first."""
    return [pair for pair in _PAIR.iter_unpack(record[_PAIR.size :]) if pair[1] > IMPOSSIBLE]


def as_alternative(record: bytes, place: int, top: int) -> bytes:
    """Return the record that the alternative at this place would have had as the chosen token, with `top` others."""
    _, logprob = _PAIR.unpack_from(record, record_size(place))
    return _PAIR.pack(place + 1, logprob) + record[_PAIR.size : record_size(top)]


def certain(token: int, top: int) -> bytes:
    """Return the record of the only possible token. It has at least one alternative."""
    return _PAIR.pack(1, 0) + _PAIR.pack(token, 0) + _PAIR.pack(0, LOWEST) * (top - 1)


class Scores:
    """A list of packed records, with `top` alternatives each."""

    __slots__ = ("_size", "packed")

    def __init__(self, top: int | None, packed: bytes | bytearray = b"") -> None:
        self._size = record_size(top)
        self.packed = bytearray(packed)

    def __len__(self) -> int:
        return len(self.packed) // self._size if self.packed else 0

    def __getitem__(self, index: int) -> Score:
        record = self.record(index)
        rank, logprob = _PAIR.unpack_from(record)
        return Score(logprob, rank, alternatives(record))

    def record(self, index: int) -> bytes:
        return bytes(self.packed[index * self._size : (index + 1) * self._size])

    def total(self, count: int) -> float:
        """Return the sum of the first tokens' log probabilities."""
        words = np.frombuffer(self.packed[: count * self._size], np.float32)
        return float(words[1 :: self._size // 4].sum(dtype=float))

    def keep(self, count: int) -> None:
        del self.packed[count * self._size :]

    def __iter__(self) -> Iterator[Score]:
        return (self[index] for index in range(len(self)))
