"""Answers that need a trained model. They are in one file so that one worker loads SmolLM2 and its oracle, once."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from tests.support.checkpoints import SMOL, hub_folder
from tests.support.server import ENDLESS, EXACT, serving
from tests.support.tgis import DETAILS, connect, pb
from tests.support.tool_templates import function

COUNTING = "one, two, three, four,"


@pytest.fixture(scope="module")
def smol():
    with serving(hub_folder(SMOL), "--threads", 1, "--grpc-port", 0, *EXACT) as server:
        yield server


@pytest.fixture(scope="module")
def smol_oracle():
    return transformers.AutoModelForCausalLM.from_pretrained(hub_folder(SMOL), dtype="float32").eval()


@pytest.fixture
def smol_tgis(smol):
    with connect(smol) as client:
        yield client


def test_a_real_model_streams_a_chat(smol):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    stream = smol.client.chat.completions.create(model=smol.name, messages=question, temperature=0, stream=True)
    choices = [chunk.choices[0] for chunk in stream]
    text = "".join(choice.delta.content for choice in choices)
    assert "Paris" in text and "<|im_end|>" not in text
    assert choices[-1].finish_reason == "stop"


def test_a_small_model_that_must_call_does_so_and_stops(smol):
    asked = [{"role": "user", "content": "What's the weather in Oslo?"}]
    tools = [function("weather", city={"type": "string"})]
    [choice] = smol.chat(asked, tools=tools, tool_choice="required", max_tokens=60).choices
    assert [json.loads(call.function.arguments) for call in choice.message.tool_calls] == [{"city": "Oslo"}]
    assert choice.finish_reason == "tool_calls"


def test_output_is_the_same_alone_and_under_load(smol):
    def run(number):
        fields = {"temperature": number % 2, "seed": number, "logprobs": 3, "max_tokens": 8}
        choice = smol.complete("The water waits. " * (1 + 3 * number), **fields).choices[0]
        return choice.token_ids, choice.logprobs

    with smol.send(**ENDLESS | {"max_tokens": 8000}), ThreadPoolExecutor(6) as pool:
        loaded = list(pool.map(run, range(6)))
    smol.wait_until_idle()
    assert list(map(run, range(6))) == loaded


def test_tgis_token_details_and_the_length_penalty_match_transformers(smol_tgis, smol_oracle, tokenizer):
    penalty = {"repetition_penalty": 1.3, "length_penalty": {"start_index": 2, "decay_factor": 1.25}}
    got = smol_tgis.generate(COUNTING, new=40, decoding=penalty, response=DETAILS | {"top_n_tokens": 3})
    ids = tokenizer(COUNTING, return_tensors="pt").input_ids
    settings = {"max_new_tokens": 40, "output_scores": True, "return_dict_in_generate": True}
    end = tokenizer.eos_token_id

    def tgis_order(tokens, logits):
        """transformers' own two processors, with the length penalty first."""
        logits = transformers.ExponentialDecayLengthPenalty((2, 1.25), end, ids.shape[1])(tokens, logits)
        return transformers.RepetitionPenaltyLogitsProcessor(1.3)(tokens, logits)

    made = smol_oracle.generate(ids, do_sample=False, logits_processor=[tgis_order], **settings)
    assert got.stop_reason == pb.EOS_TOKEN
    with torch.no_grad():
        rows = torch.cat([smol_oracle(ids).logits[0, :-1], *made.scores]).log_softmax(-1)
    first, *infos = *got.input_tokens, *got.tokens
    assert math.isnan(first.logprob) and (first.text, first.rank, list(first.top_tokens)) == ("one", 0, [])
    for info, token, row in zip(infos, made.sequences[0, 1:].tolist(), rows, strict=True):
        assert (info.text, info.rank) == (tokenizer.convert_ids_to_tokens(token), 1 + (row > row[token]).sum())
        assert info.logprob == pytest.approx(row[token].item(), abs=0.03)
        assert [top.text for top in info.top_tokens] == tokenizer.convert_ids_to_tokens(row.topk(3).indices)


def test_a_tgis_time_limit_ends_an_answer_with_what_there_is(smol_tgis, smol):
    stopping = {"min_new_tokens": 1024, "time_limit_millis": 500}
    cut = smol_tgis.generate(new=1024, stopping=stopping)
    assert cut.stop_reason == pb.TIME_LIMIT and 1 <= cut.generated_token_count < 1024
    count = cut.generated_token_count
    assert cut.text == smol_tgis.generate(new=count, stopping={"min_new_tokens": count}).text
    assert list(smol_tgis.stream(new=1024, stopping=stopping))[-1].stop_reason == pb.TIME_LIMIT
    smol.wait_until_idle()


def test_a_tgis_client_that_leaves_frees_everything(smol_tgis, smol):
    aborted = smol.metric("request_success_total", finished_reason="abort")
    stream = smol_tgis.stream(new=1024, stopping={"min_new_tokens": 1024})
    next(stream), next(stream), stream.cancel()
    smol.wait_until_idle()
    assert smol.metric("request_success_total", finished_reason="abort") == aborted + 1


QUESTIONS = [
    ("What is the capital of France?", "Paris", "Rome", "The capital of France is Paris."),
    ("What is 2 + 3?", "5", "23", "six"),
    ("Which animal barks?", "a dog", "a cat", "A goldfish"),
    ("How does one greet in Japanese?", "こんにちは", "¡Hola! 👋", "Goodbye"),
]


COMMON = {"dataset_path": "json", "test_split": "test", "doc_to_text": "Q: {{question}}\nA:"}


TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": " {{choices[-1]}}",
        "generation_kwargs": {"until": ["\n", "Q:"], "max_gen_toks": 10, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


def test_lm_eval_gives_the_scores_of_transformers(smol, smol_oracle, tokenizer, tmp_path, monkeypatch):
    """The tasks need no download."""
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    (data := tmp_path / "data.json").write_text(json.dumps([{"question": q, "choices": c} for q, *c in QUESTIONS]))
    source = {"dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path / "cache")}}
    for name, task in TASKS.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name} | COMMON | source | task))
    manager = TaskManager(include_path=str(tmp_path), include_defaults=False)

    def evaluate(model, /, **arguments):
        run = simple_evaluate(model, arguments, list(TASKS), task_manager=manager, bootstrap_iters=0)
        chosen, written = ([sample["filtered_resps"] for sample in run["samples"][name]] for name in TASKS)
        logprobs, greedy = zip(*(choice for question in chosen for choice in question), strict=True)
        return logprobs, (run["results"], greedy, written)

    logprobs, expected = evaluate(HFLM(smol_oracle, tokenizer=tokenizer, batch_size=12))
    assert set(expected[1]) == {True, False} and any(text.strip() for [text] in expected[2])
    for arguments in {}, {"tokenizer_backend": "huggingface", "batch_size": 4, "num_concurrent": 2}:
        found = evaluate(
            "local-completions", model=str(hub_folder(SMOL)), base_url=f"{smol.url}/v1/completions", **arguments
        )
        assert found[1] == expected
        assert found[0] == pytest.approx(logprobs, abs=0.01)
