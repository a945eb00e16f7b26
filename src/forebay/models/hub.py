"""From a model's name to a folder that holds it. A complete copy in the hub's cache is used without the network."""

import logging
from contextlib import suppress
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


def locate(model: str, revision: str | None) -> Path:
    folder = Path(model).expanduser()
    if folder.is_dir():
        if revision:
            raise StartupError(f"--revision chooses a version on the hub, but {model} is a folder. Leave it out.")
        return folder.resolve()
    if folder.exists() or model.startswith(("/", ".", "~")):
        raise StartupError(f"{model} is not a folder. Give the folder that holds config.json, or a hub id.")
    try:
        return _cached(model, revision) or _download(model, revision)
    except StartupError:
        raise
    except Exception as error:  # The hub's client also passes on whatever its transport raises.
        cause = " ".join(str(error).split()) or type(error).__name__
        raise StartupError(
            f"{model} is not a folder, and fetching it from the hub failed: {cause} "
            "Check the name and the network, and set HF_TOKEN for a gated model."
        ) from None


def _cached(model: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(model, "config.json", revision=revision)
    if isinstance(config, str):
        folder = Path(config).parent
        with suppress(StartupError):
            if all((folder / name).exists() for name in ("tokenizer.json", *shards(folder))):
                return folder
    return None


def _download(model: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download

    log.info("Downloading %s", model)
    folder = Path(snapshot_download(model, revision=revision, allow_patterns=SMALL_FILES))
    read_model(folder)  # Refuse what cannot run before fetching gigabytes of it.
    # Weights come last, so their presence shows that the download was finished.
    return Path(snapshot_download(model, revision=revision, allow_patterns=shards(folder)))
