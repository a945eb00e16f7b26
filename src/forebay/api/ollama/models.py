"""The routes that describe the server and its models: /api/tags, /api/ps, /api/show and /api/version."""

import hashlib
from contextlib import ExitStack, suppress

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from forebay.api import VERSION
from forebay.api.ollama.protocol import timestamp
from forebay.api.ollama.requests import OllamaShow
from forebay.api.transport.http.json_post import ModelApi
from forebay.api.transport.http.responses import json_response
from forebay.api.transport.routes import Json
from forebay.runtime.errors import InvalidRequest
from forebay.serving.listing import ListedModel
from forebay.serving.request import Chat
from forebay.serving.service import ModelService

OLLAMA_VERSION = "0.14.0"
"""Clients choose features by the version, so they are told that of the Ollama whose API this follows."""
NEVER = "2262-01-01T00:00:00Z"
"""No model is unloaded for being idle. This time still fits in the 64-bit nanoseconds that some clients use."""
PARAMETERS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repeat_penalty": "repetition_penalty",
    "num_predict": "max_new_tokens",
}
"""Maps Ollama's options to the fields of a generation config."""


async def version(api: ModelApi, request: Request, send: Send) -> Response:
    return json_response({"version": OLLAMA_VERSION, "forebay_version": VERSION})


async def list_tags(api: ModelApi, request: Request, send: Send) -> Response:
    tags = []
    for model in api.registry.models:
        service = model.service
        fields = {"size": _weight_bytes(service) if service else 0, "modified_at": timestamp(model.created)}
        tags += [_entry(name, model) | fields for name in (*model.names, *model.adapters)]
    return json_response({"models": tags})


async def list_loaded(api: ModelApi, request: Request, send: Send) -> Response:
    loaded = []
    for model in api.registry.models:
        if model.service:
            gpu = model.service.plan.gpu
            gpu_bytes = gpu.budget if gpu else 0
            fields = {
                "size": model.used_bytes + gpu_bytes,
                "size_vram": gpu_bytes,
                "expires_at": NEVER,
                "context_length": model.service.limits.max_model_len,
            }
            loaded.append(_entry(model.name, model) | fields)
    return json_response({"models": loaded})


async def show(service: ModelService, body: OllamaShow, held: ExitStack) -> Json:
    limits = service.limits
    defaults = {option: getattr(limits.defaults, field) for option, field in PARAMETERS.items()}
    parameters = defaults | {"num_ctx": limits.max_model_len}
    return {
        "template": service.prompts.templates.default or "",
        "parameters": "\n".join(f"{name} {value}" for name, value in parameters.items() if value is not None),
        "details": _details(service.source, limits.model_type),
        "model_info": {
            "general.architecture": limits.model_type,
            "general.basename": service.name,
            f"{limits.model_type}.context_length": limits.max_model_len,
            f"{limits.model_type}.embedding_length": limits.hidden_size,
            f"{limits.model_type}.vocab_size": limits.vocab,
        },
        "capabilities": await _capabilities(service),
        "modified_at": timestamp(service.created),
    }


async def _capabilities(service: ModelService) -> list[str]:
    if service.limits.pooling:
        return ["embedding"] if service.task == "embedding" else []
    capabilities = ["completion", "vision"] if service.limits.images else ["completion"]
    with suppress(InvalidRequest):  # The model has no usable chat template.
        chat = Chat([{"role": "user", "content": "Hi"}], variables={"enable_thinking": True})
        reply_format = (await service.prompts.render(chat, service.prompts.templates)).reply_format
        capabilities.append("tools")  # A template that knows nothing of tools has them listed in its prompt.
        if reply_format and reply_format.thinking in ("possible", "begun"):
            capabilities.append("thinking")
    return capabilities


def _entry(name: str, model: ListedModel) -> Json:
    """Clients use the digest as a key, so each name has its own. It says nothing about the weights."""
    tagged = name if ":" in name else f"{name}:latest"
    return {
        "name": tagged,
        "model": tagged,
        "digest": hashlib.sha256(name.encode(errors="replace")).hexdigest(),
        "details": _details(model.spec.source, model.service.limits.model_type if model.service else ""),
    }


def _details(source: str, family: str) -> Json:
    return {
        "parent_model": "",
        "format": "gguf" if "gguf" in source.lower() else "safetensors",
        "family": family,
        "families": [family] if family else [],
        "parameter_size": "",
        "quantization_level": "",
    }


def _weight_bytes(service: ModelService) -> int:
    return (service.plan.gpu or service.plan.inputs.footprint).weights
