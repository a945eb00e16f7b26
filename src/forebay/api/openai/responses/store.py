"""Stored responses. They are kept in memory as JSON, and are charged to the `stored` account.

Each response holds its whole conversation, so deleting or evicting one never harms another. A client's responses share
every piece of JSON that they have in common, so a conversation's text is kept once, however many turns it has.
"""

import asyncio
import heapq
import sys
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from io import BytesIO

from forebay.api.transport.http.responses import MAX_PARTS, json_parts
from forebay.api.transport.routes import Json
from forebay.memory.accounts import Account, Charge
from forebay.runtime.errors import Code, InvalidRequest, quoted
from forebay.serving.client import CLIENT

# These are the bytes that Python's own objects take, apart from the JSON.
CLIENT_BYTES = 2048
RESPONSE_BYTES = 2048
PIECE_BYTES = 256
POINTER_BYTES = 8

ABANDONED_SECONDS = 3600
"""A response that has been unused for this long gives way to a client that could otherwise store nothing."""


@dataclass(eq=False, slots=True)
class StoredResponse:
    id: str
    key: bytes
    """The digest of the key that made the response. No other key can see it."""
    client: int
    fields: dict[str, bytes]
    """The response's fields, apart from its output."""
    input: tuple[bytes, ...]
    """The items of the conversation before the output."""
    output: tuple[bytes, ...]
    used_at: float

    @property
    def pieces(self) -> list[bytes]:
        return [*self.fields.values(), *self.input, *self.output]


class _ClientShare:
    """One client's responses, and the pieces of JSON that they hold. Its charge follows what it holds."""

    def __init__(self, account: Account) -> None:
        self.responses: OrderedDict[str, StoredResponse] = OrderedDict()
        """The least recently used comes first."""
        self.charge = Charge(account)
        self._pieces: dict[bytes, bytes] = {}
        self._holders: Counter[bytes] = Counter()

    def cost(self, pieces: Sequence[bytes]) -> int:
        """Return the bytes by which `hold` would raise the charge."""
        new = {piece for piece in pieces if piece not in self._pieces}
        return _size(new) + POINTER_BYTES * len(pieces) + RESPONSE_BYTES + (0 if self._pieces else CLIENT_BYTES)

    def hold(self, pieces: Sequence[bytes]) -> list[bytes]:
        """Keep the pieces until `release` gets them, and return the shared copies."""
        self.charge.resize(self.charge.size + self.cost(pieces))
        shared = [self._pieces.setdefault(piece, piece) for piece in pieces]
        self._holders.update(shared)
        return shared

    def release(self, pieces: Sequence[bytes]) -> None:
        for piece in pieces:
            self._holders[piece] -= 1
            if not self._holders[piece]:
                del self._holders[piece], self._pieces[piece]
        self.charge.resize(self.charge.size - self.cost(pieces))
        # A dict keeps its largest table however many keys it loses, and the charge covers only the keys that are left.
        if sys.getsizeof(self._pieces) > (CLIENT_BYTES + PIECE_BYTES * len(self._pieces)) // 3:
            self._pieces = dict(self._pieces)
            self._holders = Counter(self._holders)
            self.responses = OrderedDict(self.responses)


class ResponseStore:
    """When the account is full, the client that holds the most loses its least recently used response.

    A new response counts toward its client's part, so no client takes room from one that holds less than it would.
    """

    def __init__(self, account: Account) -> None:
        self._account = account
        self._responses: OrderedDict[str, StoredResponse] = OrderedDict()
        """The least recently used comes first."""
        self._shares: dict[int, _ClientShare] = {}

    def find(self, id: str, field: str) -> StoredResponse:
        """Return one of the current client's responses. Another key's gets the same error as one that never was."""
        response = self._use(id)
        if response is None:
            raise _not_stored("response", id, field)
        return response

    def find_item(self, id: str, field: str) -> bytes:
        """Return an item of a stored response's output."""
        generation_id, _, index = id.partition("_")[2].partition("_")
        response = self._use(response_id(generation_id))
        if response and index.isascii() and index.isdigit() and len(index) < 10 and int(index) < len(response.output):
            return response.output[int(index)]
        raise _not_stored("item", id, field)

    def delete(self, response: StoredResponse) -> None:
        del self._responses[response.id]
        del self._shares[response.client].responses[response.id]
        self._release(response.client, response.pieces)

    @contextmanager
    def reading(self, response: StoredResponse) -> Iterator[None]:
        """Keep a response's memory charged while it is sent, even if it is deleted or evicted meanwhile."""
        client = response.client
        pieces = self._shares[client].hold([*response.fields.values(), *response.output])
        del response  # Its input is not sent, and must be freed if the response is evicted.
        try:
            yield
        finally:
            self._release(client, pieces)

    def could_hold(self, input: Sequence[bytes]) -> bool:
        """Whether a response with this input has any chance of being stored."""
        return _size(set(input)) <= self._account.limit // 2

    async def save(
        self, id: str, fields: dict[str, bytes], input: Sequence[bytes], output: Callable[[], Iterable[Json]]
    ) -> bool:
        """Store a response for the current client. Return false if it would take over half the account, or has no room.

        `output` gives items that are made as they are read. They are measured first, so that they are charged in time.
        """
        client = CLIENT.get()
        given = [*fields.values(), *input]
        output_bytes = 0
        for item in output():
            output_bytes += PIECE_BYTES + POINTER_BYTES
            async for part in _paced(item):
                output_bytes += len(part)
        # The pieces that the response shares with others are counted too, since those may be evicted to make room.
        size = CLIENT_BYTES + RESPONSE_BYTES + POINTER_BYTES * len(given) + _size(set(given)) + output_bytes
        if size > self._account.limit // 2 or not self._make_room(size, client.id):
            return False
        with await self._account.reserve(size):
            items = [await _encoded(item) for item in output()]
            if client.id not in self._shares:
                self._shares[client.id] = _ClientShare(self._account)
            share = self._shares[client.id]
            pieces = share.hold([*given, *items])
        self._responses[id] = share.responses[id] = StoredResponse(
            id=id,
            key=client.key,
            client=client.id,
            fields=dict(zip(fields, pieces, strict=False)),
            input=tuple(pieces[len(fields) : len(given)]),
            output=tuple(pieces[len(given) :]),
            used_at=_now(),
        )
        return True

    def _use(self, id: str) -> StoredResponse | None:
        response = self._responses.get(id)
        if response is None or response.key != CLIENT.get().key:
            return None
        response.used_at = _now()
        self._responses.move_to_end(id)
        self._shares[response.client].responses.move_to_end(id)
        return response

    def _make_room(self, size: int, newcomer: int) -> bool:
        """Evict until `size` bytes can be reserved at once. Those bytes count toward what the newcomer holds."""

        def rank(client: int) -> tuple[int, int]:
            held = self._shares[client].charge.size if client in self._shares else 0
            return -held - (size if client == newcomer else 0), client

        account = self._account
        largest_first = list(map(rank, {*self._shares, newcomer})) if account.free < size else []
        heapq.heapify(largest_first)
        while account.free < size:
            _, client = heapq.heappop(largest_first)
            share = self._shares.get(client)
            if share and share.responses:
                self.delete(next(iter(share.responses.values())))
                heapq.heappush(largest_first, rank(client))
            elif client == newcomer:
                self._evict_abandoned(size)
                break
        return account.has_room(size)

    def _evict_abandoned(self, size: int) -> None:
        """Without this, small clients that have long gone could fill the account for good."""
        while self._responses and self._account.free < size:
            oldest = next(iter(self._responses.values()))
            if _now() - oldest.used_at < ABANDONED_SECONDS:
                return
            self.delete(oldest)

    def _release(self, client: int, pieces: Sequence[bytes]) -> None:
        share = self._shares[client]
        share.release(pieces)
        if not share.charge.size:
            del self._shares[client]


def response_id(generation_id: str) -> str:
    return f"resp_{generation_id}"


def item_id(prefix: str, generation_id: str, index: int) -> str:
    """An item's id says where the item is, so the store needs no index of items."""
    return f"{prefix}_{generation_id}_{index}"


def _now() -> float:
    return asyncio.get_running_loop().time()


def _size(pieces: Iterable[bytes]) -> int:
    return sum(PIECE_BYTES + len(piece) for piece in pieces)


async def _paced(item: Json) -> AsyncIterator[bytes]:
    """Give an item's JSON in parts, and let other tasks run every so often."""
    for count, part in enumerate(json_parts(item), 1):
        yield part
        if count % MAX_PARTS == 0:
            await asyncio.sleep(0)


async def _encoded(item: Json) -> bytes:
    written = BytesIO()  # Its value is not a second copy.
    async for part in _paced(item):
        written.write(part)
    return written.getvalue()


def _not_stored(what: str, id: str, field: str) -> InvalidRequest:
    return InvalidRequest(
        f"The {what} {quoted(id)} is not stored. It was evicted to free memory, deleted, lost in a restart, or made "
        "with another key or with store false. Send the whole conversation in input.",
        field,
        Code.NOT_FOUND,
    )
