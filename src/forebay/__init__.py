"""Forebay, an inference server for language models. The names in `__all__` are public, and every module is internal."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from forebay.backends.scores import Score
    from forebay.library.batch_manager import BatchManager, BatchManagerStatus
    from forebay.library.executor import Executor
    from forebay.library.handle import Handle
    from forebay.library.llm import LLM, Conversation
    from forebay.library.outputs import Output, Piece, RequestStatus
    from forebay.library.perf_metrics import PerfMetrics, Samples
    from forebay.library.requests import FinishReason, Request, Response, Result
    from forebay.library.retrieval import Classification, RankedDocument
    from forebay.library.statistics import IterationStats, RequestStage, RequestStats, RequestStatsPerIteration
    from forebay.library.streaming import StreamStatus, TokenStreamer
    from forebay.library.world_config import WorldConfig
    from forebay.runtime.errors import Closed, EngineFailure, ForebayError, InvalidRequest, Overloaded, StartupError
    from forebay.serving.sampling import Sampling

__version__ = "0.2.0"

_HOMES = {
    "backends.scores": ["Score"],
    "library.batch_manager": ["BatchManager", "BatchManagerStatus"],
    "library.executor": ["Executor"],
    "library.handle": ["Handle"],
    "library.llm": ["LLM", "Conversation"],
    "library.outputs": ["Output", "Piece", "RequestStatus"],
    "library.perf_metrics": ["PerfMetrics", "Samples"],
    "library.requests": ["FinishReason", "Request", "Response", "Result"],
    "library.retrieval": ["Classification", "RankedDocument"],
    "library.statistics": ["IterationStats", "RequestStage", "RequestStats", "RequestStatsPerIteration"],
    "library.streaming": ["StreamStatus", "TokenStreamer"],
    "library.world_config": ["WorldConfig"],
    "runtime.errors": ["Closed", "EngineFailure", "ForebayError", "InvalidRequest", "Overloaded", "StartupError"],
    "serving.sampling": ["Sampling"],
}
__all__ = [
    "LLM",
    "BatchManager",
    "BatchManagerStatus",
    "Classification",
    "Closed",
    "Conversation",
    "EngineFailure",
    "Executor",
    "FinishReason",
    "ForebayError",
    "Handle",
    "InvalidRequest",
    "IterationStats",
    "Output",
    "Overloaded",
    "PerfMetrics",
    "Piece",
    "RankedDocument",
    "Request",
    "RequestStage",
    "RequestStats",
    "RequestStatsPerIteration",
    "RequestStatus",
    "Response",
    "Result",
    "Samples",
    "Sampling",
    "Score",
    "StartupError",
    "StreamStatus",
    "TokenStreamer",
    "WorldConfig",
    "__version__",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Import a public name on its first use, so that `import forebay` is quick."""
        for home, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"forebay.{home}"), name)
        raise AttributeError(f"module 'forebay' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
