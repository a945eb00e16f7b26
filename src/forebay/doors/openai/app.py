"""The routes."""

import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from forebay.doors.http import json_response, read_json, send_events, while_connected
from forebay.doors.openai.answers import Answer, ChatAnswer, CompletionAnswer
from forebay.doors.openai.errors import UnknownModel, error_response
from forebay.doors.openai.logprobs import label
from forebay.doors.openai.requests import Body, ChatCompletion, Completion, Detokenize, Tokenize
from forebay.errors import EngineFailure, ForebayError
from forebay.serving.request import Prompt
from forebay.serving.service import Service

B = TypeVar("B", bound=Body)


class Door:
    def __init__(self, service: Service) -> None:
        self._service, self._prompts = service, service.prompts
        self._created = int(time.time())

    def check_model(self, name: str | None) -> None:
        if name and name != self._service.name:
            raise UnknownModel(f"The model {name[:200]!r} does not exist. Use {self._service.name!r}.", "model")

    async def complete(self, body: Completion) -> Answer:
        sampling, batch = body.sampling(), body.batch()
        self._service.check_room(len(batch) * sampling.n, "prompt" if len(batch) > 1 else "n")
        if isinstance(batch[0], str):
            prompts, echoes = await self._prompts.from_texts(batch, body.add_special_tokens is not False), batch
        else:
            prompts = [Prompt(ids) for ids in batch]
            echoes = await self._prompts.to_texts(batch, "prompt") if body.echo else []
        generation = self._service.generate(prompts, sampling, usual_tokens=16)
        return CompletionAnswer(self._service, body, generation, echoes)

    async def chat(self, body: ChatCompletion) -> Answer:
        sampling = body.sampling()
        self._service.check_room(sampling.n)
        prompt = await self._prompts.from_chat(body.chat(body.messages))
        return ChatAnswer(self._service, body, self._service.generate([prompt], sampling))

    async def tokenize(self, body: Tokenize) -> Response:
        if isinstance(source := body.source(), str):
            [prompt] = await self._prompts.from_texts([source], body.add_special_tokens is not False)
        else:
            prompt = await self._prompts.from_chat(source)
        ids = prompt.ids
        answer = {"count": len(ids), "max_model_len": self._service.rules.max_model_len, "tokens": ids}
        if body.return_token_strs:
            tokenizer = self._prompts.tokenizer
            answer["token_strs"] = await self._prompts.offload(len(ids), lambda: [label(tokenizer, i) for i in ids])
        return json_response(answer)

    async def detokenize(self, body: Detokenize) -> Response:
        [text] = await self._prompts.to_texts([body.tokens], "tokens")
        return json_response({"prompt": text})

    async def tokenizer_info(self, _: Request) -> Response:
        return json_response(
            {**self._prompts.tokenizer.special_tokens, "chat_template": self._prompts.templates.default}
        )

    async def models(self, _: Request) -> Response:
        return json_response({"object": "list", "data": [self._card()]})

    async def model(self, request: Request) -> Response:
        self.check_model(request.path_params["name"])
        return json_response(self._card())

    async def health(self, _: Request) -> Response:
        if fault := self._service.fault():
            raise EngineFailure(fault)
        return Response()

    async def metrics(self, _: Request) -> Response:
        return Response(generate_latest(self._service.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    def _card(self) -> dict[str, Any]:
        return {
            "id": self._service.name,
            "object": "model",
            "created": self._created,
            "owned_by": "forebay",
            "root": self._service.source,
            "parent": None,
            "max_model_len": self._service.rules.max_model_len,
        }


@dataclass
class Post(Generic[B]):
    """A route with a JSON body. Everything after reading that body is cancelled if the client leaves."""

    door: Door
    kind: type[B]
    handle: Callable[[B], Awaitable[Answer | Response]]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def respond(body: B) -> None:
            self.door.check_model(body.model)
            body.refuse_unimplemented()
            answer = await self.handle(body)
            if isinstance(answer, Answer):
                with answer.generation:
                    if answer.body.stream:
                        return await send_events(send, answer.chunks())
                    answer = Response(await answer.whole(), media_type="application/json")
            return await answer(scope, receive, send)

        with suppress(ClientDisconnect):
            await while_connected(receive, respond(await read_json(Request(scope, receive), self.kind)))


def create_app(service: Service) -> Starlette:
    door = Door(service)
    routes = [
        Route("/v1/chat/completions", Post(door, ChatCompletion, door.chat), methods=["POST"]),
        Route("/v1/completions", Post(door, Completion, door.complete), methods=["POST"]),
        Route("/tokenize", Post(door, Tokenize, door.tokenize), methods=["POST"]),
        Route("/detokenize", Post(door, Detokenize, door.detokenize), methods=["POST"]),
        Route("/tokenizer_info", door.tokenizer_info),
        Route("/v1/models", door.models),
        Route("/v1/models/{name:path}", door.model),
        Route("/health", door.health),
        Route("/metrics", door.metrics),
    ]
    handlers = dict.fromkeys((ForebayError, HTTPException, Exception), error_response)
    return Starlette(routes=routes, exception_handlers=handlers)
