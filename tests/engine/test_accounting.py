"""Random work on a tiny vocabulary and pool: every answer is right and every page is accounted for."""

import random
from collections import Counter, defaultdict

import pytest

from forebay.backends.protocol import Sampler
from forebay.engine.messages import Cancel, Resize, Submit
from forebay.engine.policies import guaranteed_no_evict, max_utilization
from tests.engine.simulation import expected, simulate
from tests.support.engines import answer


def audit(scheduler):
    pool = scheduler.pool
    holders = Counter(page for sequence in scheduler.running.values() for page in sequence.pages)
    assert sorted([*holders, *pool._idle, *pool._blank]) == list(pool.touched)
    assert len(pool.touched) <= pool.size
    assert pool.held == len(holders)
    assert [page.holders for page in pool._touched] == [holders[number] for number in pool.touched]
    assert pool._by_key == {page.key: number for number, page in enumerate(pool._touched) if page.key}
    assert all(pool._touched[number].key and pool.filled(number) == pool.page_tokens for number in pool._idle)
    assert not any(pool.filled(number) for number in pool._blank)
    assert not any(sequence.pages for sequence in scheduler.waiting._by_rank)
    assert len(scheduler.running) + len(scheduler.waiting) == len(scheduler._sequences)


def random_request(rng, id, stems, room):
    prompt = (rng.choice(stems)[: rng.randint(0, room)] + rng.choices(range(2), k=rng.randint(1, 4)))[: room - 1]
    return Submit(
        id,
        prompt,
        max_tokens=rng.randint(0, room - len(prompt)),
        sampler=Sampler(seed=rng.randrange(2)),
        stop_ids=rng.choice([(), (), (2,)]),
        prompt_logprobs=rng.choice([None, None, None, 0]),
        priority=rng.randint(-1, 1),
        cache_salt=rng.choice(["", "", "other"]),
    )


def run(seed, policy):
    rng = random.Random(seed)
    pages, page_tokens, most_running = rng.randint(3, 14), rng.randint(1, 4), rng.randint(1, 8)
    engine, _ = simulate(pages, page_tokens, most_running, most_running + rng.randint(1, 12), policy)
    room = min(40, pages * page_tokens)
    stems = [rng.choices(range(2), k=room) for _ in range(2)]
    requests, cancelled, updates = [], set(), defaultdict(list)
    for step in range(20_000):
        while step < 80 and rng.random() < 0.35:
            requests.append(random_request(rng, len(requests), stems, room))
            engine.apply(requests[-1])
        if requests and step < 100 and rng.random() < 0.1:
            cancelled.add(id := rng.randrange(len(requests)))
            engine.apply(Cancel(id))
        if step < 100 and rng.random() < 0.1:
            engine.apply(Resize(pages + rng.choice([0, 0, 1, 8]), floor=pages))
            audit(engine.scheduler)
        for update in engine.step():
            assert update.id not in cancelled
            updates[update.id].append(update)
        audit(engine.scheduler)
        if engine.scheduler.idle:
            if rng.random() < 0.2:
                engine.release_memory()
            if step >= 80:
                break
    assert engine.scheduler.idle and engine.scheduler.pool.held == 0
    for request in requests:
        if request.id not in cancelled:
            assert answer(updates[request.id], request) == expected(request)
    return engine.scheduler.preemptions, sum(own[-1].cached_tokens for own in updates.values())


@pytest.mark.parametrize("first_seed", range(0, 400, 100))
def test_random_work(first_seed):
    runs = [run(seed, max_utilization) for seed in range(first_seed, first_seed + 100)]
    preemptions, cached = map(sum, zip(*runs, strict=True))
    assert preemptions > 100 and cached > 1000  # The work did reach the hard paths.


def test_guaranteed_no_evict_never_preempts():
    assert [run(seed, guaranteed_no_evict)[0] for seed in range(200)] == [0] * 200
