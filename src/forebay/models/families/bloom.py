"""BLOOM and BLOOMZ: ALiBi in place of position embeddings, and a layer norm on the token embeddings."""

from typing import Any

import msgspec

from forebay.models.config import Count, unsupported
from forebay.models.families import Family, gpt2
from forebay.models.layers import Activation, Alibi, Attention, Norm, layer_norm
from forebay.models.model import Block, InputEmbedding, LanguageHead, Mlp, Model, Residual, SelfAttention, Shape

_ALIASES = {"n_embed": "hidden_size", "num_attention_heads": "n_head", "num_hidden_layers": "n_layer"}


class BloomConfig(msgspec.Struct):
    vocab_size: Count = 250_880
    hidden_size: Count = 64
    n_layer: Count = 2
    n_head: Count = 8
    layer_norm_epsilon: float = 1e-5
    tie_word_embeddings: bool = True
    apply_residual_connection_post_layernorm: bool = False
    pretraining_tp: int = 1
    slow_but_exact: bool = False
    seq_length: Count = 2048
    """The length that the model was trained on. ALiBi has no last position, so `max_model_len` may exceed it."""
    max_model_len: int | None = None


def alibi_slopes(heads: int) -> tuple[float, ...]:
    """The slopes of n heads, where n is a power of two, fall geometrically to 2**-8.

    Any further heads take every other slope of 2n heads, which lie between those.
    """
    n = 1 << (heads.bit_length() - 1)
    steps = [*range(2, 2 * n + 1, 2), *range(1, 2 * (heads - n), 2)]
    return tuple(2 ** (-4 * step / n) for step in steps)


def build_bloom(config: BloomConfig) -> Model:
    if config.apply_residual_connection_post_layernorm:
        raise unsupported("apply_residual_connection_post_layernorm", True)
    if config.slow_but_exact and config.pretraining_tp > 1:
        raise unsupported("slow_but_exact", True, "transformers then leaves out some biases. Set it to false.")
    hidden = config.hidden_size
    heads = config.n_head
    size = gpt2.head_size(hidden, heads)
    alibi = Alibi(alibi_slopes(heads))

    def norm(name: str) -> Norm:
        return layer_norm(name, hidden, config.layer_norm_epsilon)

    def block(layer: int) -> Block:
        name = f"transformer.h.{layer}"
        attention = Attention(
            layer=layer, heads=heads, kv_heads=heads, head_size=size, scale=size**-0.5, position_bias=alibi
        )
        self_attention = SelfAttention(
            first=gpt2.fused_qkv(f"{name}.self_attention.query_key_value", hidden, attention),
            attention=attention,
            last=gpt2.linear(f"{name}.self_attention.dense", hidden, hidden),
        )
        mlp = Mlp(
            first=gpt2.linear(f"{name}.mlp.dense_h_to_4h", hidden, 4 * hidden, Activation.GELU_TANH),
            last=gpt2.linear(f"{name}.mlp.dense_4h_to_h", 4 * hidden, hidden),
        )
        return (
            Residual(norm(f"{name}.input_layernorm"), self_attention),
            Residual(norm(f"{name}.post_attention_layernorm"), mlp),
        )

    tokens = gpt2.table("transformer.word_embeddings", config.vocab_size, hidden)
    output = tokens if config.tie_word_embeddings else gpt2.table("lm_head", config.vocab_size, hidden)
    return Model(
        shape=Shape(vocab=config.vocab_size, hidden=hidden, context=max(config.seq_length, config.max_model_len or 0)),
        embedding=InputEmbedding(tokens, norm=norm("transformer.word_embeddings_layernorm")),
        blocks=tuple(block(layer) for layer in range(config.n_layer)),
        head=LanguageHead(norm("transformer.ln_f"), output),
    )


def _resolve_aliases(config: dict[str, Any]) -> dict[str, Any]:
    return config | {name: config[alias] for alias, name in _ALIASES.items() if config.get(alias) is not None}


FAMILIES = [Family("bloom", "BloomForCausalLM", BloomConfig, build_bloom, prepare_config=_resolve_aliases)]
