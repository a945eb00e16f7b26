"""Reading text and JSON files that people write or download, with errors that name the file and the remedy.

Neither a file's form of Unicode nor its line ends change what is read.
"""

import json
import re
from io import BufferedReader, TextIOWrapper
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from forebay.runtime.errors import StartupError

T = TypeVar("T")
TOKENIZER = "tokenizer.json"
WORD_PIECES = "vocab.txt"
_OLDER_TOKENIZERS = {
    **dict.fromkeys(("t5", "mt5", "umt5"), ("spiece.model",)),
    **dict.fromkeys(("bart", "roberta"), ("vocab.json", "merges.txt")),
    **dict.fromkeys(("bert", "distilbert"), (WORD_PIECES,)),
}
"""Many checkpoints of these model types are older than tokenizer.json."""
_IN_HUB_CACHE = re.compile(r"/models--([\w.-]+)/snapshots/([0-9a-f]{40})(/|$)")


def encoding_of(file: BufferedReader) -> str:
    """Returns UTF-8, or the UTF-16 that Windows PowerShell writes, by the rule that `json.loads` has for bytes."""
    return json.detect_encoding(file.peek(4)[:4])


def read_text(path: Path, remedy: str = "") -> str:
    """Returns the file's text. `remedy` is the advice to give if the file cannot be opened."""
    try:
        with path.open("rb") as file, TextIOWrapper(file, encoding_of(file)) as text:
            return text.read()
    except PermissionError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}. Let the server's user read it.") from error
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}. {remedy or how_to_restore(path)}") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        remedy = how_to_refetch(path) or "Save the file as UTF-8."
        raise StartupError(f"{path}, line {line}, is not {error.encoding[:6].upper()}. {remedy}") from error


def read_json(path: Path, kind: type[T]) -> T:
    text = read_text(path, "Give a complete model folder or a hub id.")
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{path} is not valid JSON: {error}. {how_to_restore(path)}") from None
    return parse(value, kind, path.name)


def read_settings(path: Path) -> dict[str, Any]:
    """Returns the JSON object in an optional file, or an empty one if there is no such file."""
    settings = read_json(path, object) if path.exists() else {}
    if not isinstance(settings, dict):
        raise StartupError(f"{path} does not hold a JSON object. {how_to_restore(path)}")
    return settings


def tokenizer_files(folder: Path) -> tuple[str, ...]:
    """Returns the names of the files that define the model's tokenizer, whether or not they are there."""
    if (folder / TOKENIZER).exists():
        return (TOKENIZER,)
    return _OLDER_TOKENIZERS.get(str(read_settings(folder / "config.json").get("model_type")), (TOKENIZER,))


def parse(value: Any, kind: type[T], where: str = "config.json") -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise StartupError(f"Cannot use {where}: {error}. Mend that field or choose another model.") from None


def how_to_restore(path: Path) -> str:
    return how_to_refetch(path) or "Mend the file, or download the model again."


def how_to_refetch(path: Path) -> str | None:
    """Returns the command that replaces a damaged file in the hub's cache, or None for a file elsewhere.

    A file in that cache is a link, so deleting it and downloading again would bring the same bytes back.
    """
    found = _IN_HUB_CACHE.search(str(path))
    if not found:
        return None
    model = found[1].replace("--", "/")
    file = str(path)[found.end() :]
    target = f"{model} {file}" if file else model
    return f"Run `hf download {target} --revision {found[2]} --force-download`."
