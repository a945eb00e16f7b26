"""The vision tower of Qwen3-VL and Qwen3.5. It attends over a whole picture of any shape, with 2-D rotary."""

from dataclasses import dataclass, replace
from math import isqrt
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from forebay.models.config import Count, activation, unsupported
from forebay.models.deepstack import with_deepstack
from forebay.models.families import Family, towers
from forebay.models.files import parse
from forebay.models.layers import Activation, Axis, Linear, Weight, layer_norm
from forebay.models.model import KvProjection, Mlp, Model, Residual, SelfAttention
from forebay.models.rotary import axial_rotary
from forebay.models.vision import Connector, PatchEmbedding, Projector, Size, Tower, TowerBlock

TOWER = "model.visual"
EPS = 1e-6


class AxialParameters(msgspec.Struct, kw_only=True):
    rope_type: Literal["axial", "default"] = "axial"
    rope_theta: float = 10_000


class VisionConfig(msgspec.Struct, kw_only=True):
    depth: Count = 27
    hidden_size: Count = 1152
    hidden_act: str = "gelu_pytorch_tanh"
    intermediate_size: Count = 4304
    num_heads: Count = 16
    patch_size: Count = 16
    spatial_merge_size: Count = 2
    temporal_patch_size: Count = 2
    num_position_embeddings: Count = 2304
    deepstack_visual_indexes: tuple[int, ...] = (8, 16, 24)
    rope_parameters: AxialParameters | None = None


class TowerConfig(towers.MultimodalConfig, kw_only=True):
    vision_config: VisionConfig


@dataclass(frozen=True)
class InterpolatedPositions:
    """A table for a square grid, stretched bilinearly so that its corners lie on the view's corner patches."""

    table: Weight

    def look_up(self, table: NDArray[np.float32], grid: Size, coordinates: NDArray[np.int64]) -> NDArray[np.float32]:
        side = isqrt(len(table))
        result = np.zeros((coordinates.shape[1], table.shape[1]), np.float32)
        for row, row_share in _neighbours(coordinates[0], grid[0], side):
            for column, column_share in _neighbours(coordinates[1], grid[1], side):
                result += table[row * side + column] * (row_share * column_share)[:, None]
        return result


def _neighbours(patches: NDArray[np.int64], count: int, side: int) -> list[tuple[NDArray[Any], NDArray[Any]]]:
    """Returns the table's two nearest rows (or columns) for each of these patches out of `count`, with their shares."""
    places = patches.astype(np.float32) * (side - 1) / max(count - 1, 1)
    fractions, whole = np.modf(places)
    below = whole.astype(np.int64)
    return [(below, 1 - fractions), (np.minimum(below + 1, side - 1), fractions)]


def _rows(layer: Linear, first: int, count: int) -> Linear:
    """Returns the product that gives only `count` of the layer's outputs."""

    def cut(whole: Weight) -> Weight:
        return replace(whole, shape=(count, *whole.shape[1:]), before=first, after=layer.outputs - first - count)

    return Linear(tuple(map(cut, layer.weights)), tuple(map(cut, layer.biases)))


def _block(config: VisionConfig, layer: int) -> TowerBlock:
    name = f"{TOWER}.blocks.{layer}"
    width, inner = config.hidden_size, config.intermediate_size
    head_size = width // config.num_heads
    theta = (config.rope_parameters or AxialParameters()).rope_theta
    rotary = axial_rotary(theta, head_size, (Axis.ROW, Axis.COLUMN))
    attention = towers.attention(layer, config.num_heads, head_size, rotary=rotary)
    first_norm, second_norm = (layer_norm(f"{name}.norm{each}", width, EPS) for each in (1, 2))
    qkv = towers.linear(width, {f"{name}.attn.qkv": 3 * width})
    mixer = SelfAttention(_rows(qkv, 0, width), attention, towers.linear(width, {f"{name}.attn.proj": width}))
    act = activation("vision_config.hidden_act", config.hidden_act)
    mlp = Mlp(
        first=towers.linear(width, {f"{name}.mlp.linear_fc1": inner}, activation=act),
        last=towers.linear(inner, {f"{name}.mlp.linear_fc2": width}),
    )
    write_kv = KvProjection(first_norm, _rows(qkv, width, 2 * width), attention)
    return TowerBlock(write_kv, (Residual(first_norm, mixer), Residual(second_norm, mlp)))


def _merger(config: VisionConfig, name: str, after: int, hidden: int, norms_groups: bool) -> Connector:
    """The last merger norms each patch by itself, and DeepStack's norm a whole group."""
    merged = config.hidden_size * config.spatial_merge_size**2
    norm = layer_norm(f"{name}.norm", merged if norms_groups else config.hidden_size, EPS)
    linears = (
        towers.linear(merged, {f"{name}.linear_fc1": merged}, activation=Activation.GELU),
        towers.linear(merged, {f"{name}.linear_fc2": hidden}),
    )
    if norms_groups:
        return Connector(after=after, projector=Projector(norm, linears))
    return Connector(after=after, norm=norm, projector=Projector(None, linears))


def with_tower(model: Model, fields: dict[str, Any], deepstack: bool = False) -> Model:
    config = parse(fields, TowerConfig)
    vision = config.vision_config
    width, patch, frames = vision.hidden_size, vision.patch_size, vision.temporal_patch_size
    if width % vision.num_heads:
        remedy = f"It must divide the tower's hidden_size, {width}."
        raise unsupported("vision_config.num_heads", vision.num_heads, remedy)
    hidden = model.shape.hidden
    tapped = vision.deepstack_visual_indexes if deepstack else ()
    levels = [
        _merger(vision, f"{TOWER}.deepstack_merger_list.{tapped.index(layer)}", layer + 1, hidden, norms_groups=True)
        for layer in range(vision.depth)
        if layer in tapped
    ][: len(model.blocks)]
    tower = Tower(
        patch=patch,
        merge=vision.spatial_merge_size,
        max_tokens=config.max_view_tokens,
        embedding=PatchEmbedding(
            scaling=config.pixel_scaling,
            linear=towers.convolution(f"{TOWER}.patch_embed.proj", (width, towers.CHANNELS, frames, patch, patch)),
            positions=InterpolatedPositions(
                Weight(f"{TOWER}.pos_embed.weight", (vision.num_position_embeddings, width))
            ),
            frames=frames,
        ),
        blocks=tuple(_block(vision, layer) for layer in range(vision.depth)),
        connectors=(_merger(vision, f"{TOWER}.merger", vision.depth, hidden, norms_groups=False), *levels),
    )
    return with_deepstack(model, len(levels)).with_tower(tower)


FAMILIES: list[Family] = []
