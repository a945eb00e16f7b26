"""Every back end gives a request the same tokens and logprobs, however the real scheduler runs it."""

from contextlib import nullcontext
from functools import partial
from itertools import count, cycle

import numpy as np
import pytest
from msgspec.structs import replace

from forebay.backends.cpu import library
from forebay.backends.protocol import SamplingParams
from forebay.backends.torch.devices import Device
from forebay.engine.cache.policies import max_utilization
from forebay.engine.loop import Engine
from forebay.engine.messages import AddPromptEmbeds, Cancel, Ids, ProcessedLogits, PromptEmbedsRef, Resize
from tests.support.checkpoints import DELTA_NET, MAMBA, save_random
from tests.support.devices import DEVICES, GPU, ON_GPU, kv_pages, open_torch, triton_device
from tests.support.engines import answer, complete, generate, open_backend

IDS = np.random.default_rng(0).integers(300, 9000, 500).tolist()
GREEDY = SamplingParams(temperature=0)
PENALIZED = SamplingParams(temperature=1.3, top_k=50, min_p=0.01, repetition_penalty=1.2, frequency_penalty=0.3, seed=2)
REQUESTS = [
    generate(0, IDS[:270], 12, GREEDY, logprobs=3),
    generate(1, IDS[:64] + IDS[300:330], 12, SamplingParams(top_p=0.9, seed=1), logprobs=3),
    generate(2, IDS[350:381], 36, PENALIZED, logprobs=0),
    generate(3, IDS[:60], 8, SamplingParams(seed=3), logprobs=1, prompt_logprobs=2),
    generate(4, IDS[400:401], 36, GREEDY, logprobs=20),
]

PRECISIONS = {
    "16 bits": {},
    "32 bits": {"dtype": "float32"},
    "4 bits": {"quantize": "int4", "kv_cache_dtype": "int8"},
    "hybrid mixture": {},
}
"""The CPU back end's cases."""
SMALL_STATE = {"linear_key_head_dim": 9, "linear_value_head_dim": 7, "linear_num_key_heads": 2}
QWEN_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 21}
QWEN_HYBRID = DELTA_NET | SMALL_STATE | QWEN_EXPERTS | {"shared_expert_intermediate_size": 33}
GRANITE_HYBRID = MAMBA | {"layer_types": ["mamba", "attention"], "mamba_d_state": 5, "num_local_experts": 5}
MODELS = {
    "32 bits": ("gpt2", "float32", {}),  # GPT-2 has learned positions, biases and centred norms, which the others lack.
    "hybrid mixture": ("granitemoehybrid", "bfloat16", GRANITE_HYBRID),
    "hybrid mixture in PyTorch": ("qwen3_5_moe_text", "bfloat16", QWEN_HYBRID),
}
"""The cases that have a model of their own."""
CASES = [*PRECISIONS, "stream", GPU]


@pytest.fixture(scope="module", params=CASES)
def opened(request, folder, tmp_path_factory):
    if request.param in MODELS:
        family, dtype, config = MODELS[request.param]
        folder = tmp_path_factory.mktemp(family)
        save_random(folder, family, dtype, vocab_size=9000, **config)
    if request.param in PRECISIONS:
        return partial(open_backend, folder, **PRECISIONS[request.param])
    device = DEVICES.get(request.param, triton_device if ON_GPU else Device)()
    return lambda **options: nullcontext(open_torch(folder, device, batch_invariant=True, **options))


@pytest.fixture(scope="module")
def backend(opened):
    with opened() as backend:
        yield backend


@pytest.fixture(scope="module")
def alone(backend):
    """Each request by itself, cold, with its prompt in a single step."""
    answers = {}
    for request in REQUESTS:
        engine = Engine(backend, 64, 8)
        engine.step_time.work_budget = lambda *_, **__: 1e9
        answers |= results(complete(engine, [request]))
    return answers


def results(updates):
    return {id: answer(own, REQUESTS[2 if id == 5 else id]) for id, own in updates.items()}


def test_batched_and_then_cached(backend, alone, monkeypatch):
    monkeypatch.delattr(library, "prepare")  # No request may compile.
    engine = Engine(backend, 64, 8, clock=count().__next__)
    assert results(complete(engine, REQUESTS)) == alone
    again = complete(engine, REQUESTS)
    assert results(again) == alone
    assert [again[id][-1].cached_tokens for id in range(5)] == [256, 64, 0, 0, 0]


def test_chunked_with_arrivals_spread_out(backend, alone, monkeypatch):
    monkeypatch.setattr(backend, "step_tokens", 23)
    assert results(complete(Engine(backend, 64, 8), REQUESTS[::-1], steps_between=3)) == alone


@pytest.mark.parametrize("opened", [*CASES, "hybrid mixture in PyTorch"], indirect=True)
def test_preempted_with_free_pages_full_of_nan(backend, alone, monkeypatch):
    monkeypatch.setattr(max_utilization, "admits", lambda cache, _, __, pages: pages <= cache.available)
    size = max(4, 192 // backend.page_tokens) + 4 * backend.state_pages
    engine = Engine(backend, size, 8, clock=count().__next__)  # Real step times would change what runs together.
    requests = [REQUESTS[2], REQUESTS[4], replace(REQUESTS[2], id=5, cache_salt="apart"), REQUESTS[3]]
    pool = engine.scheduler.cache.pool
    pages = kv_pages(backend)
    pages[: pool.size] = np.nan

    def poison():
        chunks = engine._in_flight.plan.chunks if engine._in_flight else ()
        ahead = {page for chunk in chunks for table in chunk.tables for page in table}
        states = {page for state in pool._states for page in state.pages}
        for page in pool.touched:
            if not pool.filled(page) and page not in ahead | states:
                pages[page] = np.nan

    got = results(complete(engine, requests, after_step=poison))
    assert got == {2: alone[2], 4: alone[4], 5: alone[2], 3: alone[3]}
    assert engine.scheduler.preemptions > 0


def test_pages_given_back_in_mid_run(backend, alone):
    few, fewest = (tokens // backend.page_tokens + backend.state_pages for tokens in (448, 352))
    engine = Engine(backend, 64, 8)
    sizes = cycle([64, 64, 64, few, 64, 64, fewest])
    complete(engine, [replace(request, cache_salt="fills the lowest pages") for request in REQUESTS[1:]])
    got = complete(engine, REQUESTS, after_step=lambda: engine.apply(Resize(next(sizes), fewest)))
    assert results(got) == alone


def test_logits_that_are_sent_out_and_come_back_late_after_a_preemption(backend, alone):
    engine = Engine(backend, 64, 8, clock=count().__next__)
    post_processing = engine._post_processing
    sampled = []

    def answer_all():
        for logits in post_processing.take_logits():
            if logits.position == 2:
                engine.release_memory()
            engine.apply(ProcessedLogits(logits.id, logits.position, logits.values))
        sampled.extend(post_processing.advance())

    request = replace(REQUESTS[2], task=replace(REQUESTS[2].task, post_processed=True))
    assert results(complete(engine, [REQUESTS[1], request], after_step=answer_all) | {2: sampled}) == {
        id: alone[id] for id in (1, 2)
    }
    assert engine.scheduler.preemptions > 0


def test_one_thread(opened, alone):
    with opened(threads=1) as backend:
        assert results(complete(Engine(backend, 64, 8), REQUESTS)) == alone


@pytest.mark.parametrize("opened", [*CASES, "CPU tensors"], indirect=True)
def test_memory_handed_back_is_zero_and_usable_again(backend, alone):
    engine = Engine(backend, 64, 8)
    complete(engine, [REQUESTS[1]])
    assert (kv_pages(backend)[:4] != 0).any()
    engine.release_memory()
    if not backend.overlaps or type(backend._device) is Device:  # A GPU keeps its pool.
        assert not (kv_pages(backend)[:4] != 0).any()
    assert results(complete(engine, [REQUESTS[1]])) == {1: alone[1]}


def test_a_prompts_scores_equal_those_given_when_its_tokens_were_generated(backend, alone):
    prompt = REQUESTS[1].prompt
    made = alone[1]
    request = generate(0, prompt + made["tokens"], 0, prompt_logprobs=3)
    found = answer(complete(Engine(backend, 64, 8), [request])[0], request)
    assert found["prompt_scores"][len(prompt) - 1 :] == made["scores"]


@pytest.mark.parametrize("right", [0, 5, 100])
def test_with_draft_tokens_in_a_batch(backend, alone, right):
    drafting = [replace(r, task=replace(r.task, draft=(*alone[r.id]["tokens"][:right], 7, 8, 9))) for r in REQUESTS]
    updates = complete(Engine(backend, 64, 8, lookup=True, clock=count().__next__), drafting, steps_between=2)
    assert results(updates) == alone
    assert right == 0 or all(max(len(update.tokens) for update in own) > 1 for own in updates.values())


def test_a_draft_model_shares_the_noise(opened, backend, alone):
    """A model that is its own draft must be right every time, even when it samples."""
    with opened() as draft:
        engine = Engine(backend, 64, 8, draft=draft)
        run = engine._draft_model._run
        engine._draft_model._run = lambda chunks: (run(chunks)[0], 0.001)
        engine.step_time.observe_host = lambda _: None
        observe = engine.step_time.observe
        engine.step_time.observe = lambda work, *_: observe(work, max(200, work) / 1000)
        engine.warm_up()
        updates = {request.id: complete(engine, [request])[request.id] for request in REQUESTS}
    assert results(updates) == alone
    for own in updates.values():
        assert sum(update.drafted for update in own) == sum(len(update.tokens[1:]) for update in own) > 0


def test_a_cancellation_in_mid_step_harms_no_other(backend, alone):
    engine = Engine(backend, 64, 8)
    steps = iter(range(1000))
    updates = complete(engine, REQUESTS, after_step=lambda: next(steps) == 9 and engine.apply(Cancel(4)))
    del updates[4]
    assert results(updates) == {id: alone[id] for id in range(4)}
    assert engine.scheduler.cache.pool.held == 0


def test_embeddings_replace_their_tokens_for_attention_and_for_penalties(backend, alone, monkeypatch):
    monkeypatch.setattr(backend, "step_tokens", 23)
    rows = np.random.default_rng(0).normal(0, 0.1, (3, backend.shape.hidden)).astype(np.float32)
    embeds = PromptEmbedsRef(0, 3, b"rows", Ids([0, 1, 25]))
    params = SamplingParams(temperature=0, repetition_penalty=1e-3)

    def run(placeholder, embeddings):
        prompt = [placeholder if at in embeds.places else token for at, token in enumerate(IDS[:30])]
        engine = Engine(backend, 64, 8)
        engine.apply(AddPromptEmbeds(0, 3, rows.tobytes()))
        request = generate(5, prompt, 6, params, logprobs=0, embeddings=embeddings)
        found = results(complete(engine, [REQUESTS[3], request]))
        assert found[3] == alone[3]
        return found[5]

    favourite = run(0, embeds)["tokens"][0]
    assert run(0, embeds) == run(favourite + 1, embeds) == run(7, embeds) != run(0, None)
