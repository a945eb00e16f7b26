import json
import random
import re
import time
from collections import Counter, defaultdict, deque
from datetime import datetime

import pytest

from forebay import BatchManager, BatchManagerStatus, FinishReason, Request, Sampling, StartupError
from tests.support.embedded import ENDLESS, SMALL, engine_of, greedy, leaving_nothing, wait_until_idle
from tests.support.server import PATIENCE, until

SUCCESS, FAILED, NO_WORK, TERMINATE = BatchManagerStatus
INPUT, LAST = [300], 2**64 - 1
"""An input of one token is never cut into chunks, so iterations do not depend on the machine's speed."""
KEYS = {"Timestamp", "Iteration Counter", "Active Request Count", "Max Request Count", "Scheduled Requests"}
KEYS |= {"Context Requests", "Total Context Tokens", "Tokens per KV cache block"}
KEYS |= {f"Runtime {kind} Memory Usage" for kind in ("CPU", "GPU", "Pinned")}
KEYS |= {f"{kind} KV cache blocks" for kind in ("Max", "Free", "Used")}


class Client:
    """Hands over one batch at each call, and records all that it is told."""

    def __init__(self, *batches):
        self.batches, self.stops = deque(batches), set()
        self.capacities, self.stats, self.responses = [], [], defaultdict(list)

    def start(self, model, kind=BatchManager, **options):
        callbacks = self.get, self.send, self.poll, self.record
        self.manager = kind(model, *callbacks, terminate_request_id=LAST, **{"speculate": "off"} | SMALL | options)
        return self.manager

    def get(self, capacity):
        self.capacities.append(capacity)
        return self.batches.popleft() if self.batches else []

    def send(self, id, output, final, error):
        assert (output is None) == bool(error) and (final or not error)
        self.responses[id].append((output, final, error))

    def poll(self):
        return self.stops

    def record(self, text):
        self.stats.append(json.loads(text))

    def finals(self, id):
        return [(output, error) for output, final, error in self.responses[id] if final]

    def column(self, key):
        return [record[key] for record in self.stats]


@pytest.fixture(autouse=True)
def tidy(tiny):
    with leaving_nothing():
        yield


def test_requests_are_answered_until_the_terminating_one(tiny, fake_engine):
    requests = [Request(INPUT, greedy(3), id=5), Request(INPUT, greedy(2), id=0, streaming=True)]
    client = Client(requests, [Request(id=LAST)], [Request(INPUT, id=9)])
    assert client.start(tiny, max_num_seqs=8).wait_until_terminate(PATIENCE) is SUCCESS
    [(whole, _)] = client.finals(5)
    assert whole.output_ids[:1] == INPUT and len(client.responses[5]) == 1
    assert [(o.output_ids, final) for o, final, _ in client.responses[0]] == [
        ([whole.output_ids[1]], False),
        ([whole.output_ids[2]], True),
    ]
    assert client.capacities[0] == 8 and set(client.responses) == {0, 5} and client.manager.num_active_requests == 0
    assert all(set(record) == KEYS | {"Generation Requests", "MicroBatch ID"} for record in client.stats)
    assert client.column("Iteration Counter") == [0, 1, 2]
    assert client.column("Active Request Count") == client.column("Used KV cache blocks") == [2, 2, 1]
    assert (client.column("Total Context Tokens"), client.column("Generation Requests")) == ([2, 0, 0], [0, 2, 1])
    assert (
        abs(datetime.strptime(client.stats[0]["Timestamp"], "%m-%d-%Y %H:%M:%S") - datetime.now()).total_seconds() < 600
    )
    assert client.manager.shutdown() is SUCCESS


@pytest.mark.parametrize("policy", ["max-utilization", "guaranteed-no-evict"])
def test_lockstep(tiny, fake_engine, policy):
    lengths = [4, 2, 1, 2]
    client = Client([*(Request(INPUT, greedy(n), id=id) for id, n in enumerate(lengths)), Request(id=LAST)])
    options = {"batching": "lockstep", "scheduler_policy": policy, "exclude_input_in_output": True}
    client.start(tiny, max_num_seqs=2, **options).wait_until_terminate(PATIENCE)
    assert [len(client.finals(id)[0][0].output_ids) for id in range(4)] == lengths
    assert set(client.stats[0]) == KEYS | {"Total Generation Tokens", "Empty Generation Slots"}
    assert client.column("Scheduled Requests") == client.column("Total Generation Tokens") == [2, 2, 1, 1, 2, 1]
    assert client.column("Empty Generation Slots") == [0, 0, 1, 1, 0, 1]


def test_bad_requests_and_duplicates_harm_nobody_and_ids_can_be_used_again(tiny, fake_engine, caplog):
    good = Request(INPUT, greedy(5), id=1)
    bad = [Request(INPUT, beam_width=0, id=2), Request(INPUT), Request(INPUT, id=-1), Request(INPUT, id=LAST), "junk"]
    client = Client([good, good, *bad])
    with client.start(tiny):
        until(lambda: len(client.finals(1)) == 2)
        client.batches.append([good])
        until(lambda: len(client.finals(1)) == 3)
    (_, duplicate), first, again = client.finals(1)
    assert "in use" in duplicate and first == again and len(first[0].output_ids) == 6
    for id, cause in {2: "beam_width", None: "must be from 0", -1: "must be from 0", LAST: "terminate"}.items():
        [(_, error)] = client.finals(id)
        assert cause in error
    assert "gave a str" in caplog.text


def test_a_stop_signal_ends_a_request_without_an_error(tiny, fake_engine):
    client = Client([Request(INPUT, ENDLESS, id=1, streaming=True), Request(INPUT, ENDLESS, id=2)])
    with client.start(tiny) as manager:
        until(lambda: client.responses[1])
        client.stops = {1, 77}
        until(lambda: client.finals(1))
        assert manager.num_active_requests == 1
        client.stops = {2}
    for id in (1, 2):
        [(output, error)] = client.finals(id)
        assert (output.finish_reason, error) == (FinishReason.CANCELLED, "")


def test_the_engine_finishes_while_a_callback_is_stuck_and_every_iteration_is_replayed(tiny, fake_engine):
    calls = []

    class Hooked(BatchManager):
        def on_forward_start(self, iteration, request_ids):
            wait_until_idle(self)
            calls.append(("start", iteration, request_ids))

        def on_forward_end(self, iteration, request_ids):
            calls.append(("end", iteration, request_ids))

    client = Client([Request(INPUT, greedy(300), id=4, streaming=True), Request(id=LAST)])
    client.start(tiny, Hooked).wait_until_terminate(PATIENCE)
    assert calls == [(when, iteration, [4]) for iteration in range(300) for when in ("start", "end")]
    assert client.column("Iteration Counter") == list(range(300)) and len(client.responses[4]) == 300


def test_the_steps_return_status_codes(tiny, fake_engine):
    seen = defaultdict(set)

    def noted(name):
        def step(self):
            seen[name].add(status := getattr(BatchManager, name)(self))
            return status

        return step

    names = ["fetch_new_requests", "return_completed_requests", "poll_stop_signals", "return_batch_manager_stats"]
    client = Client([], 7, [Request(INPUT, ENDLESS, id=1)])
    with client.start(tiny, type("Noting", (BatchManager,), {name: noted(name) for name in names})) as manager:
        until(lambda: client.stats)
        client.stops = {1}
        until(lambda: client.finals(1))
        client.batches.append([Request(id=LAST)])
        manager.wait_until_terminate(PATIENCE)
    assert [seen[name] for name in names] == [set(BatchManagerStatus), *[{SUCCESS, NO_WORK}] * 3]
    assert list(map(int, (SUCCESS, FAILED, NO_WORK, TERMINATE))) == [0, 1, 2, 3]


@pytest.mark.parametrize("ending", ["shutdown", "from a callback", "engine killed", "step raises"])
def test_one_final_response_each_whatever_happens(tiny, ending, request):
    if ending != "engine killed":
        request.getfixturevalue("fake_engine")
    rng, given, ended = random.Random(ending), [], []

    def mishap():
        if rng.random() < 0.03:
            raise rng.choice([ValueError, SystemExit, KeyboardInterrupt])

    class Unruly(Client):
        def get(self, capacity):
            if ended and ending == "from a callback":
                self.manager.shutdown()
            for _ in range(rng.randint(0, min(capacity + 1, 2))):
                mishap()
                given.append(len(given))
                sampling = Sampling(max_tokens=rng.randint(0, 30), seed=1)
                yield Request(INPUT, sampling, id=given[-1], streaming=rng.random() < 0.5)

        def send(self, *response):
            super().send(*response)
            mishap()

        def poll(self):
            mishap()
            return {len(given) - rng.randrange(40)}

        def record(self, text):
            mishap()

    class Fragile(BatchManager):
        def return_completed_requests(self):
            assert not (ended and ending == "step raises")
            return super().return_completed_requests()

    client = Unruly()
    with client.start(tiny, Fragile, max_num_seqs=6, max_queued=3, exclude_input_in_output=True) as manager:
        until(lambda: len(given) > 150)
        ended.append(True)
        if ending == "engine killed":
            engine_of(manager).kill()
            time.sleep(0.2)
        elif ending != "shutdown":
            assert manager.wait_until_terminate(PATIENCE) is (FAILED if ending == "step raises" else SUCCESS)
    assert [[final for _, final, _ in client.responses[id]].index(True) + 1 for id in given] == [
        len(client.responses[id]) for id in given
    ]
    outputs = [[token for o, _, _ in client.responses[id] if o for token in o.output_ids] for id in given]
    assert all(ids == max(outputs, key=len)[: len(ids)] for ids in outputs)
    assert {"LENGTH", "CANCELLED", "error"} <= {
        o.finish_reason.name if o else "error" for id in given for o, _ in client.finals(id)
    }


def test_the_layer_profile(tiny):
    def profile_of(id):
        client.batches.append([Request(range(500), greedy(30, cache_salt=str(id)), id=id)])
        until(lambda: client.finals(id))
        head, *lines = manager.get_layer_profile_info().splitlines()
        assert head == "=== Per-layer Profile ==="
        return {
            name: float(ms) for ms, name in (re.fullmatch(r" *(\d+\.\d\d) ms  (.+)", line).groups() for line in lines)
        }

    client = Client()
    with client.start(tiny) as manager:
        assert profile_of(0) == {"Total": 0}
        manager.set_layer_profiler()
        layers = profile_of(1)
        manager.set_layer_profiler(False)
        assert profile_of(2) == {"Total": 0}
    some = [
        "layer 0: attention",
        "model.layers.0.mlp.gate_proj+up_proj",
        "layer 1: attention",
        "lm_head",
        "Total",
    ]
    assert [name for name in layers if name in some] == some
    assert layers.pop("Total") == pytest.approx(sum(layers.values()), abs=0.2) and all(layers.values())


@pytest.mark.parametrize("name", ["FOREBAY", "TLLM", "TLLM_GPTM"])
def test_a_trace_holds_the_chosen_iterations(tiny, tmp_path, monkeypatch, caplog, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(f"{name}_PROFILE_START_STOP", "0, 3-4,9-99")
    Client([Request(INPUT, greedy(10), id=1), Request(id=LAST)]).start(tiny).wait_until_terminate(PATIENCE)
    [trace] = tmp_path.glob("forebay-trace-*.json")
    events = json.loads(trace.read_text())
    steps = [event for event in events if event["name"].startswith("iteration")]
    assert [step["name"] for step in steps] == [f"iteration {number}" for number in (0, 3, 4, 9)]
    assert set(Counter(event["name"] for event in events if event not in steps).values()) == {4}
    for event in events:
        assert any(s["ts"] <= event["ts"] and event["ts"] + event["dur"] <= s["ts"] + s["dur"] for s in steps)
    assert ("old name" in caplog.text) == (name == "TLLM_GPTM")


@pytest.mark.parametrize("value", ["x", "5-2", "1-", "-3"])
def test_a_bad_list_of_iterations_is_refused(tiny, fake_engine, monkeypatch, value):
    monkeypatch.setenv("FOREBAY_PROFILE_START_STOP", value)
    with pytest.raises(StartupError, match="such as 0,10-20"):
        Client().start(tiny)
