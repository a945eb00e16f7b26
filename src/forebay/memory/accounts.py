"""The tree of accounts that memory is charged to, and the loan of their unused part to the KV pool.

    Ledger                      one for the server
      bodies, queue, output...  fixed limits, from memory/limits.py
      SharedMemory              in memory/sharing.py, if the server lists several models
        Ledger                  divides the guaranteed part of one model
      RepositoryAccount
        models                  each worker's measured size, and each language model's budget
          Ledger                divides the budget of one language model
        inputs, tensors         share what the models leave
          one share for each model

There are three ways to make a charge: `reserve` waits for room, `try_reserve` refuses if there is none, and `force`
records memory that exists already. A charge counts in its account's ancestors too, up to the nearest `Ledger` or
`RepositoryAccount`. Each of those two is set aside whole in the budget above it.
"""

import asyncio
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Protocol, Self

from forebay.config.sizes import format_size
from forebay.memory import heap
from forebay.memory.limits import MIB, largest
from forebay.runtime.errors import Code, ForebayError, InvalidRequest

REVIEW_SECONDS = 2
"""The loan grows again only by what stayed unused for this long, so that pages are not evicted for every request."""
MAX_OVERTAKES = 32
"""Once this many reservations have gone ahead of the oldest one that waits, it goes first."""
HEAVY_FRACTION = 32
RESERVED_FRACTION = 8
"""A client that holds over a 32nd of an account must leave an eighth of it free for the others."""
MAX_GARBAGE = 4 * MIB
"""Growth that no charge explains is collected once it reaches this size."""
MIN_FOR_REQUESTS = 32 * MIB
"""A repository's models leave at least this much for its requests."""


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
        self.resize(self.size + more)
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


class RepositoryAccount(Account):
    """A model repository's part of the budget. Loaded models take what they measure, and requests share the rest.

    Inputs are refused when they do not fit. Tensors exist before their size is known, so they are forced in, and
    further work waits.
    """

    def __init__(self, limit: int) -> None:
        super().__init__(limit)
        self.models = Account(limit, self)
        self.inputs = _RequestAccount(self, fraction=0.85)
        self.tensors = _RequestAccount(self, fraction=0.5)
        self.cached = 0
        """The bytes of cached responses. They are not in `used`, because they give way to any charge."""
        self.shrink_cache: Callable[[], None] = lambda: None
        self._sleepers: dict[Callable[[], None], None] = {}

    @property
    def for_requests(self) -> int:
        """The bytes that the loaded models leave."""
        return self.limit - self.models.used

    @property
    def for_models(self) -> int:
        """The bytes that further models may take."""
        return min(self.free, self.for_requests - max(MIN_FOR_REQUESTS, self.limit // 16))

    def model_refusal(self, needed: int, taken: int = 0) -> ForebayError:
        """The error for a model that needs too much, of which it has `taken` some already."""
        return ForebayError(
            f"It needs at least {format_size(needed)}, but {format_size(max(0, self.for_models + taken))} is left: the "
            f"repository has {format_size(self.limit)}, of which other models take "
            f"{format_size(self.models.used - taken)} and requests {format_size(self.used - self.models.used)}. "
            "Unload a model, or raise --memory.",
            code=Code.UNAVAILABLE,
        )

    def when_freed(self, wake: Callable[[], None]) -> None:
        """Call `wake` once, the next time that any of the repository's memory is freed."""
        self._sleepers[wake] = None

    def add(self, change: int) -> None:
        self.used += change
        if self.cached and change > 0 and self.used + self.cached > self._limit:
            self.shrink_cache()
        while change < 0 and self._sleepers:
            wake, _ = self._sleepers.popitem()
            wake()


class _RequestAccount(Account):
    """The inputs or the tensors of a repository's requests. They may take a fraction of what the models leave."""

    parent: RepositoryAccount

    def __init__(self, parent: RepositoryAccount, fraction: float) -> None:
        super().__init__(parent.limit, parent)
        self._fraction = fraction

    @property
    def limit(self) -> int:
        repository = self.parent  # Every request checks this several times, so it avoids the parent's properties.
        share = int((repository._limit - repository.models.used) * self._fraction)
        return min(share, repository._limit - repository.used + self.used)

    def share(self) -> Account:
        """Open an account under this one, for the requests of one model."""
        return _RepositoryShare(self, self.parent.limit)


class ModelShare(Account):
    """A model may take seven eighths of what the other models' requests leave, so that a newcomer finds room."""

    parent: Account

    def __init__(self, parent: Account, max_limit: int | None = None) -> None:
        super().__init__(max_limit or parent.limit, parent)

    @property
    def limit(self) -> int:
        return (self.parent.limit - self.parent.used + self.used) * 7 // 8


class _RepositoryShare(ModelShare):
    parent: _RequestAccount

    def _max_request_size(self) -> int:
        return self.parent.parent.for_requests * 2 // 3


class Borrower(Protocol):
    """The KV pool, as a ledger sees it."""

    def lend(self, size: int, done: Callable[[], None]) -> None:
        """Set the loan. Call `done` once no more than that is in use."""
        ...

    async def progress(self) -> None:
        """Wait until a `done` may have been called."""
        ...


def _call_later(seconds: float, callback: Callable[[], None]) -> None:
    asyncio.get_running_loop().call_later(seconds, callback)


class Ledger(Account):
    """The root of the accounts of a server or of one language model. It lends their unused part to the KV pool.

    Freed memory does not always leave a process, so a release alone lends nothing. The loan is what the accounts could
    hold, less what is charged, less what this process has been measured to grow by. Memory that is both charged and
    resident is subtracted twice, so the loan may be too small, and is never too large. With no loan, the plan's worst
    case holds. The `headroom` is never lent, so that most charges need not wait for pages to come back.
    """

    def __init__(
        self,
        limits: dict[str, int],
        headroom: int,
        pool: Borrower | None,
        resident: Callable[[], int] = heap.resident,
        call_later: Callable[[float, Callable[[], None]], None] = _call_later,
    ) -> None:
        super().__init__(sum(limits.values()))
        self.accounts = {name: Account(limit, self) for name, limit in limits.items()}
        self.borrowed = 0
        """What the server lends to this model beyond its own budget. It all goes to the KV pool."""
        self._repository: RepositoryAccount | None = None
        self._headroom = headroom
        self._pool = pool
        self._resident = resident
        self._call_later = call_later
        self._baseline = resident()
        self._residue = 0
        """The growth that no charge explained even after a collection."""
        self._peak = 0
        """The most that has been charged since the last review."""
        self._unchecked = 0
        """How much more may be charged before the loan has to be checked."""
        self._loans = deque([0])
        """The last loan that the pool has confirmed, followed by those that it has yet to confirm."""
        self._review_due = False
        self._review()

    def __getitem__(self, name: str) -> Account:
        return self.accounts[name]

    @property
    def loan(self) -> int:
        return max(self._loans)

    @property
    def growth(self) -> int:
        """The bytes that this process has grown by, apart from a repository's inputs and cached responses."""
        in_repository = self._repository.inputs.used + self._repository.cached if self._repository else 0
        return max(0, self._resident() - self._baseline - in_repository)

    def open_repository(self, limit: int) -> RepositoryAccount:
        """Add the subtree of a model repository. None of it is lent."""
        self._repository = RepositoryAccount(limit)
        return self._repository

    def measure_growth_with(self, growth: Callable[[], int]) -> None:
        """Take the growth from a server that has other models in the same process."""
        self._resident = growth
        self._baseline = 0

    def borrow(self, size: int) -> None:
        """Raise what is borrowed to `size`."""
        self.borrowed = size
        self._fit_loan()

    async def repay(self, size: int) -> None:
        """Lower what is borrowed to `size`, and wait until the pool uses no more."""
        self.borrowed = size
        self._unchecked = -1
        await self._recall_loan()

    def close(self) -> None:
        """Let go of an unloaded model, which the timer of the next review would otherwise keep in memory."""
        self._pool = None
        self.measure_growth_with(lambda: 0)
        for account in self.accounts.values():
            account.on_release.clear()

    def add(self, change: int) -> None:
        self.used += change
        self._peak = max(self._peak, self.used)
        self._unchecked -= max(change, 0)
        self._review_later()

    def _loan_fits(self) -> bool:
        """Whether the pool uses none of the memory that is charged. If the loan is close to that, it is lowered."""
        if not self._pool or self._unchecked >= 0:
            return True
        spare = self._spare(self.used)
        if self._loans[-1] > max(0, spare - self._headroom // 2):
            self._lend(max(0, spare - self._headroom))
        if self.loan > spare:
            return False
        self._unchecked = min(spare - self.loan, self._headroom // 2)
        return True

    async def _recall_loan(self) -> None:
        while self._pool and not self._loan_fits():
            await self._pool.progress()

    def _review_later(self) -> None:
        if not self._review_due:
            self._call_later(REVIEW_SECONDS, self._review)
            self._review_due = True

    def _review(self) -> None:
        """Fit the loan to the recent peak. With no change this sets no timer, so an idle server stays asleep."""
        self._review_due = False
        self._fit_loan()
        if self._peak > self.used:
            self._peak = self.used
            self._review_later()

    def _fit_loan(self) -> None:
        loan = max(0, self._spare(self._peak) - self._headroom)
        if abs(loan - self._loans[-1]) >= MIB:
            self._lend(loan)

    def _spare(self, charged: int) -> int:
        growth = self.growth
        self._residue = min(self._residue, growth)
        if growth - self.used > self._residue + MAX_GARBAGE:
            heap.tidy()
            growth = self.growth
            self._residue = max(0, growth - self.used)
        return max(0, self.limit + self.borrowed - charged - growth)

    def _lend(self, size: int) -> None:
        def confirmed() -> None:
            self._loans.popleft()

        if self._pool:
            self._loans.append(size)
            self._pool.lend(size, confirmed)
