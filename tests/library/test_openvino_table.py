"""The lines of the table in docs/python.md that other files do not test."""

import json
import re
from dataclasses import replace

import pydantic
import pytest
import torch

from forebay import LLM, InvalidRequest, PerfMetrics, Sampling, StreamStatus
from forebay.engine.cache.policies import max_utilization
from tests.support.embedded import SMALL, TEXT, greedy
from tests.support.loras import peft_model, save_lora
from tests.support.server import HELLO

QUESTION = [{"role": "user", "content": TEXT}]
TOOLS = [{"type": "function", "function": {"name": "look_up", "parameters": {"type": "object"}}}]


def test_a_text_is_a_chat_of_one_message(llm):
    expected = llm.chat(QUESTION, greedy(4))
    assert llm.chat(TEXT, greedy(4)) == llm.start_chat().send(TEXT, greedy(4)) == expected
    assert llm.chat([TEXT, QUESTION], greedy(4), progress=False) == [expected] * 2
    assert llm.generate(TEXT, greedy(4)).prompt_token_ids == llm.tokenize(TEXT)


def test_the_templates_text_is_what_chat_answers(llm, tokenizer):
    text = llm.apply_chat_template(HELLO)
    assert text == tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, tokenize=False)
    assert llm.generate(llm.tokenize(text, add_special_tokens=False), greedy(3)) == llm.chat(HELLO, greedy(3))
    assert text.startswith(llm.apply_chat_template(HELLO, add_generation_prompt=False))
    with pytest.raises(InvalidRequest, match="spell out a special token"):
        llm.apply_chat_template("<|im_end|>")
    assert "user\n<|im_end|><|im_end|>" in llm.apply_chat_template("<|im_end|>", split_special_tokens=False)


def test_tools_and_extra_context_reach_the_template(tiny, fake_engine, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("{{ tools | tojson }} {{ day }} {% for each in messages %}{{ each.content }}{% endfor %}")
    with LLM(tiny, chat_template=template, **SMALL) as llm:
        output = llm.chat(TEXT, greedy(1), tools=TOOLS, tool_choice="none", chat_template_kwargs={"day": "Monday"})
        assert llm.detokenize(output.prompt_token_ids) == f"{json.dumps(TOOLS)} Monday {TEXT}"


def test_a_compound_grammar_and_a_tool_call_stop(llm):
    schema = {"type": "array", "items": {"enum": ["a", "b"]}, "minItems": 1, "maxItems": 1}
    parts = [{"type": "const_string", "value": "call"}, {"type": "json_schema", "json_schema": json.dumps(schema)}]
    sampling = Sampling(max_tokens=60, seed=0, structural_tag={"type": "sequence", "elements": parts})
    output = llm.chat(TEXT, sampling, tools=TOOLS, tool_choice="none")
    assert re.fullmatch(r'call\[\s*"[ab]"\s*\]', output.text) and output.finish_reason == "stop"

    chat = llm.start_chat()
    stopped = chat.send(TEXT, sampling, streamer=lambda text: StreamStatus.TOOL_CALL_STOP if "]" in text else None)
    assert stopped.finish_reason == "tool_calls" and stopped.text.endswith("]")
    assert chat.history[-1] == {"role": "assistant", "content": stopped.text}


def test_a_closed_schema_with_an_anchored_pattern_allows_nothing_else(llm):
    class Day(pydantic.BaseModel, extra="forbid"):
        date: str = pydantic.Field(pattern=r"^2\d-[01]\d$")

    best = llm.chat(TEXT, Sampling(n=4, max_tokens=200, seed=0, json_schema=json.dumps(Day.model_json_schema())))
    assert all(Day.model_validate_json(output.text) for output in (best, *best.others))


def test_beams_and_their_scores_are_transformers(llm, saved):
    made = saved[1].generate(
        torch.tensor([llm.tokenize(TEXT)]),
        num_beams=4,
        num_return_sequences=3,
        max_new_tokens=4,
        do_sample=False,
        return_dict_in_generate=True,
        output_scores=True,
    )
    best = llm.generate(TEXT, Sampling(beam_width=4, n=3, max_tokens=4, temperature=0))
    beams = [best, *best.others]
    assert [beam.token_ids for beam in beams] == made.sequences[:, -4:].tolist()
    assert [beam.score for beam in beams] == pytest.approx(made.sequences_scores.tolist(), abs=0.02)
    assert best.cumulative_logprob == pytest.approx(4 * best.score)
    assert llm.generate(TEXT, greedy(2)).score is None

    groups = Sampling(beam_width=3, n=3, num_beam_groups=3, diversity_penalty=50, max_tokens=3, temperature=0)
    diverse = llm.generate(TEXT, replace(groups, early_stopping="never", no_repeat_ngram_size=2))
    assert len({beam.token_ids[0] for beam in (diverse, *diverse.others)}) == 3


def test_an_adapters_scale_replaces_its_own(saved, tmp_path):
    folder = save_lora(saved[0], tmp_path, lora_alpha=8)
    adapted = peft_model(saved[0], folder)
    for module in adapted.modules():
        if hasattr(module, "lora_A"):
            module.scaling["default"] = 0.75
    with LLM(saved[0], lora_modules={"a": folder}, activations="float32", **SMALL) as llm:
        prompt = list(range(300, 340))  # It fills a page, which another scale must not share.

        def scores(**settings):
            return [score.logprob for score in llm.generate(prompt, greedy(3, logprobs=0, **settings)).logprobs]

        assert scores(lora="a") == scores(lora="a", lora_scale=2) != scores(lora="a", lora_scale=0) == scores()
        expected = adapted(torch.tensor([prompt])).logits[0, -1].log_softmax(0).max().item()
        assert scores(lora="a", lora_scale=0.75)[0] == pytest.approx(expected, abs=0.01)
    with pytest.raises(InvalidRequest, match="lora_scale needs an adapter"):
        Sampling(lora_scale=1)


def test_performance_metrics_agree_with_each_other(llm):
    outputs = llm.generate([TEXT, [7] * 400], [greedy(5), greedy(1)], progress=False)
    metrics, single = (output.perf_metrics for output in outputs)
    assert (metrics.num_generated_tokens, len(metrics.tpot.values)) == (5, 4)
    assert metrics.num_iterations == 1 + len(metrics.latency.values) == 5 - outputs[0].accepted_tokens
    assert metrics.generate_duration.mean == pytest.approx(metrics.ttft.mean + 4 * metrics.tpot.mean)
    assert metrics.throughput.mean == pytest.approx(1000 / metrics.tpot.mean)
    assert metrics.ttst.values == metrics.latency.values[:1]
    assert 0 < metrics.tokenization_duration.mean < metrics.ttft.mean and metrics.detokenization_duration.mean > 0
    assert 0 < metrics.cache_usage.mean <= metrics.cache_usage.max <= 100 and llm.load_time > 0
    assert single.tpot.mean == single.tpot.std == 0 and outputs[0].draft_metrics == PerfMetrics()
    one_page, ten_pages = (llm.generate([7] * size, greedy(1)).perf_metrics.cache_usage.max for size in (32, 320))
    assert ten_pages == pytest.approx(10 * one_page, rel=0.1) and one_page > 0

    both = sum((output.perf_metrics for output in outputs), PerfMetrics())
    assert both.num_generated_tokens == 6
    assert both.ttft.std == pytest.approx(abs(metrics.ttft.mean - single.ttft.mean) / 2)


def test_only_a_wait_for_pages_counts_as_a_full_cache(tiny, fake_engine, monkeypatch):
    def full_steps():
        outputs = llm.generate([[1], [2], [3]], greedy(4), progress=False)
        return sum(output.perf_metrics.num_cache_full_iterations for output in outputs)

    with LLM(tiny, max_num_seqs=2, speculate="off", **SMALL) as llm:
        assert full_steps() == 0
        monkeypatch.setattr(max_utilization, "admits", lambda cache, *_: not cache.held)
        assert full_steps() == 8
