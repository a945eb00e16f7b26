"""Pages that have left a sliding window are freed, and the prefix cache still works."""

import random
from itertools import product

import pytest

from forebay.backends.cpu.backend import STEP_TOKENS as CPU_STEP_TOKENS
from forebay.backends.cpu.target import PAGE as CPU_PAGE_TOKENS
from forebay.backends.protocol import ChunkOutput, SamplingParams
from forebay.backends.torch.sizes import GPU_STEP_TOKENS
from forebay.backends.torch.sizes import PAGE as GPU_PAGE_TOKENS
from forebay.engine.cache.manager import CacheManager
from forebay.engine.cache.policies import guaranteed_no_evict
from forebay.engine.prompt_images import PromptImages
from forebay.engine.sequence import Sequence
from forebay.memory.kv_layout import KvLayout
from forebay.models.cache_groups import cache_groups, single_group, windows_of
from forebay.models.registry import build_model
from tests.engine.simulation import GEMMA_3_1B, expected, simulate, steps_until, text
from tests.support.engines import answer, complete, generate

WINDOWS = pytest.mark.parametrize("windows", [(None, 16, 16), (16,), (None, 40, 7)], ids=str)


def gemma(layers):
    return build_model(GEMMA_3_1B | {"num_hidden_layers": layers})


def mistral(window):
    return build_model(
        {"model_type": "mistral", "num_hidden_layers": 32, "sliding_window": window, "max_position_embeddings": 32_768}
        | {"vocab_size": 32_000, "hidden_size": 4096, "intermediate_size": 14_336, "num_attention_heads": 32}
    )


def described(groups):
    return [(group.window, len(group.layers)) for group in groups]


@pytest.mark.parametrize(
    ("layers", "groups"),
    [
        (26, [(None, 4), *[(512, 4)] * 5, (512, 2)]),
        (34, [(None, 5), *[(512, 5)] * 5, (512, 4)]),
        (62, [*[(None, 5)] * 2, *[(512, 5)] * 10, (512, 2)]),
    ],
)
def test_each_layer_is_in_one_group_of_its_own_window(layers, groups):
    model = gemma(layers)
    assert described(cache_groups(model)) == groups
    windows = [(layer, group.window) for group in cache_groups(model) for layer in group.layers]
    assert sorted(windows) == [(attention.layer, attention.window) for attention in model.attentions]
    assert cache_groups(model, whole_table=True) == cache_groups(model)


def test_a_model_with_one_kind_of_layer_has_one_group():
    assert described(cache_groups(mistral(4096))) == [(4096, 32)]
    assert cache_groups(mistral(None)) == cache_groups(mistral(32_768)) == single_group(mistral(4096))


def test_a_whole_table_costs_an_eighth_of_the_layers():
    assert described(cache_groups(mistral(4096), whole_table=True)) == [(None, 4), *[(4096, 4)] * 7]


def held_over_visible(groups, page_tokens, step_tokens):
    """The KV held by 32,768 tokens of Gemma 3 1B over what its layers can see: at the peak, and while decoding."""
    windows = windows_of(groups)
    pages = KvLayout(page_tokens, step_tokens, windows).peak_pages(32_768)
    engine, backend = simulate(2 * pages, page_tokens, 1, step_tokens, windows=windows)
    held = []

    def run(chunks):  # Checking every slot of so long a sequence would take minutes.
        held.append(engine.scheduler.cache.held)
        return [ChunkOutput(sampled=[(0, b"")] * len(chunk.samples)) for chunk in chunks]

    backend.run = run
    complete(engine, [generate(0, text(32_760, 0), 8)])
    assert max(held) == pages
    page_slots = page_tokens * max(len(group.layers) for group in groups)
    visible = 4 * 32_768 + 22 * 512
    return max(held) * page_slots / visible, held[-1] * page_slots / visible


@pytest.mark.parametrize(
    "sizes", [(CPU_PAGE_TOKENS, CPU_STEP_TOKENS), (GPU_PAGE_TOKENS, GPU_STEP_TOKENS)], ids=["cpu", "gpu"]
)
def test_gemma_3_holds_little_more_than_its_layers_can_see(sizes):
    peak, decoding = held_over_visible(cache_groups(gemma(26)), *sizes)
    with_nothing_freed, _ = held_over_visible(single_group(gemma(26)), *sizes)
    print(f"prefill {peak:.3f}, decoding {decoding:.3f}, with nothing freed {with_nothing_freed:.3f}")
    assert 1 <= decoding < peak <= 1.25
    assert with_nothing_freed > 5.9


@WINDOWS
@pytest.mark.parametrize("overlaps", [False, True])
def test_a_sequence_runs_in_a_pool_of_just_its_planned_peak(windows, overlaps):
    request = generate(0, text(200, 0), 40)
    pages = KvLayout(4, 16, windows).peak_pages(240)
    engine, backend = simulate(pages, step_tokens=16, windows=windows, overlaps=overlaps)
    assert answer(complete(engine, [request])[0]) == expected(request)
    assert backend.steps[:12] == [[16]] * 12 and engine.scheduler.preemptions == 0


@WINDOWS
def test_a_second_turn_resumes_after_the_first_answer(windows):
    engine, _ = simulate(KvLayout(4, 16, windows).peak_pages(140), step_tokens=16, windows=windows)
    reply = answer(complete(engine, [generate(0, text(90, 0), 31)])[0])["tokens"]
    second = generate(1, text(90, 0) + reply + [0] * 9, 5)
    updates = complete(engine, [second])[1]
    assert updates[0].cached_tokens == 120 and answer(updates) == expected(second)


@WINDOWS
def test_a_system_prompt_hits_after_the_window_has_left_it(windows):
    engine, _ = simulate(step_tokens=16, windows=windows)
    complete(engine, [generate(0, [*text(100, 0), 0, *text(80, 1)], 20)])
    second = generate(1, [*text(100, 0), 1, *text(80, 2)], 5)
    updates = complete(engine, [second])[1]
    assert updates[0].cached_tokens == 100 and answer(updates) == expected(second)


@WINDOWS
def test_a_system_prompt_outlasts_other_traffic_while_a_request_that_shared_it_runs(windows):
    engine, _ = simulate(pages=2 * KvLayout(4, 16, windows).peak_pages(400), step_tokens=16, windows=windows)
    first, running, later = (generate(id, [*text(100, 0), id, 0], tokens) for id, tokens in enumerate([1, 298, 5]))
    complete(engine, [first])
    engine.apply(running)
    for id in range(3, 15):
        engine.apply(generate(id, text(100, id), 1))
        steps_until(engine, id)
    assert 1 in engine.scheduler.running
    updates = complete(engine, [later])[later.id]
    assert updates[0].cached_tokens == 100 and answer(updates) == expected(later)


@pytest.mark.parametrize("windows", [(None, 9), (9,), (13, 5), (None, 17, 5)], ids=str)
def test_a_sequence_resumes_at_the_last_page_where_every_group_has_what_it_sees(windows):
    request = generate(0, text(49, 0), 1)
    sequence = Sequence(request, 0, None, None, PromptImages(request, bidirectional=False))

    def visible(page):
        firsts = [max(0, 4 * page + 1 - window) // 4 if window else 0 for window in windows]
        return {(group, index) for group, first in enumerate(firsts) for index in range(first, page)}

    for seed in range(50):
        rng = random.Random(seed)
        cache = CacheManager(KvLayout(4, 16, windows), pages=100, causal=True)
        filled = {group: rng.choices([4, 3], [5, 1], k=12) for group in range(len(windows))}
        for group, index in product(filled, range(12)):
            page = cache.pool.claim(sequence.key(index, 4) + cache.key_suffixes[group])
            cache.pool.fill(page, filled[group][index])
        usable = [page for page in range(13) if all(filled[group][index] == 4 for group, index in visible(page))]
        assert cache.look_up(sequence).resume_page == usable[-1]


def test_a_prefix_whose_window_was_evicted_is_computed_again_and_then_hits():
    """The first request still reads the prefix's other pages while the second writes them again."""
    engine, _ = simulate(pages=100, step_tokens=16, windows=(None, 16))
    requests = [generate(id, [*text(60, 0), id, *text(tail, id)], 20) for id, tail in enumerate([180, 3, 3])]
    engine.apply(requests[0])
    while not engine.step():
        pass
    for request, cached in zip(requests[1:], [0, 60], strict=True):
        updates = complete(engine, [request])[request.id]
        assert updates[0].cached_tokens == cached and answer(updates) == expected(request)


@WINDOWS
@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("group", [None, 0], ids=["requests", "choices"])
def test_a_burst_computes_its_common_prefix_once_in_a_small_pool(windows, overlaps, group):
    pages = KvLayout(4, 32, windows).peak_pages(300) + 8 * 3 * len(windows)
    engine, backend = simulate(pages, step_tokens=32, windows=windows, overlaps=overlaps)
    requests = [generate(id, [*text(300, 0), 1, 2], 2, SamplingParams(seed=id), group=group) for id in range(8)]
    updates = complete(engine, requests)
    assert [answer(updates[request.id]) for request in requests] == list(map(expected, requests))
    assert backend.computed == 300 + 8 * 3


def test_prompts_that_diverge_in_a_full_pool_preempt_between_overlapped_steps():
    """They share one window at first. The step that would need a second is planned while another is running."""
    engine, backend = simulate(KvLayout(4, 16, (16,)).peak_pages(200) + 1, step_tokens=16, windows=(16,), overlaps=True)
    requests = [generate(id, text(60, 9) + text(100, id), 3) for id in range(2)]
    updates = complete(engine, requests)
    assert [answer(updates[request.id]) for request in requests] == list(map(expected, requests))
    assert engine.scheduler.preemptions > 0 and backend.overlapped > 5


def test_guaranteed_no_evict_counts_a_window_at_its_peak():
    """Each sequence would take 100 pages with nothing freed, and takes 25 + 3 * 9."""
    engine, _ = simulate(110, step_tokens=16, policy=guaranteed_no_evict, windows=(None, 16, 16, 16))
    for id in range(3):
        engine.apply(generate(id, [id], 100))
    assert steps_until(engine, 1) == 100
    assert steps_until(engine, 2) <= 100 and engine.scheduler.preemptions == 0
