"""The time limits on clients and on the engine, with the server's clock moved forward instead of waited for."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import pytest

from forebay.config.options import Options
from tests.support.in_process import InProcessServer
from tests.support.server import CONTEXT, exchange, until
from tests.support.tgis import connect, failure

CLIENT_TIMEOUT = round(Options().client_timeout)
BULKY = {"prompt": "a", "logprobs": 20, "ignore_eos": True}


def skip_until(server, condition):
    def skip_and_check():
        server.skip(2)
        return condition()

    until(skip_and_check)


@pytest.mark.parametrize("stream", [False, True])
def test_a_reader_that_stops_is_dropped(server, stream):
    with server.send(**BULKY, n=2, max_tokens=1000, stream=stream) as connection:
        until(server.charged)
        skip_until(server, lambda: not server.charged())
        with pytest.raises(ConnectionResetError):
            while connection.recv(1 << 20):
                pass


def test_a_grpc_reader_that_stops_is_dropped(server, tgis):
    details = {"generated_tokens": True, "top_n_tokens": 20}
    with connect(server, options=[("grpc.http2.bdp_probe", 0)]) as client:
        tgis.info()
        stream = client.stream(new=1000, stopping={"min_new_tokens": 1000}, response=details)
        until(server.charged)
        skip_until(server, lambda: not server.charged())
        failure(grpc.StatusCode.RESOURCE_EXHAUSTED, list, stream)
    assert tgis.generate().generated_token_count == 20


@pytest.mark.parametrize("sent", [b"Content-Length: 99\r\n\r\n{", b"Content-"], ids=["in its body", "in its headers"])
def test_a_sender_that_stops_is_dropped(server, sent):
    with server.open_socket() as connection:
        connection.sendall(b"POST /tokenize HTTP/1.1\r\n" + sent)
        for _ in range(2):  # The server has accepted the connection and read from it once it has answered these.
            server.encode("a")
        server.skip(CLIENT_TIMEOUT + 1)
        status, body = exchange(connection, b"")
    assert status == 408 and b"30 s" in body


def test_a_grpc_sender_that_stops_is_dropped(server, tgis):
    done = threading.Event()
    try:
        silent = tgis.channel.stream_unary("/fmaas.GenerationService/Generate").future(iter(done.wait, True))
        skip_until(server, silent.done)
    finally:
        done.set()
    assert "did not arrive" in failure(grpc.StatusCode.DEADLINE_EXCEEDED, silent.result)


def test_a_wait_for_memory_goes_by_priority_and_gets_comments(server):
    body = BULKY | {"n": 128, "max_tokens": CONTEXT - 1, "stream": True}  # Only one such answer fits at a time.

    def stream(priority):
        response = server.http.stream("POST", "/v1/completions", json=body | {"priority": priority})
        return stack.enter_context(response).iter_lines()

    def queued(priority, waiting):
        """A response starts only when its first comment is due."""
        opening = client.submit(stream, priority)
        until(lambda: server.metric("forebay:memory_waiting", account="output") == waiting)
        server.skip(6)
        return opening.result()

    with ThreadPoolExecutor(1) as client, ExitStack() as stack:
        first = stack.enter_context(server.send(**body))
        until(lambda: server.metric("num_requests_running"))
        patient = queued(1, waiting=1)
        urgent = queued(0, waiting=2)
        assert server.metric("forebay:memory_waiting", account="output") == 2
        first.close()
        assert "choices" in next(line for line in urgent if line.startswith("data: "))
        server.skip(6)
        assert next(patient).startswith(":")
    server.wait_until_idle()


def test_the_watchdog_replaces_only_an_engine_that_owes_a_report(fake):
    with InProcessServer(fake) as server:
        expected = server.ids()
        server.wait_until_idle()
        first = server.engine
        server.skip(60)
        assert server.engine is first
        with server.stalled(), server.complete(stream=True) as stream:
            skip_until(server, lambda: server.engine is not first)
            assert [chunk.choices[0].token_ids[0] for chunk in stream] == expected
        assert "stopped making steps" in server.log
