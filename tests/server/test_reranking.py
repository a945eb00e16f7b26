"""Reranking, scoring and classifying through each API, against sentence-transformers' CrossEncoder."""

import json
from concurrent.futures import ThreadPoolExecutor

import cohere
import jsonschema
import numpy as np
import pytest

from forebay import LLM, InvalidRequest
from tests.support.checkpoints import MINILM, TEXT, hub_folder, save_encoder
from tests.support.server import HELLO, refusal, serving

CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "Where did the cat sit?"
DOCUMENTS = ["Paris is in France.", "The cat sat on the mat.", "", "  Déjà vu, 日本語 🙂\n", "A cat sat. " + TEXT * 400]
LABELS = ["no", "maybe", "yes"]
TOLERANCE = 0.002
"""Logits run from -11 to 11."""


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    config = {"vocab_size": 30522, "id2label": dict(enumerate(LABELS))}
    save_encoder(folder, saver="AutoModelForSequenceClassification", **config)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).write_bytes((hub_folder(MINILM) / name).read_bytes())
    return folder


@pytest.fixture(scope="module")
def stack(classifier):
    """No request here names a model unless it must, so each has to find the one that can do its task."""
    with serving(classifier, MINILM, CROSS_ENCODER, "--memory", "2GiB") as server:
        yield server


@pytest.fixture(scope="module")
def library():
    from sentence_transformers import CrossEncoder

    return CrossEncoder(str(hub_folder(CROSS_ENCODER)), device="cpu")


@pytest.fixture(scope="module")
def expected(library):
    return library.predict([(QUERY, document) for document in DOCUMENTS], batch_size=1)


def scores(server, queries, documents, **fields):
    return [each["score"] for each in server.post("/score", queries=queries, documents=documents, **fields)["data"]]


def in_order(results, key):
    """Return the scores by their documents' places, after checking that the best came first."""
    values = [each[key] for each in results]
    assert values == sorted(values, reverse=True)
    return [each[key] for each in sorted(results, key=lambda each: each["index"])]


def test_scores_match_the_library_and_so_do_long_pairs(stack, library, expected):
    assert scores(stack, QUERY, DOCUMENTS) == pytest.approx(expected, abs=TOLERANCE)
    pairs = [(TEXT * 9, "A cat sat."), (TEXT * 41, TEXT * 40)]
    answer = stack.post("/v1/score", text_1=[query for query, _ in pairs], text_2=[document for _, document in pairs])
    assert answer["usage"]["prompt_tokens"] == 2 * 512
    assert [each["score"] for each in answer["data"]] == pytest.approx(library.predict(pairs), abs=TOLERANCE)


def test_a_score_has_the_same_bits_alone_and_among_other_requests(stack):
    short = DOCUMENTS[:4]
    alone = [scores(stack, QUERY, document)[0] for document in short]
    with ThreadPoolExecutor(4) as clients:
        assert list(clients.map(lambda shift: scores(stack, QUERY, short[shift:] * 9)[0], range(4))) == alone


def test_coheres_clients(stack, expected):
    best = list(np.argsort(-expected)[:2])
    request = {"model": CROSS_ENCODER, "query": QUERY, "top_n": 2}
    with cohere.ClientV2("unused", base_url=stack.url) as client:
        results = client.rerank(documents=DOCUMENTS, **request).results
        assert [each.index for each in results] == best
        assert [each.relevance_score for each in results] == pytest.approx(expected[best], abs=TOLERANCE)
        [cut] = client.rerank(documents=["a cat sat here"], max_tokens_per_doc=2, **request).results
        assert [cut.relevance_score] == scores(stack, QUERY, "a cat")
        with pytest.raises(cohere.BadRequestError) as refused:
            client.rerank(documents=[], **request)
        assert "documents" in refused.value.body["message"]
    with cohere.Client("unused", base_url=stack.url) as client:
        objects = [{"title": "Cats", "body": text} for text in DOCUMENTS[:2]]
        results = client.rerank(documents=objects, rank_fields=["body"], return_documents=True, **request).results
        assert [each.document.text for each in results] == DOCUMENTS[1::-1]


@pytest.mark.parametrize("path", ["/v1/rerank", "/rerank"])
def test_jinas_and_vllms_shape(stack, expected, path):
    body = {"query": QUERY, "documents": [{"text": DOCUMENTS[0]}, *DOCUMENTS[1:4]], "top_n": 0}
    answer = stack.client.post(stack.url + path, body=body, cast_to=object)
    assert answer["model"] == CROSS_ENCODER
    assert in_order(answer["results"], "relevance_score") == pytest.approx(expected[:4], abs=TOLERANCE)
    assert all(each["document"] == {"text": DOCUMENTS[each["index"]]} for each in answer["results"])
    assert "document" not in stack.post(path, **body, return_documents=False)["results"][0]


def test_teis_rerank_gives_probabilities_unless_scores_are_raw(stack, expected):
    body = {"query": QUERY, "texts": DOCUMENTS[:4]}
    raw = stack.post("/rerank", **body, raw_scores=True, return_text=True)
    assert in_order(raw, "score") == pytest.approx(expected[:4], abs=TOLERANCE)
    assert all(each["text"] == DOCUMENTS[each["index"]] for each in raw)
    probabilities = [{"index": each["index"], "score": pytest.approx(1 / (1 + np.exp(-each["score"])))} for each in raw]
    assert stack.post("/rerank", **body) == probabilities


def test_an_embedding_model_embeds_for_tei_and_scores_by_cosine(stack):
    texts = [QUERY, *DOCUMENTS[:2]]
    vectors = np.array(stack.post("/embed", inputs=texts), np.float32)
    assert vectors.tolist() == [each["embedding"] for each in stack.post("/v1/embeddings", input=texts)["data"]]
    [raw] = np.array(stack.post("/embed", inputs=QUERY, normalize=False))
    assert np.linalg.norm(raw) > 2 and np.allclose(raw / np.linalg.norm(raw), vectors[0], atol=1e-6)
    [short] = stack.post("/embed", inputs=QUERY, dimensions=8)
    assert np.allclose(short, raw[:8] / np.linalg.norm(raw[:8]), atol=1e-6)
    assert scores(stack, QUERY, texts, model=MINILM) == pytest.approx(vectors @ vectors[0], abs=1e-6)


def test_classifying_matches_the_library(stack, classifier):
    import torch
    from sentence_transformers import CrossEncoder

    library = CrossEncoder(str(classifier), device="cpu")
    with torch.no_grad():
        [logits] = library.model(**library.tokenizer(QUERY, return_tensors="pt")).logits
    [result] = stack.post("/classify", input=QUERY)["data"]
    assert result["probs"] == pytest.approx(logits.softmax(0).tolist(), abs=1e-3)
    assert (result["label"], result["num_classes"]) == (LABELS[logits.argmax()], 3)
    raw = stack.post("/classify", input=[QUERY], use_activation=False)["data"][0]["probs"]
    assert raw == pytest.approx(logits.tolist(), abs=1e-2)

    pair = [QUERY, DOCUMENTS[1]]
    batch = stack.post("/predict", inputs=[pair, [QUERY]])
    assert batch == [stack.post("/predict", inputs=pair), stack.post("/predict", inputs=QUERY)]
    for given, row in zip(batch, (library.predict(pair, apply_softmax=True), result["probs"]), strict=True):
        assert given == [{"label": LABELS[i], "score": pytest.approx(row[i], abs=1e-3)} for i in np.argsort(row)[::-1]]


PAIR = {"query": "a", "documents": ["b"]}
LONG = TEXT * 20


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/v1/rerank", {"query": "a"}, "documents"),
        ("/v1/rerank", PAIR | {"documents": ["a", {"image": "x"}]}, "documents[1]"),
        ("/v1/rerank", PAIR | {"documents": ["a"] * 20_000}, "in parts"),
        ("/v1/rerank", PAIR | {"max_chunks_per_doc": 5}, "max_chunks_per_doc"),
        ("/v2/rerank", PAIR | {"truncate_prompt_tokens": 4}, "no room"),
        ("/v2/rerank", PAIR | {"instruction": "a" * 1025}, "1024"),
        ("/score", {"queries": "a", "documents": ["b"] * 8300, "instruction": "a" * 1024}, "instructions"),
        ("/v2/rerank", PAIR | {"instruction": "a", "model": MINILM}, "needs a reranker"),
        ("/rerank", {"query": "a", "texts": [LONG], "truncate": False}, "maximum context length is 512"),
        ("/rerank", PAIR | {"texts": ["a"]}, "both"),
        ("/score", {"queries": ["a", "b"], "documents": ["a", "b", "c"]}, "2 queries for 3"),
        ("/score", {"queries": "a"}, "documents"),
        ("/classify", {"input": LONG}, "maximum context length"),
        ("/classify", {"input": "a", "model": MINILM}, "no labels"),
        ("/embed", {"inputs": []}, "inputs"),
        ("/embed", {"inputs": "a", "prompt_name": "missing"}, "missing"),
        ("/embed", {"inputs": "a", "truncation_direction": "Left"}, "truncation_direction"),
        ("/predict", {"inputs": ["a", "b", "c"]}, "3 texts"),
        ("/v1/embeddings", {"input": "a", "model": CROSS_ENCODER}, "/v1/rerank"),
        ("/v1/chat/completions", {"messages": HELLO, "model": CROSS_ENCODER}, "/v1/rerank"),
    ],
)
def test_each_api_refuses_in_its_own_shape(stack, path, body, cause):
    response = stack.http.post(path, json=body)
    assert response.status_code == 400
    error = response.json()
    if path in ("/rerank", "/embed", "/predict"):
        assert error.keys() == {"error", "error_type"} and cause in error["error"]
    elif path.endswith("/rerank"):
        assert cause in error["message"] == error["detail"] == error["error"]["message"]
    else:
        assert cause in refusal(response)["message"]


def test_each_example_is_answered_as_the_openapi_document_says(stack):
    document = stack.http.get("/openapi.json").json()
    for path in ("/v1/rerank", "/v2/rerank", "/rerank", "/score", "/v1/score", "/classify", "/embed", "/predict"):
        operation = document["paths"][path]["post"]
        answer = stack.post(path, **operation["requestBody"]["content"]["application/json"]["example"])
        schema = operation["responses"]["200"]["content"]["application/json"]["schema"]
        jsonschema.Draft202012Validator(document | schema).validate(answer)


def test_the_python_api_gives_the_servers_scores_for_a_list_longer_than_its_queue(stack):
    documents = DOCUMENTS[:4] * 10
    served = scores(stack, QUERY, documents)
    with LLM(CROSS_ENCODER, max_num_seqs=4, max_queued=1, memory="1GiB") as llm:
        assert llm.score(QUERY, documents) == served
        [best] = llm.rerank(QUERY, documents, top_n=1)
        assert (best.index, best.score, best.document) == (1, served[1], DOCUMENTS[1])
        [result] = llm.classify([(QUERY, DOCUMENTS[1])], raw_scores=True)
        assert result.scores == {result.label: served[1]}
        assert llm.rerank(QUERY, []) == []
        assert llm.score("sit?", documents, instruction="Where did the cat ") == served
        with pytest.raises(InvalidRequest, match="truncate=True"):
            llm.score(QUERY, [*documents, LONG], truncate=False)
        with pytest.raises(InvalidRequest, match="no embeddings"):
            llm.embed("a")


def test_the_python_api_embeds_with_the_models_prompts_as_the_library_does(tmp_path):
    from sentence_transformers import SentenceTransformer

    library = SentenceTransformer(
        str(hub_folder(MINILM)), prompts={"query": "find: ", "document": "text: "}, default_prompt_name="query"
    )
    library.set_pooling_include_prompt(False)
    library.save(str(tmp_path), create_model_card=False)
    assert json.loads((tmp_path / "1_Pooling/config.json").read_text())["include_prompt"] is False
    texts = [QUERY, TEXT * 9]
    with LLM(tmp_path, memory="1GiB") as llm:
        assert np.allclose(llm.embed(texts), library.encode(texts), atol=1e-3)
        assert np.allclose(llm.embed(QUERY, prompt_name="document"), library.encode_document(QUERY), atol=1e-3)
        cosines = library.similarity(library.encode_query(QUERY), library.encode_document(texts))[0].tolist()
        assert llm.score(QUERY, texts) == llm.score(QUERY, texts, prompt_name="query")
        assert llm.score(QUERY, texts) == pytest.approx(cosines, abs=1e-3)
        assert llm.embed([], dimensions=8).shape == (0, 8)
