"""Finds a model's chat templates. The first place that has any supplies them all, as in transformers."""

from pathlib import Path

import msgspec

from forebay.errors import StartupError
from forebay.text.files import RESTORE, read_settings, read_text

DEFAULT, TOOL_USE = "default", "tool_use"
# transformers reads the last two only for processors, so they must not outrank the tokenizer's own.
_JSON_FILES = ("tokenizer_config.json", "chat_template.json", "processor_config.json")


class _Named(msgspec.Struct):
    name: str
    template: str


def stored_templates(folder: Path) -> dict[str, str]:
    """Sources by name."""
    files = {DEFAULT: path} if (path := folder / "chat_template.jinja").exists() else {}
    files |= {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if files:
        return {name: read_text(path) for name, path in files.items()}
    return next(filter(None, (_from_json(folder / name) for name in _JSON_FILES)), {})


def _from_json(path: Path) -> dict[str, str]:
    entry = read_settings(path).get("chat_template") or {}
    try:
        if isinstance(entry, str):
            return {DEFAULT: entry}
        if isinstance(entry, list):
            return {named.name: named.template for named in msgspec.convert(entry, list[_Named])}
        return msgspec.convert(entry, dict[str, str])
    except msgspec.ValidationError as error:
        raise StartupError(f"chat_template in {path} is malformed: {error}. {RESTORE}") from error
