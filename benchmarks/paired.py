"""Small margins on a noisy machine: pairs of runs, taking turns to go first, and an interval for their ratio."""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import TypeVar

from benchmarks import report
from benchmarks.report import Target, number

Side = TypeVar("Side")
PAIRS = 10
T_975 = {6: 2.571, 10: 2.262}
"""Student's t, by the number of pairs."""


@dataclass(frozen=True)
class Ratio:
    """The geometric mean, and its 95% interval."""

    mean: float
    low: float
    high: float

    def cells(self, target: Target) -> list[str]:
        """A target that lies inside the interval is judged by the mean, and marked."""
        bound, verdict = target.cells(self.mean)
        sure = target.met(self.low) == target.met(self.high)
        interval = f"{number(self.mean)} ({number(self.low)} to {number(self.high)})"
        return [interval, bound, verdict if sure else f"{verdict}*"]


def in_turn(sides: Iterable[Side], round_number: int) -> list[Side]:
    """Returns the sides in their order in even rounds, and reversed in odd ones."""
    return list(sides)[:: -1 if round_number % 2 else 1]


def time_ratio(
    label: str, numerator: Callable[[int], object], denominator: Callable[[int], object], pairs: int = PAIRS
) -> Ratio:
    """Each side is called with the pair's number."""
    logs = []
    for pair in range(pairs):
        seconds = {}
        for side in in_turn((denominator, numerator), pair):
            began = time.perf_counter()
            side(pair)
            seconds[side] = time.perf_counter() - began
        logs.append(math.log(seconds[numerator] / seconds[denominator]))
        report.progress(f"{label}, pair {pair + 1}:", {"first": seconds[numerator], "second": seconds[denominator]})
    margin = T_975[pairs] * stdev(logs) / math.sqrt(pairs)
    return Ratio(*(math.exp(fmean(logs) + side) for side in (0, -margin, margin)))
