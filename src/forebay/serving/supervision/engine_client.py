"""The server's handle on the engine. It sends commands, passes reports on, and restarts an engine that crashes.

While there is no engine, commands are dropped and count as applied. A new engine holds nothing of the old one's state.
"""

import asyncio
import logging
import sys
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Protocol

from numpy.typing import NDArray

from forebay.engine.messages import (
    AddPromptEmbeds,
    Announce,
    Command,
    EngineReport,
    LimitThreads,
    Measured,
    Profile,
    Ready,
    Resize,
    ResourceCommand,
    Start,
    Submit,
)
from forebay.memory.plan import MemoryPlan
from forebay.models.adapters.prefix_store import parts
from forebay.runtime.errors import EngineFailure, StartupError
from forebay.serving.supervision.crash_isolation import RestartLimit

log = logging.getLogger(__name__)
MIN_STALL_SECONDS = 10
MAX_FLUSH_SECONDS = 5
STALLED = "it stopped making steps"
RESTARTING = "The engine has ended ({}), and is being restarted."
UNLOADED = "The model has been unloaded."


class EngineTransport(Protocol):
    """One run of an engine, and the way to it. A server uses `EngineProcess`; tests also run an engine in a thread."""

    @property
    def pid(self) -> int: ...

    @property
    def killed(self) -> bool:
        """Whether the engine was killed from outside."""

    def start(self, settings: Start) -> None: ...

    async def measured(self) -> Measured: ...

    async def load(self, vocabulary: list[bytes]) -> Ready: ...

    def send(self, commands: Sequence[Command]) -> None:
        """Commands sent in one turn of the event loop take effect before the same step."""

    async def drain(self) -> None:
        """Wait until the transport has room for more commands."""

    async def listen(self, receive: Callable[[EngineReport], None]) -> str:
        """Pass on every report until the engine exits, and return the cause of the exit."""

    def kill(self) -> None: ...

    async def stop(self) -> None:
        """Kill the engine and wait until it has exited."""

    def close(self) -> None:
        """Like `stop`, but blocking."""


EngineFactory = Callable[[], EngineTransport]
Boot = Callable[[EngineTransport, int], Awaitable[Ready]]
"""Loads the model into a new engine, which counts its steps from the given one. An `EngineFailure` is final."""


class Watchdog:
    """Calls `on_stall` when the engine's report is long overdue. While no report is due, it sets no timer."""

    def __init__(self, shortest_step_seconds: float, on_stall: Callable[[], None]) -> None:
        self._shortest_step = shortest_step_seconds
        self._last_step = shortest_step_seconds
        self._expected_step = 0.0
        self._on_stall = on_stall
        self._timer: asyncio.TimerHandle | None = None
        self._report_due = False
        self._silent_seconds = 0

    def expect_report(self) -> None:
        """The report stays due even if the clients that were waiting for it give up."""
        self._report_due = True
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(1, self._tick)

    def record_report(self, report: EngineReport) -> None:
        self._report_due = False
        self._silent_seconds = 0
        self._expected_step = report.expected_seconds
        if report.step:
            self._last_step = report.step.seconds

    def cancel(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _tick(self) -> None:
        """Count a second of silence. Reading the clock instead would blame a pause of this process on the engine."""
        self._timer = None
        if not self._report_due:
            return
        self._silent_seconds += 1
        # A step is planned to last at most about 32 of the shortest, or 4 of the one before it. An encoder's input
        # cannot be cut to fit that, so the engine says beforehand how long it expects such a step to take.
        allowed = max(MIN_STALL_SECONDS, 200 * self._shortest_step, 20 * self._last_step, 20 * self._expected_step)
        if self._silent_seconds <= allowed:
            self.expect_report()
        else:
            self._on_stall()


class EngineClient:
    def __init__(
        self, engine: EngineTransport, plan: MemoryPlan, step_seconds: float, boot: Boot, new_engine: EngineFactory
    ) -> None:
        """`engine` has loaded the model, and `step_seconds` is the time that it took for a step of one token."""
        self.on_report: list[Callable[[EngineReport], None]] = []
        self.on_crash: list[Callable[[bool], None]] = []
        """These observers are told whether the engine was killed from outside."""
        self.on_restart: list[Callable[[], None]] = []
        self.on_shutdown: list[Callable[[str], None]] = []
        self.on_busy: list[Callable[[bool], None]] = []
        """These observers are told when the engine gets its first sequence, and when it has none left."""
        self.pages_touched = 0
        self.uploads: set[object] = set()
        """Requests that are uploading an adapter, a grammar or embeddings. They are suspects if the engine crashes."""
        self.restart_limit = RestartLimit()
        self.shutdown_reason: str | None = None
        """The reason why this client takes no more requests, once there is one."""
        self._engine = engine
        self._plan = plan
        self._boot = boot
        self._new_engine = new_engine
        self._watchdog = Watchdog(step_seconds, self._on_stall)
        self._outage: str | None = None
        """The message for health checks while the engine is being restarted."""
        self._stopped = False
        self._busy = False
        self._steps = 0
        self._next_id = 0
        self._first_id = 0
        """Resources with lower ids belonged to an earlier engine."""
        self._settings: dict[type, Announce | Profile | LimitThreads] = {}
        self._commands_sent = 0
        self._commands_applied = 0
        self._callbacks: deque[tuple[int, Callable[[], None]]] = deque()
        """Each callback waits until the engine has applied that many commands."""
        self._progressed = asyncio.Event()
        self._flushed = asyncio.Event()
        self._flushed.set()
        self._loan_bytes = 0
        self._max_pages = sys.maxsize
        self._resize_pool()

    def fault(self) -> str | None:
        """Say what is wrong with the engine, if anything. During a restart there is a fault, but requests wait."""
        return self.shutdown_reason or self._outage

    def check(self) -> None:
        """Raise `EngineFailure` if this client takes no more requests."""
        if self.shutdown_reason:
            raise EngineFailure(self.shutdown_reason)

    def new_id(self) -> int:
        """Return an id for a resource, which the engine holds until it gets a `Drop`."""
        self._next_id += 1
        return self._next_id - 1

    def send(self, commands: Sequence[Command]) -> None:
        """Commands sent in one turn of the event loop take effect before the same step."""
        commands = [each for each in commands if not (isinstance(each, ResourceCommand) and each.id < self._first_id)]
        if commands and not self._outage:
            self._engine.send(commands)
            self._commands_sent += len(commands)
            self._watchdog.expect_report()
            if not self._busy and any(isinstance(command, Submit) for command in commands):
                self._set_busy(True)

    def configure(self, setting: Announce | Profile | LimitThreads) -> None:
        """Send a setting, and send it again after each restart."""
        self._settings[type(setting)] = setting
        self.send([setting])

    def limit_threads(self, threads: int | None) -> None:
        """Run steps on at most so many threads, or with None on all."""
        setting = LimitThreads(threads)
        if setting != self._settings.get(LimitThreads, LimitThreads(None)):
            self.configure(setting)

    @contextmanager
    def uploading(self, upload: object) -> Iterator[None]:
        """Count a request as a suspect of any crash during this block."""
        self.uploads.add(upload)
        try:
            yield
        finally:
            self.uploads.remove(upload)

    async def send_prompt_embeds(self, id: int, rows: NDArray[Any]) -> None:
        for part in parts(rows):
            self.send([AddPromptEmbeds(id, len(part), part.tobytes())])
            with suppress(ConnectionError):  # `supervise` handles the crash.
                await self._engine.drain()

    def after_commands(self, callback: Callable[[], None]) -> None:
        """Call `callback` once the engine has applied every command sent so far, or has crashed."""
        if self._commands_applied >= self._commands_sent:
            callback()
        else:
            self._callbacks.append((self._commands_sent, callback))

    async def wait_until_applied(self) -> None:
        """Wait until the engine has applied every command sent so far, or has crashed."""
        done = asyncio.Event()
        self.after_commands(done.set)
        await done.wait()
        self.check()

    def lend(self, size: int, done: Callable[[], None]) -> None:
        """Let the KV pool use `size` bytes beyond its guaranteed pages. Call `done` once it uses no more."""
        self._loan_bytes = size
        self._resize_pool()
        self.after_commands(done)

    async def progress(self) -> None:
        """Wait until a callback of `lend` or `after_commands` may have been called."""
        self.check()
        self._progressed.clear()
        await self._progressed.wait()

    async def flush(self) -> None:
        """Give the engine a few seconds to finish writing to --kv-cache-dir. Closing kills it at once."""
        with suppress(TimeoutError):
            async with asyncio.timeout(MAX_FLUSH_SECONDS):
                await self._flushed.wait()

    async def supervise(self) -> None:
        """Pass the engine's reports to the observers, and restart it whenever it crashes."""
        try:
            while not self.shutdown_reason:
                cause = await self._engine.listen(self._on_report)
                if not self._stopped:
                    await self._restart(STALLED if self._outage else cause)
        except Exception:
            log.exception("Handling the engine's report failed.")
            await self._reap("an internal error")
            self.shut_down("The engine was stopped after an internal error, which is in the log. Restart Forebay.")

    def shut_down(self, reason: str) -> None:
        """Fail every request, present and future. The engine itself runs on until `stop` or `close`."""
        self.shutdown_reason = self.shutdown_reason or reason
        self._progressed.set()
        for observer in self.on_shutdown:
            observer(self.shutdown_reason)

    async def stop(self) -> None:
        """Stop the engine for good, and wait until its memory is free. `close` then has nothing to block on."""
        self._stopped = True
        self.shut_down(UNLOADED)
        await self._engine.stop()
        self._set_busy(False)
        self._watchdog.cancel()  # Its timer would keep the model's tokenizer in memory.

    def close(self) -> None:
        self._engine.close()

    def _resize_pool(self) -> None:
        pages = min(self._plan.pages_with(self._loan_bytes), self._max_pages)
        self.send([Resize(pages, min(pages, self._plan.pages))])

    def _set_busy(self, busy: bool) -> None:
        if busy != self._busy:
            self._busy = busy
            for observer in self.on_busy:
                observer(busy)

    def _on_stall(self) -> None:
        self._outage = RESTARTING.format(STALLED)
        self._engine.kill()

    async def _reap(self, cause: str) -> None:
        """Wait for the engine's exit, release whatever was waiting for it, and count the exit."""
        await self._engine.stop()
        self._outage = RESTARTING.format(cause)
        self._on_report(EngineReport(applied=self._commands_sent))  # Observers learn that nothing is running.
        self.restart_limit.add(self._engine.killed)

    async def _restart(self, cause: str) -> None:
        log.error("The engine has ended: %s.", cause)
        await self._reap(cause)
        for observer in self.on_crash:
            observer(self._engine.killed)
        while not (self.shutdown_reason or self.restart_limit.reached):
            await asyncio.sleep(self.restart_limit.backoff_seconds)
            if self._stopped:
                return
            try:
                self._engine = self._new_engine()
                self._on_restarted(await self._boot(self._engine, self._steps))
                return
            except StartupError as error:
                if self._stopped:
                    return
                log.error("Restarting failed. %s", error)
                cause = str(error).rstrip(".")
                await self._reap(cause)
            except EngineFailure as error:
                await self._engine.stop()
                self.shut_down(str(error))
        if not self.shutdown_reason:
            self.shut_down(
                f"The engine has ended {self.restart_limit.exits} times in a row, and will not be restarted. "
                f"The last cause: {cause}."
            )

    def _on_restarted(self, ready: Ready) -> None:
        log.info("The engine has been restarted.")
        if ready.footprint.gpu:  # The new engine may have found less free memory than the first did.
            self._max_pages = ready.footprint.gpu.pages
        self._outage = None
        self._commands_sent = 0
        self._commands_applied = 0
        self._first_id = self._next_id
        self.restart_limit.started()
        self._resize_pool()
        self.send(list(self._settings.values()))
        for observer in self.on_restart:
            observer()

    def _on_report(self, report: EngineReport) -> None:
        self._watchdog.record_report(report)
        self._commands_applied = report.applied
        self.pages_touched = report.pages_touched
        if report.disk_cache and report.disk_cache.writing:
            self._flushed.clear()
        else:
            self._flushed.set()
        if report.step:
            self._steps += 1
            self.restart_limit.clear()
        for observer in self.on_report:
            observer(report)
        while self._callbacks and self._callbacks[0][0] <= self._commands_applied:
            _, callback = self._callbacks.popleft()
            callback()
            self._progressed.set()
        if report.running or report.waiting or self._commands_applied < self._commands_sent:
            self._watchdog.expect_report()
        else:
            self._set_busy(False)
