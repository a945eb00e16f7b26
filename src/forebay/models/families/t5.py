"""T5, Flan-T5, mT5 and umT5: encoder-decoders whose only positions are a learned bias on self-attention's scores."""

from functools import partial
from typing import Annotated

import msgspec

from forebay.models.config import Count, activation, unsupported
from forebay.models.families import Family
from forebay.models.families.encoder_decoders import EncoderDecoderConfig, TokenId, as_cross_attention, in_encoder
from forebay.models.layers import Activation, Attention, Linear, Norm, RelativeBias, Weight
from forebay.models.model import (
    Block,
    CrossAttention,
    Encoder,
    InputEmbedding,
    KvProjection,
    LanguageHead,
    Mlp,
    Model,
    Residual,
    SelfAttention,
    Shape,
)
from forebay.models.weights.checkpoint import HEAD
from forebay.models.weights.token_tables import UNUSED_COPIES

MLP_HEADROOM = 64.0
"""T5's MLPs give values beyond float16's range, so they are divided by this until they join the residual stream.

A power of two changes no bits in a wider type.
"""


class T5Config(EncoderDecoderConfig):
    vocab_size: Count = 32_128
    d_model: Count = 512
    d_kv: Count = 64
    d_ff: Count = 2048
    num_layers: Count = 6
    num_decoder_layers: Count | None = None
    num_heads: Count = 8
    relative_attention_num_buckets: Annotated[int, msgspec.Meta(ge=4)] = 32
    relative_attention_max_distance: Annotated[int, msgspec.Meta(le=65_536)] = 128
    layer_norm_epsilon: float = 1e-6
    feed_forward_proj: str = "relu"
    dense_act_fn: str | None = None
    is_gated_act: bool | None = None
    """transformers derives these two from `feed_forward_proj`, but lets config.json override them."""
    scale_decoder_outputs: bool | None = None
    """transformers 4 does not save this, and scales the outputs of a tied model."""
    decoder_start_token_id: TokenId | None = 0
    n_positions: Count = 2048
    max_model_len: int | None = None
    """No table of positions limits T5, so --max-model-len may exceed the length that it was trained on."""

    @property
    def act(self) -> Activation:
        if self.dense_act_fn:
            return activation("dense_act_fn", self.dense_act_fn)
        name = "gelu_new" if self.feed_forward_proj == "gated-gelu" else self.feed_forward_proj.removeprefix("gated-")
        return activation("feed_forward_proj", name)

    @property
    def gated(self) -> bool:
        return self.feed_forward_proj.startswith("gated-") if self.is_gated_act is None else self.is_gated_act

    @property
    def output_scale(self) -> float:
        scales = self.tie_word_embeddings if self.scale_decoder_outputs is None else self.scale_decoder_outputs
        return self.d_model**-0.5 if scales else 1.0

    @property
    def head_tensor(self) -> str:
        """Until the weights are there, a T5 with unscaled outputs is taken to have its own head, as nearly all do."""
        return super().head_tensor if self.token_tables.were_read or self.output_scale != 1 else HEAD


class UMT5Config(T5Config):
    vocab_size: Count = 250_112
    d_ff: Count = 1024
    num_layers: Count = 8
    num_heads: Count = 6
    feed_forward_proj: str = "gated-gelu"


class MT5Config(UMT5Config):
    @property
    def output_scale(self) -> float:
        return 1.0


def build_t5(config: T5Config, bias_in_every_layer: bool = False) -> Model:
    hidden = config.d_model
    heads = config.num_heads
    inner = heads * config.d_kv
    decoder_layers = config.num_decoder_layers or config.num_layers
    buckets = config.relative_attention_num_buckets
    max_distance = config.relative_attention_max_distance
    if max_distance <= buckets // 2:
        raise unsupported("relative_attention_max_distance", max_distance, f"It must be above {buckets // 2}.")

    def norm(name: str) -> Norm:
        return Norm(Weight(f"{name}.weight", (hidden,)), config.layer_norm_epsilon)

    def project(name: str, parts: str) -> Linear:
        return Linear(tuple(Weight(f"{name}.{part}.weight", (inner, hidden)) for part in parts))

    def output(name: str) -> Linear:
        return Linear((Weight(f"{name}.o.weight", (hidden, inner)),))

    def attention(stack: str, layer: int) -> Attention:
        name = f"{stack}.block.{layer if bias_in_every_layer else 0}.layer.0.SelfAttention.relative_attention_bias"
        table = Weight(f"{name}.weight", (heads, buckets), transposed=True)
        bias = RelativeBias(table, max_distance, bidirectional=stack == "encoder")
        return Attention(layer=layer, heads=heads, kv_heads=heads, head_size=config.d_kv, scale=1.0, position_bias=bias)

    def feed_forward(name: str) -> Residual:
        parts = ("wi_0", "wi_1") if config.gated else ("wi",)
        weights = tuple(Weight(f"{name}.DenseReluDense.{part}.weight", (config.d_ff, hidden)) for part in parts)
        first = Linear(weights, activation=config.act, gated=config.gated, scale=1 / MLP_HEADROOM)
        last = Linear((Weight(f"{name}.DenseReluDense.wo.weight", (hidden, config.d_ff)),), scale=MLP_HEADROOM)
        return Residual(norm(f"{name}.layer_norm"), Mlp(first, last))

    def encoder_layer(layer: int) -> tuple[KvProjection, Block]:
        name = f"encoder.block.{layer}.layer"
        own = f"{name}.0.SelfAttention"
        before = norm(f"{name}.0.layer_norm")
        attends = in_encoder(attention("encoder", layer), decoder_layers)
        mixer = Residual(before, SelfAttention(project(own, "q"), attends, output(own)))
        return KvProjection(before, project(own, "kv"), attends), (mixer, feed_forward(f"{name}.1"))

    def decoder_layer(layer: int) -> tuple[KvProjection, Block]:
        name = f"decoder.block.{layer}.layer"
        own = f"{name}.0.SelfAttention"
        cross = f"{name}.1.EncDecAttention"
        attends = attention("decoder", layer)
        crosses = as_cross_attention(attends, decoder_layers)
        return KvProjection(None, project(cross, "kv"), crosses), (
            Residual(norm(f"{name}.0.layer_norm"), SelfAttention(project(own, "qkv"), attends, output(own))),
            Residual(norm(f"{name}.1.layer_norm"), CrossAttention(project(cross, "q"), crosses, output(cross))),
            feed_forward(f"{name}.2"),
        )

    projections, encoder_blocks = zip(*map(encoder_layer, range(config.num_layers)), strict=True)
    outputs, decoder_blocks = zip(*map(decoder_layer, range(decoder_layers)), strict=True)
    vocab = config.vocab_size
    context = config.max_model_len or config.n_positions
    head = config.table(config.head_tensor, vocab, hidden, config.output_scale)
    return Model(
        shape=Shape(vocab=vocab, hidden=hidden, context=context, decoder_start=config.start_token(vocab)),
        embedding=InputEmbedding(config.table(config.token_tables.decoder, vocab, hidden)),
        blocks=decoder_blocks,
        head=LanguageHead(norm("decoder.final_layer_norm"), head),
        encoder=Encoder(
            embedding=InputEmbedding(config.table(config.token_tables.encoder, vocab, hidden)),
            projections=projections,
            blocks=encoder_blocks,
            norm=norm("encoder.final_layer_norm"),
            outputs=outputs,
        ),
    )


_IGNORED_TENSORS = UNUSED_COPIES, r"EncDecAttention\.relative_attention_bias\."
"""The first checkpoints hold a bias for cross-attention, which was never used."""
_family = partial(
    Family,
    ignored_tensors=_IGNORED_TENSORS,
    other_architectures=("T5ForConditionalGeneration", "MT5ForConditionalGeneration", "T5WithLMHeadModel"),
)

FAMILIES = [
    _family("t5", "T5ForConditionalGeneration", T5Config, build_t5),
    _family("mt5", "MT5ForConditionalGeneration", MT5Config, build_t5),
    _family("umt5", "UMT5ForConditionalGeneration", UMT5Config, partial(build_t5, bias_in_every_layer=True)),
]
