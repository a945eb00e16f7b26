"""/v1/responses, held to the official client's types and to the chat that it amounts to."""

import json
import random
from itertools import groupby, pairwise

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from forebay.api.openai.responses.tools import custom_input
from forebay.api.transport.http.responses import KEEP_ALIVE_SECONDS
from forebay.serving.image_loader import TEXT_ONLY_NOTE
from tests.support.server import CONTEXT, EOS, HELLO, refusal
from tests.support.tool_templates import function

PICK = function("pick", True, n={"const": 7})
FLAT = {"type": "function", **PICK["function"]}
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: /x/"}}
FILES = {"type": "namespace", "name": "files", "description": "The project's files.", "tools": [FLAT, PATCH]}
HOSTED = [{"type": "web_search"}, {"type": "image_generation", "output_format": "png"}]
EVENT = TypeAdapter(ResponseStreamEvent)


def streamed(server, **body):
    """Events, each checked against its type, its name and its number."""
    events = []
    for block in server.http.post("/v1/responses", json=body | {"stream": True}).text.split("\n\n")[:-1]:
        if not block.startswith("event: keepalive"):
            name, data = block.split("\n")
            events.append(event := EVENT.validate_json(data.removeprefix("data: ")))
            assert (name, event.sequence_number) == (f"event: {event.type}", len(events) - 1)
    return events


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def template_gets(server, expression, **body):
    """Return the value of an expression in the chat template."""
    body = {
        "input": "Hello",
        "chat_template": f"{{{{ raise_exception('<<' ~ ({expression}) | tojson ~ '>>') }}}}",
    } | body
    message = refusal(server.http.post("/v1/responses", json=body))["message"]
    return json.loads(message.partition("<<")[2].rpartition(">>")[0])


def stages(events):
    return [name.removeprefix("response.") for name, _ in groupby(event.type for event in events)]


def test_a_response_is_the_chat_that_it_amounts_to(server):
    chat = server.chat([{"role": "system", "content": "Be brief."}, *HELLO])
    body = {"instructions": "Be brief.", "temperature": 0, "max_output_tokens": 8, "metadata": {"a": "b"}}
    for given in ("Hello", HELLO, [{"role": "user", "content": [{"type": "input_text", "text": "Hello"}]}]):
        response = Response.model_validate(server.post("/v1/responses", input=given, store=False, **body))
        assert response.output_text == chat.choices[0].message.content
    assert (response.usage.input_tokens, response.usage.output_tokens) == (chat.usage.prompt_tokens, 8)
    assert response.status == response.output[0].status == "incomplete"
    assert response.incomplete_details.reason == "max_output_tokens"
    assert {name: getattr(response, name) for name in body} == body


def test_items_join_into_turns(narrow):
    items = [
        {"role": "developer", "content": "a"},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "b"}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "c"}]},
        *({"type": "function_call", "call_id": id, "name": "pick", "arguments": '{"n": 7}'} for id in "de"),
        {"type": "function_call_output", "call_id": "d", "output": "f"},
        {"role": "assistant", "content": "g"},
    ]
    template = (
        "{% set turns = namespace(text='') %}{% for m in messages %}{% set turns.text = turns.text ~ m.role ~ ':' ~ "
        "m.reasoning_content ~ m.content ~ m.tool_calls | map(attribute='id') | join ~ m.tool_call_id ~ ' ' %}"
        "{% endfor %}{{ raise_exception(turns.text ~ reasoning_effort) }}"
    )
    body = {"input": items, "chat_template": template, "reasoning": {"effort": "low"}}
    error = narrow.http.post("/v1/responses", json=body).json()["error"]
    assert "system:a assistant:bcde tool:fd assistant:g low" in error["message"]


@pytest.mark.parametrize(("tokens", "status"), [(1, "incomplete"), (20, "completed")])
def test_the_events_of_a_message(server, tokens, status):
    text = {"format": {"type": "json_schema", "name": "n", "schema": {"const": "a b c"}}}
    events = streamed(server, input="Hello", text=text, max_output_tokens=tokens, temperature=0)
    assert stages(events) == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done", status),
    ]
    said, response = "".join(event.delta for event in events[4:-4]), events[-1].response
    assert said == events[-4].text == events[-3].part.text == response.output_text
    assert response.output == [events[-2].item] and response.status == status
    assert (said == '"a b c"') == (status == "completed")


def test_the_events_of_several_calls(server):
    body = {"input": "Hello", "tools": [FLAT], "tool_choice": "required", "max_output_tokens": 150, "temperature": 0}
    events = streamed(server, **body, logit_bias={EOS: -100})
    output = events[-1].response.output
    one = ["output_item.added", "function_call_arguments.delta", "function_call_arguments.done", "output_item.done"]
    assert stages(events)[2:10] == one * 2
    assert [event.item for event in events if event.type == "response.output_item.done"] == output
    assert [item.status for item in output] == ["completed"] * (len(output) - 1) + ["incomplete"]
    for index, call in enumerate(output[:2]):
        added, *deltas, done, _ = [event for event in events if getattr(event, "output_index", None) == index]
        assert (added.item.call_id, added.item.name, done.item_id) == (call.call_id, "pick", call.id)
        assert "".join(event.delta for event in deltas) == done.arguments == call.arguments
        assert json.loads(call.arguments) == {"n": 7}


def test_a_named_function(server):
    tools, named = [FLAT | {"name": "other"}, FLAT], {"type": "function", "name": "pick"}
    response = Response.model_validate(server.post("/v1/responses", input="Hello", tools=tools, tool_choice=named))
    assert [(item.name, item.status) for item in response.output] == [("pick", "completed")]
    assert [tool.name for tool in response.tools] == ["other", "pick"] and response.tool_choice.name == "pick"


def test_a_failure_midway_is_the_last_event(server):
    *_, last = streamed(server, input="Hello", guided_regex=r"a\x04")  # No token has that byte.
    assert (last.type, last.response.status, last.response.error.code) == (
        "response.failed",
        "failed",
        "invalid_prompt",
    )


def test_the_model_sees_namespaces_and_custom_tools_as_functions_and_no_hosted_tools(narrow):
    tools = [*HOSTED, FILES]
    assert template_gets(narrow, "tools | map(attribute='function.name') | list", tools=tools) == [
        "files__pick",
        "files__patch",
    ]
    pick, patch = template_gets(narrow, "tools | map(attribute='function.description') | list", tools=tools)
    assert pick.startswith("The project's files.") and patch.endswith("lark grammar:\nstart: /x/")
    allowed = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "custom", "name": "patch"}, HOSTED[0]]}
    names = template_gets(
        narrow, "tools | map(attribute='function.name') | list", tools=[FLAT, PATCH], tool_choice=allowed
    )
    assert names == ["patch"]


def test_hosted_tools_change_nothing(server):
    body = {"model": server.name, "input": "Hello", "temperature": 0, "max_output_tokens": 4}
    plain = server.client.responses.create(**body)
    hosted = server.client.responses.create(**body, tools=HOSTED, include=["web_search_call.action.sources"])
    assert (hosted.output_text, hosted.usage.input_tokens) == (plain.output_text, plain.usage.input_tokens)
    assert hosted.tools == []


def test_calls_come_back_as_their_tools_kind_with_the_namespace_apart(server):
    text = '*** Begin "Patch"\n\t+ Zürich \\ 🌊'
    reply = call("files__pick", n=7) + call("files__patch", input=text) + call("patch", input="a") + "<|im_end|>"
    body = {"input": "Hello", "tools": [FILES, PATCH, *HOSTED]}
    with server.replying(reply):
        events = streamed(server, **body)
        whole = server.client.responses.create(model=server.name, **body)
        with server.client.responses.stream(model=server.name, **body) as stream:
            accumulated = stream.get_final_response()
    done = [event.item for event in events if event.type == "response.output_item.done"]
    for pick, patch, bare in (done, events[-1].response.output, whole.output, accumulated.output):
        assert (pick.type, pick.namespace, pick.name, pick.arguments) == ("function_call", "files", "pick", '{"n": 7}')
        assert (patch.type, patch.namespace, patch.name, patch.input) == ("custom_tool_call", "files", "patch", text)
        assert (bare.type, bare.namespace, bare.name, bare.input) == ("custom_tool_call", None, "patch", "a")
    _, *deltas, input_done, _ = [event for event in events if getattr(event, "output_index", None) == 1]
    assert {event.type for event in deltas} == {"response.custom_tool_call_input.delta"}
    assert "".join(event.delta for event in deltas) == input_done.input == text


def test_a_custom_tool_can_be_demanded(server):
    choice = {"type": "custom", "name": "patch"}
    body = {"input": "Hello", "tools": [FLAT, PATCH], "tool_choice": choice, "max_output_tokens": 40, "temperature": 0}
    [item] = server.client.responses.create(model=server.name, **body).output
    assert (item.type, item.name) == ("custom_tool_call", "patch")
    assert item.input and not item.input.startswith('{"input"')


def test_an_agents_history_keeps_each_output_after_its_calls_turn(narrow):
    items = [
        {"type": "web_search_call", "id": "a", "status": "completed"},
        {"role": "assistant", "content": "a", "phase": "commentary"},
        {"type": "custom_tool_call", "call_id": "c", "namespace": "mcp__files__", "name": "patch", "input": "x"},
        {"role": "assistant", "content": "b"},
        {"type": "custom_tool_call_output", "call_id": "c", "output": [{"type": "input_image", "image_url": "data:,"}]},
    ]
    assert template_gets(narrow, "messages | map(attribute='content') | list", input=items) == ["a\nb", TEXT_ONLY_NOTE]
    function = template_gets(narrow, "messages[0].tool_calls[0].function", input=items)
    assert function == {"name": "mcp__files__patch", "arguments": {"input": "x"}}


@pytest.mark.parametrize(("verbosity", "system"), [("low", "A.\n\nKeep your answers brief."), ("medium", "A.")])
def test_verbosity_is_an_instruction(narrow, verbosity, system):
    assert template_gets(narrow, "messages[0].content", instructions="A.", text={"verbosity": verbosity}) == system


def test_a_custom_input_is_the_same_wherever_its_arguments_are_cut():
    chance = random.Random(0)
    cases = {'{"patch": "a"}': '{"patch": "a"}', r'{"input": "\d \ud83c': "\\d \ufffd", '{"input":"a", "b": "c"}': "a"}
    for _ in range(200):
        text = "".join(chance.choices('au"\\\n\0é🌊', k=chance.randrange(30)))
        cases[json.dumps({"input": text}, ensure_ascii=chance.random() < 0.5, indent=chance.choice([None, 2]))] = text
    for arguments, text in cases.items():
        cuts = [0, *sorted(chance.choices(range(len(arguments)), k=6)), len(arguments)]
        for parts in ([arguments], arguments, [arguments[start:end] for start, end in pairwise(cuts)]):
            assert "".join(custom_input(parts)) == text


def test_a_silent_stream_gets_events_and_not_only_comments(server):
    body = {"model": server.name, "input": "Hello", "max_output_tokens": 2, "temperature": 0}
    expected = server.client.responses.create(**body).output_text
    with server.stalled(), server.client.responses.stream(**body) as stream:
        assert [next(stream).type, next(stream).type] == ["response.created", "response.in_progress"]
        server.skip(2 * KEEP_ALIVE_SECONDS + 1)
        assert next(stream).type == "keepalive"
        server.engine.running.set()
        assert "".join(event.delta for event in stream if event.type == "response.output_text.delta") == expected


def test_a_streamed_overflow_is_a_failed_response(server):
    body = {"input": "a " * CONTEXT, "stream": True}
    response = server.http.post("/v1/responses", json=body)
    last = json.loads(response.text.rpartition("data: ")[2])
    assert (response.status_code, last["type"]) == (200, "response.failed")
    assert last["response"]["error"]["code"] == "context_length_exceeded"
    with pytest.raises(openai.APIError, match="maximum context length") as caught:
        list(server.client.responses.create(model=server.name, **body))
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "input")
