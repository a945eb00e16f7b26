"""A whole server inside the test's process: the real routes on a loopback port, and the engine's loop in a thread.

It starts much sooner than `forebay serve`, and the test controls its clock, its engine and the fake model's answers.
"""

import asyncio
import logging
import os
import threading
import time
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import SimpleQueue

from forebay.api.app import ServerConfig
from forebay.backends.choice import choose, open_model
from forebay.cli.listener import ListenConfig
from forebay.cli.server import open_server
from forebay.config.catalog import list_models, read_model_tables
from forebay.config.options import Options
from forebay.config.server_options import AccessOptions, GrpcOptions, OtlpOptions, ProcessOptions, RepositoryOptions
from forebay.engine.__main__ import build_engine
from forebay.engine.grammar import index_vocabulary
from forebay.engine.messages import Command, EngineReport, Measured, Ready, decoder
from forebay.runtime.framing import encode
from tests.support.clock import SkippingLoop, StepClock, TimedBackend
from tests.support.fake_model import FakeBackend
from tests.support.server import PATIENCE, ServerClients

COMMANDS = decoder(list[Command])
MAX_UNREAD_REPORTS = 4
"""The engine's thread waits at this many, as a process would at a full socket. That leaves the GIL to the server."""
OPTIONS = {"threads": 1, "memory": "8GiB"}
"""The memory plan counts the whole test process as the server's runtime, with every library and model in it."""


class EngineThread:
    """An `EngineTransport` to the real engine loop in a thread. It runs the fake back end unless `script` is None."""

    pid = os.getpid()
    killed = False

    def __init__(self, script, simulated_time=False):
        self._script = script
        self._simulated_time = simulated_time
        self._inbox = SimpleQueue()
        self._reports = asyncio.Queue()
        self._room = threading.Semaphore(MAX_UNREAD_REPORTS)
        self._unsent = []
        self._commands_sent = 0
        self._last_report = EngineReport()
        self._alive = True
        self._thread = None
        self.running = threading.Event()
        """Clear this to stall the engine before its next report."""
        self.running.set()

    def start(self, settings):
        self._settings = settings
        config = settings.config
        declared = self._script is not None
        self._files = open_model(Path(settings.folder), config.max_model_len, declared, config.max_view_tokens)
        draft = open_model(Path(settings.draft_folder), config.max_model_len) if settings.draft_folder else None
        self._loader = choose(self._files, draft, config)

    async def measured(self):
        return Measured(self._loader.footprint, runtime=0)

    async def load(self, vocabulary):
        self._loop = asyncio.get_running_loop()
        settings = self._settings
        if self._script is None:
            backend, draft, *_ = self._loader.load()
        else:
            state_pages = self._loader.footprint.layout.state_pages
            backend = FakeBackend(self._files.model, self._loader.step_work.costs, self._script, state_pages)
            draft = None
        clock = time.monotonic
        if self._simulated_time:
            clock = StepClock()
            backend = TimedBackend(backend, clock, seconds=0.01)
            draft = draft and TimedBackend(draft, clock, seconds=0.0005)
        engine = build_engine(settings, self._files, backend, draft, index_vocabulary(vocabulary), clock)
        step_seconds = engine.warm_up(settings.first_step)
        self._thread = threading.Thread(target=self._serve, args=[engine], daemon=True)
        self._thread.start()
        return Ready(self._loader.footprint, runtime=0, step_seconds=step_seconds)

    def send(self, commands):
        if not self._unsent:
            self._loop.call_soon(self._flush)
        self._commands_sent += len(commands)
        self._unsent += COMMANDS.decode(encode(commands))  # The engine must not share the sender's arrays.

    async def drain(self):
        self._flush()

    async def listen(self, receive):
        while (report := await self._reports.get()) is not None:
            self._room.release()
            self._last_report = report
            receive(report)
        return "its thread exited"

    def kill(self):
        self._alive = False
        self._inbox.put([])
        self._room.release()
        self.running.set()

    async def stop(self):
        self.close()

    def close(self):
        self.kill()
        if self._thread:
            self._thread.join()
        # The server freezes the garbage collector's objects, so its cycles would keep the back end's pool mapped.
        self._loader = None

    async def wait_for_due_report(self):
        """Wait for the next report, if the engine owes one and is able to send it."""
        report = self._last_report
        if report.running or report.waiting or report.applied < self._commands_sent:
            while self._last_report is report and self._alive and self.running.is_set():
                await asyncio.sleep(0.001)

    def _flush(self):
        if self._unsent:
            self._inbox.put(self._unsent)
            self._unsent = []

    def _serve(self, engine):
        try:
            with suppress(ConnectionError):
                engine.serve(self._inbox, self._report, self._settings.config.options.release_after)
        finally:
            self._loop.call_soon_threadsafe(self._reports.put_nowait, None)

    def _report(self, report):
        self.running.wait()
        self._room.acquire()
        if not self._alive:
            raise ConnectionError
        self._loop.call_soon_threadsafe(self._reports.put_nowait, report)


class InProcessServer(ServerClients):
    """The keywords are fields of `Options`. With `real`, the model's own weights run on the CPU back end.
    With `simulated_time`, the engine's steps seem to take a time that depends only on their size.
    `folder` may be a list, and `models` has further models, as the tables of a --config file do.

    Leaving the `with` block stops the server, and checks that it logged no traceback.
    """

    def __init__(
        self,
        folder,
        *,
        name=None,
        models=None,
        real=False,
        simulated_time=False,
        grpc=False,
        keys=(),
        otlp=None,
        **options,
    ):
        super().__init__()
        self.log = ""
        self._keys = keys
        self._simulated_time = simulated_time
        self._script = None if real else []
        shared = Options(**OPTIONS | options)
        sources = [str(each) for each in (folder if isinstance(folder, list) else [folder])]
        self._config = ServerConfig(
            list_models(sources, name, read_model_tables(models or {}, Path()), shared),
            shared,
            RepositoryOptions(),
            otlp or OtlpOptions(),
            new_engine=self._new_engine,
        )
        self._listen = ListenConfig(
            host="127.0.0.1",
            port=0,
            grpc=GrpcOptions(grpc_port=0 if grpc else None),
            access=AccessOptions(api_key=keys),
            process=ProcessOptions(exit_timeout_secs=0),
        )
        self._started = Future()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._handler = logging.Handler()
        self._handler.emit = self._record

    def __enter__(self):
        logger = logging.getLogger("forebay")
        level = logger.level
        logger.setLevel(logging.INFO)  # Only while starting, since other tests look at what is logged.
        logging.getLogger().addHandler(self._handler)
        self._thread.start()
        try:
            self._loop, self._server = self._started.result(PATIENCE)
        except BaseException:
            logging.getLogger().removeHandler(self._handler)
            raise
        finally:
            logger.setLevel(level)
        self.connect(*self._keys[-1:])
        return self

    def __exit__(self, *_):
        self._clients.close()
        self._loop.call_soon_threadsafe(self._server.stop)
        self._thread.join(PATIENCE)
        logging.getLogger().removeHandler(self._handler)
        assert not self._thread.is_alive()
        assert "Traceback" not in self.log, self.log

    def skip(self, seconds):
        """Move the server's clock forward by whole seconds. Unless the engine is stalled, it keeps up."""

        async def skip():
            for _ in range(seconds):
                await self._loop.skip(1)
                await self.engine.wait_for_due_report()

        asyncio.run_coroutine_threadsafe(skip(), self._loop).result(PATIENCE)

    @contextmanager
    def replying(self, text):
        """Make the fake model start every answer with this text, as far as the request allows."""
        self._script[:] = self.encode(text)
        try:
            yield
        finally:
            self._script.clear()

    @contextmanager
    def stalled(self):
        """Keep the engine from reporting anything."""
        engine = self.engine
        engine.running.clear()
        try:
            yield
        finally:
            engine.running.set()

    def _new_engine(self):
        self.engine = EngineThread(self._script, self._simulated_time)
        return self.engine

    def _record(self, record):
        if record.thread == self._thread.ident:
            self.log += self._handler.format(record) + "\n"

    def _run(self):
        async def serve():
            async with open_server(self._config, self._listen) as server:
                self._started.set_result((asyncio.get_running_loop(), server))
                await server.serve([])

        try:
            with asyncio.Runner(loop_factory=SkippingLoop) as runner:
                runner.run(serve())
        except Exception as error:
            if self._started.done():
                raise
            self._started.set_exception(error)
