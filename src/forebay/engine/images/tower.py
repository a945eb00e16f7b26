"""Decides which views the vision tower works on, asks for their pixels, and hands their outputs to chunks.

Before each step, every prompt holds the views that come next in it, as far as the end of its next image. Holds are
worked out afresh each time, so a sequence that is preempted or cancelled has nothing to release.

Nothing can deadlock. A prompt holds no view unless it holds all its earlier ones that it has yet to compute, so a
prompt that holds any can always advance and free them. Prompts that hold none get room in the order in which they
began to wait. A view that has the tower's pages needs nothing more.
"""

from bisect import bisect_right
from collections import defaultdict
from dataclasses import replace
from itertools import chain, count

import numpy as np

from forebay.backends.image_memory import image_cache_bytes
from forebay.backends.protocol import Backend, Chunk, ViewChunk
from forebay.engine.encoding import Encoding
from forebay.engine.images.views import View, ViewCache
from forebay.engine.messages import PixelRequest, Pixels, Submit
from forebay.engine.prompt_images import PromptImages
from forebay.engine.sequence import Sequence


class TowerScheduler:
    def __init__(self, backend: Backend) -> None:
        vision = backend.shape.vision
        assert vision
        self.views = ViewCache(image_cache_bytes(vision), backend.tower_pages)
        self._backend = backend
        self._vision = vision
        self._held: dict[Sequence, list[View]] = {}
        self._waiting_for_room: dict[Sequence, None] = {}
        self._client_turns: dict[int, None] = {}
        """The clients whose prompts have images ahead. The one that has gone longest without pages is first."""
        self._request_ids = count()
        self._open_requests: dict[int, tuple[Sequence, list[View]]] = {}
        self._unsent: list[PixelRequest] = []
        self._runs = 0

    @property
    def awaits_pixels(self) -> bool:
        return bool(self._open_requests)

    @property
    def has_unsent_requests(self) -> bool:
        return bool(self._unsent)

    def images_of(self, request: Submit) -> PromptImages:
        return PromptImages(request, self._backend.costs.bidirectional_images)

    def take_requests(self) -> list[PixelRequest]:
        unsent = self._unsent
        self._unsent = []
        return unsent

    def take_runs(self) -> int:
        """How many views have been finished since the last call."""
        runs = self._runs
        self._runs = 0
        return runs

    def receive(self, pixels: Pixels) -> None:
        if pixels.id in self._open_requests:
            _, views = self._open_requests.pop(pixels.id)
            for view, values in zip(views, pixels.views, strict=True):
                view.pixels = values

    def has_output(self, sequence: Sequence, index: int) -> bool:
        view = self.views.find(sequence.images.key(index))
        return bool(view and view.output)

    def assign(self, prompts: list[Sequence]) -> None:
        """Prepare a step for these running prompts, each of which has images ahead."""
        self._drop_orphaned_requests()
        self._held = {sequence: self._next_views(sequence) for sequence in prompts}
        self._request_pixels()
        self._hand_out_pages()
        for sequence, views in self._held.items():
            sequence.tower_work = sum(view.work_left for view in views)

    def can_advance(self, sequence: Sequence) -> bool:
        """Whether a step could do anything for the sequence. One that was not assigned has to wait."""
        return sequence in self._held and bool(self.ready_tokens(sequence) or self.unfinished(sequence))

    def ready_tokens(self, sequence: Sequence) -> int:
        """How many of the sequence's next tokens need nothing more from the tower."""
        spans = sequence.images.spans
        index = sequence.images.first_after(sequence.computed)
        for view in self._held.get(sequence, ()):
            if not view.output:
                break
            index += 1
        return max(0, spans[index].start - sequence.computed) if index < len(spans) else sequence.gap

    def unfinished(self, sequence: Sequence) -> list[View]:
        """The sequence's views that the tower can work on now."""
        return [view for view in self._held.get(sequence, ()) if view.has_tiles_left]

    def work(self, view: View, tiles: int) -> float:
        """The work of an unfinished view's next tiles."""
        assert view.encoding
        start = view.encoding.computed
        return self._backend.costs.tower_work(self._vision, view.span.size, start, start + tiles)

    def tiles_within(self, view: View, work: float) -> int:
        """How many of an unfinished view's next tiles take no more than `work`."""
        assert view.encoding
        return bisect_right(range(1, view.encoding.gap + 1), work, key=lambda tiles: self.work(view, tiles))

    def next_chunk(self, view: View, tiles: int) -> ViewChunk:
        """Plan the view's next tiles."""
        encoding = view.encoding
        assert encoding
        start = encoding.computed
        encoding.computed += tiles
        pixels = view.pixels if start < self._vision.first_pass_tiles(view.span.size) else b""
        return ViewChunk(view.span.size, encoding.table, start, encoding.computed, pixels)

    def with_outputs(self, sequence: Sequence, chunk: Chunk) -> Chunk:
        """The chunk with the tower's rows for its placeholders, which must be among the `ready_tokens`."""
        images = sequence.images
        hidden = self._backend.shape.hidden
        positions = list(chunk.embedded_positions)
        embeddings = [chunk.embeddings]
        deepstack = []
        for index, view in zip(images.overlapping(chunk.start, chunk.end), self._held[sequence], strict=False):
            span = images.spans[index]
            start = max(chunk.start, span.start)
            end = min(chunk.end, span.end)
            positions += range(start, end)
            rows = np.frombuffer(view.output, np.float32).reshape(span.length, -1)[
                start - span.start : end - span.start
            ]
            embeddings.append(rows[:, :hidden].tobytes())
            deepstack.append(rows[:, hidden:].tobytes())
        return replace(
            chunk, embedded_positions=positions, embeddings=b"".join(embeddings), deepstack=b"".join(deepstack)
        )

    def record(self, chunks: dict[View, ViewChunk]) -> None:
        """Read the outputs of the views that a collected step has finished."""
        for view, chunk in chunks.items():
            # A later step may have been planned meanwhile, and have taken an unfinished view's pages.
            if view.encoding and chunk.table is view.encoding.table and chunk.end == view.encoding.tiles:
                self.views.finish(view, self._backend.read_view(chunk.size, chunk.table))
                self._runs += 1

    def clear(self) -> None:
        """Free everything. The engine must be idle."""
        self.assign([])
        self.views.clear()

    def _drop_orphaned_requests(self) -> None:
        """The server does not answer for a sequence that has ended. Another that needs the views asks again."""
        for id, (sequence, views) in list(self._open_requests.items()):
            if not sequence.tables:
                del self._open_requests[id]
                for view in views:
                    self.views.remove(view)

    def _horizon(self, sequence: Sequence) -> range:
        """The indices of the spans that remain of the sequence's current image, and of those of its next."""
        spans = sequence.images.spans
        first = sequence.images.first_after(sequence.computed)
        beyond = (index for index in range(first, len(spans)) if spans[index].image > spans[first].image + 1)
        return range(first, next(beyond, len(spans)))

    def _next_views(self, sequence: Sequence) -> list[View]:
        views = []
        for index in self._horizon(sequence):
            view = self.views.use(sequence.images.key(index))
            if view is None:
                break
            views.append(view)
        return views

    def _held_views(self) -> set[View]:
        return set(chain.from_iterable(self._held.values()))

    def _request_pixels(self) -> None:
        """Prompts that hold nothing go first. The others then look ahead, so that decoding overlaps the tower."""
        in_order = dict.fromkeys([*self._waiting_for_room, *self._held])
        waiting = [sequence for sequence in in_order if self._held.get(sequence) == []]
        ahead = [sequence for sequence, views in self._held.items() if views]
        for sequence in waiting + ahead:
            if not self._extend(sequence):
                break
        self._waiting_for_room = {sequence: None for sequence in waiting if not self._held[sequence]}

    def _extend(self, sequence: Sequence) -> bool:
        """Request the sequence's next missing views, unless it waits for others. Returns False if there is no room."""
        held = self._held[sequence] = self._next_views(sequence)  # Another prompt may just have requested the same.
        missing = self._horizon(sequence)[len(held) :]
        if not missing or not all(view.pixels or view.output for view in held):
            return True
        id = next(self._request_ids)
        views = self._new_views(sequence, missing, id)
        if not self.views.make_room(sum(view.size for view in views), self._held_views()):
            return False
        for view in views:
            self.views.add(view)
        held += views
        self._open_requests[id] = sequence, views
        self._unsent.append(PixelRequest(id, sequence.request.id, tuple(missing[: len(views)])))
        return True

    def _new_views(self, sequence: Sequence, missing: range, request_id: int) -> list[View]:
        """The first missing view, and as many more of its image as fit in half the cache. They are decoded together."""
        images = sequence.images
        views: list[View] = []
        size = 0
        for index in missing:
            span = images.spans[index]
            output_bytes = 4 * self._vision.output_width * span.length
            work = self._backend.costs.tower_work(self._vision, span.size, 0, self._vision.tiles(span.size))
            view = View(images.key(index), span, request_id, span.pixel_bytes + output_bytes, work)
            size += view.size
            if views and (span.image != views[0].span.image or 2 * size > self.views.capacity):
                break
            if self.views.find(view.key) or any(view.key == other.key for other in views):
                break
            views.append(view)
        return views

    def _hand_out_pages(self) -> None:
        """Clients take turns by view, and each client's views go in the order in which they were requested.

        No view passes one that does not fit yet, or small views could starve a large one.
        """
        queues: defaultdict[int, list[View]] = defaultdict(list)
        for sequence, views in self._held.items():
            queues[sequence.request.client] += views
        turns = dict.fromkeys(client for client in [*self._client_turns, *queues] if client in queues)
        self._client_turns = turns
        held = self._held_views()
        while True:
            client = next((client for client in turns if any(view.needs_pages for view in queues[client])), None)
            if client is None:
                return
            view = min((view for view in queues[client] if view.needs_pages), key=lambda view: view.request_id)
            patches = self._vision.patches(view.span.size)
            table = self.views.claim_pages(-(-patches // self._backend.page_tokens), held)
            if table is None:
                return
            view.encoding = Encoding(patches, table, self._vision.tiles(view.span.size))
            turns[client] = turns.pop(client)
