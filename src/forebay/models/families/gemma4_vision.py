"""Gemma 4's vision tower: Gemma's own blocks over patches, with rotary embeddings by column and row.

A token is the mean of a group of patches. The smaller models clamp every product's input and output, and the larger
ones standardize that mean. `gemma4_unified` has no blocks: it projects each token's pixels straight to an embedding.
"""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from forebay.models.config import Count, Positive, activation, unsupported
from forebay.models.families import Family, towers
from forebay.models.layers import Activation, Attention, Axis, Clamp, Linear, Norm, Standardization, Weight, layer_norm
from forebay.models.model import KvProjection, Mlp, Residual, SelfAttention
from forebay.models.ops import Ops, T
from forebay.models.rotary import axial_rotary
from forebay.models.vision import Connector, PatchEmbedding, PixelScaling, Size, Tower, TowerBlock

TOWER = "model.vision_tower"
EMBEDDER = "model.embed_vision"
LAYER_NORM_EPS = 1e-5
"""`gemma4_unified` has PyTorch's default, and no field for it."""


class AxialRope(msgspec.Struct, frozen=True):
    rope_type: Literal["axial", "default"] = "axial"
    rope_theta: Positive | None = None


class VisionConfig(msgspec.Struct, kw_only=True):
    hidden_size: Count = 768
    intermediate_size: Count = 3072
    num_hidden_layers: Count = 16
    num_attention_heads: Count = 12
    num_key_value_heads: Count = 12
    head_dim: Count = 64
    hidden_activation: str = "gelu_pytorch_tanh"
    rms_norm_eps: float = 1e-6
    rope_parameters: AxialRope | None = None
    rope_theta: Positive = 100.0
    patch_size: Count = 16
    pooling_kernel_size: Count = 3
    position_embedding_size: Count = 10_240
    use_clipped_linears: bool = False
    standardize: bool = False


class Gemma4TowerConfig(towers.MultimodalConfig, kw_only=True):
    vision_config: VisionConfig


class UnifiedVisionConfig(msgspec.Struct, kw_only=True):
    patch_size: Count = 16
    pooling_kernel_size: Count = 3
    mm_embed_dim: Count = 3840
    mm_posemb_size: Count = 1120
    rms_norm_eps: float = 1e-6


class UnifiedTowerConfig(towers.MultimodalConfig, kw_only=True):
    vision_config: UnifiedVisionConfig


@dataclass(frozen=True)
class AxisPositions:
    """A patch's embedding is the sum of one for its column and one for its row."""

    table: Weight
    interleaved: bool
    """Whether the two kinds alternate in the table. Otherwise all the columns' embeddings come first."""

    def look_up(self, table: NDArray[np.float32], grid: Size, coordinates: NDArray[np.int64]) -> NDArray[np.float32]:
        by_column, by_row = (table[::2], table[1::2]) if self.interleaved else np.split(table, 2)
        return np.asarray(by_column[coordinates[1]] + by_row[coordinates[0]])


@dataclass(frozen=True)
class Embedder:
    standardization: Standardization
    projection: Linear

    def __call__(self, ops: Ops[T], h: T) -> T:
        return ops.linear(ops.standardize(h, self.standardization), self.projection)


class ClampedLinear(NamedTuple):
    before: Clamp
    linear: Linear
    after: Clamp


def _project(ops: Ops[T], x: T, *layers: ClampedLinear) -> T:
    """Returns the layers' results side by side. They cannot share a product, since each clamps x in its own way."""
    return ops.clamp([(ops.linear(ops.clamp([(x, each.before)]), each.linear), each.after) for each in layers])


@dataclass(frozen=True)
class ClampedKvProjection:
    norm: Norm
    keys: ClampedLinear
    values: ClampedLinear
    attention: Attention

    def __call__(self, ops: Ops[T], h: T) -> None:
        ops.write_kv(_project(ops, ops.norm(h, self.norm), self.keys, self.values), self.attention)


@dataclass(frozen=True)
class ClampedAttention:
    norm: Norm
    queries: ClampedLinear
    attention: Attention
    out: ClampedLinear
    after_norm: Norm

    def __call__(self, ops: Ops[T], h: T) -> T:
        attended = ops.attention(_project(ops, ops.norm(h, self.norm), self.queries), self.attention)
        return ops.norm(_project(ops, attended, self.out), self.after_norm, residual=h)


@dataclass(frozen=True)
class ClampedMlp:
    norm: Norm
    gate: ClampedLinear
    up: ClampedLinear
    down: ClampedLinear
    after_norm: Norm

    def __call__(self, ops: Ops[T], h: T) -> T:
        x = ops.norm(h, self.norm)
        inner = ops.multiply(_project(ops, x, self.gate), _project(ops, x, self.up), 0)
        return ops.norm(_project(ops, inner, self.down), self.after_norm, residual=h)


def _clamped(weight: Weight, act: Activation = Activation.NONE) -> ClampedLinear:
    module = weight.name.removesuffix(".linear.weight")

    def bounds(side: str) -> tuple[Weight, Weight]:
        low, high = (Weight(f"{module}.{side}_{end}", (1,), stored_shape=()) for end in ("min", "max"))
        return low, high

    return ClampedLinear(Clamp(*bounds("input")), Linear((weight,)), Clamp(*bounds("output"), act))


def _rotary_order(head_size: int) -> tuple[int, ...]:
    """Returns the order of a head's dimensions in which `Rotary` pairs them as Gemma does.

    Gemma pairs a head's first quarter with its second, and its third with its fourth. Queries and keys are reordered
    alike, which leaves their products as they were.
    """
    return tuple(np.arange(head_size).reshape(4, -1)[[0, 2, 1, 3]].ravel().tolist())


def _block(config: VisionConfig, layer: int) -> TowerBlock:
    name = f"{TOWER}.encoder.layers.{layer}"
    width = config.hidden_size
    inner = config.intermediate_size
    head = config.head_dim
    theta = (config.rope_parameters or AxialRope()).rope_theta or config.rope_theta
    rotary = axial_rotary(theta, head, (Axis.COLUMN, Axis.ROW))
    order = _rotary_order(head)

    def norm(module: str, size: int = width, row_order: tuple[int, ...] = ()) -> Norm:
        return Norm(Weight(f"{name}.{module}.weight", (size,), row_order=row_order), config.rms_norm_eps)

    def matrix(module: str, outputs: int, inputs: int, row_order: tuple[int, ...] = ()) -> Weight:
        return Weight(f"{name}.{module}.linear.weight", (outputs, inputs), quantizable=False, row_order=row_order)

    attention = towers.attention(
        layer,
        config.num_attention_heads,
        head,
        kv_heads=config.num_key_value_heads,
        scale=1.0,
        rotary=rotary,
        query_norm=norm("self_attn.q_norm", head, order),
        key_norm=norm("self_attn.k_norm", head, order),
        value_norm_eps=config.rms_norm_eps,
    )
    queries = matrix("self_attn.q_proj", attention.heads * head, width, order)
    keys = matrix("self_attn.k_proj", attention.kv_heads * head, width, order)
    values = matrix("self_attn.v_proj", attention.kv_heads * head, width)
    out = matrix("self_attn.o_proj", width, attention.heads * head)
    gate = matrix("mlp.gate_proj", inner, width)
    up = matrix("mlp.up_proj", inner, width)
    down = matrix("mlp.down_proj", width, inner)
    act = activation("vision_config.hidden_activation", config.hidden_activation)
    before_attention = norm("input_layernorm")
    after_attention = norm("post_attention_layernorm")
    before_mlp = norm("pre_feedforward_layernorm")
    after_mlp = norm("post_feedforward_layernorm")
    if config.use_clipped_linears:
        return TowerBlock(
            ClampedKvProjection(before_attention, _clamped(keys), _clamped(values), attention),
            (
                ClampedAttention(before_attention, _clamped(queries), attention, _clamped(out), after_attention),
                ClampedMlp(before_mlp, _clamped(gate, act), _clamped(up), _clamped(down), after_mlp),
            ),
        )
    mixer = SelfAttention(Linear((queries,)), attention, Linear((out,)))
    mlp = Mlp(Linear((gate, up), activation=act, gated=True), Linear((down,)))
    return TowerBlock(
        KvProjection(before_attention, Linear((keys, values)), attention),
        (Residual(before_attention, mixer, after_attention), Residual(before_mlp, mlp, after_mlp)),
    )


def _positions(name: str, field: str, stored: int, needed: int, width: int, interleaved: bool) -> AxisPositions:
    """Reads only the `needed` positions of each axis, since the published tables have twelve times as many."""
    if needed > stored:
        remedy = f"The longest image needs {needed} positions. Lower --image-max-tokens."
        raise unsupported(f"vision_config.{field}", stored, remedy)
    unused = stored - needed
    if interleaved:
        table = Weight(name, (2 * needed, width), stored_shape=(stored, 2, width), after=2 * unused)
    else:
        table = Weight(name, (2 * needed, width), stored_shape=(2, stored, width), runs=2, after=unused)
    return AxisPositions(table, interleaved)


def _embedder(standardization: Standardization, width: int, hidden: int) -> Embedder:
    return Embedder(standardization, towers.linear(width, {f"{EMBEDDER}.embedding_projection": hidden}, bias=False))


def build_tower(outer: Gemma4TowerConfig, hidden: int) -> Tower:
    config = outer.vision_config
    width = config.hidden_size
    if config.num_attention_heads % config.num_key_value_heads:
        remedy = f"It must divide the tower's num_attention_heads, {config.num_attention_heads}."
        raise unsupported("vision_config.num_key_value_heads", config.num_key_value_heads, remedy)
    factors, offsets = outer.pixel_scaling
    pixels = towers.CHANNELS * config.patch_size**2
    embedding = PatchEmbedding(
        # The tower itself moves the processor's values from between 0 and 1 to between -1 and 1.
        scaling=PixelScaling(tuple(2 * each for each in factors), tuple(2 * each - 1 for each in offsets)),
        linear=towers.linear(pixels, {f"{TOWER}.patch_embedder.input_proj": width}, bias=False),
        positions=_positions(
            f"{TOWER}.patch_embedder.position_embedding_table",
            "position_embedding_size",
            stored=config.position_embedding_size,
            needed=outer.max_view_tokens * config.pooling_kernel_size,
            width=width,
            interleaved=False,
        ),
        channels_last=True,
    )
    standardization = Standardization(config.rms_norm_eps, factor=width**0.5)
    if config.standardize:
        bias = Weight(f"{TOWER}.std_bias", (width,))
        standardization = replace(standardization, bias=bias, scale=Weight(f"{TOWER}.std_scale", (width,)))
    embedder = _embedder(standardization, width, hidden)
    return Tower(
        patch=config.patch_size,
        merge=config.pooling_kernel_size,
        max_tokens=outer.max_view_tokens,
        embedding=embedding,
        blocks=tuple(_block(config, layer) for layer in range(config.num_hidden_layers)),
        connectors=(Connector(after=config.num_hidden_layers, averages=True, projector=embedder),),
    )


def build_unified_tower(outer: UnifiedTowerConfig, hidden: int) -> Tower:
    config = outer.vision_config
    width = config.mm_embed_dim
    side = config.patch_size * config.pooling_kernel_size
    pixels = towers.CHANNELS * side**2
    embedding = PatchEmbedding(
        scaling=outer.pixel_scaling,
        norm=layer_norm(f"{EMBEDDER}.patch_ln1", pixels, LAYER_NORM_EPS),
        linear=towers.linear(pixels, {f"{EMBEDDER}.patch_dense": width}),
        after_norm=layer_norm(f"{EMBEDDER}.patch_ln2", width, LAYER_NORM_EPS),
        positions=_positions(
            f"{EMBEDDER}.pos_embedding",
            "mm_posemb_size",
            stored=config.mm_posemb_size,
            needed=outer.max_view_tokens,
            width=width,
            interleaved=True,
        ),
        sum_norm=layer_norm(f"{EMBEDDER}.pos_norm", width, LAYER_NORM_EPS),
        channels_last=True,
    )
    connector = Connector(after=0, projector=_embedder(Standardization(config.rms_norm_eps), width, hidden))
    return Tower(
        patch=side, merge=1, max_tokens=outer.max_view_tokens, embedding=embedding, blocks=(), connectors=(connector,)
    )


FAMILIES: list[Family] = []
