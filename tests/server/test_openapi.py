"""The document, against a server that has every route. Set FUZZ_EXAMPLES, and FUZZ_SEED, for a longer search."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

from tests.support.checkpoints import save_encoder, save_pooling
from tests.support.repository import Folder
from tests.support.server import HELLO, PATIENCE, VOCAB, serving

TENSOR = {"name": "X", "datatype": "INT32", "shape": [1], "data": [7]}
SCORED = {"max_tokens": 2, "n": 2, "prompt_logprobs": 1, "return_token_ids": True}
TOOL = {"name": "f", "parameters": {"type": "object", "properties": {}, "additionalProperties": False}}
CALLING = {"tool_choice": "required", "parallel_tool_calls": False, "temperature": 0}
OFF = {
    # No schema can say which token ids exist, what fits in the context, or which tensors a model takes.
    "positive_data_acceptance",
    # DELETE on a model's limits resets them, and they can still be read.
    "use_after_free",
}


@pytest.fixture(scope="module")
def whole(tiny, tmp_path_factory):
    folder = Folder(tmp_path_factory.mktemp("described"))
    folder.python("echo")
    folder.ensemble("twice", "echo X=X > Y=half", "echo X=half > Y=Y")
    folder.ensemble("spare", "echo X=X > Y=Y")
    save_encoder(weights := folder.root / "encoder/1/weights", vocab_size=VOCAB)
    save_pooling(weights, pooling_mode_mean_tokens=True)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (weights / name).write_bytes((tiny / name).read_bytes())
    folder.write("encoder/config.pbtxt", 'backend: "vllm"')
    folder.write("encoder/1/model.json", '{"model": "weights"}')
    flags = "--served-model-name", "tiny", "--max-model-len", 256, "--threads", 1, "--memory", "4GiB"
    flags += "--model-repository", folder.root, "--model-control-mode", "explicit", "--load-model", "*"
    with serving(tiny, *flags, "--allow-client-shm") as server:
        yield server


@pytest.fixture(scope="module")
def document(whole):
    """Closed, so that a field which is answered but not described fails."""
    document = whole.http.get("/openapi.json").json()
    schemas = document["components"]["schemas"]

    def close(value):
        if isinstance(value, dict) and "$ref" in value:
            close(schemas.get(value["$ref"].rpartition("/")[2]))
        elif isinstance(value, dict | list):
            if isinstance(value, dict) and value.get("type") == "object" and "properties" in value:
                value["additionalProperties"] = False
            for inner in value.values() if isinstance(value, dict) else value:
                close(inner)

    close([operation["responses"] for path in document["paths"].values() for operation in path.values()])
    close(document["components"]["responses"])
    return document


def test_the_routes_are_those_that_later_releases_must_keep(document):
    models = {"": "get", "/ready": "get", "/config": "get", "/stats": "get"}
    models |= dict.fromkeys(["/infer", "/generate", "/generate_stream"], "post")
    kept = {
        "get": "/live /health /metrics /status /openapi.json /tokenizer_info /v1/models /v1/models/{name} "
        "/api/tags /api/ps /api/version "
        "/v2 /v2/health/live /v2/health/ready /v2/models/stats /v2/models/{name}/limits /v2/resources "
        "/v2/resources/{pool} /v2/logging /v2/trace/setting /v2/models/{name}/trace/setting "
        "/v2/systemsharedmemory/status /v2/systemsharedmemory/region/{region}/status /v2/cudasharedmemory/status",
        "post": "/v1/chat/completions /v1/completions /v1/responses /v1/embeddings /tokenize /detokenize "
        "/v1/rerank /v2/rerank /rerank /score /v1/score /classify /embed /predict "
        "/v1/messages /v1/messages/count_tokens /api/chat /api/generate /api/embed /api/embeddings /api/show "
        "/v1/load_lora_adapter /v1/unload_lora_adapter "
        "/v2/logging /v2/trace/setting /v2/models/{name}/trace/setting /v2/cudasharedmemory/unregister "
        "/v2/systemsharedmemory/region/{region}/register /v2/systemsharedmemory/region/{region}/unregister "
        "/v2/systemsharedmemory/unregister "
        "/v2/repository/index /v2/repository/models/{name}/load /v2/repository/models/{name}/unload",
        **dict.fromkeys(["put", "delete"], "/v2/models/{name}/limits /v2/resources/{pool}"),
    }
    expected = {(method, path) for method, paths in kept.items() for path in paths.split()}
    expected |= {(method, "/v1/responses/{response_id}") for method in ("get", "delete")}
    for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        expected |= {(method, model + suffix) for suffix, method in models.items()}
    assert {(method, path) for path, methods in document["paths"].items() for method in methods} == expected


def test_the_document_is_valid_and_has_only_this_servers_routes(whole, server):
    import schemathesis

    full, plain = (each.http.get("/openapi.json").json() for each in (whole, server))
    schemathesis.openapi.from_dict(full).validate()
    assert plain["paths"].keys() == {path for path in full["paths"] if not path.startswith("/v2")} | {"/v2/rerank"}
    fields = full["components"]["schemas"]["ChatCompletion"]["properties"]
    assert fields["n"]["anyOf"][0] == {"type": "integer", "minimum": 1, "maximum": 128}
    assert "structural_tag" not in fields


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", SCORED | {"prompt": "a b", "echo": True, "logprobs": 1}),
        ("/v1/chat/completions", SCORED | {"messages": HELLO, "logprobs": True, "top_logprobs": 1}),
        ("/v1/chat/completions", CALLING | {"messages": HELLO, "tools": [{"type": "function", "function": TOOL}]}),
        ("/v1/responses", CALLING | {"input": "a", "tools": [{"type": "function", **TOOL}]}),
        ("/v1/embeddings", {"model": "encoder", "input": ["a", "b"]}),
        (
            "/v1/messages",
            {"messages": HELLO, "max_tokens": 64, "tools": [{"name": "f"}], "tool_choice": {"type": "any"}},
        ),
        ("/api/chat", {"messages": HELLO, "stream": False, "logprobs": True, "options": {"num_predict": 2}}),
        ("/api/embed", {"model": "encoder", "input": ["a", "b"]}),
        ("/tokenize", {"messages": HELLO, "return_token_strs": True}),
        ("/v2/models/{name}/infer", {"id": "a", "inputs": [TENSOR]}),
        ("/v2/models/{name}/generate", {"X": [7]}),
    ],
)
def test_answers_that_chance_would_seldom_reach_are_as_described(whole, document, path, body):
    operation = document["paths"][path]["post"]
    answer = whole.post(path.format(name="twice"), **body)
    for value, part in ((body, operation["requestBody"]), (answer, operation["responses"]["200"])):
        jsonschema.Draft202012Validator(document | part["content"]["application/json"]["schema"]).validate(value)


def test_schemathesis_finds_no_fault(whole, document, tmp_path):
    (tmp_path / "openapi.json").write_text(json.dumps(document))
    longer = os.environ.get("FUZZ_EXAMPLES")
    command = [sys.executable, "-m", "schemathesis.cli", "run", "openapi.json", "--url", whole.url, "--no-color"]
    command += ["--checks", "all", "--exclude-checks", ",".join(OFF), "--generation-database", "none"]
    command += ["--seed", os.environ.get("FUZZ_SEED", "1"), "--max-examples", longer or "3"]
    command += ["--request-timeout", str(PATIENCE), "--max-response-time", str(PATIENCE)]  # 128 choices take long.
    command += [] if longer else ["--phases", "examples,fuzzing"]
    hooks = {"SCHEMATHESIS_HOOKS": str(Path(__file__).parents[1] / "support/fuzzing.py")}
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | hooks, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    operations = sum(map(len, document["paths"].values()))
    assert f"Tested: {operations}" in done.stdout
