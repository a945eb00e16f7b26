"""Embedding, scoring and classifying, for every API.

Each function checks that the model can do the task, and submits a request whose task is a `Pooling`. Enter the result's
`generation` at once, as with `ModelService.submit`, and read the result once that has finished.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from forebay.models.pooling import PoolingHead, Vector
from forebay.runtime.errors import InvalidRequest
from forebay.serving.generation import Generation
from forebay.serving.request import ModelRequest, Pair, Pooling
from forebay.serving.service import ModelService

COMPARED_BYTES = 256
"""A pair that an embedding model scores takes this much beside its texts, for its places and its score."""


@dataclass(frozen=True)
class Pooled:
    generation: Generation
    head: PoolingHead
    """The model's head, with the normalization or the activation that the request asked for."""

    @property
    def tokens(self) -> int:
        return sum(len(output.prompt) for output in self.generation.outputs)

    def _output(self, index: int) -> Vector:
        return np.frombuffer(self.generation.outputs[index].vector, np.float32)


@dataclass(frozen=True)
class Embeddings(Pooled):
    dimensions: int | None
    finished_by_engine: bool
    """Whether the engine's vectors are the result. Normalizing them a second time could change their last bits."""

    def vectors(self) -> Iterator[Vector]:
        for index in range(len(self.generation.outputs)):
            vector = self._output(index)
            yield vector if self.finished_by_engine else self.head.finish(vector[: self.dimensions])


@dataclass(frozen=True)
class Classifications(Pooled):
    def rows(self) -> Iterator[list[float]]:
        """Yield each input's value for every label, in the order of `head.labels`."""
        for index in range(len(self.generation.outputs)):
            yield self.head.activate(self._output(index)).tolist()


@dataclass(frozen=True)
class PairScores(Pooled):
    compared: Sequence[tuple[int, int]] = ()
    """With an embedding model, these are the places of each pair's two texts among the outputs."""

    def values(self) -> list[float]:
        """Return each pair's score."""
        if self.compared:
            kept = slice(self.head.default_dimensions)
            return [_cosine(self._output(first)[kept], self._output(second)[kept]) for first, second in self.compared]
        logits = np.frombuffer(b"".join(output.vector for output in self.generation.outputs), np.float32)
        scores: list[float] = self.head.activate(logits[:, None])[:, 0].tolist()
        return scores


def ranking(scores: Sequence[float], top_n: int | None) -> list[tuple[int, float]]:
    """Return the index and the score of the best `top_n`, or of all, best first. Equal scores keep their order."""
    return sorted(enumerate(scores), key=lambda each: -each[1])[: top_n or None]


async def embed(
    service: ModelService, request: ModelRequest, dimensions: int | None = None, normalize: bool | None = None
) -> Embeddings:
    """Without `dimensions` or `normalize`, the model's own setting applies."""
    head = pooling_head(service)
    if head.labels:
        raise InvalidRequest("This model gives scores, and no embeddings. Use /v1/rerank or /classify.", "model")
    if dimensions and dimensions > head.outputs:
        raise InvalidRequest(f"dimensions is {dimensions}, but this model has {head.outputs}. Lower it.", "dimensions")
    dimensions = dimensions or head.default_dimensions
    normalize = head.normalized if normalize is None else normalize
    generation = await service.submit(replace(request, task=replace(_task(request), raw=not normalize)))
    finished_by_engine = not dimensions and (head.normalized or not normalize)
    return Embeddings(generation, replace(head, normalized=normalize), dimensions, finished_by_engine)


async def classify(service: ModelService, request: ModelRequest, raw: bool = False) -> Classifications:
    """Find the probabilities of each text's or pair's labels, or with `raw` their logits."""
    head = pooling_head(service)
    if not head.labels:
        raise InvalidRequest("This model gives embeddings, and has no labels. Serve a classifier.", "model")
    return Classifications(await service.submit(request), _activated(head, raw, probabilities=True))


async def score(
    service: ModelService, request: ModelRequest, raw: bool = False, probabilities: bool = False
) -> PairScores:
    """Score pairs with a reranker, or by the cosine of their texts with an embedding model.

    A reranker's logit gets the activation that its checkpoint names, or none with `raw`, or a sigmoid with
    `probabilities`.
    """
    head = pooling_head(service)
    if len(head.labels) > 1:
        raise InvalidRequest(f"This model has {len(head.labels)} labels, not one score. Use /classify.", "model")
    if head.labels:
        return PairScores(await service.submit(request), _activated(head, raw, probabilities))

    task = _task(request)
    limit = request.truncate_to or service.limits.max_model_len
    for name, given in (
        ("instruction", task.instruction is not None),
        ("max_tokens_per_query", (task.max_query_tokens or limit) < limit),
        ("max_tokens_per_doc", (task.max_document_tokens or limit) < limit),
    ):
        if given:
            raise InvalidRequest(f"{name} needs a reranker, and this is an embedding model. Leave it out.", name)
    if request.when_full == "refuse":  # Pairs that repeat make few sequences, but each needs its cosine.
        service.check_capacity(len(request.inputs), request.quirks.input_field)
    pairs = [pair for pair in request.inputs if isinstance(pair, Pair)]
    queries = dict(zip(dict.fromkeys(pair.query for pair in pairs), count()))
    documents = dict(zip(dict.fromkeys(pair.document for pair in pairs), count(len(queries))))
    compared = [(queries[pair.query], documents[pair.document]) for pair in pairs]
    texts = replace(
        request,
        inputs=[*queries, *documents],
        task=replace(task, query_count=len(queries)),
        kept_bytes=request.kept_bytes + COMPARED_BYTES * len(compared),
    )
    return PairScores(await service.submit(texts), head, compared)


def make_pairs(queries: Sequence[str], documents: Sequence[str], field: str) -> list[Pair]:
    """Pair one query with every document, or each query with the document at its place."""
    if len(queries) == 1:
        return [Pair(queries[0], document) for document in documents]
    if len(queries) != len(documents):
        raise InvalidRequest(
            f"There are {len(queries)} queries for {len(documents)} documents. Give one query, or one for each.", field
        )
    return list(map(Pair, queries, documents))


def pooling_head(service: ModelService) -> PoolingHead:
    service.limits.check_task(pooling=True)
    assert service.limits.pooling
    return service.limits.pooling


def _task(request: ModelRequest) -> Pooling:
    assert isinstance(request.task, Pooling)
    return request.task


def _activated(head: PoolingHead, raw: bool, probabilities: bool) -> PoolingHead:
    if raw:
        return replace(head, activation="identity")
    if probabilities and head.activation == "identity":
        return replace(head, activation="sigmoid" if len(head.labels) == 1 else "softmax")
    return head


def _cosine(first: Vector, second: Vector) -> float:
    """This avoids BLAS, whose threads would compete with the engine's."""
    lengths = np.sqrt(np.square(first, dtype=float).sum() * np.square(second, dtype=float).sum())
    return float(np.multiply(first, second, dtype=float).sum() / max(lengths, 1e-24))
