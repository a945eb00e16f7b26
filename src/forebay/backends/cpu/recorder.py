"""The operations protocol on a CPU: each operation appends instructions to a program, over preallocated buffers."""

import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from forebay.backends.cpu.arena import Arena
from forebay.backends.cpu.attention import AttentionRecorder
from forebay.backends.cpu.batch import CpuBatch
from forebay.backends.cpu.experts import ExpertRecorder
from forebay.backends.cpu.kv import CpuKvCache
from forebay.backends.cpu.loras import CpuLoras
from forebay.backends.cpu.operands import ADAPTER
from forebay.backends.cpu.program import Argument, Grid, Program, RowCount
from forebay.backends.cpu.recurrent import CpuStates
from forebay.backends.cpu.staging import MIN_BLOCK_ROWS, block_rows, product_floats
from forebay.backends.cpu.target import ADD, MULTIPLY, OVERWRITE, host
from forebay.backends.cpu.weights import CpuWeights, PackedWeights
from forebay.models.adapters.lora_layout import padded
from forebay.models.experts import Experts
from forebay.models.layers import Activation, Attention, Clamp, KvSource, Linear, Norm, Standardization, Weight, name_of
from forebay.models.recurrent import Convolution, Scan
from forebay.models.weights.formats import BLOCK


@dataclass(eq=False)
class CpuValue:
    """Rows of `width` floats. Each row is padded, so that a kernel may read a whole vector at any of its columns."""

    buffer: NDArray[np.float32]
    width: int

    @property
    def stride(self) -> int:
        return int(self.buffer.shape[1])


class Recorder:
    """Records the operations that a model calls as a `program`, whose runs may have up to `max_rows` rows."""

    def __init__(
        self,
        weights: CpuWeights,
        kv: CpuKvCache,
        batch: CpuBatch,
        workspace: Arena,
        loras: CpuLoras,
        max_rows: int,
        states: CpuStates | None = None,
    ) -> None:
        self.program = Program()
        self._weights = weights
        self._kv = kv
        self._batch = batch
        self._workspace = workspace
        self._loras = loras
        self._max_rows = max_rows
        self._states = states
        self._free_buffers: defaultdict[int, list[NDArray[np.float32]]] = defaultdict(list)
        self._attention = AttentionRecorder(self.program, weights, kv, batch, workspace, max_rows)
        self._experts = ExpertRecorder(self.program, weights, workspace, max_rows)

    def value(self, width: int) -> CpuValue:
        """Return a new value. Once the model drops it, no later operation can name it, so its buffer is used again."""
        free = self._free_buffers[width]
        buffer = free.pop() if free else self._workspace.zeros((self._max_rows, host().padded(width) + host().panel))
        value = CpuValue(buffer, width)
        weakref.finalize(value, free.append, buffer).atexit = False
        return value

    def take(self) -> Program:
        """Return what has been recorded so far as a program of its own. Later programs may run over other rows."""
        self._attention.forget_angles()
        return self.program.take()

    def embed_tokens(self, table: Linear, embeds_scale: float = 1.0) -> CpuValue:
        out = self._embed(self._batch.ids, table, None, embeds_scale)
        self._batch.embeddings = out.buffer[:, : out.width]
        return out

    def embed_positions(self, table: Linear, residual: CpuValue) -> CpuValue:
        return self._embed(self._batch.positions, table, residual)

    def embed_segments(self, table: Linear, residual: CpuValue) -> CpuValue:
        return self._embed(self._batch.segments, table, residual)

    def embed_again(self, table: Linear, stand_in: int, residual: CpuValue) -> CpuValue:
        self._batch.stand_in = stand_in
        return self._embed(self._batch.second_ids, table, residual)

    def add_deepstack(self, x: CpuValue, level: int, levels: int) -> CpuValue:
        sources, features = self._batch.deepstack(levels * x.width)
        self.program.add(
            f"DeepStack level {level}",
            "add_rows",
            Grid(rows=16),
            x=x.buffer,
            stride=x.stride,
            width=x.width,
            rows=sources,
            terms=features[:, level * x.width :],
            term_stride=features.strides[0] // features.itemsize,
        )
        return x

    def multiply(self, x: CpuValue, factors: CpuValue, first_column: int) -> CpuValue:
        return self._times("elementwise product", x, factors.buffer[:, first_column:], factors.stride)

    def scale(self, x: CpuValue, factor: Weight) -> CpuValue:
        return self._times(factor.name, x, self._weights.vector(factor, 1), 0)

    def clamp(self, parts: Sequence[tuple[CpuValue, Clamp]]) -> CpuValue:
        out = self.value(sum(x.width for x, _ in parts))
        column = 0
        for x, layer in parts:
            self.program.add(
                name_of(layer.low, layer.high),
                "clamp",
                Grid(rows=16, min_rows=1),
                x=x.buffer,
                stride=x.stride,
                width=x.width,
                low=self._weights.vector(layer.low, 1),
                high=self._weights.vector(layer.high, 1),
                activation=layer.activation,
                out=out.buffer[:, column:],
                out_stride=out.stride,
            )
            column += x.width
        return out

    def standardize(self, x: CpuValue, layer: Standardization) -> CpuValue:
        out = self.value(x.width)
        self.program.add(
            "standardization",
            "standardize",
            Grid(rows=8, min_rows=1),
            x=x.buffer,
            stride=x.stride,
            width=x.width,
            factor=float(layer.factor),
            bias=self._weights.vector(layer.bias, x.width),
            scale=self._weights.vector(layer.scale, x.width),
            has_scale=layer.scale is not None,
            zeros=self._weights.vector(None, x.width),
            eps=float(layer.eps),
            out=out.buffer,
        )
        return out

    def norm(self, x: CpuValue, layer: Norm, residual: CpuValue | None = None) -> CpuValue:
        out = self.value(x.width)
        self._norm(x.buffer, x.stride, layer, x.width // layer.gain.shape[0], out.buffer, residual)
        return out

    def linear(
        self, x: CpuValue, layer: Linear, residual: CpuValue | None = None, norm: Norm | None = None
    ) -> CpuValue:
        """Weights that cannot share a product get one each, in order, so that each covers the last one's padding."""
        if norm and not self._can_fuse(norm, layer):
            return self.linear(self.norm(x, norm), layer, residual)
        norm_arguments = self._fused(norm)
        out = self.value(layer.outputs)
        column = 0
        for packed in self._weights.packed(layer):
            operand = packed.operand
            # A gated layer is one product of both its weights, or else a second product multiplies the first.
            gated = layer.gated and len(packed.weights) == 2
            if layer.gated and packed.weights[0] is not layer.weights[0]:
                activation = Activation.NONE
                scale = 1.0
                combine = MULTIPLY
            else:
                activation = layer.activation
                scale = float(layer.scale)
                combine = ADD if residual else OVERWRITE
            rows = block_rows(operand, layer.inputs)
            deltas = self._adapt(x, packed, gated)
            left = self._in_order_of(packed, x)
            self.program.add(
                name_of(*packed.weights),
                f"linear_{operand.name}",
                Grid(rows, groups=len(packed.panels) // (2 if gated else 1), min_rows=min(rows, MIN_BLOCK_ROWS)),
                scratch_floats=layer.inputs + BLOCK + product_floats(operand, rows, layer.inputs),
                x=left.buffer,
                x_stride=left.stride,
                inputs=layer.inputs,
                weights=packed.panels,
                bias=packed.bias,
                activation=activation,
                gated=gated,
                scale=scale,
                cap=float(layer.cap or 0),
                other=(residual or out).buffer[:, column:],
                combine=combine,
                out=out.buffer[:, column:],
                out_stride=out.stride,
                **deltas,
                **norm_arguments,
            )
            if not layer.gated:
                column += sum(weight.shape[0] for weight in packed.weights)
        return out

    def experts(
        self,
        x: CpuValue,
        logits: CpuValue,
        layer: Experts,
        shared: CpuValue | None = None,
        residual: CpuValue | None = None,
    ) -> CpuValue:
        out = self.value(layer.last.outputs)
        shared_rows = shared.buffer if shared else None
        residual_rows = residual.buffer if residual else None
        self._experts.record(x.buffer, logits.buffer, layer, shared_rows, residual_rows, out.buffer)
        return out

    def convolve(self, projected: CpuValue, layer: Convolution) -> CpuValue:
        assert self._states, "Only a model's body mixes tokens."
        out = self.value(layer.channels)
        self._states.convolve(self.program, projected.buffer, layer, out.buffer)
        return out

    def scan(self, convolved: CpuValue, projected: CpuValue, layer: Scan) -> CpuValue:
        assert self._states, "Only a model's body mixes tokens."
        out = self.value(layer.width)
        self._states.scan(self.program, convolved.buffer, projected.buffer, layer, out.buffer)
        return out

    def attention(self, qkv: CpuValue, layer: Attention) -> CpuValue:
        keys = qkv.buffer[:, layer.first_key :]
        values = qkv.buffer[:, layer.first_value :]
        if layer.writes_kv and layer.value_norm_eps is not None:
            # The keys' norm works in place, so values that are taken from the keys need a buffer of their own.
            normed = self.value(qkv.width) if layer.kv_source is KvSource.KEYS_AS_VALUES else None
            values = self._norm_values(values, qkv.stride, layer, normed.buffer if normed else values)
        if layer.query_norm:
            self._norm(qkv.buffer, qkv.stride, layer.query_norm, layer.heads, qkv.buffer, run_stride=layer.query_stride)
        if layer.writes_kv and layer.key_norm:
            self._norm(keys, qkv.stride, layer.key_norm, layer.kv_heads, keys)
        out = self.value(layer.heads * layer.head_size)
        self._attention.record(qkv.buffer, values, layer, out.buffer)
        return out

    def write_kv(self, kv: CpuValue, layer: Attention) -> None:
        values = kv.buffer[:, layer.kv_heads * layer.head_size :]
        if layer.value_norm_eps is not None:
            self._norm_values(values, kv.stride, layer, values)
        if layer.key_norm:
            self._norm(kv.buffer, kv.stride, layer.key_norm, layer.kv_heads, kv.buffer)
        self._attention.write(kv.buffer, values, kv.stride, layer)

    def _can_fuse(self, norm: Norm, layer: Linear) -> bool:
        """Adapters and reordering read the normalized rows before the product does."""
        adapted = layer.weights[0] in self._loras.weight_indices
        reordered = any(packed.orders is not None for packed in self._weights.packed(layer))
        return norm.gain.shape[0] == layer.inputs and not adapted and not reordered

    def _fused(self, norm: Norm | None) -> dict[str, Argument]:
        """Return the arguments through which a product normalizes its rows."""
        if not norm:
            return dict.fromkeys(("normed", "gain", "base", "norm_bias", "centred", "eps"), 0)
        width = norm.gain.shape[0]
        return {
            "normed": True,
            "gain": self._weights.vector(norm.gain, width),
            "base": float(norm.base),
            "norm_bias": self._weights.vector(norm.bias, width),
            "centred": norm.centres,
            "eps": float(norm.eps),
        }

    def _in_order_of(self, packed: PackedWeights, x: CpuValue) -> CpuValue:
        """Return x with its columns in the order in which the weights store their inputs."""
        if packed.orders is None:
            return x
        out = self.value(x.width)
        self.program.add(
            f"{name_of(*packed.weights)}: reordering",
            "reorder",
            Grid(rows=8, min_rows=1),
            x=x.buffer,
            x_stride=x.stride,
            order=packed.orders,
            inputs=packed.orders.shape[1],
            out=out.buffer,
            out_stride=out.stride,
        )
        return out

    def _adapt(self, x: CpuValue, packed: PackedWeights, gated: bool) -> dict[str, Argument]:
        """Record what adapters add to a product, and return the arguments through which the product finds that."""
        target = host()
        loras = self._loras
        if packed.weights[0] not in loras.weight_indices:
            return {"deltas": 0, "delta_stride": 0, "adapted": 0}
        deltas: dict[str, Argument] = {
            "deltas": loras.deltas,
            "delta_stride": loras.deltas.shape[1],
            "adapted": loras.adapted,
        }
        counts = [target.panels(weight.shape[0]) for weight in packed.weights]
        places = [(part, 2, count) if gated else (sum(counts[:part]), 1, count) for part, count in enumerate(counts)]
        self.program.add(
            f"{name_of(*packed.weights)}: adapters",
            f"adapt_{ADAPTER.name}",
            Grid(rows=1, groups=len(counts), count=RowCount.LORA_RUNS),
            scratch_floats=target.rows * (padded(x.width) + target.panel + loras.max_rank),
            like=0,
            runs=loras.runs,
            x=x.buffer,
            x_stride=x.stride,
            inputs=x.width,
            first=loras.weight_indices[packed.weights[0]],
            weights=len(counts),
            places=np.array(places, np.int64),
            **deltas,
        )
        return deltas

    def _embed(
        self, ids: NDArray[np.int64], table: Linear, residual: CpuValue | None, embeds_scale: float = 1.0
    ) -> CpuValue:
        [packed] = self._weights.packed(table)
        out = self.value(table.inputs)
        self.program.add(
            f"{name_of(*table.weights)}: look-up",
            f"embed_{packed.operand.name}",
            Grid(rows=4, min_rows=1),
            scratch_floats=2 * BLOCK * host().panel,
            ids=ids,
            weights=packed.panels,
            last=table.outputs - 1,
            width=table.inputs,
            scale=float(table.scale),
            embeds_scale=float(embeds_scale),
            residual=(residual or out).buffer,
            has_residual=residual is not None,
            out=out.buffer,
            out_stride=out.stride,
        )
        return out

    def _times(self, name: str, x: CpuValue, factors: NDArray[np.float32], factor_stride: int) -> CpuValue:
        out = self.value(x.width)
        self.program.add(
            name,
            "times",
            Grid(rows=16, min_rows=1),
            x=x.buffer,
            stride=x.stride,
            width=x.width,
            factors=factors,
            factor_stride=factor_stride,
            out=out.buffer,
        )
        return out

    def _norm(
        self,
        x: NDArray[np.float32],
        stride: int,
        layer: Norm,
        runs: int,
        out: NDArray[np.float32],
        residual: CpuValue | None = None,
        run_stride: int | None = None,
    ) -> None:
        width = layer.gain.shape[0]
        self.program.add(
            name_of(layer.gain),
            "norm",
            Grid(rows=8, groups=runs, min_rows=1),
            x=x,
            stride=stride,
            width=width,
            run_stride=run_stride or width,
            gain=self._weights.vector(layer.gain, width),
            bias=self._weights.vector(layer.bias, width),
            centred=layer.centres,
            base=float(layer.base),
            eps=float(layer.eps),
            residual=residual.buffer if residual else out,
            has_residual=residual is not None,
            out=out,
        )

    def _norm_values(
        self, values: NDArray[np.float32], stride: int, layer: Attention, out: NDArray[np.float32]
    ) -> NDArray[np.float32]:
        zeros = self._weights.vector(None, layer.head_size)
        self.program.add(
            f"layer {layer.layer}: norm of values",
            "norm",
            Grid(rows=8, groups=layer.kv_heads, min_rows=1),
            x=values,
            stride=stride,
            width=layer.head_size,
            run_stride=layer.head_size,
            gain=zeros,
            bias=zeros,
            centred=False,
            base=1.0,
            eps=float(layer.value_norm_eps or 0),
            residual=out,
            has_residual=False,
            out=out,
        )
        return out
