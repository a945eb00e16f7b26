"""What a door asks for, and the checks that keep anything wrong with it from the engine."""

import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from forebay.backends.protocol import Sampler
from forebay.backends.scores import MOST_ALTERNATIVES
from forebay.engine.messages import Ids, Submit, Words
from forebay.errors import InvalidRequest
from forebay.models.files import GenerationConfig
from forebay.models.pooling import Pooling
from forebay.text.grammars import Constraint, Grammar, Kind
from forebay.text.replies import Style
from forebay.values import WrongType, check_text, retype

INT64 = -(2**63), 2**63 - 1
BOUNDS: dict[str, tuple[float, float]] = {
    "n": (1, 128),
    "max_tokens": (0, math.inf),
    "min_tokens": (0, math.inf),
    "temperature": (0, 100),
    "top_p": (0, 1),
    "top_k": (-1, INT64[1]),
    "min_p": (0, 1),
    "typical_p": (0, 1),
    "seed": (INT64[0], 2**64 - 1),
    "repetition_penalty": (0.01, 100),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
    "logprobs": (0, MOST_ALTERNATIVES),
    "prompt_logprobs": (0, MOST_ALTERNATIVES),
    "priority": INT64,
}
# These cost time at every step, which other requests would pay for too.
MOST_ITEMS = {"stop": 64, "stop_token_ids": 1024, "logit_bias": 1024, "cache_salt": 1024}
MOST_ITEMS |= {"stop_words_ids": 1024, "bad_words_ids": 1024}
LONGEST_STOP, LONGEST_WORD = 1024, 32
MOST_BIAS = 100


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How to continue a prompt. A setting left as None comes from the model's generation config."""

    n: int = 1
    max_tokens: int | None = None
    lower_max_tokens: bool = False
    """Make do with what the context has left, where that is less than max_tokens."""
    min_tokens: int = 0
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    typical_p: float = 1
    seed: int | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float = 0
    presence_penalty: float = 0
    end_penalty: tuple[int, float] | None = None
    """After this many tokens, end tokens are favoured by a further factor of this for each token."""
    logit_bias: dict[int, float] = field(default_factory=dict)
    stop: Sequence[str] = ()
    """One string is taken as a list of one."""
    stop_token_ids: Sequence[int] = ()
    stop_words_ids: Sequence[Sequence[int]] = ()
    """Runs of ids that end the output, and stay in it."""
    bad_words_ids: Sequence[Sequence[int]] = ()
    """Runs of ids that are never completed."""
    limits_first: bool = False
    """Stop strings count from the token that reaches min_tokens, and not in one that ends the sequence anyway."""
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    include_stop_token_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None
    final_scores: bool = False
    """Score generated tokens by the distribution that they were drawn from, not by the model's own."""
    prompt_logprobs: int | None = None
    score_soft_prompt: bool = False
    """Score a soft prompt's places too, as if they held the padding token."""
    priority: int = 0
    cache_salt: str = ""
    lora: str | None = None
    """The name of a LoRA adapter."""
    json_schema: dict[str, Any] | bool | str | None = None
    """The output is JSON that is valid under this schema, which may be given as text."""
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    """In Lark or GBNF."""
    constraint_field: str = ""
    """What errors call whichever of those four is set, if not by its name here."""

    def __post_init__(self) -> None:
        if isinstance(self.stop, str):
            object.__setattr__(self, "stop", [self.stop])
        try:
            retype(self)
            check_text("cache_salt", self.cache_salt)
        except WrongType as error:
            raise InvalidRequest(str(error), error.name) from None
        for name, (low, high) in BOUNDS.items():
            if (value := getattr(self, name)) is not None and not low <= value <= high:
                allowed = f"at least {low}" if high == math.inf else f"from {low} to {high}"
                raise InvalidRequest(f"{name} is {value}, but must be {allowed}.", name)
        for name, most in MOST_ITEMS.items():
            if (length := len(getattr(self, name))) > most:
                raise InvalidRequest(f"{name} has length {length}, but the limit is {most}. Shorten it.", name)
        if not all(0 < len(stop) <= LONGEST_STOP for stop in self.stop):
            raise InvalidRequest(f"Each stop string must have 1 to {LONGEST_STOP} characters.", "stop")
        if not all(map(math.isfinite, self.logit_bias.values())):
            raise InvalidRequest("logit_bias must hold finite numbers.", "logit_bias")
        for name, words in self.words.items():
            if not all(0 < len(word) <= LONGEST_WORD for word in words):
                raise InvalidRequest(f"Each word in {name} must have 1 to {LONGEST_WORD} token ids.", name)
        if self.end_penalty and not (0 <= self.end_penalty[0] <= INT64[1] and 1 <= self.end_penalty[1] < math.inf):
            raise InvalidRequest("end_penalty must be a count of tokens and a factor of at least 1.", "end_penalty")
        _ = self.constraint

    @cached_property
    def constraint(self) -> Constraint | None:
        kinds = [kind for kind in get_args(Kind) if getattr(self, kind) is not None]
        if not kinds:
            return None
        value, name = getattr(self, kinds[0]), self.constraint_field or kinds[0]
        if kinds[1:]:
            raise InvalidRequest(f"{kinds[0]} and {kinds[1]} both constrain the output. Leave one out.", name)
        if kinds == ["choice"] and not value:
            raise InvalidRequest(f"{name} has no choices. Give at least one.", name)
        try:
            check_text(name, source := value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
        except WrongType as error:
            raise InvalidRequest(str(error), name) from None
        return Constraint(kinds[0], source, name)

    @property
    def words(self) -> dict[str, Words]:
        return {name: tuple(map(tuple, getattr(self, name))) for name in ("stop_words_ids", "bad_words_ids")}


POOLED = Sampling(max_tokens=0)
"""Asks an encoder for each prompt's vector."""


@dataclass(frozen=True)
class Table:
    """Embeddings that come with a prompt: a row for each of its `places`, whose ids then count for nothing."""

    places: Ids
    rows: NDArray[np.float32]
    digest: bytes


@dataclass(frozen=True)
class Prompt:
    ids: Sequence[int]
    field: str = "prompt"
    """Where it came from, for error messages."""
    draft: Sequence[int] = ()
    """A guess at how the output begins."""
    table: Table | None = None
    style: Style | None = None
    """Of the reply to a chat."""

    def grammar(self, sampling: Sampling) -> Grammar | None:
        return self.style.grammar(sampling.constraint) if self.style else Grammar.of(sampling.constraint)


@dataclass(frozen=True)
class Rules:
    """What one model allows, and what it chooses when a request is silent."""

    vocab: int
    width: int
    """Of an embedding."""
    max_model_len: int
    eos_ids: frozenset[int]
    pad_id: int
    defaults: GenerationConfig
    pooling: Pooling | None = None

    def check_task(self, embedding: bool) -> None:
        if self.pooling and not embedding:
            raise InvalidRequest("This model is an encoder, and generates no text. Use /v1/embeddings.", "model")
        if embedding and not self.pooling:
            raise InvalidRequest(
                "This model generates text, and gives no embeddings. Serve a sentence-transformers model.", "model"
            )

    def check_ids(self, ids: Sequence[int], name: str) -> None:
        if ids and not 0 <= min(ids) <= max(ids) < self.vocab:
            bad = next(token for token in ids if not 0 <= token < self.vocab)
            raise InvalidRequest(f"{name} has token id {bad}, but ids run from 0 to {self.vocab - 1}.", name)

    def too_long(self, size: str, name: str, at_fault: str | None = None) -> InvalidRequest:
        return InvalidRequest(  # Clients recognise an overflow by the first sentence.
            f"This model's maximum context length is {self.max_model_len} tokens. However, the request has {size}. "
            f"Shorten the {name} or ask for fewer tokens.",
            at_fault or name,
        )

    def check(self, prompts: list[Prompt], sampling: Sampling, prefix: int, usual_tokens: int | None) -> list[int]:
        """Returns each prompt's max_tokens, for which `usual_tokens` is the door's default."""
        self.check_task(embedding=sampling is POOLED)
        lengths = [self._max_tokens(prompt, sampling, prefix, usual_tokens) for prompt in prompts]
        for prompt in prompts:
            self.check_ids(prompt.ids, prompt.field)
            self.check_ids(prompt.draft, "draft_tokens")
        for name, words in sampling.words.items():
            self.check_ids([token for word in words for token in word], name)
        self.check_ids(sampling.stop_token_ids, "stop_token_ids")
        self.check_ids(list(sampling.logit_bias), "logit_bias")
        return lengths

    def submissions(
        self, first_id: int, nonce: str, prompts: list[Prompt], most_tokens: list[int], sampling: Sampling, prefix: int
    ) -> list[Submit]:
        """One for each of each prompt's `n` choices, with `prefix` places left for a soft prompt."""
        seeds = [
            int.from_bytes(hashlib.shake_128(f"{nonce} {place}".encode()).digest(4))
            if sampling.seed is None or sampling.seed == -1
            else sampling.seed
            for place in range(len(prompts))
        ]
        padded = [Ids([self.pad_id] * prefix) for _ in prompts]
        for ids, prompt in zip(padded, prompts, strict=True):
            ids.extend(prompt.ids)
        chosen = {
            name: value
            for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
            for value in (getattr(self.defaults, name), getattr(sampling, name))
            if value is not None
        }
        bias = {token: min(max(value, -MOST_BIAS), MOST_BIAS) for token, value in sampling.logit_bias.items()}
        stop_ids = (*sampling.stop_token_ids, *(() if sampling.ignore_eos else self.eos_ids))
        stop_words, bad_words = sampling.words.values()
        return [
            Submit(
                id=first_id + place * sampling.n + choice,
                prompt=ids,
                max_tokens=max_tokens,
                sampler=Sampler(
                    logit_bias=bias,
                    frequency_penalty=sampling.frequency_penalty,
                    presence_penalty=sampling.presence_penalty,
                    typical_p=sampling.typical_p,
                    seed=(seed + choice) % 2**64,
                    **chosen,
                ),
                min_tokens=sampling.min_tokens,
                stop_ids=stop_ids,
                stop_words=stop_words,
                bad_words=bad_words,
                length_penalty=sampling.end_penalty,
                logprobs=sampling.logprobs,
                final_scores=sampling.final_scores,
                prompt_logprobs=sampling.prompt_logprobs,
                scored_from=0 if sampling.score_soft_prompt else prefix,
                priority=sampling.priority,
                cache_salt=sampling.cache_salt,
                draft=tuple(prompts[place].draft),
                pooled=sampling is POOLED,
            )
            for place, (ids, max_tokens, seed) in enumerate(zip(padded, most_tokens, seeds, strict=True))
            for choice in range(sampling.n)
        ]

    def _max_tokens(self, prompt: Prompt, sampling: Sampling, prefix: int, usual_tokens: int | None) -> int:
        if not prompt.ids and not prefix:
            raise InvalidRequest(f"{prompt.field} is empty. Send at least one token.", prompt.field)
        room = self.max_model_len - prefix - len(prompt.ids)
        wanted, flexible = sampling.max_tokens, sampling.max_tokens is None or sampling.lower_max_tokens
        if wanted is None:
            wanted = self.defaults.max_new_tokens or usual_tokens or room
        if flexible:
            wanted = max(min(wanted, room), sampling.min_tokens, 1)
        if wanted > room:
            at_fault = None if room < 1 else "min_tokens" if flexible else "max_tokens"
            size = f"{len(prompt.ids)} prompt tokens" + (f" after a prefix of {prefix}" if prefix else "")
            raise self.too_long(f"{size} and asks for {wanted} more", prompt.field, at_fault)
        if sampling.min_tokens > wanted:
            raise InvalidRequest(f"min_tokens is {sampling.min_tokens}, but must be at most max_tokens.", "min_tokens")
        return wanted
