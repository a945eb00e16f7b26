"""Prometheus metrics under vLLM's names, so that its dashboards and routers read them unchanged."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from forebay.engine.messages import Report
from forebay.memory.plan import MemoryPlan
from forebay.serving.generation import Choice, Event
from forebay.text.templates import compilations

SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2.5, 4, 6)]
TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]


class Metrics:
    def __init__(self, model: str, plan: MemoryPlan) -> None:
        registry = self.registry = CollectorRegistry()
        labels = {"model_name": model, "engine": "0"}

        def gauge(name: str, text: str, **more: object) -> Gauge:
            return Gauge(name, text, [*labels, *more], registry=registry).labels(**labels, **more)

        def counter(name: str, text: str) -> Counter:
            return Counter(f"vllm:{name}", text, labels, registry=registry).labels(**labels)

        def histogram(name: str, text: str) -> Histogram:
            buckets = SECONDS if name.endswith("_seconds") else TOKENS
            return Histogram(f"vllm:{name}", text, labels, registry=registry, buckets=buckets).labels(**labels)

        pool = {"block_size": plan.footprint.page_tokens, "num_gpu_blocks": plan.pages}
        gauge("vllm:cache_config_info", "The KV pool's shape.", **pool).set(1)
        gauge("forebay:chat_template_compilations", "Chat templates parsed so far.").set_function(compilations)
        self._pages, self._preemptions_seen = plan.pages, 0
        self._running = gauge("vllm:num_requests_running", "Sequences that hold KV pages.")
        self._waiting = gauge("vllm:num_requests_waiting", "Sequences waiting for their turn.")
        self._usage = gauge("vllm:kv_cache_usage_perc", "Share of KV pages held by running sequences, from 0 to 1.")
        self._preemptions = counter("num_preemptions", "Sequences that gave up their pages to resume later.")
        self._prompt = counter("prompt_tokens", "Prompt tokens taken in.")
        self._generated = counter("generation_tokens", "Tokens generated.")
        self._queries = counter("prefix_cache_queries", "Prompt tokens looked up in the prefix cache.")
        self._hits = counter("prefix_cache_hits", "Prompt tokens that did not have to be computed.")
        ended = Counter("vllm:request_success", "Sequences ended.", [*labels, "finished_reason"], registry=registry)
        self._ended = {reason: ended.labels(**labels, finished_reason=reason) for reason in ("stop", "length", "abort")}
        self._first_token = histogram("time_to_first_token_seconds", "From arrival to the first token.")
        self._gap = histogram("inter_token_latency_seconds", "Between two tokens of a sequence.")
        self._per_token = histogram("request_time_per_output_token_seconds", "A sequence's mean gap between tokens.")
        self._whole = histogram("e2e_request_latency_seconds", "From arrival to the last token.")
        self._queue = histogram("request_queue_time_seconds", "From arrival to admission.")
        self._prefill = histogram("request_prefill_time_seconds", "From admission to the first token.")
        self._decode = histogram("request_decode_time_seconds", "From the first token to the last.")
        self._inference = histogram("request_inference_time_seconds", "From admission to the last token.")
        self._prompt_sizes = histogram("request_prompt_tokens", "Tokens in a prompt.")
        self._output_sizes = histogram("request_generation_tokens", "Tokens in an answer.")

    def on_report(self, report: Report) -> None:
        self._running.set(report.running)
        self._waiting.set(report.waiting)
        self._usage.set(report.pages_held / self._pages)
        if report.preemptions > self._preemptions_seen:
            self._preemptions.inc(report.preemptions - self._preemptions_seen)
            self._preemptions_seen = report.preemptions

    def on_event(self, choice: Choice, event: Event, previous_at: float) -> None:
        self._generated.inc(len(event.tokens))
        if choice.generated > len(event.tokens):
            self._gap.observe(choice.last_at - previous_at)
        else:
            self._first_token.observe(choice.first_at - choice.arrived_at)
            self._prompt.inc(len(choice.request.prompt))
            self._queries.inc(len(choice.request.prompt))
            self._hits.inc(choice.cached)
        if event.finish:
            self._ended[event.finish].inc()
            self._whole.observe(choice.last_at - choice.arrived_at)
            self._queue.observe(choice.admitted_at - choice.arrived_at)
            self._prefill.observe(choice.first_at - choice.admitted_at)
            self._decode.observe(choice.last_at - choice.first_at)
            self._inference.observe(choice.last_at - choice.admitted_at)
            self._per_token.observe((choice.last_at - choice.first_at) / max(1, choice.generated - 1))
            self._prompt_sizes.observe(len(choice.request.prompt))
            self._output_sizes.observe(choice.generated)

    def on_abort(self, sequences: int) -> None:
        self._ended["abort"].inc(sequences)
