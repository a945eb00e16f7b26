"""Translates each route's body into a request, and its result into a response."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from forebay.api.openai.embeddings import read_inputs, usage
from forebay.api.retrieval.bodies import Classify, Rerank, RerankEither, ScorePairs, TeiEmbed, TeiPredict
from forebay.api.transport.http.json_post import Answer
from forebay.api.transport.http.responses import Items, Text
from forebay.api.transport.routes import Json
from forebay.runtime.errors import InvalidRequest
from forebay.serving import retrieval
from forebay.serving.generation import Generation
from forebay.serving.service import ModelService


@dataclass
class PooledAnswer(Answer):
    generation: Generation
    write: Callable[[], object]
    """This makes the response. It must not refer to the request's body, whose charge has been released by then."""

    def whole(self) -> object:
        return self.write()


def _answer(result: retrieval.Pooled, held: ExitStack, write: Callable[[], object]) -> Answer:
    return PooledAnswer(held.enter_context(result.generation), write)


async def rerank_v1(service: ModelService, body: Rerank, held: ExitStack) -> Answer:
    """Jina and vLLM return the documents by default."""
    return await _rerank(service, body, held, with_documents=body.return_documents is not False)


async def rerank_v2(service: ModelService, body: Rerank, held: ExitStack) -> Answer:
    return await _rerank(service, body, held, with_documents=body.return_documents is True)


async def rerank_either(service: ModelService, body: RerankEither, held: ExitStack) -> Answer:
    if body.texts is None:
        return await rerank_v1(service, body, held)
    if body.documents is not None:
        raise InvalidRequest("The request has both texts and documents. Leave one out.", "texts")
    kept = body.texts if body.return_text else []
    top_n = body.top_n
    scores = await _score_documents(service, body, body.texts, "texts", kept, probabilities=True)

    def results() -> Iterator[Json]:
        for index, score in retrieval.ranking(scores.values(), top_n):
            yield {"index": index, "score": score} | ({"text": Text([kept[index]])} if kept else {})

    return _answer(scores, held, results)


async def _rerank(service: ModelService, body: Rerank, held: ExitStack, with_documents: bool) -> Answer:
    """One response has the fields that the clients of Jina, Cohere and vLLM each read."""
    documents = body.document_texts()
    kept = documents if with_documents else []
    top_n = body.top_n
    scores = await _score_documents(service, body, documents, "documents", kept)

    def results() -> Iterator[Json]:
        for index, score in retrieval.ranking(scores.values(), top_n):
            document = {"document": {"text": Text([kept[index]])}} if kept else {}
            yield {"index": index, "relevance_score": score, **document}

    def write() -> Json:
        meta = {"tokens": {"input_tokens": scores.tokens}}
        return _envelope("rerank", service, scores) | {"results": results(), "meta": meta}

    return _answer(scores, held, write)


async def _score_documents(
    service: ModelService,
    body: Rerank,
    documents: Sequence[str],
    field: str,
    kept: Sequence[str],
    probabilities: bool = False,
) -> retrieval.PairScores:
    """The texts in `kept` go into the response, so they stay charged until that has been sent."""
    request = body.request(service, retrieval.make_pairs([body.query], documents, field), field)
    request = replace(request, kept_bytes=sys.getsizeof(kept) + sum(map(sys.getsizeof, kept)))
    return await retrieval.score(service, request, body.raw, probabilities)


async def score(service: ModelService, body: ScorePairs, held: ExitStack) -> Answer:
    scores = await retrieval.score(service, body.request(service, *body.pairs()), body.raw)

    def write() -> Json:
        data = ({"index": index, "object": "score", "score": value} for index, value in enumerate(scores.values()))
        return _envelope("score", service, scores) | {"data": Items(data)}

    return _answer(scores, held, write)


async def classify(service: ModelService, body: Classify, held: ExitStack) -> Answer:
    request = body.request(service, read_inputs(body.input, "input"), "input", truncates=False)
    request = replace(request, add_special_tokens=body.add_special_tokens is not False)
    result = await retrieval.classify(service, request, body.raw)
    labels = result.head.labels

    def data() -> Iterator[Json]:
        for index, row in enumerate(result.rows()):
            yield {"index": index, "label": labels[row.index(max(row))], "probs": row, "num_classes": len(row)}

    return _answer(result, held, lambda: _envelope("classify", service, result) | {"data": Items(data())})


async def embed(service: ModelService, body: TeiEmbed, held: ExitStack) -> Answer:
    request = body.request(service, read_inputs(body.inputs, "inputs"), "inputs")
    result = await retrieval.embed(service, request, body.dimensions, normalize=body.normalize is not False)
    return _answer(result, held, lambda: Items(vector.tolist() for vector in result.vectors()))


async def predict(service: ModelService, body: TeiPredict, held: ExitStack) -> Answer:
    inputs, is_batch = body.batch()
    result = await retrieval.classify(service, body.request(service, inputs, "inputs"), body.raw)
    labels = result.head.labels

    def predictions() -> Iterator[list[Json]]:
        for row in result.rows():
            yield [{"label": labels[index], "score": value} for index, value in retrieval.ranking(row, None)]

    return _answer(result, held, lambda: Items(predictions() if is_batch else next(predictions())))


def _envelope(kind: str, service: ModelService, result: retrieval.Pooled) -> Json:
    return {
        "id": f"{kind}-{result.generation.id}",
        "object": "list",
        "created": result.generation.created,
        "model": service.name,
        "usage": usage(result),
    }
