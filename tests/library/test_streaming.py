"""Each holds for plain, prompt-lookup and draft-model generation."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import pytest

from forebay import LLM, Closed, EngineFailure, Sampling, StreamStatus
from tests.support.embedded import (
    ENDLESS,
    SMALL,
    TEXT,
    Recorder,
    engine_of,
    greedy,
    kill_for_good,
    leaving_nothing,
    our_threads,
    wait_until_idle,
)
from tests.support.server import PATIENCE, until

STOP, CANCEL = StreamStatus.STOP, StreamStatus.CANCEL
REASONS = {STOP: "stopped", CANCEL: "cancelled", True: "stopped"}
LENGTH = 40
FEW_WORDS = {"logit_bias": {500: 20, 501: 20, 502: 20}, "ignore_eos": True}
"""With these the output repeats itself, and a lookup is often right."""
CASES = [([10 + seed], Sampling(max_tokens=LENGTH, seed=seed, temperature=seed / 4, **FEW_WORDS)) for seed in range(4)]


@pytest.fixture(scope="module")
def answers(deep):
    with LLM(deep, speculate="off", **SMALL) as llm:
        return llm.generate(*zip(*CASES, strict=True), progress=False)


@pytest.fixture(scope="module")
def shared(mode):
    with LLM(**mode) as llm:
        yield llm


def test_every_piece_comes_once_in_order_on_another_thread(llm, mode, answers):
    accepted = drafted = 0
    for case, answer in zip(CASES, answers, strict=True):
        texts, recorder = [], Recorder()
        output = llm.generate(*case, streamer=texts.append)
        assert output == llm.generate(*case, streamer=recorder) == answer
        assert ("".join(texts), recorder.ids, recorder.ends) == (answer.text, answer.token_ids, 1)
        assert len(recorder.threads) == 1 and threading.current_thread() not in recorder.threads
        accepted += output.accepted_tokens
        drafted += output.draft_metrics.num_generated_tokens
        assert output.draft_metrics.generate_duration.mean < output.perf_metrics.generate_duration.mean
    assert (accepted > 0) == ("draft_model" in mode or "speculate" not in mode)
    assert drafted >= accepted if "draft_model" in mode else not drafted


def test_generation_ends_while_the_streamer_is_stuck_on_its_first_piece(llm, answers):
    recorder = Recorder(each=lambda: wait_until_idle(llm))
    assert llm.generate(*CASES[1], streamer=recorder).token_ids == recorder.ids == answers[1].token_ids


def test_there_is_no_thread_without_a_streamer(llm):
    assert not any(our_threads() for _ in llm.stream(*CASES[0]))


@pytest.mark.parametrize("verdict", REASONS)
@pytest.mark.parametrize("at", [1, 17, LENGTH])
@pytest.mark.parametrize("late", [False, True])
def test_the_result_is_what_the_streamer_was_given(llm, answers, verdict, at, late):
    recorder = Recorder(at, verdict, each=lambda: late and wait_until_idle(llm))
    output = llm.generate(*CASES[0], streamer=recorder)
    assert output.token_ids == recorder.ids == answers[0].token_ids[:at]
    assert (output.finish_reason, output.text, recorder.ends) == (REASONS[verdict], llm.detokenize(recorder.ids), 1)


def test_the_engine_lets_go_within_two_steps(llm):
    """The engine is held still meanwhile, so that steps are counted and not the threads' delays."""
    client = llm._host.service.engine
    engine = engine_of(llm)
    steps = []

    class Streamer:
        def write(self, _):
            engine.suspend()
            time.sleep(0.1)
            self.sent = client._commands_sent
            client.on_report.append(lambda report: report.step and steps.append(report))
            return STOP

        def end(self):
            until(lambda: client._commands_sent > self.sent and not client._engine._unsent)
            engine.resume()

    def taken():
        steps.clear()
        llm.generate(TEXT, ENDLESS, streamer=Streamer())
        wait_until_idle(llm)
        client.on_report.pop()
        return len(steps)

    assert any(taken() <= 2 for _ in range(4))  # On resuming, the thread that reads commands may lack a core.


def test_a_streamers_exception_reaches_the_caller_and_frees_the_requests(llm):
    failing, other = Recorder(3, ZeroDivisionError("mine")), Recorder()
    with pytest.raises(ZeroDivisionError, match="mine"):
        llm.generate([TEXT, TEXT], ENDLESS, streamer=[failing, other])
    assert (len(failing.ids), failing.ends, other.ends) == (3, 1, 1)


def test_one_streamer_gets_a_list_in_order(llm, answers):
    recorder = Recorder(LENGTH + 5, STOP)
    outputs = llm.generate(*zip(*CASES, strict=True), streamer=recorder)
    assert [output.token_ids for output in outputs] == [answers[0].token_ids, answers[1].token_ids[:5], [], []]
    assert [output.finish_reason for output in outputs] == ["length", "stopped", "stopped", "stopped"]
    assert (recorder.ids, recorder.ends) == (outputs[0].token_ids + outputs[1].token_ids, 1)


def test_each_input_can_have_a_streamer_that_waits_for_no_other(llm, answers):
    quick = Recorder(7, CANCEL)
    stuck = Recorder(each=lambda: until(lambda: quick.ends))
    outputs = llm.generate(*zip(*CASES[:2], strict=True), streamer=[stuck, quick])
    assert [o.token_ids for o in outputs] == [stuck.ids, quick.ids] == [answers[0].token_ids, answers[1].token_ids[:7]]


def test_a_stopped_turn_stays_in_the_history_and_a_cancelled_one_does_not(llm):
    chat = llm.start_chat("Be brief.")
    first = chat.send("One", greedy(9), streamer=Recorder(4, STOP))
    chat.send("Two", greedy(9), streamer=Recorder(4, CANCEL))
    with pytest.raises(KeyError):
        chat.send("Three", greedy(9), streamer=Recorder(4, KeyError()))
    last = chat.send("Four", greedy(9))
    assert [message["content"] for message in chat.history] == ["Be brief.", "One", first.text, "Four", last.text]
    assert last == llm.chat(chat.history[:-1], greedy(9))


def test_an_engine_failure_wakes_the_streamers(mode, own_tiny):
    with leaving_nothing(), LLM(**mode | {"model": own_tiny}, max_num_seqs=1, max_queued=1) as llm:
        kill = partial(kill_for_good, engine_of(llm), own_tiny)
        recorders = [Recorder(each=lambda: len(recorders[0].ids) == 3 and kill()), Recorder(), Recorder()]
        with pytest.raises(EngineFailure, match="have changed"):
            llm.generate([TEXT] * 3, ENDLESS, streamer=recorders)
        assert [(bool(r.ids), r.ends) for r in recorders] == [(True, 1), (False, 1), (False, 1)]
        with pytest.raises(EngineFailure):
            llm.generate(TEXT)


def meddle(llm, answers, rng):
    """One random use, checked against the right answer however it ends."""
    picks = rng.choices(range(len(CASES)), k=rng.randint(1, 3))
    right = [answers[pick].token_ids for pick in picks]
    if rng.random() < 0.5:
        handle, got = llm.add_request(*CASES[picks[0]]), []
        for _ in range(rng.randrange(LENGTH // 2)):
            got += [piece.token_id for piece in handle.read()]
        if (end := rng.choice([handle.stop, handle.cancel, lambda: None, None])) is not None:
            end()
            got += [piece.token_id for piece in handle]
            assert handle.read_all().token_ids == got
            assert got == right[0] or handle.read_all().finish_reason != "length"
        assert got == right[0][: len(got)]
        return
    nap = rng.choice([0, 0, 0.002])
    ends = [(rng.randint(1, 2 * LENGTH), rng.choice([STOP, CANCEL, STOP, CANCEL, KeyError()])) for _ in picks]
    recorders = [Recorder(*end, each=lambda: time.sleep(nap)) for end in ends]
    try:
        with suppress(KeyError):
            outputs = llm.generate(*zip(*(CASES[pick] for pick in picks), strict=True), streamer=recorders)
            expected = [ids[:at] for ids, (at, _) in zip(right, ends, strict=True)]
            assert [o.token_ids for o in outputs] == [r.ids for r in recorders] == expected
    finally:
        for recorder, ids in zip(recorders, right, strict=True):
            assert recorder.ids == ids[: len(recorder.ids)]
            assert recorder.ends == 1 or (llm._host.closed and not recorder.ids and not recorder.ends)


def test_random_stops_cancels_and_drops(llm, answers):
    def client(seed):
        rng = random.Random(seed)
        for _ in range(6):
            meddle(llm, answers, rng)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(client, range(6), timeout=PATIENCE))


def test_closing_at_a_random_moment(mode, answers, request):
    seed = ["plain", "lookup", "draft"].index(request.node.callspec.params["mode"])

    def client(seed):
        rng = random.Random(seed)
        with pytest.raises(Closed):
            while True:
                meddle(llm, answers, rng)

    with leaving_nothing(), ThreadPoolExecutor(4) as pool:
        with LLM(**mode, max_num_seqs=4) as llm:
            clients = pool.map(client, range(10 * seed, 10 * seed + 4), timeout=PATIENCE)
            time.sleep(random.Random(seed).random() ** 2)
        list(clients)
