"""Beam search on both back ends: transformers' beams and scores, and the same bits under load and preemption."""

import random
from collections import defaultdict

import pytest
import torch
from msgspec.structs import replace

from forebay.backends.protocol import SamplingParams
from forebay.backends.torch.backend import TorchBackend
from forebay.backends.torch.devices import Device
from forebay.engine.loop import Engine
from forebay.engine.messages import Resize
from forebay.models.config import GenerationConfig
from forebay.models.files import parse
from forebay.serving.config_rules import usable_config, with_config_rules
from forebay.serving.sampling import Sampling
from tests.engine.test_accounting import audit
from tests.engine.test_beams import search
from tests.support.checkpoints import FAMILIES, save_random
from tests.support.devices import open_torch
from tests.support.engines import answer, complete, open_backend

PROMPT = random.Random(0).choices(range(3, 200), k=57)
"""The beams cross the end of a page on both back ends."""
NEW = 14
LIKELY = 9
"""A bias makes this EOS token likely enough to finish some beams."""
CONFIG = {
    "sequence_bias": [[[PROMPT[0]], 4.0], [[PROMPT[1]], 3.5], [[200], 3.0]],
    "bad_words_ids": [[PROMPT[0], PROMPT[0]], [PROMPT[1], PROMPT[0]], [200], [LIKELY]],
    "encoder_no_repeat_ngram_size": 2,
    "exponential_decay_length_penalty": [6, 1.2],
}
"""The biases make the banned tokens the likeliest ones."""
SETTINGS = [
    {"width": 4, "returned": 4},
    {"width": 3, "returned": 2, "length_penalty": 2.0, "early_stopping": "never", "min_tokens": 5, "bias": 3.0},
    {"width": 5, "returned": 5, "length_penalty": 0.0, "early_stopping": True, "bias": 3.5},
    {"width": 2, "returned": 2, "no_repeat_ngram_size": 2, "repetition_penalty": 1.3, "bias": 1.0},
    {"width": 3, "returned": 3, "config": CONFIG},
]


def request_for(index, width, returned, bias=0, repetition_penalty=1.0, config=None, **fields):
    params = SamplingParams({LIKELY: bias} if bias else {}, repetition_penalty, temperature=0)
    request = search(10 * index, PROMPT, NEW, width, returned, params=params, stop_ids=(LIKELY,), logprobs=2, **fields)
    if not config:
        return request
    usable = usable_config(parse(config, GenerationConfig), 201, [LIKELY])
    return replace(request, task=with_config_rules(request.task, Sampling(), usable, len(PROMPT), (LIKELY,)))


def transformers_beams(oracle, width, returned, bias=0, min_tokens=0, config=None, **fields):
    fields |= config or {"sequence_bias": [[[LIKELY], bias]] if bias else None}
    made = oracle.generate(
        torch.tensor([PROMPT]),
        num_beams=width,
        num_return_sequences=returned,
        max_new_tokens=NEW,
        min_new_tokens=min_tokens,
        eos_token_id=LIKELY,
        pad_token_id=0,
        do_sample=False,
        output_scores=True,
        return_dict_in_generate=True,
        **fields,
    )
    lengths = (made.beam_indices >= 0).sum(1).tolist()
    logprobs = oracle.compute_transition_scores(made.sequences, made.scores, made.beam_indices)
    rows = zip(made.sequences[:, len(PROMPT) :], logprobs, made.sequences_scores.tolist(), lengths, strict=True)
    return [(ids[:length].tolist(), own[:length].tolist(), score) for ids, own, score, length in rows]


def results(updates, request):
    owns = [updates[choice.id] for choice in request.task.beams.choices]
    return [answer(own, request) | {"score": own[-1].beam.score} for own in owns]


def check_exactly(ours, theirs):
    for each, (tokens, logprobs, score) in zip(ours, theirs, strict=True):
        assert each["tokens"] == tokens
        assert [own.logprob for own in each["scores"]] == pytest.approx(logprobs, abs=0.003)
        assert each["score"] == pytest.approx(score, abs=0.003)


def common_length(tokens, others):
    return sum(tokens[:end] == others[:end] for end in range(1, len(tokens) + 1))


def check_nearly(ours, theirs):
    """In 16 bits a near tie may go the other way, so a beam is compared as far as it follows one of transformers'."""
    for each in ours:
        common, logprobs = max((common_length(each["tokens"], tokens), own) for tokens, own, _ in theirs)
        assert 2 * common >= len(each["tokens"])
        assert [own.logprob for own in each["scores"][:common]] == pytest.approx(logprobs[:common], abs=0.04)


@pytest.fixture(scope="module", params=["qwen3-window", "qwen3_5"])
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    family, config = FAMILIES[request.param]
    oracle = save_random(folder, family, **config)
    return folder, [transformers_beams(oracle, **settings) for settings in SETTINGS]


@pytest.fixture(params=["cpu", "torch"])
def backend(request, model, few_graphs):
    if request.param == "torch":
        yield open_torch(model[0], Device(), dtype="float16", batch_invariant=True)
    else:
        with open_backend(model[0], threads=1, activations="float32") as backend:
            yield backend


def test_transformers_beams_alone_and_the_same_bits_together(model, backend):
    requests = [request_for(index, **settings) for index, settings in enumerate(SETTINGS)]
    alone = [results(complete(Engine(backend, 200, 8), [request]), request) for request in requests]
    for ours, theirs in zip(alone, model[1], strict=True):
        (check_nearly if isinstance(backend, TorchBackend) else check_exactly)(ours, theirs)
    assert {each["finish"] for ours in alone for each in ours} == {"stop", "length"}

    engine = Engine(backend, 200, 8)
    fewest = engine.scheduler.cache.layout.search_pages(len(PROMPT), len(PROMPT) + NEW, 5)
    updates = defaultdict(list)
    for request in requests:
        engine.apply(request)
    for step in range(1000):
        engine.apply(Resize(fewest if step % 8 == 7 else 200, fewest))
        for update in engine.step():
            updates[update.id].append(update)
        audit(engine.scheduler)
        if engine.idle:
            break
    assert [results(updates, request) for request in requests] == alone and engine.scheduler.preemptions
