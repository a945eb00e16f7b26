"""Several models in one budget: loading them, lending them spare memory, and unloading one to make room for another.

Models load one at a time, in the order in which they were asked for. Each load serves all the requests that waited for
it before the model can be unloaded again, so a flood that cycles through more models than fit still makes progress.
"""

import asyncio
import contextvars
import logging
from collections import Counter
from collections.abc import Callable, Coroutine
from contextlib import ExitStack, suppress
from functools import partial

from forebay.config.catalog import naming_model
from forebay.memory import heap
from forebay.memory.accounts import Charge, ModelShare
from forebay.memory.ledger import Ledger
from forebay.memory.machine import read_budget
from forebay.memory.sharing import ModelNeeds, SharedMemory, SharedPlan
from forebay.models.hub import locate
from forebay.runtime.errors import UNEXPECTED, Code, EngineFailure, ForebayError, Overloaded
from forebay.runtime.threads import in_daemon_thread
from forebay.serving.listing import ListedModel
from forebay.serving.loader import ModelLoader
from forebay.serving.planning import gpu_share
from forebay.serving.service import ModelService
from forebay.serving.startup import Startup

log = logging.getLogger(__name__)
MAX_WAIT_SECONDS = 300
"""A request waits this long for its model. A load that has begun goes on without it."""
PATIENCE_SECONDS = 2
"""A load waits this long for other models to fall idle, before it holds back their new requests."""
DRAIN_SECONDS = 10
"""If a model that is held back still has requests after this long, the load tries another that would make the room."""
MAX_ROOM_SECONDS = 60
"""A load gives up if the requests of the models that it must unload have not ended by then."""
FIRST_RETRY_SECONDS = 5
MAX_RETRY_SECONDS = 300
"""A model that has failed is not tried again for a time, which doubles with each failure in a row."""
IDLE_SECONDS = 30
"""A model that has had no request for this long loses its borrowed KV pages to the next one that gets a request."""


class SharedModels:
    def __init__(
        self,
        models: list[ListedModel],
        plan: SharedPlan,
        server: Ledger,
        loader: ModelLoader,
        on_load: list[Callable[[ModelService], None]],
    ) -> None:
        self._on_load = on_load
        self._models = models
        self._plan = plan
        self._loader = loader
        self._memory = SharedMemory(plan.fixed["models"], server)
        self._resident_bytes = 0
        """The guaranteed parts of the models that stay loaded."""
        self._clock = asyncio.get_running_loop().time
        self._loading = asyncio.Lock()
        self._changed = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._failures: Counter[ListedModel] = Counter()
        self._refusals: dict[ListedModel, tuple[float, Code]] = {}
        """Until when each failed model's requests are refused, and with which code."""
        self._waiting_shares = {model: ModelShare(server["waiting"]) for model in models if model.spec.on_demand}
        self._shutdown_reason: str | None = None

    async def start(self, stack: ExitStack) -> None:
        """Load the models that stay loaded. All are measured first, so that none takes the room of a later one."""
        startups = {}
        needs = {}
        plans = {}
        for model in self._models:
            if not model.spec.on_demand:
                with naming_model(model.name):
                    startups[model] = self._start(model, stack)
                    needs[model.name] = await self._needs(model, startups[model])
                plans = self._plan.divide(needs)
        self._resident_bytes = sum(plan.budget for plan in plans.values())
        await self._memory.reserve(self._resident_bytes)
        for model, startup in startups.items():
            log.info("Loading %s.", model.name)
            startup.set_budget(plans[model.name].budget)
            with naming_model(model.name):
                service = await self._loader.finish(model.name, startup)
            self._memory.add(service.ledger, startup.server_bytes)
            self._serve(model, service)

    async def wait_until_ready(self, model: ListedModel, charge: Charge | None) -> None:
        """Load a model if it needs that. The caller must count itself as active before it next waits for anything."""
        if model.ready or not model.spec.on_demand:
            return
        self._check_loadable(model)
        if charge:
            self._hold_while_waiting(model, charge)
        model.waiting += 1
        try:
            async with asyncio.timeout(MAX_WAIT_SECONDS):
                while not model.ready:
                    self._check_loadable(model)
                    if model.state in ("unloaded", "failed"):
                        model.state = "loading"
                        model.error = None
                        self._spawn(self._load(model))
                    await self._changed.wait()
        except TimeoutError:
            late = f"The model {model.name!r} has not loaded within {MAX_WAIT_SECONDS} s. Retry shortly."
            raise ForebayError(late, code=Code.UNAVAILABLE) from None
        finally:
            model.waiting -= 1
            if not model.waiting:
                self._notify()

    def note_use(self, model: ListedModel) -> None:
        """Record that a request has begun or ended, and lend the spare memory to the models that are in use."""
        now = self._clock()
        model.last_used = now
        borrowers = {
            each.service.ledger
            for each in self._models
            if each.service and _borrows(each.service) and (each.active or now - each.last_used < IDLE_SECONDS)
        }
        if borrowers and borrowers != self._memory.borrowers:
            self._memory.borrowers = borrowers
            self._spawn(self._memory.rebalance())
        if not model.active:
            self._notify()

    async def unload_if_idle(self, model: ListedModel) -> None:
        if model.service and not model.users:
            await asyncio.shield(self._spawn(self._unload_in_turn(model)))  # A client that leaves must not stop it.

    def shut_down(self, reason: str) -> None:
        """Refuse the requests that wait for a load, and any that would."""
        self._shutdown_reason = reason
        self._notify()

    async def stop(self) -> None:
        self.shut_down(self._shutdown_reason or "The server has stopped.")
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _start(self, model: ListedModel, stack: ExitStack) -> Startup:
        return self._loader.new_startup(
            model.spec.source,
            model.spec.options,
            stack,
            guest=True,
            budget=self._memory.limit,
            default_gpu_memory=gpu_share(len(self._models)),
        )

    async def _needs(self, model: ListedModel, startup: Startup) -> ModelNeeds:
        given = model.spec.options.memory
        return await startup.needs(read_budget(given) if given else None)

    def _serve(self, model: ListedModel, service: ModelService) -> None:
        model.serve(service)
        service.engine.on_shutdown.append(partial(self._on_engine_end, model))

    def _on_engine_end(self, model: ListedModel, reason: str) -> None:
        if model.ready and not self._shutdown_reason:
            self._fail(model, reason)

    def _check_loadable(self, model: ListedModel) -> None:
        if self._shutdown_reason:
            raise EngineFailure(self._shutdown_reason)
        if model.state == "failed":
            retry_at, code = self._refusals[model]
            if self._clock() < retry_at:
                raise ForebayError(f"The model {model.name!r} is not available. {model.error}", code=code)

    def _hold_while_waiting(self, model: ListedModel, charge: Charge) -> None:
        """Take a request out of the `parsing` account, where it would hold up the requests of loaded models."""
        share = self._waiting_shares[model]
        if charge.size > share.free:
            raise Overloaded(f"Too many requests are waiting for the model {model.name!r} to load. Retry shortly.")
        charge.move_to(share)

    async def _load(self, model: ListedModel) -> None:
        options = model.spec.options
        try:
            # A download can take minutes, so it comes before the model's turn to load.
            await in_daemon_thread(partial(locate, model.spec.source, options.revision, mmproj=options.wanted_mmproj))
            if options.draft_model:
                await in_daemon_thread(partial(locate, options.draft_model, None))
            await self._unload_failed(model)
            async with self._loading:
                await self._load_in_turn(model)
        except _NotWanted:
            model.state = "unloaded"
        except Overloaded as error:
            model.fail(str(error))
            self._refusals[model] = self._clock() + PATIENCE_SECONDS, error.code
        except ForebayError as error:
            self._fail(model, str(error))
        except Exception:
            log.exception("Loading %s failed.", model.name)
            self._fail(model, UNEXPECTED)
        self._notify()
        await self._memory.rebalance()

    async def _unload_in_turn(self, model: ListedModel) -> None:
        async with self._loading:
            if model.ready and not model.users:
                await self._evict([model])
                self._resume(model)
                self._notify()
        await self._memory.rebalance()

    async def _unload_failed(self, model: ListedModel) -> None:
        """Drop the service of a model whose engine has ended for good, once its last requests have had their errors."""
        if not model.service:
            return
        while model.active:
            await self._changed.wait()
        async with self._loading:
            if model.service:  # Another load may have unloaded it meanwhile.
                await self._unload(model)

    async def _load_in_turn(self, model: ListedModel) -> None:
        if not model.waiting:
            raise _NotWanted
        reserved = 0
        server_bytes = 0

        async def reserve(startup: Startup) -> None:
            nonlocal reserved, server_bytes
            needs = await self._needs(model, startup)
            budget = self._plan.fit_on_demand(model.name, needs, self._resident_bytes).budget
            await self._make_room(model, budget)
            reserved = budget
            server_bytes = startup.server_bytes
            await self._memory.reserve(budget)
            startup.set_budget(budget)

        log.info("Loading %s.", model.name)
        try:
            service = await self._loader.load(model.name, partial(self._start, model), reserve)
        except BaseException:
            self._memory.release(reserved)
            raise
        self._memory.add(service.ledger, server_bytes)
        self._serve(model, service)
        self._failures[model] = 0
        self.note_use(model)
        for observer in self._on_load:
            observer(service)

    async def _make_room(self, model: ListedModel, size: int) -> None:
        """Unload other models until `size` is free. None is unloaded before all that must go are idle."""
        began = self._clock()
        held_back_at: dict[ListedModel, float] = {}
        try:
            while self._memory.free < size:
                slow = {other for other, since in held_back_at.items() if self._clock() - since >= DRAIN_SECONDS}
                victims = self._victims(size - self._memory.free, slow)
                busy = [victim for victim in victims if _in_use(victim)]
                waited = self._clock() - began
                if not model.waiting:
                    raise _NotWanted
                if not busy:
                    await self._evict(victims)
                elif waited >= MAX_ROOM_SECONDS:
                    names = " and ".join(repr(victim.name) for victim in busy)
                    raise Overloaded(f"Its memory is still in use by {names}. Retry shortly, or raise --memory.")
                else:
                    for victim in busy:
                        if waited >= PATIENCE_SECONDS and victim.ready:
                            victim.state = "unloading"
                            held_back_at[victim] = self._clock()
                    with suppress(TimeoutError):
                        async with asyncio.timeout(PATIENCE_SECONDS / 2):
                            await self._changed.wait()
        finally:
            for other in self._models:
                if other.state == "unloading":
                    self._resume(other)
            self._notify()

    def _victims(self, shortfall: int, slow: set[ListedModel]) -> list[ListedModel]:
        """Choose idle models, then those that are held back, then other busy ones, and last those that are `slow`.

        Within each group, the least recently used come first.
        """

        def order(model: ListedModel) -> tuple[bool, bool, bool, float]:
            busy = _in_use(model)
            return busy, busy and model in slow, model.ready, model.last_used

        loaded = [model for model in self._models if model.spec.on_demand and model.service]
        victims = sorted(loaded, key=order)
        for model in victims[::-1]:
            if sum(victim.reserved_bytes for victim in victims) - model.reserved_bytes >= shortfall:
                victims.remove(model)
        return victims

    async def _evict(self, victims: list[ListedModel]) -> None:
        for victim in victims:  # This comes first, or a request could take one model while another is being stopped.
            if victim.ready:
                victim.state = "unloading"
        for victim in victims:
            log.info("Unloading %s.", victim.name)
            await self._unload(victim)

    async def _unload(self, model: ListedModel) -> None:
        service = model.service
        assert service
        if not service.engine.shutdown_reason:
            await service.engine.flush()
        model.service = None
        await self._loader.unload(service)
        self._memory.remove(service.ledger)
        self._memory.release(service.plan.budget)
        del service
        await asyncio.sleep(0)  # The cancelled task that supervised the engine still refers to the tokenizer.
        heap.tidy()

    def _resume(self, model: ListedModel) -> None:
        """End a model's `unloading` state, whether or not it had to be unloaded in the end."""
        if not model.service:
            model.state = "unloaded"
        elif model.service.engine.shutdown_reason:
            self._fail(model, model.service.engine.shutdown_reason)
        else:
            model.state = "ready"

    def _fail(self, model: ListedModel, error: str) -> None:
        log.error("%s is not available. %s", model.name, error)
        model.fail(error)
        delay = min(FIRST_RETRY_SECONDS << self._failures[model], MAX_RETRY_SECONDS)
        self._failures[model] += 1
        self._refusals[model] = self._clock() + delay, Code.UNAVAILABLE

    def _notify(self) -> None:
        self._changed.set()
        self._changed.clear()

    def _spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work, context=contextvars.Context())  # It must not keep a request's span or client.
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


class _NotWanted(Exception):
    """Every request that waited for a load has left."""


def _in_use(model: ListedModel) -> bool:
    """The requests that wait for a ready model are about to take it."""
    return bool(model.users if model.ready else model.active)


def _borrows(service: ModelService) -> bool:
    """A pooling model's pages are mostly free again after each step, and a GPU's pool has a fixed size."""
    return not (service.limits.pooling or service.plan.gpu)
