"""The HTTP routes that run a model: infer, generate and generate_stream."""

from collections import Counter
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import contextmanager

from starlette.requests import Request
from starlette.types import Send

from forebay.api.kserve.control import Control
from forebay.api.kserve.http_answers import generate_answer, send_infer_answer
from forebay.api.kserve.http_requests import JSON_LENGTH_HEADER, read_generate, read_infer, receive_body
from forebay.api.kserve.inference import Inference
from forebay.api.transport.http.connections import OVERFLOW_SLOTS
from forebay.api.transport.http.responses import json_parts, send_events, send_json
from forebay.pipelines.request import InferRequest, InferResponse
from forebay.runtime.errors import Code, ForebayError, InvalidRequest
from forebay.runtime.spans import record_error


class InferenceHandlers:
    """If a client leaves, its connection cancels the handler, and that cancels the model's request."""

    def __init__(self, control: Control, timeout: float) -> None:
        self._control = control
        self._timeout = timeout
        self._open_requests: Counter[str] = Counter()

    async def infer(self, request: Request, send: Send) -> None:
        with self._begin(request) as inference:
            json_length = request.headers.get(JSON_LENGTH_HEADER)
            binary_outputs = await read_infer(inference, await self._body(request, inference), json_length)
            with inference.submit(can_stream=False) as submitted:
                response = await submitted.next_response()
            accepted_encodings = request.headers.get("accept-encoding", "")
            await send_infer_answer(send, inference, response, binary_outputs, accepted_encodings)

    async def generate(self, request: Request, send: Send) -> None:
        with self._begin(request) as inference:
            await read_generate(inference, await self._body(request, inference))
            with inference.submit(can_stream=True) as submitted:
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

        with self._begin(request) as inference:
            await read_generate(inference, await self._body(request, inference))
            with inference.submit(can_stream=True) as submitted:
                responses = _responses(submitted)
                first = await anext(responses, None)
                await send_events(send, events())

    @contextmanager
    def _begin(self, request: Request) -> Iterator[Inference]:
        """Each request holds a connection, and one model gets at most seven eighths of those that the others leave."""
        name = request.path_params["name"]
        with Inference(self._control, name, request.path_params.get("version", "")) as inference:
            own = self._open_requests[name]
            others = self._open_requests.total() - own
            connections = self._control.registry.limits.connections  # The listener lowers this after routes are bound.
            if own >= (connections - OVERFLOW_SLOTS - others) * 7 // 8:
                raise ForebayError(
                    f"Exceeds maximum queue size, with {own} HTTP requests open. Retry shortly.", code=Code.UNAVAILABLE
                )
            self._open_requests[name] += 1
            try:
                yield inference
            finally:
                self._open_requests[name] -= 1

    async def _body(self, request: Request, inference: Inference) -> bytearray:
        return await receive_body(request, inference.charge, self._control.registry.limits.tensor_body, self._timeout)


async def _responses(request: InferRequest) -> AsyncIterator[InferResponse]:
    """Yield the responses that have outputs, which leaves out the empty one that closes a stream."""
    final = False
    while not final:
        response = (await request.next_response()).check()
        final = response.final
        if response.outputs:
            yield response
