"""Several models in one budget: the plan that guarantees each its part, and the loan of the rest to their KV pools.

A model's guaranteed part is a budget of its own, with room for one full-length request. No other model can take it.
"""

import asyncio
from bisect import bisect_left
from contextlib import suppress
from dataclasses import dataclass, replace

from forebay.config.sizes import format_size
from forebay.memory.ledger import Ledger
from forebay.memory.limits import MIB, ImageSizes, MemoryLimits, RepositorySizes, choose_limits
from forebay.memory.plan import RUNTIME_SLACK, BasePlan, MemoryPlan, PlanInputs, plan_memory
from forebay.runtime.errors import EngineFailure, StartupError

MEASURING_BYTES = 192 * MIB
"""A new engine and its tokenizer take this much until the model's size is known, and room has been made for it."""
MIN_FOR_MODELS = 256 * MIB
SHORT_CONTEXT = 4096
"""A model's context is not shortened below this merely to leave room for models that are not loaded."""


@dataclass(frozen=True)
class ModelNeeds:
    """What a model's guaranteed part depends on. `length` and `budget` are set if the operator has chosen them."""

    inputs: PlanInputs
    context: int
    length: int | None
    budget: int | None = None

    def budget_for(self, max_length: int) -> int:
        """The guaranteed part, if the context is cut to `max_length` unless the operator has chosen it."""
        return self.budget or MemoryPlan(0, self.inputs, self.length or min(self.context, max_length)).min_budget(1)


@dataclass(frozen=True)
class SharedPlan(BasePlan):
    """The plan of a server with several models, or with one that loads on demand. They get all that the APIs leave."""

    runtime: int
    grpc: bool
    repository: RepositorySizes | None
    span_bytes: int
    on_demand: bool
    """Whether any of the models loads on first use."""
    images: bool = False
    """Whether any of the models takes images."""

    @property
    def limits(self) -> MemoryLimits:
        spare = self.budget - self.runtime
        limits = choose_limits(spare, 0, True, self.grpc, {}, self.repository, ImageSizes() if self.images else None)
        if not self.on_demand:
            return limits
        # Requests whose model is loading move from `parsing` to `waiting`, so the two have the same size.
        return replace(limits, accounts=limits.accounts | {"waiting": limits.accounts["parsing"]})

    @property
    def fixed(self) -> dict[str, int]:
        parts = {"runtime": self.runtime} | self._overhead(self.span_bytes)
        if self.on_demand:
            parts["measuring"] = MEASURING_BYTES
        left = self.budget - sum(parts.values()) - sum(self.limits.accounts.values())
        if self.repository:
            parts["repository"] = self.repository.memory or max(0, left // 2)
        return parts | {"models": left - parts.get("repository", 0)}

    def divide(self, needs: dict[str, ModelNeeds]) -> dict[str, MemoryPlan]:
        """Plan the models that stay loaded."""
        return _fit(needs, self.fixed["models"], leave_room=self.on_demand)

    def fit_on_demand(self, name: str, needs: ModelNeeds, taken: int) -> MemoryPlan:
        """Plan a model beside those that stay, which have `taken` their parts. Other models may have to be unloaded."""
        return _fit({name: needs}, self.fixed["models"] - taken, leave_room=True)[name]

    def __str__(self) -> str:
        notes = {
            "models": "each model's guaranteed part; the rest is lent to their KV pools",
            "measuring": "a model that has begun to load",
            "waiting": "requests whose model is loading",
        }
        return "\n".join([f"Memory: {format_size(self.budget)}", *self._rows(self.fixed | self.limits.accounts, notes)])


def plan_shared(
    budget: int,
    runtime: int,
    grpc: bool,
    repository: RepositorySizes | None,
    span_bytes: int,
    on_demand: bool,
    images: bool = False,
) -> SharedPlan:
    plan = SharedPlan(budget, runtime, grpc, repository, span_bytes, on_demand, images)
    left = plan.fixed["models"]
    if left < MIN_FOR_MODELS:
        remedy = "Raise --memory, or lower --repository-memory" if repository else "Raise --memory"
        raise StartupError(
            f"The server and its APIs take {format_size(budget - left)}, which leaves too little of "
            f"{format_size(budget)} for a model. {remedy}."
        )
    return plan


def _fit(needs: dict[str, ModelNeeds], room: int, leave_room: bool) -> dict[str, MemoryPlan]:
    """Cut the longest contexts to one length, at which all the models fit in `room`.

    With `leave_room`, contexts beyond `SHORT_CONTEXT` take at most half of what is left, so that other models can load.
    """

    def total(max_length: int) -> int:
        return sum(each.budget_for(max_length) for each in needs.values())

    if total(1) > room:
        raise StartupError(_shortfall(needs, room))
    if leave_room:
        room = min(room, (room + total(SHORT_CONTEXT)) // 2)
    length = max((each.context for each in needs.values()), default=1)
    if total(length) > room:
        length = bisect_left(range(1, length), True, key=lambda tried: total(tried) > room)
    plans = {}
    for name, each in needs.items():
        try:
            plans[name] = plan_memory(each.budget_for(length), each.inputs, each.context, each.length)
        except StartupError as error:
            raise StartupError(f"{name}: {error}") from None
    return plans


def _shortfall(needs: dict[str, ModelNeeds], room: int) -> str:
    sizes = {
        name: replace(each, inputs=replace(each.inputs, runtime=each.inputs.runtime + RUNTIME_SLACK)).budget_for(
            SHORT_CONTEXT
        )
        for name, each in needs.items()
    }
    figures = ", ".join(f"{name} needs {format_size(size)}" for name, size in sizes.items())
    remedy = f"Raise --memory by more than {format_size(sum(sizes.values()) - room)}"
    if len(needs) > 1:
        remedy += ", or let some of the models load on demand"
    if any(each.inputs.images for each in needs.values()):
        remedy += ", or serve only text with --language-model-only"
    return f"There is {format_size(room)} of memory for models, but {figures}. {remedy}."


class SharedMemory:
    """The models' part of the budget. What their guaranteed parts leave is lent, in equal shares, to the borrowers."""

    def __init__(self, limit: int, server: Ledger) -> None:
        self.limit = limit
        self.reserved = 0
        """The sum of the guaranteed parts."""
        self.borrowers: set[Ledger] = set()
        """Call `rebalance` after changing this."""
        self._server = server
        self._server_bytes: dict[Ledger, int] = {}
        """What each loaded model holds in the server process, such as its tokenizer. Its own plan counts that."""
        self._rebalancing = asyncio.Lock()

    @property
    def free(self) -> int:
        """The room for further guaranteed parts. It may be on loan."""
        return self.limit - self.reserved

    async def reserve(self, size: int) -> None:
        """Set a guaranteed part aside, and wait until no KV pool uses it. Even if this fails, call `release`."""
        self.reserved += size
        await self.rebalance()

    def release(self, size: int) -> None:
        self.reserved -= size

    def add(self, ledger: Ledger, server_bytes: int) -> None:
        self._server_bytes[ledger] = server_bytes
        ledger.measure_growth_with(lambda: self._growth_for(ledger))

    def remove(self, ledger: Ledger) -> None:
        """Forget a model whose engine has exited."""
        del self._server_bytes[ledger]
        self.borrowers.discard(ledger)

    async def rebalance(self) -> None:
        """Bring every loan to its share. None grows until those that were too large have been paid back."""
        async with self._rebalancing:
            shares = {ledger: self._share(ledger) for ledger in self._server_bytes}
            for ledger, share in shares.items():
                if share < ledger.borrowed:
                    with suppress(EngineFailure):  # An engine that has ended holds no pages.
                        await ledger.repay(share)
            for ledger, share in shares.items():
                share = min(share, self._share(ledger))  # A part may have been reserved meanwhile.
                if share > ledger.borrowed:
                    ledger.borrow(share)

    def _share(self, ledger: Ledger) -> int:
        return self.free // len(self.borrowers) if ledger in self.borrowers else 0

    def _growth_for(self, ledger: Ledger) -> int:
        """The server process's growth, less what other plans and accounts explain. It lowers this ledger's loan."""
        charged = sum(other.used for other in (self._server, *self._server_bytes) if other is not ledger)
        return self._server.growth - sum(self._server_bytes.values()) - charged
