"""Routes that take a JSON body for a language model, and answer with text, JSON or a stream of events."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any

from msgspec.structs import replace
from starlette.requests import Request
from starlette.types import Send

from forebay.api.transport.access import AccessLevel
from forebay.api.transport.http.bodies import BodyReader
from forebay.api.transport.http.responses import (
    KEEP_ALIVE_SECONDS,
    SERVER_SENT_EVENTS,
    send_events,
    send_json,
    send_parts,
)
from forebay.api.transport.http.router import HttpRoute
from forebay.api.transport.routes import HttpProtocol, Json, Operation, Route
from forebay.serving.generation import Generation
from forebay.serving.registry import ModelRegistry
from forebay.serving.service import ModelService

LLM_REQUEST = "llm_request"
"""vLLM gives a request's span this name."""


class Answer(ABC):
    """Translates a generation into one API's response.

    An answer keeps nothing of its request's body but settings, since the body's memory is released before it runs.
    """

    generation: Generation

    async def finish(self) -> None:
        """Wait until `whole` may be called."""
        await self.generation.finished()

    @abstractmethod
    def whole(self) -> object:
        """Return the response as `json_parts` takes it, once the generation has finished."""


class StreamableAnswer(Answer):
    stream: bool
    """Whether the client has asked for a stream."""
    framing = SERVER_SENT_EVENTS

    def keep_alive(self) -> Iterable[bytes] | None:
        """Return a small event that is repeated whenever the stream is silent. None stands for a comment."""
        return None

    @abstractmethod
    def chunks(self, started: Awaitable[None]) -> AsyncIterator[Iterable[bytes]]:
        """Yield each event in parts. Await `started` before reading the generation, and make an event of any error."""


Translate = Callable[[ModelService, Any, ExitStack], Awaitable[Answer | Json | str]]
"""Takes the model, the decoded body, and a stack for whatever must be held until the response has been sent."""


class ModelApi:
    """The state that the handlers of a language model's routes share."""

    def __init__(self, registry: ModelRegistry, client_timeout: float) -> None:
        self.registry = registry
        ledger = registry.ledger
        limits = registry.limits
        self.bodies = BodyReader(ledger["bodies"], ledger["parsing"], limits.body, client_timeout, limits.text_body)


def json_post(
    path: str,
    translate: Translate,
    access: AccessLevel,
    protocol: HttpProtocol,
    operation: Operation,
    span_name: str | None = None,
    tasks: Sequence[str] = (),
    answer_early: Callable[[ModelRegistry, Any], Awaitable[Json | None]] | None = None,
) -> HttpRoute[ModelApi]:
    """Make a route whose body has the type `operation.body`, with a `model` and a `refuse_unimplemented` method.

    A body that names no model goes to the first that has one of the `tasks`, or with none given, that generates.
    `answer_early` sees the body before its model is loaded, and returns None unless it has the response already.
    If the client leaves, its connection cancels the handler.
    """

    async def read_and_translate(api: ModelApi, request: Request, held: ExitStack) -> Answer | Json | str:
        """The body and its charge are both gone once this has returned."""
        with ExitStack() as parsed:
            body, charge = await api.bodies.read(request, operation.body, parsed)
            model = api.registry.resolve(body.model, tasks)
            body.refuse_unimplemented()
            if body.model:  # An alias would be taken for the name of an adapter.
                body = replace(body, model=api.registry.own_name(body.model))
            early_answer = await answer_early(api.registry, body) if answer_early else None
            if early_answer:
                return early_answer
            service = await api.registry.acquire(model.name, held, charge)
            return await translate(service, body, held)

    async def handle(api: ModelApi, request: Request, send: Send) -> None:
        with ExitStack() as held:
            await _send_answer(await read_and_translate(api, request, held), held, send)

    return Route("POST", path, handle, access=access, protocol=protocol, operation=operation, span_name=span_name)


def adapter_name(model: str | None, service_name: str) -> str | None:
    """Return a body's `model` if it names one of the service's LoRA adapters, and not the service itself."""
    return model if model and model != service_name else None


async def _send_answer(answer: Answer | Json | str, held: ExitStack, send: Send) -> None:
    if isinstance(answer, str):
        await send_parts(send, [answer.encode()], {b"content-type": b"text/plain; charset=utf-8"})
    elif isinstance(answer, dict):
        await send_json(send, answer)
    elif isinstance(answer, StreamableAnswer) and answer.stream:
        # An early failure still gets its own status, and a long wait for memory gets the stream's keep-alives.
        started = asyncio.create_task(answer.generation.start_stream())
        held.callback(started.cancel)
        await asyncio.wait([started], timeout=KEEP_ALIVE_SECONDS)
        if started.done():
            started.result()
        await send_events(send, answer.chunks(started), answer.framing, answer.keep_alive())
    else:
        await answer.finish()
        await send_json(send, answer.whole())
