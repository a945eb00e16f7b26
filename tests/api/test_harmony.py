"""A reply that is a series of messages, through the official client. Grammars and biases write the model's lines."""

import json

import pytest

from tests.api.test_tools import PICK, PICKED, WORD, add_markers, both_ways
from tests.support.fake_model import save_fake
from tests.support.in_process import InProcessServer
from tests.support.server import HELLO
from tests.support.tool_templates import HARMONY, HARMONY_MARKERS

IDS = {marker: 3 + number for number, marker in enumerate(HARMONY_MARKERS)}


@pytest.fixture(scope="module")
def harmony(tmp_path_factory):
    folder = add_markers(save_fake(tmp_path_factory.mktemp("harmony")), IDS, HARMONY)
    with InProcessServer(folder, trust_request_chat_template=True, tool_call_parser="openai") as server:
        yield server
        server.wait_until_idle()


def thinking_first(server):
    """The biases choose the analysis channel, say one word for a while, and end the message."""
    [letter] = server.post("/tokenize", prompt="analysis", add_special_tokens=False)["tokens"][:1]
    return {"logit_bias": {WORD: 100, IDS["<|end|>"]: 80, IDS["<|channel|>"]: 70, letter: 60}, "frequency_penalty": 2}


def test_a_call_follows_the_reasoning(harmony):
    fields = {"tools": [PICK], "tool_choice": "required", "parallel_tool_calls": False}
    [choice] = both_ways(harmony, **fields, **thinking_first(harmony))
    [call] = choice.message.tool_calls
    assert json.loads(call.function.arguments) == PICKED and choice.finish_reason == "tool_calls"
    assert choice.message.content is None and set(choice.message.reasoning.split()) == {"the"}


def test_a_constraint_applies_within_the_final_channel(harmony):
    [choice] = both_ways(harmony, guided_regex="yes", **thinking_first(harmony))
    assert choice.message.content == "yes" and set(choice.message.reasoning.split()) == {"the"}


def test_the_flag_decides_the_format_and_its_call_token_ends_the_reply(harmony):
    plain = "{% for m in messages %}{{ m.content }}{% endfor %}"
    [choice] = both_ways(harmony, chat_template=plain, logit_bias={IDS["<|call|>"]: 100})
    assert choice.finish_reason == "stop"


@pytest.mark.parametrize("fields", [{}, {"output_config": {"format": {"type": "json_schema", "schema": {"const": 1}}}}])
def test_anthropics_budget_closes_the_reasoning_and_nothing_else(harmony, fields):
    thinking = {"type": "enabled", "budget_tokens": 5}
    request = {"messages": HELLO, "max_tokens": 40, "temperature": 0, "thinking": thinking}
    final = "<|start|>assistant<|channel|>final<|message|>"
    with harmony.replying(f"<|channel|>analysis<|message|>{' the' * 6}{final}1<|im_end|>"):
        thought, answer = harmony.post("/v1/messages", **request, **fields)["content"]
    assert (thought["thinking"].split(), answer["text"]) == (["the"] * 5, "1")
    with harmony.replying(f"<|channel|>final<|message|>{' the' * 12}<|im_end|>"):
        [answer] = harmony.post("/v1/messages", **request)["content"]
    assert answer["text"].split() == ["the"] * 12
