"""Qwen3-Next and Qwen3.5, most of whose layers are gated delta nets."""

import numpy as np

from forebay.models.weights.gguf.architectures.base import (
    DECODER,
    Architecture,
    Contents,
    Indices,
    Json,
    Source,
    Tensors,
    a_log,
    less_one,
    mlp,
)
from forebay.models.weights.gguf.architectures.qwen import EXPERT_FIELDS, EXPERTS


def _value_heads(config: Json, count: int) -> Indices:
    """A checkpoint groups its value heads by key head. A file has each key head's first, then each one's second."""
    key_heads = config["linear_num_key_heads"]
    per_head = count // config["linear_num_value_heads"]
    return np.arange(count).reshape(-1, key_heads, per_head).swapaxes(0, 1).ravel()


def _queries_keys_values(config: Json, count: int) -> Indices:
    unmoved = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"]
    return np.concatenate([np.arange(unmoved), unmoved + _value_heads(config, count - unmoved)])


def _by_key_head(config: Json, count: int) -> Indices:
    """Qwen3-Next's checkpoint has q, k, v and z within each key head. A file has all of q, then all of k, and so on."""
    key_heads = config["linear_num_key_heads"]
    keys = key_heads * config["linear_key_head_dim"]
    projections = np.split(np.arange(count), [keys, 2 * keys, keys + count // 2])
    return np.concatenate([rows.reshape(key_heads, -1) for rows in projections], axis=1).ravel()


_FIELDS = EXPERT_FIELDS | {
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_SHARED: Tensors = {
    **DECODER,
    **EXPERTS,
    **mlp("mlp.shared_expert", "_shexp"),
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "norm": Source(("output_norm",), values=less_one),
    "input_layernorm": Source(("attn_norm",), values=less_one),
    "post_attention_layernorm": Source(("post_attention_norm",), values=less_one),
    "self_attn.q_norm": Source(("attn_q_norm",), values=less_one),
    "self_attn.k_norm": Source(("attn_k_norm",), values=less_one),
    "linear_attn.norm": "ssm_norm",
}
_QWEN3_NEXT: Tensors = _SHARED | {
    "linear_attn.in_proj_qkvz": [Source(("attn_qkv", "attn_gate"), rows=_by_key_head), Source(("ssm_in",))],
    "linear_attn.in_proj_ba": "ssm_ba",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.A_log": Source(("ssm_a",), values=a_log),
    "linear_attn.out_proj": "ssm_out",
}
_QWEN35: Tensors = _SHARED | {
    "linear_attn.in_proj_qkv": Source(("attn_qkv",), rows=_queries_keys_values),
    "linear_attn.in_proj_z": Source(("attn_gate",), rows=_value_heads),
    "linear_attn.in_proj_b": Source(("ssm_beta",), rows=_value_heads),
    "linear_attn.in_proj_a": Source(("ssm_alpha",), rows=_value_heads),
    "linear_attn.conv1d": Source(("ssm_conv1d",), rows=_queries_keys_values),
    "linear_attn.dt_bias": Source(("ssm_dt.bias",), rows=_value_heads),
    "linear_attn.A_log": Source(("ssm_a",), rows=_value_heads, values=a_log),
    "linear_attn.out_proj": Source(("ssm_out",), columns=_value_heads),
}


def _settings(contents: Contents, config: Json) -> Json:
    fields = contents.fields
    interval = fields.get("full_attention_interval", 4)
    recurrent = [(layer + 1) % interval > 0 for layer in range(contents.layers)]
    if "attention.recurrent_layers" in fields:
        recurrent = contents.by_layer("attention.recurrent_layers")
    return {
        "layer_types": ["linear_attention" if is_recurrent else "full_attention" for is_recurrent in recurrent],
        "linear_value_head_dim": fields["ssm.inner_size"] // config["linear_num_value_heads"],
    }


ARCHITECTURES = [
    Architecture(name="qwen3next", model_type="qwen3_next", tensors=_QWEN3_NEXT, fields=_FIELDS, settings=_settings),
    Architecture(name="qwen35", model_type="qwen3_5_text", tensors=_QWEN35, fields=_FIELDS, settings=_settings),
    Architecture(name="qwen35moe", model_type="qwen3_5_moe_text", tensors=_QWEN35, fields=_FIELDS, settings=_settings),
]
