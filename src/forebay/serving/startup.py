"""Starts a model, from its name and options to a service. Nothing large is loaded until the plan shows that it fits."""

import asyncio
import importlib
import logging
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from forebay.config.options import MAX_IMAGE_PIXELS, Options
from forebay.engine.messages import Measured, Start
from forebay.inputs.chat.detection import Parsers
from forebay.inputs.chat.template_files import ENCODER_DECODER_TEMPLATE
from forebay.inputs.chat.templates import ChatTemplates
from forebay.inputs.images import ImageProcessor
from forebay.inputs.tokenizer import Tokenizer
from forebay.memory import heap
from forebay.memory.ledger import Ledger
from forebay.memory.limits import MIB, RepositorySizes
from forebay.memory.machine import choose_budget, usable_cpus
from forebay.memory.plan import Footprint, MemoryPlan
from forebay.memory.sharing import ModelNeeds
from forebay.models.config import generation_config
from forebay.models.files import read_settings
from forebay.models.hub import locate
from forebay.models.model import Model
from forebay.models.pooling import PoolingHead
from forebay.models.registry import has_tower, read_model
from forebay.models.weights.gguf.index import gguf_note
from forebay.runtime.errors import StartupError
from forebay.serving.beams import KvRoom
from forebay.serving.config_rules import usable_config
from forebay.serving.disk_cache import disk_cache_config
from forebay.serving.limits import ImageLimits, ModelLimits
from forebay.serving.pixels import PixelSource
from forebay.serving.planning import Planner, backend_config, context_of, image_processor
from forebay.serving.profiling import requested_trace
from forebay.serving.prompts import PromptBuilder
from forebay.serving.resources.adapters import AdapterPlan, load_given
from forebay.serving.resources.grammars import Grammars
from forebay.serving.service import ModelService
from forebay.serving.supervision.engine_client import EngineClient, EngineFactory
from forebay.serving.supervision.engine_process import EngineProcess
from forebay.serving.supervision.restart import EngineRestarter
from forebay.serving.token_ids import known_ids

log = logging.getLogger(__name__)
LINKING_BYTES = 32 * MIB
"""The engine grows by less than this as it links kernels and starts threads, after which it is measured again."""
INDEXED_TOKEN_BYTES = 300
"""The engine also grows by this much for each entry of the vocabulary, as it indexes them for grammars."""
POOLING_QUEUE_FACTOR = 8
"""An embedding model's queue is this much longer, since inputs are short and clients send up to 2,048 at once."""


class Startup:
    """A model that is starting. The constructor does the part that blocks and may download, and `finish` the rest.

    Closing the `stack` stops whatever has been started. With `grpc` or a `repository`, the plan has room for those.
    A `guest` shares its process with a program or a server that is running already. Its plan has no room for ports,
    and it neither counts nor tidies the process's memory, beyond what starting adds. A `budget` replaces the options'.
    """

    def __init__(
        self,
        source: str,
        options: Options,
        stack: ExitStack,
        *,
        grpc: bool = False,
        guest: bool = False,
        budget: int | None = None,
        repository: RepositorySizes | None = None,
        span_bytes: int = 0,
        default_gpu_memory: str | None = None,
        new_engine: EngineFactory = EngineProcess,
    ) -> None:
        self._source = source
        self._options = options
        self._stack = stack
        self._guest = guest
        self._new_engine = new_engine
        self._client: EngineClient | None = None
        self._measured: Measured | None = None
        budget = budget or choose_budget(options.memory)
        self.threads = backend_config(options, budget).threads
        cpus = usable_cpus()
        if self.threads > cpus:
            log.warning(
                "--threads is %d, but only %d can run at once here. Lower it, or steps will crawl.",
                self.threads,
                cpus,
            )

        self._transport = stack.enter_context(closing(new_engine()))
        folder = locate(source, options.revision, mmproj=options.wanted_mmproj)
        self._images = image_processor(folder, options)
        config = backend_config(options, budget, default_gpu_memory, self._images)
        model = read_model(folder, options.max_model_len, config.max_view_tokens)
        draft_folder = locate(options.draft_model, None) if options.draft_model else None
        for note in filter(None, (gguf_note(each) for each in (folder, draft_folder) if each)):
            log.warning("%s", note)
        self._planner = Planner(
            budget=budget,
            context=context_of(model, options),
            options=options,
            adapters=AdapterPlan(options, model, folder),
            grpc=grpc,
            http=not guest,
            repository=repository,
            span_bytes=span_bytes,
            takes_images=self._images is not None,
        )
        settings = Start(
            folder=str(folder),
            config=config,
            evict=options.scheduler_policy == "max-utilization",
            lockstep=options.batching == "lockstep",
            lookup=options.speculate == "lookup",
            draft_folder=str(draft_folder) if draft_folder else None,
            trace=requested_trace(self._transport.pid),
            disk_cache=disk_cache_config(options, model),
        )
        self._restarter = EngineRestarter(
            [source, options.draft_model], options.revision, options.wanted_mmproj, settings
        )
        self._transport.start(settings)
        self._fetcher = None
        if options.allowed_media_domains:  # The import comes before the runtime's memory is measured.
            from forebay.serving.image_fetcher import ImageFetcher

            self._fetcher = ImageFetcher(options.allowed_media_domains, options.client_timeout)

        resident_before = heap.resident()
        self._tokenizer = Tokenizer(folder)
        self._limits = _model_limits(model, folder, self._tokenizer)
        if self._images:
            _check_image_tokens(self._images, self._tokenizer, source)
            importlib.import_module("PIL.JpegImagePlugin")  # The plan then counts pillow as part of the runtime.
        elif not options.max_images and has_tower(folder):
            self._limits = replace(self._limits, tower_is_off=True)
        if draft_folder and not self._tokenizer.agrees_with(Tokenizer(draft_folder)):
            raise StartupError(
                f"{options.draft_model} has another tokenizer than {source}, so its draft tokens would be wrong. "
                "Give a smaller model of the same family as --draft-model."
            )
        self._templates = ChatTemplates(
            folder,
            self._tokenizer.special_tokens,
            options.chat_template,
            options.chat_template_content_format,
            Parsers(options.tool_call_parser, options.reasoning_parser),
            fallback=ENCODER_DECODER_TEMPLATE if model.encoder else None,
            images=self._images,
        )
        if guest:
            heap.trim()
        else:
            heap.tidy()
        self.server_bytes = max(0, heap.resident() - resident_before)
        """What the tokenizer and the templates have added to this process."""
        self._vocabulary = _vocabulary(self._tokenizer, self._limits)

    async def lower_budget(self, requests: int, size: int | None = None) -> int:
        """Lower the budget to `size`, or else to what so many full-length requests need at once, and return it.

        A model on a GPU always gets what those requests need.
        """
        plan = await self._first_plan()
        budget = min(self._planner.budget, plan.min_budget(requests) if plan.gpu or size is None else size)
        self.set_budget(budget)
        return budget

    def set_budget(self, budget: int) -> None:
        self._planner = replace(self._planner, budget=budget)

    async def needs(self, own_budget: int | None) -> ModelNeeds:
        """Measure the model, for a server that divides its budget among several."""
        return self._planner.needs(*await self._measure(), own_budget)

    async def finish(self, name: str | None = None) -> ModelService:
        """Load the weights, and build the service. From here on, the stack must be closed in this event loop."""
        options = self._options
        stack = self._stack
        await self._first_plan()
        ready = await self._transport.load(self._vocabulary)
        self._vocabulary = []
        plan = self._planner.plan(ready.footprint, self._resident_bytes() + ready.runtime)
        log.info("%s Threads: %d.", plan, self.threads)
        context = self._planner.context
        if not options.max_model_len and plan.max_model_len < context:
            remedy = "--gpu-memory" if plan.gpu and plan.gpu.tokens < context else "--memory"
            log.warning("The model's full context of %d tokens does not fit. Raise %s to get it.", context, remedy)

        limits = replace(self._limits, max_model_len=plan.max_model_len, kv=KvRoom.of(plan))
        boot = partial(self._restarter.boot, partial(_vocabulary, self._tokenizer, limits), plan.max_model_len)
        engine = EngineClient(self._transport, plan, ready.step_seconds, boot, self._new_engine)
        self._client = stack.enter_context(closing(engine))
        ledger = Ledger(plan.limits.accounts, plan.margin // 2, engine, self._resident_bytes)
        pixels = None
        if self._images:
            pixels = stack.enter_context(closing(PixelSource(self._images, ledger["decoding"], engine)))
            limits = replace(limits, images=_image_limits(options, ledger))
        prompts = PromptBuilder(
            self._tokenizer,
            self._templates,
            limits,
            ledger["tokenizing"],
            options.trust_request_chat_template,
            finds_branch_points=plan.layout.state_pages > 0,
            image_processor=self._images,
        )
        max_queued = options.max_queued * POOLING_QUEUE_FACTOR if limits.pooling else options.max_queued
        service = ModelService(
            name=name or self._source,
            source=self._source,
            plan=plan,
            engine=engine,
            ledger=ledger,
            prompts=stack.enter_context(closing(prompts)),
            adapters=self._planner.adapters.open(plan.max_model_len, ledger, engine, self._templates, stack),
            grammars=stack.enter_context(closing(Grammars(ledger, engine))),
            capacity=options.max_num_seqs + max_queued,
            fetcher=self._fetcher,
            pixels=pixels,
        )
        stack.callback(asyncio.create_task(engine.supervise()).cancel)
        if service.loras:
            await load_given(service.loras, options, service.name)
        return service

    async def stop_engine(self) -> None:
        """Stop the engine and wait until its memory is free. Closing the stack then does not block the event loop."""
        await (self._client or self._transport).stop()

    def _resident_bytes(self) -> int:
        return self.server_bytes if self._guest else heap.resident()

    async def _first_plan(self) -> MemoryPlan:
        """Plan from the engine's measurements, so that a model that does not fit is refused before it loads."""
        return self._planner.plan(*await self._measure())

    async def _measure(self) -> tuple[Footprint, int]:
        """Return the model's footprint, and the most that its runtime will take."""
        self._measured = self._measured or await self._transport.measured()
        growth = LINKING_BYTES + INDEXED_TOKEN_BYTES * len(self._vocabulary)
        return self._measured.footprint, self._resident_bytes() + self._measured.runtime + growth


@asynccontextmanager
async def open_service(
    source: str, options: Options, new_engine: EngineFactory = EngineProcess
) -> AsyncIterator[ModelService]:
    """Run one model by itself, with no registry."""
    with ExitStack() as stack:
        service = await Startup(source, options, stack, new_engine=new_engine).finish()
        yield service
        await service.engine.flush()


def _model_limits(model: Model, folder: Path, tokenizer: Tokenizer) -> ModelLimits:
    """Return the limits at the model's full context, which the plan may then lower."""
    vocab = model.shape.vocab
    defaults = generation_config(folder)
    eos_ids = defaults.eos_token_id if isinstance(defaults.eos_token_id, list) else [defaults.eos_token_id]
    eos = frozenset(known_ids([*eos_ids, tokenizer.eos_token_id], vocab))
    return ModelLimits(
        vocab=vocab,
        hidden_size=model.shape.hidden,
        model_type=str(read_settings(folder / "config.json").get("model_type")),
        max_model_len=model.shape.context,
        eos_ids=eos,
        pad_id=known_ids([tokenizer.pad_token_id, 0], vocab)[0],
        defaults=usable_config(defaults, vocab, eos),
        pooling=model.head if isinstance(model.head, PoolingHead) else None,
        positions=model.shape.context,
        decoder_start=model.shape.decoder_start,
        drops_first_space=model.encoder is not None and tokenizer.drops_first_space,
    )


def _image_limits(options: Options, ledger: Ledger) -> ImageLimits:
    return ImageLimits(
        max_count=options.max_images,
        max_pixels=options.image_max_pixels or MAX_IMAGE_PIXELS,
        max_bytes=ledger["images"].largest,
        max_decoding_bytes=ledger["decoding"].largest,
    )


def _check_image_tokens(images: ImageProcessor, tokenizer: Tokenizer, source: str) -> None:
    for token in images.placeholder, images.image_token:
        if token not in tokenizer.added_ids:
            raise StartupError(
                f"The tokenizer of {source} lacks {token}, which stands for an image. Restore its tokenizer's files, "
                "or add --language-model-only."
            )


def _vocabulary(tokenizer: Tokenizer, limits: ModelLimits) -> list[bytes]:
    """Return what each token adds to a text, for grammars to match."""
    if limits.pooling:
        return []
    special = tokenizer.special_ids | limits.eos_ids
    return [b"" if token in special else tokenizer.token_bytes(token) for token in range(limits.vocab)]
