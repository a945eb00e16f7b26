"""A vision tower on the CPU: a recorded program for each pass and for each connector, over a small pool of pages."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forebay.backends.cpu.arena import Arena
from forebay.backends.cpu.batch import CpuBatch
from forebay.backends.cpu.kv import CpuKvCache, page_bytes
from forebay.backends.cpu.loras import CpuLoras
from forebay.backends.cpu.operands import Operand
from forebay.backends.cpu.program import Call, Program, ThreadPool
from forebay.backends.cpu.recorder import CpuValue, Recorder
from forebay.backends.cpu.target import PAGE
from forebay.backends.cpu.weights import CpuWeights
from forebay.backends.page_layout import PageLayout
from forebay.backends.protocol import TimedOperation, ViewChunk
from forebay.backends.tower_batch import TowerBatch, output_slots, outputs_per_page, pool_pages, tower_batches
from forebay.models.vision import Size, Tower, VisionShape

BATCH_PATCHES = 1024
"""The most rows in a batch, unless a tile has more. With 576, copying between batches took 4% of the time."""
MAX_BATCH_VIEWS = 8
Rows = NDArray[np.float32]


class _Connector(NamedTuple):
    averages: bool
    patches: Rows
    """The place where the pass leaves the rows that are to be merged."""
    merged: Rows
    program: Program
    result: Rows
    outputs: Rows
    """Its columns of the pool's outputs."""


class _Pass(NamedTuple):
    program: Program
    hidden: Rows
    """The place where it leaves the hidden state, and the next pass expects it."""
    connectors: list[_Connector]


class CpuTower:
    def __init__(
        self, tower: Tower, vision: VisionShape, weights: CpuWeights, kv: Operand, workspace: Arena, threads: int
    ) -> None:
        self._tower = tower
        self._vision = vision
        self.pages = pool_pages(vision, PAGE)
        self._layout = PageLayout.of_tower(tower, PAGE)
        self._kv = CpuKvCache(self._layout, kv, self.pages * page_bytes(self._layout, kv))
        self._saved = self._kv.hidden_states()
        self._outputs = workspace.zeros((self.pages * outputs_per_page(vision, PAGE), vision.output_width))
        self._position_table = weights.plain(tower.embedding.positions.table)
        self._max_rows = max(min(BATCH_PATCHES, self.pages * PAGE), vision.tile_patches)
        self._batch = CpuBatch(workspace, self._layout, self._max_rows, MAX_BATCH_VIEWS, vision.max_patches, threads)
        no_loras = CpuLoras((), workspace, 0, 0)
        by_patch, by_token = (
            Recorder(weights, self._kv, self._batch, workspace, no_loras, rows)
            for rows in (self._max_rows, self._max_rows // vision.group)
        )
        self._passes: list[_Pass] = []
        h = self._record_first_pass(by_patch)
        for index in range(tower.passes):
            if index:
                h = tower.later_pass(by_patch, index, h)
            connectors = self._record_connectors(index, h, by_patch, by_token)
            self._passes.append(_Pass(by_patch.take(), _rows(h), connectors))

    @property
    def programs(self) -> list[Program]:
        connectors = [connector.program for each in self._passes for connector in each.connectors]
        return [*(each.program for each in self._passes), *connectors]

    @property
    def temporary_bytes(self) -> int:
        """The memory outside the workspace: the pool, NumPy's copies of a batch's rows, and one view's output."""
        row_floats = 3 * self._tower.embedding.linear.inputs + 6 * self._tower.width
        view_floats = 2 * self._vision.max_tokens * self._vision.output_width
        return self._kv.pages.nbytes + 4 * (self._max_rows * row_floats + view_floats)

    def batches(self, chunks: Sequence[ViewChunk]) -> list[TowerBatch]:
        return tower_batches(chunks, self._vision, self._layout, self._max_rows, MAX_BATCH_VIEWS)

    def run(self, batches: Sequence[TowerBatch], threads: ThreadPool, timings: list[TimedOperation] | None) -> None:
        for batch in batches:
            step = batch.step()
            rows = step.rows
            attention = self._batch.fill(step)
            counts = rows, attention.final, 0, len(step.chunks), attention.partial
            places = np.divmod(step.slots[-1], PAGE)
            if batch.passes.start:
                self._passes[batch.passes.start - 1].hidden[:rows] = self._saved[places]
            else:
                self._pixels[:rows], self._positions[:rows] = batch.inputs(self._tower.embedding, self._position_table)
            for index in batch.passes:
                threads.finish([Call(self._passes[index].program, counts)], timings)
                for connector in self._passes[index].connectors:
                    self._connect(connector, batch.output_slots(), threads, timings)
            if batch.passes.stop < len(self._passes):
                self._saved[places] = self._passes[batch.passes.stop - 1].hidden[:rows]

    def read(self, size: Size, table: Sequence[int]) -> bytes:
        return self._outputs[output_slots(self._vision, PAGE, table, range(self._vision.tokens(size)))].tobytes()

    def _connect(
        self, connector: _Connector, slots: NDArray[np.int64], threads: ThreadPool, timings: list[TimedOperation] | None
    ) -> None:
        tokens = len(slots)
        groups = connector.patches[: tokens * self._vision.group].reshape(tokens, self._vision.group, -1)
        # NumPy adds along a middle axis one row after another, so a mean does not depend on the other groups.
        connector.merged[:tokens] = groups.mean(axis=1) if connector.averages else groups.reshape(tokens, -1)
        threads.finish([Call(connector.program, (tokens,))], timings)
        connector.outputs[slots] = connector.result[:tokens]

    def _record_first_pass(self, recorder: Recorder) -> CpuValue:
        pixels = recorder.value(self._tower.embedding.linear.inputs)
        positions = recorder.value(self._tower.width)
        self._pixels = _rows(pixels)
        self._positions = _rows(positions)
        return self._tower.first_pass(recorder, pixels, positions)

    def _record_connectors(self, index: int, h: CpuValue, by_patch: Recorder, by_token: Recorder) -> list[_Connector]:
        connectors = []
        held = []  # The whole pass runs before any of its connectors, so they must not share a buffer.
        for number, connector in self._tower.connectors_after(index):
            held.append(connector.patches(by_patch, h))
            merged = by_token.value(connector.merged_width(h.width, self._vision.group))
            result = connector.projector(by_token, merged)
            outputs = self._outputs[:, number * result.width : (number + 1) * result.width]
            connectors.append(
                _Connector(connector.averages, _rows(held[-1]), _rows(merged), by_token.take(), _rows(result), outputs)
            )
        return connectors


def _rows(value: CpuValue) -> Rows:
    return value.buffer[:, : value.width]
