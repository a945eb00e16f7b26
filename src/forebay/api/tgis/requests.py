"""TGIS's parameters, checked by its rules and translated. Zero means off, and the model's own defaults play no part.

Only the rules that are TGIS's own are checked here, in its words. errors.py has its words for those of the service.
"""

import sys
from dataclasses import dataclass
from typing import Any

from forebay.backends.scores import MAX_ALTERNATIVES
from forebay.config.server_options import GrpcOptions
from forebay.runtime.errors import InvalidRequest
from forebay.serving.request import ModelRequest, Quirks
from forebay.serving.sampling import Sampling

# These are the values of the enums DecodingMethod and ResponseFormat.
METHOD_GREEDY = 0
METHOD_SAMPLE = 1
FORMAT_TEXT = 0
FORMAT_JSON = 1

DEFAULT_NEW_TOKENS = 20
MAX_STOPS = 6
MAX_STOP_BYTES = 240
TIE_FACTOR = 4
"""With those tied for the last place, a token has up to this many times top_n_tokens alternatives."""


@dataclass(frozen=True, kw_only=True)
class ResponseOptions:
    """The details that a response is to hold."""

    input_text: bool
    input_separator: str
    """A whole response has this between the input's text and the output's."""
    input_tokens: bool
    input_scores: bool
    """Whether the input's tokens can have scores, which an encoder's cannot."""
    generated_tokens: bool
    logprobs: bool
    ranks: bool
    top_n_tokens: int
    seed: bool


def read_response_options(params: Any, has_encoder: bool) -> ResponseOptions:
    response = params.response
    wants_scores = response.token_logprobs or response.token_ranks or response.top_n_tokens
    if wants_scores and not (response.input_tokens or response.generated_tokens):
        raise InvalidRequest("must request input and/or generated tokens to request extra token detail")
    max_top_n = MAX_ALTERNATIVES // TIE_FACTOR
    _require(response.top_n_tokens <= max_top_n, "top_n_tokens", f"<= {max_top_n}")
    return ResponseOptions(
        input_text=response.input_text,
        input_separator="\n\n" if response.input_text and has_encoder else "",
        input_tokens=response.input_tokens,
        input_scores=response.input_tokens and not has_encoder,
        generated_tokens=response.generated_tokens,
        logprobs=response.token_logprobs,
        ranks=response.token_ranks,
        top_n_tokens=response.top_n_tokens,
        seed=params.method == METHOD_SAMPLE,
    )


def to_request(
    message: Any,
    texts: list[str],
    response: ResponseOptions,
    *,
    options: GrpcOptions,
    max_new_tokens: int,
    arrived_at: float,
) -> ModelRequest:
    """Translate a generation request. `max_new_tokens` is the most that the server allows."""
    params = message.params
    eos_penalty = None
    if params.decoding.HasField("length_penalty"):
        penalty = params.decoding.length_penalty
        _require(1 <= penalty.decay_factor <= 10, "length_penalty", ">= 1.0 and <= 10.0")
        eos_penalty = penalty.start_index, penalty.decay_factor
    time_limit = params.stopping.time_limit_millis / 1000
    return ModelRequest(
        inputs=texts,
        task=_read_sampling(message, response, options, max_new_tokens),
        soft_prompt=message.prefix_id if message.HasField("prefix_id") else None,
        truncate_to=params.truncate_input_tokens or None,
        deadline=arrived_at + time_limit if time_limit else None,
        kept_bytes=sum(map(sys.getsizeof, texts)) if response.input_text else 0,
        quirks=Quirks(
            input_field="input",
            eos_penalty=eos_penalty,
            limits_first=True,
            final_scores=True,
            score_soft_prompt=True,
            count_long_inputs=True,
            generation_config=False,
        ),
    )


def _read_sampling(message: Any, response: ResponseOptions, options: GrpcOptions, max_new_tokens: int) -> Sampling:
    params = message.params
    stopping = params.stopping
    _require(params.method in (METHOD_GREEDY, METHOD_SAMPLE), "method", "GREEDY or SAMPLE")

    random_sampling = _random_sampling(params.sampling) if params.method == METHOD_SAMPLE else {"temperature": 0}
    new_tokens = stopping.max_new_tokens or min(DEFAULT_NEW_TOKENS, max_new_tokens)
    _require(new_tokens <= max_new_tokens, "max_new_tokens", f"<= {max_new_tokens}")
    _require(params.decoding.repetition_penalty >= 0, "repetition_penalty", "> 0.0")

    stops = stopping.stop_sequences
    if len(stops) > MAX_STOPS or not all(0 < len(stop.encode()) <= MAX_STOP_BYTES for stop in stops):
        raise InvalidRequest(
            f"can specify at most {MAX_STOPS} non-empty stop sequences, each not more than {MAX_STOP_BYTES} UTF8 bytes"
        )
    include_stop = not options.tgis_exclude_stop_sequences
    if stopping.HasField("include_stop_sequence"):
        include_stop = stopping.include_stop_sequence

    wants_scores = response.logprobs or response.ranks or response.top_n_tokens
    alternatives = TIE_FACTOR * response.top_n_tokens if wants_scores else None
    return Sampling(
        **random_sampling,
        **_constraint(params.decoding),
        lora=message.adapter_id or None,
        min_p=0,
        max_tokens=new_tokens,
        min_tokens=stopping.min_new_tokens,
        repetition_penalty=params.decoding.repetition_penalty or 1,
        stop=list(stops),
        include_stop_str_in_output=include_stop,
        skip_special_tokens=not options.tgis_output_special_tokens,
        logprobs=alternatives if response.generated_tokens else None,
        prompt_logprobs=alternatives if response.input_scores else None,
    )


def _constraint(decoding: Any) -> dict[str, Any]:
    match decoding.WhichOneof("guided"):
        case None:
            return {}
        case "format":
            _require(decoding.format in (FORMAT_TEXT, FORMAT_JSON), "format", "TEXT or JSON")
            return {"json_schema": {"type": "object"}} if decoding.format == FORMAT_JSON else {}
        case "choice":
            return {"choice": list(decoding.choice.choices)}
        case name:
            return {name: getattr(decoding, name)}


def _random_sampling(sampling: Any) -> dict[str, Any]:
    _require(not sampling.temperature or sampling.temperature >= 0.05, "temperature", ">= 0.05")
    _require(sampling.top_k < 2**31, "top_k", "strictly positive")  # TGIS reads it as a signed number.
    return {
        "temperature": sampling.temperature or 1,
        "top_k": sampling.top_k,
        "top_p": sampling.top_p or 1,
        "typical_p": 1 if sampling.typical_p <= 0 else sampling.typical_p,
        "seed": sampling.seed if sampling.HasField("seed") else None,
    }


def _require(condition: bool, field: str, rule: str) -> None:
    if not condition:
        raise InvalidRequest(f"{field} must be {rule}", field)
