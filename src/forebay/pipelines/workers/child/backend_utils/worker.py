"""The state of the worker, which Triton's functions take no argument for."""

import os
from pathlib import Path
from typing import ClassVar, NoReturn

from forebay.pipelines.workers import wire
from forebay.pipelines.workers.child.backend_utils.errors import TritonModelException
from forebay.pipelines.workers.child.connection import ServerConnection, WorkState


class WorkerContext:
    """The worker's state. It is global because Triton's functions take none, and is set before the model loads."""

    connection: ServerConnection
    folder: Path
    decoupled: bool = False
    iterative: bool = False


class _ForkedConnection:
    """Stands in for the connection in a forked process. Two readers of one socket would take each other's answers."""

    unfinished: ClassVar[dict[int, WorkState]] = {}

    def __getattr__(self, _: str) -> NoReturn:
        raise TritonModelException("A process that the model has forked cannot reach the server. Use a thread.")


context = WorkerContext()
os.register_at_fork(after_in_child=lambda: setattr(context, "connection", _ForkedConnection()))


def new_key() -> int:
    return next(context.connection.call_keys)


def ask(query: wire.Query) -> float:
    """Ask the server, and return its answer or raise its refusal."""
    answer = context.connection.call(query)()
    if answer.error:
        raise TritonModelException(answer.error.message)
    return float(answer.parameters["value"])


def get_model_dir() -> str:
    """Return the version's folder, as Triton does."""
    return str(context.folder)
