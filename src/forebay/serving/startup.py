"""From a model's name and options to a running service. Nothing large is loaded until the plan shows that it fits."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, closing
from dataclasses import dataclass, replace

from forebay.engine.messages import Start
from forebay.memory import heap
from forebay.memory.ledger import Ledger
from forebay.memory.limits import MIB
from forebay.memory.machine import usable_cores
from forebay.memory.plan import Demand, Footprint, MemoryPlan, choose_budget, plan_memory
from forebay.models.files import GenerationConfig, generation_config
from forebay.models.hub import locate
from forebay.models.ops import Shape
from forebay.models.registry import read_model
from forebay.options import Options
from forebay.serving import soft_prompts
from forebay.serving.engine_process import EngineProcess
from forebay.serving.link import Link
from forebay.serving.prompts import Prompts
from forebay.serving.request import Rules
from forebay.serving.service import Service
from forebay.text.templates import ChatTemplates
from forebay.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)
LINKING = 32 * MIB
"""More than the engine grows by as it links kernels and starts threads, after which it is measured again."""


@dataclass(frozen=True)
class Planner:
    """What a plan depends on that is known before the model has been measured."""

    budget: int
    shape: Shape
    options: Options
    grpc: bool
    store: soft_prompts.Settings | None

    def plan(self, footprint: Footprint, runtime: int) -> MemoryPlan:
        demand = Demand(footprint, runtime, self.grpc)
        if self.store:
            demand = replace(demand, adapters=self.store.accounts)
        return plan_memory(self.budget, demand, self.shape.context, self.options.max_model_len)


@asynccontextmanager
async def open_service(
    model: str, options: Options, name: str | None = None, grpc: bool = False
) -> AsyncIterator[Service]:
    """With `grpc`, the plan has room for that door."""
    budget, threads = choose_budget(options.memory), options.threads or usable_cores()
    if threads > (cores := usable_cores()):
        log.warning("--threads is %d, but only %d can run at once here. Lower it, or steps will crawl.", threads, cores)
    with ExitStack() as stack:
        engine = stack.enter_context(closing(EngineProcess()))
        folder = locate(model, options.revision)
        shape = read_model(folder).shape
        store = soft_prompts.Settings.of(options, shape.hidden)
        planner = Planner(budget, shape, options, grpc, store)
        dtype, evict = options.forced_dtype, options.scheduler_policy == "max-utilization"
        engine.start(Start(str(folder), budget, threads, dtype, options.max_num_seqs, evict, options.release_after))
        tokenizer, defaults = Tokenizer(folder), generation_config(folder)
        templates = ChatTemplates(
            folder, tokenizer.special_tokens, options.chat_template, options.chat_template_content_format
        )
        heap.tidy()
        measured = await engine.measured()
        planner.plan(measured.footprint, heap.resident() + measured.runtime + LINKING)  # Refuses before loading.
        ready = await engine.load()
        plan = planner.plan(measured.footprint, heap.resident() + ready.runtime)
        log.info("%s Threads: %d.", plan, threads)
        if not options.max_model_len and plan.max_model_len < shape.context:
            log.warning("The model's full context of %d tokens does not fit. Raise --memory to get it.", shape.context)

        link = Link(engine, plan, ready.step_seconds)
        ledger = Ledger(plan.limits.accounts, plan.margin // 2, link)
        rules = _rules(defaults, tokenizer, shape, plan.max_model_len)
        prompts = Prompts(tokenizer, templates, rules, ledger["tokenizing"], options.trust_request_chat_template)
        stack.callback(prompts.close)
        cache = soft_prompts.SoftPrompts(store, plan.max_model_len, ledger, link) if store else None
        if cache:
            stack.callback(cache.close)
        capacity = options.max_num_seqs + options.max_queued
        service = Service(name or model, model, plan, link, ledger, prompts, cache, capacity)
        stack.callback(asyncio.create_task(link.listen()).cancel)
        yield service


def _rules(defaults: GenerationConfig, tokenizer: Tokenizer, shape: Shape, max_model_len: int) -> Rules:
    def known(*tokens: int | None) -> list[int]:
        return [token for token in tokens if token is not None and 0 <= token < shape.vocab]

    ends = defaults.eos_token_id if isinstance(defaults.eos_token_id, list) else [defaults.eos_token_id]
    eos_ids = frozenset(known(*ends, tokenizer.eos_token_id))
    return Rules(shape.vocab, max_model_len, eos_ids, known(tokenizer.pad_token_id, 0)[0], defaults)
