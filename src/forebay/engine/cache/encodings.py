"""The cache manager of an encoder-decoder, whose sequences hold their input's pages beside the decoder's KV pages.

An input takes all its pages at admission. They hold the encoder's unfinished work at first, and cross-attention's KV in
the end. Every token of the input sees every other, so only a whole input can be shared: by a request's choices and
beams, or by requests that repeat it. A finished input stays in the prefix cache, and is encoded again as a whole if one
of its pages has been evicted. An unfinished one is lost with its last holder.
"""

from collections.abc import Collection, Iterable

from forebay.backends.protocol import EncoderChunk
from forebay.engine.cache.manager import Allocation, CacheManager
from forebay.engine.encoding import Encoding
from forebay.engine.sequence import Sequence
from forebay.memory.kv_layout import KvLayout


class EncoderCacheManager(CacheManager):
    def __init__(self, layout: KvLayout, pages: int, causal: bool) -> None:
        super().__init__(layout, pages, causal)
        self._encodings: dict[bytes, Encoding] = {}
        """The inputs of the running sequences, by `Sequence.encoder_key`. Each has one hold on its pages."""

    def look_up(self, sequence: Sequence) -> Allocation:
        return super().look_up(sequence)._replace(encoder_keys=self._page_keys(sequence))

    def admit(self, sequence: Sequence, allocation: Allocation) -> None:
        self._hold_encoding(sequence)
        super().admit(sequence, allocation)

    def fork(self, parent: Sequence, child: Sequence) -> None:
        self._hold_encoding(child)
        super().fork(parent, child)

    def encoder_pages(self, sequences: Iterable[Sequence]) -> int:
        lengths = {sequence.encoder_key: len(sequence.input) for sequence in sequences}
        return sum(map(self.layout.pages_for, lengths.values()))

    def may_sit_out(self, sequence: Sequence) -> bool:
        """Until it has its first token, a sequence waits for the encoder and takes its turns among the prompts."""
        return not (sequence.generated and sequence.encoding) or sequence.encoder_gap > 0

    def commit_encoder(self, sequence: Sequence, chunk: EncoderChunk) -> None:
        assert sequence.encoding
        sequence.encoding.computed = chunk.end
        if not sequence.encoder_gap:
            for page in chunk.table:
                self.pool.fill(page, self._page_tokens)

    def release(self, sequence: Sequence) -> None:
        super().release(sequence)
        encoding = sequence.encoding
        assert encoding
        sequence.encoding = None
        encoding.holders -= 1
        if not encoding.holders:
            del self._encodings[sequence.encoder_key]
            self.pool.release(encoding.table)

    def share(self, sequence: Sequence) -> float:
        assert sequence.encoding
        return super().share(sequence) + len(sequence.encoding.table) / sequence.encoding.holders

    def compact(self, pages: int, running: Collection[Sequence]) -> dict[int, int]:
        moves = super().compact(pages, running)
        for encoding in self._encodings.values():
            encoding.table[:] = [moves.get(page, page) for page in encoding.table]
        return moves

    def _page_keys(self, sequence: Sequence) -> list[bytes]:
        """These are longer than the key of any decoder's page, so the two kinds never meet."""
        pages = self.layout.pages_for(len(sequence.input))
        return [sequence.encoder_key + index.to_bytes(4) for index in range(pages)]

    def _hold_encoding(self, sequence: Sequence) -> None:
        if sequence.encoder_key not in self._encodings:
            self._encodings[sequence.encoder_key] = self._claim_encoding(sequence)
        sequence.encoding = self._encodings[sequence.encoder_key]
        sequence.encoding.holders += 1

    def _claim_encoding(self, sequence: Sequence) -> Encoding:
        keys = self._page_keys(sequence)
        cached = all(map(self.pool.is_cached, keys))
        table = list(map(self.pool.claim, keys))
        tiles = len(table) * self.layout.encoder_passes
        if not cached:
            for page in table:  # The encoder's unfinished work overwrites any that were still cached.
                self.pool.clear(page)
        return Encoding(len(sequence.input), table, tiles, computed=tiles if cached else 0)
