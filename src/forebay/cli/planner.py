"""`forebay plan`: the memory plan, with no weights fetched or loaded. It may be for a larger machine than this one."""

import math

from forebay.backends.choice import check_for_torch, choose, has_driver, open_model
from forebay.backends.loading import BackendConfig, ModelFiles
from forebay.backends.protocol import CostModel
from forebay.backends.torch.shards import RankPlan
from forebay.config.options import Options, read_size
from forebay.config.sizes import format_size
from forebay.memory.gpu import LARGEST_CONTEXT, Card
from forebay.memory.limits import MIB
from forebay.memory.machine import read_budget, usable_memory
from forebay.memory.plan import Footprint
from forebay.models.hub import locate
from forebay.models.weights.checkpoint import stored_names
from forebay.models.weights.gguf.index import widening_note
from forebay.runtime.errors import StartupError
from forebay.serving.disk_cache import disk_cache_config
from forebay.serving.resources.adapters import AdapterPlan
from forebay.serving.startup import Planner, backend_config, context_of

# These sizes of a server's runtime are fitted to what servers measure.
PROCESS_BYTES = 128 * MIB
GRPC_BYTES = 24 * MIB
TORCH_BYTES = 200 * MIB
FOLLOWER_BYTES = 315 * MIB
BYTES_PER_VOCABULARY_ENTRY = 900
BATCH_TOKENS = 16
"""The plan of a mixture gives the weights that a step of this many tokens reads, as an example."""


def declare(name: str, options: Options) -> tuple[ModelFiles, ModelFiles | None, BackendConfig]:
    """Open the model and its draft, so that a back end can tell its sizes. No safetensors file is downloaded.

    The files' headers count if they are all here, since a config need not list the layers that its quantizer skipped.
    """

    def open_config(source: str, revision: str | None) -> ModelFiles:
        folder = locate(source, revision, config_only=True)
        return open_model(folder, options.max_model_len, declared=not stored_names(folder))

    model = open_config(name, options.revision)
    draft = open_config(options.draft_model, None) if options.draft_model else None
    return model, draft, backend_config(options, min(read_budget(options.memory), usable_memory()))


def run(name: str, options: Options, grpc: bool, span_bytes: int = 0) -> None:
    model, draft, config = declare(name, options)
    disk_cache = disk_cache_config(options, model.model)
    footprint = _footprint(model, draft, config)
    shape = model.model.shape
    runtime = PROCESS_BYTES + BYTES_PER_VOCABULARY_ENTRY * shape.vocab
    if grpc or span_bytes:  # The exporter of spans imports gRPC too.
        runtime += GRPC_BYTES
    followers = options.tensor_parallel_size - 1
    if footprint.gpu or options.backend == "torch" or followers:
        runtime += TORCH_BYTES + followers * FOLLOWER_BYTES
    planner = Planner(
        budget=read_budget(options.memory),
        context=context_of(model.model, options),
        options=options,
        adapters=AdapterPlan(options, model.model, None),
        grpc=grpc,
        span_bytes=span_bytes,
    )
    plan = planner.plan(footprint, runtime)
    print(plan)
    if disk_cache:
        page = footprint.gpu.page if footprint.gpu else footprint.page
        tokens = disk_cache.max_bytes // (page * len(plan.layout.windows)) * plan.layout.page_tokens
        print(f"Prefix cache on disk: up to {format_size(disk_cache.max_bytes)}, or about {tokens:,} tokens' KV.")
    for source, revision in ((name, options.revision), (options.draft_model, None)):
        note = widening_note(locate(source, revision, config_only=True)) if source else None
        if note:
            print(note)
    costs = CostModel.of(model.model)
    if costs.experts:
        one, many = (costs.reading(tokens) / costs.reading(math.inf) for tokens in (1, BATCH_TOKENS))
        print(
            f"All experts stay in memory. A step of one token reads {one:.0%} of the weights, "
            f"and a step of {BATCH_TOKENS} tokens about {many:.0%}."
        )
    if plan.max_model_len < (options.max_model_len or planner.context):
        print(f"The model's full context of {planner.context} tokens does not fit.")
    if footprint.gpu:
        print("The runtimes, workspaces and graphs are estimates here; a server measures its own.")
    else:
        print("The runtime is an estimate here; a server measures its own.")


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
