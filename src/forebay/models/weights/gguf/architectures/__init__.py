"""The GGUF architectures that Forebay runs. Each maps a file's metadata and tensors back to a checkpoint's."""

from forebay.models.refusals import why_refused
from forebay.models.weights.gguf.architectures import (
    gemma3,
    gemma4,
    glm,
    gpt2,
    gpt_oss,
    granite,
    lfm2,
    llama,
    qwen,
    qwen_hybrids,
)
from forebay.models.weights.gguf.architectures.base import Architecture
from forebay.runtime.errors import StartupError

ARCHITECTURES: dict[str, Architecture] = {
    architecture.name: architecture
    for module in (gemma3, gemma4, glm, gpt2, gpt_oss, granite, lfm2, llama, qwen, qwen_hybrids)
    for architecture in module.ARCHITECTURES
}

_MODEL_TYPES = {
    "deepseek2": "deepseek_v2",
    "deepseek2-ocr": "deepseek_v2",
    "deepseek32": "deepseek_v32",
    "deepseek4": "deepseek_v4",
    "deepseek41": "deepseek_v4",
    "glm-dsa": "glm_moe_dsa",
    "mistral-large4": "mistral4",
    "qwen2moe": "qwen2_moe",
    "qwen2vl": "qwen2_vl",
}
"""The model types of the refused architectures whose names differ from them by more than a dash."""


def find_architecture(name: str) -> Architecture:
    if name not in ARCHITECTURES:
        reason = why_refused(_MODEL_TYPES.get(name, name.replace("-", "_")), ARCHITECTURES)
        sentences = (
            f"Its architecture is {name!r}.",
            reason,
            f"From GGUF files, Forebay runs {', '.join(ARCHITECTURES)}.",
        )
        raise StartupError(" ".join(filter(None, sentences)))
    return ARCHITECTURES[name]
