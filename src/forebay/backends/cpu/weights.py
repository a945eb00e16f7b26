"""Weights in the kernels' layout. Space is set aside while a model is recorded, and filled once it is known to fit."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forebay.backends.cpu.arena import HUGE_PAGE, Arena
from forebay.backends.cpu.program import Grid, Program, Team
from forebay.backends.cpu.target import host
from forebay.errors import StartupError
from forebay.models.checkpoint import Source
from forebay.models.ops import Linear, Tensor

Fill = tuple[Tensor, Callable[[NDArray[Any], Team], None]]


@dataclass(frozen=True)
class Packed:
    panels: NDArray[Any]
    """[panels, inputs, panel width]. A gated layer's two matrices take turns, panel by panel."""
    bias: NDArray[np.float32]


class Weights:
    def __init__(self, checkpoint: Source, dtype: np.dtype[Any] | None) -> None:
        self.arena = Arena()
        self._checkpoint, self._dtype = checkpoint, dtype
        self._packed: dict[Linear, Packed] = {}
        self._fills: list[Fill] = []
        self._kept: dict[Tensor, np.dtype[Any]] = {}

    def vector(self, tensor: Tensor | None, width: int) -> NDArray[np.float32]:
        """A gain or a bias as float32, padded for whole-vector reads. None stands for zeros."""
        values = self.arena.zeros((host().padded(width),))
        if tensor:
            self._fills.append((tensor, partial(_scatter, values, np.arange(width))))
        return values

    def packed(self, layer: Linear) -> Packed:
        if layer not in self._packed:
            self._packed[layer] = self._reserve(layer)
        return self._packed[layer]

    @property
    def kernels(self) -> set[str]:
        return {f"pack_{packed.panels.dtype.name}" for packed in self._packed.values()}

    @property
    def loading_peak(self) -> int:
        """The part of the arena filled so far, with the tensor being read and its converted copy, at their largest."""
        filled = peak = 0
        for tensor, _ in self._in_order():
            count, stored = prod(tensor.shape), self._checkpoint.dtype_of(tensor)
            kept = self._kept.get(tensor, stored)
            filled += count * kept.itemsize + HUGE_PAGE
            copies = count * (stored.itemsize + (kept != stored) * (kept.itemsize + 1))
            peak = max(peak, min(filled, self.arena.used) + copies)
        return peak

    def fill(self, team: Team) -> None:
        for tensor, fill in self._in_order():
            try:
                fill(self._checkpoint.read(tensor), team)
            except OverflowError:
                raise StartupError(
                    f"{tensor.name} has values too large for {self._dtype}. Leave --dtype out."
                ) from None
        self._fills.clear()

    def _in_order(self) -> list[Fill]:
        """Largest first: the copy being read is then held while most of the arena is still untouched."""
        return sorted(self._fills, key=lambda entry: -prod(entry[0].shape))

    def _reserve(self, layer: Linear) -> Packed:
        panel = host().panel
        stored = {self._checkpoint.dtype_of(weight) for weight in layer.weights}
        dtype = self._dtype if self._dtype is not None else stored.pop() if len(stored) == 1 else np.dtype(np.float32)
        width = host().padded(layer.outputs) * (1 + layer.gated)
        packed = Packed(self.arena.zeros((width // panel, layer.inputs, panel), dtype), self.arena.zeros((width,)))
        start = 0
        for part, weight in enumerate(layer.weights):
            rows = np.arange(weight.shape[0])
            columns = (rows // panel * 2 + part) * panel + rows % panel if layer.gated else start + rows
            start += len(rows)
            self._kept[weight] = dtype
            self._fills.append((weight, partial(_pack, packed.panels, columns)))
            if layer.biases:
                self._fills.append((layer.biases[part], partial(_scatter, packed.bias, columns)))
        return packed


def _scatter(out: NDArray[np.float32], columns: NDArray[Any], values: NDArray[Any], _: Team) -> None:
    out[columns] = values


def _pack(panels: NDArray[Any], columns: NDArray[Any], matrix: NDArray[Any], team: Team) -> None:
    _, inputs, panel = panels.shape
    if matrix.dtype != panels.dtype:
        with np.errstate(over="ignore"):  # Casts from bfloat16 report no overflow, so every result is looked at.
            matrix = matrix.astype(panels.dtype)
        if np.isinf(matrix).any():
            raise OverflowError
    lanes = columns % panel
    if panels.dtype.name == "bfloat16":  # Lanes i and i + panel/2 share a 32-bit word.
        lanes = lanes % (panel // 2) * 2 + lanes // (panel // 2)
    row_step, column_step = (stride // matrix.itemsize for stride in matrix.strides)
    program = Program()
    program.add(
        "packing",
        f"pack_{panels.dtype.name}",
        Grid(rows=2 * panel),
        source=matrix,
        row_step=row_step,
        column_step=column_step,
        inputs=inputs,
        places=columns // panel * inputs * panel + lanes,
        out=panels,
    )
    team.run(program, len(matrix))
