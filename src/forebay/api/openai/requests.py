"""Request bodies, and their translation to a `ModelRequest`.

Null is the same as leaving a field out, and unknown fields are ignored.
"""

import sys
from collections.abc import Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from forebay.api.transport.http.bodies import invalid_field
from forebay.api.transport.http.json_post import adapter_name
from forebay.inputs.chat.messages import Message, Turn, as_messages
from forebay.inputs.tools import Choice, Tools, read_tools
from forebay.outputs.grammars import Constraint, Kind
from forebay.runtime.errors import InvalidRequest
from forebay.serving.request import Chat, ModelInput, ModelRequest, Quirks
from forebay.serving.sampling import Sampling, make_constraint

NO_LIMIT = sys.maxsize
TopCount = Annotated[int, Meta(ge=0, le=20)]
Schema = dict[str, Any] | bool | str
Constraints = dict[str, tuple[Kind, object]]
"""Maps each field that asks for a constraint to the constraint's kind and its value."""
_CONSTRAINT_KINDS: dict[str, Kind] = {"json": "json_schema", "regex": "regex", "choice": "choice", "grammar": "grammar"}

# A request that lists llama.cpp's default samplers asks for no more than one that leaves the field out.
_LLAMA_CPP_DEFAULT_SAMPLERS = (
    ["dry", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"],
    ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"],
)
# These fields would change the answer and are not implemented. Each is listed with the values that ask for nothing.
UNIMPLEMENTED: dict[str, tuple[object, ...]] = {
    "functions": ([],),
    "function_call": ("none", "auto"),
    "structural_tag": (),
    "guided_whitespace_pattern": (),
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
    "moderation": (),
    "verbosity": ("medium",),
    # vLLM
    "include_reasoning": (True,),
    "logprob_token_ids": ([],),
    "repetition_detection": (),
    "thinking_token_budget": (-1,),
    "vllm_xargs": ({},),
    "watermarking": (False,),
    # llama.cpp. Settings such as mirostat_tau and dry_base do nothing while their sampler is off, so they may pass.
    "adaptive_target": (-1,),
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "grammar_lazy": (False,),
    "lora": ([],),
    "min_keep": (0, 1),
    "mirostat": (0,),
    "n_cmpl": (1,),
    "n_indent": (0,),
    "n_probs": (0,),
    "post_sampling_probs": (False,),
    "reasoning_budget_tokens": (-1,),
    "reasoning_format": ("auto", "deepseek"),
    "samplers": ([], "", *_LLAMA_CPP_DEFAULT_SAMPLERS),
    "t_max_predict_ms": (0, -1),
    "tfs_z": (1,),
    "thinking_budget_tokens": (-1,),
    "top_n_sigma": (0, -1),
    "xtc_probability": (0,),
    # These are other servers' fields, which a client that is written for several servers sends too.
    "ebnf": ("",),
    "mirostat_mode": (0,),
    "regex": ("",),
    "stop_regex": ("", []),
    "system": ("",),
    "top_a": (0,),
}
UNIMPLEMENTED_IN_RESPONSES: dict[str, tuple[object, ...]] = {
    "conversation": (),
    "background": (False,),
    "prompt": (),
    "context_management": ([],),
    "truncation": ("disabled",),
    "top_logprobs": (0,),
    "prompt_logprobs": (),
    "return_token_ids": (False,),
    "echo": (False,),
    "n": (1,),
}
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
if TYPE_CHECKING:
    _Unimplemented = Struct
else:
    _Unimplemented = msgspec.defstruct("_Unimplemented", [(name, Any, None) for name in UNIMPLEMENTED], kw_only=True)


def open_schema(struct: type[Struct]) -> Meta:
    """Describe a dict by a struct's fields. Decoding it as that struct would drop any other fields that it has."""
    _, schemas = msgspec.json.schema_components([struct])

    def inlined(value: Any) -> Any:
        if isinstance(value, dict) and "$ref" in value:
            return inlined(schemas[value["$ref"].rpartition("/")[2]])
        if isinstance(value, dict):
            return {key: inlined(item) for key, item in value.items()}
        return list(map(inlined, value)) if isinstance(value, list) else value

    return Meta(extra_json_schema=inlined(schemas[struct.__name__]))


Messages = list[Annotated[Message, open_schema(Turn)]]


def convert(value: object, to_type: Any, field: str) -> Any:
    """Convert one field's value, or refuse it by the field's name."""
    try:
        return msgspec.convert(value, to_type)
    except msgspec.ValidationError as error:
        raise invalid_field(error, within=field) from None


def refuse(name: str, value: object, *harmless: object) -> None:
    if value not in (None, *harmless):
        raise InvalidRequest(f"Forebay does not implement {name}. Leave it out.", name)


def refuse_penalty_window(name: str, tokens: float | None) -> None:
    if tokens not in (None, -1):
        raise InvalidRequest(
            f"Forebay does not implement {name}: penalties have no window. Leave it out, or set it to -1.", name
        )


def chat_logprobs(logprobs: bool | None, top_logprobs: int | None) -> int | None:
    """Translate a chat's two fields to `Sampling.logprobs`."""
    if top_logprobs and not logprobs:
        raise InvalidRequest("top_logprobs needs logprobs set to true.", "top_logprobs")
    return (top_logprobs or 0) if logprobs else None


def format_constraints(name: str, format_type: str, schema: Schema | None) -> Constraints:
    """Translate a response format, which is in the field `name`."""
    match format_type:
        case "text" if schema is None:
            return {}
        case "text":
            raise InvalidRequest(f"{name} has a schema, but its type is text. Set the type to json_schema.", name)
        case "json_object" if schema is None or schema == {}:
            return {name: ("json_schema", {"type": "object"})}
        case "json_object" | "json_schema" if schema is not None:
            return {name: ("json_schema", schema)}
        case "json_schema":
            raise InvalidRequest(f"{name} has type json_schema, but no schema. Add one.", name)
    raise InvalidRequest(
        f"Forebay does not implement a {name} of type {format_type[:64]}. Use text, json_object or json_schema.", name
    )


class Body(_Unimplemented, kw_only=True):
    model: str | None = None

    def refuse_unimplemented(self) -> None:
        for name, harmless in UNIMPLEMENTED.items():
            refuse(name, getattr(self, name), *harmless)


class Reasoning(Struct):
    effort: str | None = None
    summary: str | None = None
    enabled: bool | None = None
    exclude: bool | None = None
    max_tokens: int | None = None


class ThinkingSwitch(Struct):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None


class PromptBody(Body, kw_only=True):
    """The fields that shape a prompt."""

    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    add_special_tokens: bool | None = None
    split_special_tokens: bool | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    documents: Any = None
    reasoning_effort: str | None = None
    reasoning: Reasoning | None = None
    enable_thinking: bool | None = None
    thinking: ThinkingSwitch | bool | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: Choice | None = None
    parallel_tool_calls: bool | None = None

    def effort(self) -> str | None:
        return (self.reasoning and self.reasoning.effort) or self.reasoning_effort

    def wants_thinking(self) -> bool | None:
        """Return the value of the first field that turns thinking on or off, if the request has any."""
        if self.effort() == "none":
            return False
        thinking = self.thinking.type != "disabled" if isinstance(self.thinking, ThinkingSwitch) else self.thinking
        switches = (self.enable_thinking, thinking, self.reasoning.enabled if self.reasoning else None)
        return next((on for on in switches if on is not None), None)

    def refuse_unimplemented(self) -> None:
        super().refuse_unimplemented()
        if self.reasoning:
            refuse("reasoning.max_tokens", self.reasoning.max_tokens)
            refuse("reasoning.exclude", self.reasoning.exclude, False)
        if isinstance(self.thinking, ThinkingSwitch):
            refuse("thinking.budget_tokens", self.thinking.budget_tokens)

    def refuse_splitting(self) -> None:
        """Call this for a request that has a plain prompt."""
        if self.split_special_tokens:
            raise InvalidRequest(
                "split_special_tokens applies only to messages. Leave it out, or send a chat.", "split_special_tokens"
            )

    def chat_tools(self) -> Tools | None:
        return read_tools(self.tools, self.tool_choice, self.parallel_tool_calls)

    def to_chat(self, messages: list[Message]) -> Chat:
        convert(messages, list[Turn], "messages")
        variables = {
            "documents": self.documents,
            "reasoning_effort": self.effort(),
            "enable_thinking": self.wants_thinking(),
        }
        variables = {name: value for name, value in variables.items() if value is not None}
        return Chat(
            as_messages(messages),
            add_generation_prompt=self.add_generation_prompt is not False,
            continue_final_message=bool(self.continue_final_message),
            template=self.chat_template,
            variables=variables | (self.chat_template_kwargs or {}),
            add_special_tokens=bool(self.add_special_tokens),
            tools=self.chat_tools(),
            may_call=self.tool_choice != "none",
            split_special_tokens=self.split_special_tokens is not False,
        )


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class NamedSchema(Struct):
    schema: Schema | None = None
    strict: bool | None = None


class ResponseFormat(Struct):
    type: str
    json_schema: NamedSchema | None = None
    schema: Schema | None = None
    """llama.cpp's clients put the schema here."""
    strict: bool | None = None

    def is_strict(self) -> bool:
        return bool(self.strict or (self.json_schema and self.json_schema.strict))

    def given_schema(self) -> Schema | None:
        nested = self.json_schema.schema if self.json_schema else None
        if nested is not None and self.schema not in (None, nested):
            raise InvalidRequest("response_format has two different schemas. Leave one out.", "response_format")
        return self.schema if nested is None else nested


class StructuredOutputs(Struct):
    json: Schema | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None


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


class Completion(GenerationBody, kw_only=True):
    prompt: str | list[Any]
    logprobs: TopCount | None = None

    def refuse_unimplemented(self) -> None:
        super().refuse_unimplemented()
        self.refuse_splitting()
        if self.tools or self.tool_choice not in (None, "none", "auto"):
            name = "tools" if self.tools else "tool_choice"
            raise InvalidRequest(f"A completion takes no {name}. Use /v1/chat/completions.", name)

    def own_settings(self) -> dict[str, Any]:
        wanted = [top for top in (self.prompt_logprobs, self.logprobs if self.echo else None) if top is not None]
        return {"logprobs": self.logprobs, "prompt_logprobs": max(wanted, default=None)}

    def inputs(self) -> Sequence[ModelInput]:
        """Return prompts that are all texts or all lists of ids."""
        if isinstance(self.prompt, str):
            return [self.prompt]
        first = self.prompt[0] if self.prompt else None
        if not isinstance(first, str | list):
            return [convert(self.prompt, list[int], "prompt")]
        batch: list[ModelInput] = convert(
            self.prompt, list[str] if isinstance(first, str) else list[list[int]], "prompt"
        )
        return batch


class ChatCompletion(GenerationBody, kw_only=True):
    messages: Messages
    logprobs: bool | None = None
    top_logprobs: TopCount | None = None

    def own_settings(self) -> dict[str, Any]:
        if self.echo:
            raise InvalidRequest("Forebay does not implement echo for chats. Use /v1/completions.", "echo")
        return {"logprobs": chat_logprobs(self.logprobs, self.top_logprobs)}


class Tokenize(PromptBody, kw_only=True):
    prompt: str | None = None
    messages: Messages | None = None
    return_token_strs: bool | None = None

    def input(self) -> str | Chat:
        if self.prompt is not None and self.messages is None:
            self.refuse_splitting()
            return self.prompt
        if self.messages is not None and self.prompt is None:
            return self.to_chat(self.messages)
        raise InvalidRequest("Send either prompt or messages.", "prompt")


class Detokenize(Body, kw_only=True):
    tokens: list[int]


class Unload(Body, kw_only=True):
    lora_name: str


class Load(Unload, kw_only=True):
    lora_path: str
    load_inplace: bool | None = None
