"""Real models from the hub, and small random ones that transformers saves."""

from functools import cache
from pathlib import Path

from forebay.models.hub import locate

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "distilbert/distilgpt2"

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
SMALL_GPT2 = {"vocab_size": 211, "n_embd": 57, "n_head": 3, "n_layer": 2, "n_positions": 700}


@cache
def hub_folder(name) -> Path:
    return locate(name, None)


def save_random(folder, family="llama", dtype="bfloat16", shard_size="1GB", **config):
    """Saves a model whose gains and biases are random too, and large enough to matter. Returns it in float32."""
    import torch
    import transformers

    torch.manual_seed(0)
    settings = (SMALL_GPT2 if family == "gpt2" else SMALL) | {"bos_token_id": 1, "eos_token_id": 2} | config
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **settings))
    for name, weight in model.named_parameters():
        gain = weight.ndim == 1 and name.endswith("weight")
        spread = 0.2 if weight.ndim == 1 else 1.2 * (settings.get("hidden_size") or settings["n_embd"]) ** -0.5
        weight.data.normal_(float(gain), spread)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard_size)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
