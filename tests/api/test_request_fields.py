"""A field that another server's clients send acts, or is refused by name. Its neutral values pass."""

import msgspec
import pytest

from forebay.api.openai.generation_body import NO_LIMIT
from forebay.api.openai.requests import ChatCompletion, Completion
from forebay.api.openai.responses.request import CreateResponse
from forebay.api.openai.unimplemented import UNIMPLEMENTED
from forebay.runtime.errors import InvalidRequest
from tests.support.server import HELLO

BODIES = {Completion: {"prompt": "Hi"}, ChatCompletion: {"messages": HELLO}, CreateResponse: {"input": "Hi"}}
SCHEMA = {"enum": ["red", "blue"]}
each_api = pytest.mark.parametrize("kind", BODIES)


def translate(kind, fields):
    body = msgspec.convert(BODIES[kind] | fields, kind)
    body.refuse_unimplemented()
    return body.to_request(["Hi"], "tiny")


@each_api
@pytest.mark.parametrize(
    ("fields", "meant"),
    [
        ({"n_predict": 5}, {"max_tokens": 5}),
        ({"n_predict": -1}, {"max_tokens": NO_LIMIT}),
        ({"max_tokens": -1}, {"max_tokens": NO_LIMIT}),
        ({"n_predict": -1, "max_tokens": 5}, {"max_tokens": 5}),
        ({"stop": ["", "a"]}, {"stop": "a"}),
        ({"do_sample": False, "temperature": 0}, {"temperature": 0}),
        ({"max_new_tokens": 5, "max_tokens": 9}, {"max_tokens": 5}),
        ({"max_output_tokens": 5}, {"max_tokens": 5}),
        ({"min_new_tokens": 2}, {"min_tokens": 2}),
        ({"repeat_penalty": 1.2, "repeat_last_n": -1}, {"repetition_penalty": 1.2}),
        ({"stop_sequences": ["a"], "stop": "a"}, {"stop": ["a"]}),
        ({"grammar": "", "repeat_last_n": 64, "mirostat_tau": 5, "dry_base": 1.75, "cache_prompt": True}, {}),
        *(({name: value}, {}) for name, neutral in UNIMPLEMENTED.items() for value in neutral[:1]),
    ],
    ids=str,
)
def test_a_synonym_acts_and_a_neutral_value_passes(kind, fields, meant):
    assert translate(kind, fields) == translate(kind, meant)


@each_api
@pytest.mark.parametrize(
    ("fields", "name"),
    [
        *(({name: 2}, name) for name in ("mirostat", "dry_multiplier", "top_n_sigma", "thinking_token_budget")),
        ({"xtc_probability": 0.5}, "xtc_probability"),
        ({"samplers": ["temperature"]}, "samplers"),
        ({"lora": [{"id": 0, "scale": 1}]}, "lora"),
        ({"verbosity": "low"}, "verbosity"),
        ({"n_predict": 0}, "n_predict"),
        ({"do_sample": False}, "do_sample"),
        ({"repeat_penalty": 1.2, "repetition_penalty": 1.1}, "repeat_penalty"),
        ({"repeat_penalty": 1.2, "repeat_last_n": 64}, "repeat_last_n"),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}}, "thinking.budget_tokens"),
        ({"json_schema": SCHEMA, "grammar": 'root ::= "a"'}, "grammar"),
        ({"response_format": {"type": "text", "schema": SCHEMA}}, "response_format"),
    ],
    ids=str,
)
def test_what_cannot_act_is_refused_by_name(kind, fields, name):
    with pytest.raises(InvalidRequest, match=name) as caught:
        translate(kind, fields)
    assert caught.value.field == name


@pytest.mark.parametrize(
    "fields", [{"enable_thinking": False}, {"thinking": {"type": "disabled"}}, {"reasoning": {"effort": "none"}}]
)
def test_each_way_to_turn_thinking_off(narrow, fields):
    assert narrow.rendered(**fields) == "user=Hello;False"


@pytest.mark.parametrize(
    "fields",
    [
        {"json_schema": SCHEMA},
        {"response_format": {"type": "json_object", "schema": SCHEMA}},
        {"response_format": {"type": "json_schema", "schema": SCHEMA}},
        {"grammar": r'root ::= "\"red\"" | "\"blue\""'},
    ],
    ids=str,
)
def test_llama_cpps_constraints_hold(server, fields):
    assert server.chat(max_tokens=16, **fields).choices[0].message.content in ('"red"', '"blue"')
