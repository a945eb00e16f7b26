"""The places of a prompt's images, and the positions at which the prompt may be cut."""

import struct
from bisect import bisect_left, bisect_right
from dataclasses import replace
from operator import attrgetter

from forebay.backends.protocol import Chunk, ImageGrid
from forebay.backends.rotary_positions import ImageGrids
from forebay.engine.messages import ImageSpan, Submit

ViewKey = tuple[bytes, bytes, str]
_START = attrgetter("start")
_END = attrgetter("end")


class PromptImages:
    """This never changes, so beams share it, and any thread may read it."""

    def __init__(self, request: Submit, bidirectional: bool) -> None:
        """If `bidirectional`, a view's tokens attend to one another in both directions, and are computed together."""
        self.spans = request.images
        self.end = self.spans[-1].end if self.spans else 0
        """The position after the last placeholder."""
        self._bidirectional = bidirectional
        self._grids = ImageGrids(ImageGrid(span.start, *span.grid) for span in self.spans)
        self._scope = request.cache_scope
        self._salt = request.cache_salt

    def key(self, index: int) -> ViewKey:
        """The key of a span's output. Requests share an output only if they may also share KV."""
        return self.spans[index].digest, self._scope, self._salt

    def first_after(self, position: int) -> int:
        """The index of the first span that has a token at this position or later."""
        return bisect_right(self.spans, position, key=_END)

    def overlapping(self, start: int, end: int) -> range:
        """The indices of the spans that have tokens from `start` up to `end`."""
        return range(self.first_after(start), bisect_left(self.spans, end, key=_START))

    def digests(self, start: int, end: int) -> bytes:
        """What the spans that begin from `start` up to `end` add to the key of that page."""
        spans = self.spans[bisect_left(self.spans, start, key=_START) : bisect_left(self.spans, end, key=_START)]
        return b"".join(struct.pack("4i", span.start, span.length, *span.grid) + span.digest for span in spans)

    def attach(self, chunk: Chunk) -> Chunk:
        """The chunk with what its rotary positions and its attention need to know of the images."""
        chunk = self._grids.attach(chunk)
        if self._bidirectional and chunk.image_grids:
            return replace(chunk, bidirectional=[(grid.start, grid.end) for grid in chunk.image_grids])
        return chunk

    def cut_before(self, position: int) -> int:
        """The last position up to this one at which a chunk or a cache hit may end."""
        span = self._cut_by(position)
        return span.start if span else position

    def cut_after(self, position: int) -> int:
        """The first position from this one at which a chunk may end."""
        span = self._cut_by(position)
        return span.end if span else position

    def can_cut(self, position: int) -> bool:
        return self._cut_by(position) is None

    def _cut_by(self, position: int) -> ImageSpan | None:
        """The bidirectional span that has tokens on both sides of the position, if there is one."""
        if not self._bidirectional or position >= self.end:
            return None
        span = self.spans[self.first_after(position)]
        return span if span.start < position else None
