"""The devices of a model's instances. Afterwards no group is KIND_AUTO, and every KIND_GPU group lists its GPUs."""

import logging
import subprocess
import sys
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from forebay.pipelines.config.files import Config

log = logging.getLogger(__name__)
MAX_INSTANCES = 256
USE_THE_CPU = "To run the model on the CPU, add --device cpu."
_COUNT_GPUS = """
import ctypes
driver = ctypes.CDLL("libcuda.so.1")
count = ctypes.c_int()
driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
print(count.value)
"""
_CUDA_BUILDS = {
    "onnxruntime": (
        "onnxruntime",
        "capi/libonnxruntime_providers_cuda.so",
        "pip uninstall -y onnxruntime && pip install 'onnxruntime-gpu[cuda,cudnn]'",
    ),
    "pytorch": ("torch", "lib/libtorch_cuda.so", "pip uninstall -y torch && pip install torch"),
}
"""Each runtime's package, a file that only its build for CUDA has, and the command that installs that build."""


@cache
def gpu_count() -> int:
    """Ask NVIDIA's driver. That is done in another process, since the driver keeps memory in whichever one calls it."""
    answer = subprocess.run([sys.executable, "-I", "-S", "-c", _COUNT_GPUS], capture_output=True)
    return int(answer.stdout or 0)


def instance_count(config: Config) -> int:
    """As in Triton, a group's count is for each of its GPUs."""
    return sum(group.count * max(1, len(group.gpus)) for group in config.instance_group)


def place_instances(config: Config, device: str) -> Iterator[str]:
    """Fill in each group's name, count, kind and GPUs, and yield the problems. `device` is the value of --device."""
    for index, group in enumerate(config.instance_group or [config.instance_group.add()]):
        group.name = group.name or f"{config.name}_{index}"
        group.count = group.count or 1
        if group.kind not in group.Kind.values():
            yield "instance_group.kind is unknown. Use KIND_AUTO, KIND_CPU, KIND_GPU or KIND_MODEL."
        elif group.kind in (group.KIND_CPU, group.KIND_MODEL):
            if group.gpus:
                yield f"instance_group.gpus does not go with {group.Kind.Name(group.kind)}. Remove it, or use KIND_GPU."
        elif device == "cpu":
            _move_to_cpu(group)
        elif config.backend == "vllm" and group.kind == group.KIND_AUTO and not group.gpus:
            group.kind = group.KIND_MODEL  # Its engine chooses, since that knows which options need the CPU.
        else:
            yield from _place_on_gpus(config, group, device)
    limit = 1 if config.backend == "vllm" else MAX_INSTANCES
    if min(group.count for group in config.instance_group) < 1 or instance_count(config) > limit:
        yield (
            f"instance_group.count must add up to between 1 and {limit} for {config.backend} models, and it counts "
            "once for each GPU. Correct it, or list fewer gpus."
        )


def _place_on_gpus(config: Config, group: Any, device: str) -> Iterator[str]:
    """KIND_AUTO takes the CPU if it cannot have the GPUs, unless --device asks for one."""
    gpus = list(group.gpus)
    if not gpus and device.startswith("cuda:"):
        gpus = [int(device.removeprefix("cuda:"))]
    elif not gpus:
        gpus = [0] if config.backend == "vllm" else list(range(gpu_count()))
    obstacle = _missing_gpu(gpus) or _missing_cuda_build(config)
    if obstacle and group.kind == group.KIND_AUTO and device == "auto":
        if gpu_count() or group.gpus:
            log.warning("The model %r runs on the CPU, because %s.", config.name, obstacle)
        _move_to_cpu(group)
        return
    if obstacle:
        asker = "instance_group has KIND_GPU" if group.kind == group.KIND_GPU else f"--device is {device}"
        yield f"{asker}, but {obstacle}. {USE_THE_CPU}"
    group.kind = group.KIND_GPU
    group.gpus[:] = gpus


def _move_to_cpu(group: Any) -> None:
    group.kind = group.KIND_CPU
    group.ClearField("gpus")


def _missing_gpu(gpus: list[int]) -> str | None:
    if not gpu_count():
        return "this machine has no GPU"
    absent = [gpu for gpu in gpus if not 0 <= gpu < gpu_count()]
    return f"there is no GPU {absent[0]}: this machine's are 0 to {gpu_count() - 1}" if absent else None


def _missing_cuda_build(config: Config) -> str | None:
    """The packages of a model's own environment are not known until its worker starts."""
    if config.backend not in _CUDA_BUILDS or (config.backend == "pytorch" and has_own_environment(config)):
        return None
    package, library, command = _CUDA_BUILDS[config.backend]
    spec = find_spec(package)
    if spec and spec.origin and (Path(spec.origin).parent / library).exists():
        return None
    return f"{package} is not installed with CUDA (run `{command}`)"


def has_own_environment(config: Config) -> bool:
    return config.backend in ("python", "pytorch") and "EXECUTION_ENV_PATH" in config.parameters
