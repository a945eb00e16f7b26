"""lm-eval scores a server as it scores transformers, on tasks that need no download."""

import json

import pytest
from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager

from tests.support.checkpoints import SMOL, hub_folder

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


def test_local_completions_gives_the_scores_of_transformers(smol, smol_oracle, tokenizer, tmp_path, monkeypatch):
    from lm_eval.models.huggingface import HFLM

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
