"""Gemma 4. Its norms are stored as the checkpoint has them, unlike those of earlier Gemmas."""

from forebay.models.weights.gguf.architectures.base import DECODER, DIVISORS, Architecture, Contents, Json, experts
from forebay.runtime.errors import StartupError

MIN_STOPPING_DIVISOR = 1e20
"""The converter stops a dimension from rotating by dividing its frequency by 1e30."""


def _settings(contents: Contents, config: Json) -> Json:
    """The keys without _swa are those of the global layers, whereas a config's plain fields are the local layers'."""
    fields = contents.fields
    slides = contents.by_layer("attention.sliding_window_pattern")
    kv_heads = contents.by_layer("attention.head_count_kv")
    widths = contents.by_layer("feed_forward_length")
    first_global = slides.index(False)
    settings = {
        "layer_types": ["sliding_attention" if is_local else "full_attention" for is_local in slides],
        "head_dim": fields["attention.key_length_swa"],
        "global_head_dim": fields["attention.key_length"],
        "num_key_value_heads": kv_heads[slides.index(True) if any(slides) else 0],
        "num_global_key_value_heads": kv_heads[first_global],
        "attention_k_eq_v": f"blk.{first_global}.attn_k.weight" in contents.tensors
        and f"blk.{first_global}.attn_v.weight" not in contents.tensors,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": fields.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": config["vocab_size"],
        "enable_moe_block": contents.has("ffn_gate_inp.weight"),
    }
    local = {"rope_type": "default", "rope_theta": fields.get("rope.freq_base_swa", 10_000.0)}
    rotary = {"sliding_attention": local, "full_attention": _proportional_rotary(contents, config)}
    return settings | {"rope_parameters": rotary, "rope_scaling": None, "partial_rotary_factor": None}


def _proportional_rotary(contents: Contents, config: Json) -> Json:
    divisors = contents.divisors or [1.0]
    rotating = divisors.count(1.0)
    if any(divisor < MIN_STOPPING_DIVISOR for divisor in divisors[rotating:]):
        raise StartupError(f"Its {DIVISORS} is not that of Gemma 4's rotary embeddings. Serve the model's safetensors.")
    share = rotating / len(divisors)
    return {"rope_type": "proportional", "rope_theta": config["rope_theta"], "partial_rotary_factor": share}


def _is_unused(config: Json, layer: int, name: str) -> bool:
    """A layer that reads another's KV may still have its own projections in the file."""
    shares_kv = layer >= config["num_hidden_layers"] - config.get("num_kv_shared_layers", 0)
    return bool(shares_kv and name in ("attn_k", "attn_v", "attn_k_norm"))


ARCHITECTURES = [
    Architecture(
        name="gemma4",
        model_type="gemma4_text",
        fields={
            "attention.sliding_window": "sliding_window",
            "attention.shared_kv_layers": "num_kv_shared_layers",
            "final_logit_softcapping": "final_logit_softcapping",
            "expert_count": "num_experts",
            "expert_used_count": "top_k_experts",
            "expert_feed_forward_length": "moe_intermediate_size",
        },
        settings=_settings,
        is_unused=_is_unused,
        tensors={
            **DECODER,
            "post_attention_layernorm": "post_attention_norm",
            "pre_feedforward_layernorm": "ffn_norm",
            "post_feedforward_layernorm": "post_ffw_norm",
            "layer_scalar": "layer_output_scale.weight",
            # The experts, which run beside the MLP.
            "post_feedforward_layernorm_1": "post_ffw_norm_1",
            "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
            "post_feedforward_layernorm_2": "post_ffw_norm_2",
            "router.proj": "ffn_gate_inp",
            "router.scale": "ffn_gate_inp.scale",
            "router.per_expert_scale": "ffn_down_exps.scale",
            **experts("experts"),
            # The embeddings for each layer.
            "embed_tokens_per_layer": "per_layer_token_embd",
            "per_layer_model_projection": "per_layer_model_proj",
            "per_layer_projection_norm": "per_layer_proj_norm",
            "per_layer_input_gate": "inp_gate",
            "per_layer_projection": "proj",
            "post_per_layer_input_norm": "post_norm",
        },
    )
]
