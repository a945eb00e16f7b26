"""The head that turns an input's hidden states into one vector: an embedding, or a classifier's logits.

The layers after the pooling take one vector for each input, so both back ends run them here, on the host. They take
that vector by itself and use no BLAS, so its bits depend neither on the batch nor on any threads.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from forebay.models.layers import Norm, Weight

Vector = NDArray[np.float32]
HeadTensors = Mapping[Weight, NDArray[np.float32]]
"""The values of a head's `tensors`, each in its own shape."""
ScoreActivation = Literal["sigmoid", "softmax", "identity"]


def _sigmoid(x: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(np.exp(-np.logaddexp(0, -x)))


def _softmax(x: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(np.exp(x - np.logaddexp.reduce(x, axis=-1, keepdims=True)))


ACTIVATIONS: dict[str, Callable[[NDArray[Any]], NDArray[Any]]] = {
    "identity": lambda x: x,
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * np.array([math.erfc(-value / math.sqrt(2)) / 2 for value in x.tolist()]),
    "silu": lambda x: x * _sigmoid(x),
    "sigmoid": _sigmoid,
    "softmax": _softmax,
}


class HeadLayer(Protocol):
    """A layer that follows the pooling, as a frozen dataclass."""

    def __call__(self, x: Vector, tensors: HeadTensors) -> NDArray[Any]: ...


@dataclass(frozen=True)
class Dense:
    weight: Weight
    bias: Weight | None = None
    activation: str = "identity"

    @classmethod
    def named(cls, name: str, inputs: int, outputs: int, activation: str = "identity", bias: bool = True) -> "Dense":
        stored_bias = Weight(f"{name}.bias", (outputs,)) if bias else None
        return cls(Weight(f"{name}.weight", (outputs, inputs)), stored_bias, activation)

    def __call__(self, x: Vector, tensors: HeadTensors) -> NDArray[Any]:
        y = np.einsum("ij,j->i", tensors[self.weight], x)
        return ACTIVATIONS[self.activation](y + tensors[self.bias] if self.bias else y)


@dataclass(frozen=True)
class LayerNorm:
    gain: Weight
    eps: float
    bias: Weight | None = None

    def __call__(self, x: Vector, tensors: HeadTensors) -> NDArray[Any]:
        y = (x - x.mean(dtype=float)) / np.sqrt(x.var(dtype=float) + self.eps) * tensors[self.gain]
        return np.asarray(y + tensors[self.bias] if self.bias else y)


@dataclass(frozen=True)
class LogOdds:
    """One token's logit less another's. Each weight is that token's row of a language model's output matrix."""

    yes: Weight
    no: Weight

    def __call__(self, x: Vector, tensors: HeadTensors) -> NDArray[Any]:
        return np.asarray(np.einsum("ij,j->i", tensors[self.yes] - tensors[self.no], x))


@dataclass(frozen=True)
class PairTemplate:
    """The prompt in which a language model judges a document. Only the prefix and the suffix have special tokens."""

    prefix: str
    suffix: str
    instruction: str
    """The instruction for a request that has none."""

    def body(self, instruction: str, query: str, document: str) -> str:
        return f"<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}"


@dataclass(frozen=True)
class PoolingHead:
    mode: str = "mean"
    normalized: bool = False
    lower_case: bool = False
    max_tokens: int | None = None
    """The length of the longest input that the model was tuned for."""
    outputs: int = 0
    """The length of the vector."""
    norm: Norm | None = None
    """The model's last norm, which every token passes before the pooling."""
    layers: tuple[HeadLayer, ...] = ()
    files: tuple[str, ...] = ()
    """The further safetensors files that hold the layers' tensors. A tensor's name starts with its file's folder."""

    prompts: dict[str, str] = field(default_factory=dict, hash=False)
    """The texts that a request may ask, by name, to have put before its input."""
    default_prompt: str | None = None
    """The name of the prompt for a request that names none."""
    include_prompt: bool = True
    """Whether a prompt's tokens are pooled with the others."""
    default_dimensions: int | None = None
    """The length to which an embedding is cut for a request that gives none."""

    labels: tuple[str, ...] = ()
    """The names of a classifier's logits. A cross-encoder has one, and an embedding model none."""
    activation: ScoreActivation = "identity"
    template: PairTemplate | None = None
    """Without a template, the tokenizer joins a pair."""
    pad_id: int | None = None
    """A decoder classifies by its last token other than this one, so any that end an input must be left off."""

    @property
    def classifies(self) -> bool:
        return bool(self.labels)

    @property
    def task(self) -> Literal["embedding", "rerank", "classify"]:
        """What the model is for, by which a request that names no model finds it."""
        if not self.labels:
            return "embedding"
        return "rerank" if len(self.labels) == 1 else "classify"

    def pool(self, states: NDArray[np.float32], tensors: HeadTensors, first: int = 0) -> Vector:
        """Returns the vector, before `finish`, for the rows from `first` on of one input's [tokens, hidden] states."""
        if self.mode == "lasttoken":
            vector = states[-1]
        elif self.mode == "cls":
            vector = states[first]
        elif self.mode == "max":
            vector = states[first:].max(0)
        else:
            vector = states[first:].mean(0, dtype=float)
        for layer in self.layers:
            vector = layer(np.asarray(vector, np.float32), tensors)
        return np.asarray(vector, np.float32)

    def finish(self, vector: NDArray[Any]) -> Vector:
        """Scales a pooled or shortened vector to length 1, if the model asks for that."""
        length = max(np.sqrt(np.square(vector, dtype=float).sum()), 1e-12) if self.normalized else 1
        return np.asarray(vector / length, np.float32)

    def activate(self, logits: NDArray[Any]) -> Vector:
        """Turns a classifier's logits into its scores."""
        return np.asarray(ACTIVATIONS[self.activation](np.asarray(logits, float)), np.float32)
