"""Gathers the tiles that a step asks of an encoder into batches, each of which a back end runs like a small step.

Between two batches, a page of the input's table holds the KV of two of the encoder's layers and then the hidden state
of its tokens. The last pass overwrites all that with cross-attention's KV, so a batch never takes a part of a page.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from forebay.backends.page_layout import PageLayout
from forebay.backends.protocol import Chunk, EncoderChunk, tile_spans
from forebay.backends.step_batch import StepBatch


class EncoderBatch(NamedTuple):
    """Rows that go through these passes.

    Unless the passes begin with the first, the back end reads each row's hidden state from the row's slot in the
    encoder's table. Unless they end with the last, it writes the new state there.
    """

    step: StepBatch
    passes: range


class Tiles(NamedTuple):
    """The tiles from `start` up to `end` of an input of `length` rows."""

    length: int
    start: int
    end: int


class Span(NamedTuple):
    chunk: int
    """An index among the step's chunks."""
    positions: range


def encoder_batches(
    chunks: Sequence[EncoderChunk], layout: PageLayout, max_rows: int, max_chunks: int
) -> list[EncoderBatch]:
    """Return the batches in the order in which they must run."""
    tiles = [Tiles(len(chunk.tokens), chunk.start, chunk.end) for chunk in chunks]
    batches = []
    for spans, passes in gather_tiles(tiles, layout.page_tokens, max_rows, max_chunks):
        rows = [_rows(chunks[span.chunk], span.positions, layout, embeds=passes.start == 0) for span in spans]
        batches.append(EncoderBatch(StepBatch(rows, layout), passes))
    return batches


def gather_tiles(
    chunks: Sequence[Tiles], tile_rows: int, max_rows: int, max_chunks: int
) -> list[tuple[list[Span], range]]:
    """Return the rows and the passes of each batch, in order. Inputs that fit in one take all their passes in it."""
    by_pass: defaultdict[int, list[Span]] = defaultdict(list)
    for number, chunk in enumerate(chunks):
        for index, positions in tile_spans(chunk.length, tile_rows, chunk.start, chunk.end):
            by_pass[index].append(Span(number, positions))
    batches: list[tuple[list[Span], range]] = []
    previous: list[list[Span]] = []
    for index in sorted(by_pass):
        parts = list(_divide(by_pass[index], tile_rows, max_rows, max_chunks))
        if parts == previous and len(parts) == 1:
            spans, passes = batches.pop()
            batches.append((spans, range(passes.start, index + 1)))
        else:
            batches += ((spans, range(index, index + 1)) for spans in parts)
        previous = parts
    return batches


def _divide(spans: Iterable[Span], tile_rows: int, max_rows: int, max_chunks: int) -> Iterator[list[Span]]:
    batch: list[Span] = []
    room = max_rows
    for chunk, positions in spans:
        while positions:
            count = len(positions) if len(positions) <= room else room // tile_rows * tile_rows
            if count and len(batch) < max_chunks:
                batch.append(Span(chunk, positions[:count]))
                positions = positions[count:]
                room -= count
            else:
                yield batch
                batch = []
                room = max_rows
    yield batch


def _rows(chunk: EncoderChunk, positions: range, layout: PageLayout, embeds: bool) -> Chunk:
    embedded = chunk.embedded_positions if embeds else ()
    first = bisect_left(embedded, positions.start)
    stop = bisect_left(embedded, positions.stop)
    return Chunk(
        chunk.tokens,
        positions.start,
        positions.stop,
        tables=[()] * len(layout.groups),
        embedded_positions=embedded[first:stop],
        embeddings=chunk.embeddings[first * layout.hidden_bytes : stop * layout.hidden_bytes],
        lora=chunk.lora,
        encoder_table=chunk.table,
        encoder_length=len(chunk.tokens),
    )
