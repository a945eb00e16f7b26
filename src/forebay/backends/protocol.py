"""The seam between the engine and a device: a step's chunks go in, and tokens come back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import msgspec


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
    typical_p: float = 1.0
    seed: int = 0


@dataclass(frozen=True, slots=True)
class Draw:
    """Choose the token that follows the sequence. It is scored, with `top` alternatives, unless that is None."""

    sampler: Sampler
    prompt_length: int
    banned: Sequence[int] = ()
    top: int | None = None
    final: bool = False
    """Score by the distribution that it was drawn from, not by the model's own."""
    favoured: Sequence[int] = ()
    favour: float = 0
    """Each favoured logit grows by this multiple of its own size."""
    unseen: int = 0
    """Leading tokens that only hold places, which no penalty counts."""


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
    embeddings: bytes = b""
    """Rows of float32 that stand in for the embeddings of the chunk's first tokens."""


@dataclass(slots=True)
class Outcome:
    """What a chunk produced. A token is None if none was drawn, and `finite` is False if logits were NaN or inf."""

    scores: bytearray = field(default_factory=bytearray)
    """Packed, as is `score`; see `scores.py`."""
    token: int | None = None
    score: bytes = b""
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

    def keep_pages(self, count: int, moves: Mapping[int, int]) -> None:
        """Copy each moved page to its new place, then hand back the memory of all but the first `count`.

        The others stay usable, with their content lost.
        """
        ...
