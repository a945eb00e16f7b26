"""Reading a model's JSON files into typed values, with errors that name the file and the field."""

import json
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from forebay.errors import StartupError
from forebay.models.ops import Activation

T = TypeVar("T")
Count = Annotated[int, msgspec.Meta(gt=0)]
Positive = Annotated[float, msgspec.Meta(gt=0)]

ACTIVATIONS = {
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_fast": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "relu": Activation.RELU,
}


def read_json(path: Path, kind: type[T]) -> T:
    try:
        return parse(json.loads(path.read_bytes()), kind, path.name)
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}. Give a complete model folder or a hub id.") from None
    except ValueError as error:
        raise StartupError(f"{path} is not valid JSON: {error}. Mend it or download the model again.") from None


def parse(value: Any, kind: type[T], where: str = "config.json") -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise StartupError(f"Cannot use {where}: {error}. Mend that field or choose another model.") from None


def unsupported(field: str, value: object, remedy: str = "Choose a model without it.") -> StartupError:
    return StartupError(f"config.json sets {field} to {value!r}, which Forebay does not implement. {remedy}")


def activation(field: str, name: str) -> Activation:
    if name not in ACTIVATIONS:
        raise unsupported(field, name, f"It has {', '.join(ACTIVATIONS)}.")
    return ACTIVATIONS[name]
