"""A `StepBatch` as one padded array, which reaches the device in a single copy.

Everything that varies between steps of the same `StepShape` is data in that array, so one graph serves them all.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from forebay.backends.step_batch import LogitRow, StepBatch, run_bounds
from forebay.backends.torch.sizes import MIN_SPLIT, SPLITS, Sizes, StepShape, TowerSizes
from forebay.models.layers import Attention, Axis

SINGLE_COLUMNS = 9
COLUMNS = SINGLE_COLUMNS + len(Axis)
"""Each token has a value in the first nine fields of `TorchBatch`, and a rotary position on each axis.

A slot and an origin for each page table follow those.
"""
ITEM = 5
"""The numbers in one of attention's work items."""
NONE = -1
_Array = TypeVar("_Array", Tensor, NDArray[np.int64])


class TorchBatch(NamedTuple):
    """Views of the array on the device. `StepBatch` describes those that have the same names there."""

    ids: Tensor
    """A token of a soft prompt has NONE, so that penalties do not count it. An image's placeholders do count."""
    followed: Tensor
    """The row of the previous step's logits whose sampled token replaces the id, or NONE."""
    embedded: Tensor
    """The row of the step's prompt embeddings that replaces the id's own, or NONE."""
    deepstack: Tensor
    """The row of the step's DeepStack features that the token gains, or NONE."""
    positions: Tensor
    last_visible: Tensor
    last_in_image: Tensor
    last_encoded: Tensor
    segments: Tensor
    rotary_positions: Tensor
    slots: Tensor
    table_origins: Tensor
    items: Tensor
    """Attention's work for each KV head: first query, queries, part, parts, and the index of the first partial result.

    Query q is head q % group of that KV head's group, in token q // group. An item with no queries is padding.
    The group is the layout's `queries_per_kv_head`. A layer with a larger one runs each item several times a KV head.
    """
    merges: Tensor
    """The first item of each tile that is cut into several parts."""
    tile: int

    @classmethod
    def within(cls, flat: Tensor, shape: StepShape) -> "TorchBatch":
        columns, items, merges = _sections(flat, shape)
        columns = columns[:, : shape.tokens]
        ids, followed, embedded, deepstack, positions, *visible, segments = columns[:SINGLE_COLUMNS]
        last_visible, last_in_image, last_encoded = visible
        return cls(
            ids=ids,
            followed=followed,
            embedded=embedded,
            deepstack=deepstack,
            positions=positions,
            last_visible=last_visible,
            last_in_image=last_in_image,
            last_encoded=last_encoded,
            segments=segments,
            rotary_positions=columns[SINGLE_COLUMNS:COLUMNS],
            slots=columns[COLUMNS : COLUMNS + shape.tables],
            table_origins=columns[COLUMNS + shape.tables :],
            items=items,
            merges=merges,
            tile=shape.tile,
        )

    def last_keys(self, layer: Attention) -> Tensor:
        """Return the last position that each token attends to in this layer."""
        return self.last_in_image if layer.bidirectional_images else self.last_visible


class StepPacker:
    """Packs a step, or a piece of one, into the array."""

    def __init__(self, step: StepBatch, sizes: Sizes | TowerSizes, previous_rows: Sequence[int]) -> None:
        """`previous_rows` has, for each chunk of the previous step, the row of logits that it sampled last."""
        self.step = step
        self._sizes = sizes
        self._bounds = np.array(step.bounds)
        followed, embedded, deepstack = np.full((3, step.rows), NONE)
        followed[self._bounds[1:] - 1] = [
            NONE if chunk.follows is None else previous_rows[chunk.follows] for chunk in step.chunks
        ]
        embedded[step.embedded_rows] = range(len(step.embedded_rows))
        ids = step.ids
        if step.embedded_rows:
            ids = ids.copy()
            ids[np.setdiff1d(step.embedded_rows, step.image_rows)] = NONE
            deepstack[step.deepstack_rows] = range(len(step.deepstack_rows))
        visible = step.last_visible, step.last_in_image, step.last_encoded
        single = ids, followed, embedded, deepstack, step.positions, *visible, step.segments
        self._columns = np.vstack([*single, step.rotary_positions, step.slots, step.table_origins])
        self._last_keys = np.maximum(step.last_in_image, step.last_encoded)
        """Self-attention and cross-attention take the same items, so the longer context decides a tile's parts."""

    def piece_stop(self, first: int, tokens: int) -> int:
        """Return the row at which a piece of about that many tokens stops. Its last row sees no later one."""
        step = self.step
        if first + tokens >= step.rows:
            return step.rows
        stops = np.flatnonzero(step.last_in_image == step.positions) + 1
        later = stops[stops > first]
        return int(later[max(0, int(np.searchsorted(later, first + tokens, "right")) - 1)])

    def pack(self, first: int, stop: int, spare_slot: int) -> tuple[StepShape, NDArray[np.int64]]:
        """Pack some rows as a step of their own, padded if a graph can take them."""
        count = stop - first
        bounds = self._bounds.clip(first, stop) - first
        shape = self._sizes.batch_shape(count, int(np.diff(bounds).max()))
        flat = padding(shape, spare_slot)
        columns, items, merges = _sections(flat, shape)
        columns[:, :count] = self._columns[:, first:stop]
        self._cut_tiles(items, merges, shape, bounds, self._last_keys[first:stop])
        return shape, flat

    def pack_head(self, rows: Sequence[LogitRow], shape: StepShape, spare_slot: int) -> NDArray[np.int64]:
        """Pack the rows that need logits, for the attention in a model's head."""
        indices = [row.row for row in rows]
        flat = padding(shape, spare_slot)
        columns, items, merges = _sections(flat, shape)
        columns[:, : len(rows)] = self._columns[:, indices]
        self._cut_tiles(items, merges, shape, np.array(run_bounds(rows)), self._last_keys[indices])
        return flat

    def _cut_tiles(
        self,
        items: NDArray[np.int64],
        merges: NDArray[np.int64],
        shape: StepShape,
        bounds: NDArray[np.int64],
        last_keys: NDArray[np.int64],
    ) -> None:
        """Cut each chunk's queries into tiles, and the keys of a tile with a long context into parts."""
        group = self._sizes.layout.queries_per_kv_head
        query_bounds = bounds * group
        chunk, nth = _spread(-(-np.diff(query_bounds) // shape.tile))
        query = query_bounds[chunk] + nth * shape.tile
        queries = np.minimum(shape.tile, query_bounds[chunk + 1] - query)
        keys = last_keys[(query + queries - 1) // group] + 1
        parts = -(-keys // max(MIN_SPLIT, -(-keys.sum() // SPLITS))) if shape.merges else np.ones_like(keys)
        partials = np.where(parts > 1, parts, 0)
        tiles = np.stack([query, queries, np.zeros_like(parts), parts, np.cumsum(partials) - partials], 1)
        order = np.argsort(-keys)  # The longest start first, so that the launch has no long tail.

        tile, part = _spread(parts[order])
        items[: len(tile)] = tiles[order[tile]]
        items[: len(tile), 2] = part
        merges[: np.count_nonzero(partials)] = tiles[order[parts[order] > 1]]


def flat_length(shape: StepShape) -> int:
    return (COLUMNS + 2 * shape.tables) * _even(shape.tokens) + ITEM * (_even(shape.items) + shape.merges)


def padding(shape: StepShape, spare_slot: int) -> NDArray[np.int64]:
    """Return a step that attends to nothing, and writes its KV where nobody reads it."""
    flat = np.zeros(flat_length(shape), np.int64)
    columns, _, _ = _sections(flat, shape)
    columns[1:4] = NONE  # These are `followed`, `embedded` and `deepstack`.
    columns[COLUMNS : COLUMNS + shape.tables] = spare_slot
    return flat


def _sections(flat: _Array, shape: StepShape) -> tuple[_Array, _Array, _Array]:
    """Return views of the columns, the items and the merges."""
    columns = COLUMNS + 2 * shape.tables
    start = columns * _even(shape.tokens)
    work = flat[start : flat_length(shape)].reshape(_even(shape.items) + shape.merges, ITEM)
    return flat[:start].reshape(columns, _even(shape.tokens)), work[: shape.items], work[_even(shape.items) :]


def _spread(counts: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Repeat each index as often as its count, and number its repeats."""
    indices = np.repeat(np.arange(len(counts)), counts)
    return indices, np.arange(len(indices)) - (np.cumsum(counts) - counts)[indices]


def _even(count: int) -> int:
    """Even counts start every view at a multiple of 16 bytes. Triton would compile again for one that does not."""
    return count + count % 2
