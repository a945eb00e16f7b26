"""Dynamic batching, queue policies, limits and resource pools. Models are held shut, so no test depends on speed."""

import re
from contextlib import ExitStack

import numpy as np
import pytest

from forebay.api.transport.http.connections import OVERFLOW_SLOTS
from tests.support.repository import failure, ints, parameters
from tests.support.server import FOREBAY, exchange, until

ROW = ints(1)[None]
POOLED = 'instance_group { count: 2 rate_limiter { resources { name: "card" count: 2 } } }'
FLAGS = ["--rate-limit-resource", "card:4"]
COMMAND = ["sh", "-c", 'ulimit -n 300 && exec "$@"', "sh", *FOREBAY, "serve"]


def fill(folder):
    def batching(name, settings):
        folder.python(name, config=f"max_batch_size: 4 dynamic_batching {{ {settings} }}")

    batching("batches", "")
    batching("patient", "preferred_batch_size: [3] max_queue_delay_microseconds: 600000000")
    batching(
        "levels",
        """priority_levels: 3 default_priority_level: 2
        default_queue_policy { max_queue_size: 2 allow_timeout_override: true }
        priority_queue_policy { key: 1 value { timeout_action: DELAY default_timeout_microseconds: 600000000
                                               allow_timeout_override: true } }""",
    )
    folder.python("alone")
    folder.python("left", config=POOLED)
    folder.python("right", config=POOLED)
    folder.ensemble("pooled", "alone X=X > Y=Y", config=parameters(resources="card:4"))


def finish(futures):
    for future in futures:
        future.result(60)


def test_a_batch_has_requests_of_one_shape_up_to_its_size(triton):
    shapes = {"first": (1, 1), "a": (1, 1), "b": (2, 1), "c": (2, 1), "d": (1, 1), "wide": (1, 2)}
    with triton.folder.shut("batches"):
        futures = [triton.queue("batches", np.zeros(shape, np.int32), request_id=id) for id, shape in shapes.items()]
    assert [future.result().as_numpy("Y").shape for future in futures] == list(shapes.values())
    assert triton.folder.notes("batches") == [["first"], ["a", "b"], ["c", "d"], ["wide"]]


def test_a_batch_waits_for_its_preferred_size(triton):
    finish([triton.queue("patient", ROW, request_id=id) for id in "abc"])
    assert triton.folder.notes("patient") == [["a", "b", "c"]]


def test_priorities_sizes_and_timeouts(triton):
    def queue(id, **more):
        return triton.queue("levels", np.zeros((4, 1), np.int32), request_id=id, **more)

    with triton.folder.shut("levels"):
        futures = [queue("first"), queue("low", priority=3), queue("usual"), queue("odd", priority=9)]
        assert failure(queue("extra").result) == (
            "UNAVAILABLE",
            "Exceeds maximum queue size, which is 2. Retry shortly.",
        )
        futures += [queue("delayed", priority=1, timeout=1), queue("high", priority=1)]
        # It fires while the only instance is busy.
        assert failure(queue("late", priority=3, timeout=20_000).result) == ("UNAVAILABLE", "Request timeout expired")
    finish(futures)
    assert [id for [id] in triton.folder.notes("levels")] == ["first", "high", "delayed", "usual", "odd", "low"]
    assert triton.server.metric("nv_inference_request_failure", model="levels", reason="REJECTED") == 2


def test_a_cancelled_request_leaves_the_queue(triton):
    with triton.folder.shut("alone"):
        first, second = (triton.queue("alone", ints(1), request_id=id) for id in "ab")
        second.call.cancel()
        until(lambda: not triton.load("alone")["queued"])
    finish([first])
    assert triton.folder.notes("alone") == [["a"]]


def test_limits_change_while_serving_and_lowering_one_aborts_nothing(triton):
    with triton.folder.shut("alone"):
        futures = [triton.queue("alone", ints(1)) for _ in range(4)]
        assert triton.put("models/alone/limits", max_queue_size=1)["limits"]["max_queue_size"] == 1
        assert failure(triton.infer, "alone", ints(1))[0] == "UNAVAILABLE"
        triton.put("models/alone/limits", max_queue_size=None, queue_timeout_microseconds=1000)
        assert failure(triton.infer, "alone", ints(1))[1] == "Request timeout expired"
        assert not any(triton.web.delete("/v2/models/alone/limits").json()["limits"].values())
    finish(futures)


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("models/alone/limits", {"max_requests_in_flight": 1}, "not a limit of this kind"),
        ("models/pooled/limits", {"max_requests_in_flight": 0}, ">= 1"),
        ("models/pooled/limits", {"most": 1}, "The limits are"),
        ("models/pooled/limits", [], "object"),
        ("resources/card", {"size": 0}, ">= 1"),
        ("resources/a b", {"size": 1}, "name"),
    ],
)
def test_a_wrong_limit(triton, path, body, cause):
    response = triton.web.put(f"/v2/{path}", json=body)
    assert response.status_code == 400 and cause in response.json()["error"]


def test_a_pool_is_shared_by_models_and_ensembles_and_can_be_resized(triton):
    def running():
        return [triton.load(model)["in_flight"] for model in ("left", "right", "pooled")]

    with triton.folder.shut("left"), triton.folder.shut("right"), triton.folder.shut("alone"):
        futures = [triton.queue(model, ints(1)) for model in ("left", "right", "left", "pooled")]
        assert running() == [1, 1, 0]
        assert triton.web.get("/v2/resources").json() == {"card": {"size": 4, "used": 4}}
        assert triton.put("resources/card", size=1) == {"size": 1, "used": 4}
        assert running() == [1, 1, 0]
        triton.put("resources/card", size=10)
        until(lambda: running() == [2, 1, 1])
        futures.append(triton.queue("right", ints(1)))
        assert running() == [2, 1, 1]
        assert triton.web.delete("/v2/resources/card").status_code == 200
        until(lambda: running() == [2, 2, 1])
        assert triton.web.get("/v2/resources/card").status_code == 404
    finish(futures)
    triton.put("resources/card", size=4)


def test_a_pool_can_be_created_and_joined_while_serving(triton):
    triton.put("resources/licence", size=1)
    for model in ("alone", "batches"):
        triton.put(f"models/{model}/limits", resources={"licence": 1})
    with triton.folder.shut("alone"):
        futures = [triton.queue("alone", ints(1)), triton.queue("batches", ROW)]
        assert triton.load("batches")["queued"] == 1
        triton.web.delete("/v2/models/batches/limits")
        finish(futures[1:])
    finish(futures)
    triton.web.delete("/v2/models/alone/limits")
    triton.web.delete("/v2/resources/licence")


def test_one_model_cannot_take_every_http_connection(triton):
    """The shares follow the number of connections that the limit on open files leaves, not the planned one."""
    connections = int(re.search(r"room for (\d+) connections", triton.server.log)[1]) - OVERFLOW_SLOTS
    share = connections * 7 // 8
    with triton.folder.shut("alone"), ExitStack() as sockets:
        for _ in range(share // 2):
            sockets.enter_context(triton.server.send("/v2/models/alone/generate", X=1))
        until(lambda: triton.load("alone")["queued"] == share // 2 - 1)
        start = {"X": 1, "parameters": {"sequence_id": 1, "sequence_start": True}}
        assert triton.web.post("/v2/models/alone/generate", json=start).status_code == 503  # The rest is for open ones.
        for _ in range(share - share // 2):
            sockets.enter_context(triton.server.send("/v2/models/alone/generate", X=1))
        until(lambda: triton.load("alone")["queued"] == share - 1)
        with triton.server.send("/v2/models/alone/generate", X=1) as extra:
            status, body = exchange(extra, b"")
        assert status == 503 and b"HTTP requests open" in body
        assert triton.web.post("/v2/models/batches/generate", json={"X": 1}).status_code == 200
        sockets.close()
        until(lambda: not triton.load("alone")["queued"])
