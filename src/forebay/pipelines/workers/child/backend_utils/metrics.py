"""A Python model's own Prometheus metrics. These objects are handles: the server keeps the values."""

import threading
import weakref
from collections.abc import Iterable, Mapping
from enum import Enum
from math import isnan

from forebay.pipelines.workers import wire
from forebay.pipelines.workers.child.backend_utils.errors import TritonModelException
from forebay.pipelines.workers.child.backend_utils.text import read_name, read_text
from forebay.pipelines.workers.child.backend_utils.worker import ask, context, new_key


class MetricKind(Enum):
    COUNTER = "counter"
    GAUGE = "gauge"
    HISTOGRAM = "histogram"


class Metric:
    """One series. It leaves /metrics when no model has an object for it."""

    def __init__(self, family: "MetricFamily", labels: dict[str, str], buckets: tuple[float, ...]) -> None:
        self._kind = family._kind
        self._handle = family._open(self, labels, buckets)

    def increment(self, value: float) -> None:
        self._require("increment", MetricKind.COUNTER, MetricKind.GAUGE)
        if self._kind is MetricKind.COUNTER and not float(value) >= 0:
            raise TritonModelException(f"A counter cannot be incremented by {value}. Use a gauge.")
        context.connection.send(wire.UpdateMetric(self._handle, float(value)))

    def set(self, value: float) -> None:
        self._require("set", MetricKind.GAUGE)
        context.connection.send(wire.UpdateMetric(self._handle, float(value), sets=True))

    def observe(self, value: float) -> None:
        self._require("observe", MetricKind.HISTOGRAM)
        if not isnan(value):  # NaN belongs in no bucket, and would spoil the sum for good.
            context.connection.send(wire.UpdateMetric(self._handle, float(value)))

    def value(self) -> float:
        self._require("value", MetricKind.COUNTER, MetricKind.GAUGE)
        return ask(wire.ReadMetric(new_key(), self._handle))

    def _require(self, method: str, *kinds: MetricKind) -> None:
        if self._kind not in kinds:
            raise TritonModelException(f"A {self._kind.value} has no {method}(). Use a {kinds[-1].value}.")


class MetricFamily:
    COUNTER, GAUGE, HISTOGRAM = MetricKind

    def __init__(self, name: str, description: str, kind: MetricKind) -> None:
        self._name = read_name(name)
        self._description = read_text(description)
        self._kind = MetricKind(kind)
        self._open(self, None, ())

    def Metric(self, labels: Mapping[str, str] | None = None, buckets: Iterable[float] | None = None) -> Metric:
        if (buckets is not None) != (self._kind is MetricKind.HISTOGRAM):
            raise TritonModelException("A histogram needs buckets, and no other kind of metric takes them.")
        texts = {read_name(name): read_text(value) for name, value in (labels or {}).items()}
        return Metric(self, texts, () if buckets is None else tuple(map(float, buckets)))

    def _open(self, owner: object, labels: dict[str, str] | None, buckets: tuple[float, ...]) -> int:
        """Open the family or one of its series for as long as `owner` lives, and return the handle."""
        handle = new_key()
        ask(wire.OpenMetric(handle, self._name, self._description, self._kind.value, labels, buckets))
        weakref.finalize(owner, _close, handle)
        return handle


def _close(handle: int) -> None:
    """A thread sends the message, since a collection may run under any lock."""
    threading.Thread(target=context.connection.send, args=(wire.CloseMetric(handle),)).start()
