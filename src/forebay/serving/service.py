"""One served model. A request takes a place in its queue, waits there for the memory to finish, and then runs."""

import asyncio
import hashlib
import secrets
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from forebay.config.sizes import format_size
from forebay.engine.messages import Ids
from forebay.memory.accounts import Account, Charge
from forebay.memory.ledger import Ledger
from forebay.memory.plan import MemoryPlan
from forebay.runtime.errors import InvalidRequest, Overloaded, Reason, TooLarge
from forebay.runtime.spans import current_span
from forebay.serving.charges import check_fits
from forebay.serving.client import CLIENT
from forebay.serving.dispatcher import Dispatcher
from forebay.serving.generation import Generation
from forebay.serving.image_loader import ImageLoader, estimate_file_bytes
from forebay.serving.metrics import Metrics
from forebay.serving.output import SequenceOutput
from forebay.serving.pixels import PixelSource
from forebay.serving.pooling_prompts import PoolingPrompts
from forebay.serving.preparer import RequestPreparer
from forebay.serving.prompts import PromptBuilder
from forebay.serving.request import Chat, CheckedRequest, ModelInput, ModelRequest, Pooling, Prompt, SoftPrompt
from forebay.serving.resources.adapters import Adapters
from forebay.serving.resources.grammars import Grammars
from forebay.serving.resources.loras import NamedLora, lora_is_off
from forebay.serving.resources.soft_prompts import store_is_off
from forebay.serving.sampling import sampling_params
from forebay.serving.spans import describe_request, follow_generation
from forebay.serving.supervision.engine_client import EngineClient
from forebay.serving.supervision.replay import REPLAY_LOG

if TYPE_CHECKING:
    from forebay.serving.image_fetcher import ImageFetcher

OVERFLOW_FRACTION = 8
"""A full queue still takes an eighth more sequences, from small requests whose clients have few others in it."""


class ModelService:
    """Every API runs its requests through `submit`. `capacity` is the number of sequences that the service holds."""

    def __init__(
        self,
        *,
        name: str,
        source: str,
        plan: MemoryPlan,
        engine: EngineClient,
        ledger: Ledger,
        prompts: PromptBuilder,
        adapters: Adapters,
        grammars: Grammars,
        capacity: int,
        fetcher: "ImageFetcher | None" = None,
        pixels: PixelSource | None = None,
    ) -> None:
        self.name = name
        self.source = source
        self.created = int(time.time())
        self.plan = plan
        self.engine = engine
        self.ledger = ledger
        self.prompts = prompts
        self._pooling_prompts = PoolingPrompts(prompts, ledger["queue"])
        self.limits = prompts.limits
        self._image_loader = ImageLoader(prompts, fetcher, self._reserve_for_images)
        self.tokenizer = prompts.tokenizer
        self.soft_prompts = adapters.soft_prompts
        self.loras = adapters.loras
        self.capacity = capacity
        self.metrics = Metrics(name, plan, ledger, self.soft_prompts, lambda: self._dispatcher.outside_engine)
        preparer = RequestPreparer(engine, ledger["output"], adapters, grammars, self.limits)
        self._dispatcher: Dispatcher = Dispatcher(engine, preparer, self.metrics, pixels)
        if self.loras:
            self.metrics.watch_loras(capacity, self._dispatcher.unfinished)
        engine.on_restart.append(self.metrics.restarts.inc)
        self._next_sequence_id = 0
        self._requests_by_client: Counter[int] = Counter()
        self._queue = ledger["queue"]
        self._room_freed = asyncio.Event()
        self._queue.on_release.append(self._room_freed.set)  # Every request holds a charge there until it is closed.
        if pixels:
            ledger["images"].on_release.append(self._room_freed.set)
        engine.on_shutdown.append(lambda _: self._room_freed.set())

    @property
    def task(self) -> str:
        """What the model is for, as lists of models show it."""
        if self.limits.pooling:
            return self.limits.pooling.task
        return "chat" if self.prompts.templates.default else "completion"

    async def submit(self, request: ModelRequest | CheckedRequest) -> Generation:
        """Give all of a request's sequences a place in the queue, or none of them.

        Enter the generation at once, as a context manager. It refers to none of the request's text, and starts only
        when it is read, so the caller can release its decoded body before it waits for the engine.
        """
        if isinstance(request, ModelRequest):
            span = current_span()
            if span:
                describe_request(span, request, self.name)
            if request.when_full == "refuse":
                self._refuse_early(request)
            request = await self.prepare(request)
        while True:
            try:
                return await self._enqueue(request)
            except Overloaded:
                if request.when_full == "refuse":
                    raise
                self._room_freed.clear()
                await self._room_freed.wait()

    async def prepare(self, request: ModelRequest) -> CheckedRequest:
        """Tokenize and check a request. A caller that must check several beforehand calls `tokenize` and `check`."""
        task = request.task
        self.limits.check_task(pooling=isinstance(task, Pooling))
        soft_prompt = await self.find_soft_prompt(request.soft_prompt)
        field = request.quirks.input_field
        if isinstance(task, Pooling):
            prompts = await self._tokenize_for_pooling(request, task)
        else:
            prompts = await self.tokenize(
                request.inputs,
                request.add_special_tokens,
                task.lora,
                field,
                request.truncate_to,
                request.quirks.count_long_inputs,
            )
        return self.check(request, prompts, soft_prompt)

    async def tokenize(
        self,
        inputs: Sequence[ModelInput],
        add_special_tokens: bool = True,
        lora: str | None = None,
        field: str = "prompt",
        truncate_to: int | None = None,
        count_long: bool = False,
    ) -> list[Prompt]:
        """Turn inputs of one kind into prompts. A chat with a LoRA adapter is rendered by that adapter's templates."""
        batch: Sequence[Any] = inputs
        if isinstance(batch[0], str):
            return await self.prompts.from_texts(batch, add_special_tokens, field, truncate_to, count_long)
        if isinstance(batch[0], Chat):
            adapter = self._find_lora(lora)
            templates = adapter.templates if adapter else self.prompts.templates
            with ExitStack() as fetched:
                chats = [await self._image_loader.load(chat, fetched) for chat in batch]
                return [await self.prompts.from_chat(chat, templates) for chat in chats]
        return [Prompt(ids, field) for ids in batch]

    async def find_soft_prompt(self, id: str | None) -> SoftPrompt | None:
        if id is None:
            return None
        if not self.soft_prompts:
            raise store_is_off(id)
        return await self.soft_prompts.find(id)

    def check(
        self, request: ModelRequest, prompts: list[Prompt], soft_prompt: SoftPrompt | None = None
    ) -> CheckedRequest:
        """Refuse a request that could never run with these as its tokenized inputs. Any thread may call this."""
        checked = self.limits.check(request, prompts, soft_prompt, self.ledger["output"].largest)
        if self._find_lora(checked.sampling.lora) and soft_prompt:
            raise InvalidRequest("A request cannot have both a soft prompt and a LoRA adapter. Leave one out.", "lora")
        check_fits(self.ledger["output"], checked.output_bytes, "answers")
        check_fits(self._queue, checked.queue_bytes, "prompts and settings")
        return checked

    def check_capacity(self, sequences: int, field: str = "n") -> None:
        """Refuse a request of so many sequences unless the queue could take it now."""
        self.engine.check()
        if sequences > self.capacity:
            raise TooLarge(
                f"The request has {sequences} sequences (prompts times n), and this server holds {self.capacity}. "
                "Send it in parts.",
                field,
            ).because(Reason.TOO_MANY_SEQUENCES)
        excess = self._dispatcher.sequences + sequences - self.capacity
        if excess <= 0:
            return
        overflow = self.capacity // OVERFLOW_FRACTION
        if excess > overflow or self._requests_by_client[CLIENT.get().id] + sequences > overflow // OVERFLOW_FRACTION:
            raise Overloaded(
                f"The queue is full, with {self._dispatcher.sequences} sequences in the server. Retry shortly."
            )

    async def reserve_in_queue(self, size: int, what: str) -> Charge:
        """Charge the `queue` account. This refuses instead of waiting, since callers still hold a decoded request."""
        _check_room(self._queue, size, what, contents="requests")
        return await self._queue.reserve(size, client=CLIENT.get().id)

    async def _reserve_for_images(self, size: int) -> Charge:
        """Charge the `images` account, and refuse as `reserve_in_queue` does."""
        self._check_room_for_images(size)
        return await self.ledger["images"].reserve(size, client=CLIENT.get().id)

    def _check_room_for_images(self, size: int) -> None:
        _check_room(self.ledger["images"], size, "images", contents="images")

    async def _tokenize_for_pooling(self, request: ModelRequest, task: Pooling) -> list[Prompt]:
        """The charge for a request's body covers its instruction only once, so the copies are charged to the queue."""
        size = self._pooling_prompts.instruction_bytes(request, task)
        if not size:
            return await self._pooling_prompts.build(request, task)
        if request.when_full == "refuse":
            charge = await self.reserve_in_queue(size, "instructions")
        else:
            check_fits(self._queue, size, "instructions")
            charge = await self._queue.reserve(size, client=CLIENT.get().id)
        with charge:
            return await self._pooling_prompts.build(request, task)

    def _refuse_early(self, request: ModelRequest) -> None:
        """Check the capacity before tokenizing too, so that an overloaded server spends little on a refusal."""
        inputs = len(request.inputs)
        field = request.quirks.input_field
        self.limits.check_task(pooling=isinstance(request.task, Pooling))
        if isinstance(request.task, Pooling):
            self.check_capacity(inputs, field)
        else:
            self.check_capacity(inputs * request.task.n, field if inputs > 1 else "n")
        if self.limits.images:
            size = sum(estimate_file_bytes(each) for each in request.inputs if isinstance(each, Chat))
            if 0 < size <= self.limits.images.max_bytes:  # A larger one gets its own error, and no advice to retry.
                self._check_room_for_images(size)

    async def _enqueue(self, request: CheckedRequest) -> Generation:
        self.check_capacity(request.sequence_count)
        image_bytes = request.image_bytes
        if image_bytes:  # Releasing the queue's charge for lack of this room would wake every request that waits.
            self._check_room_for_images(image_bytes)
        with ExitStack() as charges:
            charges.enter_context(await self.reserve_in_queue(request.queue_bytes, "prompts and settings"))
            if image_bytes:
                charges.enter_context(await self._reserve_for_images(image_bytes))
            self.check_capacity(request.sequence_count)  # The charges may have waited for the KV pool to shrink.
            generation = self._new_generation(request)
            generation.while_open.push(charges.pop_all())
        self._dispatcher.sequences += generation.unfinished
        self._requests_by_client[generation.client.id] += 1
        generation.while_open.callback(self._forget_request, generation.client.id)
        span = current_span()
        if span:
            follow_generation(span, generation, sampling_params(request.sampling, self.limits.defaults))
        return generation

    def _forget_request(self, client: int) -> None:
        self._requests_by_client[client] -= 1
        if not self._requests_by_client[client]:
            del self._requests_by_client[client]

    def _new_generation(self, request: CheckedRequest) -> Generation:
        replay_log = REPLAY_LOG.get()
        id = replay_log.name(self._identity(request)) if replay_log else secrets.token_hex(16)
        lora = self._find_lora(request.sampling.lora)
        first_id = self._next_sequence_id
        self._next_sequence_id += request.sequence_count
        outputs = [
            SequenceOutput(request, index, id=first_id + index, seed=seed, generation_id=id, tokenizer=self.tokenizer)
            for index, seed in enumerate(_seeds(request, id))
        ]
        return Generation(
            request,
            outputs,
            id=id,
            client=CLIENT.get(),
            lora_folder=lora.folder if lora else None,
            replay_log=replay_log,
            runner=self._dispatcher,
        )

    def _identity(self, request: CheckedRequest) -> Iterator[bytes]:
        """Give what tells this request from the others that one call to a pipeline makes."""
        yield ascii((self.name, request.task, request.constraint, request.quirks)).encode()
        for prompt in request.prompts:
            yield Ids(prompt.ids).tobytes()
            yield from (span.digest for span in prompt.spans)

    def _find_lora(self, name: str | None) -> NamedLora | None:
        if name is None:
            return None
        if not self.loras:
            raise lora_is_off()
        return self.loras.find(name)


def _check_room(account: Account, size: int, what: str, contents: str) -> None:
    """Refuse a charge that would have to wait. Errors call the charge `what`, and the account's others `contents`."""
    check_fits(account, size, what)
    if not account.has_room(size, CLIENT.get().id):
        raise Overloaded(f"The queue is full, with {format_size(account.used)} of {contents} in it. Retry shortly.")


def _seeds(request: CheckedRequest, generation_id: str) -> Iterator[int]:
    """Give each sequence's seed. Without a seed of the caller's, a prompt's follows from the generation's id."""
    for prompt_index in range(len(request.prompts)):
        seed = request.sampling.seed
        if seed is None or seed == -1:
            seed = int.from_bytes(hashlib.shake_128(f"{generation_id} {prompt_index}".encode()).digest(4))
        for choice in range(request.sampling.n):
            yield (seed + choice) % 2**64
