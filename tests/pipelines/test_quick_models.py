"""The work that is saved for quick models: requests sent ahead, polling, and JSON that is not read again."""

import asyncio
import json
import socket
from types import SimpleNamespace

import numpy as np
import pytest

from forebay.pipelines.request import InferRequest
from forebay.pipelines.tensors import from_array
from forebay.pipelines.workers import model as worker_model
from forebay.pipelines.workers.child import busy_poll
from tests.support.repository import ints, repository_in_process
from tests.support.server import PATIENCE, exchange

FLAGS = ["--model-control-mode", "explicit", "--load-model", "*"]
MOODY = """
def initialize(self, _):
    from forebay.pipelines.workers import wire
    self.wire = wire

def answer(self, request):
    mood = request.request_id().rstrip("0123456789")
    self.wire.MAX_QUICK_NS = 0 if mood == "slow" else 10**12  # The id decides this, so that the clock does not.
    if mood == "crash":
        os._exit(1)
    return reply(Y=get(request).repeat(20_000 if mood == "large" else 1))
"""


def fill(folder):
    folder.python("echo")


@pytest.mark.parametrize("second", ["quick", "slow", "large", "crash"])
def test_requests_that_were_sent_ahead_run_once_and_in_order(folder, monkeypatch, second):
    monkeypatch.setattr(worker_model, "MAX_AHEAD_SECONDS", 1e9)
    folder.python("moody", MOODY)
    ids = ["0", second, *map(str, range(2, 20))]

    def submit(model, number):
        model.submit(request := InferRequest({"X": from_array(ints(number))}, id=ids[number]))
        return request

    async def main(model):
        await submit(model, 0).next_response()  # The model has now been timed.
        with folder.shut("moody"):
            requests = [submit(model, number) for number in range(len(ids))]
            await asyncio.sleep(0)
            assert list(model.handles[0].instance.ahead) == requests[1 : 1 + worker_model.MAX_AHEAD]
            assert (len(model.queue), model.in_flight) == (len(ids) - 1, 1)
            requests[4].cancel()
        for number, request in enumerate(requests):
            if number != 4:
                response = await request.next_response()
                assert bool(response.error) == (request.id == "crash")
                assert response.error or set(response.outputs["Y"].array()) == {number}
        assert (len(model.queue), model.in_flight) == (0, 0)

    with repository_in_process(folder) as (runner, repository):
        runner.run(asyncio.wait_for(main(repository.find("moody")), PATIENCE))
    # Only among quick executions does a cancellation come too late to keep a request from the model.
    assert [id for [id] in folder.notes("moody")] == [id for id in ids if id != "4" or second == "quick"]


def test_repeated_json_is_checked_again_when_it_or_the_model_changes(triton):
    def infer(values, name="X"):
        tensor = {"name": name, "datatype": "INT32", "shape": [2], "parameters": {"binary_data_size": 8}}
        header = json.dumps({"inputs": [tensor]}).encode()
        head = b"POST /v2/models/echo/infer HTTP/1.1\r\nInference-Header-Content-Length: %d\r\n" % len(header)
        head += b"Content-Length: %d\r\n\r\n" % (len(header) + 8)
        status, body = exchange(connection, head + header + np.array(values, np.int32).tobytes())
        return json.loads(body)["outputs"][0]["data"] if status == 200 else json.loads(body)["error"]

    with triton.server.open_socket() as connection:
        assert [infer([1, 2]), infer([3, 4])] == [[1, 2], [3, 4]]
        assert "no input 'Z'" in infer([1, 2], name="Z")
        assert infer([5, 6]) == [5, 6]
        triton.folder.python("echo", inputs="X:INT32:3")
        triton.grpc.load_model("echo")
        assert "takes [3]" in infer([5, 6])


def test_a_worker_polls_only_briefly_under_dense_traffic_and_on_a_free_core(monkeypatch):
    clock = SimpleNamespace(ns=0, yield_ns=100_000)

    def sched_yield():
        clock.ns += clock.yield_ns

    def wait(sleep_ns=0, commands=()):
        """Return how long the worker polled."""
        started_ns = clock.ns
        poll.begin_wait(commands)
        polled_ns = clock.ns - started_ns
        clock.ns += sleep_ns
        poll.end_wait()
        return polled_ns

    monkeypatch.setattr(busy_poll, "time", SimpleNamespace(monotonic_ns=lambda: clock.ns))
    monkeypatch.setattr(busy_poll, "os", SimpleNamespace(sched_yield=sched_yield))
    ours, theirs = socket.socketpair()
    with ours, theirs:
        poll = busy_poll.BusyPoll(ours)
        assert [wait(10**6), wait(10**6), wait(), wait(commands=[1])] == [0, 0, 0, 0]
        assert [wait(), wait()] == [busy_poll.MAX_POLL_NS, 0]
        clock.yield_ns = 3_000_000
        assert [wait(), wait(), wait(), wait(busy_poll.PAUSE_NS), wait(), wait()] == [3_000_000, 0, 0, 0, 0, 3_000_000]
