"""A response, whole or as events. Each block of the reply is an item of the response's output."""

import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Iterable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Literal

from forebay.api.openai.responses.store import ResponseStore, item_id, response_id
from forebay.api.openai.responses.tools import CustomInputReader, DeclaredTool, custom_input
from forebay.api.transport.http.json_post import StreamableAnswer
from forebay.api.transport.http.responses import PIECE, Encoded, NamedEvent, Text, encode, json_parts
from forebay.api.transport.routes import Json
from forebay.outputs.parser import BlockEvent, ContentBlock
from forebay.runtime.errors import ForebayError, InvalidRequest
from forebay.runtime.spans import record_error
from forebay.serving.generation import Generation

ItemKind = Literal["reasoning", "content", "call", "custom"]
ID_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc", "custom": "ctc"}
TEXT_EVENTS = {
    "reasoning": "reasoning_text",
    "content": "output_text",
    "call": "function_call_arguments",
    "custom": "custom_tool_call_input",
}
Events = Iterator[tuple[str, Json]]
"""Each event's name, without "response.", and its fields."""


@dataclass(frozen=True, kw_only=True)
class Kept:
    """What an answer keeps of its request's body."""

    model: str
    stream: bool
    echoed: dict[str, bytes]
    """The fields that the response gives back, as JSON."""
    origins: dict[str, DeclaredTool]
    store: ResponseStore | None
    """This is None if the response is not to be stored."""
    input: list[bytes]
    """The conversation's items as JSON, if the response is to be stored."""


class ResponseAnswer(StreamableAnswer):
    def __init__(self, generation: Generation, kept: Kept) -> None:
        self.generation = generation
        self.stream = kept.stream
        self._kept = kept
        self._id = response_id(generation.id)
        self._stored = kept.store is not None
        self._custom_input = CustomInputReader()
        [self._output] = generation.outputs
        # When a block ends, its whole text is sent three times. Each time has a reader that trails the stream.
        self._trailing = zip(*(self._output.blocks() for _ in range(3)), strict=True)

    async def finish(self) -> None:
        await super().finish()
        await self._save()

    def whole(self) -> Json:
        return self._response(self._final_status(), output=self._items(), **self._outcome())

    def keep_alive(self) -> NamedEvent:
        """Codex's idle limit counts events, and not comments. OpenAI's own server sends this event."""
        return _event("keepalive", 0, {})

    async def chunks(self, started: Awaitable[None]) -> AsyncIterator[Iterable[bytes]]:
        numbers = count()

        def numbered(name: str, fields: Json) -> NamedEvent:
            return _event(f"response.{name}", next(numbers), fields)

        for name in ("created", "in_progress"):
            yield numbered(name, {"response": self._response("in_progress")})
        try:
            await started
            async for event in self.generation:
                for change in event.blocks:
                    for name, fields in self._translate(change):
                        yield numbered(name, fields)
            await self._save()
        except ForebayError as error:
            record_error(error.code, str(error))
            code = "invalid_prompt" if isinstance(error, InvalidRequest) else "server_error"
            failed = self._response("failed", error={"code": code, "message": str(error)}, store=False)
            yield numbered("failed", {"response": failed})
        else:
            yield numbered(self._final_status(), {"response": self.whole()})

    async def _save(self) -> None:
        """This comes before the response's end is sent, since its client may refer to it at once."""
        kept = self._kept
        if kept.store:
            own = self._own_fields(self._final_status()) | self._outcome()
            fields = {name: encode(value) for name, value in own.items() if name != "output"} | kept.echoed
            self._stored = await kept.store.save(self._id, fields, kept.input, self._items)

    def _translate(self, change: BlockEvent) -> Events:
        block = change.block
        kind = self._kind(block)
        if change.stage == "begin":
            yield "output_item.added", {"output_index": block.index, "item": self._item(block, "in_progress", None)}
            if kind == "custom":
                self._custom_input = CustomInputReader()
            elif kind != "call":
                yield "content_part.added", self._location(block) | {"part": _part(block, "")}
            return
        delta = self._custom_input.push(change.text, change.stage == "end") if kind == "custom" else change.text
        if delta:
            yield self._text_event(block, "delta", delta=delta)
        if change.stage == "end":
            first, second, third = (self._text(block, texts) for _, texts in next(self._trailing))
            if kind == "call":
                yield self._text_event(block, "done", name=self._origin(block).name, arguments=first)
            elif kind == "custom":
                yield self._text_event(block, "done", input=first)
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

    def _own_fields(self, status: str) -> Json:
        return _bare_response(self._id, self.generation.created, self._kept.model, status) | {"store": self._stored}

    def _response(self, status: str, **fields: object) -> Json:
        echoed = {name: in_pieces(value) for name, value in self._kept.echoed.items()}
        return self._own_fields(status) | echoed | fields

    def _outcome(self) -> Json:
        output = self._output
        return {
            "incomplete_details": {"reason": "max_output_tokens"} if self._final_status() == "incomplete" else None,
            "usage": {
                "input_tokens": len(output.prompt),
                "input_tokens_details": {"cached_tokens": output.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": len(output.tokens),
                "output_tokens_details": {"reasoning_tokens": output.reasoning_tokens},
                "total_tokens": len(output.prompt) + len(output.tokens),
            },
        }

    def _items(self) -> Iterator[Json]:
        for block, texts in self._output.blocks():
            yield self._item(block, self._block_status(block), self._text(block, texts))

    def _origin(self, call: ContentBlock) -> DeclaredTool:
        return self._kept.origins.get(call.name) or DeclaredTool(call.name)

    def _kind(self, block: ContentBlock) -> ItemKind:
        return "custom" if block.kind == "call" and self._origin(block).custom else block.kind

    def _text(self, block: ContentBlock, parts: Iterator[str]) -> Text:
        return Text(custom_input(parts) if self._kind(block) == "custom" else parts)

    def _item_id(self, block: ContentBlock) -> str:
        return item_id(ID_PREFIXES[self._kind(block)], self.generation.id, block.index)

    def _item(self, block: ContentBlock, status: str, text: Text | None) -> Json:
        item = {"id": self._item_id(block), "status": status}
        if block.kind == "call":
            origin = self._origin(block)
            item |= {"call_id": self._output.call_id(block), "name": origin.name}
            if origin.namespace:
                item["namespace"] = origin.namespace
            if origin.custom:
                return {"type": "custom_tool_call", **item, "input": text or ""}
            return {"type": "function_call", **item, "arguments": text or ""}
        content = [_part(block, text)] if text else []
        if block.kind == "reasoning":
            return {"type": "reasoning", **item, "summary": [], "content": content}
        return {"type": "message", **item, "role": "assistant", "content": content}

    def _location(self, block: ContentBlock) -> Json:
        location = {"item_id": self._item_id(block), "output_index": block.index}
        return location if block.kind == "call" else location | {"content_index": 0}

    def _text_event(self, block: ContentBlock, stage: str, **fields: object) -> tuple[str, Json]:
        scores: Json = {"logprobs": []} if block.kind == "content" else {}
        return f"{TEXT_EVENTS[self._kind(block)]}.{stage}", self._location(block) | fields | scores


async def overflow_events(model: str, error: Json) -> AsyncIterator[NamedEvent]:
    """Give the whole stream of a request whose prompt is too long. `error` is that refusal in OpenAI's shape.

    Codex knows an overflow only by `response.failed`, and OpenAI's client raises only for the event before that.
    """
    response = _bare_response(response_id(secrets.token_hex(16)), int(time.time()), model, "in_progress")
    response |= {"store": False, "parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    yield _event("response.created", 0, {"response": response})
    yield _event("error", 1, {name: error[name] for name in ("code", "message", "param")} | {"error": error})
    failure = {"status": "failed", "error": {"code": error["code"], "message": error["message"]}}
    yield _event("response.failed", 2, {"response": response | failure})


def in_pieces(value: bytes) -> Encoded:
    return Encoded(value[start : start + PIECE] for start in range(0, len(value), PIECE))


def _event(name: str, number: int, fields: Json) -> NamedEvent:
    return NamedEvent(name, json_parts({"type": name, "sequence_number": number, **fields}))


def _bare_response(id: str, created: int, model: str, status: str) -> Json:
    return {
        "id": id,
        "object": "response",
        "created_at": created,
        "model": model,
        "status": status,
        "output": [],
        **dict.fromkeys(("error", "incomplete_details", "usage")),
    }


def _part(block: ContentBlock, text: Text | str) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
