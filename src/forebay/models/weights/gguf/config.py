"""Turns a GGUF file's metadata into the config.json and generation_config.json that transformers would have."""

import math
from collections.abc import Mapping

from forebay.models.weights.gguf.architectures import find_architecture
from forebay.models.weights.gguf.architectures.base import Contents, Json, under
from forebay.models.weights.gguf.index import StoredTensor
from forebay.models.weights.gguf.special_tokens import eos_ids
from forebay.runtime.errors import StartupError

_FIELDS = {
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "context_length": "max_position_embeddings",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.causal": "is_causal",
    "rope.freq_base": "rope_theta",
}
_SCALING = {
    "type": "rope_type",
    "original_context_length": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_ext_factor": "extrapolation_factor",
    "yarn_truncate": "truncate",
}
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def model_config(metadata: Json, tensors: Mapping[str, StoredTensor], divisors: list[float] | None = None) -> Json:
    architecture = find_architecture(metadata["general.architecture"])
    fields = under(f"{architecture.name}.", metadata)
    contents = Contents(fields, tensors, divisors)
    if "token_embd.weight" not in tensors:
        raise StartupError("It lacks token_embd.weight, so it is not a whole model. Serve the file that has the model.")
    config: Json = {
        "model_type": architecture.model_type,
        "num_hidden_layers": contents.layers,
        "unused_layers": fields["block_count"] - contents.layers,
        "num_key_value_heads": None,
        "rope_theta": 10_000.0,
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in tensors,
    }
    for key, name in (_FIELDS | architecture.fields).items():
        if key in fields:
            # A key may have a value for each layer, which is 0 where it does not apply. The tensors' shapes show
            # whether the others agree.
            config[name] = max(contents.by_layer(key))
    size = fields.get("attention.key_length") or config["hidden_size"] // config["num_attention_heads"]
    scaling = _rotary_scaling(fields) | ({"divisors": divisors} if divisors else {})
    if "rope.dimension_sections" in fields:
        scaling["mrope_section"] = fields["rope.dimension_sections"]
    config |= {
        "head_dim": size,
        "partial_rotary_factor": fields.get("rope.dimension_count", size) / size,
        "rope_scaling": scaling,
        "attention_bias": contents.has("attn_q.bias", "attn_qkv.bias"),
        "mlp_bias": contents.has("ffn_up.bias"),
    }
    return config | architecture.settings(contents, config)


def _rotary_scaling(fields: Json) -> Json:
    """Returns `rope_scaling`. As in llama.cpp, the type is linear by default, and a factor of 0 or none means 1."""
    scaling = {_SCALING.get(key, key): value for key, value in under("rope.scaling.", fields).items()}
    scaling.pop("finetuned", None)  # It takes no part in the maths.
    factor = scaling.get("factor", fields.get("rope.scale_linear")) or 1.0
    kind = scaling.get("rope_type", "linear")
    if kind == "none":
        return {"rope_type": "default", "attn_factor": scaling.get("attn_factor", 1.0)}
    # The converter keeps a config's `mscale_all_dim` and drops its `mscale`, which llama.cpp takes to be 1.
    multiplier = scaling.pop("yarn_log_multiplier", None)
    if multiplier:
        scaling |= {"mscale": 1.0, "mscale_all_dim": multiplier}
    if "yarn_attn_factor" in scaling:
        correction = _yarn_correction(scaling.pop("yarn_attn_factor"), factor)
        scaling["attn_factor"] = scaling.get("attn_factor", 1.0) * correction
    return scaling | {"rope_type": kind, "factor": factor}


def _yarn_correction(stored: float, factor: float) -> float:
    """Returns what to multiply YaRN's own magnitude by.

    The converter writes one key for a config's `attention_factor`, which replaces that magnitude, and for its
    `attn_factor`, which multiplies it. Only the values that restate it or cancel it show which of the two was meant.
    """
    magnitude = 1 + 0.1 * math.log(max(factor, 1))
    if math.isclose(stored * magnitude, 1, rel_tol=1e-3):
        return stored
    if math.isclose(stored, magnitude, rel_tol=1e-3) or stored == 1:
        return 1.0
    raise StartupError(
        f"Its rope.scaling.yarn_attn_factor is {stored:g}, which may either replace or multiply YaRN's own "
        f"{magnitude:g}. Serve the model's safetensors, whose config says which."
    )


def generation_config(metadata: Json) -> Json:
    sampling = under("general.sampling.", metadata)
    vocabulary = under("tokenizer.ggml.", metadata)
    config = {"eos_token_id": sorted(eos_ids(vocabulary)), "suppress_tokens": vocabulary.get("suppress_tokens")}
    return config | {name: round(sampling[key], 6) for key, name in _SAMPLING.items() if key in sampling}
