"""Anthropic's Messages API, through the official client, and as Claude Code uses it."""

import json
import random
import re
from unittest.mock import patch

import anthropic
import pytest

from forebay.api.anthropic.blocks import AnthropicMessage, TextBlock, ToolResultBlock, ToolUseBlock, to_chat_messages
from forebay.api.chats import ATTACHMENT_NOTE
from forebay.api.transport.http.responses import KEEP_ALIVE_SECONDS
from forebay.runtime.errors import EngineFailure
from forebay.serving.image_loader import TEXT_ONLY_NOTE
from forebay.serving.output import SequenceOutput
from tests.support.server import HELLO, PATIENCE
from tests.support.tool_templates import PAIR

END = "<|im_end|>"
READ = {"name": "Read", "description": "Reads a file.", "input_schema": {"type": "object", "properties": {"path": {}}}}
CALL = '<tool_call>\n{"name": "Read", "arguments": {"path": "ü.py"}}\n</tool_call>'
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}}
REQUEST = {"model": "fake", "messages": HELLO, "max_tokens": 100}
PAGE_TOKENS = 32


@pytest.fixture(scope="module")
def client(agent):
    http = anthropic.DefaultHttpxClient(trust_env=False)
    settings = {"base_url": agent.url, "api_key": "key", "max_retries": 0, "timeout": PATIENCE, "http_client": http}
    with anthropic.Anthropic(**settings) as client:
        yield client


def both_ways(client, **fields):
    """Return the whole message, once it has been compared with what the client's helper makes of the stream."""
    request = REQUEST | {"extra_body": {"temperature": 0}} | fields
    whole = client.messages.create(**request)
    with client.messages.stream(**request) as stream:
        streamed = stream.get_final_message()
    assert blocks(whole) == blocks(streamed)
    assert (whole.stop_reason, whole.stop_sequence) == (streamed.stop_reason, streamed.stop_sequence)
    assert (prompt_tokens(whole), whole.usage.output_tokens) == (prompt_tokens(streamed), streamed.usage.output_tokens)
    return whole


def blocks(message):
    return [block.model_dump(exclude_none=True, exclude={"id"}) for block in message.content]


def prompt_tokens(message):
    usage = message.usage
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


def user(*content):
    return [{"role": "user", "content": list(content)}]


def failure(response, status):
    assert response.status_code == status, response.text
    body = response.json()
    assert body.keys() == {"type", "error"} and body["type"] == "error" and body["error"].keys() == {"type", "message"}
    return body["error"]


def test_a_reply_has_the_tokens_of_openais_route(agent, client):
    settings = {"temperature": 0, "max_tokens": 8}
    chat = agent.post("/v1/chat/completions", messages=HELLO, enable_thinking=False, **settings)
    message = both_ways(client, max_tokens=8)
    assert blocks(message) == [text(chat["choices"][0]["message"]["content"])]
    assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", 8)
    counted = client.messages.count_tokens(model="fake", messages=HELLO).input_tokens
    assert prompt_tokens(message) == chat["usage"]["prompt_tokens"] == counted


def test_each_way_to_stop(agent, client):
    with agent.replying(f"one two three{END}"):
        assert both_ways(client).stop_reason == "end_turn"
        stopped = both_ways(client, stop_sequences=[" three"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        "one two",
        "stop_sequence",
        " three",
    )
    assert both_ways(client, messages=user(text(" a" * 4070))).stop_reason == "model_context_window_exceeded"
    warming = both_ways(client, max_tokens=0)
    assert (warming.content, warming.stop_reason) == ([], "max_tokens")


def test_thinking_text_and_calls_are_blocks_in_order(agent, client):
    call = {"type": "tool_use", "name": "Read", "input": {"path": "ü.py"}}
    thought = {"type": "thinking", "thinking": "I wonder.", "signature": "unsigned"}
    with agent.replying(f"<think>\nI wonder.\n</think>\n\nLet me see.\n{CALL}\n{CALL}{END}"):
        message = both_ways(client, tools=[READ], thinking={"type": "enabled", "budget_tokens": 1024})
        omitted = both_ways(
            client,
            tools=[READ],
            thinking={"type": "adaptive", "display": "omitted"},
            tool_choice={"type": "auto", "disable_parallel_tool_use": True},
        )
    assert blocks(message) == [thought, text("Let me see."), call, call]
    assert message.stop_reason == "tool_use" and message.content[2].id != message.content[3].id
    assert blocks(omitted) == [thought | {"thinking": ""}, text("Let me see."), call]


def test_a_model_that_always_thinks_shows_it_only_when_asked(agent, client):
    with patch("forebay.inputs.chat.templates._thinking", return_value="begun"), agent.replying(f"Hm.</think>Hi.{END}"):
        shown = both_ways(client, thinking={"type": "adaptive"})
        hidden = both_ways(client)
    assert [block.type for block in shown.content] == ["thinking", "text"]
    assert blocks(hidden) == [text("Hi.")]


def test_a_call_that_is_cut_off_does_not_pass_for_whole(agent, client):
    with agent.replying(CALL):
        cut = client.messages.create(**REQUEST | {"max_tokens": len(agent.encode(CALL.split("ü")[0]))}, tools=[READ])
    assert (cut.stop_reason, cut.content[0].input) == ("max_tokens", {"INVALID_JSON": '{"path": "'})


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "pick"}])
def test_a_call_can_be_demanded(client, choice):
    tools = [SEARCH, {"name": "pick", "input_schema": PAIR}]
    message = both_ways(client, tools=tools, tool_choice=choice | {"disable_parallel_tool_use": True})
    assert message.stop_reason == "tool_use" and message.content[0].input.keys() == {"a", "b"}


def test_an_answer_can_follow_a_schema(client):
    message = both_ways(client, output_config={"format": {"type": "json_schema", "schema": PAIR}})
    assert json.loads(message.content[0].text).keys() == {"a", "b"}


def test_what_the_model_reads_of_each_block(client, prompts):
    document = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Buy milk."}}
    use = {"type": "tool_use", "id": "toolu_1", "name": "Read", "input": {"path": "a"}}
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": [text("No file.")], "is_error": True}
    messages = [
        *user(document),
        {"role": "user", "content": "Well?"},
        {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}, use]},
        *user(result, text("Go on.")),
        {"role": "assistant", "content": "I would"},
    ]
    client.messages.count_tokens(model="fake", system=[text("Be"), text("brief.")], messages=messages)
    assert prompts == [
        "system: Be\n\nbrief.;user: Notes\n\nBuy milk.\n\nWell?;"
        'assistant: <tool_call>\n{"name": "Read", "arguments": {"path": "a"}}\n</tool_call>;'
        "tool: toolu_1Error: No file.;user: Go on.;assistant: I would"
    ]


def test_a_tool_that_returns_an_image_or_a_pdf_does_not_end_the_conversation(client, prompts):
    result = {"type": "tool_result", "tool_use_id": "a", "content": [text("Saved."), IMAGE, PDF]}
    client.messages.count_tokens(model="fake", messages=user(result))
    assert f"Saved.\n{TEXT_ONLY_NOTE}\n{ATTACHMENT_NOTE}" in prompts[-1]


def test_claude_codes_turns_hit_the_prefix_cache(agent, client, prompts):
    """The billing header changes with each request, a system message follows each result, and cache_control moves."""
    cached = {"cache_control": {"type": "ephemeral"}}
    instructions = text("You are a coding agent. " * 60, **cached)

    def ask(number, history):
        header = text(f"x-anthropic-billing-header: cc_version=2.1.160.{number}; cc_entrypoint=cli; cch={number:05};")
        *earlier, last = history
        with client.beta.messages.stream(
            model="fake",
            max_tokens=32000,
            system=[header, instructions],
            messages=[*earlier, last | {"content": [text(last["content"], **cached)]}],
            tools=[READ | {"defer_loading": False, "eager_input_streaming": True}],
            thinking={"type": "adaptive"},
            output_config={"effort": "high"},
            metadata={"user_id": "someone"},
            betas=["claude-code-20250219", "context-management-2025-06-27"],
            extra_body={"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}},
        ) as stream:
            return stream.get_final_message()

    history = [{"role": "user", "content": "Fix the bug."}, {"role": "system", "content": "Skills: none."}]
    lengths = []
    with agent.replying(f"<think>\nRead it.\n</think>\n\n{CALL}{END}"):
        for turn in range(4):
            reply = ask(turn, history)
            assert reply.stop_reason == "tool_use"
            assert reply.usage.cache_read_input_tokens >= max(lengths, default=0) - PAGE_TOKENS
            lengths.append(prompt_tokens(reply))
            result = {"type": "tool_result", "tool_use_id": reply.content[-1].id, "content": f"Line {turn}. " * 30}
            history += [{"role": "assistant", "content": reply.content}, *user(result)]
            history.append({"role": "system", "content": f"Reminder {turn}."})
        another = ask(9, [{"role": "user", "content": "Something else."}])
    assert another.usage.cache_read_input_tokens >= len(agent.encode(instructions["text"])) > 10 * PAGE_TOKENS
    assert "billing" not in prompts[3] and prompts[3].count("system: ") == 1
    assert "Fix the bug.\n\nSkills: none.;" in prompts[3] and "Line 2. \n\nReminder 2.;assistant:" in prompts[3]


@pytest.mark.parametrize("seed", range(20))
def test_a_later_turn_changes_no_earlier_one_and_no_text_is_lost(seed):
    chance = random.Random(seed)
    messages = []
    for number in range(12):
        role = chance.choice(["user", "assistant", "system"])
        words = f"<{number}>"
        special = {"user": ToolResultBlock("id", words), "assistant": ToolUseBlock("id", words, {})}
        messages.append(
            AnthropicMessage(role, [chance.choice([TextBlock(words), special.get(role, TextBlock(words))])])
        )
    whole = to_chat_messages("Be brief.", messages)
    assert sorted(map(int, re.findall(r"<(\d+)>", repr(whole)))) == list(range(12))
    assert [message["role"] for message in whole].count("system") == 1
    for end in range(1, 12):
        if (messages[end].role == "assistant") != (messages[end - 1].role == "assistant"):
            earlier = to_chat_messages("Be brief.", messages[:end])
            assert earlier == whole[: len(earlier)]


def test_an_overflow_is_worded_as_claude_code_expects(agent, client):
    messages = user(text(" a" * 5000))
    tokens = client.messages.count_tokens(model="fake", messages=messages).input_tokens
    with pytest.raises(anthropic.BadRequestError) as refused:
        client.messages.create(**REQUEST | {"messages": messages}, stream=True)
    assert refused.value.body["error"]["message"] == f"prompt is too long: {tokens} tokens > 4095 maximum"
    huge = agent.http.post("/v1/messages", json=REQUEST | {"messages": user(text("a" * 600_000))})
    assert failure(huge, 400)["message"].startswith("prompt is too long")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"max_tokens": None}, "max_tokens is invalid"),
        ({"messages": []}, "messages is invalid"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role"),
        ({"messages": user({"type": "video"})}, "messages[0].content[0].type"),
        ({"messages": user(text("See"), IMAGE)}, "takes no images"),
        ({"messages": user(PDF)}, "messages[0].content[0] is a PDF"),
        ({"messages": user(PDF | {"citations": {"enabled": True}})}, "citations"),
        ({"messages": user({"type": "tool_use", "id": "a", "name": "b", "input": {}})}, "the assistant's message"),
        ({"tools": [SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}}, "only Anthropic's servers"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash_20250124"),
        ({"temperature": -1}, "temperature"),
    ],
)
def test_bad_input_is_refused_by_name(agent, fields, words):
    error = failure(agent.http.post("/v1/messages", json=REQUEST | fields), 400)
    assert error["type"] == "invalid_request_error" and words in error["message"]


def test_other_errors_have_anthropics_shape(agent, client):
    with pytest.raises(anthropic.AuthenticationError) as refused:
        client.with_options(api_key="wrong").messages.create(**REQUEST)
    assert refused.value.body["error"]["type"] == "authentication_error"
    assert [model.id for model in client.models.list()] == ["fake"]
    unknown = failure(agent.http.post("/v1/messages", json=REQUEST | {"model": "claude-opus"}), 404)
    assert unknown["type"] == "not_found_error" and "'fake'" in unknown["message"]
    assert failure(agent.http.post("/v1/messages/batches"), 404)["type"] == "not_found_error"
    assert failure(agent.http.post("/v1/messages", content=bytes(9 << 20)), 413)["type"] == "request_too_large"


def test_a_failure_inside_a_stream_is_an_error_event(client):
    with (
        patch.object(SequenceOutput, "advance", side_effect=EngineFailure("It broke.")),
        pytest.raises(anthropic.APIStatusError) as failed,
    ):
        list(client.messages.create(**REQUEST, stream=True))
    assert failed.value.status_code == 200
    assert failed.value.body == {"type": "error", "error": {"type": "api_error", "message": "It broke."}}


def test_pings_fill_a_prefill_and_a_queue_and_a_full_queue_is_refused(agent):
    def stream():
        return agent.http.stream("POST", "/v1/messages", json=REQUEST | {"stream": True, "max_tokens": 2})

    with agent.stalled(), stream() as reading, stream() as queued:
        assert failure(agent.http.post("/v1/messages", json=REQUEST), 429)["type"] == "rate_limit_error"
        agent.skip(2 * KEEP_ALIVE_SECONDS + 1)
        agent.engine.running.set()
        for response in (reading, queued):
            names = re.findall("^event: (.*)", response.read().decode(), re.MULTILINE)
            assert names[:2] == ["message_start", "ping"] and names[-2:] == ["message_delta", "message_stop"]
    agent.wait_until_idle()
