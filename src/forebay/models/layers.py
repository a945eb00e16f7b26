"""The layers that operations take.

A layer is only a description: it names checkpoint tensors and gives their shapes. A back end decides how they are
stored, so a model's size and structure are known from its config alone.
"""

from dataclasses import dataclass, replace
from enum import Enum, IntEnum, auto
from math import log, prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Activation(IntEnum):
    NONE = 0
    SILU = 1
    GELU_TANH = 2
    RELU = 3
    GELU = 4


@dataclass(frozen=True)
class Weight:
    """A checkpoint tensor, or some of its rows. A matrix is [outputs, inputs]."""

    name: str
    shape: tuple[int, ...]
    transposed: bool = False
    """Whether the checkpoint stores the matrix as [inputs, outputs]."""
    sensitive: bool = False
    """Whether its errors count for much more than its size, so that quantizing should give it more bits."""
    exact: bool = False
    """Whether it chooses or gates experts. Such a weight is never quantized by Forebay, and gives float32 results."""
    quantizable: bool = True
    """Whether --quantize applies to it. A vision tower's weights stay floats."""
    stored_shape: tuple[int, ...] | None = None
    """The checkpoint's shape for the same values in the same order, if it has other axes, as a convolution's has."""
    runs: int = 1
    """The stored rows form this many equal runs, such as one for each head, and the weight takes a share of each."""
    before: int = 0
    """The number of rows in each run that come before this weight's."""
    after: int = 0
    """The number of rows in each run that come after this weight's."""
    experts: int = 0
    """Unless this is 0, there is a tensor of `shape` for each of so many experts.

    A name with a `*` stands for one stored tensor per expert. Under any other, the experts are stacked on a first axis.
    """
    expert: int | None = None
    """The one of the `experts` that is to be read."""
    layouts: tuple["Weight", ...] = ()
    """Other ways in which checkpoints store the same values. The first whose name is in the file is read.

    Among layouts of one name, the stored shape decides.
    """
    row_order: tuple[int, ...] = ()
    """If this is set, each group of len(row_order) rows, such as a head's, is read in this order."""

    @property
    def size(self) -> int:
        """The number of values, over all experts unless one has been chosen."""
        return prod(self.shape) * (self.experts if self.experts and self.expert is None else 1)

    @property
    def whole_shape(self) -> tuple[int, ...]:
        """The shape of the stored tensor that the rows are cut from, for one expert and before any transposing."""
        return self.shape[0] + self.runs * (self.before + self.after), *self.shape[1:]

    @property
    def rows(self) -> slice | NDArray[np.int64]:
        """The index that selects this weight's rows from the stored ones."""
        share = self.shape[0] // self.runs
        own = slice(self.before, self.before + share)
        if self.runs == 1 and not self.row_order:
            return own
        rows = np.arange(self.whole_shape[0]).reshape(self.runs, -1)[:, own].ravel()
        return rows.reshape(-1, len(self.row_order))[:, self.row_order].ravel() if self.row_order else rows

    @property
    def stacked(self) -> bool:
        """Whether one stored tensor holds all the experts."""
        return self.experts > 0 and "*" not in self.name

    @property
    def stored_name(self) -> str:
        """The name of the tensor that holds the chosen expert, or else the first."""
        return self.name.replace("*", str(self.expert or 0))

    def of_expert(self, index: int) -> "Weight":
        return replace(self, expert=index)


@dataclass(frozen=True)
class Linear:
    """scale * activation(x @ weights.T + biases), with several weights laid end to end as one product."""

    weights: tuple[Weight, ...]
    biases: tuple[Weight, ...] = ()
    activation: Activation = Activation.NONE
    gated: bool = False
    """A gated layer has two weights and gives activation(first) * second. It takes no residual."""
    scale: float = 1.0
    cap: float | None = None
    """A result y becomes cap * tanh(y / cap)."""

    @property
    def stored(self) -> "Linear":
        """The key under which a back end keeps the weights, so that a tied head shares them with the embeddings."""
        return Linear(self.weights, self.biases, gated=self.gated)

    @property
    def inputs(self) -> int:
        return self.weights[0].shape[1]

    @property
    def outputs(self) -> int:
        return self.weights[0].shape[0] if self.gated else sum(weight.shape[0] for weight in self.weights)


@dataclass(frozen=True)
class Norm:
    """An RMS norm over each run of len(gain) values. With a bias it is a layer norm, which also centres them."""

    gain: Weight
    eps: float
    bias: Weight | None = None
    base: float = 0.0
    """A number that is added to every gain."""
    centred: bool = False
    """Whether it is a layer norm even without a bias."""

    @property
    def centres(self) -> bool:
        return self.centred or self.bias is not None


def layer_norm(name: str, width: int, eps: float) -> Norm:
    """Returns the norm that a checkpoint stores for a `torch.nn.LayerNorm` of this name."""
    return Norm(Weight(f"{name}.weight", (width,)), eps, Weight(f"{name}.bias", (width,)))


@dataclass(frozen=True)
class Clamp:
    """activation(min(max(x, low), high)), where each bound is a tensor that holds one number."""

    low: Weight
    high: Weight
    activation: Activation = Activation.NONE


@dataclass(frozen=True)
class Standardization:
    """An RMS norm without gains of (factor * x - bias) * scale, all in float32. It has both tensors or neither."""

    eps: float
    factor: float = 1.0
    bias: Weight | None = None
    scale: Weight | None = None


class Axis(IntEnum):
    """The axes on which a token has rotary positions. In a vision tower, a patch has its row and its column."""

    TIME = 0
    ROW = 1
    COLUMN = 2


@dataclass(frozen=True)
class Rotary:
    """Rotary embeddings: dimensions i and i + len(frequencies) of a head rotate by position * frequencies[i].

    Any further dimensions are left as they are.
    """

    frequencies: tuple[float, ...]
    magnitude: float = 1.0
    axes: tuple[Axis, ...] = ()
    """The axis whose position each frequency takes. With none, the position is the token's index in its sequence."""


@dataclass(frozen=True)
class RelativeBias:
    """T5's learned bias on scores. Each head has a value for each bucket of offsets.

    An offset is a key's position less its query's. Short distances have a bucket each, and longer ones share buckets
    that widen exponentially up to `max_distance`. Any greater distance is in the last of them.
    """

    table: Weight
    """[heads, buckets]. Checkpoints store it transposed."""
    max_distance: int
    bidirectional: bool
    """Whether keys after the query have the second half of the buckets. Otherwise they are in the first bucket."""

    def bucket(self, offset: int) -> int:
        buckets = self.table.shape[1] // (2 if self.bidirectional else 1)
        first = buckets if self.bidirectional and offset > 0 else 0
        distance = abs(offset) if self.bidirectional else max(0, -offset)
        exact = buckets // 2
        if distance < exact:
            return first + distance
        # Models are trained with this logarithm in float32, which decides the distances at the edges of buckets.
        share = np.float32(log(np.float32(distance / exact))) / np.float32(log(self.max_distance / exact))
        return first + min(exact + int(share * np.float32(buckets - exact)), buckets - 1)

    def buckets(self, reach: int) -> tuple[int, ...]:
        """Returns the buckets of the offsets from -reach to reach."""
        return tuple(map(self.bucket, range(-reach, reach + 1)))


@dataclass(frozen=True)
class Alibi:
    """ALiBi: a score gains its head's slope times the key's position less the query's. It is for causal attention."""

    slopes: tuple[float, ...]


@dataclass(frozen=True)
class LocalMask:
    """A window that looks both ways: a bias of 0 on the keys within `radius` of a query, and of -inf on the others.

    The kernels' own window ends at a query's last visible key, so near a sequence's end it reaches too far back. Back
    ends use that window to skip distant keys, and this bias to hide the rest.
    """

    radius: int

    def table(self, heads: int, reach: int) -> NDArray[np.float32]:
        """Returns each head's biases for the offsets from -reach to reach."""
        biases = np.where(np.abs(np.arange(-reach, reach + 1)) <= self.radius, 0, -np.inf)
        return np.tile(biases.astype(np.float32), (heads, 1))


PositionBias = RelativeBias | Alibi | LocalMask


class KvSource(Enum):
    """Where an attention layer's keys and values come from."""

    PROJECTED = auto()
    """Its input holds queries, keys and values."""
    KEYS_AS_VALUES = auto()
    """Its input holds queries and keys. The values are those keys before their norm and rotation."""
    EARLIER_LAYER = auto()
    """Its input holds only queries, which attend to the KV that an earlier layer has written."""


class QueryScaling(NamedTuple):
    """A query is multiplied by 1 + beta * ln(1 + position // period)."""

    beta: float
    period: int


class HeadShape(NamedTuple):
    heads: int
    kv_heads: int
    size: int

    @property
    def group(self) -> int:
        """The number of query heads that share one KV head."""
        return self.heads // self.kv_heads


@dataclass(frozen=True, kw_only=True)
class Attention:
    """Grouped-query attention over one layer of the KV cache."""

    layer: int
    """The index of its KV, which need not be consecutive. Layers whose KV no later step reads may write to the same."""
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    causal: bool = True
    """Whether a token sees only itself and earlier tokens. Otherwise it sees its whole sequence."""
    bidirectional_images: bool = False
    """Whether an image's tokens also see the later tokens of that image. A window limits only how far back they see."""
    rotary: Rotary | None = None
    window: int | None = None
    """With a sliding window, a token sees only this many tokens, itself included. It is for causal attention."""
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    """These two norms run over each head by itself, before the rotary embeddings."""
    cap: float | None = None
    """A score s becomes cap * tanh(s / cap)."""
    value_norm_eps: float | None = None
    """If this is set, each head's value gets an RMS norm without gains."""
    kv_source: KvSource = KvSource.PROJECTED
    gated: bool = False
    """Whether each head's query is followed by a gate of the same size. The head's result is times sigmoid(gate)."""
    sinks: Weight | None = None
    """One logit for each head, which joins the softmax without being scaled, and has no value."""
    query_scaling: QueryScaling | None = None
    position_bias: PositionBias | None = None
    """This is added to the scores after `scale`."""

    @property
    def head_shape(self) -> HeadShape:
        return HeadShape(self.heads, self.kv_heads, self.head_size)

    @property
    def radius(self) -> int | None:
        """How far a token sees in either direction, if the layer has a `LocalMask`."""
        return self.position_bias.radius if isinstance(self.position_bias, LocalMask) else None

    @property
    def max_visible(self) -> int | None:
        """The most tokens that one token sees, or None for any number."""
        return self.window if self.radius is None else 2 * self.radius + 1

    @property
    def writes_kv(self) -> bool:
        return self.kv_source is not KvSource.EARLIER_LAYER

    @property
    def query_stride(self) -> int:
        """The distance between neighbouring heads' queries in a row of the input."""
        return self.head_size * (2 if self.gated else 1)

    @property
    def first_key(self) -> int:
        """The column of the input at which the keys begin."""
        return self.heads * self.query_stride

    @property
    def first_value(self) -> int:
        return self.first_key + (self.kv_heads * self.head_size if self.kv_source is KvSource.PROJECTED else 0)

    def __post_init__(self) -> None:
        for norm in (self.query_norm, self.key_norm):
            if norm and norm.gain.shape != (self.head_size,):
                raise ValueError(f"{norm.gain.name} must be one head wide. No back end has a norm across heads.")
        if self.kv_source is KvSource.KEYS_AS_VALUES and self.value_norm_eps is None:
            raise ValueError("Values that are taken from the keys must be normed. The CPU copies them in that norm.")
        if self.position_bias and self.cap:
            raise ValueError("Scores can have a position bias or a cap. The CPU's kernel does not apply both.")


def name_of(*weights: Weight) -> str:
    """Returns one name for the weights of a layer, such as model.layers.0.mlp.gate_proj+up_proj."""
    first, *others = (weight.name.removesuffix(".weight") for weight in weights)
    return "+".join([first, *(name.rpartition(".")[2] for name in others)])
