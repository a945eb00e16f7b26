"""Requests that are wrong or too large get Triton's status and a cause, and leave nothing behind."""

import gzip
import json
import random
from contextlib import contextmanager

import grpc
import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.support.repository import DECOUPLED, failure, ints, tensors
from tests.support.server import until

FLAGS = ["--memory", "640MiB", "--max-request-size", "4MiB"]
X = {"name": "X", "datatype": "INT32", "shape": [1, 2], "data": [1, 2]}
INFER = "/v2/models/pairs/infer"


def fill(folder):
    folder.python("pairs", config="max_batch_size: 2 dynamic_batching {}", inputs="X:INT32:2", outputs="Y:INT32:2")
    folder.python("text", inputs="X:STRING:-1", outputs="Y:STRING:-1")
    folder.python("many", config=DECOUPLED)
    folder.python("zeros", "def answer(self, request): return reply(Y=np.zeros(get(request)[0], np.int32))")
    folder.ensemble("wrapped", "zeros X=X > Y=Y")


def error(response, status=400):
    assert (response.status_code, list(response.json())) == (status, ["error"]), response.text
    return response.json()["error"]


def raw_call(triton, data):
    with grpc.insecure_channel(triton.server.grpc_address) as channel:
        try:
            channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(data)
        except grpc.RpcError as failed:
            return failed.code().name, failed.details()
    return "OK", ""


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"name": "Z"}, "no input 'Z'"),
        ({"datatype": "FP32"}, "takes INT32"),
        ({"shape": [2]}, "takes [-1, 2]"),
        ({"shape": [3, 2]}, "from 1 to 2"),
        ({"shape": [-1, 2]}, "takes [-1, 2]"),
        ({"shape": [2**70, 2]}, "takes [-1, 2]"),
        ({"data": [1]}, "takes 2 elements, not 1"),
        ({"data": [1] * 100_000}, "not more"),
        ({"data": [1, 2.5]}, "not all INT32"),
        ({"data": [1, 2**31]}, "not all INT32"),
        ({"data": [1, "2"]}, "not all INT32"),
        ({"data": [1, None]}, "not all INT32"),
        ({"data": {"a": 1}}, "not all INT32"),
        ({"parameters": {"binary_data_size": 8}}, "either data or"),
        ({"parameters": {"binary_data_size": "8"}}, "whole number"),
        ({"shape": "1,2"}, "inputs[0].shape"),
    ],
)
def test_a_wrong_input(triton, change, cause):
    assert cause in error(triton.web.post(INFER, json={"inputs": [X | change]}))


@pytest.mark.parametrize(
    ("more", "status", "cause"),
    [
        ({"inputs": []}, 400, "lacks the input 'X'"),
        ({"inputs": [X, X]}, 400, "twice"),
        ({"outputs": [{"name": "Z"}]}, 400, "no output 'Z'"),
        ({"outputs": [{"name": "Y", "parameters": {"classification": -1}}]}, 400, "classification"),
        ({"outputs": [{"name": "Y", "parameters": {"shared_memory_region": "a"}}]}, 400, "shared_memory_byte_size"),
        ({"outputs": [{"name": "Y", "parameters": {"colour": "a"}}]}, 400, "no parameter 'colour'"),
        ({"parameters": {"priority": -1}}, 400, "priority"),
        ({"parameters": {"a": 2**64}}, 400, "parameters"),
        ({"parameters": {"sequence_id": -4}}, 400, "sequence_id"),
        ({"id": "x" * 300_000}, 400, "Apart from tensor data"),
        ({"inputs": [{}] * 900_000}, 400, "Send less"),
    ],
)
def test_a_wrong_request(triton, more, status, cause):
    assert cause in error(triton.web.post(INFER, json={"inputs": [X]} | more), status)


def test_bodies_that_are_not_what_they_claim(triton):
    def post(body, **headers):
        return triton.web.post(INFER, content=body, headers={k.replace("_", "-"): str(v) for k, v in headers.items()})

    good = json.dumps({"inputs": [X]}).encode()
    head = json.dumps(
        {"inputs": [{"name": "X", "datatype": "INT32", "shape": [1, 2], "parameters": {"binary_data_size": 8}}]}
    ).encode()
    assert "not valid JSON" in error(post(good[:-1]))
    assert "NaN" in error(post(good.replace(b"2]}", b"NaN]}")))
    assert "nested too deeply" in error(post(b'{"a":' + b"[" * 100_000))
    assert "4 bytes left" in error(post(head + bytes(4), Inference_Header_Content_Length=len(head)))
    assert "belong to no input" in error(post(head + bytes(9), Inference_Header_Content_Length=len(head)))
    for length in (len(good) + 1, -1, "many"):
        assert "Header-Content-Length" in error(post(good, Inference_Header_Content_Length=length))
    for body in (good, gzip.compress(good)[:-6], gzip.compress(good) + b"more"):
        assert "not valid gzip" in error(post(body, Content_Encoding="gzip"))
    assert "gzip or deflate" in error(post(good, Content_Encoding="br"), 415)
    assert "4 MiB" in error(post(bytes(5 << 20)), 413)
    assert "4 MiB" in error(post(gzip.compress(bytes(50 << 20)), Content_Encoding="gzip"), 413)
    assert post(good).json()["outputs"][0]["data"] == [1, 2]


def test_a_body_that_cannot_be_read_is_no_failure_of_the_model(triton):
    def failures():
        [stats] = triton.http.get_inference_statistics("pairs")["model_stats"]
        metric = triton.server.metric("nv_inference_request_failure", model="pairs", reason="OTHER")
        return np.array([stats["inference_stats"]["fail"]["count"], metric])

    before = failures()
    for route in (INFER, "/v2/models/pairs/generate"):
        for body in (b"{", b"[]", b" " * 5000 + b"{"):
            error(triton.web.post(route, content=body))
        error(triton.web.post(route, content=b"{}", headers={"content-encoding": "br"}), 415)
        error(triton.web.post(route, content=bytes(5 << 20)), 413)
    assert (failures() - before).tolist() == [0, 0]
    error(triton.web.post(INFER, json={"inputs": [X | {"name": "Z"}]}))  # This is refused while it is read.
    error(triton.web.post(INFER, json={"inputs": []}))  # This is refused by the model.
    assert (failures() - before).tolist() == [2, 2]


@pytest.mark.parametrize(
    ("protocol", "statuses"),
    [("http", "404 404 400 501"), ("grpc", "NOT_FOUND NOT_FOUND INVALID_ARGUMENT UNIMPLEMENTED")],
)
def test_statuses(triton, protocol, statuses):
    client, inputs = getattr(triton, protocol), tensors(getattr(tritonclient, protocol), {"X": ints(1)})
    asked = [("nothing", ""), ("pairs", "2"), ("pairs", "latest"), ("many", "")]
    assert [failure(client.infer, model, inputs, version)[0] for model, version in asked] == statuses.split()
    assert failure(client.load_model, "pairs")[0] in ("503", "UNAVAILABLE")


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_extensions_that_are_off_can_be_read_and_cleared(triton, protocol):
    client = getattr(triton, protocol)
    client.unregister_system_shared_memory()
    client.unregister_cuda_shared_memory()
    assert "name" not in f"{client.get_system_shared_memory_status()}{client.get_cuda_shared_memory_status()}"
    assert "--allow-client-shm" in failure(client.register_system_shared_memory, "r", "/absent", 1)[1]
    assert "CUDA shared memory" in failure(client.register_cuda_shared_memory, "r", b"YQ==", 0, 1)[1]
    assert "OFF" in str(client.get_trace_settings("pairs"))
    assert client.update_trace_settings(settings={"trace_level": ["OFF"]}) == client.get_trace_settings()
    assert "'trace_level'" in failure(client.update_trace_settings, settings={"trace_level": ["TIMESTAMPS"]})[1]
    assert client.update_log_settings({"log_info": True}) == client.get_log_settings()
    assert "'log_verbose_level'" in failure(client.update_log_settings, {"log_verbose_level": 1})[1]


def test_other_routes(triton):
    assert "no route" in error(triton.web.get("/v2/other"), 404)
    assert "POST" in error(triton.web.get(INFER), 405)
    assert "No language model" in triton.web.post("/v1/completions", json={"prompt": "a"}).json()["error"]["message"]
    assert "a string, a number" in error(triton.web.post("/v2/models/text/generate", json={"X": "a", "stop": ["b"]}))
    assert "not all BYTES" in error(triton.web.post("/v2/models/text/generate", json={"X": ["a", 1]}))
    assert "cannot fill" in error(triton.web.post("/v2/models/pairs/generate", json={"X": [1, 2, 3]}))


def test_wrong_grpc_messages(triton):
    def call(model="pairs", datatype="INT32", shape=(1, 2), raw=(), **contents):
        inputs = [{"name": "X", "datatype": datatype, "shape": shape, "contents": contents}]
        message = service_pb2.ModelInferRequest(model_name=model, inputs=inputs, raw_input_contents=raw)
        status, details = raw_call(triton, message.SerializeToString())
        assert status == "INVALID_ARGUMENT", details
        return details

    assert "has 7 bytes" in call(raw=[bytes(7)])
    assert "one for each input" in call(raw=[bytes(8)] * 2)
    assert "one for each input" in call(raw=[bytes(8)], int_contents=[1, 2])
    assert "takes 2 int_contents, not 0" in call(fp32_contents=[1, 2])
    assert "runs past its end" in call("text", "BYTES", [1], [b"\xff\xff\xff\xffa"])
    assert "more data than" in call("text", "BYTES", [1], [bytes(5)])
    assert "elements of BYTES" in call("text", "BYTES", [2**30], [bytes(4)])
    assert "over 4096" in call(raw=[b""] * 5000)
    assert failure(triton.infer, "text", np.array([bytes(5 << 20)], object))[0] == "RESOURCE_EXHAUSTED"


def test_damaged_messages_get_a_refusal_or_an_answer(triton):
    chance = random.Random(0)
    message = service_pb2.ModelInferRequest(
        model_name="pairs", inputs=[{"name": "X", "datatype": "INT32", "shape": [1, 2]}], raw_input_contents=[bytes(8)]
    )
    bodies = message.SerializeToString(), json.dumps({"inputs": [X], "outputs": [{"name": "Y"}]}).encode()
    for _ in range(150):
        data, body = map(bytearray, bodies)
        for damaged in (data, body):
            place = chance.randrange(len(damaged))
            damaged[place : place + chance.randrange(3)] = chance.randbytes(chance.randrange(3))
        assert raw_call(triton, bytes(data))[0] in ("OK", "INVALID_ARGUMENT", "NOT_FOUND")
        assert triton.web.post(INFER, content=bytes(body)).status_code in (200, 400)


def test_a_full_queue_refuses_quickly_and_leaves_room_for_other_models(triton):
    large = np.array([bytes(3 << 20)], object)
    with triton.folder.shut("text"):
        futures = [triton.queue("text", large)]
        while not futures[-1].done():
            futures.append(triton.queue("text", large))
        status, message = failure(futures.pop().result)
        assert status == "UNAVAILABLE" and "Exceeds maximum queue size" in message
        assert len(futures) > 20 and triton.memory("free") > 0
        assert triton.infer("pairs", ints(1, 2)[None]).tolist() == [[1, 2]]
    assert all(future.result().as_numpy("Y")[0] == large[0] for future in futures)


@contextmanager
def unread_stream(triton, model, count):
    """Each answer is 1 MB."""
    request = service_pb2.ModelInferRequest(model_name=model, raw_input_contents=[ints(250_000).tobytes()])
    request.inputs.add(name="X", datatype="INT32", shape=[1])
    with grpc.insecure_channel(triton.server.grpc_address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer(iter([request] * count))


def test_a_stream_that_leaves_frees_its_unread_answers(triton):
    with unread_stream(triton, "zeros", 60) as responses:
        until(lambda: triton.memory("tensors") > 5e6)
        responses.cancel()
    assert triton.infer("zeros", ints(1)).tolist() == [0]


@pytest.mark.parametrize("model", ["zeros", "wrapped"])
def test_a_stream_that_does_not_read_holds_back_only_itself(triton, model):
    with unread_stream(triton, model, 300) as responses:
        until(lambda: triton.load(model)["queued"] > 150 and triton.memory("tensors") > 5e6)
        assert triton.infer(model, ints(1)).tolist() == [0] and triton.load(model)["queued"] > 150
        assert sum(len(response.infer_response.raw_output_contents) for response in responses) == 300


@pytest.mark.parametrize("compression", [None, grpc.Compression.Gzip])
def test_a_stream_refuses_a_large_request_by_its_id_and_goes_on(triton, compression):
    def request(id, size):
        inputs = [{"name": "X", "datatype": "INT32", "shape": [1, 2]}]
        return service_pb2.ModelInferRequest(model_name="pairs", id=id, inputs=inputs, raw_input_contents=[bytes(size)])

    with grpc.insecure_channel(triton.server.grpc_address, compression=compression) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        refused, answered = stub.ModelStreamInfer(iter([request("large", 5 << 20), request("small", 8)]))
    assert refused.infer_response.id == "large" and "4 MiB" in refused.error_message
    assert answered.infer_response.id == "small" and not answered.error_message
