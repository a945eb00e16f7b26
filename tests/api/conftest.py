"""The servers that these tests share. They run in this process, on the fake model, and each test leaves them idle."""

import json
from unittest.mock import patch

import pytest

from forebay.inputs.chat.templates import ChatTemplates
from tests.support.fake_model import save_fake
from tests.support.in_process import InProcessServer
from tests.support.tgis import connect
from tests.support.tool_templates import THINKING

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}={{ m.content if m.content is string else m.content | tojson }};{% endfor %}"
    "{{ mood }}{{ enable_thinking }}"
)


@pytest.fixture(scope="session")
def fake(tmp_path_factory):
    return save_fake(tmp_path_factory.mktemp("fake"))


@pytest.fixture(scope="session")
def server(fake):
    with InProcessServer(fake, name="team/fake", grpc=True) as server:
        yield server


@pytest.fixture
def tgis(server):
    with connect(server) as client:
        yield client


@pytest.fixture(scope="session")
def narrow(tmp_path_factory):
    """A server that runs one sequence at a time and queues two. It has its own template and generation config."""
    folder = save_fake(tmp_path_factory.mktemp("narrow"))
    config = {"max_new_tokens": 24, "eos_token_id": [100, 200]}
    config |= {"suppress_tokens": [300, -1, 10**6], "begin_suppress_tokens": [400]}
    (folder / "generation_config.json").write_text(json.dumps(config))
    (folder / "own.jinja").write_text(TEMPLATE)
    with InProcessServer(
        folder,
        max_num_seqs=1,
        max_queued=2,
        chat_template=folder / "own.jinja",
        chat_template_content_format="string",
        trust_request_chat_template=True,
    ) as server:
        yield server


@pytest.fixture(scope="session")
def agent(tmp_path_factory):
    """A server with a key and a short context, whose template has tools and thinking. It holds two sequences."""
    folder = save_fake(tmp_path_factory.mktemp("agent"))
    (folder / "chat_template.jinja").write_text(THINKING)
    with InProcessServer(
        folder, name="fake", keys=("key",), max_model_len=4096, max_num_seqs=1, max_queued=1
    ) as server:
        yield server
        server.wait_until_idle()


@pytest.fixture
def prompts():
    """The prompts that chat templates write during the test."""
    written = []
    render = ChatTemplates.render

    def recording(*arguments, **settings):
        written.append(render(*arguments, **settings))
        return written[-1]

    with patch.object(ChatTemplates, "render", recording):
        yield written
