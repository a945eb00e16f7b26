"""Qwen3 MoE, which includes Qwen3-Coder: Qwen3 with a mixture of experts in place of some or all of its MLPs."""

from typing import ClassVar

from forebay.models.config import Count
from forebay.models.experts import Routing
from forebay.models.families import Family, llama, mixtures, qwen
from forebay.models.model import Block, Model, Sublayer


class Qwen3MoeConfig(llama.LlamaConfig, kw_only=True):
    num_key_value_heads: Count | None = 4
    max_position_embeddings: Count = 32_768
    use_sliding_window: bool = False
    sliding_window: Count | None = 4096
    num_experts: int = 128
    num_local_experts: int | None = None
    """transformers 5 saves `num_experts` under this name."""
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Count = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None

    may_transpose_experts: ClassVar[bool] = False
    """Whether checkpoints may store the fused experts as [experts, inputs, outputs]."""


def _feed_forward(config: Qwen3MoeConfig, layer: int) -> Sublayer:
    experts = config.num_experts if config.num_local_experts is None else config.num_local_experts
    if experts <= 0 or layer in (config.mlp_only_layers or ()) or (layer + 1) % config.decoder_sparse_step:
        return llama.mlp(config, layer)
    routing = Routing(experts=experts, top_k=config.num_experts_per_tok, normalize=config.norm_topk_prob)
    return mixtures.mixture(
        config, layer, routing, config.moe_intermediate_size, may_transpose=config.may_transpose_experts
    )


def build_qwen3_moe(config: Qwen3MoeConfig) -> Model:
    def block(layer: int) -> Block:
        attention = qwen.qwen3_attention(config, layer, config.sliding_window if config.use_sliding_window else None)
        return llama.pre_norm_block(config, layer, attention, _feed_forward(config, layer))

    return llama.decoder(config, block)


FAMILIES = [Family("qwen3_moe", "Qwen3MoeForCausalLM", Qwen3MoeConfig, build_qwen3_moe)]
