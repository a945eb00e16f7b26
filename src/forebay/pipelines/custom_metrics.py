"""The Prometheus metrics that Python models define. The server keeps their values, so every instance adds to one sum.

As in Triton, a name and its labels are one series whichever models open it, and it goes with its last holder.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from math import inf

from prometheus_client.core import Metric

from forebay.memory.repository_accounts import RepositoryAccount
from forebay.runtime.errors import InvalidRequest, quoted

MAX_LINES = 10_000
"""The most lines that one instance of a model may add to /metrics."""
MAX_TEXT_LENGTH = 2048
"""The most characters in a family's name and description, and in a series' name and labels."""
LINE_OVERHEAD = 1024
"""The bytes that a line takes beside its text, both to keep and to report."""
TEXT_COPIES = 4
"""A line's text is kept once, and copied three times on its way into a report."""
RESERVED_PREFIXES = ("forebay:", "vllm:", "tgi_", "nv_inference_", "nv_cache_")
_METRIC_NAME = re.compile("[a-zA-Z_:][a-zA-Z0-9_:]*")
_LABEL_NAME = re.compile("(?!__)[a-zA-Z_][a-zA-Z0-9_]*")
Labels = tuple[tuple[str, str], ...]


class _PlainCounter:
    """The type of a counter that keeps its name. The library adds _total to the name if the type equals "counter"."""

    def __str__(self) -> str:
        return "counter"


@dataclass(eq=False)
class _Series:
    labels: Labels
    holders: int = 0
    value: float = 0
    """The value of a counter or a gauge, or the sum of a histogram."""
    bounds: tuple[float, ...] = ()
    """The upper bounds of a histogram's buckets. The last is infinite."""
    counts: list[int] = field(default_factory=list)
    increments: dict["WorkerMetrics", float] = field(default_factory=dict)
    """What each worker has added to a gauge since it was last set."""


@dataclass(eq=False)
class _Family:
    name: str
    description: str
    kind: str
    holders: int = 0
    series: dict[Labels, _Series] = field(default_factory=dict)

    @property
    def line_names(self) -> list[str]:
        suffixes = ("", "_bucket", "_count", "_sum") if self.kind == "histogram" else ("",)
        return [self.name + suffix for suffix in suffixes]

    def report(self) -> Metric:
        metric = Metric(self.name, self.description, self.kind)
        if self.kind == "counter":
            metric.type = _PlainCounter()  # type: ignore[assignment]
        for series in self.series.values():
            labels = dict(series.labels)
            if self.kind != "histogram":
                metric.add_sample(self.name, labels, series.value)
                continue
            for bound, count in zip(series.bounds, accumulate(series.counts), strict=True):
                written = "+Inf" if bound == inf else repr(bound).removesuffix(".0")
                metric.add_sample(f"{self.name}_bucket", labels | {"le": written}, count)
            metric.add_sample(f"{self.name}_count", labels, sum(series.counts))
            metric.add_sample(f"{self.name}_sum", labels, series.value)
        return metric


@dataclass(frozen=True)
class _Hold:
    """A worker's hold on a family, or on one of its series."""

    family: _Family
    series: _Series | None
    lines: int
    size: int


class CustomMetrics:
    """The families that a repository's models have open. Their memory counts as the models'."""

    def __init__(self, memory: RepositoryAccount) -> None:
        self._memory = memory
        self._families: dict[str, _Family] = {}
        """The families, under each name that their lines have."""

    def collect(self) -> Iterator[Metric]:
        return (family.report() for name, family in self._families.items() if name == family.name)

    def find(self, name: str, description: str, kind: str) -> _Family:
        """Return the open family of this name, or a new one that nobody holds yet."""
        if not _METRIC_NAME.fullmatch(name):
            raise InvalidRequest(f"The metric's name {quoted(name)} must match {_METRIC_NAME.pattern}.")
        if name.startswith(RESERVED_PREFIXES):
            raise InvalidRequest(
                f"The metric {quoted(name)} starts as the server's own do ({', '.join(RESERVED_PREFIXES)}). Rename it."
            )
        new = _Family(name, description, kind)
        for other in filter(None, map(self._families.get, new.line_names)):
            if (other.name, other.kind) != (name, kind):
                raise InvalidRequest(
                    f"The {kind} {quoted(name)} clashes with the {other.kind} {quoted(other.name)}. "
                    "Rename it, or first unload the model that has the other."
                )
        return self._families.get(name, new)

    def hold(self, family: _Family, labels: Labels | None, lines: int, size: int) -> _Hold:
        if size > self._memory.for_models:
            raise InvalidRequest("There is no memory left for another metric. Use fewer labels, or raise --memory.")
        self._memory.models.add(size)
        self._families |= dict.fromkeys(family.line_names, family)
        family.holders += 1
        series = None
        if labels is not None:
            series = family.series.setdefault(labels, _Series(labels))
            series.holders += 1
        return _Hold(family, series, lines, size)

    def release(self, hold: _Hold) -> None:
        self._memory.models.add(-hold.size)
        if hold.series:
            hold.series.holders -= 1
            if not hold.series.holders:
                del hold.family.series[hold.series.labels]
        hold.family.holders -= 1
        if not hold.family.holders:
            for name in hold.family.line_names:
                del self._families[name]


class WorkerMetrics:
    """The metrics that one worker has open, by its handles for them."""

    def __init__(self, shared: CustomMetrics) -> None:
        self._shared = shared
        self._holds: dict[int, _Hold] = {}
        self._inherited: dict[_Series, _Hold] = {}
        """The series of the crashed workers that this one replaces. They are kept so that their counts go on."""
        self._lines = 0

    def open(
        self,
        handle: int,
        name: str,
        description: str,
        kind: str,
        labels: dict[str, str] | None,
        buckets: tuple[float, ...],
    ) -> None:
        """Open a family, or with `labels` one of its series."""
        length = len(name) + (len(description) if labels is None else sum(map(len, (*labels, *labels.values()))))
        if length > MAX_TEXT_LENGTH:
            raise InvalidRequest(
                f"The metric {quoted(name)} has over {MAX_TEXT_LENGTH:,} characters. Shorten its text."
            )
        family = self._shared.find(name, description, kind)
        key = None if labels is None else _read_labels(labels, kind)
        bounds = _read_buckets(buckets) if key is not None and kind == "histogram" else ()
        lines = len(bounds) + 2 if bounds else 1
        self._drop_inherited(keep_lines=MAX_LINES - lines)
        if self._lines + lines > MAX_LINES:
            raise InvalidRequest(
                f"The model's metrics would take over {MAX_LINES:,} lines. Use fewer labels, or delete unused metrics."
            )
        hold = self._shared.hold(family, key, lines, lines * (LINE_OVERHEAD + TEXT_COPIES * length))
        self._holds[handle] = hold
        self._lines += lines
        series = hold.series
        if series and series.bounds != bounds:  # The histogram is new, or a reloaded model has changed its buckets.
            series.bounds = bounds
            series.counts = [0] * len(bounds)
            series.value = 0
        if series in self._inherited:
            self._release(self._inherited.pop(series))

    def read(self, handle: int) -> float:
        return self._series(handle).value

    def update(self, handle: int, value: float, sets: bool) -> None:
        series = self._series(handle)
        if sets:
            series.value = value
            series.increments.clear()
            return
        series.value += value
        if series.bounds:
            series.counts[bisect_left(series.bounds, value)] += 1
        elif self._holds[handle].family.kind == "gauge":
            series.increments[self] = series.increments.get(self, 0) + value

    def close(self, handle: int) -> None:
        self._release(self._holds.pop(handle))

    def close_all(self) -> None:
        self._drop_inherited(keep_lines=-1)
        for handle in list(self._holds):
            self.close(handle)

    def undo_gauges(self) -> None:
        """Take back what a crashed worker added to gauges, since it can no longer subtract that itself."""
        for hold in self._holds.values():
            if hold.series:
                hold.series.value -= hold.series.increments.pop(self, 0)

    def inherit(self, crashed: "WorkerMetrics") -> None:
        """Hold on to the series of the worker that this one replaces."""
        own = {hold.series for hold in self._holds.values()}
        for hold in (*crashed._inherited.values(), *crashed._holds.values()):
            self._lines += hold.lines
            if hold.series and hold.series not in own and hold.series not in self._inherited:
                self._inherited[hold.series] = hold
            else:
                self._release(hold)
        crashed._inherited.clear()
        crashed._holds.clear()
        self._drop_inherited(keep_lines=MAX_LINES)

    def _series(self, handle: int) -> _Series:
        series = self._holds[handle].series
        assert series
        return series

    def _drop_inherited(self, keep_lines: int) -> None:
        while self._inherited and self._lines > keep_lines:
            self._release(self._inherited.popitem()[1])

    def _release(self, hold: _Hold) -> None:
        self._lines -= hold.lines
        self._shared.release(hold)
        if hold.series:
            hold.series.increments.pop(self, None)


def _read_labels(labels: dict[str, str], kind: str) -> Labels:
    for name in labels:
        if not _LABEL_NAME.fullmatch(name) or (name == "le" and kind == "histogram"):
            raise InvalidRequest(f"Prometheus does not allow the label {quoted(name)} on a {kind}. Rename it.")
    return tuple(sorted(labels.items()))


def _read_buckets(buckets: tuple[float, ...]) -> tuple[float, ...]:
    bounds = buckets if buckets[-1:] == (inf,) else (*buckets, inf)
    if not all(lower < upper for lower, upper in pairwise(bounds)):
        raise InvalidRequest("A histogram's buckets must be in increasing order, with none given twice.")
    return bounds
