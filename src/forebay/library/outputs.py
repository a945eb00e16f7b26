"""The values that `LLM` returns."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Literal

from forebay.backends.scores import Score
from forebay.library.perf_metrics import PerfMetrics

Reason = Literal["stop", "length", "stopped", "tool_calls", "cancelled"]


class RequestStatus(Enum):
    RUNNING = "running"
    """This includes a request that is waiting for its turn."""
    FINISHED = "finished"
    STOPPED = "stopped"
    CANCELLED = "cancelled"
    FAILED = "failed"


@dataclass(frozen=True, slots=True)
class Piece:
    """One more token, and the text that is now certain, which may be none. Only a last piece may lack a token."""

    text: str
    token_id: int | None
    logprob: Score | None = None
    finish_reason: Reason | None = None
    choice: int = 0


@dataclass(frozen=True)
class Output:
    text: str
    token_ids: list[int]
    finish_reason: Reason
    """This is how generation finished, or else "stopped", "tool_calls" or "cancelled" if the caller cut it short."""
    stop_reason: str | int | None
    """The request's stop string or stop token id that finished the output, if one did."""
    logprobs: list[Score] | None = field(repr=False)
    prompt_token_ids: list[int] = field(repr=False)
    prompt_logprobs: list[Score] | None = field(repr=False)
    """There is a score for each prompt token after the first."""
    cached_tokens: int = field(compare=False)
    drafted_tokens: int = field(compare=False)
    accepted_tokens: int = field(compare=False)
    others: tuple["Output", ...] = ()
    """The choices after this one, if `n` is above 1."""
    content: str = field(default="", repr=False)
    """The text without its reasoning and tool calls."""
    reasoning: str | None = field(default=None, repr=False)
    tool_calls: list[dict[str, Any]] = field(default_factory=list, compare=False, repr=False)
    """The calls in the form that a chat's message holds them, with random ids."""
    score: float | None = None
    """A beam's `cumulative_logprob`, divided by its length to the power of `length_penalty`."""
    cumulative_logprob: float | None = field(default=None, repr=False)
    """The log probability of the whole output. A beam always has it, and any other output needs `logprobs`."""
    perf_metrics: PerfMetrics = field(default=PerfMetrics(), compare=False, repr=False)
    draft_metrics: PerfMetrics = field(default=PerfMetrics(), compare=False, repr=False)
    """The same for the draft model's forward passes, each of which drafts one token."""
