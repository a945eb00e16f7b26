"""BERT and RoBERTa, and the builders for encoders like them: a norm after each sum, attention in both directions."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import msgspec

from forebay.models.config import Count, activation, unsupported
from forebay.models.families import Family
from forebay.models.layers import Activation, Attention, Linear, Norm, Weight, layer_norm
from forebay.models.model import Block, InputEmbedding, Mlp, Model, Residual, SelfAttention, Shape
from forebay.models.pooling import Dense, PoolingHead


class EncoderConfig(msgspec.Struct):
    vocab_size: Count = 30_522
    hidden_size: Count = 768
    intermediate_size: Count = 3072
    num_hidden_layers: Count = 12
    num_attention_heads: Count = 12
    max_position_embeddings: Count = 512
    hidden_act: str = "gelu"
    layer_norm_eps: float = 1e-12


class BertConfig(EncoderConfig):
    type_vocab_size: Count = 2
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: bool = False


class RobertaConfig(BertConfig):
    pad_token_id: int = 1


class BlockNames(NamedTuple):
    """The names of a block's modules. All but the first are within the block."""

    blocks: str = "encoder.layer"
    qkv: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    attention_output: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    mlp_norm: str = "output.LayerNorm"


def table(kind: str, rows: int, hidden: int, before: int = 0) -> Linear:
    return Linear((Weight(f"embeddings.{kind}_embeddings.weight", (rows, hidden), sensitive=True, before=before),))


def two_way_attention(hidden: int, heads: int, head_size: int | None = None, **fields: Any) -> Attention:
    """No later step reads an encoder's KV, so every layer overwrites that of layer 0."""
    if not head_size and hidden % heads:
        raise unsupported("num_attention_heads", heads, f"It must divide hidden_size, {hidden}.")
    size = head_size or hidden // heads
    return Attention(layer=0, heads=heads, kv_heads=heads, head_size=size, scale=size**-0.5, causal=False, **fields)


def encoder(
    config: EncoderConfig, names: BlockNames, *, first_position: int = 0, segments: int = 0, **attention_fields: Any
) -> Model:
    """Returns an encoder whose table of positions begins at the row `first_position`."""
    hidden = config.hidden_size
    inner = config.intermediate_size
    context = config.max_position_embeddings - first_position
    act = activation("hidden_act", config.hidden_act)

    def norm(name: str) -> Norm:
        return layer_norm(name, hidden, config.layer_norm_eps)

    def linear(modules: Sequence[str], inputs: int, outputs: int, act: Activation = Activation.NONE) -> Linear:
        weights = tuple(Weight(f"{name}.weight", (outputs, inputs)) for name in modules)
        return Linear(weights, tuple(Weight(f"{name}.bias", (outputs,)) for name in modules), act)

    def block(layer: int) -> Block:
        name = f"{names.blocks}.{layer}"
        attention = SelfAttention(
            first=linear([f"{name}.{part}" for part in names.qkv], hidden, hidden),
            attention=two_way_attention(hidden, config.num_attention_heads, **attention_fields),
            last=linear([f"{name}.{names.attention_output}"], hidden, hidden),
        )
        mlp = Mlp(
            first=linear([f"{name}.{names.up}"], hidden, inner, act),
            last=linear([f"{name}.{names.down}"], inner, hidden),
        )
        return (
            Residual(norm=None, body=attention, sum_norm=norm(f"{name}.{names.attention_norm}")),
            Residual(norm=None, body=mlp, sum_norm=norm(f"{name}.{names.mlp_norm}")),
        )

    return Model(
        shape=Shape(vocab=config.vocab_size, hidden=hidden, context=context),
        embedding=InputEmbedding(
            table("word", config.vocab_size, hidden),
            segments=table("token_type", segments, hidden) if segments else None,
            positions=(table("position", context, hidden, before=first_position),),
            norm=norm("embeddings.LayerNorm"),
        ),
        blocks=tuple(block(layer) for layer in range(config.num_hidden_layers)),
        head=PoolingHead(),
    )


def build_bert(config: BertConfig, first_position: int = 0) -> Model:
    if config.is_decoder:
        raise unsupported("is_decoder", True)
    return encoder(config, BlockNames(), first_position=first_position, segments=config.type_vocab_size)


def build_roberta(config: RobertaConfig) -> Model:
    return build_bert(config, first_position=config.pad_token_id + 1)


def first_token_classifier(hidden: int, labels: int, first: str, act: str, last: str) -> PoolingHead:
    """Returns the head that takes the first token through the modules `first` and `last`."""
    return PoolingHead("cls", layers=(Dense.named(first, hidden, hidden, act), Dense.named(last, hidden, labels)))


def bert_classifier(config: Any, labels: int) -> PoolingHead:
    return first_token_classifier(config.hidden_size, labels, "pooler.dense", "tanh", "classifier")


def roberta_classifier(config: EncoderConfig, labels: int) -> PoolingHead:
    return first_token_classifier(config.hidden_size, labels, "classifier.dense", "tanh", "classifier.out_proj")


IGNORED_TENSORS = (r"^(pooler|cls|lm_head)\.",)
"""Vectors are taken before the pretraining heads."""

FAMILIES = [
    Family("bert", "BertModel", BertConfig, build_bert, IGNORED_TENSORS, bert_classifier),
    Family("roberta", "RobertaModel", RobertaConfig, build_roberta, IGNORED_TENSORS, roberta_classifier),
    Family("xlm-roberta", "XLMRobertaModel", RobertaConfig, build_roberta, IGNORED_TENSORS, roberta_classifier),
]
