"""/v1/responses, whole or as events. Each block of the reply is an item of the response's output."""

import sys
from collections.abc import AsyncIterator, Awaitable, Iterable, Iterator
from contextlib import ExitStack
from itertools import count

from forebay.api.openai.response_types import CreateResponse
from forebay.api.transport.http.json_post import Answer, StreamableAnswer
from forebay.api.transport.http.responses import PIECE, Encoded, NamedEvent, Text, encode, json_parts
from forebay.api.transport.routes import Json
from forebay.outputs.parser import BlockEvent, ContentBlock
from forebay.runtime.errors import ForebayError, InvalidRequest
from forebay.runtime.spans import record_error
from forebay.serving.generation import Generation
from forebay.serving.service import ModelService

FIELD_NAMES = {"messages": "input", "max_tokens": "max_output_tokens"}
"""An error that blames one of a chat's fields blames the field of this API that it came from."""
ID_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}
TEXT_EVENTS = {"reasoning": "reasoning_text", "content": "output_text", "call": "function_call_arguments"}
Events = Iterator[tuple[str, Json]]
"""Each event's name, without "response.", and its fields."""


async def respond(service: ModelService, body: CreateResponse, held: ExitStack) -> Answer:
    echoed = {name: encode(value) for name, value in body.echoed_fields().items()}
    try:
        request = body.to_request([body.as_chat()], service.name, sum(map(sys.getsizeof, echoed.values())))
        generation = held.enter_context(await service.submit(request))
    except InvalidRequest as error:
        error.field = FIELD_NAMES.get(str(error.field).partition("[")[0], error.field)
        raise
    return ResponseAnswer(body.model or service.name, bool(body.stream), generation, echoed)


class ResponseAnswer(StreamableAnswer):
    def __init__(self, model: str, stream: bool, generation: Generation, echoed: dict[str, bytes]) -> None:
        """`echoed` holds the request's fields that the response gives back, as JSON."""
        self.generation = generation
        self.stream = stream
        self._model = model
        self._echoed = echoed
        [self._output] = generation.outputs
        # When a block ends, its whole text is sent three times. Each time has a reader that trails the stream.
        self._trailing = zip(*(self._output.blocks() for _ in range(3)), strict=True)

    def whole(self) -> Json:
        output = self._output
        status = self._final_status()
        return self._response(
            status,
            output=(self._item(block, self._block_status(block), Text(texts)) for block, texts in output.blocks()),
            incomplete_details={"reason": "max_output_tokens"} if status == "incomplete" else None,
            usage={
                "input_tokens": len(output.prompt),
                "input_tokens_details": {"cached_tokens": output.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": len(output.tokens),
                "output_tokens_details": {"reasoning_tokens": output.reasoning_tokens},
                "total_tokens": len(output.prompt) + len(output.tokens),
            },
        )

    async def chunks(self, started: Awaitable[None]) -> AsyncIterator[Iterable[bytes]]:
        numbers = count()

        def numbered(name: str, fields: Json) -> NamedEvent:
            name = f"response.{name}"
            return NamedEvent(name, json_parts({"type": name, "sequence_number": next(numbers), **fields}))

        for name in ("created", "in_progress"):
            yield numbered(name, {"response": self._response("in_progress")})
        try:
            await started
            async for event in self.generation:
                for change in event.blocks:
                    for name, fields in self._translate(change):
                        yield numbered(name, fields)
        except ForebayError as error:
            record_error(error.code, str(error))
            code = "invalid_prompt" if isinstance(error, InvalidRequest) else "server_error"
            failed = self._response("failed", error={"code": code, "message": str(error)})
            yield numbered("failed", {"response": failed})
        else:
            yield numbered(self._final_status(), {"response": self.whole()})

    def _translate(self, change: BlockEvent) -> Events:
        block = change.block
        if change.stage == "begin":
            yield "output_item.added", {"output_index": block.index, "item": self._item(block, "in_progress", None)}
            if block.kind != "call":
                yield "content_part.added", self._location(block) | {"part": _part(block, "")}
        elif change.stage == "delta":
            yield self._text_event(block, "delta", delta=change.text)
        else:
            first, second, third = (Text(texts) for _, texts in next(self._trailing))
            if block.kind == "call":
                yield self._text_event(block, "done", name=block.name, arguments=first)
            else:
                yield self._text_event(block, "done", text=first)
                yield "content_part.done", self._location(block) | {"part": _part(block, second)}
            item = self._item(block, self._block_status(block), third)
            yield "output_item.done", {"output_index": block.index, "item": item}

    def _final_status(self) -> str:
        return "completed" if self._output.finish == "stop" else "incomplete"

    def _block_status(self, ended_block: ContentBlock) -> str:
        """Only the last block can have been cut short. Any other ends in the event that begins its successor."""
        return self._final_status() if ended_block == self._output.last_block else "completed"

    def _response(self, status: str, **fields: object) -> Json:
        def in_pieces(value: bytes) -> Encoded:
            return Encoded(value[start : start + PIECE] for start in range(0, len(value), PIECE))

        return {
            "id": f"resp_{self.generation.id}",
            "object": "response",
            "created_at": self.generation.created,
            "model": self._model,
            "status": status,
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "usage", "previous_response_id")),
            "store": False,
            **{name: in_pieces(value) for name, value in self._echoed.items()},
            **fields,
        }

    def _item_id(self, block: ContentBlock) -> str:
        return f"{ID_PREFIXES[block.kind]}_{self.generation.id}_{block.index}"

    def _item(self, block: ContentBlock, status: str, text: Text | None) -> Json:
        item = {"id": self._item_id(block), "status": status}
        if block.kind == "call":
            call = {"call_id": self._output.call_id(block), "name": block.name, "arguments": text or ""}
            return {"type": "function_call", **item, **call}
        content = [_part(block, text)] if text else []
        if block.kind == "reasoning":
            return {"type": "reasoning", **item, "summary": [], "content": content}
        return {"type": "message", **item, "role": "assistant", "content": content}

    def _location(self, block: ContentBlock) -> Json:
        location = {"item_id": self._item_id(block), "output_index": block.index}
        return location if block.kind == "call" else location | {"content_index": 0}

    def _text_event(self, block: ContentBlock, stage: str, **fields: object) -> tuple[str, Json]:
        scores: Json = {"logprobs": []} if block.kind == "content" else {}
        return f"{TEXT_EVENTS[block.kind]}.{stage}", self._location(block) | fields | scores


def _part(block: ContentBlock, text: Text | str) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
