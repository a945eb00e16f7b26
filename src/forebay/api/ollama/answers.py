"""/api/chat and /api/generate. Their answers differ only in the fields that hold the reply."""

from collections.abc import AsyncIterator, Awaitable, Iterable, Iterator
from contextlib import ExitStack
from time import time

from forebay.api.chats import arguments_object
from forebay.api.ollama.protocol import error_body, timestamp
from forebay.api.ollama.requests import GeneratingBody, OllamaChat, OllamaGenerate
from forebay.api.openai import logprobs
from forebay.api.transport.http.json_post import Answer, StreamableAnswer, adapter_name
from forebay.api.transport.http.responses import JSON_LINES, Text, encode, json_parts
from forebay.api.transport.routes import Json
from forebay.outputs.parser import ContentBlock
from forebay.runtime.errors import ForebayError
from forebay.runtime.spans import record_error
from forebay.serving.generation import Generation
from forebay.serving.output import TokenEvent
from forebay.serving.registry import ModelRegistry
from forebay.serving.service import ModelService

_LINE_BREAKS = {character.encode(): b"\\u%04x" % ord(character) for character in "\x85\u2028\u2029"}
"""JSON may hold these unescaped, but Python's clients split a stream's lines at them."""


async def chat(service: ModelService, body: OllamaChat, held: ExitStack) -> Answer | Json:
    if body.is_empty:
        return _without_reply(body, body.model or service.name, "load")
    request = body.to_request(body.to_chat(), adapter_name(body.model, service.name))
    return ReplyAnswer(body.model or service.name, body, held.enter_context(await service.submit(request)))


async def generate(service: ModelService, body: OllamaGenerate, held: ExitStack) -> Answer | Json:
    if body.is_empty:
        return _without_reply(body, body.model or service.name, "load")
    given = body.to_input(has_template=service.prompts.templates.default is not None)
    request = body.to_request(given, adapter_name(body.model, service.name))
    return ReplyAnswer(body.model or service.name, body, held.enter_context(await service.submit(request)))


async def unload_if_asked(registry: ModelRegistry, body: GeneratingBody) -> Json | None:
    """The answer says "load" if the model stays, as one does that is in use or does not load on demand."""
    if not body.asks_to_unload:
        return None
    model = registry.resolve(body.model)
    reason = "unload" if await registry.unload_if_idle(model) else "load"
    return _without_reply(body, body.model or model.name, reason)


class ReplyAnswer(StreamableAnswer):
    framing = JSON_LINES

    def __init__(self, model: str, body: GeneratingBody, generation: Generation) -> None:
        self.generation = generation
        self.stream = body.stream is not False
        [self._output] = generation.outputs
        self._is_chat = isinstance(body, OllamaChat)
        self._with_logprobs = bool(body.logprobs)
        # Every line has the same time, so that another replica can take a stream over.
        self._head = {"model": model, "created_at": timestamp(generation.created)}
        self._arguments: list[str] = []
        """The text so far of the call that is being streamed. Clients take a call only whole."""

    def whole(self) -> Json:
        output = self._output
        thinking = Text(output.text_of("reasoning")) if "reasoning" in output.kinds else None
        calls = (self._call(block, texts) for block, texts in output.blocks() if block.kind == "call")
        content = Text(output.text_of("content"))
        reply = _reply(self._is_chat, content, thinking, calls if "call" in output.kinds else None)
        return self._head | reply | self._logprobs(None) | self._ending()

    def keep_alive(self) -> Iterable[bytes]:
        return _line(self._head | _reply(self._is_chat) | {"done": False})

    async def chunks(self, started: Awaitable[None]) -> AsyncIterator[Iterable[bytes]]:
        try:
            await started
            async for event in self.generation:
                reply = self._delta(event)
                if self._with_logprobs and event.token is not None:
                    yield _escaped(json_parts(self._head | reply | self._logprobs(event) | {"done": False}))
                elif reply != _reply(self._is_chat):
                    yield _line(self._head | reply | {"done": False})
        except ForebayError as error:
            record_error(error.code, str(error))
            yield _line(error_body(error))
        else:
            yield _line(self._head | _reply(self._is_chat) | self._ending())

    def _delta(self, event: TokenEvent) -> Json:
        texts = {"content": "", "reasoning": ""}
        calls = []
        for change in event.blocks:
            if change.block.kind != "call":
                texts[change.block.kind] += change.text
            elif change.stage == "end":
                calls.append(self._call(change.block, self._arguments))
                self._arguments.clear()
            else:
                self._arguments.append(change.text)
        return _reply(self._is_chat, texts["content"], texts["reasoning"], calls)

    def _call(self, block: ContentBlock, arguments: Iterable[str]) -> Json:
        function = {"index": block.call_index, "name": block.name, "arguments": arguments_object(arguments)}
        return {"id": self._output.call_id(block), "function": function}

    def _logprobs(self, event: TokenEvent | None) -> Json:
        return {"logprobs": logprobs.for_chat(self._output, event)["content"]} if self._with_logprobs else {}

    def _ending(self) -> Json:
        output = self._output
        return {
            "done": True,
            "done_reason": output.finish,
            "total_duration": nanoseconds(output.arrived_at, output.last_token_at),
            "load_duration": nanoseconds(output.arrived_at, output.admitted_at),
            "prompt_eval_count": len(output.prompt),
            "prompt_eval_duration": nanoseconds(output.admitted_at, output.first_token_at),
            "eval_count": len(output.tokens),
            "eval_duration": nanoseconds(output.first_token_at, output.last_token_at),
        }


def nanoseconds(start: float, end: float) -> int:
    """A duration is never 0, since clients divide by it."""
    return max(round((end - start) * 1e9), 1)


def _reply(
    is_chat: bool, content: Text | str = "", thinking: Text | str | None = None, calls: Iterable[Json] | None = None
) -> Json:
    optional = {name: value for name, value in (("thinking", thinking), ("tool_calls", calls)) if value}
    if is_chat:
        return {"message": {"role": "assistant", "content": content, **optional}}
    return {"response": content, **optional}


def _without_reply(body: GeneratingBody, model: str, reason: str) -> Json:
    head = {"model": model, "created_at": timestamp(int(time()))}
    return head | _reply(isinstance(body, OllamaChat)) | {"done": True, "done_reason": reason}


def _line(value: Json) -> Iterator[bytes]:
    return _escaped([encode(value)])


def _escaped(parts: Iterable[bytes]) -> Iterator[bytes]:
    for part in parts:
        for character, escape in _LINE_BREAKS.items():
            part = part.replace(character, escape)
        yield part
