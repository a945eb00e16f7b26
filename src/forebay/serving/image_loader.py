"""Turns the image sources in a chat into `Image`s. This reads headers only, and never a local file."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from forebay.config.sizes import format_size
from forebay.inputs.chat.content import as_string
from forebay.inputs.chat.image_parts import ImageSource, Part, image_parts, is_image
from forebay.inputs.chat.messages import Message
from forebay.inputs.images import Image
from forebay.memory.accounts import Charge
from forebay.memory.limits import KIB
from forebay.runtime.errors import InvalidRequest, TooLarge
from forebay.serving.prompts import PromptBuilder
from forebay.serving.request import Chat

if TYPE_CHECKING:
    from forebay.serving.image_fetcher import ImageFetcher

Reserve = Callable[[int], Awaitable[Charge]]
TEXT_ONLY_NOTE = "[The tool returned an image, but this model takes no images.]"
"""An agent sends a tool's result again in every later turn, so refusing its image would end the conversation."""
FETCH_STEP_BYTES = 512 * KIB
"""Fetches are charged in steps of this size, and one step ahead, which covers the connection's buffers."""
_SCHEME = re.compile(r"\s{0,64}([a-z][a-z0-9+.-]{0,63}):", re.IGNORECASE)


class ImageLoader:
    def __init__(self, prompts: PromptBuilder, fetcher: "ImageFetcher | None", reserve: Reserve) -> None:
        """`reserve` charges the bytes that are fetched, or refuses."""
        self._prompts = prompts
        self._limits = prompts.limits
        self._fetcher = fetcher
        self._reserve = reserve

    async def load(self, chat: Chat, held: ExitStack) -> Chat:
        """Return the chat with an `Image` in each image part. Fetched files are charged until `held` is closed."""
        if not image_parts(chat.messages):
            return chat
        messages = chat.messages if self._limits.images else list(map(_without_tool_images, chat.messages))
        parts = image_parts(messages)
        if parts:
            self._limits.check_images(len(parts), parts[0].get("field", "messages"))
            images = await self._load_all(parts, held)
            messages = [_with_images(message, images) for message in messages]
        return replace(chat, messages=messages)

    async def _load_all(self, parts: list[Part], held: ExitStack) -> dict[ImageSource, Image]:
        assert self._limits.images
        downloads = _Downloads(self._limits.images.max_bytes, self._reserve, held)
        images: dict[ImageSource, Image] = {}
        for part in parts:
            source = part["image"]
            if not isinstance(source, ImageSource) or source in images:
                continue
            try:
                if not _is_remote(source):
                    read = partial(Image.from_base64, source.text)
                elif self._fetcher:
                    read = partial(Image.from_bytes, await downloads.fetch(self._fetcher, source.text.strip()))
                else:
                    raise InvalidRequest(
                        "This server fetches no URLs. Send the image as base64, or list its host in "
                        "--allowed-media-domains."
                    )
                images[source] = await self._prompts.on_thread(read)
            except InvalidRequest as error:
                error.field = part["field"]
                error.args = (f"{error.field}: {error}",)
                raise
        return images


class _Downloads:
    """The bytes and the time that one request's fetches take together."""

    def __init__(self, max_bytes: int, reserve: Reserve, held: ExitStack) -> None:
        self._max_bytes = max_bytes
        self._reserve = reserve
        self._held = held
        self._fetched = 0
        self._charged = 0
        self._deadline: float | None = None

    async def fetch(self, fetcher: "ImageFetcher", url: str) -> bytes:
        self._deadline = self._deadline or asyncio.get_running_loop().time() + fetcher.seconds
        try:
            async with asyncio.timeout_at(self._deadline):
                await self._make_room(0)
                return await fetcher.fetch(url, self._make_room)
        except TimeoutError:
            raise InvalidRequest(
                f"Fetching the request's images took over {fetcher.seconds:g} s. "
                "Check their host, or send them as base64."
            ) from None

    async def _make_room(self, more: int) -> None:
        self._fetched += more
        if self._fetched > self._max_bytes:
            raise TooLarge(
                f"The request's images are over the limit of {format_size(self._max_bytes)}. "
                "Send fewer or smaller ones, or raise --memory."
            )
        while self._charged < self._fetched + FETCH_STEP_BYTES:
            self._held.enter_context(await self._reserve(FETCH_STEP_BYTES))
            self._charged += FETCH_STEP_BYTES


def estimate_file_bytes(chat: Chat) -> int:
    """Return about how large the files are that came with the chat in base64. Equal ones count once."""
    sources = {part["image"] for part in image_parts(chat.messages) if isinstance(part["image"], ImageSource)}
    return sum(len(source.text) for source in sources) * 3 // 4


def _is_remote(source: ImageSource) -> bool:
    """Whether the source has to be fetched. Base64 has no colon, so it has no scheme either."""
    found = _SCHEME.match(source.text)
    scheme = found[1].lower() if found else "data"
    if scheme not in ("data", "http", "https"):
        raise InvalidRequest("Forebay reads no local files, and no URLs but http and https. Send the image as base64.")
    return scheme != "data"


def _without_tool_images(message: Message) -> Message:
    if message["role"] not in ("tool", "function") or not image_parts([message]):
        return message
    parts = [{"type": "text", "text": TEXT_ONLY_NOTE} if is_image(part) else part for part in message["content"]]
    return message | {"content": as_string(parts)}


def _with_images(message: Message, images: dict[ImageSource, Image]) -> Message:
    def loaded(part: Part) -> Part:
        is_source = is_image(part) and isinstance(part["image"], ImageSource)
        return part | {"image": images[part["image"]]} if is_source else part

    content = message.get("content")
    return message | {"content": list(map(loaded, content))} if isinstance(content, list) else message
