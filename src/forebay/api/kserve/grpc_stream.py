"""One call of ModelStreamInfer: many requests, to any models, whose responses share the way back."""

import asyncio
import traceback
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from forebay.api.kserve.control import Control
from forebay.api.kserve.grpc_messages import Address, InferMessage, read_address, write_response, write_stream_error
from forebay.api.kserve.inference import Inference
from forebay.api.transport.grpc.calls import GrpcCall
from forebay.api.transport.grpc.reader import HEAD_BYTES
from forebay.api.transport.request_tracker import STOPPING
from forebay.memory.accounts import Account, Charge
from forebay.memory.limits import RAISE_REQUEST_SIZE
from forebay.pipelines.model import RepositoryModel
from forebay.pipelines.request import InferRequest, InferResponse
from forebay.pipelines.scheduling.queue import RequestQueue
from forebay.pipelines.tensors import ErrorInfo, charged_size
from forebay.runtime.errors import Code, ForebayError
from forebay.serving.client import CLIENT

EMPTY_FINAL_PARAMETER = "triton_enable_empty_final_response"


class Backlog:
    """A stream's unsent answers. Its queued requests are paused before those fill a model's memory for everyone."""

    def __init__(self) -> None:
        self._queues: dict[InferRequest, RequestQueue] = {}
        self._size = 0
        self._paused = False

    def add(self, request: InferRequest, queue: RequestQueue) -> None:
        self._queues[request] = queue
        request.on_finish.append(self._queues.pop)
        queue.set_paused(request, self._paused)

    @contextmanager
    def holding(self, response: InferResponse, model: RepositoryModel) -> Iterator[None]:
        """Count a response while it waits to be sent."""
        size = charged_size(response.outputs)
        max_size = max(0, model.tensor_account.limit) // 8
        if self._size > max_size:  # This response is left out, since one alone, however large, shows no slow reader.
            self._set_paused(True)
        self._size += size
        try:
            yield
        finally:
            self._size -= size
            if self._size <= max_size // 2:
                self._set_paused(False)

    def _set_paused(self, paused: bool) -> None:
        if paused != self._paused:
            self._paused = paused
            for request, queue in self._queues.items():
                queue.set_paused(request, paused)


class InferStream:
    """An error is one more response, unless the client has asked by `triton_grpc_error` that it fail the call."""

    def __init__(self, call: GrpcCall, control: Control, account: Account) -> None:
        self._call = call
        self._control = control
        self._account = account
        """A message is charged here while it is read, since its model is not yet known."""
        self._errors_fail_call = call.metadata.get("triton_grpc_error") == "true"
        self._writing = asyncio.Lock()
        self._backlog = Backlog()
        self._unanswered: defaultdict[str, dict[InferRequest, asyncio.Task[None]]] = defaultdict(dict)
        """Each model's requests in the order in which they came, with the tasks that answer them."""

    async def serve(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                while await self._read_request(tasks):
                    pass
        except* ForebayError as errors:
            raise errors.exceptions[0] from None

    async def _read_request(self, tasks: asyncio.TaskGroup) -> bool:
        """Submit the next request and start a task to answer it. Return False if the client has sent its last."""
        if not await self._call.reader.next_message(may_be_idle=True):
            return False
        message: InferMessage | None = None
        try:
            message = await self._read_message()
            if self._call.tracker.stopping:
                raise ForebayError(STOPPING, code=Code.UNAVAILABLE)
            with message.new_inference(self._control) as inference:
                message.fill(inference)
                send_empty_final = bool(inference.parameters.pop(EMPTY_FINAL_PARAMETER, False))
                if inference.shared:
                    await inference.read_shared_inputs()
                unanswered = self._unanswered[inference.model.name]
                request = inference.submit(can_stream=True, follows=next(reversed(unanswered), None))
        except ForebayError as error:
            address = message.address if message else read_address(self._call.reader.head)
            message = None  # Its bytes are not charged while the error waits to be sent.
            if error.code is Code.UNAVAILABLE:
                self._break_sequence(address, error)
            await self._send_error(error, address.id, final=True)
            return True
        self._backlog.add(request, inference.model.queue)
        task = tasks.create_task(self._answer(inference, request, send_empty_final))
        unanswered[request] = task
        self._call.tracker.track(task)
        task.add_done_callback(lambda _: request.cancel())
        task.add_done_callback(lambda _: unanswered.pop(request))
        return True

    def _break_sequence(self, address: Address, error: ForebayError) -> None:
        """End the sequence of a request that the server had no room for. The client may have sent the next already."""
        if address.sequence_id:
            with suppress(ForebayError):  # The model is not loaded.
                model = self._control.find(address.model, address.version)
                model.break_sequence(address.sequence_id, CLIENT.get().key, ErrorInfo.of(error))

    async def _read_message(self) -> InferMessage:
        """The message is charged to its model before anything else runs, so its own charge can end here."""
        with Charge(self._account) as charge:
            max_bytes = self._control.registry.limits.tensor_body
            data = await self._call.reader.read(max_bytes, charge, RAISE_REQUEST_SIZE)
            try:
                return InferMessage(data, charge)
            except ForebayError:
                self._call.reader.head = bytes(data[:HEAD_BYTES])
                raise

    async def _answer(self, inference: Inference, request: InferRequest, send_empty_final: bool) -> None:
        decoupled = inference.model.decoupled
        final = False
        with suppress(asyncio.CancelledError):  # Its traceback would keep tensors alive.
            while not final:
                response = await request.next_response()
                final = response.final
                with self._backlog.holding(response, inference.model):
                    if not decoupled:
                        await self._wait_for_earlier(inference.model.name, request)
                    has_content = response.outputs or response.error or response.parameters
                    only_closes_stream = decoupled and final and not has_content
                    if send_empty_final or not only_closes_stream:
                        await self._send_response(inference, response)

    async def _wait_for_earlier(self, model_name: str, request: InferRequest) -> None:
        """Keep a model's answers in order. A queued request is overtaken, as it may wait for this answer's memory."""
        while True:  # More may have started during a wait.
            previous = None
            for earlier, task in self._unanswered[model_name].items():
                if earlier is request:
                    break
                if earlier.started_ns:
                    previous = task
            if not previous:
                return
            await asyncio.wait([previous])

    async def _send_response(self, inference: Inference, response: InferResponse) -> None:
        try:
            if inference.shared:
                await inference.write_shared_outputs(response)
            reply = write_response(inference, response, streamed=True)
        except ForebayError as error:
            await self._send_error(error, inference.id, response.final)
        else:
            with inference.charge_reply(reply):
                await self._write(reply)

    async def _send_error(self, error: ForebayError, id: str, final: bool) -> None:
        traceback.clear_frames(error.__traceback__)  # The frames hold tensors, and sending may take long.
        if self._errors_fail_call:
            raise error
        await self._write(write_stream_error(error, id, final))

    async def _write(self, data: bytes) -> None:
        async with self._writing:
            await self._call.send(data)
