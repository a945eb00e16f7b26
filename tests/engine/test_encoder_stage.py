"""An encoder-decoder's encoder as a stage: it runs in pieces beside other streams, and once for each input."""

from unittest.mock import Mock

import pytest

from forebay.backends.protocol import SamplingParams
from forebay.engine.cache.policies import guaranteed_no_evict, max_utilization
from forebay.engine.messages import AddPromptEmbeds, Cancel, EncoderInput, Ids, PromptEmbedsRef, Resize
from forebay.engine.resources import PromptEmbedsBuffer
from forebay.engine.step_time import MAX_STREAMING_TIME
from tests.engine.simulation import expected, simulate, steps_until, text
from tests.support.engines import answer, complete, generate

PASSES = 6
PAGE = 4
DECODE_SECONDS = 0.01


def request(id, source, max_tokens, **fields):
    return generate(id, [0], max_tokens, encoder=EncoderInput(Ids(source)), **fields)


def encoder_decoder(pages=1000, **options):
    engine, backend = simulate(pages, PAGE, encoder_passes=PASSES, **options)
    engine.warm_up()
    backend.tiles.clear()
    return engine, backend


def assert_right(requests, updates):
    assert [answer(updates[each.id], each) for each in requests] == list(map(expected, requests))


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_long_input_never_holds_up_a_stream(overlaps):
    engine, backend = encoder_decoder(overlaps=overlaps)
    engine.apply(request(0, text(8, 0), 1000))
    for _ in range(20):
        engine.step()
    engine.apply(request(1, text(600, 1), 1))
    steps = 0
    while 1 in engine.scheduler.running or not steps:
        began_at = backend.clock.now
        assert 0 in [update.id for update in engine.step()]
        assert backend.clock.now - began_at <= 1.1 * MAX_STREAMING_TIME * DECODE_SECONDS
        steps += 1
    assert steps > 20 and sum(backend.tiles) == (2 + 150) * PASSES


def test_a_short_input_passes_a_long_one_and_gets_its_first_token_in_one_step():
    engine, _ = encoder_decoder()
    engine.apply(request(0, text(2000, 0), 1))
    engine.step()
    engine.apply(request(1, text(10, 1), 1))
    assert steps_until(engine, 1) == 1 and 0 in engine.scheduler.running


def test_a_long_input_is_not_starved_by_short_ones():
    engine, _ = encoder_decoder()
    engine.apply(request(0, text(400, 0), 1))
    ids = iter(range(1, 10_000))
    steps_until(engine, 0, lambda: engine.apply(request(id := next(ids), text(30, id), 1)), limit=200)


@pytest.mark.parametrize("policy", [max_utilization, guaranteed_no_evict], ids=["evicting", "guaranteed"])
def test_choices_share_the_encoders_work_and_its_pages(policy):
    engine, backend = encoder_decoder(pages=100 + 8 * 3, policy=policy)
    choices = [request(id, text(400, 0), 4, group=0, params=SamplingParams(seed=id)) for id in range(8)]
    running = []
    assert_right(choices, complete(engine, choices, after_step=lambda: running.append(len(engine.scheduler.running))))
    assert sum(backend.tiles) == 100 * PASSES and max(running) == 8


def test_a_choice_finishes_the_encoding_that_a_cancelled_one_began():
    engine, backend = encoder_decoder()
    first, second = (request(id, text(1000, 0), 4, group=0) for id in range(2))
    engine.apply(first)
    engine.apply(second)
    engine.step()
    engine.apply(Cancel(0))
    assert_right([second], complete(engine, []))
    assert backend.tiles[0] < sum(backend.tiles) == 250 * PASSES


def test_only_the_same_whole_input_comes_from_the_cache():
    engine, backend = encoder_decoder()
    source = text(40, 0)

    def cached_and_tiles(source, **fields):
        backend.tiles.clear()
        each = request(0, source, 12, **fields)
        updates = complete(engine, [each])
        assert_right([each], updates)
        return updates[0][0].cached_tokens, sum(backend.tiles)

    assert cached_and_tiles(source) == (0, 10 * PASSES)
    assert cached_and_tiles(source) == (40, 0)
    assert cached_and_tiles(source[:36]) == (0, 9 * PASSES)
    assert cached_and_tiles(source, cache_salt="other") == (0, 10 * PASSES)
    assert cached_and_tiles(source, cache_scope=b"other") == (0, 10 * PASSES)
    engine.apply(Resize(9, 9))  # One of the latest input's pages is evicted.
    engine.apply(Resize(100, 100))
    assert cached_and_tiles(source, cache_scope=b"other") == (0, 10 * PASSES)


def test_a_sequence_resumes_in_a_new_engine():
    whole = expected(request(0, text(50, 0), 20))["tokens"]
    engine, _ = encoder_decoder()
    updates = complete(engine, [request(0, text(50, 0), 20, output=Ids(whole[:11]))])
    assert answer(updates[0])["tokens"] == whole[11:]


def test_each_row_of_a_prefix_reaches_its_own_stack_once(monkeypatch):
    engine, backend = encoder_decoder()
    engine.apply(request(0, text(8, 0), 1000))  # A stream keeps the steps short, so the first pass is cut.
    engine.step()
    rows = bytes(range(250))
    engine.apply(AddPromptEmbeds(7, len(rows), rows))
    encoder = EncoderInput(Ids(text(600, 1)), PromptEmbedsRef(7, 244, b"prefix"))
    engine.apply(generate(1, [0] * 7, 1, embeddings=PromptEmbedsRef(7, 6, b"prefix", first_row=244), encoder=encoder))
    spies = {name: Mock(wraps=getattr(backend, name)) for name in ("encode", "submit")}
    for name, spy in spies.items():
        monkeypatch.setattr(backend, name, spy)
    steps_until(engine, 1)
    for name, own, min_chunks in (("encode", rows[:244], 2), ("submit", rows[244:], 1)):
        chunks = [chunk for call in spies[name].call_args_list for chunk in call.args[0] if chunk.embeddings]
        assert len(chunks) >= min_chunks and b"".join(chunk.embeddings for chunk in chunks) == own
        assert [position for chunk in chunks for position in chunk.embedded_positions] == list(range(len(own)))


def test_embeddings_are_read_across_parts_of_any_size():
    buffer = PromptEmbedsBuffer()
    for rows in (b"aabbcc", b"dd", b"eeff"):
        buffer.add(AddPromptEmbeds(0, len(rows) // 2, rows))
    for start in range(6):
        for end in range(start + 1, 7):
            assert buffer.read(start, end) == b"aabbccddeeff"[2 * start : 2 * end]
