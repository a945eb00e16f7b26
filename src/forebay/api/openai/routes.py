"""The table of OpenAI's routes, with the handlers of those that run no model."""

from collections.abc import Sequence
from contextlib import ExitStack

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from forebay.api.openai import schemas
from forebay.api.openai.completions import chat, complete
from forebay.api.openai.embeddings import Embed, embed
from forebay.api.openai.logprobs import token_label
from forebay.api.openai.protocol import OPENAI
from forebay.api.openai.requests import ChatCompletion, Completion, Detokenize, Load, Tokenize, Unload
from forebay.api.transport.access import AccessLevel
from forebay.api.transport.http.json_post import LLM_REQUEST, ModelApi, json_post
from forebay.api.transport.http.responses import EVENT_STREAM, Items, Text, json_response
from forebay.api.transport.http.router import HttpRoute
from forebay.api.transport.routes import Json, Operation, Route
from forebay.engine.messages import Ids
from forebay.outputs.detokenizer import spell
from forebay.runtime.errors import Code, ForebayError, InvalidRequest
from forebay.serving.registry import ModelRegistry
from forebay.serving.resources.loras import LoraRegistry
from forebay.serving.service import ModelService


async def tokenize(service: ModelService, body: Tokenize, held: ExitStack) -> Json:
    add_special_tokens = body.add_special_tokens is not False
    [prompt] = await service.tokenize([body.input()], add_special_tokens, body.adapter_name(service.name))
    ids = await _hold_ids(service, prompt.ids, held)
    answer: Json = {"count": len(ids), "max_model_len": service.limits.max_model_len, "tokens": Items(ids)}
    if body.return_token_strs:
        answer["token_strs"] = Items(token_label(service.tokenizer, token) for token in ids)
    return answer


async def detokenize(service: ModelService, body: Detokenize, held: ExitStack) -> Json:
    service.limits.check_ids(body.tokens, "tokens")
    return {"prompt": Text(spell(service.tokenizer, await _hold_ids(service, body.tokens, held)))}


async def _hold_ids(service: ModelService, ids: Sequence[int], held: ExitStack) -> Ids:
    """Return a compact copy, which stays charged for as long as the client takes to read the response."""
    held.enter_context(await service.reserve_in_queue(4 * len(ids), "tokens"))
    return Ids(ids)


async def load_lora(service: ModelService, body: Load, held: ExitStack) -> str:
    loras = _changeable_loras(service)
    if body.lora_name == service.name:
        raise InvalidRequest("lora_name is the model's own name. Choose another.", "lora_name")
    await loras.load(body.lora_name, body.lora_path, bool(body.load_inplace))
    return "The adapter is loaded."


async def unload_lora(service: ModelService, body: Unload, held: ExitStack) -> str:
    _changeable_loras(service).unload(body.lora_name)
    return "The adapter is unloaded."


def _changeable_loras(service: ModelService) -> LoraRegistry:
    if not (service.loras and service.loras.changeable):
        raise ForebayError(
            "This server's adapters cannot be changed. Start it with --allow-lora-loading.", code=Code.PERMISSION_DENIED
        )
    return service.loras


async def tokenizer_info(api: ModelApi, request: Request, send: Send) -> Response:
    prompts = api.registry.find(request.query_params.get("model")).prompts
    return json_response({**prompts.tokenizer.special_tokens, "chat_template": prompts.templates.default})


async def list_models(api: ModelApi, request: Request, send: Send) -> Response:
    return json_response({"object": "list", "data": list(_model_cards(api.registry).values())})


async def describe_model(api: ModelApi, request: Request, send: Send) -> Response:
    name = request.path_params["name"]
    service = api.registry.find(name)
    return json_response(_model_cards(api.registry)[name or service.name])


def _model_cards(registry: ModelRegistry) -> dict[str, Json]:
    cards = {service.name: _model_card(service) for service in registry.services}
    main = registry.default
    if main and main.loras:
        for name, lora in main.loras.named.items():
            cards.setdefault(name, _model_card(main) | {"id": name, "root": lora.source, "parent": main.name})
    return cards


def _model_card(service: ModelService) -> Json:
    return {
        "id": service.name,
        "object": "model",
        "created": service.created,
        "owned_by": "forebay",
        "root": service.source,
        "parent": None,
        "max_model_len": service.limits.max_model_len,
    }


ROUTES: list[HttpRoute[ModelApi]] = [
    json_post(
        "/v1/chat/completions",
        chat,
        AccessLevel.WORK,
        OPENAI,
        Operation(
            "Reply to a chat",
            schemas.ChatResult,
            ChatCompletion,
            media_types=(EVENT_STREAM,),
            example={"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8},
        ),
        span_name=LLM_REQUEST,
    ),
    json_post(
        "/v1/completions",
        complete,
        AccessLevel.WORK,
        OPENAI,
        Operation(
            "Continue a text",
            schemas.CompletionResult,
            Completion,
            media_types=(EVENT_STREAM,),
            example={"prompt": "Once upon a time"},
        ),
        span_name=LLM_REQUEST,
    ),
    json_post(
        "/v1/embeddings",
        embed,
        AccessLevel.WORK,
        OPENAI,
        Operation("Embed texts", schemas.EmbeddingList, Embed, example={"input": "Hello"}),
        span_name=LLM_REQUEST,
        tasks=("embedding",),
    ),
    json_post(
        "/v1/load_lora_adapter",
        load_lora,
        AccessLevel.CHANGE,
        OPENAI,
        Operation("Load a LoRA adapter", body=Load, media_types=("text/plain",)),
    ),
    json_post(
        "/v1/unload_lora_adapter",
        unload_lora,
        AccessLevel.CHANGE,
        OPENAI,
        Operation("Unload a LoRA adapter", body=Unload, media_types=("text/plain",)),
    ),
    json_post(
        "/tokenize",
        tokenize,
        AccessLevel.WORK,
        OPENAI,
        Operation("Tokenize a text or a chat", schemas.Tokens, Tokenize, example={"prompt": "Hello"}),
    ),
    json_post(
        "/detokenize",
        detokenize,
        AccessLevel.WORK,
        OPENAI,
        Operation("Spell tokens", schemas.Detokenized, Detokenize, example={"tokens": [72, 105]}),
    ),
    Route(
        "GET",
        "/tokenizer_info",
        tokenizer_info,
        access=AccessLevel.READ,
        protocol=OPENAI,
        operation=Operation("Special tokens and chat template", Json, query=("model",)),
    ),
    Route(
        "GET",
        "/v1/models",
        list_models,
        access=AccessLevel.READ,
        protocol=OPENAI,
        operation=Operation("List models and adapters", schemas.ModelList),
    ),
    Route(
        "GET",
        "/v1/models/{name:path}",
        describe_model,
        access=AccessLevel.READ,
        protocol=OPENAI,
        operation=Operation("Describe a model or an adapter", schemas.ModelCard),
    ),
]
