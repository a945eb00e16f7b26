"""What llama.cpp's converter does to a model of transformers. The tensors' names come from the gguf package.

A converted tensor is given as indices into the parameter that it came from, so that rounding can be written back.
"""

import re

import gguf
import numpy as np

ARCHITECTURES = {
    "mixtral": "llama",
    "ministral3": "mistral3",
    "granitemoehybrid": "granitehybrid",
    "gpt_oss": "gpt-oss",
    "gemma4_unified_text": "gemma4",
}
"""Any other architecture's name is the model type without its underscores and without "text"."""
_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "attention.scale": "attention_multiplier",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "attention.sliding_window": "sliding_window",
    "embedding_scale": "embedding_multiplier",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_local_experts num_experts n_routed_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size shared_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_weights_norm": "norm_topk_prob",
    "leading_dense_block_count": "first_k_dense_replace num_dense_layers",
    "shortconv.l_cache": "conv_L_cache",
    "ssm.conv_kernel": "linear_conv_kernel_dim mamba_d_conv",
    "ssm.state_size": "linear_key_head_dim mamba_d_state",
    "ssm.group_count": "linear_num_key_heads mamba_n_groups",
    "ssm.time_step_rank": "linear_num_value_heads mamba_n_heads",
    "rope.freq_base": "rope_theta",
    "attention.temperature_scale": "llama_4_scaling_beta",
    "rope.scaling.yarn_log_multiplier": "mscale_all_dim",
}
_RENAMED = {
    r"\.dt_bias$": ".dt_proj.bias",
    r"\.(sinks|layer_scalar)$": r".\1.weight",
    r"\.expert_bias$": ".expert_bias.bias",
    r"\.e_score_correction_bias$": ".e_score_correction.bias",
    r"block_sparse_moe\.router\.weight$": "mlp.gate.weight",
    r"router\.scale$": "mlp.gate.scale",
    r"router\.per_expert_scale$": "mlp.experts.down_proj.scale",
    r"(?<=\d\.)(\w+\.)?experts\.(\w+_proj)$": r"mlp.experts.\2.weight",
    r"experts\.(\w+_proj)_bias$": r"experts.\1.bias",
    r"shared_mlp\.input_linear": "mlp.shared_experts.gate_up_proj",
}


def architecture_of(config):
    return ARCHITECTURES.get(config.model_type) or config.model_type.replace("_", "").removesuffix("text")


def metadata_of(config):
    """Returns the keys that go under the architecture's name."""
    saved = config.to_dict() | {name: getattr(config, name) for name in config.attribute_map}
    rotary = saved.get("rope_parameters") or {}
    saved |= rotary.get("full_attention", rotary)
    fields = {key: saved[name] for key, names in _KEYS.items() for name in names.split() if saved.get(name) is not None}
    architecture = architecture_of(config)
    kinds = saved.get("layer_types")
    if saved.get("rope_type") == "yarn":
        fields["rope.scaling.type"] = "yarn"
        fields["rope.scaling.factor"] = saved["factor"]
        fields["rope.scaling.original_context_length"] = saved["original_max_position_embeddings"]
    if "mrope_section" in saved:
        fields["rope.dimension_sections"] = [*saved["mrope_section"], 0]
    if architecture == "gemma3":
        fields["attention.sliding_window_pattern"] = [kind == "sliding_attention" for kind in kinds]
        fields["rope.freq_base_swa"] = rotary["sliding_attention"]["rope_theta"]
    if architecture == "gpt2":
        fields["feed_forward_length"] = 4 * config.hidden_size
    elif architecture == "gemma4":
        fields |= _gemma4_metadata(config, saved)
    elif saved.get("partial_rotary_factor"):
        fields["rope.dimension_count"] = int(saved["head_dim"] * saved["partial_rotary_factor"])
    if "linear_value_head_dim" in saved:
        fields["ssm.inner_size"] = config.linear_value_head_dim * config.linear_num_value_heads
        fields["attention.recurrent_layers"] = [kind == "linear_attention" for kind in kinds]
    if architecture == "granitehybrid":
        fields["ssm.inner_size"] = config.mamba_expand * config.hidden_size
        fields["rope.scaling.finetuned"] = config.position_embedding_type == "rope"
    if architecture in ("granitehybrid", "lfm2", "lfm2moe"):
        fields["attention.head_count_kv"] = [config.num_key_value_heads if "full" in kind else 0 for kind in kinds]
    return fields


def _gemma4_metadata(config, saved):
    layers = [config.per_layer_config[layer] for layer in range(config.num_hidden_layers)]
    unshared = config.num_hidden_layers - config.num_kv_shared_layers
    doubled = [config.use_double_wide_mlp and layer >= unshared for layer in range(len(layers))]
    return {
        "attention.key_length": layers[-1].head_dim,
        "attention.key_length_swa": layers[config.layer_types.index("sliding_attention")].head_dim,
        "attention.head_count_kv": [layer.num_key_value_heads for layer in layers],
        "attention.sliding_window_pattern": [kind == "sliding_attention" for kind in config.layer_types],
        "feed_forward_length": [saved["intermediate_size"] * (2 if wide else 1) for wide in doubled],
        "rope.freq_base_swa": config.rope_parameters["sliding_attention"]["rope_theta"],
    }


def tensors_of(model):
    """Yields each tensor's name in the file, its flattened parameter, its indices, and a function of its values."""
    config = model.config
    architecture = architecture_of(config)
    key = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GRANITE_HYBRID if "granite" in architecture else key, 99)
    for name, parameter in model.state_dict().items():
        if name == "lm_head.weight" and config.tie_word_embeddings:
            continue
        for pattern, replacement in _RENAMED.items():
            name = re.sub(pattern, replacement, name)
        indices = np.arange(parameter.numel()).reshape(parameter.shape)
        for piece, own in _rearranged(architecture, config, name, indices).items():
            stored = names.get_name(piece, try_suffixes=(".weight", ".bias", ".scale"))
            assert stored, piece
            yield stored, parameter.numpy().reshape(-1), own, _change_of(architecture, name)
    if architecture == "gemma4":
        half = config.per_layer_config[config.num_hidden_layers - 1].head_dim // 2
        divisors = np.where(np.arange(half) < half // 4, 1, 1e30).astype(np.float32)
        yield "rope_freqs.weight", divisors, np.arange(half), None


def _change_of(architecture, name):
    if name.endswith("A_log"):
        return lambda values: -np.exp(values)
    adds_one = architecture.startswith(("qwen35", "qwen3next", "gemma3"))
    if adds_one and name.endswith("norm.weight") and "linear_attn" not in name:
        return lambda values: values + 1
    return None


def _rearranged(architecture, config, name, indices):
    if "conv" in name or "shared_expert_gate" in name:
        indices = indices.squeeze()
    if (architecture == "gpt2" and ".c_" in name) or (architecture == "gpt-oss" and re.search("experts.*weight", name)):
        indices = indices.T if indices.ndim < 3 else indices.swapaxes(1, 2)
    if architecture.startswith(("llama", "mistral", "granite")) and re.search(r"\.[qk]_proj", name):
        heads = config.num_attention_heads if "q_proj" in name else config.num_key_value_heads
        indices = indices.reshape(heads, 2, -1, *indices.shape[1:]).swapaxes(1, 2).reshape(indices.shape)
    if "mamba" in name and indices.ndim == 1 and not name.endswith("bias"):
        indices = indices.reshape(config.mamba_n_groups, -1) if "norm" in name else indices[:, None]
    if architecture.startswith("qwen35") and "linear_attn" in name and "norm" not in name:
        indices = _tiled(config, name, indices)
    if "gate_up_proj" in name and architecture not in ("gemma4", "qwen35moe"):  # Those two are left fused.
        halves = (indices[:, ::2], indices[:, 1::2]) if architecture == "gpt-oss" else np.split(indices, 2, axis=-2)
        return {name.replace("gate_up", half): own for half, own in zip(("gate", "up"), halves, strict=True)}
    if "in_proj_qkvz" in name:
        by_head = indices.reshape(config.linear_num_key_heads, -1, config.hidden_size)
        size = config.linear_key_head_dim
        parts = np.split(by_head, [size, 2 * size, size + by_head.shape[1] // 2], axis=1)
        *qkv, gate = (part.reshape(-1, config.hidden_size) for part in parts)
        return {name.replace("qkvz", "qkv"): np.vstack(qkv), name.replace("qkvz", "z"): gate}
    return {name: indices}


def _tiled(config, name, indices):
    """Orders the value heads so that head j uses key head j modulo the number of key heads."""
    if "out_proj" in name:
        return _tiled(config, "", indices.T).T
    group = config.linear_num_value_heads // config.linear_num_key_heads
    start = 2 * config.linear_num_key_heads * config.linear_key_head_dim if re.search("qkv|conv", name) else 0
    heads = np.split(indices[start:], config.linear_num_value_heads)
    return np.concatenate([indices[:start], *(head for place in range(group) for head in heads[place::group])])
