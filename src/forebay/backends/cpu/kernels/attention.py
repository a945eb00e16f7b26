"""Rotary embeddings, writing KV, and paged attention.

Within a page, one head of one layer is keys as [PAGE / PANEL, head_size, PANEL], then values as
[padded head_size / PANEL, PAGE, PANEL]. Both are panels, so attention runs on the same tile as the weights do.
"""

import math
from typing import NamedTuple

import numpy as np

from forebay.backends.cpu.kernels.native import Floats, Ints, Job, Stored, function, inline, kernel
from forebay.backends.cpu.kernels.tile import ROWS, Tile, accumulate, load_tile, split, staged, store_tile, with_tile
from forebay.backends.cpu.kernels.vector import (
    LOG2_E,
    PANEL,
    exp2,
    item_bytes,
    keep,
    largest,
    load,
    maximum,
    recast,
    splat,
    store,
    store_first,
    total,
)
from forebay.backends.cpu.target import LOWEST, PAGE, QUERY_ROWS, SEGMENT, STRIDE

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


@kernel("float16", "float32")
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
        for i in range(0, size, PANEL):
            store(narrowed + i, load(key + i))
            store(page + PAGE * size + i * PAGE + slot * PANEL, keep(load(value + i), 0, size - i, 0.0))
        lane = page + slot // PANEL * size * PANEL + slot % PANEL
        for i in range(size):
            lane[i * PANEL] = narrowed[i]


@inline
def _keys(head: Head, position: int) -> Stored:
    page: int = head.pages[min(position // PAGE, head.last_page)]
    return head.first_page + page * head.page_stride


@function
def _score_keys(zeros: Tile, queries: Floats, head: Head, start: int, stop: int, scores: Floats) -> None:
    pace = PANEL * item_bytes(head.first_page)
    for position in range(start, stop, PANEL):
        keys, tile = _keys(head, position) + position % PAGE * head.size, zeros
        for d in range(0, head.size, SEGMENT):
            panel = keys + d * PANEL
            values = panel + PAGE * head.size
            tile = accumulate(
                tile, queries + staged(0, d, QUERY_ROWS), panel, min(SEGMENT, head.size - d), values, pace
            )
        store_tile(tile, scores + position % SPAN, STRIDE)


@function
def _weigh_values(like: Tile, weights: Floats, head: Head, start: int, stop: int, sums: Floats, width: int) -> None:
    pace = PANEL * item_bytes(head.first_page)
    for d in range(0, width, PANEL):
        tile = load_tile(like, sums + d, width)
        for position in range(start, stop, PAGE):
            values, later_keys = _keys(head, position) + (head.size + d) * PAGE, _keys(head, position + SPAN) + d * PAGE
            # Slots from `stop` on may hold anything, and 0 * NaN is NaN, so they are never read.
            tile = accumulate(tile, weights + position % SPAN, values, min(PAGE, stop - position), later_keys, pace)
        store_tile(tile, sums + d, width)


@inline
def _soften(
    scores: Floats, start: int, stop: int, low: int, high: int, state: Floats, sums: Floats, width: int
) -> None:
    """Turn one query's scores into weights, zero outside low to high, and rescale what earlier spans added up.

    `state` is the running total of the weights in each lane, then the running maximum of the scores.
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
        store(scores + i, weights)
        mass = mass + weights
    store(state, mass)
    store(state + PANEL, top)
    for d in range(0, width, PANEL):
        store(sums + d, load(sums + d) * shrink)


@kernel("float16", "float32")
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
    queries = scores + ROWS * STRIDE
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
                by_position, state = scores + ((row - low) * STRIDE - span), states + row * 2 * PANEL
                _soften(by_position, start, stop, ends[row] - window, ends[row], state, sums + row * width, width)
            with_tile(_weigh_values, high - low, (scores, head, start, stop, sums + low * width, width))

    for row in range(count):
        token, member = (first + row) // group, (first + row) % group
        share = np.float32(1) / total(load(states + row * 2 * PANEL))
        for d in range(0, size, PANEL):
            place = out + token * out_stride + (kv_head * group + member) * size + d
            store_first(place, load(sums + row * width + d) * share, size - d)
