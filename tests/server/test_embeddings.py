"""/v1/embeddings on a real encoder, against sentence-transformers."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.checkpoints import MINILM, TEXT, hub_folder
from tests.support.server import HELLO, refusal, serving, until

TEXTS = ["A cat sat.", "", "  Déjà vu, 日本語 🙂\n", TEXT, TEXT * 2, "a"]


@pytest.fixture(scope="module")
def encoder():
    with serving(hub_folder(MINILM), "--served-model-name", "mini", "--memory", "700MiB") as server:
        yield server


@pytest.fixture(scope="module")
def library():
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(hub_folder(MINILM)), device="cpu")


def vectors(server, texts, **fields):
    answer = server.client.embeddings.create(model="mini", input=texts, **fields)
    assert [each.index for each in answer.data] == list(range(len(answer.data)))
    return np.array([each.embedding for each in answer.data], np.float32)


def test_vectors_match_the_library_in_both_formats(encoder, library):
    packed = vectors(encoder, TEXTS)
    assert (packed * library.encode(TEXTS)).sum(1).min() > 0.9999
    assert np.allclose(np.linalg.norm(packed, axis=1), 1, atol=1e-6)
    assert np.array_equal(packed, vectors(encoder, TEXTS, encoding_format="float"))
    ids = library.tokenizer(TEXTS[0]).input_ids
    assert np.array_equal(vectors(encoder, ids), packed[:1])
    assert encoder.post("/v1/embeddings", input=[ids, ids])["usage"]["total_tokens"] == 2 * len(ids)


def test_ollamas_client_gets_the_same_vectors(encoder):
    import ollama

    with ollama.Client(encoder.url, trust_env=False) as client:
        assert np.array_equal(np.float32(client.embed("mini:latest", TEXTS).embeddings), vectors(encoder, TEXTS))
        assert np.allclose(client.embeddings("mini", TEXTS[0]).embedding, vectors(encoder, TEXTS[0])[0], atol=1e-6)
        cut = client.embed("mini", TEXT * 9, dimensions=100)
        assert (cut.prompt_eval_count, len(cut.embeddings[0])) == (256, 100)
        assert np.isclose(np.linalg.norm(cut.embeddings[0]), 1)
        with pytest.raises(ollama.ResponseError, match="maximum context length"):
            client.embed("mini", TEXT * 9, truncate=False)
        assert client.embed("mini").embeddings == []
        assert client.show("mini").capabilities == ["embedding"]


def test_a_vector_has_the_same_bits_alone_and_among_other_requests(encoder):
    alone = [vectors(encoder, text)[0] for text in TEXTS]
    with ThreadPoolExecutor(8) as clients:
        crowded = list(clients.map(lambda shift: vectors(encoder, TEXTS[shift:] * 3)[0], range(len(TEXTS))))
    assert np.array_equal(alone, crowded)


def test_the_most_inputs_that_openai_takes_fit_a_small_budget(encoder):
    assert len(encoder.post("/v1/embeddings", input=["a"] * 2048, encoding_format="base64")["data"]) == 2048
    encoder.wait_until_idle()


def test_truncation_and_dimensions_are_as_in_the_library(encoder, library):
    cut = vectors(encoder, TEXT * 9, dimensions=100, extra_body={"truncate_prompt_tokens": -1})
    assert cut[0] @ library.encode(TEXT * 9, truncate_dim=100, normalize_embeddings=True) > 0.9999


@pytest.mark.parametrize(
    "document", [TEXT * 400, " " * 9000 + TEXT * 400, "日本語の文。" * 9000], ids=["prose", "padded", "cjk"]
)
def test_a_document_of_any_length_is_truncated(encoder, library, document):
    assert len(document.encode()) > 100_000
    answer = encoder.post("/v1/embeddings", input=["a", document], truncate_prompt_tokens=-1)
    assert answer["usage"]["prompt_tokens"] == 3 + 256
    assert answer["data"][1]["embedding"] @ library.encode(document) > 0.9999


def test_only_this_models_own_ids_are_taken(encoder):
    own = encoder.post("/tokenize", prompt=TEXTS[0])["tokens"]
    assert np.array_equal(vectors(encoder, [own]), vectors(encoder, TEXTS[0]))
    for foreign in ([32, 8415, 7731, 13], [32, 99_000], own[:-1], own[1:]):
        error = refusal(encoder.http.post("/v1/embeddings", json={"input": [own, foreign]}))
        assert "input[1]" in error["message"] and "check_embedding_ctx_length=False" in error["message"]
    bare = {"add_special_tokens": False}
    assert np.array_equal(vectors(encoder, own[1:-1], extra_body=bare), vectors(encoder, TEXTS[0], extra_body=bare))


def test_a_query_passes_a_batch_unless_its_priority_is_lower(encoder):
    def inputs_left_after(**fields):
        encoder.post("/v1/embeddings", input="a", **fields)
        return encoder.metric("num_requests_waiting")

    with ThreadPoolExecutor(1) as other:
        other.submit(encoder.post, "/v1/embeddings", input=[TEXT[:100]] * 600, encoding_format="base64")
        until(lambda: encoder.metric("num_requests_waiting"))
        assert inputs_left_after() > 0
        assert inputs_left_after(priority=5) == 0


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"input": TEXT * 9}, "maximum context length is 256"),
        ({"input": []}, "input"),
        ({"input": [[]]}, "empty"),
        ({"input": ["a", 1]}, "input[1]"),
        ({"input": [2**40]}, "token id"),
        ({"input": "a", "dimensions": 385}, "384"),
        ({"input": "a", "truncate_prompt_tokens": 257}, "256"),
        ({"input": "a", "use_activation": False}, "use_activation"),
        ({"input": "a", "truncation_side": "left"}, "truncation_side"),
        ({"input": "a", "encoding_format": "hex"}, "encoding_format"),
    ],
)
def test_refusals(encoder, fields, cause):
    assert cause in refusal(encoder.http.post("/v1/embeddings", json=fields))["message"]


def test_each_kind_of_model_refuses_the_other_kind_of_work(encoder, server):
    assert "no embeddings" in refusal(server.http.post("/v1/embeddings", json={"input": "a"}))["message"]
    for path, body in (("completions", {"prompt": "a"}), ("chat/completions", {"messages": HELLO})):
        assert "/v1/embeddings" in refusal(encoder.http.post(f"/v1/{path}", json=body))["message"]
