"""The table of Anthropic's routes, with their handlers."""

from contextlib import ExitStack

from forebay.api.anthropic.answers import MessageAnswer
from forebay.api.anthropic.protocol import ANTHROPIC
from forebay.api.anthropic.requests import CountMessageTokens, CreateMessage
from forebay.api.anthropic.schemas import MessageResult, TokenCount
from forebay.api.transport.access import AccessLevel
from forebay.api.transport.http.json_post import LLM_REQUEST, Answer, ModelApi, adapter_name, json_post
from forebay.api.transport.http.responses import EVENT_STREAM
from forebay.api.transport.http.router import HttpRoute
from forebay.api.transport.routes import Json, Operation
from forebay.serving.service import ModelService

_HELLO = {"messages": [{"role": "user", "content": "Hello"}]}


async def create_message(service: ModelService, body: CreateMessage, held: ExitStack) -> Answer:
    generation = held.enter_context(await service.submit(body.to_request(adapter_name(body.model, service.name))))
    return MessageAnswer(body.model or service.name, body, generation, service.limits.max_model_len)


async def count_tokens(service: ModelService, body: CountMessageTokens, held: ExitStack) -> Json:
    [prompt] = await service.tokenize([body.to_chat()], lora=adapter_name(body.model, service.name))
    return {"input_tokens": len(prompt.ids)}


ROUTES: list[HttpRoute[ModelApi]] = [
    json_post(
        "/v1/messages",
        create_message,
        AccessLevel.WORK,
        ANTHROPIC,
        Operation(
            "Reply to messages",
            MessageResult,
            CreateMessage,
            media_types=(EVENT_STREAM,),
            example=_HELLO | {"max_tokens": 8},
        ),
        span_name=LLM_REQUEST,
    ),
    json_post(
        "/v1/messages/count_tokens",
        count_tokens,
        AccessLevel.WORK,
        ANTHROPIC,
        Operation("Count the tokens of a prompt", TokenCount, CountMessageTokens, example=_HELLO),
    ),
]
