"""The kernels' interface. They exist twice: in Triton for a GPU, and in `plain.py` for CPU tensors."""

from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple, Protocol

from torch import Tensor

from forebay.backends.torch.batch import TorchBatch
from forebay.backends.torch.packed import Matrix, PackedMatrix
from forebay.backends.torch.routes import RouterWeights, Routes
from forebay.models.experts import ClampedGlu
from forebay.models.layers import Activation, Attention, Weight
from forebay.models.recurrent import Convolution, Scan


class IntSetting(IntEnum):
    """The columns of the integer settings of a row of logits."""

    TOKEN_ROW = 0
    POSITION = 1
    TABLE_ORIGIN = 2
    TOKEN = 3
    """The token to score. If this is negative, a token is sampled."""
    TOP = 4
    """The number of alternatives to score. If this is negative, nothing is scored."""
    SEED = 5
    PROMPT_LENGTH = 6
    FINAL = 7


class FloatSetting(IntEnum):
    """The columns of a row's other settings.

    A token's gap is its logit less the largest logit, times SCALE. That is log2 of the token's weight.
    """

    SCALE = 0
    """A scale of 0 means greedy sampling."""
    MIN_GAP = 1
    TOP_K = 2
    """A value of 0 keeps all tokens."""
    TOP_P = 3
    TYPICAL_P = 4
    REPETITION = 5
    FREQUENCY = 6
    PRESENCE = 7


MIN_GAP = -123.0
"""A token with a lower gap is never sampled."""


class NormWeights(NamedTuple):
    gain: Tensor
    bias: Tensor | None
    eps: float


class AttentionOperands(NamedTuple):
    """An attention layer with its tensors for one step."""

    layer: Attention
    group: int
    """The query heads of one token in a tile. It divides the number that share a KV head."""
    cos_sin: Tensor | None = None
    query_norm: NormWeights | None = None
    key_norm: NormWeights | None = None
    query_factors: Tensor | None = None
    """A factor on each token's queries."""
    sinks: Tensor | None = None
    biases: Tensor | None = None
    """[heads, 2 * reach + 1]. A bias on scores by the key's offset from its query. Further keys get that of an end."""
    slopes: Tensor | None = None
    """A score gains its head's slope times that offset."""


class RowSettings(NamedTuple):
    """The settings of some rows of logits."""

    ints: Tensor
    floats: Tensor


class LoraOperands(NamedTuple):
    """The adapters of one layer, whose weights are the `weights` adaptable ones from index `first` on."""

    pool: Tensor
    runs: Tensor
    """Each run is its first row, its number of rows and its blob's offset in the pool. One with no rows is padding."""
    columns: Tensor
    """For every adaptable weight, the first of its outputs in its layer's product, and their number."""
    first: int
    weights: int
    max_rank: int


class StateOperands(NamedTuple):
    """One layer's recurrent states. `StateBatch` and `StateLayout` describe the fields that have their names."""

    pool: Tensor
    """The pages, as float32."""
    chunks: Tensor
    segments: Tensor
    pages: Tensor
    places: Tensor


class Kernels(Protocol):
    """Each kernel writes its result to its first argument, and sums in float32 or wider.

    A layer's `kv` is [pages, 2, kv_heads, PAGE, head_size].
    """

    def linear(self, out: Tensor, x: Tensor, weight: Matrix, bias: Tensor | None, invariant: bool) -> None:
        """If `invariant`, a row's bits do not depend on the other rows or their number. `out` may be some columns."""

    def look_up(self, out: Tensor, table: PackedMatrix, ids: Tensor) -> None: ...

    def route(self, routes: Routes, logits: Tensor, live: Tensor, router: RouterWeights) -> None:
        """Choose every row's experts, and list the pairs of the `live` rows. The counts must start at zero."""

    def grouped_linear(
        self, out: Tensor, x: Tensor, weight: Matrix, bias: Tensor | None, invariant: bool, routes: Routes
    ) -> None:
        """Multiply each listed pair by its expert. `out` has a row for each pair, and x one for each pair or token."""

    def add_up(
        self, out: Tensor, parts: Tensor, weights: Tensor | None, shared: Tensor | None, gates: Tensor | None
    ) -> None:
        """Sum [rows, count, width] `parts` times their `weights` in order, then add `shared` times sigmoid(`gates`)."""

    def adapt(self, out: Tensor, x: Tensor, layer: LoraOperands) -> None:
        """Add to the product of x. A row's bits do not depend on the others, and a row in no run is left alone."""

    def norm(self, out: Tensor, total: Tensor | None, x: Tensor, added: Tensor | None, layer: NormWeights) -> None:
        """Normalize x + added, and write that sum to `total`."""

    def activate(self, out: Tensor, x: Tensor, activation: Activation | ClampedGlu, scale: float = 1.0) -> None:
        """If x is twice as wide as `out`, its second half multiplies the result. So does `scale`, before rounding."""

    def write_kv(self, queries: Tensor, kv: Tensor, qkv: Tensor, slots: Tensor, operands: AttentionOperands) -> None:
        """Normalize, rotate and scale the queries as the layer asks, and likewise store any keys and values.

        A layer with no `heads` has only keys and values.
        """

    def attend(
        self,
        out: Tensor,
        queries: Tensor,
        kv: Tensor,
        batch: TorchBatch,
        tables: Tensor,
        origins: Tensor,
        operands: AttentionOperands,
    ) -> None:
        """No table entry before a tile's window is read. No gate is applied, and rows of padding are left alone."""

    def convolve(
        self, out: Tensor, x: Tensor, layer: Convolution, vectors: Mapping[Weight, Tensor], states: StateOperands
    ) -> None:
        """Rows of padding are left as they are, here and in `scan`."""

    def scan(
        self,
        out: Tensor,
        mixed: Tensor,
        projected: Tensor,
        layer: Scan,
        vectors: Mapping[Weight, Tensor],
        states: StateOperands,
    ) -> None:
        """Run the recurrence. `out` is float32, since its values have yet to be normed."""

    def gated_norm(self, out: Tensor, x: Tensor, projected: Tensor, layer: Scan, gain: Tensor) -> None:
        """Normalize and gate the result of a scan."""

    def penalize(self, logits: Tensor, counts: Tensor, rows: RowSettings, tables: Tensor, tokens: Tensor) -> None:
        """Penalize the `tokens` in each row's slots, except negative ones. `counts` is zero before and after."""

    def restrict(self, logits: Tensor, masks: Tensor) -> None:
        """A mask is a row's index, then words with a bit for each token. Finite logits without a bit become MASKED."""

    def sample(self, tokens: Tensor, logits: Tensor, adjusted: Tensor, rows: RowSettings) -> None:
        """Sample from `adjusted`, or give -1 if it is not finite. A FINAL row's `logits` become those sampled from."""

    def score(self, records: Tensor, logits: Tensor, tokens: Tensor, rows: RowSettings) -> None:
        """Records are [rows, 1 + alternatives, 2] as in `scores.py`, with a rank of 0 if the logits are not finite."""
