"""Programs of kernel calls, and the threads that run one in a single native call each."""

import ctypes
import struct
import threading
from dataclasses import dataclass
from functools import cached_property
from queue import SimpleQueue
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forebay.backends.cpu import library
from forebay.backends.cpu.target import COUNTS, HEADER, INSTRUCTION

Argument = NDArray[Any] | int | float
_WORD, _ADDRESS = ctypes.c_int64, ctypes.c_void_p
_RUN = ctypes.CFUNCTYPE(None, _ADDRESS, _WORD, _ADDRESS, _WORD, _WORD, _ADDRESS, _ADDRESS, _WORD)


@dataclass(frozen=True)
class Grid:
    """An instruction's jobs: blocks of at most `rows` rows, times `groups`. A run's `counts[count]` is all its rows."""

    rows: int
    groups: int = 1
    count: int = 0


@dataclass(frozen=True)
class Instruction:
    kernel: str
    grid: Grid
    arguments: dict[str, Argument]


class Program:
    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self.scratch_floats = 0

    def add(self, kernel: str, grid: Grid, scratch_floats: int = 0, **arguments: Argument) -> None:
        self.instructions.append(Instruction(kernel, grid, arguments))
        self.scratch_floats = max(self.scratch_floats, scratch_floats)

    @property
    def kernels(self) -> set[str]:
        return {"run", *(instruction.kernel for instruction in self.instructions)}

    @cached_property
    def code(self) -> NDArray[np.int64]:
        """The instructions as the runner reads them. Their kernels must have been prepared."""
        code = np.zeros((len(self.instructions), INSTRUCTION), np.int64)
        for words, instruction in zip(code, self.instructions, strict=True):
            kernel, grid = library.linked[instruction.kernel], instruction.grid
            arguments = [_word(instruction.arguments[name]) for name in kernel.parameters]
            words[: HEADER + len(arguments)] = kernel.address, grid.count, grid.rows, grid.groups, *arguments
        return code


def _word(argument: Argument) -> int:
    if isinstance(argument, np.ndarray):
        return argument.ctypes.data
    return struct.unpack("q", struct.pack("d", argument))[0] if isinstance(argument, float) else int(argument)


class Team:
    """A thread for each row of `scratch`: the caller, and helpers that sleep between runs."""

    def __init__(self, scratch: NDArray[np.float32]) -> None:
        self._size, self._scratch = len(scratch), scratch
        self._native = _RUN(library.linked["run"].address)
        self._begun = np.zeros(1, np.int64)
        self._inboxes: list[SimpleQueue[Any]] = [SimpleQueue() for _ in range(self._size - 1)]
        for thread, inbox in enumerate(self._inboxes, 1):
            threading.Thread(target=self._help, args=(thread, inbox), name=f"kernels-{thread}", daemon=True).start()

    def run(self, program: Program, *counts: int, alone: bool = False) -> None:
        """Return when every job is done. `alone` spares waking helpers for a single job."""
        if program.scratch_floats > self._scratch.shape[1]:
            raise ValueError("The program needs more scratch memory than the team has")
        state = np.zeros(COUNTS + (1 + self._size) * len(program.code), np.int64)
        state[: len(counts)] = counts
        number = int(self._begun[0]) + (not alone)
        for inbox in () if alone else self._inboxes:
            inbox.put((program.code, state, number))
        self._work(0, program.code, state, number)

    def close(self) -> None:
        for inbox in self._inboxes:
            inbox.put(None)

    def _help(self, thread: int, inbox: SimpleQueue[Any]) -> None:
        while run := inbox.get():
            self._work(thread, *run)

    def _work(self, thread: int, code: NDArray[np.int64], state: NDArray[np.int64], number: int) -> None:
        scratch, begun = self._scratch[thread].ctypes.data, self._begun.ctypes.data
        self._native(code.ctypes.data, len(code), state.ctypes.data, thread, self._size, scratch, begun, number)
