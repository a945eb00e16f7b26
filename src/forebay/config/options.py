"""Everything that can be set when a model is started. The command line and its help are generated from this."""

import json
import re
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta

from forebay.config.sizes import parse_size
from forebay.config.validation import limits_of, validate
from forebay.runtime.errors import InvalidRequest, StartupError

SIZE = Meta(extra={"format": "size"})
Size = Annotated[str, SIZE]
"""A text such as 4GiB. From Python or YAML it may be given as a count of bytes."""
MAX_IMAGES = 999
"""This is vLLM's default for --limit-mm-per-prompt."""
MAX_IMAGE_PIXELS = 80_000_000


@dataclass(frozen=True)
class OptionGroup:
    """The base of every group of options. It checks each option's type, and the limits in its `Meta`."""

    def __post_init__(self) -> None:
        group: type = type(self)
        for name, limits in limits_of(group).items():
            if limits == SIZE and isinstance(getattr(self, name), int):
                object.__setattr__(self, name, str(getattr(self, name)))
        try:
            validate(self, spell=flag)
        except InvalidRequest as error:
            raise StartupError(str(error)) from None


def changed(options: OptionGroup) -> list[str]:
    """Return the names of the options that are not at their defaults."""
    return [each.name for each in fields(options) if getattr(options, each.name) != each.default]


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def read_size(name: str, text: str, whole: int | None = None) -> int:
    """Parse the option with the flag `name`. If there is a `whole`, the text may be a percentage of that."""
    percent = re.fullmatch(r"\s*(\d{1,9}(?:\.\d+)?)\s*%\s*", text)
    if percent and whole is not None:
        return int(whole * float(percent[1]) / 100)
    try:
        return parse_size(text)
    except ValueError as error:
        hint = "" if whole is None else " A percentage, such as 50%, works too."
        raise StartupError(f"{name}: {error}{hint}") from None


def limits_as_text(value: object) -> object:
    """vLLM takes --limit-mm-per-prompt as a mapping from Python and from files. The option is that mapping's JSON."""
    return json.dumps(value, default=repr, skipkeys=True) if isinstance(value, dict | int) else value


def read_image_count(text: str) -> int:
    """Parse --limit-mm-per-prompt. Limits on video and audio change nothing, since no model here takes those."""
    try:
        given = dict(part.split("=") for part in text.split(",")) if "=" in text else json.loads(text)
        limits = given if isinstance(given, dict) else {"image": given}
        limit = limits.get("image", MAX_IMAGES)
        count = str(limit.get("count", MAX_IMAGES) if isinstance(limit, dict) else limit)
        if count.isdecimal() and limits.keys() <= {"image", "video", "audio"}:
            return int(count)
    except ValueError:
        pass
    raise StartupError(f"""--limit-mm-per-prompt is {text!r}. Write it as 4, image=4 or '{{"image": 4}}'.""")


@dataclass(frozen=True, kw_only=True)
class Precision(OptionGroup):
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """Width that weights are kept in; auto is the checkpoint's own."""
    quantize: Literal["none", "int8", "int4"] = "none"
    """Round the weights to so many bits while loading them."""
    kv_cache_dtype: Literal["auto", "int8"] = "auto"
    """With int8 the KV takes about half the memory. Auto is 16-bit integers, or float32 with float32 weights."""
    activations: Literal["auto", "float32"] = "auto"
    """Auto rounds them to what this CPU multiplies fastest by the weights and the KV. Float32 never rounds them."""
    weight_compression: Literal["auto", "none"] = "auto"
    """Auto keeps bfloat16 weights in 12 bits on a CPU. That is lossless, so it changes no result."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.quantize != "none" and self.dtype != "auto":
            raise StartupError("--dtype and --quantize both say how weights are kept. Leave one out.")


@dataclass(frozen=True, kw_only=True)
class Placement(Precision):
    """The options that choose a back end, or that only some back ends have."""

    device: str = "auto"
    """cpu, cuda or cuda:N. Auto takes a GPU if there is one, and nothing asked for is only for CPUs."""
    backend: Literal["auto", "cpu", "torch"] = "auto"
    """Auto is torch on a GPU, and Forebay's own kernels on a CPU."""
    gpu_memory: Size | None = None
    """The most GPU memory to take, such as 20GiB or 50%. The default is 90% of what is free."""
    batch_invariant: bool = False
    """Give a request the same bits under any load on a GPU too, at some cost in speed."""
    tensor_parallel_size: Annotated[int, Meta(ge=1, le=64)] = 1
    """Split the model among so many processes, each on a GPU of its own, starting from --device."""
    weight_cache: Size = "32GiB"
    """Disk space for packed weights, which make restarts quick and let replicas share memory. 0 turns it off."""
    release_after: Annotated[float, Meta(ge=0)] = 300
    """Idle seconds after which the KV pool's memory, with the prefix cache in it, goes back to the system."""

    def __post_init__(self) -> None:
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
        if self.tensor_parallel_size > 1 and self.backend == "cpu":
            raise StartupError("--backend cpu runs on all cores in one process. Leave --tensor-parallel-size out.")

    @property
    def placement(self) -> "Placement":
        return Placement(**{each.name: getattr(self, each.name) for each in fields(Placement)})


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Placement):
    revision: str | None = None
    """Branch, tag or commit of a hub model."""
    memory: Size | None = None
    """The most memory that all processes may take, such as 8GiB or 50%. The default is 80% of what is free."""
    max_model_len: Annotated[int, Meta(ge=1, le=2**31)] | None = None
    """Most tokens in a prompt and its answer together. The default is the model's limit, or the longest that fits."""
    tgis_default_length: bool = False
    """Default to TGIS's --max-model-len for an encoder-decoder: the positions of one stack, and not of both."""
    threads: Annotated[int, Meta(ge=1, le=1024)] | None = None
    """Kernel threads, or on a GPU those that convert weights. The default is every core that may be used."""
    speculate: Literal["off", "lookup"] = "lookup"
    """Whether to draft tokens by looking for repeats in the text so far. It affects answers only as load does."""
    draft_model: str | None = None
    """A smaller model with the same tokenizer, to draft tokens with too: a hub id, a folder or a GGUF file."""
    chat_template: Path | None = None
    """A Jinja file to use in place of the model's chat template."""
    chat_template_content_format: Literal["auto", "string", "openai"] = "auto"
    """Whether the template gets each message's content as a string or as a list of parts."""
    tool_call_parser: str = "auto"
    """The format of the model's tool calls, such as hermes or qwen3_coder. Auto detects it from the chat template."""
    reasoning_parser: str = "auto"
    """The format of the model's reasoning, such as qwen3 or mistral, or none. Auto detects it likewise."""
    language_model_only: bool = False
    """Serve a multimodal model without its vision tower, which saves memory. It then takes no images."""
    mmproj: str = "auto"
    """A GGUF model's vision tower: a path, or OWNER/NAME/FILE.gguf on the hub. Auto looks beside the model."""
    limit_mm_per_prompt: str = str(MAX_IMAGES)
    """Most images in a request, as 4, image=4 or '{"image": 4}'. With 0, the vision tower is not loaded."""
    image_max_tokens: Annotated[int, Meta(ge=1, le=2**20)] | None = None
    """Most tokens for one image. Larger images are scaled down. The default follows the model's processor."""
    image_max_pixels: Annotated[int, Meta(ge=1, le=MAX_IMAGE_PIXELS)] | None = None
    """Most pixels in an image's file. Memory is set aside for a JPEG that large. The default follows --memory."""
    kv_cache_dir: Path | None = None
    """A folder in which to keep the prefix cache too, so that long prompts survive eviction and restarts."""
    kv_cache_dir_size: Size = "16GiB"
    """The most disk space to take in --kv-cache-dir. The least recently used pages are deleted first."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "limit_mm_per_prompt", limits_as_text(self.limit_mm_per_prompt))
        super().__post_init__()
        read_image_count(self.limit_mm_per_prompt)
        if self.mmproj != "auto" and not self.wanted_mmproj:
            raise StartupError("--mmproj must name a file, for a model that takes images. Leave it out, or allow them.")
        if read_size("--kv-cache-dir-size", self.kv_cache_dir_size) < 1 << 20:
            raise StartupError(f"--kv-cache-dir-size is {self.kv_cache_dir_size}, under 1 MiB. Write it as 16GiB.")
        if "kv_cache_dir_size" in changed(self) and self.kv_cache_dir is None:
            raise StartupError("--kv-cache-dir-size is the size of a cache on disk. Add --kv-cache-dir.")
        if self.tensor_parallel_size > 1 and self.kv_cache_dir is not None:
            raise StartupError("--kv-cache-dir cannot be used with --tensor-parallel-size above 1. Leave one out.")

    @property
    def wanted_mmproj(self) -> str | None:
        """The value of --mmproj, or None if the vision tower is not loaded."""
        return self.mmproj if self.max_images else None

    @property
    def max_images(self) -> int:
        """The most images in a request. With none, the vision tower is not loaded."""
        return 0 if self.language_model_only else read_image_count(self.limit_mm_per_prompt)


@dataclass(frozen=True, kw_only=True)
class Options(ModelOptions):
    """All of a model's options, including those that matter only when there are many clients."""

    max_num_seqs: Annotated[int, Meta(ge=1, le=4096)] = 128
    """Most sequences running at once."""
    max_queued: Annotated[int, Meta(ge=0)] = 1024
    """Most sequences waiting to run. Requests past it get 429. An encoder holds 8 inputs for each."""
    scheduler_policy: Literal["max-utilization", "guaranteed-no-evict"] = "max-utilization"
    """Whether to admit all that fits now and preempt later, or only what is sure to fit to its end."""
    batching: Literal["inflight", "lockstep"] = "inflight"
    """Whether sequences join a running batch, or wait until all of it has ended."""
    client_timeout: Annotated[float, Meta(ge=0.1, le=86_400)] = 30
    """Seconds that a client may take to send a request, or go without reading, before it is dropped."""
    prefix_store_path: str = ""
    """A folder of soft prompts, which requests name by prefix_id."""
    prompt_cache_size_mb: Annotated[int, Meta(ge=1, le=2**30)] = 512
    """MiB of soft prompts and LoRA adapters kept in memory."""
    max_prompt_prefix_length: Annotated[int, Meta(ge=1, le=2**31)] | None = None
    """Most tokens in a soft prompt. The default is half the context."""
    trust_request_chat_template: bool = False
    """Let a request bring its own chat template."""
    allowed_media_domains: tuple[str, ...] = ()
    """A host to fetch image URLs from, as NAME or NAME:PORT. It may be given more than once. The default is none."""
    lora_modules: tuple[str, ...] = ()
    """A LoRA adapter, as NAME=FOLDER or NAME=HUB_ID, to be asked for as a model. It may be given more than once."""
    allow_lora_loading: bool = False
    """Let clients load and unload LoRA adapters."""
    max_lora_rank: Annotated[int, Meta(ge=1, le=512)] = 64
    """The highest rank that an adapter may have."""

    def __post_init__(self) -> None:
        super().__post_init__()
        hosts = " ".join(self.allowed_media_domains).replace(",", " ").lower().split()
        object.__setattr__(self, "allowed_media_domains", tuple(hosts))
        for host in hosts:
            if not re.fullmatch(r"([\w.-]+|\[[\da-f:.]+\])(:[1-9]\d{0,4})?", host, re.ASCII):
                raise StartupError(
                    f"--allowed-media-domains has {host!r}. Give whole hosts, such as images.example.com or "
                    "10.0.0.5:9000, with no scheme, path or wildcard."
                )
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
