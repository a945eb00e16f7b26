"""SmolVLM through a real server, on real photos. A ceiling on tokens keeps the views few. The benchmark has none."""

import pytest

from benchmarks.images import LANDSCAPE, MODEL, PHOTOS, TOWER_RUNS, Transformers, photo, question_about
from tests.support.server import serving


@pytest.fixture(scope="module")
def server():
    with serving(MODEL, "--image-max-tokens=192", "--memory=2GiB") as server:
        yield server


@pytest.fixture(scope="module")
def oracle():
    return Transformers("float32")


@pytest.mark.parametrize(
    ("cut", "views", "settings"),
    [(PHOTOS["portrait"], 3, {"size": {"longest_edge": 1024}}), (LANDSCAPE, 1, {"do_image_splitting": False})],
)
def test_a_photo_gets_transformers_answer_and_a_follow_up_finds_it_cached(server, oracle, cut, views, settings):
    jpeg = photo(*cut)
    messages = question_about(jpeg)
    runs = server.metric(TOWER_RUNS)
    reply = server.chat(messages, max_tokens=8)
    [choice] = reply.choices
    assert (reply.prompt_token_ids, choice.token_ids) == oracle.answer(jpeg, 8, **settings)

    later = [{"role": "assistant", "content": choice.message.content}, {"role": "user", "content": "Why?"}]
    usage = server.chat(messages + later, max_tokens=1).usage
    assert usage.prompt_tokens_details.cached_tokens > reply.usage.prompt_tokens - 32
    assert server.metric(TOWER_RUNS) == runs + views
