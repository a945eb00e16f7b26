"""A Python model's responses, and the sender that takes them to the server."""

import json
import threading
from collections.abc import Iterable
from typing import Any

import msgspec

from forebay.pipelines import tensors
from forebay.pipelines.workers import wire
from forebay.pipelines.workers.child.backend_utils.errors import TritonError, TritonModelException, error_info
from forebay.pipelines.workers.child.backend_utils.tensor import Tensor, read_tensors
from forebay.pipelines.workers.child.backend_utils.worker import context
from forebay.pipelines.workers.child.connection import WorkState
from forebay.runtime import logs
from forebay.runtime.errors import Code

TRITONSERVER_RESPONSE_COMPLETE_FINAL = 1


def read_parameters(given: dict[str, Any] | str | None) -> tensors.Parameters:
    if given is None or given == "":
        return {}
    parameters: tensors.Parameters = json.loads(given) if isinstance(given, str) else given
    if not isinstance(parameters, dict):
        raise TritonModelException(f"Expect parameters to be a dict, got {type(parameters)}")
    for key, value in parameters.items():
        if not isinstance(key, str):
            raise TritonModelException(f"Expect parameters keys to have type str, found type {type(key)}")
        if type(value) not in (bool, int, float, str):
            raise TritonModelException(f"Expect parameters values to have type bool/int/str, found type {type(value)}")
    msgspec.msgpack.encode(parameters)  # A value that could not be sent fails here, where the model can see it.
    return parameters


class InferenceResponse:
    def __init__(
        self,
        output_tensors: Iterable[Tensor] = (),
        error: TritonError | None = None,
        parameters: dict[str, Any] | str | None = None,
    ) -> None:
        self._tensors = read_tensors(output_tensors)
        self._parameters = read_parameters(parameters) if parameters else {}
        self._error = error if error is None or isinstance(error, TritonError) else TritonError(error)

    def output_tensors(self) -> list[Tensor]:
        return self._tensors

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error

    def parameters(self) -> str:
        return json.dumps(self._parameters)


class InferenceResponseSender:
    def __init__(self, work: wire.Work) -> None:
        self._key = work.key
        self._requested_outputs = work.requested_outputs
        self._closed = False
        """Whether the model has given the final flag."""
        self._finished = False
        """Whether the server has had the last response. Unless the model is decoupled, that is the first."""
        self._state = context.connection.unfinished.get(work.key) or WorkState(1)

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        """Send a response. This waits while the request's reader is behind."""
        closes = flags == TRITONSERVER_RESPONSE_COMPLETE_FINAL
        refusal = self._refusal(response, flags)
        if refusal:
            raise TritonModelException(f"Unable to send response. {refusal}")
        if self._finished:
            self._closed = True
            return
        final = closes or not context.decoupled
        message = self._message(InferenceResponse() if response is None else response, final)
        self._closed = closes
        self._finished = final
        context.connection.send_response(message, self._state)

    def is_cancelled(self) -> bool:
        context.connection.poll()
        return self._state.cancelled

    def _refusal(self, response: InferenceResponse | None, flags: int) -> str | None:
        """Return why a send is wrong, in the words that models and clients know from Triton."""
        if flags not in (0, TRITONSERVER_RESPONSE_COMPLETE_FINAL):
            return "Unsupported flag provided."
        if response is None and not flags:
            return "Give a response, the final flag, or both."
        if not context.decoupled and response is not None and self._finished:
            return "Non-decoupled model cannot send more than one response."
        if not context.decoupled and response is None and not self._finished:
            return "Non-decoupled model cannot send complete final before sending a response."
        return "Response sender has been closed." if self._closed else None

    def _close_to_reschedule(self) -> wire.WorkResponse:
        self._closed = True
        self._finished = True
        return wire.WorkResponse(self._key, {}, {wire.RESCHEDULE: True})

    def _close_with(self, response: object) -> wire.WorkResponse:
        """Return the message for a response that `execute` has returned."""
        message = self._message(response, final=True)
        self._closed = True
        self._finished = True
        return message

    def _message(self, response: object, final: bool) -> wire.WorkResponse:
        if not isinstance(response, InferenceResponse):
            raise TritonModelException(f"A response must be an InferenceResponse, not a {type(response).__name__}.")
        if response._error:
            error = error_info(response._error)
            return wire.WorkResponse(self._key, {}, {}, error, final)
        outputs = {}
        for tensor in response._tensors:
            if tensor._name in self._requested_outputs:
                outputs[tensor._name] = tensors.from_array(tensor._array)
        return wire.WorkResponse(self._key, outputs, response._parameters, None, final)

    def __del__(self) -> None:
        """Fail a request that the model has dropped. A thread does it, since a collection may run under any lock."""
        if self._key in context.connection.unfinished and not self._finished:
            error = tensors.ErrorInfo(Code.INTERNAL, "The model dropped the request without a final response.")
            threading.Thread(target=context.connection.abandon, args=(wire.error_response(self._key, error),)).start()


def fail_unanswered(senders: list[InferenceResponseSender], error: BaseException | None) -> None:
    if error:
        logs.log.error("A model failed.", exc_info=error)
        failure = InferenceResponse(error=TritonError(f"{type(error).__name__}: {error}"))
        for sender in senders:
            if not sender._finished:
                sender.send(failure, TRITONSERVER_RESPONSE_COMPLETE_FINAL)


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    return next((tensor for tensor in inference_response._tensors if tensor._name == name), None)
