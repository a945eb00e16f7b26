"""The operations that models are written over. Each back end implements them once, for every family."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

from forebay.models.experts import Experts
from forebay.models.layers import Attention, Clamp, Linear, Norm, Standardization, Weight
from forebay.models.recurrent import Convolution, Scan

T = TypeVar("T")


class Ops(Protocol[T]):
    """The operations of one back end. A T is a [tokens, width] value that only that back end can read.

    An operation that is given a `residual` adds it to its result. A back end may reuse a value's memory as soon as the
    model drops its last reference to that value.
    """

    def embed_tokens(self, table: Linear, prompt_embeds_scale: float = 1.0, /) -> T:
        """Looks up the step's tokens. Embeddings that a request brings take `prompt_embeds_scale`, not the table's."""
        ...

    def embed_positions(self, table: Linear, residual: T) -> T:
        """Looks up the step's positions. A position past the table's end gets its last row."""
        ...

    def embed_segments(self, table: Linear, residual: T) -> T:
        """Looks up the step's token types. A table with one row has it for both."""
        ...

    def embed_again(self, table: Linear, stand_in: int, residual: T) -> T:
        """Looks up the step's tokens in a second table. An embedding that a request brings counts as `stand_in`."""
        ...

    def add_deepstack(self, x: T, level: int, levels: int) -> T:
        """Adds one level of the step's DeepStack features to the rows of images. It may change x in place."""
        ...

    def multiply(self, x: T, factors: T, first_column: int) -> T:
        """Multiplies each value of x by one of `factors`, whose columns from `first_column` on are used."""
        ...

    def scale(self, x: T, factor: Weight) -> T:
        """Multiplies x by a tensor that holds one number."""
        ...

    def clamp(self, parts: Sequence[tuple[T, Clamp]]) -> T:
        """Clamps each value with its own layer, and lays the results side by side."""
        ...

    def standardize(self, x: T, layer: Standardization) -> T: ...

    def norm(self, x: T, layer: Norm, residual: T | None = None) -> T: ...

    def linear(self, x: T, layer: Linear, residual: T | None = None, norm: Norm | None = None) -> T:
        """Applies any `norm` to x first. A back end may fuse the two, since nothing else reads the norm's result."""
        ...

    def experts(self, x: T, logits: T, layer: Experts, shared: T | None = None, residual: T | None = None) -> T:
        """Sends each token through the experts that its `logits` choose, and returns their weighted sum.

        Any `shared` is added too, times the sigmoid of the logit that follows the experts'.
        """
        ...

    def convolve(self, projected: T, layer: Convolution) -> T:
        """Continues each chunk from the state that it reads, and writes the states that it saves. So does `scan`."""
        ...

    def scan(self, convolved: T, projected: T, layer: Scan) -> T:
        """Runs the recurrence and its gated norm. `layer.columns` says what it takes from each input."""
        ...

    def attention(self, qkv: T, layer: Attention) -> T:
        """Stores any keys and values, then attends. A row of `qkv` holds the queries, and what `kv_source` adds."""
        ...

    def write_kv(self, kv: T, layer: Attention) -> None:
        """Stores rows of keys and then values, after the layer's norms and rotation. Its own input is only queries."""
        ...
