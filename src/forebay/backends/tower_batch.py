"""Gathers the tiles that a step asks of a vision tower into batches, and prepares their inputs for both back ends.

The tower has a small pool of pages of its own. A page holds two layers' KV and the hidden state for `page_tokens`
patches, and has rows for as many tokens' outputs as those patches can make.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forebay.backends.encoder_batch import Span, Tiles, gather_tiles
from forebay.backends.page_layout import PageLayout
from forebay.backends.protocol import Chunk, ViewChunk
from forebay.backends.step_batch import StepBatch
from forebay.models.layers import Axis
from forebay.models.vision import PatchEmbedding, Size, VisionShape

SPARE_PATCHES = 1024
"""The pool has room for so many patches beside the largest view, so that small views need not wait for a large one."""


def pool_pages(vision: VisionShape, page_tokens: int) -> int:
    return -(-vision.max_patches // page_tokens) + -(-min(vision.max_patches, SPARE_PATCHES) // page_tokens)


def outputs_per_page(vision: VisionShape, page_tokens: int) -> int:
    return -(-page_tokens // vision.group)


def output_slots(vision: VisionShape, page_tokens: int, table: Sequence[int], tokens: range) -> NDArray[np.int64]:
    """Return where these tokens of a view keep their outputs, among `outputs_per_page` rows for each page."""
    per_page = outputs_per_page(vision, page_tokens)
    index, row = np.divmod(np.arange(tokens.start, tokens.stop), per_page)
    return np.asarray(table, np.int64)[index] * per_page + row


class TowerBatch(NamedTuple):
    """Whole groups of patches that go through these passes.

    Unless the passes begin with the first, the back end reads each row's hidden state from the row's slot. Unless they
    end with the last, it writes the new state there.
    """

    vision: VisionShape
    layout: PageLayout
    views: list[tuple[ViewChunk, range]]
    """Each view that has rows in the batch, with its patches."""
    passes: range

    def step(self) -> StepBatch:
        """Return the rows as attention needs them. Their one page table is that of an encoder's input."""
        chunks = []
        for view, patches in self.views:
            length = self.vision.patches(view.size)
            chunks.append(
                Chunk(range(length), patches.start, patches.stop, (), encoder_table=view.table, encoder_length=length)
            )
        step = StepBatch(chunks, self.layout)
        step.rotary_positions[Axis.ROW :] = self.coordinates()
        return step

    def coordinates(self) -> NDArray[np.int64]:
        """Return each patch's row and column in its view, as [2, rows]."""
        return np.hstack([self.vision.coordinates(view.size, patches) for view, patches in self.views])

    def inputs(
        self, embedding: PatchEmbedding, table: NDArray[np.float32]
    ) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Return the pixels and the position embeddings for the first pass. `table` is the tower's position table."""
        pixels = []
        positions = []
        for view, patches in self.views:
            coordinates = self.vision.coordinates(view.size, patches)
            pixels.append(_patches(self.vision, view.pixels, view.size)[*coordinates])
            positions.append(embedding.positions.look_up(table, self.vision.grid(view.size), coordinates))
        return embedding.inputs(np.concatenate(pixels)), np.concatenate(positions)

    def output_slots(self) -> NDArray[np.int64]:
        """Return the place of the output that each group of rows gives."""
        group = self.vision.group
        slots = []
        for view, patches in self.views:
            tokens = range(patches.start // group, patches.stop // group)
            slots.append(output_slots(self.vision, self.layout.page_tokens, view.table, tokens))
        return np.concatenate(slots)


def tower_batches(
    chunks: Sequence[ViewChunk], vision: VisionShape, layout: PageLayout, max_rows: int, max_chunks: int
) -> list[TowerBatch]:
    """Return the batches in the order in which they must run. `max_rows` must be at least `vision.tile_patches`."""

    def views(spans: list[Span]) -> list[tuple[ViewChunk, range]]:
        return [(chunks[span.chunk], span.positions) for span in spans]

    tiles = [Tiles(vision.patches(chunk.size), chunk.start, chunk.end) for chunk in chunks]
    gathered = gather_tiles(tiles, vision.tile_patches, max_rows, max_chunks)
    return [TowerBatch(vision, layout, views(spans), passes) for spans, passes in gathered]


def _patches(vision: VisionShape, pixels: bytes, size: Size) -> NDArray[np.uint8]:
    """Return a view's pixels as [rows of patches, columns of patches, rows, columns, channels], without a copy."""
    rows, columns = vision.grid(size)
    side = vision.patch
    picture = np.frombuffer(pixels, np.uint8).reshape(*size, -1)[: rows * side, : columns * side]
    return picture.reshape(rows, side, columns, side, -1).swapaxes(1, 2)
