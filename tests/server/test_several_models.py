"""`forebay serve --config`: which model a request reaches over each API, and how the models are listed and counted."""

import json
from collections import Counter

import grpc
import pytest

from tests.support.checkpoints import save_encoder
from tests.support.loras import save_lora
from tests.support.server import HELLO, VOCAB, copy_tokenizer, refusal, serving
from tests.support.tgis import connect, failure, pb

FILE = """
memory = "3GiB"
threads = 1
grpc-port = 0
max-model-len = 2048
allow-lora-loading = true

[models.embedder]

[models.chat]
model = {tiny}
aliases = ["gpt-4o"]

[models.spare]
model = {tiny}
on-demand = true
max-model-len = 100
lora-modules = "tuned=adapter"

[models.missing]
model = "./absent"
on-demand = true
"""


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("several")
    save_encoder(folder / "embedder", vocab_size=VOCAB)
    copy_tokenizer(folder / "embedder")
    save_lora(tiny, folder / "adapter")
    (folder / "forebay.toml").write_text(FILE.format(tiny=json.dumps(str(tiny))))
    return folder


@pytest.fixture(scope="module")
def several(folder):
    with serving("--config", folder / "forebay.toml") as server:
        yield server


def cards(server):
    return {card["id"]: card for card in server.http.get("/v1/models").json()["data"]}


def test_listing_loads_nothing_and_an_adapters_name_loads_its_model(several):
    listed = {name: (card["parent"], card["status"]) for name, card in cards(several).items()}
    assert listed == {
        "embedder": (None, "ready"),
        "chat": (None, "ready"),
        "spare": (None, "unloaded"),
        "missing": (None, "unloaded"),
        "gpt-4o": ("chat", "ready"),
        "tuned": ("spare", "unloaded"),
    }
    assert several.metric("forebay:model_state", model_name="spare", state="unloaded") == 1
    assert several.post("/v1/completions", model="tuned", prompt="Hello", max_tokens=1)["model"] == "tuned"
    assert several.http.get("/v1/models/spare").json()["max_model_len"] == 100
    assert several.metric("forebay:model_state", model_name="spare", state="ready") == 1


def test_a_request_reaches_its_model_by_name_by_alias_or_by_its_kind(several):
    for named in {}, {"model": "chat"}, {"model": "gpt-4o"}:
        assert several.post("/v1/chat/completions", messages=HELLO, max_tokens=1, **named)["model"] == "chat"
    assert several.post("/v1/embeddings", input="Hello")["model"] == "embedder"
    refusal(several.http.post("/v1/embeddings", json={"model": "other", "input": "Hello"}), 404)
    failed = several.http.post("/v1/embeddings", json={"model": "missing", "input": "Hello"})
    assert "absent is not a folder" in refusal(failed, 503)["message"]
    assert several.http.get("/health").status_code == 200


def test_an_adapter_goes_to_the_model_that_takes_them_and_cannot_have_anothers_name(several, folder):
    def load(name, **fields):
        body = {"lora_name": name, "lora_path": str(folder / "adapter")} | fields
        return several.http.post("/v1/load_lora_adapter", json=body)

    for taken in "embedder", "chat", "gpt-4o", "tuned":
        assert "Choose another" in refusal(load(taken))["message"]
    refusal(load("new", model="spare"), 403)
    assert load("new").status_code == 200 and cards(several)["new"]["parent"] == "chat"
    assert several.http.post("/v1/unload_lora_adapter", json={"lora_name": "new"}).status_code == 200
    assert "new" not in cards(several)


def test_tgis_goes_by_model_id_and_no_two_samples_are_the_same(several):
    with connect(several) as tgis:

        def length(model_id):
            return tgis.stub.ModelInfo(pb.ModelInfoRequest(model_id=model_id)).max_sequence_length

        def logprob(model_id, **fields):
            params = {"stopping": {"max_new_tokens": 1}, "response": {"generated_tokens": True, "token_logprobs": True}}
            request = pb.BatchedGenerationRequest(model_id=model_id, requests=[{"text": "Hi"}], params=params, **fields)
            return tgis.stub.Generate(request).responses[0].tokens[0].logprob

        assert [length(model_id) for model_id in ("", "gpt-4o", "spare")] == [2048, 2048, 100]
        assert "'chat' or 'spare'" in failure(grpc.StatusCode.NOT_FOUND, length, "other")
        assert logprob("tuned") == logprob("spare", adapter_id="tuned") != logprob("spare")
    counted = {name: several.metric("tgi_request_input_count_total", model_name=name) for name in ("chat", "spare")}
    assert counted == {"chat": 0, "spare": 3}
    lines = [line for line in several.http.get("/metrics").text.splitlines() if not line.startswith("#")]
    assert Counter(line.rpartition(" ")[0] for line in lines).most_common(1)[0][1] == 1
