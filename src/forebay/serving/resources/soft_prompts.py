"""Soft prompts, from their store on disk to the engine's cache."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import cast

from forebay.config.options import Options
from forebay.engine.messages import PromptEmbedsRef
from forebay.memory.accounts import Account
from forebay.memory.limits import MIB
from forebay.models.adapters.files import FileReplaced
from forebay.models.adapters.prefix_store import FIELD, PrefixStore
from forebay.models.model import Model
from forebay.runtime.errors import InvalidRequest, Overloaded, Reason, StartupError
from forebay.runtime.threads import in_thread
from forebay.serving.request import SoftPrompt, SoftPromptFile
from forebay.serving.resources.cache import ENTRY_BYTES, Resource, ResourceCache
from forebay.serving.supervision.engine_client import EngineClient

READER_BYTES = 4 * MIB
"""This covers the metadata that two loads parse, and their parts on the way to the engine."""


@dataclass(frozen=True)
class SoftPromptConfig:
    root: Path
    width: int
    capacity: int
    max_tokens: int | None
    stacks: int = 1
    """An encoder-decoder has two. Its prefix may have the most tokens for each, in two files or in one."""

    @staticmethod
    def of(options: Options, model: Model) -> "SoftPromptConfig | None":
        if not options.prefix_store_path:
            return None
        root = Path(options.prefix_store_path).absolute()
        if not root.is_dir():
            raise StartupError(f"--prefix-store-path is {root}, which is no folder. Make it, or leave the flag empty.")
        capacity = options.prompt_cache_size_mb * MIB
        stacks = 2 if model.encoder else 1
        return SoftPromptConfig(root, model.shape.hidden, capacity, options.max_prompt_prefix_length, stacks)

    def size(self, length: int) -> int:
        """Return the bytes that a soft prompt of `length` tokens takes in the cache."""
        return ENTRY_BYTES + 4 * self.width * length * 257 // 256

    def max_length(self, context: int) -> int:
        fitting = (self.capacity - ENTRY_BYTES) * 256 // 257 // (4 * self.width * self.stacks)
        return min(self.max_tokens or (context + 1) // 2, fitting)

    def max_stored_bytes(self, context: int) -> int:
        return max(4 * self.width * self.stacks * self.max_length(context), MIB)

    def loading_bytes(self, context: int) -> int:
        return self.max_stored_bytes(context) + READER_BYTES


class SoftPrompts:
    def __init__(
        self, config: SoftPromptConfig, context: int, cache: ResourceCache, loading: Account, engine: EngineClient
    ) -> None:
        if config.max_tokens and config.max_tokens >= context:
            raise StartupError(
                f"--max-prompt-prefix-length is {config.max_tokens}, but the context is {context} tokens. Lower it."
            )
        self.cache = cache
        self.observers: list[Callable[[float | None], None]] = []
        """Each observer is told how long a load took, or None if it failed."""
        self._config = config
        self._loading = loading
        self._engine = engine
        self._store = PrefixStore(
            config.root, config.width, config.max_length(context), config.max_stored_bytes(context), config.stacks > 1
        )
        self._find_thread = ThreadPoolExecutor(1, "find-prefix")
        self._read_thread = ThreadPoolExecutor(1, "read-prefix")

    async def find(self, id: str) -> SoftPrompt:
        """Look at the soft prompt's files. Every request does, so a replaced file is noticed at once."""

        def look() -> SoftPrompt:
            versions = self._store.versions(id)
            known = self.cache.get(versions)
            if known:
                return cast(SoftPrompt, known.metadata)
            return SoftPrompt(id, tuple(SoftPromptFile(each, *self._store.measure(id, each)) for each in versions))

        try:
            return await asyncio.wrap_future(self._find_thread.submit(look))
        except InvalidRequest:
            self._notify(None)
            raise

    async def pin(self, prompt: SoftPrompt, held: ExitStack) -> PromptEmbedsRef:
        while True:
            with suppress(FileReplaced):
                size = self._config.size(prompt.length + prompt.decoder_length)
                return await self.cache.pin(Resource(prompt.versions, size, prompt, self._load), held)
            queued_lengths = prompt.length, prompt.decoder_length
            prompt = await self.find(prompt.id)
            if (prompt.length, prompt.decoder_length) != queued_lengths:  # The request was measured by those.
                raise Overloaded(f"The prefix {prompt.id!r} changed its length while the request waited. Retry it.")

    def close(self) -> None:
        for executor in (self._find_thread, self._read_thread):
            executor.shutdown(wait=False, cancel_futures=True)

    async def _load(self, prompt: SoftPrompt, id: int) -> PromptEmbedsRef:
        began = time.monotonic()
        digests = [await self._upload(prompt.id, file, id) for file in prompt.files]
        self._notify(time.monotonic() - began)
        return PromptEmbedsRef(id, prompt.length + prompt.decoder_length, b"".join(digests))

    async def _upload(self, name: str, file: SoftPromptFile, id: int) -> bytes:
        """Add a file's rows to those that the engine has under this id, and return their digest."""
        read = partial(self._store.read, name, file.version, (file.length, file.stored_bytes))
        with await self._loading.reserve(file.stored_bytes + READER_BYTES // 2):
            try:
                rows, digest = await in_thread(self._read_thread, read)
            except InvalidRequest:
                self._notify(None)
                raise
            await self._engine.send_prompt_embeds(id, rows)
        return digest

    def _notify(self, seconds: float | None) -> None:
        for observer in self.observers:
            observer(seconds)


def store_is_off(id: str) -> InvalidRequest:
    message = "This server has no prefix store. Leave prefix_id out, or set PREFIX_STORE_PATH."
    return InvalidRequest(message, FIELD).because(Reason.PREFIX_UNUSABLE, id=id[:200])
