"""The settings and builders that the families' vision towers share, and SigLIP's tower, which several of them use."""

from math import prod
from typing import Any

import msgspec

from forebay.models.config import Count, activation, unsupported
from forebay.models.families import Family
from forebay.models.layers import Attention, KvSource, Linear, Norm, Weight, layer_norm
from forebay.models.model import KvProjection, Mlp, Residual, SelfAttention
from forebay.models.vision import PatchEmbedding, PixelScaling, SquarePositions, TowerBlock

CHANNELS = 3


class MultimodalConfig(msgspec.Struct, kw_only=True):
    """The base of the struct that a family's `with_tower` parses. The registry adds these fields to config.json's."""

    max_view_tokens: Count
    """The most tokens that a view may have. A tower whose views have one size ignores this."""
    pixel_scaling: PixelScaling
    """What the image processor does to a pixel's bytes."""


class SiglipConfig(msgspec.Struct, kw_only=True):
    hidden_size: Count = 768
    intermediate_size: Count = 3072
    num_hidden_layers: Count = 12
    num_attention_heads: Count = 12
    image_size: Count = 224
    patch_size: Count = 16
    hidden_act: str = "gelu_pytorch_tanh"
    layer_norm_eps: float = 1e-6

    @property
    def side(self) -> int:
        """The patches on a view's side."""
        return self.image_size // self.patch_size


def linear(inputs: int, outputs: dict[str, int], bias: bool = True, **fields: Any) -> Linear:
    """Returns one product over the modules that `outputs` names and sizes. `fields` are further fields of `Linear`."""
    weights = tuple(Weight(f"{name}.weight", (count, inputs), quantizable=False) for name, count in outputs.items())
    biases = tuple(Weight(f"{name}.bias", (count,)) for name, count in outputs.items()) if bias else ()
    return Linear(weights, biases, **fields)


def convolution(name: str, stored_shape: tuple[int, ...]) -> Linear:
    """Returns a convolution whose stride is its size, as the product that it is."""
    outputs, *kernel = stored_shape
    weight = Weight(f"{name}.weight", (outputs, prod(kernel)), quantizable=False, stored_shape=stored_shape)
    return Linear((weight,), (Weight(f"{name}.bias", (outputs,)),))


def attention(block: int, heads: int, head_size: int, **fields: Any) -> Attention:
    """Returns the attention of a tower's block. `fields` set or replace fields of `Attention`."""
    defaults: dict[str, Any] = {"kv_heads": heads, "scale": head_size**-0.5, "kv_source": KvSource.EARLIER_LAYER}
    return Attention(layer=block % 2, heads=heads, head_size=head_size, causal=False, **defaults | fields)


def siglip_embedding(config: SiglipConfig, name: str, scaling: PixelScaling) -> PatchEmbedding:
    width, patch = config.hidden_size, config.patch_size
    return PatchEmbedding(
        scaling=scaling,
        linear=convolution(f"{name}.embeddings.patch_embedding", (width, CHANNELS, patch, patch)),
        positions=SquarePositions(Weight(f"{name}.embeddings.position_embedding.weight", (config.side**2, width))),
    )


def siglip_blocks(config: SiglipConfig, name: str) -> tuple[TowerBlock, ...]:
    if config.hidden_size % config.num_attention_heads:
        remedy = f"It must divide the tower's hidden_size, {config.hidden_size}."
        raise unsupported("vision_config.num_attention_heads", config.num_attention_heads, remedy)
    layers = range(config.num_hidden_layers)
    return tuple(_siglip_block(config, f"{name}.encoder.layers.{layer}", layer) for layer in layers)


def siglip_norm(config: SiglipConfig, name: str) -> Norm:
    """Returns the norm that follows the last block."""
    return layer_norm(f"{name}.post_layernorm", config.hidden_size, config.layer_norm_eps)


def _siglip_block(config: SiglipConfig, name: str, layer: int) -> TowerBlock:
    width, inner = config.hidden_size, config.intermediate_size
    first_norm, second_norm = (layer_norm(f"{name}.layer_norm{each}", width, config.layer_norm_eps) for each in (1, 2))
    heads = attention(layer, config.num_attention_heads, width // config.num_attention_heads)
    keys_and_values = linear(width, {f"{name}.self_attn.k_proj": width, f"{name}.self_attn.v_proj": width})
    mixer = SelfAttention(
        first=linear(width, {f"{name}.self_attn.q_proj": width}),
        attention=heads,
        last=linear(width, {f"{name}.self_attn.out_proj": width}),
    )
    mlp = Mlp(
        first=linear(width, {f"{name}.mlp.fc1": inner}, activation=activation("hidden_act", config.hidden_act)),
        last=linear(inner, {f"{name}.mlp.fc2": width}),
    )
    return TowerBlock(
        KvProjection(first_norm, keys_and_values, heads), (Residual(first_norm, mixer), Residual(second_norm, mlp))
    )


FAMILIES: list[Family] = []
