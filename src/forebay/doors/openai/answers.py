"""A generation's events as an answer, whole or in chunks. The two APIs differ only in how a choice is written."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

import msgspec

from forebay.doors.openai import logprobs
from forebay.doors.openai.errors import error_body
from forebay.doors.openai.requests import ChatCompletion, Completion, Generate, StreamOptions
from forebay.errors import EngineFailure
from forebay.serving.generation import Event, Generation
from forebay.serving.service import Service

Json = dict[str, Any]
SCORE_SIZE = 64
"""Writing one token's scores takes about as long as tokenizing this many characters."""


class Answer(ABC):
    prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, service: Service, body: Generate, generation: Generation) -> None:
        self.body, self.generation, self.tokenizer = body, generation, service.prompts.tokenizer
        self._offload, self._n = service.prompts.offload, body.n or 1
        self._head = {"id": f"{self.prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": service.name}
        self._sent = [0] * len(generation.choices)

    @abstractmethod
    def content(self, event: Event, first: bool) -> Json:
        """The fields of a choice that hold its text and logprobs."""

    def opening(self, event: Event) -> list[Json]:
        """Chunks that go before a choice's first."""
        return []

    def lift(self, choices: list[Json]) -> Json:
        """Fields to move from the choices to the top of a whole answer."""
        return {}

    async def whole(self) -> bytes:
        events = await self.generation.collect()

        def write() -> bytes:
            choices = [self._choice(event) for event in events]
            answer = {"object": self.whole_object, "choices": choices, "usage": self._usage(), **self.lift(choices)}
            return msgspec.json.encode(self._head | answer)

        return await self._offload(sum(map(_size, events)), write)

    async def chunks(self) -> AsyncIterator[bytes]:
        options = self.body.stream_options or StreamOptions()

        def chunk(choices: list[Json]) -> bytes:
            fields: Json = {"object": self.chunk_object, "choices": choices}
            if options.include_usage or options.continuous_usage_stats:
                fields["usage"] = self._usage() if options.continuous_usage_stats or not choices else None
            return msgspec.json.encode(self._head | fields)

        try:
            async for event in self.generation:
                for choice in () if self._sent[event.index] else self.opening(event):
                    yield chunk([choice])
                yield chunk([await self._offload(_size(event), partial(self._choice, event))])
            if options.include_usage:
                yield chunk([])
        except EngineFailure as failure:
            yield msgspec.json.encode(error_body(failure))
        yield b"[DONE]"

    def prompt_ids(self, event: Event) -> list[int]:
        return self.generation.choices[event.index].request.prompt

    def _choice(self, event: Event) -> Json:
        first = not self._sent[event.index]
        self._sent[event.index] += len(event.tokens)
        choice = {"index": event.index, **self.content(event, first), "finish_reason": event.finish}
        if event.finish:
            choice["stop_reason"] = event.stop_reason
        if (top := self.body.prompt_logprobs) is not None:
            ids = self.prompt_ids(event)
            choice["prompt_logprobs"] = logprobs.for_prompt(self.tokenizer, ids, event.prompt_scores, top)
        if self.body.return_token_ids:
            choice["token_ids"] = [token.id for token in event.tokens]
            if first:
                choice["prompt_token_ids"] = self.prompt_ids(event)
        return choice

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has, and is cached as far as none of them computed it."""
        choices, output = self.generation.choices, sum(self._sent)
        groups = [choices[start : start + self._n] for start in range(0, len(choices), self._n)]
        prompt = sum(len(group[0].request.prompt) for group in groups)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
            "prompt_tokens_details": {"cached_tokens": sum(min(c.cached for c in group) for group in groups)},
        }


class CompletionAnswer(Answer):
    prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, service: Service, body: Completion, generation: Generation, echoes: list[str]) -> None:
        super().__init__(service, body, generation)
        self._top, self._echoes = body.logprobs, echoes

    def content(self, event: Event, first: bool) -> Json:
        echo = self._echoes[event.index // self._n] if self.body.echo else ""
        scores = None
        if self._top is not None:
            tokens = event.tokens
            if self.body.echo and first:
                ids = self.prompt_ids(event)
                tokens = logprobs.echoed_tokens(self.tokenizer, ids, event.prompt_scores, echo) + tokens
            scores = logprobs.for_completion(self.tokenizer, tokens, self._top, origin=len(echo))
        return {"text": echo + event.text if first else event.text, "logprobs": scores}


class ChatAnswer(Answer):
    prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, body: ChatCompletion, generation: Generation) -> None:
        super().__init__(service, body, generation)
        self._scored = body.logprobs

    def content(self, event: Event, first: bool) -> Json:
        scores = logprobs.for_chat(self.tokenizer, event.tokens) if self._scored else None
        if self.body.stream:
            return {"delta": {"content": event.text}, "logprobs": scores}
        return {"message": {"role": "assistant", "content": event.text, "refusal": None}, "logprobs": scores}

    def opening(self, event: Event) -> list[Json]:
        delta = {"role": "assistant", "content": ""}
        return [{"index": event.index, "delta": delta, "logprobs": None, "finish_reason": None}]

    def lift(self, choices: list[Json]) -> Json:
        names = [name for name in ("prompt_logprobs", "prompt_token_ids") if name in choices[0]]
        return {name: choice.pop(name) for choice in choices for name in names}


def _size(event: Event) -> int:
    return SCORE_SIZE * (len(event.prompt_scores) + sum(token.score is not None for token in event.tokens))
