"""Stateful models, through Triton's own clients."""

import numpy as np
import onnx
import pytest
import tritonclient.http

from forebay.runtime.errors import StartupError
from tests.support.repository import DECOUPLED, failure, ints, ports, repository_in_process, tensors
from tests.support.sequences import COUNTS_DOWN, STATE, SUM_BY_ROW, SUM_IN_STATE, controls, sequence_batching
from tests.support.server import PATIENCE, until

FLAGS = "--model-control-mode", "explicit", "--load-model", "*", "--memory", "1GiB"
ONE = {"inputs": "X:INT32:1", "outputs": "Y:INT32:1"}
TIMED_OUT = "timeout of the corresponding sequence has been expired"
SHOWS_CONTROLS = """
def answer(self, request):
    seen = [get(request, name).item() for name in ("START", "END", "READY", "ID")]
    note([*seen[:3], seen[3].decode(), request.correlation_id(), request.flags()])
    return reply(Y=get(request))
"""
CALLS = """
def answer(self, request):
    inputs, flags = [pb.Tensor("X", get(request)[None])], request.flags()
    return pb.InferenceRequest("", request.correlation_id(), inputs, ["Y"], "rows", flags=flags).exec()
"""


def fill(folder):
    folder.python("rows", SUM_BY_ROW, sequence_batching(controls()), **ONE)
    folder.python("brief", SUM_IN_STATE, sequence_batching(STATE, rows=1, idle=1), **ONE)
    typed = """control_input [
        { name: "START" control { kind: CONTROL_SEQUENCE_START fp32_false_true: [0, 0.5] } },
        { name: "END" control { kind: CONTROL_SEQUENCE_END bool_false_true: [false, true] } },
        { name: "READY" control { kind: CONTROL_SEQUENCE_READY int32_false_true: [7, 8] } },
        { name: "ID" control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_STRING } } ]"""
    folder.python("typed", SHOWS_CONTROLS, sequence_batching(typed), inputs="X:STRING:1", outputs="Y:STRING:1")
    grows = "def answer(self, request): return reply(Y=get(request), NEW=np.zeros((1, get(request).item()), np.int32))"
    folder.python("grows", grows, sequence_batching(STATE.replace("[1]", "[-1]", 1)), **ONE)
    waits = "direct { minimum_slot_utilization: 1 max_queue_delay_microseconds: 600000000 }"
    folder.python("patient", config=sequence_batching(waits), **ONE)
    folder.python("calls", CALLS, inputs="X:INT32:1", outputs="Y:INT32:1,1")
    iterative = sequence_batching("iterative_sequence: true", controls())
    folder.python("iterative", COUNTS_DOWN, iterative + DECOUPLED, **ONE)
    folder.ensemble("pipeline", "rows X=X > Y=Y", config="max_batch_size: 1", **ONE)

    graph = "sum (int32[N,1] X, int32[N,1] OLD) => (int32[N,1] Y, int32[N,1] NEW) { Y = Add(X, OLD) NEW = Identity(Y) }"
    from_file = STATE.replace("zero_data: true", 'data_file: "hundred"')
    config = ports("input", ONE["inputs"]) + ports("output", ONE["outputs"]) + sequence_batching("oldest {}", from_file)
    folder.write("onnx/config.pbtxt", config)
    folder.write("onnx/initial_state/hundred", "d\0\0\0")
    (folder.root / "onnx/1").mkdir()
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {graph}')
    onnx.save(model, folder.root / "onnx/1/model.onnx")


def flags(id, marks):
    return {"sequence_id": id, "sequence_start": "S" in marks, "sequence_end": "E" in marks}


def add(triton, model, id, x, marks="", **more):
    return triton.infer(model, ints([x]), **flags(id, marks), **more).item()


def total(future):
    return future.result(PATIENCE).as_numpy("Y").item()


def test_a_sequence_keeps_its_row_and_a_third_waits_in_the_backlog(triton):
    assert [add(triton, "rows", 1, 10, "S"), add(triton, "rows", 2, 200, "S")] == [10, 200]
    third = triton.queue("rows", ints([3000]), **flags(3, "SE"))
    over_http = triton.http.infer("rows", tensors(tritonclient.http, {"X": ints([5])}), sequence_id=2)
    assert over_http.as_numpy("Y").item() == 205
    assert triton.load("rows")["backlog"] == 1
    assert failure(add, triton, "rows", 4, 1, "S", timeout=1) == ("UNAVAILABLE", TIMED_OUT)
    assert add(triton, "rows", 1, 1, "E") == 11
    assert total(third) == 3000
    assert add(triton, "rows", 2, 1, "E") == 206


def test_control_inputs_of_every_type_and_a_null_request(triton):
    x = np.array([[b"x"]], object)
    for id, marks in [("a", "S"), ("b", "S"), ("a", "E"), ("b", "E")]:
        triton.infer("typed", x, **flags(id, marks))
    null = [0, False, 7, "", 0, 0]
    assert [note for note in triton.folder.notes("typed") if len(note) == 6] == [
        [0.5, False, 8, "a", "a", 1],
        *(null, [0.5, False, 8, "b", "b", 1]),
        [0, True, 8, "a", "a", 2],
        *(null, [0, True, 8, "b", "b", 2]),
    ]
    assert "data-type is 'UINT64'" in failure(triton.infer, "typed", x, **flags(1, "S"))[1]


def test_strings_that_a_worker_could_not_read_never_reach_a_batch(triton):
    header = (
        '{"parameters": {"sequence_id": "a", "sequence_start": true}, "inputs": '
        '[{"name": "X", "datatype": "BYTES", "shape": [1, 1], "parameters": {"binary_data_size": 5}}]}'
    )
    headers = {"Inference-Header-Content-Length": str(len(header))}
    response = triton.web.post("/v2/models/typed/infer", content=header.encode() + b"\x09\0\0\0x", headers=headers)
    assert response.status_code == 400
    assert triton.load("typed")["sequences"] == 0


@pytest.mark.parametrize("model", ["rows", "pipeline"])
def test_the_errors_are_tritons(triton, model):
    assert "must specify a non-zero or non-empty correlation ID" in failure(add, triton, model, 0, 1, "S")[1]
    status, message = failure(add, triton, model, 9, 1)
    assert status == "INVALID_ARGUMENT"
    assert "request for sequence 9 to model 'rows' must specify the START flag on the first request" in message
    assert "must specify batch-size 1" in failure(triton.infer, "rows", ints([1], [2]), **flags(9, "S"))[1]


@pytest.mark.parametrize("model", ["rows", "pipeline"])
def test_only_the_token_that_started_a_sequence_may_use_its_id(triton, model):
    mine = {"headers": {"authorization": "Bearer mine"}}
    add(triton, model, 1, 1, "S", **mine)
    for marks in ("", "S", "E"):
        assert failure(add, triton, model, 1, 100, marks)[0] == "PERMISSION_DENIED"
    assert add(triton, model, 1, 1, "E", **mine) == 2


def test_an_idle_sequence_ends_and_gives_its_slot_to_the_next(triton):
    assert [add(triton, "brief", id, id, "S") for id in (1, 2, 3)] == [1, 2, 3]
    assert "START flag" in failure(add, triton, "brief", 1, 1)[1]


def test_implicit_state_starts_from_a_file_and_outlasts_an_onnx_worker(triton):
    assert [add(triton, "onnx", 1, 1, "S"), add(triton, "onnx", 2, 2, "S")] == [101, 102]
    assert add(triton, "onnx", 1, 5) == 106
    [worker] = [each for each in triton.server.main_process.children(True) if "onnxruntime" in str(each.memory_maps())]
    worker.kill()
    until(lambda: not worker.is_running())
    until(lambda: triton.grpc.is_model_ready("onnx"))
    assert [add(triton, "onnx", 1, 1, "E"), add(triton, "onnx", 2, 1, "SE")] == [107, 101]
    assert [each.name for each in triton.grpc.get_model_metadata("onnx").inputs] == ["X"]


@pytest.mark.parametrize("model", ["rows", "pipeline"])
def test_a_sequence_whose_worker_died_is_told_so(triton, model):
    add(triton, model, 1, 1, "S")
    assert "worker ended" in failure(add, triton, model, 2, 1, "S", parameters={"dies": True})[1]
    for id in (1, 2):
        status, message = failure(add, triton, model, id, 1)
        assert status == "INTERNAL" and f"The sequence {id} has ended" in message and "worker ended" in message
        assert add(triton, model, id, 7, "SE") == 7


@pytest.mark.parametrize("model", ["rows", "pipeline"])
def test_a_sequence_stays_on_its_version_through_a_reload(triton, model):
    add(triton, model, 1, 10, "S")
    newer = triton.grpc.get_model_metadata("rows").versions[0] + "0"
    triton.folder.python("rows", SUM_BY_ROW, sequence_batching(controls()), version=newer, **ONE)
    triton.grpc.load_model("rows")
    started = triton.start("rows", ints([1]), **flags(2, "SE")).result(PATIENCE)
    assert add(triton, model, 1, 1) == 11
    ended = triton.start("rows", ints([1]), **flags(1, "E")).result(PATIENCE)
    assert (started.get_response().model_version, ended.get_response().model_version) == (newer, newer[:-1])
    assert ended.as_numpy("Y").item() == 12


def test_a_stream_through_an_ensemble_keeps_its_order_whatever_the_priorities(triton):
    with triton.stream() as take:
        for x, marks in enumerate(["S", "", "", "E"], 1):
            triton.send("pipeline", ints([x]), priority=10 - x, **flags(5, marks))
        results = [take() for _ in range(4)]
    assert [result.as_numpy("Y").item() for result in results] == [1, 3, 6, 10]
    assert [each.get_response().parameters["sequence_end"].bool_param for each in results] == [0, 0, 0, 1]


def test_a_model_without_sequence_batching_passes_a_sequence_on_in_a_call(triton):
    answers = [triton.infer("calls", ints(4), **flags(8, marks)).item() for marks in ("S", "", "E")]
    assert answers == [4, 8, 12]


def test_an_iterative_sequence_runs_its_request_until_it_is_done(triton):
    assert triton.all_responses("iterative", ints([100])) == [[[left]] for left in range(99, -1, -1)]


@pytest.mark.parametrize("model", ["rows", "pipeline"])
def test_a_full_backlog_refuses_only_new_sequences_and_a_cancelled_request_ends_its_own(triton, model):
    for id in (1, 2):
        add(triton, model, id, id, "S")
    waiting = [triton.queue(model, ints([1]), **flags(3, marks)) for marks in ("S", "", "E")]
    triton.put(f"models/{model}/limits", max_queue_size=1)
    assert failure(add, triton, model, 4, 1, "S")[0] == "UNAVAILABLE"
    waiting[1].call.cancel()
    until(lambda: triton.load(model)["queued"] == 2)
    assert [add(triton, model, id, 1, "E") for id in (1, 2)] == [2, 3]
    assert total(waiting[0]) == 1
    assert "an earlier request did not run (The request was cancelled)" in failure(total, waiting[2])[1]
    triton.put(f"models/{model}/limits", max_queue_size=None)


@pytest.mark.parametrize("model", ["rows", "pipeline"])
def test_a_stream_does_not_go_on_past_a_request_that_there_was_no_room_for(triton, model):
    for id in (1, 2):
        add(triton, model, id, id, "S")
    waiting = triton.queue(model, ints([3]), **flags(3, "SE"))
    triton.put(f"models/{model}/limits", max_queue_size=1)
    with triton.stream() as take:
        triton.send(model, ints([100]), **flags(1, "S"))
        triton.send(model, ints([1]), **flags(1, "E"))
        assert "maximum queue size" in take().message()
        assert "START flag" in take().message()
    triton.put(f"models/{model}/limits", max_queue_size=None)
    assert [total(waiting), add(triton, model, 2, 1, "E")] == [3, 3]


def test_state_is_charged_and_one_that_outgrows_the_budget_ends_its_sequence(triton):
    add(triton, "grows", 1, 1 << 20, "S")
    assert 4 << 20 < triton.load("grows")["input_bytes"] < 5 << 20
    too_much = int(triton.memory("free") * 0.6) // 4
    assert "its state grew to" in failure(add, triton, "grows", 1, too_much)[1]
    assert "START flag" in failure(add, triton, "grows", 1, 1)[1]


def test_direct_waits_for_its_slot_utilization(triton):
    first = triton.queue("patient", ints([1]), **flags(1, "SE"))
    assert [add(triton, "patient", 2, 2, "SE"), total(first)] == [2, 1]
    assert triton.grpc.get_inference_statistics("patient").model_stats[0].execution_count == 1


def test_replicas_refuse_a_stateful_model(folder):
    folder.python("stateful", config="sequence_batching {}")
    with pytest.raises(StartupError, match="with replicas"), repository_in_process(folder, replicated=True):
        pass


def test_unloading_ends_the_open_sequences(triton):
    add(triton, "onnx", 1, 1, "S")
    triton.grpc.unload_model("onnx")
    until(lambda: not triton.memory("inputs"))
    assert "unknown model" in failure(add, triton, "onnx", 1, 1)[1]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (STATE.replace("zero_data: true", 'data_file: "../config.pbtxt"'), "not a file inside the model's folder"),
        (STATE.replace("zero_data: true", ""), "needs zero_data or a data_file"),
        (STATE.replace('"OLD"', '"X"'), "has it twice"),
        (controls().replace("[0, 1]", "[1]"), "needs two values"),
        (controls().replace("_READY", "_START"), "two control inputs of one kind"),
        ("direct { minimum_slot_utilization: 2 }", "from 0 to 1"),
    ],
)
def test_a_faulty_config_is_refused(triton, settings, cause):
    triton.folder.python("faulty", config=sequence_batching(settings), **ONE)
    assert cause in failure(triton.grpc.load_model, "faulty")[1]
