"""Beam search in the simulation: it equals a plain search however it is scheduled, and accounts for every page."""

import random
from collections import Counter, defaultdict

import numpy as np
import pytest
from msgspec.structs import replace

from forebay.engine.cache.disk import cache as disk_cache
from forebay.engine.cache.disk.store import PageStore
from forebay.engine.cache.policies import guaranteed_no_evict, max_utilization
from forebay.engine.loop import kv_layout
from forebay.engine.messages import BeamChoice, Beams, Cancel, EncoderInput, Ids, Resize
from forebay.engine.words import repeating_tokens
from tests.engine.simulation import BEAM_VOCAB, FakeBackend, expected, next_logprobs, simulate, steps_until, text
from tests.engine.test_accounting import audit, averages, mixed_groups, one_group, only_windows
from tests.support.engines import answer, complete, generate

IDS_PER_REQUEST = 100


def allowed_logprobs(request, output):
    """Each token that may follow an output, with its log probability."""
    task = request.task
    tokens = [*request.prompt, *output]
    if task.forced_last is not None and len(output) + 1 == task.max_tokens:
        return {task.forced_last: 0}
    if task.forced_first is not None and not output:
        return {task.forced_first: 0}
    allowed = dict(enumerate(next_logprobs([*(request.encoder.tokens if request.encoder else ()), *tokens])))
    size = task.no_repeat_ngram_size
    ngrams = [tokens[start : start + size] for start in range(len(tokens) - size + 1)] if size else []
    return {
        token: logprob
        for token, logprob in allowed.items()
        if not (token in task.stop_ids and len(output) < task.min_tokens) and [*tokens, token][-size:] not in ngrams
    }


def stops(task, output):
    if task.forced_last is not None and len(output) == task.max_tokens:
        return False
    ends_in_word = any(tuple(output[-len(word) :]) == word for word in task.stop_words)
    return output[-1] in task.stop_ids or (ends_in_word and len(output) > task.min_tokens)


def plain_search(request):
    """The returned beams as (tokens, score), from whole distributions and with no scheduler."""
    task = request.task
    beams = task.beams
    size = beams.width // beams.groups
    live = [[([], 0)] for _ in range(beams.groups)]
    finished = [[] for _ in range(beams.groups)]
    for length in range(1, task.max_tokens + 1):
        taken = []
        for group in range(beams.groups):
            candidates = [
                ([*output, token], total + logprob - beams.diversity_penalty * taken.count(token))
                for output, total in live[group]
                for token, logprob in allowed_logprobs(request, output).items()
            ]
            candidates = sorted(candidates, key=lambda each: -each[1])[: max(2, 1 + len(task.stop_ids)) * size]
            for output, total in candidates[:size]:
                if stops(task, output) or length == task.max_tokens:
                    finished[group].append((output, total / length**beams.length_penalty))
            finished[group] = sorted(finished[group], key=lambda each: -each[1])[:size]
            live[group] = [each for each in candidates if not stops(task, each[0])][:size]
            if live[group] and len(finished[group]) == size and length < task.max_tokens:
                longest = task.max_tokens if beams.early_stopping == "never" and beams.length_penalty > 0 else length
                hope = live[group][0][1] / longest**beams.length_penalty
                if beams.early_stopping is True or hope <= finished[group][-1][1]:
                    live[group] = []
            taken += [output[-1] for output, _ in live[group]]
    return sorted((each for group in finished for each in group), key=lambda each: -each[1])[: beams.returned]


def search(id, prompt, max_tokens, width, returned=1, **fields):
    settings = {name: fields.pop(name) for name in Beams.__struct_fields__ if name in fields}
    choices = tuple(BeamChoice(id + rank, rank) for rank in range(returned))
    return generate(id, prompt, max_tokens, beams=Beams(width, returned, choices, **settings), **fields)


def check(request, updates):
    wanted = plain_search(request)
    for choice, (tokens, score) in zip(request.task.beams.choices, wanted, strict=False):
        own = updates[choice.id]
        got = answer(own, request)
        assert (got["tokens"], own[-1].beam.score) == (tokens[choice.known_tokens :], score)
        assert (got["finish"] != "length") == stops(request.task, tokens)
        assert got["prompt_scores"] == ([] if choice.known_tokens else expected(request)["prompt_scores"])
        if request.task.logprobs is not None:
            logprobs = [allowed_logprobs(request, tokens[:at])[token] for at, token in enumerate(tokens)]
            assert [each.logprob for each in got["scores"]] == logprobs[choice.known_tokens :]
    assert all(updates[choice.id][-1].finish for choice in request.task.beams.choices)


def test_repeating_tokens_are_those_that_end_a_run_of_the_source():
    rng = random.Random(0)
    for _ in range(300):
        ids, source = (rng.choices(range(3), k=rng.randint(1, 12)) for _ in range(2))
        size = rng.randint(1, 5)
        runs = [source[at : at + size] for at in range(len(source) - size + 1)]
        wanted = [token for token in range(3) if [*ids, token][-size:] in runs]
        assert repeating_tokens(np.array(ids), size, np.array(source)) == wanted


def random_search(rng, id, stem, encoded):
    groups = rng.choice([1, 1, 2, 3])
    width = groups * rng.randint(1 if groups > 1 else 2, 4 // groups + 1)
    prompt = stem[: rng.randint(0, len(stem))] + rng.choices(range(BEAM_VOCAB), k=rng.randint(1, 3))
    return search(
        id,
        [0] * rng.randint(1, 3) if encoded else prompt,
        rng.randint(1, 14),
        width,
        rng.randint(1, width),
        groups=groups,
        diversity_penalty=rng.choice([0.5, 2]) if groups > 1 else 0,
        length_penalty=rng.choice([-1, 0, 1, 1, 2]),
        early_stopping=rng.choice([False, True, "never"]),
        stop_ids=rng.choice([(), (2,), (2,), (2, 5)]),
        stop_words=rng.choice([(), (), ((1, 3), (4,))]),
        min_tokens=rng.choice([0, 0, 4]),
        no_repeat_ngram_size=rng.choice([0, 0, 2, 3]),
        forced_first=rng.choice([None, None, 6]),
        forced_last=rng.choice([None, None, 2]),
        logprobs=rng.choice([None, 0, 2]),
        prompt_logprobs=None if encoded else rng.choice([None, None, 0]),
        encoder=EncoderInput(Ids(prompt)) if encoded else None,
        client=rng.randrange(3),
        priority=rng.randint(-1, 1),
    )


def peak_pages(layout, request):
    """The server process refuses a search unless the pool is sure of this many pages."""
    prompt = len(request.prompt)
    input_pages = layout.pages_for(len(request.encoder.tokens)) if request.encoder else 0
    return input_pages + layout.search_pages(prompt, prompt + request.task.max_tokens, request.task.beams.width)


def run(seed, policy, groups=one_group, **model):
    """Run searches and plain requests in a pool that is just large enough for the largest search."""
    rng = random.Random(seed)
    page_tokens = rng.randint(1, 4)
    max_running = rng.randint(1, 8)
    step_tokens = max_running + rng.randint(1, 12)
    model |= {"windows": groups(rng), "overlaps": seed % 2}
    stem = text(12, seed)
    pending = [random_search(rng, id * IDS_PER_REQUEST, stem, "encoder_passes" in model) for id in range(10)]
    layout = kv_layout(FakeBackend(page_tokens, step_tokens, **{k: v for k, v in model.items() if k != "store"}))
    pages = max(peak_pages(layout, request) for request in pending)
    for index in (2, 5, 8):
        pending[index] = replace(pending[index], task=generate(0, [], pending[index].task.max_tokens).task)
        pages = max(pages, layout.peak_pages(40))
    engine, backend = simulate(pages, page_tokens, max_running, step_tokens, policy, lookup=seed % 3 == 0, **model)
    requests = []
    cancelled = set()
    updates = defaultdict(list)
    seen = Counter()
    for _ in range(5000):
        while pending and rng.random() < 0.4:
            requests.append(pending.pop())
            engine.apply(requests[-1])
        if requests and rng.random() < 0.01:
            cancelled.add(id := rng.choice(requests).id)
            engine.apply(Cancel(id))
        if rng.random() < 0.1:
            engine.apply(Resize(pages + rng.choice([0, 0, 3, 20]), guaranteed_pages=pages))
        for update in engine.step():
            updates[update.id].append(update)
        audit(engine.scheduler)
        seen["waiting beams"] += any(not beam.gap for each in engine.scheduler.running.values() for beam in each.beams)
        seen["preempted beams"] += any(len(each.beams) > 1 for each in engine.scheduler.waiting)
        if engine.idle and not pending:
            break
    assert engine.idle and engine.scheduler.cache.held == 0 and not backend.wrong_states
    assert max(map(len, backend.steps)) <= max_running
    for request in (each for each in requests if each.id not in cancelled):
        if request.task.beams:
            check(request, updates)
        else:
            assert answer(updates[request.id], request) == expected(request)
    return seen + Counter(preemptions=engine.scheduler.preemptions)


MODELS = {
    "dense": {},
    "windows": {"groups": only_windows},
    "mixed": {"groups": mixed_groups},
    "hybrid": {"state_pages": 2},
    "hybrid with windows": {"state_pages": 3, "groups": mixed_groups},
    "encoder": {"encoder_passes": 3},
}


@pytest.mark.parametrize("model", MODELS)
def test_random_searches_under_load_and_preemption(model):
    seen = averages(run(seed, max_utilization, **MODELS[model]) for seed in range(12))
    assert seen["preempted beams"] > 1 and seen["waiting beams"] > 5


@pytest.mark.parametrize("model", MODELS)
def test_guaranteed_no_evict_never_preempts_a_search(model):
    assert averages(run(seed, guaranteed_no_evict, **MODELS[model]) for seed in range(4))["preemptions"] == 0


@pytest.mark.parametrize("model", ["dense", "hybrid"])
def test_searches_with_a_cache_on_disk(model, tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "MIN_TOKENS", 4)
    store = PageStore(tmp_path, 1 << 24, b"model", FakeBackend.page_bytes)
    run(1, max_utilization, store=store, **MODELS[model])


def test_beams_share_their_pages_and_compute_each_token_once():
    engine, backend = simulate()
    request = search(0, text(101, 0), 20, width=4, returned=4)
    held = []
    check(request, complete(engine, [request], after_step=lambda: held.append(engine.scheduler.cache.held)))
    assert backend.steps == [[101]] + [[1] * 4] * 19
    assert max(held) <= 25 + 4 * 6


def test_tokens_are_reported_as_the_beams_agree_on_them():
    request = search(0, [1], 40, width=3)
    updates = complete(simulate()[0], [request])
    assert sum(len(update.tokens) for update in updates[0][:-1]) > 20
    assert [update.beam.length for update in updates[0]] == list(range(1, 41))


def test_a_search_that_begins_again_leaves_out_what_is_known():
    request = search(0, text(9, 1), 12, width=4, returned=3, logprobs=1, prompt_logprobs=0)
    choices = (BeamChoice(7, 1, known_tokens=3), BeamChoice(8, 2))
    again = replace(request, id=7, task=replace(request.task, beams=replace(request.task.beams, choices=choices)))
    whole = complete(simulate()[0], [request])
    resumed = complete(simulate()[0], [again])
    assert answer(resumed[8], request) == answer(whole[2], request)
    rest = {name: value[3:] for name, value in answer(whole[1], request).items()}
    assert answer(resumed[7], request) == rest | {"finish": "length", "prompt_scores": []}


def test_a_wide_search_takes_one_place_and_stalls_no_other_client():
    engine, backend = simulate(max_running=4)
    engine.apply(search(0, [1], 200, width=7, client=1))
    for _ in range(5):
        engine.step()
    for id in (100, 101, 102):
        engine.apply(generate(id, [2], 10, client=2))
    assert steps_until(engine, 102) <= 3 * 10
    assert max(map(len, backend.steps)) == 4 and not engine.scheduler.preemptions


def test_logits_that_are_not_finite_fail_every_choice_and_free_the_pages():
    engine, backend = simulate()
    engine.apply(search(0, [1], 9, width=3, returned=2))
    engine.step()
    run_step = backend.run
    backend.run = lambda chunks: [replace_sample(output) for output in run_step(chunks)]

    def replace_sample(output):
        output.sampled = [None]
        return output

    assert [(update.id, update.finish) for update in engine.step()] == [(0, "error"), (1, "error")]
    assert engine.idle and not engine.scheduler.cache.held


@pytest.mark.parametrize("size", [1, 2, 3])
def test_no_repeat_ngram_size_bans_tokens_of_a_sampled_sequence(size):
    engine, backend = simulate()
    backend.sample = lambda _, row: min(set(range(50)) - set(row.banned))
    prompt = [0, 1, 0]
    tokens = prompt + answer(complete(engine, [generate(0, prompt, 30, no_repeat_ngram_size=size)])[0])["tokens"]
    for end in range(len(prompt), len(tokens)):
        earlier = [tokens[start : start + size] for start in range(end - size + 1)]
        assert tokens[end] == next(token for token in range(50) if [*tokens[:end], token][-size:] not in earlier)
