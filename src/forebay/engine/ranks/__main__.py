"""A follower's process: `python -m forebay.engine.ranks FD`, where FD is its end of a socket pair to rank 0.

It starts with the same messages as the engine. Linux kills it when rank 0 exits, even if it is stopped or stuck.
"""

import gc
import os
import socket
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from forebay.backends.choice import choose, open_model
from forebay.engine.messages import LoadWeights, Measured, Ready, Start, StartFailed, decoder
from forebay.engine.ranks.calls import Call
from forebay.engine.ranks.follower import follow
from forebay.memory import heap
from forebay.runtime import logs
from forebay.runtime.errors import StartupError
from forebay.runtime.framing import frame, read_frames


def run(messages: Iterator[Any], send: Callable[[object], None]) -> None:
    settings: Start = next(messages)
    config = settings.config
    draft_files = open_model(Path(settings.draft_folder), config.max_model_len) if settings.draft_folder else None
    files = open_model(Path(settings.folder), config.max_model_len, max_view_tokens=config.max_view_tokens)
    loader = choose(files, draft_files, config)
    send(Measured(loader.footprint, heap.resident()))
    next(messages)  # Rank 0 sends `LoadWeights` once the server's plan has shown that the model fits.
    backend, draft, footprint, _ = loader.load()
    heap.trim()
    send(Ready(footprint, heap.resident(), step_seconds=0))
    gc.freeze()
    logs.expect_requests()
    follow([backend, draft] if draft else [backend], messages, send)


def main() -> None:
    heap.keep_compact()
    logs.follow_parent()
    connection = socket.socket(fileno=int(sys.argv[1]))
    messages = map(decoder(Start | LoadWeights | Call).decode, read_frames(connection))
    try:
        run(messages, lambda message: connection.sendall(frame(message)))
    except StartupError as error:
        connection.sendall(frame(StartFailed(str(error))))
    except Exception:
        logs.log.exception("A rank has failed.")
    finally:
        os._exit(1)  # An orderly exit could wait for a collective that will never finish.


if __name__ == "__main__":
    main()
