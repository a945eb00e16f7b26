"""Reading a config and the files that it names, and showing a config as JSON."""

from pathlib import Path, PurePosixPath
from typing import Any

from google.protobuf import json_format, text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from forebay.models.files import read_text
from forebay.runtime.errors import InvalidRequest, StartupError

Config = Any
"""Triton's ModelConfig message, which has no type annotations."""


def read_config(folder: Path, config_name: str | None = None) -> Config:
    """Read a model's configs/NAME.pbtxt if it has that, or else its config.pbtxt. With neither, the config is empty."""
    path = folder / "configs" / f"{config_name}.pbtxt"
    if not (config_name and path.exists()):
        path = folder / "config.pbtxt"
    if not path.exists():
        for file in folder.iterdir():  # Notepad adds a suffix that Explorer hides, and Windows ignores case.
            if file.name.lower() in (path.name, f"{path.name}.txt"):
                raise InvalidRequest(f"Its config is named {file.name}. Rename it to {path.name}.")
        return ModelConfig()
    try:
        return text_format.Parse(read_model_file(path, "Make it a readable file."), ModelConfig())
    except text_format.ParseError as error:
        raise InvalidRequest(f"Cannot read {path.name}: {error}. Correct that line.") from None


def read_model_file(path: Path, remedy: str) -> str:
    try:
        return read_text(path, remedy)
    except StartupError as error:
        raise InvalidRequest(str(error)) from None


def path_inside(folder: Path, name: str, field: str) -> Path:
    """Join a name that a config or a client gave to a folder, and refuse one that would lead out of it."""
    if not name or "\0" in name or PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
        raise InvalidRequest(f"{field} is {name[:200]!r}, which is not a file inside the model's folder.")
    return folder / name


def from_json(text: str) -> Config:
    try:
        return json_format.Parse(text, ModelConfig())
    except (json_format.ParseError, TypeError, RecursionError) as error:
        raise InvalidRequest(f"The config is not a ModelConfig in JSON: {str(error)[:500]}") from None


def as_dict(message: Any) -> dict[str, Any]:
    """Show a message as Triton does: every scalar is there under its own name, and 64-bit integers are numbers."""

    def plain(field: Any, value: Any) -> Any:
        if field.enum_type:
            known = field.enum_type.values_by_number.get(value)
            return known.name if known else value
        return as_dict(value) if field.message_type else value

    shown: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if is_map(field):
            shown[field.name] = {str(key): plain(field.message_type.fields[1], value[key]) for key in sorted(value)}
        elif field.is_repeated:
            shown[field.name] = [plain(field, item) for item in value]
        elif not field.has_presence or message.HasField(field.name):
            shown[field.name] = plain(field, value)
    return shown


def is_map(field: Any) -> bool:
    return bool(field.message_type and field.message_type.GetOptions().map_entry)
