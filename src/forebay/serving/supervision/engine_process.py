"""The server process's side of the engine: the messages of its start, then commands and reports."""

import asyncio
import os
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

import msgspec
import psutil

from forebay.engine.messages import Command, EngineReport, LoadWeights, Measured, Ready, Start, StartFailed
from forebay.runtime.child_process import MAX_POLL_SECONDS, ChildProcess, describe_exit
from forebay.runtime.errors import StartupError
from forebay.runtime.framing import encode, frame

Answer = TypeVar("Answer", Measured, Ready)
MODULE = "forebay.engine"
_REPORTS = msgspec.msgpack.Decoder(EngineReport)


class EngineProcess:
    """An `EngineTransport`. Creating one starts the process, which does its imports while the model is being found."""

    def __init__(self) -> None:
        try:
            # NumPy's idle threads would otherwise spin at start-up.
            self._child = ChildProcess(MODULE, variables={"OPENBLAS_NUM_THREADS": "1"})
        except OSError as error:
            raise StartupError(f"Cannot start the engine's process: {error.strerror}. Check `ulimit -a`.") from None
        self.pid = self._child.pid
        self.killed = False
        """Whether the engine was killed from outside."""
        self._unsent: list[msgspec.Raw] = []
        self._sharded = False
        self._followers: list[psutil.Process] = []
        """The processes of the other ranks. They die with the engine, but free their memory a little later."""

    def start(self, settings: Start) -> None:
        self._sharded = settings.config.options.tensor_parallel_size > 1
        with suppress(ConnectionError):  # `measured` reports that the engine has exited.
            self._child.socket.sendall(frame(settings))

    async def measured(self) -> Measured:
        await self._child.connect()
        measured = await self._read_answer(Measured)
        if self._sharded:
            with suppress(psutil.NoSuchProcess):
                self._followers = psutil.Process(self.pid).children()
        return measured

    async def load(self, vocabulary: list[bytes]) -> Ready:
        self._child.send(LoadWeights(vocabulary))
        return await self._read_answer(Ready)

    def send(self, commands: Sequence[Command]) -> None:
        """Queue commands. All that are queued in one turn of the event loop go out as one message."""
        encoded = [msgspec.Raw(encode(command)) for command in commands]
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._flush)
        self._unsent += encoded

    async def drain(self) -> None:
        self._flush()
        await self._child.drain()

    async def listen(self, receive: Callable[[EngineReport], None]) -> str:
        """Pass on every report until the engine exits, and return the cause of the exit."""
        while (message := await self._child.receive()) is not None:
            receive(_REPORTS.decode(message))
        return await self._exit_cause()

    def kill(self) -> None:
        """Kill the engine and any compiler that it has started. Neither holds anything that needs saving."""
        self._child.kill()

    async def stop(self) -> None:
        await self._child.stop()
        while not all(map(_has_exited, self._followers)):
            await asyncio.sleep(MAX_POLL_SECONDS)

    def close(self) -> None:
        self._child.close()
        while not all(map(_has_exited, self._followers)):
            time.sleep(MAX_POLL_SECONDS)

    def _flush(self) -> None:
        if self._unsent:
            commands = self._unsent
            self._unsent = []
            self._child.send(commands)

    async def _read_answer(self, kind: type[Answer]) -> Answer:
        message = await self._child.receive()
        if message is None:
            raise StartupError(f"The engine ended while starting ({await self._exit_cause()}).")
        answer: Answer | StartFailed = msgspec.msgpack.decode(message, type=kind | StartFailed)
        if isinstance(answer, StartFailed):
            raise StartupError(answer.message)
        return answer

    async def _exit_cause(self) -> str:
        status = await self._child.wait()
        self.killed = -status in (signal.SIGKILL, signal.SIGTERM) and not self._child.was_killed
        if status == -signal.SIGKILL:
            return "it was killed; if the system ran out of memory, lower --memory"
        if status < 0:
            return describe_exit(status)
        return f"{describe_exit(status)}; the cause is printed above"


def _has_exited(process: psutil.Process) -> bool:
    """A process is a zombie once its main thread has exited, but it holds its memory until its last thread has."""
    with suppress(psutil.NoSuchProcess, ChildProcessError):
        if process.is_running():
            if process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                return False
            os.waitpid(process.pid, os.WNOHANG)  # As a container's first process, the server inherits orphans.
    return True
