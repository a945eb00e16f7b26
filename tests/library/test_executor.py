import json
import random
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import pytest
import torch

from forebay import (
    LLM,
    Closed,
    Executor,
    FinishReason,
    Overloaded,
    Request,
    RequestStage,
    Result,
    Sampling,
    StartupError,
    WorldConfig,
)
from forebay.library.world_config import with_world
from tests.support.embedded import (
    ENDLESS,
    SMALL,
    engine_of,
    greedy,
    host_of,
    kill_for_good,
    leaving_nothing,
    wait_until_idle,
)
from tests.support.encoder_decoders import SMALL_T5
from tests.support.server import EOS, VOCAB, copy_tokenizer, until

INPUT, WIDTH = [300, 301, 302], 60


@pytest.fixture(scope="module")
def shared(tiny):
    with Executor(tiny, max_input_len=900, max_draft_len=8, speculate="off", max_queued=4, **SMALL) as executor:
        yield executor


@pytest.fixture
def executor(shared):
    shared.get_latest_iteration_stats(), shared.get_latest_request_stats()
    yield shared
    wait_until_idle(shared)
    assert shared.get_num_responses_ready() == 0


def responses(executor, id):
    got = executor.await_responses(id)
    while not got[-1].is_final:
        got += executor.await_responses(id)
    return got


def result(executor, *arguments, **fields):
    [response] = responses(executor, executor.enqueue_request(Request(*arguments, **fields)))
    assert not response.has_error(), response.error_msg
    return response.result


def test_whole_and_streamed_results_agree_with_transformers(executor, saved):
    expected = (
        saved[1].generate(torch.tensor([INPUT]), do_sample=False, max_new_tokens=6, eos_token_id=None)[0].tolist()
    )
    whole = result(executor, INPUT, greedy(6, logprobs=0))
    assert (whole.output_ids, whole.sequence_length, whole.finish_reason) == (expected, 9, FinishReason.LENGTH)
    assert whole.cum_log_prob == sum(score.logprob for score in whole.logprobs)
    parts = [r.result for r in responses(executor, executor.enqueue_request(Request(INPUT, greedy(6), streaming=True)))]
    assert [(p.output_ids, p.sequence_length, p.is_final) for p in parts] == [
        ([token], length, length == 9) for length, token in enumerate(expected[3:], 4)
    ]


def test_finish_reasons(executor):
    made = result(executor, INPUT, Sampling(max_tokens=9, seed=1)).output_ids[3:]
    for stop, reason in [({"stop_token_ids": [made[4]]}, "END_ID"), ({"stop_words_ids": [made[3:5]]}, "STOP_WORDS")]:
        stopped = result(executor, INPUT, Sampling(max_tokens=9, seed=1, **stop))
        assert (stopped.output_ids[3:], stopped.finish_reason.name) == (made[:5], reason)


@pytest.mark.parametrize("places", [[0, 1], [5, 40, 41, 700], list(range(800))])
def test_table_rows_stand_for_tokens_anywhere_in_the_input(executor, saved, places):
    ids = random.Random(0).choices(range(300, 400), k=800)
    table = saved[1].get_input_embeddings().weight[300:400].detach()
    virtual = [token - 300 + VOCAB if place in places else token for place, token in enumerate(ids)]
    expected = result(executor, ids, greedy(4, logprobs=1))
    got = result(executor, virtual, greedy(4, logprobs=1), prompt_embedding_table=table)
    assert (got.output_ids, got.logprobs) == (virtual + expected.output_ids[800:], expected.logprobs)
    other = result(executor, virtual, greedy(4, logprobs=1), prompt_embedding_table=table.flip(0)[None])
    assert other.logprobs != expected.logprobs  # It shares no cached page.


def test_draft_tokens_save_iterations_and_change_nothing(executor):
    expected = result(executor, INPUT, Sampling(max_tokens=9, seed=1))
    assert len(executor.get_latest_iteration_stats()) == 9
    for draft, iterations in [(expected.output_ids[3:11], 1), ([*expected.output_ids[3:7], 0, 0], 5), ([0], 9)]:
        assert result(executor, INPUT, Sampling(max_tokens=9, seed=1), draft_tokens=draft) == expected
        assert len(executor.get_latest_iteration_stats()) == iterations


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"input_ids": []}, "input_ids is empty"),
        ({"input_ids": "text"}, "input_ids has the wrong type"),
        ({"input_ids": [VOCAB]}, f"token id {VOCAB}"),
        ({"input_ids": [1] * 901}, "max_input_len is 900"),
        ({"sampling": Sampling(min_tokens=10**6)}, "maximum context length"),
        ({"sampling": Sampling(n=2), "num_return_sequences": 3}, "sampling.n is 2"),
        ({"num_return_sequences": 0}, "num_return_sequences is 0"),
        ({"sampling": None}, "must be a Sampling"),
        ({"draft_tokens": [1] * 9}, "max_draft_len is 8"),
        ({"draft_tokens": [-1]}, "draft_tokens has token id -1"),
        ({"beam_width": 400}, "beam_width is 400"),
        ({"beam_width": 2, "num_return_sequences": 3}, "n is 3"),
        ({"id": 7}, "gives its own"),
        ({"prompt_embedding_table": np.ones((2, WIDTH))}, "not used"),
        ({"input_ids": [VOCAB + 2], "prompt_embedding_table": np.ones((2, WIDTH))}, "has 2 rows"),
        ({"input_ids": [VOCAB], "prompt_embedding_table": np.ones((2, 7))}, "takes [rows, 60]"),
        ({"input_ids": [VOCAB], "prompt_embedding_table": np.full((1, WIDTH), 1e300)}, "infinite"),
        ({"input_ids": [VOCAB], "prompt_embedding_table": "rows"}, "cannot be read"),
    ],
)
def test_a_bad_request_gets_an_error_and_its_neighbour_an_answer(executor, fields, cause):
    ids = executor.enqueue_requests([Request(**{"input_ids": INPUT} | fields), Request(INPUT, greedy(2))])
    [bad], [good] = executor.await_responses(ids)
    assert bad.has_error() and bad.is_final and cause in bad.error_msg
    assert len(good.result.output_ids) == 5


def test_waiting_cancelling_and_asking_again(executor):
    id = executor.enqueue_request(Request(INPUT, ENDLESS))
    assert executor.await_responses(id, 0.01) == executor.await_responses(timedelta(milliseconds=1)) == []
    assert executor.await_responses([id], timeout=0) == [[]]
    until(executor.get_latest_iteration_stats)
    executor.cancel_request(id)
    until(lambda: executor.get_num_responses_ready(id))
    [response] = executor.await_responses()
    assert response.result.finish_reason is FinishReason.CANCELLED and response.result.output_ids[:3] == INPUT
    executor.cancel_request(id)
    assert "taken already" in executor.await_responses(id)[0].error_msg


def test_a_full_queue_takes_none_of_a_list(executor):
    with pytest.raises(Overloaded, match="max_queued"):
        executor.enqueue_requests([Request(INPUT, greedy(1))] * 133)
    ids = executor.enqueue_requests([Request(INPUT, ENDLESS)] * 132)
    assert not executor.can_enqueue_requests()
    for id in ids:
        executor.cancel_request(id)
    assert [r.result.finish_reason for [r] in executor.await_responses(ids)] == [FinishReason.CANCELLED] * 132
    assert executor.can_enqueue_requests()


def test_statistics(tiny, fake_engine):
    with Executor(tiny, max_num_seqs=1, speculate="off", exclude_input_in_output=True, **SMALL) as executor:
        first, second = executor.enqueue_requests([Request(range(40), greedy(3)), Request([7], greedy(1))])
    assert [len(r.result.output_ids) for r in executor.await_responses()] == [3, 1]
    stats = executor.get_latest_iteration_stats()
    counts = [(s.iter, s.num_queued_requests, s.num_ctx_tokens, s.num_gen_requests, s.used_num_blocks) for s in stats]
    assert counts == [(0, 1, 40, 0, 2), (1, 1, 0, 1, 2), (2, 1, 0, 1, 2), (3, 0, 1, 0, 1)]
    assert [s.num_completed_requests for s in stats] == [0, 0, 1, 1] and all(s.iter_latency_ms > 0 for s in stats)
    own = executor.get_latest_request_stats()[1].request_stats
    assert [(s.id, s.stage, s.context_prefill_position, s.num_generated_tokens, s.scheduled) for s in own] == [
        (first, RequestStage.GENERATION_IN_PROGRESS, 40, 2, True),
        (second, RequestStage.QUEUED, 0, 0, False),
    ]
    assert executor.get_latest_iteration_stats() == executor.await_responses() == []
    executor.shutdown()
    with pytest.raises(Closed):
        executor.enqueue_request(Request(INPUT))


def test_an_engine_failure_is_every_requests_final_response(own_tiny):
    with leaving_nothing(), Executor(own_tiny, max_num_seqs=1, **SMALL) as executor:
        ids = executor.enqueue_requests([Request(INPUT, ENDLESS)] * 3)
        kill_for_good(engine_of(executor), own_tiny)
        assert all("engine has ended" in r.error_msg for [r] in executor.await_responses(ids))
        assert executor.await_responses(executor.enqueue_request(Request(INPUT)))[0].has_error()


def test_random_cancellations_from_many_threads(executor):
    right = result(executor, INPUT, Sampling(max_tokens=30, seed=1)).output_ids[3:]

    def client(seed):
        rng = random.Random(seed)
        id, got = executor.enqueue_request(Request(INPUT, Sampling(max_tokens=30, seed=1), streaming=True)), []
        while not (got and got[-1].is_final):
            if rng.random() < 0.1:
                executor.cancel_request(id)
            got += executor.await_responses(id, rng.choice([0, 0.001, None]))
        ids = [token for response in got for token in response.result.output_ids]
        assert sum(response.is_final for response in got) == 1 and ids == right[: len(ids)]
        assert ids == right or got[-1].result.finish_reason is FinishReason.CANCELLED
        return got[-1].result.finish_reason

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(client, range(200))) == {FinishReason.LENGTH, FinishReason.CANCELLED}


@pytest.mark.parametrize("streaming", [False, True])
def test_several_sequences_are_those_of_consecutive_seeds(executor, streaming):
    alone = [result(executor, INPUT, Sampling(max_tokens=5, seed=seed)).output_ids[3:] for seed in (1, 2, 3)]
    sampling = Sampling(max_tokens=5, seed=1, stop_token_ids=[alone[1][1]])
    del alone[1][2:]
    id = executor.enqueue_request(Request(INPUT, sampling, streaming=streaming, num_return_sequences=3))
    parts = [response.result for response in responses(executor, id)]
    assert [part.is_final for part in parts].index(True) == len(parts) - 1
    for index, expected in enumerate(alone):
        own = [part for part in parts if part.sequence_index == index]
        assert [token for part in own for token in part.output_ids] == (expected if streaming else INPUT + expected)
        assert [part.is_sequence_final for part in own].index(True) == len(own) - 1


def test_a_result_that_is_built_by_hand_is_final_once_it_has_a_finish_reason():
    finals = [Result([1], "", 1, reason, None, None, None).is_final for reason in FinishReason]
    assert finals == [reason is not FinishReason.NOT_FINISHED for reason in FinishReason]


def test_beams_share_one_result_even_with_no_output(executor):
    assert result(executor, INPUT, greedy(0), beam_width=2).output_token_ids == [INPUT] * 2


def test_an_encoder_decoders_results_hold_neither_its_input_nor_its_start_token(fake_engine, tmp_path):
    config = SMALL_T5 | {"model_type": "t5", "dtype": "float32", "vocab_size": VOCAB, "eos_token_id": EOS}
    (tmp_path / "config.json").write_text(json.dumps(config))
    copy_tokenizer(tmp_path)
    with Executor(tmp_path, **SMALL) as executor:
        for width in (1, 2):
            made = result(executor, INPUT, greedy(4, logit_bias={7: 100}), beam_width=width, num_return_sequences=1)
            assert (made.output_ids, made.sequence_length) == ([7] * 4, 4)
    with LLM(tmp_path, **SMALL) as llm:
        output = llm.generate(INPUT, greedy(4, logit_bias={7: 100}))
        assert (output.prompt_token_ids, output.token_ids) == (INPUT, [7] * 4)


def test_cancelling_ends_every_sequence_once(executor):
    id = executor.enqueue_request(Request(INPUT, ENDLESS, num_return_sequences=2))
    executor.cancel_request(id)
    ends = [(r.result.sequence_index, r.result.finish_reason, r.is_final) for r in responses(executor, id)]
    assert ends == [(0, FinishReason.CANCELLED, False), (1, FinishReason.CANCELLED, True)]


def test_beams_of_different_widths_agree_with_transformers(executor, saved):
    sampling = Sampling(max_tokens=6, temperature=0, logprobs=0)
    requests = [Request(INPUT, sampling, beam_width=2), Request(INPUT, sampling, beam_width=5, num_return_sequences=3)]
    answers = executor.await_responses(executor.enqueue_requests(requests))
    for [response], width, count in zip(answers, (2, 5), (2, 3), strict=True):
        made = saved[1].generate(
            torch.tensor([INPUT]),
            num_beams=width,
            num_return_sequences=count,
            length_penalty=0.0,
            early_stopping=True,
            max_new_tokens=6,
            do_sample=False,
            return_dict_in_generate=True,
            output_scores=True,
        )
        beams = response.result
        assert beams.output_token_ids == made.sequences.tolist() and beams.output_ids == beams.output_token_ids[0]
        assert beams.cum_log_probs == pytest.approx(made.sequences_scores.tolist(), abs=0.1)
        assert beams.cum_log_probs == pytest.approx(list(map(sum, beams.log_probs)), abs=1e-3)
        assert beams.finish_reasons == [FinishReason.LENGTH] * count and beams.is_final

    id = executor.enqueue_request(Request(INPUT, greedy(6), streaming=True, beam_width=5, num_return_sequences=3))
    parts = [response.result for response in responses(executor, id)]
    streamed = [[token for part in parts for token in part.output_token_ids[beam]] for beam in range(3)]
    assert [INPUT + tokens for tokens in streamed] == beams.output_token_ids
    assert parts[-1].cum_log_probs == beams.cum_log_probs


def test_a_world_becomes_options():
    world = WorldConfig.mpi(tensor_parallelism=2, device_ids=[2, 3])
    assert with_world({"threads": 1}, world) == {"threads": 1, "tensor_parallel_size": 2, "device": "cuda:2"}
    assert with_world({"device": "cuda"}, world)["device"] == "cuda:2"
    for fields, options, cause in [
        ({"pipeline_parallelism": 2}, {}, "pipeline_parallelism is 2"),
        ({"rank": 1}, {}, "without mpirun"),
        ({"tensor_parallelism": 16}, {}, "one node"),
        ({"tensor_parallelism": 2, "device_ids": [0, 2]}, {}, "CUDA_VISIBLE_DEVICES"),
        ({"tensor_parallelism": 2}, {"tensor_parallel_size": 4}, "Leave one out"),
        ({"device_ids": [1]}, {"device": "cpu"}, "Leave one out"),
    ]:
        with pytest.raises(StartupError, match=cause):
            Executor("unused", world_config=WorldConfig(**fields), **options)


def test_no_memory_is_spent_on_images_which_a_request_cannot_hold(executor):
    assert host_of(executor).options.max_images == 0
