"""A model: embeddings, blocks of residual parts, and a head. It is a frozen tree of layers that runs over `Ops`.

The files in `families/` build that tree from a config.json.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Protocol

from forebay.models.layers import Attention, Linear, Norm, Weight
from forebay.models.ops import Ops, T
from forebay.models.pooling import PoolingHead
from forebay.models.recurrent import Convolution, Scan
from forebay.models.vision import Tower, VisionShape


@dataclass(frozen=True, kw_only=True)
class Shape:
    vocab: int
    hidden: int
    context: int
    """The most tokens in one sequence. In an encoder-decoder, each of the two stacks can take so many."""
    decoder_start: int | None = None
    """The token with which an encoder-decoder's decoder begins. Other models have None."""
    vision: VisionShape | None = None
    """The sizes of the vision tower, if the model is served with one."""


@dataclass(frozen=True)
class InputEmbedding:
    tokens: Linear
    positions: tuple[Linear, ...] = ()
    """Tables that are looked up by position, and added in this order."""
    norm: Norm | None = None
    prompt_embeds_scale: float = 1.0
    """The factor for embeddings that a request brings in place of tokens."""
    segments: Linear | None = None
    """A table that is looked up by token type: 1 in the second text of a pair, and otherwise 0."""

    def __call__(self, ops: Ops[T]) -> T:
        h = ops.embed_tokens(self.tokens, self.prompt_embeds_scale)
        if self.segments:
            h = ops.embed_segments(self.segments, residual=h)
        for table in self.positions:
            h = ops.embed_positions(table, residual=h)
        return ops.norm(h, self.norm) if self.norm else h  # [tokens, hidden]


@dataclass(frozen=True, kw_only=True)
class PerLayerEmbedding:
    """A further embedding of each token for every layer: a row of a table, plus a projection of its input embedding."""

    table: Linear
    stand_in: int
    """The token whose row is taken where a request brings an embedding in place of a token."""
    projection: Linear
    norm: Norm

    def __call__(self, ops: Ops[T], h: T) -> T:
        projected = ops.norm(ops.linear(h, self.projection), self.norm)
        return ops.embed_again(self.table, self.stand_in, projected)  # [tokens, layers * width]


class Sublayer(Protocol):
    """The layers inside a `Residual`, as a frozen dataclass. They run in two halves, which `Model.hidden` may part."""

    @property
    def mixes_tokens(self) -> bool:
        """Whether later tokens depend on what it computes, so that it must run for every token of a prompt."""
        ...

    def begin(self, ops: Ops[T], x: T, norm: Norm | None = None) -> tuple[T, ...]:
        """Runs any `norm`, and the body up to and including whatever mixes tokens."""
        ...

    def finish(self, ops: Ops[T], begun: tuple[T, ...], residual: T | None) -> T:
        """Runs the rest, in which no row depends on another, and adds any `residual`."""
        ...


@dataclass(frozen=True)
class SelfAttention:
    """`first` projects to queries, keys and values, and `last` back to the hidden size."""

    first: Linear
    attention: Attention
    last: Linear

    @property
    def mixes_tokens(self) -> bool:
        return self.attention.writes_kv

    def begin(self, ops: Ops[T], x: T, norm: Norm | None = None) -> tuple[T, ...]:
        return (ops.attention(ops.linear(x, self.first, norm=norm), self.attention),)  # [tokens, heads * head_size]

    def finish(self, ops: Ops[T], begun: tuple[T, ...], residual: T | None) -> T:
        return ops.linear(begun[0], self.last, residual)


@dataclass(frozen=True)
class CrossAttention(SelfAttention):
    """Attention over an encoder's input. `first` projects only to queries, since the encoder has written the KV."""

    @property
    def mixes_tokens(self) -> bool:
        """The last layer's could wait for the head, but a second plan of attention would cost more than that saves."""
        return True


@dataclass(frozen=True)
class Recurrent:
    """A body that mixes tokens through a state of fixed size. `models/recurrent.py` has the mathematics."""

    first: Linear
    convolution: Convolution
    scan: Scan | None
    last: Linear

    mixes_tokens = True

    def begin(self, ops: Ops[T], x: T, norm: Norm | None = None) -> tuple[T, ...]:
        projected = ops.linear(x, self.first, norm=norm)
        convolved = ops.convolve(projected, self.convolution)
        return (ops.scan(convolved, projected, self.scan) if self.scan else convolved,)

    def finish(self, ops: Ops[T], begun: tuple[T, ...], residual: T | None) -> T:
        return ops.linear(begun[0], self.last, residual)


@dataclass(frozen=True)
class Mlp:
    """The feed-forward body. `first` projects up and applies the activation, and `last` projects down."""

    first: Linear
    last: Linear

    mixes_tokens = False

    def begin(self, ops: Ops[T], x: T, norm: Norm | None = None) -> tuple[T, ...]:
        return (ops.linear(x, self.first, norm=norm),)

    def finish(self, ops: Ops[T], begun: tuple[T, ...], residual: T | None) -> T:
        return ops.linear(begun[0], self.last, residual)


@dataclass(frozen=True)
class Residual:
    """One part of a block: sum_norm(h + after_norm(body(norm(h)))), where any of the norms may be absent."""

    norm: Norm | None
    body: Sublayer
    after_norm: Norm | None = None
    sum_norm: Norm | None = None
    embedding_column: int | None = None
    """If this is set, the per-layer embeddings from this column on multiply the result of the body's first half."""
    scale: Weight | None = None
    """A number that multiplies the whole result."""

    def __call__(self, ops: Ops[T], h: T, *per_layer: T) -> T:
        begun = self.begin(ops, h)
        if self.embedding_column is not None:
            begun = (ops.multiply(begun[0], per_layer[0], self.embedding_column),)
        return self.finish(ops, begun, h)

    def begin(self, ops: Ops[T], h: T) -> tuple[T, ...]:
        return self.body.begin(ops, h, self.norm)

    def finish(self, ops: Ops[T], begun: tuple[T, ...], h: T) -> T:
        """The operation before the sum also does the adding."""
        if self.after_norm:
            h = ops.norm(self.body.finish(ops, begun, None), self.after_norm, residual=h)
        else:
            h = self.body.finish(ops, begun, h)
        if self.sum_norm:
            h = ops.norm(h, self.sum_norm)
        return ops.scale(h, self.scale) if self.scale else h  # [tokens, hidden]


Block = tuple[Residual, ...]


@dataclass(frozen=True)
class KvProjection:
    """Writes the KV that `attention` reads. `linear` projects to the keys and then the values."""

    norm: Norm | None
    linear: Linear
    attention: Attention

    def __call__(self, ops: Ops[T], h: T) -> None:
        ops.write_kv(ops.linear(h, self.linear, norm=self.norm), self.attention)


@dataclass(frozen=True, kw_only=True)
class Encoder:
    """A stack whose attention sees the whole input, and which ends by writing the KV of a decoder's cross-attention.

    It runs as a series of passes. Within a pass no token depends on another, so a pass can be cut anywhere, and only
    the hidden state and the KV go from one pass to the next. The first pass embeds the tokens. Each of the following
    runs one block, whose attention reads the KV that the pass before wrote. The last writes cross-attention's KV.
    """

    embedding: InputEmbedding
    projections: tuple[KvProjection, ...]
    """The keys and values of each block. Neighbouring blocks must differ in `Attention.layer`."""
    blocks: tuple[Block, ...]
    norm: Norm | None
    outputs: tuple[KvProjection, ...]
    """The keys and values of each of the decoder's layers."""

    @property
    def passes(self) -> int:
        return len(self.blocks) + 2

    def first_pass(self, ops: Ops[T]) -> T:
        h = self.embedding(ops)
        self.projections[0](ops, h)
        return h

    def later_pass(self, ops: Ops[T], index: int, h: T) -> T:
        """Takes the hidden state that the pass before returned. Nothing reads the result of the last."""
        if index > len(self.blocks):
            h = ops.norm(h, self.norm) if self.norm else h
            for projection in self.outputs:
                projection(ops, h)
            return h
        for residual in self.blocks[index - 1]:
            h = residual(ops, h)
        if index < len(self.blocks):
            self.projections[index](ops, h)
        return h


@dataclass(frozen=True)
class LanguageHead:
    norm: Norm | None
    output: Linear

    def __call__(self, ops: Ops[T], h: T) -> T:
        return ops.linear(h, self.output, norm=self.norm)  # [rows, vocab]


@dataclass(frozen=True, kw_only=True)
class Model:
    shape: Shape
    embedding: InputEmbedding
    per_layer_embedding: PerLayerEmbedding | None = None
    blocks: tuple[Block, ...]
    head: LanguageHead | PoolingHead
    encoder: Encoder | None = None
    """The encoder of an encoder-decoder. The other fields then describe the decoder."""
    tower: Tower | None = None
    """The vision tower, whose outputs the decoder takes as embeddings in place of an image's tokens."""
    ignored_tensors: tuple[str, ...] = ()
    """The family's patterns for the names of stored tensors that the model does not need."""

    def with_tower(self, tower: Tower) -> "Model":
        return replace(self, tower=tower, shape=replace(self.shape, vision=tower.shape(self.shape.hidden)))

    @property
    def without_tower(self) -> "Model":
        return replace(self, tower=None)

    def hidden(self, ops: Ops[T], before_block: Callable[[T], None] | None = None) -> tuple[T, ...]:
        """Runs what every token of a step needs.

        With a language head that ends where tokens are last mixed, since no later token depends on what follows. With
        a pooling head it is the whole model.

        With a language head, `before_block` gets the hidden state at the start of each block. Only that state and any
        per-layer embeddings pass from one block to the next.
        """
        h = self.embedding(ops)
        residuals = self.residuals
        per_layer = (self.per_layer_embedding(ops, h),) if self.per_layer_embedding else ()
        if isinstance(self.head, PoolingHead):
            for residual in residuals:
                h = residual(ops, h, *per_layer)
            return (ops.norm(h, self.head.norm) if self.head.norm else h,)
        last = self._last_mixer()
        for index, residual in enumerate(residuals[: last + 1]):
            if before_block and index in accumulate(map(len, self.blocks), initial=0):
                before_block(h)
            if index < last:
                h = residual(ops, h, *per_layer)
        return *residuals[last].begin(ops, h), h, *per_layer

    def logits(self, ops: Ops[T], hidden: tuple[T, ...]) -> T:
        """Runs the rest, for the rows of `hidden` that are sampled or scored. A pooling head leaves nothing to run.

        The rest includes any last layers whose attention only reads the KV of earlier ones.
        """
        if isinstance(self.head, PoolingHead):
            return hidden[0]
        begun, *rest = self.residuals[self._last_mixer() :]
        stream = -2 if self.per_layer_embedding else -1
        h, *per_layer = hidden[stream:]
        h = begun.finish(ops, hidden[:stream], h)
        for residual in rest:
            h = residual(ops, h, *per_layer)
        return self.head(ops, h)

    def _last_mixer(self) -> int:
        return max(index for index, residual in enumerate(self.residuals) if residual.body.mixes_tokens)

    @property
    def residuals(self) -> list[Residual]:
        return [residual for block in self.blocks for residual in block]

    @cached_property
    def attentions(self) -> tuple[Attention, ...]:
        """The layers of attention over the sequence's own tokens."""
        return tuple(layer for layer in find_all(self.blocks, Attention) if layer not in self.cross_attentions)

    @cached_property
    def cross_attentions(self) -> tuple[Attention, ...]:
        return tuple(body.attention for body in find_all(self.blocks, CrossAttention))

    @property
    def causal(self) -> bool:
        """Whether no token depends on a later one, so that a sequence can be cut into chunks and its prefix cached."""
        return all(attention.causal for attention in self.attentions)

    @property
    def bidirectional_images(self) -> bool:
        """Whether an image's tokens depend on one another in both directions, so that they must be in one chunk."""
        return any(attention.bidirectional_images for attention in self.attentions)

    @property
    def head_tensors(self) -> list[Weight]:
        """The tensors of the layers that follow a pooling head's pooling, which stay on the host as float32."""
        return find_all(self.head.layers, Weight) if isinstance(self.head, PoolingHead) else []

    def min_step_tokens(self, sequences: int) -> int:
        """Returns the tokens that a step must be able to hold. A whole image leaves room for every stream's token."""
        if self.shape.vision and self.bidirectional_images:
            return self.shape.vision.max_tokens + sequences
        return 1 if self.causal else self.shape.context

    @property
    def adaptable_layers(self) -> list[Linear]:
        """The layers that a LoRA adapter may change. Experts, vision towers and embedding models take no adapters."""
        if isinstance(self.head, PoolingHead):
            return []
        projection = self.per_layer_embedding.projection if self.per_layer_embedding else None
        encoder = (self.encoder.projections, self.encoder.blocks, self.encoder.outputs) if self.encoder else None
        layers = find_all((projection, self.blocks, encoder), Linear)
        return [layer for layer in layers if not layer.weights[0].experts]

    @property
    def adaptable_weights(self) -> list[Weight]:
        return [weight for layer in self.adaptable_layers for weight in layer.weights]


def tensors(model: Model | Tower) -> list[Weight]:
    """Returns every checkpoint tensor that the model needs, once each."""
    return find_all(model, Weight)


def find_all(tree: object, kind: type[T]) -> list[T]:
    """Returns every distinct instance of `kind` in a model or a part of one, in the order of their first use."""

    def walk(item: object) -> Iterator[T]:
        if isinstance(item, kind):
            yield item
        elif isinstance(item, tuple):
            for part in item:
                yield from walk(part)
        elif is_dataclass(item):
            for field in fields(item):
                yield from walk(getattr(item, field.name))

    return list(dict.fromkeys(walk(tree)))
