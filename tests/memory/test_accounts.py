import asyncio
import random

import pytest

from forebay.memory import heap
from forebay.memory.accounts import Charge
from forebay.memory.ledger import Ledger
from forebay.memory.limits import MIB
from forebay.memory.repository_accounts import RepositoryAccount
from forebay.runtime.errors import ForebayError, InvalidRequest


class Pool:
    """Always uses its whole loan, and gives pages back only when `step` is called."""

    def __init__(self):
        self.used, self._owed, self._stepped = 0, [], asyncio.Event()

    def lend(self, size, done):
        self.used = max(self.used, size)
        self._owed.append((size, done))

    async def progress(self):
        self._stepped.clear()
        await self._stepped.wait()

    def step(self):
        while self._owed:
            self.used, done = self._owed.pop(0)
            done()
        self._stepped.set()


async def settle(pool=None):
    for _ in range(10):
        await asyncio.sleep(0)
        if pool:
            pool.step()


def in_loop(test):
    return lambda: asyncio.run(test())


class Clock:
    """Timers fire only when `pass_time` is called."""

    def __init__(self):
        self.timers = []

    def call_later(self, seconds, callback):
        self.timers.append(callback)

    def pass_time(self):
        timers, self.timers = self.timers, []
        for callback in timers:
            callback()

    def run_out(self):
        """One review forgets the peak, and the next lends what that took."""
        self.pass_time()
        self.pass_time()


@pytest.fixture(autouse=True)
def no_collections(monkeypatch):
    monkeypatch.setattr(heap, "tidy", lambda: None)


@in_loop
async def test_a_charge_waits_for_pages_only_when_the_headroom_is_too_small():
    pool = Pool()
    ledger = Ledger({"a": 100 * MIB}, 8 * MIB, pool, lambda: 0)
    assert ledger.loan == 92 * MIB
    await ledger["a"].reserve(2 * MIB)
    large = asyncio.create_task(ledger["a"].reserve(50 * MIB))
    await settle()
    assert not large.done()
    await settle(pool)
    assert pool.used == 40 * MIB and large.done()


@in_loop
async def test_memory_that_was_released_but_is_still_resident_is_not_lent():
    pool, resident, clock = Pool(), [500 * MIB], Clock()
    ledger = Ledger({"a": 100 * MIB}, 8 * MIB, pool, lambda: resident[0], clock.call_later)
    for growth in (30, 0):
        with await ledger["a"].reserve(1):
            resident[0] = (500 + growth) * MIB
        clock.run_out()
        pool.step()
        assert ledger.loan == pytest.approx((92 - growth) * MIB, abs=MIB)
    assert not clock.timers


@in_loop
async def test_try_reserve_refuses_until_the_pool_has_given_the_memory_back():
    pool = Pool()
    account = Ledger({"a": 100 * MIB}, 8 * MIB, pool, lambda: 0, Clock().call_later)["a"]
    assert account.try_reserve(2 * MIB)
    assert account.try_reserve(80 * MIB) is None
    assert account.try_reserve(50 * MIB) is None and account.used == 2 * MIB
    pool.step()
    assert account.try_reserve(50 * MIB) and pool.used <= 48 * MIB


def test_a_repositorys_inputs_are_not_counted_as_growth_and_its_memory_is_not_lent():
    resident = [0]
    ledger = Ledger({"a": 100 * MIB}, 8 * MIB, Pool(), lambda: resident[0])
    repository = ledger.open_repository(1000 * MIB)
    repository.inputs.share().force(30 * MIB)
    resident[0] = 40 * MIB
    assert (ledger.growth, ledger.loan, repository.used) == (10 * MIB, 92 * MIB, 30 * MIB)


def test_a_repositorys_requests_share_what_its_models_leave():
    repository, woken = RepositoryAccount(1800), []
    repository.models.force(1000)
    first, second = repository.inputs.share(), repository.inputs.share()
    assert (repository.inputs.limit, repository.tensors.limit, first.limit) == (680, 400, 595)
    with pytest.raises(InvalidRequest, match="Send less"):
        Charge(first).grow(596)
    with Charge(first).grow(500):
        with pytest.raises(ForebayError, match="Retry shortly"):
            Charge(first).grow(96)
        assert second.limit == 157
        repository.when_freed(lambda: woken.append(repository.free))
        assert second.force(400).size == 400 and repository.free == -100 and not woken
    assert woken == [400]


@in_loop
async def test_small_charges_pass_a_large_one_but_never_delay_it():
    account = Ledger({"a": 80}, 8 * MIB, Pool(), lambda: 0)["a"]
    first = await account.reserve(30)
    large, *small = (asyncio.create_task(account.reserve(size)) for size in (60, 10, 10, 10))
    await settle()
    assert [task.done() for task in (large, *small)] == [False, True, True, False]
    first.release()
    await settle()
    assert large.done() and account.used == 80
    with pytest.raises(ValueError, match="for ever"):
        await account.reserve(61)


@in_loop
async def test_a_client_that_holds_much_leaves_room_for_others_and_waits_behind_them():
    account = Ledger({"a": 800}, 8 * MIB, Pool(), lambda: 0)["a"]
    hog = [asyncio.create_task(account.reserve(50, -9, client=1)) for _ in range(30)]
    await settle()
    assert account.used == 700
    small = await account.reserve(20, client=2)
    large = asyncio.create_task(account.reserve(150, client=3))
    await settle()
    for task in hog[:2]:
        task.result().release()
    await settle()
    assert large.done() and sum(task.done() for task in hog) == 14
    small.release()


@in_loop
async def test_a_clients_small_charges_never_delay_its_large_one():
    account = Ledger({"a": 800}, 8 * MIB, Pool(), lambda: 0)["a"]
    first = await account.reserve(300, client=1)
    large, *_small = (asyncio.create_task(account.reserve(size, client=1)) for size in (600, 50, 50, 50, 50))
    await settle()
    first.release()
    await settle()
    assert large.done()


@pytest.mark.parametrize("seed", range(25))
def test_random_work_never_passes_the_total_and_leaves_nothing(seed):
    async def run():
        rng, pool, limits, granted = random.Random(seed), Pool(), {"a": 40 * MIB, "b": 64 * MIB}, {"a": 0, "b": 0}
        clock = Clock()
        ledger = Ledger(limits, 8 * MIB, pool, lambda: 0, clock.call_later)

        async def work(name, size):
            with await ledger[name].reserve(size):
                granted[name] += size
                try:
                    assert granted[name] <= limits[name]
                    for _ in range(rng.randrange(20)):
                        assert sum(granted.values()) + pool.used <= sum(limits.values())
                        await asyncio.sleep(0)
                finally:
                    granted[name] -= size

        tasks = []
        for turn in range(100_000):
            if turn < 1500 and rng.random() < 0.15:
                name = rng.choice("ab")
                tasks.append(asyncio.create_task(work(name, int(ledger[name].largest * rng.random() ** 5))))
            if tasks and rng.random() < 0.05:
                rng.choice(tasks[-8:]).cancel()
            if rng.random() < 0.2:
                pool.step()
            if rng.random() < 0.01:
                clock.pass_time()
            await asyncio.sleep(0)
            if turn > 1500 and all(task.done() for task in tasks):
                break
        assert [task.result() for task in tasks if not task.cancelled()].count(None) > 100
        clock.run_out()
        pool.step()
        assert [(account.used, account.waiting) for account in ledger.accounts.values()] == [(0, 0)] * 2
        assert ledger.loan > 95 * MIB

    asyncio.run(run())
