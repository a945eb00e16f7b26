"""Flan-T5 behind a real server, against transformers and PEFT: TGIS's stubs, prefixes, and OpenAI's APIs."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from forebay.runtime.errors import StartupError
from tests.support.checkpoints import hub_folder
from tests.support.server import EXACT, plan, refusal, serving
from tests.support.tgis import DETAILS, INVALID, connect, failure, pb

FLAN = "google/flan-t5-small"
TEXT = "Translate to German: The water waits in the basin until the mill needs it."
ROWS = {"encoder": {"encoder": 6}, "decoder": {"decoder": 4}, "both": {"encoder": 40, "decoder": 34}}
"""The rows of each prefix's files. The last prefix fills more than a page of each stack."""
NEW = 12
CONTEXT = 512


@pytest.fixture(scope="module")
def oracle():
    from transformers import AutoModelForSeq2SeqLM

    return AutoModelForSeq2SeqLM.from_pretrained(hub_folder(FLAN)).eval()


@pytest.fixture(scope="module")
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(hub_folder(FLAN))


@pytest.fixture(scope="module")
def store(tmp_path_factory, oracle):
    root = tmp_path_factory.mktemp("prefixes")
    torch.manual_seed(0)
    for id, files in (ROWS | {"odd": {"encoder": 3}}).items():
        (root / id).mkdir()
        for stack, count in files.items():
            torch.save(like_words(oracle, count), root / id / f"{stack}.pt")
    return root


@pytest.fixture(scope="module")
def server(store):
    flags = "--threads", 1, "--grpc-port", 0, "--tgis-default-length"
    with serving(FLAN, *flags, *EXACT, PREFIX_STORE_PATH=store) as server:
        yield server


@pytest.fixture
def tgis(server):
    with connect(server) as client:
        yield client


def like_words(oracle, count):
    rows = oracle.shared.weight[torch.randint(300, 3000, (count,))].detach()
    return rows + torch.randn_like(rows)


@torch.no_grad()
def best_next(oracle, ids, output, folder):
    """Returns transformers' likeliest token, and its logprob, in the place of each of the output's tokens.

    Each of the folder's prefixes goes before its stack's input.
    """

    def embedded(stack, tokens):
        prefix = [torch.load(path) for path in folder.glob(f"{stack}.pt")] if folder else []
        return torch.cat([*prefix, oracle.shared(torch.tensor(tokens))])[None]

    decoder_ids = [oracle.config.decoder_start_token_id, *output[:-1]]
    logits = oracle(
        inputs_embeds=embedded("encoder", ids), decoder_inputs_embeds=embedded("decoder", decoder_ids)
    ).logits
    best = logits[0, -len(output) :].log_softmax(-1).max(-1)
    return best.indices.tolist(), best.values.tolist()


@pytest.mark.parametrize("prefix_id", [None, *ROWS])
def test_each_kind_of_prefix_gives_transformers_tokens(tgis, oracle, tokenizer, store, prefix_id):
    ids = tokenizer.encode(TEXT)
    response = tgis.generate(TEXT, prefix_id=prefix_id, new=NEW, response=DETAILS)
    tokens = tokenizer.convert_tokens_to_ids([token.text for token in response.tokens])
    best, logprobs = best_next(oracle, ids, tokens, prefix_id and store / prefix_id)
    assert tokens == best and (len(tokens) == NEW or tokens[-1] == tokenizer.eos_token_id)
    assert [token.logprob for token in response.tokens] == pytest.approx(logprobs, abs=0.002)
    assert response.text == tokenizer.decode(tokens, skip_special_tokens=True)
    assert (response.input_token_count, response.generated_token_count) == (len(ids), len(tokens))
    padding = ["<pad>"] * ROWS.get(prefix_id, {}).get("encoder", 0)
    assert [token.text for token in response.input_tokens] == padding + tokenizer.convert_ids_to_tokens(ids)
    assert all(math.isnan(token.logprob) and not token.rank for token in response.input_tokens)


def test_pefts_prompt_tuning_gives_what_its_generate_does(server, oracle, tokenizer, store):
    import peft

    config = peft.PromptTuningConfig(task_type="SEQ_2_SEQ_LM", num_virtual_tokens=5)
    tuned = peft.get_peft_model(oracle, config).eval()
    tuned.prompt_encoder["default"].embedding.weight.data = like_words(oracle, 10)
    tuned.save_pretrained(store / "peft")
    made = tuned.generate(**tokenizer(TEXT, return_tensors="pt"), max_new_tokens=NEW)[0, 1:].tolist()
    assert server.ids(TEXT, prefix_id="peft", max_tokens=NEW) == made != server.ids(TEXT, max_tokens=NEW)


@pytest.mark.parametrize("text", ["Answer: ", " Two  lines\nend.\n", "The <extra_id_0> walks.", " ", "½ 水"])
def test_whitespace_and_sentinels_get_transformers_ids(server, tokenizer, text):
    assert server.encode(text) == tokenizer.encode(text)


def test_model_info_and_input_text_are_tgiss(tgis):
    info = tgis.info()
    assert (info.model_kind, info.max_sequence_length) == (pb.ModelInfoResponse.ENCODER_DECODER, CONTEXT)
    output = tgis.generate(TEXT, new=4).text
    assert tgis.generate(TEXT, new=4, response={"input_text": True}).text == f"{TEXT}\n\n{output}"
    opening, *deltas = tgis.stream(TEXT, new=4, response={"input_text": True})
    assert (opening.text, "".join(delta.text for delta in deltas)) == (TEXT, output)


def test_one_limit_covers_both_stacks_and_both_prefixes(tgis):
    counted = 40 + 34 + 1
    fitting = CONTEXT - counted - 2
    long = "water " * CONTEXT
    response = tgis.generate(long, prefix_id="both", truncate_input_tokens=fitting, stopping={"min_new_tokens": 2})
    assert (response.input_token_count, response.generated_token_count) == (fitting, 2)
    assert response.stop_reason == pb.TOKEN_LIMIT
    message = failure(INVALID, tgis.generate, long, prefix_id="both", truncate_input_tokens=fitting + 2)
    assert message == f"input tokens ({fitting + 2}) plus prefix length ({counted}) must be < {CONTEXT}"
    assert failure(INVALID, tgis.generate, prefix_id="odd").endswith("must be of even length")


def test_a_chat_of_one_message_is_its_text(server):
    [completion] = server.complete(TEXT, max_tokens=NEW).choices
    chat = server.chat([{"role": "user", "content": TEXT}], max_tokens=NEW)
    assert (chat.prompt_token_ids, chat.choices[0].message.content) == (server.encode(TEXT), completion.text)
    [message] = server.post("/v1/responses", input=TEXT, max_output_tokens=NEW, temperature=0)["output"]
    assert message["content"][0]["text"] == completion.text
    turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    assert server.chat(turns, max_tokens=1).prompt_token_ids == server.encode("Be brief.\n\nWhy?")


def test_a_constraint_lets_the_model_use_its_own_first_token(server):
    review = "Is this review positive or negative? I loved every minute of it."
    [free] = server.complete(review).choices
    [bound] = server.complete(review, structured_outputs={"choice": ["negative", "positive"]}).choices
    assert (bound.text, bound.token_ids) == ("positive", free.token_ids)


def test_what_an_encoder_cannot_do_is_refused_by_name(server, tmp_path):
    scored = server.http.post("/v1/completions", json={"prompt": TEXT, "echo": True, "logprobs": 1})
    assert "encoder-decoder" in refusal(scored)["message"]
    continued = {"messages": [{"role": "assistant", "content": "A"}], "continue_final_message": True}
    assert refusal(server.http.post("/v1/chat/completions", json=continued))["param"] == "continue_final_message"
    for flag, value in (("--draft-model", FLAN), ("--kv-cache-dir", tmp_path)):
        with pytest.raises(StartupError, match=f"{flag}.*encoder-decoder|encoder-decoder.*{flag}"):
            plan(FLAN, flag, value)


def test_load_and_an_engines_death_change_no_bit(server):
    def answer(seed, stream=False):
        fields = {"temperature": 1, "seed": seed, "logprobs": 0, "max_tokens": 24, "ignore_eos": True}
        return server.complete(TEXT * (1 + 2 * seed), stream, prefix_id="both", **fields)

    def logprobs(choices):
        return [logprob for choice in choices for logprob in choice.logprobs.token_logprobs]

    alone = [logprobs(answer(seed).choices) for seed in range(3)]
    with ThreadPoolExecutor(3) as clients:
        streams = list(clients.map(lambda seed: answer(seed, stream=True), range(3)))
    firsts = [next(stream) for stream in streams]
    server.engine.kill()
    chunks = [[first, *stream] for first, stream in zip(firsts, streams, strict=True)]
    assert [logprobs(chunk.choices[0] for chunk in each) for each in chunks] == alone
    server.wait_until_idle()


@pytest.mark.parametrize("settings", [{}, {"length_penalty": 2.0, "no_repeat_ngram_size": 2, "early_stopping": True}])
def test_beams_are_transformers(server, oracle, tokenizer, settings):
    made = oracle.generate(
        **tokenizer(TEXT, return_tensors="pt"),
        num_beams=4,
        num_return_sequences=4,
        max_new_tokens=2 * NEW,
        output_scores=True,
        return_dict_in_generate=True,
        **settings,
    )
    choices = server.complete(TEXT, use_beam_search=True, n=4, max_tokens=2 * NEW, **settings).choices
    assert [choice.text for choice in choices] == tokenizer.batch_decode(made.sequences, skip_special_tokens=True)
    assert [choice.beam_score for choice in choices] == pytest.approx(made.sequences_scores.tolist(), abs=0.002)
