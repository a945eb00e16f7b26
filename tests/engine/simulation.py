"""The engine over a back end with no model, on a simulated clock.

A page's "KV" is its cache group, a hash of all earlier tokens and its own tokens, so every misuse of a page shows.
A recurrent "state" is the tokens that it has taken in. A hybrid's output follows from its state and its chunk alone.
A page of an encoder's input holds that input and the number of passes made over the page. The decoder reads it there.
"""

import marshal
import random
import struct
import zlib
from dataclasses import replace
from itertools import accumulate, repeat
from typing import NamedTuple

from forebay.backends.protocol import MAX_SAVES, ChunkOutput, CostModel
from forebay.backends.scores import LOWEST, Score
from forebay.engine.cache.policies import max_utilization
from forebay.engine.loop import Engine
from forebay.engine.messages import Ids
from forebay.models.cache_groups import CacheGroup
from forebay.models.model import Shape

VOCAB = 3
BEAM_VOCAB = 7
"""Beams choose among more tokens, so that a wide search has some to leave out."""
GEMMA_3_1B = {
    "model_type": "gemma3_text",
    "hidden_size": 1152,
    "intermediate_size": 6912,
    "num_hidden_layers": 26,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "sliding_window": 512,
    "max_position_embeddings": 32_768,
}
"""Four of its 26 layers see more than 512 tokens."""


def text(length, seed):
    return random.Random(seed).choices(range(VOCAB), k=length)


def following(tokens, seed):
    return zlib.crc32(repr((list(tokens), seed)).encode()) % VOCAB


def next_logprobs(tokens):
    """The model's distribution for beams. Its values are exact in float32, and seldom tie."""
    rng = random.Random(bytes(list(tokens)))
    return [-rng.randrange(1, 2**20) / 2**18 for _ in range(BEAM_VOCAB)]


def alternatives_of(tokens, row):
    if not row.beam:
        return b""
    pairs = [pair for pair in enumerate(next_logprobs(tokens)) if pair[0] not in row.banned]
    pairs = sorted(pairs, key=lambda pair: -pair[1]) + [(0, LOWEST)] * row.top
    return b"".join(struct.pack("if", *pair) for pair in [(1, pairs[0][1]), *pairs[: row.top]])


def score_of(tokens):
    return Score(-(zlib.crc32(bytes(list(tokens))) % 2**20), 1, [])


def expected(request):
    """A request's answer, worked out with no scheduler."""
    task = request.task
    tokens = list(request.prompt)
    source = list(request.encoder.tokens) if request.encoder else []
    finish = "length"
    while len(tokens) - len(request.prompt) < task.max_tokens:
        tokens.append(following(source + tokens, task.params.seed))
        if tokens[-1] in task.stop_ids:
            finish = "stop"
            break
    scored = range(2, len(request.prompt) + 1) if task.prompt_logprobs is not None else ()
    return {
        "tokens": tokens[len(request.prompt) :],
        "scores": [],
        "prompt_scores": [score_of(request.prompt[:end]) for end in scored],
        "finish": finish,
    }


class Clock:
    def __init__(self):
        self.now = 1.0

    def __call__(self):
        return self.now


class PageUse(NamedTuple):
    """One chunk's use of one group's pages. It reads some full pages, and the first slots of a page that is `begun`."""

    full_pages: list
    full_contents: list
    begun: tuple | None
    writes: list
    slots_written: list


class FakeBackend:
    """A step lasts max(10, work) ms times `time_scale`, and submitting it takes the host `host_seconds`."""

    shape = Shape(vocab=VOCAB, hidden=1, context=10**6)
    page_bytes = 2048

    def __init__(
        self,
        page_tokens,
        step_tokens,
        *,
        windows=(None,),
        state_pages=0,
        encoder_passes=0,
        causal=True,
        overlaps=False,
        mistakes=0,
        time_scale=1,
    ):
        """A draft back end makes that percentage of `mistakes`."""
        self.page_tokens = page_tokens
        self.step_tokens = step_tokens
        self.state_pages = state_pages
        self.cache_groups = tuple(CacheGroup(window, (layer,)) for layer, window in enumerate(windows))
        encoder = tuple((1 / encoder_passes, 0.001 / encoder_passes) for _ in range(encoder_passes))
        self.costs = CostModel(attention=0.001, logits=0.25, causal=causal, encoder=encoder)
        self.overlaps = overlaps
        self.mistakes = mistakes
        self.time_scale = time_scale
        self.host_seconds = 0
        self.clock = Clock()
        self.steps = []
        """The lengths of each step's chunks."""
        self.followed = 0
        """How many chunks took their last token from the step before."""
        self.overlapped = 0
        self.wrong_states = 0
        """How many chunks read a state other than that of their earlier tokens. A draft's answer would hide that."""
        self.tiles = []
        """The number of the encoder's tiles in each step."""
        self._encoder_chunks = []
        self._pages = {}
        self._in_flight = 0
        self._busy_until = 0

    @property
    def computed(self):
        return sum(map(sum, self.steps))

    def encode(self, chunks):
        self._encoder_chunks = chunks

    def submit(self, chunks, spans=None):
        assert self._in_flight <= (1 if self.overlaps else 0)
        self.overlapped += self._in_flight
        self._in_flight += 1
        work = self._run_encoder()
        outputs = self.run(list(map(self._resolved, chunks))) if chunks or not self.tiles[-1] else []
        self._previous = outputs
        work += sum(map(self._work, chunks))
        self.clock.now += self.host_seconds
        done_at = max(self.clock.now, self._busy_until) + self.time_scale * max(10, work) / 1000
        self._busy_until = done_at

        def collect():
            self._in_flight -= 1
            self.clock.now = max(self.clock.now, done_at)
            return outputs

        return collect

    def run(self, chunks):
        self.steps.append([chunk.end - chunk.start for chunk in chunks])
        assert chunks and min(self.steps[-1]) > 0 and sum(self.steps[-1]) <= self.step_tokens
        uses = [use for chunk in chunks for use in self._pages_used(chunk)]
        written = [slot for use in uses for slot in use.slots_written]
        assert len(set(written)) == len(written), "two chunks wrote one slot"
        assert all(map(self._holds_what_is_read, uses)), "read a slot that holds something else"
        for use in uses:
            for page, contents in use.writes:
                if not self._holds(page, contents):  # Writing the same values again leaves later slots valid.
                    self._pages[page] = contents
        if self.state_pages:
            chunks = self._recur(chunks)
            assert all(self._holds(*write) for use in uses for write in use.writes), "a state overwrote new KV"
        assert all(map(self._holds_what_is_read, uses)), "read a slot that the same step overwrites"
        return [self._output(chunk) for chunk in chunks]

    def keep_pages(self, count, moves):
        moved = {moves[page]: contents for page, contents in self._pages.items() if page in moves}
        self._pages = {page: contents for page, contents in (self._pages | moved).items() if page < count}

    def read_page(self, page, into):
        into[:] = marshal.dumps(self._pages[page]).ljust(len(into))

    def populate_page(self, page):
        """The fake pages take no memory."""

    def write_page(self, page, data):
        self._pages[page] = marshal.loads(data)

    def sample(self, tokens, row):
        token = following(tokens, row.params.seed)
        wrong = self.mistakes and zlib.crc32(bytes(list(tokens))) % 100 < self.mistakes
        return (token + 1) % VOCAB if wrong else token

    def _work(self, chunk):
        sizes = chunk.start, chunk.end - chunk.start, len(chunk.samples) + len(chunk.scored)
        return self.costs.blocks_work(*sizes, chunk.blocks) if chunk.blocks else self.costs.work(*sizes)

    def _resolved(self, chunk):
        if chunk.follows is None:
            return chunk
        [sampled] = self._previous[chunk.follows].sampled
        self.followed += 1
        return replace(chunk, tokens=[*chunk.tokens[: chunk.end - 1], sampled[0] if sampled else 0])

    def _run_encoder(self):
        """Returns the work that it did."""
        chunks = self._encoder_chunks
        self._encoder_chunks = []
        self.tiles.append(sum(chunk.end - chunk.start for chunk in chunks))
        pages = [page for chunk in chunks for page in chunk.table]
        assert len(set(pages)) == len(pages), "two chunks of the encoder named one page"
        for chunk in chunks:
            count = -(-len(chunk.tokens) // self.page_tokens)
            assert len(chunk.table) == count and chunk.start < chunk.end <= count * self.costs.encoder_passes
            before = self._encoder_pages(chunk.tokens, chunk.table, chunk.start)
            assert before.items() <= self._pages.items(), "the encoder's unfinished work was lost"
            self._pages |= self._encoder_pages(chunk.tokens, chunk.table, chunk.end)
        return sum(self.costs.encoding(len(c.tokens), self.page_tokens, c.start, c.end) for c in chunks)

    def _encoder_pages(self, tokens, table, tiles):
        """What an input's pages hold after so many tiles, apart from those that have yet to be written."""
        passes = (len(range(index, tiles, len(table))) for index in range(len(table)))
        return {
            page: ("input", index, made, tuple(tokens))
            for index, (page, made) in enumerate(zip(table, passes, strict=True))
            if made
        }

    def _source(self, chunk):
        """The input that the chunk's cross-attention finds in its pages."""
        if not self.costs.encoder_passes:
            return ()
        table = chunk.encoder_table
        *_, tokens = self._pages[table[0]]
        finished = self._encoder_pages(tokens, table, len(table) * self.costs.encoder_passes)
        assert len(tokens) == chunk.encoder_length and finished.items() <= self._pages.items()
        return tokens

    def _recur(self, chunks):
        """Write the chunks' states. Returns the chunks with the earlier tokens that their states remember."""
        written = [page for chunk in chunks for _, pages in chunk.saves for page in pages]
        in_place = [page for chunk in chunks if chunk.state == chunk.saves[-1][1] for page in chunk.state]
        read = [page for chunk in chunks for page in chunk.state]
        assert len(set(written)) == len(written), "two states were written to one page"
        assert [page for page in read if page in written] == in_place, "read a state that the same step overwrites"
        remembered = []
        for chunk in chunks:
            positions = [chunk.start, *(position for position, _ in chunk.saves)]
            assert positions == sorted(set(positions)) and positions[-1] == chunk.end and len(chunk.saves) <= MAX_SAVES
            earlier = self._read_state(chunk.state)
            self.wrong_states += earlier != list(chunk.tokens[: chunk.start])
            padded = [VOCAB] * chunk.start + earlier
            tokens = [*padded[len(earlier) :], *chunk.tokens[chunk.start :]]
            for position, pages in chunk.saves:
                assert len(pages) == self.state_pages
                self._pages |= {page: ("state", part, tokens[:position]) for part, page in enumerate(pages)}
            remembered.append(replace(chunk, tokens=tokens))
        return remembered

    def _read_state(self, pages):
        """The tokens that the pages agree on, or none if they are not one whole state."""
        parts = [self._pages.get(page) for page in pages]
        tokens = parts[0][2] if parts and parts[0] else []
        return tokens if parts == [("state", part, tokens) for part in range(self.state_pages)] else []

    def _pages_used(self, chunk):
        size = self.page_tokens
        tokens = Ids(chunk.tokens[: chunk.end])
        parts = [tokens[start : start + size].tobytes() for start in range(0, chunk.end, size)]
        hashes = list(accumulate(parts, lambda before, part: hash((before, part)), initial=hash(self._source(chunk))))
        current, slot = divmod(chunk.start, size)
        for index, (group, table) in enumerate(zip(self.cache_groups, chunk.tables, strict=True)):
            first = max(0, chunk.start + 1 - group.window) // size if group.window else 0
            pages = table[first : len(parts)]
            assert len(set(pages)) == len(parts) - first, "a table lacks a page, or names one twice"
            contents = list(zip(repeat(index), hashes[first:], parts[first:]))
            begun = (table[current], (index, hashes[current], parts[current][: slot * tokens.itemsize]))
            yield PageUse(
                full_pages=pages[: current - first],
                full_contents=contents[: current - first],
                begun=begun if slot else None,
                writes=list(zip(pages[current - first :], contents[current - first :], strict=True)),
                slots_written=[(table[at // size], at % size) for at in range(chunk.start, chunk.end)],
            )

    def _holds(self, page, contents):
        """Whether the page's first slots have these contents."""
        held = self._pages.get(page)
        return held is not None and held[:2] == contents[:2] and held[2].startswith(contents[2])

    def _holds_what_is_read(self, use):
        full = list(map(self._pages.get, use.full_pages)) == use.full_contents
        return full and (use.begun is None or self._holds(*use.begun))

    def _output(self, chunk):
        assert set(chunk.scored) <= set(range(chunk.start, chunk.end))
        scores = b"".join(struct.pack("if", 1, score_of(chunk.tokens[: at + 2]).logprob) for at in chunk.scored)
        source = self._source(chunk)
        rows = enumerate(chunk.samples, chunk.end - len(chunk.samples) + 1)
        contexts = [([*source, *chunk.tokens[:end]], row) for end, row in rows]
        return ChunkOutput(scores, [(self.sample(*each), alternatives_of(*each)) for each in contexts])


def simulate(
    pages=1000,
    page_tokens=4,
    max_running=16,
    step_tokens=512,
    policy=max_utilization,
    *,
    windows=(None,),
    state_pages=0,
    encoder_passes=0,
    causal=True,
    overlaps=False,
    draft=None,
    new_backend=FakeBackend,
    **engine_options,
):
    """An engine and its fake back end. A `draft` back end joins their clock."""
    backend = new_backend(
        page_tokens,
        step_tokens,
        windows=windows,
        state_pages=state_pages,
        encoder_passes=encoder_passes,
        causal=causal,
        overlaps=overlaps,
    )
    engine = Engine(backend, pages, max_running, policy, draft=draft, clock=backend.clock, **engine_options)
    if draft:
        draft.clock = backend.clock
        engine.warm_up()
        backend.steps.clear()
        draft.steps.clear()
    return engine, backend


def steps_until(engine, id, each_step=lambda: None, limit=2000):
    """Run steps until the request finishes, and return their number."""
    for step in range(1, limit):
        each_step()
        if any(update.id == id and update.finish for update in engine.step()):
            return step
    raise AssertionError(f"request {id} starved")
