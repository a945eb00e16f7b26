"""Requests among other requests: order, room, fairness and leaving."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.server import ENDLESS, refusal, until


def chunks_during(server, work):
    """How many chunks a stream gets while `work` runs."""
    with server.complete(**ENDLESS, stream=True) as stream, ThreadPoolExecutor(1) as pool:
        next(stream)
        running, count = pool.submit(work), 0
        while not running.done():
            next(stream)
            count += 1
    server.wait_until_idle()
    return running.result(), count


@pytest.mark.parametrize("stream", [False, True])
def test_trap_a_client_that_leaves_frees_its_pages(server, stream):
    aborted = server.metric("request_success_total", finished_reason="abort")
    with server.send(**ENDLESS, n=2, stream=stream):
        until(lambda: server.metric("num_requests_running") == 2)
        assert server.metric("kv_cache_usage_perc") > 0
    server.wait_until_idle()
    assert server.metric("request_success_total", finished_reason="abort") == aborted + 2


def test_a_client_may_leave_in_the_middle_of_its_body(server):
    with socket.create_connection(server.address) as link:
        link.sendall(b'POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{"prompt"')
    assert len(server.ids()) == 16 and "Traceback" not in server.log


def test_trap_a_full_queue_answers_429(narrow):
    with narrow.send(**ENDLESS, n=3):
        until(lambda: narrow.metric("num_requests_waiting") == 2)
        response = narrow.http.post("/v1/completions", json={"prompt": "a", "stream": True})
        assert refusal(response, 429)["type"] == "rate_limit_error" and int(response.headers["retry-after"]) > 0
    narrow.wait_until_idle()
    assert len(narrow.complete(n=3).choices) == 3
    # This would never fit, so it is not worth a retry.
    assert refusal(narrow.http.post("/v1/completions", json={"prompt": "a", "n": 4}))["param"] == "n"


def test_a_lower_priority_runs_sooner(narrow):
    with ThreadPoolExecutor(1) as pool, narrow.send(**ENDLESS) as first:
        until(lambda: narrow.metric("num_requests_running") == 1)
        with narrow.send(**ENDLESS):
            until(lambda: narrow.metric("num_requests_waiting") == 1)
            lengths = narrow.metric("request_success_total", finished_reason="length")
            urgent = pool.submit(narrow.post, "/v1/completions", prompt="a", priority=-1, max_tokens=2, ignore_eos=True)
            until(lambda: narrow.metric("num_requests_waiting") == 2)
            first.close()
            assert urgent.result()["usage"]["completion_tokens"] == 2
            assert narrow.metric("request_success_total", finished_reason="length") == lengths + 1
    narrow.wait_until_idle()


def test_trap_a_long_prompt_does_not_freeze_a_stream(server):
    _, count = chunks_during(server, lambda: server.complete(list(range(9000, 17192)), max_tokens=1))
    assert count >= 8192 // 512


@pytest.mark.parametrize("field", ["content", "role"])
def test_streams_flow_while_a_huge_chat_is_prepared(server, field):
    huge = {"role": "user", "content": "Hi"} | {field: "a." * 130_000}
    body = json.dumps({"messages": [huge]})

    def prepare():
        """Any answer from the server meanwhile shows that its event loop is turning."""
        with ThreadPoolExecutor(1) as pool:
            refused, counts = pool.submit(server.http.post, "/v1/chat/completions", content=body), set()
            while not refused.done():
                counts.add(server.metric("generation_tokens_total"))
        return refused.result(), counts

    (response, counts), _ = chunks_during(server, prepare)
    assert "prompt tokens" in refusal(response)["message"]
    assert len(counts) >= 4
