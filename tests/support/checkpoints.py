"""Real models from the hub, and small random ones that transformers saves."""

import copy
import json
from functools import cache
from pathlib import Path

from forebay.models.hub import locate

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "distilbert/distilgpt2"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"

# No dimension is a multiple of a tile, a vector or a page.
SMALL = {
    "vocab_size": 211,
    "hidden_size": 60,
    "intermediate_size": 83,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 700,
}
SPECIAL_TOKENS = "pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"
SMALL_GPT2 = {"vocab_size": 211, "n_embd": 57, "n_head": 3, "n_layer": 2, "n_positions": 700}

TEXT = (
    "The mill stood below the weir, where the river ran wide and slow. Each morning at 6:30 the keeper raised "
    "the gate, counted the turns of the wheel, and wrote them down in a book that nobody else had ever read.\n\n"
    "def flow(head, area):\n    return 0.61 * area * (2 * 9.81 * head) ** 0.5\n\n"
)
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 100}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 175}
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 12, "sliding_window": 45}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5000.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
}
GEMMA4 = {"head_dim": 16, "global_head_dim": 24, "sliding_window": 45}
SHARED_KV = {
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 3,
    "use_double_wide_mlp": True,
}
PER_LAYER = {"hidden_size_per_layer_input": 7, "vocab_size_per_layer_input": 211}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.2, 1.5], "long_factor": [1.1, 3.0, 9.0]}
PHI4 = {"rope_parameters": LONGROPE | {"rope_theta": 5000.0, "partial_rotary_factor": 0.6}}
GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.4, "logits_scaling": 0.8}
DELTA_NET = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 21,
    "linear_value_head_dim": 35,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
}
MAMBA = GRANITE | {"mamba_n_heads": 6, "mamba_d_state": 37, "shared_intermediate_size": 43, "num_local_experts": 0}


def rope(**parameters):
    return {"head_dim": 32, "rope_parameters": {"rope_theta": 5000.0, **parameters}}


FAMILIES = {
    "llama": ("llama", {}),
    "llama-tied": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 6, "hidden_act": "gelu_pytorch_tanh"}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 72, "num_key_value_heads": 1}),
    "llama-yarn": ("llama", rope(**YARN)),
    "mistral": ("mistral", {"sliding_window": 45}),
    "mistral-no-window": ("mistral", {"sliding_window": None, "head_dim": 24}),
    "qwen2": ("qwen2", {"sliding_window": 20, "max_window_layers": 0}),
    "qwen2-window": ("qwen2", {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 18, "tie_word_embeddings": True}),
    "qwen3-window": (
        "qwen3",
        {"attention_bias": True, "use_sliding_window": True, "sliding_window": 70, "max_window_layers": 1},
    ),
    "gpt2": ("gpt2", {}),
    "gpt2-relu": ("gpt2", {"n_inner": 35, "activation_function": "relu", "scale_attn_by_inverse_layer_idx": True}),
    "gpt2-untied": ("gpt2", {"scale_attn_weights": False, "tie_word_embeddings": False}),
    "bigcode": ("gpt_bigcode", {}),
    "bigcode-multi-head": ("gpt_bigcode", {"multi_query": False, "n_inner": 35, "tie_word_embeddings": False}),
    "neox": ("gpt_neox", {}),
    "neox-sequential": (
        "gpt_neox",
        {"use_parallel_residual": False, "attention_bias": False, "rotary_pct": 0.6, "rotary_emb_base": 300},
    ),
    "bloom": ("bloom", {}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0}),
    "gemma2-biases": (
        "gemma2",
        GEMMA | {"attention_bias": True, "layer_types": ["full_attention", "sliding_attention"]},
    ),
    "gemma3": ("gemma3_text", GEMMA | {"num_hidden_layers": 7, "num_key_value_heads": 1}),
    "gemma3-scaled": (
        "gemma3_text",
        GEMMA | {"sliding_window_pattern": 2, "rope_parameters": GEMMA3_ROPE, "final_logit_softcapping": 5.0},
    ),
    "gemma4": ("gemma4_text", GEMMA4 | SHARED_KV | PER_LAYER | {"final_logit_softcapping": 5.0}),
    "gemma4-unified": ("gemma4_unified_text", GEMMA4 | KEYS_AS_VALUES | {"attention_bias": True}),
    "ministral3": (
        "ministral3",
        rope(**YARN | {"factor": 7.0, "original_max_position_embeddings": 100}, llama_4_scaling_beta=0.4),
    ),
    "phi3": ("phi3", {"sliding_window": 45}),
    "phi4": ("phi3", PHI4 | {"original_max_position_embeddings": 350, "tie_word_embeddings": True}),
    "granite": ("granite", GRANITE),
    "granite-biases": ("granite", GRANITE | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "smollm3": ("smollm3", {"num_hidden_layers": 5}),
    "smollm3-window": (
        "smollm3",
        {"no_rope_layers": [0, 1], "use_sliding_window": True, "sliding_window": 20, "mlp_bias": True},
    ),
    "qwen3_5": ("qwen3_5_text", DELTA_NET),
    "lfm2": ("lfm2", {"full_attn_idxs": [0], "block_multiple_of": 7, "conv_bias": True}),
    "granite-mamba": ("granitemoehybrid", MAMBA | {"layer_types": ["mamba", "attention"]}),
}
"""Each entry is a model type, with the fields that it adds to `SMALL`.

Every entry is compared with transformers: its logits on both back ends, and its config's defaults. The test texts have
300 tokens, so give a sliding window fewer than that.
"""


@cache
def hub_folder(name) -> Path:
    return locate(name, None)


def save_random(folder, family="llama", dtype="bfloat16", shard_size="1GB", **config):
    """Saves a model whose gains and biases are random too, and large enough to matter. Returns it in float32."""
    import torch
    import transformers

    torch.manual_seed(0)
    settings = (SMALL_GPT2 if family == "gpt2" else SMALL) | {
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": None,
    }
    settings |= copy.deepcopy(config)  # transformers writes into the rope settings.
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **settings))
    scatter(model)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard_size)
    # transformers' default code for experts needs rows of whole 16 bytes.
    loader = transformers.AutoModelForCausalLM
    return loader.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager").eval()


def save_encoder(folder, family="bert", dtype="float32", saver="AutoModel", **config):
    """Saves an encoder as `save_random` saves a decoder. The `saver` may add a head, which the result lacks
    unless it classifies.
    """
    import torch
    import transformers

    torch.manual_seed(0)
    settings = {name: value for name, value in SMALL.items() if name != "num_key_value_heads"} | config
    model = getattr(transformers, saver).from_config(transformers.AutoConfig.for_model(family, **settings))
    scatter(model)
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    return (model if saver.endswith("Classification") else model.base_model).float().eval()


def save_pooling(folder, *further_modules, **pooling):
    """Makes the folder a sentence-transformers folder."""
    kinds = "Transformer", "Pooling", *further_modules
    modules = [
        {"idx": i, "name": str(i), "path": f"{i}_{kind}" if i else "", "type": f"sentence_transformers.models.{kind}"}
        for i, kind in enumerate(kinds)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))


def _stored_less_one(model_type, gain):
    return model_type.startswith(("gemma2", "gemma3", "qwen3_5", "qwen3_next")) and "linear_attn" not in gain


def scatter(model):
    hidden = model.config.get_text_config().hidden_size
    for name, weight in model.named_parameters():
        is_gain = weight.ndim == 1 and name.endswith(("weight", "scale"))
        mean = 1.0 if is_gain and not _stored_less_one(model.config.model_type, name) else 0.0
        weight.data.normal_(mean, 0.2 if weight.ndim == 1 else 1.2 * hidden**-0.5)
        if name.endswith("A_log"):  # Some heads forget within a token, and others remember for hundreds.
            weight.data.normal_(-2.0, 2.0)
        elif name.endswith(("conv1d.weight", "conv.conv.weight")):
            weight.data.normal_(0, 0.5)
        elif model.config.model_type.startswith("gemma4") and name.endswith("k_norm.weight"):
            weight.data *= len(weight) ** -0.5  # Gemma 4 has no other scale on its scores, and learns small gains here.
    for name, buffer in model.named_buffers():
        if name.endswith(("e_score_correction_bias", "expert_bias")):
            buffer.normal_(0, 0.2)
        elif name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1)
        elif name.endswith(("put_max", "std_scale")):  # Each of Gemma 4's clamps has its own bounds, and they act.
            buffer.uniform_(0.7, 2)
        elif name.endswith("put_min"):
            buffer.uniform_(-2, -0.7)
        elif name.endswith("std_bias"):
            buffer.normal_(0, 5)
