"""The engine's process: `python -m forebay.engine FD`, where FD is its end of a socket pair.

The process lives exactly as long as that socket is open, so it cannot outlast its parent, however that exits.
"""

import gc
import math
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import msgspec
from llguidance import LLTokenizer

from forebay.backends.choice import choose, open_model
from forebay.backends.loading import Loader, ModelFiles
from forebay.backends.protocol import Backend
from forebay.engine.cache import policies
from forebay.engine.cache.disk.identity import model_identity
from forebay.engine.cache.disk.store import PageStore
from forebay.engine.grammar import index_vocabulary
from forebay.engine.loop import Engine, kv_layout
from forebay.engine.messages import (
    Command,
    LoadWeights,
    Measured,
    Ready,
    Start,
    StartFailed,
    decoder,
)
from forebay.engine.profiler import Profiler
from forebay.memory import heap
from forebay.runtime import logs, progress
from forebay.runtime.errors import StartupError
from forebay.runtime.framing import frame, read_frames


def run(inbox: SimpleQueue[Any], send: Callable[[object], None]) -> None:
    """Load the model, in the two stages that the server asks for, and then serve its commands."""
    settings: Start = inbox.get()
    config = settings.config
    draft_files = open_model(Path(settings.draft_folder), config.max_model_len) if settings.draft_folder else None
    files = open_model(Path(settings.folder), config.max_model_len, max_view_tokens=config.max_view_tokens)
    loader, resident_bytes = open_loader(settings, files, draft_files, send)
    send(Measured(loader.footprint, resident_bytes()))
    # Indexing the vocabulary holds the interpreter's lock, so it would pause streams if it waited for a request.
    with ThreadPoolExecutor(1) as indexer:
        vocabulary = indexer.submit(index_vocabulary, inbox.get().vocabulary)
        backend, draft, footprint, resident = loader.load()
    engine = build_engine(settings, files, backend, draft, vocabulary.result())
    step_seconds = engine.warm_up(settings.first_step)
    engine.profiler = Profiler(settings.trace)
    send(Ready(footprint, resident_bytes() - resident, step_seconds))
    gc.freeze()  # With PyTorch imported, a full collection would pause every stream for a tenth of a second.
    logs.expect_requests()
    engine.serve(inbox, send, math.inf if footprint.gpu else config.options.release_after)


def open_loader(
    settings: Start, files: ModelFiles, draft_files: ModelFiles | None, send: Callable[[object], None]
) -> tuple[Loader, Callable[[], int]]:
    """Return the loader, and a function that measures the memory of the engine's processes."""
    if settings.config.options.tensor_parallel_size == 1:
        return choose(files, draft_files, settings.config), heap.resident
    from forebay.engine.ranks.leader import ShardedLoader  # This imports asyncio, which would enlarge every engine.

    loader = ShardedLoader(settings, files, draft_files, send)
    return loader, loader.resident


def build_engine(
    settings: Start,
    files: ModelFiles,
    backend: Backend,
    draft: Backend | None,
    vocabulary: LLTokenizer | None,
    clock: Callable[[], float] = time.monotonic,
) -> Engine:
    store = None
    if settings.disk_cache:
        identity = model_identity(Path(settings.folder), files, backend)
        store = PageStore(Path(settings.disk_cache.folder), settings.disk_cache.max_bytes, identity, backend.page_bytes)
    return Engine(
        backend,
        # This is enough to warm up. The server then sends the real size.
        pages=kv_layout(backend).peak_pages(1),
        max_running=settings.config.sequences,
        policy=policies.max_utilization if settings.evict else policies.guaranteed_no_evict,
        lockstep=settings.lockstep,
        lookup=settings.lookup,
        draft=draft,
        vocabulary=vocabulary,
        store=store,
        clock=clock,
    )


def listen(connection: socket.socket, inbox: SimpleQueue[Any]) -> None:
    messages = decoder(Start | LoadWeights | list[Command])
    try:
        for message in read_frames(connection):
            inbox.put(messages.decode(message))
            del message  # It may hold an image's pixels, and the next message may be long in coming.
    except msgspec.DecodeError:
        logs.log.exception("The engine cannot read a command.")
    finally:
        os.killpg(0, signal.SIGKILL)  # This process leads its own group, which includes a compiler if one is running.


def main() -> None:
    if os.getpgrp() != os.getpid():
        sys.exit("The engine must be started in a session of its own.")
    heap.keep_compact()
    logs.follow_parent()
    if not progress.on_terminal():
        os.environ.setdefault("TQDM_DISABLE", "1")  # The compiler's process would draw its bar in the log.
    connection = socket.socket(fileno=int(sys.argv[1]))
    inbox: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=listen, args=(connection, inbox), daemon=True).start()
    with suppress(ConnectionError):
        try:
            run(inbox, lambda message: connection.sendall(frame(message)))
        except StartupError as error:
            connection.sendall(frame(StartFailed(str(error))))


if __name__ == "__main__":
    main()
