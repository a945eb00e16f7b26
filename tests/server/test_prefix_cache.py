"""Cached tokens, as a client sees them."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.server import events, serving, until


@pytest.fixture(scope="module")
def server(tiny):
    """The shared one's cache holds the prompts of whichever tests ran before."""
    with serving(tiny, "--threads", 1, "--memory", "1GiB") as server:
        yield server


def cached(server, prompt, **fields):
    return server.complete(prompt, max_tokens=1, **fields).usage.prompt_tokens_details.cached_tokens


def test_a_repeated_prefix_is_cached_within_its_salt(server):
    prompt = list(range(1000, 1129))
    salts = [None, None, "a", "a", "b", None]
    assert [cached(server, prompt, cache_salt=salt) for salt in salts] == [0, 128, 0, 128, 0, 128]
    assert cached(server, [*prompt[:64], *range(50)]) == 64


def test_continuous_usage_depends_only_on_the_chunks_before_it(server):
    """Or a stream could not go on in another replica."""
    cached(server, prompt := list(range(5000, 5129)))
    body = {"prompt": prompt, "n": 3, "max_tokens": 1, "stream": True}
    response = server.http.post("/v1/completions", json=body | {"stream_options": {"continuous_usage_stats": True}})
    usages = [event["usage"] for event in events(response.text.splitlines())]
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 0, 128]


def test_a_burst_computes_its_cold_prefix_once(server):
    prefix, before = list(range(2000, 2000 + 2048)), server.metric("prefix_cache_hits_total")
    with ThreadPoolExecutor(8) as pool:
        counts = list(pool.map(lambda last: cached(server, [*prefix, last]), range(8)))
    assert sum(counts) == 7 * len(prefix) == server.metric("prefix_cache_hits_total") - before


def test_an_idle_pool_goes_back_to_the_system(tiny):
    with serving(tiny, "--release-after", 1, "--threads", 1) as server:
        batch = [[first] * 128 for first in range(500, 900)]
        assert cached(server, batch) == 0
        held = server.engine.memory_info().rss
        until(lambda: server.engine.memory_info().rss < held - 400 * 128 * 160)  # A token's KV has at least 160 bytes.
        assert cached(server, batch[-1]) == 0
