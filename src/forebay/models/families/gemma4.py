"""Gemma 4: windowed layers, and full ones with wider heads. Every head's query, key and value is normed.

The smaller models give each layer an embedding of its own, and their last layers read the KV of earlier ones. One size
has a mixture of experts beside each MLP. Unlike earlier Gemmas, it stores its gains whole.
"""

from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, Literal

import msgspec

from forebay.models.config import Count, Positive, activation, unsupported
from forebay.models.experts import Routing
from forebay.models.families import Family, gemma4_vision, llama, mixtures
from forebay.models.families.gemma import with_bidirectional_images
from forebay.models.files import parse
from forebay.models.layers import KvSource, Norm, Weight
from forebay.models.mixture import MixtureBesideMlp
from forebay.models.model import Block, Mlp, Model, PerLayerEmbedding, Residual, SelfAttention
from forebay.models.vision import Tower

Natural = Annotated[int, msgspec.Meta(ge=0)]
FULL = "full_attention"
SLIDING = "sliding_attention"
PERIOD = 6
"""Without `layer_types`, the last of every so many layers has full attention."""
DEFAULT_ROPE = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


class LayerOverrides(msgspec.Struct, forbid_unknown_fields=True):
    head_dim: Count | None = None
    num_key_value_heads: Count | None = None


class Gemma4Config(llama.WindowedConfig, kw_only=True):
    vocab_size: Count = 262_144
    hidden_size: Count = 2304
    intermediate_size: Count = 9216
    num_hidden_layers: Count = 30
    num_attention_heads: Count = 8
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    max_position_embeddings: Count = 131_072
    tie_word_embeddings: bool = True
    sliding_window: Count | None = 512
    hidden_activation: str = "gelu_pytorch_tanh"
    final_logit_softcapping: Positive | None = None
    use_bidirectional_attention: Literal["all", "vision"] | None = None
    pad_token_id: Natural | None = 0
    global_head_dim: Count | None = 512
    num_global_key_value_heads: Count | None = None
    per_layer_config: dict[str, LayerOverrides] | None = None
    """Newer configs have this in place of the two fields above."""
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Natural = 0
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: Natural | None = 256
    vocab_size_per_layer_input: Natural = 262_144
    enable_moe_block: bool = False
    num_experts: Count | None = None
    top_k_experts: Count | None = None
    moe_intermediate_size: Count | None = None

    @cached_property
    def kinds(self) -> list[str]:
        """Each layer's type. The last layer has full attention whatever the config says."""
        by_default = [SLIDING if (layer + 1) % PERIOD else FULL for layer in range(self.num_hidden_layers)]
        return [*(self.layer_types or by_default)[:-1], FULL]

    @property
    def layers_with_kv(self) -> int:
        return self.num_hidden_layers - self.num_kv_shared_layers

    def of_layer(self, layer: int) -> llama.LlamaConfig:
        """Returns the config of a Llama that has this layer's sizes and rotary embeddings."""
        kind = self.kinds[layer]
        own = self._overrides(layer)
        is_double_wide = self.use_double_wide_mlp and layer >= self.layers_with_kv
        rope = (self.rope_parameters or DEFAULT_ROPE).get(kind)
        if self.rope_scaling or not isinstance(rope, dict):
            field = "rope_scaling" if self.rope_scaling else "rope_parameters"
            raise unsupported(field, getattr(self, field), f"Give rope_parameters an entry for {kind}.")
        return llama.LlamaConfig(
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            intermediate_size=self.intermediate_size * (2 if is_double_wide else 1),
            num_hidden_layers=self.num_hidden_layers,
            num_attention_heads=self.num_attention_heads,
            num_key_value_heads=own.num_key_value_heads or self.kv_heads,
            head_dim=own.head_dim or self.head_size,
            rms_norm_eps=self.rms_norm_eps,
            tie_word_embeddings=self.tie_word_embeddings,
            max_position_embeddings=self.max_position_embeddings,
            max_model_len=self.max_model_len,
            rope_parameters=rope,
        )

    def _overrides(self, layer: int) -> LayerOverrides:
        if self.per_layer_config is not None:
            for key in self.per_layer_config:
                if not key.isdecimal() or int(key) >= self.num_hidden_layers:
                    raise unsupported("a key of per_layer_config", key, "It must be the index of a layer.")
            return {int(key): own for key, own in self.per_layer_config.items()}.get(layer, LayerOverrides())
        if self.kinds[layer] == SLIDING:
            return LayerOverrides()
        return LayerOverrides(self.global_head_dim, self.num_global_key_value_heads if self.attention_k_eq_v else None)


class Gemma4UnifiedConfig(Gemma4Config, kw_only=True):
    max_position_embeddings: Count = 262_144
    sliding_window: Count | None = 1024
    hidden_size_per_layer_input: Natural | None = 0


def _norm(config: Gemma4Config, layer: int, name: str, width: int | None = None) -> Norm:
    return llama.norm(config, f"model.layers.{layer}.{name}", width)


def _kv_layer(config: Gemma4Config, layer: int) -> int | None:
    """Returns the last layer of the same kind that has KV, if this layer has none."""
    if layer < config.layers_with_kv:
        return None
    kind = config.kinds[layer]
    alike = [earlier for earlier in range(config.layers_with_kv) if config.kinds[earlier] == kind]
    if not alike:
        remedy = f"That leaves no {kind} layer with keys and values, as in a model that only drafts for another."
        raise unsupported("num_kv_shared_layers", config.num_kv_shared_layers, remedy)
    return alike[-1]


def _self_attention(config: Gemma4Config, layer: int) -> SelfAttention:
    own = config.of_layer(layer)
    slides = config.kinds[layer] == SLIDING
    kv_layer = _kv_layer(config, layer)
    fields: dict[str, Any] = {}
    if kv_layer is None:
        fields = {
            "key_norm": _norm(config, layer, "self_attn.k_norm", own.head_size),
            "value_norm_eps": config.rms_norm_eps,
            "kv_source": KvSource.KEYS_AS_VALUES if config.attention_k_eq_v and not slides else KvSource.PROJECTED,
        }
    return llama.self_attention(
        own,
        layer,
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
        kv_layer=kv_layer,
        scale=1.0,
        window=config.sliding_window if slides else None,
        query_norm=_norm(config, layer, "self_attn.q_norm", own.head_size),
        **fields,
    )


def _beside_experts(config: Gemma4Config, layer: int, mlp: Mlp) -> MixtureBesideMlp:
    name = f"model.layers.{layer}"
    hidden = config.hidden_size
    count = config.num_experts
    inner = config.moe_intermediate_size
    if not (count and inner and config.top_k_experts):
        raise unsupported("enable_moe_block", True, "It needs num_experts, top_k_experts and moe_intermediate_size.")
    scales = Weight(f"{name}.router.per_expert_scale", (count,))
    routing = Routing(experts=count, top_k=config.top_k_experts, expert_scales=scales)
    layouts = [mixtures.fused(f"{name}.experts"), mixtures.one_by_one(f"{name}.experts")]
    return MixtureBesideMlp(
        mlp_norm=_norm(config, layer, "pre_feedforward_layernorm"),
        mlp=mlp,
        after_mlp_norm=_norm(config, layer, "post_feedforward_layernorm_1"),
        router_norm=Norm(Weight(f"{name}.router.scale", (hidden,)), config.rms_norm_eps),
        router=mixtures.router([f"{name}.router.proj"], count, hidden, scale=hidden**-0.5),
        experts_norm=_norm(config, layer, "pre_feedforward_layernorm_2"),
        experts=mixtures.experts(routing, layouts, hidden, inner, mlp.first.activation),
        after_experts_norm=_norm(config, layer, "post_feedforward_layernorm_2"),
    )


def _block(config: Gemma4Config, layer: int) -> Block:
    name = f"model.layers.{layer}"
    act = activation("hidden_activation", config.hidden_activation)
    mlp = llama.mlp(config.of_layer(layer), layer, act=act)
    after_norm = _norm(config, layer, "post_feedforward_layernorm")
    parts = [
        Residual(
            norm=_norm(config, layer, "input_layernorm"),
            body=_self_attention(config, layer),
            after_norm=_norm(config, layer, "post_attention_layernorm"),
        )
    ]
    if config.enable_moe_block:
        parts.append(Residual(None, _beside_experts(config, layer, mlp), after_norm))
    else:
        parts.append(Residual(_norm(config, layer, "pre_feedforward_layernorm"), mlp, after_norm))
    width = config.hidden_size_per_layer_input
    if width:
        body = Mlp(
            first=llama.linear(config, config.hidden_size, {f"{name}.per_layer_input_gate": width}, activation=act),
            # The layer's embedding is a sum of two terms over the root of 2. That factor is applied here.
            last=llama.linear(config, width, {f"{name}.per_layer_projection": config.hidden_size}, scale=2**-0.5),
        )
        parts.append(
            Residual(None, body, _norm(config, layer, "post_per_layer_input_norm"), embedding_column=layer * width)
        )
    return *parts[:-1], replace(parts[-1], scale=Weight(f"{name}.layer_scalar", (1,)))


def _per_layer_embedding(config: Gemma4Config, width: int) -> PerLayerEmbedding:
    vocab = config.vocab_size_per_layer_input
    if vocab < config.vocab_size:
        raise unsupported("vocab_size_per_layer_input", vocab, f"It must be at least vocab_size, {config.vocab_size}.")
    padding = config.pad_token_id or 0
    if padding >= vocab:
        raise unsupported("pad_token_id", padding, f"It must be less than vocab_size_per_layer_input, {vocab}.")
    hidden = config.hidden_size
    total = config.num_hidden_layers * width
    return PerLayerEmbedding(
        table=llama.linear(config, total, {"model.embed_tokens_per_layer": vocab}, scale=width**0.5),
        stand_in=padding,
        projection=llama.linear(config, hidden, {"model.per_layer_model_projection": total}, scale=hidden**-0.5),
        norm=llama.norm(config, "model.per_layer_projection_norm", width),
    )


def build_gemma4(config: Gemma4Config) -> Model:
    if config.use_bidirectional_attention == "all":
        raise unsupported("use_bidirectional_attention", "all", "Such a model is an encoder, and cannot generate.")
    model = llama.decoder(
        config.of_layer(config.num_hidden_layers - 1),
        lambda layer: _block(config, layer),
        embedding_scale=config.hidden_size**0.5,
        logits_cap=config.final_logit_softcapping,
    )
    width = config.hidden_size_per_layer_input
    # The published files keep key and value projections in the layers that read another's KV.
    shared = range(config.layers_with_kv, config.num_hidden_layers)
    return replace(
        model,
        per_layer_embedding=_per_layer_embedding(config, width) if width else None,
        ignored_tensors=tuple(rf"^layers\.{layer}\.self_attn\.[kv]_(proj|norm)\." for layer in shared),
    )


def _with_images(model: Model, tower: Tower, fields: dict[str, Any], by_default: str | None) -> Model:
    """Unlike Gemma 3's, the layers with full attention stay causal within an image."""
    if (fields.get("text_config") or {}).get("use_bidirectional_attention", by_default) == "vision":
        model = with_bidirectional_images(model, only_windowed=True)
    return model.with_tower(tower)


def with_tower(model: Model, fields: dict[str, Any]) -> Model:
    tower = gemma4_vision.build_tower(parse(fields, gemma4_vision.Gemma4TowerConfig), model.shape.hidden)
    return _with_images(model, tower, fields, by_default=None)


def with_unified_tower(model: Model, fields: dict[str, Any]) -> Model:
    tower = gemma4_vision.build_unified_tower(parse(fields, gemma4_vision.UnifiedTowerConfig), model.shape.hidden)
    return _with_images(model, tower, fields, by_default="vision")


FAMILIES = [
    Family("gemma4_text", "Gemma4ForCausalLM", Gemma4Config, build_gemma4),
    Family("gemma4", "Gemma4ForConditionalGeneration", Gemma4Config, build_gemma4, with_tower=with_tower),
    Family("gemma4_unified_text", "Gemma4UnifiedForCausalLM", Gemma4UnifiedConfig, build_gemma4),
    Family(
        "gemma4_unified",
        "Gemma4UnifiedForConditionalGeneration",
        Gemma4UnifiedConfig,
        build_gemma4,
        with_tower=with_unified_tower,
    ),
]
