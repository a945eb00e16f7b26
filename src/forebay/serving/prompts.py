"""Turns texts and chats into token ids. Anything large is done off the event loop, so that streams keep flowing."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple, TypeVar
from weakref import WeakValueDictionary

from forebay.engine.messages import Ids
from forebay.inputs.chat.control_tokens import ESCAPE, ControlTokens
from forebay.inputs.chat.image_parts import image_parts
from forebay.inputs.chat.image_tags import TaggedChat
from forebay.inputs.chat.templates import ChatTemplates
from forebay.inputs.images import ImageProcessor
from forebay.inputs.tokenizer import Tokenizer
from forebay.memory.accounts import Account
from forebay.memory.limits import TOKENIZING_EXPANSION
from forebay.outputs.detokenizer import spell
from forebay.outputs.reply_format import ReplyFormat
from forebay.runtime.errors import InvalidRequest
from forebay.runtime.threads import in_thread
from forebay.serving.branch_points import branch_points, unchanged_length
from forebay.serving.client import CLIENT
from forebay.serving.image_prompts import PlannedImage, plan_images, with_images
from forebay.serving.limits import ModelLimits
from forebay.serving.request import Chat, Prompt

T = TypeVar("T")
Side = Literal["first", "last"]
THREADS = 2
"""Two threads keep one huge prompt from holding up the rest, without taking many cores from the engine."""
BATCH_SIZE = 64 << 10
"""A request's texts go to a thread about this many characters at a time, so that other requests get a turn."""
MAX_INLINE_SIZE = 4096
"""This many characters take about 2 ms to tokenize, which is not worth a trip to another thread."""
# Starting on a text, rendering a field and decoding a token take as long as tokenizing about this many characters.
TEXT_COST = 64
FIELD_COST = 16
TOKEN_COST = 8
TRUNCATION_MARGIN: dict[Side, int] = {"first": 128, "last": 64}
"""Cutting a text may change this many tokens next to the cut, so the first or last tokens must not include them."""
BYTES_PER_TOKEN = 6
"""An input to embed is first cut to this many bytes for each token that is wanted."""
RENDERING_BYTES = TOKENIZING_EXPANSION // 4
"""Each character of a chat is charged this much. Rendering takes less, so fields may outweigh the text threefold."""


class Rendering(NamedTuple):
    text: str
    """With `controls`, any control token that the chat spells out is escaped, and only they can encode the text."""
    unchanged: int
    """The number of characters that later prompts of the chat will repeat."""
    reply_format: ReplyFormat | None
    controls: ControlTokens | None
    images: list[PlannedImage]
    """The expanded images in the order of the text, which has one image token for each of their views."""


class PromptBuilder:
    """Renders and tokenizes inputs. The work is charged to the `tokenizing` account while it runs."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        templates: ChatTemplates,
        limits: ModelLimits,
        account: Account,
        trust_templates: bool,
        finds_branch_points: bool = False,
        image_processor: ImageProcessor | None = None,
    ) -> None:
        """Branch points take a second rendering of each chat, and only a model with recurrent layers needs them."""
        self.tokenizer = tokenizer
        self.templates = templates
        self.limits = limits
        self.image_processor = image_processor
        self._account = account
        self._trust_templates = trust_templates
        self._finds_branch_points = finds_branch_points
        self._max_text_bytes = account.largest // TOKENIZING_EXPANSION
        self._threads = ThreadPoolExecutor(THREADS, "text")
        self._jobs_by_client: WeakValueDictionary[int, asyncio.Semaphore] = WeakValueDictionary()
        """A client has no more jobs in the threads' queue than there are threads, so clients take turns."""

    async def from_texts(
        self,
        texts: Sequence[str],
        add_special_tokens: bool,
        field: str = "prompt",
        keep: int | None = None,
        count_long: bool = False,
    ) -> list[Prompt]:
        """Tokenize texts to continue. Only the last `keep` tokens of each remain, with BOS first if one is added.

        A text with too many characters to fit is refused before it is tokenized, unless `count_long` is set.
        """

        def encode(text: str) -> tuple[Prompt, int]:
            ids = Ids(self.tokenizer.encode(text, add_special_tokens))
            length = len(ids)
            if keep and length > keep:
                del ids[:-keep]
                if add_special_tokens and self.tokenizer.added_bos_id is not None:
                    ids[0] = self.tokenizer.added_bos_id
            return Prompt(ids, field), length

        if keep:
            return await self._encode_part(texts, encode, field, keep, "last", self._max_text_bytes)
        if not count_long:
            self._check_characters(max(map(len, texts)), field)
        return [prompt for prompt, _ in await self.tokenize_each(texts, encode, field)]

    async def tokenize_starts(
        self,
        texts: Sequence[str],
        encode: Callable[[str], tuple[T, int]],
        field: str,
        keep: int | None,
        whole: bool = False,
    ) -> list[T]:
        """Tokenize enough of each text for its first `keep` tokens, or all. `encode` also returns a count of tokens.

        With `whole`, a text is cut only at the server's limit, so that the count is exact for any text below that.
        """
        if keep:
            size = self._max_text_bytes if whole else BYTES_PER_TOKEN * (keep + TRUNCATION_MARGIN["first"])
            return await self._encode_part(texts, encode, field, keep, "first", size)
        return [result for result, _ in await self.tokenize_each(texts, encode, field)]

    async def render(self, chat: Chat, templates: ChatTemplates, expand_images: bool = False) -> Rendering:
        """Each image is its placeholder in the text, unless `expand_images` is set. Only then must it be loaded."""
        if chat.template is not None and not self._trust_templates:
            raise InvalidRequest(
                "This server does not run a request's own chat_template. Leave it out, "
                "or start the server with --trust-request-chat-template.",
                "chat_template",
            )
        if chat.continue_final_message and self.limits.has_encoder:
            raise InvalidRequest(
                "This model is an encoder-decoder, which begins every reply anew. Leave continue_final_message out.",
                "continue_final_message",
            )
        max_size = self._account.largest // RENDERING_BYTES
        size = chat_size(chat, max_size)
        if size > max_size:
            raise self._too_much_text("messages")
        render = partial(self._render, chat, templates, expand_images)
        renderings = 2 if self._finds_branch_points else 1
        return await self._run(renderings * size, RENDERING_BYTES * size, render)

    async def from_chat(self, chat: Chat, templates: ChatTemplates) -> Prompt:
        text, unchanged, reply_format, controls, images = await self.render(chat, templates, expand_images=True)
        self._check_characters(len(text) - len(ESCAPE) * text.count(ESCAPE), "messages")
        encode = controls.encode if controls else self.tokenizer.encode
        processor = self.image_processor

        def as_prompt(text: str) -> Prompt:
            ids = Ids(encode(text, chat.add_special_tokens))
            points = branch_points(len(ids), text[unchanged:], encode)
            prompt = Prompt(ids, "messages", reply_format=reply_format, branch_points=points)
            if not (images and processor):
                return prompt
            return with_images(prompt, images, processor, self.tokenizer.added_ids[processor.image_token])

        [prompt] = await self.tokenize_each([text], as_prompt, "messages")
        return prompt

    async def tokenize_each(self, texts: Sequence[str], tokenize: Callable[[str], T], field: str) -> list[T]:
        """Call `tokenize` on each text. The caller accounts for the results."""
        if max(map(len, texts), default=0) > self._max_text_bytes:  # Weighing a huge text would itself take memory.
            raise self._too_much_text(field)
        largest = max(map(self.tokenizer.weigh, texts), default=0)
        if largest > self._max_text_bytes:
            raise self._too_much_text(field)
        results: list[T] = []
        for batch, size in _batches(texts):
            results += await self._run(size, TOKENIZING_EXPANSION * largest, partial(list, map(tokenize, batch)))
        return results

    async def decoded_lengths(self, prompts: Sequence[Sequence[int]]) -> list[int]:
        """Return the number of characters in each list of ids when it is decoded. This takes no memory to speak of."""
        size = TOKEN_COST * sum(map(len, prompts))
        return await self._run(size, 0, lambda: [sum(map(len, spell(self.tokenizer, ids))) for ids in prompts])

    async def on_thread(self, work: Callable[[], T]) -> T:
        """Do other work on an input, in the client's turn at these threads. The caller has charged its memory."""
        return await self._run(MAX_INLINE_SIZE + 1, 0, work)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _render(self, chat: Chat, templates: ChatTemplates, expand_images: bool) -> Rendering:
        parts = image_parts(chat.messages)
        self.limits.check_images(len(parts), "messages")
        processor = self.image_processor
        if not (parts and processor):
            return self._render_text(chat, templates)
        planned = plan_images(parts, processor, self.limits) if expand_images else []
        texts = [each.layout.text for each in planned] or [processor.placeholder] * len(parts)
        tagged = TaggedChat(chat.messages)
        controls = templates.image_control_tokens(self.tokenizer)
        rendering = self._render_text(replace(chat, messages=tagged.messages), templates, controls)
        text, order, unchanged = tagged.place(rendering.text, processor, texts, rendering.unchanged)
        images = [planned[index] for index in order] if planned else []
        return rendering._replace(text=text, unchanged=unchanged, images=images)

    def _render_text(self, chat: Chat, templates: ChatTemplates, controls: ControlTokens | None = None) -> Rendering:
        """`controls` are the tokens that the chat may not write even if it asks for its control tokens to count."""
        if chat.split_special_tokens:
            controls = templates.control_tokens(self.tokenizer, chat.template, chat.tools)
        text = templates.render(
            chat.messages,
            add_generation_prompt=chat.add_generation_prompt,
            continue_final_message=chat.continue_final_message,
            template=chat.template,
            variables=chat.variables,
            tools=chat.tools,
            controls=controls,
        )
        unchanged = unchanged_length(text, chat, templates, controls) if self._finds_branch_points else len(text)
        continued = chat.messages[-1] if chat.continue_final_message else None
        tools = chat.expected_tools
        thinking, formats = templates.expected_reply(text, continued, chat.template, tools)
        reply_format = ReplyFormat.of(thinking, formats.reasoning, tools, formats.tools, self.tokenizer.added_ids)
        return Rendering(text, unchanged, reply_format, controls, [])

    async def _encode_part(
        self,
        texts: Sequence[str],
        encode: Callable[[str], tuple[T, int]],
        field: str,
        keep: int,
        side: Side,
        size: int,
    ) -> list[T]:
        """Tokenize only as much of each text as is needed for its first or last `keep` tokens.

        `encode` returns the truncated prompt, and its length before truncation. If `size` bytes give too few tokens,
        twice as many are tried, up to the server's limit on a text.
        """
        pending = dict(enumerate(texts))
        done: dict[int, T] = {}
        while True:
            size = min(size, self._max_text_bytes)
            parts = [self._cut(text, size, side) for text in pending.values()]
            results = await self.tokenize_each(parts, encode, field)
            for index, part, (prompt, length) in zip(list(pending), parts, results, strict=True):
                if length >= keep + TRUNCATION_MARGIN[side] or len(part) == len(pending[index]):
                    done[index] = prompt
                    del pending[index]
            if not pending:
                return [done[index] for index in range(len(texts))]
            if size == self._max_text_bytes:
                raise self._too_much_text(field)
            size *= 2

    def _cut(self, text: str, size: int, side: Side) -> str:
        """Return the first or last `size` bytes of a text, or fewer if normalizing would take them over the limit."""

        def part(length: int) -> slice:
            return slice(length) if side == "first" else slice(-length, None)

        text = text[part(size)].encode()[part(size)].decode(errors="ignore")
        while self.tokenizer.weigh(text) > self._max_text_bytes:
            text = text[part(len(text) * 3 // 4)]
        return text

    def _check_characters(self, characters: int, field: str) -> None:
        if characters > self.limits.max_model_len * self.tokenizer.longest_token:
            raise self.limits.too_long(f"{characters} characters, which cannot fit however they are tokenized", field)

    def _too_much_text(self, field: str) -> InvalidRequest:
        return self.limits.too_long(f"more text than this server's limit of {self._max_text_bytes} bytes", field)

    async def _run(self, size: int, memory: int, work: Callable[[], T]) -> T:
        """Do work that takes as long as tokenizing `size` characters, with `memory` bytes charged for it."""
        client = CLIENT.get().id
        inline = size <= MAX_INLINE_SIZE
        async with nullcontext() if inline else self._jobs_by_client.setdefault(client, asyncio.Semaphore(THREADS)):
            # Work that needs no memory may be for a queued request, which must not wait for an earlier account.
            with await self._account.reserve(memory, client=client) if memory else nullcontext():
                return work() if inline else await in_thread(self._threads, work)


def chat_size(chat: Chat, enough: int) -> int:
    """Return the cost of rendering a chat, in characters. Counting stops once that has passed `enough`."""
    size = 0 if chat.template is None else MAX_INLINE_SIZE + 1  # A request's own template may take any time.
    pending: list[object] = [chat.messages, chat.variables, chat.tools and chat.tools.given]
    while pending and size <= enough:
        value = pending.pop()
        if isinstance(value, str):
            size += len(value)
        elif isinstance(value, list | dict):
            size += FIELD_COST * len(value)
            if size <= enough:
                pending += [*value, *value.values()] if isinstance(value, dict) else value
    return size


def _batches(texts: Sequence[str]) -> Iterator[tuple[Sequence[str], int]]:
    """Split texts into runs, and give each with its size, which passes BATCH_SIZE by at most one text."""
    start = 0
    size = 0
    for end, text in enumerate(texts, 1):
        size += TEXT_COST + len(text)
        if size >= BATCH_SIZE or end == len(texts):
            yield texts[start:end], size
            start = end
            size = 0
