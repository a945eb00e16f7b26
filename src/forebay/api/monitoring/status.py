"""The server at one moment, read from its metrics. Counts only grow, and the page takes their differences."""

import time
from collections import defaultdict
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct
from prometheus_client import Metric

from forebay.api import VERSION
from forebay.api.transport.refusals import REFUSALS
from forebay.serving.listing import ListedModel, State
from forebay.serving.registry import GENERATIVE_TASKS, ModelRegistry
from forebay.serving.service import ModelService

ROOM_FOR_MODELS = "repository", "models", "measuring"


class AccountStatus(Struct):
    name: str
    used: int
    limit: int
    waiting: int


class Memory(Struct):
    """One budget, in bytes. What its parts leave is free."""

    name: str
    budget: int
    parts: dict[str, int]


class Listed(Struct):
    """A model that requests can name, whether or not it is loaded. It is `down` while its engine is being replaced."""

    name: str
    aliases: tuple[str, ...]
    adapters: list[str]
    task: str | None
    takes_images: bool
    state: State | Literal["down"]
    error: str | None
    used_bytes: int


class Language(Struct):
    """A loaded model's counts. A histogram is pairs of a bound in seconds (none in the last) and the count up to it."""

    name: str
    task: str
    running: int
    waiting: int
    kv_usage: float
    prompt_tokens: int
    queried_tokens: int
    cached_tokens: int
    generated_tokens: int
    first_token: list[tuple[float | None, int]]
    between_tokens: list[tuple[float | None, int]]


class StepStatus(Struct):
    """`sources` are the steps that feed it, by place. -1 is the request, and the step with no model the response."""

    model: str | None
    version: int | None
    sources: list[int]
    held: int


class Served(Struct):
    """One version of a model in the repository. Only an ensemble has `steps`, and `admits` so many at once."""

    name: str
    version: int
    kind: str
    running: int
    waiting: int
    answered: int
    failed: int
    rows: int
    executions: int
    seconds: float
    queue_seconds: float
    admits: int | None
    steps: list[StepStatus]


class RepositoryStatus(Struct):
    """A repository: its models, why any others are not served, and the bytes that it holds."""

    models: list[Served]
    unavailable: dict[str, str]
    model_bytes: int
    tensor_bytes: int


class Status(Struct):
    """For the page. Its shape may change in any release; monitoring should read /metrics."""

    version: str
    clock: float
    has_metrics: bool
    """Whether this port serves /metrics. The main port of `tritonserver` does not."""
    stopping: bool
    fault: str | None
    refused: int
    models: list[Listed]
    memory: list[Memory]
    accounts: list[AccountStatus]
    languages: list[Language]
    repository: RepositoryStatus | None


def read_status(registry: ModelRegistry, repository: RepositoryStatus | None, has_metrics: bool) -> Status:
    accounts = registry.ledger.accounts
    samples = {service: _Samples(service.metrics.registry.collect()) for service in registry.services}
    return Status(
        version=VERSION,
        clock=time.monotonic(),
        has_metrics=has_metrics,
        stopping=registry.stopping,
        fault=registry.fault(),
        refused=_Samples(REFUSALS.collect()).count("forebay:requests_refused_total"),
        models=[_listed(model) for model in registry.models],
        memory=_memory(registry, samples, repository),
        accounts=[AccountStatus(name, each.used, each.limit, each.waiting) for name, each in accounts.items()],
        languages=[_language(service, own_samples) for service, own_samples in samples.items()],
        repository=repository,
    )


class _Samples:
    """One model's samples, by name and then by bucket."""

    def __init__(self, families: Iterable[Metric]) -> None:
        self._values: defaultdict[str, dict[str, float]] = defaultdict(dict)
        for family in families:
            for sample in family.samples:
                key = sample.labels.get("le", "")
                self._values[sample.name][key] = sample.value

    def value(self, name: str) -> float:
        return self._values[name][""]

    def count(self, name: str) -> int:
        return int(self.value(name))

    def histogram(self, name: str) -> list[tuple[float | None, int]]:
        return [(None if le == "+Inf" else float(le), int(n)) for le, n in self._values[f"{name}_bucket"].items()]


def _language(service: ModelService, samples: _Samples) -> Language:
    return Language(
        name=service.name,
        task=service.task,
        running=samples.count("vllm:num_requests_running"),
        waiting=samples.count("vllm:num_requests_waiting"),
        kv_usage=samples.value("vllm:kv_cache_usage_perc"),
        prompt_tokens=samples.count("vllm:prompt_tokens_total"),
        queried_tokens=samples.count("vllm:prefix_cache_queries_total"),
        cached_tokens=samples.count("vllm:prefix_cache_hits_total"),
        generated_tokens=samples.count("vllm:generation_tokens_total"),
        first_token=samples.histogram("vllm:time_to_first_token_seconds"),
        between_tokens=samples.histogram("vllm:inter_token_latency_seconds"),
    )


def _listed(model: ListedModel) -> Listed:
    fault = model.service.engine.fault() if model.service and model.state == "ready" else None
    # Only a load shows whether a model has a chat template.
    is_guess = model.task in GENERATIVE_TASKS and model.max_model_len is None
    return Listed(
        name=model.name,
        aliases=model.spec.aliases,
        adapters=model.adapters,
        task=None if is_guess else model.task,
        takes_images=model.takes_images,
        state="down" if fault else model.state,
        error=fault or model.error,
        used_bytes=model.used_bytes,
    )


def _memory(
    registry: ModelRegistry, samples: dict[ModelService, _Samples], repository: RepositoryStatus | None
) -> list[Memory]:
    """Return each GPU budget, and then the server's. Room that is set aside for models counts as far as it is used."""
    parts = {name: size for name, size in registry.plan.fixed.items() if name not in ROOM_FOR_MODELS}
    parts["requests"] = sum(account.used for account in registry.ledger.accounts.values())
    if repository:
        parts |= {"models": repository.model_bytes, "tensors": repository.tensor_bytes}
    if registry.default:
        parts |= _kv_parts(registry.default, samples[registry.default], registry.default.plan.page_bytes)
    elif registry.listed:
        parts["loaded"] = sum(model.used_bytes for model in registry.listed)
    on_gpus = [
        Memory(f"GPU memory of {service.name}", gpu.budget, gpu.fixed | _kv_parts(service, own_samples, gpu.page))
        for service, own_samples in samples.items()
        if (gpu := service.plan.gpu)
    ]
    return [*on_gpus, Memory("Memory", registry.plan.budget, parts)]


def _kv_parts(service: ModelService, samples: _Samples, page_bytes: int) -> dict[str, int]:
    pages = service.engine.pages_touched
    pool = service.plan.pages_with(service.ledger.loan)
    held = min(pages, round(samples.value("vllm:kv_cache_usage_perc") * pool))
    return {"kv": held * page_bytes, "cache": (pages - held) * page_bytes}
