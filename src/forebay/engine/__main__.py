"""The engine's process: `python -m forebay.engine FD`, where FD is its end of a socket pair.

It lives exactly as long as that socket is open, so it cannot outlast its parent however that ends.
"""

import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import msgspec

from forebay.backends.cpu.backend import CpuBackend
from forebay.engine import policies
from forebay.engine.loop import Engine
from forebay.engine.messages import LENGTH_BYTES, Command, Failed, Load, Measured, Ready, Start, decoder, frame
from forebay.engine.profiler import Profiler
from forebay.errors import StartupError
from forebay.memory import heap
from forebay.models.checkpoint import open_weights
from forebay.models.ops import tensors
from forebay.models.registry import read_model


def run(inbox: SimpleQueue[Any], send: Callable[[object], None]) -> None:
    settings: Start = inbox.get()
    draft = record(Path(settings.draft_folder), settings, draft=True) if settings.draft_folder else None
    backend = record(Path(settings.folder), settings)
    send(Measured(backend.footprint.after(draft.footprint) if draft else backend.footprint, heap.resident()))
    inbox.get()
    if draft:
        draft.load(cache_bytes=settings.cache_bytes)
    backend.load(draft, settings.cache_bytes)
    policy = policies.max_utilization if settings.evict else policies.guaranteed_no_evict
    engine = Engine(
        backend, 1, settings.max_num_seqs, policy, lockstep=settings.lockstep, lookup=settings.lookup, draft=draft
    )
    step_seconds = engine.warm_up()
    engine.profiler = Profiler(settings.trace)
    send(Ready(heap.resident() - backend.resident - (draft.resident if draft else 0), step_seconds))
    engine.serve(inbox, send, settings.release_after)


def record(folder: Path, settings: Start, draft: bool = False) -> CpuBackend:
    model = read_model(folder)
    return CpuBackend(
        model,
        open_weights(folder, tensors(model)),
        precision=settings.precision,
        threads=settings.threads,
        sequences=settings.max_num_seqs,
        most_kv_bytes=settings.memory,
        draft=draft,
    )


def listen(link: socket.socket, inbox: SimpleQueue[Any]) -> None:
    messages = decoder(Start | Load | list[Command])
    stream = link.makefile("rb")
    try:
        while size := int.from_bytes(stream.read(LENGTH_BYTES)):
            inbox.put(messages.decode(stream.read(size)))
    except msgspec.DecodeError:
        logging.exception("The engine cannot read a command.")
    finally:
        os.killpg(0, signal.SIGKILL)  # This process leads its own group, which includes a compiler if one is running.


def main() -> None:
    if os.getpgrp() != os.getpid():
        sys.exit("The engine must be started in a session of its own.")
    heap.keep_compact()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    link = socket.socket(fileno=int(sys.argv[1]))
    inbox: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=listen, args=(link, inbox), daemon=True).start()
    with suppress(ConnectionError):
        try:
            run(inbox, lambda message: link.sendall(frame(message)))
        except StartupError as error:
            link.sendall(frame(Failed(str(error))))


if __name__ == "__main__":
    main()
