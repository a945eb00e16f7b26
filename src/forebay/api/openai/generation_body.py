"""The settings that completions, chats and responses share, and their translation to a `ModelRequest`."""

import sys
from collections.abc import Sequence
from dataclasses import fields
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from forebay.api.openai.fields import TopCount, convert, refuse, refuse_penalty_window
from forebay.api.openai.output_formats import (
    Constraints,
    ResponseFormat,
    Schema,
    StructuredOutputs,
    format_constraints,
)
from forebay.api.openai.prompt_body import PromptBody
from forebay.api.transport.http.json_post import adapter_name
from forebay.outputs.grammars import Constraint, Kind
from forebay.runtime.errors import InvalidRequest
from forebay.serving.request import ModelInput, ModelRequest, Quirks
from forebay.serving.sampling import Sampling, make_constraint

NO_LIMIT = sys.maxsize
SYNONYMS = {
    "repeat_penalty": "repetition_penalty",
    "min_new_tokens": "min_tokens",
    "stop_sequences": "stop",
    "num_beams": "beam_width",
}
"""Maps other servers' names to the fields of `Sampling`."""
_NOT_COPIED = {"lora", "regex", "json_schema", "grammar", "structural_tag"}
"""A body's fields of these names are refused or are read as constraints."""
_SAMPLING_FIELDS = {field.name for field in fields(Sampling)} - _NOT_COPIED
_CONSTRAINT_KINDS: dict[str, Kind] = {"json": "json_schema", "regex": "regex", "choice": "choice", "grammar": "grammar"}


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerationBody(PromptBody, kw_only=True):
    """The fields that completions, chats and responses share."""

    n: int | None = None
    best_of: int | None = None
    max_tokens: int | None = None
    max_completion_tokens: Annotated[int, Meta(ge=0)] | None = None
    max_new_tokens: Annotated[int, Meta(ge=0)] | None = None
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    n_predict: Annotated[int, Meta(ge=-2)] | None = None
    min_tokens: int | None = None
    min_new_tokens: int | None = None
    temperature: float | None = None
    do_sample: bool | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    typical_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    no_repeat_ngram_size: int | None = None
    use_beam_search: bool | None = None
    beam_width: int | None = None
    num_beams: int | None = None
    length_penalty: float | None = None
    early_stopping: bool | Literal["never"] | None = None
    num_beam_groups: int | None = None
    diversity_penalty: float | None = None
    stop: str | list[str] | None = None
    stop_sequences: list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    prompt_logprobs: TopCount | None = None
    priority: int | None = None
    cache_salt: str | None = None
    prefix_id: str | None = None
    echo: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: dict[str, Any] | None = None
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    json_schema: Schema | None = None
    grammar: str | None = None

    def to_request(
        self, inputs: Sequence[ModelInput], model_name: str, kept_bytes: int = 0, default_max_tokens: int | None = None
    ) -> ModelRequest:
        return ModelRequest(
            inputs=inputs,
            task=self._sampling(adapter_name(self.model, model_name)),
            soft_prompt=self.prefix_id,
            constraint=self._constraint(),
            add_special_tokens=self.add_special_tokens is not False,
            kept_bytes=kept_bytes,
            quirks=Quirks(
                default_max_tokens=default_max_tokens, include_stop_token=bool(self.include_stop_str_in_output)
            ),
        )

    def own_settings(self) -> dict[str, Any]:
        """Return the fields of `Sampling` that each API writes in its own way."""
        return {}

    def _sampling(self, lora: str | None) -> Sampling:
        if self.best_of not in (None, self.n or 1) and not self.use_beam_search:
            raise InvalidRequest("Forebay does not implement best_of. Leave it out, or make it equal n.", "best_of")
        if self.stream and self.prompt_logprobs is not None:
            raise InvalidRequest("prompt_logprobs cannot be streamed. Set stream to false.", "prompt_logprobs")
        settings: dict[str, Any] = {name: getattr(self, name, None) for name in _SAMPLING_FIELDS}
        settings |= self.own_settings()
        settings["max_tokens"] = self._token_limit()
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        settings["stop"] = [stop for stop in stops if stop]  # A form's blank field is sent as an empty string.
        self._apply_synonyms(settings)
        self._apply_beam_switches(settings)
        if settings["repetition_penalty"] not in (None, 1) or self.frequency_penalty or self.presence_penalty:
            refuse_penalty_window("repeat_last_n", self.repeat_last_n)
        return Sampling(**{name: value for name, value in settings.items() if value is not None}, lora=lora)

    def _apply_beam_switches(self, settings: dict[str, Any]) -> None:
        """vLLM's `use_beam_search` takes its width from `best_of` or `n`. transformers' `do_sample` rules beams out."""
        width = settings["beam_width"]
        if self.use_beam_search:
            if width is not None and self.best_of not in (None, width):
                raise InvalidRequest("best_of and beam_width give different widths. Leave one out.", "best_of")
            width = next(each for each in (width, self.best_of, self.n, 1) if each is not None)
            if width == 1 and self.temperature in (None, 1):  # One beam always takes the likeliest token.
                settings["temperature"] = 0
        searches = self.use_beam_search or (width or 1) > 1
        if searches and self.do_sample:
            raise InvalidRequest("do_sample cannot act in a beam search. Leave it out.", "do_sample")
        if searches and self.use_beam_search is False:
            raise InvalidRequest(
                "use_beam_search is false, but the width is above 1. Leave one out.", "use_beam_search"
            )
        if not searches and self.do_sample is False and self.temperature != 0:
            raise InvalidRequest("Forebay does not implement do_sample: false. Set temperature to 0.", "do_sample")
        settings["beam_width"] = 1 if width is None and (self.do_sample or self.use_beam_search is False) else width

    def _constraint(self) -> Constraint | None:
        constraints = self.constraints()
        if not constraints:
            return None
        field, *others = constraints
        if others:
            raise InvalidRequest(f"{field} and {others[0]} both constrain the output. Leave one out.", others[0])
        kind, value = constraints[field]
        return make_constraint(kind, value, field, self.is_strict(field))

    def is_strict(self, field: str) -> bool:
        """Whether a schema in this field is refused, and not relaxed, where a grammar cannot enforce all of it."""
        if field != "response_format":
            return True
        return self.response_format is not None and self.response_format.is_strict()

    def _token_limit(self) -> int | None:
        """Return the lowest of the limits that are given, except that max_completion_tokens replaces max_tokens."""
        standard = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
        limits = {name: getattr(self, name) for name in (standard, "max_output_tokens", "max_new_tokens")}
        if self.n_predict is not None:
            limits["n_predict"] = self.n_predict if self.n_predict >= 0 else NO_LIMIT
        if limits.get("max_tokens") == -1:  # The clients of LM Studio and llama.cpp write no limit this way.
            limits["max_tokens"] = NO_LIMIT
        for name, limit in limits.items():
            if limit == 0 and not self.echo:
                raise InvalidRequest(f"{name} must be at least 1, unless a completion has echo set.", name)
        return min((limit for limit in limits.values() if limit is not None), default=None)

    def _apply_synonyms(self, settings: dict[str, Any]) -> None:
        for synonym, name in SYNONYMS.items():
            value = getattr(self, synonym)
            if value is None or value == []:
                continue
            if settings[name] not in (None, [], value):
                raise InvalidRequest(f"{synonym} is another name for {name}, but they differ. Leave one out.", synonym)
            settings[name] = value

    def constraints(self) -> Constraints:
        for name, value in (self.structured_outputs or {}).items():
            if name not in StructuredOutputs.__struct_fields__:
                refuse(f"structured_outputs.{name[:64]}", value, False)
        options = convert(self.structured_outputs or {}, StructuredOutputs, "structured_outputs")
        asked: Constraints = {}
        if self.response_format:
            schema = self.response_format.given_schema()
            asked |= format_constraints("response_format", self.response_format.type, schema)
        if options.json_object:
            asked |= format_constraints("structured_outputs.json_object", "json_object", None)
        for name, kind in _CONSTRAINT_KINDS.items():
            asked[f"structured_outputs.{name}"] = kind, getattr(options, name)
            asked[f"guided_{name}"] = kind, getattr(self, f"guided_{name}")
        asked["json_schema"] = "json_schema", self.json_schema
        asked["grammar"] = "grammar", self.grammar or None  # llama.cpp's clients send "" for no grammar.
        return {name: (kind, value) for name, (kind, value) in asked.items() if value is not None}
