"""TLS on both ports, and the bounds on a connection that has brought no request."""

import ssl
import sys
from contextlib import ExitStack, suppress

import httpx
import numpy as np
import pytest
import tritonclient.grpc
import trustme

from tests.support.repository import Folder, failure, ints, tensors
from tests.support.server import Server, until

IMPATIENT = (
    "from forebay.api.transport.http import connections; from forebay.cli import main; "
    "connections.KEEP_ALIVE_SECONDS = 1.5; main()"
)


@pytest.fixture(scope="module")
def secure(tmp_path_factory):
    Folder(root := tmp_path_factory.mktemp("secure")).python("echo")
    authority = trustme.CA()
    own, client = authority.issue_cert("127.0.0.1"), authority.issue_cert("client")
    flags = ["--model-repository", root, "--grpc-port", 0, "--client-timeout", 1, "--memory", "1GiB"]
    for name, pem in {
        "cert": own.cert_chain_pems[0],
        "key": own.private_key_pem,
        "client-ca": authority.cert_pem,
    }.items():
        pem.write_to_path(root / name)
        flags += [f"--tls-{name}", root / name]
    client.private_key_and_cert_chain_pem.write_to_path(root / "client")
    with Server(*flags, command=[sys.executable, "-c", IMPATIENT, "serve"]) as server:
        server.root, server.context = root, ssl.create_default_context(cafile=root / "client-ca")
        client.configure_cert(server.context)
        yield server.ready(verify=server.context)


def connect(server):
    return server.context.wrap_socket(server.open_socket(), server_hostname="127.0.0.1")


def rest_of(connection):
    data = b""
    with suppress(ConnectionError):
        while piece := connection.recv(1 << 16):
            data += piece
    return data


def echo_request(size):
    head = b'{"inputs":[{"name":"X","datatype":"INT32","shape":[%d],"parameters":{"binary_data_size":%d}}],' % (
        size,
        4 * size,
    )
    head += b'"parameters":{"binary_data_output":true}}'
    values = np.arange(size, dtype=np.int32).tobytes()
    lines = (
        b"POST /v2/models/echo/infer HTTP/1.1\r\nConnection: close\r\nInference-Header-Content-Length: %d\r\n"
        % len(head)
    )
    return lines + b"Content-Length: %d\r\n\r\n" % (len(head) + len(values)) + head + values


def test_one_certificate_serves_both_ports(secure):
    assert secure.url.startswith("https://")
    values = list(range(200_000))
    answer = secure.post(
        "/v2/models/echo/infer", inputs=[{"name": "X", "datatype": "INT32", "shape": [len(values)], "data": values}]
    )
    assert answer["outputs"][0]["data"] == values
    files = [str(secure.root / name) for name in ("client-ca", "client", "client")]
    with tritonclient.grpc.InferenceServerClient(secure.grpc_address, False, True, *files) as client:
        assert client.infer("echo", tensors(tritonclient.grpc, {"X": ints(7)})).as_numpy("Y").tolist() == [7]


def test_clients_with_no_tls_or_no_certificate_are_turned_away(secure):
    plain = httpx.get(secure.url.replace("https", "http") + "/health", trust_env=False)
    assert plain.status_code == 400 and "https://" in plain.text
    with pytest.raises(httpx.TransportError):
        httpx.get(
            f"{secure.url}/health", verify=ssl.create_default_context(cafile=secure.root / "client-ca"), trust_env=False
        )
    with tritonclient.grpc.InferenceServerClient(secure.grpc_address) as client:
        assert failure(client.is_server_live)[0] == "UNAVAILABLE"


def test_closing_loses_no_answer_and_says_goodbye(secure):
    with connect(secure) as connection:
        connection.suppress_ragged_eofs = False
        connection.sendall(echo_request(100_000))
        assert rest_of(connection)[-20:].count((99_999).to_bytes(4, "little")) == 1


def test_slow_and_silent_clients_are_charged_and_then_dropped(secure):
    def held():
        return secure.metric("forebay:memory_used_bytes", account="connections") / (256 << 10) - 1

    until(lambda: held() == 0)
    with ExitStack() as stack:
        mute, halting = (stack.enter_context(secure.open_socket()) for _ in range(2))
        halting.sendall(b"\x16\x03\x01\x02\x00\x01")
        silent, slow, deaf, trickling = (stack.enter_context(connect(secure)) for _ in range(4))
        slow.sendall(b"GET /health HTTP/1.1\r\nHos")
        deaf.sendall(echo_request(500_000))
        trickling.sendall(b"POST /absent HTTP/1.1\r\nContent-Length: 999999\r\n\r\n")
        assert trickling.recv(12) == b"HTTP/1.1 404"
        trickling.sendall(b" ")
        assert held() in range(1, 7)
        until(lambda: held() == 0)
        assert rest_of(slow).startswith(b"HTTP/1.1 408") and rest_of(silent) == b""
        assert rest_of(mute) == rest_of(halting) == b""
