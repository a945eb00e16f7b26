"""The types of the responses. They only describe them in the OpenAPI document."""

from typing import Literal

from msgspec import Struct

from forebay.api.openai.schemas import OpenAIError


class PooledResult(Struct):
    id: str
    object: Literal["list"]
    created: int
    model: str
    usage: dict[str, int]


class RerankItem(Struct):
    index: int
    relevance_score: float
    document: dict[str, str] = {}


class RerankResult(PooledResult):
    results: list[RerankItem]
    meta: dict[str, dict[str, int]]


class ScoreItem(Struct):
    index: int
    object: Literal["score"]
    score: float


class ScoreResult(PooledResult):
    data: list[ScoreItem]


class ClassifyItem(Struct):
    index: int
    label: str
    probs: list[float]
    num_classes: int


class ClassifyResult(PooledResult):
    data: list[ClassifyItem]


class TeiRank(Struct):
    index: int
    score: float
    text: str = ""


class TeiPrediction(Struct):
    label: str
    score: float


class RerankError(OpenAIError):
    message: str
    detail: str


class TeiError(Struct):
    error: str
    error_type: str
