"""Qwen2, and Qwen3 and Qwen3-VL with their mixtures of experts."""

from forebay.models.weights.gguf.architectures.base import DECODER, Architecture, Tensors, experts

EXPERT_FIELDS = {
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
EXPERTS: Tensors = {"mlp.gate": "ffn_gate_inp", **experts("mlp.experts")}

ARCHITECTURES = [
    Architecture(name="qwen2", model_type="qwen2", tensors=DECODER),
    Architecture(name="qwen3", model_type="qwen3", tensors=DECODER),
    Architecture(
        name="qwen3moe",
        model_type="qwen3_moe",
        tensors=DECODER | EXPERTS,
        fields=EXPERT_FIELDS,
        settings=lambda contents, config: {"norm_topk_prob": True},  # No key records it, and llama.cpp always does it.
    ),
    Architecture(name="qwen3vl", model_type="qwen3_vl", tensors=DECODER),
    Architecture(name="qwen3vlmoe", model_type="qwen3_vl_moe", tensors=DECODER | EXPERTS, fields=EXPERT_FIELDS),
]
