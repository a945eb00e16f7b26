"""Requests that a well-behaved HTTP client would not send."""

import json
import random
import socket

import pytest

from tests.support.server import exchange, refusal


@pytest.mark.parametrize(
    "headers", [b"a: b\r\n" * 101 + b"\r\n", b"a: " + b"b" * 20_000 + b"\r\n\r\n", b"a: " + b"b" * 999_999], ids=len
)
def test_too_many_headers(server, headers):
    with server.open_socket() as connection:
        status, body = exchange(connection, b"GET /health HTTP/1.1\r\n" + headers)
    assert status == 431 and "header" in json.loads(body)["error"]["message"]


def test_pipelined_requests_are_not_queued(server):
    with server.open_socket() as connection:
        assert exchange(connection, b"GET /health HTTP/1.1\r\n\r\n" * 200) == (200, b"")
        assert connection.recv(1) == b""


def test_an_offer_to_upgrade_is_declined_and_nonsense_is_refused(server):
    head = (
        b"POST /tokenize HTTP/1.1\r\nConnection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nContent-Length: 15\r\n\r\n"
    )
    with server.open_socket() as connection:
        for _ in range(2):
            assert json.loads(exchange(connection, head + b'{"prompt": "a"}')[1])["count"] == 1
    for nonsense in (b"\x16\x03\x01", b"CONNECT a:1 HTTP/1.1\r\n\r\n"):
        with server.open_socket() as connection:
            assert exchange(connection, nonsense)[0] == 400


def test_a_deep_fault_is_named_briefly(server):
    body = ('{"' + "k" * 64 + '":') * 900 + "NaN" + "}" * 900
    assert len(refusal(server.http.post("/tokenize", content=body))["message"]) < 400


TOKENIZE = b"POST /tokenize HTTP/1.1\r\n"
CHUNKED = TOKENIZE + b"Transfer-Encoding: chunked\r\n\r\n"


def test_a_connection_reads_each_framing_however_its_bytes_are_cut(server):
    sized = TOKENIZE + b'Content-Length: 16\r\n\r\n{"prompt": "%b"}'
    chunked = CHUNKED + b'5\r\n{"pro\r\nb;x=y\r\nmpt": "%b"}\r\n0\r\nTrailer: 1\r\n\r\n'
    rng = random.Random(0)
    with server.open_socket() as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for _ in range(40):
            prompt = rng.choice(["ab", "cd", "ef"])
            request = rng.choice([b"", b"\r\n"]) + rng.choice([sized, chunked]) % prompt.encode()
            cut = rng.choice([0, rng.randrange(len(request))])
            connection.sendall(request[:cut])
            # The server has read the first part by the time that it has answered this.
            expected = server.http.post("/tokenize", json={"prompt": prompt}).content
            assert exchange(connection, request[cut:]) == (200, expected)


@pytest.mark.parametrize(
    "headers",
    [
        b"Content-Length: 2\r\nContent-Length: 3",
        b"Content-Length: 2\r\nTransfer-Encoding: chunked",
        b"Content-Length: -2",
        b"Transfer-Encoding: gzip",
    ],
)
def test_a_body_whose_end_is_in_doubt_is_refused(server, headers):
    with server.open_socket() as connection:
        status, body = exchange(connection, TOKENIZE + headers + b"\r\n\r\n{}")
    assert status == 400 and b"not valid HTTP" in body


def test_a_client_that_waits_for_leave_to_send_its_body_gets_it(server):
    with server.open_socket() as connection:
        connection.sendall(TOKENIZE + b"Expect: 100-continue\r\nContent-Length: 15\r\n\r\n")
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        assert exchange(connection, b'{"prompt": "a"}')[0] == 200


def test_one_request_on_a_connection_lends_nothing_to_the_next(server):
    def status(origin):
        return exchange(connection, b"GET /v1/models HTTP/1.1\r\nHost: localhost\r\nOrigin: %b\r\n\r\n" % origin)[0]

    own, other = b"http://localhost", b"http://elsewhere"
    with server.open_socket() as connection:
        assert [status(origin) for origin in (own, own, other, other, own)] == [200, 200, 403, 403, 200]


def test_a_stream_to_an_http_1_0_client_has_no_chunks_and_ends_with_the_connection(server):
    body = b'{"prompt": "a", "max_tokens": 2, "stream": true}'
    with server.open_socket() as connection, connection.makefile("rb") as response:
        connection.sendall(b"POST /v1/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
        head, _, events = response.read().partition(b"\r\n\r\n")
    assert b"chunked" not in head and events.startswith(b"data: {") and events.endswith(b"data: [DONE]\n\n")
