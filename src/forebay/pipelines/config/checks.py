"""Everything in a config that would stop its model from loading. Loading and `forebay check` both ask here."""

from collections.abc import Callable, Iterator
from pathlib import Path

from tritonclient.grpc.model_config_pb2 import DataType

from forebay.pipelines.config import language_model, runtimes
from forebay.pipelines.config.files import Config, as_dict, path_inside
from forebay.pipelines.config.instances import place_instances
from forebay.pipelines.config.limits import COMMON_LIMITS, QueueLimits, configured_limits
from forebay.pipelines.config.sequences import sequence_problems
from forebay.pipelines.problems import problems_in, refuse
from forebay.pipelines.tuning import OnnxTuning, TorchTuning, read_cuda_options, read_tuning
from forebay.runtime.errors import InvalidRequest


def prepare(config: Config, name: str, version_folder: Path, device: str, completed: bool = False) -> None:
    """Fill in a config's defaults, and raise `LoadProblems` with all that `find_problems` finds."""
    refuse(find_problems(config, name, version_folder, device, completed))


def find_problems(config: Config, name: str, version_folder: Path, device: str, completed: bool = False) -> list[str]:
    """Fill in the defaults that need no worker, and return each problem with its remedy. No file is opened.

    `device` is the value of --device. Until a config is `completed`, what a Python or ONNX model may add is not missed.
    """
    problems = []
    if config.name and config.name != name:
        problems.append(f"The config names the model {config.name!r}, but its folder is {name!r}. Make them the same.")
    config.name = name
    if not config.version_policy.WhichOneof("policy_choice"):
        config.version_policy.latest.num_versions = 1
    runtime = runtimes.runtime_of(config) or runtimes.guess_runtime(config, version_folder)
    if runtime not in runtimes.SUPPORTED_FIELDS:
        return [*problems, runtimes.unknown_runtime(runtime)]
    problems += runtimes.field_problems(config, runtime)
    if runtime != "ensemble":
        config.backend = runtime
        filename = config.default_model_filename or runtimes.default_model_file(config, version_folder)
        config.default_model_filename = filename
        config.platform = runtimes.PLATFORMS.get(runtime, config.platform)
        problems += _raised_by(lambda: path_inside(version_folder, filename, "default_model_filename"))
        problems += place_instances(config, device)
    if runtime == "vllm":
        problems += language_model.set_tensors(config)
    completed = completed or runtime not in ("python", "onnxruntime")
    problems += _tensor_problems(config, completed)
    problems += _batching_problems(config, completed)
    problems += sequence_problems(config, completed)
    problems += _cache_problems(config)
    problems += _parameter_problems(config, runtime)
    if runtime == "pytorch":
        problems += _pytorch_problems(config)
    return list(dict.fromkeys(problems))


def _raised_by(read: Callable[[], object]) -> list[str]:
    try:
        read()
    except InvalidRequest as error:
        return problems_in(error)
    return []


def _tensor_problems(config: Config, completed: bool) -> Iterator[str]:
    for side in ("input", "output"):
        entries = getattr(config, side)
        if len({entry.name for entry in entries}) < len(entries):
            yield f"The config has two {side}s of one name. Remove one."
        for entry in entries:
            lacking = not entry.name or (completed and not (entry.data_type and entry.dims))
            if lacking or not all(size == -1 or size > 0 for size in entry.dims):
                yield f"The {side} {entry.name!r} needs a name, a data_type, and dims that are -1 or positive."
            elif entry.data_type not in DataType.values():
                yield f"The data_type of {entry.name!r} is unknown. Use a name such as TYPE_FP32."
            elif (
                entry.dims
                and entry.HasField("reshape")
                and _fixed_products(entry.dims) != _fixed_products(entry.reshape.shape)
            ):
                yield f"The {side} {entry.name!r} has a reshape with other elements than its dims. Correct one."


def _fixed_products(dims: list[int]) -> list[int]:
    """Return the product of the sizes between each free axis and the next."""
    products = [1]
    for size in dims:
        if size == -1:
            products.append(1)
        else:
            products[-1] *= size
    return products


def _batching_problems(config: Config, completed: bool) -> Iterator[str]:
    if config.max_batch_size < 0:
        yield "max_batch_size must be 0 or more."
    batching = config.dynamic_batching
    size_is_known = completed or config.max_batch_size
    if size_is_known and not all(0 < size <= config.max_batch_size for size in batching.preferred_batch_size):
        yield "Each preferred_batch_size must be from 1 to max_batch_size."
    levels = list(batching.priority_queue_policy)
    if batching.priority_levels:
        levels.append(batching.default_priority_level)
    if not all(1 <= level <= batching.priority_levels for level in levels):
        yield "default_priority_level and the keys of priority_queue_policy must be from 1 to priority_levels."


def _cache_problems(config: Config) -> Iterator[str]:
    if config.response_cache.enable and config.model_transaction_policy.decoupled:
        yield "A decoupled model cannot have a response_cache. Remove it."
    if config.response_cache.enable and config.HasField("sequence_batching"):
        yield "A model with sequence_batching has state, so it cannot have a response_cache. Remove that."


def _parameter_problems(config: Config, runtime: str) -> Iterator[str]:
    limits = QueueLimits.__struct_fields__ if runtime == "ensemble" else COMMON_LIMITS
    yield from _raised_by(lambda: configured_limits(config, limits))
    if runtime == "onnxruntime":
        yield from _raised_by(lambda: read_tuning(OnnxTuning, as_dict(config)))
        yield from _raised_by(lambda: read_cuda_options(as_dict(config)))
    elif runtime == "pytorch":
        yield from _raised_by(lambda: read_tuning(TorchTuning, as_dict(config)))


def _pytorch_problems(config: Config) -> Iterator[str]:
    if not config.output:
        yield "A PyTorch model's file does not describe its tensors. List each input and output in the config."
    for entry in (*config.input, *config.output):
        dims = entry.reshape.shape if entry.HasField("reshape") else entry.dims
        if entry.data_type == DataType.Value("TYPE_STRING") and len(dims) + bool(config.max_batch_size) != 1:
            yield (
                f"PyTorch takes the strings of {entry.name!r} as a List[str], which has one axis. "
                "Give it one entry in dims or, if the model batches, reshape { shape: [] }."
            )
