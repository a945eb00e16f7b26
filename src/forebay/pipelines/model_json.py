"""A language model's model.json, which has vLLM's engine arguments and some options of Forebay's own."""

from pathlib import Path
from typing import Annotated, Any, Literal, get_type_hints

import msgspec

from forebay.config.options import Options, limits_as_text
from forebay.models.files import read_json
from forebay.pipelines.problems import refuse
from forebay.runtime.errors import InvalidRequest, StartupError, quoted

OPTION_KEYS = (
    *("revision", "memory", "gpu_memory", "max_model_len", "max_num_seqs", "batch_invariant"),
    "tensor_parallel_size",
    *("quantize", "kv_cache_dtype", "activations", "speculate", "draft_model"),
    *("tool_call_parser", "reasoning_parser"),
    *("language_model_only", "limit_mm_per_prompt", "image_max_tokens", "image_max_pixels"),
)
"""These keys are fields of `Options`, and have the same types and defaults."""
KEYS_WITHOUT_EFFECT = {
    # vLLM's scheduler, memory and kernels.
    *("max_num_batched_tokens", "enable_prefix_caching", "enable_chunked_prefill", "num_scheduler_steps"),
    *("async_scheduling", "disable_async_output_proc", "scheduler_delay_factor", "preemption_mode"),
    *("block_size", "swap_space", "cpu_offload_gb", "use_v2_block_manager", "num_gpu_blocks_override"),
    *("enforce_eager", "compilation_config", "max_seq_len_to_capture", "max_context_len_to_capture"),
    *("distributed_executor_backend", "worker_use_ray", "engine_use_ray", "disable_custom_all_reduce"),
    *("max_parallel_loading_workers", "download_dir", "use_tqdm_on_load", "guided_decoding_backend"),
    # Logs, and a name that Triton's clients never see.
    *("disable_log_requests", "enable_log_requests", "disable_log_stats", "max_log_len", "served_model_name"),
    # Limits on what a request to this backend is refused anyway.
    *("enable_lora", "max_loras", "max_cpu_loras", "max_lora_rank", "max_logprobs"),
    "enable_auto_tool_choice",
    "trust_remote_code",  # A checkpoint's code is never run. One that needs it fails as an unknown architecture.
}
"""These keys cannot change an answer, whatever their values."""
NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "pipeline_parallel_size": (1,),
    "data_parallel_size": (1,),
    "seed": (0,),
    "tokenizer_mode": ("auto", "slow"),
    "load_format": ("auto", "safetensors", "gguf"),
    "generation_config": ("auto",),
    "task": ("auto", "generate"),
    "device": ("auto",),
    "skip_tokenizer_init": (False,),
    "quantization": ("awq", "awq_marlin", "gptq", "gptq_marlin", "compressed-tensors", "gguf"),
}
"""These keys are accepted with the values that ask for nothing, or that repeat what the checkpoint says."""


class _VllmSettings(msgspec.Struct):
    """The keys that act, and are not simply `Options`."""

    model: str
    dtype: Literal["auto", "bfloat16", "float16", "half", "float32", "float"] = "auto"
    gpu_memory_utilization: Annotated[float, msgspec.Meta(gt=0, le=1)] | None = None


_OPTION_TYPES = get_type_hints(Options)
ModelJson: type[Any] = msgspec.defstruct(
    "ModelJson", [(key, _OPTION_TYPES[key], getattr(Options, key)) for key in OPTION_KEYS], bases=(_VllmSettings,)
)


def read_model_json(path: Path) -> Any:
    """Return a `ModelJson`, or raise `LoadProblems` with every key that is at fault. A null is the key's default."""
    try:
        given = {key: value for key, value in read_json(path, dict[str, Any]).items() if value is not None}
    except StartupError as error:
        raise InvalidRequest(str(error)) from None
    types = {field.name: field.type for field in msgspec.structs.fields(ModelJson)}
    problems = [] if "model" in given else [f"{path.name} names no model. Set model to a hub id or a folder."]
    values = {}
    for key, value in given.items():
        if key == "limit_mm_per_prompt":
            value = limits_as_text(value)
        if key in types:
            try:  # Triton's own samples write numbers and booleans as strings.
                values[key] = msgspec.convert(value, types[key], strict=False)
            except msgspec.ValidationError as error:
                problems.append(f"{path.name} sets {key} to {quoted(value)}: {error}. Correct it.")
        elif key not in KEYS_WITHOUT_EFFECT and value not in NEUTRAL_VALUES.get(key, ()):
            problems.append(
                f"{path.name} sets {quoted(key)} to {quoted(value)}, which Forebay does not implement. Remove it."
            )
    refuse(problems)
    return ModelJson(**values)
