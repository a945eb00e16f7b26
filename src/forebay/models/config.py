"""Field types and refusals that the families' configs share, and a model's generation_config.json."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from forebay.models.files import read_json
from forebay.models.layers import Activation
from forebay.runtime.errors import StartupError

Count = Annotated[int, msgspec.Meta(gt=0)]
Positive = Annotated[float, msgspec.Meta(gt=0)]
Probability = Annotated[float, msgspec.Meta(ge=0, le=1)]

ACTIVATIONS = {
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "gelu": Activation.GELU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_fast": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "relu": Activation.RELU,
}
OLDER_DEFAULT_MAX_LENGTH = 20
"""Older versions of transformers wrote this max_length into config.json although nobody had chosen it."""
SERVED_TASKS = (
    "Forebay serves embeddings and ForSequenceClassification heads only from an encoder's or a decoder's safetensors."
)


def unsupported(field: str, value: object, remedy: str = "Choose a model without it.") -> StartupError:
    return StartupError(f"config.json sets {field} to {value!r}, which Forebay does not implement. {remedy}")


def check_layer_types(layer_types: Sequence[str] | None, layers: int) -> None:
    if layer_types is not None and len(layer_types) != layers:
        raise ValueError(f"layer_types must list all {layers} layers")


def activation(field: str, name: str) -> Activation:
    if name not in ACTIVATIONS:
        raise unsupported(field, name, f"It has {', '.join(ACTIVATIONS)}.")
    return ACTIVATIONS[name]


class _SearchConfig(msgspec.Struct, frozen=True):
    """The keys that are read from config.json if a checkpoint is too old to have a generation_config.json."""

    do_sample: bool | None = None
    num_beams: int | None = None
    num_beam_groups: int | None = None
    diversity_penalty: float | None = None
    length_penalty: float | None = None
    early_stopping: bool | Literal["never"] | None = None
    no_repeat_ngram_size: int | None = None
    encoder_no_repeat_ngram_size: int | None = None
    bad_words_ids: list[list[int]] | None = None
    exponential_decay_length_penalty: tuple[float, float] | None = None
    min_length: int | None = None
    max_length: int | None = None
    """These two lengths count a decoder's prompt, or an encoder-decoder's start token."""
    forced_bos_token_id: int | None = None
    forced_eos_token_id: int | list[int] | None = None


class GenerationConfig(_SearchConfig, frozen=True):
    """The defaults for generation that the model's authors chose."""

    temperature: Annotated[float, msgspec.Meta(ge=0)] | None = None
    top_p: Probability | None = None
    top_k: int | None = None
    min_p: Probability | None = None
    repetition_penalty: Positive | None = None
    max_new_tokens: Count | None = None
    min_new_tokens: int | None = None
    suppress_tokens: list[int] | None = None
    begin_suppress_tokens: list[int] | None = None
    sequence_bias: list[tuple[list[int], float]] | dict[str, float] | None = None
    encoder_repetition_penalty: float | None = None
    guidance_scale: float | None = None
    eos_token_id: int | list[int] | None = None


class _EosTokens(msgspec.Struct):
    eos_token_id: int | list[int] | None = None
    text_config: "_EosTokens | None" = None


def generation_config(folder: Path) -> GenerationConfig:
    """Reads generation_config.json. If that names no EOS token, the one in config.json is used."""
    path = folder / "generation_config.json"
    config = read_json(path, GenerationConfig) if path.exists() else _older_config(folder)
    if config.eos_token_id is not None:
        return config
    declared = read_json(folder / "config.json", _EosTokens)
    if declared.eos_token_id is None and declared.text_config:
        declared = declared.text_config
    return msgspec.structs.replace(config, eos_token_id=declared.eos_token_id)


def _older_config(folder: Path) -> GenerationConfig:
    settings = msgspec.structs.asdict(read_json(folder / "config.json", _SearchConfig))
    if settings["max_length"] == OLDER_DEFAULT_MAX_LENGTH:
        del settings["max_length"]
    return GenerationConfig(**settings)
