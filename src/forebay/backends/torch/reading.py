"""Reads weights from their files onto a device, a strip of rows at a time, and quantizes them if asked."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from forebay.backends.cpu import library, packing
from forebay.backends.cpu.program import ThreadPool
from forebay.backends.precision import too_large
from forebay.backends.torch.packed import Matrix, PackedMatrix
from forebay.backends.torch.weight_layout import MatrixLayout, strip_rows
from forebay.models.layers import Weight
from forebay.models.sharding import rows_of, whole_of
from forebay.models.weights.checkpoint import WeightSource
from forebay.models.weights.formats import BFLOAT16, BLOCK, FLOAT16, Blocks, WeightFormat

SCRATCH_FLOATS = 1024


class WeightReader:
    def __init__(self, source: WeightSource, device: torch.device, threads: int) -> None:
        self._source = source
        self.device = device
        self._thread_count = threads
        self._threads: ThreadPool | None = None

    def close(self) -> None:
        if self._threads:
            self._threads.close()

    def plain(self, weights: tuple[Weight, ...], dtype: torch.dtype = torch.float32) -> Tensor:
        """Return the weights end to end, and with experts, one expert's after another's."""
        count = sum(weight.shape[0] for weight in weights) * (weights[0].experts or 1)
        joined = torch.empty(count, *weights[0].shape[1:], dtype=dtype, device=self.device)
        for first, weight in _placed(weights):
            self._fill(joined[first : first + weight.shape[0]], weight)
        return joined

    def on_host(self, weight: Weight) -> NDArray[np.float32]:
        values = np.empty(weight.shape, np.float32)
        self._fill(torch.from_numpy(values), weight)
        return values

    def matrix(self, layout: MatrixLayout, dtype: torch.dtype) -> Matrix:
        if not layout.format:
            return self.plain(layout.weights, dtype)
        matrix = PackedMatrix.empty(layout.format, layout.copies, layout.outputs, layout.inputs, self.device)
        for first, weight in _placed(layout.weights):
            self._pack(matrix, first, weight)
        return matrix

    def _strips(self, weight: Weight) -> Iterator[tuple[int, NDArray[Any] | Blocks]]:
        """Yield each strip with its first row."""
        data = self._source.read(whole_of(weight))
        rows = strip_rows(weight)
        first = 0
        for run in rows_of(weight):
            for start in run[::rows]:
                yield first + start - run.start, data[start : min(start + rows, run.stop)]
            first += len(run)

    def _fill(self, out: Tensor, weight: Weight) -> None:
        for start, strip in self._strips(weight):
            rows = np.asarray(strip)
            _copy(out[start : start + len(rows)], rows, weight)

    def _pack(self, matrix: PackedMatrix, first: int, weight: Weight) -> None:
        for start, strip in self._strips(weight):
            blocks = strip if isinstance(strip, Blocks) else self._quantize(strip, weight, matrix.format)
            matrix.write(first + start, blocks)
        if matrix.order is not None:
            matrix.order[weight.expert or 0] = torch.tensor(blocks.order).to(self.device)

    def _quantize(self, strip: NDArray[Any], weight: Weight, target: WeightFormat) -> Blocks:
        """The CPU back end's kernel chooses the codes, so that both back ends have the same."""
        if not self._threads:
            library.prepare(["run", packing.QUANTIZER])
            self._threads = ThreadPool(np.zeros((self._thread_count, SCRATCH_FLOATS), np.float32))
        padded = np.zeros((len(strip), -(-strip.shape[1] // BLOCK) * BLOCK), np.float32)
        padded[:, : strip.shape[1]] = strip
        try:
            return packing.quantize(padded, target, self._threads)
        except OverflowError:
            raise too_large(weight, target) from None


def _placed(weights: tuple[Weight, ...]) -> Iterator[tuple[int, Weight]]:
    """Yield each tensor to read, with its first row."""
    first = 0
    for expert in range(weights[0].experts or 1):
        for weight in weights:
            yield first, weight.of_expert(expert) if weight.experts else weight
            first += weight.shape[0]


def _copy(out: Tensor, array: NDArray[Any], weight: Weight) -> None:
    array = np.require(array, requirements="W").reshape(out.shape)
    if array.dtype == BFLOAT16.dtype:
        stored = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    else:
        stored = torch.from_numpy(array)
    out.copy_(stored)
    narrowed = out.dtype == torch.float16 and stored.dtype != torch.float16
    if narrowed and max(map(abs, stored.aminmax())) > torch.finfo(out.dtype).max:
        raise too_large(weight, FLOAT16)
