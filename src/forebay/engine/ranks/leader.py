"""Rank 0's side of the followers: starting them, loading a model on all ranks, and ending when any of them ends.

The ranks live and die together. The server therefore sees one engine, which it watches and restarts like any other.
"""

import atexit
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

import psutil
from msgspec.structs import replace

from forebay.backends.choice import choose
from forebay.backends.loading import Loaded, ModelFiles, Roofline
from forebay.backends.torch.shards import shard_models
from forebay.engine.messages import LoadWeights, Measured, Ready, Start, StartFailed, decoder
from forebay.engine.ranks.backend import ShardedBackend
from forebay.engine.ranks.calls import Done
from forebay.memory import heap
from forebay.runtime import linux
from forebay.runtime.child_process import ChildProcess, describe_exit
from forebay.runtime.errors import StartupError
from forebay.runtime.framing import frame, read_frames

log = logging.getLogger(__name__)
MODULE = "forebay.engine.ranks"


class Followers:
    """The processes of ranks 1 and up. A thread reads from each, since the main thread may be inside a collective."""

    def __init__(self, settings: Start, tell_server: Callable[[StartFailed], None]) -> None:
        self._tell_server = tell_server
        self._ending = threading.Lock()
        self._children: list[ChildProcess] = []
        self._inboxes: list[SimpleQueue[Any]] = []
        for rank in range(1, settings.config.options.tensor_parallel_size):
            try:
                child = ChildProcess(MODULE)
            except OSError as error:
                raise StartupError(f"Cannot start rank {rank}: {error.strerror}. Check `ulimit -a`.") from None
            inbox: SimpleQueue[Any] = SimpleQueue()
            self._children.append(child)
            self._inboxes.append(inbox)
            threading.Thread(target=self._watch, args=(rank, child, inbox), daemon=True).start()
            _send(child, frame(replace(settings, config=replace(settings.config, rank=rank))))

    def send(self, message: object) -> None:
        data = frame(message)
        for child in self._children:
            _send(child, data)

    def answers(self) -> list[Any]:
        return [inbox.get() for inbox in self._inboxes]

    def resident(self) -> int:
        total = 0
        for child in self._children:
            with suppress(psutil.NoSuchProcess):
                total += psutil.Process(child.pid).memory_info().rss
        return total

    def _watch(self, rank: int, child: ChildProcess, inbox: SimpleQueue[Any]) -> None:
        """Pass on a follower's answers. When it ends, end this process in the same way, and so all the others."""
        answers = decoder(Measured | Ready | Done | StartFailed)
        failure = None
        with suppress(ConnectionError):
            for answer in map(answers.decode, read_frames(child.socket)):
                if isinstance(answer, StartFailed):
                    failure = StartFailed(f"Rank {rank} cannot start. {answer.message}")
                else:
                    inbox.put(answer)
        status = child.close()
        self._ending.acquire()
        try:
            if failure:
                self._tell_server(failure)
            else:
                log.error("Rank %d has ended (%s), so all ranks are stopped.", rank, describe_exit(status))
            if -status in (signal.SIGKILL, signal.SIGTERM):  # The server blames no request for a kill from outside.
                signal.raise_signal(signal.SIGKILL)
        finally:
            os._exit(1)


def _send(child: ChildProcess, data: bytes) -> None:
    with suppress(OSError):  # The follower has ended, which its thread is about to report.
        child.socket.sendall(data)


class ShardedLoader:
    """A `Loader` for all ranks together."""

    def __init__(
        self, settings: Start, files: ModelFiles, draft: ModelFiles | None, tell_server: Callable[[StartFailed], None]
    ) -> None:
        if sys.platform != "linux":
            raise StartupError("--tensor-parallel-size above 1 needs Linux. Leave it out.")
        shard_models([files, draft] if draft else [files], settings.config)  # Refuse before any process is started.
        # A file without a name is closed to other users, and leaves nothing behind however the ranks end.
        rendezvous = f"/proc/{os.getpid()}/fd/{linux.memfd_create('rendezvous')}"
        config = replace(settings.config, rendezvous=rendezvous)
        self._followers = Followers(replace(settings, config=config), tell_server)
        self._own = choose(files, draft, config)
        # After an exception here, closing NCCL could wait for a collective that will never finish.
        atexit.register(os._exit, 1)
        self._followers.answers()
        self.footprint = self._own.footprint
        self.step_work = self._own.step_work

    def resident(self) -> int:
        """Return the memory of all ranks' processes."""
        return heap.resident() + self._followers.resident()

    def load(self) -> Loaded:
        """Every page number must exist on every GPU, so the plan is that of the GPU with the fewest pages."""
        self._followers.send(LoadWeights([]))
        own = self._own.load()
        footprints = [own.footprint, *(ready.footprint for ready in self._followers.answers())]
        return Loaded(
            backend=ShardedBackend(own.backend, 0, self._followers),
            draft=ShardedBackend(own.draft, 1, self._followers) if own.draft else None,
            footprint=min(footprints, key=lambda each: each.gpu.pages if each.gpu else 0),
            resident=own.resident,
        )

    def roofline(self) -> Roofline:
        return self._own.roofline()
