"""The sizes of everything in this back end. Nothing here needs PyTorch, so a GPU can be planned for without one."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import msgspec

from forebay.backends.loading import BackendConfig, ModelFiles, StepWork
from forebay.backends.page_layout import PageLayout
from forebay.backends.protocol import CostModel
from forebay.backends.scores import MAX_ALTERNATIVES, record_size
from forebay.backends.state_batch import max_states
from forebay.backends.state_layout import StateLayout, min_page_bytes, stateful_layers
from forebay.backends.torch.weight_layout import WeightLayout
from forebay.backends.tower_batch import outputs_per_page, pool_pages
from forebay.memory.gpu import Card, GpuPlan
from forebay.memory.kv_layout import KvLayout
from forebay.memory.limits import MIB
from forebay.memory.plan import Footprint
from forebay.models.adapters.lora_layout import LINE
from forebay.models.cache_groups import cache_groups, single_group, windows_of
from forebay.models.experts import Experts
from forebay.models.layers import HeadShape
from forebay.models.model import InputEmbedding, LanguageHead, Residual, find_all
from forebay.models.trace import ModelTrace
from forebay.models.vision import Tower, VisionShape

PAGE = 64
"""Attention takes one page at a time, and the matrix units want that many keys."""
HISTORY_GROUP = 0
"""The cache group whose pages also hold their tokens' ids, which penalties count. It never frees a page."""
GPU_STEP_TOKENS = 4096
CPU_STEP_TOKENS = 512
"""Products reach their full rate below these numbers of tokens."""
SHORT_TILE = 16
TALL_TILE = 64
"""An attention program takes a tile of one KV head's queries. The short tile is the least that a matrix unit takes."""
SPLITS = 64
MIN_SPLIT = 256
"""To occupy every multiprocessor, long contexts are cut into about SPLITS parts in all, of MIN_SPLIT tokens or more."""
BUCKETS = (1, 2, 4, 8, 16, 32, 48, *range(64, 513, 32))
"""The sizes of graphs. Padding is cheap while weights bound a step, and a step past the last hides its own launches."""
MAX_LORA_RUN = 16
"""The most rows that share one pass over an adapter."""
BOUNCE_BYTES = 8 << 20
"""Adapters are moved through a buffer of this size."""
LIGHT_TOKENS = 128
"""A GPU does the arithmetic for at least this many tokens while it reads a weight."""
GRAPH_BYTES = 512 * MIB
LIBRARY_BYTES = 1536 * MIB
"""These estimate the graphs on the GPU, and what cuBLAS and Triton add to the process, until loading measures them."""
SPLIT_PRODUCT_BYTES = 8 * MIB
"""The partial sums of a product whose inputs are split among programs take at most this."""
HOST_COPIES = 4
"""Scaling a batch's pixels and interpolating its position embeddings takes so many times their final size."""
WIDENED_BYTES = 128 * MIB
"""The plain kernels' float64 copies take this much, besides the copies of one sequence's KV."""


def bucket(count: int) -> int:
    return next(size for size in BUCKETS if size >= count)


def layer_items(shape: HeadShape) -> int:
    """Return the 16-bit numbers that one layer's keys and values take in a page."""
    return 2 * shape.kv_heads * PAGE * shape.size


def encoder_page_bytes(layout: PageLayout) -> int:
    """Return what an encoder or a vision tower keeps in a page between two passes."""
    return 2 * layout.hidden_offset(layer_items) + PAGE * layout.hidden_bytes


def mask_words(vocab: int) -> int:
    """Return the 32-bit words in a token mask, counting a first one for the index of its row."""
    return 1 + -(-vocab // 32)


@dataclass(frozen=True)
class StepShape:
    """The sizes of a step's arrays, padding included. One graph serves every step of the same shape."""

    tokens: int
    tables: int
    tile: int
    items: int
    merges: int


NO_TOKENS = StepShape(tokens=0, tables=0, tile=0, items=0, merges=0)


class MemoryNeeds(NamedTuple):
    """The bytes that one model takes."""

    weights: int
    page: int
    workspace: int
    """This is an estimate. On a GPU, loading measures it."""
    staging: int
    """The pinned memory for one step."""
    loading: int
    host: int
    """What the host holds for the model beside the pinned memory, wherever the model runs."""


class TowerSizes:
    """The dimensions of a vision tower's own pool and batches."""

    def __init__(self, tower: Tower, vision: VisionShape, trace: ModelTrace, step_tokens: int) -> None:
        self.vision = vision
        self.layout = PageLayout.of_tower(tower, PAGE)
        self.page_bytes = encoder_page_bytes(self.layout)
        self.pages = pool_pages(vision, PAGE)
        self.batch_rows = max(min(step_tokens, self.pages * PAGE), vision.tile_patches)
        inputs = self.batch_rows * (512 + 4 * (tower.embedding.linear.inputs + tower.width))
        self.staging_bytes = inputs
        """A step whose batches have more inputs than the largest one sends the rest from unpinned memory."""
        outputs = 4 * self.pages * outputs_per_page(vision, PAGE) * vision.output_width
        widest = max(8 * tower.width, *(part.widest for part in trace.tower))
        merged = max(part.widest for part in trace.connectors if part.linears) // vision.group
        activations = 4 * self.batch_rows * (widest + merged)
        partial_results = _partial_results_bytes(self.layout)
        self.workspace_bytes = (self.pages + 1) * self.page_bytes + outputs + inputs + activations + partial_results
        largest_output = 4 * vision.max_tokens * vision.output_width
        self.host_bytes = 4 * tower.embedding.positions.table.size + max(HOST_COPIES * inputs, largest_output)
        """The position table, and either the making of a batch's inputs or one more copy of an output that is read."""

    def batch_shape(self, rows: int, longest_chunk: int) -> StepShape:
        """A tower has one tile and splits no keys, since its batches have enough rows to occupy the device."""
        items = self.pages + rows * self.layout.queries_per_kv_head // TALL_TILE
        return StepShape(tokens=rows, tables=self.layout.tables, tile=TALL_TILE, items=items, merges=0)


class Sizes:
    """The dimensions of one model's buffers."""

    def __init__(
        self,
        files: ModelFiles,
        config: BackendConfig,
        step_tokens: int,
        one_group: bool = False,
        is_draft: bool = False,
    ) -> None:
        model = files.model
        groups = single_group(model) if one_group else cache_groups(model, whole_table=True)
        trace = ModelTrace(model)
        self.shape = model.shape
        self.weight_layout = WeightLayout(files, config.options, is_draft)
        self.layout = PageLayout.of(model, groups, PAGE)
        stateful = stateful_layers(model)
        encoding = encoder_page_bytes(self.layout)
        self.page_bytes = max(2 * self.layout.page_size(layer_items), encoding, min_page_bytes(stateful))
        self.states = StateLayout(stateful, self.page_bytes)
        self.sequences = config.sequences
        self.context = min(config.max_model_len or self.shape.context, self.shape.context)
        self.invariant = config.options.batch_invariant
        self.quantize = config.options.quantize
        self.step_tokens = max(step_tokens, 2 * self.sequences, model.min_step_tokens(self.sequences))
        self.table_entries = self.layout.max_table_entries(self.sequences, self.context, self.step_tokens)
        vision = self.shape.vision
        self.tower = TowerSizes(model.tower, vision, trace, self.step_tokens) if model.tower and vision else None
        self.deepstack_width = vision.output_width - self.shape.hidden if vision else 0
        """The floats that DeepStack adds to an image's token, over all its levels."""
        self.hidden_widths = trace.hidden_widths
        self.head_attends = bool(trace.head.attentions)
        self.stream_norms = {
            *(embedding.norm for embedding in find_all(model, InputEmbedding)),
            *(residual.sum_norm for residual in find_all(model, Residual)),
            model.tower.embedding.sum_norm if model.tower else None,
            None if isinstance(model.head, LanguageHead) else model.head.norm,
        }
        """The norms whose results are the residual stream itself, which is kept in float32."""
        self._head_bytes = 4 * sum(tensor.size for tensor in model.head_tensors)
        """The size of a pooling head's layers, which stay on the host."""
        self.logits_layer = model.head.output if isinstance(model.head, LanguageHead) else None
        self.logit_rows = bucket(min(max(self.sequences, 64), 256)) if self.logits_layer else 0
        self.lora_rank = config.lora_rank
        self.lora_bytes = config.lora_bytes // LINE * LINE if config.lora_rank and model.adaptable_layers else 0
        self.bounce_bytes = min(BOUNCE_BYTES, self.lora_bytes)
        costs = replace(CostModel.of(model), light=LIGHT_TOKENS)
        self.step_work = StepWork(trace.body.products, self.weight_layout.bytes_read(trace), costs)
        self.bytes = self._count_bytes(trace)

    def step_shape(self, tokens: int, longest_chunk: int, chunks: int | None = None) -> StepShape:
        """The invariant mode has one tile and no splitting, so a query's arithmetic does not depend on the step."""
        queries_per_token = self.layout.queries_per_kv_head
        short = longest_chunk * queries_per_token <= SHORT_TILE and not self.invariant
        tiles = min(tokens, chunks or self.sequences) + (0 if short else tokens * queries_per_token // TALL_TILE)
        splits = 0 if self.invariant else SPLITS
        return StepShape(
            tokens=tokens,
            tables=self.layout.tables,
            tile=SHORT_TILE if short else TALL_TILE,
            items=tiles + splits,
            merges=min(tiles, splits),
        )

    def batch_shape(self, rows: int, longest_chunk: int) -> StepShape:
        """Return the shape for that many rows, padded if a graph can take them."""
        return self.step_shape(bucket(rows) if rows <= BUCKETS[-1] else rows, longest_chunk)

    def head_shape(self, rows: int) -> StepShape:
        """Return the shape of the batch for a head of that many rows, each of which may be another sequence's."""
        return self.step_shape(rows, 1, chunks=rows) if self.head_attends else NO_TOKENS

    def max_lora_runs(self, rows: int) -> int:
        return min(rows, self.sequences + rows // MAX_LORA_RUN)

    def graph_shapes(self) -> list[StepShape]:
        """The largest comes first, so that each graph finds its memory among what the others have freed."""
        every = (self.step_shape(tokens, longest) for tokens in reversed(BUCKETS) for longest in (tokens, 1))
        return list(dict.fromkeys(every))

    def _count_bytes(self, trace: ModelTrace) -> MemoryNeeds:
        shape = self.shape
        layout = self.layout
        inputs = 8 * self.table_entries + self.step_tokens * (512 + 16 * layout.tables + 4 * shape.hidden)
        widest = max(part.widest for part in (trace.body, *trace.encoder))
        activations = self.step_tokens * (4 * max(widest, 8 * shape.hidden) + 12 * sum(self.hidden_widths))
        experts = self.step_tokens * max(map(_bytes_for_experts, trace.body.mixtures + trace.head.mixtures), default=0)
        if self.states.pages:
            inputs += 8 * max_states(self.sequences, self.step_tokens) * (3 + self.states.pages)
            # A scan's result is float32, and one spare state carries a chunk from one piece of a step to the next.
            activations += 4 * self.step_tokens * max((layer.width for layer in trace.body.scans), default=0)
            activations += self.states.pages * self.page_bytes
        deepstack = 4 * self.step_tokens * self.deepstack_width
        tower = self.tower
        masks = 4 * self.logit_rows * mask_words(shape.vocab)
        logits = 3 * 4 * self.logit_rows * shape.vocab
        return MemoryNeeds(
            weights=self.weight_layout.bytes,
            page=self.page_bytes + 4 * PAGE,
            workspace=inputs
            + activations
            + experts
            + SPLIT_PRODUCT_BYTES
            + _partial_results_bytes(layout)
            + masks
            + self.bounce_bytes
            + logits
            + deepstack
            + (tower.workspace_bytes if tower else 0),
            staging=inputs
            + 2 * masks
            + self.step_tokens * record_size(MAX_ALTERNATIVES)
            + (tower.staging_bytes if tower else 0),
            loading=self.weight_layout.loading_bytes,
            # DeepStack's features are too large to pin, so they are joined and then copied on their way.
            host=self._head_bytes + 2 * deepstack + (tower.host_bytes if tower else 0),
        )


def _partial_results_bytes(layout: PageLayout) -> int:
    """Return what attention allocates for the parts of contexts that are split."""
    widths = (each.heads // layout.queries_per_kv_head * (each.size + 1) for each in layout.head_shapes.values())
    return 4 * 2 * SPLITS * TALL_TILE * max(widths, default=0)


def _bytes_for_experts(layer: Experts) -> int:
    """Return what a token adds to the workspace. Each choice has the gate, the up, their product and a result."""
    routing = layer.routing
    return 8 * routing.experts + routing.top_k * (8 + 2 * (3 * layer.first.outputs + layer.last.outputs))


def sizes_of(models: list[ModelFiles], config: BackendConfig, gpu: bool) -> list[Sizes]:
    """A second model is the draft, which takes no adapters."""
    step_tokens = GPU_STEP_TOKENS if gpu else CPU_STEP_TOKENS
    target, *drafts = models
    draft_config = msgspec.structs.replace(config, lora_rank=0, lora_bytes=0)
    sizes = Sizes(target, config, step_tokens, one_group=bool(drafts))
    return [sizes, *(Sizes(draft, draft_config, step_tokens, one_group=True, is_draft=True) for draft in drafts)]


def estimate(sizes: list[Sizes], config: BackendConfig, card: Card | None) -> Footprint:
    """Estimate what the models will take, before anything is loaded."""
    total = MemoryNeeds(*map(sum, zip(*(each.bytes for each in sizes), strict=True)))
    staging = 2 * total.staging
    layout = KvLayout(
        PAGE,
        sizes[0].step_tokens,
        windows_of(sizes[0].layout.groups),
        sizes[0].states.pages,
        sizes[0].step_work.costs.encoder_passes,
        sizes[0].step_work.costs.whole_tokens,
    )
    if not card:
        contexts = [(each.context, each.layout) for each in sizes]
        contexts += [(each.tower.vision.max_patches, each.tower.layout) for each in sizes if each.tower]
        attention = max(
            context * 8 * (5 * shape.size + 3 * PAGE) * shape.heads // pages.queries_per_kv_head
            for context, pages in contexts
            for shape in pages.head_shapes.values()
        )
        return Footprint(
            weights=total.weights,
            workspace=total.workspace + total.host + staging + attention + WIDENED_BYTES,
            starting=total.weights + total.loading,
            page=total.page,
            layout=layout,
        )
    gpu = GpuPlan(
        name=card.name,
        budget=card.budget(config.options.gpu_memory or config.default_gpu_memory),
        runtime=card.context,
        weights=total.weights,
        workspace=total.workspace,
        graphs=GRAPH_BYTES * (2 if layout.encoder_passes else 1),
        page=total.page,
        layout=layout,
        adapters=sizes[0].lora_bytes,
    )
    pinned = 2 * staging  # PyTorch rounds pinned blocks up to a power of two.
    return Footprint(
        weights=0,
        workspace=pinned + total.host + LIBRARY_BYTES,
        starting=total.loading + LIBRARY_BYTES,
        page=0,
        layout=layout,
        gpu=gpu,
    )
