"""`text-generation-launcher`: TGIS's command, flags, variables and ports, over the same server as `forebay serve`."""

import argparse
import logging
import os
from pathlib import Path

from forebay.cli import process, settings
from forebay.cli.settings import SERVER_SETTINGS, Setting, add_settings, spellings, switch, variable
from forebay.config.catalog import list_models
from forebay.config.options import Options
from forebay.config.server_options import GrpcOptions, OtlpOptions, RepositoryOptions
from forebay.runtime.errors import StartupError, respell_options

log = logging.getLogger(__name__)
# Each of TGIS's settings is a flag, and a variable in capitals.
SETTINGS = {
    "model_name": Setting(str, None, "a Hugging Face hub id, or a folder"),
    "revision": Setting(str, None, "branch, tag or commit of a hub model"),
    "dtype": Setting(str, None, "bfloat16, float16 or float32; by default the checkpoint's own"),
    "dtype_str": Setting(str, None, "the same as --dtype"),
    "quantize": Setting(str, None, "refused"),
    "activations": Setting(str, "auto", "float32 never rounds them"),
    "weight_cache": Setting(str, Options.weight_cache, "disk space for packed weights; 0 turns it off"),
    "num_shard": Setting(int, None, "ranks of tensor parallelism; by default one for each visible GPU"),
    "num_gpus": Setting(int, None, "the same as --num-shard"),
    "port": Setting(int, 3000, "for /health and /metrics"),
    "grpc_port": Setting(int, 8033, "for fmaas.GenerationService"),
    "max_sequence_length": Setting(int, None, "by default the model's, or the longest that fits"),
    "max_new_tokens": Setting(int, 1024, "the most that a request may ask for"),
    "max_batch_size": Setting(int, Options.max_num_seqs, "sequences running at once"),
    "max_concurrent_requests": Setting(int, 512, "inputs running or waiting"),
    "default_include_stop_seqs": Setting(switch, True, "whether text keeps its stop sequence, unless the request says"),
    "output_special_tokens": Setting(switch, False, "whether text keeps special tokens"),
    "tls_cert_path": Setting(Path, None, "a PEM certificate chain, for gRPC"),
    "tls_key_path": Setting(Path, None, "its PEM private key"),
    "tls_client_ca_cert_path": Setting(Path, None, "PEM certificates, one of which must have signed each client's"),
    "json_output": Setting(switch, False, "whether each line of the log is a JSON object"),
    "otlp_endpoint": Setting(str, None, "the collector that gets OpenTelemetry spans"),
    "otlp_service_name": Setting(str, None, "their service.name; by default OTEL_SERVICE_NAME, or TGIS's own"),
    "prefix_store_path": Setting(str, "", "a folder of soft prompts"),
    "prompt_cache_size_mb": Setting(int, Options.prompt_cache_size_mb, "MiB of soft prompts kept in memory"),
    "max_prompt_prefix_length": Setting(int, None, "by default half the sequence length"),
}
OWN_SETTINGS = SERVER_SETTINGS | {
    "gpu_memory": Setting(str, None, "the most GPU memory to take, such as 20GiB or 50%%"),
    "batch_invariant": Setting(switch, False, "whether a GPU gives the same bits under any load"),
    "scheduler_policy": Setting(str, Options.scheduler_policy, "max-utilization or guaranteed-no-evict"),
    "otlp_include_prompts": Setting(switch, False, "whether spans hold the start of each prompt, as TGIS's do"),
}
# These settings of TGIS are accepted and ignored, each for the reason that it is listed under.
IGNORED_SETTINGS = {
    "memory is planned from --memory and --gpu-memory": [
        *("batch_safety_margin", "cuda_process_memory_fraction", "estimate_memory"),
        *("max_batch_weight", "max_prefill_weight", "pytorch_cuda_alloc_conf"),
    ],
    "prompts join the batch at once, unpadded": ["max_waiting_tokens", "max_prefill_padding"],
    "there is one engine, with its own kernels": [
        *("deployment_framework", "flash_attention", "paged_attention", "pt2_compile"),
        *("master_addr", "master_port", "shard_uds_path", "speculator_name"),
    ],
}
SHORT_FLAGS = {"port": "-p", "grpc_port": "-g", "cuda_process_memory_fraction": "-c"}
# Messages name the flags of `forebay serve`, and a user of this command needs TGIS's.
SPELLINGS = {
    "--max-model-len": "--max-sequence-length",
    "--max-num-seqs": "--max-batch-size",
    "--tgis-max-new-tokens": "--max-new-tokens",
    "--tensor-parallel-size": "--num-shard",
    "--otlp-traces-endpoint": "--otlp-endpoint",
    "--tls-cert": "--tls-cert-path",
    "--tls-key": "--tls-key-path",
}


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "text-generation-launcher",
        description="Serve a model as TGIS does. Each of its flags is also a variable: --model-name is MODEL_NAME.",
        allow_abbrev=False,
    )
    add_settings(parser, SETTINGS, "", SHORT_FLAGS)
    add_settings(parser, OWN_SETTINGS, "FOREBAY_")
    for names in IGNORED_SETTINGS.values():
        for name in names:
            flags = spellings(name, SHORT_FLAGS)
            parser.add_argument(*flags, nargs="?", const=True, default=variable(name), help=argparse.SUPPRESS)
    return parser.parse_args(arguments)


def _check(given: argparse.Namespace) -> None:
    """Refuse the settings that cannot be honoured, and warn of those that are ignored."""
    if not given.model_name:
        raise StartupError("No model is named. Set MODEL_NAME, or give --model-name.")
    if given.quantize:
        raise StartupError(
            f"QUANTIZE is {given.quantize}, which Forebay does not read. Leave it out, or use forebay serve --quantize."
        )
    dtypes = {given.dtype, given.dtype_str} - {None}
    if len(dtypes) > 1 or not dtypes <= {"bfloat16", "float16", "float32"}:
        raise StartupError(
            f"DTYPE and DTYPE_STR give {' and '.join(sorted(dtypes))}. Give one of bfloat16, float16, float32."
        )
    if given.scheduler_policy not in ("max-utilization", "guaranteed-no-evict"):
        raise StartupError("--scheduler-policy must be max-utilization or guaranteed-no-evict.")
    if given.max_concurrent_requests < 1:
        raise StartupError(f"--max-concurrent-requests is {given.max_concurrent_requests}, but must be at least 1.")
    if not 0 <= given.port <= 65_535:
        raise StartupError(f"--port is {given.port}, but must be from 0 to 65535.")
    for reason, names in IGNORED_SETTINGS.items():
        for name in names:
            if getattr(given, name):
                log.warning("%s has no meaning here, and is ignored: %s.", name.upper(), reason)


def _shard_count(given: argparse.Namespace) -> int:
    """TGIS shards over all the GPUs that the environment lists, even if neither of its settings asks for that."""
    if given.num_shard is not None and given.num_gpus and given.num_shard != given.num_gpus:
        raise StartupError(f"NUM_SHARD is {given.num_shard}, but NUM_GPUS is {given.num_gpus}. Leave one out.")
    if given.num_shard is not None or given.num_gpus is not None:
        return int((given.num_gpus or 1) if given.num_shard is None else given.num_shard)
    name = "CUDA_VISIBLE_DEVICES" if "CUDA_VISIBLE_DEVICES" in os.environ else "NVIDIA_VISIBLE_DEVICES"
    listed = sum(1 for device in os.environ.get(name, "").split(",") if device.strip())
    if listed < 2 or given.device not in ("auto", "cuda"):
        return 1
    from forebay.backends.choice import has_driver

    if not has_driver():
        return 1
    log.warning("%s lists %d GPUs, so the model is cut into as many shards. NUM_SHARD=1 keeps it whole.", name, listed)
    return listed


def translate(given: argparse.Namespace) -> tuple[Options, GrpcOptions]:
    _check(given)
    max_running = min(given.max_batch_size, given.max_concurrent_requests)
    options = Options(
        revision=given.revision,
        dtype=given.dtype or given.dtype_str or "auto",
        activations=given.activations,
        weight_cache=given.weight_cache,
        memory=given.memory,
        threads=given.threads,
        device=given.device,
        gpu_memory=given.gpu_memory,
        batch_invariant=given.batch_invariant,
        tensor_parallel_size=_shard_count(given),
        max_model_len=given.max_sequence_length,
        tgis_default_length=True,
        language_model_only=True,  # TGIS's API takes no images.
        max_num_seqs=max_running,
        max_queued=given.max_concurrent_requests - max_running,
        scheduler_policy=given.scheduler_policy,
        client_timeout=given.client_timeout,
        prefix_store_path=given.prefix_store_path,
        prompt_cache_size_mb=given.prompt_cache_size_mb,
        max_prompt_prefix_length=given.max_prompt_prefix_length,
    )
    return options, GrpcOptions(
        grpc_port=given.grpc_port,
        tgis_max_new_tokens=given.max_new_tokens,
        tgis_exclude_stop_sequences=not given.default_include_stop_seqs,
        tgis_output_special_tokens=given.output_special_tokens,
    )


def otlp_options(given: argparse.Namespace) -> OtlpOptions:
    """TGIS samples every request, whatever its `traceparent` says, and has a service name of its own."""
    if given.otlp_endpoint:
        os.environ.setdefault("OTEL_TRACES_SAMPLER", "always_on")
    return OtlpOptions(
        otlp_traces_endpoint=given.otlp_endpoint,
        otlp_service_name=given.otlp_service_name
        or variable("otel_service_name")
        or "text-generation-inference.router",
        otlp_include_prompts=given.otlp_include_prompts,
    )


def launch() -> None:
    try:
        _serve(parse())
    except StartupError as error:
        raise StartupError(respell_options(error, SPELLINGS)) from None


def _serve(given: argparse.Namespace) -> None:
    process_options = settings.process_options(given, log_format="json" if given.json_output else "text")
    process_options.apply()
    options, grpc = translate(given)
    access = settings.access_options(
        given, tls_cert=given.tls_cert_path, tls_key=given.tls_key_path, tls_client_ca=given.tls_client_ca_cert_path
    )
    host = settings.default_host(given, "TGIS")
    # TGIS's images name their model folder this way. The hub's client reads its variable when first imported.
    hub_cache = variable("transformers_cache")
    if hub_cache:
        os.environ.setdefault("HF_HUB_CACHE", hub_cache)
    from forebay.api.app import ServerConfig
    from forebay.cli.listener import ListenConfig
    from forebay.cli.server import run

    config = ServerConfig(
        list_models([given.model_name], None, {}, options), options, RepositoryOptions(), otlp_options(given)
    )
    listen = ListenConfig(host, given.port, grpc, access, process_options, monitoring_only=True, plain_http=True)
    shards = options.tensor_parallel_size
    try:
        run(config, listen)
        return
    except StartupError as error:
        if shards == 1 or given.num_shard or given.num_gpus:
            raise
        # The user did not ask for shards, and a model or a machine that cannot have several may still run one.
        log.warning("The start with %d shards failed, so one is tried. %s", shards, respell_options(error, SPELLINGS))
    run(config.with_options(tensor_parallel_size=1), listen)


def main() -> None:
    process.run(launch)
