"""Reads the text files of a model folder. A byte order mark or CRLF line ends never change what is read."""

import json
from pathlib import Path
from typing import Any

from forebay.errors import StartupError

RESTORE = "Download the model again, or restore the file."


def read_text(path: Path, remedy: str = RESTORE) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}. {remedy}") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise StartupError(f"{path}, line {line}, is not UTF-8. Save the file as UTF-8.") from error


def read_settings(path: Path) -> dict[str, Any]:
    """The JSON object in a file that a model may do without; empty if it does."""
    if not path.exists():
        return {}
    try:
        settings = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise StartupError(f"{path}, line {error.lineno}, is not valid JSON: {error.msg}. {RESTORE}") from error
    if not isinstance(settings, dict):
        raise StartupError(f"{path} does not hold a JSON object. {RESTORE}")
    return settings
