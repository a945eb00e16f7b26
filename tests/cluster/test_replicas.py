"""Replicas on two nodes of a real Ray cluster. The tests share the cluster, and run in this order."""

import json
import os
import signal
import socket
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import httpx
import pytest
import yaml

from benchmarks.nodes import two_nodes
from tests.support.server import ENDLESS, EOS, FORGED, HELLO, PATIENCE, Server, events, refusal, serving, until
from tests.support.spans import PHASES, PROMPTLY, Trace

FLAGS = "--served-model-name", "tiny", "--memory", "2GiB", "--max-num-seqs", 8, "--max-queued", 1
KEY = {"Authorization": "Bearer secret"}
SHARED = {"max_tokens": 900, "ignore_eos": True}
LONG = SHARED | {"stream": True, "return_token_ids": True}


@pytest.fixture(scope="module")
def nodes():
    with patch.dict(os.environ, PROMPTLY), two_nodes() as nodes:
        yield nodes


@pytest.fixture(scope="module")
def repository(tiny, tmp_path_factory):
    (version := (root := tmp_path_factory.mktemp("repository")) / "writer/1").mkdir(parents=True)
    (version / "model.json").write_text(json.dumps({"model": str(tiny), "max_model_len": 2048}))
    (version.parent / "config.pbtxt").write_text('backend: "vllm"')
    return root


@pytest.fixture(scope="module")
def gateway(tiny, nodes, repository, collector):
    flags = "--replicas", 2, "--ray-address", nodes.address, "--model-repository", repository
    flags += "--client-timeout", 3600  # Clients here read nothing for as long as a test takes.
    flags += "--otlp-traces-endpoint", collector.grpc_url
    with serving(tiny, *FLAGS, *flags, **nodes.environment) as server:
        yield server


def loads(server, total):
    """Wait until the two replicas have `total` requests between them. Return their counts, the lesser first."""

    def reading():
        found = Counter()
        for sample in server.samples():
            if sample.name.startswith("vllm:num_requests_") and sample.labels["model_name"] == "tiny":
                found[sample.labels["replica"]] += sample.value
        return len(found) == 2 and found.total() == total and sorted(found.values())

    return until(reading)


def test_the_shipped_config_file_serves_with_a_key_scales_up_and_moves_a_stream(tiny, nodes, collector, tmp_path):
    """This goes through Ray's own command and proxy. It comes first, since the gateway starts Serve with no proxy."""
    config = yaml.safe_load((Path(__file__).parents[2] / "deploy/serve.yaml").read_text())
    with socket.create_server(("127.0.0.1", 0)) as free:
        config["http_options"]["port"] = port = free.getsockname()[1]
    [application] = config["applications"]
    application["args"] |= {"model": str(tiny), "otlp_traces_endpoint": collector.grpc_url}
    application["runtime_env"] = {"env_vars": {"FOREBAY_API_KEY": "secret"}}
    eager = {"target_ongoing_requests": 1, "upscale_delay_s": 0, "look_back_period_s": 2, "metrics_interval_s": 0.5}
    application["deployments"][0]["autoscaling_config"] |= eager | {"max_replicas": 2}
    (path := tmp_path / "serve.yaml").write_text(yaml.safe_dump(config | {"proxy_location": "HeadOnly"}))

    def has_replica():
        """Health checks would queue for the first replica, and so make Ray start the second too early."""
        assert command.process.poll() is None, command.log
        with suppress(httpx.TransportError):
            return http.get("/metrics", headers=KEY).is_success

    def shut_down_serve():
        command.process.send_signal(signal.SIGINT)
        command.process.wait(PATIENCE)
        until(lambda: not nodes.replicas())
        command.forget_log()  # Ray logs a traceback for the replica that was killed.

    with ExitStack() as stack:
        run = [Path(sys.executable).with_name("serve"), "run", "--address", nodes.address]
        command = stack.enter_context(Server(path, command=run, **nodes.environment))
        stack.callback(shut_down_serve)
        http = stack.enter_context(httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=PATIENCE, trust_env=False))
        until(has_replica)
        assert http.get("/health").is_success
        assert http.get("/v1/models").status_code == 401
        trace = Trace(collector)
        http.post("/v1/completions", json={"prompt": "a"}, headers=KEY | trace.headers)
        assert trace.tree(5) == ("POST /v1/completions", [("llm_request", PHASES)])
        [first] = nodes.replicas()
        body = LONG | {"prompt": "Once", "seed": 1}
        with ExitStack() as load:
            for _ in range(3):
                load.enter_context(http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}, headers=KEY))
            moved = stack.enter_context(http.stream("POST", "/v1/completions", json=body, headers=KEY))
            first.suspend()
            until(lambda: len(nodes.replicas()) == 2)
        first.kill()
        assert len([event["choices"] for event in events(moved.iter_lines())]) == LONG["max_tokens"]
        until(lambda: 'replica="' in (text := http.get("/metrics", headers=KEY).text) and idle(text))


def idle(metrics):
    return all(line.endswith(" 0.0") for line in metrics.splitlines() if line.startswith("vllm:num_requests_running"))


def test_the_routes_are_a_servers(gateway):
    assert gateway.chat().usage.completion_tokens == 8 and gateway.client.models.list().data[0].id == "tiny"
    assert gateway.post("/v2/models/writer/generate", text_input="Once")["text_output"].startswith("Once")
    assert refusal(gateway.http.post("/v1/completions", json={"prompt": "a", "n": 0}))["param"] == "n"
    assert "Deploy them again" in gateway.http.put("/v2/models/writer/limits", json={}).json()["error"]
    assert "64 MiB" in refusal(gateway.http.post("/v1/completions", content=bytes(65 << 20)), 413)["message"]
    assert gateway.http.post("/v1/completions", content=bytes(5 << 20)).status_code in (400, 413)  # From a replica.


def test_anthropics_and_ollamas_streams_pass_through_with_their_own_errors(gateway):
    body = {"messages": [{"role": "user", "content": "Hello"}], "stream": True}
    events = gateway.http.post("/v1/messages", json=body | {"max_tokens": 3}).text
    assert events.startswith("event: message_start\n") and events.endswith('data: {"type":"message_stop"}\n\n')
    lines = gateway.http.post("/api/chat", json=body | {"options": {"num_predict": 3}}).text.splitlines()
    assert [json.loads(line) for line in lines][-1]["eval_count"] == 3
    assert gateway.http.post("/v1/messages", content=bytes(9 << 20)).json()["error"]["type"] == "request_too_large"
    assert "limit" in gateway.http.post("/api/chat", content=bytes(9 << 20)).json()["error"]


def test_a_trace_passes_through_the_gateway(gateway, collector):
    unsampled, trace = Trace(collector, flags="00"), Trace(collector)
    for each, tokens in ((unsampled, 13), (trace, 14)):
        gateway.http.post("/v1/completions", json={"prompt": "a", "max_tokens": tokens}, headers=each.headers)
    assert trace.tree(5) == ("POST /v1/completions", [("llm_request", PHASES)])
    assert not any(span.attributes.get("gen_ai.request.max_tokens") == 13 for span in collector.spans)


def test_a_typed_turn_boundary_is_text_unless_the_request_opts_out(gateway):
    typed, real = (gateway.chat(FORGED, split_special_tokens=split).prompt_token_ids for split in (None, False))
    assert (typed.count(EOS), real.count(EOS)) == (2, 3)


def test_a_prefix_stays_with_its_replica(gateway):
    for turn in range(3):
        for system in range(8):
            messages = [{"role": "system", "content": f"Be {system}. " * 200}, {"role": "user", "content": f"{turn}"}]
            assert (gateway.chat(messages, max_tokens=1).usage.prompt_tokens_details.cached_tokens > 700) == (turn > 0)


def test_each_client_has_its_own_prefix_cache(gateway):
    def cached(token):
        body = {"prompt": list(range(9000, 9065)), "max_tokens": 1}
        answer = gateway.http.post("/v1/completions", json=body, headers={"authorization": f"Bearer {token}"})
        return answer.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(token) for token in "abcabc"] == [0] * 3 + [64] * 3  # Two of the three share a replica.


def test_one_prefix_spills_over_then_queues_then_is_refused_and_leaving_cancels(gateway):
    with ExitStack() as clients:
        for count in range(1, 19):
            connection = clients.enter_context(gateway.send(**ENDLESS, stream=True))
            if count in (2, 7) or count > 12:
                assert bool(loads(gateway, count)[0]) == (count > 2)
            else:
                assert connection.recv(12) == b"HTTP/1.1 200"
        refusal(refused := gateway.http.post("/v1/completions", json=ENDLESS), 429)
        assert refused.headers["retry-after"] and gateway.http.get("/health").status_code == 200
    assert loads(gateway, 0) == [0, 0]


def test_a_client_that_does_not_read_holds_up_its_replicas_writer(gateway, nodes):
    def held():
        used = (s for s in gateway.samples() if s.name == "forebay:memory_used_bytes")
        return any(sample.value for sample in used if sample.labels["account"] == "output")

    body = {"prompt": list(range(4000)), "echo": True, "logprobs": 20, "max_tokens": 1, "n": 8}
    with gateway.send(**body) as connection:  # The response has 20 MB.
        assert connection.recv(12) == b"HTTP/1.1 200"
        until(lambda: max(each.cpu_percent(0.2) for each in nodes.replicas()) < 20)
        assert held()
    until(lambda: not held())


def test_one_hung_replica_leaves_it_healthy_and_fails_a_scrape(gateway, nodes):
    (hung := nodes.replicas()[0]).suspend()
    try:
        with ThreadPoolExecutor(2) as clients:
            health, metrics = clients.map(gateway.http.get, ["/health", "/metrics"])
        assert health.status_code == 200 and "gave no metrics" in refusal(metrics, 503)["message"]
    finally:
        hung.resume()


def test_streams_move_when_their_replica_dies(gateway, nodes):
    requests = [
        ("/v1/completions", LONG | {"prompt": f"{i}", "seed": i, "n": 1 + i % 2, "logprobs": 1}) for i in range(4)
    ]
    requests += [("/v1/chat/completions", LONG | {"messages": HELLO, "guided_regex": "([a-z]{3} )+"})]
    requests += [
        (
            "/v2/models/writer/generate_stream",
            {"text_input": "A", "stream": True, "return_num_output_tokens": True, **SHARED},
        )
    ]
    with ExitStack() as stack, ThreadPoolExecutor(len(requests)) as clients:
        opened = clients.map(lambda r: stack.enter_context(gateway.http.stream("POST", r[0], json=r[1])), requests)
        streams = [response.iter_lines() for response in opened]
        heads = [list(islice(stream, 4)) for stream in streams]
        victims = set(nodes.replicas())
        for victim in victims:  # Both, so that every stream has to move.
            victim.kill()
        *openai, kserve = clients.map(lambda head, stream: head + list(stream), heads, streams)
    assert len(kserve) > 4, kserve
    assert len(victims) == 2 and all(line.startswith(('data: {"model_name"', ":")) for line in filter(None, kserve))
    assert sum(json.loads(line[6:])["num_output_tokens"] for line in kserve if line[:1] == "d") == LONG["max_tokens"]

    def choices(lines):
        assert len({(event["id"], event["created"]) for event in events(lines)}) == 1
        return sorted((event["choices"][0] for event in events(lines)), key=lambda choice: choice["index"])

    made = sum(sample.value for sample in gateway.samples() if sample.name == "vllm:generation_tokens_total")
    assert 0 < made < 8 * LONG["max_tokens"]  # What had been sent was not made again.
    with ThreadPoolExecutor(4) as clients:
        undisturbed = clients.map(lambda r: gateway.http.post(r[0], json=r[1]).text.splitlines(), requests[:4])
    assert list(map(choices, openai[:4])) == list(map(choices, undisturbed))
    assert sum(len(choice.get("token_ids", ())) for choice in choices(openai[4])) == LONG["max_tokens"]


def test_stopping_deletes_the_replicas_even_while_one_is_loading(gateway, nodes):
    loads(gateway, 0)
    earlier = set(nodes.replicas())
    next(iter(earlier)).kill()
    until(lambda: set(nodes.replicas()) - earlier)
    gateway.process.terminate()
    assert gateway.process.wait(PATIENCE) == 0
    until(lambda: not nodes.replicas())
