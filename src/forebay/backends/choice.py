"""Chooses a back end and a device from the options. PyTorch is imported only if it may be used."""

import ctypes
import logging
from importlib.util import find_spec
from pathlib import Path

from forebay.backends.loading import BackendConfig, Loader, ModelFiles
from forebay.config.options import Placement, changed, flag
from forebay.config.sizes import parse_size
from forebay.models.pooling import PoolingHead
from forebay.models.registry import needed_only_for_images, read_model
from forebay.models.weights.checkpoint import open_weights
from forebay.runtime.errors import StartupError, Unsuited

log = logging.getLogger(__name__)
INSTALL = "Install Forebay with its cuda extra: pip install '.[cuda]' in its checkout."


def open_model(
    folder: Path, max_model_len: int | None = None, declared: bool = False, max_view_tokens: int = 0
) -> ModelFiles:
    model = read_model(folder, max_model_len, max_view_tokens)
    try:
        return ModelFiles(model, open_weights(folder, model, declared))
    except StartupError:
        if not model.tower:
            raise
        open_model(folder, max_model_len, declared)  # This raises the text model's own fault, if it has one.
        with needed_only_for_images():
            raise


def choose(model: ModelFiles, draft: ModelFiles | None, config: BackendConfig) -> Loader:
    """Return the loader of this process's rank. Several ranks never fall back to the CPU, since all must agree."""
    if draft and any(isinstance(each.model.head, PoolingHead) for each in (model, draft)):
        raise StartupError("A model that embeds or classifies can neither have a draft nor be one. Drop --draft-model.")
    options = config.options
    sharded = options.tensor_parallel_size > 1
    asks_for_gpu = options.device.startswith("cuda") or options.gpu_memory is not None
    may_use_gpu = options.device == "auto" and options.backend != "cpu" and not asks_for_gpu and has_driver()
    if asks_for_gpu or may_use_gpu:
        try:
            return _torch_loader(model, draft, config, int(options.device.partition(":")[2] or 0))
        except Unsuited as reason:
            if asks_for_gpu or sharded:
                raise
            log.warning("The GPU is not used. %s", reason)
    if sharded and options.backend == "auto" and config.rank == 0:
        log.warning("On a CPU, several ranks need the torch back end. One rank would be many times faster.")
    if sharded or options.backend == "torch":
        return _torch_loader(model, draft, config, None)
    from forebay.backends.cpu.loader import CpuLoader

    return CpuLoader(model, draft, config)


def has_driver() -> bool:
    """Return whether NVIDIA's driver is there and shows this process a GPU."""
    try:
        return bool(ctypes.CDLL("libcuda.so.1").cuInit(0) == 0)
    except OSError:
        return False


def check_for_torch(options: Placement, gpu: bool) -> None:
    """Refuse what only the CPU back end has."""
    cpu_only = {"kv_cache_dtype", "activations"}
    if gpu:
        cpu_only.add("release_after")
    if options.dtype == "float32":
        cpu_only.add("dtype")
    if parse_size(options.weight_cache):
        cpu_only.add("weight_cache")
    instead = "--device cpu" if gpu else "--backend cpu"
    if options.tensor_parallel_size > 1:
        instead += " with a --tensor-parallel-size of 1"
    for name in changed(options):
        if name in cpu_only:
            raise Unsuited(
                f"{flag(name)} {getattr(options, name)} is only for the CPU back end. Leave it out, or use {instead}."
            )


def _torch_loader(model: ModelFiles, draft: ModelFiles | None, config: BackendConfig, gpu: int | None) -> Loader:
    models = [model, draft] if draft else [model]
    check_for_torch(config.options, gpu is not None)
    for package in ["torch"] if gpu is None else ["torch", "triton"]:
        if not find_spec(package):
            raise Unsuited(f"The torch back end needs {package}. {INSTALL}")
    from forebay.backends.torch.devices import Cuda, Device, check_gpu_count
    from forebay.backends.torch.loader import TorchLoader

    if gpu is None:
        return TorchLoader(models, config, Device())
    check_gpu_count(gpu, config.options.tensor_parallel_size)
    return TorchLoader(models, config, Cuda(gpu + config.rank))
