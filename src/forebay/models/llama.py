"""Llama, and the families that differ from it only in biases, windows and head norms: Mistral, Qwen2 and Qwen3.

A default here is the one that transformers applies when config.json leaves the field out.
"""

from typing import Any, ClassVar, Literal

import msgspec

from forebay.models.config import Count, activation, parse, unsupported
from forebay.models.decoder import Block, Decoder
from forebay.models.ops import Attention, Linear, Norm, Shape, Tensor
from forebay.models.rotary import read_rotary


class Llama(msgspec.Struct, kw_only=True):
    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    hidden_act: str = "silu"
    max_position_embeddings: Count = 2048
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False

    norms_heads: ClassVar[bool] = False

    def biases(self) -> tuple[bool, bool, bool]:
        """Whether the QKV, the attention output and the MLP projections have biases."""
        return self.attention_bias, self.attention_bias, self.mlp_bias

    def window(self, layer: int) -> int | None:
        return None

    @classmethod
    def build(cls, config: dict[str, Any]) -> Decoder:
        c = parse(config, cls)
        hidden, inner, heads = c.hidden_size, c.intermediate_size, c.num_attention_heads
        kv_heads, size = c.num_key_value_heads or heads, c.head_dim or hidden // heads
        if heads % kv_heads:
            raise unsupported("num_key_value_heads", kv_heads, f"It must divide num_attention_heads, {heads}.")
        rotary, context = read_rotary(config, size, c.max_position_embeddings)
        act = activation("hidden_act", c.hidden_act)
        qkv_bias, out_bias, mlp_bias = c.biases()

        # Keys and values that several heads share are 2% of SmolLM2, and make 40% of its divergence at four bits.
        sensitive = ("embed_tokens" if c.tie_word_embeddings else "lm_head", *("k_proj", "v_proj") * (kv_heads < heads))

        def norm(name: str, width: int = hidden) -> Norm:
            return Norm(Tensor(f"{name}.weight", (width,)), c.rms_norm_eps)

        def linear(inputs: int, outputs: dict[str, int], bias: bool = False, **options: Any) -> Linear:
            weights = tuple(
                Tensor(f"{name}.weight", (count, inputs), sensitive=name.endswith(sensitive))
                for name, count in outputs.items()
            )
            biases = tuple(Tensor(f"{name}.bias", (count,)) for name, count in outputs.items() if bias)
            return Linear(weights, biases, **options)

        def block(layer: int) -> Block:
            name = f"model.layers.{layer}"
            attn, mlp = f"{name}.self_attn", f"{name}.mlp"
            qkv = {f"{attn}.q_proj": heads * size, f"{attn}.k_proj": kv_heads * size, f"{attn}.v_proj": kv_heads * size}
            up = {f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}
            head_norms = [norm(f"{attn}.{part}_norm", size) for part in "qk" if c.norms_heads]
            return Block(
                attention_norm=norm(f"{name}.input_layernorm"),
                qkv=linear(hidden, qkv, qkv_bias),
                attention=Attention(layer, size**-0.5, rotary, c.window(layer), *head_norms),
                out=linear(heads * size, {f"{attn}.o_proj": hidden}, out_bias),
                mlp_norm=norm(f"{name}.post_attention_layernorm"),
                up=linear(hidden, up, mlp_bias, activation=act, gated=True),
                down=linear(inner, {f"{mlp}.down_proj": hidden}, mlp_bias),
            )

        tokens = linear(hidden, {"model.embed_tokens": c.vocab_size})
        return Decoder(
            shape=Shape(c.vocab_size, c.num_hidden_layers, heads, kv_heads, size, context, hidden),
            tokens=tokens,
            blocks=tuple(map(block, range(c.num_hidden_layers))),
            norm=norm("model.norm"),
            head=tokens if c.tie_word_embeddings else linear(hidden, {"lm_head": c.vocab_size}),
        )


class Mistral(Llama, kw_only=True):
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131_072
    sliding_window: Count | None = 4096
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def __post_init__(self) -> None:
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError(f"layer_types must list all {self.num_hidden_layers} layers")

    def biases(self) -> tuple[bool, bool, bool]:
        return False, False, False

    def window(self, layer: int) -> int | None:
        return None if self.layer_types and self.layer_types[layer] == "full_attention" else self.sliding_window


class Qwen2(Mistral, kw_only=True):
    num_key_value_heads: Count | None = 32
    max_position_embeddings: Count = 32_768
    use_sliding_window: bool = False
    max_window_layers: int = 28

    def biases(self) -> tuple[bool, bool, bool]:
        return True, False, False

    def window(self, layer: int) -> int | None:
        if self.use_sliding_window and (self.layer_types or layer >= self.max_window_layers):
            return super().window(layer)
        return None


class Qwen3(Qwen2, kw_only=True):
    head_dim: Count | None = 128

    norms_heads: ClassVar[bool] = True

    def biases(self) -> tuple[bool, bool, bool]:
        return self.attention_bias, self.attention_bias, False
