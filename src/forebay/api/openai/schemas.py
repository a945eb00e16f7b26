"""The types that describe responses in the OpenAPI document.

Responses are written in pieces, and never take these forms. The tests check real ones against these types, and allow
no field that is not here.
"""

from typing import Any, Literal

from msgspec import Struct

from forebay.api.openai.unimplemented import UNIMPLEMENTED, UNIMPLEMENTED_IN_RESPONSES
from forebay.api.transport.routes import Json
from forebay.config.validation import limits_of
from forebay.serving.sampling import Sampling


class Fault(Struct):
    message: str
    type: str
    param: str | None
    code: str | None


class OpenAIError(Struct):
    error: Fault


class ModelCard(Struct):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    root: str
    parent: str | None
    max_model_len: int | None
    status: Literal["unloaded", "loading", "ready", "unloading", "failed"]


class ModelList(Struct):
    object: Literal["list"]
    data: list[ModelCard]


class CachedTokens(Struct):
    cached_tokens: int


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: CachedTokens


class Ranked(Struct):
    logprob: float
    rank: int
    decoded_token: str


class _Choice(Struct, kw_only=True):
    index: int
    finish_reason: Literal["stop", "length", "tool_calls"]
    stop_reason: str | int | None
    beam_score: float = 0
    token_ids: list[int] = []


class _Answer(Struct, kw_only=True):
    id: str
    created: int
    model: str
    usage: Usage


class CompletionLogprobs(Struct):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(_Choice, kw_only=True):
    text: str
    logprobs: CompletionLogprobs | None
    prompt_logprobs: list[dict[str, Ranked] | None] = []
    prompt_token_ids: list[int] = []


class CompletionResult(_Answer, kw_only=True):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]


class Alternative(Struct):
    token: str
    logprob: float
    bytes: list[int]


class ScoredToken(Alternative):
    top_logprobs: list[Alternative]


class ChatLogprobs(Struct):
    content: list[ScoredToken]


class FunctionCall(Struct):
    name: str
    arguments: str


class ToolCall(Struct):
    id: str
    type: Literal["function"]
    function: FunctionCall


class Reply(Struct):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    reasoning: str = ""
    reasoning_content: str = ""
    tool_calls: list[ToolCall] = []


class ChatChoice(_Choice, kw_only=True):
    message: Reply
    logprobs: ChatLogprobs | None


class ChatResult(_Answer, kw_only=True):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    prompt_logprobs: list[dict[str, Ranked] | None] = []
    prompt_token_ids: list[int] = []


class Embedding(Struct):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class EmbeddingList(Struct):
    object: Literal["list"]
    model: str
    data: list[Embedding]
    usage: dict[str, int]


class Tokens(Struct):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] = []


class Detokenized(Struct):
    prompt: str


def refine_schemas(schemas: dict[str, Json]) -> None:
    """Leave out the fields that exist only to be refused, and put in the limits of `Sampling`."""
    for name, schema in schemas.items():
        fields = schema.get("properties", {})
        if UNIMPLEMENTED.keys() <= fields.keys():
            for refused in (*UNIMPLEMENTED, *(UNIMPLEMENTED_IN_RESPONSES if name == "CreateResponse" else ())):
                if fields.get(refused) == {"default": None}:  # A field with a type is this request's own.
                    del fields[refused]
    for name in ("Completion", "ChatCompletion", "CreateResponse"):
        for key, field in schemas[name]["properties"].items():
            for option in field.get("anyOf", ()):
                option |= _limits(key, option.get("type"))


def _limits(key: str, kind: Any) -> Json:
    """Return the limits of Sampling's field `key` as the keywords of a JSON schema of the type `kind`."""
    limits = limits_of(Sampling).get(key)
    if limits is None or (key, kind) == ("stop", "string"):
        return {}
    bounds = {"minimum": limits.ge, "maximum": limits.le}
    keywords: dict[str, Json] = {
        "integer": bounds,
        "number": bounds,
        "array": {"maxItems": limits.max_length},
        "object": {"maxProperties": limits.max_length},
        "string": {"maxLength": limits.max_length},
    }
    return {keyword: limit for keyword, limit in keywords.get(kind, {}).items() if limit is not None}
