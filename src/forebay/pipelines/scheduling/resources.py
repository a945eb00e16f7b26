"""Named pools that models hold a part of while they work, as with Triton's rate limiter.

A holder that waits for another model lends its part to admitted work. Otherwise each could wait for the other.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from forebay.runtime.errors import InvalidRequest

Demand = dict[str, int]
"""A count for each pool."""
MAX_POOLS = 1024


@dataclass(eq=False)
class ResourceClient:
    """A group of instances, an ensemble or a language model. With twice the `priority` it gets half the turns."""

    demand: Callable[[], Demand]
    wake: Callable[[], None]
    priority: int = 1
    turn: int = 0
    """Among clients that wait for the same pool, the lowest turn goes first."""


class ResourceLease(msgspec.Struct, eq=False):
    """The part of the pools that one execution or request holds."""

    pools: "ResourcePools"
    demand: Demand = {}
    lent: bool = False

    def set_lent(self, lent: bool) -> None:
        if not self.demand or lent == self.lent:
            return
        self.lent = lent
        if lent:
            self.pools.lent.update(self.demand)
        else:
            self.pools.lent.subtract(self.demand)
        self.pools.wake()

    def release(self) -> None:
        if self.demand:
            self.set_lent(False)
            self.pools.used.subtract(self.demand)
            self.demand = {}
            self.pools.wake()


class ResourcePools:
    def __init__(self, sizes: dict[str, int]) -> None:
        self.used: Counter[str] = Counter()
        self.lent: Counter[str] = Counter()
        self.clients: set[ResourceClient] = set()
        self._given_sizes: dict[str, int | None] = dict(sizes)
        """The sizes that an operator has set. None stands for a pool that has been removed."""
        self._waiting: dict[ResourceClient, None] = {}
        self._turn = 0

    def sizes(self) -> dict[str, int]:
        """Return the size of every pool. One that nobody has sized is as large as the largest demand on it."""
        sizes: dict[str, int | None] = {}
        for client in self.clients:
            sizes |= {name: max(count, sizes.get(name) or 0) for name, count in client.demand().items()}
        return {name: size for name, size in (sizes | self._given_sizes).items() if size is not None}

    def resize(self, name: str, size: int | None) -> None:
        """Set a pool's size. None removes the pool, so that demands on it hold nobody back."""
        if size and name not in self._given_sizes and len(self._given_sizes) >= MAX_POOLS:
            raise InvalidRequest(f"There are {MAX_POOLS} pools, which is the limit. Remove one.")
        self._given_sizes[name] = size
        if size is None and not any(name in client.demand() for client in self.clients):
            del self._given_sizes[name]
        self.wake()

    def take(self, client: ResourceClient, borrowing: bool) -> ResourceLease | None:
        """Lease a client's demand if it is free. A client that is `borrowing` may also use what others have lent.

        Otherwise the client keeps its place in line, and is woken to try again, until it calls `stop_waiting`.
        """
        demand = client.demand()
        if not demand:
            return ResourceLease(self)
        if client not in self._waiting:
            client.turn = max(client.turn, self._turn)
            self._waiting[client] = None
        borrowing = borrowing and any(self.lent.values())
        ahead = [] if borrowing else [other for other in self._waiting if other.turn < client.turn]
        promised = {name for other in ahead for name in other.demand()}
        sizes = self.sizes()
        for name in demand.keys() & sizes.keys():
            used = self.used[name] - self.lent[name] if borrowing else self.used[name]
            if name in promised or (used and used + demand[name] > sizes[name]):  # An outsize demand runs alone.
                return None
        self._turn = max(self._turn, client.turn)
        client.turn += client.priority
        return self.force(client)

    def force(self, client: ResourceClient) -> ResourceLease:
        """Lease a client's demand whether or not it is free."""
        self.stop_waiting(client)
        demand = client.demand()
        self.used.update(demand)
        return ResourceLease(self, demand)

    def stop_waiting(self, client: ResourceClient) -> None:
        if client in self._waiting:
            del self._waiting[client]
            self.wake()

    def wake(self) -> None:
        for client in self._waiting:
            client.wake()
