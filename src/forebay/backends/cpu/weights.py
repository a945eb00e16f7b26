"""Weights in the kernels' layout. Space is set aside while a model is recorded, and filled once it is known to fit."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from math import prod
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from forebay.backends.cpu import packing, tuning
from forebay.backends.cpu.arena import HUGE_PAGE, Arena
from forebay.backends.cpu.operands import Operand, operand
from forebay.backends.cpu.program import ThreadPool
from forebay.backends.cpu.target import host
from forebay.backends.precision import FormatChoice, too_large
from forebay.config.options import Precision
from forebay.memory.heap import reusing_blocks
from forebay.models.layers import Linear, Weight
from forebay.models.weights.checkpoint import WeightSource, held_bytes
from forebay.models.weights.formats import BFLOAT16, BLOCK, FLOAT32, FLOATS, INT8, INT16, Blocks
from forebay.runtime.progress import progress


class OperandChoice:
    """Decides from the precision options how each weight, and the KV, is stored and multiplied."""

    def __init__(self, checkpoint: WeightSource, precision: Precision, is_draft: bool = False) -> None:
        self._checkpoint = checkpoint
        self._precision = precision
        self._rounding = precision.activations == "auto"
        self._formats = FormatChoice(checkpoint, precision, is_draft)

    @property
    def for_kv(self) -> Operand:
        return operand(INT8, self._rounding) if self._precision.kv_cache_dtype == "int8" else self.for_tower_kv

    @property
    def for_tower_kv(self) -> Operand:
        """A vision tower's KV is not kept, so --kv-cache-dtype would cost it accuracy and save no room."""
        precision = self._precision
        wide = precision.quantize == "none" and FLOATS.get(precision.dtype, self._checkpoint.format) is FLOAT32
        return operand(FLOAT32 if wide else INT16, self._rounding)

    def for_weight(self, weight: Weight) -> Operand:
        weight_format = self._formats.for_weight(weight)
        return tuning.expected(weight_format) if self._rounding and not weight.exact else Operand(weight_format)

    def to_compress(self, layers: Iterable[Linear]) -> list[Weight]:
        weights = dict.fromkeys(weight for layer in layers for weight in layer.weights if not weight.exact)
        wanted = self._precision.weight_compression == "auto"
        return [weight for weight in weights if wanted and self._formats.for_weight(weight) is BFLOAT16]


@dataclass(frozen=True)
class PackedWeights:
    """The weights of a layer that one product can take together: they share an operand, and fill whole panels."""

    weights: list[Weight]
    operand: Operand
    panels: NDArray[Any]
    """[panels, blocks], or [panels, bytes] if compressed, for one expert after another. A gated layer's two matrices
    alternate, panel by panel."""
    bias: NDArray[np.float32]
    """[panels, lanes]. Experts that have no biases share one panel of zeros."""
    orders: NDArray[np.int64] | None = None
    """[experts or 1, inputs]. A reordered format has the input that each column multiplies, and only one weight."""


@dataclass(frozen=True)
class _Fill:
    """A tensor that has yet to be read into its place."""

    tensor: Weight
    out: NDArray[Any]
    operand: Operand | None = None
    """A vector has no operand."""
    orders: NDArray[np.int64] | None = None
    columns: tuple[int, ...] | None = None
    """If this is set, only these of the tensor's columns are kept, in this order."""

    def by_expert(self) -> list[tuple[Weight, NDArray[Any]]]:
        """Return what is read at once, with its place: each of the tensor's experts, or else all of it."""
        if not self.tensor.experts:
            return [(self.tensor, self.out)]
        return [(self.tensor.of_expert(index), out) for index, out in enumerate(self.out)]


class CpuWeights:
    def __init__(
        self,
        checkpoint: WeightSource,
        operand_for: Callable[[Weight], Operand],
        header_sizes: Mapping[Weight, int] | None = None,
    ) -> None:
        """A product is compressed if all of its weights are in `header_sizes`."""
        self._header_sizes = header_sizes or {}
        self.arena = Arena()
        self._checkpoint = checkpoint
        self._operand_for = operand_for
        self._packed: dict[Linear, list[PackedWeights]] = {}
        self._fills: list[_Fill] = []

    def vector(self, tensor: Weight | None, width: int) -> NDArray[np.float32]:
        """Set aside a gain or a bias as float32, padded for whole-vector reads. None stands for zeros."""
        values = self.arena.zeros((host().padded(width),))
        if tensor:
            self._fills.append(_Fill(tensor, values))
        return values

    def plain(self, tensor: Weight) -> NDArray[np.float32]:
        """Set aside a tensor as float32, in its own shape."""
        return self.vector(tensor, tensor.size)[: tensor.size].reshape(tensor.shape)

    def columns(self, tensor: Weight) -> NDArray[np.float32]:
        """Set aside a small tensor as float32, with its last axis first and each row padded like a `vector`."""
        values = self.arena.zeros((tensor.shape[-1], host().padded(prod(tensor.shape[:-1]))))
        self._fills.append(_Fill(tensor, values.T))
        return values

    def gathered(self, tensor: Weight, columns: tuple[int, ...]) -> NDArray[np.float32]:
        """Set aside some columns of a small matrix as float32, without padding. A column may be named several times."""
        values = self.arena.zeros((tensor.shape[0], len(columns)))
        self._fills.append(_Fill(tensor, values, columns=columns))
        return values

    def packed(self, layer: Linear) -> list[PackedWeights]:
        """Return the layer's weights as few products as possible. The first call for them sets their space aside."""
        layer = layer.stored
        if layer not in self._packed:
            products = [[layer.weights[0]]]
            for previous, weight in pairwise(layer.weights):
                fills_panels = layer.gated or previous.shape[0] % host().panel == 0
                own = self._operand_for(weight)
                if fills_panels and self._operand_for(previous) == own and not own.format.reordered:
                    products[-1].append(weight)
                else:
                    products.append([weight])
            self._packed[layer] = [self._reserve(layer, weights) for weights in products]
        return self._packed[layer]

    def bytes_by_operand(self, layers: Iterable[Linear]) -> Counter[Operand]:
        sizes: Counter[Operand] = Counter()
        for layer in layers:
            for packed in self.packed(layer):
                sizes[packed.operand] += packed.panels.nbytes
        return sizes

    @property
    def kernels(self) -> set[str]:
        """The kernels that loading needs."""
        needed = set()
        for fill in self._fills:
            if fill.operand and fill.operand.compressed:
                needed.add(packing.COMPRESSOR)
            if fill.operand and fill.operand.format.scales and not self._checkpoint.format_of(fill.tensor).scales:
                needed.add(packing.QUANTIZER)
        return needed

    @property
    def layout(self) -> object:
        """A description that, with the checkpoint and the code, decides every byte of the arena."""
        return [
            (fill.tensor, fill.operand, fill.columns, self.arena.offset(fill.out), fill.out.strides)
            for fill in self._fills
        ]

    def loading_peak(self, threads: int) -> int:
        """Return the most memory that loading takes: the arena filled so far, and what each thread reads and copies."""
        workers = min(threads, packing.MAX_THREADS)
        filled = 0
        peak = 0
        for fill in self._in_order():
            rows, *row_shape = fill.tensor.shape
            held = held_bytes(self._checkpoint, fill.tensor)
            at_once = min(rows, packing.strip_rows(row_shape[0])) if fill.operand else rows
            strip = at_once * prod(row_shape) * packing.STRIP_COPIES
            if fill.tensor.experts:
                working = min(workers, fill.tensor.experts) * (held + strip)
            else:
                working = held + min(workers, -(-rows // at_once)) * strip
            filled += fill.out.nbytes + HUGE_PAGE
            peak = max(peak, min(filled, self.arena.used) + working)
        return peak

    def fill(self, threads: ThreadPool) -> None:
        """Read one tensor after another. Each thread takes some of its experts, or else a share of its rows."""
        count = min(threads.size, packing.MAX_THREADS)
        bar = progress("Packing weights", total=sum(fill.out.nbytes for fill in self._fills))
        with bar, reusing_blocks(), ThreadPoolExecutor(count, "loading") as workers:
            for fill in self._in_order():
                if fill.columns:
                    fill.out[:] = np.asarray(self._checkpoint.read(fill.tensor)[:], np.float32)[:, fill.columns]
                elif not fill.operand:
                    for tensor, out in fill.by_expert():
                        out.flat[: tensor.size] = np.asarray(self._checkpoint.read(tensor)[:], np.float32)
                elif fill.tensor.experts:
                    list(workers.map(partial(self._pack, fill, fill.operand, threads), fill.by_expert()))
                else:
                    self._pack(fill, fill.operand, threads, (fill.tensor, fill.out), workers, count)
                bar.update(fill.out.nbytes)
        self._fills.clear()

    def _pack(
        self,
        fill: _Fill,
        operand: Operand,
        threads: ThreadPool,
        matrix: tuple[Weight, NDArray[Any]],
        workers: Executor | None = None,
        share_count: int = 1,
    ) -> None:
        tensor, out = matrix
        data = self._checkpoint.read(tensor)
        pack = partial(packing.pack, out, operand, data, tensor.shape[1], threads)
        shares = packing.shares(tensor.shape[0], tensor.shape[1], share_count)
        try:
            list(workers.map(pack, shares) if workers and len(shares) > 1 else map(pack, shares))
        except OverflowError:
            raise too_large(tensor, operand.format) from None
        if fill.orders is not None:
            fill.orders[tensor.expert or 0] = np.asarray(cast(Blocks, data[:1]).order)

    def _in_order(self) -> list[_Fill]:
        """The largest tensor comes first, so that any whole copy of it is held while most of the arena is untouched."""
        return sorted(self._fills, key=lambda fill: -prod(fill.tensor.shape))

    def _reserve(self, layer: Linear, weights: list[Weight]) -> PackedWeights:
        shared = self._operand_for(weights[0])
        counts = [host().panels(weight.shape[0]) for weight in weights]
        shape = (weights[0].experts, sum(counts)) if weights[0].experts else (sum(counts),)
        blocks = -(-layer.inputs // BLOCK)
        if all(weight in self._header_sizes for weight in weights):
            shared = replace(shared, compressed=True)
            header = max(self._header_sizes[weight] for weight in weights)
            panels = self.arena.zeros((*shape, header + blocks * shared.block.itemsize), np.uint8)
        else:
            panels = self.arena.zeros((*shape, blocks), shared.block)
        bias = self.arena.zeros(
            (1, host().panel) if weights[0].experts and not layer.biases else (*shape, host().panel)
        )
        orders = None
        if shared.format.reordered:
            orders = self.arena.zeros((weights[0].experts or 1, layer.inputs), np.int64)
        for part, weight in enumerate(weights):
            own = slice(part, None, len(weights)) if layer.gated else slice(sum(counts[:part]), sum(counts[: part + 1]))
            self._fills.append(_Fill(weight, panels[..., own, :], shared, orders))
            if layer.biases:
                self._fills.append(_Fill(layer.biases[layer.weights.index(weight)], bias[..., own, :]))
        return PackedWeights(weights, shared, panels, bias, orders)
