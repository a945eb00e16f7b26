"""Derives the inputs of memory plans from the options, for a server that starts and for `forebay plan` alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from forebay.backends.loading import BackendConfig
from forebay.config.catalog import ModelSpec
from forebay.config.options import Options
from forebay.inputs.images import ImageProcessor, load_processor
from forebay.memory.limits import MIB, ImageSizes, RepositorySizes
from forebay.memory.machine import usable_cores
from forebay.memory.plan import Footprint, MemoryPlan, PlanInputs, plan_memory
from forebay.memory.sharing import ModelNeeds, SharedPlan, plan_shared
from forebay.models.model import Model
from forebay.models.registry import has_tower, needed_only_for_images
from forebay.serving.resources.adapters import AdapterPlan

GPU_SHARE = 0.9
"""Unless they say otherwise, the listed models get equal parts of this much of a GPU."""


def is_single_model(specs: Sequence[ModelSpec]) -> bool:
    """Whether the server lists just one model and keeps it loaded. That model's plan is then the server's."""
    return len(specs) == 1 and not specs[0].on_demand


def plan_server(
    specs: Sequence[ModelSpec],
    budget: int,
    runtime: int,
    grpc: bool,
    repository: RepositorySizes | None,
    span_bytes: int,
) -> SharedPlan:
    """Plan the part of the budget that belongs to none of the models, for a server that has no single model."""
    on_demand = any(spec.on_demand for spec in specs)
    images = any(spec.takes_images for spec in specs)
    return plan_shared(budget, runtime, grpc, repository, span_bytes, on_demand, images)


def gpu_share(models: int) -> str:
    """Return the default --gpu-memory for each of so many models."""
    return f"{GPU_SHARE / models:%}"


def image_processor(folder: Path, options: Options) -> ImageProcessor | None:
    """Return the model's image processor, or None if it is served without a vision tower."""
    if not (options.max_images and has_tower(folder)):
        return None
    with needed_only_for_images():
        return load_processor(folder, options.image_max_tokens)


def backend_config(
    options: Options, memory: int, default_gpu_memory: str | None = None, images: ImageProcessor | None = None
) -> BackendConfig:
    return BackendConfig(
        options=options.placement,
        threads=options.threads or usable_cores(),
        sequences=options.max_num_seqs,
        memory=memory,
        max_model_len=options.max_model_len,
        max_view_tokens=images.max_view_tokens if images else 0,
        default_gpu_memory=default_gpu_memory,
        lora_rank=options.max_lora_rank if options.uses_lora else 0,
        lora_bytes=options.prompt_cache_size_mb * MIB if options.uses_lora else 0,
    )


def context_of(model: Model, options: Options) -> int:
    """Return the longest context to plan for. An encoder-decoder's covers both stacks, and may fill both."""
    positions = model.shape.context
    if not model.encoder or (options.tgis_default_length and not options.max_model_len):
        return positions
    return min(options.max_model_len or 2 * positions, 2 * positions)


@dataclass(frozen=True, kw_only=True)
class Planner:
    """The inputs of a memory plan that are known before the model has been measured."""

    budget: int
    context: int
    options: Options
    adapters: AdapterPlan
    grpc: bool
    http: bool = True
    repository: RepositorySizes | None = None
    span_bytes: int = 0
    takes_images: bool = False

    def plan(self, footprint: Footprint, runtime: int) -> MemoryPlan:
        return plan_memory(self.budget, self.needs(footprint, runtime).inputs, self.context, self.options.max_model_len)

    def needs(self, footprint: Footprint, runtime: int, own_budget: int | None = None) -> ModelNeeds:
        inputs = PlanInputs(
            footprint=footprint,
            runtime=runtime,
            grpc=self.grpc,
            adapters=self.adapters.accounts,
            http=self.http,
            repository=self.repository,
            span_bytes=self.span_bytes,
            disk_cache=self.options.kv_cache_dir is not None,
            images=ImageSizes(self.options.image_max_pixels) if self.takes_images else None,
        )
        return ModelNeeds(inputs, self.context, self.options.max_model_len, own_budget)
