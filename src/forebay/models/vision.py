"""A vision tower: the layers that turn the pixels of one view into the embeddings of its tokens.

A view is one resized RGB picture that the tower attends over. It is cut into square patches, and each square group of
neighbouring patches becomes one token. A patch is one row of the tower's values. Rows go group by group, so a token's
patches are consecutive rows, and the groups go in reading order, as do the patches within each.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from forebay.models.layers import Linear, Norm, Weight
from forebay.models.ops import Ops, T

MIN_TILE_PATCHES = 32
Size = tuple[int, int]
"""A height and a width."""


@dataclass(frozen=True, kw_only=True)
class VisionShape:
    """The sizes that the engine and the memory plan need. A view's `size` is in pixels."""

    patch: int
    """The pixels on a patch's side."""
    merge: int
    """The patches on a group's side."""
    max_tokens: int
    """The tokens of the largest view."""
    passes: int
    output_width: int
    """The floats that the tower gives for one token: its embedding, and then any features for the decoder's layers."""

    @property
    def group(self) -> int:
        """The patches of one token."""
        return self.merge**2

    @property
    def max_patches(self) -> int:
        return self.max_tokens * self.group

    @property
    def tile_patches(self) -> int:
        """The patches in a tile, which is the unit of the tower's work. They are whole groups."""
        return -(-MIN_TILE_PATCHES // self.group) * self.group

    def grid(self, size: Size) -> Size:
        """Returns the rows and columns of a view's patches. Pixels beyond the last whole patch are not seen."""
        return size[0] // self.patch, size[1] // self.patch

    def patches(self, size: Size) -> int:
        rows, columns = self.grid(size)
        return rows * columns

    def tokens(self, size: Size) -> int:
        return self.patches(size) // self.group

    def tiles(self, size: Size) -> int:
        """Returns the tiles of a view's whole work, over all the passes."""
        return self.passes * self.first_pass_tiles(size)

    def first_pass_tiles(self, size: Size) -> int:
        return -(-self.patches(size) // self.tile_patches)

    def coordinates(self, size: Size, patches: range) -> NDArray[np.int64]:
        """Returns the row and the column of each of these patches, as [2, patches]."""
        token, within = np.divmod(np.arange(patches.start, patches.stop), self.group)
        corners = np.divmod(token, self.grid(size)[1] // self.merge)
        return np.array(np.multiply(corners, self.merge) + np.divmod(within, self.merge), np.int64)


class PixelScaling(NamedTuple):
    """A channel's byte b becomes b * factor + offset."""

    factors: tuple[float, ...]
    offsets: tuple[float, ...]


class Layer(Protocol):
    """Some operations in which no row depends on another's result, as a frozen dataclass. `Residual` is one."""

    def __call__(self, ops: Ops[T], h: T, /) -> T: ...


class KvWriter(Protocol):
    """Writes the KV that a block's attention reads, as `KvProjection` does."""

    def __call__(self, ops: Ops[T], h: T, /) -> None: ...


class PatchPositions(Protocol):
    """Learned position embeddings. Both back ends look them up on the host, where `table` stays as float32."""

    @property
    def table(self) -> Weight: ...

    def look_up(self, table: NDArray[np.float32], grid: Size, coordinates: NDArray[np.int64]) -> NDArray[np.float32]:
        """Returns [patches, width] for the patches at these coordinates. No row may depend on the others."""
        ...


@dataclass(frozen=True)
class SquarePositions:
    """A table with a row for each patch of a square grid, in reading order. A view must have that grid."""

    table: Weight

    def look_up(self, table: NDArray[np.float32], grid: Size, coordinates: NDArray[np.int64]) -> NDArray[np.float32]:
        assert grid[0] == grid[1] and grid[0] * grid[1] == len(table), "The view does not fit the position table."
        rows: NDArray[np.int64] = coordinates[0] * grid[1] + coordinates[1]
        return table[rows]


@dataclass(frozen=True, kw_only=True)
class PatchEmbedding:
    """sum_norm(positions + after_norm(linear(norm(pixels)))), where any of the norms may be absent."""

    scaling: PixelScaling
    linear: Linear
    positions: PatchPositions
    channels_last: bool = False
    """Whether a patch's values go by row, column and channel. Otherwise they go by channel, frame, row and column."""
    frames: int = 1
    """The frames of video in a patch. Each of them gets the same picture."""
    norm: Norm | None = None
    after_norm: Norm | None = None
    sum_norm: Norm | None = None

    def __call__(self, ops: Ops[T], pixels: T, positions: T) -> T:
        if self.after_norm:
            h = ops.norm(ops.linear(pixels, self.linear, norm=self.norm), self.after_norm, residual=positions)
        else:
            h = ops.linear(pixels, self.linear, positions, self.norm)
        return ops.norm(h, self.sum_norm) if self.sum_norm else h  # [patches, width]

    def inputs(self, patches: NDArray[np.uint8]) -> NDArray[np.float32]:
        """Returns the `pixels` of patches that are given as [patches, rows, columns, channels]."""
        factors, offsets = np.array(self.scaling, np.float32)
        if not self.channels_last:
            planes = patches.transpose(0, 3, 1, 2).reshape(len(patches), len(factors), -1)
            patches = np.tile(planes, self.frames)
            factors, offsets = factors[:, None], offsets[:, None]
        scaled = patches.astype(np.float32)
        scaled *= factors
        scaled += offsets
        return scaled.reshape(len(patches), -1)


class TowerBlock(NamedTuple):
    write_kv: KvWriter
    """Its attention's `layer` must be 0 in even blocks and 1 in odd ones, so that the next block's KV has room."""
    parts: tuple[Layer, ...]
    """Their attention projects only to queries, and reads that KV."""


@dataclass(frozen=True)
class Projector:
    """A norm, which may be absent, and then some linear layers."""

    norm: Norm | None
    linears: tuple[Linear, ...]

    def __call__(self, ops: Ops[T], h: T) -> T:
        for index, linear in enumerate(self.linears):
            h = ops.linear(h, linear, norm=None if index else self.norm)
        return h


@dataclass(frozen=True, kw_only=True)
class Connector:
    """Makes one row of the decoder's width from each group of patches.

    A back end calls `patches`, then joins or averages each group's rows, and calls `projector` on the result.
    """

    after: int
    """The pass whose result it takes, which is also the number of blocks that come before it."""
    norm: Norm | None = None
    averages: bool = False
    """Whether a group's rows are averaged, in float32. Otherwise they are laid end to end."""
    projector: Layer

    def patches(self, ops: Ops[T], h: T) -> T:
        return ops.norm(h, self.norm) if self.norm else h  # [patches, width]

    def merged_width(self, width: int, group: int) -> int:
        return width if self.averages else width * group


@dataclass(frozen=True, kw_only=True)
class Tower:
    """It runs as a series of passes, as `Encoder` does. Within a pass no group of patches depends on another.

    The first pass embeds the patches, and each later one runs a block. Each also writes the next block's KV, and
    runs the connectors that take its result.
    """

    patch: int
    merge: int
    max_tokens: int
    """These three are as in `VisionShape`."""
    embedding: PatchEmbedding
    blocks: tuple[TowerBlock, ...]
    connectors: tuple[Connector, ...]
    """A token's output is their rows end to end. The first gives its embedding, and any others are DeepStack's."""

    @property
    def width(self) -> int:
        return self.embedding.linear.outputs

    @property
    def passes(self) -> int:
        return len(self.blocks) + 1

    def shape(self, hidden: int) -> VisionShape:
        """Returns its sizes, given the decoder's width."""
        return VisionShape(
            patch=self.patch,
            merge=self.merge,
            max_tokens=self.max_tokens,
            passes=self.passes,
            output_width=len(self.connectors) * hidden,
        )

    def first_pass(self, ops: Ops[T], pixels: T, positions: T) -> T:
        return self._write_kv(ops, 0, self.embedding(ops, pixels, positions))

    def later_pass(self, ops: Ops[T], index: int, h: T) -> T:
        """Takes the hidden state that the pass before returned."""
        for part in self.blocks[index - 1].parts:
            h = part(ops, h)
        return self._write_kv(ops, index, h)

    def connectors_after(self, index: int) -> list[tuple[int, Connector]]:
        """Returns the connectors that take the result of this pass, each after its index among all of them."""
        return [(number, each) for number, each in enumerate(self.connectors) if each.after == index]

    def _write_kv(self, ops: Ops[T], block: int, h: T) -> T:
        if block < len(self.blocks):
            self.blocks[block].write_kv(ops, h)
        return h
