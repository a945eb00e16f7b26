"""Paged attention, for the blocks of queries that `attention_plan.py` lists.

A job takes its block through the positions span by span, and through each span tile by tile, so that the span's KV is
read from memory once. `softmax.py` says how the spans' results are merged.
"""

import math
from typing import NamedTuple

import numpy as np

from forebay.backends.cpu.kernels.attention_tile import merge_tile, multiply, prefetch, store_scores
from forebay.backends.cpu.kernels.kv import LENGTH, key_panel, measure, rotate, value_panel
from forebay.backends.cpu.kernels.native import Floats, Ints, KernelJob, Stored, function, inline, kernel
from forebay.backends.cpu.kernels.softmax import (
    MASS,
    bias_scores,
    cap_scores,
    mask_scores,
    merge,
    stage_weights,
    top_score,
    weigh_scores,
)
from forebay.backends.cpu.kernels.stored import step_depth, sums_integers
from forebay.backends.cpu.kernels.tile import LINE, ROWS, Tile, split, with_tile
from forebay.backends.cpu.kernels.vector import (
    LOG2_E,
    PANEL,
    exp2,
    first_lane,
    fma,
    item_bytes,
    keep,
    load,
    minimum,
    recast,
    splat,
    store,
    store_first,
    store_shorts,
)
from forebay.backends.cpu.operands import kv_operands
from forebay.backends.cpu.target import PAGE, PARTIAL_HEADER, QUERY_ROWS, SCALES, SPAN, SPAN_STRIDE, QueryBlock
from forebay.backends.scores import LOWEST

BLOCK_WORDS = len(QueryBlock._fields)
PANELS_AHEAD = 2
"""A block of one tile waits for memory, and prefetches the panel that it reads this many turns later."""


class Step(NamedTuple):
    """The arguments through which a job finds any block's KV."""

    blocks: Ints
    block_count: int
    tokens: Ints
    last_visible: Ints
    window_ends: Ints
    """The position from which each token's window counts back. Only an image's tokens may see beyond it."""
    page_tables: Ints
    table_origins: Ints
    group: int
    size: int
    window: int
    kv: Stored
    page_stride: int
    head_stride: int


class ScoreChanges(NamedTuple):
    """A layer's cap on scores or its position bias. `cap` and `reach` are 0 if it has no such thing."""

    cap: float
    reach: int
    biases: Floats
    """[heads, 2 * reach + 1], by a key's offset from its query."""
    slopes: Floats
    positions: Ints


class Scratch(NamedTuple):
    starts: Ints
    ends: Ints
    """Each query sees the positions from its start, which may be negative, up to its end."""
    factors: Floats
    """Each query's factor for its scores."""
    tops: Floats
    masses: Floats
    sums: Floats
    """These three are each query's partial result so far."""
    tile_factors: Floats
    scores: Floats
    """A tile's scores in one span, and then its weights. Row ROWS has the values' scales."""
    rotated: Floats
    queries: Floats
    """The staged queries, as [segment of SPAN depths, QUERY_ROWS, SPAN_STRIDE]."""
    panels: Ints


class SpanKv(NamedTuple):
    """One head's KV in one span, and the part of later KV that a tile prefetches while it reads that."""

    kv: Stored
    size: int
    panels: Ints
    """The offsets of the span's panels in the order of reading, and then those of the span that is read next."""
    start: int
    """The position within the span of the first page in `panels`."""
    pages: int
    lead: int
    """While a tile reads a panel, it prefetches from the one that is this many entries later."""
    pace: int
    skipped: int
    """Of each LINE bytes of that panel it prefetches `pace`, and earlier tiles have prefetched `skipped`."""


@inline
def _padded(size: int) -> int:
    return (size + PANEL - 1) // PANEL * PANEL


@inline
def _divide_scratch(memory: Floats, like: Ints, size: int) -> Scratch:
    """The recorder adds up the same sizes."""
    factors = memory + 4 * QUERY_ROWS
    tops = factors + QUERY_ROWS
    masses = tops + QUERY_ROWS
    sums = masses + QUERY_ROWS
    tile_factors = sums + QUERY_ROWS * _padded(size)
    scores = tile_factors + 5 * PANEL
    rotated = scores + (ROWS + 1) * SPAN_STRIDE
    queries = rotated + _padded(size)
    panels = queries + (size + SPAN - 1) // SPAN * QUERY_ROWS * SPAN_STRIDE
    starts = recast(memory, like)
    ends = starts + QUERY_ROWS
    return Scratch(
        starts, ends, factors, tops, masses, sums, tile_factors, scores, rotated, queries, recast(panels, like)
    )


@inline
def _block(step: Step, job: int) -> QueryBlock:
    words = step.blocks + job % step.block_count * BLOCK_WORDS
    return QueryBlock(words[0], words[1], words[2], words[3], words[4])


@function
def _list_panels(step: Step, job: int, span: int, panels: Ints) -> tuple[int, int]:
    """List the panels that a job reads in a span. Return the position of their first page, and the number of pages.

    No entry of the page table is read before the page in which the first query's window begins.
    """
    block = _block(step, job)
    first_token = step.tokens[block.first // step.group]
    last_token = step.tokens[(block.first + block.queries - 1) // step.group]
    first = max(span, step.window_ends[first_token] + 1 - step.window) // PAGE
    pages = max(0, (min(span + SPAN, block.stop, step.last_visible[last_token] + 1) + PAGE - 1) // PAGE - first)
    table = step.page_tables + step.table_origins[first_token] + first
    first_head = job // step.block_count * step.head_stride
    for page in range(pages):
        head = first_head + table[page] * step.page_stride
        prefetch(step.kv + head, SCALES // item_bytes(step.kv))
        for slot in range(0, PAGE, PANEL):
            panels[(page * PAGE + slot) // PANEL] = head + key_panel(step.kv, step.size, slot)
        for d in range(0, step.size, PANEL):
            panels[(PAGE + d) // PANEL * pages + page] = head + value_panel(step.kv, step.size, d)
    return first * PAGE, pages


@function
def _score_keys(zeros: Tile, queries: Floats, span: SpanKv, start: int, stop: int, scores: Floats) -> None:
    """Multiply the queries by the keys. Row ROWS of `scores` gets the values' scales, which lie beside the keys'."""
    for position in range(start, stop, PANEL):
        panel = span.panels + (position - span.start) // PANEL
        keys = span.kv + panel[0]
        ahead = span.kv + panel[span.lead] + span.size * PANEL * span.skipped // LINE
        tile = zeros
        for d in range(0, span.size, SPAN):
            left = queries + d // SPAN * QUERY_ROWS * SPAN_STRIDE
            later = ahead + d * PANEL * span.pace // LINE
            tile = multiply(tile, left, keys + d * PANEL, min(SPAN, span.size - d), later, span.pace)
        slot = position % PAGE
        scales = recast(keys + -key_panel(keys, span.size, slot), scores) + slot
        store_scores(keys, tile, load(scales), scores + position)
        store(scores + ROWS * SPAN_STRIDE + position, keep(load(scales + PAGE), 0, stop - position, 0.0))


@function
def _sum_values(
    zeros: Tile, weights: Floats, span: SpanKv, start: int, stop: int, factors: Floats, sums: Floats
) -> None:
    for d in range(0, span.size, PANEL):
        tile = zeros
        for position in range(start, stop, PAGE):
            panel = span.panels + (PAGE + d) // PANEL * span.pages + (position - span.start) // PAGE
            ahead = span.kv + panel[span.lead] + PAGE * PANEL * span.skipped // LINE
            depth = min(PAGE, stop - position)  # Later slots may hold anything, and 0 * NaN is NaN.
            left = weights + position // step_depth(span.kv)
            tile = multiply(tile, left, span.kv + panel[0], depth, ahead, span.pace)
        merge_tile(span.kv, tile, sums + d, _padded(span.size), factors)


@inline
def _change_scores(
    step: Step, own: Scratch, changes: ScoreChanges, job: int, low: int, high: int, span: int, start: int, stop: int
) -> np.float32:
    """Cap or bias a tile's scores, which applies each query's own factor. Return the factor that remains, or else 0."""
    if changes.cap:
        for row in range(low, high):
            cap_scores(own.scores + (row - low) * SPAN_STRIDE, start, stop, own.factors[row], changes.cap)
        return np.float32(changes.cap * LOG2_E)
    reach = changes.reach
    if not reach:
        return np.float32(0)
    first_head = job // step.block_count * step.group
    token, member = divmod(_block(step, job).first + low, step.group)
    for row in range(low, high):
        head = first_head + member
        query = changes.positions[step.tokens[token]] - span
        scores = own.scores + (row - low) * SPAN_STRIDE
        biases = changes.biases + head * (2 * reach + 1) + reach
        bias_scores(scores, start, stop, own.factors[row], query, biases, reach, changes.slopes[head])
        member += 1
        if member == step.group:
            member = 0
            token += 1
    return LOG2_E


@inline
def _softmax(
    step: Step, own: Scratch, low: int, high: int, span: int, start: int, stop: int, common_factor: np.float32
) -> None:
    """Turn a tile's scores into weights, and merge their tops and masses. `tile_factors` says how to merge the sums.

    Unless `common_factor` is 0, it replaces the queries' own. Each pass takes all rows, so that one row's reductions
    overlap with the next row's work.
    """
    units = own.tile_factors
    tops = units + 3 * PANEL
    masses = units + 4 * PANEL
    value_scales = own.scores + ROWS * SPAN_STRIDE
    rows = high - low
    for row in range(rows):
        scores = own.scores + row * SPAN_STRIDE
        mask_scores(scores, start, stop, own.starts[low + row] - span, own.ends[low + row] - span)
        factor = common_factor if common_factor else own.factors[low + row]
        tops[row] = top_score(scores, start, stop, factor)
    for row in range(rows):
        factor = common_factor if common_factor else own.factors[low + row]
        scores = own.scores + row * SPAN_STRIDE
        masses[row], units[row] = weigh_scores(step.kv, scores, start, stop, factor, tops[row], value_scales)
    for row in range(rows):
        units[row] = stage_weights(step.kv, own.scores + row * SPAN_STRIDE, start, stop, units[row])
    top, mass, old, new = merge(load(own.tops + low), load(own.masses + low), load(tops), load(masses))
    store_first(own.tops + low, top, rows)
    store_first(own.masses + low, mass, rows)
    store(units + PANEL, old)
    store(units + 2 * PANEL, new)


@function
def _attend_span(step: Step, own: Scratch, job: int, jobs: int, span: int, changes: ScoreChanges) -> None:
    """Merge one span into the partial results of a job's queries.

    Pages are scattered, so the CPU cannot foresee them. Several tiles share the prefetching of the next span, which
    may be the next job's.
    """
    block = _block(step, job)
    first, pages = _list_panels(step, job, span, own.panels)
    page_panels = (PAGE + _padded(step.size)) // PANEL
    listed = page_panels * pages
    later_pages = 0
    if span + SPAN < block.stop:
        _, later_pages = _list_panels(step, job, span + SPAN, own.panels + listed)
    elif job + 1 < jobs:
        _, later_pages = _list_panels(step, job + 1, _block(step, job + 1).start, own.panels + listed)
    tiles = (block.queries + ROWS - 1) // ROWS
    lead = PANELS_AHEAD if tiles == 1 else listed
    for entry in range(listed + page_panels * later_pages, listed + lead):
        own.panels[entry] = own.panels[0]  # A stale address could cost a walk of the page tables.
    pace = (LINE + tiles - 1) // tiles
    for index in range(tiles):
        low, high = split(block.queries, tiles, index)
        start = max(0, own.starts[low] // PAGE * PAGE - span)
        stop = min(SPAN, own.ends[high - 1] - span)
        if start < stop:
            stored = SpanKv(step.kv, step.size, own.panels, first - span, pages, lead, pace, index * LINE // tiles)
            queries = own.queries + low * SPAN_STRIDE
            sums = own.sums + low * _padded(step.size)
            with_tile(_score_keys, step.kv, high - low, (queries, stored, start, stop, own.scores))
            common_factor = _change_scores(step, own, changes, job, low, high, span, start, stop)
            _softmax(step, own, low, high, span, start, stop, common_factor)
            with_tile(_sum_values, step.kv, high - low, (own.scores, stored, start, stop, own.tile_factors, sums))


@inline
def _stage_query(like: Stored, query: Floats, size: int, out: Floats) -> np.float32:
    """Lay a query out for the tile. Return the factor for its scores, which is NaN if the query is not finite."""
    scale = np.float32(1)
    if sums_integers(like):
        top, length = measure(query, size)
        scale = max(top / MASS, length / LENGTH) + length * np.float32(0)
    for d in range(0, size, PANEL):
        staged = out + d // SPAN * QUERY_ROWS * SPAN_STRIDE + d % SPAN // step_depth(like)
        if sums_integers(like):
            store_shorts(staged, keep(load(query + d), 0, size - d, 0.0) / scale)
        else:
            store(staged, load(query + d))
    return scale


@inline
def _clear(own: Scratch, row: int, width: int) -> None:
    own.tops[row] = LOWEST
    own.masses[row] = 0
    for d in range(0, width, PANEL):
        store(own.sums + row * width + d, splat(0.0))


@inline
def _save(own: Scratch, row: int, width: int, partial: Floats) -> None:
    partial[0] = own.tops[row]
    partial[1] = own.masses[row]
    for d in range(0, width, PANEL):
        store(partial + PARTIAL_HEADER + d, load(own.sums + row * width + d))


@inline
def _merge_saved(own: Scratch, row: int, width: int, partial: Floats) -> None:
    top, mass, old, new = merge(splat(own.tops[row]), splat(own.masses[row]), splat(partial[0]), splat(partial[1]))
    own.tops[row] = first_lane(top)
    own.masses[row] = first_lane(mass)
    sums = own.sums + row * width
    for d in range(0, width, PANEL):
        store(sums + d, fma(load(partial + PARTIAL_HEADER + d), new, load(sums + d) * old))


@kernel(*kv_operands())
def attend(
    job: KernelJob,
    finishes: int,
    blocks: Ints,
    counts: Ints,
    tokens: Ints,
    partial_bounds: Ints,
    partials: Floats,
    last_visible: Ints,
    window_ends: Ints,
    page_tables: Ints,
    table_origins: Ints,
    qkv: Floats,
    stride: int,
    heads: int,
    group: int,
    size: int,
    gated: int,
    cos_sin: Floats,
    cos_sin_stride: int,
    half: int,
    positions: Ints,
    beta: float,
    period: int,
    sinks: Floats,
    has_sinks: int,
    scale: float,
    window: int,
    cap: float,
    bias_reach: int,
    biases: Floats,
    slopes: Floats,
    kv: Stored,
    page_stride: int,
    head_stride: int,
    out: Floats,
    out_stride: int,
) -> None:
    """Attend with one block of queries for one KV head. Query q belongs to the step's token tokens[q // group].

    A job that `finishes` starts from its queries' saved partial results, and writes their output. Any other job saves
    partial results. Queries are rotated here, and unless `beta` is 0 they are also scaled by their position.

    Jobs go head by head, so that a thread's next block finds the keys and values in its cache. `counts` is the number
    of blocks and of jobs. Another layer may have more jobs, and the grid has as many.
    """
    if job.first >= counts[1]:
        return
    step = Step(
        blocks,
        counts[0],
        tokens,
        last_visible,
        window_ends,
        page_tables,
        table_origins,
        group,
        size,
        window,
        kv,
        page_stride,
        head_stride,
    )
    changes = ScoreChanges(cap, bias_reach, biases, slopes, positions)
    own = _divide_scratch(job.scratch, blocks, size)
    block = _block(step, job.first)
    first_head = job.first // counts[0] * group
    query_stride = 2 * size if gated else size
    width = _padded(size)
    partial_floats = PARTIAL_HEADER + width
    for query in range(block.first, block.first + block.queries):
        prefetch(qkv + tokens[query // group] * stride + (first_head + query % group) * query_stride, size)

    for row in range(block.queries):
        token = tokens[(block.first + row) // group]
        head = first_head + (block.first + row) % group
        _clear(own, row, width)
        if finishes:
            saved = partial_bounds[token + 1] - partial_bounds[token]
            first_saved = partials + (partial_bounds[token] * heads + head * saved) * partial_floats
            for index in range(saved):
                _merge_saved(own, row, width, first_saved + index * partial_floats)
        if block.start < block.stop:
            rotate(
                qkv + token * stride + head * query_stride, size, cos_sin + token * cos_sin_stride, half, own.rotated
            )
            if beta and positions[token] >= period:
                factor = 1 + beta * math.log(1 + positions[token] // period)
                for d in range(0, size, PANEL):
                    store(own.rotated + d, load(own.rotated + d) * factor)
            own.factors[row] = _stage_query(kv, own.rotated, size, own.queries + row * SPAN_STRIDE) * scale * LOG2_E
            own.starts[row] = window_ends[token] + 1 - window
            own.ends[row] = last_visible[token] + 1

    index = block.partial
    for span in range(block.start, block.stop, SPAN):
        _attend_span(step, own, job.first, counts[1], span, changes)
        # Only a query's first spans can be merged before all earlier results are known.
        if not finishes and (block.partial > 0 or span + SPAN >= block.stop):
            for row in range(block.queries):
                token = tokens[(block.first + row) // group]
                head = first_head + (block.first + row) % group
                saved = partial_bounds[token + 1] - partial_bounds[token]
                _save(
                    own, row, width, partials + (partial_bounds[token] * heads + head * saved + index) * partial_floats
                )
                _clear(own, row, width)
            index += 1
    if not finishes:
        return

    for row in range(block.queries):
        token = tokens[(block.first + row) // group]
        head = first_head + (block.first + row) % group
        mass = splat(own.masses[row])
        share = splat(1.0)
        if has_sinks:  # A sink is a score that has no value.
            _, mass, share, _ = merge(splat(own.tops[row]), mass, splat(sinks[head] * LOG2_E), share)
        share = splat(first_lane(share) / first_lane(mass))
        gate = qkv + token * stride + head * query_stride + size
        for d in range(0, size, PANEL):
            result = load(own.sums + row * width + d) * share
            if gated:
                result = result / (exp2(minimum(load(gate + d) * -LOG2_E, 126.0)) + 1.0)
            store_first(out + token * out_stride + head * size + d, result, size - d)
