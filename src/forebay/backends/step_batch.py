"""A step's chunks as flat arrays, in the form that both back ends copy to their kernels.

A row is one token of the step. Rows follow the order of the chunks, and of the positions within each chunk.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, pairwise

import numpy as np
from numpy.typing import NDArray

from forebay.backends.page_layout import PageLayout
from forebay.backends.protocol import Chunk, ChunkOutput, SampleRow
from forebay.backends.rotary_positions import rotary_positions
from forebay.models.pooling import HeadTensors, PoolingHead


@dataclass(slots=True)
class LogitRow:
    """The logits at one position of a chunk. With a `sample` they choose the next token, and without they score it."""

    chunk: Chunk
    position: int
    sample: SampleRow | None
    output: ChunkOutput
    row: int = 0
    """The index of the position's token in the step."""

    @property
    def top(self) -> int | None:
        return self.sample.top if self.sample else self.chunk.scored_top

    def deliver(self, token: int, score: bytes) -> None:
        """Add a result to the chunk's output. A negative token or a rank of 0 means that a logit was not finite."""
        finite = token >= 0 and score[:4] != bytes(4)
        if self.sample:
            if not finite:
                self.output.sampled.append(None)
            elif not self.sample.returns_logits:
                self.output.sampled.append((token, score))
        elif finite:
            self.output.scores += score
        else:
            self.output.finite = False


class StepBatch:
    """The inputs of one step, and the outputs that running it fills in."""

    def __init__(self, chunks: Sequence[Chunk], layout: PageLayout) -> None:
        self.chunks = chunks
        self.outputs = [ChunkOutput() for _ in chunks]
        self.bounds = [0]
        """The first row of each chunk, and then the number of rows."""
        self.logit_rows: list[LogitRow] = []
        self.embedded_rows: list[int] = []
        """The rows that take one of the `embeddings` in place of their token's own."""
        ids: list[int] = []
        positions: list[int] = []
        for chunk, output in zip(chunks, self.outputs, strict=True):
            shift = len(ids) - chunk.start
            for position in chunk.scored:
                self.logit_rows.append(LogitRow(chunk, position, None, output, position + shift))
            for position, sample in enumerate(chunk.samples, chunk.end - len(chunk.samples)):
                self.logit_rows.append(LogitRow(chunk, position, sample, output, position + shift))
            for position in chunk.embedded_positions:
                self.embedded_rows.append(position + shift)
            ids += chunk.tokens[chunk.start : chunk.end]
            positions += range(chunk.start, chunk.end)
            self.bounds.append(len(ids))

        self.rows = len(ids)
        self.ids = np.array(ids, np.int64)
        self.positions = np.array(positions, np.int64)
        self.segments = np.zeros(self.rows, np.int64)
        """Each row's token type."""
        for chunk, (first, stop) in zip(chunks, pairwise(self.bounds), strict=True):
            if chunk.pooling.second_segment is not None:
                self.segments[first:stop] = self.positions[first:stop] >= chunk.pooling.second_segment
        self.last_visible = self.positions
        """The last position that each row attends to."""
        counts = [chunk.end - chunk.start for chunk in chunks]
        if not layout.causal:
            self.last_visible = np.repeat([chunk.end - 1 for chunk in chunks], counts)
        self.last_in_image = self.last_visible
        """The same in layers with `bidirectional_images`. Their windows still count back from `last_visible`."""
        if any(chunk.bidirectional for chunk in chunks):
            self.last_in_image = self.last_visible.copy()
            for chunk, first in zip(chunks, self.bounds, strict=False):
                for start, end in chunk.bidirectional:
                    assert chunk.start <= start < end <= chunk.end, "A chunk must hold whole images."
                    self.last_in_image[first + start - chunk.start : first + end - chunk.start] = end - 1
        self.last_encoded = self.last_visible
        """The same in the table of an encoder's input, if there is one."""
        if layout.has_encoder:
            self.last_encoded = np.repeat([chunk.encoder_length - 1 for chunk in chunks], counts)

        self.page_tables, origins = _join_tables(chunks, layout)
        self.table_origins = origins if self.rows == len(chunks) else origins.repeat(counts, axis=1)
        """[tables, rows]. A row finds the page of position p at page_tables[origin + p // page_tokens]."""
        page_index, slot = np.divmod(self.positions, layout.page_tokens)
        self.slots = self.page_tables.take(self.table_origins + page_index, mode="clip") * layout.page_tokens + slot
        """[tables, rows]. Each row's KV is written at page * page_tokens + its slot in that page.

        An encoder writes only to the last table, and its decoder only to the others. The remaining slots mean nothing.
        """

    @property
    def embeddings(self) -> NDArray[np.float32]:
        """The prompt embeddings of the `embedded_rows`, end to end."""
        return np.frombuffer(b"".join(chunk.embeddings for chunk in self.chunks), np.float32)

    @cached_property
    def rotary_positions(self) -> NDArray[np.int64]:
        """[axes, rows]. A `Rotary` with axes takes these in place of `positions`."""
        return rotary_positions(self.chunks, self.bounds, self.positions)

    @property
    def image_rows(self) -> list[int]:
        """The rows whose tokens are in their chunks' `image_grids`."""
        return [
            first + position - chunk.start
            for chunk, first in zip(self.chunks, self.bounds, strict=False)
            for grid in chunk.image_grids
            for position in grid.within(chunk.start, chunk.end)
        ]

    @property
    def deepstack_rows(self) -> list[int]:
        """The rows to which DeepStack adds features."""
        return self.image_rows if any(chunk.deepstack for chunk in self.chunks) else []

    @property
    def deepstack(self) -> NDArray[np.float32]:
        """The features of the `deepstack_rows`, end to end."""
        return np.frombuffer(b"".join(chunk.deepstack for chunk in self.chunks), np.float32)

    @property
    def loras(self) -> list[int | None]:
        """The adapter of each row."""
        return [chunk.lora for chunk in self.chunks for _ in range(chunk.start, chunk.end)]

    def pool(self, head: PoolingHead, tensors: HeadTensors, states: NDArray[np.float32]) -> None:
        """Give each chunk's output the vector that the head makes of its rows' final states."""
        for chunk, output, (first, stop) in zip(self.chunks, self.outputs, pairwise(self.bounds), strict=True):
            vector = head.pool(states[first:stop], tensors, chunk.pooling.pooled_from)
            output.vector = (vector if chunk.pooling.raw else head.finish(vector)).tobytes()
            output.finite = bool(np.isfinite(vector).all())


def _join_tables(chunks: Sequence[Chunk], layout: PageLayout) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the page tables end to end, and the origin of each as [tables, chunks].

    Pages before a group's window are left out, so no kernel can read them and a long context costs nothing to copy.
    An origin is where a table's entry 0 would be, and may be negative.
    """
    page_tokens = layout.page_tokens
    pages: list[int] = []
    origins: list[int] = []
    for index, group in enumerate(layout.groups):
        window = group.window
        for chunk in chunks:
            first = (chunk.start + 1 - window) // page_tokens if window and window <= chunk.start else 0
            origins.append(len(pages) - first)
            pages += chunk.tables[index][first : -(-chunk.end // page_tokens)]
    if layout.has_encoder:
        for chunk in chunks:
            origins.append(len(pages))
            pages += chunk.encoder_table
    return np.array(pages, np.int64), np.array(origins, np.int64).reshape(-1, len(chunks))


def run_bounds(rows: Sequence[LogitRow]) -> list[int]:
    """Return the index at which each run of one chunk's consecutive positions begins, and then the number of rows.

    A chunk has at most two such runs: the positions that it scores, and those that it samples.
    """
    follows = (later.chunk is earlier.chunk and later.row == earlier.row + 1 for earlier, later in pairwise(rows))
    return [0, *(index for index, same_run in enumerate(follows, 1) if not same_run), len(rows)]


def lora_runs(loras: Sequence[int | None], max_rows: int, addresses: Mapping[int, int]) -> list[tuple[int, int, int]]:
    """Group neighbouring rows that share an adapter. A run is its first row, its rows and its adapter's address."""
    runs = []
    start = 0
    for lora, rows in groupby(loras):
        stop = start + len(list(rows))
        if lora is not None:
            runs += [(first, min(max_rows, stop - first), addresses[lora]) for first in range(start, stop, max_rows)]
        start = stop
    return runs
