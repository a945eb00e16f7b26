"""Text and chats to token ids. Anything large is prepared off the event loop, so that streams keep flowing."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

from forebay.errors import InvalidRequest
from forebay.serving.request import Prompt, Rules
from forebay.text.detokenizer import Detokenizer
from forebay.text.templates import ChatTemplates
from forebay.text.tokenizer import Tokenizer

T = TypeVar("T")
SMALL = 4096
"""This many characters take about 2 ms to tokenize, which is not worth a trip to another thread."""
TEXT_SIZE, ITEM_SIZE, TOKEN_SIZE = 64, 16, 8
"""Starting on a text, rendering a field, and decoding a token take as long as tokenizing about this many characters."""


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template: str | None = None
    variables: dict[str, Any] = field(default_factory=dict)
    add_special_tokens: bool = False
    """Off, because templates write their own."""

    @property
    def size(self) -> int:
        """The characters in it, counted only until they are too many to be small."""
        if self.template is not None:  # It may take any time.
            return SMALL + 1
        size = 0
        pending: list[object] = [self.messages, self.variables]
        while pending and size <= SMALL:
            value = pending.pop()
            if isinstance(value, str):
                size += len(value)
            elif isinstance(value, list | dict):
                size += ITEM_SIZE * len(value)
                if size <= SMALL:
                    pending += [*value, *value.values()] if isinstance(value, dict) else value
        return size


class Prompts:
    def __init__(self, tokenizer: Tokenizer, templates: ChatTemplates, rules: Rules, trust_templates: bool) -> None:
        self.tokenizer, self.templates = tokenizer, templates
        self.rules, self._trust_templates = rules, trust_templates
        # Two threads keep one huge prompt from holding up the rest, without taking many cores from the engine.
        self._threads = ThreadPoolExecutor(2, "text")

    async def offload(self, size: int, work: Callable[[], T]) -> T:
        """Do work that is proportional to `size` characters."""
        return work() if size <= SMALL else await asyncio.wrap_future(self._threads.submit(work))

    async def from_texts(self, texts: list[str], add_special_tokens: bool) -> list[Prompt]:
        size = sum(TEXT_SIZE + len(text) for text in texts)
        return await self.offload(size, lambda: [self._encode(text, add_special_tokens, "prompt") for text in texts])

    async def from_chat(self, chat: Chat) -> Prompt:
        if chat.template is not None and not self._trust_templates:
            raise InvalidRequest(
                "This server does not run a request's own chat_template. Leave it out, "
                "or start the server with --trust-request-chat-template.",
                "chat_template",
            )

        def prepare() -> Prompt:
            text = self.templates.render(
                chat.messages,
                add_generation_prompt=chat.add_generation_prompt,
                continue_final_message=chat.continue_final_message,
                template=chat.template,
                variables=chat.variables,
            )
            return self._encode(text, chat.add_special_tokens, "messages")

        return await self.offload(chat.size, prepare)

    async def to_texts(self, batch: list[list[int]], name: str) -> list[str]:
        def decode(ids: list[int]) -> str:
            self.rules.check_ids(ids, name)
            # Token by token, since the library's own decoding holds the interpreter's lock throughout.
            detokenizer = Detokenizer(self.tokenizer, (), skip_special_tokens=False)
            return "".join([*map(detokenizer.push, ids), detokenizer.flush()])

        return await self.offload(TOKEN_SIZE * sum(map(len, batch)), lambda: list(map(decode, batch)))

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _encode(self, text: str, add_special_tokens: bool, name: str) -> Prompt:
        if len(text) > self.rules.max_model_len * self.tokenizer.longest_token:
            raise self.rules.too_long(f"{len(text)} characters, which cannot fit however they are tokenized", name)
        return Prompt(self.tokenizer.encode(text, add_special_tokens), name)
