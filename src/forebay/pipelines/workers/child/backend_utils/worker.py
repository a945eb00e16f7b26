"""The state of the worker, which Triton's functions take no argument for."""

from pathlib import Path

from forebay.pipelines.workers.child.connection import ServerConnection


class WorkerContext:
    """The worker's state. It is global because Triton's functions take none, and is set before the model loads."""

    connection: ServerConnection
    folder: Path
    decoupled: bool = False
    iterative: bool = False


context = WorkerContext()


def get_model_dir() -> str:
    """Return the version's folder, as Triton does."""
    return str(context.folder)
