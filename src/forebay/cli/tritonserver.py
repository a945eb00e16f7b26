"""`tritonserver`: Triton's command, flags, ports and name, over the same server as `forebay serve`."""

import argparse
import logging
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from forebay.cli import process, settings, triton_flags
from forebay.config.options import Options
from forebay.config.server_options import AccessOptions, GrpcOptions, OtlpOptions, ProcessOptions, RepositoryOptions
from forebay.memory.limits import MIB
from forebay.runtime.errors import StartupError, respell_options

if TYPE_CHECKING:
    from forebay.cli.listener import ListenConfig

log = logging.getLogger(__name__)
MAX_REQUEST_BYTES = 2047 * MIB
OWN_BACKENDS = "", "python", "onnxruntime", "pytorch", "vllm"
"""A setting of --backend-config that names no backend is for all of them."""
# Messages name the flags of `forebay serve`, and a user of this command needs Triton's.
SPELLINGS = {
    "--port": "--http-port",
    "--keep-going": "--exit-on-error=false",
    "--max-request-size": "--http-max-input-size",
    "--response-cache-size": "--cache-config local,size=BYTES",
    "--default-max-batch-size": "default-max-batch-size in --backend-config",
    "--server-name": "--id",
}
_STDERR = 2


def repository_options(given: argparse.Namespace) -> RepositoryOptions:
    if not given.model_repository:
        raise StartupError("There is nothing to serve. Give --model-repository.")
    for root in given.model_repository:
        if "://" in root:
            raise StartupError("--model-repository must be a local folder. Copy or mount the bucket first.")
    mode = given.model_control_mode
    if mode == "poll" and given.repository_poll_secs == 0:
        mode = "none"
    max_input_size = given.http_max_input_size
    return RepositoryOptions(
        model_repository=tuple(map(Path, given.model_repository)),
        model_control_mode=mode,
        load_model=tuple(given.load_model),
        repository_poll_secs=given.repository_poll_secs if mode == "poll" else RepositoryOptions.repository_poll_secs,
        model_config_name=given.model_config_name or None,
        disable_auto_complete_config=given.disable_auto_complete_config or given.strict_model_config,
        default_max_batch_size=_default_max_batch_size(given.backend_config),
        keep_going=not given.exit_on_error,
        lenient_readiness=not given.strict_readiness,
        server_name=given.id,
        allow_model_upload=given.allow_model_upload,
        allow_client_shm=given.allow_client_shm,
        response_cache_size=_cache_size(given),
        rate_limit_resource=tuple(given.rate_limit_resource),
        max_request_size=None if max_input_size is None else str(min(max_input_size, MAX_REQUEST_BYTES)),
    )


def _default_max_batch_size(backend_configs: list[str]) -> int:
    """Read --backend-config, in which only this setting acts. ONNX's own value overrides the one for all backends."""
    sizes = {}
    for text in backend_configs:
        found = re.fullmatch(r"(?:([^,=]+),)?([^,=]+)=(.+)", text)
        if not found:
            raise StartupError(f"--backend-config is {text!r}. Write it as BACKEND,SETTING=VALUE.")
        backend, setting, value = found.groups("")
        if setting == "default-max-batch-size":
            if not value.isdecimal():
                raise StartupError(f"--backend-config is {text!r}. Give a whole number from 0.")
            sizes[backend] = int(value)
        elif backend not in OWN_BACKENDS:
            log.warning("--backend-config %s is ignored: there is no such backend here.", text)
        elif setting in triton_flags.IGNORED_BACKEND_SETTINGS:
            log.warning("--backend-config %s is ignored: it tunes a part of Triton that is not here.", text)
        else:
            raise StartupError(f"--backend-config {text} is not implemented. Leave it out.")
    return sizes.get("onnxruntime", sizes.get("", RepositoryOptions.default_max_batch_size))


def _cache_size(given: argparse.Namespace) -> str:
    """As in Triton, there is no response cache unless a flag gives its size."""
    if given.cache_config and given.response_cache_byte_size is not None:
        raise StartupError("--cache-config and --response-cache-byte-size are both given. Leave one out.")
    size = str(given.response_cache_byte_size or 0)
    for text in given.cache_config:
        found = re.fullmatch(r"local,size=(\d+)", text)
        if not found:  # The text is not quoted, since a setting for Redis may be a password.
            raise StartupError("--cache-config is implemented only for the local cache. Give local,size=BYTES.")
        size = found[1]
    return size


def process_options(given: argparse.Namespace) -> ProcessOptions:
    if given.log_format not in ("default", "ISO8601", "json"):
        raise StartupError(f"--log-format is {given.log_format!r}, but must be default, ISO8601 or json.")
    level = "debug" if given.log_verbose else "info"
    if not given.log_info:
        level = "warning" if given.log_warning else "error"
    given.log_requests = given.log_requests or bool(given.log_verbose)
    return settings.process_options(given, log_format="json" if given.log_format == "json" else "text", log_level=level)


def access_options(given: argparse.Namespace) -> AccessOptions:
    """As in Triton, the certificates' flags mean nothing until another flag turns TLS on."""
    mutual = given.grpc_use_ssl_mutual
    tls = given.grpc_use_ssl or mutual
    if tls and not (given.grpc_server_cert and given.grpc_server_key):
        raise StartupError("TLS needs both a certificate and its key. Give --grpc-server-cert and --grpc-server-key.")
    if mutual and not given.grpc_root_cert:
        raise StartupError("--grpc-use-ssl-mutual needs the authority that signs clients. Give --grpc-root-cert.")
    if not tls and (given.grpc_server_cert or given.grpc_server_key or given.grpc_root_cert):
        log.warning("The certificates are ignored, and gRPC is not encrypted. Add --grpc-use-ssl=true.")
    return settings.access_options(
        given,
        admin_key=given.admin_key,
        allow_remote_admin=given.allow_remote_admin,
        tls_cert=given.grpc_server_cert if tls else None,
        tls_key=given.grpc_server_key if tls else None,
        tls_client_ca=given.grpc_root_cert if mutual else None,
    )


def listen_config(given: argparse.Namespace, process_options: ProcessOptions) -> "ListenConfig":
    from forebay.cli.listener import ListenConfig

    if not (given.allow_http or given.allow_grpc):
        raise StartupError("--allow-http and --allow-grpc are both false, so no client could call. Allow one.")
    lacks_address = (given.allow_http and not given.http_address) or (given.allow_grpc and not given.grpc_address)
    host = settings.default_host(given, "Triton") if lacks_address else given.host or settings.LOOPBACK
    http_host = given.http_address or host
    return ListenConfig(
        http_host,
        given.http_port if given.allow_http else None,
        GrpcOptions(grpc_port=given.grpc_port if given.allow_grpc else None),
        access_options(given),
        process_options,
        plain_http=True,
        grpc_host=given.grpc_address or host,
        metrics=(given.metrics_address or http_host, given.metrics_port) if given.allow_metrics else None,
        main_port_has_metrics=False,
    )


def _log_to_file(path: str) -> None:
    """Replace standard error, which every process of the server inherits."""
    try:
        with Path(path).open("ab") as file:
            os.dup2(file.fileno(), _STDERR)
    except OSError as error:
        raise StartupError(f"Cannot write to {path}: {error.strerror}. Change --log-file.") from None


def _serve(given: argparse.Namespace) -> None:
    if given.log_file:
        _log_to_file(given.log_file)
    logging_and_exit = process_options(given)
    logging_and_exit.apply()
    triton_flags.check_unused(given)
    repository = repository_options(given)
    listen = listen_config(given, logging_and_exit)
    from forebay.api.app import ServerConfig
    from forebay.cli.server import run

    options = Options(
        memory=given.memory, threads=given.threads, device=given.device, client_timeout=given.client_timeout
    )
    run(ServerConfig((), options, repository, OtlpOptions(otlp_traces_endpoint=given.otlp_traces_endpoint)), listen)


def launch() -> None:
    try:
        _serve(triton_flags.parse())
    except StartupError as error:
        raise StartupError(respell_options(error, SPELLINGS)) from None


def main() -> None:
    process.run(launch)
