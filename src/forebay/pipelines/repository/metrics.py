"""The repository's Prometheus metrics: each model's statistics under Triton's names, its own, and memory."""

from collections.abc import Callable, Iterator

from prometheus_client.core import GaugeMetricFamily, Metric

from forebay.pipelines.model import RepositoryModel
from forebay.pipelines.repository.manager import Repository
from forebay.pipelines.stats import FAILURE_REASONS, PHASES


def collect(repository: Repository) -> Iterator[Metric]:
    def per_model(name: str, text: str, value: Callable[[RepositoryModel], float], kind: str = "unknown") -> Metric:
        """Counters are of unknown type, since the library would add _total to their names and Triton's have none."""
        metric = Metric(name, text, kind)
        for model in repository:
            metric.add_sample(name, _labels(model), value(model))
        return metric

    def duration(name: str, statistic: str) -> Metric:
        return per_model(
            f"nv_inference_{name}_duration_us",
            "Summed over requests.",
            lambda model: model.stats.durations[statistic].ns // 1000,
        )

    yield per_model(
        "nv_inference_request_success", "Requests answered.", lambda model: model.stats.durations["success"].count
    )
    failures = Metric("nv_inference_request_failure", "Requests failed.", "unknown")
    for model in repository:
        for reason in (*FAILURE_REASONS.values(), "OTHER"):
            failures.add_sample(failures.name, _labels(model) | {"reason": reason}, model.stats.failures[reason])
    yield failures
    yield per_model("nv_inference_count", "Rows inferred.", lambda model: model.stats.inferences)
    yield per_model("nv_inference_exec_count", "Executions.", lambda model: model.stats.executions)
    yield duration("request", "success")
    yield from (duration(name, name) for name in ("queue", *PHASES))
    yield per_model("nv_inference_pending_request_count", "Requests waiting.", lambda model: len(model.queue), "gauge")
    yield per_model("forebay:requests_in_flight", "Requests being worked on.", lambda model: model.in_flight, "gauge")
    yield from _cache_metrics([model for model in repository if model.cache])
    memory = GaugeMetricFamily("forebay:repository_bytes", "What the repository's memory holds.", labels=["account"])
    memory.add_metric(["models"], repository.memory.models.used)
    memory.add_metric(["inputs"], repository.memory.inputs.used)
    memory.add_metric(["tensors"], repository.memory.tensors.used)
    memory.add_metric(["response_cache"], repository.memory.cached)
    memory.add_metric(["free"], repository.memory.free - repository.memory.cached)
    yield memory
    yield from repository.custom_metrics.collect()


def _cache_metrics(models: list[RepositoryModel]) -> Iterator[Metric]:
    for outcome, plural in ("hit", "hits"), ("miss", "misses"):
        count = Metric(f"nv_cache_num_{plural}_per_model", f"The response cache's {plural}.", "unknown")
        duration = Metric(f"nv_cache_{outcome}_duration_per_model", "Microseconds, summed over requests.", "unknown")
        for model in models:
            statistic = model.stats.durations[f"cache_{outcome}"]
            count.add_sample(count.name, _labels(model), statistic.count)
            duration.add_sample(duration.name, _labels(model), statistic.ns // 1000)
        yield count
        yield duration


def _labels(model: RepositoryModel) -> dict[str, str]:
    return {"model": model.name, "version": str(model.version)}
