"""Zeroed memory straight from the system. It costs nothing until touched, and asks for huge pages."""

import mmap
from contextlib import suppress
from math import prod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

BLOCK = 256 << 20
LINE = 64
HUGE_PAGE = 2 << 20


def reserve(size: int) -> mmap.mmap:
    block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if mmap.PAGESIZE == 4096:  # With larger pages a huge one is up to 512 MiB, which no margin covers.
        with suppress(AttributeError, OSError):  # Only Linux has huge pages on request, and they can be built out.
            block.madvise(mmap.MADV_HUGEPAGE)
    return block


class Arena:
    """Arrays that live as long as the model does, end to end, each starting on a cache line."""

    def __init__(self) -> None:
        self.used = 0
        self._rest: NDArray[np.uint8] = np.empty(0, np.uint8)
        self._arrays: list[NDArray[np.uint8]] = []

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> NDArray[Any]:
        size = prod(shape) * np.dtype(dtype).itemsize
        taken = -(-size // LINE) * LINE
        if taken > len(self._rest):
            self._rest = np.frombuffer(reserve(max(taken, BLOCK)), np.uint8)
        array, self._rest = self._rest[:size], self._rest[taken:]
        self.used += taken
        self._arrays.append(array)
        return array.view(dtype).reshape(shape)

    def touch(self) -> None:
        """Make it all resident, which zeroes it."""
        for array in self._arrays:
            array.fill(0)
