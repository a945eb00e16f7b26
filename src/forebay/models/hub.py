"""Finds or downloads the folder that holds a model. A complete copy in the hub's cache is used without the network."""

import logging
import os
import re
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from forebay.models import pooling_files
from forebay.models.files import TOKENIZER, tokenizer_files
from forebay.models.heads import head_files
from forebay.models.hub_client import (
    cached_file,
    cached_listing,
    download_exactly,
    download_file,
    download_snapshot,
    explaining_failures,
    is_cached_or_absent,
)
from forebay.models.hub_gguf import cached_gguf, download_gguf, first_parts, mmproj_on_hub, named_mmproj, outlined_gguf
from forebay.models.preprocessor import PREPROCESSOR_CONFIG, PROCESSOR_CONFIG
from forebay.models.registry import has_tower, is_embedding_model, read_model
from forebay.models.weights.ambiguity import (
    ADAPTER_FILES,
    refuse_adapter,
    refuse_differing_shards,
    shards_beside_whole_file,
)
from forebay.models.weights.checkpoint import INDEX, SINGLE, shards, stored_names
from forebay.models.weights.gguf.folder import described
from forebay.models.weights.gguf.mmproj_files import AUTO, mmproj_beside
from forebay.models.weights.quantized.config import SETTINGS_FILES
from forebay.runtime.errors import StartupError

log = logging.getLogger(__name__)
IMAGE_FILES = ("chat_template.json", PREPROCESSOR_CONFIG, PROCESSOR_CONFIG)
SMALL_FILES = [
    "added_tokens.json",
    "additional_chat_templates/*.jinja",
    "chat_template.*",
    "config.json",
    "generation_config.json",
    INDEX,
    PREPROCESSOR_CONFIG,
    PROCESSOR_CONFIG,
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    *pooling_files.FILES,
    *pooling_files.LAYER_WEIGHTS,
    *SETTINGS_FILES,
]
OPTIONAL_FILES = {*IMAGE_FILES, *SETTINGS_FILES}
"""transformers does not fetch these for a text model, so a copy is complete without them."""
ADAPTER_TEMPLATE_FILES = ("chat_template.jinja", "tokenizer_config.json")
_GGUF_ON_HUB = re.compile(r"([^/:]+/[^/:]+)(?:/(.+\.gguf)|:([\w.-]+))")


def locate(model: str, revision: str | None, config_only: bool = False, mmproj: str | None = None) -> Path:
    """Returns the folder for a path or a hub id. With `config_only`, the weights are not downloaded.

    `mmproj` is the value of --mmproj, or None if the model is to take no images.
    """
    if not model:
        raise StartupError("The model's name is empty. Give the folder that holds config.json, or a hub id.")
    # Unlike Path's methods, these raise nothing for an unknown user, a name too long or a folder out of bounds.
    folder = Path(os.path.expanduser(model))  # noqa: PTH111
    if os.path.isdir(folder) or _is_gguf(folder):  # noqa: PTH112
        return _locate_on_disk(model, folder, revision, mmproj)
    file_on_hub = _GGUF_ON_HUB.fullmatch(model)
    if os.path.exists(folder) or model.startswith(("/", ".", "~")) or (model.count("/") > 1 and not file_on_hub):  # noqa: PTH110
        raise StartupError(
            f"{model} is not a folder or a GGUF file. Give the folder that holds config.json, or a hub id."
        )
    if not file_on_hub:
        _refuse_mmproj(model, mmproj)
    lacking: list[str] = []
    with explaining_failures(model, lacking):
        if file_on_hub:
            wanted = file_on_hub[1], file_on_hub[2], file_on_hub[3], revision
            file = cached_gguf(*wanted)
            if config_only and not file:
                return outlined_gguf(*wanted, mmproj)
            file = file or download_gguf(*wanted)
        elif config_only:
            return _config_folder(model, revision)
        else:
            cached, missing = _cached(model, revision)
            lacking += missing
            folder = cached if cached and not missing else _download(model, revision)
            names = cached_listing(model, folder.name) or _names_in(folder)
            refuse_adapter(model, names, folder.name)
            refuse_differing_shards(model, folder, names, folder.name)
            if mmproj:
                _fetch_image_settings(model, folder, names)
            return folder
    if mmproj == AUTO:
        return described(file, mmproj_on_hub(file_on_hub[1], file, may_download=not config_only))
    return described(file, named_mmproj(mmproj) if mmproj else None)


def locate_adapter(name: str) -> Path:
    """Returns the folder for a path or a hub id. Only the adapter's own files and its chat template are downloaded."""
    from huggingface_hub.errors import RemoteEntryNotFoundError

    def fetch(file: str, commit: str | None) -> Path:
        try:
            return (cached_file(name, file, commit) or download_file(name, file, commit)).parent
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
    with explaining_failures(name, []):
        copy = fetch(weights, fetch(config, None).name)
        listing = cached_listing(name, copy.name)
        for file in ADAPTER_TEMPLATE_FILES:
            if (listing is None or file in listing) and not is_cached_or_absent(name, file, copy.name):
                with suppress(RemoteEntryNotFoundError):
                    download_file(name, file, copy.name)
        return copy


def _locate_on_disk(model: str, path: Path, revision: str | None, mmproj: str | None) -> Path:
    if path.is_dir() and not os.access(path, os.X_OK):
        raise StartupError(f"Cannot open {model}: Permission denied. Let the server's user read it.")
    if revision:
        kind = "a folder" if path.is_dir() else "a file"
        raise StartupError(f"--revision chooses a version on the hub, but {model} is {kind}. Leave it out.")
    if not path.is_dir():
        if mmproj == AUTO:
            return described(path, mmproj_beside(path))
        return described(path, named_mmproj(mmproj) if mmproj else None)
    names = _names_in(path)
    gguf_files = first_parts(sorted(names))
    if gguf_files and "config.json" not in names:
        raise StartupError(f"{model} holds GGUF files. Name one, such as {path / gguf_files[0]}.")
    _refuse_mmproj(model, mmproj)
    refuse_adapter(model, names)
    refuse_differing_shards(model, path, names)
    return path.resolve()


def _refuse_mmproj(model: str, mmproj: str | None) -> None:
    if mmproj not in (None, AUTO):
        raise StartupError(f"--mmproj is for a GGUF model, and {model} is not one. Leave it out.")


def _fetch_image_settings(model: str, folder: Path, listing: list[str]) -> None:
    """Completes a copy that was downloaded for text. Without the hub, the family's usual settings serve."""
    missing = [name for name in IMAGE_FILES if name in listing and not (folder / name).exists()]
    if missing and has_tower(folder):
        try:
            with explaining_failures(model, missing):
                download_exactly(model, folder.name, missing)
        except StartupError as error:
            log.warning("%s Until then, images get the usual settings of the model's family.", error)


def _names_in(folder: Path) -> list[str]:
    return [path.name for path in folder.glob("*") if path.exists()]


def _is_gguf(path: Path) -> bool:
    """Checks the magic bytes too, since Ollama's files have no suffix."""
    with suppress(OSError, ValueError):
        if path.is_file():
            with path.open("rb") as file:
                return path.suffix.lower() == ".gguf" or file.read(4) == b"GGUF"
    return False


def _config_folder(model: str, revision: str | None) -> Path:
    config = cached_file(model, "config.json", revision)
    folder = (config or download_file(model, "config.json", revision)).parent
    if not config:
        # Older quantizers keep their settings out of config.json, and only modules.json shows that a decoder embeds.
        download_snapshot(model, folder.name, [*SETTINGS_FILES, pooling_files.MODULES])
        if has_tower(folder):  # The largest image decides the tower's memory.
            download_snapshot(model, folder.name, IMAGE_FILES)
    if is_embedding_model(folder) and _cached(model, revision) != (folder, []):  # Its pooling files set its context.
        download_snapshot(model, folder.name, head_files(folder))
    return folder


def _cached(model: str, revision: str | None) -> tuple[Path | None, list[str]]:
    """Returns the cached folder, if there is one, and the needed files that it lacks."""
    config = cached_file(model, "config.json", revision)
    if not config:
        return None, []
    folder = config.parent
    try:
        needed = [*tokenizer_files(folder), *_weight_files(model, folder), *_small_files(model, folder)]
    except StartupError:
        return None, []
    return folder, sorted({name for name in needed if not (folder / name).exists()})


def _weight_files(model: str, folder: Path) -> list[str]:
    """Returns the weight files to fetch. The listing decides, since an index may name shards that are gone."""
    listing = cached_listing(model, folder.name) or []
    if SINGLE not in listing:
        return shards(folder)
    if INDEX in listing and any(fnmatch(name, "model-*.safetensors") for name in listing):  # The two are compared.
        return [SINGLE, INDEX, *shards_beside_whole_file(folder, listing)]
    return [SINGLE]


def _small_files(model: str, folder: Path) -> list[str]:
    """Returns the other files that a complete copy has. Another program's download may have stopped before them."""
    listing = cached_listing(model, folder.name)
    if listing is None:
        return _unfetched_pooling_files(model, folder)
    unneeded = OPTIONAL_FILES | {INDEX} if SINGLE in listing else OPTIONAL_FILES
    return [name for name in set(listing) - unneeded if any(fnmatch(name, pattern) for pattern in SMALL_FILES)]


def _unfetched_pooling_files(model: str, folder: Path) -> list[str]:
    """Returns the sentence-transformers files that the model may have, and that nobody has asked the hub for.

    transformers never fetches them, and an embedding model would be misread without them.
    sentence-transformers saves a decoder through AutoModel, which leaves "model." out of the tensors' names.
    """
    if not (is_embedding_model(folder) or "embed_tokens.weight" in stored_names(folder)):
        return []
    has_modules = (folder / pooling_files.MODULES).exists()
    names = [pooling_files.SETTINGS, pooling_files.PROMPTS] if has_modules else [pooling_files.MODULES]
    return [name for name in names if not is_cached_or_absent(model, name, folder.name)]


def _download(model: str, revision: str | None) -> Path:
    """Downloads every file from config.json's commit, since a branch may move and a mirror's index may run ahead."""
    from huggingface_hub.errors import RemoteEntryNotFoundError

    log.info("Downloading %s", model)
    try:
        commit = download_file(model, "config.json", revision).parent.name
    except RemoteEntryNotFoundError:
        raise StartupError(
            f"{model} has no config.json. If it has GGUF files, name one, as in {model}:Q4_K_M. "
            f"If it is an adapter, serve its base model, with --lora-modules NAME={model}."
        ) from None
    folder = download_snapshot(model, commit, SMALL_FILES)
    # Refuse what cannot run before fetching gigabytes of it.
    refuse_adapter(model, cached_listing(model, commit) or [], commit)
    read_model(folder)
    if TOKENIZER not in tokenizer_files(folder):
        download_snapshot(model, commit, tokenizer_files(folder))
    if not all((folder / name).exists() for name in tokenizer_files(folder)):
        raise StartupError(f"{model} has no tokenizer.json. Save a copy with transformers, and give that folder.")
    return download_exactly(model, commit, _weight_files(model, folder))
