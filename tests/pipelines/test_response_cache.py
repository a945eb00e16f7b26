"""The response cache. The models answer with a count of their executions, so a repeated answer is a hit."""

import random

import numpy as np
import pytest
import tritonclient.grpc

from forebay.memory.repository_accounts import RepositoryAccount
from forebay.pipelines.request import InferResponse
from forebay.pipelines.response_cache.store import CachedResponse, ResponseCache
from forebay.pipelines.tensors import from_array
from tests.support.repository import DECOUPLED, failure, ints, tensors
from tests.support.server import PATIENCE, until

FLAGS = ["--model-control-mode", "explicit", "--load-model", "*", "--response-cache-size", "8MiB"]
CACHED = "response_cache { enable: true }\n"
COUNTING = """
count = START

def answer(self, request):
    self.count += 1
    if get(request).flat[0] < 0:
        return pb.InferenceResponse(error=pb.TritonError(f"failure {self.count}"))
    counts = np.full(get(request).size, self.count, np.int32)
    return pb.InferenceResponse([pb.Tensor("Y", counts), pb.Tensor("Z", counts)], parameters={"count": self.count})
"""
LARGE = np.arange(300_000, dtype=np.int32)


def counting(folder, name, config="", start=0, inputs="X:INT32:-1"):
    folder.python(name, COUNTING.replace("START", str(start)), config, inputs, outputs="Y:INT32:-1 Z:INT32:-1")


def fill(folder):
    counting(folder, "cached", CACHED + "max_batch_size: 4 dynamic_batching { preserve_ordering: true }")
    counting(folder, "flat", CACHED, inputs="X:INT32:-1 A?:INT32:-1,-1 B?:INT32:-1,-1")
    counting(folder, "member")
    folder.ensemble("inner", "member X=X > Y=Y")
    folder.ensemble("outer", "inner X=X > Y=Y", config=CACHED)
    folder.ensemble("around", "flat X=X > Y=Y")
    once = """
    def execute(self, requests):
        for request in requests:
            request.get_response_sender().send(reply(Y=np.frombuffer(os.urandom(8), np.int32)), FINAL)
    """
    folder.python("stream", once, DECOUPLED)
    folder.ensemble("streaming", "stream X=X > Y=Y", config=CACHED)


def count(triton, model, x, **more):
    return triton.infer(model, x, **more).flat[0]


def test_a_repeat_is_a_hit_over_either_protocol_and_is_counted_as_in_triton(triton):
    first = triton.start("flat", ints(1, 2)).result(PATIENCE)
    body = {"id": "other", "parameters": {"priority": 2, "timeout": 10**9}}
    body["inputs"] = [{"name": "X", "datatype": "INT32", "shape": [2], "data": [1, 2]}]
    before = triton.http.get_inference_statistics("flat")["model_stats"][0]
    again = triton.web.post("/v2/models/flat/infer", json=body).json()
    assert again["outputs"][0]["data"] == first.as_numpy("Y").tolist()
    assert (again["id"], again["parameters"]) == ("other", {"count": first.as_numpy("Y")[0]})
    after = triton.http.get_inference_statistics("flat")["model_stats"][0]
    counts = {name: each["count"] for name, each in after["inference_stats"].items()}
    grown = {name for name, each in before["inference_stats"].items() if counts[name] > each["count"]}
    assert grown == {"success", "queue", "cache_hit"}
    assert after["inference_count"] == after["execution_count"] == counts["cache_miss"] > 0
    assert triton.server.metric("nv_cache_num_hits_per_model", model="flat", version="1") == counts["cache_hit"]
    assert triton.server.metric("nv_cache_num_misses_per_model", model="flat", version="1") == counts["cache_miss"]


def test_whatever_can_change_an_answer_is_in_the_key(triton):
    x, pair, none = ints(5), ints(1, 2).reshape(1, 2), ints().reshape(0, 2)
    requests = [
        *((inputs, {}) for inputs in (x, ints(6), LARGE, LARGE + (LARGE == 299_999))),
        *(({"X": x} | more, {}) for more in ({"A": pair}, {"B": pair}, {"A": pair.T}, {"A": pair, "B": none})),
        *((x, {"parameters": {"p": value}}) for value in (1, True, "1", 2)),
        (x, {"outputs": [tritonclient.grpc.InferRequestedOutput("Y")]}),
        (x, {"headers": {"authorization": "Bearer other"}}),
    ]
    first, second = ([count(triton, "flat", inputs, **more) for inputs, more in requests] for _ in range(2))
    assert len(set(first)) == len(requests)
    assert second == first


def test_errors_sequences_and_streams_are_not_cached(triton):
    assert count(triton, "outer", ints(3), sequence_id=7) != count(triton, "outer", ints(3), sequence_id=7)
    assert failure(triton.infer, "flat", ints(-1)) != failure(triton.infer, "flat", ints(-1))
    assert triton.all_responses("streaming", ints(1)) != triton.all_responses("streaming", ints(1))


def test_a_step_of_an_ensemble_uses_its_members_cache(triton):
    assert count(triton, "around", ints(8)) == count(triton, "around", ints(8))
    assert count(triton, "member", ints(8)) != count(triton, "member", ints(8))


def test_a_reload_of_a_members_member_drops_answers_even_those_under_way(triton):
    assert count(triton, "outer", ints(1)) == count(triton, "outer", ints(1)) < 1000
    with triton.folder.shut("member"):
        under_way = triton.queue("outer", ints(2))
        until(lambda: triton.folder.notes("member"))
        counting(triton.folder, "member", start=1000)
        triton.grpc.load_model("member")
    assert under_way.result(PATIENCE).as_numpy("Y")[0] < 1000
    assert triton.memory("response_cache") == 0
    assert min(count(triton, "outer", ints(1)), count(triton, "outer", ints(2))) > 1000


@pytest.mark.parametrize(("model", "shape"), [("flat", [-1]), ("cached", [1, -1])])
def test_hits_keep_their_places_on_a_stream(triton, model, shape):
    known = ints(40).reshape(shape)
    answer = count(triton, model, known)
    with triton.stream() as take:
        with triton.folder.shut(model):
            other = triton.start(model, known + 1)
            until(lambda: triton.folder.notes(model))
            for index, x in enumerate([known + 2, known, known, (LARGE + 40).reshape(shape), known, known + 3]):
                triton.send(model, x, request_id=str(index))
            until(lambda: triton.load(model)["queued"] == 3)
        results = [take() for _ in range(6)]
    other.result(PATIENCE)
    assert [each.get_response().id for each in results] == list("012345")
    assert [index for index, each in enumerate(results) if each.as_numpy("Y").flat[0] == answer] == [1, 2, 4]


def test_the_least_recently_used_go_when_the_cache_is_full(triton):
    def ask(index):
        return triton.http.infer("flat", tensors(tritonclient.http, {"X": LARGE + index})).as_numpy("Y")[-1]

    first = [ask(index) for index in (10, 11, 12)]  # Each answer takes 2.4 MB.
    assert ask(10) == first[0]
    ask(13)
    assert 6 << 20 < triton.memory("response_cache") <= 8 << 20
    assert (ask(10), ask(12)) == (first[0], first[2])
    assert ask(11) != first[1]


@pytest.mark.parametrize("max_size", [None, 1 << 30])
def test_the_cache_gives_way_to_every_charge(max_size):
    rng = random.Random(0)
    memory = RepositoryAccount(1 << 20)
    store = ResponseCache(memory, max_size)
    accounts = memory.inputs.share(), memory.tensors.share(), memory.models
    charges, most_cached = [], 0
    for index in range(2000):
        response = InferResponse({"Y": from_array(np.zeros(rng.randrange(30_000), np.uint8))})
        store.put(bytes([index % 256]), CachedResponse.of(response))
        if rng.random() < 0.55:
            charges.append(rng.choice(accounts).force(rng.randrange(50_000)))
        elif charges:
            charges.pop(rng.randrange(len(charges))).release()
        assert memory.used == sum(charge.size for charge in charges)
        assert memory.cached == sum(entry.size for entry in store._entries.values()) <= max(0, memory.free)
        most_cached = max(most_cached, memory.cached)
    assert memory.cached == 0 < memory.limit // 8 < most_cached
    assert max_size or most_cached <= memory.limit // 4
