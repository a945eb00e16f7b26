"""Finding everything that would stop a repository's models from loading.

The checks are loading's own. Loading stops at the first stage that fails, and this goes on to whichever later stages
can still run: a model's file is opened although its config has problems, and an ensemble's graph is checked although
a member is missing.
"""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path

from tritonclient.grpc.model_config_pb2 import DataType

from forebay.pipelines import config as configs
from forebay.pipelines.config import Config
from forebay.pipelines.ensemble.checks import graph_problems
from forebay.pipelines.problems import problems_in
from forebay.pipelines.repository.folders import ModelFolder, RepositoryFolders
from forebay.pipelines.repository.manager import Repository
from forebay.pipelines.signature import Signature, read_labels
from forebay.runtime.errors import ForebayError, quoted


@dataclass
class ModelVerdict:
    """What was found for one model."""

    problems: list[str] = field(default_factory=list)
    lacks_members: bool = False
    """Whether this is an ensemble whose config was checked by itself."""
    signatures: dict[int, Signature | None] = field(default_factory=dict)
    """The tensors of each version that would be served, or None if only its model's file could tell."""

    def add(self, *problems: str) -> None:
        self.problems = list(dict.fromkeys([*self.problems, *problems]))


class RepositoryCheck:
    def __init__(self, folders: RepositoryFolders, repository: Repository | None) -> None:
        """Models are loaded into the `repository`, and stay there. With None, only their configs are checked."""
        self.verdicts: dict[str, ModelVerdict] = {}
        self._folders = folders
        self._repository = repository
        self._paths = folders.scan()

    async def check(self, name: str, parents: tuple[str, ...] = ()) -> ModelVerdict:
        """Check a model and its members, for the ensembles in `parents`."""
        if name in self.verdicts:
            return self.verdicts[name]
        verdict = ModelVerdict()
        self.verdicts[name] = verdict
        try:
            folder = self._folders.inspect(name)
        except (ForebayError, OSError) as error:
            verdict.add(*problems_in(error))
            return verdict
        verdict.add(*folder.config_problems)
        if self._repository:  # Git keeps no empty folder, so a checkout without its weights lacks the versions too.
            verdict.add(*folder.version_problems)
        verdict.signatures = {version: _declared_signature(config) for version, config in folder.configs.items()}
        newest = folder.configs[max(folder.configs)]
        if configs.runtime_of(newest) == "ensemble":
            await self._check_steps(newest, verdict, (*parents, name))
        if self._repository:
            verdict.add(*_label_problems(newest, folder.path))
            if verdict.problems or len(folder.configs) > 1:
                await self._try_files(self._repository, folder, verdict)
            if not verdict.problems:
                await self._load(self._repository, name, folder, verdict)
        return verdict

    async def _try_files(self, repository: Repository, folder: ModelFolder, verdict: ModelVerdict) -> None:
        for version in folder.configs:
            try:
                if (folder.path / str(version)).is_dir():
                    await repository.try_file(folder, version)
            except (ForebayError, OSError) as error:
                # The worker reads the config's parameters too, and so may repeat a problem with them.
                if not any(known in str(error) for known in folder.config_problems):
                    verdict.add(f"In version {version}: {error}" if len(folder.configs) > 1 else str(error))

    async def _load(self, repository: Repository, name: str, folder: ModelFolder, verdict: ModelVerdict) -> None:
        try:
            await repository.load_folder(name, folder)
        except (ForebayError, OSError) as error:
            verdict.add(*problems_in(error))
        else:
            verdict.signatures = {version: repository.find(name, version).signature for version in folder.configs}

    async def _check_steps(self, config: Config, verdict: ModelVerdict, path: tuple[str, ...]) -> None:
        members = [await self._check_member(step, verdict, path) for step in config.ensemble_scheduling.step]
        if _describes_its_tensors(config):
            verdict.add(*graph_problems(config, _signature(config), members))

    async def _check_member(self, step: Config, ensemble: ModelVerdict, path: tuple[str, ...]) -> Signature | None:
        """Add to an ensemble's verdict what its member means for it, and return the member's tensors."""
        name = step.model_name
        if name in path:
            ensemble.add(f"It contains itself, through {' → '.join((*path, name))}. Remove that step.")
            return None
        if name not in self._paths:
            if not self._repository and self._is_alone(path[-1]):
                ensemble.lacks_members = True
            else:
                ensemble.add(f"The repository has no folder for its member {quoted(name)}. Add it, or fix model_name.")
            return None
        member = await self.check(name, path)
        if member.problems:
            ensemble.add(f"Its member {name!r} cannot load. Fix that model.")
        if not member.signatures:
            return None
        if self._repository and step.model_version > 0 and step.model_version not in member.signatures:
            ensemble.add(
                f"Its member {name!r} does not serve version {step.model_version}. "
                "Change model_version, or the member's version_policy."
            )
        return member.signatures.get(step.model_version, member.signatures[max(member.signatures)])

    def _is_alone(self, name: str) -> bool:
        """Whether a config has been taken out of its repository, to be checked by itself."""
        others = (path for other, paths in self._paths.items() if other != name for path in paths)
        return not any((path / "config.pbtxt").exists() for path in others)


def _label_problems(config: Config, folder: Path) -> Iterator[str]:
    for entry in config.output:
        try:
            read_labels(folder, entry.label_filename)
        except ForebayError as error:
            yield str(error)


def _describes_its_tensors(config: Config) -> bool:
    entries = (*config.input, *config.output)
    return all(entry.data_type and entry.data_type in DataType.values() and entry.dims for entry in entries)


def _declared_signature(config: Config) -> Signature | None:
    """Return the tensors in a config, unless it leaves some for its model to fill in."""
    return _signature(config) if config.input and config.output and _describes_its_tensors(config) else None


def _signature(config: Config) -> Signature:
    """Make a signature without reading its labels, which a graph's checks do not need."""
    unlabelled = deepcopy(config)
    for entry in unlabelled.output:
        entry.ClearField("label_filename")
    return Signature(unlabelled, Path())
