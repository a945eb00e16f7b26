"""The form of an answer: its final flag, its shape, and the ways in which a model may send it."""

import numpy as np
import pytest

from tests.support.repository import DECOUPLED, failure, ints
from tests.support.server import until

ACTOR = """
def answer(self, request):
    return eval(json.loads(request.parameters())["do"], globals(), {"self": self, "r": request, "x": get(request)})

def in_child(self, request):
    if not (pid := os.fork()):
        try:
            pb.InferenceRequest("", 0, request.inputs(), [], "echo").exec()
        except pb.TritonModelException:
            os._exit(7)
        os._exit(0)
    return reply(Y=np.int32([os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])]))

def as_bf16(self, x):
    import ml_dtypes, torch
    doubled = torch.from_dlpack(pb.Tensor("X", x.astype(ml_dtypes.bfloat16)).to_dlpack()) * 2
    tensor = pb.Tensor.from_dlpack("Y", torch.utils.dlpack.to_dlpack(doubled))
    return reply(Y=np.int32([tensor.as_numpy()[0], tensor.triton_dtype()]))
"""
COUNT = """
def execute(self, requests):
    for request in requests:
        count, attached = get(request)
        for number in range(count):
            last = attached and number == count - 1
            request.get_response_sender().send(reply(Y=np.int32([number + 1, attached])), FINAL if last else 0)
        if not attached:
            request.get_response_sender().send(flags=FINAL)
"""
RELAY = """
async def execute(self, requests):
    [request] = requests
    note("called")
    for response in await pb.InferenceRequest("", 0, request.inputs(), [], "echo").async_exec(decoupled=True):
        request.get_response_sender().send(response, FINAL)
"""


def fill(folder):
    folder.python("actor", ACTOR)
    folder.python("echo")
    folder.python("relay", RELAY, DECOUPLED)
    folder.python("rows", config="max_batch_size: 4")
    folder.python("count", COUNT, DECOUPLED)
    folder.ensemble("bare", "count X=X > Y=Y")
    folder.ensemble("chain", "count X=X > Y=each", "echo X=each > Y=Y")
    folder.ensemble("narrow", "count X=X > Y=each", "echo X=each > Y=Y", scheduling="max_inflight_requests: 1")
    folder.ensemble("nested", "count X=X > Y=each", "chain X=each > Y=Y")
    folder.ensemble("wrapped", "actor X=X > Y=Y")
    folder.ensemble("piped", "actor X=X > Y=each", "echo X=each > Y=Y")
    folder.ensemble("mixed", "rows X=X > Y=row", "echo X=row > Y=plain", "rows X=plain > Y=Y")


def until_final(take):
    answers = []
    while not (answers and answers[-1][1]):
        result = take()
        answers.append((result.as_numpy("Y")[0], result.get_response().parameters["triton_final_response"].bool_param))
    return answers


@pytest.mark.parametrize(
    ("model", "numbers"),
    [("bare", [1, 2, 3]), ("chain", [1, 2, 3]), ("narrow", [1, 2, 3]), ("nested", [1, 1, 2, 1, 2, 3])],
)
def test_the_last_answer_of_a_streaming_ensemble_is_final(triton, model, numbers):
    with triton.stream() as take:
        triton.send(model, ints(3, 1))
        assert until_final(take) == [(number, False) for number in numbers[:-1]] + [(3, True)]


@pytest.mark.parametrize(("model", "count"), [("chain", 3), ("narrow", 1)])
def test_a_stream_that_closed_before_a_later_step_ends_on_its_last_answer(triton, model, count):
    with triton.stream() as take:
        with triton.folder.shut("echo"):
            triton.send(model, ints(count, 0))
            until(lambda: triton.folder.notes("echo") and not triton.load("count")["in_flight"])
        assert until_final(take) == [(number, number == count) for number in range(1, count + 1)]


@pytest.mark.parametrize("shape", [(), (1,), (1, 1)])
def test_a_shape_is_kept_between_models_that_do_not_batch(triton, shape):
    parameters = {"do": f"reply(Y=x.reshape({shape}))"}
    assert triton.infer("wrapped", ints(3), parameters=parameters).shape == shape
    if shape != (1,):
        assert f"has the shape {list(shape)}" in failure(triton.infer, "piped", ints(3), parameters=parameters)[1]


def test_a_batch_axis_comes_and_goes_between_models_that_differ(triton):
    assert np.array_equal(triton.infer("mixed", ints(1, 2)), [1, 2])


SEND = "r.get_response_sender().send"


@pytest.mark.parametrize(
    "expression",
    [
        f"{SEND}(reply(Y=x)) or {SEND}(flags=FINAL)",
        f"{SEND}(reply(Y=x), FINAL)",
        f"{SEND}(reply(Y=x)) or reply(Y=x * 2)",
        f"threading.Timer(0.01, {SEND}, [reply(Y=x)]).start()",
        "pb.InferenceResponse([pb.Tensor(b'Y', x)])",
        "pb.InferenceRequest(b'id', 0, [pb.Tensor(b'X', x)], [np.bytes_('Y')], b'echo').exec()",
        "pb.InferenceRequest('', 0, r.inputs(), [], np.str_('echo'), preferred_memory=pb.PreferredMemory(1)).exec()",
    ],
)
def test_ways_to_give_one_answer(triton, expression):
    assert triton.infer("actor", ints(7), parameters={"do": expression}).tolist() == [7]


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        (f"{SEND}(flags=FINAL)", "cannot send complete final before sending a response"),
        (f"{SEND}(reply(Y=x), 2)", "Unsupported flag"),
        ("pb.InferenceRequest(model_name=np.array([b'echo']))", "must be str or bytes, not ndarray"),
        ("pb.InferenceResponse([None])", "must be a Tensor"),
    ],
)
def test_a_wrong_answer_is_named(triton, expression, cause):
    message = failure(triton.infer, "actor", ints(7), parameters={"do": expression})[1]
    triton.server.forget_log()
    assert cause in message


def test_bytes_are_text_in_an_error_and_in_an_id(triton):
    expression = "pb.InferenceResponse(error=pb.TritonError(pb.InferenceRequest(b'id').request_id().encode()))"
    assert failure(triton.infer, "actor", ints(7), parameters={"do": expression})[1] == "id"


def test_an_async_model_takes_more_requests_while_it_awaits_a_stream(triton):
    with triton.stream() as take:
        with triton.folder.shut("echo"):
            for number in range(3):
                triton.send("relay", ints(number))
            until(lambda: len(triton.folder.notes("relay")) == 3)
        assert sorted(take().as_numpy("Y")[0] for _ in range(3)) == [0, 1, 2]


def test_a_forked_process_is_refused_the_workers_socket(triton):
    assert triton.infer("actor", ints(1), parameters={"do": "self.in_child(r)"}).tolist() == [7]


def test_bf16_passes_through_dlpack(triton):
    assert triton.infer("actor", ints(3), parameters={"do": "self.as_bf16(x)"}).tolist() == [6, 14]
