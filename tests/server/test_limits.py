"""What a server does at the limits of a small memory budget. benchmarks/memory shows that the budget then holds."""

import json
import re
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.client import parse_headers

import pytest

from forebay.api.transport.http.connections import OVERFLOW_SLOTS
from forebay.config.sizes import parse_size
from forebay.memory.limits import GRPC_ACCOUNTS, HTTP_ACCOUNTS, MODEL_ACCOUNTS, STREAM_BYTES
from forebay.runtime.errors import StartupError
from tests.support.checkpoints import SMOL, hub_folder
from tests.support.server import PATIENCE, exchange, forebay, plan, refusal, serving, until
from tests.support.tgis import EXHAUSTED, connect, failure, pb

LENGTH = 1024
HEAVIEST = {"prompt": "a", "n": 128, "logprobs": 20, "max_tokens": LENGTH - 1, "ignore_eos": True}
FLAGS = ["--memory", "600MiB", "--max-model-len", LENGTH, "--threads", 1, "--grpc-port", 0]


@pytest.fixture(scope="module")
def small(tiny):
    """No client times out here before a test would, so a timeout cannot be what makes a test pass."""
    with serving(tiny, *FLAGS, "--client-timeout", 2 * PATIENCE, "--log-requests") as server:
        yield server


@pytest.fixture(autouse=True)
def accounts_return_to_idle(small):
    yield
    small.wait_until_idle()
    until(lambda: small.metric("forebay:memory_used_bytes", account="connections") <= 2 * 128 << 10)


def stated(server, pattern):
    return parse_size(re.search(pattern, server.log)[1].replace(",", ""))


def test_the_plan_is_printed_and_served_and_needs_only_the_config(small, tiny, tmp_path):
    planned = {s.labels["account"]: s.value for s in small.samples() if s.name == "forebay:memory_planned_bytes"}
    assert 599 << 20 < sum(planned.values()) <= small.metric("forebay:memory_budget_bytes") == 600 << 20
    assert all(f"\n  {name} " in small.log for name in planned.keys() - {"kv"})
    (tmp_path / "config.json").write_bytes((tiny / "config.json").read_bytes())
    status, output, _ = forebay("plan", tmp_path, *FLAGS)
    assert status == 0
    for name in ("weights", "workspace", "output"):
        assert re.search(f"  {name} .*", output)[0] in small.log
    runtimes = [int(re.search(r"runtime +(\d+) MiB", text)[1]) for text in (output, small.log)]
    assert runtimes[0] == pytest.approx(runtimes[1], rel=0.25)


def test_a_plan_for_a_model_larger_than_this_machine(tmp_path):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
    sizes |= {"num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 131072}
    config = json.loads((hub_folder(SMOL) / "config.json").read_text()) | sizes | {"tie_word_embeddings": False}
    (tmp_path / "config.json").write_text(json.dumps(config))
    output = plan(tmp_path, "--memory", "256GiB")
    assert re.search(r"weights +98\.\d\d GiB", output) and "131072 tokens" in output
    assert "does not fit" in plan(tmp_path, "--memory", "128GiB")
    with pytest.raises(StartupError, match="Set --memory"):
        plan(tmp_path, "--memory", "64GiB")


def test_what_could_never_fit_is_refused_at_once(small):
    assert (
        "raise --memory"
        in refusal(small.http.post("/v1/completions", json=HEAVIEST | {"prompt": ["a"] * 2, "min_tokens": LENGTH - 1}))[
            "message"
        ]
    )
    text = "a" * (stated(small, r"each text up to (.*)") + 1024)
    for path, body in (("/tokenize", {"prompt": text}), ("/v1/chat/completions", {"messages": [{"role": text * 5}]})):
        assert "this server's limit" in refusal(small.http.post(path, json=body))["message"]
    assert "values" in refusal(small.http.post("/detokenize", json={"tokens": [1] * 400_000}), 413)["message"]
    with connect(small) as client:
        details = {"input_tokens": True, "token_logprobs": True, "top_n_tokens": 20}
        assert "reply would be over" in failure(EXHAUSTED, client.batch, [" a" * 1000] * 16, new=1, response=details)


def test_what_fits_later_waits_while_small_requests_pass_and_the_kv_pool_gives_way(small):
    lent = sum(
        s.value
        for s in small.samples()
        if s.name == "forebay:memory_planned_bytes"
        and s.labels["account"] in MODEL_ACCOUNTS | HTTP_ACCOUNTS | GRPC_ACCOUNTS
    )
    with ThreadPoolExecutor(1) as pool, small.send(**HEAVIEST | {"n": 100}) as first:
        until(lambda: small.metric("num_requests_running") == 100)
        assert small.metric("forebay:memory_lent_bytes") <= lent - small.charged()["output"]
        second = pool.submit(small.post, "/v1/completions", **HEAVIEST | {"stop": list("aeiou")})
        until(lambda: small.metric("forebay:memory_waiting", account="output") == 1)
        assert len(small.ids()) == 16 and not second.done()
        first.close()
        assert len(second.result()["choices"]) == 128
    until(lambda: small.metric("forebay:memory_lent_bytes") > lent - (32 << 20))


def test_connections_past_the_limit(small):
    post = b'POST /tokenize HTTP/1.1\r\nContent-Length: 15\r\n\r\n{"prompt": "a"}'
    with ExitStack() as stack:
        # Each owes a body, so none is idle.
        for _ in range(stated(small, r"(\S+) over HTTP")):
            stack.enter_context(small.open_socket()).sendall(
                b"POST /tokenize HTTP/1.1\r\nContent-Length: 999999\r\n\r\n"
            )
        for _ in range(2 * OVERFLOW_SLOTS):
            with small.open_socket() as connection:
                status, body = exchange(connection, post)
        assert status == 429 and "no room for another connection" in json.loads(body)["error"]["message"]
        assert small.http.get("/health").status_code == 200
    with ExitStack() as stack:
        for _ in range(600):
            stack.enter_context(small.open_socket())
        until(lambda: small.http.post("/tokenize", json={"prompt": "Silent ones give way."}).status_code == 200)


def test_grpc_calls_past_the_limit(small):
    limit = stated(small, r"(\S+) gRPC calls")
    with connect(small) as first, connect(small) as second:
        watches = [first.channel.unary_stream("/grpc.health.v1.Health/Watch")(b"") for _ in range(limit)]
        assert all(next(watch) for watch in watches)
        assert f"{limit} calls open" in failure(EXHAUSTED, second.info)


def test_stalled_uploads_block_no_small_request_and_leave_the_queue_with_their_clients(small):
    def waiting():
        return small.metric("forebay:memory_waiting", account="bodies")

    with ExitStack() as stack:
        for _ in range(20):
            head = b"POST /tokenize HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n5000\r\n"
            stack.enter_context(small.open_socket()).sendall(head + b" " * 0x5000)
        until(lambda: waiting() > 10)
        assert small.http.post("/tokenize", content=iter([b'{"prompt":', b'"a"}'])).json()["count"] == 1
        before = waiting()  # That request came after all 20 uploads, so the count has stopped rising.
        with small.open_socket() as connection:
            connection.sendall(b"POST /tokenize HTTP/1.1\r\nContent-Length: 999999\r\n\r\n" + b" " * 17_000)
            before = until(lambda: (count := waiting()) > before and count)
        until(lambda: waiting() < before)


def test_a_refusal_that_cannot_be_sent_does_not_keep_its_body(small):
    """Each client leaves a long answer unread, so that the refusal of its next request has to wait."""
    body = json.dumps({"prompt": "🌊" + "a" * 1_000_000}, ensure_ascii=False).encode()
    head = b"POST /tokenize HTTP/1.1\r\nX-Request-Id: refused\r\nContent-Length: %d\r\n\r\n" % len(body)

    def finished(request_id):
        return small.log.count(f"[{request_id}]")

    with ExitStack() as stack:
        clients = [stack.enter_context(socket.socket()) for _ in range(40)]
        for client in clients:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
            client.settimeout(PATIENCE)
            client.connect(small.address)
            client.sendall(b"GET /openapi.json HTTP/1.1\r\nX-Request-Id: unread\r\n\r\n")
        until(lambda: finished("unread") == len(clients))
        for client in clients:
            client.sendall(head + body)
        until(lambda: not small.charged())
        assert small.metric("forebay:memory_growth_bytes") < 80 << 20  # Keeping them would take 160 MiB more.
        assert not finished("refused")

        with clients[0].makefile("rb") as stream:
            assert stream.readline().startswith(b"HTTP/1.1 200")
            stream.read(int(parse_headers(stream)["content-length"]))
            assert stream.readline().startswith(b"HTTP/1.1 400")
        until(lambda: finished("refused") == 1)


def test_silent_grpc_calls_block_nobody_and_keep_alive_pings_do_no_harm(small):
    pings = [("grpc.keepalive_time_ms", 200), ("grpc.http2.max_pings_without_data", 0)]
    with connect(small, options=pings) as client, ExitStack() as stack:
        watch = client.channel.unary_stream("/grpc.health.v1.Health/Watch")(b"")
        stack.callback((done := threading.Event()).set)
        mirror = client.channel.stream_stream("/grpc.reflection.v1.ServerReflection/ServerReflectionInfo")
        silent = [mirror(iter(done.wait, True)) for _ in range(30)]
        until(lambda: small.charged().get("streams") == 31 * STREAM_BYTES)
        assert client.stub.ModelInfo(pb.ModelInfoRequest(), timeout=20).max_sequence_length == LENGTH
        time.sleep(1)  # Several pings pass.
        assert not any(call.done() for call in (watch, *silent))
