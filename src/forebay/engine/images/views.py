"""The views that the engine holds, from the request for their pixels until the tower's output is evicted.

A view takes its room in the image cache before its pixels are requested, so nothing that arrives has to wait for
memory. It takes pages of the tower's own pool only while the tower works on it.
"""

from collections import OrderedDict
from collections.abc import Collection
from dataclasses import dataclass

from forebay.engine.encoding import Encoding
from forebay.engine.messages import ImageSpan
from forebay.engine.prompt_images import ViewKey


@dataclass(slots=True, eq=False)
class View:
    """All sequences that have the same key for a span share this."""

    key: ViewKey
    span: ImageSpan
    """The span of the first sequence that needed the view. Its `start` means nothing to the others."""
    request_id: int
    """The `PixelRequest` that asked for the view. Ids rise with time."""
    size: int
    """The bytes that the view takes in the cache."""
    work: float
    """The tower's whole work for the view."""
    pixels: bytes = b""
    encoding: Encoding | None = None
    output: bytes = b""
    """A row of float32 for each of the span's tokens, once the tower has finished."""

    @property
    def work_left(self) -> float:
        if self.output:
            return 0
        return self.work * self.encoding.gap / self.encoding.tiles if self.encoding else self.work

    @property
    def needs_pages(self) -> bool:
        return bool(self.pixels) and not self.encoding

    @property
    def has_tiles_left(self) -> bool:
        return bool(self.encoding and self.encoding.gap)

    @property
    def finishing(self) -> bool:
        """Whether the last tile has been planned. The output is read once that step is done."""
        return bool(self.encoding and not self.encoding.gap)


class ViewCache:
    def __init__(self, capacity: int, tower_pages: int) -> None:
        self.capacity = capacity
        self.used = 0
        self.free_pages = list(reversed(range(tower_pages)))
        self._views: OrderedDict[ViewKey, View] = OrderedDict()
        """The least recently used is first."""

    def find(self, key: ViewKey) -> View | None:
        return self._views.get(key)

    def use(self, key: ViewKey) -> View | None:
        """Find a view, and make it the last to be evicted."""
        if key in self._views:
            self._views.move_to_end(key)
        return self._views.get(key)

    def make_room(self, size: int, held: Collection[View]) -> bool:
        """Evict views that are not `held` until that many bytes are free. Evicts nothing if that cannot succeed."""
        missing = self.used + size - self.capacity
        victims = []
        for view in self._views.values():
            if missing <= 0:
                break
            if view not in held and not view.finishing:
                victims.append(view)
                missing -= view.size
        if missing > 0:
            return False
        for view in victims:
            self.remove(view)
        return True

    def add(self, view: View) -> None:
        """The caller has made room."""
        self._views[view.key] = view
        self.used += view.size

    def remove(self, view: View) -> None:
        if self._views.get(view.key) is view:
            del self._views[view.key]
            self.used -= view.size
            self._release_pages(view)

    def claim_pages(self, count: int, held: Collection[View]) -> list[int] | None:
        """Take pages of the tower's pool. Views that are not `held` lose their unfinished work if that is needed."""
        for view in self._views.values():
            if len(self.free_pages) >= count:
                break
            if view.has_tiles_left and view not in held:
                self._release_pages(view)
        return [self.free_pages.pop() for _ in range(count)] if len(self.free_pages) >= count else None

    def finish(self, view: View, output: bytes) -> None:
        """Keep a view's output in place of its pixels and its pages."""
        self._release_pages(view)
        view.output = output
        view.pixels = b""
        view.size -= view.span.pixel_bytes
        self.used -= view.span.pixel_bytes

    def clear(self) -> None:
        for view in list(self._views.values()):
            self.remove(view)

    def _release_pages(self, view: View) -> None:
        if view.encoding:
            self.free_pages += reversed(view.encoding.table)
            view.encoding = None
