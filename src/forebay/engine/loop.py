"""The step loop: take in commands, plan, run, record, report. With nothing to do it blocks."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import NoReturn

from forebay.backends.protocol import Backend
from forebay.engine.messages import AddRows, Cancel, Command, DropRows, Ids, Report, Resize, Step, Submit, Update
from forebay.engine.pace import Pace
from forebay.engine.pages import PagePool
from forebay.engine.policies import Policy, max_utilization
from forebay.engine.rows import Rows
from forebay.engine.scheduler import Scheduler
from forebay.memory import heap


class Engine:
    def __init__(self, backend: Backend, pages: int, most_running: int, policy: Policy = max_utilization) -> None:
        self._backend, self._pace, self._pool = backend, Pace(backend.costs), PagePool(pages, backend.page_tokens)
        self.scheduler = Scheduler(self._pool, self._pace, policy, most_running, backend.step_tokens)
        self._rows: defaultdict[int, Rows] = defaultdict(Rows)
        self._applied = 0
        self._step: Step | None = None

    def apply(self, command: Command) -> None:
        match command:
            case Submit():
                self.scheduler.add(command, self._rows[command.embeddings.id] if command.embeddings else None)
            case Cancel():
                self.scheduler.remove(command.id)
            case AddRows():
                self._rows[command.id].add(command)
            case DropRows():
                self._rows.pop(command.id, None)
            case Resize():
                self._keep(command.pages)
                self._pool.size, self._pool.floor = command.pages, command.floor

    def step(self) -> list[Update]:
        if self.scheduler.idle:
            return []
        plan, began = self.scheduler.plan(), time.perf_counter()
        outcomes = self._backend.run(plan.chunks)
        decodes = sum(chunk.end - chunk.start == 1 for chunk in plan.chunks)
        self._step = Step(time.perf_counter() - began, decodes, len(plan.chunks) - decodes)
        self._pace.observe(plan.work, self._step.seconds)
        return self.scheduler.record(plan, outcomes)

    def warm_up(self) -> float:
        """Run one token, which shows the pace its floor. Returns how long that took."""
        self.apply(Submit(id=-1, prompt=Ids([0]), max_tokens=1))
        self.step()
        self.release_memory()
        step = self._report([]).step
        assert step
        return step.seconds

    def release_memory(self) -> None:
        self._keep(0)

    def serve(
        self, inbox: SimpleQueue[list[Command]], send: Callable[[Report], None], release_after: float
    ) -> NoReturn:
        while True:
            if self.scheduler.idle and not self._take(inbox, min(release_after, threading.TIMEOUT_MAX), send):
                self.release_memory()
                send(self._report([]))
                self._take(inbox, None, send)
            for _ in range(inbox.qsize()):
                self._take(inbox, 0, send)
            send(self._report(self.step()))

    def _take(self, inbox: SimpleQueue[list[Command]], timeout: float | None, send: Callable[[Report], None]) -> bool:
        try:
            commands = inbox.get(timeout=timeout)
        except Empty:
            return False
        for command in commands:
            self.apply(command)
            self._applied += 1
            if isinstance(command, Resize | DropRows):  # Somebody is waiting for that memory.
                send(self._report([]))
        return True

    def _keep(self, pages: int) -> None:
        self._backend.keep_pages(pages, self.scheduler.compact(pages))
        heap.trim()

    def _report(self, updates: list[Update]) -> Report:
        s, pool, step = self.scheduler, self._pool, self._step
        self._step = None
        return Report(
            updates, step, self._applied, len(s.running), len(s.waiting), pool.held, len(pool.touched), s.preemptions
        )
