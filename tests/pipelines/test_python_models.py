"""What a model.py may do, and what happens when it goes wrong."""

import numpy as np
import psutil
import pytest

from tests.support.repository import DECOUPLED, Folder, failure, ints, serving_repository
from tests.support.server import ended, until

ACTOR = """
def initialize(self, arguments):
    self.arguments = arguments

def is_ready(self):
    return not (HOME.parent / ".unwell").exists()

def answer(self, request):
    return eval(json.loads(request.parameters())["do"], globals(), {"self": self, "x": get(request)})

def leave(self, responses):
    next(responses)
    responses.cancel()
    return list(responses)[-1]

def call(self, model, x, **more):
    return pb.InferenceRequest(model_name=model, requested_output_names=["Y"], inputs=[pb.Tensor("X", x)], **more)
"""
PRODUCER = """
def execute(self, requests):
    for request in requests:
        threading.Thread(target=self.produce, args=(request.get_response_sender(), *get(request))).start()

def produce(self, sender, count, size):
    for number in range(count):
        if sender.is_cancelled():
            note("cancelled")
            break
        sender.send(reply(Y=np.full(size, number, np.int32)))
    if count >= 0:
        sender.send(flags=FINAL)
"""
COMPLETES = """
@staticmethod
def auto_complete_config(config):
    config.set_max_batch_size(8)
    config.set_dynamic_batching()
    config.add_input({"name": "X", "data_type": "TYPE_INT32", "dims": [-1]})
    config.add_output({"name": "Y", "data_type": "TYPE_INT32", "dims": [-1]})
    return config

async def execute(self, requests):
    calls = [pb.InferenceRequest("", 0, [pb.Tensor("X", row)], ["Y"], "echo") for row in get(requests[0])]
    responses = await asyncio.gather(*(call.async_exec() for call in calls))
    return [reply(Y=np.stack([pb.get_output_tensor_by_name(r, "Y").as_numpy() for r in responses]))]
"""
IMPORTS = """
def answer(self, request):
    import argparse, colorsys, pickle
    import model.net, shared
    from . import helper
    argparse.ArgumentParser().parse_args()
    assert pickle.loads(pickle.dumps(Usual)) is Usual
    return reply(Y=np.int32([helper.VALUE, model.net.VALUE, shared.VALUE, hasattr(colorsys, "VALUE")]))
"""


def fill(folder):
    folder.python("imports", IMPORTS)
    for value, file in enumerate(["1/model/__init__", "1/helper", "1/model/net", "shared", "1/colorsys"]):
        folder.write(f"imports/{file}.py", f"VALUE = {value}")
    folder.python("actor", ACTOR)
    folder.python("echo")
    folder.python("producer", PRODUCER, DECOUPLED)
    folder.python("failing", PRODUCER.replace(".start()\n", ".start()\n    raise ValueError\n"), DECOUPLED)
    folder.python("completes", COMPLETES)
    (folder.root / "completes/config.pbtxt").unlink()
    shaped = """
    input { name: "X" data_type: TYPE_INT32 dims: [4] reshape { shape: [2, 2] } }
    output { name: "Y" data_type: TYPE_INT32 dims: [1] reshape { shape: [] } }
    model_warmup { name: "z" count: 2 inputs { key: "X" value { data_type: TYPE_INT32 dims: [4] zero_data: true } } }
    """
    folder.python("trace", "def answer(self, r): return reply(Y=np.trace(get(r), dtype=np.int32))", shaped, "", "")


def act(triton, expression, x=(1, 2)):
    return triton.infer("actor", ints(*x), parameters={"do": expression}).tolist()


@pytest.mark.parametrize(
    ("expression", "answer"),
    [
        ("reply(Y=x.__iadd__(1))", [2, 3]),
        ("reply(Y=x[::-1], unasked=x)", [2, 1]),
        ("reply(Y=np.from_dlpack(pb.Tensor.from_dlpack('Y', pb.Tensor('Y', x).to_dlpack())))", [1, 2]),
        (
            "reply(Y=np.int32([self.arguments['model_version'], self.arguments['model_repository'] == str(HOME)]))",
            [1, 1],
        ),
        ("reply(Y=np.int32([pb.get_model_dir() == str(HOME / '1')]))", [1]),
        ("reply(Y=np.array([pb.Tensor('Y', x).triton_dtype()], pb.triton_to_numpy_type(8)))", [8]),
        ("reply(Y=np.int32(pb.deserialize_bytes_tensor(pb.serialize_byte_tensor(x.astype(object)))))", [1, 2]),
        ("self.call('echo', x * 2).exec()", [2, 4]),
        ("reply(Y=np.int32([self.call('nothing', x).exec().error().code(), pb.TritonError.INVALID_ARG]))", [2, 3]),
        ("reply(Y=np.int32([len(list(self.call('producer', np.int32([50, 1])).exec(decoupled=True)))]))", [51]),
    ],
)
def test_what_a_model_may_do(triton, expression, answer):
    assert act(triton, expression) == answer


@pytest.mark.parametrize(
    ("expression", "status", "cause"),
    [
        ("pb.InferenceResponse(error=pb.TritonError('no', pb.TritonError.NOT_FOUND))", "NOT_FOUND", "no"),
        ("pb.InferenceResponse(error=pb.TritonError('no'))", "INTERNAL", "no"),
        ("pb.InferenceResponse(error=pb.TritonError('no', pb.TritonError.UNKNOWN))", "UNKNOWN", "no"),
        ("pb.InferenceResponse(error=pb.TritonError('no', pb.TritonError.ALREADY_EXISTS))", "ALREADY_EXISTS", "no"),
        ("self.call('nothing', x).exec()", "NOT_FOUND", "unknown model"),
        ("self.call('producer', x).exec()", "UNIMPLEMENTED", "decoupled=True"),
        ("self.call('actor', x).exec()", "UNAVAILABLE", "could never be served"),
    ],
)
def test_errors_that_a_model_returns(triton, expression, status, cause):
    found, message = failure(act, triton, expression)
    assert found == status and cause in message


def test_a_model_with_no_config_completes_its_own_and_calls_others_at_once(triton):
    x = np.arange(12, dtype=np.int32).reshape(4, 3)
    assert (triton.infer("completes", x) == x).all()
    assert triton.http.get_model_config("completes")["max_batch_size"] == 8


def test_a_model_imports_as_it_does_in_triton(triton):
    assert triton.infer("imports", ints(0)).tolist() == [1, 2, 3, 0]


def test_reshapes_and_warm_up(triton):
    assert len(triton.folder.notes("trace")) == 2
    assert triton.infer("trace", ints(1, 2, 3, 4)).tolist() == [5]


def test_a_model_says_when_it_is_not_ready(triton):
    (flag := triton.folder.root / ".unwell").touch()
    until(lambda: not triton.http.is_model_ready("actor") and not triton.http.is_server_ready())
    flag.unlink()
    until(triton.http.is_server_ready)


def test_a_producer_waits_for_its_reader_and_learns_that_it_left(triton):
    with triton.web.stream("POST", "/v2/models/producer/generate_stream", json={"X": [10**6, 250_000]}) as response:
        next(response.iter_raw())
        for _ in range(20):
            assert triton.memory("tensors") < 5e6
    until(lambda: triton.folder.notes("producer") == ["cancelled"])


def test_a_model_may_cancel_its_call(triton):
    with triton.folder.shut("producer"):
        expression = "self.leave(self.call('producer', x).exec(decoupled=True))"
        assert failure(act, triton, expression, (10**9, 1))[0] == "CANCELLED"
        until(lambda: triton.folder.notes("producer") == ["cancelled"])


def test_the_responses_to_a_call_that_is_let_go_are_not_kept(triton):
    act(triton, "next(self.call('producer', x).exec(decoupled=True))", (2, 1))
    assert act(triton, "reply(Y=np.int32([len(pb.worker.context.connection._call_responses)]))") == [0]


def test_a_request_that_the_model_drops_still_ends(triton):
    assert "without a final response" in failure(triton.all_responses, "producer", ints(-1, 1))[1]


def test_a_worker_that_dies_fails_only_its_own_request_and_is_restarted(triton):
    with triton.folder.shut("actor"):
        doomed = triton.queue("actor", ints(1), parameters={"do": "os._exit(3)"})
        waiting = triton.queue("actor", ints(1), parameters={"do": "reply(Y=x)"})
    status, message = failure(doomed.result)
    assert status == "INTERNAL" and "exit status 3" in message
    assert waiting.result().as_numpy("Y").tolist() == [1]


def test_what_a_model_allocates_is_counted_as_measured(triton):
    before = triton.memory("models")
    act(triton, "setattr(self, 'kept', np.ones(50 << 20, np.uint8)) or reply(Y=x)")
    until(lambda: triton.memory("models") > before + (45 << 20))


def test_an_exception_cancels_what_the_models_threads_produce(triton):
    assert "ValueError" in failure(triton.all_responses, "failing", ints(10**6, 1))[1]
    until(lambda: triton.folder.notes("failing") == ["cancelled"])
    triton.server.forget_log()


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("None", "must be an InferenceResponse"),
        ("exec('from forebay import Overloaded; raise Overloaded(0)')", "Overloaded: 0"),
    ],
)
def test_any_exception_in_a_model_is_internal_and_is_logged(triton, expression, cause):
    status, message = failure(act, triton, expression)
    log = triton.server.log
    triton.server.forget_log()
    assert status == "INTERNAL" and cause in message and 'File "' in log


def test_workers_finalize_when_the_server_stops_and_exit_when_it_is_killed(tmp_path):
    (folder := Folder(tmp_path)).python("actor", ACTOR + "\ndef finalize(self): note('finalized')")
    with serving_repository(folder) as triton:
        with folder.shut("actor"):
            last = triton.queue("actor", ints(1), parameters={"do": "reply(Y=x)"})
            triton.server.process.terminate()
            until(lambda: "Stopping" in triton.server.log)
        assert last.result().as_numpy("Y").tolist() == [1]
        assert triton.server.process.wait(60) == 0 and folder.notes("actor")[-1] == "finalized"
    with serving_repository(folder) as triton, folder.shut("actor"):
        triton.queue("actor", ints(1))
        [worker] = psutil.Process(triton.server.process.pid).children()
        triton.server.process.kill()
        until(lambda: ended(worker))
