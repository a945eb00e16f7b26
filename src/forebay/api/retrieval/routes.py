"""The table of the retrieval routes, and the shapes of their errors."""

from dataclasses import replace

from forebay.api.openai.protocol import OPENAI
from forebay.api.retrieval import handlers, schemas
from forebay.api.retrieval.bodies import Classify, Rerank, RerankEither, ScorePairs, TeiEmbed, TeiPredict
from forebay.api.transport.access import AccessLevel
from forebay.api.transport.http.json_post import LLM_REQUEST, ModelApi, Translate, json_post
from forebay.api.transport.http.router import STATUSES, HttpRoute
from forebay.api.transport.routes import HttpProtocol, Json, Operation
from forebay.runtime.errors import ForebayError

TEI_ERROR_TYPES = {429: "Overloaded", 500: "Backend", 503: "Unhealthy"}


def _rerank_error(error: ForebayError) -> Json:
    """Cohere's clients read `message`, Jina's read `detail`, and vLLM's read `error`."""
    body: Json = OPENAI.error_body(error)
    message = body["error"]["message"]
    return {"message": message, "detail": message, **body}


def _tei_error(error: ForebayError) -> Json:
    message = OPENAI.error_body(error)["error"]["message"]
    return {"error": message, "error_type": TEI_ERROR_TYPES.get(STATUSES[error.code], "Validation")}


RERANK = replace(
    OPENAI,
    name="Rerank",
    error_body=_rerank_error,
    error_type=schemas.RerankError,
    prefix="/v2/rerank",
    refine_schemas=lambda _: None,
)
# The prefix is that of TEI's /embed_all and /embed_sparse, which Forebay lacks.
TEI = replace(RERANK, name="TEI", error_body=_tei_error, error_type=schemas.TeiError, prefix="/embed_")

# A request that names no model goes to the first model that has one of these tasks, in this order.
SCORERS = "rerank", "embedding"
CLASSIFIERS = "classify", "rerank"
EMBEDDERS = ("embedding",)


def _route(
    path: str, translate: Translate, protocol: HttpProtocol, tasks: tuple[str, ...], operation: Operation
) -> HttpRoute[ModelApi]:
    return json_post(path, translate, AccessLevel.WORK, protocol, operation, span_name=LLM_REQUEST, tasks=tasks)


_RERANK = Operation(
    "Rank documents for a query", schemas.RerankResult, Rerank, example={"query": "Cats", "documents": ["A cat sat."]}
)
_RERANK_EITHER = replace(_RERANK, response=schemas.RerankResult | list[schemas.TeiRank], body=RerankEither)
_SCORE = Operation("Score pairs", schemas.ScoreResult, ScorePairs, example={"queries": "Cats", "documents": "A cat"})
_CLASSIFY = Operation("Classify texts", schemas.ClassifyResult, Classify, example={"input": "Hello"})
_EMBED = Operation("Embed texts", list[list[float]], TeiEmbed, example={"inputs": "Hello"})
_PREDICT = Operation(
    "Classify texts or pairs",
    list[schemas.TeiPrediction | list[schemas.TeiPrediction]],
    TeiPredict,
    example={"inputs": "Hello"},
)
ROUTES = [
    _route("/v1/rerank", handlers.rerank_v1, RERANK, SCORERS, _RERANK),
    _route("/v2/rerank", handlers.rerank_v2, RERANK, SCORERS, _RERANK),
    _route("/rerank", handlers.rerank_either, TEI, SCORERS, _RERANK_EITHER),
    _route("/score", handlers.score, OPENAI, SCORERS, _SCORE),
    _route("/v1/score", handlers.score, OPENAI, SCORERS, _SCORE),
    _route("/classify", handlers.classify, OPENAI, CLASSIFIERS, _CLASSIFY),
    _route("/embed", handlers.embed, TEI, EMBEDDERS, _EMBED),
    _route("/predict", handlers.predict, TEI, CLASSIFIERS, _PREDICT),
]
