"""The requests that a Python model is given, and those that it makes to call other models."""

import asyncio
import json
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Self

from forebay.pipelines.workers import wire
from forebay.pipelines.workers.child.backend_utils.errors import (
    TritonModelException,
    triton_error,
)
from forebay.pipelines.workers.child.backend_utils.response import (
    InferenceResponse,
    InferenceResponseSender,
    read_parameters,
)
from forebay.pipelines.workers.child.backend_utils.tensor import PreferredMemory, Tensor, packed, read_tensors, unpacked
from forebay.pipelines.workers.child.backend_utils.text import read_name, read_text
from forebay.pipelines.workers.child.backend_utils.worker import context, new_key

TRITONSERVER_REQUEST_FLAG_SEQUENCE_START = 1
TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = 2
TRITONSERVER_REQUEST_RELEASE_ALL = 1
TRITONSERVER_REQUEST_RELEASE_RESCHEDULE = 2
_FLAGS = {
    "sequence_start": TRITONSERVER_REQUEST_FLAG_SEQUENCE_START,
    "sequence_end": TRITONSERVER_REQUEST_FLAG_SEQUENCE_END,
}
_RESERVED_PARAMETERS = {"priority", "timeout", "sequence_id", *_FLAGS}
"""These travel among a request's parameters, but Triton does not show them there."""


class ResponseIterator:
    """The responses to a call."""

    def __init__(self, call: wire.ModelCall) -> None:
        self._key = call.work.key
        self._next_message = context.connection.call(call)
        self._first: wire.WorkResponse | None = None
        self._finished = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> InferenceResponse:
        if self._finished:
            raise StopIteration
        message = self._first or self._next_message()
        self._first = None
        self._finished = message.final
        error = triton_error(message.error) if message.error else None
        return InferenceResponse(unpacked(message.outputs), error, message.parameters)

    def cancel(self) -> None:
        context.connection.send(wire.CancelWork(self._key))

    def _wait_for_first(self) -> Self:
        self._first = self._next_message()
        return self


@dataclass(frozen=True)
class InferenceTrace:
    """A request's place in a trace. A call that is given it becomes a child of that request's span."""

    _key: int | None = None
    _context: str = ""

    def get_context(self) -> str | None:
        """Return the W3C headers of the request's span as JSON, or None if it is not traced."""
        return self._context or None


class InferenceRequest:
    """A request that a model is given, or one that it makes to call another model."""

    _model = ""
    _version = -1
    _sender_taken = False
    _rescheduled = False

    def __init__(
        self,
        request_id: str = "",
        correlation_id: int | str = 0,
        inputs: Iterable[Tensor] = (),
        requested_output_names: Iterable[str] = (),
        model_name: str = "",
        model_version: int = -1,
        flags: int = 0,
        timeout: int = 0,
        preferred_memory: PreferredMemory | None = None,
        trace: InferenceTrace | None = None,
        parameters: dict[str, Any] | str | None = None,
    ) -> None:
        self._model = read_name(model_name)
        self._version = int(model_version)
        self._id = read_text(request_id)
        self._requested_outputs = list(map(read_name, requested_output_names))
        self._inputs = read_tensors(inputs)
        self._parameters = dict(read_parameters(parameters))
        self._sender: InferenceResponseSender | None = None
        self._trace = (trace._key, trace._context) if trace else (None, "")
        if timeout:
            self._parameters["timeout"] = int(timeout)
        if correlation_id != 0:
            is_number = isinstance(correlation_id, Integral)
            self._parameters["sequence_id"] = int(correlation_id) if is_number else read_name(correlation_id)
        if flags != 0:
            self.set_flags(flags)

    @classmethod
    def _received(cls, work: wire.Work) -> Self:
        """The server has checked all of this, so it skips the constructor, which checks what a model gives."""
        request = cls.__new__(cls)
        request._id = work.id
        request._requested_outputs = work.requested_outputs
        request._inputs = unpacked(work.inputs)
        request._parameters = work.parameters
        request._trace = (work.key, work.trace_context)
        request._sender = InferenceResponseSender(work)
        return request

    def inputs(self) -> list[Tensor]:
        return self._inputs

    def request_id(self) -> str:
        return self._id

    def requested_output_names(self) -> set[str]:
        return set(self._requested_outputs)

    def parameters(self) -> str:
        return json.dumps({key: value for key, value in self._parameters.items() if key not in _RESERVED_PARAMETERS})

    def timeout(self) -> int:
        return int(self._parameters.get("timeout", 0))

    def correlation_id(self) -> int | str:
        given = self._parameters.get("sequence_id", 0)
        return given if isinstance(given, str) else int(given)

    def flags(self) -> int:
        return sum(flag for name, flag in _FLAGS.items() if self._parameters.get(name))

    def set_flags(self, flags: int) -> None:
        self._parameters |= {name: bool(flags & flag) for name, flag in _FLAGS.items()}

    def set_release_flags(self, flags: int) -> None:
        """With TRITONSERVER_REQUEST_RELEASE_RESCHEDULE, the request comes again in a later execution."""
        self._rescheduled = flags == TRITONSERVER_REQUEST_RELEASE_RESCHEDULE
        if self._rescheduled and not context.iterative:
            raise TritonModelException(
                "Request is released with TRITONSERVER_REQUEST_RELEASE_RESCHEDULE, while the model is not configured "
                "to handle such a release flag. Set sequence_batching { iterative_sequence: true }."
            )

    def trace(self) -> InferenceTrace:
        return InferenceTrace(*self._trace)

    def get_response_sender(self) -> InferenceResponseSender:
        self._sender_taken = True
        return self._own_sender()

    def is_cancelled(self) -> bool:
        return self._own_sender().is_cancelled()

    def exec(self, decoupled: bool = False) -> InferenceResponse | Iterator[InferenceResponse]:
        responses = self._start(decoupled)
        return responses if decoupled else next(responses)

    def async_exec(self, decoupled: bool = False) -> "asyncio.Future[InferenceResponse | Iterator[InferenceResponse]]":
        """The future waits for the first response, so that a model that then iterates does not block its loop."""
        responses = self._start(decoupled)
        wait = responses._wait_for_first if decoupled else responses.__next__
        return asyncio.get_running_loop().run_in_executor(None, wait)

    def _own_sender(self) -> InferenceResponseSender:
        if not self._sender:
            raise TritonModelException("Only a request that the model was given has a response sender.")
        return self._sender

    def _start(self, decoupled: bool) -> ResponseIterator:
        key = new_key()
        work = wire.Work(key, self._id, packed(self._inputs), self._requested_outputs, self._parameters)
        blocking = not context.decoupled or threading.current_thread() is threading.main_thread()
        call = wire.ModelCall(self._model, self._version, work, bool(decoupled), blocking, self.trace()._key)
        return ResponseIterator(call)


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | None:
    return next((tensor for tensor in inference_request._inputs if tensor._name == name), None)
