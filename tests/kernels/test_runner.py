"""The runner does every job once and in order of instructions, however many threads it has."""

import ctypes
from collections import Counter
from contextlib import closing

import numpy as np
import pytest

from forebay.backends.cpu import jobs, library
from forebay.backends.cpu.helpers import MAX_KEPT_RUNS
from forebay.backends.cpu.program import Call, Grid, Program
from tests.kernels.rig import threads_for

WORD = ctypes.c_int64
KERNEL = ctypes.CFUNCTYPE(None, ctypes.POINTER(WORD), WORD, WORD, WORD, ctypes.c_void_p, WORD)


@pytest.fixture
def log(monkeypatch):
    """The calls of a kernel named "note". It takes the GIL, so threads are held up at random while they have a job."""
    calls = []
    callback = KERNEL(lambda arguments, *job: calls.append((arguments[0], *job)))
    address = ctypes.cast(callback, ctypes.c_void_p).value
    monkeypatch.setitem(library.linked, "note", library.Kernel(address, ["tag"], callback))
    return calls


def noting(grids, first_tag=0):
    program = Program()
    for tag, grid in enumerate(grids, first_tag):
        program.add("noting", "note", grid, tag=tag)
    return program


def random_grid(rng):
    rows = int(rng.integers(1, 20))
    return Grid(rows, groups=int(rng.integers(1, 9)), min_rows=int(rng.integers(0, rows + 1)) or None)


@pytest.mark.parametrize("threads", [1, 3, jobs.TEAM + 1, 35])
def test_every_job_runs_once_after_all_of_the_instruction_before(log, threads):
    rng = np.random.default_rng(threads)
    with closing(threads_for(noting([]), threads=threads)) as pool:
        for _ in range(12):
            grids = [random_grid(rng) for _ in range(6)]
            counts = rng.integers(0, 30, 3).tolist()
            calls = [Call(noting(grids[2 * i : 2 * i + 2], 2 * i), (count,)) for i, count in enumerate(counts)]
            log.clear()
            pool.limit(int(rng.choice([0, 1, 2])) or None)
            if rng.integers(2):
                pool.start(calls.pop(0))
            pool.finish(calls)

            assert [tag for tag, *_ in log] == sorted(tag for tag, *_ in log)
            cells = Counter((tag, row, group) for tag, first, last, group, *_ in log for row in range(first, last))
            wanted = [
                (t, r, g) for t, grid in enumerate(grids) for r in range(counts[t // 2]) for g in range(grid.groups)
            ]
            assert cells == Counter(wanted)
            staged = {}
            for tag, first, last, _, scratch, fresh in log:
                assert 0 < last - first <= grids[tag].rows
                assert fresh or staged[scratch] == (tag, first, last)
                staged[scratch] = tag, first, last


@pytest.mark.parametrize(("min_rows", "threads", "blocks"), [(None, 16, 2), (4, 1, 2), (4, 2, 4), (4, 16, 10)])
def test_rows_are_cut_finer_only_for_threads_that_lack_jobs(log, min_rows, threads, blocks):
    program = noting([Grid(rows=32, groups=4, min_rows=min_rows)])
    with closing(threads_for(program, threads=threads)) as pool:
        pool.run(program, 40)
    assert len(log) == 4 * blocks


def test_a_limit_keeps_the_other_threads_out_of_a_pool_and_its_twin(log):
    program = noting([Grid(rows=1, groups=8)])
    with closing(threads_for(program, threads=4)) as pool:
        scratch = np.zeros((4, 16), np.float32)
        twin = pool.with_scratch(scratch)
        pool.limit(2)
        twin.run(program, 200)
    assert len(log) == 1600
    assert {address for *_, address, _ in log} <= {row.ctypes.data for row in scratch[:2]}


def test_finished_runs_are_freed_and_closing_ends_the_helpers(log):
    with closing(threads_for(noting([]), threads=1)) as pool:
        for _ in range(3 * MAX_KEPT_RUNS):
            pool.run(noting([Grid(rows=1)]), 1)
        assert len(pool._crews.full._kept) <= MAX_KEPT_RUNS
    with closing(threads_for(noting([]), threads=4)) as pool:
        pool.start(Call(noting([Grid(rows=1)], first_tag=7), (5,)))
    assert [tag for tag, *_ in log].count(7) == 5
    for helper in pool._crews.full.threads:
        helper.join()
