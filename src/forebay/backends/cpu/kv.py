"""KV storage. A page holds the keys and values of one cache group's layers in one stretch of memory.

Memory is given back only from the top. A hole inside a huge page frees nothing at once, and the system fills it again.
"""

import mmap
from collections.abc import Mapping
from functools import partial

import numpy as np
from numpy.typing import NDArray

from forebay.backends.cpu.operands import Operand
from forebay.backends.cpu.program import Argument
from forebay.backends.cpu.target import PAGE, SCALES, host
from forebay.backends.page_layout import PageLayout
from forebay.memory.heap import map_zeroed
from forebay.models.layers import Attention, HeadShape


class CpuKvCache:
    def __init__(self, layout: PageLayout, operand: Operand, max_bytes: int, min_page_bytes: int = 0) -> None:
        self.layout = layout
        self.operand = operand
        dtype = operand.format.dtype
        self._hidden = _hidden_bytes(layout, operand)
        self.page_bytes = page_bytes(layout, operand, min_page_bytes)
        self._memory = map_zeroed(max(1, max_bytes // self.page_bytes) * self.page_bytes)
        self.pages = np.frombuffer(self._memory, dtype).reshape(-1, self.page_bytes // dtype.itemsize)

    def locate(self, layer: Attention) -> tuple[int, dict[str, Argument]]:
        """Return the layer's cache group, and the arguments through which a kernel finds its KV in any page."""
        group, offset = self.layout.locate(layer, partial(_layer_items, self.operand))
        head_stride = _head_items(self.operand, layer.head_size)
        return group, {"kv": self.pages[0, offset:], "page_stride": self.pages.shape[1], "head_stride": head_stride}

    def hidden_states(self) -> NDArray[np.float32]:
        """Return the part of every page in which an encoder keeps its hidden states, as [pages, slots, hidden]."""
        return self.pages.view(np.uint8)[:, self._hidden].view(np.float32).reshape(len(self.pages), PAGE, -1)

    def keep(self, count: int, moves: Mapping[int, int]) -> None:
        for old, new in moves.items():
            self.pages[new] = self.pages[old]
        if count < len(self.pages):
            self._memory.madvise(mmap.MADV_DONTNEED, count * self.page_bytes)


def page_bytes(layout: PageLayout, operand: Operand, at_least: int = 0) -> int:
    kv = layout.page_size(partial(_layer_items, operand)) * operand.format.dtype.itemsize
    needed = max(kv, _hidden_bytes(layout, operand).stop, at_least)
    # With an even number of the system's pages, one head's KV would crowd into a few sets of the CPU's cache.
    return (-(-needed // mmap.PAGESIZE) | 1) * mmap.PAGESIZE


def _hidden_bytes(layout: PageLayout, operand: Operand) -> slice:
    start = layout.hidden_offset(partial(_layer_items, operand)) * operand.format.dtype.itemsize
    return slice(start, start + PAGE * layout.hidden_bytes)


def _layer_items(operand: Operand, shape: HeadShape) -> int:
    return shape.kv_heads * _head_items(operand, shape.size)


def _head_items(operand: Operand, size: int) -> int:
    return SCALES // operand.format.dtype.itemsize + PAGE * (size + size % 2 + host().padded(size))
