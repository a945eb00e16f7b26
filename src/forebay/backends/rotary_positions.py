"""Each token's rotary positions on the three axes of M-RoPE, which differ from its index once an image has begun.

A text token has one position on all axes. An image's tokens all start from the position that the first would have had
as text, and add their row on one axis and their column on another. The text after an image resumes at the largest of
those positions plus one.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from forebay.backends.protocol import Chunk, ImageGrid
from forebay.models.layers import Axis


class ImageGrids:
    """The images of one sequence, in order."""

    def __init__(self, grids: Iterable[ImageGrid]) -> None:
        self._grids = tuple(grids)
        self._starts = [grid.start for grid in self._grids]
        self._ends = [grid.end for grid in self._grids]
        self._offsets = list(accumulate((grid.rotary_shift for grid in self._grids), initial=0))

    def attach(self, chunk: Chunk) -> Chunk:
        """Return the chunk with its `image_grids` and `rotary_offset`. It may then be lengthened by text."""
        first = bisect_right(self._ends, chunk.start)
        stop = bisect_left(self._starts, chunk.end)
        return replace(chunk, image_grids=self._grids[first:stop], rotary_offset=self._offsets[first])


def rotary_positions(chunks: Sequence[Chunk], bounds: Sequence[int], indices: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return [axes, rows] for a step, given each chunk's first row and each row's index in its sequence."""
    positions = np.empty((len(Axis), len(indices)), np.int64)
    positions[:] = indices
    for number, chunk in enumerate(chunks):
        if not (chunk.rotary_offset or chunk.image_grids):
            continue
        own = positions[:, bounds[number] : bounds[number + 1]]
        offset = chunk.rotary_offset
        own += offset
        for grid in chunk.image_grids:
            inside = grid.within(chunk.start, chunk.end)
            rows, columns = np.divmod(np.arange(inside.start, inside.stop) - grid.start, grid.columns)
            image = own[:, inside.start - chunk.start : inside.stop - chunk.start]
            image[:] = grid.start + offset
            image[Axis.ROW] += rows
            image[Axis.COLUMN] += columns
            own[:, inside.stop - chunk.start :] += grid.rotary_shift
            offset += grid.rotary_shift
    return positions
