"""A reply as Anthropic's message, whole or as events. Each block of the reply is a block of the message's content."""

from collections.abc import AsyncIterator, Awaitable, Iterable, Iterator
from itertools import count

from forebay.api.anthropic.protocol import error_body
from forebay.api.anthropic.requests import CreateMessage
from forebay.api.chats import arguments_object
from forebay.api.transport.http.json_post import StreamableAnswer
from forebay.api.transport.http.responses import NamedEvent, Text, encode
from forebay.api.transport.routes import Json
from forebay.outputs.parser import BlockEvent, ContentBlock
from forebay.runtime.errors import ForebayError
from forebay.runtime.spans import annotate, record_error
from forebay.serving.generation import Generation

DELTAS = {
    "content": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}
"""For each kind of block, the type of its deltas and the field that holds their text."""
SIGNATURE = "unsigned"
"""Some clients drop a thinking block whose signature is empty. Forebay checks none."""


class MessageAnswer(StreamableAnswer):
    def __init__(self, model: str, body: CreateMessage, generation: Generation, context: int) -> None:
        self.generation = generation
        self.stream = bool(body.stream)
        [self._output] = generation.outputs
        self._fills_context = len(self._output.prompt) + self._output.max_tokens >= context
        self._max_tokens = body.max_tokens
        self._has_thinking_blocks = body.wants_thinking
        self._omits_thoughts = body.thinking is not None and body.thinking.display == "omitted"
        id = f"msg_{generation.id}"
        annotate({"gen_ai.request.id": id})
        self._head = {"id": id, "type": "message", "role": "assistant", "model": model}

    def whole(self) -> Json:
        blocks = (self._whole_block(block, texts) for block, texts in self._output.blocks() if self._is_shown(block))
        return self._head | {"content": blocks, **self._ending(), "usage": self._final_usage()}

    def keep_alive(self) -> NamedEvent:
        return _event("ping")

    async def chunks(self, started: Awaitable[None]) -> AsyncIterator[Iterable[bytes]]:
        # The cached tokens are not known until the prompt has been read. The last event's counts replace these.
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage(0, 0)}
        yield _event("message_start", message=self._head | empty)
        indexes = count()
        index = 0
        try:
            await started
            async for event in self.generation:
                for change in event.blocks:
                    if self._is_shown(change.block):
                        index = next(indexes) if change.stage == "begin" else index
                        for translated in self._translate(change, index):
                            yield translated
        except ForebayError as error:
            record_error(error.code, str(error))
            yield NamedEvent("error", [encode(error_body(error))])
        else:
            yield _event("message_delta", delta=self._ending(), usage=self._final_usage())
            yield _event("message_stop")

    def _translate(self, change: BlockEvent, index: int) -> Iterator[NamedEvent]:
        block = change.block
        is_thought = block.kind == "reasoning"
        if change.stage == "begin":
            yield _event("content_block_start", index=index, content_block=self._empty_block(block))
        elif change.stage == "end":
            if is_thought:
                signing = {"type": "signature_delta", "signature": SIGNATURE}
                yield _event("content_block_delta", index=index, delta=signing)
            yield _event("content_block_stop", index=index)
        elif not (is_thought and self._omits_thoughts):
            delta_type, field = DELTAS[block.kind]
            yield _event("content_block_delta", index=index, delta={"type": delta_type, field: change.text})

    def _is_shown(self, block: ContentBlock) -> bool:
        """Some models always think. A client that has not asked for that takes the first block for the answer."""
        return block.kind != "reasoning" or self._has_thinking_blocks

    def _empty_block(self, block: ContentBlock) -> Json:
        if block.kind == "call":
            return {"type": "tool_use", "id": f"toolu_{self._output.call_id(block)}", "name": block.name, "input": {}}
        if block.kind == "reasoning":
            return {"type": "thinking", "thinking": "", "signature": ""}
        return {"type": "text", "text": ""}

    def _whole_block(self, block: ContentBlock, texts: Iterator[str]) -> Json:
        empty = self._empty_block(block)
        if block.kind == "call":
            return empty | {"input": arguments_object(texts)}
        if block.kind == "reasoning":
            return empty | {"thinking": "" if self._omits_thoughts else Text(texts), "signature": SIGNATURE}
        return empty | {"text": Text(texts)}

    def _ending(self) -> Json:
        output = self._output
        if output.stop_string is not None:
            reason = "stop_sequence"
        elif output.finish == "stop":
            reason = "tool_use" if "call" in output.kinds else "end_turn"
        elif self._fills_context and output.max_tokens < self._max_tokens:
            reason = "model_context_window_exceeded"
        else:
            reason = "max_tokens"
        return {"stop_reason": reason, "stop_sequence": output.stop_string}

    def _final_usage(self) -> Json:
        return self._usage(self._output.cached_tokens, len(self._output.tokens))

    def _usage(self, cached_tokens: int, output_tokens: int) -> Json:
        """Clients add the three counts of input up, so `input_tokens` leaves out what was cached."""
        return {
            "input_tokens": len(self._output.prompt) - cached_tokens,
            "cache_read_input_tokens": cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": output_tokens,
        }


def _event(name: str, **fields: object) -> NamedEvent:
    return NamedEvent(name, [encode({"type": name, **fields})])
