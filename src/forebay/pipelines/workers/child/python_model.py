"""The running of a `TritonPythonModel` from the user's model.py."""

import asyncio
import json
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from types import CoroutineType
from typing import Any

from forebay.pipelines.tensors import ErrorInfo
from forebay.pipelines.workers import wire
from forebay.pipelines.workers.child import backend_utils
from forebay.pipelines.workers.child.backend_utils import ModelConfig
from forebay.pipelines.workers.child.backend_utils.response import fail_unanswered
from forebay.pipelines.workers.child.backend_utils.worker import context
from forebay.pipelines.workers.child.connection import ServerConnection, WorkerError
from forebay.pipelines.workers.child.model_file import import_model_file
from forebay.runtime.errors import Code, ForebayError

_SEQUENCES = (list, tuple)


class PythonModel:
    def __init__(self, file: Path, connection: ServerConnection) -> None:
        context.connection = connection
        context.folder = file.parent
        for name in ("triton_python_backend_utils", "c_python_backend_utils"):
            sys.modules[name] = backend_utils
        module = import_model_file(file)
        self._model_class: Any = getattr(module, "TritonPythonModel", None)
        if not hasattr(self._model_class, "execute"):
            raise WorkerError(f"{file.name} must define a class TritonPythonModel with a method execute.")
        self._model: Any = None
        self._instance_name = ""
        self.checks_health = hasattr(self._model_class, "is_ready")
        self._loop: asyncio.AbstractEventLoop | None = None

    def complete_config(self, config: str) -> str:
        if not hasattr(self._model_class, "auto_complete_config"):
            return config
        completed = self._model_class.auto_complete_config(ModelConfig(json.loads(config)))
        if not isinstance(completed, ModelConfig):
            raise WorkerError("auto_complete_config must return the config that it was given.")
        return json.dumps(completed.as_dict())

    def initialize(self, arguments: dict[str, str]) -> None:
        config = json.loads(arguments["model_config"])
        context.decoupled = backend_utils.using_decoupled_model_transaction_policy(config)
        context.iterative = config.get("sequence_batching", {}).get("iterative_sequence", False)
        self._instance_name = arguments["model_instance_name"]
        self._model = self._model_class()
        if hasattr(self._model, "initialize"):
            self._model.initialize(arguments)

    def execute(self, batch: list[wire.Work], next_phase: Callable[[], None]) -> list[wire.WorkResponse]:
        results = []
        requests = []
        for work in batch:
            try:
                requests.append(backend_utils.InferenceRequest._received(work))
            except ForebayError as error:
                results.append(wire.error_response(work.key, ErrorInfo.of(error)))
        if not requests:
            return results
        senders = [request._own_sender() for request in requests]
        next_phase()
        responses = self._model.execute(list(requests))  # The model may change its list.
        if isinstance(responses, CoroutineType):
            running = asyncio.run_coroutine_threadsafe(responses, self._event_loop())
            if context.decoupled:  # As in Triton, the next execution does not wait for it.
                running.add_done_callback(lambda done: fail_unanswered(senders, done.exception()))
                return results
            responses = running.result()
        next_phase()
        if context.iterative:
            results += _reschedule(requests, responses)
        if responses is None:  # The model answers through the senders, now or later.
            return results
        if context.decoupled:
            raise WorkerError(
                f"Python model '{self._instance_name}' is using the decoupled mode and the execute function must "
                "return None. Answer through response senders.",
                code=Code.INTERNAL,
            )
        if not isinstance(responses, _SEQUENCES) or len(responses) != len(senders):
            raise WorkerError(
                f"execute must return a list with a response for each of {len(senders)} requests.", code=Code.INTERNAL
            )
        for request, sender, response in zip(requests, senders, responses, strict=True):
            left_to_sender = response is None and request._sender_taken
            if not (sender._finished or left_to_sender):
                results.append(sender._close_with(response))
        return results

    def healthy(self) -> bool:
        try:
            return bool(self._model.is_ready())
        except Exception:
            return False

    def finalize(self) -> None:
        if hasattr(self._model, "finalize"):
            self._model.finalize()

    def _event_loop(self) -> asyncio.AbstractEventLoop:
        """Return the loop that an async `execute` runs on. It is started on first use, in a thread of its own."""
        if not self._loop:
            self._loop = asyncio.new_event_loop()
            threading.Thread(target=self._loop.run_forever, daemon=True).start()
        return self._loop


def _reschedule(requests: list[backend_utils.InferenceRequest], responses: Any) -> list[wire.WorkResponse]:
    """Close the requests that the model wants to see again, and return the messages that ask the server for that."""
    if isinstance(responses, list | tuple):
        for request, response in zip(requests, responses, strict=False):
            if request._rescheduled and response is not None:
                raise WorkerError(
                    "Expected a None object in the execute function return list for reschduled request.",
                    code=Code.INTERNAL,
                )
    senders = [request._own_sender() for request in requests if request._rescheduled]
    return [sender._close_to_reschedule() for sender in senders if not sender._finished]
