"""Everything that can be set when a model is started. The command line, and its help, are generated from this."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from forebay.errors import StartupError

BOUNDS = {
    "max_model_len": (1, 2**31),
    "threads": (1, 1024),
    "max_num_seqs": (1, 4096),
    "max_queued": (0, math.inf),
    "release_after": (0, math.inf),
}


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    revision: str | None = None
    """Branch, tag or commit of a hub model."""
    memory: str | None = None
    """Memory budget, such as 8GiB. The default is 4GiB, or 90% of the machine or container if that is less."""
    max_model_len: int | None = None
    """Most tokens in a prompt and its answer together. The default is the model's limit, or the longest that fits."""
    threads: int | None = None
    """Kernel threads. The default is every core that affinity and the container's quota allow."""
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """Width that weights are kept in; auto is the checkpoint's own. Sums are always float32."""
    release_after: float = 300
    """Idle seconds after which the KV pool's memory, with the prefix cache in it, goes back to the system."""
    chat_template: Path | None = None
    """A Jinja file to use in place of the model's chat template."""
    chat_template_content_format: Literal["auto", "string", "openai"] = "auto"
    """Whether the template gets each message's content as a string or as a list of parts."""

    def __post_init__(self) -> None:
        for name, (low, high) in BOUNDS.items():
            if (value := getattr(self, name, None)) is not None and not low <= value <= high:
                allowed = f"at least {low}" if high == math.inf else f"from {low} to {high}"
                raise StartupError(f"--{name.replace('_', '-')} is {value}, but must be {allowed}.")


@dataclass(frozen=True, kw_only=True)
class Options(ModelOptions):
    """With those that matter only when there are many clients."""

    max_num_seqs: int = 128
    """Most sequences running at once."""
    max_queued: int = 1024
    """Most sequences waiting to run. Requests past it get 429."""
    trust_request_chat_template: bool = False
    """Let a request bring its own chat template."""
