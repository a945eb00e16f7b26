"""A vision tower for the simulated back end, and a server that answers the engine's requests for pixels.

An image's pixels follow from its digest, and the tower's output from the pixels. The model sees each placeholder as a
token that follows from that output, so its pages and its answer differ between images that have the same placeholders.
"""

import random
import zlib
from dataclasses import replace
from functools import cache
from operator import eq

import numpy as np
from msgspec import structs

from forebay.backends.protocol import ChunkOutput, ImageGrid
from forebay.engine.messages import ImageSpan, Pixels
from forebay.models.vision import VisionShape
from tests.engine.simulation import FakeBackend

MERGE = 4
"""A token has 16 patches of one pixel, so a tile has two tokens."""
PASSES = 3
PLACEHOLDER = 1


def span(start, length, name, image=0):
    return ImageSpan(start, length, f"{name}/{length}".encode(), (MERGE, MERGE * length), (1, length), image)


@cache
def pixels_of(span):
    return random.Random(span.digest).randbytes(span.pixel_bytes)


@cache
def tokens_of(pixels):
    return [10 + (zlib.crc32(pixels) + index) % 240 for index in range(len(pixels) // (3 * MERGE**2))]


def as_seen(request):
    """The request with the tokens that the model sees in place of its placeholders."""
    prompt = list(request.prompt)
    for each in request.images:
        prompt[each.start : each.end] = tokens_of(pixels_of(each))
    return structs.replace(request, prompt=prompt)


def with_images(request, spans):
    prompt = list(request.prompt)
    for each in spans:
        prompt[each.start : each.end] = [PLACEHOLDER] * each.length
    return structs.replace(request, prompt=prompt, images=tuple(spans))


def with_random_images(rng, request, view_tokens):
    """Prompts have one of a few layouts, each with a few choices of pictures, so that they often share a prefix."""
    layout = random.Random(rng.randrange(3))
    names = random.Random(rng.randrange(3))
    spans = []
    position = image = 0
    while rng.random() < 0.9:
        position += layout.choice([0, 1, 5])
        image += layout.randrange(2)
        length = layout.randint(1, view_tokens)
        if position + length > len(request.prompt):
            break
        spans.append(span(position, length, names.randrange(3), image))
        position += length
    return with_images(request, spans)


class VisionBackend(FakeBackend):
    """It checks all that a chunk says of images against the request that the chunk belongs to."""

    def __init__(self, *arguments, view_tokens, bidirectional=False, blocks=1, patch_cost=0.2, **options):
        """The tower's pool holds the largest view and one more token."""
        super().__init__(*arguments, **options)
        vision = VisionShape(patch=1, merge=MERGE, max_tokens=view_tokens, passes=PASSES, output_width=2)
        self.shape = replace(self.shape, vision=vision)
        self.costs = replace(
            self.costs,
            tower=((patch_cost, 0),) * PASSES,
            bidirectional_images=bidirectional,
            whole_tokens=view_tokens if bidirectional else 0,
            blocks=1 if self.state_pages else blocks,
        )
        self.tower_pages = -(-(vision.max_patches + vision.group) // self.page_tokens)
        self.views = []
        """The pixels of each view that the tower has begun."""
        self.scheduler = None
        self._view_chunks = []
        self._tower_pool = {}
        self.resumed = self.dropped = 0
        """How often a suspended chunk was taken on, and how often another took its place."""
        self.suspended = None
        self._partly_written = {}
        """What the suspended chunk's pages will hold. Nobody can read that yet, and any other write destroys it."""

    def run(self, chunks):
        in_blocks = [chunk for chunk in chunks if chunk.blocks]
        assert len(in_blocks) <= 1
        for chunk in in_blocks:
            self._run_blocks(chunk)
        finished = [chunk for chunk in chunks if not chunk.blocks or chunk.blocks.stop == self.costs.blocks]
        outputs = iter(super().run(finished) if finished else [])
        for chunk in finished if self.suspended else ():
            for page, contents in self._writes(chunk).items():
                own = self._partly_written.get(page)
                if own and not (own[:2] == contents[:2] and all(map(eq, own[2], contents[2]))):
                    del self._partly_written[page]
        return [next(outputs) if chunk in finished else ChunkOutput() for chunk in chunks]

    def keep_pages(self, count, moves):
        super().keep_pages(count, moves)
        moved = {moves.get(page, page): contents for page, contents in self._partly_written.items()}
        self._partly_written = {page: contents for page, contents in moved.items() if page < count}

    def _writes(self, chunk):
        return dict(write for use in self._pages_used(chunk) for write in use.writes)

    def _run_blocks(self, chunk):
        assert chunk.end - chunk.start <= self.costs.whole_tokens and chunk.blocks.stop <= self.costs.blocks
        assert all(map(self._holds_what_is_read, self._pages_used(chunk)))
        if chunk.blocks.start:
            assert self.suspended == (chunk.start, chunk.end, chunk.blocks.start), "the hidden state was lost"
            assert self._partly_written == self._writes(chunk), "the earlier blocks' KV was lost"
            self.resumed += 1
        elif self.suspended:
            self.dropped += 1
        self._partly_written = self._writes(chunk)
        self.suspended = (chunk.start, chunk.end, chunk.blocks.stop) if chunk.blocks.stop < self.costs.blocks else None

    def encode_views(self, chunks):
        self._view_chunks = chunks

    def read_view(self, size, table):
        assert all(self._tower_pool[page][1] == self.shape.vision.tiles(size) for page in table)
        [pixels] = {self._tower_pool[page][0] for page in table}
        return np.array([(token, -token) for token in tokens_of(pixels)], np.float32).tobytes()

    def _run_encoder(self):
        vision = self.shape.vision
        chunks, self._view_chunks = self._view_chunks, []
        self.tiles.append(sum(chunk.end - chunk.start for chunk in chunks))
        pages = [page for chunk in chunks for page in chunk.table]
        assert len(set(pages)) == len(pages) and set(pages) <= set(range(self.tower_pages))
        for chunk in chunks:
            assert len(chunk.table) == -(-vision.patches(chunk.size) // self.page_tokens)
            assert chunk.start < chunk.end <= vision.tiles(chunk.size)
            assert bool(chunk.pixels) == (chunk.start < vision.first_pass_tiles(chunk.size))
            pixels = chunk.pixels or self._tower_pool[chunk.table[0]][0]
            if chunk.start:
                assert all(self._tower_pool[page] == (pixels, chunk.start) for page in chunk.table), "work was lost"
            else:
                self.views.append(pixels)
            self._tower_pool |= dict.fromkeys(chunk.table, (pixels, chunk.end))
        return sum(self.costs.tower_work(vision, chunk.size, chunk.start, chunk.end) for chunk in chunks)

    def _resolved(self, chunk):
        if not self.scheduler:  # The engine is warming up.
            return chunk
        beams = (beam for sequence in self.scheduler.running.values() for beam in sequence.beams)
        request = next(beam.request for beam in beams if beam.tokens is chunk.tokens)
        prompt = as_seen(request).prompt
        spans = [each for each in request.images if each.start < chunk.end and each.end > chunk.start]
        positions = [at for each in spans for at in range(max(each.start, chunk.start), min(each.end, chunk.end))]
        assert list(chunk.embedded_positions) == positions
        assert np.frombuffer(chunk.embeddings, np.float32).tolist() == [prompt[at] for at in positions]
        assert np.frombuffer(chunk.deepstack, np.float32).tolist() == [-prompt[at] for at in positions]
        assert list(chunk.image_grids) == [ImageGrid(each.start, *each.grid) for each in spans]
        assert not any(row.embedded_positions for row in chunk.samples), "penalties must count placeholders"
        if self.costs.bidirectional_images:
            assert list(chunk.bidirectional) == [(each.start, each.end) for each in spans]
            assert len(positions) == sum(each.length for each in spans), "an image was cut"
        chunk = super()._resolved(chunk)
        return replace(chunk, tokens=[*prompt, *chunk.tokens[len(prompt) :]])


class PixelServer:
    """It answers at once, or with an `rng` after a while and in any order. It never answers for the ids in `silent`."""

    def __init__(self, engine, backend, rng=None):
        backend.scheduler = engine.scheduler
        self.asked = []
        self.silent = set()
        self._engine = engine
        self._rng = rng
        self._open = []

    @staticmethod
    def view_bytes(tokens):
        return (3 * MERGE**2 + 8) * tokens

    def serve(self):
        sequences = self._engine.scheduler._sequences
        for request in self._engine.tower.take_requests():
            spans = [sequences[request.sequence].request.images[index] for index in request.spans]
            assert len({each.image for each in spans}) == 1
            self.asked.append(request)
            self._open.append((request, Pixels(request.id, list(map(pixels_of, spans)))))
        for entry in list(self._open):
            request, pixels = entry
            if request.sequence not in self.silent and not (self._rng and self._rng.random() < 0.6):
                self._open.remove(entry)
                if request.sequence in sequences or request.id % 2:  # An answer may cross a cancellation.
                    self._engine.apply(pixels)


def audit_views(tower, backend):
    cache = tower.views
    views = list(cache._views.values())
    assert sum(view.size for view in views) == cache.used <= cache.capacity
    assert all(len(view.pixels) + len(view.output) <= view.size for view in views)
    claimed = [page for view in views if view.encoding for page in view.encoding.table]
    assert sorted(claimed + cache.free_pages) == list(range(backend.tower_pages))
