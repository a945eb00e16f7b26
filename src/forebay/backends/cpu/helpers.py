"""The threads that help with runs, and the state that they share with the caller, which is thread 0.

A helper stays in native code while runs follow each other, so a step wakes no thread and none of them needs the GIL.
"""

import ctypes
import threading
from array import array
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from forebay.backends.cpu import jobs, library

MAX_KEPT_RUNS = 64
"""Finished runs are freed in batches, because finding out which of them a helper may still read takes time."""
_ENTER = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)


@dataclass(slots=True)
class Run:
    """One execution of a program. `jobs.py` describes its words, which hold the addresses of the two arrays."""

    words: "array[int]"
    code: NDArray[np.int64]
    times: NDArray[np.int64] | None = None

    @property
    def address(self) -> int:
        return self.words.buffer_info()[0]


class Helpers:
    """Runs are done one at a time, and only one thread may be giving them."""

    def __init__(self, threads: int) -> None:
        self._size = threads
        self._enter = _ENTER(library.linked["run"].address)
        self._state = _new_state(threads)
        self._address = self._state.ctypes.data
        self._latest_number = 0
        self._kept: deque[Run] = deque()
        """The latest runs, which a helper that has lost its core may yet read."""
        self._started: Run | None = None
        self._closed = False
        self._new_run = threading.Condition(threading.Lock())
        self.threads = [
            threading.Thread(target=self._help, args=(thread,), name=f"kernels-{thread}", daemon=True)
            for thread in range(1, threads)
        ]
        for helper in self.threads:
            helper.start()

    def start(self, run: Run) -> None:
        """Let the helpers begin a run without the caller. The next call of `finish` completes it first."""
        self.finish()
        self._add([run])
        self._started = run
        self._enter(self._address, run.address, jobs.START_ONLY, self._size)

    def finish(self, runs: Sequence[Run] = ()) -> None:
        """Complete the run that was started and then these, in a single native call."""
        chain = [self._started, *runs] if self._started else runs
        if chain:
            for run, following in pairwise(chain):
                run.words[jobs.FOLLOWING] = following.address
            self._add(runs)
            self._started = None
            self._enter(self._address, chain[0].address, 0, self._size)

    def run_alone(self, run: Run) -> None:
        """The run gets a state of its own, so any number of threads may do this at once."""
        state = _new_state(1)
        self._enter(state.ctypes.data, run.address, 0, 1)

    def close(self) -> None:
        self.finish()
        with self._new_run:
            self._closed = True
            self._new_run.notify_all()

    def _add(self, runs: Sequence[Run]) -> None:
        if len(self._kept) >= MAX_KEPT_RUNS:
            self._free_runs()
        with self._new_run:
            for run in runs:
                self._latest_number += 1
                run.words[jobs.NUMBER] = self._latest_number
                self._kept.append(run)
            self._new_run.notify_all()

    def _free_runs(self) -> None:
        """A helper that is reading no run can only go on to the latest."""
        reading = self._state[jobs.THREAD_STATES + jobs.READING :: jobs.THREAD_STATE].tolist()
        oldest = min(filter(None, reading), default=self._latest_number)
        while self._kept[0].words[jobs.NUMBER] < oldest:
            self._kept.popleft()

    def _help(self, thread: int) -> None:
        seen = 0
        while True:
            with self._new_run:
                while self._latest_number == seen and not self._closed:
                    self._new_run.wait()
                if self._closed:
                    return
            seen = self._enter(self._address, None, thread, self._size)


class Crews:
    """A set of helpers for each thread count that has been asked for. All but the current set sleep.

    Helpers stay in native code while runs follow each other, so one set cannot be told to shrink.
    """

    def __init__(self, threads: int) -> None:
        self.full = Helpers(threads)
        self.current = self.full
        self._threads = threads
        self._by_size = {threads: self.full}

    def limit(self, threads: int | None) -> None:
        size = min(threads or self._threads, self._threads)
        self.current.finish()
        if size not in self._by_size:
            self._by_size[size] = Helpers(size)
        self.current = self._by_size[size]

    def close(self) -> None:
        for helpers in self._by_size.values():
            helpers.close()


def _new_state(threads: int) -> NDArray[np.int64]:
    """Return zeroed words that start on a row's boundary."""
    size = jobs.THREAD_STATES + threads * jobs.THREAD_STATE
    words = np.zeros(size + jobs.ROW, np.int64)
    return words[-words.ctypes.data // words.itemsize % jobs.ROW :][:size]
