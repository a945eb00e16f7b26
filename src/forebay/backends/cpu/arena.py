"""Zeroed memory straight from the system. It costs nothing until touched, and asks for huge pages."""

import mmap
from contextlib import suppress
from math import prod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

BLOCK = 256 << 20
LINE = 64


def reserve(size: int) -> mmap.mmap:
    block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # Only Linux has huge pages on request, and they can be built out.
        block.madvise(mmap.MADV_HUGEPAGE)
    return block


class Arena:
    """Arrays that live as long as the model does, end to end, each starting on a cache line."""

    def __init__(self) -> None:
        self.used = 0
        self._rest: NDArray[np.uint8] = np.empty(0, np.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> NDArray[Any]:
        size = prod(shape) * np.dtype(dtype).itemsize
        taken = -(-size // LINE) * LINE
        if taken > len(self._rest):
            self._rest = np.frombuffer(reserve(max(taken, BLOCK)), np.uint8)
        array, self._rest = self._rest[:size], self._rest[taken:]
        self.used += taken
        return array.view(dtype).reshape(shape)
