"""Beam search and a checkpoint's generation config over HTTP. tests/backends/test_beams.py has the numbers."""

import asyncio
import json
import time
from collections import Counter

import pytest

from forebay.config.options import Options
from forebay.engine.beams.search import BeamSearch
from forebay.models.config import GenerationConfig, generation_config
from forebay.serving.config_rules import usable_config
from forebay.serving.limits import ModelLimits
from forebay.serving.output import SequenceOutput
from forebay.serving.request import ModelRequest
from forebay.serving.sampling import Sampling
from forebay.serving.startup import open_service
from forebay.serving.supervision.replay import REPLAY_LOG, ReplayLog
from tests.support.fake_model import CONFIG, save_fake
from tests.support.in_process import OPTIONS, EngineThread, InProcessServer
from tests.support.server import CONTEXT, EOS, HELLO, events, refusal
from tests.support.tgis import connect

SEARCH = {"prompt": "Once upon a time", "use_beam_search": True, "n": 3, "max_tokens": 12, "return_token_ids": True}
FIRST = 900
SUMMARIZER = {
    "num_beams": 3,
    "length_penalty": 2.0,
    "no_repeat_ngram_size": 2,
    "min_length": 6,
    "max_length": 11,
    "forced_bos_token_id": FIRST,
    "forced_eos_token_id": EOS,
}


def choices(server, **fields):
    return server.post("/v1/completions", **SEARCH | fields)["choices"]


def test_the_choices_are_the_best_beams_with_their_scores(server):
    found = choices(server, logprobs=2, length_penalty=2)
    scores = [choice["beam_score"] for choice in found]
    assert scores == sorted(scores, reverse=True) and len({choice["text"] for choice in found}) == 3
    for choice in found:
        assert choice["beam_score"] == pytest.approx(sum(choice["logprobs"]["token_logprobs"]) / 12**2)
        assert choice["text"] == server.decode(choice["token_ids"]) and choice["finish_reason"] == "length"
    server.wait_until_idle()


def test_each_spelling_of_the_width_gives_the_same_search(server):
    best = choices(server, length_penalty=2)[0]
    for fields in ({"best_of": 3}, {"beam_width": 3}, {"use_beam_search": None, "num_beams": 3, "do_sample": False}):
        assert choices(server, n=1, length_penalty=2, **fields) == [best]
    assert choices(server, n=1)[0]["token_ids"] == server.ids(max_tokens=12)


def test_prompts_chats_and_streams(server):
    fields = {"echo": True, "logprobs": 1}
    both = choices(server, prompt=["Once upon a time", "Far away"], **fields)
    assert both[:3] == choices(server, **fields)
    assert [each | {"index": 0} for each in both[3:]] == [
        each | {"index": 0} for each in choices(server, prompt="Far away", **fields)
    ]
    whole = server.chat(use_beam_search=True, n=2).choices
    chunks = [chunk.choices[0] for chunk in server.chat(use_beam_search=True, n=2, stream=True)]
    for choice in whole:
        own = [chunk for chunk in chunks if chunk.index == choice.index]
        assert "".join(chunk.delta.content for chunk in own) == choice.message.content
        assert own[-1].beam_score == choice.beam_score


@pytest.mark.parametrize(("script", "stop"), [(" 5, 6, 7, 8", ", 7"), (" 5, 6<|im_start|>", "<|im_start|>")])
def test_a_stop_string_finishes_a_beam_inside_the_search(server, script, stop):
    with server.replying(script):
        [choice] = choices(server, n=1, best_of=2, stop=stop, logprobs=0, length_penalty=1)
    assert (choice["text"], choice["finish_reason"], choice["stop_reason"]) == (" 5, 6", "stop", stop)
    logprobs = choice["logprobs"]["token_logprobs"]
    assert choice["beam_score"] == pytest.approx(sum(logprobs) / len(logprobs))


def test_groups_differ_from_their_first_token(server):
    found = choices(server, num_beam_groups=3, diversity_penalty=100)
    assert len({choice["token_ids"][0] for choice in found}) == 3
    assert found[0]["token_ids"] == server.ids(max_tokens=12)


def test_a_searchs_last_tokens_are_detokenized_over_many_turns_of_the_loop(server, monkeypatch):
    fields = {"num_beam_groups": 3, "diversity_penalty": 100, "max_tokens": 45, "ignore_eos": True}
    fields |= {"echo": True, "logprobs": 1}
    monkeypatch.setattr("forebay.serving.pacing.PART_TOKENS", 45)
    whole = choices(server, **fields)
    advance = SequenceOutput.advance
    in_this_turn = []
    totals = []

    def counting(output, update, allowance):
        asyncio.get_running_loop().call_soon(in_this_turn.clear)
        in_this_turn.extend(update.tokens)
        totals.append(len(in_this_turn))
        return advance(output, update, allowance)

    monkeypatch.setattr(SequenceOutput, "advance", counting)
    monkeypatch.setattr("forebay.serving.pacing.PART_TOKENS", 4)
    monkeypatch.setattr("forebay.serving.pacing.PARTS_PER_TURN", 2)
    assert choices(server, **fields) == whole and max(totals) == 8


def test_no_repeat_ngram_size_acts_when_sampling(server):
    ids = server.ids([500, 500], logit_bias={500: 100, 600: 50}, no_repeat_ngram_size=2, max_tokens=4)
    assert ids[:2] == [600, 500] and not {500, 600} & {ids[2]}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"temperature": 0.7}, "temperature"),
        ({"top_p": 0.9}, "top_p"),
        ({"do_sample": True}, "do_sample"),
        ({"guided_regex": "a+"}, "guided_regex"),
        ({"n": 65}, "beam_width"),
        ({"best_of": 2}, "n"),
        ({"best_of": 4, "num_beams": 5}, "best_of"),
        ({"use_beam_search": False, "num_beams": 3}, "use_beam_search"),
        ({"stop_token_ids": list(range(80))}, "stop_token_ids"),
        ({"num_beam_groups": 2, "diversity_penalty": 1}, "num_beam_groups"),
        ({"num_beam_groups": 3}, "diversity_penalty"),
        ({"diversity_penalty": 1}, "diversity_penalty"),
        ({"early_stopping": "sometimes"}, "early_stopping"),
        ({"use_beam_search": None, "length_penalty": 2}, "length_penalty"),
        ({"use_beam_search": None, "num_beam_groups": 3}, "num_beam_groups"),
    ],
)
def test_what_cannot_act_is_refused_by_name(server, fields, param):
    assert refusal(server.http.post("/v1/completions", json=SEARCH | fields))["param"] == param


def test_a_client_that_leaves_ends_its_search(server):
    body = SEARCH | {"max_tokens": CONTEXT // 2, "ignore_eos": True, "stream": True}
    with server.http.stream("POST", "/v1/completions", json=body) as response:
        next(response.iter_lines())
    server.wait_until_idle()


@pytest.fixture(scope="module")
def summarizer(tmp_path_factory):
    """Its checkpoint asks for beams in config.json, as old ones do. Its KV pool is small, and it has two places."""
    folder = save_fake(tmp_path_factory.mktemp("summarizer"))
    (folder / "config.json").write_text(json.dumps(CONFIG | SUMMARIZER | {"num_hidden_layers": 64}))
    with InProcessServer(folder, max_num_seqs=2) as server:
        yield server


def test_the_generation_config_applies_to_a_request_with_no_settings(summarizer):
    plain = {"prompt": [500], "return_token_ids": True}
    [choice] = summarizer.post("/v1/completions", **plain)["choices"]
    ids = choice["token_ids"]
    assert (len(ids), ids[0], ids[-1], choice["finish_reason"]) == (10, FIRST, EOS, "length")
    assert [choice] == summarizer.post("/v1/completions", **plain, num_beams=3, length_penalty=2)["choices"]
    chunks = events(summarizer.http.post("/v1/completions", json=plain | {"stream": True}).iter_lines())
    assert [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]] == ids
    assert summarizer.ids([500], logit_bias={EOS: 100}).index(EOS) == 5
    assert summarizer.ids([500], logit_bias={EOS: 100}, min_tokens=1) == [FIRST, EOS]


@pytest.mark.parametrize(
    "fields", [{"temperature": 1}, {"top_p": 0.5}, {"n": 4}, {"num_beams": 1}, {"use_beam_search": False}]
)
def test_a_request_that_rules_out_the_checkpoints_beams_is_sampled(summarizer, fields):
    body = {"prompt": [500], "return_token_ids": True, "logit_bias": {600: 100}} | fields
    for choice in summarizer.post("/v1/completions", **body)["choices"]:
        ids = choice["token_ids"]
        assert "beam_score" not in choice and (ids[:3], ids[-1]) == ([FIRST, 600, 600], EOS) and ids[3] != 600


def test_a_constraint_sets_the_generation_configs_rules_aside(summarizer):
    [choice] = summarizer.complete([500], guided_regex="(ab){3}").choices
    assert (choice.text, choice.finish_reason) == ("ababab", "stop")


def test_tgis_takes_nothing_from_the_generation_config(server, monkeypatch):
    with connect(server) as tgis:
        before = tgis.generate("a", new=12).text
        monkeypatch.setattr(ModelLimits, "defaults", property(lambda _: GenerationConfig(**SUMMARIZER)), raising=False)
        assert tgis.generate("a", new=12).text == before
    assert server.ids("a")[0] == FIRST


def test_a_width_that_cannot_fit_is_refused_unless_the_length_is_open(summarizer):
    body = {"messages": HELLO, "num_beams": 64}
    error = refusal(summarizer.http.post("/v1/chat/completions", json=body | {"max_tokens": CONTEXT // 2}))
    assert error["param"] == "beam_width" and "set max_tokens to" in error["message"]
    with summarizer.replying("Yes"):
        open_ended = body | {"stop": "Yes", "max_tokens": -1, "length_penalty": 0}
        limited = summarizer.post("/v1/chat/completions", **open_ended | {"logit_bias": {EOS: 20}})
    assert limited["choices"][0]["message"]["content"] == ""


def test_a_search_survives_its_engine(summarizer, monkeypatch):
    body = SEARCH | {"max_tokens": 40, "logprobs": 1, "echo": True}
    whole = summarizer.post("/v1/completions", **body)["choices"]
    first_engine = summarizer.engine
    step = BeamSearch.step

    def dying(search, records):
        if search.length == 30 and summarizer.engine is first_engine:
            first_engine.kill()
        return step(search, records)

    monkeypatch.setattr(BeamSearch, "step", dying)
    assert summarizer.post("/v1/completions", **body)["choices"] == whole
    assert summarizer.engine is not first_engine
    summarizer.wait_until_idle()


def test_a_search_obeys_its_deadline_and_goes_on_in_another_replica(fake):
    groups = {"n": 2, "beam_width": 2, "num_beam_groups": 2, "diversity_penalty": 100, "ignore_eos": True}

    async def read(service, log, limit=None):
        REPLAY_LOG.set(log)
        events = []
        with await service.submit(ModelRequest(inputs=[[500]], task=Sampling(max_tokens=6, **groups))) as generation:
            async for event in generation:
                events.append((event.output.index, event.token, event.finish and event.output.beam_score))
                if len(events) == limit:
                    break
        return events

    async def main():
        async with open_service(str(fake), Options(**OPTIONS), lambda: EngineThread([])) as service:
            whole = await read(service, ReplayLog("nonce", 0))
            for limit in (3, len(whole) - 1):
                log = ReplayLog("nonce", 0)
                await read(service, log, limit)
                assert Counter(await read(service, ReplayLog("nonce", 0, [log.take()]))) == Counter(whole)
            endless = ModelRequest(inputs=[[500]], task=Sampling(**groups), deadline=time.monotonic())
            with await service.submit(endless) as generation:
                await generation.finished()
            assert [(output.finish, len(output.tokens)) for output in generation.outputs] == [("time", 0)] * 2

    asyncio.run(main())


def test_a_configs_words_and_biases_give_way_to_the_requests(server, monkeypatch, caplog):
    biases = [([500], 90.0), ([600], 60.0), ([700], 30.0), ([1, 2], 5.0), ([10**9], 1.0)]
    config = GenerationConfig(sequence_bias=biases, bad_words_ids=[[500], [], [10**9]], guidance_scale=2.0)
    usable = usable_config(config, 1000, [EOS])
    assert "sequence_bias for runs" in caplog.text and "guidance_scale" in caplog.text
    monkeypatch.setattr(ModelLimits, "defaults", property(lambda _: usable), raising=False)
    assert server.ids(max_tokens=2) == [600, 600]
    assert server.ids(max_tokens=2, logit_bias={600: 0}) == [700, 700]


def test_config_json_counts_only_without_a_generation_config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"num_beams": 4, "max_length": 20}))
    assert (generation_config(tmp_path).num_beams, generation_config(tmp_path).max_length) == (4, None)
    (tmp_path / "generation_config.json").write_text("{}")
    assert generation_config(tmp_path).num_beams is None


def test_a_generation_configs_ids_outside_the_vocabulary_never_reach_the_engine():
    def usable(**settings):
        return usable_config(GenerationConfig(**settings), 1000, [EOS])

    suppressing = usable(suppress_tokens=[0, -1, 999, 1000], begin_suppress_tokens=[1000, 5])
    assert (suppressing.suppress_tokens, suppressing.begin_suppress_tokens) == ([0, 999], [5])
    known = usable(forced_bos_token_id=0, forced_eos_token_id=[1000, 7])
    assert (known.forced_bos_token_id, known.forced_eos_token_id) == (0, 7)
    unknown = usable(forced_bos_token_id=1000, forced_eos_token_id=-1)
    assert (unknown.forced_bos_token_id, unknown.forced_eos_token_id) == (None, None)
