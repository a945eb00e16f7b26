"""The gRPC service, inference.GRPCInferenceService."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from tritonclient.grpc import service_pb2 as pb

from forebay.api.kserve.control import Control
from forebay.api.kserve.grpc_extensions import EXTENSION_CALLS
from forebay.api.kserve.grpc_messages import InferMessage, parse, read_parameters, split_fields, write_response
from forebay.api.kserve.grpc_stream import InferStream
from forebay.api.transport.access import AccessLevel
from forebay.api.transport.grpc.calls import GrpcCall, GrpcMethod, GrpcRoute, grpc_route
from forebay.api.transport.routes import Json, Protocol
from forebay.memory.accounts import Charge
from forebay.memory.limits import QUEUED_CALL_BYTES, RAISE_REQUEST_SIZE, STREAM_BYTES
from forebay.pipelines.repository.manager import Repository
from forebay.runtime.errors import Code, ForebayError, InvalidRequest
from forebay.serving.registry import ModelRegistry

SERVICE = pb.DESCRIPTOR.services_by_name["GRPCInferenceService"]
KSERVE_GRPC = Protocol(name="KServe", error_body=str)
UPLOAD_COPIES = 3
"""A load makes this many copies of its files, beside the message."""


class InferenceService:
    """A call that runs a model is charged to the repository, so a queue is as long as its memory allows."""

    def __init__(self, registry: ModelRegistry, repository: Repository) -> None:
        self._control = Control(registry, repository)
        self._limits = registry.limits
        self._calls = repository.memory.inputs.share()

    def routes(self) -> list[GrpcRoute]:
        def route(name: str, method: GrpcMethod, access: AccessLevel) -> GrpcRoute:
            return grpc_route(SERVICE.full_name, name, method, access, KSERVE_GRPC)

        def control(name: str, answer: Callable[[Any], Awaitable[Json]], access: AccessLevel) -> GrpcRoute:
            return route(name, GrpcMethod(partial(_answer, name, answer)), access)

        return [
            control("ServerLive", self._live, AccessLevel.OPEN),
            control("ServerReady", self._ready, AccessLevel.OPEN),
            control("ServerMetadata", self._server, AccessLevel.WORK),
            control("ModelReady", self._model_ready, AccessLevel.WORK),
            control("ModelMetadata", self._metadata, AccessLevel.WORK),
            control("ModelConfig", self._config, AccessLevel.WORK),
            control("ModelStatistics", self._statistics, AccessLevel.WORK),
            control("RepositoryIndex", self._index, AccessLevel.WORK),
            control("RepositoryModelUnload", self._unload, AccessLevel.CHANGE),
            *(control(name, partial(call, self._control), AccessLevel.WORK) for name, call in EXTENSION_CALLS.items()),
            route("RepositoryModelLoad", GrpcMethod(self._load, charges_itself=True), AccessLevel.CHANGE),
            route("ModelInfer", GrpcMethod(self._infer, charges_itself=True), AccessLevel.WORK),
            route("ModelStreamInfer", GrpcMethod(self._stream, charges_itself=True, long_lived=True), AccessLevel.WORK),
        ]

    async def _infer(self, call: GrpcCall) -> None:
        with Charge(self._calls) as charge:
            if not call.stream.input_ended:  # Otherwise the call goes straight on to be charged to its model.
                charge.grow(STREAM_BYTES)
            message = InferMessage(await self._read(call, charge), charge)
        with message.new_inference(self._control) as inference:
            inference.charge.grow(QUEUED_CALL_BYTES)
            message.fill(inference)
            del message  # It must not keep the inputs alive once the model is done with them.
            if inference.shared:
                await inference.read_shared_inputs()
            with inference.submit(can_stream=False) as request:
                response = await request.next_response()
            if inference.shared:
                await inference.write_shared_outputs(response)
            reply = write_response(inference, response, streamed=False)
        with inference.charge_reply(reply):
            await call.send(reply)

    async def _stream(self, call: GrpcCall) -> None:
        with Charge(self._calls).grow(STREAM_BYTES):
            await InferStream(call, self._control, self._calls).serve()

    async def _load(self, call: GrpcCall) -> None:
        with Charge(self._calls).grow(STREAM_BYTES) as charge:
            data = await self._read(call, charge)
            charge.grow(UPLOAD_COPIES * len(data) + QUEUED_CALL_BYTES * sum(1 for _ in split_fields(data)))
            message = _in_default_repository(parse(pb.RepositoryModelLoadRequest, data))
            await self._control.load(message.model_name, read_parameters(message.parameters))
            await call.send(pb.RepositoryModelLoadResponse().SerializeToString())

    async def _read(self, call: GrpcCall, charge: Charge) -> bytearray:
        """Read a call's one message."""
        if not await call.reader.next_message():
            raise InvalidRequest("The call has no request. Send one.")
        data = await call.reader.read(self._limits.tensor_body, charge, RAISE_REQUEST_SIZE)
        call.stream.ignore_further_input()
        return data

    async def _live(self, _: Any) -> Json:
        return {"live": True}

    async def _ready(self, _: Any) -> Json:
        return {"ready": await self._control.ready()}

    async def _server(self, _: Any) -> Json:
        return self._control.server_metadata()

    async def _model_ready(self, message: Any) -> Json:
        return {"ready": await self._control.model_ready(message.name, message.version)}

    async def _metadata(self, message: Any) -> Json:
        return self._control.model_metadata(message.name, message.version)

    async def _config(self, message: Any) -> Json:
        return {"config": self._control.find(message.name, message.version).config}

    async def _statistics(self, message: Any) -> Json:
        return self._control.statistics(message.name, message.version)

    async def _index(self, message: Any) -> Json:
        return {"models": await self._control.index(_in_default_repository(message).ready)}

    async def _unload(self, message: Any) -> Json:
        await self._control.unload(_in_default_repository(message).model_name, read_parameters(message.parameters))
        return {}


async def _answer(name: str, answer: Callable[[Any], Awaitable[Json]], call: GrpcCall) -> None:
    content = await answer(await call.request(getattr(pb, f"{name}Request")))
    await call.reply(getattr(pb, f"{name}Response")(**content))


def _in_default_repository(message: Any) -> Any:
    if message.repository_name:
        raise ForebayError("repository_name is not implemented. Leave it out.", code=Code.UNSUPPORTED)
    return message
