"""Zeroed memory straight from the system. It costs nothing until touched, and asks for huge pages."""

import mmap
from contextlib import suppress


def reserve(size: int) -> mmap.mmap:
    prefer_huge_pages(block := mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))
    return block


def prefer_huge_pages(block: mmap.mmap) -> None:
    if mmap.PAGESIZE == 4096:  # With larger pages a huge one is up to 512 MiB, which no margin covers.
        with suppress(AttributeError, OSError):  # Only Linux has huge pages on request, and they can be built out.
            block.madvise(mmap.MADV_HUGEPAGE)
