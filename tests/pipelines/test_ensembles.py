"""Ensembles: what they compute, and where their requests wait."""

import numpy as np
import pytest
import tritonclient.grpc

from tests.support.repository import DECOUPLED, failure, ints, parameters
from tests.support.server import until

MIB = 1 << 20
FLAGS = ["--memory", "1GiB"]
GROW = "def answer(self, r): return reply(Y=np.full(get(r)[0] << 18, get(r)[0], np.int32))"
"""From a number to so many MiB."""
SHRINK = "def answer(self, r): return reply(Y=get(r)[:1])"
ADD = """
def answer(self, r):
    if (x := get(r))[0] < 0:
        return pb.InferenceResponse(error=pb.TritonError("negative", pb.TritonError.INVALID_ARG))
    return reply(Y=x + (100 if (other := get(r, "B")) is None else other))
"""
REPEAT = """
def execute(self, requests):
    for request in requests:
        for number in range(get(request)[0]):
            request.get_response_sender().send(reply(Y=np.int32([number])))
            note(number)
        request.get_response_sender().send(flags=FINAL)
"""
FLOOD = "grow X=X > Y=large", "slow X=large > Y=Y"


def fill(folder):
    folder.python("grow", GROW)
    folder.python("slow", SHRINK)
    folder.python("add", ADD, inputs="X:INT32:-1 B?:INT32:-1")
    folder.python("rows", config="max_batch_size: 4")
    folder.python("repeat", REPEAT, DECOUPLED)
    folder.ensemble("flood", *FLOOD)
    folder.ensemble("capped", *FLOOD, config=parameters(max_requests_in_flight=1, max_queue_size=3))
    folder.ensemble("longer", *FLOOD[:1], "slow X=large > Y=small", "add X=small > Y=Y")
    folder.ensemble("inner", "add X=X B=B > Y=sum", "rows X=sum > Y=Y", inputs="X:INT32:-1 B?:INT32:-1")
    folder.ensemble(
        "diamond",
        "inner X=left B=right > Y=Y",
        "inner X=X > Y=left",
        "add X=X B=X > Y=right",
        "slow X=X > Y=Z",
        outputs="Y:INT32:-1 Z:INT32:-1",
    )
    folder.ensemble("fan", "repeat X=X > Y=each", "repeat X=each > Y=inner", "add X=inner B=X > Y=Y")
    folder.ensemble(
        "single", "repeat X=X > Y=Y", config=parameters(max_requests_in_flight=1), scheduling="max_inflight_requests: 1"
    )
    folder.ensemble("chained", "single X=X > Y=each", "single X=each > Y=Y")
    folder.ensemble("held", "repeat X=X > Y=each", "slow X=each > Y=Y", scheduling="max_inflight_requests: 2")


def test_branches_nesting_and_optional_inputs(triton):
    assert triton.infer("diamond", ints(1, 2)).tolist() == [103, 106]
    assert triton.infer("inner", {"X": ints(1), "B": ints(5)}).tolist() == [6]


def test_branches_run_at_once_and_unasked_ones_do_not_run(triton):
    with triton.folder.shut("slow"):
        only = [tritonclient.grpc.InferRequestedOutput("Y")]
        assert triton.infer("diamond", ints(1), outputs=only).tolist() == [103]
        assert not triton.folder.notes("slow")
        with triton.folder.shut("add"):
            both = triton.start("diamond", ints(1))
            until(lambda: triton.folder.notes("slow") and triton.folder.notes("add"))
    assert both.result().as_numpy("Z").tolist() == [1]


def test_a_failing_step_gives_its_code(triton):
    assert failure(triton.infer, "inner", ints(-1)) == ("INVALID_ARGUMENT", "in ensemble 'inner', negative")


def test_streams_nest_in_order(triton):
    assert triton.all_responses("fan", ints(4)) == [[4], [4], [5], [4], [5], [6]]
    assert triton.all_responses("fan", ints(0)) == []


def test_a_stream_may_feed_the_ensemble_that_makes_it(triton):
    assert triton.all_responses("chained", ints(12)) == [[inner] for outer in range(12) for inner in range(outer)]


def test_with_no_settings_requests_wait_in_front_as_they_came(triton):
    with triton.folder.shut("slow"):
        futures = [triton.start("flood", ints(4)) for _ in range(60)]
        until(lambda: (load := triton.load("flood"))["queued"] + load["in_flight"] == 60 and load["tensor_bytes"])
        load = triton.load("flood")
        assert load["in_flight"] <= 8 and load["tensor_bytes"] < 33 * MIB and load["input_bytes"] < 3 * MIB
        assert triton.infer("inner", ints(1)).tolist() == [101]
    assert all(future.result().as_numpy("Y").tolist() == [4] for future in futures)


def test_the_queue_has_a_size_priorities_deadlines_and_cancellation(triton):
    def queue(id, **more):
        return triton.queue("capped", ints(1), request_id=id, **more)

    with triton.folder.shut("slow"):
        futures = [queue("first"), queue("usual")]
        assert failure(queue("late", timeout=20_000).result) == ("UNAVAILABLE", "Request timeout expired")
        gone, urgent = queue("gone"), queue("urgent", priority=1)
        assert "Exceeds maximum queue size" in failure(queue("extra").result)[1]
        gone.call.cancel()
        until(lambda: triton.load("capped")["queued"] == 2)
    assert all(future.result() for future in (*futures, urgent))
    assert triton.folder.notes("slow") == [["first"], ["urgent"], ["usual"]]


def test_a_limit_in_bytes_holds_and_one_request_over_it_still_finishes(triton):
    triton.infer("flood", ints(4))
    triton.put("models/flood/limits", max_requests_in_flight=50, max_intermediate_bytes=9 * MIB)
    with triton.folder.shut("slow"):
        futures = [triton.queue("flood", ints(4)) for _ in range(6)]
        until(lambda: triton.load("flood")["tensor_bytes"] > 8 * MIB)
        assert triton.load("flood")["in_flight"] == 2
        triton.put("models/flood/limits", max_intermediate_bytes=1)
    assert all(future.result() for future in futures)
    triton.web.delete("/v2/models/flood/limits")


def test_a_jump_in_size_slows_admission(triton):
    triton.put("models/flood/limits", max_requests_in_flight=40, max_intermediate_bytes=50 * MIB)
    for _ in range(40):
        triton.infer("flood", ints(1))
    with triton.folder.shut("slow"):
        with triton.folder.shut("grow"):
            futures = [triton.queue("flood", ints(20)) for _ in range(30)]
            assert triton.load("flood")["in_flight"] == 30
        until(lambda: not triton.load("grow")["in_flight"] and triton.load("flood")["tensor_bytes"] > 40 * MIB)
        assert triton.load("flood")["tensor_bytes"] < 61 * MIB
    assert all(future.result().as_numpy("Y").tolist() == [20] for future in futures)
    triton.web.delete("/v2/models/flood/limits")


def test_a_tensor_is_freed_at_its_last_use(triton):
    with triton.folder.shut("add"):
        future = triton.start("longer", ints(8))
        until(lambda: triton.folder.notes("add"))
        assert triton.load("longer")["tensor_bytes"] < MIB
    assert future.result().as_numpy("Y").tolist() == [108]


@pytest.mark.parametrize("leaves", [False, True])
def test_max_inflight_requests_slows_a_decoupled_producer(triton, leaves):
    with triton.stream() as take:
        with triton.folder.shut("slow"), triton.folder.shut("repeat"):
            triton.send("held", ints(300))
            until(lambda: triton.load("slow")["queued"] == 1)
            for _ in range(20):
                assert triton.load("slow")["queued"] == 1 and len(triton.folder.notes("repeat")) <= 4
        answers = [take().as_numpy("Y")[0] for _ in range(5 if leaves else 300)]
    assert np.array_equal(answers, range(len(answers)))
    until(lambda: not triton.load("repeat")["in_flight"])
