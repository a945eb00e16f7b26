"""Matrix products and embedding look-ups over packed weights, and the packing itself.

A matrix is stored as panels of PANEL outputs, each [inputs, PANEL], so a product reads it once, front to back.
"""

from forebay.backends.cpu.kernels.native import Floats, Ints, Job, Stored, function, inline, kernel
from forebay.backends.cpu.kernels.tile import ROWS, Tile, accumulate, split, staged, store_tile, with_tile
from forebay.backends.cpu.kernels.vector import (
    LOG2_E,
    PANEL,
    Vector,
    exp2,
    fma,
    item_bytes,
    load,
    maximum,
    minimum,
    store,
)
from forebay.backends.cpu.target import SEGMENT
from forebay.models.ops import Activation

SILU, GELU_TANH, RELU = int(Activation.SILU), int(Activation.GELU_TANH), int(Activation.RELU)
WIDTHS = "bfloat16", "float16", "float32"
LOOKAHEAD = 4096
"""Bytes that a lone tile prefetches ahead of itself."""


@inline
def _times_sigmoid(x: Vector, of: Vector) -> Vector:
    return x / (exp2(minimum(of * -LOG2_E, 126.0)) + 1.0)


@inline
def _activate(x: Vector, activation: int) -> Vector:
    if activation == SILU:
        return _times_sigmoid(x, x)
    if activation == GELU_TANH:  # (1 + tanh(u)) / 2 is sigmoid(2u).
        return _times_sigmoid(x, x * fma(x * x, 0.044715, 1.0) * 1.5957691216057308)
    if activation == RELU:
        return maximum(x, 0.0)
    return x


@function
def _multiply(
    tile: Tile, x: Floats, rows: int, panel: Stored, depth: int, ahead: Stored, pace: int, out: Floats
) -> None:
    for k in range(0, depth, SEGMENT):
        later = ahead + k * pace // item_bytes(panel)
        tile = accumulate(tile, x + staged(0, k, rows), panel + k * PANEL, min(SEGMENT, depth - k), later, pace)
    store_tile(tile, out, PANEL)


@kernel(*WIDTHS)
def linear(
    job: Job,
    x: Floats,
    x_stride: int,
    inputs: int,
    weights: Stored,
    bias: Floats,
    activation: int,
    gated: int,
    residual: Floats,
    has_residual: int,
    out: Floats,
    out_stride: int,
) -> None:
    """One panel of outputs. When gated, it comes from two neighbouring panels of weights."""
    rows = job.last - job.first
    sums, left = job.scratch, job.scratch + 2 * ROWS * PANEL
    if job.fresh:
        for row in range(rows):
            for k in range(0, inputs, PANEL):
                store(left + staged(row, k, rows), load(x + (job.first + row) * x_stride + k))

    parts, size = 1 + gated, inputs * PANEL
    tiles = (rows + ROWS - 1) // ROWS
    pace = max(1, PANEL * item_bytes(weights) // tiles)
    for index in range(tiles):
        low, high = split(rows, tiles, index)
        for part in range(parts):
            panel = weights + (job.group * parts + part) * size
            # Several tiles share out the prefetching of the next job's weights, so memory never waits for arithmetic.
            ahead = panel + (parts * size + size * index // tiles if tiles > 1 else LOOKAHEAD // item_bytes(weights))
            arguments = (left + staged(low, 0, rows), rows, panel, inputs, ahead, pace, sums + part * ROWS * PANEL)
            with_tile(_multiply, high - low, arguments)
        for row in range(high - low):
            offsets = bias + job.group * parts * PANEL
            y = _activate(load(sums + row * PANEL) + load(offsets), activation)
            if gated:
                y = y * (load(sums + (ROWS + row) * PANEL) + load(offsets + PANEL))
            place = (job.first + low + row) * out_stride + job.group * PANEL
            store(out + place, y + load(residual + place) if has_residual else y)


@kernel(*WIDTHS)
def embed(
    job: Job, ids: Ints, weights: Stored, width: int, residual: Floats, has_residual: int, out: Floats, out_stride: int
) -> None:
    """Look rows up in a packed matrix, so that a tied head needs no second copy. A negative id keeps its row."""
    for row in range(job.first, job.last):
        if ids[row] < 0:
            continue
        panel, lane = weights + ids[row] // PANEL * width * PANEL, ids[row] % PANEL
        for k in range(width):
            store(job.scratch + k * PANEL, load(panel + k * PANEL))
        for k in range(width):
            value, place = job.scratch[k * PANEL + lane], row * out_stride + k
            out[place] = value + residual[place] if has_residual else value


@kernel(*WIDTHS)
def pack(job: Job, source: Stored, row_step: int, column_step: int, inputs: int, places: Ints, out: Stored) -> None:
    """Write each row of `source` down a lane of a panel, starting at its place."""
    for start in range(0, inputs, 64):  # Short runs keep the lines being written in the first-level cache.
        for row in range(job.first, job.last):
            values, lane = source + row * row_step, out + places[row]
            for k in range(start, min(inputs, start + 64)):
                lane[k * PANEL] = values[k * column_step]
