"""The server's side of a worker's process: sending and receiving without blocking, and measuring its memory."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from forebay.memory.accounts import Account, Charge
from forebay.pipelines.tensors import Blob
from forebay.pipelines.workers import wire
from forebay.pipelines.workers.environment import Environment
from forebay.runtime.child_process import ChildProcess, describe_exit

log = logging.getLogger(__name__)
EXIT_GRACE_SECONDS = 1
"""A worker that has closed its socket is killed if it has not exited after this long."""


class WorkerProcess:
    """`on_exit` is called once, with the cause, after `on_message` has had the last message."""

    def __init__(
        self,
        environment: Environment,
        account: Account,
        on_message: Callable[[Any], None],
        on_exit: Callable[[str], None],
    ) -> None:
        self.exited = asyncio.Event()
        self._on_message = on_message
        self._on_exit = on_exit
        self._charge = Charge(account)
        self._unpacker = wire.Unpacker(wire.ToServer)
        self._unsent: deque[tuple[memoryview, list[Blob]]] = deque()
        self._loop = asyncio.get_running_loop()
        self._child = ChildProcess(
            "forebay.pipelines.workers.child",
            python=environment.python,
            python_flags=["-u"],
            variables=environment.variables,
        )
        self._socket = self._child.socket
        self._socket.setblocking(False)
        self._loop.add_reader(self._socket, self._read)
        self._child.on_exit(self._reap)

    def send(self, message: wire.WorkerMessage) -> None:
        """Send a message, or queue it if the socket is full. It is dropped if the worker has exited."""
        if self.exited.is_set():
            return
        already_waiting = bool(self._unsent)
        self._unsent += wire.pack(message)
        if not already_waiting and not self._write():
            self._loop.add_writer(self._socket, self._resume_writing)

    def measure(self) -> int:
        """Charge and return the worker's resident memory, less the shared tensors, which are charged by themselves."""
        if not self.exited.is_set():
            lines = Path(f"/proc/{self._child.pid}/status").read_bytes().splitlines()
            kib = sum(int(line.split()[1]) for line in lines if line.startswith((b"RssAnon", b"RssFile")))
            self._charge.resize(kib << 10)
        return self._charge.size

    def kill(self) -> None:
        """Kill the worker and every process that it has started."""
        self._child.kill()

    def _write(self) -> bool:
        """Write what the socket takes, and return whether nothing is left."""
        while self._unsent:
            try:
                rest = wire.send_some(self._socket, *self._unsent[0])
            except BlockingIOError:
                return False
            except OSError:
                self._unsent.clear()
                self.kill()
                break
            self._unsent.popleft()
            if rest:
                self._unsent.appendleft((rest, []))
        return True

    def _resume_writing(self) -> None:
        if self._write():
            self._loop.remove_writer(self._socket)

    def _read(self) -> bool:
        """Handle the messages from one read, and return whether there may be more."""
        try:
            if self._unpacker.receive(self._socket):
                for message in self._unpacker:
                    self._on_message(message)
                return True
        except BlockingIOError:
            return False
        except Exception:
            log.exception("A worker's message could not be handled, so it is being ended.")
            self.kill()
        self._loop.remove_reader(self._socket)
        self._loop.call_later(EXIT_GRACE_SECONDS, self.kill)
        return False

    def _reap(self) -> None:
        self.kill()  # The worker has exited, but its own children may not have.
        while self._read():
            pass
        self.exited.set()
        self._loop.remove_reader(self._socket)
        self._loop.remove_writer(self._socket)
        status = self._child.close()
        self._unsent.clear()
        self._unpacker.drop_shared_memory()
        self._charge.release()
        self._on_exit(describe_exit(status))
