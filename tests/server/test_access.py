"""Keys, other sites' pages, request ids and logs, on every port and API of one real server."""

import json
import subprocess
import sys

import grpc
import httpx
import openai
import pytest
import tritonclient.grpc
from tritonclient.grpc import service_pb2

from forebay.config.server_options import AccessOptions
from tests.support import tgis
from tests.support.repository import Folder, Triton, failure, ints, tensors
from tests.support.server import PATIENCE, Server, environment, forebay, refusal, until

KEY, ADMIN, SECRET, FRIEND = "-user+key", "admin/key", "my private words", "https://app.example.com"
TALKER = """
def initialize(self, _):
    print("printed", sorted(name for name in os.environ if name.startswith("FOREBAY_") and "KEY" in name))
    pb.Logger.log_warn("two\\nlines")

def answer(self, request):
    if said := json.loads(request.parameters()).get("say"):
        try:
            int(said)
        except ValueError as error:
            raise KeyError(said) from error
    return reply(Y=get(request))
"""
FAULTY = """
from forebay.cli import main
from forebay.inputs.tokenizer import Tokenizer
encode = Tokenizer.encode
Tokenizer.encode = lambda self, text, *more: int(text) if text.startswith("fail:") else encode(self, text, *more)
main()
"""
USES = """
POST /v1/completions  POST /v1/chat/completions  POST /v1/responses  POST /v1/embeddings  POST /tokenize
GET /v1/models  GET /metrics  GET /status  GET /openapi.json  GET /tokenizer_info  GET /v2  GET /v2/resources
GET /v2/models/talker/ready  GET /v2/models/talker/limits  POST /v2/models/talker/infer  POST /v2/repository/index
POST /detokenize  POST /v2/models/talker/generate  POST /v2/models/talker/generate_stream
POST /v2/systemsharedmemory/region/r/register  POST /v2/systemsharedmemory/region/r/unregister
POST /v2/systemsharedmemory/unregister  GET /v2/systemsharedmemory/status  POST /v2/cudasharedmemory/unregister
POST /v2/logging  POST /v2/trace/setting  POST /v2/models/talker/trace/setting
GET /absent  POST /health  GET /health/  GET /healthy  GET /page  GET /v2/health/other  OPTIONS /v1/models
"""
OTHER_USES = """
POST /v1/messages  POST /v1/messages/count_tokens  GET /v1/responses/resp_1  DELETE /v1/responses/resp_1
POST /api/chat  POST /api/generate  POST /api/embed  POST /api/embeddings  POST /api/show  GET /api/tags  GET /api/ps
POST /rerank  POST /v1/rerank  POST /v2/rerank  POST /score  POST /v1/score  POST /classify  POST /embed  POST /predict
"""
"""The tests of each of these APIs check the shape of its errors."""
CHANGES = """
POST /v1/load_lora_adapter  POST /v1/unload_lora_adapter  POST /v1/load_lora_adapter%0A  POST /v1/%6Coad_lora_adapter
POST /v2/repository/models/talker/unload  POST /v2/repository/models/talker/load  PATCH /absent
PUT /v2/models/talker/limits  DELETE /v2/models/talker/limits  PUT /v2/resources/card  DELETE /v2/resources/card
"""
KSERVE = "/inference.GRPCInferenceService/"


def routes(text):
    return zip(text.split()[::2], text.split()[1::2], strict=True)


def bearer(key):
    return {"authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def keyed(tiny, tmp_path_factory):
    (folder := Folder(tmp_path_factory.mktemp("keyed"))).python("talker", TALKER)
    flags = ["--model-repository", folder.root, "--model-control-mode", "explicit", "--load-model", "talker"]
    flags += ["--grpc-port", 0, "--allow-origin", "HTTPS://App.example.com:443/", "--allow-host", "LLM.example.com"]
    flags += ["--log-format", "json", "--log-requests", "--threads", 1, "--admin-key", ADMIN]
    with Server(tiny, *flags, command=[sys.executable, "-c", FAULTY, "serve"], FOREBAY_API_KEY=f"{KEY}\r\n") as server:
        server.ready(KEY)
        with httpx.Client(base_url=server.url, trust_env=False) as server.bare, tgis.connect(server) as server.tgis:
            yield server


def entries(server):
    return [json.loads(line) for line in server.log.split("\n")[:-1]]


def code_of(server, path, key=None):
    """Of a call with one empty message."""
    call = server.tgis.channel.stream_stream(path)(iter([b""]), PATIENCE, bearer(key).items() if key else ())
    try:
        list(call)
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


def test_every_route_but_the_probes_needs_a_key(keyed):
    for method, path in routes(USES + OTHER_USES):
        for headers in (
            {},
            bearer(KEY[:-1]),
            bearer(KEY + "x"),
            {"authorization": KEY},
            {"authorization": b"Bearer \xff"},
        ):
            response = keyed.bare.request(method, path, headers=headers)
            assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer"), path
            if path in USES.split():
                assert isinstance(response.json()["error"], str if path.startswith("/v2") else dict)
        for headers in (bearer(KEY), {"authorization": f"bearer  {ADMIN}"}):
            assert keyed.bare.request(method, path, headers=headers).status_code not in (401, 403), path
    for path in ("/health", "/live", "/v2/health/live", "/v2/health/ready"):
        assert keyed.bare.get(path).status_code == 200
    assert 401 not in {keyed.bare.get(path).status_code for path in ("/", "/page/absent.js")}


def test_each_route_that_could_change_the_server_is_in_one_of_the_lists_above(keyed):
    described = keyed.http.get("/openapi.json").json()["paths"]
    posts = {
        path.replace("/versions/{version}", "").format(name="talker", region="r")
        for path in described
        if "post" in described[path]
    }
    assert posts and posts <= {path for method, path in routes(USES + OTHER_USES + CHANGES) if method == "POST"}


def test_changes_need_the_admin_key(keyed):
    for method, path in routes(CHANGES):
        assert keyed.bare.request(method, path).status_code == 401, path
        response = keyed.http.request(method, path)
        assert response.status_code == 403 and "admin key" in response.text, path
        assert "admin key" not in keyed.bare.request(method, path, headers=bearer(ADMIN)).text
    assert keyed.bare.put("/v2/resources/card", json={"size": 2}, headers=bearer(ADMIN)).json()["size"] == 2


def test_every_grpc_method_but_the_probes_needs_a_key(keyed):
    paths = [KSERVE + name for name in service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods_by_name]
    paths += [f"/fmaas.GenerationService/{name}" for name in ("Generate", "GenerateStream", "Tokenize", "ModelInfo")]
    paths += [f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo" for version in ("v1", "v1alpha")]
    paths += ["/grpc.health.v1.Health/Check"]

    def refused(key, code):
        return {path.rpartition("/")[2] for path in paths if code_of(keyed, path, key) == code}

    probes = {"Check", "ServerLive", "ServerReady"}
    assert refused(None, "OK") == probes
    assert refused("wrong", "UNAUTHENTICATED") == {path.rpartition("/")[2] for path in paths} - probes
    assert refused(KEY, "PERMISSION_DENIED") == {"RepositoryModelLoad", "RepositoryModelUnload"}
    assert not refused(KEY, "UNAUTHENTICATED") | refused(ADMIN, "UNAUTHENTICATED") | refused(ADMIN, "PERMISSION_DENIED")


def test_real_clients_bring_their_keys(keyed):
    assert len(keyed.ids()) == 16
    with pytest.raises(openai.AuthenticationError, match="API key"):
        keyed.client.with_options(api_key="wrong").models.list()
    triton = Triton(keyed, None)
    with triton.grpc, triton.http:
        assert triton.infer("talker", ints(3), headers=bearer(KEY)).tolist() == [3]
        for client in (triton.grpc, triton.http):
            assert "admin key" in failure(client.unload_model, "talker", headers=bearer(KEY))[1]
            assert client.is_model_ready("talker", headers=bearer(KEY))


def test_a_refusal_waits_for_no_body(keyed):
    with keyed.open_socket() as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 999999\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.1 401"


def test_changes_are_off_beyond_loopback(tmp_path):
    (folder := Folder(tmp_path)).python("echo")
    with Server("--model-repository", tmp_path, "--grpc-port", 0, "--host", "0.0.0.0") as server:
        server.grpc_address = server.ready().grpc_address.replace("0.0.0.0", "127.0.0.1")
        triton = Triton(server, folder)
        with triton.grpc, triton.http:
            assert triton.infer("echo", ints(1)).tolist() == [1] and "no --api-key" in server.log
            for client, status in ((triton.grpc, "PERMISSION_DENIED"), (triton.http, "403")):
                found, message = failure(client.unload_model, "echo")
                assert found == status and "--allow-remote-admin" in message
        assert server.http.get("/v2", headers={"host": "any.example.com"}).status_code == 200
        assert server.http.get("/v2", headers={"origin": FRIEND}).status_code == 403


def test_cors_for_the_sites_that_are_named(keyed):
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    allowed = keyed.bare.options("/v1/completions", headers=asking | {"origin": FRIEND})
    assert (allowed.status_code, allowed.headers["access-control-allow-headers"]) == (200, "authorization")
    for client, status in ((keyed.bare, 401), (keyed.http, 200)):
        response = client.get("/v1/models", headers={"origin": FRIEND, "host": "llm.example.com"})
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (status, FRIEND)
        assert "x-request-id" in response.headers["access-control-expose-headers"]
    other = {"origin": "https://other.example.com"}
    for response in (keyed.bare.options("/tokenize", headers=asking | other), keyed.http.get("/v2", headers=other)):
        assert response.is_error and "access-control-allow-origin" not in response.headers


def test_request_ids_are_returned_and_logged(keyed):
    def over_http(id):
        return keyed.bare.get("/v2", headers={"x-request-id": id}).headers["x-request-id"]

    def over_grpc(id):
        call = keyed.tgis.stub.ModelInfo.with_call(
            tgis.pb.ModelInfoRequest(), metadata=[*bearer(KEY).items(), ("x-request-id", id)]
        )
        return dict(call[1].trailing_metadata())["x-request-id"]

    for ask, status in ((over_http, 401), (over_grpc, "OK")):
        assert ask(own := f"{ask.__name__}/7") == own
        made = {ask(id) for id in ("", "a b", '"}', "a" * 129)}
        assert [len(id) for id in made] == [32] * 4
        assert [entry["status"] for entry in entries(keyed) if entry.get("request_id") == own] == [status]
    assert keyed.complete()._request_id
    assert keyed.bare.get("/", headers={"long": "a" * 20_000}).headers["x-request-id"]


def test_the_log_is_json_and_holds_no_prompt_or_key(keyed):
    keyed.complete(SECRET)
    keyed.http.post("/v1/completions", content=f'{{"prompt": "{SECRET}')
    keyed.http.get("/v1/models", params={"key": KEY, "prompt": SECRET})
    keyed.http.get("/absent%0Aforged")
    with tritonclient.grpc.InferenceServerClient(keyed.grpc_address) as client:
        inputs = tensors(tritonclient.grpc, {"X": ints(1)})
        assert SECRET in failure(client.infer, "talker", inputs, parameters={"say": SECRET}, headers=bearer(KEY))[1]
    until(lambda: '"INTERNAL"' in keyed.log)
    assert not any(secret in keyed.log for secret in ("private", "user+key", "user%2Bkey", ADMIN))
    *_, printed, warned, failed = (
        entry
        for entry in entries(keyed)
        if entry["pid"] != keyed.main_process.pid and entry["logger"] in ("forebay", "forebay.stdout", "forebay.model")
    )
    assert printed["message"] == "printed []" and warned["level"] == "warning" and "two\nlines" in warned["message"]
    assert all(part in failed["traceback"] for part in ("ValueError", "KeyError", "model.py"))
    assert not any("\nforged" in entry["message"] for entry in entries(keyed))
    keyed.forget_log()


def test_our_own_failures_are_logged_with_the_requests_id_and_without_its_prompt(keyed):
    failed = keyed.http.post("/v1/completions", json={"prompt": f"fail:{SECRET}"}, headers={"connection": "close"})
    assert "private" not in refusal(failed, 500)["message"]
    request, metadata = (
        tgis.pb.BatchedTokenizeRequest(requests=[{"text": f"fail:{SECRET}"}]),
        bearer(KEY) | {"x-request-id": "7"},
    )
    tgis.failure(grpc.StatusCode.INTERNAL, keyed.tgis.stub.Tokenize, request, metadata=metadata.items())
    traces = {entry["request_id"]: entry["traceback"] for entry in entries(keyed) if "traceback" in entry}
    assert traces.keys() == {failed.headers["x-request-id"], "7"} and all("ValueError" in t for t in traces.values())
    assert "private" not in keyed.log
    keyed.forget_log()


FAILING = """
import asyncio, logging, sys, threading
from forebay.runtime import logs
logs.choose("json", sys.argv[1] == "True")
def fail(): raise ExceptionGroup(sys.argv[2], [OSError(28, sys.argv[2])])
logs.expect_requests()
(thread := threading.Thread(target=fail)).start(); thread.join()
type("Doomed", (), {"__del__": lambda _: fail()})()
try: fail()
except Exception: logging.getLogger("uvicorn.error").exception("A library failed.")
fail()
"""


@pytest.mark.parametrize("kept", [False, True])
def test_every_way_to_a_traceback_leaves_messages_out_unless_asked(kept):
    done = subprocess.run([sys.executable, "-c", FAILING, str(kept), SECRET], capture_output=True, env=environment())
    traces = [json.loads(line)["traceback"] for line in done.stderr.splitlines()]
    assert [SECRET in trace for trace in traces] == [kept] * 4
    assert kept or all("No space left" in trace for trace in traces)


def test_help_shows_no_key():
    status, output, errors = forebay("serve", "--help", FOREBAY_API_KEY="hidden-1", FOREBAY_ADMIN_KEY="hidden-2")
    assert status == 0 and "--admin-key" in output and "hidden-" not in output + errors
    assert KEY not in repr(AccessOptions(api_key=(KEY,)))
