"""Says why a `model_type` that no family serves is refused, and which models that do run are nearest to it."""

import re
from collections.abc import Collection
from difflib import get_close_matches

_LARGE_MIXTURES = "The nearest that run are Qwen3.5's mixtures, GLM-4.5 to 4.7 (glm4_moe) and gpt-oss."
_REASONS = {
    r"deepseek_v(32|4)|glm_moe_dsa|glm5|minimax_m3": (
        f"Its sparse attention, which learns which tokens to read, is not implemented. {_LARGE_MIXTURES}"
    ),
    r"deepseek_v[23]|kimi|glm4_moe_lite|mistral4|minicpm3|longcat": (
        f"Its latent attention (MLA) is not implemented. {_LARGE_MIXTURES}"
    ),
    r"qwen4": "Its gated residual streams and sparse attention are not implemented. The nearest that runs is Qwen3.5.",
    r"minimax|llama4|ernie4_5_moe|hunyuan.*moe|dbrx": _LARGE_MIXTURES,
    r"nemotron_h|mamba|falcon_mamba|falcon_h1|jamba|bamba|zamba|rwkv": (
        "The nearest that runs is Granite 4 H (granitemoehybrid), which has Mamba-2 layers."
    ),
    r"gemma3n|recurrent_gemma": "The nearest that runs is Gemma 4.",
    r"qwen2.*_vl|qwen.*_omni": "Its vision tower is not implemented. The nearest that run are Qwen3-VL and Qwen3.5.",
    r"qwen2_moe|olmoe|phimoe": "The nearest that runs is Qwen3's mixture (qwen3_moe).",
    r"t5$|t5encoder": "T5 runs only from safetensors, and only with its decoder.",
    r"t5gemma|longt5|switch_transformers|mbart|marian|pegasus|m2m_100|nllb|led$|blenderbot|plbart|encoder-decoder": (
        "The encoder-decoders that run are T5, Flan-T5, mT5, umT5 and BART."
    ),
}
"""Each pattern is matched at the start of a model type, and the first match counts."""


def why_refused(model_type: str, served: Collection[str] = ()) -> str:
    """Returns a sentence or two, or nothing if no reason is known and none of the `served` types is named alike."""
    for pattern, reason in _REASONS.items():
        if re.match(pattern, model_type):
            return reason
    similar = get_close_matches(model_type, served, n=1, cutoff=0.7)
    return f"The nearest model type that runs is {similar[0]}." if similar else ""
