"""The state of the worker, which Triton's functions take no argument for."""

from pathlib import Path

from forebay.pipelines.workers import wire
from forebay.pipelines.workers.child.backend_utils.errors import TritonModelException
from forebay.pipelines.workers.child.connection import ServerConnection


class WorkerContext:
    """The worker's state. It is global because Triton's functions take none, and is set before the model loads."""

    connection: ServerConnection
    folder: Path
    decoupled: bool = False
    iterative: bool = False


context = WorkerContext()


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
