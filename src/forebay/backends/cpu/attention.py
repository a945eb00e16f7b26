"""Records a layer of attention: the KV write, then the two instructions that `attention_plan.py` describes."""

import numpy as np
from numpy.typing import NDArray

from forebay.backends.cpu.arena import Arena
from forebay.backends.cpu.batch import CpuBatch, Mask
from forebay.backends.cpu.kv import CpuKvCache
from forebay.backends.cpu.program import Argument, Grid, Program, RowCount
from forebay.backends.cpu.target import PAGE, QUERY_ROWS, SPAN, SPAN_STRIDE, host
from forebay.backends.cpu.weights import CpuWeights
from forebay.models.layers import Alibi, Attention, LocalMask, PositionBias, Rotary

NO_WINDOW = 1 << 30
"""This window is wider than any context, and still fits the 32-bit lanes that masks are computed in."""
Rows = NDArray[np.float32]


class AttentionRecorder:
    """Adds layers of attention to `program`, whose runs may have up to `max_rows` tokens."""

    def __init__(
        self, program: Program, weights: CpuWeights, kv: CpuKvCache, batch: CpuBatch, workspace: Arena, max_rows: int
    ) -> None:
        self._program = program
        self._weights = weights
        self._kv = kv
        self._batch = batch
        self._workspace = workspace
        self._max_rows = max_rows
        self._cos_sin: dict[Rotary, Rows] = {}
        self._has_angles: set[Rotary] = set()
        """The rotaries whose cosines and sines the program computes already."""
        self._biases: dict[PositionBias, dict[str, Argument]] = {}

    def record(self, qkv: Rows, values: Rows, layer: Attention, out: Rows) -> None:
        """Record `Ops.attention` after its norms. `values` has the stride of `qkv`, and is usually a part of it."""
        batch = self._batch
        size = layer.head_size
        cache_group, common = self._locate(layer, qkv, qkv.shape[1])
        if layer.writes_kv:
            self.write(qkv[:, layer.first_key :], values, qkv.shape[1], layer)
        window = min(layer.max_visible or NO_WINDOW, NO_WINDOW)
        mask = Mask(cache_group, layer.radius, layer.bidirectional_images)
        plan = batch.plan_for(mask, layer.head_shape, window)
        beta, period = layer.query_scaling or (0, 1)
        sinks = self._weights.vector(layer.sinks, layer.heads) if layer.sinks else 0
        for name, count, table in (
            ("partial attention", RowCount.PARTIAL_ATTENTION_JOBS, plan.first),
            ("attention", RowCount.ATTENTION_JOBS, plan.second),
        ):
            self._program.add(
                f"layer {layer.layer}: {name}",
                f"attend_{self._kv.operand.name}",
                Grid(rows=1, count=count),
                scratch_floats=_scratch_floats(size),
                finishes=table is plan.second,
                blocks=table.blocks,
                counts=table.counts,
                tokens=plan.tokens,
                partial_bounds=plan.partial_bounds,
                partials=plan.partials,
                last_visible=batch.last_visible(mask),
                window_ends=batch.window_ends(mask),
                page_tables=batch.page_tables,
                table_origins=batch.table_origins[cache_group],
                qkv=qkv,
                heads=layer.heads,
                group=layer.head_shape.group,
                gated=layer.gated,
                positions=batch.positions,
                beta=float(beta),
                period=period,
                sinks=sinks,
                has_sinks=layer.sinks is not None,
                scale=float(layer.scale),
                cap=float(layer.cap or 0),
                window=window,
                out=out,
                out_stride=out.shape[1],
                **self._bias(layer),
                **common,
            )

    def write(self, keys: Rows, values: Rows, stride: int, layer: Attention) -> None:
        """Record the storing of each row's keys and values."""
        cache_group, common = self._locate(layer, keys, stride)
        self._program.add(
            f"layer {layer.layer}: KV write",
            f"write_kv_{self._kv.operand.name}",
            Grid(rows=32, groups=layer.kv_heads, min_rows=8),
            scratch_floats=host().padded(layer.head_size),
            keys=keys,
            values=values,
            slots=self._batch.slots[cache_group],
            **common,
        )

    def forget_angles(self) -> None:
        """Let the next layer with rotary embeddings compute their angles again."""
        self._has_angles.clear()

    def _locate(self, layer: Attention, rows: Rows, stride: int) -> tuple[int, dict[str, Argument]]:
        """Return the index of the layer's page table, and the arguments that writing and attending both take."""
        cos_sin = self._angles(layer.rotary) if layer.rotary else rows
        cache_group, in_pages = self._kv.locate(layer)
        return cache_group, {
            "stride": stride,
            "size": layer.head_size,
            "cos_sin": cos_sin,
            "cos_sin_stride": cos_sin.shape[1],
            "half": len(layer.rotary.frequencies) if layer.rotary else 0,
            **in_pages,
        }

    def _bias(self, layer: Attention) -> dict[str, Argument]:
        """Return a position bias as a table by head and offset, and the slopes with which it goes on past its ends.

        The table ends with a whole vector of offsets over which the bias already follows those slopes.
        """
        bias = layer.position_bias
        if not bias:
            return {"bias_reach": 0, "biases": 0, "slopes": 0}
        if bias not in self._biases:
            reach = host().panel
            if isinstance(bias, Alibi):
                slopes = np.array(bias.slopes, np.float32)
                table = np.outer(slopes, np.arange(-reach, reach + 1, dtype=np.float32))
            elif isinstance(bias, LocalMask):
                reach += bias.radius + 1
                slopes = np.zeros(layer.heads, np.float32)
                table = bias.table(layer.heads, reach)
            else:
                reach += bias.max_distance
                slopes = np.zeros(layer.heads, np.float32)
                table = self._weights.gathered(bias.table, bias.buckets(reach))
            self._biases[bias] = {"bias_reach": reach, "biases": table, "slopes": slopes}
        return self._biases[bias]

    def _angles(self, rotary: Rotary) -> Rows:
        """Return each token's cosines and sines, which are computed once for all layers with the same frequencies."""
        half = len(rotary.frequencies)
        if rotary not in self._cos_sin:
            self._cos_sin[rotary] = self._workspace.zeros((self._max_rows, host().padded(2 * half) + host().panel))
        if rotary not in self._has_angles:
            self._has_angles.add(rotary)
            out = self._cos_sin[rotary]
            positions = self._batch.rotary_positions() if rotary.axes else self._batch.positions
            self._program.add(
                "rotary angles",
                "angles",
                Grid(rows=8),
                positions=positions,
                axis_starts=np.array(rotary.axes or [0] * half, np.int64) * positions.shape[-1],
                frequencies=np.array(rotary.frequencies, np.float32),
                half=half,
                magnitude=float(rotary.magnitude),
                out=out,
                stride=out.shape[1],
            )
        return self._cos_sin[rotary]


def _scratch_floats(size: int) -> int:
    """Return the size of `Scratch` in `kernels/attention.py`."""
    target = host()
    width = target.padded(size)
    by_query = 7 + width + -(-size // SPAN) * SPAN_STRIDE
    by_tile = 5 * target.panel + (target.rows + 1) * SPAN_STRIDE
    panels = 2 * SPAN // PAGE * (PAGE + width) // target.panel
    return QUERY_ROWS * by_query + by_tile + width + 2 * panels
