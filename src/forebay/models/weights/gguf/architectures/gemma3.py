"""Gemma 3. The converter adds 1 to the weights of all its norms."""

from forebay.models.weights.gguf.architectures.base import DECODER, Architecture, Contents, Json, Source, less_one

LAYERS_OF_27B = 62
_NORMS = {
    "norm": "output_norm",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
}


def _settings(contents: Contents, config: Json) -> Json:
    """No key records the scale of attention. As llama.cpp does, this knows the one model whose scale is unusual."""
    is_27b = contents.layers == LAYERS_OF_27B
    pattern = contents.fields.get("attention.sliding_window_pattern", 6) if config.get("sliding_window") else 1
    slides = pattern if isinstance(pattern, list) else [(layer + 1) % pattern for layer in range(contents.layers)]
    return {
        "query_pre_attn_scalar": config["hidden_size"] // config["num_attention_heads"]
        if is_27b
        else config["head_dim"],
        "layer_types": ["sliding_attention" if is_local else "full_attention" for is_local in slides],
    }


ARCHITECTURES = [
    Architecture(
        name="gemma3",
        model_type="gemma3_text",
        fields={
            "attention.sliding_window": "sliding_window",
            "rope.freq_base_swa": "rope_local_base_freq",
            "final_logit_softcapping": "final_logit_softcapping",
        },
        settings=_settings,
        tensors=DECODER | {module: Source((name,), values=less_one) for module, name in _NORMS.items()},
    )
]
