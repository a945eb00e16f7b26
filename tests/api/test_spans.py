"""OpenTelemetry spans of requests over HTTP, as a collector receives them over OTLP's HTTP protocol."""

import gc
import itertools
import logging
import os
import socket
import subprocess
import sys
import time
import tracemalloc
from contextlib import closing
from unittest.mock import patch

import pytest

from benchmarks.collector import Collector
from forebay.api.tgis.spans import rust_duration
from forebay.config.server_options import SPAN_BYTES, OtlpOptions
from forebay.runtime.errors import Code, StartupError
from forebay.serving.output import SequenceOutput
from tests.support.in_process import InProcessServer
from tests.support.server import ENDLESS, plan, until
from tests.support.spans import PHASES, PROMPTLY, Trace

SECRET = "swordfish"
OVER_HTTP = {"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf"}
REQUESTS = {
    "/v1/completions": {"prompt": SECRET, "max_tokens": 3},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": SECRET}], "max_tokens": 3},
    "/v1/responses": {"input": SECRET, "max_output_tokens": 3},
    "/v1/messages": {"messages": [{"role": "user", "content": SECRET}], "max_tokens": 3},
    "/api/chat": {"messages": [{"role": "user", "content": SECRET}], "options": {"num_predict": 3}},
}


@pytest.fixture(scope="module")
def traced(fake, collector):
    variables = PROMPTLY | OVER_HTTP | {"OTEL_EXPORTER_OTLP_HEADERS": "x-team=ours", "OTEL_SERVICE_NAME": "chatbot"}
    otlp = OtlpOptions(otlp_traces_endpoint=collector.http_url)
    server = InProcessServer(fake, name="fake", keys=("key",), otlp=otlp, max_num_seqs=2)
    with patch.dict(os.environ, variables):
        server.__enter__()
    yield server
    server.__exit__()
    assert not any(SECRET in str(span.message) for span in collector.spans)


@pytest.fixture
def trace(collector):
    return Trace(collector)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", REQUESTS)
def test_a_request_has_one_span_with_its_phases_under_it(traced, collector, trace, path, stream):
    before = time.time_ns()
    response = traced.http.post(path, json=REQUESTS[path] | {"stream": stream}, headers=trace.headers)
    assert trace.tree() == ("llm_request", PHASES)
    request, *phases = (trace.span(name).message for name in ("llm_request", "queue", "prefill", "decode"))
    assert before <= request.start_time_unix_nano <= phases[0].start_time_unix_nano
    assert all(one.end_time_unix_nano == after.start_time_unix_nano for one, after in itertools.pairwise(phases))
    assert phases[-1].end_time_unix_nano <= request.end_time_unix_nano <= time.time_ns()
    assert (request.kind, request.status.code) == (request.SPAN_KIND_SERVER, 0)

    span = trace.span("llm_request")
    assert span.attributes["request_id"] == response.headers["x-request-id"]
    assert span.attributes["gen_ai.request.id"] in response.text or path == "/api/chat"  # Ollama's has no id.
    assert (span.attributes["http.route"], span.attributes["http.response.status_code"]) == (path, 200)
    assert (span.service, collector.headers["x-team"]) == ("chatbot", "ours")


def test_the_attributes_are_vllms(traced, trace):
    body = {"prompt": ["a b", "c"], "n": 2, "max_tokens": 5, "temperature": 0.5, "top_p": 0.9, "ignore_eos": True}
    answer = traced.http.post("/v1/completions", json=body, headers=trace.headers).json()
    assert trace.tree() == ("llm_request", PHASES)
    found = {name.removeprefix("gen_ai."): value for name, value in trace.span("llm_request").attributes.items()}
    expected = {
        "request.id": answer["id"],
        "request.n": 2,
        "request.max_tokens": 5,
        "request.temperature": 0.5,
        "request.top_p": 0.9,
        "response.model": "fake",
        "response.finish_reasons": ["length"],
        "usage.prompt_tokens": answer["usage"]["prompt_tokens"],
        "usage.completion_tokens": 20,
        "usage.num_sequences": 4,
    }
    assert {name: found[name] for name in expected} == expected
    queue, prefill, decode = (found[f"latency.time_in_{part}"] for part in ("queue", "model_prefill", "model_decode"))
    assert min(queue, prefill, decode) > 0
    assert found["latency.time_to_first_token"] == pytest.approx(queue + prefill)
    assert found["latency.time_in_model_inference"] == pytest.approx(prefill + decode)
    assert found["latency.e2e"] == pytest.approx(queue + prefill + decode)


def test_a_beam_search_decodes_from_its_first_step_though_it_gives_tokens_later(traced, trace):
    body = {"prompt": "a", "use_beam_search": True, "n": 2, "max_tokens": 30, "ignore_eos": True}
    advance = SequenceOutput.advance
    first_token_times = []

    def noting(output, update, allowance):
        has_news = advance(output, update, allowance)
        if not output.tokens:
            first_token_times.append(output.first_token_at - output.arrived_at)
        return has_news

    with patch.object(SequenceOutput, "advance", noting):
        traced.http.post("/v1/completions", json=body, headers=trace.headers).raise_for_status()
    assert trace.tree() == ("llm_request", PHASES)
    seconds = trace.span("llm_request").attributes["gen_ai.latency.time_to_first_token"]
    assert seconds == pytest.approx(first_token_times[0])


@pytest.mark.parametrize(
    ("body", "headers", "error"),
    [
        ({"prompt": "a"}, {"authorization": "Bearer wrong"}, "unauthenticated"),
        ({"prompt": "a", "model": SECRET}, {}, "model_not_found"),
        ({"prompt": "a", "guided_regex": f"{SECRET}("}, {}, "invalid_argument"),
    ],
)
def test_a_refused_request_has_the_kind_of_its_error_but_not_the_message(traced, trace, body, headers, error):
    status = traced.http.post("/v1/completions", json=body, headers=trace.headers | headers).status_code
    span = trace.span("llm_request")
    assert (span.attributes["error.type"], span.attributes["http.response.status_code"]) == (error, status)
    assert (span.message.status.code, span.message.status.message) == (span.message.status.STATUS_CODE_ERROR, "")


def test_a_cancelled_request_has_the_phases_that_it_reached(traced, collector):
    running, queued = Trace(collector), Trace(collector)
    body = ENDLESS | {"stream": True}
    with traced.http.stream("POST", "/v1/completions", json=body, headers=running.headers) as response:
        lines = response.iter_lines()
        next(lines)
        with traced.stalled(), traced.http.stream("POST", "/v1/completions", json=body, headers=queued.headers):
            pass
    assert running.tree() == ("llm_request", PHASES)
    assert queued.tree()[1][0] == ("queue", [])
    for trace in (running, queued):
        attributes = trace.span("llm_request").attributes
        assert (attributes["error.type"], attributes["gen_ai.response.finish_reasons"]) == ("cancelled", ["abort"])
    traced.wait_until_idle()


def test_what_gets_no_span_and_what_starts_a_trace(traced, collector, caplog):
    unsampled, polled, stated, long = Trace(collector, flags="00"), Trace(collector), Trace(collector), Trace(collector)
    traced.http.post("/v1/completions", json={"prompt": "a"}, headers=unsampled.headers)
    for path in ("/health", "/metrics", "/v1/models", "/absent"):
        traced.http.get(path, headers=polled.headers)
    states = {stated: "vendor=1", long: ",".join(f"key{index}={'x' * 100}" for index in range(8))}
    for trace, state in (*states.items(), (Trace(collector), "no state at all")):
        traced.http.post("/tokenize", json={"prompt": "a"}, headers=trace.headers | {"tracestate": state})
    traced.http.post("/tokenize", json={"prompt": "a"}, headers={"traceparent": "00-bad", "x-request-id": "orphan"})
    [root] = until(lambda: [span for span in collector.spans if span.attributes.get("request_id") == "orphan"])
    assert not (root.message.parent_span_id or unsampled.spans or polled.spans or caplog.records)
    assert [trace.span("POST /tokenize").message.trace_state for trace in states] == ["vendor=1", ""]


def open_tracer(url, variables, **options):
    with patch.dict(os.environ, variables):
        return closing(OtlpOptions(otlp_traces_endpoint=url, **options).open_tracer())


def test_the_largest_span_fits_its_share_of_the_budget(collector, trace):
    """The span has the attributes of a TGIS call, which has the most, and a client's longest values."""
    state = ",".join(f"key{index:02}=123456789" for index in range(32))
    count = 50
    with open_tracer(collector.grpc_url, {}, otlp_include_prompts=True) as tracer:
        gc.collect()
        tracemalloc.start()
        for _ in range(count):
            span = tracer.request_span("generate", trace.headers | {"tracestate": state})
            span.set(dict.fromkeys(("a", "b", "c", "d"), "🌊�" + "x" * 10000))
            span.set({sys.intern(f"number{index}"): index + 0.5 for index in range(36)})
            span.fail(Code.INTERNAL, "x" * 10_000)
            span.end()
        size, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert size / count < SPAN_BYTES
    message = until(lambda: trace.spans)[0].message
    assert message.trace_state == state and message.status.message == "x" * 256 and message.ByteSize() < 4096


def test_the_plan_has_room_for_the_queue(fake, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_MAX_QUEUE_SIZE", "256")
    assert "spans" not in plan(fake)
    assert ["spans", "8", "MiB"] in map(str.split, plan(fake, "--otlp-traces-endpoint", "host:4317").splitlines())


@pytest.mark.parametrize("over_http", [False, True])
@pytest.mark.parametrize("hangs", [False, True])
def test_a_collector_that_is_down_gets_one_warning_and_is_not_waited_for(over_http, hangs, caplog, monkeypatch):
    monkeypatch.setattr("forebay.runtime.otlp.CLOSING_SECONDS", 0.01)
    monkeypatch.setattr(logging.getLogger("opentelemetry.sdk._shared_internal"), "filters", [])  # They hide repeats.
    monkeypatch.setattr(logging.getLogger("forebay.runtime.otlp"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("forebay.runtime.otlp"), "propagate", False)
    variables = {"OTEL_BSP_MAX_QUEUE_SIZE": "8"} | (OVER_HTTP if over_http else {})
    with Collector() as collector, socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        collector.answering.clear()
        url = collector.http_url if over_http else collector.grpc_url
        with open_tracer(url if hangs else f"http://127.0.0.1:{refusing.getsockname()[1]}", variables) as tracer:
            for _ in range(200):
                tracer.request_span("request", {}).end()
            until(lambda: collector.headers or not hangs)
        assert not collector.spans
        assert ["Spans may be lost" in record.getMessage() for record in caplog.records] == [True]


@pytest.mark.parametrize(
    ("url", "variables", "named"),
    [
        ("a b", {}, "--otlp-traces-endpoint"),
        ("ftp://127.0.0.1", {}, "--otlp-traces-endpoint"),
        ("127.0.0.1:1", OVER_HTTP, "http://"),
        ("127.0.0.1:1", {"OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"}, "http/protobuf"),
        ("127.0.0.1:1", {"OTEL_BSP_MAX_QUEUE_SIZE": "0"}, "OTEL_BSP_MAX_QUEUE_SIZE"),
        ("127.0.0.1:1", {"OTEL_EXPORTER_OTLP_COMPRESSION": "zip"}, "OTEL_EXPORTER_OTLP_COMPRESSION"),
    ],
)
def test_a_bad_setting_is_refused_by_name(url, variables, named):
    with pytest.raises(StartupError, match=named):
        open_tracer(url, variables)


def test_opentelemetry_is_not_imported_without_an_endpoint():
    code = """
import sys, forebay.cli.server, forebay.api.tgis.service, forebay.api.transport.grpc.guard
assert forebay.config.server_options.OtlpOptions().open_tracer() is None
assert "opentelemetry" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_times_are_written_as_rust_writes_them():
    expected = {0: "0ns", 7e-9: "7ns", 1.5e-6: "1.5µs", 0.0123: "12.3ms", 0.01: "10ms", 20: "20s", 1.05: "1.05s"}
    assert {seconds: rust_duration(seconds) for seconds in expected} == expected
