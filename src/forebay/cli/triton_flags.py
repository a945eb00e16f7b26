"""The flags of `tritonserver`. Each acts, is ignored because it cannot change an answer, or is refused."""

import argparse
import logging
from itertools import chain
from pathlib import Path

from forebay.cli.settings import SERVER_SETTINGS, Setting, add_settings, switch
from forebay.config.options import flag
from forebay.config.server_options import RepositoryOptions
from forebay.runtime.errors import StartupError

log = logging.getLogger(__name__)


def port(text: str) -> int:
    """Parse a port. argparse shows this function's name when it refuses a value."""
    if not 0 <= int(text) <= 65_535:
        raise ValueError(text)
    return int(text)


def level(text: str) -> int:
    """Parse --log-verbose, which is a number or a boolean."""
    return int(text) if text.isdecimal() else int(switch(text))


SETTINGS = {
    "model_repository": Setting(str, [], "a folder of models; may be given more than once"),
    "model_control_mode": Setting(str.lower, "none", "none, explicit or poll"),
    "load_model": Setting(str, [], "in explicit mode, a model to load at start-up, or * for all; may be repeated"),
    "repository_poll_secs": Setting(float, RepositoryOptions.repository_poll_secs, "in poll mode, the interval"),
    "model_config_name": Setting(str, None, "use a model's configs/NAME.pbtxt, if it has one"),
    "disable_auto_complete_config": Setting(switch, False, "whether each config is taken as it is"),
    "strict_model_config": Setting(switch, False, "the same as --disable-auto-complete-config"),
    "exit_on_error": Setting(switch, True, "whether to exit if a model fails to load at start-up"),
    "strict_readiness": Setting(switch, True, "whether the server is ready only while all its models are"),
    "id": Setting(str, "triton", "the name in the server's metadata"),
    "allow_http": Setting(switch, True, "whether to open the HTTP port"),
    "http_address": Setting(str, None, "by default --host"),
    "http_port": Setting(port, 8000, "by default 8000"),
    "http_max_input_size": Setting(int, None, "the largest request in bytes, over gRPC too"),
    "allow_grpc": Setting(switch, True, "whether to open the gRPC port"),
    "grpc_address": Setting(str, None, "by default --host"),
    "grpc_port": Setting(port, 8001, "by default 8001"),
    "grpc_use_ssl": Setting(switch, False, "whether gRPC uses TLS"),
    "grpc_use_ssl_mutual": Setting(switch, False, "whether gRPC uses TLS, and its clients need certificates"),
    "grpc_server_cert": Setting(Path, None, "a PEM certificate chain"),
    "grpc_server_key": Setting(Path, None, "its PEM private key"),
    "grpc_root_cert": Setting(Path, None, "PEM certificates, one of which must have signed each client's"),
    "allow_metrics": Setting(switch, True, "whether to serve /metrics, on a port of its own"),
    "metrics_address": Setting(str, None, "by default that of HTTP"),
    "metrics_port": Setting(port, 8002, "by default 8002"),
    "allow_client_shm": Setting(switch, False, "whether clients may pass tensors in system shared memory"),
    "cache_config": Setting(str, [], "local,size=BYTES turns the response cache on"),
    "response_cache_byte_size": Setting(int, None, "the same as --cache-config local,size=BYTES"),
    "backend_config": Setting(str, [], "BACKEND,SETTING=VALUE; of these, default-max-batch-size acts"),
    "rate_limit_resource": Setting(str, [], "the size of a resource pool, as NAME:COUNT; may be repeated"),
    "log_verbose": Setting(level, 0, "from 1, the log has each request, and models' verbose messages"),
    "log_info": Setting(switch, True, "whether the log has more than warnings and errors"),
    "log_warning": Setting(switch, True, "with --log-info=false, whether the log has warnings"),
    "log_format": Setting(str, "default", "default and ISO8601 give plain text; json gives objects, with times"),
    "log_file": Setting(str, "", "a file to append the log to, in place of standard error"),
}
ALIASES = {"model_repository": "--model-store"}
OWN_SETTINGS = SERVER_SETTINGS | {
    "admin_key": Setting(str, None, "the bearer token that loads, unloads and changes to limits must bring"),
    "allow_remote_admin": Setting(switch, False, "whether those are open to all, with no key and off loopback"),
    "allow_model_upload": Setting(switch, False, "whether a load call may bring the model's files"),
    "otlp_traces_endpoint": Setting(str, None, "the collector that gets OpenTelemetry spans"),
}
IGNORED = {
    "memory is planned from --memory": [
        *("pinned_memory_pool_byte_size", "cuda_memory_pool_byte_size", "cuda_virtual_address_size"),
        *("grpc_infer_allocation_pool_size", "grpc_max_response_pool_size"),
    ],
    "Forebay places its own threads, within --threads": [
        *("http_thread_count", "grpc_infer_thread_count", "buffer_manager_thread_count"),
    ],
    "to keep the server on some cores or one NUMA node, start it under taskset or numactl": ["host_policy"],
    "any GPU may be used, so hide the unwanted ones with CUDA_VISIBLE_DEVICES": ["min_supported_compute_capability"],
    "models load one at a time, and once": ["model_load_thread_count", "model_load_retry_count"],
    "backends and the cache are built in": ["backend_directory", "repoagent_directory", "cache_directory"],
    "each runtime manages its own GPU": ["enable_peer_access"],
    "errors are always logged": ["log_error"],
    "a config's resources are always honoured": ["rate_limit"],
    "the set of metrics is fixed, and is read when asked for": [
        *("allow_gpu_metrics", "allow_cpu_metrics", "metrics_interval_ms", "metrics_config"),
    ],
    "responses are not compressed": ["grpc_infer_response_compression_level"],
    "clients may ping at any rate, and keep a connection for as long as they use it": [
        *("grpc_keepalive_time", "grpc_keepalive_timeout", "grpc_keepalive_permit_without_calls"),
        *("grpc_http2_max_pings_without_data", "grpc_http2_min_recv_ping_interval_without_data"),
        *("grpc_http2_max_ping_strikes", "grpc_max_connection_age", "grpc_max_connection_age_grace"),
    ],
    "traces go to --otlp-traces-endpoint": [
        *("trace_config", "trace_file", "trace_level", "trace_rate", "trace_count", "trace_log_frequency"),
    ],
    "there is no port for SageMaker or Vertex AI": [
        *("sagemaker_address", "sagemaker_port", "sagemaker_safe_port_range", "sagemaker_thread_count"),
        *("vertex_ai_port", "vertex_ai_thread_count", "vertex_ai_default_model"),
    ],
}
"""Each of these flags is ignored, with a warning that gives the reason that it is listed under."""
REFUSED = {
    "Use --api-key and --admin-key.": ["http_restricted_api", "grpc_restricted_protocol"],
    "Have clients send those values as request parameters.": [
        *("http_header_forward_pattern", "grpc_header_forward_pattern"),
    ],
    "Give each server its own port, behind a load balancer.": ["reuse_http_port", "reuse_grpc_port"],
    "Leave it out, and have clients use the KServe routes under /v2.": ["allow_sagemaker", "allow_vertex_ai"],
    "Give each model a name that no other repository has.": ["model_namespacing"],
    "Leave it out. A language model takes gpu_memory in its model.json.": ["model_load_gpu_limit"],
}
"""Each of these flags is refused, with the remedy that it is listed under, unless its value turns it off."""
FLAGS = {*ALIASES.values(), *map(flag, chain(SETTINGS, *IGNORED.values(), *REFUSED.values()))}
"""The flags that Triton has, but for --exit-timeout-secs, which all our servers take."""
IGNORED_BACKEND_SETTINGS = {
    *("backend-directory", "min-compute-capability"),
    *("shm-default-byte-size", "shm-growth-byte-size", "shm-region-prefix-name", "shm_message_queue_size"),
    *("stub-timeout-seconds", "thread-pool-size"),
    *("enable-global-threadpool", "intra_op_thread_count", "inter_op_thread_count"),
}
"""These settings of --backend-config tune Triton's own processes, threads and shared memory."""


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    """As in Triton, a flag may be cut short to any unique prefix, such as --model-repo."""
    parser = argparse.ArgumentParser(
        "tritonserver",
        description="Serve a model repository as Triton does. Its other flags are ignored with a warning, or refused.",
        epilog="From --host on, the flags are Forebay's own, and each has a variable: --host is FOREBAY_HOST.",
    )
    add_settings(parser, SETTINGS, None, ALIASES)
    add_settings(parser, OWN_SETTINGS, "FOREBAY_")
    for names in (*IGNORED.values(), *REFUSED.values()):
        for name in names:
            parser.add_argument(flag(name), nargs="?", const="true", help=argparse.SUPPRESS)
    return parser.parse_args(arguments)


def check_unused(given: argparse.Namespace) -> None:
    """Refuse the flags that cannot be honoured, and warn of those that are ignored."""
    refusals = [
        f"{flag(name)} is not implemented. {remedy}"
        for remedy, names in REFUSED.items()
        for name in names
        if (getattr(given, name) or "off").lower() not in ("false", "off", "0")
    ]
    if refusals:
        raise StartupError(" ".join(refusals))
    for reason, names in IGNORED.items():
        for name in names:
            if getattr(given, name) is not None:
                log.warning("%s is ignored: %s.", flag(name), reason)
