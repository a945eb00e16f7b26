"""The engine's estimates for a mixture, in which a step of more tokens reads more of the experts."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest

from forebay.backends.protocol import CostModel
from forebay.cli import planner
from forebay.config.catalog import ModelSpec
from forebay.config.options import Options
from forebay.engine.loop import Engine
from forebay.engine.step_time import StepTimeModel
from forebay.models.model import tensors
from forebay.models.registry import build_model
from forebay.models.trace import ModelTrace
from tests.engine.simulation import FakeBackend
from tests.support.engines import complete, generate

SIZES = {"vocab_size": 151_936, "hidden_size": 2048, "intermediate_size": 6144, "head_dim": 128}
CONFIG = SIZES | {"model_type": "qwen3_moe", "num_hidden_layers": 48, "num_attention_heads": 32}
QWEN3_30B = build_model(CONFIG)
COSTS = CostModel.of(QWEN3_30B)


def test_the_weights_that_a_step_reads_match_random_routing():
    one_token = ModelTrace(QWEN3_30B).weights_read
    assert one_token == pytest.approx(3.04e9, rel=0.01)
    expert = 3 * 2048 * 768
    dense = one_token - 48 * 8 * expert
    rng = np.random.default_rng(0)
    for tokens in 1, 2, 16, 200:
        choices = rng.random((48, tokens, 128)).argsort()[..., :8]
        read = dense + expert * sum(len(np.unique(layer)) for layer in choices)
        assert COSTS.reading(tokens) * one_token == pytest.approx(read, rel=0.02)
    matrices = sum(each.size for each in tensors(QWEN3_30B) if len(each.shape) == 2 and "embed" not in each.name)
    assert COSTS.reading(np.inf) * one_token == pytest.approx(matrices)


def test_the_plan_holds_every_expert_and_says_how_much_a_step_reads(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"dtype": "bfloat16"}))
    options = Options(memory="128GiB", device="cpu")
    planner.run([ModelSpec("mixture", str(tmp_path), options)], options, grpc=False)
    printed = capsys.readouterr().out
    assert "one token reads 10% of the weights, and a step of 16 tokens about 66%" in printed
    gibibytes = float(re.search(r"weights +([\d.]+) GiB", printed)[1])
    assert gibibytes * 2**30 == pytest.approx(1.5 * 30.5e9, rel=0.01)  # A compressed weight takes 12 bits.


def measured(tokens_in_steps):
    """Returns a model that has seen decode steps of these sizes, and a long prompt. A decode step takes 0.1 s."""
    step_time = StepTimeModel(COSTS)
    for tokens in tokens_in_steps:
        step_time.observe(tokens * step_time.work(0, 1, 1), 0.1 * COSTS.reading(tokens))
    for _ in range(7):
        step_time.observe(500, 500 * 0.002)
    return step_time


@pytest.mark.parametrize("tokens", [1, 4, 32])
def test_steps_that_wait_for_experts_are_not_taken_for_slow_arithmetic(tokens):
    step_time = measured([tokens] * 20)
    for _ in range(20):
        step_time.observe(tokens * step_time.work(0, 1, 1), 0.1 * COSTS.reading(tokens))
    assert step_time.decode_seconds == pytest.approx(0.1)
    assert step_time.seconds(5000) == pytest.approx(10, rel=0.01)
    assert step_time.work_within(step_time.relative_time(40)) == pytest.approx(40, rel=0.01)


@pytest.mark.parametrize(("streams", "min_share"), [(1, 0.3), (2, 0.6), (16, 0.9)])
def test_a_prompt_beside_streams_keeps_much_of_its_speed_and_pauses_them_for_at_most_ten_steps(streams, min_share):
    step_time = measured([1] * 20)
    owed = streams * step_time.work(0, 1, 1)
    budget = step_time.work_budget(owed, streaming=True)
    assert step_time.seconds(budget) <= 10 * step_time.seconds(owed)
    assert (budget - owed) / step_time.seconds(budget) > min_share * 512 / step_time.seconds(512)
    assert step_time.work_budget(0, streaming=False) > 512


def test_drafts_that_pay_on_a_dense_model_do_not_on_a_sparse_one():
    def drafted(experts):
        backend = FakeBackend(32, 512)
        backend.costs = replace(backend.costs, experts=experts)
        draft = FakeBackend(32, 512, mistakes=40, time_scale=0.05)
        draft.clock = backend.clock
        engine = Engine(backend, 1000, 16, draft=draft, clock=backend.clock)
        engine.warm_up()
        return sum(update.drafted for update in complete(engine, [generate(0, [0, 1], 300)])[0])

    assert drafted(experts=((1 / 64, 0.9),)) < drafted(experts=()) / 4
