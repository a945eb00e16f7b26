"""What one rank loads, and the memory that all ranks take together. Nothing here needs PyTorch."""

from msgspec.structs import replace

from forebay.backends.image_memory import image_memory
from forebay.backends.loading import BackendConfig, ModelFiles
from forebay.backends.torch.sizes import Sizes, estimate, sizes_of
from forebay.memory.gpu import Card
from forebay.memory.plan import Footprint
from forebay.models.experts import Experts
from forebay.models.model import find_all
from forebay.models.sharding import GatheredLinear, Shard, shard_model
from forebay.runtime.errors import StartupError

GATHERED_COPIES = 3
"""A gathered result exists in the library's own buffer, by rank, and in the order of its columns."""
MESSAGE_COPIES = 3
"""A rank holds a step's rows of images as a call's arguments, as a message and as a frame."""


def shard_models(models: list[ModelFiles], config: BackendConfig) -> list[ModelFiles]:
    """Return this rank's shard of each model. A second model is the draft."""
    shard = Shard(config.rank, config.options.tensor_parallel_size)
    shards: list[ModelFiles] = []
    for files in models:
        try:
            shards.append(files._replace(model=shard_model(files.model, shard)))
        except StartupError as error:
            raise StartupError(f"The draft model cannot be cut. {error}" if shards else str(error)) from None
    return shards


class RankPlan:
    """One rank's models and sizes. Without tensor parallelism, the only rank has the whole models."""

    def __init__(self, models: list[ModelFiles], config: BackendConfig, card: Card | None) -> None:
        ranks = config.options.tensor_parallel_size
        self.config = replace(config, threads=max(1, config.threads // ranks), lora_bytes=config.lora_bytes // ranks)
        self.models = shard_models(models, config)
        self.sizes = sizes_of(self.models, self.config, card is not None)
        own = estimate(self.sizes, self.config, card)
        gathering = max(_gathering_bytes(*each, ranks) for each in zip(self.models, self.sizes, strict=True))
        gpu = own.gpu
        if gpu and ranks > 1:
            gpu = replace(gpu, name=f"{gpu.name} of each of the {ranks} ranks", workspace=gpu.workspace + gathering)
        every = [own] * ranks
        messages = 0
        vision = self.sizes[0].shape.vision
        if vision and ranks > 1:  # Rank 0 has the vision tower, and so differs from the others.
            others = shard_models(models, replace(config, rank=0 if config.rank else 1))
            other = estimate(sizes_of(others, self.config, card is not None), self.config, card)
            every = [other, *every[1:]] if config.rank else [own, *[other] * (ranks - 1)]
            messages = MESSAGE_COPIES * 4 * self.sizes[0].step_tokens * vision.output_width
        self.footprint = Footprint(
            weights=sum(each.weights for each in every),
            workspace=sum(each.workspace + messages + (0 if gpu else gathering) for each in every),
            starting=sum(each.starting for each in every),
            page=ranks * own.page,
            layout=own.layout,
            gpu=gpu,
            image_cache=image_memory(self.sizes[0].shape.vision, own.layout.step_tokens),
        )
        """The host's memory is that of all ranks together. The GPU's plan is that of this rank's GPU."""


def _gathering_bytes(files: ModelFiles, sizes: Sizes, ranks: int) -> int:
    """Return the workspace for the largest result that is gathered, counted as float32."""
    model = files.model
    tables = [model.embedding.tokens, *model.embedding.positions]
    tables += [model.per_layer_embedding.table] if model.per_layer_embedding else []
    tables += [model.encoder.embedding.tokens, *model.encoder.embedding.positions] if model.encoder else []
    choices = max((layer.routing.top_k for layer in find_all(model, Experts)), default=1)
    largest = 0
    for layer in find_all(model, GatheredLinear):
        if layer == sizes.logits_layer:
            largest = max(largest, sizes.logit_rows * layer.outputs)
        if layer in tables:  # Every rank looks up every token.
            largest = max(largest, sizes.step_tokens * ranks * layer.inputs)
        elif layer != sizes.logits_layer:
            rows = sizes.step_tokens * (choices if layer.weights[0].experts else 1)
            largest = max(largest, rows * max(layer.inputs, layer.outputs))
    return GATHERED_COPIES * 4 * largest
