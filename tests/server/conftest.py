"""Servers that tests share. Each test leaves them idle and well."""

import json
import shutil

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.checkpoints import SMOL, hub_folder
from tests.support.server import serving
from tests.support.tgis import connect

EXACT = "--activations", "float32"
"""For servers whose numbers are compared with transformers' in float32."""
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}={{ m.content if m.content is string else m.content | tojson }};{% endfor %}"
    "{{ mood }}{{ enable_thinking }}"
)


@pytest.fixture(scope="session")
def tokenizer():
    return AutoTokenizer.from_pretrained(hub_folder(SMOL))


@pytest.fixture(scope="session")
def server(tiny):
    with serving(
        tiny, "--served-model-name", "team/tiny", "--threads", 1, "--memory", "4GiB", "--grpc-port", 0, *EXACT
    ) as server:
        yield server


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("prefixes")


@pytest.fixture(scope="session")
def smol(store):
    with serving(hub_folder(SMOL), "--threads", 1, "--grpc-port", 0, *EXACT, PREFIX_STORE_PATH=store) as server:
        yield server


@pytest.fixture(scope="session")
def smol_oracle():
    return AutoModelForCausalLM.from_pretrained(hub_folder(SMOL), dtype="float32").eval()


@pytest.fixture
def tgis(server):
    """The tiny model, with no prefix store."""
    with connect(server) as client:
        yield client


@pytest.fixture
def smol_tgis(smol):
    with connect(smol) as client:
        yield client


@pytest.fixture(scope="session")
def narrow(tiny, tmp_path_factory):
    """Runs one sequence at a time, with two waiting, and has a template and generation config of its own."""
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("narrow") / "model")
    defaults = {"temperature": 0.7, "top_k": 30, "top_p": 0.8, "min_p": 0.4, "repetition_penalty": 0.2}
    settings = defaults | {"max_new_tokens": 24, "eos_token_id": [100, 200]}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    (folder / "own.jinja").write_text(TEMPLATE)
    flags = ["--max-num-seqs", 1, "--max-queued", 2, "--threads", 1, "--trust-request-chat-template", *EXACT]
    flags += ["--chat-template", folder / "own.jinja", "--chat-template-content-format", "string"]
    with serving(folder, *flags) as server:
        server.defaults = defaults
        yield server
