"""The routes that create, retrieve and delete a response."""

import sys
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from forebay.api.openai.fields import refuse
from forebay.api.openai.protocol import OPENAI, error_body
from forebay.api.openai.responses.answer import Kept, ResponseAnswer, in_pieces, overflow_events
from forebay.api.openai.responses.items import is_reference
from forebay.api.openai.responses.request import CreateResponse, DeletedResponse, ResponseResult
from forebay.api.openai.responses.store import ResponseStore
from forebay.api.openai.responses.tools import Toolbox, origins_size
from forebay.api.transport.access import AccessLevel
from forebay.api.transport.http.bodies import MAX_CONTAINERS, text_size, weigh_outside_strings, without_images
from forebay.api.transport.http.json_post import LLM_REQUEST, Answer, ModelApi, json_post
from forebay.api.transport.http.responses import EVENT_STREAM, encode, json_response, send_events, send_json
from forebay.api.transport.http.router import HttpRoute
from forebay.api.transport.routes import Json, Operation, Route
from forebay.config.sizes import format_size
from forebay.memory.accounts import Account, Charge
from forebay.memory.ledger import Ledger
from forebay.runtime.errors import Code, InvalidRequest, Overloaded
from forebay.runtime.spans import record_error
from forebay.serving.client import CLIENT
from forebay.serving.service import ModelService

FIELD_NAMES = {"messages": "input", "max_tokens": "max_output_tokens"}
"""An error that blames one of a chat's fields blames the field of this API that it came from."""


class _StreamedOverflow(Exception):
    """A streamed request's prompt is too long. Its client learns that from events, and not from a status."""

    def __init__(self, model: str, error: Json) -> None:
        self.model = model
        self.error = error


class ResponsesApi:
    """`ledger` is None where nothing is stored: in a batch, and with replicas, of which only one would have it."""

    def __init__(self, ledger: Ledger | None) -> None:
        self._ledger = ledger
        self._store = ResponseStore(ledger["stored"]) if ledger else None

    def routes(self) -> list[HttpRoute[ModelApi]]:
        create = json_post(
            "/v1/responses",
            self._respond,
            AccessLevel.WORK,
            OPENAI,
            Operation(
                "Respond to a conversation",
                ResponseResult,
                CreateResponse,
                media_types=(EVENT_STREAM,),
                example={"input": "Hello", "max_output_tokens": 8},
            ),
            span_name=LLM_REQUEST,
        )
        retrieve = Operation("Retrieve a stored response", ResponseResult)
        delete = Operation("Delete a stored response", DeletedResponse)
        return [
            replace(create, handler=partial(_with_streamed_overflow, create)),
            Route("GET", "/v1/responses/{response_id}", self._retrieve, AccessLevel.READ, OPENAI, retrieve),
            Route("DELETE", "/v1/responses/{response_id}", self._delete, AccessLevel.WORK, OPENAI, delete),
        ]

    async def _respond(self, service: ModelService, body: CreateResponse, held: ExitStack) -> Answer:
        try:
            with ExitStack() as recalled:
                items = await self._conversation(body, service.limits.images is not None, recalled)
                return await self._submit(service, body, items, held)
        except InvalidRequest as error:
            error.field = FIELD_NAMES.get(str(error.field).partition("[")[0], error.field)
            if body.stream and error.code is Code.CONTEXT_LENGTH_EXCEEDED:
                record_error(error.code, str(error))
                raise _StreamedOverflow(body.model or service.name, error_body(error)["error"]) from None
            raise

    async def _submit(
        self, service: ModelService, body: CreateResponse, items: list[tuple[str, Json]], held: ExitStack
    ) -> Answer:
        if body.store:
            self._need_store("store")
        store = None if body.store is False else self._store
        stored_input = [encode(item) for _, item in items] if store else []
        if store and not store.could_hold(stored_input):  # A large image would be kept in the queue for nothing.
            store = None
            stored_input = []
        chat = body.as_chat(items)
        toolbox = Toolbox(body.tools or [])
        kept = Kept(
            model=body.model or service.name,
            stream=bool(body.stream),
            echoed={name: encode(value) for name, value in body.echoed_fields(toolbox).items()},
            origins=toolbox.origins(),
            store=store,
            input=stored_input,
        )
        kept_bytes = sum(map(sys.getsizeof, [*kept.echoed.values(), *kept.input, kept.input]))
        request = body.to_request([chat], service.name, kept_bytes + origins_size(kept.origins))
        return ResponseAnswer(held.enter_context(await service.submit(request)), kept)

    async def _conversation(self, body: CreateResponse, takes_images: bool, held: ExitStack) -> list[tuple[str, Json]]:
        """Return the items of any previous response and of the input, with stored items in place of references.

        Each comes after the name of its field. The stored ones are charged until `held` is closed.
        """
        items: list[tuple[str, Json | bytes]] = []
        if body.previous_response_id is not None:
            field = "previous_response_id"
            previous = self._need_store(field).find(body.previous_response_id, field)
            items += [(field, item) for item in (*previous.input, *previous.output)]
        for field, item in body.input_items(takes_images):
            if is_reference(item):
                items.append((field, self._need_store(field).find_item(item.get("id") or "", field)))
            else:
                items.append((field, item))
        stored = [item for _, item in items if isinstance(item, bytes)]
        if stored and self._ledger:
            held.enter_context(await _reserve_decoded(self._ledger["parsing"], stored))
        return [(field, msgspec.json.decode(item) if isinstance(item, bytes) else item) for field, item in items]

    async def _retrieve(self, api: ModelApi, request: Request, send: Send) -> None:
        refuse("stream", request.query_params.get("stream"), "false")
        store = self._need_store("response_id")
        response = store.find(request.path_params["response_id"], "response_id")
        fields: Json = {name: in_pieces(value) for name, value in response.fields.items()}
        fields["output"] = list(map(in_pieces, response.output))
        with store.reading(response):
            del response  # Its input is not charged once it has been evicted.
            await send_json(send, fields)

    async def _delete(self, api: ModelApi, request: Request, send: Send) -> Response:
        store = self._need_store("response_id")
        response = store.find(request.path_params["response_id"], "response_id")
        store.delete(response)
        return json_response(DeletedResponse(response.id, "response", deleted=True))

    def _need_store(self, field: str) -> ResponseStore:
        if self._store is None:
            raise InvalidRequest(
                f"{field} needs stored responses, and Forebay stores none with replicas or in a batch. "
                "Set store to false, and send the whole conversation in input.",
                field,
            )
        return self._store


async def _with_streamed_overflow(create: HttpRoute[ModelApi], api: ModelApi, request: Request, send: Send) -> None:
    try:
        await create.handler(api, request, send)
        return
    except _StreamedOverflow as overflow:  # The events are sent after this block, whose traceback holds the body.
        events = overflow_events(overflow.model, overflow.error)
    await send_events(send, events)


async def _reserve_decoded(parsing: Account, items: list[bytes]) -> Charge:
    """Charge stored items as if the body held them. Waiting here, after the body's charge, could deadlock."""
    size = 0
    containers = 0
    for item in items:
        rest, image_bytes = without_images(item)
        item_containers, value_bytes = weigh_outside_strings(rest)
        size += image_bytes + text_size(rest) + value_bytes
        containers += item_containers
        if size > parsing.largest or containers > MAX_CONTAINERS:
            raise InvalidRequest(
                f"The stored items that the request refers to take over {format_size(parsing.largest)} once decoded, "
                f"or have over {MAX_CONTAINERS} arrays and objects. Shorten the conversation.",
                "input",
                Code.CONTEXT_LENGTH_EXCEEDED,
            )
    client = CLIENT.get().id
    if parsing.waiting or not parsing.has_room(size, client):
        raise Overloaded("Too many large requests are under way. Retry shortly.")
    return await parsing.reserve(size, client=client)
