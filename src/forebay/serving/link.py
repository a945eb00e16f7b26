"""A running engine as the front sees it: commands go in, reports come out, and it is well or it is not."""

import asyncio
import logging
import math
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

from numpy.typing import NDArray

from forebay.adapters.store import parts
from forebay.engine.messages import AddRows, Command, Report, Resize
from forebay.errors import EngineFailure
from forebay.memory.plan import MemoryPlan
from forebay.serving.engine_process import EngineProcess
from forebay.serving.watchdog import Watchdog

log = logging.getLogger(__name__)
STALLED = "The engine has stopped making steps. Restart Forebay if this lasts."


class Link:
    def __init__(self, engine: EngineProcess, plan: MemoryPlan, step_seconds: float) -> None:
        self.on_report: list[Callable[[Report], None]] = []
        self.on_fault: list[Callable[[str], None]] = []
        self.ids = count()
        """For whatever the engine holds until a `Drop`."""
        self._engine, self._plan = engine, plan
        self._watchdog = Watchdog(step_seconds, self._on_stall)
        self._lost: str | None = None
        self._sent = 0
        self._applied: float = 0
        self._owed: deque[tuple[int, Callable[[], None]]] = deque()
        self._changed = asyncio.Event()
        self.lend(0, lambda: None)

    def fault(self) -> str | None:
        """What is wrong with the engine, if anything."""
        return self._lost or (STALLED if self._watchdog.stalled else None)

    def check(self) -> None:
        if fault := self.fault():
            raise EngineFailure(fault)

    def send(self, commands: Sequence[Command]) -> None:
        """Commands sent in one turn of the event loop take effect before the same step."""
        self._engine.send(commands)
        self._sent += len(commands)
        if self._applied < self._sent:
            self._watchdog.expect_report()

    async def send_rows(self, id: int, rows: NDArray[Any]) -> None:
        for part in parts(rows):
            self.send([AddRows(id, len(part), part.tobytes())])
            await self._drain()

    async def _drain(self) -> None:
        """Wait until what has been sent has left this process."""
        with suppress(ConnectionError):  # `listen` reports it.
            await self._engine.drain()

    def after_commands(self, callback: Callable[[], None]) -> None:
        """Call it once the engine has carried out everything sent so far, or has ended."""
        if self._applied >= self._sent:
            callback()
        else:
            self._owed.append((self._sent, callback))

    async def applied(self) -> None:
        done = asyncio.Event()
        self.after_commands(done.set)
        await done.wait()
        self.check()

    def lend(self, size: int, done: Callable[[], None]) -> None:
        self.send([Resize(self._plan.pages_with(size), self._plan.pages)])
        self.after_commands(done)

    async def progress(self) -> None:
        self.check()
        self._changed.clear()
        await self._changed.wait()

    async def listen(self) -> None:
        cause = "an internal error; see the log"
        try:
            cause = await self._engine.listen(self._receive)
            log.error("The engine has ended: %s.", cause)
        except Exception:
            log.exception("Handling the engine's report failed.")
        self._engine.close()
        self.end(f"The engine has ended ({cause}). Restart Forebay.")
        self._applied = math.inf
        self._receive(Report())  # Nothing runs any more, and nothing is owed.

    def end(self, reason: str) -> None:
        """Fail every request, present and future."""
        self._lost = reason
        self._fail(reason)

    def _on_stall(self) -> None:
        log.error(STALLED)
        self._fail(STALLED)

    def _fail(self, reason: str) -> None:
        self._changed.set()
        for observer in self.on_fault:
            observer(reason)

    def _receive(self, report: Report) -> None:
        self._watchdog.heard(report.step.seconds if report.step else None)
        self._applied = max(self._applied, report.applied)
        for observer in self.on_report:
            observer(report)
        while self._owed and self._owed[0][0] <= self._applied:
            self._owed.popleft()[1]()
            self._changed.set()
        if report.running or report.waiting or self._applied < self._sent:
            self._watchdog.expect_report()
