"""The parent's side of a child process: the engine, a grammar checker, or the worker of a repository's model.

A child is a plain subprocess that runs one of our modules, so a program that embeds Forebay needs no `__main__` guard.
"""

import asyncio
import fcntl
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress

from forebay.runtime import linux
from forebay.runtime.framing import LENGTH_BYTES, frame

MIN_POLL_SECONDS = 0.001
MAX_POLL_SECONDS = 0.05


class ChildProcess:
    """A running `python -m MODULE ARGUMENTS... FD`, where FD is the child's end of a socket pair.

    The child leads a process group of its own, so Ctrl-C reaches only the parent, and `kill` reaches whatever the child
    has started. On Linux the group is also killed when the parent exits, however that happens.

    Talk to the child either by `connect`, `send` and `receive`, or through `socket` with a framing of your own.
    Creating one raises OSError if the system has no room for another process or descriptor.
    """

    def __init__(
        self,
        module: str,
        *arguments: str,
        python: str = sys.executable,
        python_flags: Sequence[str] = (),
        variables: Mapping[str, str] | None = None,
    ) -> None:
        self.was_killed = False
        """Whether `kill` has been called."""
        self._writer: asyncio.StreamWriter | None = None
        with ExitStack() as resources:
            self.socket, child_socket = socket.socketpair()
            resources.callback(self._close_socket)
            with child_socket:
                self._process = subprocess.Popen(
                    [python, "-P", *python_flags, "-m", module, *arguments, str(child_socket.fileno())],
                    stdin=subprocess.DEVNULL,
                    pass_fds=[child_socket.fileno()],
                    start_new_session=True,
                    env={**os.environ, **(variables or {})},
                )
            self.pid = self._process.pid
            resources.callback(self._process.wait)
            resources.callback(self.kill)
            _tether(self.pid, resources)
            self._resources = resources.pop_all()

    async def connect(self) -> None:
        """Hand the socket to the event loop. `send`, `drain` and `receive` need this to have been done."""
        self._reader, self._writer = await asyncio.open_connection(sock=self.socket)

    def send(self, message: object) -> None:
        """Queue a message for the child. It is dropped if the connection is not open."""
        if self._writer and not self._writer.is_closing():
            self._writer.write(frame(message))

    async def drain(self) -> None:
        """Wait until the socket has room for more messages."""
        if self._writer and not self._writer.is_closing():
            await self._writer.drain()

    async def receive(self) -> bytes | None:
        """Return the body of the child's next message, or None if the child has closed its socket."""
        try:
            length = int.from_bytes(await self._reader.readexactly(LENGTH_BYTES))
            return await self._reader.readexactly(length)
        except (asyncio.IncompleteReadError, ConnectionError):
            return None

    def on_exit(self, callback: Callable[[], None]) -> None:
        """Have the event loop call `callback` when the child exits, before it is reaped. This works only on Linux.

        The socket's closing cannot show this for a child whose own children may have inherited the socket.
        """
        loop = asyncio.get_running_loop()
        pidfd = linux.pidfd_open(self.pid)
        self._resources.callback(os.close, pidfd)
        self._resources.callback(loop.remove_reader, pidfd)

        def exited() -> None:
            loop.remove_reader(pidfd)
            callback()

        loop.add_reader(pidfd, exited)

    def kill(self) -> None:
        """Send SIGKILL to the child's process group. Later calls do nothing, since the pid may have been reused."""
        if not self.was_killed:
            self.was_killed = True
            with suppress(ProcessLookupError, PermissionError):  # macOS raises the second for a group of zombies.
                os.killpg(self.pid, signal.SIGKILL)

    async def wait(self) -> int:
        """Reap a child that is about to exit, and return its exit status, or the number of the fatal signal negated.

        Call this after killing the child or reading the end of its socket. It polls, because that works on macOS, and
        takes neither a thread nor a file descriptor. It is safe to cancel, and to call more than once.
        """
        delay = MIN_POLL_SECONDS
        while (status := self._process.poll()) is None:
            await asyncio.sleep(delay)
            delay = min(2 * delay, MAX_POLL_SECONDS)
        return status

    async def stop(self) -> None:
        """Kill the child and wait until it has exited, which takes as long as the system needs to free its memory."""
        self.kill()
        await self.wait()
        self.close()

    def close(self) -> int:
        """Kill the child, block until it has exited, and return its status. On an event loop, prefer `stop`."""
        self._resources.close()
        return self._process.returncode

    def _close_socket(self) -> None:
        """Once the event loop has the socket, only its writer may close it."""
        (self._writer or self.socket).close()


def describe_exit(status: int) -> str:
    return f"signal {-status}" if status < 0 else f"exit status {status}"


def _tether(group: int, resources: ExitStack) -> None:
    """Have Linux kill a process group when `resources` is closed or this process exits.

    That works even if the child is stopped or holds its interpreter's lock. On other systems the child must notice that
    its socket has closed. When one end of a pipe closes, Linux signals the owner of the other end. Both ends are set up
    so, since either may close first.
    """
    if sys.platform != "linux":
        return
    for descriptor in os.pipe():
        resources.callback(os.close, descriptor)
        fcntl.fcntl(descriptor, fcntl.F_SETOWN, -group)
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_ASYNC)
