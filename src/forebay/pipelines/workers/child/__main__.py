"""A worker's main loop. Run as `python -m forebay.pipelines.workers.child FD`, where FD is its socket to the server."""

import os
import socket
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from forebay.pipelines.tensors import ErrorInfo
from forebay.pipelines.workers import wire
from forebay.pipelines.workers.child.connection import ServerConnection, WorkerError
from forebay.runtime import logs
from forebay.runtime.errors import Code


class ModelRuntime(Protocol):
    """A Python, ONNX or PyTorch model."""

    checks_health: bool

    def complete_config(self, config: str) -> str: ...

    def initialize(self, arguments: dict[str, str]) -> None: ...

    def execute(self, batch: list[wire.Work], next_phase: Callable[[], None]) -> list[wire.WorkResponse]:
        """Run a batch, and call `next_phase` just before the model runs and just after."""
        ...

    def healthy(self) -> bool: ...

    def finalize(self) -> None: ...


def open_runtime(message: wire.Open, connection: ServerConnection) -> ModelRuntime:
    """Each runtime is imported only by the workers that use it."""
    if message.runtime == "python":
        from forebay.pipelines.workers.child.python_model import PythonModel

        return PythonModel(Path(message.file), connection)
    if message.runtime == "pytorch":
        from forebay.pipelines.workers.child.torch_model import TorchModel

        return TorchModel(Path(message.file), message.config, message.threads, message.device)
    from forebay.pipelines.workers.child.onnx_model import OnnxModel

    return OnnxModel(
        Path(message.file), message.config, message.threads, message.device, message.default_max_batch_size
    )


def execute(runtime: ModelRuntime, connection: ServerConnection, batch: list[wire.Work]) -> None:
    """Run a batch. An exception fails whichever of its requests have not been answered."""
    marks = [time.monotonic_ns()]
    try:
        responses = runtime.execute(batch, lambda: marks.append(time.monotonic_ns()))
    except Exception as error:
        failure = describe(error)
        responses = [wire.error_response(work.key, failure) for work in batch if work.key in connection.unfinished]
    marks += [time.monotonic_ns()] * (4 - len(marks))  # A phase that was never reached took no time.
    started, prepared, ran, finished = marks
    connection.finish_execution(responses, (prepared - started, ran - prepared, finished - ran))


def describe(error: Exception) -> ErrorInfo:
    """Turn an exception into what the client is told. One from the model's own code is logged too."""
    if isinstance(error, WorkerError):
        return ErrorInfo.of(error)
    logs.log.error("A model failed.", exc_info=error)
    return ErrorInfo(Code.INTERNAL, f"{type(error).__name__}: {error}".encode(errors="replace").decode())


def handle_command(runtime: ModelRuntime, connection: ServerConnection) -> bool:
    """Carry out the server's next command, and return False if it was the last. Its tensors are freed on return."""
    command = connection.next_command()
    match command:
        case wire.Execute():
            with connection.executing:
                execute(runtime, connection, command.batch)
        case wire.Initialize(arguments):
            runtime.initialize(arguments)
            logs.expect_requests()
            connection.send(wire.HealthReport(True))
        case wire.HealthCheck():
            connection.send(wire.HealthReport(runtime.healthy()))
        case _:
            runtime.finalize()
            return False
    return True


def main() -> None:
    if os.getpgrp() != os.getpid():
        sys.exit("A worker must be started in a session of its own.")
    sock = socket.socket(fileno=int(sys.argv.pop()))  # The argument is removed, because a model may parse sys.argv.
    sock.set_inheritable(False)
    logs.follow_parent()
    connection = ServerConnection(sock)
    try:
        message = connection.next_command()
        assert isinstance(message, wire.Open)
        runtime = open_runtime(message, connection)
        config = runtime.complete_config(message.config) if message.complete_config else message.config
        connection.send(wire.Opened(config, runtime.checks_health))
        while handle_command(runtime, connection):
            pass
    except Exception as error:
        remedy = "" if isinstance(error, WorkerError) else " (Correct the model. The log has the traceback.)"
        connection.send(wire.LoadFailed(describe(error).message + remedy))
    finally:
        os._exit(0)  # The model's threads would keep the process alive.


if __name__ == "__main__":
    main()
