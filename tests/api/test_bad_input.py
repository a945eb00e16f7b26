"""Whatever is wrong with a request, it gets a 4xx in OpenAI's shape, and the engine carries on."""

import copy
import json
import random

import pytest

from forebay.api.transport.http.bodies import MAX_CONTAINERS
from tests.support.server import CONTEXT, HELLO, VOCAB, events, refusal

COMPLETE, CHAT, RESPOND = "/v1/completions", "/v1/chat/completions", "/v1/responses"
VALID = {
    COMPLETE: {"prompt": "Hi", "max_tokens": 2},
    CHAT: {"messages": HELLO, "max_tokens": 2},
    RESPOND: {"input": "Hi", "max_output_tokens": 2},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [5]},
}
OUT_OF_RANGE = {
    "n": [0, 129, 1.5, True],
    "max_tokens": [0, -2, "2"],
    "min_tokens": [-1, 3],
    "temperature": [-0.1, float("nan"), float("inf"), 10**400, "hot"],
    "top_p": [-0.1, 1.1],
    "top_k": [-2, 2**63],
    "min_p": [2],
    "seed": [2**64, -(2**63) - 1],
    "repetition_penalty": [0],
    "frequency_penalty": [2.1],
    "presence_penalty": [-2.1],
    "logit_bias": [{VOCAB: 1}, {-1: 1}, {"cat": 1}, {5: "a"}, [1], dict.fromkeys(range(1025), 1)],
    "stop": [5, ["a"] * 65, "a" * 1025],
    "stop_token_ids": [[VOCAB], [-1]],
    "logprobs": [21, -1, "yes"],
    "prompt_logprobs": [21],
    "priority": [2**63],
    "cache_salt": [5, "a" * 1025],
    "stream": ["yes"],
    "best_of": [2],
}
REFUSED = {
    "tool_choice": "required",
    "functions": [{"name": "f"}],
    "response_format": {"type": "structural_tag"},
    "structural_tag": "{}",
    "guided_whitespace_pattern": " ",
}
CONSTRAINTS = [
    ({"response_format": {"type": "json_schema"}}, "response_format"),
    ({"response_format": {"type": "json_object"}, "guided_regex": "a"}, "guided_regex"),
    ({"structured_outputs": {"json": {}, "regex": "a"}}, "structured_outputs.regex"),
    ({"structured_outputs": {"choice": "a"}}, "structured_outputs.choice"),
    ({"structured_outputs": {"regex": "a", "whitespace_pattern": " "}}, "structured_outputs.whitespace_pattern"),
    ({"guided_choice": []}, "guided_choice"),
]
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": {"type": "null"}}}}}
BAD_FUNCTIONS = [{}, {"name": "a b"}, {"name": "f", "strict": 1}, {"name": "f", "parameters": {"type": "string"}}]
BAD_TOOLS = [{"type": "custom"}, {"name": "f"}, *({"function": function} for function in BAD_FUNCTIONS)]
BAD_CHOICES = ["any", {"type": "allowed_tools"}, {"type": "function", "function": {"name": "g"}}]
STATEFUL = {"conversation": "a", "background": True, "prompt": {"id": "a"}}
STATEFUL |= {"truncation": "auto", "include": ["message.output_text.logprobs"], "top_logprobs": 1, "n": 2}
MISTAKES = [
    *(
        (path, {name: value}, name)
        for path in (COMPLETE, CHAT)
        for name in OUT_OF_RANGE
        for value in OUT_OF_RANGE[name]
    ),
    *((path, {name: value}, name) for path in (COMPLETE, CHAT) for name, value in REFUSED.items()),
    *((path, fields, name) for path in (COMPLETE, CHAT, RESPOND) for fields, name in CONSTRAINTS),
    *((CHAT, {"tools": [tool]}, "tools[0]") for tool in BAD_TOOLS),
    *((CHAT, {"tools": [TOOL], "tool_choice": choice}, "tool_choice") for choice in BAD_CHOICES),
    (CHAT, {"tools": [TOOL, TOOL]}, "tools[1]"),
    (CHAT, {"tools": [TOOL], "messages": [{"role": "assistant", "tool_calls": [{}]}]}, "messages[0].tool_calls[0]"),
    (COMPLETE, {"tools": [TOOL]}, "tools"),
    *((RESPOND, {name: value}, name) for name, value in STATEFUL.items()),
    (RESPOND, {"tools": [{"type": "fuction", "name": "a"}]}, "tools[0]"),
    (RESPOND, {"tools": [{"type": "web_search"}, {"type": "function", "name": "a b"}]}, "tools[1]"),
    (RESPOND, {"tools": [{"type": "namespace", "name": "a", "tools": [{"type": "custom"}]}]}, "tools[0].tools[0]"),
    (RESPOND, {"tools": [{"type": "namespace", "name": "a"}]}, "tools[0].tools"),
    (RESPOND, {"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
    (RESPOND, {"tool_choice": {"type": "file_search"}}, "tool_choice"),
    (RESPOND, {"text": {"format": {"type": "json_schema"}}}, "text.format"),
    (RESPOND, {"text": {"verbosity": "loud"}}, "text.verbosity"),
    (RESPOND, {"max_output_tokens": 0}, "max_output_tokens"),
    (RESPOND, {"input": []}, "input"),
    (RESPOND, {"input": [{"content": "a"}]}, "input[0].role"),
    (RESPOND, {"input": [{"type": "computer_call", "id": "a"}]}, "input[0].type"),
    (RESPOND, {"input": [{"type": "function_call_output", "output": "a"}]}, "input[0].call_id"),
    (RESPOND, {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0]"),
    *((COMPLETE, {"prompt": prompt}, "prompt") for prompt in (None, 5, {})),
    (COMPLETE, {"prompt": ["a", 5]}, "prompt[1]"),
    (COMPLETE, {"prompt": [[5], [1.5]]}, "prompt[1][0]"),
    (COMPLETE, {"prompt_logprobs": 1, "stream": True}, "prompt_logprobs"),
    (COMPLETE, {"max_tokens": None, "min_tokens": CONTEXT}, "min_tokens"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": [{"content": "a"}]}, "messages[0].role"),
    (CHAT, {"messages": [{"role": "user", "content": [{"type": "thinking"}]}]}, "messages[0].content[0]"),
    (CHAT, {"messages": [{"role": "user", "content": [{"type": "text", "text": 5}]}]}, "messages[0].content[0].text"),
    (COMPLETE, {"split_special_tokens": True}, "split_special_tokens"),
    ("/tokenize", {"split_special_tokens": True}, "split_special_tokens"),
    (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content[0]"),
    (CHAT, {"max_completion_tokens": 0}, "max_completion_tokens"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs"),
    (CHAT, {"echo": True}, "echo"),
    (CHAT, {"continue_final_message": True}, "continue_final_message"),
    (CHAT, {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
    ("/tokenize", {"messages": HELLO}, "prompt"),
    ("/detokenize", {"tokens": [VOCAB]}, "tokens"),
]


@pytest.fixture(scope="module", autouse=True)
def engine_is_unharmed(server):
    before = server.ids()
    yield
    server.wait_until_idle()
    assert server.ids() == before


def post(server, path, **fields):
    return server.http.post(path, content=json.dumps(VALID[path] | fields))


@pytest.mark.parametrize(("path", "fields", "name"), MISTAKES, ids=lambda value: ascii(value)[:40])
def test_a_mistake_is_named(server, path, fields, name):
    assert refusal(post(server, path, **fields))["param"] == name


@pytest.mark.parametrize("prompt", ["", [], [[]], ["a", ""], [VOCAB], [-1], [[5], [2**70]]])
def test_an_empty_prompt_or_unknown_id_never_reaches_the_engine(server, prompt):
    before = server.metric("prompt_tokens_total")
    assert refusal(post(server, COMPLETE, prompt=prompt, stream=True))["param"] == "prompt"
    assert server.metric("prompt_tokens_total") == before


@pytest.mark.parametrize("length", [CONTEXT, 99_999])
def test_a_long_prompt_is_refused_with_the_counts(server, length):
    error = refusal(post(server, COMPLETE, prompt=[5] * length))
    assert (error["param"], error["code"]) == ("prompt", "context_length_exceeded")
    assert f"maximum context length is {CONTEXT} tokens" in error["message"]
    assert f"{length} prompt tokens" in error["message"]


@pytest.mark.parametrize("path", VALID)
def test_an_unknown_model(server, path):
    assert refusal(post(server, path, model="gpt-4"), 404)["param"] == "model"


def test_what_asks_for_nothing_is_accepted(server):
    nothing = {"tools": [], "tool_choice": "none", "response_format": {"type": "text"}, "user": "me", "novel": 1}
    answer = server.chat(**nothing | dict.fromkeys(set(OUT_OF_RANGE) - {"max_tokens", "temperature"}))
    assert answer.choices == server.chat().choices


@pytest.mark.parametrize("path", VALID)
@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"null", b"{}", b'{"prompt": "\xff"}', b"{} {}", b"[" * 9999], ids=len
)
def test_a_malformed_body(server, path, body):
    assert refusal(server.http.post(path, content=body))["type"] == "invalid_request_error"


def test_nesting_of_any_depth(server):
    """Whichever layer runs out of stack first."""
    statuses = set()
    for depth in range(900, 1010):
        nest = "[" * depth + "]" * depth
        for fields in (f'"messages": [{{"role": "user", "tool_calls": [{{"a": {nest}}}]}}]', f'"a": {nest}, "b": NaN'):
            statuses.add(server.http.post("/tokenize", content=f"{{{fields}}}").status_code)
    assert statuses == {200, 400}


def test_a_body_over_the_limits(server):
    body = json.dumps({"prompt": "a" * (8 << 20)}).encode()
    for content in (body, iter([body])):  # With its length declared, and without.
        assert "8 MiB" in refusal(server.http.post(COMPLETE, content=content), 413)["message"]
    assert "arrays" in refusal(post(server, COMPLETE, user='\\"\\', prompt=[[]] * MAX_CONTAINERS), 413)["message"]
    assert post(server, COMPLETE, user='\\"{[' * MAX_CONTAINERS).status_code == 200


def test_no_mutation_of_a_valid_body_gets_a_5xx(server):
    odd = [None, True, False, 0, 1, -1, 3, 2**31, 2**63 - 1, 2**64, -(2**63), 10**400, 0.5, 1e-320, 1e308, float("nan")]
    odd += ["", "a", "\0", "\ud800", "🌊", "{{", [], [None], [[]], [""], [2**64], [0], {}, {"": None}, {"1": 1e308}]
    shared = dict.fromkeys(("n", "top_k", "top_p", "seed", "priority", "temperature", "repetition_penalty"), 1) | {
        **dict.fromkeys(("min_p", "min_tokens", "frequency_penalty", "presence_penalty"), 0),
        **dict.fromkeys(("ignore_eos", "skip_special_tokens", "add_special_tokens", "stream", "echo"), False),
        **dict.fromkeys(("max_completion_tokens", "prompt_logprobs", "cache_salt", "model", "best_of", "tools")),
        "max_tokens": 2,
        "stop": ["x"],
        "stop_token_ids": [7],
        "logit_bias": {"5": 1},
        "stream_options": {"include_usage": True},
    }
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    chat = {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "a"}], "name": "me"},
            {"role": "assistant", "content": "b", "tool_calls": [call], "reasoning": "c"},
        ],
        "chat_template_kwargs": {"a": 1},
        "documents": [{"text": "d"}],
        "add_generation_prompt": False,
        "continue_final_message": True,
    }
    offer = {"tools": [TOOL], "tool_choice": "auto", "parallel_tool_calls": False}
    items = [
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "a"}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "b"}]},
        {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": "c"},
        {"type": "custom_tool_call", "call_id": "b", "namespace": "n", "name": "g", "input": "d"},
        {"type": "custom_tool_call_output", "call_id": "b", "output": [{"type": "input_image"}]},
    ]
    custom = {"type": "custom", "name": "g", "format": {"type": "grammar", "syntax": "regex", "definition": "d"}}
    namespace = {"type": "namespace", "name": "n", "description": "e", "tools": [custom]}
    response = {"input": items, "instructions": "d", "text": {"format": {"type": "text"}}, "max_tokens": 2}
    bodies = [
        (CHAT, chat | offer | {"max_tokens": 2, "stream": True, "structured_outputs": {"json": None}}),
        (RESPOND, response | offer | {"tools": [{"type": "function", **TOOL["function"]}, namespace]}),
        (COMPLETE, shared | {"prompt": [[5, 6], [7]], "logprobs": 1, "echo": True}),
        (COMPLETE, shared | {"prompt": ["a", "b"], "logprobs": 1, "echo": True, "stream": True}),
        (CHAT, shared | chat | {"logprobs": True, "top_logprobs": 1}),
        ("/tokenize", chat | {"return_token_strs": True}),
        ("/detokenize", {"tokens": [5, 6]}),
    ]

    def places(value):
        for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
            yield value, key
            yield from places(value[key])

    chance, accepted = random.Random(0), 0
    for _ in range(1500):
        path, body = copy.deepcopy(chance.choice(bodies))
        for _ in range(chance.randint(1, 2)):
            holder, key = chance.choice(list(places(body)))
            holder[key] = copy.deepcopy(chance.choice(odd))
        ceilings = body.get("max_tokens", 0), body.get("max_completion_tokens") or 0
        if any(each is None or (isinstance(each, int) and each > 3) for each in ceilings):
            body["max_new_tokens"] = 2  # Otherwise it would run to the end of the context.
        response = server.http.post(path, content=json.dumps(body))
        if response.status_code == 200:
            accepted += 1
            assert not body.get("stream") or all("error" not in event for event in events(response.text.split("\n")))
        else:
            assert response.status_code in (400, 404) and refusal(response, response.status_code)["param"], body
    assert accepted > 100
