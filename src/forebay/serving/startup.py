"""From a model's name and options to a running service, with the two processes loading side by side."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing

from forebay.engine.messages import Start
from forebay.memory.machine import usable_cores
from forebay.memory.plan import choose_budget
from forebay.models.files import generation_config
from forebay.models.hub import locate
from forebay.models.registry import read_model
from forebay.options import Options
from forebay.serving.engine_process import EngineProcess
from forebay.serving.prompts import Prompts
from forebay.serving.request import Rules
from forebay.serving.service import Service
from forebay.text.templates import ChatTemplates
from forebay.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


@asynccontextmanager
async def open_service(model: str, options: Options, name: str | None = None) -> AsyncIterator[Service]:
    budget, threads = choose_budget(options.memory), options.threads or usable_cores()
    if threads > (cores := usable_cores()):
        log.warning("--threads is %d, but only %d can run at once here. Lower it, or steps will crawl.", threads, cores)
    with closing(EngineProcess()) as engine:
        folder = locate(model, options.revision)
        shape = read_model(folder).shape
        dtype = None if options.dtype == "auto" else options.dtype
        engine.start(
            Start(
                str(folder), budget, threads, dtype, options.max_model_len, options.max_num_seqs, options.release_after
            )
        )
        tokenizer, defaults = Tokenizer(folder), generation_config(folder)
        templates = ChatTemplates(
            folder, tokenizer.special_tokens, options.chat_template, options.chat_template_content_format
        )
        ready = await engine.ready()
        log.info("Memory: %s", ready.plan)
        log.info("Context: %d tokens. Threads: %d.", ready.plan.max_model_len, threads)
        if not options.max_model_len and ready.plan.max_model_len < shape.context:
            log.warning("The model's full context of %d tokens does not fit. Raise --memory to get it.", shape.context)
        ends = defaults.eos_token_id if isinstance(defaults.eos_token_id, list) else [defaults.eos_token_id]
        eos_ids = frozenset(
            token for token in (*ends, tokenizer.eos_token_id) if token is not None and 0 <= token < shape.vocab
        )
        rules = Rules(shape.vocab, ready.plan.max_model_len, eos_ids, defaults)
        with closing(Prompts(tokenizer, templates, rules, options.trust_request_chat_template)) as prompts:
            service = Service(name or model, model, engine, ready, prompts, options.max_num_seqs + options.max_queued)
            listener = asyncio.create_task(service.listen())
            try:
                yield service
            finally:
                listener.cancel()
