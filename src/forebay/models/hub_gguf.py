"""Finds a GGUF model in a hub repository, by a file's name or by a tag such as Q4_K_M, and downloads all its parts."""

import logging
import os
import re
from collections.abc import Iterable
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from forebay.models.hub_client import (
    cached_file,
    cached_listing,
    cached_snapshot,
    download_exactly,
    download_file,
    explaining_failures,
    list_files,
    read_remote,
)
from forebay.models.weights.gguf.folder import temporary_folder
from forebay.models.weights.gguf.mmproj_files import AUTO, MmprojFile, best_mmproj
from forebay.models.weights.gguf.parts import PART_SUFFIX, part_names
from forebay.models.weights.gguf.projectors import PROJECTOR_TYPES, projector_type_name
from forebay.runtime.errors import StartupError

if TYPE_CHECKING:
    from forebay.models.gguf_outline import Mmproj
    from forebay.models.weights.gguf.header import Header

log = logging.getLogger(__name__)
_FILE_ON_HUB = re.compile(r"(\w[^/]*/[^/]+)/(.+\.gguf)")
_COMPANIONS = re.compile(r"mmproj|(^|/)(mtp|eagle3|dflash)[-/]", re.IGNORECASE)
"""A repository may keep a model's image encoder and its drafters beside it, under the same tags."""


def cached_gguf(repository: str, name: str | None, tag: str | None, revision: str | None) -> Path | None:
    """Returns the model's first part, if the cache has all of them. This does not use the network."""
    known = name or _tagged(tag or "", cached_listing(repository, revision) or _cached_ggufs(repository, revision, tag))
    cached = [cached_file(repository, part, revision) for part in part_names(known)] if known else [None]
    return cached[0] if all(cached) else None


def download_gguf(repository: str, name: str | None, tag: str | None, revision: str | None) -> Path:
    """Returns the model's first part."""
    name = name or _find_tagged(repository, tag or "", revision)
    path = _download(repository, part_names(name), revision)
    commit = path.parents[name.count("/")].name
    download_exactly(repository, commit, [name])  # This caches the listing, in which later starts find files.
    return path


def mmproj_on_hub(repository: str, model: Path, may_download: bool) -> MmprojFile | None:
    """Returns the mmproj file of a model in the hub's cache, from the same commit. A failure leaves only the text."""
    snapshot = next(folder for folder in model.parents if folder.parent.name == "snapshots")
    commit = snapshot.name
    model_name = model.relative_to(snapshot).as_posix()
    cached = [file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*.gguf")]
    name = best_mmproj(model_name, cached)
    if name:
        return MmprojFile(snapshot / name, is_required=False)
    name = best_mmproj(model_name, cached_listing(repository, commit) or [])
    if not (name and may_download):
        return None
    try:
        with explaining_failures(repository, [name]):
            kind = projector_type_name(_remote_header(repository, name, commit).metadata)
            if kind not in PROJECTOR_TYPES:
                raise StartupError(f"{name} has the projector type {kind!r}, which Forebay does not run.")
            log.info("Downloading %s from %s", name, repository)
            return MmprojFile(download_file(repository, name, commit), is_required=False)
    except StartupError as error:
        log.warning("%s takes no images. %s", model.name, error)
        return None


def named_mmproj(name: str) -> MmprojFile:
    """Returns the file that --mmproj names: a path, or OWNER/NAME/FILE.gguf on the hub."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111
    if os.path.isfile(path):  # noqa: PTH113
        return MmprojFile(path, is_required=True)
    on_hub = _FILE_ON_HUB.fullmatch(name)
    if not on_hub:
        raise StartupError(f"--mmproj is {name}, which is not a file. Give a path, or OWNER/NAME/FILE.gguf on the hub.")
    repository, file = on_hub.groups()
    with explaining_failures(name, []):
        path = cached_file(repository, file, None) or download_file(repository, file, None)
    return MmprojFile(path, is_required=True)


@cache
def outlined_gguf(repository: str, name: str | None, tag: str | None, revision: str | None, mmproj: str | None) -> Path:
    """Returns a folder from which the model can be planned, but not loaded. Only the parts' headers are fetched."""
    from forebay.models.gguf_outline import Mmproj

    name = name or _find_tagged(repository, tag or "", revision)
    parts = part_names(name)
    tower = None
    if mmproj == AUTO:
        if found := best_mmproj(name, list_files(repository, revision)):
            tower = Mmproj(found, "", partial(_remote_header, repository, found, revision), is_required=False)
    elif mmproj:
        tower = Mmproj(mmproj, "", partial(_local_header, named_mmproj(mmproj).path), is_required=True)
    files = _outline(repository, parts, revision, tower)
    return temporary_folder({name: text.encode() for name, text in files.items()})


def _find_tagged(repository: str, tag: str, revision: str | None) -> str:
    files = list_files(repository, revision)
    name = _tagged(tag, files)
    if not name:
        others = ", ".join(first_parts(files)) or "none"
        raise StartupError(f"{repository} has no GGUF file of the kind {tag}. It has {others}.")
    return name


def _download(repository: str, parts: list[str], revision: str | None) -> Path:
    """Downloads every part from the first one's commit, since a branch may move meanwhile."""
    try:
        _outline(repository, parts, revision)  # This refuses a model that cannot run, before its download.
    except StartupError:
        raise
    except Exception as error:  # The download or the description will report the cause.
        log.debug("Cannot read the header of %s before its download: %r", parts[0], error)
    log.info("Downloading %s from %s", ", ".join(parts), repository)
    first = download_file(repository, parts[0], revision)
    for part in parts[1:]:
        download_file(repository, part, first.parents[parts[0].count("/")].name)
    return first


def _remote_header(repository: str, name: str, revision: str | None) -> "Header":
    from huggingface_hub.errors import RemoteEntryNotFoundError

    from forebay.models.weights.gguf.header import read_header

    try:
        with read_remote(repository, name, revision) as stream:
            return read_header(stream)
    except RemoteEntryNotFoundError:
        raise StartupError(f"The repository has no {name}. Check the name, or choose another quantization.") from None


def _local_header(path: Path) -> "Header":
    from forebay.models.weights.gguf.header import read_header

    with path.open("rb") as file:
        return read_header(file)


def _outline(repository: str, parts: list[str], revision: str | None, mmproj: "Mmproj | None" = None) -> dict[str, str]:
    from forebay.models.gguf_outline import outline
    from forebay.models.weights.gguf.checks import join_parts, refuse_unusable

    try:
        header = join_parts(parts, [_remote_header(repository, part, revision) for part in parts])
        refuse_unusable(header)
        return outline(parts[0], header, files=[], divisors=None, mmproj=mmproj)
    except StartupError as error:
        raise StartupError(f"Cannot use {repository}/{parts[0]}. {error}") from None


def first_parts(files: Iterable[str]) -> list[str]:
    """Returns one name for each model among the files."""
    models = (file for file in files if file.lower().endswith(".gguf") and not _COMPANIONS.search(file))
    return list(dict.fromkeys(part_names(file)[0] for file in models))


def _tagged(tag: str, files: Iterable[str]) -> str | None:
    """Returns the model whose name ends in the tag, or else one in a folder whose name does.

    The shortest name wins, so that Q4_K_M means UD-Q4_K_M only if there is no other.
    """
    stems = {file: PART_SUFFIX.sub(r"\2", file) for file in first_parts(files)}
    for place in (r"\.gguf$", r"/[^/]+$"):
        pattern = re.compile(rf"(^|[-._/]){re.escape(tag)}{place}", re.IGNORECASE)
        matches = [file for file, stem in stems.items() if pattern.search(stem)]
        if matches:
            return min(matches, key=lambda file: (_is_variant(file, tag), len(stems[file])))
    return None


def _is_variant(file: str, tag: str | None) -> bool:
    """Returns whether the file is Unsloth's variant of the tag."""
    return f"ud-{tag}".lower() in file.lower()


def _cached_ggufs(repository: str, revision: str | None, tag: str | None) -> list[str]:
    """Returns the cached GGUF files, without Unsloth's variant of the tag, since the hub may have the plain one."""
    folder = cached_snapshot(repository, revision)
    names = [file.relative_to(folder).as_posix() for file in folder.rglob("*.gguf")] if folder else []
    return [name for name in names if not _is_variant(name, tag)]
