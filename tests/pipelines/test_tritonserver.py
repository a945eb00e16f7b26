"""The `tritonserver` command."""

import json
import logging
import re
import socket
import sys
from contextlib import ExitStack

import httpx
import pytest
import tritonclient.grpc
import trustme

from forebay.cli import listener, triton_flags, tritonserver
from forebay.config.server_options import ProcessOptions, RepositoryOptions
from forebay.runtime.errors import StartupError
from tests.pipelines.test_onnx import linear
from tests.support.repository import ints, tensors
from tests.support.server import PATIENCE, Server, forebay, until

COMMAND = [sys.executable, "-c", "from forebay.cli.tritonserver import main; main()"]
FLAGS = [
    *("--http-port=0", "--metrics-port", "0", "--log-verbose=1", "--exit-on-error=false", "--strict-readiness=OFF"),
    *("--strict-model-config=false", "--model-config-name=small", "--repository-poll-secs=5"),
    *("--backend-config=onnxruntime,default-max-batch-size=7", "--backend-config=tensorflow,version=2"),
    *("--allow-gpu-metrics", "false", "--allow-sagemaker=false"),
]


def fill(folder):
    folder.python("echo", "def initialize(self, _): pb.Logger.log_verbose('a verbose line')")
    folder.python("sized", config="max_batch_size: 64")
    folder.write("sized/configs/small.pbtxt", (folder.root / "sized/config.pbtxt").read_text().replace("64", "2"))
    folder.write("broken/config.pbtxt", "{")
    linear(folder, "bare")


def test_it_answers_as_triton_does(triton):
    assert triton.grpc.get_server_metadata().name == triton.http.get_server_metadata()["name"] == "triton"
    assert triton.infer("echo", ints(3)).tolist() == [3]
    assert triton.server.address[0] == "127.0.0.1" and triton.server.grpc_address.startswith("127.0.0.1:")
    assert triton.http.is_server_ready() and not triton.http.is_model_ready("broken")
    assert [triton.http.get_model_config(name)["max_batch_size"] for name in ("sized", "bare")] == [2, 7]


def test_what_it_logs(triton):
    triton.http.get_server_metadata()
    until(lambda: "GET '/v2' 200" in triton.server.log)
    for line in ("FOREBAY_HOST=0.0.0.0", "--allow-gpu-metrics is ignored", "version=2 is ignored", "a verbose line"):
        assert line in triton.server.log


def test_metrics_and_nothing_else_are_on_the_metrics_port(triton):
    assert httpx.get(f"{triton.server.url}/metrics", trust_env=False).status_code == 404
    assert httpx.get(f"{triton.server.url}/status", trust_env=False).json()["has_metrics"] is False
    url = re.search(r"Metrics are at (\S+)/metrics", triton.server.log)[1]
    assert url != triton.server.url
    with httpx.Client(base_url=url, trust_env=False) as client:
        assert 'nv_inference_request_success{model="echo"' in client.get("/metrics").text
        assert client.post("/v2/models/echo/infer", json={}).status_code == client.get("/v2").status_code == 404


def test_grpc_alone_with_mutual_tls_and_a_log_file(folder, tmp_path):
    folder.python("echo")
    authority = trustme.CA()
    authority.cert_pem.write_to_path(root := tmp_path / "root.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(own := tmp_path / "own.pem")
    (log := tmp_path / "log").touch()
    flags = [f"--model-store={folder.root}", "--grpc-port=0", "--allow-http=0", "--allow-metrics=false", "--id=mine"]
    flags += ["--grpc-use-ssl-mutual=1", f"--grpc-server-cert={own}", f"--grpc-server-key={own}"]
    with Server(
        *flags, f"--grpc-root-cert={root}", f"--log-file={log}", "--log-format=json", command=COMMAND
    ) as server:
        until(lambda: "Serving gRPC" in log.read_text() or server.process.poll() is not None)
        address = re.search(r"Serving gRPC on (\S+) with TLS", log.read_text())[1]
        trusting = {"ssl": True, "root_certificates": root}
        with tritonclient.grpc.InferenceServerClient(address, **trusting, private_key=own, certificate_chain=own) as ok:
            assert ok.get_server_metadata().name == "mine"
            assert ok.infer("echo", tensors(tritonclient.grpc, {"X": ints(5)})).as_numpy("Y").tolist() == [5]
        anonymous = tritonclient.grpc.InferenceServerClient(address, **trusting)
        with anonymous, pytest.raises(tritonclient.grpc.InferenceServerException):
            anonymous.is_server_live()
        assert [each.status for each in server.main_process.net_connections()].count("LISTEN") == 1
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0
        assert not server.log and all(map(json.loads, log.read_text().splitlines()))


def listening(*flags):
    config = tritonserver.listen_config(triton_flags.parse(list(flags)), ProcessOptions())
    return (config.host, config.port), (config.grpc_host, config.grpc.grpc_port), config.metrics


def test_addresses_and_ports(monkeypatch):
    assert listening() == (("127.0.0.1", 8000), ("127.0.0.1", 8001), ("127.0.0.1", 8002))
    assert listening("--http-address=::1") == (("::1", 8000), ("127.0.0.1", 8001), ("::1", 8002))
    monkeypatch.setenv("FOREBAY_HOST", "0.0.0.0")
    kserve = ["--grpc-port=9000", "--http-port=8080", "--allow-grpc=true", "--allow-http=true"]
    assert listening(*kserve) == (("0.0.0.0", 8080), ("0.0.0.0", 9000), ("0.0.0.0", 8002))


def test_the_repositorys_flags(tmp_path):
    (other := tmp_path / "other").mkdir()
    flags = [f"--model-repo={tmp_path}", "--model-store", str(other), "--model-control-mode=EXPLICIT"]
    flags += ["--load-model=a", "--load-model=b", "--strict-model-config=true", "--allow-client-shm=true"]
    flags += ["--cache-config", "local,size=1048576", "--http-max-input-size=134217728"]
    assert tritonserver.repository_options(triton_flags.parse(flags)) == RepositoryOptions(
        model_repository=(tmp_path, other),
        model_control_mode="explicit",
        load_model=("a", "b"),
        disable_auto_complete_config=True,
        allow_client_shm=True,
        response_cache_size="1048576",
        max_request_size="134217728",
        server_name="triton",
    )


@pytest.fixture
def refusal(monkeypatch, tmp_path):
    def launch(*flags):
        monkeypatch.setattr(ProcessOptions, "apply", lambda _: None)  # It would take over this process's log.
        ports = ["--http-port=0", "--grpc-port=0", "--metrics-port=0"]
        monkeypatch.setattr("sys.argv", ["tritonserver", f"--model-store={tmp_path}", *ports, *flags])
        with pytest.raises(StartupError) as refused:
            tritonserver.launch()
        return str(refused.value)

    return launch


@pytest.mark.parametrize(
    ("flag", "remedy"),
    [
        ("--model-repository=s3://bucket/models", "local folder"),
        ("--http-restricted-api=model-repository:admin-key=secret", "--admin-key"),
        ("--grpc-header-forward-pattern=.*", "request parameters"),
        ("--model-namespacing=true", "no other repository"),
        ("--cache-config=redis,password=secret", "local,size=BYTES"),
        ("--backend-config=python,unheard-of=1", "Leave it out"),
        ("--backend-config=python", "BACKEND,SETTING=VALUE"),
        ("--grpc-use-ssl=1", "--grpc-server-cert"),
        ("--load-model=a", "--model-control-mode explicit"),
        ("--model-config-name=../a", "Give a name"),
        ("--http-max-input-size=1", "--http-max-input-size is 1"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_its_remedy(refusal, flag, remedy):
    message = refusal(flag)
    assert remedy in message and "secret" not in message


def test_a_port_that_is_taken_is_named_by_tritons_flag(refusal):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flag in ("--http-port", "--grpc-port", "--metrics-port"):
            assert refusal(f"{flag}={taken.getsockname()[1]}").endswith(f"{flag}.")


def test_forebay_serve_points_tritons_flags_to_the_command(tmp_path):
    status, _, errors = forebay("serve", "--model-repository", tmp_path, "--log-format=text", "--log-verbose=1")
    assert status == 1 and "--log-verbose is a flag of Triton's. Run `tritonserver`" in errors


def test_mutual_tls_on_grpc_does_not_hide_that_http_is_open(monkeypatch, caplog):
    monkeypatch.setattr(listener, "read_tls_context", lambda _: None)
    monkeypatch.setattr(listener, "_is_loopback", lambda _: False)
    monkeypatch.setattr(listener.logs, "handler", logging.NullHandler())
    flags = ["--http-port=0", "--grpc-port=0", "--allow-metrics=0", "--grpc-use-ssl-mutual=1"]
    flags += [f"--grpc-{name}={__file__}" for name in ("server-cert", "server-key", "root-cert")]
    for allow_http in (False, True):
        given = triton_flags.parse([*flags, f"--allow-http={allow_http}"])
        with ExitStack() as held:
            listener.Listener(tritonserver.listen_config(given, ProcessOptions()), held)
        assert ("no --api-key" in caplog.text) == allow_http
