"""The types that describe responses in the OpenAPI document. Responses are written in pieces, and never take them."""

from typing import Any, Literal

from msgspec import Struct

from forebay.api.ollama.requests import OllamaMessage
from forebay.api.openai.schemas import ScoredToken


class OllamaError(Struct):
    error: str


class _Finished(Struct, kw_only=True):
    """Durations are in nanoseconds. A call that only loads or unloads a model has no counts or durations."""

    model: str
    created_at: str
    done: bool
    done_reason: Literal["stop", "length", "load", "unload"]
    total_duration: int = 0
    load_duration: int = 0
    prompt_eval_count: int = 0
    prompt_eval_duration: int = 0
    eval_count: int = 0
    eval_duration: int = 0
    logprobs: list[ScoredToken] = []


class OllamaChatResult(_Finished, kw_only=True):
    message: OllamaMessage


class OllamaGenerateResult(_Finished, kw_only=True):
    response: str
    thinking: str = ""


class OllamaEmbedResult(Struct):
    model: str
    embeddings: list[list[float]]
    prompt_eval_count: int = 0
    total_duration: int = 0


class OllamaEmbeddingsResult(Struct):
    embedding: list[float]


class OllamaDetails(Struct):
    """A field that is not known is empty."""

    parent_model: str
    format: str
    family: str
    families: list[str]
    parameter_size: str
    quantization_level: str


class _Entry(Struct):
    name: str
    model: str
    size: int
    digest: str
    details: OllamaDetails


class OllamaTag(_Entry):
    modified_at: str


class OllamaTags(Struct):
    models: list[OllamaTag]


class OllamaProcess(_Entry):
    expires_at: str
    size_vram: int
    context_length: int


class OllamaProcesses(Struct):
    models: list[OllamaProcess]


class OllamaShowResult(Struct):
    template: str
    parameters: str
    details: OllamaDetails
    model_info: dict[str, Any]
    capabilities: list[str]
    modified_at: str


class OllamaVersion(Struct):
    version: str
    forebay_version: str
