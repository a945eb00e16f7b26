"""What the plan of attention's jobs reads, and how evenly. `test_attention.py` checks the results."""

from itertools import pairwise

import numpy as np
import pytest

from forebay.backends.cpu.arena import Arena
from forebay.backends.cpu.attention import NO_WINDOW
from forebay.backends.cpu.attention_plan import AttentionPlan
from forebay.backends.cpu.target import PAGE, SPAN, QueryBlock
from forebay.models.layers import HeadShape

CONTEXT = 32_768


def new_plan(shape, threads, window=NO_WINDOW):
    return AttentionPlan(Arena(), shape, window, step_tokens=512, sequences=16, context=CONTEXT, threads=threads)


def fill(plan, tables, chunks):
    """Return the blocks of both instructions. A chunk is its start and its number of tokens."""
    counts = [count for _, count in chunks]
    positions = [position for start, count in chunks for position in range(start, start + count)]
    origins = np.repeat(np.cumsum([0, *map(len, tables)])[:-1], counts)
    plan.fill(np.cumsum([0, *counts]).tolist(), positions, np.array(positions), origins, np.concatenate(tables))
    return [[QueryBlock(*row) for row in each.blocks[: each.counts[0]].tolist()] for each in (plan.first, plan.second)]


def tables_with(prefixes, tokens):
    """Each prefix is a list of the tokens in its parts, by name. Every table goes on with pages of its own."""
    parts = {}
    tables = []
    for index, prefix in enumerate(prefixes):
        pages = []
        for name, length in [*prefix.items(), (index, tokens)]:
            first = parts.setdefault(name, len(parts) * CONTEXT)
            pages += range(first, first + length // PAGE)
        tables.append(pages[: -(-tokens // PAGE)])
    return tables


def test_short_contexts_take_one_instruction():
    first, second = fill(new_plan(HeadShape(32, 8, 128), 64), tables_with([{}] * 2, 512), [(500, 1), (0, 300)])
    assert not first
    assert sum(block.queries for block in second) == 301 * 4


def test_each_group_reads_its_own_longest_prefix_once():
    prefixes = [{"root": SPAN, name: 8 * SPAN} for name in "abababab"] + [{"root": SPAN}]
    first, second = fill(new_plan(HeadShape(3, 1, 64), 1), tables_with(prefixes, 2400), [(2350, 1)] * 9)
    assert [(block.queries, block.start, block.stop) for block in first] == [(12, 0, 9 * SPAN)] * 2
    assert [block.start for block in second] == [9 * SPAN] * 8 + [0]


@pytest.mark.parametrize(("kv_heads", "threads"), [(1, 8), (5, 2), (8, 32), (8, 64), (1, 64)])
def test_one_long_sequence_gives_every_thread_similar_jobs(kv_heads, threads):
    plan = new_plan(HeadShape(4 * kv_heads, kv_heads, 128), threads)
    first, _ = fill(plan, tables_with([{}], CONTEXT), [(CONTEXT - 1, 1)])
    assert max(block.stop - block.start for block in first) <= CONTEXT * kv_heads / threads / 2


@pytest.mark.parametrize("seed", range(30))
def test_every_query_covers_its_positions_once_within_the_workspace(seed):
    rng = np.random.default_rng(seed)
    group = int(rng.choice([1, 3, 53]))
    window = int(rng.choice([NO_WINDOW, 3000]))
    plan = new_plan(HeadShape(group, 1, 2), int(rng.choice([1, 2, 7, 64])), window)
    prefixes = [{str(rng.integers(2)): 1024, str(rng.integers(2, 4)): 4096} for _ in range(rng.integers(1, 17))]
    chunks = [(int(rng.integers(rng.choice([3000, 30_000]))), int(rng.choice([1, 1, 4, 32]))) for _ in prefixes]
    first, second = fill(plan, tables_with(prefixes, CONTEXT), chunks)
    positions = [position for start, count in chunks for position in range(start, start + count)]
    assert plan.partial_bounds[len(positions)] <= len(plan.partials)
    covering = [[] for _ in range(len(positions) * group)]
    for block in first + second:
        for query in range(block.first, block.first + block.queries):
            covering[plan.tokens[query // group] * group + query % group].append(block)
    for query, blocks in enumerate(covering):
        token = query // group
        assert blocks[0].start <= max(0, positions[token] + 1 - window)
        assert blocks[-1].stop > positions[token]
        assert all(earlier.stop == later.start for earlier, later in pairwise(blocks))
        saved = 0
        for block in blocks[:-1]:
            assert block.partial == saved
            assert block.start % SPAN == 0
            saved += len(range(block.start, block.stop, SPAN)) if saved else 1
        assert plan.partial_bounds[token + 1] - plan.partial_bounds[token] == saved
