"""The step loop: take in commands, plan, submit, collect, record and report. With nothing to do, it blocks."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import NoReturn

from llguidance import LLTokenizer

from forebay.backends.protocol import Backend, Collect, TimedOperation
from forebay.engine.cache.disk.cache import DiskCache
from forebay.engine.cache.disk.store import PageStore
from forebay.engine.cache.encodings import EncoderCacheManager
from forebay.engine.cache.manager import CacheManager
from forebay.engine.cache.policies import AdmissionPolicy, max_utilization
from forebay.engine.cache.states import HybridCacheManager
from forebay.engine.images.tower import TowerScheduler
from forebay.engine.messages import (
    Announce,
    Cancel,
    Command,
    Drop,
    EncoderInput,
    EngineReport,
    Generate,
    Ids,
    LimitThreads,
    Pixels,
    Pool,
    ProcessedLogits,
    Profile,
    Resize,
    SequenceUpdate,
    StepStarted,
    StepStats,
    Submit,
)
from forebay.engine.post_processing import MAX_HOLD_SECONDS, PostProcessing
from forebay.engine.profiler import Profiler
from forebay.engine.resources import ResourceStore
from forebay.engine.scheduler import Scheduler
from forebay.engine.speculation.draft_model import DraftModel
from forebay.engine.speculation.lookup import PromptLookup
from forebay.engine.speculation.speculator import Proposer, Speculator
from forebay.engine.step_plan import StepPlan
from forebay.engine.step_time import StepTimeModel
from forebay.memory import heap
from forebay.memory.kv_layout import KvLayout
from forebay.models.cache_groups import windows_of

LONG_STEP_SECONDS = 1
"""The server is told before a step that is expected to last longer than this."""
RESTORING_SHARE = 1 / 4
"""While a prefix is read from the disk, the pause between steps is this share of the last, or one decode step."""
MAX_WRITE_SECONDS = 1
"""An idle engine keeps its pool for pages that have yet to reach the disk, unless one write takes longer than this."""
PIXEL_WAIT_SECONDS = 0.05
"""An engine that can only wait for pixels looks for other work this often. Their arrival wakes it at once."""

Inbox = SimpleQueue[list[Command]]
SendReport = Callable[[EngineReport], None]


@dataclass(frozen=True)
class _InFlightStep:
    """A step that was submitted while the one before it ran. It has no draft tokens, and is not being profiled."""

    plan: StepPlan
    collect: Collect


def kv_layout(backend: Backend) -> KvLayout:
    windows = windows_of(backend.cache_groups)
    costs = backend.costs
    return KvLayout(
        backend.page_tokens, backend.step_tokens, windows, backend.state_pages, costs.encoder_passes, costs.whole_tokens
    )


def _cache_manager(layout: KvLayout) -> type[CacheManager]:
    if layout.encoder_passes:
        return EncoderCacheManager
    return HybridCacheManager if layout.state_pages else CacheManager


class Engine:
    def __init__(
        self,
        backend: Backend,
        pages: int,
        max_running: int,
        policy: AdmissionPolicy = max_utilization,
        *,
        lockstep: bool = False,
        lookup: bool = False,
        draft: Backend | None = None,
        vocabulary: LLTokenizer | None = None,
        store: PageStore | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`lookup` and `draft` are the sources of draft tokens. Grammars and beams' stop strings need the `vocabulary`.

        With a `store`, the prefix cache is kept on disk too.
        """
        layout = kv_layout(backend)
        self._backend = backend
        self._backends = [backend, draft] if draft else [backend]
        self._clock = clock
        self._cache = _cache_manager(layout)(layout, pages, backend.costs.causal)
        self._resources = ResourceStore(backend, vocabulary)
        self.step_time = StepTimeModel(backend.costs)
        if store:
            self._cache.tier = DiskCache(store, self._cache, backend, self.step_time, clock)
        self.tower = TowerScheduler(backend) if backend.shape.vision else None
        self.scheduler = Scheduler(
            self._cache,
            self.step_time,
            policy,
            max_running=max_running,
            lockstep=lockstep,
            clock=clock,
            vocabulary=vocabulary,
            tower=self.tower,
        )
        self.profiler = Profiler(None)
        self._post_processing = PostProcessing(self.scheduler, backend, clock)

        proposers: list[Proposer] = [PromptLookup()] if lookup else []
        self._draft_model: DraftModel | None = None
        if draft:
            self._draft_model = DraftModel(draft, self._cache, self.step_time, backend.shape.vocab, clock)
            proposers.append(self._draft_model)
        self._speculator = Speculator(self.scheduler, self.step_time, proposers, backend.costs.state_time)

        self._commands_applied = 0
        self._steps = 0
        self._announcing = False
        self._in_flight: _InFlightStep | None = None
        self._collected_at = 0.0
        self._last_step_seconds = 0.0
        self._unreported_stats: StepStats | None = None
        self._prefilled: dict[int, int] = {}

    @property
    def idle(self) -> bool:
        return self.scheduler.idle and not self._in_flight

    def apply(self, command: Command) -> None:
        match command:
            case Submit():
                self.scheduler.add(command, self._resources.embeds_for(command), self._resources.matcher_for(command))
            case Cancel():
                self.scheduler.remove(command.id)
                self._post_processing.forget(command.id)
            case ProcessedLogits():
                self._post_processing.answer(command)
            case Pixels():
                assert self.tower
                self.tower.receive(command)
            case Resize():
                self._keep_pages(command.pages)
                self._cache.resize(command.pages, command.guaranteed_pages)
            case Announce():
                self._announcing = True
            case Profile():
                self.profiler.by_layer = command.on
            case LimitThreads():
                self._backend.limit_threads(command.threads)  # A draft model runs on the same threads.
            case _:
                self._resources.apply(command)

    def step(self, send: SendReport | None = None, unsent: EngineReport | None = None) -> list[SequenceUpdate]:
        """Finish one step. If the back end and the plan allow it, the next is submitted before this one is awaited.

        `unsent` is the report of the step before, which is sent as soon as this one is running.
        """
        if self._in_flight and self._in_flight.plan.abandoned:
            self._in_flight.collect()
            self._in_flight = None
        self._cache.tier.restore(max(self.step_time.decode_seconds, RESTORING_SHARE * self._last_step_seconds))
        if self.idle:
            self._cache.tier.save()
            return []
        began_at = self._clock()
        in_flight = self._in_flight
        self._in_flight = None
        timings = None if in_flight else self.profiler.begin(self._steps)
        plan = in_flight.plan if in_flight else self.scheduler.plan()
        if plan.empty:  # Every running sequence is waiting for the disk, for pixels or for its post-processor.
            if send and unsent:
                send(unsent)
            self._cache.tier.save()
            return []
        announcement = self._announcement(plan) if send else None
        if send and announcement:
            if unsent:
                send(unsent)
                unsent = None
            send(announcement)
        if in_flight:
            drafts = []
            running_since = self._collected_at
            collect = in_flight.collect
        else:
            drafts = self._speculator.extend(plan)
            running_since = self._clock()
            collect = self._submit(plan, timings)
        if send and unsent:
            send(unsent)
        # A step that is profiled overlaps with neither of its neighbours.
        if self._backend.overlaps and timings is None and not self.profiler.times(self._steps + 1):
            self._submit_ahead(plan)
        waiting_since = self._clock()
        outputs = collect()[: len(plan.chunks)]  # An unfinished image comes last, and has no output.
        self._collected_at = self._clock()
        self.step_time.observe(plan.work, self._collected_at - running_since, plan.only_images)
        if self.tower:
            self.tower.record(plan.view_chunks)
        layers = {} if timings is None else self.profiler.end(self._steps, timings)
        self._note_step(plan, self._collected_at - began_at, layers)
        updates = self.scheduler.record(plan, outputs)
        for copies in self._cache.take_copies():
            self._backend.keep_pages(self._cache.pool.size, copies)
        self._speculator.learn(plan, drafts)
        self._post_processing.note_outputs(plan, outputs)
        if self._backend.overlaps:
            self.step_time.observe_host(waiting_since - began_at + self._clock() - self._collected_at)
        self._cache.tier.save()
        return updates

    def warm_up(self, first_step: int = 0) -> float:
        """Run one token, which gives the step-time model its first measurement. Returns how long that took."""
        task = Pool() if self._backend.costs.pools else Generate(max_tokens=1)
        encoder = EncoderInput(Ids([0])) if self._cache.layout.encoder_passes else None
        self.apply(Submit(id=-1, prompt=Ids([0]), task=task, encoder=encoder))
        while not self.idle:
            self.step()
        self._steps = first_step
        if self._draft_model:
            self._draft_model.warm_up()
        self.release_memory()
        stats = self._report([]).step
        assert stats
        return stats.seconds

    def release_memory(self) -> None:
        if self.tower:
            self.tower.clear()
        self._keep_pages(0)

    def serve(self, inbox: Inbox, send: SendReport, release_after: float) -> NoReturn:
        """Run for ever. After `release_after` idle seconds, the KV cache's memory goes back to the system."""
        self._resources.wake = lambda: inbox.put([])
        self._cache.tier.wake = self._resources.wake
        while True:
            idle_seconds = max(release_after, MAX_WRITE_SECONDS) if self._cache.tier.saving() else release_after
            if self.idle and not self._take_commands(inbox, min(idle_seconds, threading.TIMEOUT_MAX), send):
                self.release_memory()
                send(self._report([]))
                self._take_commands(inbox, None, send)
            for _ in range(inbox.qsize()):
                self._take_commands(inbox, 0, send)
            if sampled := self._post_processing.advance():
                send(self._report(sampled))
            pause = self.scheduler.pause_seconds
            if pause:
                self._pause(inbox, pause, send)
            else:
                report = self._report(self.step(send))
                while inbox.empty() and self._may_wait_for_next_step(report):
                    report = self._report(self.step(send, report))
                send(report)
                if not report.step and self._post_processing.blocks_all:
                    self._pause(inbox, MAX_HOLD_SECONDS / 4, send)
                elif not report.step and self.tower and self.tower.awaits_pixels and not self._cache.tier.restoring():
                    self._take_commands(inbox, PIXEL_WAIT_SECONDS, send)
                    if self.idle:  # A cancellation has left no step to report it.
                        send(self._report([]))

    def _may_wait_for_next_step(self, report: EngineReport) -> bool:
        """Whether to send a report only once the next step has been started.

        A report wakes the server process, which takes this thread's core for longer than planning takes. The other
        threads can work meanwhile only if they have a step. First and last tokens never wait, and nor does any token
        if starting a step may be slow.
        """
        if self._backend.overlaps or self._draft_model or self.profiler.times(self._steps):
            return False
        if self.idle or self.scheduler.waiting or not report.step or report.step.prompts:
            return False
        if any(update.finish for update in report.updates) or self._cache.tier.restoring():
            return False
        if self._post_processing.in_use:
            return False
        return not any(sequence.matcher for sequence in self.scheduler.running.values())

    def _announcement(self, plan: StepPlan) -> EngineReport | None:
        """Return a report of the step's start, if the server has asked for that or the step will be long.

        Requests for pixels are reported then too, so that the server decodes while the step runs.
        """
        seconds = self.step_time.seconds(plan.work)
        if self._announcing:
            reached = plan.reached(zip(plan.sequences, plan.chunks, strict=True))
            paused = [sequence.request.id for sequence in self.scheduler.waiting if sequence.preemptions]
            return self._report([], StepStarted(self._steps, reached, paused), seconds)
        if seconds > LONG_STEP_SECONDS or (self.tower and self.tower.has_unsent_requests):
            return self._report([], None, seconds)
        return None

    def _submit(self, plan: StepPlan, timings: list[TimedOperation] | None = None) -> Collect:
        if plan.encoder_chunks:
            self._backend.encode(list(plan.encoder_chunks.values()))
        if plan.view_chunks:
            self._backend.encode_views(list(plan.view_chunks.values()))
        return self._backend.submit([*plan.chunks, plan.unfinished] if plan.unfinished else plan.chunks, timings)

    def _submit_ahead(self, running: StepPlan) -> None:
        if self._post_processing.in_use:
            return
        if self.scheduler.advance_early(running, unless=self._speculator.worth_drafting) and not self.scheduler.idle:
            plan = self.scheduler.plan()
            if not plan.empty:  # It is empty if every sequence needs a preemption first.
                self._in_flight = _InFlightStep(plan, self._submit(plan))

    def _note_step(self, plan: StepPlan, seconds: float, layers: dict[str, float]) -> None:
        """Keep a finished step's figures for the next report."""
        self._steps += 1
        self._last_step_seconds = seconds
        prompts = len(plan.chunks) - plan.decodes + len(plan.encoded.keys() - {s.request.id for s in plan.sequences})
        prompt_tokens = plan.tokens - plan.decodes + sum(map(len, plan.encoded.values()))
        passes = self._draft_model.take_passes() if self._draft_model else []
        self._unreported_stats = StepStats(
            seconds, plan.decodes, prompts, prompt_tokens, layers, passes, self._cache.held
        )
        self._prefilled = plan.reached((s, chunk) for _, s, chunk in plan.live() if chunk.end < len(s.request.prompt))

    def _pause(self, inbox: Inbox, seconds: float, send: SendReport) -> None:
        """Wait that long, or until a command comes. The server hears at once of every command that is applied."""
        send(self._report([]))
        began_at = self._clock()
        self._take_commands(inbox, seconds, send)
        self.scheduler.masks.repay(self._clock() - began_at)
        send(self._report([]))

    def _take_commands(self, inbox: Inbox, timeout: float | None, send: SendReport) -> bool:
        """Apply one message's commands. Returns whether one came in time."""
        try:
            commands = inbox.get(timeout=timeout)
        except Empty:
            return False
        for command in commands:
            self.apply(command)
            self._commands_applied += 1
            if isinstance(command, Resize | Drop):  # The server is waiting for that memory.
                send(self._report([]))
        return True

    def _keep_pages(self, pages: int) -> None:
        moves = self.scheduler.compact(pages)
        for backend in self._backends:
            backend.keep_pages(pages, moves)
        heap.trim()

    def _report(
        self, updates: list[SequenceUpdate], begun: StepStarted | None = None, expected_seconds: float = 0
    ) -> EngineReport:
        stats = self._unreported_stats
        self._unreported_stats = None
        return EngineReport(
            updates=updates,
            step=stats,
            applied=self._commands_applied,
            running=len(self.scheduler.running),
            waiting=len(self.scheduler.waiting) + len(self.scheduler.gate),
            pages_held=self._cache.held,
            pages_touched=len(self._cache.pool.touched),
            preemptions=self.scheduler.preemptions,
            begun=begun,
            compiled=self._resources.take_compiled(),
            prefilled=self._prefilled if stats else {},
            expected_seconds=expected_seconds,
            disk_cache=self._cache.tier.take_stats(),
            logits=self._post_processing.take_logits(),
            set_aside=self._post_processing.take_set_aside(),
            pixel_requests=self.tower.take_requests() if self.tower else [],
            tower_runs=self.tower.take_runs() if self.tower else 0,
        )
