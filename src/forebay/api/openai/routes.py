"""The table of OpenAI's routes, with the handlers of those that run no model."""

from collections.abc import Sequence
from contextlib import ExitStack

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import Send

from forebay.api.openai import schemas
from forebay.api.openai.completions import chat, complete
from forebay.api.openai.embeddings import Embed, embed
from forebay.api.openai.logprobs import token_label
from forebay.api.openai.protocol import OPENAI
from forebay.api.openai.requests import ChatCompletion, Completion, Detokenize, Load, Tokenize, Unload
from forebay.api.transport.access import AccessLevel
from forebay.api.transport.http.json_post import LLM_REQUEST, ModelApi, adapter_name, json_post
from forebay.api.transport.http.responses import EVENT_STREAM, Items, Text, json_response
from forebay.api.transport.http.router import HttpRoute
from forebay.api.transport.routes import Json, Operation, Route
from forebay.engine.messages import Ids
from forebay.outputs.detokenizer import spell
from forebay.runtime.errors import Code, ForebayError, InvalidRequest, quoted
from forebay.serving.listing import ListedModel
from forebay.serving.registry import ModelRegistry
from forebay.serving.resources.loras import LoraRegistry
from forebay.serving.service import ModelService


async def tokenize(service: ModelService, body: Tokenize, held: ExitStack) -> Json:
    add_special_tokens = body.add_special_tokens is not False
    [prompt] = await service.tokenize([body.input()], add_special_tokens, adapter_name(body.model, service.name))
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


async def load_lora(api: ModelApi, request: Request, send: Send) -> Response:
    with ExitStack() as parsed:
        body, _ = await api.bodies.read(request, Load, parsed)
        body.refuse_unimplemented()
        candidates = _changeable_loras(api.registry, body.model)
        if len(candidates) > 1:
            names = " or ".join(map(repr, candidates))
            raise InvalidRequest(f"Several models take adapters. Give the base model, {names}, as model.", "model")
        [(base, loras)] = candidates.items()
        taken = _model_cards(api.registry).get(body.lora_name)
        if taken and body.lora_name not in loras.named:
            owner = taken["parent"] or taken["id"]
            whose = "the model's own name" if owner == base else f"a name of the model {owner!r}"
            raise InvalidRequest(f"lora_name is {whose}. Choose another.", "lora_name")
        await loras.load(body.lora_name, body.lora_path, bool(body.load_inplace))
    return PlainTextResponse("The adapter is loaded.")


async def unload_lora(api: ModelApi, request: Request, send: Send) -> Response:
    with ExitStack() as parsed:
        body, _ = await api.bodies.read(request, Unload, parsed)
        body.refuse_unimplemented()
        candidates = list(_changeable_loras(api.registry, body.model).values())
        next((loras for loras in candidates if body.lora_name in loras.named), candidates[0]).unload(body.lora_name)
    return PlainTextResponse("The adapter is unloaded.")


def _changeable_loras(registry: ModelRegistry, name: str | None) -> dict[str, LoraRegistry]:
    """Return the adapters of each model that lets them be changed, or of the named one. Such a model stays loaded."""
    found = {}
    for model in [registry.resolve(name)] if name else registry.models:
        if model.service and model.service.loras and model.service.loras.changeable:
            found[model.name] = model.service.loras
    if not found:
        whose = f"The adapters of {quoted(name)}" if name else "This server's adapters"
        raise ForebayError(
            f"{whose} cannot be changed. Start it with --allow-lora-loading.", code=Code.PERMISSION_DENIED
        )
    return found


async def tokenizer_info(api: ModelApi, request: Request, send: Send) -> Response:
    with ExitStack() as held:
        prompts = (await api.registry.acquire(request.query_params.get("model"), held)).prompts
        return json_response({**prompts.tokenizer.special_tokens, "chat_template": prompts.templates.default})


async def list_models(api: ModelApi, request: Request, send: Send) -> Response:
    return json_response({"object": "list", "data": list(_model_cards(api.registry).values())})


async def describe_model(api: ModelApi, request: Request, send: Send) -> Response:
    name = request.path_params["name"]
    cards = _model_cards(api.registry)
    return json_response(cards.get(name) or cards[api.registry.resolve(name).name])


def _model_cards(registry: ModelRegistry) -> dict[str, Json]:
    """Describe the models first, since many clients take the first card, and then their aliases and adapters."""
    cards = {model.name: _model_card(model) for model in registry.models}
    for model in registry.models:
        adapters = model.spec.options.loras
        if model.service and model.service.loras:
            adapters = {name: lora.source for name, lora in model.service.loras.named.items()}
        for name, source in (dict.fromkeys(model.spec.aliases, model.spec.source) | adapters).items():
            cards.setdefault(name, cards[model.name] | {"id": name, "root": source, "parent": model.name})
    return cards


def _model_card(model: ListedModel) -> Json:
    return {
        "id": model.name,
        "object": "model",
        "created": model.created,
        "owned_by": "forebay",
        "root": model.spec.source,
        "parent": None,
        "max_model_len": model.max_model_len,
        "status": model.state,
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
    Route(
        "POST",
        "/v1/load_lora_adapter",
        load_lora,
        access=AccessLevel.CHANGE,
        protocol=OPENAI,
        operation=Operation("Load a LoRA adapter", body=Load, media_types=("text/plain",)),
    ),
    Route(
        "POST",
        "/v1/unload_lora_adapter",
        unload_lora,
        access=AccessLevel.CHANGE,
        protocol=OPENAI,
        operation=Operation("Unload a LoRA adapter", body=Unload, media_types=("text/plain",)),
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
