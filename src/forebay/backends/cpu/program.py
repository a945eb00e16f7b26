"""Programs of kernel calls, and the threads that run them."""

import copy
import struct
import time
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forebay.backends.cpu import jobs, library
from forebay.backends.cpu.helpers import Crews, Run
from forebay.backends.protocol import TimedOperation

Argument = NDArray[Any] | int | float


class RowCount(IntEnum):
    """The counts that vary between runs of a program, in the order in which `ThreadPool.run` takes them."""

    TOKENS = 0
    ATTENTION_JOBS = 1
    LORA_RUNS = 2
    CHUNKS = 3
    PARTIAL_ATTENTION_JOBS = 4


@dataclass(frozen=True)
class Grid:
    """An instruction's jobs. A run's `count` of rows is cut into blocks of at most `rows`, with `groups` jobs each."""

    rows: int
    groups: int = 1
    count: RowCount = RowCount.TOKENS
    min_rows: int | None = None
    """If threads would lack jobs, blocks may be cut down to this many rows."""


@dataclass(frozen=True)
class Instruction:
    name: str
    """The name that a profile shows."""
    kernel: str
    grid: Grid
    arguments: dict[str, Argument]


class Program:
    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self.scratch_floats = 0

    def add(self, name: str, kernel: str, grid: Grid, scratch_floats: int = 0, **arguments: Argument) -> None:
        self.instructions.append(Instruction(name, kernel, grid, arguments))
        self.scratch_floats = max(self.scratch_floats, scratch_floats)

    def take(self) -> "Program":
        """Move the instructions that have been added so far to a program of their own."""
        taken = copy.copy(self)
        self.instructions = []
        return taken

    @classmethod
    def joined(cls, programs: Sequence["Program"]) -> "Program":
        whole = cls()
        whole.instructions = [instruction for program in programs for instruction in program.instructions]
        whole.scratch_floats = max(program.scratch_floats for program in programs)
        return whole

    @property
    def kernels(self) -> set[str]:
        return {"run", *(instruction.kernel for instruction in self.instructions)}

    @cached_property
    def code(self) -> NDArray[np.int64]:
        """The instructions as the runner reads them. Their kernels must have been prepared."""
        headers = np.zeros((len(self.instructions), jobs.HEADER), np.int64)
        arguments: list[int] = []
        for header, instruction in zip(headers, self.instructions, strict=True):
            kernel = library.linked[instruction.kernel]
            grid = instruction.grid
            header[jobs.KERNEL] = kernel.address
            header[jobs.ARGUMENTS] = headers.size + len(arguments)
            header[jobs.ROW_COUNT] = grid.count
            header[jobs.MAX_ROWS] = grid.rows
            header[jobs.MIN_ROWS] = grid.min_rows or grid.rows
            header[jobs.GROUPS] = grid.groups
            arguments += (_word(instruction.arguments[name]) for name in kernel.parameters)
        return np.concatenate([headers.ravel(), np.array(arguments, np.int64)])

    @cached_property
    def address(self) -> int:
        return self.code.ctypes.data


def _word(argument: Argument) -> int:
    if isinstance(argument, np.ndarray):
        return argument.ctypes.data
    return struct.unpack("q", struct.pack("d", argument))[0] if isinstance(argument, float) else int(argument)


class Call(NamedTuple):
    """A program, with its row counts in the order of `RowCount`."""

    program: Program
    counts: tuple[int, ...]


class ThreadPool:
    """One thread for each row of `scratch`: the caller's own, and helpers."""

    def __init__(self, scratch: NDArray[np.float32]) -> None:
        self.size = len(scratch)
        self._crews = Crews(self.size)
        self._use(scratch)

    def with_scratch(self, scratch: NDArray[np.float32]) -> "ThreadPool":
        """Return the same threads with other scratch memory. Two pools would crowd each other, since helpers poll."""
        twin = copy.copy(self)
        twin._use(scratch)
        return twin

    @property
    def helper_ids(self) -> list[int]:
        """The system's ids for threads 1 and up."""
        return [helper.native_id or 0 for helper in self._crews.full.threads]

    def limit(self, threads: int | None) -> None:
        """Run later calls on at most so many threads, or with None on all. This applies to a twin too."""
        self._crews.limit(threads)

    def run(self, program: Program, *counts: int, alone: bool = False) -> None:
        """Return when every job is done. With `alone` no helper takes part, and several threads may call at once."""
        call = Call(program, counts)
        if alone:
            self._crews.full.run_alone(self._describe(call))
        else:
            self.finish([call])

    def start(self, call: Call) -> None:
        """Let the helpers begin a call while the caller does something else. `finish` completes it."""
        self._crews.current.start(self._describe(call))

    def finish(self, calls: Sequence[Call] = (), timings: list[TimedOperation] | None = None) -> None:
        """Complete any call that was started, and then these in order. `timings` gets the instructions of these."""
        runs = [self._describe(call, timed=timings is not None) for call in calls]
        self._crews.current.finish(runs)
        if timings is not None:
            for call, run in zip(calls, runs, strict=True):
                assert run.times is not None
                spans = pairwise((run.times[:, 0] * 10**9 + run.times[:, 1]).tolist())
                for instruction, (start, end) in zip(call.program.instructions, spans, strict=True):
                    timings.append(TimedOperation(instruction.name, start, end))

    def close(self) -> None:
        self._crews.close()

    def _use(self, scratch: NDArray[np.float32]) -> None:
        self._scratch = scratch
        self._blank_words = array("q", [0] * (jobs.COUNTS + len(RowCount)))
        self._blank_words[jobs.SCRATCH] = scratch.ctypes.data
        self._blank_words[jobs.SCRATCH_STRIDE] = scratch.strides[0]
        self._blank_words[jobs.CLOCK] = -1

    def _describe(self, call: Call, timed: bool = False) -> Run:
        program = call.program
        if program.scratch_floats > self._scratch.shape[1]:
            raise ValueError("The program needs more scratch memory than the threads have")
        words = self._blank_words[:]
        words[jobs.CODE] = program.address
        words[jobs.LENGTH] = len(program.instructions)
        for index, count in enumerate(call.counts, jobs.COUNTS):
            words[index] = count
        run = Run(words, program.code)
        if timed:
            run.times = np.zeros((1 + len(program.instructions), 2), np.int64)
            words[jobs.CLOCK] = time.CLOCK_MONOTONIC
            words[jobs.TIMES] = run.times.ctypes.data
        return run
