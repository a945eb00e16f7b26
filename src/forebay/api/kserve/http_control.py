"""The HTTP handlers that run no model: health, metadata, loading, limits, shared memory and settings."""

import base64
from typing import Any, TypeVar

import msgspec
from starlette.requests import Request

from forebay.api.kserve import settings
from forebay.api.kserve.control import FILE_PREFIX, Control
from forebay.api.kserve.http_requests import read_control, receive_body
from forebay.api.transport.routes import Json
from forebay.memory.accounts import Charge
from forebay.memory.limits import RAISE_REQUEST_SIZE
from forebay.pipelines.config import as_dict
from forebay.pipelines.config.limits import Count, PoolName
from forebay.runtime.errors import Code, ForebayError, InvalidRequest, quoted

T = TypeVar("T")


class Index(msgspec.Struct):
    ready: bool = False


class Parameters(msgspec.Struct):
    parameters: dict[str, Any] = {}


class PoolSize(msgspec.Struct, forbid_unknown_fields=True):
    size: Count


class RegisterRegion(msgspec.Struct):
    key: str
    byte_size: int
    offset: int = 0


class ControlHandlers:
    """The routes that run no model. Each returns its JSON, or None for an empty answer."""

    def __init__(self, control: Control, timeout: float) -> None:
        self._control = control
        self._repository = control.repository
        self._timeout = timeout
        self._bodies = control.repository.memory.inputs.share()

    async def live(self, _: Request) -> None:
        """The server is live even while an engine restarts, which a supervisor must not cut short."""

    async def ready(self, _: Request) -> None:
        if not await self._control.ready():
            raise InvalidRequest("The server is not ready. See /v2/repository/index.")

    async def model_ready(self, request: Request) -> None:
        if not await self._control.model_ready(*_name_and_version(request)):
            raise InvalidRequest("The model is not ready. See /v2/repository/index.")

    async def server(self, _: Request) -> Json:
        return self._control.server_metadata()

    async def metadata(self, request: Request) -> Json:
        return self._control.model_metadata(*_name_and_version(request))

    async def config(self, request: Request) -> Json:
        return as_dict(self._control.find(*_name_and_version(request)).config)

    async def statistics(self, request: Request) -> Json:
        return self._control.statistics(*_name_and_version(request))

    async def index(self, request: Request) -> list[dict[str, str]]:
        return await self._control.index((await self._read(request, Index)).ready)

    async def load(self, request: Request) -> None:
        with Charge(self._bodies) as charge:
            parameters = (await self._read_charged(request, Parameters, charge)).parameters
            try:
                for name in (name for name in parameters if name.startswith(FILE_PREFIX)):
                    parameters[name] = base64.b64decode(parameters[name])
            except (ValueError, TypeError):
                raise InvalidRequest(f"The parameter {quoted(name)} must be in base64.") from None
            await self._control.load(request.path_params["name"], parameters)

    async def unload(self, request: Request) -> None:
        given = await self._read(request, Parameters)
        await self._control.unload(request.path_params["name"], given.parameters)

    async def limits(self, request: Request) -> Json:
        model = self._control.find(*_name_and_version(request))
        return {"limits": {name: getattr(model.limits, name) for name in model.LIMITS}, "load": model.current_load()}

    async def change_limits(self, request: Request) -> Json:
        changes = await self._read(request, dict[str, Any])
        self._repository.change_limits(self._control.find(*_name_and_version(request)), changes)
        return await self.limits(request)

    async def reset_limits(self, request: Request) -> Json:
        model = self._control.find(*_name_and_version(request))
        self._repository.change_limits(model, dict.fromkeys(model.LIMITS))
        return await self.limits(request)

    async def pools(self, _: Request) -> dict[str, Json]:
        resources = self._repository.resources
        return {name: {"size": size, "used": resources.used[name]} for name, size in sorted(resources.sizes().items())}

    async def pool(self, request: Request) -> Json:
        name = _pool_name(request)
        pools = await self.pools(request)
        if name not in pools:
            raise ForebayError(f"There is no pool {name!r}. GET /v2/resources lists them.", code=Code.NOT_FOUND)
        return pools[name]

    async def resize_pool(self, request: Request) -> Json:
        self._repository.resources.resize(_pool_name(request), (await self._read(request, PoolSize)).size)
        return await self.pool(request)

    async def remove_pool(self, request: Request) -> None:
        await self.pool(request)  # This raises if there is no such pool.
        self._repository.resources.resize(_pool_name(request), None)

    async def regions(self, request: Request) -> object:
        return self._repository.regions.status(request.path_params.get("region", ""))

    async def register_region(self, request: Request) -> None:
        given = await self._read(request, RegisterRegion)
        await self._repository.regions.register(request.path_params["region"], given.key, given.offset, given.byte_size)

    async def unregister_regions(self, request: Request) -> None:
        self._repository.regions.unregister(request.path_params.get("region", ""))

    async def cuda_regions(self, _: Request) -> object:
        return []

    async def unregister_cuda_regions(self, _: Request) -> None:
        """Clients clear their CUDA regions when they start, and there are never any."""

    async def trace_settings(self, request: Request) -> Json:
        changes = await self._read(request, dict[str, Any])
        return settings.trace_settings(self._control, request.path_params.get("name", ""), changes)

    async def log_settings(self, request: Request) -> Json:
        return settings.log_settings(await self._read(request, dict[str, Any]))

    async def _read(self, request: Request, body_type: type[T]) -> T:
        with Charge(self._bodies) as charge:
            return await self._read_charged(request, body_type, charge)

    async def _read_charged(self, request: Request, body_type: type[T], charge: Charge) -> T:
        limits = self._control.registry.limits
        max_bytes = limits.tensor_body
        remedy = RAISE_REQUEST_SIZE
        if not self._repository.options.allow_model_upload:
            max_bytes = min(max_bytes, limits.text_body)
            remedy = ""
        return await read_control(
            await receive_body(request, charge, max_bytes, self._timeout, remedy), body_type, charge
        )


def _name_and_version(request: Request) -> tuple[str, str]:
    return request.path_params.get("name", ""), request.path_params.get("version", "")


def _pool_name(request: Request) -> str:
    try:
        name: str = msgspec.convert(request.path_params["pool"], PoolName)
    except msgspec.ValidationError:
        raise InvalidRequest("A pool's name is up to 128 letters, digits, dots, dashes and underscores.") from None
    return name
