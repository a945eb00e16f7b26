"""The terms in which an architecture says how a GGUF file differs from the checkpoint that it was converted from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forebay.models.weights.gguf.index import StoredTensor

Json = dict[str, Any]
Indices = NDArray[np.int64]
Order = Callable[[Json, int], Indices]
"""Given the config and a number of rows or columns, it returns the file's index for each of the checkpoint's."""
DIVISORS = "rope_freqs.weight"


@dataclass(frozen=True)
class Source:
    """Where a file has one of the checkpoint's tensors, and how to undo what the converter did to it.

    A matrix is [outputs, inputs] in the file, and experts are always stacked on a first axis.
    """

    pieces: tuple[str, ...]
    """The tensors whose rows, laid end to end, hold it. Their names take the checkpoint's .weight or .bias."""
    rows: Order | None = None
    columns: Order | None = None
    values: Callable[[NDArray[np.float32]], NDArray[np.float32]] | None = None
    transposed: bool = False
    """Whether the file has the matrix as [inputs, outputs]. Only a vision tower's may be."""
    beside: str | None = None
    """A tensor of a vision tower whose columns follow those of the only piece."""

    @property
    def is_plain(self) -> bool:
        return self == Source(self.pieces[:1])


Tensors = dict[str, str | Source | list[Source]]
"""A checkpoint's modules, named within their layer, each with a GGUF name, a source, or several sources to try."""


@dataclass(frozen=True)
class Contents:
    """What a file says of its model."""

    fields: Json
    """The metadata under the architecture's name."""
    tensors: Mapping[str, StoredTensor]
    divisors: list[float] | None = None
    """The values of rope_freqs.weight, by which the rotary frequencies are divided."""

    @property
    def layers(self) -> int:
        """The number of layers, without those that only predict further tokens (MTP)."""
        return int(self.fields["block_count"] - self.fields.get("nextn_predict_layers", 0))

    def by_layer(self, key: str) -> list[Any]:
        """Returns a field's value for each layer. A file may hold one for all."""
        value = self.fields[key]
        return value[: self.layers] if isinstance(value, list) else [value] * self.layers

    def has(self, *endings: str) -> bool:
        """Returns whether any layer has a tensor with one of these names."""
        return any(f"blk.{layer}.{name}" in self.tensors for layer in range(self.layers) for name in endings)


@dataclass(frozen=True, kw_only=True)
class Architecture:
    name: str
    """The file's general.architecture."""
    model_type: str
    tensors: Tensors
    fields: dict[str, str] = field(default_factory=dict)
    """The config's name for each key of the metadata, beyond those that all architectures have."""
    settings: Callable[[Contents, Json], Json] = lambda contents, config: {}
    """Given the config so far, it returns the fields that have no key of their own. They may replace any other."""
    is_unused: Callable[[Json, int, str], bool] = lambda config, layer, name: False
    """Whether a tensor that a layer may have in the file is of no use to it."""

    def sources(self, module: str) -> list[Source]:
        found = self.tensors.get(module, [])
        if isinstance(found, str):
            return [Source((found,))]
        return [found] if isinstance(found, Source) else found


def under(prefix: str, metadata: Json) -> Json:
    """Returns the entries whose keys start with `prefix`, without it."""
    return {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}


def less_one(stored: NDArray[np.float32]) -> NDArray[np.float32]:
    """For a norm that multiplies by 1 + w, a checkpoint holds w, and a file the sum."""
    return stored - np.float32(1)


def a_log(stored: NDArray[np.float32]) -> NDArray[np.float32]:
    """A file holds a recurrent layer's decay rate as -exp(A_log)."""
    return np.log(np.maximum(-stored, np.finfo(np.float32).tiny))


def mlp(module: str, ending: str = "") -> Tensors:
    return {f"{module}.{name}_proj": f"ffn_{name}{ending}" for name in ("gate", "up", "down")}


def experts(module: str) -> Tensors:
    """Returns the experts in the layout that transformers keeps in memory, which every family can read."""
    return {
        f"{module}.gate_up_proj": Source(("ffn_gate_exps.weight", "ffn_up_exps.weight")),
        f"{module}.down_proj": "ffn_down_exps.weight",
    }


DECODER: Tensors = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    **mlp("mlp"),
}
"""The names that most architectures share."""
