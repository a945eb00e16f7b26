"""The calls that are not inference. HTTP and gRPC give their answers the same shape, so both use these."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from forebay.api import VERSION
from forebay.api.transport.routes import Json
from forebay.pipelines.model import RepositoryModel
from forebay.pipelines.repository.manager import Repository
from forebay.pipelines.signature import TensorSpec
from forebay.runtime.errors import ForebayError, InvalidRequest, quoted
from forebay.serving.registry import ModelRegistry

EXTENSIONS = (
    "binary_tensor_data classification model_configuration model_repository model_repository(unload_dependents) "
    "parameters schedule_policy sequence statistics"
)
FILE_PREFIX = "file:"
"""A load's parameters that start with this are uploaded files."""


@dataclass(frozen=True)
class Control:
    registry: ModelRegistry
    repository: Repository

    def find(self, name: str, version: str = "") -> RepositoryModel:
        if version in ("", "-1"):
            return self.repository.find(name)
        if not (version.isascii() and version.isdecimal() and len(version) < 20):
            raise InvalidRequest(f"The version {quoted(version)} is not a number. Give one, or none for the latest.")
        return self.repository.find(name, int(version))

    async def ready(self) -> bool:
        return not (self.registry.fault() or self.registry.stopping) and await self.repository.ready()

    async def model_ready(self, name: str, version: str) -> bool:
        try:
            return await self.find(name, version).ready()
        except ForebayError:
            return False

    def server_metadata(self) -> Json:
        extensions = EXTENSIONS.split() + (["system_shared_memory"] if self.repository.regions.enabled else [])
        return {"name": self.repository.options.server_name, "version": VERSION, "extensions": extensions}

    def model_metadata(self, name: str, version: str) -> Json:
        def described(specs: dict[str, TensorSpec]) -> list[Json]:
            return [{"name": name, "datatype": spec.datatype, "shape": spec.shape} for name, spec in specs.items()]

        model = self.find(name, version)
        return {
            "name": name,
            "versions": [str(each.version) for each in self._versions(name, version)],
            "platform": model.config.platform or model.config.backend,
            "inputs": described(model.signature.inputs),
            "outputs": described(model.signature.outputs),
        }

    def statistics(self, name: str, version: str) -> Json:
        """Return a model's statistics, or with no name those of every model."""
        models = self._versions(name, version) if name else self.repository
        stats = [{"name": model.name, "version": str(model.version)} | model.stats.as_dict() for model in models]
        return {"model_stats": stats}

    async def index(self, only_ready: bool) -> list[dict[str, str]]:
        return [row for row in await self.repository.index() if not only_ready or row.get("state") == "READY"]

    async def load(self, name: str, parameters: Mapping[str, Any]) -> None:
        config = parameters.get("config")
        files = {
            key.removeprefix(FILE_PREFIX): value for key, value in parameters.items() if key.startswith(FILE_PREFIX)
        }
        for key in parameters:
            if key != "config" and not key.startswith(FILE_PREFIX):
                raise InvalidRequest(f"A load has no parameter {quoted(key)}. It has config, and {FILE_PREFIX}PATH.")
        if not (isinstance(config, str | None) and all(isinstance(content, bytes) for content in files.values())):
            raise InvalidRequest("A load's config must be a string of JSON, and its files must be bytes.")
        await self.repository.load(name, config, files)

    async def unload(self, name: str, parameters: Mapping[str, Any]) -> None:
        dependents = parameters.get("unload_dependents", False)
        if parameters.keys() - {"unload_dependents"} or not isinstance(dependents, bool):
            raise InvalidRequest("An unload has one parameter, unload_dependents, which is true or false.")
        await self.repository.unload(name, dependents)

    def _versions(self, name: str, version: str) -> list[RepositoryModel]:
        model = self.find(name, version)
        return [model] if version else [each for each in self.repository if each.name == name]
