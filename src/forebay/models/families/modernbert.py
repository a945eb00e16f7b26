"""ModernBERT: an encoder with a norm before each body, rotary embeddings, a gated MLP and mostly local attention."""

from typing import Any, Literal

import msgspec

from forebay.models.config import Count, activation, check_layer_types
from forebay.models.families import Family, bert
from forebay.models.layers import Linear, LocalMask, Norm, Rotary, Weight
from forebay.models.model import Block, InputEmbedding, Mlp, Model, Residual, SelfAttention, Shape
from forebay.models.pooling import Dense, LayerNorm, PoolingHead
from forebay.models.rotary import RotaryFields, read_rotary

LayerType = Literal["full_attention", "sliding_attention"]


class ModernBertConfig(msgspec.Struct):
    vocab_size: Count = 50_368
    hidden_size: Count = 768
    intermediate_size: Count = 1152
    num_hidden_layers: Count = 22
    num_attention_heads: Count = 12
    max_position_embeddings: Count = 8192
    hidden_activation: str = "gelu"
    norm_eps: float = 1e-5
    norm_bias: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    local_attention: Count = 128
    global_attn_every_n_layers: Count = 3
    layer_types: list[LayerType] | None = None
    global_rope_theta: float = 160_000
    local_rope_theta: float | None = 10_000
    """With None, the local layers take the global ones' base."""
    rope_parameters: dict[LayerType, dict[str, Any] | None] | None = None
    rope_scaling: dict[str, Any] | None = None
    classifier_pooling: Literal["cls", "mean"] = "cls"
    classifier_bias: bool = False
    classifier_activation: Literal["gelu", "silu", "relu", "tanh"] = "gelu"

    def __post_init__(self) -> None:
        check_layer_types(self.layer_types, self.num_hidden_layers)

    def is_local(self, layer: int) -> bool:
        if self.layer_types:
            return self.layer_types[layer] == "sliding_attention"
        return layer % self.global_attn_every_n_layers != 0

    def rotary(self, local: bool) -> Rotary:
        own = (self.rope_parameters or {}).get("sliding_attention" if local else "full_attention")
        fields = RotaryFields(
            max_position_embeddings=self.max_position_embeddings,
            rope_theta=self.local_rope_theta if local and self.local_rope_theta else self.global_rope_theta,
            rope_parameters=(own or {}) | (self.rope_scaling or {}),
        )
        return read_rotary(fields, self.hidden_size // self.num_attention_heads)[0]


def _norm(config: ModernBertConfig, name: str) -> Norm:
    bias = Weight(f"{name}.bias", (config.hidden_size,)) if config.norm_bias else None
    return Norm(Weight(f"{name}.weight", (config.hidden_size,)), config.norm_eps, bias, centred=True)


def _linear(name: str, inputs: int, outputs: int, bias: bool) -> Linear:
    return Linear((Weight(f"{name}.weight", (outputs, inputs)),), (Weight(f"{name}.bias", (outputs,)),) if bias else ())


def _mlp(config: ModernBertConfig, name: str) -> Mlp:
    hidden = config.hidden_size
    inner = config.intermediate_size

    def halves(tensor: str, *inputs: int) -> tuple[Weight, ...]:
        return Weight(tensor, (inner, *inputs), after=inner), Weight(tensor, (inner, *inputs), before=inner)

    act = activation("hidden_activation", config.hidden_activation)
    biases = halves(f"{name}.Wi.bias") if config.mlp_bias else ()
    return Mlp(
        first=Linear(halves(f"{name}.Wi.weight", hidden), biases, act, gated=True),
        last=_linear(f"{name}.Wo", inner, hidden, config.mlp_bias),
    )


def build_modernbert(config: ModernBertConfig) -> Model:
    hidden = config.hidden_size

    def block(layer: int) -> Block:
        name = f"model.layers.{layer}"
        local = config.is_local(layer)
        mask = LocalMask(config.local_attention // 2) if local else None
        attention = SelfAttention(
            first=_linear(f"{name}.attn.Wqkv", hidden, 3 * hidden, config.attention_bias),
            attention=bert.two_way_attention(
                hidden, config.num_attention_heads, rotary=config.rotary(local), position_bias=mask
            ),
            last=_linear(f"{name}.attn.Wo", hidden, hidden, config.attention_bias),
        )
        return (
            Residual(_norm(config, f"{name}.attn_norm") if layer else None, attention),
            Residual(_norm(config, f"{name}.mlp_norm"), _mlp(config, f"{name}.mlp")),
        )

    return Model(
        shape=Shape(vocab=config.vocab_size, hidden=hidden, context=config.max_position_embeddings),
        embedding=InputEmbedding(bert.table("tok", config.vocab_size, hidden), norm=_norm(config, "embeddings.norm")),
        blocks=tuple(block(layer) for layer in range(config.num_hidden_layers)),
        head=PoolingHead(norm=_norm(config, "model.final_norm")),
    )


def classifier(config: ModernBertConfig, labels: int) -> PoolingHead:
    hidden = config.hidden_size
    norm = _norm(config, "head.norm")
    layers = (
        Dense.named("head.dense", hidden, hidden, config.classifier_activation, config.classifier_bias),
        LayerNorm(norm.gain, norm.eps, norm.bias),
        Dense.named("classifier", hidden, labels),
    )
    return PoolingHead(config.classifier_pooling, layers=layers)


_IGNORED_TENSORS = (r"^(head|decoder)\.",)
"""These are the pretraining head."""

FAMILIES = [Family("modernbert", "ModernBertModel", ModernBertConfig, build_modernbert, _IGNORED_TENSORS, classifier)]
