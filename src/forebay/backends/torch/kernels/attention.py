"""Paged attention for a whole step in one launch, and the merging of contexts that were split.

A program takes one item of the batch for one group of heads that share a KV head: a tile of their queries, against a
run of pages. A page that a query cannot see leaves its sums exactly as they were, so its result does not depend on
which other queries share its tile. No page, and no entry of a page table, is read before the tile's window.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from forebay.backends.torch.batch import ITEM, TorchBatch
from forebay.backends.torch.operands import AttentionOperands
from forebay.backends.torch.sizes import SPLITS

NO_SCORE = tl.constexpr(-1e30)
LOG2_E = tl.constexpr(math.log2(math.e))
MERGERS = 4
"""The programs that merge one tile. A decode's tile has about as many queries."""
MAX_BLOCK = 64 * 256
"""The most numbers in a block of queries, keys or values. Three such blocks fit the shared memory of every card."""


@triton.jit
def _query_offsets(query: tl.tensor, group: int, SIZE: tl.constexpr) -> tl.tensor:
    return (((query // group).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)) * group + query % group) * SIZE


@triton.jit(do_not_specialize=["group", "kv_heads", "window", "reach"])
def _attend(
    out: tl.tensor,
    partials: tl.tensor,
    masses: tl.tensor,
    queries: tl.tensor,
    kv: tl.tensor,
    items: tl.tensor,
    last_visible: tl.tensor,
    last_keys: tl.tensor,
    tables: tl.tensor,
    origins: tl.tensor,
    sinks: tl.tensor,
    positions: tl.tensor,
    biases: tl.tensor,
    slopes: tl.tensor,
    reach: int,
    scale: float,
    group: int,
    kv_heads: int,
    window: int,
    page_stride: int,
    CAP: tl.constexpr,
    ITEM: tl.constexpr,
    TILE: tl.constexpr,
    ROWS: tl.constexpr,
    PAGE: tl.constexpr,
    KEYS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """Wide heads take a tile as several programs of ROWS queries, and a page as several blocks of KEYS keys.

    A query sees the keys up to its entry in `last_keys`. Its window counts back from its entry in `last_visible`.
    """
    groups = tl.num_programs(0)
    head = tl.program_id(0) // (groups // kv_heads)
    item = items + tl.program_id(1) * ITEM
    skipped = tl.program_id(2) * ROWS
    first = tl.load(item).to(tl.int32) + skipped
    count = tl.minimum(tl.load(item + 1).to(tl.int32) - skipped, ROWS)
    if count <= 0:
        return
    table = tables + tl.load(origins + first // group)
    part = tl.load(item + 2).to(tl.int32)
    parts = tl.load(item + 3).to(tl.int32)
    row = tl.arange(0, ROWS)
    key = tl.arange(0, KEYS)
    depth = tl.arange(0, PADDED)
    query = first + tl.minimum(row, count - 1)
    own = _query_offsets(query, group, SIZE)[:, None] + depth[None, :]
    deep = (depth < SIZE)[None, :]
    q = tl.load(queries + own, deep, 0.0)
    first_key = tl.load(last_visible + query // group).to(tl.int32) - window + 1
    last_key = tl.load(last_keys + query // group).to(tl.int32)
    position = tl.load(positions + query // group).to(tl.int32)
    query_head = tl.program_id(0) * group + query % group
    earliest = tl.maximum(tl.load(last_visible + first // group).to(tl.int32) - window + 1, 0)
    last = tl.load(last_keys + (first + count - 1) // group).to(tl.int32)
    each = tl.cdiv(last // KEYS + 1 - earliest // KEYS, parts)
    begin = earliest // KEYS + part * each
    end = tl.minimum(begin + each, last // KEYS + 1)

    within = kv + head * (PAGE * SIZE) + key[:, None] * SIZE + depth[None, :]
    top = tl.full((ROWS,), NO_SCORE, tl.float32)
    mass = tl.zeros((ROWS,), tl.float32)
    if sinks is not None:  # A sink is a first score in the first part, whose weight is 1 while it is the largest.
        top = tl.where(part == 0, tl.load(sinks + query_head) * LOG2_E, top)
        mass = tl.where(part == 0, 1.0, mass)
    sums = tl.zeros((ROWS, PADDED), tl.float32)
    for index in range(begin, end):
        if KEYS == PAGE:
            page = within + tl.load(table + index) * page_stride
        else:
            page = within + (tl.load(table + index * KEYS // PAGE) * page_stride + index * KEYS % PAGE * SIZE)
        at = index * KEYS + key
        written = (at <= last)[:, None] & deep  # Later slots may hold anything, and 0 x NaN is NaN.
        k = tl.load(page, written, 0.0)
        v = tl.load(page + kv_heads * (PAGE * SIZE), written, 0.0)
        scores = tl.dot(q, tl.trans(k)) * scale
        if CAP > 0:
            scores = CAP * (2 * tl.sigmoid(scores * (2 / CAP)) - 1)
        offset = at[None, :] - position[:, None]
        if biases is not None:
            centre = query_head * (2 * reach + 1) + reach
            scores += tl.load(biases + (centre[:, None] + tl.minimum(tl.maximum(offset, -reach), reach))) * LOG2_E
        if slopes is not None:
            scores += (tl.load(slopes + query_head) * LOG2_E)[:, None] * offset
        seen = (at[None, :] >= first_key[:, None]) & (at[None, :] <= last_key[:, None])
        scores = tl.where(seen, scores, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights = tl.exp2(scores - higher[:, None])
        fade = tl.exp2(top - higher)
        top = higher
        mass = mass * fade + tl.sum(weights, 1)
        sums = tl.dot(weights.to(v.dtype), v, sums * fade[:, None])

    mass = tl.where(mass == 0, 1.0, mass)  # A query may see nothing of one part.
    result = sums / mass[:, None]
    if parts == 1:
        tl.store(out + own, result, (row < count)[:, None] & deep)
    else:
        place = ((tl.load(item + 4).to(tl.int32) + part) * groups + tl.program_id(0)) * TILE + skipped + row
        tl.store(partials + place[:, None] * SIZE + depth[None, :], result, (row < count)[:, None] & deep)
        tl.store(masses + place, top + tl.log2(mass), row < count)


@triton.jit(do_not_specialize=["group", "tile"])
def _merge(
    out: tl.tensor,
    partials: tl.tensor,
    masses: tl.tensor,
    merges: tl.tensor,
    group: int,
    tile: int,
    ITEM: tl.constexpr,
    SPLITS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    item = merges + tl.program_id(1) * ITEM
    first = tl.load(item).to(tl.int32)
    count = tl.load(item + 1).to(tl.int32)
    part = tl.arange(0, SPLITS)
    depth = tl.arange(0, PADDED)
    used = part < tl.load(item + 3)
    places = ((tl.load(item + 4).to(tl.int32) + part) * tl.num_programs(0) + tl.program_id(0)) * tile
    for row in range(tl.program_id(2), count, tl.num_programs(2)):
        logs = tl.load(masses + places + row, used, float("-inf"))
        shares = tl.exp2(logs - tl.max(logs, 0))
        at = (places + row)[:, None] * SIZE + depth[None, :]
        results = tl.load(partials + at, used[:, None] & (depth < SIZE)[None, :], 0.0)
        merged = tl.sum(results * shares[:, None], 0) / tl.sum(shares, 0)
        tl.store(out + _query_offsets(first + row, group, SIZE) + depth, merged, depth < SIZE)


def attend(
    out: Tensor,
    queries: Tensor,
    kv: Tensor,
    batch: TorchBatch,
    tables: Tensor,
    origins: Tensor,
    operands: AttentionOperands,
) -> None:
    _, _, kv_heads, page, size = kv.shape
    layer = operands.layer
    group = operands.group
    groups = layer.heads // group
    padded = max(16, triton.next_power_of_2(size))
    block = max(16, MAX_BLOCK // padded)
    rows = min(batch.tile, block)
    # Only tiles longer than a part are split, so rounding their parts up at most doubles them.
    masses = out.new_empty(2 * SPLITS * groups * batch.tile, dtype=torch.float32)
    partials = masses.new_empty(len(masses) * size)
    reach = 0 if operands.biases is None else operands.biases.shape[1] // 2
    visible = batch.last_visible, batch.last_keys(layer)
    _attend[groups, len(batch.items), batch.tile // rows](
        *(out, partials, masses, queries, kv, batch.items, *visible, tables, origins, operands.sinks),
        *(batch.positions, operands.biases, operands.slopes, reach),
        *(layer.scale * math.log2(math.e), group, kv_heads, min(layer.max_visible or 2**30, 2**30), kv.stride(0)),
        *((layer.cap or 0) * math.log2(math.e), ITEM, batch.tile, rows, page, min(page, block), size, padded),
        num_warps=4 if padded <= 128 else 8,
        num_stages=3 if padded <= 128 else 1,
    )
    if len(batch.merges):
        grid = groups, len(batch.merges), MERGERS
        warps = 4 if padded <= 256 else 16  # With fewer, all the parts of a wider head would not fit in registers.
        _merge[grid](
            out, partials, masses, batch.merges, group, batch.tile, ITEM, SPLITS, size, padded, num_warps=warps
        )
