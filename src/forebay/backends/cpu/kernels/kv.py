"""Rotary embeddings, and writing KV.

A token's key or value is 16-bit integers and a float32 scale of its own. That has a tenth of float16's error,
which moved SmolLM2's logits by up to 0.06, for 3% more memory. Float32 and 8-bit KV have the same layout.

Within a page, one head of one layer is the scales of the keys and of the values, then keys as PAGE / PANEL panels of
head_size depths, then values as padded head_size / PANEL panels of PAGE depths. So attention runs on the same tile as
the weights do.
"""

import math
from typing import Any

import numpy as np

from forebay.backends.cpu.kernels.attention_tile import prefetch, store_depth, store_lane
from forebay.backends.cpu.kernels.native import Floats, Ints, KernelJob, Stored, inline, kernel
from forebay.backends.cpu.kernels.stored import step_depth, sums_integers
from forebay.backends.cpu.kernels.vector import (
    PANEL,
    Vector,
    fma,
    item_bytes,
    keep,
    largest,
    load,
    maximum,
    minimum,
    recast,
    splat,
    store,
    store_first,
    total,
)
from forebay.backends.cpu.operands import kv_operands
from forebay.backends.cpu.target import PAGE, SCALES

LENGTH = np.float32(46_000)
"""A query and a key of 16-bit integers are each at most this long, so that their product cannot overflow."""
ROWS_AHEAD = 2
"""One head's rows lie too far apart for the CPU to prefetch them by itself."""


@kernel()
def angles(
    job: KernelJob,
    positions: Ints,
    axis_starts: Ints,
    frequencies: Floats,
    half: int,
    magnitude: float,
    out: Floats,
    stride: int,
) -> None:
    """Write each token's row: the cosines of its angles, then their sines.

    The positions that go with frequency i begin at axis_starts[i].
    """
    for row in range(job.first, job.last):
        for i in range(half):
            angle = np.float32(positions[axis_starts[i] + row]) * frequencies[i]
            out[row * stride + i] = math.cos(angle) * magnitude
            out[row * stride + half + i] = math.sin(angle) * magnitude


@inline
def rotate(x: Floats, size: int, cos_sin: Floats, half: int, out: Floats) -> None:
    """Copy a head to `out`, with its first 2 * half values rotated."""
    for i in range(2 * half // PANEL * PANEL, size, PANEL):
        store(out + i, load(x + i))
    for i in range(0, half, PANEL):
        a = load(x + i)
        b = load(x + half + i)
        cos = load(cos_sin + i)
        sin = load(cos_sin + half + i)
        store_first(out + i, a * cos - b * sin, half - i)
        store_first(out + half + i, b * cos + a * sin, half - i)


@inline
def measure(x: Floats, size: int) -> tuple[Any, Any]:
    """Return x's largest magnitude, which is finite and positive whatever x holds, and x's length."""
    top = splat(1e-12)
    squares = splat(0.0)
    for i in range(0, size, PANEL):
        values = keep(load(x + i), 0, size - i, 0.0)
        top = maximum(values, maximum(values * -1.0, top))
        squares = fma(values, values, squares)
    return largest(minimum(top, 1e30)), np.sqrt(total(squares))


@inline
def key_panel(like: Stored, size: int, slot: int) -> int:
    """Return the offset in a head of the panel that holds a slot's key. Its depth is padded to an even number."""
    scales: int = SCALES // item_bytes(like)
    return scales + slot // PANEL * PANEL * (size + size % 2)


@inline
def value_panel(like: Stored, size: int, d: int) -> int:
    """Return the offset in a head of the panel that holds columns d to d + PANEL of the values."""
    return key_panel(like, size, PAGE) + d * PAGE


@inline
def _max_code(like: Stored) -> Any:
    return np.float32(127 if item_bytes(like) == 1 else 32767)


@inline
def _scale(like: Stored, x: Floats, size: int, by_length: int) -> Any:
    """Return the value of one unit of x's codes, which is finite and positive whatever x holds."""
    top, length = measure(x, size)
    for_top = top / _max_code(like)
    return length / LENGTH if by_length and for_top < length / LENGTH < 1e30 else for_top


@inline
def _codes(like: Stored, x: Floats, count: int, scale: Any) -> Vector:
    """Return the first `count` of x divided by the scale, and then zeros. All are finite whatever x holds."""
    return maximum(minimum(keep(load(x), 0, count, 0.0) / scale, _max_code(like)), -_max_code(like))


@inline
def _prefetch_slot(head: Stored, size: int, slot: int) -> None:
    prefetch(head, SCALES // item_bytes(head))
    prefetch(head + key_panel(head, size, slot), PANEL * size)
    step = step_depth(head) * PANEL
    for d in range(0, size, PANEL):
        prefetch(head + value_panel(head, size, d) + slot // step_depth(head) * step, step)


@kernel(*kv_operands())
def write_kv(
    job: KernelJob,
    keys: Floats,
    values: Floats,
    stride: int,
    size: int,
    cos_sin: Floats,
    cos_sin_stride: int,
    half: int,
    slots: Ints,
    kv: Stored,
    page_stride: int,
    head_stride: int,
) -> None:
    """Store one KV head's rotated key and its value in each token's slot."""
    rotated = job.scratch
    first_head = kv + job.group * head_stride
    for row in range(job.first, job.last):
        key = keys + row * stride + job.group * size
        value = values + row * stride + job.group * size
        head = first_head + slots[row] // PAGE * page_stride
        slot = slots[row] % PAGE
        prefetch(key + ROWS_AHEAD * stride, size)
        prefetch(value + ROWS_AHEAD * stride, size)
        if row + 1 < job.last and slots[row + 1] // PAGE != slots[row] // PAGE:
            _prefetch_slot(first_head + slots[row + 1] // PAGE * page_stride, size, slots[row + 1] % PAGE)
        rotate(key, size, cos_sin + row * cos_sin_stride, half, rotated)
        key_scale = _scale(kv, rotated, size, sums_integers(kv))
        value_scale = _scale(kv, value, size, 0)
        scales = recast(head, keys)
        scales[slot] = key_scale
        scales[PAGE + slot] = value_scale
        for d in range(0, size, PANEL):
            store_depth(head + value_panel(kv, size, d), slot, _codes(kv, value + d, size - d, value_scale))
            key_codes = _codes(kv, rotated + d, size - d, key_scale)
            store_lane(head + key_panel(kv, size, slot) + d * PANEL, slot % PANEL, key_codes, size - d)
