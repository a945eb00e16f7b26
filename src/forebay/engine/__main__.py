"""The engine's process: `python -m forebay.engine FD`, where FD is its end of a socket pair.

It lives exactly as long as that socket is open, so it cannot outlast its parent however that ends.
"""

import logging
import os
import signal
import socket
import sys
import threading
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import msgspec
import numpy as np

from forebay.backends.cpu.backend import CpuBackend
from forebay.engine.loop import Engine
from forebay.engine.messages import LENGTH_BYTES, Cancel, Failed, Ready, Start, Submit, frame
from forebay.errors import StartupError
from forebay.memory.plan import plan_memory
from forebay.models.checkpoint import Checkpoint
from forebay.models.ops import tensors
from forebay.models.registry import read_model


def start(settings: Start) -> tuple[Engine, Ready]:
    folder = Path(settings.folder)
    model = read_model(folder)
    backend = CpuBackend(
        model,
        Checkpoint(folder, tensors(model)),
        dtype=np.dtype(settings.dtype) if settings.dtype else None,
        threads=settings.threads,
        sequences=settings.max_num_seqs,
        most_kv_bytes=settings.memory,
    )
    plan = plan_memory(settings.memory, backend.footprint, model.shape.context, settings.max_model_len)
    backend.load()
    engine = Engine(backend, plan.pages, settings.max_num_seqs)
    return engine, Ready(plan, engine.warm_up())


def listen(link: socket.socket, inbox: SimpleQueue[Any]) -> None:
    decoder = msgspec.msgpack.Decoder(Start | list[Submit | Cancel])
    stream = link.makefile("rb")
    try:
        while size := int.from_bytes(stream.read(LENGTH_BYTES)):
            inbox.put(decoder.decode(stream.read(size)))
    except msgspec.DecodeError:
        logging.exception("The engine cannot read a command.")
    finally:
        os.killpg(0, signal.SIGKILL)  # This process leads its own group, which includes a compiler if one is running.


def main() -> None:
    if os.getpgrp() != os.getpid():
        sys.exit("The engine must be started in a session of its own.")
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    link = socket.socket(fileno=int(sys.argv[1]))
    inbox: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=listen, args=(link, inbox), daemon=True).start()
    settings = inbox.get()
    try:
        engine, ready = start(settings)
    except StartupError as error:
        link.sendall(frame(Failed(str(error))))
        return
    try:
        link.sendall(frame(ready))
        engine.serve(inbox, lambda report: link.sendall(frame(report)), settings.release_after)
    except ConnectionError:
        return


if __name__ == "__main__":
    main()
