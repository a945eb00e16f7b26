"""Divides a step's attention into jobs.

A layer's attention is two instructions. The first, which has no jobs in most steps, computes partial results: over a
prefix that several sequences share, for all their queries at once, and over pieces of a sequence that is too long for
one thread. The second merges each query's partial results, attends to the positions that remain, and writes the output.
Work is divided only between spans, which changes no bits (see `kernels/softmax.py`).
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from math import ceil
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forebay.backends.cpu.arena import Arena
from forebay.backends.cpu.target import PAGE, PARTIAL_HEADER, QUERY_ROWS, SPAN, QueryBlock, host
from forebay.models.layers import HeadShape

JOBS_PER_THREAD = 4
"""Work is cut until each thread has about this many jobs, so that the threads finish together."""
READING_COST = 8
"""Reading a position's KV from memory takes as long as multiplying it by about this many queries."""
MAX_SHARING_QUERIES = 48
"""A chunk with more queries hides the time of reading its KV by itself."""
PARTIALS_PER_THREAD = 64
"""The workspace has this many tokens' partial results for each thread, and one for each sequence."""
_SPAN_PAGES = SPAN // PAGE


class AttentionJobs(NamedTuple):
    """The numbers of jobs in a layer's two instructions."""

    partial: int = 0
    final: int = 0


@dataclass(slots=True)
class _Run:
    """Tokens that have yet to attend to positions `start` to `stop` of one page table."""

    first: int
    """The index of the first in `AttentionPlan.tokens`."""
    tokens: int
    start: int
    stop: int
    partials: int = 0
    """The partial results that each token has for earlier positions."""

    @property
    def spans(self) -> int:
        return -(-(self.stop - self.start) // SPAN)


class _Group(NamedTuple):
    """Runs that share a prefix. The prefix is a run of all their tokens."""

    prefix: _Run
    members: list[_Run]


class BlockTable:
    """One instruction's blocks, where the kernel reads them. Each block is a job for every KV head."""

    def __init__(self, arena: Arena, max_blocks: int) -> None:
        self.blocks = arena.zeros((max_blocks, len(QueryBlock._fields)), np.int64)
        self.counts = arena.zeros((2,), np.int64)
        """The number of blocks, and the number of jobs."""

    def fill(self, blocks: list[QueryBlock], kv_heads: int) -> int:
        jobs = kv_heads * len(blocks)
        words = list(chain.from_iterable(blocks))
        self.blocks.ravel()[: len(words)] = words
        self.counts[:] = len(blocks), jobs
        return jobs


class AttentionPlan:
    """The jobs and the partial results of the layers that have one shape, one window and one cache group."""

    def __init__(
        self,
        arena: Arena,
        shape: HeadShape,
        window: int,
        *,
        step_tokens: int,
        sequences: int,
        context: int,
        threads: int,
    ) -> None:
        self._shape = shape
        self._window = window
        self._step_tokens = step_tokens
        self._threads = threads
        self._min_rows = 2 * host().rows
        spans = -(-min(context, window) // SPAN)
        self._max_partials = sequences + min(PARTIALS_PER_THREAD * threads, sequences * (spans - 1))
        self._room = 0
        """The part of that number which the step being planned has not taken."""
        self.partials = arena.zeros((self._max_partials, shape.heads, PARTIAL_HEADER + host().padded(shape.size)))
        """Each token's stretch of this is [heads, the token's partial results, floats]."""
        self.partial_bounds = arena.zeros((step_tokens + 1,), np.int64)
        """The start of each token's stretch, and then the end of the last."""
        self.tokens = arena.zeros((2 * step_tokens,), np.int64)
        """The rows of the step in order, and then the rows of each group of sequences that share a prefix."""
        self.first = BlockTable(arena, self._max_partials * -(-shape.group // self._min_rows))
        # In the head, a sequence may have two runs of rows.
        self.second = BlockTable(arena, 2 * sequences + step_tokens * shape.group // self._min_rows)

    def fill(
        self,
        bounds: list[int],
        last_visible: list[int],
        window_ends: NDArray[np.int64],
        origins: NDArray[np.int64],
        page_tables: NDArray[np.int64],
    ) -> AttentionJobs:
        """Plan the runs of rows between `bounds`. A row's page table starts at its origin in `page_tables`."""
        runs = [
            _Run(first, stop - first, self._first_span(window_ends.item(first)), last_visible[stop - 1] + 1)
            for first, stop in pairwise(bounds)
        ]
        tokens = bounds[-1]
        self.tokens[:tokens] = np.arange(tokens)
        rows = self._block_rows(tokens)
        early: list[QueryBlock] = []
        if max(last_visible) + 1 >= SPAN:
            self._room = self._max_partials
            groups = self._share_prefixes(runs, last_visible, origins, page_tables)
            early = self._plan_partials(runs, groups, rows)
        if early:
            counts = np.repeat([run.partials for run in runs], [run.tokens for run in runs])
            np.cumsum(counts, out=self.partial_bounds[1 : 1 + tokens])
        else:
            self.partial_bounds[: 1 + tokens] = 0
        final = [block for run in runs for block in self._blocks(run, rows, run.start, run.stop, 0)]
        kv_heads = self._shape.kv_heads
        return AttentionJobs(self.first.fill(early, kv_heads), self.second.fill(final, kv_heads))

    def _plan_partials(self, runs: list[_Run], groups: list[_Group], rows: int) -> list[QueryBlock]:
        """Return the first instruction's blocks, for the shared prefixes and the runs that are too long for one job."""
        prefixes = [group.prefix for group in groups]
        long_runs = [run for run in runs if run.stop - run.start >= 2 * SPAN]
        if long_runs:
            limit = self._job_limit(runs + prefixes, rows)
            long_runs = [run for run in long_runs if self._pieces(run, rows, limit) > 1]
        limit = self._job_limit(long_runs + prefixes, rows)
        blocks: list[QueryBlock] = []
        for prefix, members in groups:
            self._room += prefix.tokens  # This was set aside when the group was formed.
            blocks += self._save_partials(prefix, rows, self._pieces(prefix, rows, limit))
            for member in members:
                member.partials = prefix.partials
        for run in long_runs:
            if run.tokens * (run.spans if run.partials else 2) <= self._room:
                blocks += self._save_partials(run, rows, self._pieces(run, rows, limit))
        return blocks

    def _first_span(self, position: int) -> int:
        return max(0, position + 1 - self._window) // SPAN * SPAN

    def _share_prefixes(
        self, runs: list[_Run], last_visible: list[int], origins: NDArray[np.int64], page_tables: NDArray[np.int64]
    ) -> list[_Group]:
        """Group the runs by their pages. A group's members then start where its prefix stops."""
        by_first_page: dict[int, list[_Run]] = {}
        for run in runs:
            is_short = run.tokens * self._shape.group <= MAX_SHARING_QUERIES
            if is_short and last_visible[run.first] + 1 >= SPAN and run.stop <= self._window:
                by_first_page.setdefault(page_tables.item(origins.item(run.first)), []).append(run)
        groups = []
        listed = self._step_tokens
        for candidates in by_first_page.values():
            if len(candidates) == 1:
                continue
            tables = []
            for run in candidates:
                pages = (last_visible[run.first] + 1) // SPAN * _SPAN_PAGES
                tables.append(page_tables[origins.item(run.first) :][:pages].tobytes())
            for indices, spans in group_by_prefix(tables, _SPAN_PAGES * page_tables.itemsize):
                members = [candidates[index] for index in indices]
                tokens = [row for run in members for row in range(run.first, run.first + run.tokens)]
                if len(tokens) > self._room:
                    continue
                self._room -= len(tokens)
                self.tokens[listed : listed + len(tokens)] = tokens
                groups.append(_Group(_Run(listed, len(tokens), 0, spans * SPAN), members))
                listed += len(tokens)
                for run in members:
                    run.start = spans * SPAN
        return groups

    def _block_rows(self, tokens: int) -> int:
        """Return the most queries in a block. Larger blocks read the KV less often, and smaller ones make more jobs."""
        rows = tokens * self._shape.heads // (JOBS_PER_THREAD * self._threads)
        return min(max(rows // self._min_rows, 1) * self._min_rows, QUERY_ROWS)

    def _job_limit(self, runs: list[_Run], rows: int) -> float:
        """Return the cost above which a job is too large a part of these runs."""
        cost = 0
        for run in runs:
            queries = run.tokens * self._shape.group
            cost += (run.stop - run.start) * (queries + ceil(queries / rows) * READING_COST)
        return cost * self._shape.kv_heads / (JOBS_PER_THREAD * self._threads)

    def _pieces(self, run: _Run, rows: int, limit: float) -> int:
        """Return the number of pieces to cut a run into. Each has at least one whole span."""
        if self._threads == 1:
            return 1
        positions = run.stop - run.start
        cost = positions * (min(run.tokens * self._shape.group, rows) + READING_COST)
        return min(ceil(cost / limit), positions // SPAN)

    def _save_partials(self, run: _Run, rows: int, pieces: int) -> list[QueryBlock]:
        """Return blocks that compute all that remains of a run, in up to that many pieces.

        A token's first piece leaves one partial result, and later pieces leave one for each span. So the first piece
        grows if there is too little room for those.
        """
        spans = run.spans
        merged = 0 if run.partials else max(spans // pieces, spans + 1 - self._room // run.tokens)
        cuts = [0, merged] if merged else [0]
        cuts += (cut for piece in range(1, pieces + 1) if (cut := spans * piece // pieces) > merged)
        blocks = []
        for first, stop in pairwise(cuts):
            end = min(run.start + stop * SPAN, run.stop)
            blocks += self._blocks(run, rows, run.start + first * SPAN, end, run.partials)
            saved = stop - first if run.partials else 1
            run.partials += saved
            self._room -= saved * run.tokens
        run.start = run.stop
        return blocks

    def _blocks(self, run: _Run, rows: int, start: int, stop: int, partial: int) -> list[QueryBlock]:
        first = run.first * self._shape.group
        end = first + run.tokens * self._shape.group
        return [QueryBlock(query, min(rows, end - query), start, stop, partial) for query in range(first, end, rows)]


def group_by_prefix(keys: Sequence[bytes], unit: int) -> list[tuple[list[int], int]]:
    """Return disjoint groups of the keys' indices, each with the number of whole units that start all its keys.

    The groups save the most reading: n keys that share k units save (n - 1) * k.
    """
    order = sorted(range(len(keys)), key=keys.__getitem__)
    common = [_common_units(keys[a], keys[b], unit) for a, b in pairwise(order)]
    # The best groups among the first n keys in order: what they save, and the last one's start and units.
    best = [(0, 0, 0), (0, 0, 0)]
    for stop in range(2, len(keys) + 1):
        choices = [(best[stop - 1][0], stop - 1, 0)]
        units = common[stop - 2]
        for first in range(stop - 2, -1, -1):
            units = min(units, common[first])
            choices.append((best[first][0] + (stop - first - 1) * units, first, units))
        best.append(max(choices))
    groups = []
    stop = len(keys)
    while stop:
        _, first, units = best[stop]
        if units:
            groups.append((order[first:stop], units))
        stop = first
    return groups


def _common_units(a: bytes, b: bytes, unit: int) -> int:
    ends = range(unit, min(len(a), len(b)) + 1, unit)
    return bisect_left(ends, True, key=lambda end: a[:end] != b[:end])
