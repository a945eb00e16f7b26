"""Connections under a low limit on open files, and under a server that gets paused."""

import json
import socket
import time
from contextlib import ExitStack
from http.client import HTTPResponse

import pytest

from forebay.cli.descriptors import RESERVED
from tests.support.server import FOREBAY, serving, until
from tests.support.tgis import connect

OPEN_FILES = 200
BODY = b'{"prompt": "a"}'
POST = b"POST /tokenize HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (len(BODY), BODY)
HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])


@pytest.fixture(scope="module")
def cramped(tiny):
    command = ["sh", "-c", f'ulimit -n {OPEN_FILES} && exec "$@"', "sh", *FOREBAY, "serve"]
    flags = "--threads", 1, "--memory", "2GiB", "--grpc-port", 0, "--client-timeout", 2
    with serving(tiny, *flags, command=command) as server:
        yield server


def answer(connection):
    with HTTPResponse(connection) as response:
        response.begin()
        return response.status, json.loads(response.read())


def test_a_pause_of_the_server_counts_against_no_client(cramped):
    with ExitStack() as stack:
        owing = {}
        for sent in 10, len(POST) - 5:  # One stops in its headers, and one in its body.
            connection = stack.enter_context(cramped.open_socket())
            connection.sendall(POST[:sent])
            owing[connection] = POST[sent:]
        reader = stack.enter_context(cramped.send(prompt="a", n=4, max_tokens=40, logprobs=20, ignore_eos=True))
        reader.recv(1, socket.MSG_PEEK)  # The rest of this answer does not fit in the sockets' buffers.
        client = stack.enter_context(connect(cramped))

        def pause_then_send():
            until(lambda: "streams" in cramped.charged())
            cramped.main_process.suspend()
            time.sleep(2.5)
            cramped.main_process.resume()
            cramped.http.get("/live")  # Every timer that was due has fired by now.
            for connection, rest in owing.items():
                connection.sendall(rest)
            yield b""

        assert client.channel.stream_unary("/fmaas.GenerationService/ModelInfo")(pause_then_send())
        assert [answer(connection)[0] for connection in (reader, *owing)] == [200, 200, 200]


def test_idle_clients_leave_descriptors_for_a_grammar_check_and_a_restart(cramped):
    host, _, port = cramped.grpc_address.rpartition(":")
    with ExitStack() as stack:
        for _ in range(OPEN_FILES):
            stack.enter_context(socket.create_connection((host, int(port)))).sendall(HTTP2_GREETING)
        for _ in range(OPEN_FILES - RESERVED):
            stack.enter_context(socket.create_connection(cramped.address))
        until(lambda: cramped.http.post("/tokenize", content=BODY).status_code == 200)
        assert cramped.main_process.num_fds() < OPEN_FILES - RESERVED // 2
        cramped.engine.kill()
        request = {"prompt": "a", "guided_regex": "[ab]{3}"}
        response = until(
            lambda: (sent := cramped.http.post("/v1/completions", json=request)).status_code != 429 and sent
        )
        assert len(response.json()["choices"][0]["text"]) == 3
    assert "ulimit -n" in cramped.log
