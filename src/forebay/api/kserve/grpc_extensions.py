"""The gRPC calls of Triton's extensions for shared memory, tracing and logging. Each returns its reply's fields."""

from collections.abc import Awaitable, Callable
from typing import Any

from forebay.api.kserve import settings
from forebay.api.kserve.control import Control
from forebay.api.kserve.grpc_messages import read_parameters
from forebay.api.kserve.shared_tensors import no_cuda_memory
from forebay.api.transport.routes import Json

_LOG_FIELDS = {bool: "bool_param", int: "uint32_param", str: "string_param"}


async def _regions(control: Control, message: Any) -> Json:
    return {"regions": {region["name"]: region for region in control.repository.regions.status(message.name)}}


async def _register(control: Control, message: Any) -> Json:
    await control.repository.regions.register(message.name, message.key, message.offset, message.byte_size)
    return {}


async def _unregister(control: Control, message: Any) -> Json:
    control.repository.regions.unregister(message.name)
    return {}


async def _all_cuda_regions(_: Control, message: Any) -> Json:
    """Clients list and clear their CUDA regions when they start, and there are never any."""
    if message.name:
        raise no_cuda_memory()
    return {}


async def _register_cuda(_: Control, __: Any) -> Json:
    raise no_cuda_memory()


async def _trace_settings(control: Control, message: Any) -> Json:
    changes = {name: list(message.settings[name].value) for name in message.settings}
    current = settings.trace_settings(control, message.model_name, changes)
    return {"settings": {name: {"value": settings.as_strings(value)} for name, value in current.items()}}


async def _log_settings(_: Control, message: Any) -> Json:
    current = settings.log_settings(read_parameters(message.settings))
    return {"settings": {name: {_LOG_FIELDS[type(value)]: value} for name, value in current.items()}}


EXTENSION_CALLS: dict[str, Callable[[Control, Any], Awaitable[Json]]] = {
    "SystemSharedMemoryStatus": _regions,
    "SystemSharedMemoryRegister": _register,
    "SystemSharedMemoryUnregister": _unregister,
    "CudaSharedMemoryStatus": _all_cuda_regions,
    "CudaSharedMemoryRegister": _register_cuda,
    "CudaSharedMemoryUnregister": _all_cuda_regions,
    "TraceSetting": _trace_settings,
    "LogSettings": _log_settings,
}
