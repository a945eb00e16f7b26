"""What runs a model, and the fields of a config that each runtime takes."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from forebay.pipelines.config.files import Config, is_map

MODEL_FILES = {"python": "model.py", "onnxruntime": "model.onnx", "pytorch": "model.pt", "vllm": "model.json"}
"""The default name of the model's file, for each runtime that has one."""
PLATFORMS = {"onnxruntime": "onnxruntime_onnx", "pytorch": "pytorch_libtorch"}
"""The other name that a config may call a runtime by."""

_FROM_TENSORRT = (
    'Serve the ONNX file that the plan was built from, with backend: "onnxruntime". A plan cannot be converted back.'
)
_FROM_TENSORFLOW = 'Convert the model with `python -m tf2onnx.convert`, and serve it with backend: "onnxruntime".'
_CONVERSIONS = {
    "tensorrt": _FROM_TENSORRT,
    "tensorrt_plan": _FROM_TENSORRT,
    "tensorflow": _FROM_TENSORFLOW,
    "tensorflow_graphdef": _FROM_TENSORFLOW,
    "tensorflow_savedmodel": _FROM_TENSORFLOW,
    "tensorrtllm": 'Serve the checkpoint that the engine was built from, with backend: "vllm" and a model.json.',
    "openvino": 'Serve the ONNX file that the model was converted from, with backend: "onnxruntime".',
    "torch_aoti": 'Save the model with torch.jit.save, and serve it with platform: "pytorch_libtorch".',
}
_FROM_CUSTOM = (
    "Forebay loads no custom or C++ backends. Write the model as a model.py, which may call your library, "
    'and serve it with backend: "python".'
)

_SPEED_ONLY_FIELDS = [
    *(f"optimization.{name}" for name in ("graph", "priority", "cuda", "eager_batching")),
    *(f"optimization.{name}" for name in ("input_pinned_memory", "output_pinned_memory")),
    "optimization.gather_kernel_buffer_threshold",
    "metric_tags",
    "model_metrics",
]
"""These cannot change an answer, so they are accepted even where they have no effect."""
_COMMON_FIELDS = [
    *("name", "platform", "backend", "version_policy", "max_batch_size", "parameters", "model_transaction_policy"),
    *(f"input.{name}" for name in ("name", "data_type", "dims", "reshape", "format", "optional")),
    *(f"output.{name}" for name in ("name", "data_type", "dims", "reshape", "label_filename")),
    "response_cache",
    *_SPEED_ONLY_FIELDS,
]
_INSTANCE_FIELDS = [
    *_COMMON_FIELDS,
    *("default_model_filename", "runtime"),
    *(f"instance_group.{name}" for name in ("name", "kind", "count", "gpus", "rate_limiter", "host_policy")),
]
_WORKER_FIELDS = [*_INSTANCE_FIELDS, "dynamic_batching", "sequence_batching", "model_warmup"]
SUPPORTED_FIELDS = {
    "python": [*_WORKER_FIELDS, "input.allow_ragged_batch"],
    "onnxruntime": [*_WORKER_FIELDS, "optimization.execution_accelerators.gpu_execution_accelerator"],
    "pytorch": _WORKER_FIELDS,
    "vllm": _INSTANCE_FIELDS,
    "ensemble": [
        *_COMMON_FIELDS,
        *(f"ensemble_scheduling.step.{name}" for name in ("model_name", "model_version", "input_map", "output_map")),
        "ensemble_scheduling.max_inflight_requests",
        "input.allow_ragged_batch",
    ],
}
"""The fields that each runtime takes. A field covers everything inside it."""


def runtime_of(config: Config) -> str:
    """Return what runs the model. A config may give that as `backend` or as `platform`."""
    if config.platform == "torch_aoti":  # Its backend is pytorch, but its file is not TorchScript.
        return "torch_aoti"
    by_platform = {platform: runtime for runtime, platform in PLATFORMS.items()}
    return str(config.backend or by_platform.get(config.platform, config.platform))


def guess_runtime(config: Config, version_folder: Path) -> str:
    """Tell the runtime from the suffix of the model's file. The result is empty if that tells nothing."""
    if config.default_model_filename:
        suffixes = {Path(config.default_model_filename).suffix}
    else:
        suffixes = {Path(name).suffix for name in MODEL_FILES.values() if (version_folder / name).exists()}
    return next((runtime for runtime, name in MODEL_FILES.items() if Path(name).suffix in suffixes), "")


def default_model_file(config: Config, version_folder: Path) -> str:
    """A PyTorch model is either TorchScript in model.pt, or a class in model.py whose weights are in model.pt."""
    if runtime_of(config) == "pytorch" and (version_folder / "model.py").exists():
        asks_for_class = config.runtime == "model.py" or config.platform == "pytorch"
        if asks_for_class or not (version_folder / "model.pt").exists():
            return "model.py"
    return MODEL_FILES[runtime_of(config)]


def unknown_runtime(runtime: str) -> str:
    if runtime:
        return f"The backend {runtime!r} is not implemented. {_CONVERSIONS.get(runtime, _FROM_CUSTOM)}"
    return (
        "The config names no backend, and the model's file does not show one. "
        f'Set backend to one of {", ".join(MODEL_FILES)}, or set platform: "ensemble".'
    )


def field_problems(config: Config, runtime: str) -> Iterator[str]:
    for path in dict.fromkeys(_fields_set(config, "")):
        if not any(f"{path}.".startswith(f"{known}.") for known in SUPPORTED_FIELDS[runtime]):
            yield f"The config sets {path}, which Forebay does not implement for {runtime} models. Remove it."
    if config.runtime not in ("", "model.py", f"libtriton_{runtime}.so"):
        yield f"The config's runtime is {config.runtime!r}, but Forebay runs only its own backends. Remove it."


def _fields_set(message: Any, prefix: str) -> Iterator[str]:
    """Yield the path of each field that is set. An empty message counts only if its presence asks for something."""
    for field, value in message.ListFields():
        path = prefix + field.name
        if not field.message_type or is_map(field) or field.name == "sequence_batching":
            yield path
        else:
            for part in value if field.is_repeated else [value]:
                yield from _fields_set(part, f"{path}.")
