"""Runs a service in the caller's process, on an event loop with a thread of its own. No caller's code runs there."""

import asyncio
import atexit
import os
import threading
import time
import weakref
from collections.abc import Callable, Coroutine, Iterator, Mapping
from concurrent.futures import CancelledError, Future
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import fields
from difflib import get_close_matches
from typing import Any, TypeVar

from forebay.config.options import Options, flag
from forebay.config.server_options import AccessOptions, ClusterOptions, GrpcOptions, ProcessOptions, RepositoryOptions
from forebay.config.validation import typed
from forebay.runtime.errors import Closed, InvalidRequest, StartupError, respell_options
from forebay.serving.service import ModelService
from forebay.serving.startup import Startup

T = TypeVar("T")
CLOSED = "The model has been closed. Open it again to go on."
FORKED = "A forked process cannot use its parent's model. Open one there, or use threads."
SERVER_OPTIONS = {"host", "port", "served_model_name", "client_timeout", "trust_request_chat_template"} | {
    field.name
    for group in (AccessOptions, ClusterOptions, GrpcOptions, ProcessOptions, RepositoryOptions)
    for field in fields(group)
}
KEYWORDS = [field.name for field in fields(Options) if field.name not in SERVER_OPTIONS]


class Host:
    """A host closes when its `owner` is collected, and when the interpreter exits."""

    service: ModelService

    def __init__(self, owner: object, model: str | os.PathLike[str], options: dict[str, Any]) -> None:
        began_at = time.monotonic()
        self.closed = False
        self._pid = os.getpid()
        self._lock = threading.RLock()  # A finalizer may need the lock on a thread that holds it.
        self._closing = asyncio.Event()
        self._stopped = threading.Event()
        started: Future[ModelService] = Future()
        try:
            with ExitStack() as on_failure:
                resources = on_failure.enter_context(ExitStack())
                self.options = _read_options(options)
                startup = Startup(typed("model", model, str), self.options, resources, guest=True)
                self._loop = asyncio.new_event_loop()
                self._thread = threading.Thread(
                    target=self._run, args=(startup, resources, started), name="forebay", daemon=True
                )
                self._thread.start()
                on_failure.pop_all()  # The thread owns the resources from here on.
                on_failure.callback(self.close)
                self.service = started.result()
                on_failure.pop_all()
        except (StartupError, InvalidRequest) as error:
            # A message names an option by its flag, and a Python caller knows it by its keyword.
            raise StartupError(respell_options(error, {flag(name): name for name in KEYWORDS})) from None
        self.load_seconds = time.monotonic() - began_at
        weakref.finalize(owner, self._stop).atexit = False
        atexit.register(self.close)

    def post(self, work: Callable[[], object]) -> None:
        """Have the loop call `work`, or raise `Closed`."""
        with self._while_open():
            self._loop.call_soon_threadsafe(work)

    def post_if_open(self, work: Callable[[], object]) -> None:
        with suppress(Closed):
            self.post(work)

    def call(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Run a coroutine on the loop, and wait for its result."""
        result = self._submit(work)
        try:
            return result.result()
        except CancelledError:
            raise Closed(CLOSED) from None
        finally:
            result.cancel()

    async def call_async(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        result = asyncio.wrap_future(self._submit(work))
        try:
            await asyncio.wait([result])
            if result.cancelled():
                raise Closed(CLOSED)
            return result.result()
        finally:
            result.cancel()

    def check_process(self) -> None:
        """Refuse a forked child. It has no loop thread, so whatever it waited for would never come."""
        if os.getpid() != self._pid:
            raise Closed(FORKED)

    def close(self) -> None:
        """Fail whatever is unfinished, and return once the engine's process is gone."""
        self._stop()
        if os.getpid() == self._pid:
            self._stopped.wait()
            self._thread.join()

    def _submit(self, work: Callable[[], Coroutine[Any, Any, T]]) -> Future[T]:
        with self._while_open():
            return asyncio.run_coroutine_threadsafe(work(), self._loop)

    def _stop(self) -> None:
        with suppress(Closed), self._while_open():
            self.closed = True
            self._loop.call_soon_threadsafe(self._closing.set)
            atexit.unregister(self.close)

    @contextmanager
    def _while_open(self) -> Iterator[None]:
        """Work that is given to the loop in this block runs before the loop closes."""
        self.check_process()
        with self._lock:
            if self.closed:
                raise Closed(CLOSED)
            yield

    def _run(self, startup: Startup, resources: ExitStack, started: Future[ModelService]) -> None:
        async def start() -> None:
            try:
                started.set_result(await startup.finish())
            except Exception as error:
                started.set_exception(error)

        async def serve() -> None:
            with resources:
                starting = asyncio.create_task(start())
                await self._closing.wait()
                if starting.done() and not started.exception():
                    await started.result().engine.flush()
                await asyncio.sleep(0)  # A task must have begun for its cancellation to reach its code.
                while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
                    for task in (starting, *tasks):
                        task.cancel()
                    await asyncio.wait(tasks)

        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(serve())
        finally:
            self._stopped.set()


def _read_options(given: dict[str, Any]) -> Options:
    for name in given:
        if name in SERVER_OPTIONS:
            raise StartupError(f"{name} is only for a server. Leave it out, or run `forebay serve`.")
        if name not in KEYWORDS:
            suggestions = get_close_matches(name, KEYWORDS) or KEYWORDS
            raise StartupError(f"There is no option {name}. Use {' or '.join(suggestions)}.")
    loras = given.get("lora_modules")
    if isinstance(loras, Mapping):
        given = given | {"lora_modules": [f"{name}={source}" for name, source in loras.items()]}
    return Options(**given)
