"""Reading a model's JSON files into typed values, with errors that name the file and the field."""

import json
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from forebay.errors import StartupError

T = TypeVar("T")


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
