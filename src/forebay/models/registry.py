"""From a folder's config.json to a model, or to a refusal that names the field."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from forebay.models.config import parse, read_json, unsupported
from forebay.models.gpt2 import GPT2
from forebay.models.llama import Llama, Mistral, Qwen2, Qwen3
from forebay.models.ops import Model

# model_type: the architecture that generates text, and its builder.
FAMILIES: dict[str, tuple[str, Callable[[dict[str, Any]], Model]]] = {
    "gpt2": ("GPT2LMHeadModel", GPT2.build),
    "llama": ("LlamaForCausalLM", Llama.build),
    "mistral": ("MistralForCausalLM", Mistral.build),
    "qwen2": ("Qwen2ForCausalLM", Qwen2.build),
    "qwen3": ("Qwen3ForCausalLM", Qwen3.build),
}

# Fields that change the maths wherever some runtime honours them, with the value that leaves it alone.
NEUTRAL: dict[str, object] = {
    "add_cross_attention": False,
    "attention_chunk_size": None,
    "attn_logit_softcapping": None,
    "clip_qkv": None,
    "compression_config": None,
    "dual_chunk_attention_config": None,
    "final_logit_softcapping": None,
    "is_causal": True,
    "per_layer_config": {},
    "pruned_heads": {},
    "quantization": None,
    "quantization_config": None,
    "rope_interleaved": False,
    "use_mrope": False,
}


def read_model(folder: Path) -> Model:
    return build_model(read_json(folder / "config.json", dict[str, Any]))


def build_model(config: dict[str, Any]) -> Model:
    known = f"It runs {', '.join(name for name, _ in FAMILIES.values())}."
    named = parse(config.get("architectures") or [], list[str], "architectures in config.json")
    kind = str(config.get("model_type"))
    if config.get("is_encoder_decoder"):
        raise unsupported(
            "is_encoder_decoder", True, f"Encoder-decoder models such as {kind} are not supported. {known}"
        )
    if kind not in FAMILIES:
        raise unsupported("model_type", f"{kind} ({named[0]})" if named else kind, known)
    architecture, build = FAMILIES[kind]
    if named and architecture.lower() not in map(str.lower, named):
        raise unsupported("architectures", named, known)
    for field, neutral in NEUTRAL.items():
        if config.get(field) not in (None, neutral):
            raise unsupported(field, config[field])
    return build(config)
