"""Request bodies, and their translation. Null is the same as leaving a field out, and unknown fields are ignored."""

from dataclasses import fields
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
from msgspec import Meta, Struct

from forebay.doors.http.bodies import invalid_field
from forebay.errors import InvalidRequest
from forebay.serving.prompts import Chat
from forebay.serving.sampling import FullSampling, Sampling
from forebay.text.messages import Turn, as_messages
from forebay.text.tools import Choice, read_tools

TopCount = Annotated[int, Meta(ge=0, le=20)]
Schema = dict[str, Any] | bool | str
Constraints = dict[str, tuple[str, object]]
"""For each field that asks for one, its name in FullSampling and its value."""

# Fields that would change the answer and are not implemented, with the values that ask for nothing.
UNIMPLEMENTED: dict[str, tuple[object, ...]] = {
    "functions": ([],),
    "function_call": ("none", "auto"),
    "structural_tag": (),
    "guided_whitespace_pattern": (),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "suffix": ("",),
    "truncate_prompt_tokens": (),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "logits_processors": ([],),
    "prompt_embeds": (),
    "return_tokens_as_token_ids": (False,),
    "modalities": (["text"],),
    "audio": (),
    "web_search_options": (),
}
if TYPE_CHECKING:
    _Unimplemented = Struct
else:
    _Unimplemented = msgspec.defstruct("_Unimplemented", [(name, Any, None) for name in UNIMPLEMENTED], kw_only=True)


def refuse(name: str, value: object, *harmless: object) -> None:
    if value not in (None, *harmless):
        raise InvalidRequest(f"Forebay does not implement {name}. Leave it out.", name)


def schema_format(name: str, kind: str, schema: Schema | None) -> Constraints:
    match kind:
        case "text":
            return {}
        case "json_object":
            return {name: ("json_schema", {"type": "object"})}
        case "json_schema" if schema is not None:
            return {name: ("json_schema", schema)}
        case "json_schema":
            raise InvalidRequest(f"{name} has type json_schema, but no schema. Add one.", name)
    raise InvalidRequest(
        f"Forebay does not implement a {name} of type {kind[:64]}. Use text, json_object or json_schema.", name
    )


class Body(_Unimplemented, kw_only=True):
    model: str | None = None

    def refuse_unimplemented(self) -> None:
        for name, harmless in UNIMPLEMENTED.items():
            refuse(name, getattr(self, name), *harmless)


class Prompted(Body, kw_only=True):
    """The fields that shape a prompt."""

    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    add_special_tokens: bool | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    documents: Any = None
    reasoning_effort: str | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: Choice | None = None
    parallel_tool_calls: bool | None = None

    def effort(self) -> str | None:
        return self.reasoning_effort

    def offer(self) -> tuple[list[dict[str, Any]] | None, Choice | None]:
        """tools and tool_choice, as a chat spells them."""
        return self.tools, self.tool_choice

    def chat(self, messages: list[Turn]) -> Chat:
        variables: dict[str, Any] = {"documents": self.documents, "reasoning_effort": self.effort()}
        if self.effort() == "none":
            variables["enable_thinking"] = False
        return Chat(
            as_messages(messages),
            add_generation_prompt=self.add_generation_prompt is not False,
            continue_final_message=bool(self.continue_final_message),
            template=self.chat_template,
            variables={k: v for k, v in variables.items() if v is not None} | (self.chat_template_kwargs or {}),
            add_special_tokens=bool(self.add_special_tokens),
            tools=read_tools(*self.offer(), self.parallel_tool_calls),
        )


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class NamedSchema(Struct):
    schema: Schema | None = None


class ResponseFormat(Struct):
    type: str
    json_schema: NamedSchema | None = None


class StructuredOutputs(Struct):
    json: Schema | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None


class Generate(Prompted, kw_only=True):
    n: int | None = None
    best_of: int | None = None
    max_tokens: int | None = None
    max_completion_tokens: Annotated[int, Meta(ge=0)] | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    typical_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    stop: str | list[str] | None = None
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

    def sampling(self) -> FullSampling:
        if self.best_of not in (None, self.n or 1):
            raise InvalidRequest("Forebay does not implement best_of. Leave it out, or make it equal n.", "best_of")
        if self.stream and self.prompt_logprobs is not None:
            raise InvalidRequest("prompt_logprobs cannot be streamed. Set stream to false.", "prompt_logprobs")
        settings: dict[str, Any] = {field.name: getattr(self, field.name, None) for field in fields(Sampling)}
        settings |= self.settings() | {"include_stop_token_in_output": self.include_stop_str_in_output}
        if self.max_completion_tokens is not None:
            settings["max_tokens"] = self.max_completion_tokens
        if settings["max_tokens"] == 0 and not self.echo:
            name = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
            raise InvalidRequest(f"{name} must be at least 1, unless a completion has echo set.", name)
        if isinstance(self.stop, str):
            settings["stop"] = [self.stop] if self.stop else []
        if len(constraints := self.constraints()) > 1:
            first, second, *_ = constraints
            raise InvalidRequest(f"{first} and {second} both constrain the output. Leave one out.", second)
        for name, (kind, value) in constraints.items():
            settings |= {kind: value, "constraint_field": name}
        return FullSampling(**{name: value for name, value in settings.items() if value is not None})

    def settings(self) -> dict[str, Any]:
        """Those of Sampling's fields that each API spells in its own way."""
        raise NotImplementedError

    def constraints(self) -> Constraints:
        for name, value in (self.structured_outputs or {}).items():
            if name not in StructuredOutputs.__struct_fields__:
                refuse(f"structured_outputs.{name[:64]}", value, False)
        try:
            options = msgspec.convert(self.structured_outputs or {}, StructuredOutputs)
        except msgspec.ValidationError as error:
            raise invalid_field(error, within="structured_outputs") from None
        asked: Constraints = {}
        if format := self.response_format:
            asked |= schema_format("response_format", format.type, (format.json_schema or NamedSchema()).schema)
        if options.json_object:
            asked |= schema_format("structured_outputs.json_object", "json_object", None)
        for name, kind in {"json": "json_schema", "regex": "regex", "choice": "choice", "grammar": "grammar"}.items():
            asked[f"structured_outputs.{name}"] = kind, getattr(options, name)
            asked[f"guided_{name}"] = kind, getattr(self, f"guided_{name}")
        return {name: (kind, value) for name, (kind, value) in asked.items() if value is not None}


class Completion(Generate, kw_only=True):
    prompt: str | list[Any]
    logprobs: TopCount | None = None

    def refuse_unimplemented(self) -> None:
        super().refuse_unimplemented()
        if self.tools or self.tool_choice not in (None, "none", "auto"):
            name = "tools" if self.tools else "tool_choice"
            raise InvalidRequest(f"A completion takes no {name}. Use /v1/chat/completions.", name)

    def settings(self) -> dict[str, Any]:
        wanted = [top for top in (self.prompt_logprobs, self.logprobs if self.echo else None) if top is not None]
        return {"logprobs": self.logprobs, "prompt_logprobs": max(wanted, default=None)}

    def batch(self) -> list[Any]:
        """Prompts that are all text or all lists of ids."""
        if isinstance(self.prompt, str):
            return [self.prompt]
        first = self.prompt[0] if self.prompt else 0
        kind: Any = list[str] if isinstance(first, str) else list[list[int]] if isinstance(first, list) else list[int]
        try:
            checked: list[Any] = msgspec.convert(self.prompt, kind)
        except msgspec.ValidationError as error:
            raise invalid_field(error, within="prompt") from None
        return checked if isinstance(first, str | list) else [checked]


class ChatCompletion(Generate, kw_only=True):
    messages: list[Turn]
    logprobs: bool | None = None
    top_logprobs: TopCount | None = None

    def settings(self) -> dict[str, Any]:
        if self.echo:
            raise InvalidRequest("Forebay does not implement echo for chats. Use /v1/completions.", "echo")
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs set to true.", "top_logprobs")
        return {"logprobs": (self.top_logprobs or 0) if self.logprobs else None}


class Tokenize(Prompted, kw_only=True):
    prompt: str | None = None
    messages: list[Turn] | None = None
    return_token_strs: bool | None = None

    def source(self) -> str | Chat:
        if self.prompt is not None and self.messages is None:
            return self.prompt
        if self.messages is not None and self.prompt is None:
            return self.chat(self.messages)
        raise InvalidRequest("Send either prompt or messages.", "prompt")


class Detokenize(Body, kw_only=True):
    tokens: list[int]
