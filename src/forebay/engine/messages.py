"""What crosses the process boundary: token ids and numbers, as length-prefixed msgpack. No text does."""

from typing import Literal

import msgspec

from forebay.backends.protocol import Sampler, Score
from forebay.memory.plan import MemoryPlan

LENGTH_BYTES = 4
Finish = Literal["stop", "length", "error"]


class Start(msgspec.Struct, frozen=True, tag=True):
    folder: str
    memory: int
    threads: int
    dtype: str | None
    max_model_len: int | None
    max_num_seqs: int
    release_after: float


class Submit(msgspec.Struct, frozen=True, tag=True):
    """One sequence. The sender has checked it: the engine trusts every id and length."""

    id: int
    prompt: list[int]
    max_tokens: int
    sampler: Sampler = Sampler()
    min_tokens: int = 0
    stop_ids: tuple[int, ...] = ()
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    priority: int = 0
    cache_salt: str = ""


class Cancel(msgspec.Struct, frozen=True, tag=True):
    id: int


class Ready(msgspec.Struct, frozen=True, tag=True):
    plan: MemoryPlan
    step_seconds: float
    """Of a step with one token."""


class Failed(msgspec.Struct, frozen=True, tag=True):
    message: str


class Update(msgspec.Struct, array_like=True):
    """What one step added to a sequence. Prompt scores start from the second token and arrive in order."""

    id: int
    tokens: list[int]
    scores: list[Score]
    prompt_scores: list[Score]
    finish: Finish | None
    cached_tokens: int
    admitted_at: float
    """On the monotonic clock, which processes share."""


class Report(msgspec.Struct, frozen=True, tag=True):
    """Sent after every step, and after any other change, so it doubles as the engine's heartbeat."""

    updates: list[Update] = []
    running: int = 0
    waiting: int = 0
    pages_held: int = 0
    preemptions: int = 0
    step_seconds: float = 0


def frame(message: object) -> bytes:
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(LENGTH_BYTES) + body
