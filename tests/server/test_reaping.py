"""Stopping and replacing an engine must leave the event loop free for other models' streams."""

import asyncio
import signal
import subprocess
import sys
import threading
from contextlib import closing
from unittest.mock import AsyncMock, Mock

import psutil
import pytest

from forebay.engine.messages import Start
from forebay.runtime.child_process import ChildProcess
from forebay.runtime.errors import StartupError
from forebay.serving.supervision.engine_client import UNLOADED, EngineClient
from forebay.serving.supervision.engine_process import EngineProcess
from forebay.serving.supervision.restart import EngineRestarter
from tests.support.server import ended, until


@pytest.fixture
def engines(monkeypatch):
    """The engine processes that get started. A blocking wait for one that has not been reaped fails the test."""
    started = []

    class NeverBlocking(subprocess.Popen):
        def __init__(self, *arguments, **keywords):
            super().__init__(*arguments, **keywords)
            started.append(self)

        def wait(self, timeout=None):
            assert self.returncode is not None, "Popen.wait() would have blocked the event loop."
            return self.returncode

    monkeypatch.setattr(subprocess, "Popen", NeverBlocking)
    yield started
    for process in started:
        process.kill()


def test_the_loop_runs_while_a_child_is_awaited(tmp_path):
    (tmp_path / "child.py").write_text("import os, sys; sys.exit(len(os.read(int(sys.argv[1]), 9)))")

    async def main():
        with closing(ChildProcess("child", variables={"PYTHONPATH": str(tmp_path)})) as child:
            # The child exits only if the loop runs this callback.
            asyncio.get_running_loop().call_later(0.01, child.socket.send, b"abc")
            return await child.wait()

    assert asyncio.run(main()) == 3


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has pidfds.")
def test_a_stopped_child_and_its_own_child_leave_nothing_behind(tmp_path, monkeypatch):
    monkeypatch.delattr("os.pidfd_open", raising=False)  # conda's Python lacks it.
    code = "import os, sys, time; os.fork() or os.write(int(sys.argv[1]), b'!'); time.sleep(600)"
    (tmp_path / "child.py").write_text(code)

    async def main():
        descriptors = psutil.Process().num_fds()
        exited = asyncio.Event()
        with closing(ChildProcess("child", variables={"PYTHONPATH": str(tmp_path)})) as child:
            child.on_exit(exited.set)
            child.socket.recv(1)
            process = psutil.Process(child.pid)
            [grandchild] = process.children()
            assert process.num_fds() == 4  # It has the standard streams and its socket.
            process.suspend()
            child.kill()
            await exited.wait()
            assert child.close() == -signal.SIGKILL
        assert psutil.Process().num_fds() == descriptors
        return grandchild

    grandchild = asyncio.run(main())
    until(lambda: ended(grandchild))


def test_a_stall_a_failed_restart_and_an_unload_never_block(engines):
    async def main():
        third_start = asyncio.Event()

        async def boot(engine, step):
            if len(engines) == 2:
                raise StartupError("It did not fit.")
            third_start.set()
            await engine.measured()

        engine = EngineProcess()
        await engine._child.connect()
        psutil.Process(engine.pid).suspend()
        client = EngineClient(engine, Mock(pages=1, pages_with=lambda _: 1), 0.01, boot, EngineProcess)
        supervising = asyncio.create_task(client.supervise())
        client._on_stall()
        await asyncio.wait([supervising, asyncio.create_task(third_start.wait())], return_when=asyncio.FIRST_COMPLETED)
        await client.stop()
        assert not any(psutil.pid_exists(process.pid) for process in engines)
        client.close()
        await supervising
        return client.shutdown_reason

    assert asyncio.run(main()) == UNLOADED
    assert len(engines) == 3


def test_a_restart_builds_the_vocabulary_on_another_thread():
    engine = AsyncMock(start=Mock())
    engine.load.return_value.footprint.gpu = None
    required = Start.__struct_fields__[: len(Start.__struct_fields__) - len(Start.__struct_defaults__)]
    restarter = EngineRestarter([None, None], None, None, Start(**dict.fromkeys(required)))
    asyncio.run(restarter.boot(lambda: [threading.current_thread()], 16, engine, 0))
    [thread] = engine.load.call_args.args[0]
    assert thread is not threading.current_thread()
