"""Several models in one budget, over the fake engine: loading on demand, unloading, loans and shares of the cores."""

import asyncio
import gc
import random
import weakref
from contextlib import AsyncExitStack, ExitStack

import pytest

from forebay.config.catalog import ModelSpec
from forebay.config.options import Options
from forebay.memory import heap
from forebay.memory.kv_layout import KvLayout
from forebay.memory.limits import MIB
from forebay.memory.plan import Footprint, PlanInputs
from forebay.memory.sharing import SHORT_CONTEXT, ModelNeeds, plan_shared
from forebay.runtime.errors import Code, EngineFailure, ForebayError, Overloaded, StartupError, UnknownModel
from forebay.serving import shared_models
from forebay.serving.cores import divide_cores
from forebay.serving.registry import open_registry
from forebay.serving.request import ModelRequest
from forebay.serving.sampling import Sampling
from tests.support.clock import SkippingLoop
from tests.support.fake_model import FakeBackend, save_fake
from tests.support.in_process import EngineThread
from tests.support.server import PATIENCE

TWO_FIT = "1300MiB"
"""The servers here have about 3,300 MiB for models."""


@pytest.fixture(scope="module")
def fake(tmp_path_factory):
    return save_fake(tmp_path_factory.mktemp("fake"))


def spec(name, folder, on_demand=True, memory=TWO_FIT, **fields):
    return ModelSpec(name, str(folder), Options(threads=4, memory=memory), on_demand=on_demand, **fields)


def run(specs, scenario):
    async def main():
        async with asyncio.timeout(3 * PATIENCE), AsyncExitStack() as held:
            options = Options(threads=4, memory=str(heap.resident() + 4096 * MIB))
            stack = held.enter_context(ExitStack())
            registry = await open_registry(specs, options, False, None, stack, lambda: EngineThread([]))
            held.push_async_callback(registry.stop)
            await scenario(registry)

    gc.freeze()  # Each unloading collects garbage, which is slow among the objects of a whole test run.
    try:
        with asyncio.Runner(loop_factory=SkippingLoop) as runner:
            runner.run(main())
    finally:
        gc.unfreeze()


def request(tokens=4):
    return ModelRequest(inputs=["Once"], task=Sampling(max_tokens=tokens, seed=1, ignore_eos=True))


async def ask(registry, name, charge=None):
    with ExitStack() as held:
        service = await registry.acquire(name, held, charge)
        with await service.submit(request()) as generation:
            await generation.finished()
            return list(generation.outputs[0].tokens)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


async def skip(seconds):
    await asyncio.get_running_loop().skip(seconds)


def states(registry):
    return [model.state for model in registry.models]


def test_the_least_recently_used_model_makes_room_and_one_in_use_stays(fake):
    async def scenario(registry):
        a, b, c = registry.models
        assert states(registry) == ["unloaded"] * 3
        first, *others = await asyncio.gather(*(ask(registry, name) for name in ("a", "alias", "b", "a:latest")))
        assert others == [first] * 3
        tokenizer = weakref.ref(b.service.tokenizer)
        await ask(registry, "a")
        await ask(registry, "c")
        assert states(registry) == ["ready", "unloaded", "ready"]
        assert tokenizer() is None

        with ExitStack() as using_a, ExitStack() as using_c:
            service = await registry.acquire("a", using_a)
            await registry.acquire("c", using_c)
            assert not await registry.unload_if_idle(a)
            refused = asyncio.create_task(ask(registry, "b"))
            while a.state == "ready":
                await skip(1)
                await asyncio.sleep(0.02)
            held_back = asyncio.create_task(ask(registry, "a"))
            await until(lambda: a.waiting)
            await skip(shared_models.MAX_ROOM_SECONDS + 1)
            with pytest.raises(ForebayError, match="still in use by 'a'") as raised:
                await refused
            assert raised.value.code == Code.OVERLOADED
            assert await held_back == first
            assert a.service is service

            await skip(shared_models.PATIENCE_SECONDS + 1)
            waiting = asyncio.create_task(ask(registry, "b"))
            using_c.close()
            assert await waiting == first
            assert states(registry) == ["ready", "ready", "unloaded"]
        assert await registry.unload_if_idle(b)
        assert [model.users for model in (a, b, c)] == [0, 0, 0]

    run([spec("a", fake, aliases=("alias",)), spec("b", fake), spec("c", fake)], scenario)


def test_one_long_request_does_not_keep_a_load_from_another_models_room(fake):
    async def scenario(registry):
        slow, steady, _ = registry.models
        with ExitStack() as long_request, ExitStack() as short_request:
            service = await registry.acquire("slow", long_request)
            await registry.acquire("steady", short_request)
            loading = asyncio.create_task(ask(registry, "new"))
            while steady.state == "ready" and not loading.done():
                await skip(1)
                await asyncio.sleep(0.005)
            assert steady.state == "unloading"
            short_request.close()
            await loading
            assert states(registry) == ["ready", "unloaded", "ready"]
            assert slow.service is service

        await until(lambda: service.ledger.borrowed)
        assert await registry.unload_if_idle(registry.models[2])
        await until(lambda: service.ledger.borrowed == registry.plan.fixed["models"] - service.plan.budget)

    run([spec(name, fake) for name in ("slow", "steady", "new")], scenario)


def test_a_failed_load_harms_no_other_and_is_retried_only_later(fake, tmp_path):
    async def scenario(registry):
        good = registry.models[0]
        await ask(registry, "good")
        service = good.service
        for name, cause in (("huge", "huge needs 4,000 MiB"), ("missing", "is not a folder")):
            with pytest.raises(ForebayError, match=cause) as raised:
                await ask(registry, name)
            assert raised.value.code == Code.UNAVAILABLE
        with pytest.raises(UnknownModel):
            await ask(registry, str(fake))
        assert good.service is service
        assert not registry.fault()

        (tmp_path / "later").symlink_to(fake)
        with pytest.raises(ForebayError, match="is not a folder"):
            await ask(registry, "missing")
        await skip(shared_models.FIRST_RETRY_SECONDS + 1)
        assert await ask(registry, "missing") == await ask(registry, "good")

        service.engine.shut_down("It has crashed too often.")
        with pytest.raises(ForebayError, match="crashed too often"):
            await ask(registry, "good")
        await skip(shared_models.FIRST_RETRY_SECONDS + 1)
        await ask(registry, "good")
        assert states(registry) == ["ready", "failed", "ready"]

    run([spec("good", fake), spec("huge", fake, memory="4000MiB"), spec("missing", tmp_path / "later")], scenario)


def test_requests_that_wait_are_charged_bounded_and_refused_at_shutdown(fake, monkeypatch):
    monkeypatch.setattr(shared_models, "in_daemon_thread", lambda _: asyncio.Event().wait())  # An endless download.

    async def scenario(registry):
        parsing = registry.ledger["parsing"]
        waiting = registry.ledger["waiting"]

        async def send(name, size):
            with await parsing.reserve(size) as charge:
                await ask(registry, name, charge)

        tasks = [asyncio.create_task(send("a", waiting.limit // 4)) for _ in range(3)]
        await asyncio.sleep(0)
        assert (parsing.used, waiting.used) == (0, waiting.limit // 4 * 3)
        with pytest.raises(Overloaded, match="waiting for the model 'a'"):
            await send("a", waiting.limit // 4)
        tasks += [asyncio.create_task(send("a", 1)) for _ in range(registry.limits.connections)]
        await asyncio.sleep(0)
        assert registry.models[0].users <= registry.limits.connections * 3 // 4 + 1
        tasks.append(asyncio.create_task(send("b", waiting.limit // 8)))
        await asyncio.sleep(0)
        assert registry.models[1].waiting == 1

        registry.shut_down("The server is stopping.")
        errors = await asyncio.gather(*tasks, return_exceptions=True)
        assert set(map(type, errors)) == {EngineFailure, Overloaded}
        assert registry.ledger.used == 0

    run([spec("a", fake), spec("b", fake)], scenario)


def test_busy_models_share_the_spare_memory_and_the_cores(fake, monkeypatch):
    limits = []
    monkeypatch.setattr(FakeBackend, "limit_threads", lambda _, threads: limits.append(threads))

    async def scenario(registry):
        a, b = (model.service for model in registry.models)
        spare = registry.plan.fixed["models"] - a.plan.budget - b.plan.budget

        def loans():
            return a.ledger.borrowed, b.ledger.borrowed

        await ask(registry, "a")
        assert (loans(), limits) == ((spare, 0), [])
        assert a.ledger.loan > spare - 512 * MIB
        with ExitStack() as held:
            service = await registry.acquire("a", held)
            with await service.submit(request(30_000)) as endless:
                await endless.start()
                await ask(registry, "b")
                await until(lambda: len(limits) == 3 and loans() == (spare // 2, spare // 2))
                assert limits == [2, 2, None]
                assert a.ledger.loan <= spare // 2 + a.ledger.limit
        await until(lambda: not a.metrics.running())
        await a.engine.wait_until_applied()
        await skip(shared_models.IDLE_SECONDS + 1)
        await ask(registry, "b")
        await until(lambda: loans() == (0, spare))

    run([spec(name, fake, on_demand=False, memory=None) for name in "ab"], scenario)


@pytest.mark.parametrize("seed", range(8))
def test_the_guaranteed_parts_fit_and_only_the_longest_contexts_are_cut(seed):
    chance = random.Random(seed)
    needs = {}
    for name in "abc":
        weights = chance.randrange(50, 900) * MIB
        footprint = Footprint(weights, 20 * MIB, weights, chance.choice([MIB // 8, MIB]), KvLayout(32, 512))
        inputs = PlanInputs(footprint, 120 * MIB, http=False)
        needs[name] = ModelNeeds(inputs, chance.choice([512, 8192, 131072]), chance.choice([None, None, 256]))
    plan = plan_shared(6144 * MIB, 100 * MIB, False, None, 0, on_demand=bool(seed % 2))
    assert sum(plan.fixed.values()) + sum(plan.limits.accounts.values()) == plan.budget
    plans = plan.divide(needs)
    assert sum(each.budget for each in plans.values()) <= plan.fixed["models"]
    for name, each in plans.items():
        assert each.fits
        wanted = needs[name].length or needs[name].context
        assert min(wanted, SHORT_CONTEXT) <= each.max_model_len <= wanted
    with pytest.raises(StartupError, match=r"a needs .*, b needs .*, c needs .* Raise --memory"):
        plan_shared(1024 * MIB, 100 * MIB, False, None, 0, on_demand=False).divide(needs)


@pytest.mark.parametrize(
    ("cores", "wanted", "shares"),
    [(2, [4], [4]), (2, [2, 2, 2], [1, 1, 1]), (7, [7, 7], [3, 4]), (16, [2, 16, 16], [2, 7, 7])],
)
def test_cores_are_divided_equally_among_the_engines_that_want_them(cores, wanted, shares):
    assert divide_cores(cores, wanted) == shares
