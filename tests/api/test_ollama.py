"""Ollama's API, through the official client."""

import json
from unittest.mock import patch

import ollama
import pytest

from forebay.api.transport.http.responses import KEEP_ALIVE_SECONDS
from forebay.runtime.errors import EngineFailure
from forebay.serving.output import SequenceOutput
from forebay.serving.service import ModelService
from tests.support.in_process import InProcessServer
from tests.support.server import HELLO, PATIENCE
from tests.support.tool_templates import PAIR, function

END = "<|im_end|>"
GREEDY = {"temperature": 0, "num_predict": 100}
TOOLS = [function("weather", city={"type": "string"}), function("time")]
CALLS = (
    '<tool_call>\n{"name": "weather", "arguments": {\n"city": "Oslo"\n}}\n</tool_call>\n'
    '<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>'
)


@pytest.fixture(scope="module")
def client(agent):
    with ollama.Client(agent.url, headers={"authorization": "Bearer key"}, timeout=PATIENCE, trust_env=False) as client:
        yield client


def both_ways(client, **fields):
    """Return a chat's whole answer, once it has been compared with its stream."""
    request = {"model": "fake:latest", "messages": HELLO, "options": GREEDY} | fields
    whole = client.chat(**request)
    *parts, last = client.chat(**request, stream=True)
    assert not any(part.done for part in parts) and last.done and whole.done
    assert "".join(part.message.content for part in parts) == whole.message.content
    assert "".join(part.message.thinking or "" for part in parts) == (whole.message.thinking or "")
    assert [call for part in parts for call in part.message.tool_calls or ()] == (whole.message.tool_calls or [])
    assert [score for part in parts for score in part.logprobs or ()] == (whole.logprobs or [])
    for name in ("done_reason", "prompt_eval_count", "eval_count"):
        assert last[name] == whole[name]
    return whole


def failure(response, status):
    assert response.status_code == status and list(response.json()) == ["error"], response.text
    return response.json()["error"]


def test_a_reply_has_the_tokens_and_scores_of_openais_route(agent, client):
    scored = {"logprobs": True, "top_logprobs": 2}
    chat = agent.post("/v1/chat/completions", messages=HELLO, seed=5, temperature=2, max_tokens=8, **scored)
    [choice] = chat["choices"]
    reply = both_ways(client, options={"seed": 5, "temperature": 2, "num_predict": 8}, **scored)
    assert (reply.message.content, reply.done_reason) == (choice["message"]["content"], "length")
    assert [score.logprob for score in reply.logprobs] == [each["logprob"] for each in choice["logprobs"]["content"]]
    assert (reply.prompt_eval_count, reply.eval_count) == (chat["usage"]["prompt_tokens"], 8)
    assert 0 < reply.eval_duration < reply.total_duration


def test_streaming_is_the_default_and_only_newlines_end_lines(agent, client):
    words = "a\nb\u2028c\u2029d\x85e"
    with agent.replying(words + END):
        assert both_ways(client).message.content == words
        response = agent.http.post("/api/generate", json={"model": "fake", "prompt": "Hi"})
    lines = [json.loads(line) for line in response.text.splitlines()]
    assert response.headers["content-type"] == "application/x-ndjson"
    assert "".join(line["response"] for line in lines) == words and lines[-1]["done_reason"] == "stop"


def test_a_tool_loop_with_thinking(agent, client, prompts):
    with agent.replying(f"<think>\nI wonder.\n</think>\n\nOne moment.\n{CALLS}{END}"):
        message = both_ways(client, tools=TOOLS, think=True).message
    assert (message.thinking, message.content) == ("I wonder.", "One moment.")
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls]
    assert calls == [("weather", {"city": "Oslo"}), ("time", {})]
    results = [{"role": "tool", "tool_name": name, "content": f"={name}"} for name in ("time", "weather")]
    client.chat("fake", [*HELLO, message, *results], tools=TOOLS, think=False, options={"num_predict": 1})
    assert prompts[-1].endswith("tool: call00001=time;tool: call00000=weather;assistant:<think>\n\n</think>\n\n")


def test_generate_applies_the_template_unless_raw(agent, client, prompts):
    brief = {"temperature": 0, "num_predict": 4}
    client.generate("fake", "Hi", system="Be brief.", options=brief)
    client.chat("fake", [*HELLO, {"role": "assistant", "content": "Well"}], options=brief)
    raw = client.generate("fake", "Once", raw=True, options=brief)
    assert prompts == ["system: Be brief.;user: Hi;assistant:", "user: Hello;assistant: Well"]
    assert (
        raw.response == agent.post("/v1/completions", prompt="Once", temperature=0, max_tokens=4)["choices"][0]["text"]
    )


def test_format_constrains_the_answer(agent, client):
    assert json.loads(both_ways(client, format=PAIR, think=False).message.content).keys() == {"a", "b"}
    with agent.replying("Not JSON"):
        reply = client.generate("fake", "Hi", format="json", think=False, options={"num_predict": 3})
    assert reply.response.lstrip().startswith("{")


def test_options_reach_the_sampler(client):
    same = {"temperature": 0.5, "top_k": 7, "top_p": 0.6, "min_p": 0.1, "typical_p": 0.9, "seed": 3, "stop": ["x"]}
    same |= {"presence_penalty": 0.2, "frequency_penalty": 0.3}
    options = same | {"top_k": 7.0, "repeat_penalty": 1.2, "num_predict": 2, "num_ctx": 2048, "mirostat_tau": 5}
    with patch.object(ModelService, "submit", autospec=True, side_effect=ModelService.submit) as submit:
        client.generate("fake", "Hi", options=options)
        client.generate("fake", "Hi", options=options | {"repeat_last_n": 0})
    given, without_penalties = (call.args[1].task for call in submit.call_args_list)
    assert {name: getattr(given, name) for name in same} == same
    assert (given.repetition_penalty, given.max_tokens) == (1.2, 2)
    assert (without_penalties.repetition_penalty, without_penalties.presence_penalty) == (1, 0)


@pytest.mark.parametrize(
    ("path", "fields", "words"),
    [
        ("generate", {"options": {"mirostat": 2}}, "options.mirostat"),
        ("generate", {"options": {"tfs_z": 0.5}}, "options.tfs_z"),
        ("generate", {"options": {"repeat_penalty": 1.1, "repeat_last_n": 64}}, "options.repeat_last_n"),
        ("generate", {"options": {"temperature": "hot"}}, "options.temperature"),
        ("generate", {"suffix": "}"}, "suffix"),
        ("generate", {"template": "{{ .Prompt }}"}, "template"),
        ("generate", {"context": [1]}, "context"),
        ("generate", {"raw": True, "system": "a"}, "system"),
        ("generate", {"format": "xml"}, "format"),
        ("generate", {"images": ["AAAA"]}, "takes no images"),
        ("generate", {"prompt": " a" * 5000}, "maximum context length"),
        ("chat", {"messages": [{"role": "user", "images": ["AAAA"]}]}, "takes no images"),
        ("embed", {"input": "a"}, "no embeddings"),
        ("embeddings", {}, "no embeddings"),
    ],
)
def test_bad_input_is_refused_by_name(agent, path, fields, words):
    assert words in failure(agent.http.post(f"/api/{path}", json={"model": "fake", "prompt": "a"} | fields), 400)


def test_other_errors_have_ollamas_shape(agent, client):
    with pytest.raises(ollama.ResponseError, match="Use 'fake'") as refused:
        client.chat("llama3:latest", HELLO)
    assert refused.value.status_code == 404
    with pytest.raises(ollama.ResponseError, match="forebay serve"):
        client.pull("llama3")
    assert "API key" in failure(agent.http.get("/api/tags", headers={"authorization": "Bearer wrong"}), 401)
    assert "limit" in failure(agent.http.post("/api/chat", content=bytes(9 << 20)), 413)
    with (
        patch.object(SequenceOutput, "advance", side_effect=EngineFailure("It broke.")),
        pytest.raises(ollama.ResponseError, match="It broke") as failed,
    ):
        list(client.chat("fake", HELLO, stream=True))
    assert failed.value.status_code == -1  # The client gives this to an error that it finds inside a stream.


def test_empty_lines_of_the_reply_fill_a_silence_and_a_full_queue_is_refused(agent):
    body = {"messages": HELLO, "options": {"num_predict": 2}}

    def stream():
        return agent.http.stream("POST", "/api/chat", json=body)

    with agent.stalled(), stream() as reading, stream() as queued:
        assert "queue is full" in failure(agent.http.post("/api/chat", json=body), 429)
        agent.skip(KEEP_ALIVE_SECONDS + 1)
        agent.engine.running.set()
        for response in (reading, queued):
            first, *_, last = (ollama.ChatResponse(**json.loads(line)) for line in response.iter_lines())
            assert (first.message.content, first.done, last.done_reason) == ("", False, "length")


def test_the_models_are_listed_and_described(agent, client):
    [listed] = client.list().models
    [loaded] = client.ps().models
    shown = client.show(listed.model)
    assert listed.model == loaded.model == "fake:latest" and 0 < listed.size < loaded.size
    assert listed.details.family == shown.modelinfo["general.architecture"] == "llama"
    assert loaded.context_length == shown.modelinfo["llama.context_length"] == 4096
    assert shown.capabilities == ["completion", "tools", "thinking"]
    assert agent.post("/v1/completions", model=listed.model, prompt="a", max_tokens=1)["usage"]["total_tokens"] == 2
    assert tuple(map(int, agent.http.get("/api/version").json()["version"].split("."))) > (0, 6, 4)


def test_a_model_that_does_not_think_is_not_said_to(server):
    assert server.post("/api/show", name="team/fake")["capabilities"] == ["completion", "tools"]


def test_a_call_with_no_prompt_only_loads(client):
    assert client.generate("fake").done_reason == "load"
    assert [part.done_reason for part in client.chat("fake", stream=True)] == ["load"]
    assert client.generate("fake", keep_alive=0).done_reason == "load"  # This model does not load on demand.


def test_a_model_on_demand_is_listed_loaded_and_unloaded(fake):
    models = {"lazy:1b": {"model": str(fake), "on_demand": True, "aliases": ["other"]}}
    with InProcessServer([], models=models) as server, ollama.Client(server.url, trust_env=False) as client:
        assert [each.model for each in client.list().models] == ["lazy:1b", "other:latest"]
        assert client.chat("other", keep_alive="0s").done_reason == "unload" and not client.ps().models
        assert client.generate("other:latest").done_reason == "load"
        assert [each.model for each in client.ps().models] == ["lazy:1b"]
        assert client.generate("lazy:1b", keep_alive=0).done_reason == "unload" and not client.ps().models
