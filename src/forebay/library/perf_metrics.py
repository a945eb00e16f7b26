"""The timings that `LLM` gives with each output. They are taken in the caller's process, as the engine reports."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from statistics import fmean, pstdev

from forebay.config.options import Options
from forebay.engine.messages import EngineReport
from forebay.serving.output import SequenceOutput
from forebay.serving.service import ModelService


@dataclass(frozen=True)
class Samples:
    """Measurements of one quantity. With none, each statistic is 0."""

    values: tuple[float, ...] = field(default=(), repr=False)

    @property
    def mean(self) -> float:
        return fmean(self.values or [0.0])

    @property
    def std(self) -> float:
        return pstdev(self.values or [0.0])

    @property
    def max(self) -> float:
        return max(self.values, default=0.0)

    def __add__(self, other: "Samples") -> "Samples":
        return Samples(self.values + other.values)

    def __repr__(self) -> str:
        return f"{self.mean:.2f} ± {self.std:.2f}"


@dataclass(frozen=True)
class PerfMetrics:
    """Times are in milliseconds. Adding the metrics of two outputs pools their samples, and sums their counts."""

    num_generated_tokens: int = 0
    num_iterations: int = 0
    """The steps that gave tokens. With speculation, a step may give several."""
    num_cache_full_iterations: int = 0
    """Those of the steps in which some sequence was waiting for KV pages."""
    generate_duration: Samples = Samples()
    tokenization_duration: Samples = Samples()
    detokenization_duration: Samples = Samples()
    ttft: Samples = Samples()
    """The time to the first token."""
    ttst: Samples = Samples()
    """The time from the first token to the next step's."""
    tpot: Samples = Samples()
    """The time for each token after the first step. The tokens of one step share its time."""
    latency: Samples = Samples()
    """The time for each step after the first."""
    throughput: Samples = Samples()
    """Tokens per second after the first step, with one sample for each output."""
    cache_usage: Samples = Samples()
    """The percentage of the KV pool that all requests held, in each step."""

    def __add__(self, other: "PerfMetrics") -> "PerfMetrics":
        names = [each.name for each in fields(self)]
        return PerfMetrics(**{name: getattr(self, name) + getattr(other, name) for name in names})


@dataclass(frozen=True, slots=True)
class _CacheState:
    usage: float
    full: bool


@dataclass(frozen=True, slots=True)
class _Step:
    seconds: float
    tokens: int
    cache: _CacheState


@dataclass(frozen=True)
class CallTimes:
    """When a call began, on the monotonic clock, and how long one of its inputs took to render and tokenize."""

    began_at: float
    tokenizing_seconds: float


class SequenceTimer:
    """The steps that have given one sequence tokens, and the draft model's passes for it."""

    def __init__(self, call: CallTimes) -> None:
        self._call = call
        self._last_step_at = call.began_at
        self._steps: list[_Step] = []
        self._draft_passes: list[_Step] = []

    def note_step(self, now: float, tokens: int, cache: _CacheState) -> None:
        self._steps.append(_Step(now - self._last_step_at, tokens, cache))
        self._last_step_at = now

    def note_draft_pass(self, seconds: float, cache: _CacheState) -> None:
        self._draft_passes.append(_Step(seconds, 1, cache))

    def metrics(self, tokens: int, detokenizing_seconds: float) -> PerfMetrics:
        """The output has so many `tokens`. The engine may have made more before it learnt of a stop."""
        return replace(
            _summarize(list(self._steps)),
            num_generated_tokens=tokens,
            tokenization_duration=_milliseconds([self._call.tokenizing_seconds]),
            detokenization_duration=_milliseconds([detokenizing_seconds]),
        )

    def draft_metrics(self) -> PerfMetrics:
        return _summarize(list(self._draft_passes))


class StepRecorder:
    """Hands each of the engine's reports to the timers of its sequences. Only the loop may use it."""

    def __init__(self, service: ModelService, options: Options) -> None:
        self._options = options
        self._service = service
        self._timers: dict[int, SequenceTimer] = {}

    @contextmanager
    def recording(self, outputs: list[SequenceOutput], timers: list[SequenceTimer]) -> Iterator[None]:
        self._timers |= {output.id: timer for output, timer in zip(outputs, timers, strict=True)}
        try:
            yield
        finally:
            for output in outputs:
                del self._timers[output.id]

    def on_report(self, report: EngineReport) -> None:
        if not report.step:
            return
        now = time.monotonic()
        cache = self._cache_state(report, report.step.pages_held)
        for draft_pass in report.step.draft_passes:
            for id in draft_pass.sequences:
                if id in self._timers:
                    self._timers[id].note_draft_pass(draft_pass.seconds, cache)
        for update in report.updates:
            if update.tokens and update.id in self._timers:
                self._timers[update.id].note_step(now, len(update.tokens), cache)

    def _cache_state(self, report: EngineReport, pages_held: int) -> _CacheState:
        pool = self._service.plan.pages_with(self._service.ledger.loan)
        usage = min(100, 100 * pages_held / pool)  # The engine may not have shrunk its pool yet.
        places_taken = report.running + sum(1 for update in report.updates if update.finish)
        has_places = self._options.batching != "lockstep" and places_taken < self._options.max_num_seqs
        return _CacheState(usage, full=has_places and report.waiting > 0)


def _summarize(steps: list[_Step]) -> PerfMetrics:
    if not steps:
        return PerfMetrics()
    later = steps[1:]
    later_seconds = sum(step.seconds for step in later)
    later_tokens = sum(step.tokens for step in later)
    return PerfMetrics(
        num_generated_tokens=steps[0].tokens + later_tokens,
        num_iterations=len(steps),
        num_cache_full_iterations=sum(step.cache.full for step in steps),
        generate_duration=_milliseconds([steps[0].seconds + later_seconds]),
        ttft=_milliseconds([steps[0].seconds]),
        ttst=_milliseconds(step.seconds for step in later[:1]),
        tpot=_milliseconds(step.seconds / step.tokens for step in later for _ in range(step.tokens)),
        latency=_milliseconds(step.seconds for step in later),
        throughput=Samples((later_tokens / later_seconds,) if later_seconds else ()),
        cache_usage=Samples(tuple(step.cache.usage for step in steps)),
    )


def _milliseconds(seconds: Iterable[float]) -> Samples:
    return Samples(tuple(1000 * each for each in seconds))
