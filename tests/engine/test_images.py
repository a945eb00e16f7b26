"""Images in the engine: their keys, the requests for pixels, and the tower's turns between other streams' steps."""

import threading
from collections import defaultdict
from contextlib import suppress
from functools import partial
from itertools import pairwise
from queue import SimpleQueue

import pytest
from msgspec.structs import replace

from forebay.backends.protocol import SamplingParams
from forebay.engine.images.gate import MAX_PASSED_PER_CLIENT
from forebay.engine.messages import AddPromptEmbeds, BeamChoice, Beams, Cancel, Ids, Pixels, PromptEmbedsRef, Resize
from forebay.engine.prompt_images import PromptImages
from forebay.engine.sequence import Sequence
from forebay.engine.speculation.lookup import PromptLookup
from forebay.engine.speculation.speculator import Draft
from forebay.engine.step_time import MAX_STREAMING_TIME
from forebay.memory.kv_layout import MIN_WINDOW_CHUNK
from tests.engine.image_simulation import PixelServer, VisionBackend, as_seen, audit_views, pixels_of, span, with_images
from tests.engine.simulation import FakeBackend, expected, simulate, steps_until, text
from tests.support.engines import answer, complete, generate
from tests.support.server import PATIENCE

VIEW = 18
"""The tokens of a view. The tower's work for one is that of 170 tokens."""
DECODE_SECONDS = 0.01


def start(pages=1000, view_tokens=VIEW, bidirectional=False, blocks=1, **options):
    new_backend = partial(VisionBackend, view_tokens=view_tokens, bidirectional=bidirectional, blocks=blocks)
    engine, backend = simulate(pages, new_backend=new_backend, **options)
    engine.warm_up()
    return engine, backend, PixelServer(engine, backend)


def photo(id, name, *, views=3, before=20, after=1, max_tokens=3, views_per_image=100, **fields):
    """A request with text, then views with a token between each two, and then more text."""
    spans = [span(before + at * (VIEW + 1), VIEW, (name, at), at // views_per_image) for at in range(views)]
    return with_images(generate(id, text(spans[-1].end + after, 0), max_tokens, **fields), spans)


def run(engine, server, *requests):
    """Check the answers, and return how many tokens the first request found cached."""
    updates = complete(engine, requests, after_step=server.serve)
    assert [answer(updates[each.id], each) for each in requests] == [expected(as_seen(each)) for each in requests]
    return updates[requests[0].id][0].cached_tokens


@pytest.mark.parametrize("state_pages", [0, 2], ids=["attention", "hybrid"])
def test_two_images_share_only_the_text_before_them(state_pages):
    engine, backend, server = start(state_pages=state_pages)
    assert run(engine, server, photo(0, "cat", before=22, branch_points=(22,))) == 0
    assert run(engine, server, photo(1, "dog", before=22)) == 20
    assert engine.tower.take_runs() == len(backend.views) == 6
    assert [request.spans for request in server.asked] == [(0, 1, 2)] * 2


def test_the_text_before_prompt_embeddings_is_shared():
    engine, _ = simulate()
    cached = []
    for id in range(2):
        engine.apply(AddPromptEmbeds(id, 2, bytes(8)))
        embeddings = PromptEmbedsRef(id, 2, bytes([id]), places=Ids([13, 22]))
        cached.append(complete(engine, [generate(id, text(40, 0), 1, embeddings=embeddings)])[id][0].cached_tokens)
    assert cached == [0, 12]


@pytest.mark.parametrize(("bidirectional", "cached"), [(False, 72), (True, 57)], ids=["causal", "bidirectional"])
def test_a_follow_up_runs_no_tower_although_its_hit_ends_inside_the_last_view(bidirectional, cached):
    engine, backend, server = start(bidirectional=bidirectional)
    run(engine, server, photo(0, "cat", before=19, after=0, max_tokens=1))
    assert run(engine, server, photo(1, "cat", before=19, after=9)) == cached
    assert len(backend.views) == 3 and len(server.asked) == 1


def test_a_cached_prompt_needs_no_pixels_even_when_the_outputs_are_gone():
    engine, _, server = start()
    run(engine, server, photo(0, "cat", after=8))
    engine.tower.views.clear()
    assert run(engine, server, photo(1, "cat", after=20)) == 84 and len(server.asked) == 1


def test_outputs_are_shared_after_other_text_but_not_between_scopes_or_salts():
    engine, _, server = start()
    runs = []
    for id, fields in enumerate([{}, {"before": 3}, {"cache_scope": b"other"}, {"cache_salt": "other"}]):
        run(engine, server, photo(id, "cat", **fields))
        runs.append(engine.tower.take_runs())
    assert runs == [3, 0, 3, 3]
    engine.release_memory()
    assert engine.tower.views.used == 0


def test_choices_and_requests_with_the_same_image_run_the_tower_once():
    engine, backend, server = start()
    choices = [photo(id, "cat", group=0, params=SamplingParams(seed=id)) for id in range(6)]
    run(engine, server, *choices, *(photo(id, "cat", before=id, client=id % 2) for id in range(6, 30)))
    assert len(backend.views) == 3 and len(server.asked) == 1


def test_beams_run_the_tower_once_and_see_the_image():
    engine, backend, server = start()
    request = photo(0, "cat", max_tokens=6, beams=Beams(3, 1, (BeamChoice(0, 0),)))
    updates = complete(engine, [request], after_step=server.serve)
    plain = generate(0, as_seen(request).prompt, 6, beams=request.task.beams)
    assert answer(updates[0]) == answer(complete(simulate()[0], [plain])[0]) and len(backend.views) == 3


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_burst_of_photos_neither_pauses_a_stream_nor_keeps_text_waiting(overlaps):
    engine, backend, server = start(overlaps=overlaps)
    engine.apply(generate(0, text(8, 1), 10_000))
    for id in range(1, 201):
        engine.apply(photo(id, id))
    finished = 0
    while finished < 6:
        began_at = backend.clock.now
        updates = engine.step()
        server.serve()
        assert 0 in [update.id for update in updates]
        assert backend.clock.now - began_at <= 1.1 * MAX_STREAMING_TIME * DECODE_SECONDS
        finished += sum(bool(update.finish) for update in updates)
    assert len(server.asked) <= finished + MAX_PASSED_PER_CLIENT + 1
    assert engine._report([]).waiting >= 200 - len(server.asked)
    engine.apply(generate(201, text(8, 2), 1))
    assert steps_until(engine, 201, server.serve) <= 3


def test_photos_from_many_clients_leave_a_small_pool_to_a_stream():
    engine, _, server = start(pages=125)
    for id in range(1, 30):
        engine.apply(photo(id, id, client=id))
    engine.step()
    engine.apply(generate(0, text(8, 1), 150))
    assert steps_until(engine, 0, server.serve) <= 153 and not engine.scheduler.preemptions


def test_clients_take_turns_at_the_tower():
    engine, backend, server = start()
    for id in range(1, 50):
        engine.apply(photo(id, id, views=10))
    for _ in range(3):
        engine.step()
        server.serve()
    before = len(backend.views)
    engine.apply(photo(0, "other", client=1))
    steps_until(engine, 0, server.serve)
    assert len(backend.views) - before <= 2 * 3 + 3


def test_a_sequence_that_waits_for_pixels_holds_up_nobody():
    engine, _, server = start()
    server.silent = {0}
    engine.apply(photo(0, "slow"))
    engine.apply(photo(1, "quick"))
    steps_until(engine, 1, server.serve)
    assert list(engine.scheduler.running) == [0]


def test_another_sequence_asks_again_if_the_one_that_asked_is_cancelled():
    engine, backend, server = start()
    server.silent = {0}
    engine.apply(photo(0, "cat"))
    engine.step()
    server.serve()
    engine.apply(Cancel(0))
    run(engine, server, photo(1, "cat"))
    assert [request.sequence for request in server.asked] == [0, 1]
    audit_views(engine.tower, backend)


@pytest.mark.parametrize("state_pages", [0, 2], ids=["attention", "hybrid"])
def test_prompts_with_many_images_get_through_a_cache_that_holds_one_view(state_pages):
    engine, _, server = start(pages=150, state_pages=state_pages)
    engine.tower.views.capacity = server.view_bytes(VIEW)
    run(engine, server, *(photo(id, id // 2, views=12, views_per_image=3, client=id % 3) for id in range(6)))


def test_a_bidirectional_image_may_be_longer_than_a_windows_chunk():
    length = MIN_WINDOW_CHUNK + 96
    engine, _, server = start(100, length, bidirectional=True, page_tokens=32, step_tokens=2048, windows=(16,))
    run(engine, server, with_images(generate(0, text(1400, 0), 2), [span(255, length, "cat")]))


def large_photo(id, **fields):
    """Its image takes as long as 30 decode steps. It begins a page, so a preempted sequence resumes just there."""
    return with_images(generate(id, text(290, 0), 2, **fields), [span(12, 256, id)])


@pytest.mark.parametrize("blocks", [1, 34])
def test_a_stream_goes_on_between_a_bidirectional_images_blocks(blocks):
    engine, backend, server = start(view_tokens=256, bidirectional=True, blocks=blocks)
    engine.apply(generate(0, text(8, 1), 10_000))
    engine.step()
    times = [backend.clock.now]
    photos = [large_photo(id, client=id) for id in (1, 2, 3)]
    for request in photos:
        engine.apply(request)
    updates = defaultdict(list)
    while len(engine.scheduler._sequences) > 1:
        for update in engine.step():
            updates[update.id].append(update)
        server.serve()
        times.append(backend.clock.now)
    assert [answer(updates[each.id], each) for each in photos] == [expected(as_seen(each)) for each in photos]
    assert len(updates[0]) == len(times) - 1 and not backend.dropped
    longest = max(later - earlier for earlier, later in pairwise(times)) / DECODE_SECONDS
    assert longest > 25 if blocks == 1 else longest <= 1.1 * MAX_STREAMING_TIME


@pytest.mark.parametrize(
    "fields", [{"draft": (0, 1)}, {"beams": Beams(3, 1, (BeamChoice(1, 0),))}], ids=["draft", "beams"]
)
def test_a_suspended_image_may_end_a_prompt_that_has_a_draft_or_beams(fields):
    engine, backend, server = start(view_tokens=256, bidirectional=True, blocks=34)
    request = with_images(generate(1, text(266, 0), 6, **fields), [span(10, 256, "cat")])
    updates = complete(engine, [generate(0, text(8, 1), 200), request], after_step=server.serve)
    plain = generate(1, as_seen(request).prompt, 6, **fields)
    assert answer(updates[1]) == answer(complete(simulate()[0], [plain])[1]) and backend.resumed


@pytest.mark.parametrize("event", ["cancel", "preempt", "resize"])
def test_a_suspended_image_is_not_cached_and_outlasts_only_a_resize(event):
    engine, backend, server = start(view_tokens=256, bidirectional=True, blocks=34)
    engine.apply(generate(0, text(8, 1), 10_000))
    engine.apply(generate(9, text(400, 2), 10_000))
    for _ in range(20):
        engine.step()
    request = large_photo(1)
    engine.apply(request)
    while not backend.resumed:
        engine.step()
        server.serve()
    engine.apply(Cancel(9))  # That leaves free pages below the image's.
    if event == "cancel":
        engine.apply(Cancel(1))
        request = replace(request, id=2)
        engine.apply(request)
    elif event == "preempt":
        engine.scheduler._preempt(engine.scheduler.running[1])
    else:
        engine.apply(Resize(120, 120))
    updates = []
    while request.id in engine.scheduler._sequences:
        updates += [update for update in engine.step() if update.id == request.id]
        server.serve()
    assert answer(updates, request) == expected(as_seen(request))
    assert updates[0].cached_tokens <= 12 and backend.dropped == (event != "resize")


def test_a_soft_prompts_rows_come_before_an_images(monkeypatch):
    engine, backend, server = start()
    chunks = []
    monkeypatch.setattr(backend, "_resolved", lambda chunk: chunks.append(chunk) or chunk)
    run_once = partial(complete, engine, after_step=server.serve)
    run_once([photo(0, "cat", views=1)])
    engine.apply(AddPromptEmbeds(7, 2, b"softsoft"))
    chunks.clear()
    run_once([photo(1, "cat", views=1, embeddings=PromptEmbedsRef(7, 2, b"prefix"))])
    assert list(chunks[0].embedded_positions) == [0, 1, *range(20, 20 + VIEW)]
    assert chunks[0].embeddings[:8] == b"softsoft" and len(chunks[0].embeddings) == 8 + len(chunks[0].deepstack)


@pytest.mark.parametrize("bidirectional", [False, True], ids=["causal", "bidirectional"])
def test_a_draft_model_that_cannot_see_an_image_changes_no_answer(bidirectional):
    draft = FakeBackend(4, 512, time_scale=0.01)
    engine, _, server = start(bidirectional=bidirectional, draft=draft, lookup=False)
    requests = [photo(id, name, max_tokens=30) for id, name in enumerate(["cat", "dog", "cat"])]
    run(engine, server, *requests)
    assert draft.computed > len(requests[0].prompt)


def test_lookup_drafts_no_placeholder():
    def proposal(spans):
        request = with_images(generate(0, [2, 0, *[1] * VIEW, 2, 0], 9), spans)
        sequence = Sequence(request, 0, None, None, PromptImages(request, bidirectional=False))
        return PromptLookup().propose(Draft(0, sequence, []))

    assert proposal([]).source == 2 and proposal([span(2, VIEW, "cat")]) is None


def test_the_loop_reports_its_request_for_pixels_and_goes_on_when_they_come():
    engine, _, _ = start()
    request = photo(0, "cat")
    inbox = SimpleQueue()
    updates = defaultdict(list)
    runs = []

    def send(report):
        for asked in report.pixel_requests:
            inbox.put([Pixels(asked.id, [pixels_of(request.images[index]) for index in asked.spans])])
        runs.append(report.tower_runs)
        for update in report.updates:
            updates[update.id].append(update)
            if update.finish:
                raise ConnectionError

    def serve():
        with suppress(ConnectionError):
            engine.serve(inbox, send, PATIENCE)

    inbox.put([request])
    thread = threading.Thread(target=serve, daemon=True)
    thread.start()
    thread.join(PATIENCE)
    assert answer(updates[0], request) == expected(as_seen(request)) and sum(runs) == 3


def test_a_long_text_prompt_goes_before_its_own_clients_burst_of_photos():
    engine, backend, server = start()
    for id in range(1, 50):
        engine.apply(photo(id, id))
    engine.apply(generate(50, text(8, 1), 10_000))  # A stream keeps the steps short.
    engine.apply(generate(0, text(200, 1), 1))  # It has more tokens than a photo's prompt, but less work.
    steps_until(engine, 0, server.serve)
    assert len(backend.views) <= 3
