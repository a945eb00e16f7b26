"""The calls of `LLM` that embed, rerank, score and classify."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, TypeVar

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from forebay.config.validation import check_text, typed
from forebay.library.host import Host
from forebay.serving import retrieval
from forebay.serving.charges import POOLED_SEQUENCE_BYTES, POOLED_VALUE_BYTES, PROMPT_TOKEN_BYTES
from forebay.serving.request import ModelInput, ModelRequest, Pair, Pooling, Quirks
from forebay.serving.service import ModelService

T = TypeVar("T")
R = TypeVar("R", bound=retrieval.Pooled)
Positive = Annotated[int, Meta(ge=1)]
PARTS_AT_ONCE = 2
"""A long list runs in parts. The engine has the next part while the last is read and another is tokenized."""


@dataclass(frozen=True)
class RankedDocument:
    index: int
    """The document's place in the list that was given."""
    score: float
    document: str


@dataclass(frozen=True)
class Classification:
    label: str
    """The label that has the highest score."""
    scores: dict[str, float]


class RetrievalCalls:
    """Each call takes a list of any length. An input that is too long is truncated, unless `truncate` is false."""

    _host: Host

    def embed(
        self,
        texts: str | Sequence[str],
        *,
        prompt_name: str | None = None,
        instruction: str | None = None,
        dimensions: int | None = None,
        normalize: bool | None = None,
        truncate: bool = True,
    ) -> NDArray[np.float32]:
        """Return a text's vector, or a matrix with a row for each text in a list."""
        dimensions = typed("dimensions", dimensions, Positive | None)
        submit = partial(retrieval.embed, dimensions=dimensions, normalize=typed("normalize", normalize, bool | None))
        request = self._request(_read_texts("texts", texts), "texts", prompt_name, instruction, truncate)
        vectors = self._run(request, submit, retrieval.Embeddings.vectors)
        if not vectors:
            head = retrieval.pooling_head(self._host.service)
            return np.empty((0, dimensions or head.default_dimensions or head.outputs), np.float32)
        matrix = np.stack(vectors)
        return matrix[0] if isinstance(texts, str) else matrix

    def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        *,
        prompt_name: str | None = None,
        instruction: str | None = None,
        raw_scores: bool = False,
        truncate: bool = True,
    ) -> list[float]:
        """Score one query against every document, or each query against the document at its place."""
        pairs = retrieval.make_pairs(_read_texts("queries", queries), _read_texts("documents", documents), "documents")
        submit = partial(retrieval.score, raw=typed("raw_scores", raw_scores, bool))
        request = self._request(pairs, "documents", prompt_name, instruction, truncate)
        return self._run(request, submit, retrieval.PairScores.values)

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        top_n: int | None = None,
        prompt_name: str | None = None,
        instruction: str | None = None,
        raw_scores: bool = False,
        truncate: bool = True,
    ) -> list[RankedDocument]:
        """Return the best `top_n` documents, or all of them, best first."""
        query = typed("query", query, str)
        texts = _read_texts("documents", documents)
        top_n = typed("top_n", top_n, Positive | None)
        scores = self.score(
            query, texts, prompt_name=prompt_name, instruction=instruction, raw_scores=raw_scores, truncate=truncate
        )
        return [RankedDocument(index, score, texts[index]) for index, score in retrieval.ranking(scores, top_n)]

    def classify(
        self, inputs: str | Sequence[str | tuple[str, str]], *, raw_scores: bool = False, truncate: bool = True
    ) -> list[Classification]:
        """Give the probabilities of the labels for a text, or for each text or pair in a list."""
        given = typed("inputs", [inputs] if isinstance(inputs, str) else inputs, list[str | tuple[str, str]])
        batch = [_read_input(each) for each in given]
        submit = partial(retrieval.classify, raw=typed("raw_scores", raw_scores, bool))
        return self._run(self._request(batch, "inputs", None, None, truncate), submit, _classifications)

    def _request(
        self, inputs: Sequence[ModelInput], field: str, prompt_name: object, instruction: object, truncate: object
    ) -> ModelRequest:
        task = Pooling(
            prompt_name=typed("prompt_name", prompt_name, str | None),
            instruction=typed("instruction", instruction, str | None),
        )
        check_text("instruction", task.instruction or "")
        return ModelRequest(
            inputs=inputs,
            task=task,
            truncate_to=self._host.service.limits.max_model_len if typed("truncate", truncate, bool) else None,
            when_full="wait",
            quirks=Quirks(input_field=field, truncation_setting="truncate=True"),
        )

    def _run(
        self,
        request: ModelRequest,
        submit: Callable[[ModelService, ModelRequest], Awaitable[R]],
        read: Callable[[R], Iterable[T]],
    ) -> list[T]:
        service = self._host.service
        size = _part_size(service)

        async def run_part(start: int) -> list[T]:
            result = await submit(service, replace(request, inputs=request.inputs[start : start + size]))
            with result.generation:
                await result.generation.finished()
                return list(read(result))

        async def run_all() -> list[T]:
            results: list[T] = []
            running: deque[asyncio.Task[list[T]]] = deque()
            try:
                for start in range(0, len(request.inputs), size):
                    running.append(asyncio.create_task(run_part(start)))
                    if len(running) == PARTS_AT_ONCE:
                        results += await running.popleft()
                while running:
                    results += await running.popleft()
            finally:
                for part in running:
                    part.cancel()
                await asyncio.gather(*running, return_exceptions=True)
            return results

        return self._host.call(run_all)


def _part_size(service: ModelService) -> int:
    """Return how many inputs one request can always take. An embedding model makes two sequences of a pair."""
    queue_bytes = POOLED_SEQUENCE_BYTES + PROMPT_TOKEN_BYTES * service.limits.max_model_len + retrieval.COMPARED_BYTES
    output_bytes = POOLED_VALUE_BYTES * retrieval.pooling_head(service).outputs
    ledger = service.ledger
    sequences = min(service.capacity, ledger["queue"].largest // queue_bytes, ledger["output"].largest // output_bytes)
    return max(1, sequences // (2 * PARTS_AT_ONCE))


def _read_texts(name: str, given: object) -> list[str]:
    texts: list[str] = typed(name, [given] if isinstance(given, str) else given, list[str])
    for text in texts:
        check_text(name, text)
    return texts


def _read_input(given: str | tuple[str, str]) -> ModelInput:
    texts = _read_texts("inputs", given)
    return texts[0] if isinstance(given, str) else Pair(*texts)


def _classifications(result: retrieval.Classifications) -> Iterable[Classification]:
    labels = result.head.labels
    for row in result.rows():
        yield Classification(labels[row.index(max(row))], dict(zip(labels, row, strict=True)))
