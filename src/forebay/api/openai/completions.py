"""/v1/completions and /v1/chat/completions. Their answers differ only in how a choice is written."""

import sys
from abc import abstractmethod
from collections.abc import AsyncIterator, Awaitable, Iterable, Iterator
from contextlib import ExitStack
from itertools import chain

from forebay.api.openai import logprobs
from forebay.api.openai.generation_body import GenerationBody, StreamOptions
from forebay.api.openai.logprobs import Echo
from forebay.api.openai.protocol import error_body
from forebay.api.openai.requests import ChatCompletion, Completion
from forebay.api.transport.http.json_post import Answer, StreamableAnswer
from forebay.api.transport.http.responses import Encoded, Items, Text, encode, json_parts
from forebay.api.transport.routes import Json
from forebay.runtime.errors import ForebayError
from forebay.runtime.spans import annotate, record_error
from forebay.serving.generation import Generation
from forebay.serving.output import SequenceOutput, TokenEvent
from forebay.serving.service import ModelService

DEFAULT_COMPLETION_TOKENS = 16
REASONING_FIELDS = "reasoning", "reasoning_content"
"""vLLM renamed the field, and clients read either name."""


async def chat(service: ModelService, body: ChatCompletion, held: ExitStack) -> Answer:
    request = body.to_request([body.to_chat(body.messages)], service.name)
    generation = held.enter_context(await service.submit(request))
    return ChatAnswer(body.model or service.name, body, generation)


async def complete(service: ModelService, body: Completion, held: ExitStack) -> Answer:
    inputs = body.inputs()
    echoed_texts = [prompt if isinstance(prompt, str) else None for prompt in inputs] if body.echo else []
    kept_bytes = sum(map(sys.getsizeof, echoed_texts))
    request = body.to_request(inputs, service.name, kept_bytes, DEFAULT_COMPLETION_TOKENS)
    generation = held.enter_context(await service.submit(request))
    echoes = []
    if body.echo:
        lengths = await service.prompts.decoded_lengths([prompt.ids for prompt in generation.request.prompts])
        echoes = list(map(Echo, echoed_texts, lengths))
    return CompletionAnswer(body.model or service.name, body, generation, echoes)


class ChoicesAnswer(StreamableAnswer):
    """An answer with one choice for each of the generation's outputs.

    The methods that take an `event` write a chunk's part of a choice. Without an event they write the whole choice.
    """

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, model: str, body: GenerationBody, generation: Generation) -> None:
        self.generation = generation
        self.stream = bool(body.stream)
        self._stream_options = body.stream_options or StreamOptions()
        self._prompt_logprobs = body.prompt_logprobs
        self._with_token_ids = body.return_token_ids
        id = f"{self.id_prefix}-{generation.id}"
        annotate({"gen_ai.request.id": id})
        self._head = {"id": id, "created": generation.created, "model": model}

    @abstractmethod
    def _content(self, output: SequenceOutput, event: TokenEvent | None) -> Json:
        """Return the fields of a choice that hold its text and logprobs."""

    def _finish_reason(self, output: SequenceOutput, finish: str) -> str:
        return finish

    def _opening_choices(self, output: SequenceOutput) -> list[Json]:
        """Return choices to send, each in a chunk of its own, before an output's first token."""
        return []

    def whole(self) -> Json:
        outputs = self.generation.outputs
        return self._head | {
            "object": self.whole_object,
            "choices": [self._choice(output, None) for output in outputs],
            "usage": self._usage(sum(len(output.tokens) for output in outputs), set(outputs)),
        }

    async def chunks(self, started: Awaitable[None]) -> AsyncIterator[Iterable[bytes]]:
        options = self._stream_options
        tokens_sent = 0
        begun: set[SequenceOutput] = set()
        # Most chunks are a few plain values, which one call encodes ten times faster than `json_parts` does.
        plain = self.generation.request.sampling.logprobs is None and not self._with_token_ids

        def chunk(choices: list[Json]) -> Json:
            fields: Json = self._head | {"object": self.chunk_object, "choices": choices}
            if options.continuous_usage_stats or (options.include_usage and not choices):
                fields["usage"] = self._usage(tokens_sent, begun)
            elif options.include_usage:
                fields["usage"] = None
            return fields

        try:
            await started
            async for event in self.generation:
                if event.position == 0:
                    begun.add(event.output)
                    for choice in self._opening_choices(event.output):
                        yield [encode(chunk([choice]))]
                if event.token is not None:
                    tokens_sent += 1
                value = chunk([self._choice(event.output, event)])
                yield [encode(value)] if plain and event.position > 0 else json_parts(value)
            if options.include_usage:
                yield [encode(chunk([]))]
        except ForebayError as error:
            record_error(error.code, str(error))
            yield [encode(error_body(error))]
        yield [b"[DONE]"]

    def _choice(self, output: SequenceOutput, event: TokenEvent | None) -> Json:
        fields = {"index": output.index, **self._content(output, event), "finish_reason": None}
        finish = event.finish if event else output.finish
        if finish:
            fields |= {"finish_reason": self._finish_reason(output, finish), "stop_reason": output.stop_reason}
            if output.beam_score is not None:
                fields["beam_score"] = output.beam_score
        if self._prompt_logprobs is not None:
            fields["prompt_logprobs"] = logprobs.for_prompt(output, self._prompt_logprobs)
        if self._with_token_ids:
            if event:
                fields["token_ids"] = [] if event.token is None else [event.token]
            else:
                fields["token_ids"] = Items(output.tokens)
            if _is_first(event):
                fields["prompt_token_ids"] = Items(output.prompt)
        return fields

    def _usage(self, completion_tokens: int, begun: set[SequenceOutput]) -> Json:
        """A prompt counts once, however many choices it has, and is cached as far as none of them computed it.

        Its cached tokens count once all its choices have `begun`, so that a chunk does not depend on how far the
        engine is ahead of the reader.
        """
        outputs = self.generation.outputs
        n = self.generation.request.sampling.n
        groups = [outputs[start : start + n] for start in range(0, len(outputs), n)]
        prompt_tokens = sum(len(group[0].prompt) for group in groups)
        cached = sum(min(output.cached_tokens for output in group) for group in groups if begun.issuperset(group))
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


class CompletionAnswer(ChoicesAnswer):
    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, model: str, body: Completion, generation: Generation, echoes: list[Echo]) -> None:
        super().__init__(model, body, generation)
        self._logprobs = body.logprobs
        self._echoes = echoes

    def _content(self, output: SequenceOutput, event: TokenEvent | None) -> Json:
        echo = self._echoes[output.prompt_index] if self._echoes else None
        text: Text | str
        if echo and _is_first(event):
            text = Text(chain(echo.parts(output), [event.text] if event else output.texts()))
        else:
            text = event.text if event else Text(output.texts())
        if self._logprobs is None:
            return {"text": text, "logprobs": None}
        return {"text": text, "logprobs": logprobs.for_completion(output, event, self._logprobs, echo)}


class ChatAnswer(ChoicesAnswer):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, model: str, body: ChatCompletion, generation: Generation) -> None:
        super().__init__(model, body, generation)
        self._with_logprobs = body.logprobs

    def whole(self) -> Json:
        answer = super().whole()
        for choice in answer["choices"]:  # A chat has one prompt, so its fields move from the choices to the top.
            for name in ("prompt_logprobs", "prompt_token_ids"):
                if name in choice:
                    answer[name] = choice.pop(name)
        return answer

    def _content(self, output: SequenceOutput, event: TokenEvent | None) -> Json:
        scores = logprobs.for_chat(output, event) if self._with_logprobs else None
        if event:
            return {"delta": _delta(event), "logprobs": scores}
        return {"message": {"role": "assistant", **_message(output), "refusal": None}, "logprobs": scores}

    def _finish_reason(self, output: SequenceOutput, finish: str) -> str:
        tools = output.reply_format and output.reply_format.tool_config
        chose_to_call = tools and not tools.named and "call" in output.kinds
        return "tool_calls" if chose_to_call and finish == "stop" else finish

    def _opening_choices(self, output: SequenceOutput) -> list[Json]:
        delta = {"role": "assistant", "content": ""}
        return [{"index": output.index, "delta": delta, "logprobs": None, "finish_reason": None}]


def _is_first(event: TokenEvent | None) -> bool:
    return event is None or event.position == 0


def _delta(event: TokenEvent) -> Json:
    if not event.output.reply_format:
        return {"content": event.text}
    fields: Json = {}
    new_block = None
    for change in event.blocks:
        block = change.block
        if change.stage == "begin":
            new_block = block
        elif change.stage == "delta" and block.kind == "call":
            if block is new_block:
                call = event.output.tool_call(block, change.text)
            else:
                call = {"function": {"arguments": change.text}}
            fields.setdefault("tool_calls", []).append({"index": block.call_index, **call})
        elif change.stage == "delta":
            for name in REASONING_FIELDS if block.kind == "reasoning" else ["content"]:
                fields[name] = fields.get(name, "") + change.text
    return fields


def _message(output: SequenceOutput) -> Json:
    if not (output.reply_format and output.kinds):
        return {"content": "" if output.reply_format else Text(output.texts())}
    message: Json = {"content": Text(output.text_of("content")) if "content" in output.kinds else None}
    if "reasoning" in output.kinds:
        message |= {name: Text(output.text_of("reasoning")) for name in REASONING_FIELDS}
    if "call" in output.kinds:
        message["tool_calls"] = Encoded(_tool_call_parts(output))
    return message


def _tool_call_parts(output: SequenceOutput) -> Iterator[bytes]:
    """Other blocks give empty parts, so that other tasks get to run while a long one is skipped."""
    yield b"["
    for block, texts in output.blocks():
        if block.kind == "call":
            yield b"," if block.call_index else b""
            yield from json_parts(output.tool_call(block, Text(texts)))
        else:
            yield from (b"" for _ in texts)
    yield b"]"
