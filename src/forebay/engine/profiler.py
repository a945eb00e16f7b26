"""Records where steps spend their time: as sums by layer, and as a trace of chosen steps that Perfetto opens."""

import json
import logging
import os
import time
from collections import defaultdict
from pathlib import Path

from forebay.backends.protocol import TimedOperation
from forebay.engine.messages import TraceConfig

log = logging.getLogger(__name__)
CLOSING = b"\n]"


class Profiler:
    def __init__(self, trace: TraceConfig | None) -> None:
        self.by_layer = False
        self._trace = trace
        self._written = False
        self._began = 0

    def times(self, step: int) -> bool:
        """Whether the operations of this step are to be timed."""
        return self.by_layer or self._traces(step)

    def begin(self, step: int) -> list[TimedOperation] | None:
        """A list for the back end to fill, if anybody wants this step timed."""
        if not self.times(step):
            return None
        self._began = time.clock_gettime_ns(time.CLOCK_MONOTONIC)
        return []

    def end(self, step: int, timings: list[TimedOperation]) -> dict[str, float]:
        """Returns the seconds in each layer, if those are wanted."""
        if self._trace and self._traces(step):
            whole = TimedOperation(f"iteration {step}", self._began, time.clock_gettime_ns(time.CLOCK_MONOTONIC))
            try:
                self._write(Path(self._trace.path), [whole, *timings])
            except OSError as error:
                log.error("Cannot write the trace to %s (%s), so tracing stops.", self._trace.path, error.strerror)
                self._trace = None
        layers: defaultdict[str, float] = defaultdict(float)
        for name, start, end in timings if self.by_layer else ():
            layers[name] += (end - start) / 1e9
        return layers

    def _traces(self, step: int) -> bool:
        return self._trace is not None and any(first <= step <= last for first, last in self._trace.stretches)

    def _write(self, path: Path, timings: list[TimedOperation]) -> None:
        """The file is whole after every step, since the engine gets no notice before it is killed."""
        common = {"ph": "X", "pid": os.getpid(), "tid": os.getpid()}
        events = (json.dumps({"name": n, "ts": a / 1000, "dur": (b - a) / 1000} | common) for n, a, b in timings)
        with path.open("r+b" if self._written else "wb") as file:
            file.seek(-len(CLOSING) if self._written else 0, os.SEEK_END)
            file.write((b",\n" if self._written else b"[\n") + ",\n".join(events).encode() + CLOSING)
        self._written = True
