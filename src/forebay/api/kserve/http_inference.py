"""The HTTP routes that run a model: infer, generate and generate_stream."""

from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Iterable
from typing import NamedTuple

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import Scope, Send

from forebay.api.kserve.control import Control
from forebay.api.kserve.http_answers import choose_encoding, generate_answer, send_infer_answer
from forebay.api.kserve.http_requests import JSON_LENGTH_HEADER, InferReader, read_generate, receive_body
from forebay.api.kserve.inference import Inference
from forebay.api.transport.http.connections import OVERFLOW_SLOTS
from forebay.api.transport.http.heads import once_per_head
from forebay.api.transport.http.responses import json_parts, send_events, send_json
from forebay.pipelines.request import InferRequest, InferResponse
from forebay.runtime.errors import Code, ForebayError, InvalidRequest
from forebay.runtime.spans import record_error


class _InferHeaders(NamedTuple):
    reader: InferReader
    answer_encoding: str | None


def _read_infer_headers(scope: Scope) -> _InferHeaders:
    headers = Headers(scope=scope)
    reader = InferReader(headers.get(JSON_LENGTH_HEADER))
    return _InferHeaders(reader, choose_encoding(headers.get("accept-encoding", "")))


class _OpenRequests:
    """Counts one model's HTTP requests, for as long as each is inside a `with` block.

    Each request holds a connection, and one model gets at most seven eighths of those that the others leave.
    """

    def __init__(self, handlers: "InferenceHandlers") -> None:
        self._handlers = handlers
        self._count = 0

    def __enter__(self) -> None:
        if self._count >= self._share():
            raise self._refusal()
        self._count += 1
        self._handlers.open_requests += 1

    def __exit__(self, *_: object) -> None:
        self._count -= 1
        self._handlers.open_requests -= 1

    def check_start(self) -> None:
        """New sequences get half of the share. They may wait for open ones, which need connections in order to end."""
        if self._count > max(1, self._share() // 2):
            raise self._refusal()

    def _share(self) -> int:
        handlers = self._handlers
        others = handlers.open_requests - self._count
        connections = handlers.registry.limits.connections  # The listener lowers this after routes are bound.
        return (connections - OVERFLOW_SLOTS - others) * 7 // 8

    def _refusal(self) -> ForebayError:
        return ForebayError(
            f"Exceeds maximum queue size, with {self._count} HTTP requests open. Retry shortly.", code=Code.UNAVAILABLE
        )


class InferenceHandlers:
    """If a client leaves, its connection cancels the handler, and that cancels the model's request."""

    def __init__(self, control: Control, timeout: float) -> None:
        self._control = control
        self._timeout = timeout
        self.registry = control.registry
        self.open_requests = 0
        self._open_by_model: defaultdict[str, _OpenRequests] = defaultdict(lambda: _OpenRequests(self))

    async def infer(self, request: Request, send: Send) -> None:
        with self._begin(request) as inference, self._open_by_model[inference.model.name]:
            reader, answer_encoding = once_per_head(request.scope, _read_infer_headers)
            binary_outputs = await reader.read(inference, await self._body(request, inference))
            if inference.shared:
                await inference.read_shared_inputs()
            with self._submit(inference, can_stream=False) as submitted:
                response = await submitted.next_response()
            if inference.shared:
                await inference.write_shared_outputs(response)
            await send_infer_answer(send, inference, response, binary_outputs, answer_encoding)

    async def generate(self, request: Request, send: Send) -> None:
        with self._begin(request) as inference, self._open_by_model[inference.model.name]:
            await read_generate(inference, await self._body(request, inference))
            with self._submit(inference, can_stream=True) as submitted:
                responses = _responses(submitted)
                only = await anext(responses, InferResponse())
                if await anext(responses, None):
                    raise InvalidRequest(
                        "The model gave more than one response, and generate takes one. Use generate_stream."
                    )
            await send_json(send, generate_answer(inference, only))

    async def generate_stream(self, request: Request, send: Send) -> None:
        """The status waits for the first response, so that a refusal or a timeout gets its own."""

        async def events() -> AsyncIterator[Iterable[bytes]]:
            try:
                if first:
                    yield json_parts(generate_answer(inference, first))
                async for response in responses:
                    yield json_parts(generate_answer(inference, response))
            except ForebayError as error:
                record_error(error.code, str(error))
                yield json_parts({"error": str(error)})

        with self._begin(request) as inference, self._open_by_model[inference.model.name]:
            await read_generate(inference, await self._body(request, inference))
            with self._submit(inference, can_stream=True) as submitted:
                responses = _responses(submitted)
                first = await anext(responses, None)
                await send_events(send, events())

    def _begin(self, request: Request) -> Inference:
        parameters = request.scope["path_params"]
        return Inference(self._control, parameters["name"], parameters.get("version", ""))

    def _submit(self, inference: Inference, can_stream: bool) -> InferRequest:
        if inference.parameters.get("sequence_start"):
            self._open_by_model[inference.model.name].check_start()
        return inference.submit(can_stream)

    def _body(self, request: Request, inference: Inference) -> Awaitable[bytearray]:
        return receive_body(request, inference.charge, self.registry.limits.tensor_body, self._timeout)


async def _responses(request: InferRequest) -> AsyncIterator[InferResponse]:
    """Yield the responses that have outputs, which leaves out the empty one that closes a stream."""
    final = False
    while not final:
        response = (await request.next_response()).check()
        final = response.final
        if response.outputs:
            yield response
