"""The core of `Executor` and `BatchManager`: requests go in under ids, and responses and statistics come out."""

import asyncio
import os
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from forebay.engine.messages import Announce, EngineReport, Profile, StepStarted, StepStats
from forebay.library.host import Host
from forebay.library.post_processors import BatchedPostProcessor, Callbacks, PostProcessor, PostProcessors
from forebay.library.requests import Request, Response, accept
from forebay.library.statistics import IterationStats, RequestStats, as_profile
from forebay.library.token_job import TokenJob
from forebay.library.world_config import WorldConfig, with_world
from forebay.runtime.errors import StartupError


@dataclass(frozen=True)
class IterationEvent:
    """The start of an iteration or, if it has `stats`, its completion."""

    iteration: int
    request_ids: list[int]
    stats: IterationStats | None = None


@dataclass(frozen=True)
class _Iteration:
    """An iteration as it began."""

    started: StepStarted
    report: EngineReport
    queued: int
    request_ids: list[int]


def check_count(name: str, value: object, minimum: int = 0) -> None:
    if not isinstance(value, int) or value < minimum:
        raise StartupError(f"{name} is {value!r}, but must be a whole number of at least {minimum}.")


class ExecutorCore:
    """`notify` is called on the loop, and must not block. A request's last response is its only final one."""

    def __init__(
        self,
        owner: object,
        model: str | os.PathLike[str],
        options: dict[str, Any],
        notify: Callable[[Response | IterationEvent], None],
        *,
        exclude_input: bool,
        max_input_len: int | None,
        max_draft_len: int,
        world_config: WorldConfig | None,
        post_processors: Mapping[str, PostProcessor] | None,
        batched_post_processor: BatchedPostProcessor | None,
    ) -> None:
        check_count("max_draft_len", max_draft_len)
        if max_input_len is not None:
            check_count("max_input_len", max_input_len, 1)
        self._callbacks = Callbacks(post_processors, batched_post_processor)
        options = {"language_model_only": True} | options  # Requests of token ids have no images.
        self.host = Host(owner, model, with_world(options, world_config))
        self._post_processors = PostProcessors(self.host, self._callbacks)
        self.options = self.host.options
        self.capacity = self.host.service.capacity
        self._notify = notify
        self._exclude_input = exclude_input
        self._max_input_len = max_input_len
        self._max_draft_len = max_draft_len
        self._line = asyncio.Lock()
        self._jobs: dict[TokenJob, None] = {}
        self._iteration: _Iteration | None = None
        self._layer_seconds: Counter[str] = Counter()
        self._layer_lock = threading.Lock()
        self.host.post_if_open(self._watch_engine)

    def accept(self, id: int, request: Request) -> TokenJob:
        """Check a request, and return its job, which has not started."""
        accepted = accept(request, self.host.service, self._max_input_len, self._max_draft_len)
        if accepted.post_processor is not None:
            self._callbacks.check_name(accepted.post_processor)
        return TokenJob(self.host, id, accepted, self._exclude_input, self._post_processors, self._respond)

    def start(self, jobs: list[TokenJob]) -> None:
        """Start jobs, which reach the engine together. Unless this raises `Closed`, each gets a final response."""

        def start() -> None:
            for job in jobs:
                self._jobs[job] = None
                job.start(job.accepted.checked, self._line)

        self.host.post(start)

    def request_stats(self) -> list[RequestStats]:
        """Describe each active request. Only `notify` may call this, when an iteration has completed."""
        assert self._iteration
        started = self._iteration.started
        paused = set(started.paused)
        return [job.stats(started.reached, paused) for job in self._jobs]

    def set_profiling(self, on: bool) -> None:
        self.host.post_if_open(lambda: self.host.service.engine.configure(Profile(on)))

    def read_profile(self) -> str:
        with self._layer_lock:
            seconds: dict[str, float] = dict(self._layer_seconds)
            self._layer_seconds.clear()
        return as_profile(seconds)

    def _respond(self, job: TokenJob, response: Response) -> None:
        if response.is_final:
            del self._jobs[job]
        self._notify(response)

    def _watch_engine(self) -> None:
        engine = self.host.service.engine
        engine.on_report += [self._on_report, self._post_processors.on_report]
        engine.configure(Announce())

    def _on_report(self, report: EngineReport) -> None:
        if report.begun:
            ids = []
            for job in self._jobs:
                reached = job.reached(report.begun.reached)
                if reached is not None:
                    job.computed = reached
                    ids.append(job.id)
            self._iteration = _Iteration(report.begun, report, self.host.service.metrics.waiting(), ids)
            self._notify(IterationEvent(report.begun.number, list(ids)))
        elif report.step and self._iteration:
            if report.step.layers:
                with self._layer_lock:
                    self._layer_seconds.update(report.step.layers)
            stats = self._stats(self._iteration, report.step, report)
            self._notify(IterationEvent(stats.iter, self._iteration.request_ids, stats))

    def _stats(self, iteration: _Iteration, step: StepStats, after: EngineReport) -> IterationStats:
        plan = self.host.service.plan
        before = iteration.report
        fixed = sum(size for name, size in plan.fixed.items() if name != "margin")
        return IterationStats(
            timestamp=datetime.now(),
            iter=iteration.started.number,
            iter_latency_ms=1000 * step.seconds,
            num_active_requests=before.running,
            num_queued_requests=iteration.queued,
            num_completed_requests=sum(1 for update in after.updates if update.finish),
            max_num_active_requests=self.options.max_num_seqs,
            cpu_mem_usage=fixed + before.pages_touched * plan.page_bytes,
            gpu_mem_usage=plan.gpu.budget - plan.gpu.fixed["margin"] if plan.gpu else 0,
            max_num_blocks=plan.blocks(plan.pages_with(self.host.service.ledger.loan)),
            used_num_blocks=plan.blocks(before.pages_held),
            tokens_per_block=plan.layout.page_tokens,
            num_context_requests=step.prompts,
            num_gen_requests=step.decodes,
            num_paused_requests=len(iteration.started.paused),
            num_ctx_tokens=step.prompt_tokens,
            num_gen_tokens=sum(len(update.tokens) for update in after.updates),
            num_draft_tokens=sum(update.drafted for update in after.updates),
        )
