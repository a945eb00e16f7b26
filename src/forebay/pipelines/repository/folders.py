"""The repository on disk. Every call here blocks, so the repository makes them on a thread."""

import errno
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from forebay.pipelines import config as configs
from forebay.pipelines.config import Config
from forebay.runtime.errors import Code, ForebayError, InvalidRequest, quoted


@dataclass(frozen=True, kw_only=True)
class ModelFolder:
    """A model's folder, and the prepared config of each version that is to be served."""

    path: Path
    configs: dict[int, Config]
    fingerprint: object
    config_was_sent: bool
    """Whether the config came with the load call, so that config.pbtxt has no say."""
    upload: TemporaryDirectory[str] | None
    """An uploaded folder is deleted when the last reference to this goes."""

    @property
    def members(self) -> list[str]:
        """The models that an ensemble's steps name. Any other kind of model has none."""
        steps = self.configs[max(self.configs)].ensemble_scheduling.step
        return list(dict.fromkeys(step.model_name for step in steps))


class RepositoryFolders:
    def __init__(self, roots: Sequence[Path], device: str) -> None:
        self._roots = roots
        self._device = device

    def scan(self) -> dict[str, list[Path]]:
        """Return the folders that have each model's name. A name that has more than one cannot be loaded."""
        found: dict[str, list[Path]] = {}
        for root in self._roots:
            for path in sorted(root.iterdir()):
                hidden = path.name.startswith(".") or path.name == "__MACOSX"
                if path.is_dir() and path.name.isprintable() and not hidden:
                    found.setdefault(path.name, []).append(path)
        return found

    def fingerprints(self) -> dict[str, object]:
        return {name: [_fingerprint(path) for path in paths] for name, paths in self.scan().items()}

    def read(self, name: str, config_json: str | None = None, files: Mapping[str, bytes] | None = None) -> ModelFolder:
        """Read a model. A config that was sent replaces the model's own, and uploaded `files` replace its folder."""
        upload = _store_upload(name, files) if files else None
        path = Path(upload.name, name) if upload else self._locate(name)
        config = configs.read_config(path) if config_json is None else configs.from_json(config_json)
        by_version = {version: deepcopy(config) for version in _served_versions(path, config)}
        for version, copy in by_version.items():
            configs.prepare(copy, name, path / str(version), self._device)
        return ModelFolder(
            path=path,
            configs=by_version,
            fingerprint=(config_json, _fingerprint(path)),
            config_was_sent=config_json is not None,
            upload=upload,
        )

    def _locate(self, name: str) -> Path:
        paths = self.scan().get(name)
        if not paths:
            raise ForebayError(f"The repository has no folder named {quoted(name)}.", code=Code.NOT_FOUND)
        if len(paths) > 1:
            raise InvalidRequest("It appears in two or more repositories. Remove all but one.")
        return paths[0]


def _fingerprint(folder: Path) -> object:
    """Return a value that changes when any file under the folder does."""
    entries = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if name != "__pycache__"]
        entries.add((Path(parent), 0, 0, 0))
        for path in (Path(parent, name) for name in files):
            if path.exists():
                stat = path.stat()
                entries.add((path, stat.st_mtime_ns, stat.st_size, stat.st_ino))
    return entries


def _served_versions(folder: Path, config: Config) -> list[int]:
    """Return the versions that the config's version_policy chooses."""
    versions = sorted(
        int(path.name) for path in folder.iterdir() if re.fullmatch(r"0|[1-9][0-9]{0,17}", path.name) and path.is_dir()
    )
    if not versions and configs.runtime_of(config) == "ensemble":  # Git does not keep an empty folder.
        versions = [1]
    policy = config.version_policy
    if policy.HasField("specific"):
        missing = set(policy.specific.versions) - set(versions)
        if missing:
            raise InvalidRequest(f"version_policy names version {min(missing)}, which has no folder.")
        versions = sorted(set(policy.specific.versions))
    elif not policy.HasField("all"):
        versions = versions[-(policy.latest.num_versions or 1) :]
    if not versions:
        raise InvalidRequest("It has no version. Put the model's file in a folder named 1.")
    return versions


def _store_upload(name: str, files: Mapping[str, bytes]) -> TemporaryDirectory[str]:
    if "/" in name or name.startswith("."):
        raise InvalidRequest(f"{quoted(name)} cannot be the name of a model's folder.")
    with ExitStack() as on_failure:
        try:
            upload = TemporaryDirectory(prefix="forebay-upload-")
            on_failure.callback(upload.cleanup)
            folder = configs.path_inside(Path(upload.name), name, "The model's name")
            for file, content in files.items():
                path = configs.path_inside(folder, file, "The name of a file")
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
        except OSError as error:
            if error.errno in (errno.EEXIST, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG):
                raise InvalidRequest(
                    f"The files' names clash, or one is too long: {error.strerror}. Rename them."
                ) from None
            raise ForebayError(
                f"Cannot store its files: {error.strerror}. Make room in the server's TMPDIR.", code=Code.UNAVAILABLE
            ) from None
        on_failure.pop_all()
    return upload
