"""OpenTelemetry spans of TGIS's calls and of a repository's models, from a real server to a collector over gRPC."""

import re

import grpc
import numpy as np
import pytest

from tests.support.repository import Folder, failure, ints, serving_repository
from tests.support.server import PATIENCE, until
from tests.support.spans import PHASES, PROMPTLY, Trace
from tests.support.tgis import INVALID, connect, pb
from tests.support.tgis import failure as tgis_failure

CALLER = """
def answer(self, request):
    if get(request)[0] < 0:
        return pb.InferenceResponse(error=pb.TritonError("negative", pb.TritonError.INVALID_ARG))
    call = pb.InferenceRequest(model_name="echo", requested_output_names=["Y"], inputs=request.inputs())
    return reply(Y=pb.get_output_tensor_by_name(call.exec(), "Y").as_numpy())
"""
BATCHED = """
def answer(self, request):
    note(json.loads(request.trace().get_context()))
    return pb.InferenceRequest("", 0, [pb.Tensor("X", get(request)[0])], ["Y"], "echo", trace=request.trace()).exec()
"""
QUEUE, COMPUTE = ("queue", []), ("compute", [])


@pytest.fixture(scope="module")
def traced(tiny, collector, tmp_path_factory):
    folder = Folder(tmp_path_factory.mktemp("repository"))
    folder.python("echo")
    folder.python("caller", CALLER)
    folder.python("batched", BATCHED, "max_batch_size: 2 dynamic_batching { max_queue_delay_microseconds: 600000000 }")
    folder.ensemble("inner", "caller X=X > Y=Y")
    folder.ensemble("outer", "echo X=X > Y=first", "inner X=first > Y=Y")
    folder.write("writer/config.pbtxt", 'backend: "vllm"')
    folder.write("writer/1/model.json", f'{{"model": "{tiny}", "max_model_len": 256}}')
    folder.ensemble("story", "writer text_input=X > text_output=Y", inputs="X:STRING:1", outputs="Y:STRING:-1")
    variables = PROMPTLY | {"OTLP_ENDPOINT": collector.grpc_url, "OTLP_SERVICE_NAME": "router"}
    flags = "--memory", "3GiB", "--threads", 1, "--otlp-include-prompts"
    with serving_repository(folder, tiny, *flags, **variables) as triton, connect(triton.server) as triton.tgis:
        yield triton


@pytest.fixture
def trace(collector):
    return Trace(collector)


@pytest.mark.parametrize("name", ["generate", "generate_stream"])
def test_a_tgis_call(traced, trace, name):
    metadata = (trace.headers | {"x-correlation-id": "x" * 4000}).items()
    text = {"text": "Once upon a time, in a land far away"}
    if name == "generate":
        traced.tgis.stub.Generate(pb.BatchedGenerationRequest(requests=[text]), metadata=metadata)
    else:
        list(traced.tgis.stub.GenerateStream(pb.SingleGenerationRequest(request=text), metadata=metadata))
    assert trace.tree() == (name, PHASES)
    span = trace.span(name)
    expected = {"correlation_id": "x" * 256, "input": text["text"][:32], "input_bytes": 36, "input_toks": 10}
    expected |= {"gen_ai.prompt": text["text"], "gen_ai.usage.completion_tokens": 20, "rpc.response.status_code": "OK"}
    assert {key: span.attributes[key] for key in expected} == expected
    for key in ("validation_time", "queue_time", "inference_time", "time_per_token", "total_time"):
        assert re.fullmatch(r"[1-9][\d.]*[mµn]?s", span.attributes[key])
    assert span.service == "router" and not span.message.status.code


def test_a_refused_and_a_cancelled_call(traced, collector):
    refused, cancelled = Trace(collector), Trace(collector)
    request = pb.BatchedGenerationRequest(requests=[{"text": "a"}], prefix_id="absent")
    tgis_failure(INVALID, traced.tgis.stub.Generate, request, metadata=refused.headers.items())
    assert refused.tree() == ("generate", [])
    span = refused.span("generate")
    assert (span.attributes["error.type"], span.attributes["prefix_id"]) == ("invalid_argument", "absent")
    assert "no prefix store" in span.message.status.message

    traced.server.engine.suspend()
    try:
        request = pb.SingleGenerationRequest(request={"text": "a"})
        stream = traced.tgis.stub.GenerateStream(request, metadata=cancelled.headers.items())
        next(stream)
        stream.cancel()
        assert stream.code() == grpc.StatusCode.CANCELLED
        assert cancelled.tree() == ("generate_stream", [QUEUE])
    finally:
        traced.server.engine.resume()
    assert cancelled.span("generate_stream").attributes["error.type"] == "cancelled"


def test_each_step_of_an_ensemble_has_a_span(traced, collector):
    echo = ("echo", [QUEUE, COMPUTE])
    outer = ("outer", [QUEUE, echo, ("inner", [QUEUE, ("caller", [QUEUE, COMPUTE, echo])])])
    traces = [Trace(collector) for _ in range(4)]
    for trace in traces[:2]:
        traced.infer("outer", ints(1), headers=trace.headers, request_id="mine")
        assert trace.tree() == ("inference.GRPCInferenceService/ModelInfer", [outer])
    assert traces[0].span("caller").attributes == {
        "triton.model_name": "caller",
        "triton.model_version": 1,
        "triton.request_id": "mine",
    }

    body = {"inputs": [{"name": "X", "shape": [1], "datatype": "INT32", "data": [1]}]}
    traced.web.post("/v2/models/outer/infer", json=body, headers=traces[2].headers)
    assert traces[2].tree()[1] == [outer]

    failure(traced.infer, "outer", ints(-1), headers=traces[3].headers)
    traces[3].tree()
    failed = {span.name for span in traces[3].spans if span.attributes.get("error.type") == "invalid_argument"}
    assert failed == {"inference.GRPCInferenceService/ModelInfer", "outer", "inner", "caller"}


def test_requests_that_waited_together_keep_their_own_traces(traced, collector):
    traces = [Trace(collector) for _ in range(6)]
    with traced.folder.shut("echo"):
        futures = [traced.queue("outer", ints(1), headers=trace.headers) for trace in traces]
    for future, trace in zip(futures, traces, strict=True):
        future.result(PATIENCE)
        trace.tree()
        assert sorted(span.name for span in trace.spans if "triton.model_name" in span.attributes) == [
            *("caller", "echo", "echo", "inner", "outer")
        ]


def test_a_call_from_a_batch_joins_the_trace_that_it_is_given(traced, collector):
    traces = [Trace(collector) for _ in range(2)]
    for future in [traced.start("batched", ints([1]), headers=trace.headers) for trace in traces]:
        future.result(PATIENCE)
    for trace in traces:
        assert trace.tree()[1] == [("batched", [QUEUE, COMPUTE, ("echo", [QUEUE, COMPUTE])])]
    seen = {context["traceparent"].split("-")[1] for context in traced.folder.notes("batched")[1:]}
    assert seen == {trace.headers["traceparent"].split("-")[1] for trace in traces}


def test_a_language_model_in_an_ensemble_has_its_phases(traced, trace):
    with traced.stream(headers=trace.headers) as take:
        traced.send("story", np.array(["Once"], object))
        take()
        trace.span("story")
    assert trace.tree()[1] == [("story", [QUEUE, ("writer", [QUEUE, *PHASES])])]
    assert trace.span("writer").attributes["gen_ai.usage.prompt_tokens"] == 1


def test_the_server_stops_while_the_collector_hangs(traced, collector):
    """This comes last, since it stops the server."""
    collector.answering.clear()
    collector.headers = {}
    traced.tgis.generate()
    until(lambda: collector.headers)
    assert traced.tgis.generate().generated_token_count == 20
    traced.server.process.terminate()
    assert traced.server.process.wait(PATIENCE) == 0
    assert "DEADLINE_EXCEEDED" not in traced.server.log  # The server has not waited for the export to time out.
