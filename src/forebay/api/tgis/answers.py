"""Responses, written a token at a time. Protobuf merges messages laid end to end, so none is ever built whole."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any

from forebay.api.tgis import MESSAGES
from forebay.api.tgis.requests import ResponseOptions
from forebay.api.transport.grpc.wire import append, field
from forebay.backends.scores import Score
from forebay.inputs.tokenizer import Tokenizer
from forebay.serving.output import SequenceOutput, TokenEvent

GenerationResponse = MESSAGES["GenerationResponse"]
TokenizeResponse = MESSAGES["TokenizeResponse"]
RESPONSES_FIELD = 1
"""The number of `responses`, in both of the batched responses."""
TEXT_FIELD = 4
UNSCORED = Score(math.nan, 0, [])


def stop_reason(output: SequenceOutput) -> str:
    if output.finish == "length":
        return "MAX_TOKENS" if output.max_tokens == output.sampling.max_tokens else "TOKEN_LIMIT"
    if output.finish == "time":
        return "TIME_LIMIT"
    return "STOP_SEQUENCE" if output.stop_string else "EOS_TOKEN"


@dataclass(frozen=True)
class ResponseWriter:
    """Writes the response to one input. Each method that takes `out` is a `MessageWriter`."""

    output: SequenceOutput
    options: ResponseOptions
    input_text: str
    """This is empty unless the client has asked for it."""

    @property
    def has_input_tokens(self) -> bool:
        """There are none to give if the time limit came before the prompt had been computed."""
        return self.options.input_tokens and bool(self.output.tokens)

    def whole(self, out: bytearray) -> Iterator[int]:
        with field(out, RESPONSES_FIELD):
            yield from self._write_start(out, chain([self.options.input_separator], self.output.texts()))
            yield from self.input_tokens(out)
            if self.options.generated_tokens:
                for event in self.output.events():
                    yield append(out, GenerationResponse(tokens=self._generated_tokens(event)))
            count = len(self.output.tokens)
            yield append(out, GenerationResponse(generated_token_count=count, **self._finish_fields()))

    def opening(self, out: bytearray) -> Iterator[int]:
        return self._write_start(out, ())

    def input_tokens(self, out: bytearray) -> Iterator[int]:
        if self.has_input_tokens:
            scores = chain([UNSCORED], self.output.prompt_scores, repeat(UNSCORED))
            for token, score in zip(self.output.padded_prompt(), scores, strict=False):
                yield append(out, GenerationResponse(input_tokens=[self._token_info(token, score)]))

    def delta(self, event: TokenEvent) -> Any:
        """Return a stream's message for an event, or None if it would say nothing."""
        tokens = self._generated_tokens(event) if self.options.generated_tokens else []
        if not (event.text or tokens or event.finish):
            return None
        count = event.position if event.token is None else event.position + 1
        finish_fields = self._finish_fields() if event.finish else {}
        return GenerationResponse(text=event.text, tokens=tokens, generated_token_count=count, **finish_fields)

    def _write_start(self, out: bytearray, texts: Iterable[str]) -> Iterator[int]:
        yield append(out, GenerationResponse(input_token_count=len(self.output.prompt), seed=self._seed()))
        with field(out, TEXT_FIELD):
            for text in chain([self.input_text], texts):
                out += text.encode()
                yield len(out)

    def _seed(self) -> int:
        return self.output.seed if self.options.seed else 0

    def _finish_fields(self) -> dict[str, Any]:
        return {"stop_reason": stop_reason(self.output), "stop_sequence": self.output.stop_string, "seed": self._seed()}

    def _generated_tokens(self, event: TokenEvent) -> list[dict[str, Any]]:
        if event.token is None:
            return []
        return [self._token_info(event.token, UNSCORED if self.output.sampling.logprobs is None else event.score)]

    def _token_info(self, token: int, score: Score) -> dict[str, Any]:
        options = self.options
        piece = self.output.tokenizer.piece
        min_logprob = score.top[: options.top_n_tokens][-1][1] if score.top else 0  # Ties for last place are kept.
        return {
            "text": piece(token),
            "logprob": score.logprob if options.logprobs else 0,
            "rank": score.rank if options.ranks else 0,
            "top_tokens": [
                {"text": piece(other), "logprob": logprob if options.logprobs else 0}
                for other, logprob in score.top
                if logprob >= min_logprob
            ],
        }


@dataclass(frozen=True, slots=True)
class TokenizedText:
    ids: Iterable[int]
    count: int
    offsets: Iterable[int]
    """Each token's start and end in turn."""

    def write(self, out: bytearray, tokenizer: Tokenizer) -> Iterator[int]:
        with field(out, RESPONSES_FIELD):
            yield append(out, TokenizeResponse(token_count=self.count))
            for token in self.ids:
                yield append(out, TokenizeResponse(tokens=[tokenizer.piece(token)]))
            offsets = iter(self.offsets)
            for start, end in zip(offsets, offsets, strict=True):
                yield append(out, TokenizeResponse(offsets=[{"start": start, "end": end}]))
