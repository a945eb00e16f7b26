"""The memory plan, made at start-up for the worst case: every account is full, and the KV pool gets what is left."""

import math
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import msgspec

from forebay.config.sizes import format_size
from forebay.memory.disk_buffers import disk_cache_bytes
from forebay.memory.gpu import GpuPlan
from forebay.memory.kv_layout import KvLayout
from forebay.memory.limits import MIB, ImageSizes, MemoryLimits, RepositorySizes, choose_limits, largest
from forebay.runtime.errors import StartupError

MIN_REPOSITORY = 96 * MIB
PAGE_RECORD_BYTES = 400
"""The size of the engine's own record of a KV page, with its key."""
MATCHER_BYTES_PER_TOKEN = 128
"""A grammar's matcher usually grows by this much for a token. A sequence has a matcher only while it holds pages."""
RUNTIME_SLACK = 4 * MIB
"""The runtime is measured anew at each start, so a suggested budget allows for this much more of it."""


class Footprint(msgspec.Struct, frozen=True):
    """A model's cost in this machine's own memory, in bytes, and how its sequences use KV pages."""

    weights: int
    workspace: int
    starting: int
    """The peak while compiling or loading, weights included."""
    page: int
    layout: KvLayout
    gpu: GpuPlan | None = None
    """On a GPU, the weights and the pages are in this plan instead."""
    image_cache: int = 0
    """The engine's pixels and vision tower's outputs. The tower itself is in the weights and the workspace."""

    def after(self, draft: "Footprint") -> "Footprint":
        """The footprint together with a draft model, which is loaded first and keeps its own KV for every page."""
        return Footprint(
            weights=self.weights + draft.weights,
            workspace=self.workspace + draft.workspace,
            starting=max(draft.starting, draft.weights + draft.workspace + self.starting),
            page=self.page + draft.page,
            layout=self.layout,
            image_cache=self.image_cache,
        )


@dataclass(frozen=True)
class PlanInputs:
    """Everything that a plan depends on but the budget and the context's length."""

    footprint: Footprint
    runtime: int
    """The processes themselves: interpreters, libraries and the tokenizer."""
    grpc: bool = False
    adapters: Callable[[int], dict[str, int]] = lambda _: {}
    """The adapter cache's accounts, for a context of a given length."""
    http: bool = True
    repository: RepositorySizes | None = None
    disk_cache: bool = False
    span_bytes: int = 0
    """The OpenTelemetry spans that wait for export."""
    images: ImageSizes | None = None


@dataclass(frozen=True)
class BasePlan(ABC):
    budget: int

    @property
    @abstractmethod
    def limits(self) -> MemoryLimits: ...

    @property
    @abstractmethod
    def fixed(self) -> dict[str, int]:
        """The parts of the budget that are never lent to the KV pool."""

    @property
    def margin(self) -> int:
        return min(max(self.budget // 64, 16 * MIB), 256 * MIB)

    def _overhead(self, span_bytes: int) -> dict[str, int]:
        parts = {"grpc": self.limits.grpc, "spans": span_bytes, "margin": self.margin}
        return {name: size for name, size in parts.items() if size}

    def _rows(self, parts: dict[str, int], notes: dict[str, str]) -> list[str]:
        limits = self.limits
        notes = dict(notes)
        if "connections" in limits.accounts:
            notes["connections"] = f"{limits.connections:,} over HTTP"
            notes["bodies"] = f"each up to {format_size(limits.body)}"
        if limits.grpc:
            notes["grpc"] = f"{limits.grpc_connections:,} connections"
            notes["streams"] = f"{limits.streams:,} gRPC calls"
            notes["messages"] = f"each up to {format_size(limits.message)}"
            notes["replies"] = f"each up to {format_size(limits.reply)}"
        notes["repository"] = f"its models and their requests, each up to {format_size(limits.tensor_body)}"
        return [f"  {name:<12}{format_size(parts[name]):>11}  {notes.get(name, '')}".rstrip() for name in parts]


@dataclass(frozen=True)
class RepositoryPlan(BasePlan):
    """The plan of a server with no language model of its own. The repository gets all that the APIs leave."""

    runtime: int
    grpc: bool
    sizes: RepositorySizes
    span_bytes: int = 0

    @property
    def limits(self) -> MemoryLimits:
        spare = self.budget - self.runtime
        return choose_limits(spare, 0, True, self.grpc, {}, replace(self.sizes, memory=spare))

    @property
    def fixed(self) -> dict[str, int]:
        parts = {"runtime": self.runtime} | self._overhead(self.span_bytes)
        return parts | {"repository": self.budget - sum(parts.values()) - sum(self.limits.accounts.values())}

    def __str__(self) -> str:
        return "\n".join([f"Memory: {format_size(self.budget)}", *self._rows(self.fixed | self.limits.accounts, {})])


@dataclass(frozen=True)
class MemoryPlan(BasePlan):
    inputs: PlanInputs
    max_model_len: int

    @property
    def limits(self) -> MemoryLimits:
        inputs = self.inputs
        adapters = inputs.adapters(self.max_model_len)
        spare = self._spare - sum(adapters.values())
        return choose_limits(
            spare, self.max_model_len, inputs.http, inputs.grpc, adapters, inputs.repository, inputs.images
        )

    @property
    def fixed(self) -> dict[str, int]:
        footprint = self.inputs.footprint
        parts = {"runtime": self.inputs.runtime, "weights": footprint.weights, "workspace": footprint.workspace}
        if footprint.image_cache:
            parts["image cache"] = footprint.image_cache
        if self.inputs.disk_cache:
            parts["disk"] = disk_cache_bytes(self.layout, self.gpu.page if self.gpu else footprint.page)
        parts |= self._overhead(self.inputs.span_bytes)
        if self.inputs.repository:
            parts["repository"] = self.inputs.repository.memory or max(0, self._spare // 2)
        return parts

    @property
    def layout(self) -> KvLayout:
        return self.inputs.footprint.layout

    @cached_property
    def page_bytes(self) -> int:
        """A page also pays for grammars' matchers. Those of a full-length request have the fewest pages to a token."""
        tokens = self.layout.page_tokens * self.layout.pages_for(self.max_model_len)
        matchers = math.ceil(MATCHER_BYTES_PER_TOKEN * tokens / self.layout.decoding_pages(self.max_model_len))
        return self.inputs.footprint.page + PAGE_RECORD_BYTES + matchers

    @property
    def gpu(self) -> GpuPlan | None:
        return self.inputs.footprint.gpu

    @cached_property
    def pages(self) -> int:
        """The pages that the KV pool is guaranteed, before any loan."""
        pages = (self.budget - sum(self.fixed.values()) - sum(self.limits.accounts.values())) // self.page_bytes
        return min(pages, self.gpu.pages) if self.gpu else pages

    def pages_with(self, loan: int) -> int:
        return self.pages if self.gpu else self.pages + loan // self.page_bytes

    @cached_property
    def request_pages(self) -> int:
        """The most pages that one full-length request holds at once."""
        return self.layout.peak_pages(self.max_model_len)

    def blocks(self, pages: int) -> int:
        """That many pages in the unit that users see: `page_tokens` tokens of a full-length request, in all groups."""
        return pages * self.layout.pages_for(self.max_model_len) // self.request_pages

    @property
    def starts(self) -> bool:
        return self.inputs.runtime + self.inputs.footprint.starting + self.margin <= self.budget

    @property
    def fits(self) -> bool:
        return self.starts and self.pages >= self.request_pages

    @property
    def _spare(self) -> int:
        footprint = self.inputs.footprint
        return self.budget - self.inputs.runtime - footprint.weights - footprint.workspace - footprint.image_cache

    def min_budget(self, requests: int) -> int:
        """The smallest budget in which that many full-length requests would fit at once, or all of a GPU's pages."""
        pages = self.gpu.pages if self.gpu else requests * self.request_pages

        def enough(mib: int) -> bool:
            plan = replace(self, budget=mib * MIB)
            return plan.starts and plan.pages >= pages

        return MIB * bisect_left(range(1 << 30), True, key=enough)

    def __str__(self) -> str:
        limits = self.limits
        pages = self.pages
        gpu = self.gpu
        notes = dict.fromkeys(("KV floor", "KV"), f"{self.blocks(pages) * self.layout.page_tokens:,} tokens")
        notes["disk"] = "the buffers of --kv-cache-dir"
        if self.inputs.footprint.image_cache:
            notes["image cache"] = "the vision tower's inputs and outputs"
            notes |= dict.fromkeys(("weights", "workspace"), "with the vision tower")
        notes["tokenizing"] = f"each text up to {format_size(limits.text)}"
        if self.inputs.images:
            notes["images"] = f"each request's files up to {format_size(largest(limits.accounts['images']))}"
            pixels = self.inputs.images.max_jpeg_pixels(limits.accounts["decoding"])
            notes["decoding"] = f"a JPEG of up to about {pixels // 10**6 or pixels / 10**6} megapixels"
        if gpu:
            lines = [
                *self._rows(self.fixed | {"KV records": pages * self.page_bytes} | limits.accounts, notes),
                f"GPU memory: {format_size(gpu.budget)} of the {gpu.name}",
                *self._rows(gpu.fixed | {"KV": pages * gpu.page}, notes),
            ]
        else:
            lines = [
                *self._rows(self.fixed | {"KV floor": pages * self.page_bytes}, notes),
                "Lent to the KV pool while unused:",
                *self._rows(limits.accounts, notes),
            ]
        fitting = f"Full-length requests that fit at once: {pages // self.request_pages:,}."
        if self.layout.state_pages:
            state = format_size(self.layout.state_pages * (gpu.page if gpu else self.page_bytes))
            lines.append(f"Recurrent state: {state} of the KV pool for each running sequence, and for each snapshot.")
        if self.layout.encoder_passes:
            lines.append("The context covers the encoder's input and the output together. The KV pool holds both.")
        return "\n".join(
            [f"Memory: {format_size(self.budget)}", *lines, f"Context: {self.max_model_len} tokens. {fitting}"]
        )


def plan_memory(budget: int, inputs: PlanInputs, context: int, requested_length: int | None) -> MemoryPlan:
    """Plan for the requested length, or else for the longest that fits, up to the model's `context`."""
    if requested_length and requested_length > context:
        raise StartupError(f"--max-model-len is {requested_length}, but the model has {context} positions. Lower it.")
    gpu = inputs.footprint.gpu
    if gpu:
        gpu.check(requested_length or 1)
        context = min(context, gpu.tokens)
    wanted = MemoryPlan(budget, inputs, requested_length or context)
    longest = _longest_fitting(budget, inputs, wanted.max_model_len)
    if longest < (requested_length or 1):
        raise StartupError(_shortfall(wanted, longest))
    return replace(wanted, max_model_len=longest)


def plan_repository(
    budget: int, runtime: int, grpc: bool, sizes: RepositorySizes, span_bytes: int = 0
) -> RepositoryPlan:
    def fits(mib: int) -> bool:
        return replace(plan, budget=mib * MIB, runtime=runtime + RUNTIME_SLACK).fixed["repository"] >= MIN_REPOSITORY

    plan = RepositoryPlan(budget, runtime, grpc, sizes, span_bytes)
    left = plan.fixed["repository"]
    if left < MIN_REPOSITORY:
        remedy = f"Set --memory {bisect_left(range(1 << 30), True, key=fits)}MiB or more"
        raise StartupError(
            f"The server and its APIs take {format_size(budget - left)}, which leaves too little of "
            f"{format_size(budget)} for a model. {remedy}."
        )
    return plan


def _longest_fitting(budget: int, inputs: PlanInputs, limit: int) -> int:
    """The longest context up to `limit` that fits in the budget, or 0."""
    return bisect_left(range(1, limit + 1), True, key=lambda length: not MemoryPlan(budget, inputs, length).fits)


def _shortfall(plan: MemoryPlan, longest: int) -> str:
    """The error message for a plan that does not fit, with the flags that would make it fit."""
    inputs = replace(plan.inputs, runtime=plan.inputs.runtime + RUNTIME_SLACK)
    length = plan.max_model_len
    enough = MemoryPlan(plan.budget, inputs, length).min_budget(1) // MIB
    adapters = sum(inputs.adapters(length).values())
    needs = plan.fixed | {"requests": sum(plan.limits.accounts.values()) - adapters, "adapters": adapters}
    needs |= plan.layout.request_bytes(length, plan.page_bytes)
    figures = ", ".join(f"{name} {format_size(size)}" for name, size in needs.items() if size)
    if not plan.starts:
        figures += f"; compiling and loading peak at {format_size(plan.inputs.runtime + inputs.footprint.starting)}"
    remedies = [f"Set --memory {enough}MiB or more"]
    if longest:
        remedies.append(f"set --max-model-len {_longest_fitting(plan.budget, inputs, longest) or longest}")
    if adapters and plan.starts:
        remedies.append("lower --prompt-cache-size-mb")
    if inputs.images:
        remedies.append("serve only text with --language-model-only")
    if inputs.repository and plan.starts:
        remedies.append("lower --repository-memory")
    return f"The model does not fit in {format_size(plan.budget)}: {figures}. {', or '.join(remedies)}."
