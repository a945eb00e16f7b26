"""From a model's name to a folder that holds it. A complete copy in the hub's cache is used without the network."""

import errno
import logging
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from forebay.errors import StartupError
from forebay.models import pooling
from forebay.models.files import INDEX, shards
from forebay.models.gguf.folder import described
from forebay.models.registry import is_encoder, read_model

log = logging.getLogger(__name__)
SMALL_FILES = [
    "added_tokens.json",
    "additional_chat_templates/*.jinja",
    "chat_template.*",
    "config.json",
    "generation_config.json",
    INDEX,
    "processor_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    *pooling.FILES,
]
PROCESSOR_FILES = {"chat_template.json", "processor_config.json"}
"""transformers does not fetch these for a text model, so a copy is complete without them."""
ADAPTER_FILES = ["adapter_config.json", "adapter_model.safetensors"]
_DISK_ERRORS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.ENOTDIR
_GGUF_ON_HUB = re.compile(r"([^/:]+/[^/:]+)(?:/(.+\.gguf)|:(\w+))")


def locate(model: str, revision: str | None, config_only: bool = False) -> Path:
    if not model:
        raise StartupError("The model's name is empty. Give the folder that holds config.json, or a hub id.")
    # Unlike Path's methods, these raise nothing for an unknown user, a name too long or a folder out of bounds.
    folder = Path(os.path.expanduser(model))  # noqa: PTH111
    if os.path.isdir(folder) or _is_gguf(folder):  # noqa: PTH112
        if folder.is_dir() and not os.access(folder, os.X_OK):
            raise StartupError(f"Cannot open {model}: Permission denied. Let the server's user read it.")
        if revision:
            here = "a folder" if folder.is_dir() else "a file"
            raise StartupError(f"--revision chooses a version on the hub, but {model} is {here}. Leave it out.")
        if (
            folder.is_dir()
            and not (folder / "config.json").exists()
            and (file := min(folder.glob("*.gguf"), default=None))
        ):
            raise StartupError(f"{model} holds GGUF files. Name one, such as {file}.")
        return folder.resolve() if folder.is_dir() else described(folder)
    file_on_hub = _GGUF_ON_HUB.fullmatch(model)
    if os.path.exists(folder) or model.startswith(("/", ".", "~")) or (model.count("/") > 1 and not file_on_hub):  # noqa: PTH110
        raise StartupError(
            f"{model} is not a folder or a GGUF file. Give the folder that holds config.json, or a hub id."
        )
    lacking: list[str] = []
    with _fetching(model, lacking):
        if not file_on_hub:
            if config_only:
                return _config_folder(model, revision)
            cached, lacking[:] = _cached(model, revision)
            return cached if cached and not lacking else _download(model, revision)
        file = _fetch_gguf(file_on_hub[1], file_on_hub[2], file_on_hub[3], revision)
    return described(file)


def locate_adapter(name: str) -> Path:
    """A folder, or the hub's copy of only the `ADAPTER_FILES`."""
    from huggingface_hub.errors import RemoteEntryNotFoundError

    def fetch(file: str, commit: str | None) -> Path:
        try:
            return (_cached_file(name, file, commit) or _file(name, file, commit)).parent
        except RemoteEntryNotFoundError:
            raise StartupError(
                f"{name} has no {file}. Give a LoRA adapter that PEFT saved as safetensors; pickles are never read."
            ) from None

    folder = os.path.expanduser(name)  # noqa: PTH111
    if os.path.isdir(folder):  # noqa: PTH112
        return Path(folder).resolve()
    if not name or os.path.exists(folder) or name.startswith(("/", ".", "~")) or name.count("/") > 1:  # noqa: PTH110
        raise StartupError(f"{name!r} is not a folder. Give the folder that holds {ADAPTER_FILES[0]}, or a hub id.")
    config, weights = ADAPTER_FILES
    with _fetching(name, []):
        return fetch(weights, fetch(config, None).name)


@contextmanager
def _fetching(name: str, lacking: list[str]) -> Iterator[None]:
    """`lacking` may be filled meanwhile."""
    try:
        yield
    except StartupError:
        raise
    except Exception as error:  # The hub's client also passes on whatever its transport raises.
        state = f"is cached without {', '.join(lacking)}" if lacking else "is not a folder"
        raise StartupError(f"{name} {state}, and fetching it from the hub failed: {_explain(error)}") from None


def _explain(error: BaseException) -> str:
    from huggingface_hub import constants
    from huggingface_hub.errors import LocalEntryNotFoundError

    if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
        return f"{os.strerror(error.errno)}. Make room to write in {constants.HF_HUB_CACHE}, or set HF_HOME."
    if isinstance(error, UnicodeDecodeError):
        return f"its entry in {constants.HF_HUB_CACHE} is damaged. Delete the folder named refs in that."
    if isinstance(error, LocalEntryNotFoundError):  # Its own message is the same for every cause.
        error = error.__cause__ or error
    cause = " ".join(str(error).split()).rstrip(".") or type(error).__name__
    return f"{cause}. Check the name and the way to {constants.ENDPOINT}, and set HF_TOKEN for a gated model."


@contextmanager
def _impatient() -> Iterator[None]:
    """By itself, the hub's client gives a silent hub six minutes for a file, and for ever for a list of files.

    It also logs two lines for every retry, and our one message has their cause.
    """
    from huggingface_hub import constants, get_session

    def limit(request: Any) -> None:
        request.extensions["timeout"] = dict.fromkeys(request.extensions["timeout"], seconds)

    def worth_saying(record: logging.LogRecord) -> bool:
        return not re.search("thrown while requesting|^Retrying in", record.getMessage())

    seconds = max(constants.HF_HUB_ETAG_TIMEOUT, constants.HF_HUB_DOWNLOAD_TIMEOUT)
    (hooks := get_session().event_hooks["request"]).append(limit)
    (theirs := logging.getLogger("huggingface_hub.utils._http")).addFilter(worth_saying)
    try:
        yield
    finally:
        hooks.remove(limit)
        theirs.removeFilter(worth_saying)


def _cached_file(model: str, name: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    found = try_to_load_from_cache(model, name, revision=revision)
    return Path(found) if isinstance(found, str) else None


@_impatient()
def _file(model: str, name: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(model, name, revision=revision))


@_impatient()
def _list(model: str, revision: str | None) -> list[str]:
    from huggingface_hub import HfApi

    return HfApi().list_repo_files(model, revision=revision)


@_impatient()
def _snapshot(model: str, commit: str, files: Iterable[str]) -> Path:
    from huggingface_hub import snapshot_download

    if not _listed_small_files(model, commit):
        _list(model, commit)  # It raises, where `snapshot_download` would return whatever is there so far.
    return Path(snapshot_download(model, revision=commit, allow_patterns=list(files)))


def _is_gguf(path: Path) -> bool:
    """Ollama's files have no suffix."""
    with suppress(OSError, ValueError):
        if path.is_file():
            with path.open("rb") as file:
                return path.suffix.lower() == ".gguf" or file.read(4) == b"GGUF"
    return False


def _fetch_gguf(repository: str, name: str | None, kind: str | None, revision: str | None) -> Path:
    """By its `name`, or by its `kind`, such as Q4_K_M."""
    from huggingface_hub import constants

    def find(files: Iterable[str]) -> str | None:
        ending = re.compile(rf"(^|[-._/]){kind}\.gguf$", re.IGNORECASE)
        models = (file for file in files if "mmproj" not in file.lower())  # Those are their image encoders.
        return min(filter(ending.search, models), key=len, default=None)

    held = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}").glob("snapshots/*/*.gguf")
    if (known := name or find(file.name for file in held)) and (path := _cached_file(repository, known, revision)):
        return path
    if not (name := name or find(files := _list(repository, revision))):
        others = ", ".join(file for file in files if file.endswith(".gguf")) or "none"
        raise StartupError(f"{repository} has no GGUF file of the kind {kind}. It has {others}.")
    log.info("Downloading %s from %s", name, repository)
    return _file(repository, name, revision)


def _config_folder(model: str, revision: str | None) -> Path:
    folder = (_cached_file(model, "config.json", revision) or _file(model, "config.json", revision)).parent
    if is_encoder(folder) and _cached(model, revision) != (folder, []):  # Its pooling files set its context.
        _snapshot(model, folder.name, pooling.FILES)
    return folder


def _cached(model: str, revision: str | None) -> tuple[Path | None, list[str]]:
    """Its folder, and the files that are not there yet."""
    if config := _cached_file(model, "config.json", revision):
        folder = config.parent
        with suppress(StartupError):
            needed = ["tokenizer.json", *shards(folder), *_listed_small_files(model, folder.name)]
            return folder, sorted({name for name in needed if not (folder / name).exists()})
    return None, []


def _listed_small_files(model: str, commit: str) -> list[str]:
    """Another program's download may have stopped with the weights there and the chat template or end tokens not."""
    from huggingface_hub import get_cached_repo_tree
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    try:
        names = {file.path for file in get_cached_repo_tree(model, revision=commit)} - PROCESSOR_FILES
    except CachedRepoTreeNotFoundError:
        return []
    return [name for name in names if any(fnmatch(name, pattern) for pattern in SMALL_FILES)]


def _download(model: str, revision: str | None) -> Path:
    """All from the commit that config.json comes from: a branch may move, and a mirror's index may run ahead of it."""
    from huggingface_hub.errors import RemoteEntryNotFoundError

    log.info("Downloading %s", model)
    try:
        commit = _file(model, "config.json", revision).parent.name
    except RemoteEntryNotFoundError:
        raise StartupError(
            f"{model} has no config.json. If it has GGUF files, name one, as in {model}:Q4_K_M."
        ) from None
    folder = _snapshot(model, commit, SMALL_FILES)
    read_model(folder)  # Refuse what cannot run before fetching gigabytes of it.
    if not (folder / "tokenizer.json").exists():
        raise StartupError(f"{model} has no tokenizer.json. Save a copy with transformers, and give that folder.")
    return _snapshot(model, commit, shards(folder))
