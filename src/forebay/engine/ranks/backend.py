"""The back end that the scheduler sees under tensor parallelism. It repeats each call on every rank.

Every rank gathers the same logits and samples the same tokens, so rank 0's outputs are those of all.
"""

from collections.abc import Mapping, Sequence
from typing import Protocol

from forebay.backends.protocol import Backend, Chunk, Collect, EncoderChunk, TimedOperation, ViewChunk
from forebay.engine.ranks.calls import Call, encode_arguments, without_history

NO_DISK_CACHE = "A page is spread over all ranks, so the options refuse --kv-cache-dir"


class Broadcast(Protocol):
    def send(self, message: object) -> None: ...

    def answers(self) -> Sequence[object]:
        """Wait for the next message of every follower."""
        ...


class ShardedBackend:
    def __init__(self, own: Backend, index: int, followers: Broadcast) -> None:
        """`own` is rank 0's shard. The followers know theirs by `index`."""
        self.page_tokens = own.page_tokens
        self.cache_groups = own.cache_groups
        self.state_pages = own.state_pages
        self.tower_pages = own.tower_pages
        self.step_tokens = own.step_tokens
        self.costs = own.costs
        self.shape = own.shape
        self.page_bytes = own.page_bytes
        self.overlaps = own.overlaps
        self.arithmetic = own.arithmetic
        self._own = own
        self._index = index
        self._followers = followers

    def submit(self, chunks: Sequence[Chunk], timings: list[TimedOperation] | None = None) -> Collect:
        """A profiled step runs without graphs, and NCCL needs all ranks to agree on that."""
        self._send("submit", [without_history(chunk) for chunk in chunks], None if timings is None else [])
        return self._own.submit(chunks, timings)

    def encode(self, chunks: Sequence[EncoderChunk]) -> None:
        self._send("encode", chunks)
        self._own.encode(chunks)

    def encode_views(self, chunks: Sequence[ViewChunk]) -> None:
        """Only rank 0 has the vision tower. Its outputs reach every rank as the embeddings of later chunks."""
        self._own.encode_views(chunks)

    def read_view(self, size: tuple[int, int], table: Sequence[int]) -> bytes:
        return self._own.read_view(size, table)

    def sample(self, chunk: Chunk, logits: bytes) -> Collect:
        """This changes no page, and the token reaches the followers in the sequence's next chunk."""
        return self._own.sample(chunk, logits)

    def limit_threads(self, threads: int | None) -> None:
        """The ranks run PyTorch, whose thread count stays."""

    def keep_pages(self, count: int, moves: Mapping[int, int]) -> None:
        self._call_everywhere("keep_pages", count, moves)

    def add_lora(self, id: int, ranks: Sequence[int]) -> None:
        self._call_everywhere("add_lora", id, ranks)

    def fill_lora(self, id: int, offset: int, data: bytes) -> None:
        self._call_everywhere("fill_lora", id, offset, data)

    def drop_lora(self, id: int) -> None:
        self._call_everywhere("drop_lora", id)

    def read_page(self, page: int, into: memoryview) -> None:
        raise ValueError(NO_DISK_CACHE)

    def populate_page(self, page: int) -> None:
        raise ValueError(NO_DISK_CACHE)

    def write_page(self, page: int, data: memoryview) -> None:
        raise ValueError(NO_DISK_CACHE)

    def _send(self, method: str, *arguments: object, confirm: bool = False) -> None:
        self._followers.send(Call(self._index, method, encode_arguments(*arguments), confirm))

    def _call_everywhere(self, method: str, *arguments: object) -> None:
        """Wait for all ranks, since the server reuses memory as soon as the engine reports that it is free."""
        self._send(method, *arguments, confirm=True)
        getattr(self._own, method)(*arguments)
        self._followers.answers()
