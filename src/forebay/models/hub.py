"""From a model's name to a folder that holds it. A complete copy in the hub's cache is used without the network."""

import logging
import os
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from forebay.errors import StartupError
from forebay.models.files import INDEX, shards
from forebay.models.registry import read_model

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
]
PROCESSOR_FILES = {"chat_template.json", "processor_config.json"}
"""transformers does not fetch these for a text model, so a copy is complete without them."""


def locate(model: str, revision: str | None, config_only: bool = False) -> Path:
    if not model:
        raise StartupError("The model's name is empty. Give the folder that holds config.json, or a hub id.")
    # Unlike Path's methods, these raise nothing for an unknown user, a name too long or a folder out of bounds.
    folder = Path(os.path.expanduser(model))  # noqa: PTH111
    if os.path.isdir(folder):  # noqa: PTH112
        if revision:
            raise StartupError(f"--revision chooses a version on the hub, but {model} is a folder. Leave it out.")
        return folder.resolve()
    if os.path.exists(folder) or model.startswith(("/", ".", "~")) or model.count("/") > 1:  # noqa: PTH110
        raise StartupError(f"{model} is not a folder. Give the folder that holds config.json, or a hub id.")
    try:
        if config_only:
            return _config_folder(model, revision)
        return _cached(model, revision) or _download(model, revision)
    except StartupError:
        raise
    except Exception as error:  # The hub's client also passes on whatever its transport raises.
        cause = " ".join(str(error).split()) or type(error).__name__
        raise StartupError(
            f"{model} is not a folder, and fetching it from the hub failed: {cause} "
            "Check the name and the network, and set HF_TOKEN for a gated model."
        ) from None


def _config_folder(model: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    config = try_to_load_from_cache(model, "config.json", revision=revision)
    return Path(config if isinstance(config, str) else hf_hub_download(model, "config.json", revision=revision)).parent


def _cached(model: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(model, "config.json", revision=revision)
    if isinstance(config, str):
        folder = Path(config).parent
        with suppress(StartupError):
            needed = ["tokenizer.json", *shards(folder), *_listed_small_files(model, folder.name)]
            if all((folder / name).exists() for name in needed):
                return folder
    return None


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
    from huggingface_hub import snapshot_download

    log.info("Downloading %s", model)
    folder = Path(snapshot_download(model, revision=revision, allow_patterns=SMALL_FILES))
    read_model(folder)  # Refuse what cannot run before fetching gigabytes of it.
    if not (folder / "tokenizer.json").exists():
        raise StartupError(f"{model} has no tokenizer.json. Save a copy with transformers, and give that folder.")
    # The small files are named again in case the branch has moved meanwhile.
    return Path(snapshot_download(model, revision=revision, allow_patterns=[*SMALL_FILES, *shards(folder)]))
