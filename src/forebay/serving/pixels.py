"""Decodes the images that the engine asks for. An image stays compressed until then, and until its memory is reserved.

The engine asks again after an eviction or a restart, and decoding gives the same pixels every time.
"""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from forebay.engine.messages import PixelRequest, Pixels
from forebay.inputs.images import ImageProcessor
from forebay.memory.accounts import Account
from forebay.memory.machine import usable_cpus
from forebay.runtime.errors import EngineFailure, ForebayError, InvalidRequest
from forebay.runtime.threads import in_thread
from forebay.serving.charges import decoding_charge
from forebay.serving.generation import Generation
from forebay.serving.request import Prompt, PromptImage
from forebay.serving.supervision.engine_client import EngineClient

log = logging.getLogger(__name__)
CPUS_PER_THREAD = 4
"""Decoding gets a quarter of the machine, and at least one thread. The engine's kernels need the rest."""
MAX_THREADS = 8
NOT_DECODED = "The server failed to decode an image. The cause is in the log."


class PixelSource:
    """Answers the engine's `PixelRequest`s. `account` is `decoding`, and its holders wait for no other account."""

    def __init__(self, processor: ImageProcessor, account: Account, engine: EngineClient) -> None:
        self._processor = processor
        self._account = account
        self._engine = engine
        threads = min(max(usable_cpus() // CPUS_PER_THREAD, 1), MAX_THREADS)
        self._threads = ThreadPoolExecutor(threads, "images")
        self._free_threads = asyncio.Semaphore(threads)
        self._tasks: dict[asyncio.Task[None], Generation] = {}
        engine.on_crash.append(lambda _: self._cancel_all())  # A new engine uses the same ids for other requests.

    def answer(
        self, request: PixelRequest, prompt: Prompt, generation: Generation, fail: Callable[[ForebayError], None]
    ) -> None:
        """Send the pixels in the background. If the image turns out to be damaged, call `fail` instead."""
        task = asyncio.create_task(self._answer(request, prompt, generation.request.sampling.priority, fail))
        self._tasks[task] = generation
        task.add_done_callback(self._tasks.pop)

    def abandon(self, generation: Generation) -> None:
        for task, owner in self._tasks.items():
            if owner is generation:
                task.cancel()

    def close(self) -> None:
        self._cancel_all()
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _cancel_all(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _answer(
        self, request: PixelRequest, prompt: Prompt, priority: int, fail: Callable[[ForebayError], None]
    ) -> None:
        image, views = prompt.find_views(request.spans)
        size = decoding_charge(self._processor, image.image, image.layout)
        try:
            async with self._free_threads:  # Memory that was reserved any earlier would be idle, and cost KV pages.
                charge = await self._account.reserve(size, priority)
                try:
                    decoded = await in_thread(self._threads, partial(self._decode, image, views))
                    if isinstance(decoded, ForebayError):
                        fail(decoded)
                    else:
                        self._engine.send([Pixels(request.id, decoded)])
                finally:
                    self._engine.after_commands(charge.release)
        except EngineFailure as error:
            fail(error)

    def _decode(self, image: PromptImage, views: list[int]) -> list[bytes] | ForebayError:
        """An error is returned, not raised, since its traceback would keep the decoded picture past its charge."""
        try:
            return [view.tobytes() for view in self._processor.pixels(image.image, image.layout, views)]
        except InvalidRequest as error:
            return InvalidRequest(str(error), image.field)
        except Exception:
            log.exception("Decoding an image failed.")
            return EngineFailure(NOT_DECODED)
