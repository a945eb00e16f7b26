"""BART: an encoder-decoder with learned positions, biases everywhere, and a layer norm after each sum."""

from dataclasses import replace

from forebay.models.config import Count, activation, unsupported
from forebay.models.families import Family
from forebay.models.families.encoder_decoders import EncoderDecoderConfig, TokenId, as_cross_attention, in_encoder
from forebay.models.layers import Attention, Linear, Norm, Weight, layer_norm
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
from forebay.models.weights.token_tables import LOGITS_BIAS, UNUSED_COPIES

FIRST_POSITION = 2
"""Position 0 has this row of a table of positions. The rows before it are left over from padding."""
NORM_EPS = 1e-5


class BartConfig(EncoderDecoderConfig):
    vocab_size: Count = 50_265
    max_position_embeddings: Count = 1024
    d_model: Count = 1024
    encoder_layers: Count = 12
    encoder_ffn_dim: Count = 4096
    encoder_attention_heads: Count = 16
    decoder_layers: Count = 12
    decoder_ffn_dim: Count = 4096
    decoder_attention_heads: Count = 16
    activation_function: str = "gelu"
    scale_embedding: bool = False
    decoder_start_token_id: TokenId | None = 2
    bos_token_id: TokenId | None = 0


def build_bart(config: BartConfig) -> Model:
    hidden = config.d_model
    vocab = config.vocab_size
    context = config.max_position_embeddings
    act = activation("activation_function", config.activation_function)
    for field in "encoder_attention_heads", "decoder_attention_heads":
        if hidden % getattr(config, field):
            raise unsupported(field, getattr(config, field), f"It must divide d_model, {hidden}.")

    def norm(name: str) -> Norm:
        return layer_norm(name, hidden, NORM_EPS)

    def linear(*names: str, inputs: int = hidden, outputs: int = hidden) -> Linear:
        weights = tuple(Weight(f"{name}.weight", (outputs, inputs)) for name in names)
        return Linear(weights, tuple(Weight(f"{name}.bias", (outputs,)) for name in names))

    def project(name: str, *parts: str) -> Linear:
        return linear(*(f"{name}.{part}_proj" for part in parts))

    def embedding(stack: str, table: str) -> InputEmbedding:
        tokens = config.table(table, vocab, hidden, hidden**0.5 if config.scale_embedding else 1.0)
        name = f"model.{stack}.embed_positions.weight"
        positions = Linear((Weight(name, (context, hidden), sensitive=True, before=FIRST_POSITION),))
        return InputEmbedding(tokens, (positions,), norm(f"model.{stack}.layernorm_embedding"))

    def attention(layer: int, heads: int) -> Attention:
        size = hidden // heads
        return Attention(layer=layer, heads=heads, kv_heads=heads, head_size=size, scale=size**-0.5)

    def attending(name: str, kind: type[SelfAttention], layer: Attention) -> Residual:
        first = project(name, "q", "k", "v") if layer.writes_kv else project(name, "q")
        return Residual(None, kind(first, layer, project(name, "out")), sum_norm=norm(f"{name}_layer_norm"))

    def feed_forward(name: str, inner: int) -> Residual:
        first = replace(linear(f"{name}.fc1", outputs=inner), activation=act)
        return Residual(
            None, Mlp(first, linear(f"{name}.fc2", inputs=inner)), sum_norm=norm(f"{name}.final_layer_norm")
        )

    def encoder_layer(layer: int) -> tuple[KvProjection, Block]:
        name = f"model.encoder.layers.{layer}"
        attends = in_encoder(attention(layer, config.encoder_attention_heads), config.decoder_layers)
        return KvProjection(None, project(f"{name}.self_attn", "k", "v"), attends), (
            attending(f"{name}.self_attn", SelfAttention, attends),
            feed_forward(name, config.encoder_ffn_dim),
        )

    def decoder_layer(layer: int) -> tuple[KvProjection, Block]:
        name = f"model.decoder.layers.{layer}"
        attends = attention(layer, config.decoder_attention_heads)
        crosses = as_cross_attention(attends, config.decoder_layers)
        return KvProjection(None, project(f"{name}.encoder_attn", "k", "v"), crosses), (
            attending(f"{name}.self_attn", SelfAttention, attends),
            attending(f"{name}.encoder_attn", CrossAttention, crosses),
            feed_forward(name, config.decoder_ffn_dim),
        )

    projections, encoder_blocks = zip(*map(encoder_layer, range(config.encoder_layers)), strict=True)
    outputs, decoder_blocks = zip(*map(decoder_layer, range(config.decoder_layers)), strict=True)
    head = config.table(config.head_tensor, vocab, hidden)
    if config.token_tables.has_logits_bias:
        head = replace(head, biases=(Weight(LOGITS_BIAS, (vocab, 1), transposed=True),))
    return Model(
        shape=Shape(vocab=vocab, hidden=hidden, context=context, decoder_start=config.start_token(vocab)),
        embedding=embedding("decoder", config.token_tables.decoder),
        blocks=decoder_blocks,
        head=LanguageHead(None, head),
        encoder=Encoder(
            embedding=embedding("encoder", config.token_tables.encoder),
            projections=projections,
            blocks=encoder_blocks,
            norm=None,
            outputs=outputs,
        ),
    )


_IGNORED_TENSORS = UNUSED_COPIES, r"^(en|de)coder\.version$"
"""Checkpoints that were converted from fairseq keep its version numbers."""

FAMILIES = [Family("bart", "BartForConditionalGeneration", BartConfig, build_bart, _IGNORED_TENSORS)]
