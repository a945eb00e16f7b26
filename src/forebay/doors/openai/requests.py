"""Request bodies, and their translation. Null is the same as leaving a field out, and unknown fields are ignored."""

from dataclasses import fields
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
from msgspec import Meta, Struct

from forebay.doors.http.bodies import invalid_field
from forebay.errors import InvalidRequest
from forebay.serving.prompts import Chat
from forebay.serving.request import Sampling
from forebay.text.messages import Turn, as_messages

TopCount = Annotated[int, Meta(ge=0, le=20)]

# Fields that would change the answer and are not implemented, with the values that ask for nothing.
UNIMPLEMENTED: dict[str, tuple[object, ...]] = {
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "structured_outputs": (),
    "structural_tag": (),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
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


class Body(_Unimplemented, kw_only=True):
    model: str | None = None

    def refuse_unimplemented(self) -> None:
        for name, harmless in UNIMPLEMENTED.items():
            if getattr(self, name) not in (None, *harmless):
                raise InvalidRequest(f"Forebay does not implement {name}. Leave it out.", name)


class Prompted(Body, kw_only=True):
    """The fields that shape a prompt."""

    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    add_special_tokens: bool | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    documents: Any = None
    reasoning_effort: str | None = None

    def chat(self, messages: list[Turn]) -> Chat:
        variables: dict[str, Any] = {"documents": self.documents, "reasoning_effort": self.reasoning_effort}
        if self.reasoning_effort == "none":
            variables["enable_thinking"] = False
        return Chat(
            as_messages(messages),
            add_generation_prompt=self.add_generation_prompt is not False,
            continue_final_message=bool(self.continue_final_message),
            template=self.chat_template,
            variables={k: v for k, v in variables.items() if v is not None} | (self.chat_template_kwargs or {}),
            add_special_tokens=bool(self.add_special_tokens),
        )


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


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

    def sampling(self) -> Sampling:
        if self.best_of not in (None, self.n or 1):
            raise InvalidRequest("Forebay does not implement best_of. Leave it out, or make it equal n.", "best_of")
        if self.stream and self.prompt_logprobs is not None:
            raise InvalidRequest("prompt_logprobs cannot be streamed. Set stream to false.", "prompt_logprobs")
        settings: dict[str, Any] = {field.name: getattr(self, field.name, None) for field in fields(Sampling)}
        settings |= self.scoring() | {"include_stop_token_in_output": self.include_stop_str_in_output}
        if self.max_completion_tokens is not None:
            settings["max_tokens"] = self.max_completion_tokens
        if settings["max_tokens"] == 0 and not self.echo:
            name = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
            raise InvalidRequest(f"{name} must be at least 1, unless a completion has echo set.", name)
        if isinstance(self.stop, str):
            settings["stop"] = [self.stop] if self.stop else []
        return Sampling(**{name: value for name, value in settings.items() if value is not None})

    def scoring(self) -> dict[str, int | None]:
        """Sampling's logprobs and prompt_logprobs, which the two APIs spell differently."""
        raise NotImplementedError


class Completion(Generate, kw_only=True):
    prompt: str | list[Any]
    logprobs: TopCount | None = None

    def scoring(self) -> dict[str, int | None]:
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

    def scoring(self) -> dict[str, int | None]:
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
