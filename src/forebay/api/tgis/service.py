"""The four methods of TGIS's service."""

import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from itertools import chain
from typing import Any
from weakref import WeakValueDictionary

from forebay.api.tgis import MESSAGES, SERVICE
from forebay.api.tgis.answers import ResponseWriter, TokenizedText, stop_reason
from forebay.api.tgis.errors import TGIS
from forebay.api.tgis.metrics import TgisMetrics
from forebay.api.tgis.requests import read_response_options, to_request
from forebay.api.tgis.spans import describe_answer, describe_call
from forebay.api.transport.access import AccessLevel
from forebay.api.transport.grpc.calls import GrpcCall, GrpcMethod, GrpcRoute, grpc_route
from forebay.config.server_options import GrpcOptions
from forebay.engine.messages import Ids
from forebay.runtime.errors import ForebayError, InvalidRequest, TooLarge, UnknownModel, quoted
from forebay.runtime.spans import current_span
from forebay.serving.generation import Generation
from forebay.serving.registry import ModelRegistry
from forebay.serving.service import ModelService

MAX_TEXTS = 4096
# Tokenize keeps this much for each text, and for each token with its offsets, until the client has read them.
TOKENIZED_TEXT_BYTES = 320
TOKENIZED_TOKEN_BYTES = 13


class GenerationService:
    def __init__(self, registry: ModelRegistry, options: GrpcOptions) -> None:
        self._registry = registry
        self._names = [model.name for model in registry.listed]
        """A repository's models are not among these, since they have Triton's API instead."""
        self._options = options
        self._metrics: WeakValueDictionary[str, TgisMetrics] = WeakValueDictionary()
        """Each service holds its own metrics, so that nothing here keeps an unloaded model in memory."""
        registry.on_load.append(self._watch)
        for service in registry.services:
            self._watch(service)

    def routes(self) -> list[GrpcRoute]:
        route = partial(grpc_route, SERVICE.full_name, access=AccessLevel.WORK)
        return [
            route("Generate", GrpcMethod(self.generate), protocol=TGIS, span_name="generate"),
            route("GenerateStream", GrpcMethod(self.generate_stream), protocol=TGIS, span_name="generate_stream"),
            route("Tokenize", GrpcMethod(self.tokenize)),
            route("ModelInfo", GrpcMethod(self.model_info)),
        ]

    async def generate(self, call: GrpcCall) -> None:
        async with self._generation(call, stream=False) as (generation, writers):
            if generation:
                await generation.finished()
            await call.write(lambda out: chain.from_iterable(writer.whole(out) for writer in writers))

    async def generate_stream(self, call: GrpcCall) -> None:
        async with self._generation(call, stream=True) as (generation, [writer]):
            assert generation
            await generation.start()
            await call.write(writer.opening)
            async for event in generation:
                if event.position == 0 and writer.has_input_tokens:
                    await call.write(writer.input_tokens)
                delta = writer.delta(event)
                if delta is not None:
                    await call.reply(delta)

    async def tokenize(self, call: GrpcCall) -> None:
        with ExitStack() as held:
            await self._tokenize(call, held)

    async def _tokenize(self, call: GrpcCall, held: ExitStack) -> None:
        message = await call.request(MESSAGES["BatchedTokenizeRequest"])
        if len(message.requests) > MAX_TEXTS:
            raise TooLarge(f"The call has over {MAX_TEXTS} texts. Send it in parts.")
        service = await self._acquire(call, message.model_id, held)
        tokenizer = service.tokenizer
        tail = slice(-message.truncate_input_tokens, None)
        with_tokens = message.return_tokens
        with_offsets = message.return_offsets

        def tokenize(text: str) -> TokenizedText:
            ids, spans = tokenizer.spans(text) if with_offsets else (tokenizer.encode(text, True), [])
            ids = ids[tail]
            return TokenizedText(Ids(ids if with_tokens else ()), len(ids), Ids(chain.from_iterable(spans[tail])))

        results = await service.prompts.tokenize_each([part.text for part in message.requests], tokenize, "text")
        size = sum(TOKENIZED_TEXT_BYTES + TOKENIZED_TOKEN_BYTES * result.count for result in results)
        with await service.reserve_in_queue(size, "tokens"):
            del message
            call.parsed.close()
            await call.write(lambda out: chain.from_iterable(result.write(out, tokenizer) for result in results))

    async def model_info(self, call: GrpcCall) -> None:
        with ExitStack() as held:
            service = await self._acquire(call, (await call.request(MESSAGES["ModelInfoRequest"])).model_id, held)
            call.parsed.close()
            info = MESSAGES["ModelInfoResponse"](
                model_kind="ENCODER_DECODER" if service.limits.has_encoder else "DECODER_ONLY",
                max_sequence_length=service.limits.max_model_len,
                max_new_tokens=self._max_new_tokens(service),
            )
            await call.reply(info)

    def _watch(self, service: ModelService) -> None:
        if service.name in self._names:
            self._metrics[service.name] = TgisMetrics(service, labelled=len(self._names) > 1)

    def _max_new_tokens(self, service: ModelService) -> int:
        return max(1, min(self._options.tgis_max_new_tokens, service.limits.max_model_len - 1))

    async def _acquire(self, call: GrpcCall, model_id: str, held: ExitStack) -> ModelService:
        """TGIS has one model and ignores `model_id`, so clients send anything there. Only several models need it."""
        name = self._names[0] if len(self._names) == 1 else self._registry.resolve(model_id).name
        if name not in self._names:
            raise UnknownModel(f"{quoted(name)} is a model of the repository. Call it through Triton's API.")
        return await self._registry.acquire(name, held, call.charge)

    @asynccontextmanager
    async def _generation(
        self, call: GrpcCall, stream: bool
    ) -> AsyncIterator[tuple[Generation | None, list[ResponseWriter]]]:
        """Submit the call's request, and count its outcome on leaving. An empty batch has no generation."""
        arrived_at = time.monotonic()
        message_type = MESSAGES["SingleGenerationRequest" if stream else "BatchedGenerationRequest"]
        # A call that cannot be read names no model, so its failure is counted only where there is just one.
        metrics = self._metrics.get(self._names[0]) if len(self._names) == 1 else None
        with ExitStack() as held:
            try:
                message = await call.request(message_type)
                service = await self._acquire(call, message.model_id, held)
                metrics = self._metrics[service.name]
                generation, writers = await self._submit(service, call, message, stream, arrived_at, held)
                del message
                call.parsed.close()
                yield generation, writers
            except ForebayError as error:
                if metrics:
                    metrics.on_failure(error)
                raise
        span = current_span()
        if span and writers:
            describe_answer(span, writers[-1].output, arrived_at)
        seconds = time.monotonic() - arrived_at
        for writer in writers:
            metrics.on_answer(writer.output, stop_reason(writer.output), _kind(stream, len(writers)), seconds)

    async def _submit(
        self, service: ModelService, call: GrpcCall, message: Any, stream: bool, arrived_at: float, held: ExitStack
    ) -> tuple[Generation | None, list[ResponseWriter]]:
        """Nothing that this returns refers to the message."""
        metrics = self._metrics[service.name]
        inputs = [message.request] if stream else message.requests
        metrics.on_request(_kind(stream, len(inputs)), len(inputs))
        if not inputs:
            return None, []
        service.check_capacity(len(inputs))  # A message may hold millions of inputs, which we would copy below.
        if stream and not message.HasField("request"):
            raise InvalidRequest("missing request")
        texts = [part.text for part in inputs]
        span = current_span()
        if span:
            describe_call(span, call.metadata, texts, message.prefix_id)
        response = read_response_options(message.params, service.limits.has_encoder)
        if service.loras and message.model_id in service.loras.named and not message.adapter_id:
            message.adapter_id = message.model_id
        max_new_tokens = self._max_new_tokens(service)
        request = to_request(
            message, texts, response, options=self._options, max_new_tokens=max_new_tokens, arrived_at=arrived_at
        )
        generation = held.enter_context(await service.submit(request))
        writers = []
        for output, text in zip(generation.outputs, texts, strict=True):
            metrics.on_input(len(output.prompt))
            writers.append(ResponseWriter(output, response, text if response.input_text else ""))
        return generation, writers


def _kind(stream: bool, inputs: int) -> str:
    """Return the `kind` label of a call's metrics."""
    if stream:
        return "stream"
    return "single" if inputs == 1 else "batch"
