"""The tree of accounts that memory is charged to.

    Ledger                      one for the server, in memory/ledger.py
      bodies, queue, output...  fixed limits, from memory/limits.py
      SharedMemory              in memory/sharing.py, if the server lists several models
        Ledger                  divides the guaranteed part of one model
      RepositoryAccount         in memory/repository_accounts.py
        models                  each worker's measured size, and each language model's budget
          Ledger                divides the budget of one language model
        inputs, tensors         share what the models leave
          one share for each model

There are three ways to make a charge: `reserve` waits for room, `try_reserve` refuses if there is none, and `force`
records memory that exists already. A charge counts in its account's ancestors too, up to the nearest `Ledger` or
`RepositoryAccount`. Each of those two is set aside whole in the budget above it.
"""

import asyncio
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Self

from forebay.config.sizes import format_size
from forebay.memory.limits import largest
from forebay.runtime.errors import Code, ForebayError, InvalidRequest

MAX_OVERTAKES = 32
"""Once this many reservations have gone ahead of the oldest one that waits, it goes first."""
HEAVY_FRACTION = 32
RESERVED_FRACTION = 8
"""A client that holds over a 32nd of an account must leave an eighth of it free for the others."""


@dataclass(eq=False, slots=True)
class Charge:
    """Bytes that are counted in an account until they are released. Work of unknown size starts at 0 and grows."""

    account: "Account"
    size: int = 0

    def check(self, more: int) -> None:
        """Raise if the account has no room for `more` bytes. Use this for memory that is freed before the next wait."""
        if self.account.used + more > self.account.limit:
            raise self.account.refusal(self.size + more)

    def grow(self, more: int) -> Self:
        """Add to the charge, or raise if the account has no room."""
        self.check(more)
        self.size += more
        self.account.add(more)
        return self

    def resize(self, size: int) -> None:
        """Set the size, whether or not the account has room."""
        change = size - self.size
        self.size = size
        if change:
            self.account.add(change)

    def release(self) -> None:
        """Give the bytes back. A second call does nothing."""
        self.account._release(self)

    def move_to(self, account: "Account") -> None:
        """Count the bytes in another account instead, whether or not that has room."""
        size = self.size
        self.release()
        self.account = account
        self.resize(size)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


@dataclass(eq=False, slots=True, kw_only=True)
class _Reservation:
    """The terms of one reservation, kept while it waits and while its charge is held."""

    size: int
    priority: int
    client: int | None
    arrival: int
    overtaken: int = 0


class Account:
    """A limit on memory, and the bytes that are charged against it.

    Reservations wait in order of priority and then of arrival, and those of a client that already holds much go last.
    A small reservation may pass the first in line if it takes only room that the first will not need.
    """

    def __init__(self, limit: int, parent: "Account | None" = None) -> None:
        self.parent = parent
        self.used = 0
        self.largest = largest(limit)
        """The most that all large reservations may hold together."""
        self.on_release: list[Callable[[], None]] = []
        """These are called whenever a reservation is released."""
        self._limit = limit
        self._arrivals = count()
        self._used_by_large = 0
        self._used_by_client: Counter[int] = Counter()
        self._held: dict[Charge, _Reservation] = {}
        self._waiting: dict[Charge, tuple[_Reservation, asyncio.Future[None]]] = {}

    @property
    def limit(self) -> int:
        return self._limit

    @property
    def free(self) -> int:
        """The room that is left. It is negative after `force` has passed the limit."""
        return self.limit - self.used

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def has_room(self, size: int, client: int | None = None) -> bool:
        """Whether a reservation of this size would fit now."""
        fits_with_large = self._used_by_large + self._large_part(size) <= self.largest
        return fits_with_large and self.used + size <= self._limit_for(client)

    async def reserve(self, size: int, priority: int = 0, client: int | None = None) -> Charge:
        """Wait until the memory is free to use. The caller must have refused any size over `largest`."""
        if size > self.largest:
            raise ValueError(f"A charge of {size} bytes would wait for ever")
        charge = Charge(self)
        reservation = _Reservation(size=size, priority=priority, client=client, arrival=next(self._arrivals))
        try:
            if self._waiting or not self.has_room(size, client):
                granted = asyncio.get_running_loop().create_future()
                self._waiting[charge] = (reservation, granted)
                self._admit()
                await granted
            else:
                self._grant(charge, reservation)
            await self._recall_loan()
        except BaseException:
            charge.release()
            raise
        return charge

    def try_reserve(self, size: int) -> Charge | None:
        """Make a charge if the memory is free to use now, or else return None. It may pass reservations that wait."""
        if not self.has_room(size):
            return None
        charge = Charge(self)
        self._grant(charge, _Reservation(size=size, priority=0, client=None, arrival=next(self._arrivals)))
        if self._loan_fits():
            return charge
        charge.release()
        return None

    def force(self, size: int) -> Charge:
        """Make a charge even if it passes the limit. Further work then waits or is refused."""
        charge = Charge(self)
        charge.resize(size)
        return charge

    def add(self, change: int) -> None:
        """Count bytes that are taken or freed. A tensor's data calls this itself, to spare a `Charge` for each."""
        self.used += change
        if self.parent:
            self.parent.add(change)

    def refusal(self, size: int) -> ForebayError:
        """The error for a request whose charge would come to `size`, for which there is no room."""
        max_size = self._max_request_size()
        if size > max_size:
            return InvalidRequest(
                f"The request would take {format_size(size)}, and this server gives one "
                f"{format_size(max(0, max_size))}. Send less at once, or raise --memory."
            )
        return ForebayError(
            f"Exceeds maximum queue size, with {format_size(self.used)} waiting. Retry shortly.", code=Code.UNAVAILABLE
        )

    def _max_request_size(self) -> int:
        return self.largest

    def _loan_fits(self) -> bool:
        return self.parent._loan_fits() if self.parent else True

    async def _recall_loan(self) -> None:
        if self.parent:
            await self.parent._recall_loan()

    def _is_heavy(self, client: int | None) -> bool:
        return client is not None and self._used_by_client[client] > self.limit // HEAVY_FRACTION

    def _limit_for(self, client: int | None) -> int:
        return self.limit - self.limit // RESERVED_FRACTION if self._is_heavy(client) else self.limit

    def _large_part(self, size: int) -> int:
        """A reservation is large if it takes over an eighth of the account."""
        return size if size > self.limit // 8 else 0

    def _grant(self, charge: Charge, reservation: _Reservation) -> None:
        self._held[charge] = reservation
        self._used_by_large += self._large_part(reservation.size)
        if reservation.client is not None:
            self._used_by_client[reservation.client] += reservation.size
        charge.resize(reservation.size)

    def _release(self, charge: Charge) -> None:
        charge.resize(0)
        if not (self._held or self._waiting):
            return
        self._waiting.pop(charge, None)
        reservation = self._held.pop(charge, None)
        if reservation:
            self._used_by_large -= self._large_part(reservation.size)
            if reservation.client is not None:
                self._used_by_client[reservation.client] -= reservation.size
                if not self._used_by_client[reservation.client]:
                    del self._used_by_client[reservation.client]
            for observer in self.on_release:
                observer()
        if self._waiting:
            self._admit()

    def _rank(self, charge: Charge) -> tuple[bool, bool, int, int]:
        reservation, _ = self._waiting[charge]
        on_time = reservation.overtaken < MAX_OVERTAKES
        return on_time, self._is_heavy(reservation.client), reservation.priority, reservation.arrival

    def _admit(self) -> None:
        """Grant the waiting reservations that can be granted."""
        spare: int | None = None  # Once a reservation has had to stay in line, this is the room that it will not need.
        for charge in sorted(self._waiting, key=self._rank):
            reservation, granted = self._waiting[charge]
            if granted.cancelled():
                continue
            size = reservation.size
            if spare is None:
                if not self.has_room(size, reservation.client):
                    held_by_later = sum(held.size for held in self._held.values() if held.arrival > reservation.arrival)
                    spare = self._limit_for(reservation.client) - size - held_by_later
                    continue
                oldest, _ = next(iter(self._waiting.values()))
                oldest.overtaken += 1
            elif size <= spare and not self._large_part(size) and self.has_room(size, reservation.client):
                spare -= size
            else:
                continue
            del self._waiting[charge]
            self._grant(charge, reservation)
            granted.set_result(None)


class ModelShare(Account):
    """A model may take seven eighths of what the other models' requests leave, so that a newcomer finds room."""

    parent: Account

    def __init__(self, parent: Account, max_limit: int | None = None) -> None:
        super().__init__(max_limit or parent.limit, parent)

    @property
    def limit(self) -> int:
        return (self.parent.limit - self.parent.used + self.used) * 7 // 8
