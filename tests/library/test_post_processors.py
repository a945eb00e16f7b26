import threading

import numpy as np
import pytest
import torch

from forebay import Executor, FinishReason, Request, Sampling, StartupError
from tests.support.embedded import SMALL, engine_of, greedy, host_of, our_threads, wait_until_idle
from tests.support.server import PATIENCE, VOCAB, until

INPUT = list(range(300, 330))
SEEDED = Sampling(max_tokens=6, seed=1, logprobs=2, repetition_penalty=1.3, frequency_penalty=0.5, top_k=40)
CALLBACKS = {}
"""The function that post-processes the requests of each client id."""


def by_client(request_id, logits, ids, stream, client_id):
    return CALLBACKS[client_id](request_id, logits, ids)


def batched(request_ids, logits, ids, stream, client_ids):
    CALLBACKS["batches"].append(len(request_ids))
    for row, client_id in zip(logits, client_ids, strict=True):
        row[..., client_id] = np.inf


@pytest.fixture(scope="module")
def shared(tiny):
    callbacks = {"logits_post_processor_map": {"own": by_client}, "logits_post_processor_batched": batched}
    with Executor(tiny, max_num_seqs=2, exclude_input_in_output=True, **callbacks, **SMALL) as executor:
        yield executor


@pytest.fixture
def executor(shared):
    yield shared
    wait_until_idle(shared)
    until(lambda: not our_threads())


def start(executor, callback, sampling=SEEDED, **fields):
    CALLBACKS[id(callback)] = callback
    name = callback and "own"
    return executor.enqueue_request(
        Request(INPUT, sampling, logits_post_processor_name=name, client_id=id(callback), **fields)
    )


def finish(executor, request_id):
    got = []
    while not (got and got[-1].is_final):
        ready = executor.await_responses(request_id, PATIENCE)
        assert ready
        got += ready
    return got


def results(executor, request_id):
    return sorted((each.result for each in finish(executor, request_id)), key=lambda result: result.sequence_index)


class Gate:
    """A post-processor that changes nothing, and blocks in its third call until it is opened."""

    def __init__(self):
        self.lengths = []
        self.reached = threading.Event()
        self.opened = threading.Event()

    def __call__(self, request_id, logits, ids):
        self.lengths.append(len(ids[0]) - len(INPUT))
        if len(self.lengths) == 3:
            self.reached.set()
            self.opened.wait(PATIENCE)


@pytest.mark.parametrize("sampling", [SEEDED, Sampling(max_tokens=6, seed=2, n=3, regex="[a-z ]+", logprobs=0)])
def test_unchanged_logits_give_the_same_bits(executor, sampling):
    def summary(callback):
        each = results(executor, start(executor, callback, sampling, draft_tokens=[5, 6]))
        return [(result.output_ids, result.logprobs, result.finish_reason) for result in each]

    assert summary(lambda *_: None) == summary(None)


def test_it_sees_and_changes_logits_as_in_transformers(executor, saved):
    def only_multiples(ids, logits):
        logits[..., np.arange(VOCAB) % (len(ids[0]) - 25) > 0] = -np.inf
        return logits

    seen = []

    def callback(request_id, logits, ids):
        seen.append((request_id, logits.copy(), ids))
        return only_multiples(ids, logits.copy())

    made = saved[1].generate(
        torch.tensor([INPUT]), max_new_tokens=5, logits_processor=[only_multiples], do_sample=False, eos_token_id=None
    )
    request_id = start(executor, callback, greedy(5, logprobs=0))
    [result] = results(executor, request_id)
    assert INPUT + result.output_ids == made[0].tolist()
    assert [(id, ids) for id, _, ids in seen] == [(request_id, made[:, :length].tolist()) for length in range(30, 35)]
    expected = saved[1](made[:, :-1]).logits[:, 29:].detach().numpy()
    assert np.abs(np.concatenate([logits for _, logits, _ in seen], 1) - expected).max() < 0.05 * expected.std()
    changed = torch.tensor(only_multiples([INPUT], seen[0][1])).log_softmax(-1)
    assert result.logprobs[0].logprob == pytest.approx(changed.max().item(), abs=1e-4)


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_constraint_holds_even_if_all_that_it_allows_is_forbidden(executor, temperature):
    def only_the_first_token(request_id, logits, ids):
        logits[..., 1:] = -np.inf

    sampling = Sampling(choice=["aaa"], temperature=temperature, repetition_penalty=100)
    [result] = results(executor, start(executor, only_the_first_token, sampling))
    assert result.text == "aaa"


def test_the_batched_one_gets_requests_together(executor):
    CALLBACKS["batches"] = []
    name = Request.BATCHED_POST_PROCESSOR_NAME
    requests = [Request([id], SEEDED, logits_post_processor_name=name, client_id=id) for id in (500, 600)]
    answers = [results(executor, id)[0].output_ids for id in executor.enqueue_requests(requests)]
    assert answers == [[500] * 6, [600] * 6]
    assert sum(CALLBACKS["batches"]) == 12 and max(CALLBACKS["batches"]) == 2


@pytest.mark.parametrize(
    ("callback", "cause"),
    [
        (lambda *_: 1 / 0, "raised ZeroDivisionError"),
        (lambda _, logits, ids: logits.fill(np.nan), "gave NaN"),
        (lambda _, logits, ids: logits.fill(-np.inf), "forbade every token"),
        (lambda _, logits, ids: logits[..., :5], "size 5"),
    ],
)
def test_a_failure_ends_only_its_own_request(executor, callback, cause):
    bad = start(executor, callback)
    good = start(executor, lambda *_: None)
    [response] = finish(executor, bad)
    assert cause in response.error_msg
    assert results(executor, good) == results(executor, start(executor, None))


def test_blocked_ones_give_up_their_places_and_go_on_later(executor):
    expected = results(executor, start(executor, None))
    gates = [Gate(), Gate()]  # They take both places.
    kept, cancelled = (start(executor, gate) for gate in gates)
    assert all(gate.reached.wait(PATIENCE) for gate in gates)
    assert host_of(executor).service.ledger["output"].used > 2 * 4 * VOCAB
    assert results(executor, start(executor, lambda *_: None)) == expected
    executor.cancel_request(cancelled)
    [result] = results(executor, cancelled)
    assert (result.finish_reason, result.output_ids) == (FinishReason.CANCELLED, expected[0].output_ids[:2])
    for gate in gates:
        gate.opened.set()
    assert results(executor, kept) == expected
    assert [gate.lengths for gate in gates] == [[0, 1, 2, 3, 4, 5], [0, 1, 2]]


def test_a_restart_repeats_no_call(executor):
    expected = results(executor, start(executor, None))
    gates = [Gate(), Gate()]
    ids = [start(executor, gate) for gate in gates]
    assert all(gate.reached.wait(PATIENCE) for gate in gates)
    engine_of(executor).kill()
    gates[0].opened.set()  # This answer is lost with the engine, and the other is not ready when the next one asks.
    assert results(executor, ids[0]) == expected
    gates[1].opened.set()
    assert results(executor, ids[1]) == expected
    assert [gate.lengths for gate in gates] == [list(range(6))] * 2


def test_refusals(executor, tiny):
    for fields, cause in [
        ({"logits_post_processor_name": "other"}, "no logits post-processor named 'other'"),
        ({"logits_post_processor_name": "own", "beam_width": 2}, "cannot act in a beam search"),
        ({"logits_post_processor_name": "own", "num_return_sequences": 128}, "could take"),
    ]:
        assert cause in finish(executor, executor.enqueue_request(Request(INPUT, **fields)))[0].error_msg
    for named in ({"a": 1}, [print], {"batched": print}):
        with pytest.raises(StartupError, match="logits_post_processor"):
            Executor(tiny, logits_post_processor_map=named)
