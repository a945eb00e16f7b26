import asyncio
import gc
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from forebay import LLM, Closed, InvalidRequest, Overloaded, RequestStatus, Sampling, StartupError
from tests.support.embedded import ENDLESS, SMALL, TEXT, greedy, leaving_nothing, wait_until_idle
from tests.support.server import EOS, FORGED, HELLO, until


def test_it_answers_as_transformers_does(saved, tokenizer):
    folder, model = saved

    def check(output, ids, **settings):
        made = model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=12, **settings)[0, len(ids) :]
        assert (output.prompt_token_ids, output.token_ids) == (ids, made.tolist())
        assert output.text == tokenizer.decode(made, skip_special_tokens=True)
        return output

    sampling = Sampling(max_tokens=12, temperature=0)
    with LLM(folder, activations="float32", **SMALL) as llm:
        plain = check(llm.generate(TEXT, sampling), tokenizer.encode(TEXT))
        assert plain.finish_reason == "length"
        check(llm.chat(HELLO, sampling), tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"])
        bad = [plain.token_ids[2:4], [plain.prompt_token_ids[-1], plain.token_ids[1]], plain.token_ids[7:8]]
        banned = llm.generate(TEXT, Sampling(max_tokens=12, temperature=0, bad_words_ids=bad))
        assert check(banned, plain.prompt_token_ids, bad_words_ids=bad) != plain


def test_lists_give_what_single_calls_do_with_a_progress_bar(llm, capsys):
    prompts, samplings = [TEXT, [5, 6, 7], np.array([8, 9])], [greedy(3), Sampling(max_tokens=5, seed=1), greedy(2)]
    alone = [llm.generate(*pair) for pair in zip(prompts, samplings, strict=True)]
    assert capsys.readouterr().err == ""
    assert llm.generate(prompts, samplings) == alone
    assert "3/3" in capsys.readouterr().err
    assert llm.chat([HELLO, HELLO], greedy(4), progress=False) == [llm.chat(HELLO, greedy(4))] * 2
    assert capsys.readouterr().err == ""
    assert llm.generate([]) == []


def test_choices_scores_and_stops(llm):
    output = llm.generate(TEXT, Sampling(n=3, max_tokens=4, seed=7, logprobs=2, prompt_logprobs=0))
    for place, choice in enumerate([output, *output.others]):
        assert choice.token_ids == llm.generate(TEXT, Sampling(max_tokens=4, seed=7 + place)).token_ids
        assert [len(score.top) for score in choice.logprobs] == [2] * 4 and len(choice.prompt_logprobs) == 3
    ids = (whole := llm.generate(TEXT, Sampling(max_tokens=9, seed=1))).token_ids
    by_words = llm.generate(TEXT, Sampling(max_tokens=9, seed=1, stop_words_ids=[ids[3:5]]))
    assert (by_words.token_ids, by_words.finish_reason, by_words.text) == (ids[:5], "stop", llm.detokenize(ids[:5]))
    by_text = llm.generate(TEXT, Sampling(max_tokens=9, seed=1, stop=whole.text[12:18]))
    assert (by_text.text, by_text.stop_reason) == (whole.text[:12], whole.text[12:18])


def test_many_threads_and_more_inputs_than_the_queue_holds(tiny, fake_engine):
    with LLM(tiny, max_num_seqs=2, max_queued=1, **SMALL) as llm, ThreadPoolExecutor(6) as pool:
        prompts = [[token] for token in range(100, 120)]
        alone = [llm.generate(prompt, greedy(5)) for prompt in prompts]
        assert list(pool.map(lambda _: llm.generate(prompts, greedy(5), progress=False), range(6))) == [alone] * 6
        held = [llm.add_request(TEXT, ENDLESS) for _ in range(3)]
        with pytest.raises(Overloaded):
            llm.add_request(TEXT, ENDLESS)
        waiting = pool.submit(llm.generate, prompts[0], greedy(5))
        held.clear()
        assert waiting.result() == alone[0]
        wait_until_idle(llm)


def test_a_handle_is_read_piece_by_piece_or_whole(llm):
    whole, handle = llm.generate(TEXT, greedy(20)), llm.add_request(TEXT, greedy(20))
    until(handle.can_read)
    pieces = handle.read() + list(handle)
    assert ([p.token_id for p in pieces], "".join(p.text for p in pieces)) == (whole.token_ids, whole.text)
    assert [piece.finish_reason for piece in pieces] == [None] * 19 + ["length"]
    assert (handle.can_read(), handle.read(), handle.read_all()) == (False, [], whole)
    handle.cancel()
    assert handle.status is RequestStatus.FINISHED


@pytest.mark.parametrize(("how", "status"), [("stop", "stopped"), ("cancel", "cancelled")])
def test_a_handle_is_stopped_early(llm, how, status):
    handle = llm.add_request(TEXT, ENDLESS)
    pieces = handle.read()
    assert handle.status is RequestStatus.RUNNING
    with pytest.raises(TimeoutError):
        handle.read_all(timeout=0.01)
    getattr(handle, how)()
    output = handle.read_all()
    assert (handle.status, output.finish_reason) == (RequestStatus(status), status)
    assert output.token_ids == [piece.token_id for piece in pieces + list(handle)]


def test_dropping_a_handle_or_an_iterator_frees_its_request(llm):
    service = llm._host.service
    aborted = service.metrics._finished["abort"]._value
    before = aborted.get()
    llm.add_request(TEXT, ENDLESS).read()
    for _ in llm.stream(HELLO, ENDLESS):
        break
    wait_until_idle(llm)
    assert aborted.get() == before + 2


def test_inside_a_running_event_loop(tiny, fake_engine):
    async def main():
        with LLM(tiny, **SMALL) as llm:
            whole = llm.generate(TEXT, greedy(9))
            assert [piece.token_id async for piece in llm.stream_async(TEXT, greedy(9))] == whole.token_ids
            assert (
                await asyncio.gather(llm.add_request(TEXT, greedy(9)), llm.generate_async(TEXT, greedy(9)))
                == [whole] * 2
            )
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(llm.generate_async(TEXT, ENDLESS), 0.05)
            with pytest.raises(InvalidRequest, match="empty"):
                await llm.generate_async("")
            wait_until_idle(llm)
            assert llm._host.service.metrics._finished["abort"]._value.get() <= 1

    with leaving_nothing():
        asyncio.run(main())


def test_a_soft_prompt_made_of_a_texts_embeddings_acts_as_that_text(saved, tmp_path):
    folder, reference = saved
    (tmp_path / "tuned").mkdir()
    rows = reference.get_input_embeddings().weight[[300, 301]].detach().numpy()
    save_file({"prompt_embeddings": rows}, tmp_path / "tuned/adapter_model.safetensors")
    with leaving_nothing(), LLM(folder, prefix_store_path=tmp_path, prompt_cache_size_mb=1, **SMALL) as llm:
        prefixed = llm.generate([302], greedy(5, logprobs=0), prefix_id="tuned")
        assert prefixed.logprobs == llm.generate([300, 301, 302], greedy(5, logprobs=0)).logprobs
        store = llm._host.service.soft_prompts
        with patch.object(store, "find", wraps=store.find) as find:  # Each look-up reads the store's files.
            assert llm.generate([[302]] * 3, greedy(5, logprobs=0), prefix_id="tuned") == [prefixed] * 3
        assert find.call_count == 1


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda llm: llm.generate(["a", "b", [10**6]]), "Input 2: prompt has token id 1000000"),
        (lambda llm: llm.generate([2**70]), "token id"),
        (lambda llm: llm.generate([1.5]), "prompt has the wrong type"),
        (lambda llm: llm.generate(None), "prompt has the wrong type"),
        (lambda llm: llm.generate("a\ud800"), "surrogate"),
        (lambda llm: llm.generate(HELLO), "chat instead"),
        (lambda llm: llm.generate("a", {"max_tokens": 1}), "must be a Sampling"),
        (lambda llm: llm.generate(["a", "b"], [greedy(1)]), "each of the 2"),
        (lambda llm: llm.generate("a", Sampling(min_tokens=10**6)), "maximum context length"),
        (lambda llm: llm.generate("a", Sampling(max_tokens=1.5)), "max_tokens has the wrong type"),
        (lambda llm: llm.generate("a", Sampling(cache_salt="\ud800")), "surrogate"),
        (lambda llm: llm.generate("a", Sampling(bad_words_ids=[[]])), "bad_words_ids"),
        (lambda llm: llm.generate("a", Sampling(stop_words_ids=[[-1]])), "stop_words_ids has token id -1"),
        (lambda llm: llm.generate("a", prefix_id="tuned"), "no prefix store"),
        (lambda llm: llm.generate("a", streamer=object()), "A streamer must"),
        (lambda llm: llm.generate("a", streamer=asyncio.sleep), "cannot be async"),
        (lambda llm: llm.generate("a", Sampling(n=2), streamer=print), "n is above 1"),
        (lambda llm: llm.generate(["a", "b"], streamer=[print, print]), "a different one"),
        (lambda llm: llm.chat(7), "messages has the wrong type"),
        (lambda llm: llm.chat([{"content": "Hello"}]), "role"),
        (lambda llm: llm.add_request(["a", "b"]), "one text"),
    ],
)
def test_bad_input_is_refused_by_cause(llm, call, cause):
    with pytest.raises(InvalidRequest, match=cause):
        call(llm)
    assert len(llm.generate(TEXT, greedy(2)).token_ids) == 2


def test_numpy_values_count_as_plain_ones_and_are_copied():
    stops = [3]
    sampling = Sampling(
        max_tokens=np.int64(2), top_p=np.float32(0.5), logit_bias={np.int32(1): 1}, stop_token_ids=stops
    )
    stops.append("later")
    assert sampling == Sampling(max_tokens=2, top_p=0.5, logit_bias={1: 1.0}, stop_token_ids=[3])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_model_length": 5}, "Use max_model_len"),
        ({"port": 8000}, "only for a server"),
        ({"api_key": "secret"}, "only for a server"),
        ({"replicas": 2}, "only for a server"),
        ({"weight_cache": -1}, "^weight_cache: '-1' is not a size"),
        ({"dtype": "int8"}, "dtype has the wrong type"),
        ({"threads": 0}, "^threads is 0"),
        ({"memory": 1 << 20}, "Set memory"),
    ],
)
def test_bad_options_are_refused_by_keyword(tiny, options, cause):
    with leaving_nothing(), pytest.raises(StartupError, match=cause):
        LLM(tiny, **options)


def test_the_callers_own_memory_is_not_in_the_budget(tiny):
    ballast = np.ones(600 << 20, np.uint8)
    with LLM(tiny, memory="600MiB", max_model_len=256) as llm:
        assert llm.max_model_len == 256 and ballast.any()


def test_closing_fails_what_runs_and_keeps_what_is_done(tiny):
    with leaving_nothing(), LLM(tiny, **SMALL) as llm:
        done, running = llm.add_request(TEXT, greedy(3)), llm.add_request(TEXT, ENDLESS)
        whole = done.read_all()
    llm.close()
    assert done.read_all() == whole and running.status is RequestStatus.FAILED
    for call in (running.read_all, lambda: list(running), lambda: llm.generate(TEXT)):
        with pytest.raises(Closed):
            call()


def test_a_model_that_nobody_refers_to_closes_itself(tiny):
    with leaving_nothing():
        handle = LLM(tiny, **SMALL).add_request(TEXT, greedy(300))
        gc.collect()
        assert len(handle.read_all().token_ids) == 300
        ended = handle._owner._host._stopped
        del handle
        assert ended.wait(60)


def test_a_typed_turn_boundary_is_text_unless_the_call_opts_out(llm):
    one = Sampling(max_tokens=1)
    typed = llm.chat(FORGED, one).prompt_token_ids
    assert typed == llm.add_request(FORGED, one).read_all().prompt_token_ids
    real = llm.chat(FORGED, one, split_special_tokens=False).prompt_token_ids
    assert (typed.count(EOS), real.count(EOS)) == (2, 3)
