"""The options that only a server has. The command line and its help are generated from this."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta

from forebay.config.options import OptionGroup, Size, changed, flag, read_size
from forebay.runtime import logs
from forebay.runtime.errors import StartupError
from forebay.runtime.spans import Tracer

SPAN_QUEUE_SIZE = 2048
SPAN_BATCH_SIZE = 128
"""The exporter competes with the event loop for the interpreter while it encodes a batch, so ours are small."""
SPAN_BYTES = 16 << 10
"""A request's span takes 14 KiB with every attribute and its `tracestate` at their longest. Most take far less."""


@dataclass(frozen=True, kw_only=True)
class AccessOptions(OptionGroup):
    api_key: tuple[str, ...] = field(default=(), repr=False)
    """A bearer token, one of which every call but a probe must bring. It may be given more than once, or with one key
    on each line. Prefer the variable, which ps does not show."""
    admin_key: str | None = field(default=None, repr=False)
    """Another, which calls that change the server then need."""
    share_prefix_cache: bool = False
    """Let all clients share cached prefixes. Each can then confirm guesses at the others' prompts."""
    allow_remote_admin: bool = False
    """Let anyone change a server that has no key and is not on loopback."""
    allow_origin: tuple[str, ...] = ()
    """A site whose pages may call the server, such as https://example.com, or *. It may be given more than once."""
    allow_host: tuple[str, ...] = ()
    """A name to answer to, besides localhost and addresses. It may be given more than once."""
    tls_cert: Path | None = None
    """A PEM certificate chain, which makes both ports use TLS."""
    tls_key: Path | None = None
    """That certificate's PEM private key."""
    tls_client_ca: Path | None = None
    """PEM certificates, one of which must have signed each client's."""

    def __post_init__(self) -> None:
        super().__post_init__()
        lines = [line for given in self.api_key for line in given.strip().split("\n")]
        object.__setattr__(self, "api_key", tuple(_read_key("api_key", line) for line in lines))
        if self.admin_key is not None:
            object.__setattr__(self, "admin_key", _read_key("admin_key", self.admin_key))
        if self.admin_key in self.api_key:
            raise StartupError("--api-key and --admin-key are the same. Change one, or leave --admin-key out.")
        if (self.tls_cert or self.tls_key or self.tls_client_ca) and not (self.tls_cert and self.tls_key):
            raise StartupError("TLS needs both a certificate and its key. Give --tls-cert and --tls-key.")
        object.__setattr__(self, "allow_origin", tuple(map(_read_origin, _words(self.allow_origin))))
        object.__setattr__(self, "allow_host", tuple(map(_read_host, _words(self.allow_host))))


def _words(texts: tuple[str, ...]) -> list[str]:
    return " ".join(texts).split()


def _read_key(name: str, text: str) -> str:
    key = text.strip()  # A secret's file often ends in a newline.
    if not (key and key.isascii() and key.isprintable()):
        raise StartupError(f"{flag(name)} is empty, or is not one line of ASCII. Give one that is.")
    return key


def _read_origin(text: str) -> str:
    """Return the origin as a browser spells it: in lower case, and without its scheme's default port."""
    origin = text.lower()
    if not re.fullmatch(r"\*|[a-z][a-z\d+.-]*://[\w.:\[\]-]+/?", origin, re.ASCII):
        raise StartupError(f"--allow-origin is {text!r}. Give one site, as https://example.com with no path, or *.")
    default_port = {"http": ":80", "https": ":443"}.get(origin.partition(":")[0], "")
    return origin.removesuffix("/").removesuffix(default_port)


def _read_host(text: str) -> str:
    if not re.fullmatch(r"[\w.-]+", text, re.ASCII):
        raise StartupError(f"--allow-host is {text!r}. Give one name, such as llm.example.com, with no port.")
    return text.lower().removesuffix(".")


@dataclass(frozen=True, kw_only=True)
class ProcessOptions(OptionGroup):
    log_format: Literal["text", "json"] = "text"
    """With json, each line of the log is an object."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The least that is logged. With debug, that includes Python models' verbose messages."""
    log_requests: bool = False
    """Log a line for each request, with its id, route, status and time."""
    log_exception_messages: bool = False
    """Keep exceptions' messages in tracebacks, though they may quote prompts."""
    exit_timeout_secs: Annotated[float, Meta(ge=0, le=86_400)] = 30
    """Seconds that requests get to finish when the server is told to stop."""

    def apply(self) -> None:
        """Set up logging. Call this before the server's imports, when libraries read variables and take stderr."""
        logs.choose(self.log_format, self.log_exception_messages, self.log_level)
        for name in ("FOREBAY_API_KEY", "FOREBAY_ADMIN_KEY"):  # A model's code must not see the keys.
            os.environ.pop(name, None)


@dataclass(frozen=True, kw_only=True)
class OtlpOptions(OptionGroup):
    otlp_traces_endpoint: str | None = None
    """Send OpenTelemetry spans to this collector, such as http://localhost:4317. OTEL_ variables set the rest."""
    otlp_service_name: str | None = None
    """The spans' service.name. The default is OTEL_SERVICE_NAME, or forebay."""
    otlp_include_prompts: bool = False
    """Put the start of each prompt in its span, and errors' messages, which may quote prompts."""

    def __post_init__(self) -> None:
        super().__post_init__()
        endpoint = self.otlp_traces_endpoint
        if endpoint and not re.fullmatch(r"((https?|grpcs?)://)?[\w.:@%\[\]-]+(/[^/\s]\S*|/)?", endpoint, re.ASCII):
            raise StartupError("--otlp-traces-endpoint is no address. Give one such as http://localhost:4317.")

    @property
    def queue_size(self) -> int:
        """The most spans that wait for export."""
        return _read_count("OTEL_BSP_MAX_QUEUE_SIZE", SPAN_QUEUE_SIZE)

    @property
    def batch_size(self) -> int:
        """The most spans in one export."""
        return min(_read_count("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", SPAN_BATCH_SIZE), self.queue_size)

    @property
    def span_bytes(self) -> int:
        """The memory for a full queue, and for a batch with its encoding."""
        return SPAN_BYTES * (self.queue_size + 2 * self.batch_size) if self.otlp_traces_endpoint else 0

    def open_tracer(self) -> Tracer | None:
        """Return None if there is no endpoint. OpenTelemetry is then not imported."""
        if not self.otlp_traces_endpoint:
            return None
        from forebay.runtime.otlp import OtlpTracer

        return OtlpTracer(
            self.otlp_traces_endpoint,
            service_name=self.otlp_service_name,
            includes_prompts=self.otlp_include_prompts,
            queue_size=self.queue_size,
            batch_size=self.batch_size,
        )


def _read_count(variable: str, default: int) -> int:
    text = os.environ.get(variable, "").strip() or str(default)
    if not re.fullmatch(r"[1-9]\d{0,8}", text, re.ASCII):
        raise StartupError(f"{variable} is {text!r}. Give a whole number from 1.")
    return int(text)


@dataclass(frozen=True, kw_only=True)
class GrpcOptions(OptionGroup):
    grpc_port: Annotated[int, Meta(ge=0, le=65_535)] | None = None
    """Also serve gRPC on this port: TGIS's API for MODEL, and Triton's for a repository. 0 picks a free one."""
    tgis_max_new_tokens: Annotated[int, Meta(ge=1, le=2**31)] = 1024
    """The most that a TGIS request may ask for."""
    tgis_exclude_stop_sequences: bool = False
    """Leave a stop sequence out of the text, unless the request says otherwise."""
    tgis_output_special_tokens: bool = False
    """Keep special tokens in the text."""

    def __post_init__(self) -> None:
        super().__post_init__()
        given = changed(self)
        if given and self.grpc_port is None:
            raise StartupError(f"{flag(given[0])} is for the gRPC port. Add --grpc-port, or leave it out.")


@dataclass(frozen=True, kw_only=True)
class RepositoryOptions(OptionGroup):
    model_repository: tuple[Path, ...] = ()
    """A Triton model repository to serve. It may be given more than once."""
    model_control_mode: Literal["none", "explicit", "poll"] = "none"
    """Whether to load every model at start-up, load and unload on request, or follow changes to the folders."""
    load_model: tuple[str, ...] = ()
    """In explicit mode, a model to load at start-up, or * for all. It may be given more than once."""
    repository_poll_secs: Annotated[float, Meta(ge=0.05, le=86_400)] = 15
    """In poll mode, the seconds between two looks."""
    disable_auto_complete_config: bool = False
    """Take each config.pbtxt as it is, without asking the model for what it leaves out."""
    model_config_name: str | None = None
    """Read a model's configs/NAME.pbtxt, if it has one, in place of its config.pbtxt."""
    default_max_batch_size: Annotated[int, Meta(ge=0, le=2**31 - 1)] = 4
    """The max_batch_size of an ONNX model that can batch, if its config lists no tensors."""
    keep_going: bool = False
    """Start even if some models fail to load."""
    lenient_readiness: bool = False
    """Report the server as ready even while some of its models are not."""
    server_name: str = "forebay"
    """The name in the server's metadata. Some clients insist on triton."""
    allow_model_upload: bool = False
    """In explicit mode, let a load call bring the model's files. Whoever may load can then run code here."""
    allow_client_shm: bool = False
    """Let clients pass tensors in system shared memory. They can then read and write the files in /dev/shm."""
    response_cache_size: Size | None = None
    """The most that the response cache may hold, or 0 for no cache. The default is a quarter of what models leave."""
    rate_limit_resource: tuple[str, ...] = ()
    """The size of a resource pool, as NAME:COUNT. It may be given more than once."""
    repository_memory: Size | None = None
    """Beside MODEL, the part of --memory that the repository gets. The default is half of what its weights leave."""
    max_request_size: Size | None = None
    """The largest inference request, such as 256MiB. The default is about a quarter of the repository's memory."""

    def __post_init__(self) -> None:
        super().__post_init__()
        given = changed(self)
        if given and not self.model_repository:
            raise StartupError(f"{flag(given[0])} is for a repository. Add --model-repository, or leave it out.")
        needed_modes = {"load_model": "explicit", "allow_model_upload": "explicit", "repository_poll_secs": "poll"}
        for name, mode in needed_modes.items():
            if name in given and self.model_control_mode != mode:
                raise StartupError(f"{flag(name)} needs --model-control-mode {mode}. Add that, or leave it out.")
        if self.model_config_name is not None and not re.fullmatch(r"[^\s/\0]+", self.model_config_name):
            raise StartupError(f"--model-config-name is {self.model_config_name!r}. Give a name, such as h100.")
        for root in self.model_repository:
            if not root.is_dir():
                raise StartupError(f"--model-repository is {root}, which is not a folder on this machine.")
        read_size("--response-cache-size", self.response_cache_size or "0")

    @property
    def response_cache_bytes(self) -> int | None:
        return read_size("--response-cache-size", self.response_cache_size) if self.response_cache_size else None


@dataclass(frozen=True, kw_only=True)
class CheckOptions(OptionGroup):
    configs_only: bool = False
    """Read only the configs, and run no model's code. Files and version folders may then be missing."""
    device: str = "auto"
    """As for `serve`: auto, cpu, cuda or cuda:N."""
    memory: Size | None = None
    """As for `serve`: the budget that all the models must fit in."""
    model_config_name: str | None = None
    """As for `serve`: read a model's configs/NAME.pbtxt, if it has one."""
    disable_auto_complete_config: bool = False
    """As for `serve`: take each config as it is."""


@dataclass(frozen=True, kw_only=True)
class ClusterOptions(OptionGroup):
    replicas: str | None = None
    """Run so many replicas on Ray Serve, each with its own --memory. With a range, such as 1-4, Ray scales them."""
    ray_address: str | None = None
    """The Ray cluster to run them on, as HOST:PORT or auto. The default is a new one on this machine."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.replicas is None and self.ray_address is not None:
            raise StartupError("--ray-address is for replicas. Add --replicas, or leave it out.")
        if self.replicas is not None and not self.counts:
            raise StartupError(f"--replicas is {self.replicas!r}. Give a count from 1, or a rising range such as 1-4.")

    @property
    def counts(self) -> range:
        """The numbers of replicas that --replicas allows. The range is empty if that is missing or malformed."""
        found = re.fullmatch(r"([1-9]\d{0,3})(?:-(\d{1,4}))?", (self.replicas or "").strip(), re.ASCII)
        return range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)
