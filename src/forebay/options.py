"""Everything that can be set when a model is started. The command line, and its help, are generated from this."""

import math
import os
import re
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from forebay.errors import StartupError
from forebay.sizes import parse_size
from forebay.values import WrongType, retype

BOUNDS = {
    "max_model_len": (1, 2**31),
    "threads": (1, 1024),
    "max_num_seqs": (1, 4096),
    "max_queued": (0, math.inf),
    "release_after": (0, math.inf),
    "client_timeout": (0.1, 86_400),
    "prompt_cache_size_mb": (1, 2**30),
    "max_prompt_prefix_length": (1, 2**31),
    "max_lora_rank": (1, 512),
    "grpc_port": (0, 65_535),
    "tgis_max_new_tokens": (1, 2**31),
    "repository_poll_secs": (0.05, 86_400),
    "rate": (0.001, 10_000),
    "requests": (1, 10_000),
    "prompt_tokens": (1, 2**20),
    "output_tokens": (1, 2**20),
    "exit_timeout_secs": (0, 86_400),
}


class _Bounded:
    def __post_init__(self) -> None:
        try:
            retype(self)
        except WrongType as error:
            raise StartupError(str(error)) from None
        for name, (low, high) in BOUNDS.items():
            if (value := getattr(self, name, None)) is not None and not low <= value <= high:
                allowed = f"at least {low}" if high == math.inf else f"from {low} to {high}"
                raise StartupError(f"{flag(name)} is {value}, but must be {allowed}.")


def changed(options: Any) -> list[str]:
    """The names of those that are not at their defaults."""
    return [each.name for each in fields(options) if getattr(options, each.name) != each.default]


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def read_size(name: str, text: str, whole: int | None = None) -> int:
    """If there is a `whole`, it may be a percentage of that."""
    if whole is not None and (percent := re.fullmatch(r"\s*(\d{1,9}(?:\.\d+)?)\s*%\s*", text)):
        return int(whole * float(percent[1]) / 100)
    try:
        return parse_size(text)
    except ValueError as error:
        raise StartupError(f"{name}: {error}{' A percentage, such as 50%, works too.' * (whole is not None)}") from None


@dataclass(frozen=True, kw_only=True)
class Precision(_Bounded):
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """Width that weights are kept in; auto is the checkpoint's own."""
    quantize: Literal["none", "int8", "int4"] = "none"
    """Round the weights to so many bits while loading them."""
    kv_cache_dtype: Literal["auto", "int8"] = "auto"
    """With int8 the KV takes about half the memory. Auto is 16-bit integers, or float32 with float32 weights."""
    activations: Literal["auto", "float32"] = "auto"
    """Auto rounds them to what this CPU multiplies fastest by the weights and the KV. Float32 never rounds them."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.quantize != "none" and self.dtype != "auto":
            raise StartupError("--dtype and --quantize both say how weights are kept. Leave one out.")


@dataclass(frozen=True, kw_only=True)
class Placement(Precision):
    """Those that choose a back end, or that only some back ends have."""

    device: str = "auto"
    """cpu, cuda or cuda:N. Auto takes a GPU if there is one, and nothing asked for is only for CPUs."""
    backend: Literal["auto", "cpu", "torch"] = "auto"
    """Auto is torch on a GPU, and Forebay's own kernels on a CPU."""
    gpu_memory: str | None = None
    """The most GPU memory to take, such as 20GiB or 50%. The default is 90% of what is free."""
    batch_invariant: bool = False
    """Give a request the same bits under any load on a GPU too, at some cost in speed."""
    weight_cache: str = "32GiB"
    """Disk space for packed weights, which make restarts quick and let replicas share memory. 0 turns it off."""
    release_after: float = 300
    """Idle seconds after which the KV pool's memory, with the prefix cache in it, goes back to the system."""

    def __post_init__(self) -> None:
        if str(self.weight_cache) == "0":  # From Python it needs no quotes.
            object.__setattr__(self, "weight_cache", "0")
        super().__post_init__()
        read_size("--weight-cache", self.weight_cache)
        if self.gpu_memory is not None and read_size("--gpu-memory", self.gpu_memory, whole=1 << 40) < 1 << 20:
            raise StartupError(f"--gpu-memory is {self.gpu_memory}, which is under 1 MiB. Write it as 20GiB or 90%.")
        if not re.fullmatch(r"auto|cpu|cuda(:\d{1,3})?", self.device):
            raise StartupError(f"--device is {self.device!r}, but must be auto, cpu, cuda or cuda:N.")
        if self.backend == "cpu" and self.device.startswith("cuda"):
            raise StartupError(f"--backend cpu cannot run on {self.device}. Leave one of it and --device out.")
        if self.gpu_memory is not None and "cpu" in (self.device, self.backend):
            raise StartupError("--gpu-memory is for a GPU, and the CPU was asked for. Leave it out.")

    @property
    def placement(self) -> "Placement":
        return Placement(**{each.name: getattr(self, each.name) for each in fields(Placement)})


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Placement):
    revision: str | None = None
    """Branch, tag or commit of a hub model."""
    memory: str | None = None
    """The most memory that all processes may take, such as 8GiB or 50%. The default is 80% of what is free."""
    max_model_len: int | None = None
    """Most tokens in a prompt and its answer together. The default is the model's limit, or the longest that fits."""
    threads: int | None = None
    """Kernel threads, or on a GPU those that convert weights. The default is every core that may be used."""
    speculate: Literal["off", "lookup"] = "lookup"
    """Whether to guess tokens by looking for repeats in the text so far. It affects answers only as load does."""
    draft_model: str | None = None
    """A smaller model with the same tokenizer, to guess tokens with too: a hub id, a folder or a GGUF file."""
    chat_template: Path | None = None
    """A Jinja file to use in place of the model's chat template."""
    chat_template_content_format: Literal["auto", "string", "openai"] = "auto"
    """Whether the template gets each message's content as a string or as a list of parts."""


@dataclass(frozen=True, kw_only=True)
class Options(ModelOptions):
    """With those that matter only when there are many clients."""

    max_num_seqs: int = 128
    """Most sequences running at once."""
    max_queued: int = 1024
    """Most sequences waiting to run. Requests past it get 429. An encoder holds 8 inputs for each."""
    scheduler_policy: Literal["max-utilization", "guaranteed-no-evict"] = "max-utilization"
    """Whether to admit all that fits now and preempt later, or only what is sure to fit to its end."""
    batching: Literal["inflight", "lockstep"] = "inflight"
    """Whether sequences join a running batch, or wait until all of it has ended."""
    client_timeout: float = 30
    """Seconds that a client may take to send a request, or go without reading, before it is dropped."""
    prefix_store_path: str = ""
    """A folder of soft prompts, which requests name by prefix_id."""
    prompt_cache_size_mb: int = 512
    """MiB of soft prompts and LoRA adapters kept in memory."""
    max_prompt_prefix_length: int | None = None
    """Most tokens in a soft prompt. The default is half the context."""
    trust_request_chat_template: bool = False
    """Let a request bring its own chat template."""
    lora_modules: tuple[str, ...] = ()
    """A LoRA adapter, as NAME=FOLDER or NAME=HUB_ID, to be asked for as a model. It may be given more than once."""
    allow_lora_loading: bool = False
    """Let clients load and unload LoRA adapters."""
    max_lora_rank: int = 64
    """The highest rank that an adapter may have."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for given in self.lora_modules:
            if not all(given.partition("=")):
                raise StartupError(f"--lora-modules is {given!r}. Write it as NAME=FOLDER or NAME=HUB_ID.")
        if len(self.loras) < len(self.lora_modules):
            raise StartupError("--lora-modules gives two adapters one name. Rename one.")
        if "max_lora_rank" in changed(self) and not self.uses_lora:
            raise StartupError("--max-lora-rank is for adapters. Add --lora-modules or --allow-lora-loading.")

    @property
    def loras(self) -> dict[str, str]:
        return dict(given.split("=", 1) for given in self.lora_modules)

    @property
    def uses_lora(self) -> bool:
        return bool(self.lora_modules) or self.allow_lora_loading


@dataclass(frozen=True, kw_only=True)
class BenchedOptions(Options):
    speculate: Literal["off", "lookup"] = "off"
    """Off here, since answers to random prompts repeat themselves, which would flatter it."""


@dataclass(frozen=True, kw_only=True)
class BenchOptions(_Bounded):
    workload: tuple[Literal["single", "chat", "long", "shared"], ...] = ()
    """It may be given more than once. The default is all four, or none with --rate."""
    rate: float | None = None
    """Also send requests at random, at so many a second, whether or not earlier ones have ended."""
    requests: int = 64
    """How many to send at that rate."""
    prompt_tokens: int = 256
    """In each of those."""
    output_tokens: int = 128
    """In each of their answers."""
    served_model_name: str | None = None
    """At a URL, the model to ask for. The default is the first that it lists."""
    api_key: str | None = None
    """At a URL, a bearer token to send."""
    json: Path | None = None
    """A file to write every figure to."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.rate and (idle := {"requests", "prompt_tokens", "output_tokens"}.intersection(changed(self))):
            raise StartupError(f"{flag(min(idle))} is for --rate. Add that, or leave it out.")
        if self.json and (self.json.is_dir() or not os.access(self.json.parent, os.W_OK)):
            raise StartupError(f"--json is {self.json}, where no file can be written.")


@dataclass(frozen=True, kw_only=True)
class AccessOptions(_Bounded):
    api_key: str | None = field(default=None, repr=False)
    """The bearer token that every call but a probe must bring. Prefer the variable, which ps does not show."""
    admin_key: str | None = field(default=None, repr=False)
    """Another, which calls that change the server then need."""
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
        for name in ("api_key", "admin_key"):
            if (key := getattr(self, name)) is not None:
                object.__setattr__(self, name, key := key.strip())  # A secret's file often ends in a newline.
                if not (key and key.isascii() and key.isprintable()):
                    raise StartupError(f"{flag(name)} is empty, or is not one line of ASCII. Give one that is.")
        if self.api_key and self.api_key == self.admin_key:
            raise StartupError("--api-key and --admin-key are the same. Change one, or leave --admin-key out.")
        if (self.tls_cert or self.tls_key or self.tls_client_ca) and not (self.tls_cert and self.tls_key):
            raise StartupError("TLS needs both a certificate and its key. Give --tls-cert and --tls-key.")
        object.__setattr__(self, "allow_origin", tuple(map(_read_origin, self.allow_origin)))
        object.__setattr__(self, "allow_host", tuple(map(_read_host, self.allow_host)))


def _read_origin(text: str) -> str:
    """As a browser spells it."""
    if not re.fullmatch(r"\*|[a-z][a-z\d+.-]*://[\w.:\[\]-]+/?", origin := text.lower(), re.ASCII):
        raise StartupError(f"--allow-origin is {text!r}. Give one site, as https://example.com with no path, or *.")
    return origin.removesuffix("/").removesuffix({"http": ":80", "https": ":443"}.get(origin.partition(":")[0], ""))


def _read_host(text: str) -> str:
    if not re.fullmatch(r"[\w.-]+", text, re.ASCII):
        raise StartupError(f"--allow-host is {text!r}. Give one name, such as llm.example.com, with no port.")
    return text.lower().removesuffix(".")


@dataclass(frozen=True, kw_only=True)
class ProcessOptions(_Bounded):
    log_format: Literal["text", "json"] = "text"
    """With json, each line of the log is an object."""
    log_requests: bool = False
    """Log a line for each request, with its id, route, status and time."""
    log_exception_messages: bool = False
    """Keep exceptions' messages in tracebacks, though they may quote prompts."""
    exit_timeout_secs: float = 30
    """Seconds that requests get to finish when the server is told to stop."""


@dataclass(frozen=True, kw_only=True)
class GrpcOptions(_Bounded):
    grpc_port: int | None = None
    """Also serve gRPC on this port: TGIS's API for MODEL, and Triton's for a repository. 0 picks a free one."""
    tgis_max_new_tokens: int = 1024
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
class RepositoryOptions(_Bounded):
    model_repository: tuple[Path, ...] = ()
    """A Triton model repository to serve. It may be given more than once."""
    model_control_mode: Literal["none", "explicit", "poll"] = "none"
    """Whether to load every model at start-up, load and unload on request, or follow changes to the folders."""
    load_model: tuple[str, ...] = ()
    """In explicit mode, a model to load at start-up, or * for all. It may be given more than once."""
    repository_poll_secs: float = 15
    """In poll mode, the seconds between two looks."""
    disable_auto_complete_config: bool = False
    """Take each config.pbtxt as it is, without asking the model for what it leaves out."""
    keep_going: bool = False
    """Start even if some models fail to load."""
    allow_model_upload: bool = False
    """In explicit mode, let a load call bring the model's files. Whoever may load can then run code here."""
    rate_limit_resource: tuple[str, ...] = ()
    """The size of a resource pool, as NAME:COUNT. It may be given more than once."""
    repository_memory: str | None = None
    """Beside MODEL, the part of --memory that the repository gets. The default is half of what its weights leave."""
    max_request_size: str | None = None
    """The largest inference request, such as 256MiB. The default is 64MiB, or less over gRPC in a small budget."""

    def __post_init__(self) -> None:
        super().__post_init__()
        given = changed(self)
        if given and not self.model_repository:
            raise StartupError(f"{flag(given[0])} is for a repository. Add --model-repository, or leave it out.")
        for name, mode in {
            "load_model": "explicit",
            "allow_model_upload": "explicit",
            "repository_poll_secs": "poll",
        }.items():
            if name in given and self.model_control_mode != mode:
                raise StartupError(f"{flag(name)} needs --model-control-mode {mode}. Add that, or leave it out.")
        for root in self.model_repository:
            if not root.is_dir():
                raise StartupError(f"--model-repository is {root}, which is not a folder on this machine.")


@dataclass(frozen=True, kw_only=True)
class ClusterOptions(_Bounded):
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
        found = re.fullmatch(r"([1-9]\d{0,3})(?:-(\d{1,4}))?", (self.replicas or "").strip(), re.ASCII)
        return range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)
