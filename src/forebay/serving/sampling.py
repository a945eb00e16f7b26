"""The settings for continuing a prompt, with the checks on them that need no model."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Literal, get_args

from msgspec import Meta

from forebay.backends.protocol import SamplingParams
from forebay.backends.scores import MAX_ALTERNATIVES
from forebay.config.validation import check_text, validate
from forebay.models.config import GenerationConfig
from forebay.outputs.grammars import Constraint, Kind
from forebay.runtime.errors import InvalidRequest

MIN_INT64 = -(2**63)
MAX_INT64 = 2**63 - 1
MAX_STOPS = 64
MAX_ITEMS = 1024
"""Stop strings, biases and words cost time at every step, which other requests would pay for too."""
WORD_LISTS = "stop_words_ids", "bad_words_ids"
MAX_STOP_LENGTH = 1024
MAX_WORD_LENGTH = 32
MAX_BIAS = 100
MAX_BEAM_WIDTH = 64
MAX_LENGTH_PENALTY = 20
MAX_NGRAM_SIZE = 64


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How to continue a prompt. A setting left as None comes from the model's generation config."""

    n: Annotated[int, Meta(ge=1, le=128)] = 1
    """The number of choices. Those of a beam search are its best beams, best first."""
    max_tokens: Annotated[int, Meta(ge=0)] | None = None
    """This is a ceiling, which is lowered to what the context and the memory have room for."""
    min_tokens: Annotated[int, Meta(ge=0)] = 0
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, le=MAX_INT64)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    typical_p: Annotated[float, Meta(ge=0, le=1)] = 1
    seed: Annotated[int, Meta(ge=MIN_INT64, le=2**64 - 1)] | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    frequency_penalty: Annotated[float, Meta(ge=-2, le=2)] = 0
    presence_penalty: Annotated[float, Meta(ge=-2, le=2)] = 0
    logit_bias: Annotated[dict[int, float], Meta(max_length=MAX_ITEMS)] = field(default_factory=dict)
    stop: Annotated[Sequence[str], Meta(max_length=MAX_STOPS)] = ()
    """One string is taken as a list of one."""
    stop_token_ids: Annotated[Sequence[int], Meta(max_length=MAX_ITEMS)] = ()
    stop_words_ids: Annotated[Sequence[Sequence[int]], Meta(max_length=MAX_ITEMS)] = ()
    """Each of these runs of ids finishes the output, and stays in it."""
    bad_words_ids: Annotated[Sequence[Sequence[int]], Meta(max_length=MAX_ITEMS)] = ()
    """None of these runs of ids is ever completed."""
    no_repeat_ngram_size: Annotated[int, Meta(ge=0, le=MAX_NGRAM_SIZE)] | None = None
    """No token is chosen that would repeat a run of this many tokens, the prompt's included. 0 turns this off."""
    beam_width: Annotated[int, Meta(ge=1, le=MAX_BEAM_WIDTH)] | None = None
    """Above 1, the output is found by a beam search."""
    length_penalty: Annotated[float, Meta(ge=-MAX_LENGTH_PENALTY, le=MAX_LENGTH_PENALTY)] | None = None
    """A finished beam scores the sum of its logprobs, divided by its length to this power."""
    early_stopping: bool | Literal["never"] | None = None
    num_beam_groups: Annotated[int, Meta(ge=1, le=MAX_BEAM_WIDTH)] | None = None
    diversity_penalty: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    """A token's logprob loses this much for each beam of an earlier group that has taken it in the same position."""
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: Annotated[int, Meta(ge=0, le=MAX_ALTERNATIVES)] | None = None
    prompt_logprobs: Annotated[int, Meta(ge=0, le=MAX_ALTERNATIVES)] | None = None
    priority: Annotated[int, Meta(ge=MIN_INT64, le=MAX_INT64)] = 0
    cache_salt: Annotated[str, Meta(max_length=MAX_ITEMS)] = ""
    lora: str | None = None
    """The name of a LoRA adapter."""
    lora_scale: Annotated[float, Meta(ge=-1024, le=1024)] | None = None
    """The factor on the adapter's matrices, in place of the lora_alpha / r in its config."""
    json_schema: dict[str, Any] | bool | str | None = None
    """The output is JSON that is valid under this schema, which may be given as text."""
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    """The output follows this grammar, which is in Lark or GBNF."""
    structural_tag: dict[str, Any] | str | None = None
    """The output follows this composition of strings, schemas and tags, in xgrammar's JSON format."""

    def __post_init__(self) -> None:
        if isinstance(self.stop, str):
            object.__setattr__(self, "stop", [self.stop])
        validate(self)
        check_text("cache_salt", self.cache_salt)
        if not all(0 < len(stop) <= MAX_STOP_LENGTH for stop in self.stop):
            raise InvalidRequest(f"Each stop string must have 1 to {MAX_STOP_LENGTH} characters.", "stop")
        if not all(map(math.isfinite, self.logit_bias.values())):
            raise InvalidRequest("logit_bias must hold finite numbers.", "logit_bias")
        for name in WORD_LISTS:
            if not all(0 < len(word) <= MAX_WORD_LENGTH for word in getattr(self, name)):
                raise InvalidRequest(f"Each word in {name} must have 1 to {MAX_WORD_LENGTH} token ids.", name)
        if self.lora_scale is not None and self.lora is None:
            raise InvalidRequest("lora_scale needs an adapter. Name one in lora.", "lora_scale")
        constraint_of(self)


def copy_sampling(sampling: Sampling) -> Sampling:
    """Return a checked copy that shares no list or dictionary with the original."""
    return Sampling(**{each.name: getattr(sampling, each.name) for each in fields(Sampling)})


def constraint_of(sampling: Sampling) -> Constraint | None:
    """Return the one constraint that the settings ask for, if any."""
    kinds = [kind for kind in get_args(Kind) if getattr(sampling, kind) is not None]
    if len(kinds) > 1:
        raise InvalidRequest(f"{kinds[0]} and {kinds[1]} both constrain the output. Leave one out.", kinds[0])
    return make_constraint(kinds[0], getattr(sampling, kinds[0]), kinds[0]) if kinds else None


def make_constraint(kind: Kind, value: object, field: str, strict: bool = True) -> Constraint:
    """Check a constraint that errors call `field`. Unless `strict`, a schema is relaxed where a grammar must be."""
    if kind == "choice" and not value:
        raise InvalidRequest(f"{field} has no choices. Give at least one.", field)
    source = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    check_text(field, source)
    return Constraint(kind, source, field, strict)


def sampling_params(sampling: Sampling, defaults: GenerationConfig) -> SamplingParams:
    """Return the settings that a back end samples by, with the model's defaults filled in. The seed is left out."""
    settings: dict[str, Any] = {}
    for name in SamplingParams.__struct_fields__:
        value = getattr(sampling, name)
        settings[name] = getattr(defaults, name, None) if value is None else value
    settings["logit_bias"] = {token: min(max(bias, -MAX_BIAS), MAX_BIAS) for token, bias in sampling.logit_bias.items()}
    del settings["seed"]
    return SamplingParams(**{name: value for name, value in settings.items() if value is not None})
