"""Qwen3-VL, dense and with experts: Qwen3 with M-RoPE, behind a vision tower with DeepStack."""

from functools import partial
from typing import ClassVar

from forebay.models.config import Count
from forebay.models.families import Family, qwen, qwen3_moe, qwen_tower

MROPE_SECTION = 24, 20, 20


class Qwen3VlConfig(qwen.Qwen3Config, kw_only=True):
    max_position_embeddings: Count = 128_000
    rope_theta: float = 500_000

    default_mrope_section: ClassVar[tuple[int, int, int] | None] = MROPE_SECTION


class Qwen3VlMoeConfig(qwen3_moe.Qwen3MoeConfig, kw_only=True):
    intermediate_size: Count = 5632
    num_key_value_heads: Count | None = 16
    max_position_embeddings: Count = 128_000
    rope_theta: float = 500_000
    num_experts: int = 60
    num_experts_per_tok: Count = 4
    moe_intermediate_size: Count = 1408

    default_mrope_section: ClassVar[tuple[int, int, int] | None] = MROPE_SECTION
    may_transpose_experts: ClassVar[bool] = True


_with_tower = partial(qwen_tower.with_tower, deepstack=True)

FAMILIES = [
    Family("qwen3_vl", "Qwen3VLForConditionalGeneration", Qwen3VlConfig, qwen.build_qwen3, with_tower=_with_tower),
    Family(
        "qwen3_vl_moe",
        "Qwen3VLMoeForConditionalGeneration",
        Qwen3VlMoeConfig,
        qwen3_moe.build_qwen3_moe,
        prepare_config=lambda config: config | {"norm_topk_prob": True},  # transformers ignores the field here.
        with_tower=_with_tower,
    ),
]
