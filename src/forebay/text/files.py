"""Reads the settings files of a model folder."""

import json
from pathlib import Path
from typing import Any

from forebay.errors import StartupError
from forebay.models.reading import how_to_restore, read_text


def read_settings(path: Path) -> dict[str, Any]:
    """The JSON object in a file that a model may do without; empty if it does."""
    if not path.exists():
        return {}
    try:
        settings = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise StartupError(
            f"{path}, line {error.lineno}, is not valid JSON: {error.msg}. {how_to_restore(path)}"
        ) from error
    if not isinstance(settings, dict):
        raise StartupError(f"{path} does not hold a JSON object. {how_to_restore(path)}")
    return settings
