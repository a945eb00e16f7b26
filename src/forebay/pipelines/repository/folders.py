"""The repository on disk. Every call here blocks, so the repository makes them on a thread."""

import errno
import os
import re
from collections.abc import Mapping
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from forebay.config.server_options import RepositoryOptions
from forebay.pipelines import config as configs
from forebay.pipelines.config import Config
from forebay.pipelines.problems import refuse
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
    version_problems: list[str]
    config_problems: list[str]

    @property
    def members(self) -> list[str]:
        """The models that an ensemble's steps name. Any other kind of model has none."""
        steps = self.configs[max(self.configs)].ensemble_scheduling.step
        return list(dict.fromkeys(step.model_name for step in steps))


class RepositoryFolders:
    def __init__(self, options: RepositoryOptions, device: str) -> None:
        self._options = options
        self._roots = [root.absolute() for root in options.model_repository]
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
        folder = self.inspect(name, config_json, files)
        refuse([*folder.version_problems, *folder.config_problems])
        return folder

    def inspect(
        self, name: str, config_json: str | None = None, files: Mapping[str, bytes] | None = None
    ) -> ModelFolder:
        """Read a model whatever its problems. This raises only if there is no config to go on."""
        upload = _store_upload(name, files) if files else None
        path = Path(upload.name, name) if upload else self._locate(name)
        if config_json is None:
            config = configs.read_config(path, self._options.model_config_name)
        else:
            config = configs.from_json(config_json)
        versions, version_problems = _served_versions(path, config)
        by_version = {version: deepcopy(config) for version in versions}
        completed = self._options.disable_auto_complete_config
        config_problems = []
        for version, copy in by_version.items():
            config_problems += configs.find_problems(copy, name, path / str(version), self._device, completed)
        return ModelFolder(
            path=path,
            configs=by_version,
            fingerprint=(config_json, _fingerprint(path)),
            config_was_sent=config_json is not None,
            upload=upload,
            version_problems=version_problems,
            config_problems=config_problems,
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


def is_model_folder(path: Path) -> bool:
    """Whether a folder has a config or, without one, a version with a model's file in it."""
    if not path.is_dir():
        return False
    files = (path / str(version) / name for version in _versions_in(path) for name in configs.MODEL_FILES.values())
    return (path / "config.pbtxt").exists() or any(file.exists() for file in files)


def _versions_in(folder: Path) -> list[int]:
    return sorted(
        int(path.name) for path in folder.iterdir() if re.fullmatch(r"0|[1-9][0-9]{0,17}", path.name) and path.is_dir()
    )


def _served_versions(folder: Path, config: Config) -> tuple[list[int], list[str]]:
    """Return the versions that the config's version_policy chooses, at least one, and the problems with them."""
    found = _versions_in(folder)
    if not found and configs.runtime_of(config) == "ensemble":  # Git does not keep an empty folder.
        found = [1]
    policy = config.version_policy
    if policy.HasField("specific"):
        versions = sorted(set(policy.specific.versions))
    else:
        versions = found if policy.HasField("all") else found[-(policy.latest.num_versions or 1) :]
    if not versions:
        return [1], ["It has no version. Put the model's file in a folder named 1."]
    return versions, [
        f"version_policy names version {version}, which has no folder. Add that, or change the policy."
        for version in versions
        if version not in found
    ]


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
