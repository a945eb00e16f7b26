"""The parameters of ONNX and PyTorch models, under Triton's names. The server checks them, and a worker applies them.

Each function takes a config as JSON's values. As in Triton, any other parameter is only shown to clients.
"""

from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, field

from forebay.pipelines.problems import refuse

Threads = Annotated[int, Meta(ge=0, le=1024)]
"""0 leaves the count to Forebay."""
_Arenas = Annotated[str, Meta(pattern=r"^((cpu|gpu):\d+;?)*$")]
_CONVOLUTION_SEARCHES = ("EXHAUSTIVE", "HEURISTIC", "DEFAULT")
_ARENA_STRATEGIES = ("kNextPowerOfTwo", "kSameAsRequested")
_CUDA_OPTIONS = {
    *("gpu_mem_limit", "arena_extend_strategy", "do_copy_in_default_stream", "use_ep_level_unified_stream"),
    *("cudnn_conv_algo_search", "cudnn_conv_use_max_workspace", "cudnn_conv1d_pad_to_nc1d", "prefer_nhwc"),
    *("use_tf32", "enable_skip_layer_norm_strict_mode", "sdpa_kernel", "fuse_conv_bias"),
    *("tunable_op_enable", "tunable_op_tuning_enable", "tunable_op_max_tuning_duration_ms"),
}
"""A config may set these options of the CUDA provider. Its others take addresses in the worker's memory."""
_BOOLEANS = {"on": "true", "off": "false"}


class OnnxTuning(msgspec.Struct, frozen=True):
    intra_op_thread_count: Threads = 0
    inter_op_thread_count: Threads = 0
    execution_mode: Literal[0, 1] = 0
    """1 runs a graph's branches in parallel."""
    enable_mem_arena: bool = True
    enable_mem_pattern: bool = True
    arenas_to_shrink: _Arenas = field(default="", name="memory.enable_memory_arena_shrinkage")
    initializers_bypass_arena: bool = field(default=False, name="session.use_device_allocator_for_initializers")
    cudnn_conv_algo_search: Literal[0, 1, 2] = 0
    arena_extend_strategy: Literal[0, 1] = 0
    gpu_mem_limit: Annotated[int, Meta(ge=1)] | None = None


class TorchTuning(msgspec.Struct, frozen=True, rename="upper"):
    intra_op_thread_count: Threads = 0
    inter_op_thread_count: Threads = 0
    num_threads: Threads = 0
    """A model.py has this name and the next for the two above."""
    num_interop_threads: Threads = 0
    inference_mode: bool = True
    disable_optimized_execution: bool = False
    disable_cudnn: bool = False
    enable_cache_cleaning: bool = False


Tuning = TypeVar("Tuning", OnnxTuning, TorchTuning)


def read_tuning(kind: type[Tuning], config: dict[str, Any]) -> Tuning:
    values = {}
    problems = []
    for setting in msgspec.structs.fields(kind):
        if setting.encode_name in config["parameters"]:
            text = config["parameters"][setting.encode_name]["string_value"].strip()
            try:
                values[setting.name] = msgspec.convert(_BOOLEANS.get(text.lower(), text), setting.type, strict=False)
            except msgspec.ValidationError as error:
                problems.append(
                    f"The parameter {setting.encode_name} is {text[:200]!r}: {error}. Correct or remove it."
                )
    refuse(problems)
    return kind(**values)


def read_cuda_options(config: dict[str, Any]) -> dict[str, str]:
    """Return the options of ONNX Runtime's CUDA provider, and refuse an accelerator that would change the answers.

    The TensorRT accelerator at full precision asks only for speed, so the CUDA provider stands in for it.
    """
    accelerators = config.get("optimization", {}).get("execution_accelerators", {})
    options = {}
    problems = []
    for accelerator in accelerators.get("gpu_execution_accelerator", []):
        precision = accelerator["parameters"].get("precision_mode", "FP32")
        if accelerator["name"] == "cuda":
            for name, value in accelerator["parameters"].items():
                if name in _CUDA_OPTIONS:
                    options[name] = value
                elif name != "enable_cuda_graph":  # It asks only for speed, and would replay a run on stale inputs.
                    problems.append(f"The cuda accelerator's parameter {name!r} is not implemented. Remove it.")
        elif accelerator["name"] != "tensorrt":
            problems.append(f"The gpu_execution_accelerator {accelerator['name']!r} is not implemented. Remove it.")
        elif precision.upper() != "FP32":
            problems.append(
                f"The gpu_execution_accelerator 'tensorrt' with precision_mode {precision!r} changes the answers, and "
                "is not implemented. Remove it, and convert the ONNX file if you need that precision."
            )
    refuse(problems)
    tuning = read_tuning(OnnxTuning, config)
    options.setdefault("cudnn_conv_algo_search", _CONVOLUTION_SEARCHES[tuning.cudnn_conv_algo_search])
    options.setdefault("arena_extend_strategy", _ARENA_STRATEGIES[tuning.arena_extend_strategy])
    if tuning.gpu_mem_limit:
        options.setdefault("gpu_mem_limit", str(tuning.gpu_mem_limit))
    return options
