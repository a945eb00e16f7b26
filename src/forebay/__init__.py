"""Forebay, an inference server for language models. The names in `__all__` are public, and every module is internal."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from forebay.backends.scores import Score
    from forebay.embed.batch_manager import BatchManager, BatchManagerStatus
    from forebay.embed.executor import Executor
    from forebay.embed.handle import Handle
    from forebay.embed.llm import LLM, Conversation
    from forebay.embed.outputs import Output, Piece, RequestStatus
    from forebay.embed.requests import FinishReason, Request, Response, Result
    from forebay.embed.statistics import IterationStats, RequestStage, RequestStats, RequestStatsPerIteration
    from forebay.embed.streaming import StreamStatus, TokenStreamer
    from forebay.errors import Closed, EngineFailure, ForebayError, InvalidRequest, Overloaded, StartupError
    from forebay.serving.sampling import Sampling

__version__ = "0.1.0"

_HOMES = {
    "backends.scores": ["Score"],
    "embed.batch_manager": ["BatchManager", "BatchManagerStatus"],
    "embed.executor": ["Executor"],
    "embed.handle": ["Handle"],
    "embed.llm": ["LLM", "Conversation"],
    "embed.outputs": ["Output", "Piece", "RequestStatus"],
    "embed.requests": ["FinishReason", "Request", "Response", "Result"],
    "embed.statistics": ["IterationStats", "RequestStage", "RequestStats", "RequestStatsPerIteration"],
    "embed.streaming": ["StreamStatus", "TokenStreamer"],
    "errors": ["Closed", "EngineFailure", "ForebayError", "InvalidRequest", "Overloaded", "StartupError"],
    "serving.sampling": ["Sampling"],
}
__all__ = [
    "LLM",
    "BatchManager",
    "BatchManagerStatus",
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
    "Piece",
    "Request",
    "RequestStage",
    "RequestStats",
    "RequestStatsPerIteration",
    "RequestStatus",
    "Response",
    "Result",
    "Sampling",
    "Score",
    "StartupError",
    "StreamStatus",
    "TokenStreamer",
    "__version__",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Each is imported on first use, so that `import forebay` is quick."""
        if homes := [home for home, names in _HOMES.items() if name in names]:
            return getattr(import_module(f"forebay.{homes[0]}"), name)
        raise AttributeError(f"module 'forebay' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
