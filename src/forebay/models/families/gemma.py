"""Gemma 2 and 3: Llama with a norm after each body too, gains that are stored less one, and mostly windowed layers.

Gemma 3 also norms each head's queries and keys, and its windowed layers have rotary frequencies of their own.
Its vision tower is SigLIP's, and a token's embedding is a projection of the mean of its patches.
EmbeddingGemma is Gemma 3 with attention in both directions, and each window split between the two sides.
"""

from collections.abc import Callable
from dataclasses import replace
from math import isqrt
from typing import Any

import msgspec

from forebay.models.config import Count, Positive, activation, unsupported
from forebay.models.families import Family, llama, towers
from forebay.models.files import parse
from forebay.models.layers import Linear, LocalMask, Norm, Weight
from forebay.models.model import Block, Model, Residual, SelfAttention
from forebay.models.rotary import RotaryFields, read_rotary
from forebay.models.vision import Connector, Projector, Tower


class Gemma2Config(llama.WindowedConfig, kw_only=True):
    """Even the sizes have defaults, since the larger models' configs leave out those that equal them."""

    vocab_size: Count = 256_000
    hidden_size: Count = 2304
    intermediate_size: Count = 9216
    num_hidden_layers: Count = 26
    num_attention_heads: Count = 8
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    max_position_embeddings: Count = 8192
    tie_word_embeddings: bool = True
    hidden_activation: str = "gelu_pytorch_tanh"
    query_pre_attn_scalar: Positive = 256
    attn_logit_softcapping: Positive | None = 50
    final_logit_softcapping: Positive | None = 30


class Gemma3Config(Gemma2Config, kw_only=True):
    vocab_size: Count = 262_208
    max_position_embeddings: Count = 131_072
    attn_logit_softcapping: Positive | None = None
    final_logit_softcapping: Positive | None = None
    sliding_window_pattern: Count = 6
    rope_theta: float = 1e6
    rope_local_base_freq: float = 1e4
    use_bidirectional_attention: bool | None = False

    def __post_init__(self) -> None:
        """Moves the windowed layers' rotary settings to `local_rotary`, and leaves those of the other layers."""
        super().__post_init__()
        by_layer_type = self.rope_parameters or {}
        local = {
            "rope_theta": self.rope_local_base_freq,
            "rope_parameters": by_layer_type.get("sliding_attention"),
            "max_position_embeddings": self.max_position_embeddings,
            "max_model_len": self.max_model_len,
        }
        self.local_rotary = msgspec.convert(local, RotaryFields)
        self.rope_parameters = msgspec.convert(by_layer_type.get("full_attention"), dict[str, Any] | None)
        if self.use_bidirectional_attention and self.attn_logit_softcapping:
            raise ValueError("use_bidirectional_attention cannot be combined with attn_logit_softcapping")
        if self.rope_scaling:  # In this family alone, the scaling adds to the parameters and does not replace them.
            self.rope_scaling = (self.rope_parameters or {}) | self.rope_scaling


class Gemma3TowerConfig(towers.MultimodalConfig, kw_only=True):
    vision_config: towers.SiglipConfig
    mm_tokens_per_image: Count = 256


def _norm(config: Gemma2Config, layer: int, name: str, width: int | None = None) -> Norm:
    return llama.norm(config, f"model.layers.{layer}.{name}", width, base=1.0)


def _window(config: Gemma2Config, layer: int, period: int) -> int | None:
    """Returns the layer's window. By default the last of every `period` layers has none."""
    return config.window(layer, slides_by_default=(layer + 1) % period != 0)


def _block(config: Gemma2Config, layer: int, /, **attention_fields: Any) -> Block:
    attention = llama.self_attention(
        config,
        layer,
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
        scale=config.query_pre_attn_scalar**-0.5,
        cap=config.attn_logit_softcapping,
        **attention_fields,
    )
    mlp = llama.mlp(config, layer, act=activation("hidden_activation", config.hidden_activation))
    return (
        Residual(
            norm=_norm(config, layer, "input_layernorm"),
            body=attention,
            after_norm=_norm(config, layer, "post_attention_layernorm"),
        ),
        Residual(
            norm=_norm(config, layer, "pre_feedforward_layernorm"),
            body=mlp,
            after_norm=_norm(config, layer, "post_feedforward_layernorm"),
        ),
    )


def _decoder(config: Gemma2Config, block: Callable[[int], Block]) -> Model:
    return llama.decoder(
        config, block, embedding_scale=config.hidden_size**0.5, norm_base=1.0, logits_cap=config.final_logit_softcapping
    )


def build_gemma2(config: Gemma2Config) -> Model:
    def block(layer: int) -> Block:
        return _block(config, layer, window=_window(config, layer, period=2))

    return _decoder(config, block)


def build_gemma3(config: Gemma3Config) -> Model:
    def block(layer: int) -> Block:
        window = _window(config, layer, config.sliding_window_pattern)
        rotary, _ = read_rotary(config.local_rotary, config.head_size) if window else config.rotary_and_context
        visibility: dict[str, Any] = {"window": window}
        if config.use_bidirectional_attention:  # No later step reads the KV, so every layer overwrites that of layer 0.
            mask = LocalMask(window // 2) if window else None
            visibility = {"causal": False, "position_bias": mask, "layer": 0}
        return _block(
            config,
            layer,
            rotary=rotary,
            query_norm=_norm(config, layer, "self_attn.q_norm", config.head_size),
            key_norm=_norm(config, layer, "self_attn.k_norm", config.head_size),
            **visibility,
        )

    return _decoder(config, block)


def with_bidirectional_images(model: Model, only_windowed: bool = False) -> Model:
    """Returns the model with an image's tokens seeing each other in every layer, or only in those with a window."""

    def changed(residual: Residual) -> Residual:
        body = residual.body
        if not isinstance(body, SelfAttention) or (only_windowed and body.attention.window is None):
            return residual
        return replace(residual, body=replace(body, attention=replace(body.attention, bidirectional_images=True)))

    return replace(model, blocks=tuple(tuple(map(changed, block)) for block in model.blocks))


def with_gemma3_tower(model: Model, fields: dict[str, Any]) -> Model:
    config = parse(fields, Gemma3TowerConfig)
    vision = config.vision_config
    tokens = config.mm_tokens_per_image
    merge = vision.side // isqrt(tokens)
    if tokens * merge**2 != vision.side**2:
        remedy = f"It must be a square whose side divides the {vision.side} patches on an image's side."
        raise unsupported("mm_tokens_per_image", tokens, remedy)
    name = "model.vision_tower"
    width = vision.hidden_size
    gain = Weight("model.multi_modal_projector.mm_soft_emb_norm.weight", (width,))
    projection = Weight(
        "model.multi_modal_projector.mm_input_projection_weight",
        (model.shape.hidden, width),
        transposed=True,
        quantizable=False,
    )
    connector = Connector(
        after=vision.num_hidden_layers,
        norm=towers.siglip_norm(vision, name),
        averages=True,
        projector=Projector(Norm(gain, vision.layer_norm_eps, base=1.0), (Linear((projection,)),)),
    )
    tower = Tower(
        patch=vision.patch_size,
        merge=merge,
        max_tokens=tokens,
        embedding=towers.siglip_embedding(vision, name, config.pixel_scaling),
        blocks=towers.siglip_blocks(vision, name),
        connectors=(connector,),
    )
    return with_bidirectional_images(model).with_tower(tower)


FAMILIES = [
    Family("gemma2", "Gemma2ForCausalLM", Gemma2Config, build_gemma2),
    Family("gemma3_text", "Gemma3ForCausalLM", Gemma3Config, build_gemma3),
    Family("gemma3", "Gemma3ForConditionalGeneration", Gemma3Config, build_gemma3, with_tower=with_gemma3_tower),
]
