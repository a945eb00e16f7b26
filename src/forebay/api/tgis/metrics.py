"""Metrics under TGIS's names, so that its dashboards read them unchanged."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric

from forebay.engine.messages import EngineReport
from forebay.runtime.errors import Code, ForebayError
from forebay.serving.metrics import SECONDS, TOKENS
from forebay.serving.output import SequenceOutput
from forebay.serving.service import ModelService

FAILURE_LABELS = {
    Code.INVALID_ARGUMENT: "validation",
    Code.CONTEXT_LENGTH_EXCEEDED: "validation",
    Code.TOO_LARGE: "conc_limit",
    Code.OVERLOADED: "conc_limit",
    Code.ENGINE_FAILURE: "generate",
}


class TgisMetrics:
    """The `tgi_request_*` metrics count TGIS's calls alone, and the others count the whole engine."""

    def __init__(self, service: ModelService, labelled: bool) -> None:
        """TGIS's metrics name no model, so they have a `model_name` only if `labelled`, when there are several."""
        self._labels = {"model_name": service.name} if labelled else {}
        registry = CollectorRegistry()
        self._registry = registry

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"tgi_{name}", text, labels, registry=registry)

        def histogram(name: str, text: str, *labels: str) -> Histogram:
            buckets = SECONDS if name.endswith("_duration") else TOKENS
            return Histogram(f"tgi_{name}", text, labels, registry=registry, buckets=buckets)

        self._requests = counter("request_count", "Generation calls.", "kind")
        self._inputs = counter("request_input_count", "Inputs in generation calls.")
        self._failures = counter("request_failure", "Generation calls that failed.", "err")
        self._input_length = histogram("request_input_length", "Tokens in an input.")
        self._successes = counter("request_success", "Inputs answered.", "stop_reason", "kind")
        self._duration = histogram("request_duration", "Seconds from arrival to the last token.")
        self._queue = histogram("request_queue_duration", "Seconds from the queue to admission.")
        self._inference = histogram("request_inference_duration", "Seconds from admission to the last token.")
        self._per_token = histogram("request_mean_time_per_token_duration", "Those seconds over the tokens made.")
        self._generated = histogram("request_generated_tokens", "Tokens in an answer.")
        self._steps = counter("batch_inference_count", "Steps. One with any prompt in it is a prefill.", "method")
        self._succeeded_steps = counter("batch_inference_success", "Steps whose logits were all finite.", "method")
        self._failed_steps = counter("batch_inference_failure", "Steps that failed a sequence.", "method")
        self._step_seconds = histogram("batch_inference_duration", "Seconds in a step.", "method")
        self._step_size = histogram("batch_inference_batch_size", "Sequences in a step.", "method")
        self._failed_loads = counter("prompt_load_failure", "Soft prompts that could not be used.")
        self._load_seconds = histogram("prompt_load_duration", "Seconds to load a soft prompt.")
        Gauge("tgi_queue_size", "Sequences waiting.", registry=registry).set_function(service.metrics.waiting)
        Gauge("tgi_batch_current_size", "Sequences running.", registry=registry).set_function(service.metrics.running)
        for method in ("prefill", "next_token"):
            self._failed_steps.labels(method)
        service.metrics.registry.register(self)
        service.engine.on_report.append(self._on_report)
        if service.soft_prompts:
            service.soft_prompts.observers.append(self._on_load)

    def collect(self) -> Iterator[Metric]:
        """TGIS gives each counter both with `_total` and without."""
        for family in self._registry.collect():
            family.samples = [sample._replace(labels=sample.labels | self._labels) for sample in family.samples]
            yield family
            if family.type == "counter":
                bare = Metric(family.name, family.documentation, "unknown")
                totals = (sample for sample in family.samples if sample.name.endswith("_total"))
                bare.samples = [sample._replace(name=family.name) for sample in totals]
                yield bare

    def on_request(self, kind: str, inputs: int) -> None:
        self._requests.labels(kind).inc()
        self._inputs.inc(inputs)

    def on_input(self, tokens: int) -> None:
        self._input_length.observe(tokens)

    def on_failure(self, error: ForebayError) -> None:
        self._failures.labels(FAILURE_LABELS.get(error.code, "unknown")).inc()

    def on_answer(self, output: SequenceOutput, reason: str, kind: str, seconds: float) -> None:
        self._successes.labels(reason, kind).inc()
        self._duration.observe(seconds)
        self._generated.observe(len(output.tokens))
        if output.tokens:
            self._queue.observe(output.admitted_at - output.arrived_at)
            self._inference.observe(output.last_token_at - output.admitted_at)
            self._per_token.observe((output.last_token_at - output.admitted_at) / len(output.tokens))

    def _on_report(self, report: EngineReport) -> None:
        step = report.step
        if not step:
            return
        method = "prefill" if step.prompts else "next_token"
        failed = any(update.finish == "error" for update in report.updates)
        self._steps.labels(method).inc()
        (self._failed_steps if failed else self._succeeded_steps).labels(method).inc()
        self._step_seconds.labels(method).observe(step.seconds)
        self._step_size.labels(method).observe(step.prompts + step.decodes)

    def _on_load(self, seconds: float | None) -> None:
        if seconds is None:
            self._failed_loads.inc()
        else:
            self._load_seconds.observe(seconds)
