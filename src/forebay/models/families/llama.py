"""Llama, and the builders from which the families that resemble it assemble their own blocks."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Literal

from forebay.models.config import Count, activation, check_layer_types, unsupported
from forebay.models.families import Family
from forebay.models.layers import Activation, Attention, KvSource, Linear, Norm, Rotary, Weight
from forebay.models.model import (
    Block,
    InputEmbedding,
    LanguageHead,
    Mlp,
    Model,
    Residual,
    SelfAttention,
    Shape,
    Sublayer,
)
from forebay.models.rotary import RotaryFields, read_rotary


class LlamaConfig(RotaryFields, kw_only=True, dict=True):
    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @cached_property
    def rotary_and_context(self) -> tuple[Rotary, int]:
        return read_rotary(self, self.head_size)


class WindowedConfig(LlamaConfig, kw_only=True):
    """The config of a family whose layers may have a sliding window."""

    sliding_window: Count | None = 4096
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def __post_init__(self) -> None:
        check_layer_types(self.layer_types, self.num_hidden_layers)

    def window(self, layer: int, slides_by_default: bool = True) -> int | None:
        """Returns the layer's window. `slides_by_default` is the family's rule for a config without `layer_types`."""
        slides = self.layer_types[layer] == "sliding_attention" if self.layer_types else slides_by_default
        return self.sliding_window if slides else None


def norm(config: LlamaConfig, name: str, width: int | None = None, base: float = 0.0) -> Norm:
    return Norm(Weight(f"{name}.weight", (width or config.hidden_size,)), config.rms_norm_eps, base=base)


def linear(config: LlamaConfig, inputs: int, outputs: dict[str, int], bias: bool = False, **fields: Any) -> Linear:
    """Returns one product over the modules that `outputs` names and sizes. `fields` are further fields of `Linear`."""
    sensitive = ["embed_tokens" if config.tie_word_embeddings else "lm_head"]
    if config.kv_heads < config.num_attention_heads:
        sensitive += ["k_proj", "v_proj"]  # They are 2% of SmolLM2, and make 40% of its divergence at four bits.
    weights = tuple(
        Weight(f"{name}.weight", (count, inputs), sensitive=name.rpartition(".")[2] in sensitive)
        for name, count in outputs.items()
    )
    biases = tuple(Weight(f"{name}.bias", (count,)) for name, count in outputs.items()) if bias else ()
    return Linear(weights, biases, **fields)


def self_attention(
    config: LlamaConfig,
    layer: int,
    /,
    *,
    qkv_bias: bool = False,
    out_bias: bool = False,
    out_scale: float = 1.0,
    kv_layer: int | None = None,
    **fields: Any,
) -> SelfAttention:
    """Returns a layer's attention. `fields` set or replace fields of `Attention`, such as `window` or `gated`.

    The projections follow from those fields. `kv_layer` is the earlier layer whose KV it reads, in place of its own.
    """
    name = f"model.layers.{layer}.self_attn"
    defaults: dict[str, Any] = {
        "layer": layer,
        "heads": config.num_attention_heads,
        "kv_heads": config.kv_heads,
        "head_size": config.head_size,
        "scale": config.head_size**-0.5,
        "rotary": config.rotary_and_context[0],
    }
    if kv_layer is not None:
        fields |= {"layer": kv_layer, "kv_source": KvSource.EARLIER_LAYER}
    attention = Attention(**defaults | fields)
    projections = {f"{name}.q_proj": attention.heads * attention.query_stride}
    if attention.writes_kv:
        projections[f"{name}.k_proj"] = attention.kv_heads * attention.head_size
    if attention.kv_source is KvSource.PROJECTED:
        projections[f"{name}.v_proj"] = attention.kv_heads * attention.head_size
    attended = attention.heads * attention.head_size
    return SelfAttention(
        first=linear(config, config.hidden_size, projections, qkv_bias),
        attention=attention,
        last=linear(config, attended, {f"{name}.o_proj": config.hidden_size}, out_bias, scale=out_scale),
    )


def mlp(
    config: LlamaConfig, layer: int, *, bias: bool = False, out_scale: float = 1.0, act: Activation | None = None
) -> Mlp:
    """Returns a layer's gated MLP. `act` replaces the activation that `hidden_act` names."""
    name = f"model.layers.{layer}.mlp"
    inner = config.intermediate_size
    gate_and_up = {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}
    if act is None:
        act = activation("hidden_act", config.hidden_act)
    return Mlp(
        first=linear(config, config.hidden_size, gate_and_up, bias, activation=act, gated=True),
        last=linear(config, inner, {f"{name}.down_proj": config.hidden_size}, bias, scale=out_scale),
    )


def pre_norm_block(
    config: LlamaConfig, layer: int, mixer: Sublayer, feed_forward: Sublayer, norm_base: float = 0.0
) -> Block:
    name = f"model.layers.{layer}"
    return (
        Residual(norm(config, f"{name}.input_layernorm", base=norm_base), mixer),
        Residual(norm(config, f"{name}.post_attention_layernorm", base=norm_base), feed_forward),
    )


def decoder(
    config: LlamaConfig,
    block: Callable[[int], Block],
    *,
    embedding_scale: float = 1.0,
    prompt_embeds_scale: float = 1.0,
    norm_base: float = 0.0,
    logits_scale: float = 1.0,
    logits_cap: float | None = None,
) -> Model:
    """Returns the language model whose layers `block` builds, given each one's index."""
    if config.num_attention_heads % config.kv_heads:
        remedy = f"It must divide num_attention_heads, {config.num_attention_heads}."
        raise unsupported("num_key_value_heads", config.kv_heads, remedy)
    vocab = config.vocab_size
    hidden = config.hidden_size
    output = "model.embed_tokens" if config.tie_word_embeddings else "lm_head"
    return Model(
        shape=Shape(vocab=vocab, hidden=hidden, context=config.rotary_and_context[1]),
        embedding=InputEmbedding(
            linear(config, hidden, {"model.embed_tokens": vocab}, scale=embedding_scale),
            prompt_embeds_scale=prompt_embeds_scale,
        ),
        blocks=tuple(block(layer) for layer in range(config.num_hidden_layers)),
        head=LanguageHead(
            norm(config, "model.norm", base=norm_base),
            linear(config, hidden, {output: vocab}, scale=logits_scale, cap=logits_cap),
        ),
    )


def build_llama(config: LlamaConfig) -> Model:
    def block(layer: int) -> Block:
        attention = self_attention(config, layer, qkv_bias=config.attention_bias, out_bias=config.attention_bias)
        return pre_norm_block(config, layer, attention, mlp(config, layer, bias=config.mlp_bias))

    return decoder(config, block)


FAMILIES = [Family("llama", "LlamaForCausalLM", LlamaConfig, build_llama)]
