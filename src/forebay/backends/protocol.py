"""The seam between the engine and a device: a step's chunks go in, and tokens come back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import msgspec

MAX_TOP_LOGPROBS = 20


class Sampler(msgspec.Struct, frozen=True):
    """How logits become a token, in the order applied. The noise is a function of seed, position and token id."""

    logit_bias: dict[int, float] = {}
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    temperature: float = 1.0
    min_p: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0


class Score(msgspec.Struct, frozen=True, array_like=True):
    """A token's log probability under the model's own distribution, its rank from 1, and the likeliest tokens."""

    logprob: float
    rank: int
    top: list[tuple[int, float]]


@dataclass(frozen=True, slots=True)
class Draw:
    """Choose the token that follows the sequence. It is scored, with `top` alternatives, unless that is None."""

    sampler: Sampler
    prompt_length: int
    banned: Sequence[int] = ()
    top: int | None = None


@dataclass(frozen=True, slots=True)
class Chunk:
    """Compute tokens[start:end] of one sequence, whose KV lives in `pages`.

    At each of the `scored` positions, also score the token that follows it, with `scored_top` alternatives.
    """

    tokens: Sequence[int]
    start: int
    end: int
    pages: Sequence[int]
    draw: Draw | None = None
    scored: range = range(0)
    scored_top: int = 0


@dataclass(slots=True)
class Outcome:
    """What a chunk produced. A token is None if none was drawn, and `finite` is False if logits were NaN or inf."""

    scores: list[Score]
    token: int | None = None
    score: Score | None = None
    finite: bool = True


@dataclass(frozen=True)
class Costs:
    """Amounts of arithmetic, where taking one token through the layers' weights counts as 1."""

    attention: float
    """For each earlier token that it attends to."""
    logits: float
    """For its row of logits."""


class Backend(Protocol):
    page_tokens: int
    step_tokens: int
    """The most tokens in one step."""
    costs: Costs

    def run(self, chunks: Sequence[Chunk]) -> list[Outcome]: ...

    def release_pages(self, pages: range) -> None:
        """Hand the pages' memory back to the system. They stay usable, with their content lost."""
        ...
