"""The prefix store and its cache, on the tiny model."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.server import refusal, serving, until
from tests.support.tgis import INVALID, connect, failure, pb

WIDTH, LONG = 60, 2000
"""The tiny model's, and a length of which the cache below holds two."""
LOADS, PINNED = "forebay:soft_prompt_loads_total", "forebay:soft_prompt_pinned_bytes"


def prefix_fault(server, id):
    """Return the part of TGIS's message that follows the prefix's id."""
    opening = f"can't retrieve prompt prefix with id '{id}': "
    message = failure(INVALID, server.tgis.generate, prefix_id=id)
    assert message.startswith(opening)
    return message.removeprefix(opening)


def test_with_no_store_nothing_is_reserved_and_a_prefix_is_refused(server):
    assert "adapters" not in server.log
    error = refusal(server.http.post("/v1/completions", json={"prompt": "a", "prefix_id": "tuned"}))
    assert error["param"] == "prefix_id" and "PREFIX_STORE_PATH" in error["message"]


@pytest.fixture(scope="module")
def small(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    flags = ["--grpc-port", 0, "--threads", 1, "--max-model-len", 8192, "--scheduler-policy", "guaranteed-no-evict"]
    with serving(tiny, *flags, PREFIX_STORE_PATH=folder, PROMPT_CACHE_SIZE_MB=1) as server, connect(server) as client:

        def put(id, tokens, seed=0, scale=1.0):
            (folder / id).mkdir(exist_ok=True)
            rows = torch.randn(tokens, WIDTH, generator=torch.Generator().manual_seed(seed))
            torch.save(rows * scale, folder / id / "decoder.pt")
            return id

        server.put, server.tgis, server.folder = put, client, folder
        yield server
        server.wait_until_idle()
        assert server.metric(PINNED) == 0


def test_its_kv_is_shared_by_content(small):
    def run(id, **fields):
        before = small.metric("tgi_batch_inference_count_total", method="prefill")
        answer = small.complete(list(range(100, 140)), prefix_id=id, **fields)
        assert answer.usage.prompt_tokens == 40
        steps = small.metric("tgi_batch_inference_count_total", method="prefill") - before
        return answer.choices[0].token_ids, answer.usage.prompt_tokens_details.cached_tokens, steps

    small.ids()
    ids, cached, steps = run(small.put("first", 1000, seed=1))
    assert cached == 0 and steps > 1  # It counts in the step's budget.
    assert run(small.put("same-values", 1000, seed=1)) == (ids, 24, 1)
    assert run("first", cache_salt="other")[:2] == (ids, 0)
    other, cached, _ = run(small.put("other-values", 1000, seed=2))
    assert other != ids and cached == 0


def test_a_replaced_or_removed_file_is_noticed(small):
    first = small.ids(prefix_id=small.put("changing", 9, seed=1))
    assert (
        first != small.ids(prefix_id=small.put("changing", 9, seed=2)) == small.ids(prefix_id=small.put("b", 9, seed=2))
    )
    (small.folder / "changing/decoder.pt").unlink()
    assert prefix_fault(small, "changing") == 'prefix id "changing" not found'


def test_a_bad_prefix_gets_tgiss_exact_message(small):
    for id, rows in {"flat": torch.zeros(WIDTH), "rowless": torch.zeros(0, WIDTH), "wide": torch.zeros(2, 64)}.items():
        (small.folder / id).mkdir()
        torch.save(rows, small.folder / id / "decoder.pt")
    expected = {
        "../a": "Invalid prefix id ../a, must contain only alphanumeric, _ and - and /",
        "/elsewhere": "Invalid prefix id /elsewhere",
        "flat": "Invalid prefix embedding tensor",
        "rowless": "Invalid prefix embedding length of 0",
        small.put("too-long", 4097): "Invalid prefix embedding length of 4097",
        "wide": f"Prefix embedding tensor dim 64 does not match model ({WIDTH})",
        small.put("infinite", 2, scale=math.inf): "Prefix contains non-finite elements",
    }
    for id, message in expected.items():
        assert prefix_fault(small, id) == f"Unexpected <class 'Exception'>: {message}"


def test_it_counts_in_the_length(small):
    id, text = small.put("long", LONG), " a" * (8192 - LONG - 2)
    response = small.tgis.generate(text, prefix_id=id)
    assert (response.generated_token_count, response.stop_reason) == (2, pb.TOKEN_LIMIT)
    message = failure(INVALID, small.tgis.generate, text + " a a", prefix_id=id)
    assert message == f"input tokens ({8192 - LONG}) plus prefix length ({LONG}) must be < 8192"


def test_its_places_are_padding_in_input_tokens_and_it_needs_no_text(small):
    details = {"input_tokens": True, "token_logprobs": True}
    infos = small.tgis.generate("Once", prefix_id=small.put("short", 2), response=details).input_tokens
    assert [(i.text, math.isnan(i.logprob)) for i in infos] == [
        ("<|im_end|>", True),
        ("<|im_end|>", False),
        ("Once", False),
    ]
    assert (
        small.tgis.generate("", prefix_id="short").text
        == small.complete("", prefix_id="short", max_tokens=20).choices[0].text
    )
    assert small.chat(prefix_id="short").choices[0].token_ids != small.chat().choices[0].token_ids


def test_concurrent_misses_load_once(small):
    id, before = small.put("popular", LONG, seed=3), small.metric(LOADS)
    with ThreadPoolExecutor(16) as pool:
        assert len({tuple(ids) for ids in pool.map(lambda _: small.ids(prefix_id=id), range(16))}) == 1
    assert small.metric(LOADS) == before + 1


def test_the_least_recently_used_goes_first(small):
    for seed, id in enumerate("xyz"):
        small.put(id, LONG, seed)
    loads = []
    for id in "xyxzxy":
        before = small.metric(LOADS)
        small.ids(prefix_id=id, max_tokens=1)
        loads.append(small.metric(LOADS) - before)
        assert small.metric("forebay:memory_used_bytes", account="adapters") <= 2**20
    assert loads == [1, 1, 0, 1, 0, 1]


def test_pinned_entries_stay_and_others_wait_for_them(small):
    ids = [small.put(f"pinned-{seed}", LONG, seed + 10) for seed in range(3)]
    expected, endless = small.ids(prefix_id=ids[2]), {"prompt": "a", "max_tokens": 6000, "ignore_eos": True, "n": 16}
    with (
        ThreadPoolExecutor(1) as pool,
        small.send(prefix_id=ids[0], **endless) as first,
        small.send(prefix_id=ids[1], **endless),
    ):
        until(lambda: small.metric("num_requests_running") == 32)
        third = pool.submit(small.ids, prefix_id=ids[2])
        until(lambda: small.metric("num_requests_waiting") == 1)
        assert len(small.ids()) == 16 and not third.done()
        late = small.tgis.generate(prefix_id=ids[2], stopping={"time_limit_millis": 20})
        assert (late.stop_reason, late.generated_token_count) == (pb.TIME_LIMIT, 0)
        assert 2 * 4 * WIDTH * LONG < small.metric(PINNED) <= 2**20
        small.put(ids[2], LONG, seed=12)  # Replaced while it waits.
        first.close()
        assert third.result() == expected


def test_a_bad_prefix_fails_only_its_request(small):
    good, bad = small.put("good", 40), small.put("bad", 40, scale=math.inf)
    expected, failures = small.ids(prefix_id=good), small.metric("tgi_prompt_load_failure_total")
    with small.complete(prefix_id=good, stream=True) as stream:
        response = small.http.post("/v1/completions", json={"prompt": "a", "prefix_id": bad, "stream": True})
        assert "NaN" in refusal(response)["message"]
        assert "non-finite" in failure(INVALID, lambda: next(small.tgis.stream(prefix_id=bad)))
        assert "Invalid prefix id" in failure(INVALID, small.tgis.generate, prefix_id="../good")
        assert [chunk.choices[0].token_ids[0] for chunk in stream] == expected
    assert small.metric("tgi_prompt_load_failure_total") == failures + 3
    assert small.ids(prefix_id=small.put("bad", 40)) == expected


def test_clients_that_leave_at_any_moment_leave_nothing_behind(small):
    ids = [small.put(f"churn-{seed}", 500 + 300 * seed, seed) for seed in range(8)]
    expected = {id: small.ids(prefix_id=id, max_tokens=2) for id in ids}

    def visit(turn):
        id = ids[turn * 5 % 8]
        if turn % 3:
            small.tgis.generate(prefix_id=id, new=500, stopping={"time_limit_millis": 1 + turn % 20})
        else:
            assert small.ids(prefix_id=id, max_tokens=2) == expected[id]

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(visit, range(240)))
    small.wait_until_idle()
    assert small.metric(PINNED) == 0 and small.metric("forebay:memory_used_bytes", account="adapters") <= 2**20
