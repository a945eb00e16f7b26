"""Qwen3.5, its mixture of experts, and Qwen3-Next: a gated delta net in most layers, and gated attention in the rest.

Their norms store each gain less one, except for the delta net's own. Qwen3.6 and 3.8 have Qwen3.5's model types.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar, Literal

from forebay.models.config import Count, unsupported
from forebay.models.experts import Routing
from forebay.models.families import Family, hybrids, llama, mixtures, qwen_tower
from forebay.models.layers import Linear, Weight
from forebay.models.model import Block, Model, Recurrent, SelfAttention, Sublayer
from forebay.models.recurrent import DeltaRule

IGNORED_TENSORS = (r"^mtp\.",)


class Qwen35Config(llama.LlamaConfig, kw_only=True):
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    max_position_embeddings: Count = 32_768
    partial_rotary_factor: float | None = 0.25
    layer_types: list[Literal["full_attention", "linear_attention"]] | None = None
    full_attention_interval: Count = 4
    linear_conv_kernel_dim: Count = 4
    linear_key_head_dim: Count = 128
    linear_value_head_dim: Count = 128
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32
    attn_output_gate: bool = True
    output_gate_type: str = "silu"

    allows_partial_rotary: ClassVar[bool] = True
    default_mrope_section: ClassVar[tuple[int, int, int] | None] = (11, 11, 10)


class Qwen35MoeConfig(Qwen35Config, kw_only=True):
    num_key_value_heads: Count | None = 2
    intermediate_size: Count = 5632
    moe_intermediate_size: Count = 512
    shared_expert_intermediate_size: Count = 512
    num_experts: Count = 256
    num_experts_per_tok: Count = 8


class Qwen3NextConfig(Qwen35MoeConfig, kw_only=True):
    num_experts: int = 512
    num_experts_per_tok: Count = 10
    norm_topk_prob: bool = True
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None

    default_mrope_section: ClassVar[tuple[int, int, int] | None] = None


Projection = Callable[[str, DeltaRule, int], tuple[Weight, ...]]
"""Gives the weights of a delta net's first product, from its module's name, its rule and the hidden size."""


def _separate_projection(module: str, rule: DeltaRule, hidden: int) -> tuple[Weight, ...]:
    return (
        Weight(f"{module}.in_proj_qkv.weight", (2 * rule.key_width + rule.width, hidden)),
        Weight(f"{module}.in_proj_z.weight", (rule.width, hidden)),
        Weight(f"{module}.in_proj_b.weight", (rule.heads, hidden), exact=True),
        Weight(f"{module}.in_proj_a.weight", (rule.heads, hidden), exact=True),
    )


def _interleaved_projection(module: str, rule: DeltaRule, hidden: int) -> tuple[Weight, ...]:
    """Qwen3-Next keeps together all the rows that belong to one key head. GGUF files have Qwen3.5's larger tensors."""

    def cut(name: str, counts: list[int], runs: int = 1) -> list[Weight]:
        return [
            Weight(
                f"{module}.{name}.weight",
                (count, hidden),
                runs=runs,
                before=sum(counts[:part]) // runs,
                after=sum(counts[part + 1 :]) // runs,
            )
            for part, count in enumerate(counts)
        ]

    qkv = [rule.key_width, rule.key_width, rule.width]
    interleaved = cut("in_proj_qkvz", [*qkv, rule.width], rule.key_heads)
    separate = cut("in_proj_qkv", qkv) + cut("in_proj_z", [rule.width])
    return (
        *(replace(weight, layouts=(other,)) for weight, other in zip(interleaved, separate, strict=True)),
        *(replace(weight, exact=True) for weight in cut("in_proj_ba", [rule.heads, rule.heads], rule.key_heads)),
    )


def _delta_net(config: Qwen35Config, layer: int, projection: Projection) -> Recurrent:
    name = f"model.layers.{layer}.linear_attn"
    heads = config.linear_num_value_heads
    rule = DeltaRule(
        layer=layer,
        heads=heads,
        key_heads=config.linear_num_key_heads,
        key_size=config.linear_key_head_dim,
        value_size=config.linear_value_head_dim,
        log_rates=Weight(f"{name}.A_log", (heads,)),
        step_bias=Weight(f"{name}.dt_bias", (heads,)),
        gain=Weight(f"{name}.norm.weight", (config.linear_value_head_dim,)),
        eps=config.rms_norm_eps,
    )
    channels = 2 * rule.key_width + rule.width
    return Recurrent(
        first=Linear(projection(name, rule, config.hidden_size)),
        convolution=hybrids.convolution(f"{name}.conv1d", layer, channels, config.linear_conv_kernel_dim),
        scan=rule,
        last=llama.linear(config, rule.width, {f"{name}.out_proj": config.hidden_size}),
    )


def _attention(config: Qwen35Config, layer: int) -> SelfAttention:
    name = f"model.layers.{layer}.self_attn"
    return llama.self_attention(
        config,
        layer,
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
        gated=True,
        query_norm=llama.norm(config, f"{name}.q_norm", config.head_size, base=1.0),
        key_norm=llama.norm(config, f"{name}.k_norm", config.head_size, base=1.0),
    )


def _mixture(config: Qwen35MoeConfig, layer: int, normalize: bool = True) -> Sublayer:
    routing = Routing(experts=config.num_experts, top_k=config.num_experts_per_tok, normalize=normalize)
    shared = mixtures.shared_expert(config, layer, "shared_expert", config.shared_expert_intermediate_size)
    inner = config.moe_intermediate_size
    return mixtures.mixture(config, layer, routing, inner, shared=shared, shared_gate="shared_expert_gate")


def _check(config: Qwen35Config) -> None:
    hybrids.require_silu(config.hidden_act)
    if not config.attn_output_gate:
        raise unsupported("attn_output_gate", False, "Choose a model whose attention has the gate.")
    if config.output_gate_type not in ("silu", "swish"):
        raise unsupported("output_gate_type", config.output_gate_type, "It has only silu.")
    if config.linear_num_value_heads % config.linear_num_key_heads:
        remedy = f"It must divide linear_num_value_heads, {config.linear_num_value_heads}."
        raise unsupported("linear_num_key_heads", config.linear_num_key_heads, remedy)


def _decoder(config: Qwen35Config, projection: Projection, feed_forward: Callable[[int], Sublayer]) -> Model:
    _check(config)
    layers = config.num_hidden_layers
    interval = config.full_attention_interval
    pattern = ["linear_attention" if (layer + 1) % interval else "full_attention" for layer in range(layers)]
    attending = hybrids.attention_layers(config.layer_types or pattern, layers)

    def block(layer: int) -> Block:
        mixer = _attention(config, layer) if layer in attending else _delta_net(config, layer, projection)
        return llama.pre_norm_block(config, layer, mixer, feed_forward(layer), norm_base=1.0)

    return llama.decoder(config, block, norm_base=1.0)


def build_qwen3_5(config: Qwen35Config) -> Model:
    return _decoder(config, _separate_projection, lambda layer: llama.mlp(config, layer))


def build_qwen3_5_moe(config: Qwen35MoeConfig) -> Model:
    return _decoder(config, _separate_projection, lambda layer: _mixture(config, layer))


def build_qwen3_next(config: Qwen3NextConfig) -> Model:
    def feed_forward(layer: int) -> Sublayer:
        dense = layer in (config.mlp_only_layers or ()) or (layer + 1) % config.decoder_sparse_step
        if dense or config.num_experts <= 0:
            return llama.mlp(config, layer)
        return _mixture(config, layer, config.norm_topk_prob)

    return _decoder(config, _interleaved_projection, feed_forward)


FAMILIES = [
    Family(
        "qwen3_5",
        "Qwen3_5ForConditionalGeneration",
        Qwen35Config,
        build_qwen3_5,
        IGNORED_TENSORS,
        with_tower=qwen_tower.with_tower,
    ),
    Family("qwen3_5_text", "Qwen3_5ForCausalLM", Qwen35Config, build_qwen3_5, IGNORED_TENSORS),
    Family(
        "qwen3_5_moe",
        "Qwen3_5MoeForConditionalGeneration",
        Qwen35MoeConfig,
        build_qwen3_5_moe,
        IGNORED_TENSORS,
        with_tower=qwen_tower.with_tower,
    ),
    Family("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", Qwen35MoeConfig, build_qwen3_5_moe, IGNORED_TENSORS),
    Family("qwen3_next", "Qwen3NextForCausalLM", Qwen3NextConfig, build_qwen3_next, IGNORED_TENSORS),
]
