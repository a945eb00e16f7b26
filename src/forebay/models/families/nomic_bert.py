"""Nomic's BERT: rotary embeddings in place of a table of positions, a gated MLP, and no biases in its products.

The published checkpoints have the names of Nomic's own code, in config.json and in the weights. transformers has
others, and both are read.
"""

from typing import Any

from forebay.models.config import Count, activation, unsupported
from forebay.models.families import Family, bert
from forebay.models.layers import Linear, Norm, Weight
from forebay.models.model import Block, InputEmbedding, Mlp, Model, Residual, SelfAttention, Shape
from forebay.models.pooling import PoolingHead
from forebay.models.rotary import RotaryFields, read_rotary

_OLDER_FIELDS = {
    "n_embd": "hidden_size",
    "n_inner": "intermediate_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "layer_norm_epsilon": "layer_norm_eps",
    "rotary_emb_base": "rope_theta",
    "max_trained_positions": "max_position_embeddings",
}
_FIXED_FIELDS: dict[str, object] = {
    "activation_function": "swiglu",
    "causal": False,
    "mlp_fc1_bias": False,
    "mlp_fc2_bias": False,
    "moe_every_n_layers": 0,
    "parallel_block": False,
    "prenorm": False,
    "qkv_proj_bias": False,
    "rotary_emb_fraction": 1,
    "rotary_emb_interleaved": False,
    "rotary_emb_scale_base": None,
    "use_rms_norm": False,
}
"""Options of Nomic's code that transformers lacks too, each with the value that the published models have."""


class NomicBertConfig(RotaryFields, kw_only=True):
    vocab_size: Count = 30_528
    hidden_size: Count = 768
    intermediate_size: Count = 3072
    num_hidden_layers: Count = 12
    num_attention_heads: Count = 12
    head_dim: Count | None = None
    type_vocab_size: Count = 2
    hidden_act: str = "silu"
    layer_norm_eps: float = 1e-12
    rope_theta: float = 1000


def _prepare_config(config: dict[str, Any]) -> dict[str, Any]:
    for field, fixed in _FIXED_FIELDS.items():
        if config.get(field) not in (None, fixed):
            raise unsupported(field, config[field])
    return {new: config[old] for old, new in _OLDER_FIELDS.items() if config.get(old)} | config


def _weight(name: str, other_name: str, shape: tuple[int, ...], before: int = 0, after: int = 0) -> Weight:
    """Returns a weight by Nomic's name and transformers'. Only Nomic's layout cuts it from a larger tensor."""
    return Weight(name, shape, before=before, after=after, layouts=(Weight(other_name, shape),))


def build_nomic_bert(config: NomicBertConfig) -> Model:
    hidden = config.hidden_size
    inner = config.intermediate_size
    heads = config.num_attention_heads
    head_size = config.head_dim or hidden // heads
    width = heads * head_size
    rotary, context = read_rotary(config, head_size)
    act = activation("hidden_act", config.hidden_act)

    def norm(name: str, other: str) -> Norm:
        gain, bias = (_weight(f"{name}.{part}", f"{other}.{part}", (hidden,)) for part in ("weight", "bias"))
        return Norm(gain, config.layer_norm_eps, bias)

    def block(layer: int) -> Block:
        name = f"encoder.layers.{layer}"
        other = f"layers.{layer}"

        def matrix(module: str, other_module: str, shape: tuple[int, int], before: int = 0, after: int = 0) -> Weight:
            return _weight(f"{name}.{module}.weight", f"{other}.{other_module}.weight", shape, before, after)

        qkv = tuple(
            matrix("attn.Wqkv", f"self_attn.{part}_proj", (width, hidden), index * width, (2 - index) * width)
            for index, part in enumerate("qkv")
        )
        attention = SelfAttention(
            first=Linear(qkv),
            attention=bert.two_way_attention(hidden, heads, head_size, rotary=rotary),
            last=Linear((matrix("attn.out_proj", "self_attn.o_proj", (hidden, width)),)),
        )
        gate = matrix("mlp.fc12", "mlp.gate_proj", (inner, hidden))
        up = matrix("mlp.fc11", "mlp.up_proj", (inner, hidden))
        mlp = Mlp(
            first=Linear((gate, up), activation=act, gated=True),
            last=Linear((matrix("mlp.fc2", "mlp.down_proj", (hidden, inner)),)),
        )
        return (
            Residual(norm=None, body=attention, sum_norm=norm(f"{name}.norm1", f"{other}.post_attention_layernorm")),
            Residual(norm=None, body=mlp, sum_norm=norm(f"{name}.norm2", f"{other}.post_mlp_layernorm")),
        )

    return Model(
        shape=Shape(vocab=config.vocab_size, hidden=hidden, context=context),
        embedding=InputEmbedding(
            bert.table("word", config.vocab_size, hidden),
            segments=bert.table("token_type", config.type_vocab_size, hidden),
            norm=norm("emb_ln", "embeddings.LayerNorm"),
        ),
        blocks=tuple(block(layer) for layer in range(config.num_hidden_layers)),
        head=PoolingHead(),
    )


FAMILIES = [
    Family(
        "nomic_bert",
        "NomicBertModel",
        NomicBertConfig,
        build_nomic_bert,
        bert.IGNORED_TENSORS,
        bert.bert_classifier,
        prepare_config=_prepare_config,
    )
]
