"""A GGUF file's metadata as the config.json and generation_config.json that transformers would have."""

from collections.abc import Mapping
from typing import Any

from forebay.errors import StartupError

Json = dict[str, Any]
ARCHITECTURES = "gpt2", "llama", "qwen2", "qwen3"
_LLAMA = {
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.causal": "is_causal",
    "rope.freq_base": "rope_theta",
}
_GPT2 = _LLAMA | {"feed_forward_length": "n_inner", "attention.layer_norm_epsilon": "layer_norm_epsilon"}
_SCALING = {
    "type": "rope_type",
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
}
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_ENDS = {"<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"}
"""A file names one end token, where its model has several."""
DIVISORS = "rope_freqs.weight"


def under(prefix: str, metadata: Json) -> Json:
    return {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}


def model_config(metadata: Json, tensors: Mapping[str, Any]) -> Json:
    if (kind := metadata.get("general.architecture")) not in ARCHITECTURES:
        raise StartupError(f"Its architecture is {kind!r}, and Forebay runs {', '.join(ARCHITECTURES)}.")
    own, names = under(f"{kind}.", metadata), _GPT2 if kind == "gpt2" else _LLAMA
    if own.get("expert_count"):
        raise StartupError("It is a mixture of experts, which Forebay does not implement.")
    config = {"model_type": kind} | {name: own[key] for key, name in names.items() if key in own}
    config |= {
        "vocab_size": int(tensors["token_embd.weight"].shape[1]),
        "tie_word_embeddings": "output.weight" not in tensors,
    }
    if kind == "gpt2":
        return config
    size = own.get("attention.key_length") or own["embedding_length"] // own["attention.head_count"]
    scaling = {_SCALING.get(key, key): value for key, value in under("rope.scaling.", own).items()}
    if scaling.get("rope_type", "none") == "none":
        scaling = {"rope_type": "linear", "factor": own["rope.scale_linear"]} if "rope.scale_linear" in own else {}
    if DIVISORS in tensors:
        scaling = {"rope_type": "divided", "divisors": tensors[DIVISORS].data.tolist()} | scaling
    return config | {
        "num_key_value_heads": own.get("attention.head_count_kv"),
        "head_dim": size,
        "partial_rotary_factor": own.get("rope.dimension_count", size) / size,
        "rope_scaling": scaling,
        "attention_bias": "blk.0.attn_q.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
    }


def generation_config(metadata: Json) -> Json:
    words, sampling = under("tokenizer.ggml.", metadata), under("general.sampling.", metadata)
    ends = {words[key] for key in ("eos_token_id", "eot_token_id", "eom_token_id") if key in words}
    ends |= {token for token, piece in enumerate(words["tokens"]) if piece in _ENDS}
    return {"eos_token_id": sorted(ends)} | {
        name: round(sampling[key], 6) for key, name in _SAMPLING.items() if key in sampling
    }
