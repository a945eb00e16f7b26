"""Random work on a tiny vocabulary and pool: every answer is right and every page is accounted for."""

import random
from collections import Counter, defaultdict
from functools import partial

import pytest
from msgspec.structs import replace

from forebay.backends.protocol import SamplingParams
from forebay.engine.cache.disk.cache import DiskCache
from forebay.engine.cache.policies import guaranteed_no_evict, max_utilization
from forebay.engine.messages import Cancel, EncoderInput, Ids, Resize
from forebay.engine.state import State
from forebay.memory.kv_layout import KvLayout
from tests.engine.image_simulation import PixelServer, VisionBackend, as_seen, audit_views, with_random_images
from tests.engine.simulation import FakeBackend, expected, simulate
from tests.support.engines import answer, generate


def one_group(rng):
    return (None,)


def only_windows(rng):
    return tuple(sorted(rng.choices(range(1, 12), k=rng.randint(1, 2)), reverse=True))


def mixed_groups(rng):
    return (None,) * rng.randint(1, 2) + only_windows(rng)


def held_pages(sequence):
    return [table[first:] for table, first in zip(sequence.tables, sequence.first_held, strict=True)]


def page_holders(scheduler):
    return [beam for sequence in scheduler.running.values() for beam in sequence.beams if beam.tables]


def audit_states(scheduler):
    """Returns the pages of all states."""
    cache = scheduler.cache
    pool = cache.pool
    records = cache._states if cache.layout.state_pages else {}
    holders = Counter(state for own in records.values() for state in {own.current, *own.writing, *own.spare} if state)
    idle = [entry for entry in [*pool._idle, *pool._idle_protected] if isinstance(entry, State)]
    of_drafts = [state for sequence in scheduler.running.values() for state in sequence.draft_states]
    restores = cache.tier._restorer._restores.values() if isinstance(cache.tier, DiskCache) else ()
    being_read = [restore.state for restore in restores]
    assert Counter([*holders, *idle]) == Counter(pool._states)
    assert all(state.holders == holders[state] for state in pool._states)
    assert all(state.key or state in of_drafts + being_read for state in idle)
    assert pool._snapshots == {state.key: state for state in pool._states if state.key}
    assert pool._held_for_states == sum(len(state.pages) for state in holders)
    assert pool.reserved == len(page_holders(scheduler)) * cache.layout.state_pages
    assert all((state in pool._idle_protected) == pool.is_protected(state) for state in idle)
    assert pool._protected_for_snapshots == sum(len(s.pages) + len(k) for s, k in pool._protected_snapshots.items())
    if cache.layout.state_pages and not scheduler.running:
        assert not (records or cache._resumed or cache._overtaken or cache._branches._by_key or cache._branches._ahead)
    return [page for state in pool._states for page in state.pages]


def audit(scheduler):
    pool = scheduler.cache.pool
    layout = scheduler.cache.layout
    running = page_holders(scheduler)
    holders = Counter(page for sequence in running for pages in held_pages(sequence) for page in pages)
    encodings = Counter(sequence.encoding for sequence in running if sequence.encoding)
    assert encodings == {each: each.holders for each in getattr(scheduler.cache, "_encodings", {}).values()}
    holders.update(page for encoding in encodings for page in encoding.table)
    idle = [entry for entry in [*pool._idle, *pool._idle_protected] if not isinstance(entry, State)]
    assert sorted([*holders, *idle, *pool._blank, *audit_states(scheduler)]) == list(pool.touched)
    assert len(pool.touched) <= pool.size
    assert pool.held == len(holders) + pool.reserved <= pool.size
    assert [page.holders for page in pool._touched] == [holders[number] for number in pool.touched]
    assert pool._by_key == {page.key: number for number, page in enumerate(pool._touched) if page.key}
    assert all(pool._touched[number].key and pool.filled(number) == pool.page_tokens for number in idle)
    assert all(pool._touched[number].key in pool._protections for number in idle if number not in pool._idle)
    assert running or pool._protections == Counter(key for keys in pool._protected_snapshots.values() for key in keys)
    assert not any(pool.filled(number) for number in pool._blank)
    assert all(page.draft_filled <= page.filled for page in pool._touched)
    for sequence in running:
        assert all(len(table) <= layout.pages_for(len(sequence.tokens)) for table in sequence.tables)
        assert sum(map(len, held_pages(sequence))) <= layout.peak_pages(len(sequence.tokens))
        for window, first in zip(layout.windows, sequence.first_held, strict=True):
            # The first page held is one that the start of the current page can see.
            page_start = sequence.computed - sequence.computed % layout.page_tokens
            assert first == (max(0, page_start + 1 - window) // layout.page_tokens if window else 0)
    assert not any(beam.tables or beam.encoding for sequence in scheduler.waiting for beam in sequence.beams)
    assert len(scheduler.running) + len(scheduler.waiting) + len(scheduler.gate) == len(scheduler._sequences)


def random_request(rng, earlier, stems, room, drafted, encoded=False, view_tokens=0):
    id = len(earlier)
    prompt = (rng.choice(stems)[: rng.randint(0, room)] + rng.choices(range(2), k=rng.randint(1, 4)))[: room - 1]
    request = generate(
        id,
        prompt,
        max_tokens=rng.randint(0, room - len(prompt)),
        params=SamplingParams(seed=rng.randrange(2)),
        stop_ids=rng.choice([(), (), (2,)]),
        prompt_logprobs=rng.choice([None, None, None, 0]),
        priority=rng.randint(-1, 1),
        client=rng.randrange(3),
        group=id,
        cache_salt=rng.choice(["", "", "other"]),
    )
    if earlier and rng.random() < 0.5:  # This is another choice of the request before.
        request = replace(request, priority=earlier[-1].priority, client=earlier[-1].client, group=earlier[-1].group)
    if encoded:  # Inputs often repeat. The decoder's prompt is its start token, perhaps after a prefix.
        split = rng.choice([1, 1, 1, len(prompt) // 2 or 1])
        source = stems[0][: rng.choice([1, room // 2])] if rng.random() < 0.5 else prompt
        source = source[: room - split]
        task = replace(request.task, max_tokens=rng.randint(0, room - len(source) - split + 1), prompt_logprobs=None)
        request = replace(request, prompt=[0] * split, task=task, encoder=EncoderInput(Ids(source)))
    if view_tokens:
        request = with_random_images(rng, request, view_tokens)
    if not drafted:
        return request
    right = expected(as_seen(request))["tokens"][: rng.choice([0, 0, 3, 30])]
    return replace(request, task=replace(request.task, draft=(*right, *rng.choices(range(3), k=rng.randint(0, 2)))))


def run(
    seed,
    policy,
    groups=one_group,
    speculating=False,
    overlaps=False,
    state_pages=0,
    draft_state_pages=0,
    encoder_passes=0,
    images=False,
    bidirectional=False,
    blocks=1,
):
    """Returns counts of the events that show which paths the work has reached."""
    rng = random.Random(seed)
    windows = groups(rng)
    pages = rng.randint(3, 14) * len(windows)
    if state_pages or draft_state_pages:
        pages += rng.randint(1, 12) * max(state_pages, draft_state_pages)
    page_tokens = rng.randint(1, 4)
    max_running = rng.randint(1, 8)
    step_tokens = max_running + rng.randint(1, 12)
    options = {"windows": windows, "overlaps": overlaps, "state_pages": state_pages, "encoder_passes": encoder_passes}
    view_tokens = rng.randint(1, step_tokens - max_running) if images else 0
    if images:
        options["new_backend"] = partial(
            VisionBackend,
            patch_cost=rng.choice([0.1, 5]),
            view_tokens=view_tokens,
            bidirectional=bidirectional,
            blocks=blocks,
        )
    if speculating:
        mistakes = rng.choice([0, 30])
        draft = FakeBackend(page_tokens, step_tokens, state_pages=draft_state_pages, mistakes=mistakes, time_scale=0.1)
        options["draft"] = rng.choice([None, draft]) if groups is one_group and not encoder_passes else None
        options |= {"lookup": rng.random() < 0.5, "lockstep": rng.random() < 0.1}
    engine, backend = simulate(pages, page_tokens, max_running, step_tokens, policy, **options)
    if blocks > 1:  # A step affords a token or two, so that even these small images take several.
        engine.step_time.work_budget = lambda owed, streaming: owed + rng.choice([0, 1, 2, 4, 20])
    backend.host_seconds = seed % 3 / 200 if overlaps else 0
    room = min(40, KvLayout(page_tokens, step_tokens, windows, state_pages, encoder_passes).max_length(pages))
    server = PixelServer(engine, backend, rng) if images else None
    if images:  # The smallest cache holds just the largest view.
        engine.tower.views.capacity = rng.choice([1, 2, 5, 50]) * server.view_bytes(view_tokens)
    stems = [rng.choices(range(2), k=room) for _ in range(2)]
    requests = []
    cancelled = set()
    updates = defaultdict(list)
    slid = 0
    for step in range(20_000):
        while step < 80 and rng.random() < 0.35:
            drafted = speculating and not (overlaps and len(requests) % 8)  # No step overlaps while a draft waits.
            requests.append(random_request(rng, requests, stems, room, drafted, encoder_passes > 0, view_tokens))
            if state_pages and rng.random() < 0.3:
                requests[-1] = replace(requests[-1], branch_points=(rng.randrange(len(requests[-1].prompt)),))
            engine.apply(requests[-1])
        if requests and step < 100 and rng.random() < 0.1:
            id = rng.randrange(len(requests))
            cancelled.add(id)
            engine.apply(Cancel(id))
        if blocks > 1 and backend.suspended and engine.scheduler.running and step < 100 and rng.random() < 0.3:
            victim = rng.choice(list(engine.scheduler.running.values()))
            if policy.preempts and rng.random() < 0.5:
                engine.scheduler._preempt(victim)
            else:
                cancelled.add(victim.request.id)
                engine.apply(Cancel(victim.request.id))
        if step < 100 and rng.random() < 0.1:
            engine.apply(Resize(pages + rng.choice([0, 0, 1, 8]) * len(windows), guaranteed_pages=pages))
            audit(engine.scheduler)
        for update in engine.step():
            assert update.id not in cancelled
            updates[update.id].append(update)
        audit(engine.scheduler)
        if server:
            server.serve()
            audit_views(engine.tower, backend)
        slid += sum(any(sequence.first_held) for sequence in engine.scheduler.running.values())
        if engine.idle:
            if rng.random() < 0.2:
                engine.release_memory()
            if step >= 80:
                break
    assert engine.scheduler.idle and engine.scheduler.cache.held == 0
    assert not (engine.scheduler.waiting._clients or engine.scheduler.waiting._requests)
    for request in requests:
        if request.id not in cancelled:
            assert answer(updates[request.id], request) == expected(as_seen(request))
    for id, own in updates.items():
        encoder = requests[id].encoder
        assert own[-1].cached_tokens in ((0, len(encoder.tokens)) if encoder else range(len(requests[id].prompt)))
    draft = options.get("draft")
    assert not backend.wrong_states and not (draft and draft.wrong_states)
    every = [update for own in updates.values() for update in own]
    accepted = sum(len(update.tokens[1:]) for update in every)
    return Counter(
        preemptions=engine.scheduler.preemptions,
        cached=sum(own[-1].cached_tokens for own in updates.values()),
        accepted=accepted,
        rejected=sum(update.drafted for update in every) - accepted,
        followed=backend.followed,
        slid=slid,
        views=len(backend.views) if images else 0,
        resumed=backend.resumed if images else 0,
        dropped=backend.dropped if images else 0,
        draft_steps=len(draft.steps) if draft else 0,
    )


def averages(runs):
    """The mean counts of a run. The tests bound them from below, to show that the work did reach the hard paths."""
    runs = list(runs)
    return Counter({event: count / len(runs) for event, count in sum(runs, Counter()).items()})


def test_random_work():
    seen = averages(run(seed, max_utilization) for seed in range(50))
    assert seen["preemptions"] > 1 and seen["cached"] > 10


def test_random_work_with_every_kind_of_draft():
    seen = averages(run(seed, max_utilization, speculating=True) for seed in range(40))
    assert seen["preemptions"] > 0.5 and seen["cached"] > 5 and seen["accepted"] > 25 and seen["rejected"] > 10


@pytest.mark.parametrize("speculating", [False, True])
def test_random_work_with_each_step_planned_during_the_last(speculating):
    seen = averages(run(seed, max_utilization, speculating=speculating, overlaps=True) for seed in range(25))
    assert seen["preemptions"] > 0.7 and seen["cached"] > 7 and seen["followed"] > 20
    assert (seen["accepted"] > 7) == speculating


@pytest.mark.parametrize("speculating", [False, True])
def test_guaranteed_no_evict_never_preempts(speculating):
    seen = averages(run(seed, guaranteed_no_evict, speculating=speculating, overlaps=seed % 2) for seed in range(25))
    assert seen["preemptions"] == 0 and (seen["accepted"] > 15) == speculating


@pytest.mark.parametrize("policy", [max_utilization, guaranteed_no_evict], ids=["evicting", "guaranteed"])
@pytest.mark.parametrize("groups", [only_windows, mixed_groups])
def test_random_work_with_sliding_windows(groups, policy):
    seen = averages(run(seed, policy, groups, speculating=seed % 2, overlaps=seed % 4 > 1) for seed in range(28))
    assert seen["preemptions"] > 0.7 if policy.preempts else seen["preemptions"] == 0
    assert min(seen["cached"], seen["followed"], seen["slid"]) > 13
    assert min(seen["accepted"], seen["rejected"]) > 4


@pytest.mark.parametrize("policy", [max_utilization, guaranteed_no_evict], ids=["evicting", "guaranteed"])
def test_random_work_with_recurrent_states(policy):
    groups = [one_group, mixed_groups, only_windows]
    seen = averages(
        run(seed, policy, groups[seed % 3], speculating=seed % 2, overlaps=seed % 4 > 1, state_pages=1 + seed % 5)
        for seed in range(36 if policy.preempts else 24)
    )
    assert seen["preemptions"] > 1 if policy.preempts else seen["preemptions"] == 0
    assert min(seen["cached"], seen["followed"], seen["slid"]) > 30
    assert min(seen["accepted"], seen["rejected"]) > 5


@pytest.mark.parametrize("policy", [max_utilization, guaranteed_no_evict], ids=["evicting", "guaranteed"])
def test_random_work_with_an_encoder(policy):
    seen = averages(
        run(seed, policy, speculating=seed % 2, overlaps=seed % 4 > 1, encoder_passes=3 + seed % 3)
        for seed in range(30)
    )
    assert seen["preemptions"] > 0.5 if policy.preempts else seen["preemptions"] == 0
    assert min(seen["cached"], seen["followed"], seen["accepted"]) > 5


@pytest.mark.parametrize("policy", [max_utilization, guaranteed_no_evict], ids=["evicting", "guaranteed"])
@pytest.mark.parametrize("bidirectional", [False, True], ids=["causal", "bidirectional"])
def test_random_work_with_images(bidirectional, policy):
    groups = [one_group, mixed_groups, only_windows]
    options = {"images": True, "bidirectional": bidirectional}
    seen = averages(
        run(seed, policy, groups[seed % 3], seed % 2, overlaps=seed % 4 > 1, state_pages=seed % 5 // 3 * 2, **options)
        for seed in range(15)
    )
    assert seen["preemptions"] > 0.5 if policy.preempts else seen["preemptions"] == 0
    assert min(seen["cached"], seen["followed"], seen["slid"], seen["views"], seen["accepted"]) > 5


@pytest.mark.parametrize("policy", [max_utilization, guaranteed_no_evict], ids=["evicting", "guaranteed"])
def test_random_work_with_images_that_are_suspended_between_blocks(policy):
    groups = [one_group, mixed_groups, only_windows]
    options = {"images": True, "bidirectional": True}
    seen = averages(
        run(seed, policy, groups[seed % 3], seed % 2, overlaps=seed % 4 > 1, blocks=2 + seed % 5, **options)
        for seed in range(8)
    )
    assert seen["preemptions"] > 0.5 if policy.preempts else seen["preemptions"] == 0
    assert min(seen["cached"], seen["resumed"], seen["accepted"]) > 5 and seen["dropped"] > 0.2


def test_random_work_with_a_draft_model_that_has_recurrent_states():
    options = {"speculating": True, "draft_state_pages": 2}
    seen = averages(run(seed, max_utilization, state_pages=seed % 2 * 3, **options) for seed in range(20))
    assert seen["draft_steps"] > 10 and seen["accepted"] > 20
