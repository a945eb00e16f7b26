"""Rotary embeddings, writing KV, and paged attention.

A token's key or value is 16-bit integers and a float32 scale of its own. That has a tenth of float16's error,
which moved SmolLM2's logits by up to 0.06, for 3% more memory. Float32 KV has the same layout.

Within a page, one head of one layer is the scales of the keys and of the values, then keys as
[PAGE / PANEL, head_size, PANEL], then values as [padded head_size / PANEL, PAGE, PANEL]. Both are panels,
so attention runs on the same tile as the weights do.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from forebay.backends.cpu.kernels.native import Floats, Ints, Job, Stored, function, inline, kernel
from forebay.backends.cpu.kernels.tile import (
    ROWS,
    Tile,
    accumulate,
    load_tile,
    scale_tile,
    split,
    staged,
    store_tile,
    with_tile,
)
from forebay.backends.cpu.kernels.vector import (
    LOG2_E,
    PANEL,
    Vector,
    exp2,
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
from forebay.backends.cpu.target import LOWEST, PAGE, QUERY_ROWS, SCALES, SEGMENT, STRIDE

WIDTHS = "int16", "float32"
SPAN = 256
"""Softmax is rescaled at multiples of this absolute position, wherever the prompt was cut. Its scores fit in L1."""


class Head(NamedTuple):
    """One head's KV in one layer, for one sequence."""

    first_page: Stored
    page_stride: int
    pages: Ints
    last_page: int
    size: int


@kernel()
def angles(
    job: Job, positions: Ints, frequencies: Floats, half: int, magnitude: float, out: Floats, stride: int
) -> None:
    """Each row is the cosines of a token's angles, then their sines."""
    for row in range(job.first, job.last):
        for i in range(half):
            angle = np.float32(positions[row]) * frequencies[i]
            out[row * stride + i] = math.cos(angle) * magnitude
            out[row * stride + half + i] = math.sin(angle) * magnitude


@inline
def _rotate(x: Floats, turns: Floats, half: int) -> None:
    for i in range(0, half, PANEL):
        a, b, cos, sin = load(x + i), load(x + half + i), load(turns + i), load(turns + half + i)
        store_first(x + i, a * cos - b * sin, half - i)
        store_first(x + half + i, b * cos + a * sin, half - i)


@inline
def _narrow(x: Floats, size: int, out: Stored, step: int) -> Any:
    """Write x over its scale, a vector every `step`, and return the scale. Both are finite whatever x holds."""
    top = splat(1e-12)
    for i in range(0, size, PANEL):
        values = keep(load(x + i), 0, size - i, 0.0)
        top = maximum(values, maximum(values * -1.0, top))
    scale = largest(minimum(top, 1e30)) / np.float32(32767)
    for i in range(0, size, PANEL):
        values = keep(load(x + i), 0, size - i, 0.0) / scale
        store(out + i // PANEL * step, maximum(minimum(values, 32767.0), -32767.0))
    return scale


@kernel(*WIDTHS)
def write_kv(
    job: Job,
    qkv: Floats,
    stride: int,
    heads: int,
    kv_heads: int,
    size: int,
    turns: Floats,
    turns_stride: int,
    rotates: int,
    slots: Ints,
    kv: Stored,
    page_stride: int,
    head_stride: int,
) -> None:
    """Rotate one KV head's queries and key in place, and store its key and value in the token's slot."""
    group, narrowed = heads // kv_heads, recast(job.scratch, kv)
    for row in range(job.first, job.last):
        key = qkv + row * stride + (heads + job.group) * size
        value = key + kv_heads * size
        if rotates:
            _rotate(key, turns + row * turns_stride, size // 2)
            for head in range(job.group * group, (job.group + 1) * group):
                _rotate(qkv + row * stride + head * size, turns + row * turns_stride, size // 2)
        page, slot = kv + slots[row] // PAGE * page_stride + job.group * head_stride, slots[row] % PAGE
        scales = recast(page, qkv)
        scales[slot] = _narrow(key, size, narrowed, PANEL)
        scales[PAGE + slot] = _narrow(value, size, page + SCALES + PAGE * size + slot * PANEL, PAGE * PANEL)
        lane = page + SCALES + slot // PANEL * size * PANEL + slot % PANEL
        for i in range(size):
            lane[i * PANEL] = narrowed[i]


@inline
def _page(head: Head, position: int) -> Stored:
    page: int = head.pages[min(position // PAGE, head.last_page)]
    return head.first_page + page * head.page_stride


@inline
def _values(head: Head, position: int, d: int) -> Stored:
    return _page(head, position) + SCALES + (head.size + d) * PAGE


# Pages are scattered, so both loops below prefetch the panel that is read next: a decode's attention is 25% faster.


@function
def _score_keys(zeros: Tile, queries: Floats, head: Head, start: int, stop: int, scores: Floats) -> None:
    """Row ROWS of `scores` receives the values' scales, which lie beside the keys' own."""
    pace = PANEL * item_bytes(head.first_page)
    for position in range(start, stop, PANEL):
        page, panel, tile = _page(head, position), position % PAGE * head.size, zeros
        ahead = _page(head, position + PAGE) + panel if position + PAGE < stop else _values(head, start, 0)
        for d in range(0, head.size, SEGMENT):
            keys, left = page + SCALES + panel + d * PANEL, queries + staged(0, d, QUERY_ROWS)
            tile = accumulate(tile, left, keys, min(SEGMENT, head.size - d), ahead, pace)
        scales = recast(page, scores) + position % PAGE
        store_tile(scale_tile(tile, load(scales)), scores + position % SPAN, STRIDE)
        store(scores + ROWS * STRIDE + position % SPAN, load(scales + PAGE))


@function
def _weigh_values(like: Tile, weights: Floats, head: Head, start: int, stop: int, sums: Floats, width: int) -> None:
    pace = PANEL * item_bytes(head.first_page)
    for d in range(0, width, PANEL):
        tile = load_tile(like, sums + d, width)
        afterwards = _values(head, start, d + PANEL) if d + PANEL < width else _page(head, stop)
        for position in range(start, stop, PAGE):
            ahead = _values(head, position + PAGE, d) if position + PAGE < stop else afterwards
            depth = min(PAGE, stop - position)  # Later slots may hold anything, and 0 * NaN is NaN.
            tile = accumulate(tile, weights + position % SPAN, _values(head, position, d), depth, ahead, pace)
        store_tile(tile, sums + d, width)


@inline
def _soften(scores: Floats, scales: Floats, start: int, stop: int, low: int, high: int, state: Floats) -> Vector:
    """Turn one query's scores into weights for the stored values, zero outside low to high.

    `state` is the running total of the weights in each lane, then the running maximum of the scores.
    Returns the factor by which the sums of earlier spans shrink.
    """
    before = load(state + PANEL)
    top = before
    for i in range(start, stop, PANEL):
        if i < low or i + PANEL > high:
            store(scores + i, keep(load(scores + i), low - i, high - i, -np.inf))
        top = maximum(load(scores + i), top)
    top = splat(largest(top))
    shrink = exp2(before - top)
    mass = load(state) * shrink
    for i in range(start, stop, PANEL):
        weights = exp2(load(scores + i) - top)
        store(scores + i, weights * load(scales + i))
        mass = mass + weights
    store(state, mass)
    store(state + PANEL, top)
    return shrink


@kernel(*WIDTHS)
def attend(
    job: Job,
    blocks: Ints,
    positions: Ints,
    page_tables: Ints,
    qkv: Floats,
    stride: int,
    group: int,
    size: int,
    scale: float,
    window: int,
    kv: Stored,
    page_stride: int,
    head_stride: int,
    out: Floats,
    out_stride: int,
) -> None:
    """One block: (KV head, first query, queries, start of the page table). Query q is token q // group of the step."""
    block = blocks + 4 * job.first
    kv_head, first, count = block[0], block[1], block[2]
    width = (size + PANEL - 1) // PANEL * PANEL
    ends = recast(job.scratch, blocks)
    states = job.scratch + 2 * QUERY_ROWS
    sums = states + QUERY_ROWS * 2 * PANEL
    scores = sums + QUERY_ROWS * width
    queries = scores + (ROWS + 1) * STRIDE
    for row in range(count):
        token, member = (first + row) // group, (first + row) % group
        ends[row] = positions[token] + 1
        store(states + row * 2 * PANEL, splat(0.0))
        store(states + row * 2 * PANEL + PANEL, splat(LOWEST))
        for d in range(0, size, PANEL):
            query = load(qkv + token * stride + (kv_head * group + member) * size + d)
            store(queries + staged(row, d, QUERY_ROWS), query * (scale * LOG2_E))
            store(sums + row * width + d, splat(0.0))

    head = Head(kv + kv_head * head_stride, page_stride, page_tables + block[3], (ends[count - 1] - 1) // PAGE, size)
    tiles = (count + ROWS - 1) // ROWS
    for span in range(max(0, ends[0] - window) // SPAN * SPAN, ends[count - 1], SPAN):
        for index in range(tiles):
            low, high = split(count, tiles, index)
            start, stop = max(span, (ends[low] - window) // PAGE * PAGE), min(span + SPAN, ends[high - 1])
            if start >= stop:
                continue
            with_tile(_score_keys, high - low, (queries + low * STRIDE, head, start, stop, scores))
            for row in range(low, high):
                own, scales = scores + ((row - low) * STRIDE - span), scores + (ROWS * STRIDE - span)
                shrink = _soften(own, scales, start, stop, ends[row] - window, ends[row], states + row * 2 * PANEL)
                for place in range(row * width, (row + 1) * width, PANEL):
                    store(sums + place, load(sums + place) * shrink)
            with_tile(_weigh_values, high - low, (scores, head, start, stop, sums + low * width, width))

    for row in range(count):
        token, member = (first + row) // group, (first + row) % group
        share = np.float32(1) / total(load(states + row * 2 * PANEL))
        for d in range(0, size, PANEL):
            place = out + token * out_stride + (kv_head * group + member) * size + d
            store_first(place, load(sums + row * width + d) * share, size - d)
