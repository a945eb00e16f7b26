"""Prometheus metrics under vLLM's names, so that its dashboards and routers read them unchanged."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric
from prometheus_client.core import GaugeMetricFamily

from forebay.engine.messages import DiskCacheStats, EngineReport
from forebay.inputs.chat.sandbox import compilations
from forebay.memory.ledger import Ledger
from forebay.memory.plan import BasePlan, MemoryPlan
from forebay.serving.output import SequenceOutput
from forebay.serving.resources.soft_prompts import SoftPrompts

SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2.5, 4, 6)]
TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]
GaugeByAccount = Callable[[str], Gauge]


def merged(metrics: Iterable[Metric]) -> Iterator[Metric]:
    """Gather all samples of one name into one family."""
    families: dict[str, Metric] = {}
    for metric in metrics:
        if metric.name in families:
            families[metric.name].samples += metric.samples
        else:
            families[metric.name] = metric
    return iter(families.values())


def watch_memory(
    registry: CollectorRegistry, model: str, plan: BasePlan, ledger: Ledger
) -> tuple[GaugeByAccount, GaugeByAccount]:
    """Register the memory's gauges, and return those of the planned and the used bytes."""
    labels = {"model_name": model, "engine": "0"}

    def whole(name: str, text: str) -> Gauge:
        return Gauge(f"forebay:memory_{name}", text, labels, registry=registry).labels(**labels)

    def by_account(name: str, text: str) -> GaugeByAccount:
        family = Gauge(f"forebay:memory_{name}", text, [*labels, "account"], registry=registry)
        return lambda account: family.labels(**labels, account=account)

    planned = by_account("planned_bytes", "The worst case of each account. For the KV pool, its floor.")
    used = by_account("used_bytes", "What is charged to each account.")
    waiting = by_account("waiting", "Charges that wait for room in each account.")
    for name, size in plan.fixed.items():
        planned(name).set(size)
    for name, account in ledger.accounts.items():
        planned(name).set(account.limit)
        used(name).set_function(partial(getattr, account, "used"))
        waiting(name).set_function(partial(getattr, account, "waiting"))
    whole("budget_bytes", "The whole budget.").set(plan.budget)
    whole("lent_bytes", "What the KV pool may use above its floor.").set_function(lambda: ledger.loan)
    whole("growth_bytes", "The server process's measured growth.").set_function(lambda: ledger.growth)
    return planned, used


@dataclass(eq=False)
class _LoraCollector:
    """Reports which adapters are in use, so that a router can send a request where its adapter is loaded."""

    model: str
    max_loras: int
    unfinished: Callable[[], list[SequenceOutput]]

    def collect(self) -> Iterator[Metric]:
        running: set[str] = set()
        waiting: set[str] = set()
        for output in self.unfinished():
            if output.sampling.lora:
                (running if output.tokens else waiting).add(output.sampling.lora)
        labels = ["model_name", "engine", "max_lora", "running_lora_adapters", "waiting_lora_adapters"]
        family = GaugeMetricFamily("vllm:lora_requests_info", "The adapters of unfinished requests.", labels=labels)
        values = [self.model, "0", str(self.max_loras), ",".join(sorted(running)), ",".join(sorted(waiting))]
        family.add_metric(values, time.time())
        yield family


class _DiskCacheMetrics:
    def __init__(self, gauge: Callable[[str, str], Gauge], counter: Callable[[str, str, str], Counter]) -> None:
        self._stored = gauge("forebay:disk_cache_stored_bytes", "The pages in --kv-cache-dir, from all processes.")
        self._writing = gauge("forebay:disk_cache_writing", "1 while some pages have yet to reach the disk.")
        self._restored = counter("disk_cache_restored_tokens", "Tokens skipped by reading the disk.", "forebay")
        self._read = counter("disk_cache_read_bytes", "Pages read from the disk.", "forebay")
        self._written = counter("disk_cache_written_bytes", "Pages written to the disk.", "forebay")
        self._failures = counter("disk_cache_failures", "Reads and writes that failed or were too slow.", "forebay")

    def add(self, stats: DiskCacheStats) -> None:
        self._stored.set(stats.stored_bytes)
        self._writing.set(stats.writing)
        self._restored.inc(stats.restored_tokens)
        self._read.inc(stats.read_bytes)
        self._written.inc(stats.written_bytes)
        self._failures.inc(stats.failures)


class Metrics:
    """One model's metrics. `outside_engine` counts the sequences that wait in the server process."""

    def __init__(
        self,
        model: str,
        plan: MemoryPlan,
        ledger: Ledger,
        soft_prompts: SoftPrompts | None,
        outside_engine: Callable[[], int],
    ) -> None:
        registry = CollectorRegistry()
        labels = {"model_name": model, "engine": "0"}
        self.registry = registry
        self._model = model
        self._report = EngineReport()
        self._outside_engine = outside_engine

        def gauge(name: str, text: str, **more: object) -> Gauge:
            return Gauge(name, text, [*labels, *more], registry=registry).labels(**labels, **more)

        def counter(name: str, text: str, namespace: str = "vllm") -> Counter:
            return Counter(f"{namespace}:{name}", text, labels, registry=registry).labels(**labels)

        def histogram(name: str, text: str) -> Histogram:
            buckets = SECONDS if name.endswith("_seconds") else TOKENS
            return Histogram(f"vllm:{name}", text, labels, registry=registry, buckets=buckets).labels(**labels)

        pool = {"block_size": plan.layout.page_tokens, "num_gpu_blocks": plan.blocks(plan.pages)}
        gauge("vllm:cache_config_info", "The KV pool's shape.", **pool).set(1)
        gauge("forebay:chat_template_compilations", "Chat templates parsed so far.").set_function(compilations)
        gauge("vllm:num_requests_running", "Sequences that hold KV pages.").set_function(self.running)
        gauge("vllm:num_requests_waiting", "Sequences waiting for their turn.").set_function(self.waiting)
        usage = gauge("vllm:kv_cache_usage_perc", "Share of KV pages held by running sequences, from 0 to 1.")
        usage.set_function(lambda: self._report.pages_held / plan.pages_with(ledger.loan))

        planned, used = watch_memory(registry, model, plan, ledger)
        planned("kv").set(plan.pages * plan.page_bytes)
        used("kv").set_function(lambda: self._report.pages_touched * plan.page_bytes)
        gpu = plan.gpu
        if gpu:
            for name, size in (gpu.fixed | {"kv": plan.pages * gpu.page}).items():
                planned(f"gpu_{name}").set(size)
            used("gpu_kv").set_function(lambda: self._report.pages_touched * gpu.page)
            gauge("forebay:memory_gpu_budget_bytes", "The GPU's whole budget.").set(gpu.budget)
        if soft_prompts:
            pinned = gauge("forebay:soft_prompt_pinned_bytes", "Soft prompts in use.")
            pinned.set_function(lambda: soft_prompts.cache.pinned_bytes)
            loads = counter("soft_prompt_loads", "Soft prompts read.", "forebay")
            soft_prompts.observers.append(lambda seconds: loads.inc(0 if seconds is None else 1))

        self._disk_cache = _DiskCacheMetrics(gauge, counter) if plan.inputs.disk_cache else None
        self.restarts = counter("engine_restarts", "Engines that replaced another.", "forebay")
        self._tower_runs = counter("vision_tower_runs", "Views of images that the vision tower has encoded.", "forebay")
        self._preemptions = counter("num_preemptions", "Sequences that gave up their pages to resume later.")
        self._prompt = counter("prompt_tokens", "Prompt tokens taken in, once for all of a prompt's choices.")
        self._prompt_counted: WeakKeyDictionary[SequenceOutput, int] = WeakKeyDictionary()
        self._generated = counter("generation_tokens", "Tokens generated.")
        self._queries = counter("prefix_cache_queries", "Prompt tokens looked up in the prefix cache.")
        self._hits = counter("prefix_cache_hits", "Prompt tokens that did not have to be computed.")
        self._drafts = counter("spec_decode_num_drafts", "Steps of a sequence in which draft tokens were checked.")
        self._drafted = counter("spec_decode_num_draft_tokens", "Draft tokens checked.")
        self._accepted = counter("spec_decode_num_accepted_tokens", "Draft tokens accepted.")
        success = Counter("vllm:request_success", "Sequences ended.", [*labels, "finished_reason"], registry=registry)
        self._finished = {why: success.labels(**labels, finished_reason=why) for why in ("stop", "length", "abort")}
        self._first_token = histogram("time_to_first_token_seconds", "From arrival to the first token.")
        self._gap = histogram("inter_token_latency_seconds", "Between two tokens of a sequence.")
        self._per_token = histogram("request_time_per_output_token_seconds", "A sequence's mean gap between tokens.")
        self._latency = histogram("e2e_request_latency_seconds", "From arrival to the last token.")
        self._queue = histogram("request_queue_time_seconds", "From arrival to admission.")
        self._prefill = histogram("request_prefill_time_seconds", "From admission to the first token.")
        self._decode = histogram("request_decode_time_seconds", "From the first token to the last.")
        self._inference = histogram("request_inference_time_seconds", "From admission to the last token.")
        self._prompt_sizes = histogram("request_prompt_tokens", "Tokens in a prompt.")
        self._output_sizes = histogram("request_generation_tokens", "Tokens in an answer.")

    def watch_loras(self, max_loras: int, unfinished: Callable[[], list[SequenceOutput]]) -> None:
        self.registry.register(_LoraCollector(self._model, max_loras, unfinished))

    def running(self) -> int:
        return self._report.running

    def waiting(self) -> int:
        return self._report.waiting + self._outside_engine()

    def on_report(self, report: EngineReport) -> None:
        if report.preemptions > self._report.preemptions:
            self._preemptions.inc(report.preemptions - self._report.preemptions)
        self._report = report
        if report.tower_runs:
            self._tower_runs.inc(report.tower_runs)
        if self._disk_cache and report.disk_cache:
            self._disk_cache.add(report.disk_cache)
        for update in report.updates:
            if update.drafted:
                self._drafts.inc()
                self._drafted.inc(update.drafted)
                self._accepted.inc(max(0, len(update.tokens) - 1))

    def on_prefill(self, output: SequenceOutput, tokens: int) -> None:
        """Count the prompt's first `tokens`, which are computed or cached. Doing so early keeps the rate smooth."""
        counted = self._prompt_counted.get(output, 0)
        if output.index % output.sampling.n == 0 and tokens > counted:
            self._prompt.inc(tokens - counted)
            self._prompt_counted[output] = tokens

    def on_tokens(self, output: SequenceOutput, previous_count: int, previous_time: float) -> None:
        gained = len(output.tokens) - previous_count
        self._generated.inc(gained)
        if previous_count:
            for _ in range(gained):  # Under speculation one step gives several tokens, which share its time.
                self._gap.observe((output.last_token_at - previous_time) / gained)
        else:
            for _ in range(gained - 1):
                self._gap.observe(0)
            self._first_token.observe(output.first_token_at - output.arrived_at)
            self.on_prefill(output, len(output.prompt))
            self._queries.inc(len(output.prompt))
            self._hits.inc(output.cached_tokens)
        if output.finish:
            decode_seconds = output.last_token_at - output.first_token_at
            self._finished[output.finish].inc()
            self._latency.observe(output.last_token_at - output.arrived_at)
            self._queue.observe(output.admitted_at - output.arrived_at)
            self._prefill.observe(output.first_token_at - output.admitted_at)
            self._decode.observe(decode_seconds)
            self._inference.observe(output.last_token_at - output.admitted_at)
            self._per_token.observe(decode_seconds / max(1, len(output.tokens) - 1))
            self._prompt_sizes.observe(len(output.prompt))
            self._output_sizes.observe(len(output.tokens))

    def on_abort(self, sequences: int) -> None:
        self._finished["abort"].inc(sequences)
