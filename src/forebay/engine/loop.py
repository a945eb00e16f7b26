"""The step loop: take in commands, plan, run, record, report. With nothing to do it blocks."""

import threading
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import NoReturn

from forebay.backends.protocol import Backend
from forebay.engine.messages import Cancel, Report, Submit, Update
from forebay.engine.pace import Pace
from forebay.engine.pages import PagePool
from forebay.engine.scheduler import Scheduler


class Engine:
    def __init__(self, backend: Backend, pages: int, most_running: int) -> None:
        self._backend, self._pace = backend, Pace(backend.costs)
        self.scheduler = Scheduler(PagePool(pages, backend.page_tokens), self._pace, most_running, backend.step_tokens)
        self._step_seconds = 0.0

    def apply(self, command: Submit | Cancel) -> None:
        if isinstance(command, Submit):
            self.scheduler.add(command)
        else:
            self.scheduler.remove(command.id)

    def step(self) -> list[Update]:
        if self.scheduler.idle:
            return []
        plan, began = self.scheduler.plan(), time.perf_counter()
        outcomes = self._backend.run(plan.chunks)
        self._step_seconds = time.perf_counter() - began
        self._pace.observe(plan.work, self._step_seconds)
        return self.scheduler.record(plan, outcomes)

    def warm_up(self) -> float:
        """Run one token, which shows the pace its floor. Returns how long that took."""
        self.apply(Submit(id=-1, prompt=[0], max_tokens=1))
        self.step()
        return self._step_seconds

    def release_memory(self) -> None:
        self._backend.release_pages(self.scheduler.pool.forget())

    def serve(
        self, inbox: SimpleQueue[list[Submit | Cancel]], send: Callable[[Report], None], release_after: float
    ) -> NoReturn:
        s = self.scheduler
        while True:
            commands = self._wait(inbox, release_after) if s.idle else []
            while not inbox.empty():
                commands += inbox.get()
            for command in commands:
                self.apply(command)
            updates = self.step()
            send(Report(updates, len(s.running), len(s.waiting), s.pool.held, s.preemptions, self._step_seconds))

    def _wait(self, inbox: SimpleQueue[list[Submit | Cancel]], release_after: float) -> list[Submit | Cancel]:
        try:
            return inbox.get(timeout=min(release_after, threading.TIMEOUT_MAX))
        except Empty:
            self.release_memory()
            return inbox.get()
