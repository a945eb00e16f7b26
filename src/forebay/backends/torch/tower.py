"""A vision tower on the PyTorch back end. Its batches are launched kernel by kernel, at the front of a step.

No graph holds a batch's inputs, so each batch has tensors of its own and needs no padding.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from math import isqrt
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from forebay.backends.protocol import ViewChunk
from forebay.backends.torch.batch import StepPacker, TorchBatch
from forebay.backends.torch.devices import Device
from forebay.backends.torch.forward import Forward, StaticBuffers, TorchKvCache, TorchValue
from forebay.backends.torch.sizes import PAGE, TowerSizes
from forebay.backends.torch.staging import Staging
from forebay.backends.tower_batch import TowerBatch, outputs_per_page, tower_batches
from forebay.models.vision import Connector, Size, Tower


class TorchTower:
    def __init__(
        self, tower: Tower, sizes: TowerSizes, device: Device, buffers: StaticBuffers, staging: Staging
    ) -> None:
        """It takes the decoder's `buffers` for their weights and kernels, and has pages of its own."""
        self._tower = tower
        self._sizes = sizes
        self._device = device
        self._staging = staging
        kv = TorchKvCache(device, sizes.layout, sizes.page_bytes, buffers.dtype, sizes.pages)
        self._buffers = replace(buffers, kv=kv, loras=None)
        rows = outputs_per_page(sizes.vision, PAGE)
        self._outputs = torch.empty(sizes.pages, rows, sizes.vision.output_width, device=device.torch_device)

    def batches(self, chunks: Sequence[ViewChunk]) -> list[TowerBatch]:
        sizes = self._sizes
        return tower_batches(chunks, sizes.vision, sizes.layout, sizes.batch_rows, sizes.pages)

    def trial_batches(self) -> Iterator[TowerBatch]:
        """Yield the largest batch and then ever smaller ones, which together launch every variant of every kernel.

        Their views are black squares, which all write over one another in the first page.
        """
        sizes = self._sizes
        vision = sizes.vision
        side = vision.patch * vision.merge * isqrt(vision.max_tokens)
        size = side, side
        patches = vision.patches(size)
        view = ViewChunk(size, [0] * -(-patches // PAGE), 0, vision.tiles(size), bytes(3 * side * side))
        tokens = min(sizes.batch_rows, sizes.pages * patches) // vision.group
        while tokens:
            views = [(view, range(min(patches, left))) for left in range(tokens * vision.group, 0, -patches)]
            yield TowerBatch(vision, sizes.layout, views, range(vision.passes))
            tokens //= 2

    def launch(self, batch: TowerBatch, on_launch: Callable[[str], None]) -> None:
        """Each pass ends with its sum, so it takes the same kernels wherever a batch begins.

        Running out of memory here restarts the engine: passes overwrite what they read, so they cannot run again.
        """
        tower = self._tower
        step = batch.step()
        shape, flat = StepPacker(step, self._sizes, []).pack(0, step.rows, self._buffers.kv.spare_slot)
        buffers = replace(self._buffers, page_tables=self._send(step.page_tables))
        ops = Forward(buffers, on_launch, TorchBatch.within(self._send(flat), shape))
        for index in batch.passes:
            if index == 0:
                inputs = batch.inputs(tower.embedding, buffers.weights.host_tensors[tower.embedding.positions.table])
                h = tower.first_pass(ops, *(TorchValue(self._send(each)) for each in inputs)).summed()
            else:
                h = ops.load_hidden_states() if index == batch.passes.start else h
                h = tower.later_pass(ops, index, TorchValue(h)).summed()
            for number, connector in tower.connectors_after(index):
                outputs = self._outputs.view(-1, len(tower.connectors), buffers.sizes.shape.hidden)
                outputs[:, number][self._send(batch.output_slots())] = self._connect(ops, connector, h)
        if batch.passes.stop < tower.passes:
            ops.save_hidden_states(h)

    def read(self, size: Size, table: Sequence[int]) -> bytes:
        """Wait for the device, and copy a view's output page by page, which takes none of the device's memory."""
        self._device.wait(self._device.record_event())
        _, rows, width = self._outputs.shape
        output = np.empty((self._sizes.vision.tokens(size), width), np.float32)
        for page, part in zip(table, torch.from_numpy(output).split(rows), strict=False):
            part.copy_(self._outputs[page, : len(part)])
        return output.tobytes()

    def _connect(self, ops: Forward, connector: Connector, h: Tensor) -> Tensor:
        group = self._sizes.vision.group
        groups = connector.patches(ops, TorchValue(h)).summed().view(-1, group, h.shape[1])
        if connector.averages:  # PyTorch's own mean would choose its order of sums by the number of rows.
            merged = h.new_empty((len(groups), h.shape[1]))
            self._buffers.kernels.add_up(merged, groups, None, None, None)
            merged /= group
        else:
            merged = groups.flatten(1)
        return connector.projector(ops, TorchValue(merged)).summed().float()

    def _send(self, array: NDArray[Any]) -> Tensor:
        dtype = torch.int64 if array.dtype == np.int64 else torch.float32
        return self._staging.send(array, torch.empty(array.size, dtype=dtype, device=self._device.torch_device))
