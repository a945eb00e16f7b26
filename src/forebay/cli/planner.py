"""`forebay plan`: the memory plan, with no weights fetched or loaded. It may be for a larger machine than this one."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from forebay.backends.choice import check_for_torch, choose, has_driver, open_model
from forebay.backends.loading import BackendConfig, ModelFiles
from forebay.backends.protocol import CostModel
from forebay.backends.torch.shards import RankPlan
from forebay.config.catalog import ModelSpec, naming_model
from forebay.config.options import Options, read_size
from forebay.config.sizes import format_size
from forebay.memory.gpu import LARGEST_CONTEXT, Card
from forebay.memory.limits import MIB
from forebay.memory.machine import read_budget, usable_memory
from forebay.memory.plan import Footprint, MemoryPlan
from forebay.memory.sharing import ModelNeeds, SharedPlan
from forebay.models.hub import locate
from forebay.models.weights.checkpoint import stored_names
from forebay.models.weights.gguf.index import gguf_note
from forebay.runtime.errors import StartupError
from forebay.serving.disk_cache import disk_cache_config
from forebay.serving.planning import (
    Planner,
    backend_config,
    context_of,
    gpu_share,
    image_processor,
    is_single_model,
    plan_server,
)
from forebay.serving.resources.adapters import AdapterPlan
from forebay.serving.shared_options import fit_shared_options

# These sizes of a server's runtime are fitted to what servers measure.
SERVER_BYTES = 78 * MIB
ENGINE_BYTES = 50 * MIB
GROWTH_BYTES = 56 * MIB
"""A server divides its budget among several models before their engines have started, and allows for this growth."""
GRPC_BYTES = 24 * MIB
TORCH_BYTES = 200 * MIB
FOLLOWER_BYTES = 315 * MIB
BYTES_PER_VOCABULARY_ENTRY = 900
BATCH_TOKENS = 16
"""The plan of a mixture gives the weights that a step of this many tokens reads, as an example."""


def declare(
    name: str, options: Options, budget: int | None = None, default_gpu_memory: str | None = None
) -> tuple[ModelFiles, ModelFiles | None, BackendConfig]:
    """Open the model and its draft, so that a back end can tell its sizes. No safetensors file is downloaded.

    The files' headers count if they are all here, since a config need not list the layers that its quantizer skipped.
    """

    def open_config(folder: Path, max_view_tokens: int = 0) -> ModelFiles:
        return open_model(
            folder, options.max_model_len, declared=not stored_names(folder), max_view_tokens=max_view_tokens
        )

    folder = locate(name, options.revision, config_only=True, mmproj=options.wanted_mmproj)
    memory = min(budget or read_budget(options.memory), usable_memory())
    config = backend_config(options, memory, default_gpu_memory, image_processor(folder, options))
    model = open_config(folder, config.max_view_tokens)
    draft = open_config(locate(options.draft_model, None, config_only=True)) if options.draft_model else None
    return model, draft, config


def run(specs: Sequence[ModelSpec], options: Options, grpc: bool, span_bytes: int = 0) -> None:
    if not specs:
        raise StartupError("There is nothing to plan. Give a MODEL, or a --config file that lists some.")
    specs = fit_shared_options(specs, options)
    server_runtime = SERVER_BYTES + (GRPC_BYTES if grpc or span_bytes else 0)  # The span exporter imports gRPC too.
    if is_single_model(specs):
        models = [_DeclaredModel(specs[0], read_budget(specs[0].options.memory))]
        planner = replace(models[0].planner, http=True, grpc=grpc, span_bytes=span_bytes)
        models[0].describe(planner.plan(models[0].footprint, server_runtime + models[0].runtime))
    else:
        shared = plan_server(specs, read_budget(options.memory), server_runtime, grpc, None, span_bytes)
        models = _plan_several(specs, shared)
    if any(model.footprint.gpu for model in models):
        print("The runtimes, workspaces and graphs are estimates here; a server measures its own.")
    else:
        print("The runtime is an estimate here; a server measures its own.")


def _plan_several(specs: Sequence[ModelSpec], shared: SharedPlan) -> list["_DeclaredModel"]:
    """Print the server's plan and each model's. Every model is planned first, so that a refusal comes alone."""
    room = shared.fixed["models"]
    models = []
    for spec in specs:
        with naming_model(spec.name):
            models.append(_DeclaredModel(spec, room, gpu_share(len(specs))))
    plans = shared.divide({model.spec.name: model.needs() for model in models if not model.spec.on_demand})
    taken = sum(plan.budget for plan in plans.values())
    for model in models:
        if model.spec.on_demand:
            plans[model.spec.name] = shared.fit_on_demand(model.spec.name, model.needs(), taken)
    print(shared)
    for model in models:
        print(f"\nModel {model.spec.name}{', on demand' if model.spec.on_demand else ''}")
        model.describe(plans[model.spec.name])
    needed = sum(plan.budget for plan in plans.values())
    outcome = "so they all fit at once" if needed <= room else "so those on demand take turns"
    print(f"\nThe models' guaranteed parts come to {format_size(needed)} of {format_size(room)}, {outcome}.")
    return models


class _DeclaredModel:
    """One model, as far as its config tells. Its `planner` leaves no room for the server's ports."""

    def __init__(self, spec: ModelSpec, budget: int, default_gpu_memory: str | None = None) -> None:
        options = spec.options
        files, draft, config = declare(spec.source, options, budget, default_gpu_memory)
        self.spec = spec
        self._model = files.model
        self._disk_cache = disk_cache_config(options, files.model)
        self.footprint = _footprint(files, draft, config)
        self.runtime = ENGINE_BYTES + BYTES_PER_VOCABULARY_ENTRY * files.model.shape.vocab
        followers = options.tensor_parallel_size - 1
        if self.footprint.gpu or options.backend == "torch" or followers:
            self.runtime += TORCH_BYTES + followers * FOLLOWER_BYTES
        self.planner = Planner(
            budget=budget,
            context=context_of(files.model, options),
            options=options,
            adapters=AdapterPlan(options, files.model, None),
            grpc=False,
            http=False,
            takes_images=config.max_view_tokens > 0,
        )

    def needs(self) -> ModelNeeds:
        own_budget = self.spec.options.memory
        return self.planner.needs(
            self.footprint, self.runtime + GROWTH_BYTES, read_budget(own_budget) if own_budget else None
        )

    def describe(self, plan: MemoryPlan) -> None:
        options = self.spec.options
        footprint = self.footprint
        print(plan)
        if self._disk_cache:
            page = footprint.gpu.page if footprint.gpu else footprint.page
            tokens = self._disk_cache.max_bytes // (page * len(plan.layout.windows)) * plan.layout.page_tokens
            size = format_size(self._disk_cache.max_bytes)
            print(f"Prefix cache on disk: up to {size}, or about {tokens:,} tokens' KV.")
        sources = (self.spec.source, options.revision, options.wanted_mmproj), (options.draft_model, None, None)
        for source, revision, mmproj in sources:
            note = gguf_note(locate(source, revision, config_only=True, mmproj=mmproj)) if source else None
            if note:
                print(note)
        costs = CostModel.of(self._model)
        if costs.experts:
            one, many = (costs.reading(tokens) / costs.reading(math.inf) for tokens in (1, BATCH_TOKENS))
            print(
                f"All experts stay in memory. A step of one token reads {one:.0%} of the weights, "
                f"and a step of {BATCH_TOKENS} tokens about {many:.0%}."
            )
        if plan.max_model_len < (options.max_model_len or self.planner.context):
            print(f"The model's full context of {self.planner.context} tokens does not fit.")


def _footprint(model: ModelFiles, draft: ModelFiles | None, config: BackendConfig) -> Footprint:
    """Return the memory that the back end would take. A GPU whose budget is given in bytes need not be here."""
    gpu_bytes = read_size("--gpu-memory", config.options.gpu_memory or "0", whole=0)
    if not gpu_bytes:
        if config.options.gpu_memory and not has_driver():
            raise StartupError("--gpu-memory is a percentage, and there is no GPU here. Give a size, such as 72GiB.")
        return choose(model, draft, config).footprint
    models = [model, draft] if draft else [model]
    check_for_torch(config.options, gpu=True)
    return RankPlan(models, config, Card("GPU", gpu_bytes + LARGEST_CONTEXT, gpu_bytes)).footprint
