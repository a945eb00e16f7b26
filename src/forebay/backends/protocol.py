"""The interface between the engine and a device: a step's chunks go in, and tokens come back."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, Self

import msgspec

from forebay.models.cache_groups import CacheGroup
from forebay.models.model import Model, Shape
from forebay.models.pooling import PoolingHead
from forebay.models.trace import ModelTrace
from forebay.models.vision import VisionShape

MAX_SAVES = 8
"""The most recurrent states that one chunk writes."""


class SamplingParams(msgspec.Struct, frozen=True):
    """The settings that turn logits into a token, in the order applied. Noise depends on seed, position and id."""

    logit_bias: dict[int, float] = {}
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    temperature: float = 1.0
    min_p: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    typical_p: float = 1.0
    seed: int = 0


class PoolingParams(msgspec.Struct, frozen=True):
    """The settings of one input to a model with a pooling head."""

    second_segment: int | None = None
    """The position from which tokens have the type 1, as the second text of a pair does."""
    pooled_from: int = 0
    """The tokens before this position are left out of the pooling. At least one token must remain."""
    raw: bool = False
    """Whether an embedding keeps its length, even if the head would normalize it."""


_PLAIN_POOLING = PoolingParams()


@dataclass(frozen=True, slots=True)
class SampleRow:
    """A request to sample the token that follows one position."""

    params: SamplingParams
    prompt_length: int
    banned: Sequence[int] = ()
    top: int | None = None
    """The number of alternatives in the token's score. With None, the token is not scored."""
    final: bool = False
    """Whether the score comes from the distribution that was sampled, and not from the model's own."""
    favoured: Sequence[int] = ()
    favour: float = 0
    """Each favoured logit grows by this multiple of its own size."""
    embedded_positions: Sequence[int] = ()
    """Positions that hold placeholder tokens for prompt embeddings. Penalties do not count those tokens."""
    allowed: bytes = b""
    """A bit mask of the tokens that may be sampled, even if all of them are banned. An empty mask allows any.

    The mask is little-endian 32-bit words, for any number of ids.
    """
    returns_logits: bool = False
    """Whether the chunk's output gets the model's logits in place of a token."""
    beam: bool = False
    """Whether biases, penalties and bans apply to the model's log probabilities, as in transformers' beam search.

    The score's alternatives are the results, not normalized again. Such a row is `final`, and its temperature is 0.
    """

    @property
    def adjusts(self) -> bool:
        """Whether the row has any bias, penalty or ban."""
        params = self.params
        penalizes = params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty
        return bool(penalizes or params.logit_bias or self.banned or self.favoured)


class ImageGrid(NamedTuple):
    """The tokens of one view of an image, which run row by row from the position `start` of a sequence."""

    start: int
    rows: int
    columns: int

    @property
    def end(self) -> int:
        return self.start + self.rows * self.columns

    @property
    def rotary_shift(self) -> int:
        """What the view adds to the rotary positions of all later tokens, under M-RoPE. It is never positive."""
        return max(self.rows, self.columns) - self.rows * self.columns

    def within(self, start: int, end: int) -> range:
        """Return those of the view's positions that lie from `start` up to `end`."""
        return range(max(self.start, start), min(self.end, end))


@dataclass(frozen=True, slots=True)
class Chunk:
    """A request to compute tokens[start:end] of one sequence."""

    tokens: Sequence[int]
    start: int
    end: int
    tables: Sequence[Sequence[int]]
    """A page table for each of the back end's cache groups, indexed by position // page_tokens.

    A group with a window reads no page before that of position start + 1 - window. Earlier entries may name any page
    of the pool, whatever it holds. Every later page must hold all of its earlier slots, even those outside the window.
    """
    samples: Sequence[SampleRow] = ()
    """One entry for each of the chunk's last positions. Each sees only the tokens up to its own position."""
    scored: range = range(0)
    """The positions at which the token that follows is scored, with `scored_top` alternatives."""
    scored_top: int = 0
    embedded_positions: Sequence[int] = ()
    embeddings: bytes = b""
    """A row of float32 for each of the `embedded_positions`, which replaces the embedding of the token there."""
    bidirectional: Sequence[tuple[int, int]] = ()
    """The first position and the end of each image, if `CostModel.bidirectional_images`. Each is whole in the chunk."""
    blocks: range | None = None
    """The blocks that the chunk goes through in this step, of `CostModel.blocks`. None means all of them.

    A chunk that stops short of the last block is suspended: its output is empty, and its KV is incomplete. A later step
    may take the same chunk on from there, with the same bits. The back end keeps only the chunk that it suspended last.
    A step has at most one chunk with `blocks`, and that has at most `CostModel.whole_tokens`.
    """
    image_grids: Sequence[ImageGrid] = ()
    """The views that have tokens in the chunk."""
    rotary_offset: int = 0
    """The sum of `rotary_shift` over the views that end at or before `start`. Only a `Rotary` with axes reads it."""
    deepstack: bytes = b""
    """If the model has DeepStack, float32 [levels, hidden] for each of the chunk's tokens in the `image_grids`."""
    follows: int | None = None
    """The index of a chunk in the previous step. The token sampled there replaces this chunk's last, a placeholder."""
    lora: int | None = None
    """The id of an adapter that has been added and filled."""
    state: Sequence[int] = ()
    """The pages that hold the recurrent state after tokens[:start]. There are none at position 0, where it is zero.

    Several chunks of a step may read the same pages, and then none writes to them.
    """
    saves: Sequence[tuple[int, Sequence[int]]] = ()
    """Pairs of a position and the pages to which the recurrent state after tokens[:position] is written.

    The positions are above `start` and rise strictly. With recurrent layers there is always a last one, at `end`, and
    only that one may name the pages in `state`. Other pages may hold anything beforehand.
    """
    encoder_table: Sequence[int] = ()
    """The `table` of an input that has been encoded, at the latest in this step. Cross-attention only reads it."""
    encoder_length: int = 0
    """The number of tokens in that input."""
    pooling: PoolingParams = _PLAIN_POOLING


@dataclass(frozen=True, slots=True)
class EncoderChunk:
    """A request to do a part of the work of encoding one input of an encoder-decoder.

    The encoder makes `CostModel.encoder_passes` passes over the input. The unit of its work is a tile: one pass over
    the tokens of one page. Tiles are numbered pass by pass, and must be computed once each, in that order. They may be
    divided among steps in any way, which changes no bits, and they do not count against `Backend.step_tokens`.
    """

    tokens: Sequence[int]
    """The whole input."""
    table: Sequence[int]
    """One page for every `page_tokens` of the input. The pages may hold anything before the first tile.

    They hold the encoder's unfinished work between steps, and after the last tile the KV that cross-attention reads.
    """
    start: int
    end: int
    """The chunk is the tiles from `start` up to `end`, of len(table) * encoder_passes in all."""
    embedded_positions: Sequence[int] = ()
    embeddings: bytes = b""
    """As in `Chunk`, with rising positions. Only the first pass reads them, and only those within its tiles."""
    lora: int | None = None


@dataclass(frozen=True, slots=True)
class ViewChunk:
    """A request to do a part of a vision tower's work on one view.

    The unit of that work is a tile: one pass over `VisionShape.tile_patches` patches. Tiles are numbered, computed and
    divided among steps as those of an `EncoderChunk` are.
    """

    size: tuple[int, int]
    """The view's height and width in pixels."""
    table: Sequence[int]
    """One of the tower's own pages for every `page_tokens` patches. They may hold anything before the first tile."""
    start: int
    end: int
    """The chunk is the tiles from `start` up to `end`, of `VisionShape.tiles` in all."""
    pixels: bytes = b""
    """The whole view as [height, width, RGB]. Only a chunk with tiles of the first pass needs this."""


def tile_spans(length: int, tile_rows: int, start: int, end: int) -> Iterator[tuple[int, range]]:
    """Yield each pass that some of these tiles belong to, with the positions of the input that they cover in it."""
    per_pass = -(-length // tile_rows)
    for index in range(start // per_pass, -(-end // per_pass)):
        first = max(start - index * per_pass, 0)
        stop = end - index * per_pass
        yield index, range(first * tile_rows, min(stop * tile_rows, length))


@dataclass(slots=True)
class ChunkOutput:
    """The results of one chunk. Scores are packed as `scores.py` describes."""

    scores: bytearray = field(default_factory=bytearray)
    sampled: list[tuple[int, bytes] | None] = field(default_factory=list)
    """The token and score for each of the chunk's `samples`, or None where the logits were NaN or infinite."""
    finite: bool = True
    """Whether the logits at every scored position, or the vector, were finite."""
    vector: bytes = b""
    """The float32 output of a pooling head. A decoder gives one for each chunk, of which the last counts."""
    logits: bytes = b""
    """The float32 logits of the whole vocabulary, for a sample that returns them."""


class TimedOperation(NamedTuple):
    """One run of one operation, in nanoseconds of CLOCK_MONOTONIC."""

    name: str
    start: int
    end: int


@dataclass(frozen=True)
class CostModel:
    """Amounts of arithmetic, where taking one token through the layers' weights counts as 1."""

    attention: float
    """The cost of attending to one token, in all the layers that have no sliding window."""
    logits: float
    """The cost of one row of logits."""
    light: float = 8
    """A step of up to this cost takes no longer than reading the weights, on any device of the kind."""
    windows: tuple[tuple[int, float], ...] = ()
    """Each size of sliding window, with the cost of attending to one token in all the layers that have it."""
    logits_attention: tuple[tuple[int | None, float], ...] = ()
    """The same for the layers that run only for a row of logits, since they write no KV. None means no window."""
    causal: bool = True
    """Whether a token attends only to earlier ones. If not, every chunk must be a whole sequence."""
    bidirectional_images: bool = False
    """Whether an image's tokens attend to one another in both directions. No chunk may then begin or end among them."""
    pools: bool = False
    """Whether the model gives a vector in place of logits."""
    experts: tuple[tuple[float, float], ...] = ()
    """Each chance that a token chooses a given expert, with the share of a token's weights that such experts hold."""
    state_time: float = 0
    """The time to write one recurrent state, as a share of the time to read one token's weights at a byte each."""
    encoder: tuple[tuple[float, float], ...] = ()
    """For each pass of an encoder-decoder's encoder, the cost of one token and that of its attending to one token."""
    cross_attention: float = 0
    """The cost of attending to one token of the encoder's input, in all the decoder's layers."""
    tower: tuple[tuple[float, float], ...] = ()
    """For each pass of a vision tower, the cost of one patch and that of its attending to one patch."""
    whole_tokens: int = 0
    """With `bidirectional_images`, the tokens of the largest view, all of which one chunk must be able to hold."""
    blocks: int = 1
    """How many of the decoder's blocks `Chunk.blocks` counts. With 1, the back end takes every chunk whole."""

    @classmethod
    def of(cls, model: Model) -> Self:
        trace = ModelTrace(model)
        costs = trace.attention_costs(trace.body)
        return cls(
            attention=costs.get(None, 0.0),
            logits=trace.logits_cost,
            windows=tuple((window, cost) for window, cost in costs.items() if window),
            logits_attention=tuple(trace.attention_costs(trace.head).items()),
            causal=model.causal,
            bidirectional_images=model.bidirectional_images,
            pools=isinstance(model.head, PoolingHead),
            experts=tuple(trace.expert_reads.items()),
            state_time=4 * sum(scan.state_size for scan in trace.body.scans) / trace.weights_read,
            encoder=trace.encoder_costs,
            cross_attention=trace.cross_attention_cost,
            tower=trace.tower_costs,
            whole_tokens=model.shape.vision.max_tokens if model.shape.vision and model.bidirectional_images else 0,
        )

    @property
    def encoder_passes(self) -> int:
        """The number of passes that `EncoderChunk` describes, or 0 if the model is not an encoder-decoder."""
        return len(self.encoder)

    def encoding(self, length: int, page_tokens: int, start: int, end: int) -> float:
        """Return the cost of the tiles from `start` up to `end`, for an encoder's input of `length` tokens."""
        return _tiles_cost(self.encoder, length, page_tokens, start, end)

    def tower_work(self, vision: VisionShape, size: tuple[int, int], start: int, end: int) -> float:
        """Return the cost of the tiles from `start` up to `end`, for a view of this size."""
        return _tiles_cost(self.tower, vision.patches(size), vision.tile_patches, start, end)

    def reading(self, tokens: float) -> float:
        """Return how many weights a step of so many tokens reads, where a step of one token reads 1.

        Each token is taken to choose its experts at random. Real routers have favourites, so they read somewhat less.
        """
        reading = 1.0
        for chance, share in self.experts:
            touched = 1 - (1 - chance) ** max(tokens, 1)
            reading += share * (touched / chance - 1)
        return reading

    def work(self, start: int, count: int, logit_rows: int, encoder_length: int = 0) -> float:
        """Return the cost of computing `count` tokens of one sequence from position `start`."""
        end = start + count
        work = count * (1 + self.cross_attention * encoder_length) + self.logits * logit_rows
        work += self.attention * count * (start + count / 2 if self.causal else end)
        for window, cost in self.windows:
            work += cost * (_attended(end, window) - _attended(start, window))
        for seen, cost in self.logits_attention:
            work += cost * logit_rows * min(end, seen or end)
        return work

    def blocks_work(self, start: int, count: int, logit_rows: int, blocks: range) -> float:
        """Return the part of `work` that is in these blocks. They count as equal, and the logits go with the last."""
        body = self.work(start, count, 0)
        head = self.work(start, count, logit_rows) - body if blocks.stop == self.blocks else 0
        return body * len(blocks) / self.blocks + head


def _tiles_cost(passes: Sequence[tuple[float, float]], length: int, tile_rows: int, start: int, end: int) -> float:
    work = 0.0
    for index, positions in tile_spans(length, tile_rows, start, end):
        weights, attention = passes[index]
        work += len(positions) * (weights + attention * length)
    return work


def _attended(length: int, window: int) -> float:
    """Return how many tokens the first `length` positions attend to in all."""
    growing = min(length, window)
    return growing * growing / 2 + (length - growing) * window


Collect = Callable[[], list[ChunkOutput]]
"""Waits for a step to finish, and returns the output of each of its chunks."""


class Backend(Protocol):
    page_tokens: int
    cache_groups: tuple[CacheGroup, ...]
    """The groups that `Chunk.tables` has a table for. They all take their pages from one pool."""
    state_pages: int
    """How many pages of that pool hold one sequence's recurrent state, or 0 if the model has no recurrent layers."""
    tower_pages: int
    """The pages in the vision tower's own pool, which hold at least the largest view. It is 0 without a tower."""
    step_tokens: int
    """The most tokens in one step."""
    costs: CostModel
    shape: Shape
    page_bytes: int
    """The size of a page as `read_page` gives it."""
    overlaps: bool
    """Whether a step may be submitted, with chunks that follow it, before the previous one is collected."""

    @property
    def arithmetic(self) -> str:
        """Names all that decides a page's bytes, apart from the model's files and Forebay's own code."""
        ...

    def submit(self, chunks: Sequence[Chunk], timings: list[TimedOperation] | None = None) -> Collect:
        """Start a step. Steps run in order. If `timings` is given, collecting adds every operation's time to it."""
        ...

    def encode(self, chunks: Sequence[EncoderChunk]) -> None:
        """Add the encoder's work to the front of the next step that is submitted, which may then have no chunks.

        An input has at most one chunk in a step.
        """
        ...

    def encode_views(self, chunks: Sequence[ViewChunk]) -> None:
        """Add the vision tower's work to the next step, as `encode` adds an encoder's."""
        ...

    def read_view(self, size: tuple[int, int], table: Sequence[int]) -> bytes:
        """Return a view's float32 output, [tokens, `VisionShape.output_width`], once its last tile is submitted."""
        ...

    def sample(self, chunk: Chunk, logits: bytes) -> Collect:
        """Start to take a computed chunk's one sample from these float32 logits. No step may be in flight."""
        ...

    def limit_threads(self, threads: int | None) -> None:
        """Leave cores to other models, by running later steps on at most so many threads. None means all."""
        ...

    def keep_pages(self, count: int, moves: Mapping[int, int]) -> None:
        """Copy each moved page to its new place, then give back the memory of all but the first `count` pages.

        The other pages stay usable, with their content lost.
        """
        ...

    def read_page(self, page: int, into: memoryview) -> None:
        """Copy a page's bytes, as the steps that have been submitted leave them."""
        ...

    def populate_page(self, page: int) -> None:
        """Give a page its memory ahead of `write_page`, and leave its content alone. Any thread may call this."""
        ...

    def write_page(self, page: int, data: memoryview) -> None:
        """Give any page the bytes that `read_page` gave, after the steps that have been submitted."""
        ...

    def add_lora(self, id: int, ranks: Sequence[int]) -> None:
        """Set aside an adapter's blob. `models/adapters/lora_layout.py` derives its layout from the ranks."""
        ...

    def fill_lora(self, id: int, offset: int, data: bytes) -> None: ...

    def drop_lora(self, id: int) -> None:
        """Free an adapter. Steps that have been submitted already may still use it."""
        ...
