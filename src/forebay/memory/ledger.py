"""The root of the tree of accounts, and the loan of their unused part to the KV pool."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Protocol

from forebay.memory import heap
from forebay.memory.accounts import Account
from forebay.memory.limits import MIB, WHOLE_ACCOUNTS
from forebay.memory.repository_accounts import RepositoryAccount

REVIEW_SECONDS = 2
"""The loan grows again only by what stayed unused for this long, so that pages are not evicted for every request."""
MAX_GARBAGE = 4 * MIB
"""Growth that no charge explains is collected once it reaches this size."""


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
        for name in limits.keys() & WHOLE_ACCOUNTS:
            self.accounts[name].largest = limits[name]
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
