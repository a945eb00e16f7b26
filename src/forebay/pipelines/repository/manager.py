"""The models that are served, and their loading and unloading. A replaced model stays until its work is done."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Coroutine, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from forebay.config.server_options import RepositoryOptions
from forebay.pipelines import config as configs
from forebay.pipelines.config.limits import read_limits, read_resource_counts
from forebay.pipelines.custom_metrics import CustomMetrics
from forebay.pipelines.ensemble.graph import Graph
from forebay.pipelines.ensemble.model import Ensemble
from forebay.pipelines.language_model import LanguageModel
from forebay.pipelines.model import ModelSource, RepositoryContext, RepositoryModel, VersionState
from forebay.pipelines.model_json import read_model_json
from forebay.pipelines.regions import RegionRegistry
from forebay.pipelines.repository.folders import ModelFolder, RepositoryFolders
from forebay.pipelines.response_cache.store import ResponseCache
from forebay.pipelines.scheduling.resources import ResourcePools
from forebay.pipelines.tensors import ErrorInfo
from forebay.pipelines.workers.environment import check_sent_config
from forebay.pipelines.workers.launcher import Launcher
from forebay.runtime.errors import Code, ForebayError, InvalidRequest, StartupError, quoted
from forebay.serving.registry import ModelRegistry

log = logging.getLogger(__name__)


@dataclass
class ModelEntry:
    """Everything that is known under one model's name."""

    folder: ModelFolder | None = None
    """The folder that the model was loaded from. An ensemble keeps this while it waits for a member to come back."""
    versions: dict[int, RepositoryModel] = field(default_factory=dict)
    """The versions that are being served."""
    states: dict[int, VersionState] = field(default_factory=dict)
    """This has every version that has ever been loaded."""
    reason: str = ""
    """Why the last load failed, or why an ensemble is unavailable."""
    only_as_member: bool = False
    """Whether the model was loaded only because an ensemble needs it."""
    retiring: list[RepositoryModel] = field(default_factory=list)
    """The replaced or unloaded copies that still have work."""
    limit_overrides: dict[str, Any] = field(default_factory=dict)


class Repository:
    def __init__(
        self, options: RepositoryOptions, registry: ModelRegistry, cores: int, device: str, replicated: bool = False
    ) -> None:
        self.options = options
        self.entries: dict[str, ModelEntry] = {}
        self.memory = registry.ledger.open_repository(registry.plan.fixed["repository"])
        self.resources = ResourcePools(read_resource_counts(list(options.rate_limit_resource)))
        self.regions = RegionRegistry(options.allow_client_shm)
        self._responses = ResponseCache(self.memory, options.response_cache_bytes)
        self.custom_metrics = CustomMetrics(self.memory)
        self._registry = registry
        self._context = RepositoryContext(
            self.memory,
            self.resources,
            self._responses,
            self.find,
            cores,
            self,
            self.custom_metrics,
            device,
            options.default_max_batch_size,
            replicated,
        )
        self._folders = RepositoryFolders(options, device)
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._tasks: set[asyncio.Task[None]] = set()
        self._closing = False
        self._retiring: set[RepositoryModel] = set()
        self._threaded_instances: dict[str, int] = {}
        """The number of instances of each ONNX or PyTorch model that is loaded or about to be."""

    def __iter__(self) -> Iterator[RepositoryModel]:
        return (model for _, entry in sorted(self.entries.items()) for _, model in sorted(entry.versions.items()))

    def find(self, name: str, version: int | None = None) -> RepositoryModel:
        """Return a version of a model, by default the latest. The errors are worded as Triton's clients expect."""
        entry = self.entries.get(name)
        if not entry:
            raise ForebayError(f"Request for unknown model: {quoted(name)} is not found", code=Code.NOT_FOUND)
        if version is None and entry.versions:
            return entry.versions[max(entry.versions)]
        if version in entry.versions:
            return entry.versions[version]
        if version in entry.states:
            raise ForebayError(
                f"Request for unknown model: {name!r} version {version} is not at ready state", code=Code.UNAVAILABLE
            )
        problem = "has no available versions" if version is None else f"version {version} is not found"
        raise ForebayError(f"Request for unknown model: {name!r} {problem}", code=Code.NOT_FOUND)

    async def start(self) -> None:
        options = self.options
        names = list(await asyncio.to_thread(self._folders.scan))
        if options.model_control_mode == "explicit" and "*" not in options.load_model:
            names = list(options.load_model)
        for name in names:  # Counting them all first lets the first to load leave cores for the rest.
            with suppress(ForebayError, OSError):
                self._count_threaded_instances(name, await asyncio.to_thread(self._folders.read, name))
        polls = options.model_control_mode == "poll"
        fingerprints = await asyncio.to_thread(self._folders.fingerprints) if polls else {}
        for name in names:
            try:
                await self._load(name)
            except ForebayError as error:
                if not options.keep_going:
                    raise StartupError(f"{error} To serve the others anyway, add --keep-going.") from None
        if polls:
            self._spawn(self._poll(fingerprints))

    async def load(
        self, name: str, config: str | None = None, files: Mapping[str, bytes] | None = None, *, may_wait: bool = True
    ) -> None:
        """Load or reload a model. The load goes on if its caller is cancelled.

        Without `may_wait`, it fails instead of waiting for another load of that model, which may be its caller.
        """
        self._require_explicit_mode()
        if files and not self.options.allow_model_upload:
            raise ForebayError(
                "Uploading model files is off. Start the server with --allow-model-upload.", code=Code.UNSUPPORTED
            )
        if files and config is None:
            raise InvalidRequest("A load with files needs the parameter config too.")
        await asyncio.shield(self._spawn(self._load(name, config, files, may_wait=may_wait)))

    async def load_folder(self, name: str, folder: ModelFolder) -> None:
        """Load a model that has been read, without its members. An error has only its cause, and is not logged."""
        await self._replace(name, folder, as_member=False)

    async def try_file(self, folder: ModelFolder, version: int) -> None:
        """Raise if a version's file cannot be opened. Its config may have problems, since nothing is served."""
        source = self._source(ModelEntry(), folder, version)
        if source.config.backend == "vllm":
            read_model_json(source.model_file)
        elif source.config.backend in configs.MODEL_FILES:
            await Launcher(source, self._context, 1).try_file(not self.options.disable_auto_complete_config)

    async def unload(self, name: str, with_members: bool = False, *, may_wait: bool = True) -> None:
        """Unload a model. `with_members` also unloads the models that were loaded only for it."""
        self._require_explicit_mode()
        if name in self.entries:
            await self._unload(name, with_members, may_wait)

    async def index(self) -> list[dict[str, str]]:
        rows = []
        for name in sorted({*await asyncio.to_thread(self._folders.scan), *self.entries}):
            entry = self.entries.get(name, ModelEntry())
            for version in sorted(entry.states):
                row = {"name": name, "version": str(version), "state": "READY", "reason": ""}
                if version not in entry.versions:
                    row["state"] = "UNLOADING" if entry.retiring else "UNAVAILABLE"
                    row["reason"] = entry.reason or "unloaded"
                rows.append(row)
            if not entry.states:
                rows.append({"name": name} | ({"state": "UNAVAILABLE", "reason": entry.reason} if entry.reason else {}))
        return rows

    def unavailable(self) -> dict[str, str]:
        """Return the models that cannot be served, each with the reason."""
        entries = sorted(self.entries.items())
        return {name: entry.reason for name, entry in entries if entry.reason and not entry.versions}

    async def ready(self) -> bool:
        """Whether every model that should be served can be. With --lenient-readiness, that does not matter."""
        if self.options.lenient_readiness:
            return True
        if self.options.model_control_mode != "explicit" and self.unavailable():
            return False
        return all(await asyncio.gather(*(model.ready() for model in self)))

    def change_limits(self, model: RepositoryModel, changes: Any) -> None:
        """Override limits for all versions of a model, and across reloads. None gives a limit back to the config."""
        read_limits(changes, model.LIMITS)
        entry = self.entries[model.name]
        for name, value in changes.items():
            if value is None:
                entry.limit_overrides.pop(name, None)
            else:
                entry.limit_overrides[name] = value
        for each in (*entry.versions.values(), *self._retiring):
            each.apply_limit_overrides()

    def refuse_waiting(self, reason: str) -> None:
        for model in (*self, *self._retiring):
            model.queue.fail_all(ErrorInfo(Code.UNAVAILABLE, reason))

    async def close(self) -> None:
        """Finalize every model, whatever it still has to do."""
        self._closing = True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.gather(*(model.close() for model in (*self, *self._retiring)))

    def _require_explicit_mode(self) -> None:
        mode = self.options.model_control_mode
        if mode != "explicit":
            raise ForebayError(
                f"Explicit model load / unload is not allowed in the control mode {mode}. "
                "Start the server with --model-control-mode explicit.",
                code=Code.UNAVAILABLE,
            )

    def _lock(self, name: str, may_wait: bool) -> asyncio.Lock:
        if self._closing:
            raise ForebayError("The server is stopping.", code=Code.UNAVAILABLE)
        if self._locks[name].locked() and not may_wait:
            raise ForebayError(
                f"The model {quoted(name)} is being loaded already, perhaps by the model that asks. Ask from execute.",
                code=Code.UNAVAILABLE,
            )
        return self._locks[name]

    def _spawn(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _load(
        self,
        name: str,
        config: str | None = None,
        files: Mapping[str, bytes] | None = None,
        parents: tuple[str, ...] = (),
        may_wait: bool = True,
    ) -> None:
        """Load a model and its members, for the ensembles in `parents`. If it fails, what was being served still is."""
        try:
            path = (*parents, name)
            if name in parents:
                raise InvalidRequest(f"It contains itself, through {' → '.join(path)}.")
            folder = await asyncio.to_thread(self._folders.read, name, config, files)
            if folder.config_was_sent and not self.options.allow_model_upload:
                await asyncio.to_thread(check_sent_config, folder.configs[max(folder.configs)], folder.path)
            for member in folder.members:
                if member in path or not self._serves_sent_config(member):
                    with self._context.loads[name].waiting_for(self._context.loads[member]):
                        await self._load(member, parents=path, may_wait=may_wait)
            async with self._lock(name, may_wait):
                await self._replace(name, folder, as_member=bool(parents))
        except (ForebayError, OSError) as error:
            code = error.code if isinstance(error, ForebayError) else Code.INTERNAL
            if name in self.entries or code is not Code.NOT_FOUND:
                self.entries.setdefault(name, ModelEntry()).reason = str(error)
            message = f"The model {quoted(name)} failed to load. {error}"
            if not parents:
                log.error("%s", message)
            raise ForebayError(message, code=Code.INVALID_ARGUMENT if code is Code.NOT_FOUND else code) from None

    def _serves_sent_config(self, name: str) -> bool:
        """Whether a model runs with a config from a load call, which loading an ensemble must not undo."""
        entry = self.entries.get(name)
        return bool(entry and entry.versions and entry.folder and entry.folder.config_was_sent)

    async def _replace(self, name: str, folder: ModelFolder, as_member: bool) -> None:
        """Build every version in a folder and serve those, unless the same files are being served and are healthy."""
        entry = self.entries.setdefault(name, ModelEntry())
        entry.only_as_member = as_member and (entry.only_as_member or not entry.versions)
        unchanged = entry.versions and entry.folder and entry.folder.fingerprint == folder.fingerprint
        if unchanged and all(await asyncio.gather(*(model.ready() for model in entry.versions.values()))):
            return
        self._count_threaded_instances(name, folder)
        versions: dict[int, RepositoryModel] = {}
        try:
            for version in folder.configs:
                versions[version] = await self._build(self._source(entry, folder, version))
        except BaseException:
            await asyncio.gather(*(model.close() for model in versions.values()))
            self._count_threaded_instances(name, entry.folder)
            raise
        self._swap(entry, folder, versions)
        self._relink_ensembles()
        log.info("Loaded the model %r, version %s.", name, ", ".join(map(str, versions)))

    def _source(self, entry: ModelEntry, folder: ModelFolder, version: int) -> ModelSource:
        if version not in entry.states:
            entry.states[version] = VersionState(self.memory.inputs.share(), self.memory.tensors.share())
        return ModelSource(
            version=version,
            folder=folder.path,
            config=folder.configs[version],
            state=entry.states[version],
            limit_overrides=entry.limit_overrides,
            retiring=entry.retiring,
            upload=folder.upload,
        )

    async def _build(self, source: ModelSource) -> RepositoryModel:
        match configs.runtime_of(source.config):
            case "ensemble":
                return self._build_ensemble(source)
            case "vllm":
                if any(source.config.name in each.names for each in self._registry.listed):
                    raise InvalidRequest("The server's own language model has that name. Rename the folder.")
                model = LanguageModel(source, self._context, self._registry)
                await model.load()
                return model
            case _:
                launcher = Launcher(source, self._context, sum(self._threaded_instances.values()))
                return await launcher.load(complete_config=not self.options.disable_auto_complete_config)

    def _build_ensemble(self, source: ModelSource) -> Ensemble:
        return Ensemble(source, self._context, self._build_graph)

    def _build_graph(self, ensemble: Ensemble) -> Graph:
        def find_member(name: str, version: int | None) -> RepositoryModel:
            if ensemble.name in self._with_all_members(name):
                raise InvalidRequest(f"It contains itself, through {name!r}.")
            try:
                return self.find(name, version)
            except ForebayError as error:
                raise InvalidRequest(f"Its member {quoted(name)} is not available. {error}.") from None

        return Graph(ensemble.config, ensemble.signature, find_member)

    def _with_all_members(self, name: str) -> set[str]:
        entry = self.entries.get(name)
        members = entry.folder.members if entry and entry.folder and entry.versions else ()
        return {name}.union(*map(self._with_all_members, members))

    def _swap(self, entry: ModelEntry, folder: ModelFolder | None, versions: dict[int, RepositoryModel]) -> None:
        """Serve these versions under an entry's name, and retire the ones that it had."""
        self._responses.clear()  # Any model's answers may depend on this one, through a step or a call.
        for model in entry.versions.values():
            self._retiring.add(model)
            entry.retiring.append(model)
            self._spawn(self._retire(entry, model))
            if isinstance(model, LanguageModel):
                self._registry.withdraw(model.service)
        entry.folder = folder
        entry.versions = versions
        entry.reason = ""
        newest = versions[max(versions)] if versions else None
        if isinstance(newest, LanguageModel):
            self._registry.publish(newest.service, newest.options, newest.pins)

    async def _retire(self, entry: ModelEntry, model: RepositoryModel) -> None:
        model.pins.unpin()
        await model.pins.released.wait()
        await model.close()
        self._retiring.remove(model)
        entry.retiring.remove(model)

    def _relink_ensembles(self) -> None:
        """Give ensembles their members' newest copies. An ensemble that cannot run is unavailable until it can."""
        changed = True
        while changed:  # A change to one ensemble may change those that contain it.
            changed = False
            for name, entry in self.entries.items():
                if entry.folder and entry.folder.members and self._relink(name, entry, entry.folder):
                    changed = True

    def _relink(self, name: str, entry: ModelEntry, folder: ModelFolder) -> bool:
        """Bring one ensemble up to date, and return whether it changed."""
        was_served = bool(entry.versions)
        changed = False
        try:
            if not was_served:
                sources = (self._source(entry, folder, version) for version in folder.configs)
                self._swap(entry, folder, {source.version: self._build_ensemble(source) for source in sources})
            for ensemble in entry.versions.values():
                assert isinstance(ensemble, Ensemble)
                graph = self._build_graph(ensemble)
                if graph.fingerprint != ensemble.graph.fingerprint:
                    ensemble.replace_graph(graph)
                    changed = True
        except ForebayError as error:
            if was_served:
                log.warning("The ensemble %r is unavailable. %s", name, error)
            self._swap(entry, folder, {})
            entry.reason = str(error)
        return changed or was_served != bool(entry.versions)

    async def _unload(self, name: str, with_members: bool, may_wait: bool = True) -> None:
        entry = self.entries[name]
        async with self._lock(name, may_wait):
            members = entry.folder.members if entry.folder and with_members else []
            self._swap(entry, None, {})
            for model in entry.retiring:
                model.end_sequences()
            self._count_threaded_instances(name, None)
            self._relink_ensembles()
        for member in members:
            needed = any(other.folder and member in other.folder.members for other in self.entries.values())
            if member in self.entries and self.entries[member].only_as_member and not needed:
                await self._unload(member, with_members, may_wait)

    def _count_threaded_instances(self, name: str, folder: ModelFolder | None) -> None:
        versions = folder.configs.values() if folder else ()
        threaded = [config for config in versions if config.backend in ("onnxruntime", "pytorch")]
        self._threaded_instances[name] = sum(map(configs.instance_count, threaded))

    async def _poll(self, before: dict[str, object]) -> None:
        """Follow the folders on disk. `before` has their fingerprints from before the first loads."""
        while True:
            await asyncio.sleep(self.options.repository_poll_secs)
            try:
                now = await asyncio.to_thread(self._folders.fingerprints)
            except OSError as error:
                log.error("Cannot poll the repository: %s", error)
                continue
            if now == before:
                continue
            for name in (before.keys() - now.keys()) & self.entries.keys():
                await self._unload(name, with_members=False)
            for name in now:
                failed = name not in self.entries or not self.entries[name].folder  # Another's change may mend it.
                if failed or now[name] != before.get(name):
                    with suppress(ForebayError):
                        await self._load(name)
            before = now
