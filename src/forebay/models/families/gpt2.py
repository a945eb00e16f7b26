"""GPT-2, and the builders for the families that share its layer norms, its biases and its MLP without a gate.

GPT-2 itself has learnt positions, and stores its matrices as [inputs, outputs].
"""

from collections.abc import Callable
from typing import Any

import msgspec

from forebay.models.config import Count, activation, unsupported
from forebay.models.families import Family
from forebay.models.layers import Activation, Attention, Linear, Weight, layer_norm
from forebay.models.model import Block, InputEmbedding, LanguageHead, Mlp, Model, Residual, SelfAttention, Shape

_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}


class CommonConfig(msgspec.Struct):
    """The fields that GPT-2 and GPT-BigCode share."""

    vocab_size: Count = 50_257
    n_positions: Count = 1024
    n_embd: Count = 768
    n_layer: Count = 12
    n_head: Count = 12
    n_inner: Count | None = None
    activation_function: str = "gelu_new"
    layer_norm_epsilon: float = 1e-5
    scale_attn_weights: bool = True
    tie_word_embeddings: bool = True


class GPT2Config(CommonConfig):
    scale_attn_by_inverse_layer_idx: bool = False


def head_size(hidden: int, heads: int, field: str = "n_head") -> int:
    """`field` is the config's name for the number of heads."""
    if hidden % heads:
        raise unsupported(field, heads, f"It must divide the hidden size, {hidden}.")
    return hidden // heads


def table(name: str, rows: int, hidden: int) -> Linear:
    return Linear((Weight(f"{name}.weight", (rows, hidden), sensitive=True),))


def linear(
    name: str,
    inputs: int,
    outputs: int,
    act: Activation = Activation.NONE,
    *,
    bias: bool = True,
    transposed: bool = False,
) -> Linear:
    weight = Weight(f"{name}.weight", (outputs, inputs), transposed=transposed)
    return Linear((weight,), (Weight(f"{name}.bias", (outputs,)),) if bias else (), act)


def fused_qkv(name: str, hidden: int, attention: Attention, bias: bool = True) -> Linear:
    """Returns the projections in a matrix whose rows go by KV head: its group's queries, its key and its value."""
    size = attention.head_size
    group = attention.head_shape.group
    shares = group * size, size, size
    weights = []
    biases = []
    for part, share in enumerate(shares):
        rows = attention.kv_heads * share
        cut: dict[str, Any] = {
            "runs": attention.kv_heads,
            "before": sum(shares[:part]),
            "after": sum(shares[part + 1 :]),
        }
        weights.append(Weight(f"{name}.weight", (rows, hidden), sensitive=part > 0 and group > 1, **cut))
        biases.append(Weight(f"{name}.bias", (rows,), **cut))
    return Linear(tuple(weights), tuple(biases) if bias else ())


def decoder(config: CommonConfig, self_attention: Callable[[int], SelfAttention], transposed: bool) -> Model:
    """Returns a model in GPT-2's layout, whose attention `self_attention` builds, given each layer's index."""
    hidden = config.n_embd
    inner = config.n_inner or 4 * hidden
    eps = config.layer_norm_epsilon
    act = activation("activation_function", config.activation_function)

    def block(layer: int) -> Block:
        name = f"transformer.h.{layer}"
        mlp = Mlp(
            first=linear(f"{name}.mlp.c_fc", hidden, inner, act, transposed=transposed),
            last=linear(f"{name}.mlp.c_proj", inner, hidden, transposed=transposed),
        )
        return (
            Residual(layer_norm(f"{name}.ln_1", hidden, eps), self_attention(layer)),
            Residual(layer_norm(f"{name}.ln_2", hidden, eps), mlp),
        )

    tokens = table("transformer.wte", config.vocab_size, hidden)
    output = tokens if config.tie_word_embeddings else table("lm_head", config.vocab_size, hidden)
    return Model(
        shape=Shape(vocab=config.vocab_size, hidden=hidden, context=config.n_positions),
        embedding=InputEmbedding(tokens, positions=(table("transformer.wpe", config.n_positions, hidden),)),
        blocks=tuple(block(layer) for layer in range(config.n_layer)),
        head=LanguageHead(layer_norm("transformer.ln_f", hidden, eps), output),
    )


def build_gpt2(config: GPT2Config) -> Model:
    hidden = config.n_embd
    heads = config.n_head
    size = head_size(hidden, heads)

    def self_attention(layer: int) -> SelfAttention:
        name = f"transformer.h.{layer}.attn"
        scale = size**-0.5 if config.scale_attn_weights else 1.0
        if config.scale_attn_by_inverse_layer_idx:
            scale /= layer + 1
        return SelfAttention(
            first=linear(f"{name}.c_attn", hidden, 3 * hidden, transposed=True),
            attention=Attention(layer=layer, heads=heads, kv_heads=heads, head_size=size, scale=scale),
            last=linear(f"{name}.c_proj", hidden, hidden, transposed=True),
        )

    return decoder(config, self_attention, transposed=True)


def resolve_aliases(config: dict[str, Any]) -> dict[str, Any]:
    return config | {name: config[alias] for alias, name in _ALIASES.items() if alias in config}


FAMILIES = [Family("gpt2", "GPT2LMHeadModel", GPT2Config, build_gpt2, prepare_config=resolve_aliases)]
