"""MPNet: RoBERTa without segments, and with T5's relative bias, which all its layers share."""

from typing import Literal

from forebay.models.config import Count
from forebay.models.families import Family, bert
from forebay.models.layers import RelativeBias, Weight
from forebay.models.model import Model

_NAMES = bert.BlockNames(
    qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
    attention_output="attention.attn.o",
    attention_norm="attention.LayerNorm",
)


class MPNetConfig(bert.EncoderConfig):
    vocab_size: Count = 30_527
    relative_attention_num_buckets: Literal[32] = 32
    """transformers uses 32 buckets whatever this says."""


def build_mpnet(config: MPNetConfig) -> Model:
    shape = config.num_attention_heads, config.relative_attention_num_buckets
    table = Weight("encoder.relative_attention_bias.weight", shape, transposed=True)
    bias = RelativeBias(table, max_distance=128, bidirectional=True)
    return bert.encoder(config, _NAMES, first_position=2, position_bias=bias)


FAMILIES = [Family("mpnet", "MPNetModel", MPNetConfig, build_mpnet, bert.IGNORED_TENSORS, bert.roberta_classifier)]
