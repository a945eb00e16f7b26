"""DistilBERT: BERT without segments, and with other names for its modules and its config's fields."""

import msgspec

from forebay.models.config import Count, activation
from forebay.models.families import Family, bert
from forebay.models.model import Model
from forebay.models.pooling import PoolingHead

_NAMES = bert.BlockNames(
    blocks="transformer.layer",
    qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
    attention_output="attention.out_lin",
    attention_norm="sa_layer_norm",
    up="ffn.lin1",
    down="ffn.lin2",
    mlp_norm="output_layer_norm",
)


class DistilBertConfig(msgspec.Struct):
    """`sinusoidal_pos_embds` is not among these, since the checkpoint stores the table that it gives."""

    vocab_size: Count = 30_522
    dim: Count = 768
    hidden_dim: Count = 3072
    n_layers: Count = 6
    n_heads: Count = 12
    max_position_embeddings: Count = 512
    activation: str = "gelu"


def build_distilbert(config: DistilBertConfig) -> Model:
    activation("activation", config.activation)  # This refuses an unknown one under the field's own name.
    as_bert = bert.EncoderConfig(
        vocab_size=config.vocab_size,
        hidden_size=config.dim,
        intermediate_size=config.hidden_dim,
        num_hidden_layers=config.n_layers,
        num_attention_heads=config.n_heads,
        max_position_embeddings=config.max_position_embeddings,
        hidden_act=config.activation,
    )
    return bert.encoder(as_bert, _NAMES)


def classifier(config: DistilBertConfig, labels: int) -> PoolingHead:
    return bert.first_token_classifier(config.dim, labels, "pre_classifier", "relu", "classifier")


_IGNORED_TENSORS = (r"^vocab_(transform|layer_norm|projector)\.",)
"""These are the pretraining head."""

FAMILIES = [Family("distilbert", "DistilBertModel", DistilBertConfig, build_distilbert, _IGNORED_TENSORS, classifier)]
