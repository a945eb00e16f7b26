"""Language models in a repository, beside the server's own."""

import json
from contextlib import ExitStack

import numpy as np
import openai
import pytest

from forebay.pipelines.language_model import SAMPLING_TYPES
from tests.support.repository import Folder, failure, serving_repository
from tests.support.server import ENDLESS, until

GREEDY = {"temperature": 0, "max_tokens": 6}
SHOUT = "def answer(self, r): return reply(Y=np.array([get(r)[0].decode().upper()]))"
RELAY = """
def answer(self, request):
    inputs = [pb.Tensor("text_input", get(request, "text_input"))]
    call = pb.InferenceRequest(model_name="first", requested_output_names=["text_output"], inputs=inputs)
    return reply(Y=pb.get_output_tensor_by_name(next(call.exec(decoupled=True)), "text_output").as_numpy())
"""


def language_model(folder, name, **settings):
    folder.write(f"{name}/config.pbtxt", 'backend: "vllm" instance_group { count: 1 kind: KIND_MODEL }')
    folder.write(f"{name}/1/model.json", json.dumps(settings))


@pytest.fixture(scope="module")
def shared(tiny, tmp_path_factory):
    folder = Folder(tmp_path_factory.mktemp("repository"))
    language_model(folder, "first", model=str(tiny), disable_log_requests=True, enforce_eager="true", max_num_seqs=2)
    folder.python("relay", RELAY, inputs="text_input:STRING:1", outputs="Y:STRING:-1")
    folder.python("shout", SHOUT, inputs="X:STRING:-1", outputs="Y:STRING:-1")
    steps = "first text_input=text_input stream=stream > text_output=text", "shout X=text > Y=Y"
    folder.ensemble("loud", *steps, inputs="text_input:STRING:1 stream?:BOOL:1", outputs="Y:STRING:-1")
    flags = ["--model-control-mode", "explicit", "--load-model", "*", "--memory", "3GiB", "--threads", 1]
    with serving_repository(folder, tiny, "--served-model-name", "main", *flags) as triton:
        yield triton


def generate(triton, model="first", route="generate", **body):
    return triton.web.post(f"/v2/models/{model}/{route}", json={"text_input": "Once upon"} | body)


def complete(triton, model, **fields):
    return triton.server.complete("Once upon", model=model, **GREEDY | fields)


def test_every_api_gives_the_same_text(triton):
    text = complete(triton, "main").choices[0].text
    assert text and complete(triton, "first").choices[0].text == text
    assert generate(triton, parameters=GREEDY).json()["text_output"] == "Once upon" + text
    lines = generate(triton, route="generate_stream", stream=True, **GREEDY).text.splitlines()
    assert "".join(json.loads(line.removeprefix("data: "))["text_output"] for line in lines if line) == text
    inputs = {
        "text_input": np.array(["Once upon"], object),
        "stream": np.array([True]),
        "sampling_parameters": np.array([json.dumps({"temperature": "0", "max_tokens": "6"})], object),
    }
    pieces = triton.all_responses("first", inputs, "text_output")
    assert len(pieces) > 1 and b"".join(piece for [piece] in pieces).decode() == text
    lines = generate(triton, "loud", "generate_stream", stream=True, **GREEDY).text.splitlines()
    assert "".join(json.loads(line.removeprefix("data: "))["Y"] for line in lines if line) == text.upper()


def test_beams_are_those_of_a_completion(triton):
    text = complete(triton, "first", beam_width=3).choices[0].text
    assert generate(triton, beam_width=3, **GREEDY).json()["text_output"] == "Once upon" + text


def test_further_outputs(triton):
    names = ["finish_reason", "cumulative_logprob", "num_input_tokens", "num_output_tokens"]
    answer = generate(triton, **{f"return_{name}": True for name in names}, **GREEDY).json()
    logprobs = complete(triton, "main", logprobs=0).choices[0].logprobs.token_logprobs
    assert [answer[name] for name in names] == ["length", pytest.approx(sum(logprobs)), 2, 6]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"lora_name": "a"}, "lora_name"),
        ({"temperature": -1}, "temperature"),
        ({"sampling_parameters": "{"}, "invalid"),
    ],
)
def test_a_wrong_request(triton, fields, cause):
    response = generate(triton, **fields)
    assert response.status_code == 400 and cause in response.json()["error"]


def test_a_new_field_of_sampling_is_not_offered_by_accident():
    assert set(SAMPLING_TYPES) == {
        *("n", "max_tokens", "min_tokens", "temperature", "top_p", "top_k", "min_p", "seed"),
        *("repetition_penalty", "frequency_penalty", "presence_penalty", "logit_bias"),
        *("stop", "stop_token_ids", "ignore_eos", "include_stop_str_in_output", "skip_special_tokens"),
        *("beam_width", "length_penalty", "early_stopping", "num_beam_groups", "diversity_penalty"),
        "no_repeat_ngram_size",
    }


def test_a_client_that_leaves_stops_its_generation(triton):
    body = {"text_input": "Once", "stream": True, "max_tokens": ENDLESS["max_tokens"], "ignore_eos": True}
    with triton.web.stream("POST", "/v2/models/loud/generate_stream", json=body) as response:
        next(response.iter_raw())
    until(lambda: not triton.server.metric("num_requests_running", model_name="first"))


@pytest.mark.parametrize(
    ("model", "route"), [("first", "generate"), ("loud", "generate_stream"), ("relay", "generate")]
)
def test_a_client_keeps_its_own_prefix_cache_through_ensembles_and_calls(triton, model, route):
    def hits(token):
        before = triton.server.metric("prefix_cache_hits_total", model_name="first")
        body = {"text_input": f"The {model} mill stood below the weir. " * 9}
        headers = {"authorization": f"Bearer {token}"}
        triton.web.post(f"/v2/models/{model}/{route}", json=body, headers=headers).raise_for_status()
        return triton.server.metric("prefix_cache_hits_total", model_name="first") > before

    assert [hits("a"), hits("b"), hits("a")] == [False, False, True]


def test_a_client_is_answered_while_another_fills_the_model_and_its_queue(triton):
    body = {"text_input": "Once", "stream": True, "max_tokens": ENDLESS["max_tokens"], "ignore_eos": True}
    with ExitStack() as hog:
        for _ in range(6):
            hog.enter_context(triton.server.send("/v2/models/first/generate_stream", **body))
        until(lambda: triton.load("first")["queued"] == 4)
        other = {"authorization": "Bearer other"}
        assert triton.web.post("/v2/models/first/generate", json={"text_input": "Hi"}, headers=other).is_success
        assert triton.load("first")["queued"] == 4
    until(lambda: not triton.server.metric("num_requests_running", model_name="first"))


def test_models_come_and_go_within_the_budget(triton, tiny):
    def listed():
        return [model.id for model in triton.server.client.models.list()]

    before, processes = triton.memory("models"), len(triton.server.main_process.children())
    for settings, cause in [({"memory": "2GiB"}, "needs at least 2"), ({"tensor_parallel_size": 5}, "tensor_parallel")]:
        language_model(triton.folder, "second", model=str(tiny), **settings)
        assert cause in failure(triton.http.load_model, "second")[1]
    language_model(triton.folder, "second", model=str(tiny), max_model_len=2000)
    triton.http.load_model("second")
    assert listed() == ["main", "first", "second"] and triton.memory("models") > before + 1e8
    stream = complete(triton, "second", stream=True, max_tokens=1500, ignore_eos=True)
    triton.http.unload_model("second")
    assert [chunk.choices[0].finish_reason for chunk in stream][-1] == "length"
    with pytest.raises(openai.NotFoundError):
        complete(triton, "second")
    until(lambda: triton.memory("models") < before + 1e7 and len(triton.server.main_process.children()) == processes)
