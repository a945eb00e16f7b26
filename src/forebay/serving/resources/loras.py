"""LoRA adapters by name, from their folders to the engine's cache.

Every request looks at the adapter's files, so a replaced adapter is noticed at once.
"""

import asyncio
import hashlib
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from forebay.config.sizes import format_size
from forebay.engine.messages import AddLora, FillLora, LoraRef
from forebay.inputs.chat.templates import ChatTemplates
from forebay.memory.accounts import Account
from forebay.models.adapters.files import FileReplaced
from forebay.models.adapters.lora import PART_BYTES, Lora, LoraFiles, LoraReader
from forebay.models.hub import locate_adapter
from forebay.runtime.errors import Code, InvalidRequest, StartupError, quoted
from forebay.runtime.threads import in_thread
from forebay.serving.resources.cache import ENTRY_BYTES, Resource, ResourceCache
from forebay.serving.supervision.engine_client import EngineClient

MAX_NAMES = 4096
NAME = re.compile(r"[^\x00-\x1f,]{1,256}")
"""A name has no comma, because a metric lists the names with commas between them."""


@dataclass(frozen=True)
class NamedLora:
    source: str
    folder: Path
    templates: ChatTemplates


def loading_bytes(reader: LoraReader) -> int:
    """Return the memory that one load takes. A part of the adapter is also in transit, encoded, and in the engine."""
    return reader.reading_bytes + 5 * PART_BYTES


class LoraRegistry:
    def __init__(
        self,
        reader: LoraReader,
        cache: ResourceCache,
        *,
        loading: Account,
        engine: EngineClient,
        templates: ChatTemplates,
        changeable: bool,
    ) -> None:
        self.named: dict[str, NamedLora] = {}
        self.changeable = changeable
        self._templates = templates
        self._reader = reader
        self._cache = cache
        self._loading = loading
        self._engine = engine
        self._find_thread = ThreadPoolExecutor(1, "find-lora")
        self._read_thread = ThreadPoolExecutor(1, "read-lora")

    def find(self, name: str) -> NamedLora:
        if name not in self.named:
            raise InvalidRequest(f"There is no LoRA adapter named {quoted(name)}. Load it first.", "lora")
        return self.named[name]

    async def load(self, name: str, source: str, replace: bool = False) -> None:
        """Give an adapter a name. The adapter is read whole, so that whatever is wrong with it shows at once."""
        self._check_name(name, replace)
        try:
            folder = await asyncio.to_thread(locate_adapter, source)
            templates = await asyncio.to_thread(self._templates.for_adapter, folder)
        except StartupError as error:
            raise InvalidRequest(str(error), "lora_path") from None
        with ExitStack() as held:
            await self.pin(folder, held)
        self._check_name(name, replace)
        self.named[name] = NamedLora(source, folder, templates)
        self._discard_unnamed()

    def unload(self, name: str) -> None:
        """Remove an adapter's name. Requests that have been accepted still get the adapter."""
        if not self.named.pop(name, None):
            raise InvalidRequest(
                f"There is no LoRA adapter named {quoted(name)}, so nothing was unloaded.", "lora_name", Code.NOT_FOUND
            )
        self._discard_unnamed()

    async def pin(self, folder: Path, held: ExitStack, scale: float | None = None, for_images: bool = False) -> LoraRef:
        """The scale is packed with the matrices, so each scale of an adapter is an entry of its own."""
        while True:
            with suppress(FileReplaced):
                files = await asyncio.wrap_future(self._find_thread.submit(self._reader.locate, folder, scale))
                resource = self._cache.get(files) or await self._measure(files)
                if for_images and resource.metadata.changes_tower:
                    raise InvalidRequest(
                        "This LoRA adapter changes the vision tower, which Forebay cannot adapt. Merge it into the "
                        "model, or send no images.",
                        "lora",
                    )
                return await self._cache.pin(resource, held)

    def close(self) -> None:
        for executor in (self._find_thread, self._read_thread):
            executor.shutdown(wait=False, cancel_futures=True)

    def _check_name(self, name: str, replace: bool) -> None:
        if not NAME.fullmatch(name):
            raise InvalidRequest("An adapter's name must have 1 to 256 characters, and no comma.", "lora_name")
        if name in self.named and not replace:
            raise InvalidRequest(f"An adapter named {name!r} is loaded. Unload it, or set load_inplace.", "lora_name")
        if name not in self.named and len(self.named) >= MAX_NAMES:
            raise InvalidRequest(f"{MAX_NAMES} adapters are loaded, which is the limit. Unload one.", "lora_name")

    def _discard_unnamed(self) -> None:
        folders = {named.folder for named in self.named.values()}
        self._cache.discard(lambda key: isinstance(key, LoraFiles) and key.folder not in folders)

    async def _measure(self, files: LoraFiles) -> Resource[Lora, LoraRef]:
        with await self._loading.reserve(self._reader.reading_bytes):
            lora = await in_thread(self._read_thread, partial(self._reader.measure, files))
        size = lora.size + ENTRY_BYTES + 256 * len(lora.ranks)
        if size > self._cache.capacity:
            raise InvalidRequest(
                f"The adapter takes {format_size(size)}, and the cache holds {format_size(self._cache.capacity)}. "
                "Raise --prompt-cache-size-mb.",
                "lora_path",
            )
        return Resource(files, size, lora, self._upload)

    async def _upload(self, lora: Lora, id: int) -> LoraRef:
        """Send an adapter in parts. The engine copies one between two steps, so no stream waits for a whole adapter."""
        digest = hashlib.sha256(repr(lora.ranks).encode())
        parts = self._reader.parts(lora)
        offset = 0

        def read() -> bytes:
            part = next(parts, b"")
            digest.update(part)
            return part

        with await self._loading.reserve(loading_bytes(self._reader)):
            self._engine.send([AddLora(id, lora.ranks)])
            while part := await in_thread(self._read_thread, read):
                self._engine.send([FillLora(id, offset, part)])
                offset += len(part)
                await self._engine.wait_until_applied()
        return LoraRef(id, digest.digest())


def lora_is_off() -> InvalidRequest:
    return InvalidRequest(
        "This server has no LoRA adapters. Start it with --lora-modules or --allow-lora-loading.", "lora"
    )
