"""The kinds of `mmproj` file that Forebay runs. Such a file holds a model's vision tower.

llama.cpp calls the kind a projector type. As an `Architecture` does for the text model, a `ProjectorType` maps the
file's metadata and tensors back to the checkpoint's.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from forebay.models.preprocessor import QWEN_MAX_PIXELS, QWEN_MIN_PIXELS, tiling_settings
from forebay.models.weights.gguf.architectures.base import Indices, Json, Source, less_one
from forebay.models.weights.gguf.index import StoredTensor

Stored = Mapping[str, StoredTensor]
Sources = Mapping[str, str | Source]
"""A checkpoint's tensors or modules, each with its name in the file. On both sides, # stands for a layer's number."""


@dataclass(frozen=True, kw_only=True)
class ProjectorType:
    model_types: dict[str, str]
    """For each type of text model that it suits, the type of the whole model."""
    markers: tuple[str, ...]
    """Tokens that the text model's vocabulary must have."""
    settings: Callable[[Json, Stored, Json], Json]
    """Given the keys under clip.vision, the tensors and the text model's config, it returns the config's new fields."""
    sources: Callable[[Json, Stored], Sources]
    """It is given the whole config and the tensors."""
    preprocessor: Callable[[Json], Json] = lambda keys: {}
    """It returns the fields of preprocessor_config.json, beyond the mean and the deviation."""
    stand_ins: dict[str, tuple[str, str]] = field(default_factory=dict)
    """A field of tokenizer_config.json, with its usual token and the one to take if the vocabulary lacks that."""


def _within(module: str, sources: Sources) -> dict[str, str | Source]:
    return {f"{module}.{name}": source for name, source in sources.items()}


def _blocks(module: str, names: dict[str, str]) -> dict[str, str | Source]:
    return {f"{module}.#.{name}": f"v.blk.#.{stored}" for name, stored in names.items()}


def _siglip_config(keys: Json, stored: Stored) -> Json:
    return {
        "hidden_size": keys["embedding_length"],
        # The converter guesses feed_forward_length for a config that leaves it out.
        "intermediate_size": stored["v.blk.0.ffn_up.weight"].size // keys["embedding_length"],
        "num_hidden_layers": keys["block_count"],
        "num_attention_heads": keys["attention.head_count"],
        "image_size": keys["image_size"],
        "patch_size": keys["patch_size"],
        "layer_norm_eps": keys["attention.layer_norm_epsilon"],
    }


def _siglip_sources(module: str, config: Json, stored: Stored) -> dict[str, str | Source]:
    """Older files have the names of the MLP's two layers swapped."""
    is_swapped = stored["v.blk.0.ffn_up.weight"].shape[-1] != config["vision_config"]["hidden_size"]
    block = {f"self_attn.{name}_proj": f"attn_{name}" for name in ("q", "k", "v", "out")}
    block |= {"layer_norm1": "ln1", "layer_norm2": "ln2"}
    block |= dict(
        zip(("mlp.fc2", "mlp.fc1") if is_swapped else ("mlp.fc1", "mlp.fc2"), ("ffn_up", "ffn_down"), strict=True)
    )
    outside = {
        "embeddings.patch_embedding": "v.patch_embd",
        "embeddings.position_embedding": "v.position_embd",
        "post_layernorm": "v.post_ln",
    }
    return _within(module, outside | _blocks("encoder.layers", block))


def _idefics3_settings(keys: Json, stored: Stored, text: Json) -> Json:
    return {"vision_config": _siglip_config(keys, stored), "scale_factor": keys["projector.scale_factor"]}


def _idefics3_sources(config: Json, stored: Stored) -> Sources:
    return _siglip_sources("vision_model", config, stored) | {"connector.modality_projection.proj": "mm.model.fc"}


def _idefics3_preprocessor(keys: Json) -> Json:
    return tiling_settings(keys["image_size"], keys.get("preproc_image_size"))


def _gemma3_settings(keys: Json, stored: Stored, text: Json) -> Json:
    side = keys["image_size"] // keys["patch_size"] // keys.get("projector.scale_factor", 4)
    return {"vision_config": _siglip_config(keys, stored), "mm_tokens_per_image": side**2}


def _gemma3_sources(config: Json, stored: Stored) -> Sources:
    return _siglip_sources("vision_tower", config, stored) | {
        "multi_modal_projector.mm_soft_emb_norm": Source(("mm.soft_emb_norm",), values=less_one),
        "multi_modal_projector.mm_input_projection_weight": Source(("mm.input_projection.weight",), transposed=True),
    }


def _qwen_settings(keys: Json, stored: Stored, text: Json) -> Json:
    vision = {
        "depth": keys["block_count"],
        "hidden_size": keys["embedding_length"],
        "intermediate_size": keys["feed_forward_length"],
        "num_heads": keys["attention.head_count"],
        "patch_size": keys["patch_size"],
        "spatial_merge_size": keys.get("spatial_merge_size", 2),
        "num_position_embeddings": stored["v.position_embd.weight"].shape[0],
        "deepstack_visual_indexes": np.flatnonzero(keys.get("is_deepstack_layers", [])).tolist(),
    }
    return {"vision_config": vision}


def _frames_within_channels(config: Json, count: int) -> Indices:
    """A checkpoint has both frames within each channel. A file has a tensor for each frame."""
    return np.arange(count).reshape(2, 3, -1).swapaxes(0, 1).ravel()


def _qwen_sources(config: Json, stored: Stored) -> Sources:
    block = {"norm1": "ln1", "norm2": "ln2", "attn.qkv": "attn_qkv", "attn.proj": "attn_out"}
    block |= {"mlp.linear_fc1": "ffn_up", "mlp.linear_fc2": "ffn_down"}
    sources: dict[str, str | Source] = {
        **_blocks("blocks", block),
        "patch_embed.proj.weight": Source(
            ("v.patch_embd.weight",), beside="v.patch_embd.weight.1", columns=_frames_within_channels
        ),
        "patch_embed.proj.bias": "v.patch_embd.bias",
        "pos_embed": "v.position_embd",
        "merger.norm": "v.post_ln",
        "merger.linear_fc1": "mm.0",
        "merger.linear_fc2": "mm.2",
    }
    for level, layer in enumerate(config["vision_config"]["deepstack_visual_indexes"]):
        for name in ("norm", "linear_fc1", "linear_fc2"):
            sources[f"deepstack_merger_list.{level}.{name}"] = f"v.deepstack.{layer}.{name.removeprefix('linear_')}"
    return _within("visual", sources)


def _qwen_preprocessor(keys: Json) -> Json:
    """Few files record the range of sizes."""
    return {
        "min_pixels": keys.get("image_min_pixels", QWEN_MIN_PIXELS),
        "max_pixels": keys.get("image_max_pixels", QWEN_MAX_PIXELS),
    }


def _gemma4_settings(keys: Json, stored: Stored, text: Json) -> Json:
    """No key says whether an image's tokens see each other. They do, except in the models with per-layer inputs."""
    head_size = stored["v.blk.0.attn_q_norm.weight"].size
    vision = {
        "hidden_size": keys["embedding_length"],
        "intermediate_size": keys["feed_forward_length"],
        "num_hidden_layers": keys["block_count"],
        "num_attention_heads": keys["attention.head_count"],
        "num_key_value_heads": stored["v.blk.0.attn_k.weight"].shape[0] // head_size,
        "head_dim": head_size,
        "rms_norm_eps": keys["attention.layer_norm_epsilon"],
        "patch_size": keys["patch_size"],
        "pooling_kernel_size": keys.get("projector.scale_factor", 3),
        "position_embedding_size": stored["v.position_embd.weight"].shape[1],
        "use_clipped_linears": "v.blk.0.attn_q.input_max" in stored,
        "standardize": "v.std_bias" in stored,
    }
    both_ways = None if text["hidden_size_per_layer_input"] else "vision"
    return {"vision_config": vision, "text_config": {"use_bidirectional_attention": both_ways}}


def _channels_last(config: Json, count: int) -> Indices:
    """A checkpoint has a patch's values pixel by pixel, and a file has them channel by channel."""
    return np.arange(count).reshape(3, -1).T.ravel()


_GEMMA4_PROJECTION = {"embed_vision.embedding_projection": "mm.input_projection"}


def _gemma4_sources(config: Json, stored: Stored) -> Sources:
    products = {f"self_attn.{name}_proj": f"attn_{name}" for name in "qkv"} | {"self_attn.o_proj": "attn_out"}
    products |= {f"mlp.{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")}
    norms = {
        "input_layernorm": "ln1",
        "post_attention_layernorm": "attn_post_norm",
        "pre_feedforward_layernorm": "ln2",
        "post_feedforward_layernorm": "ffn_post_norm",
        "self_attn.q_norm": "attn_q_norm",
        "self_attn.k_norm": "attn_k_norm",
    }
    # A product's module holds the bounds of its clamps, and an inner module holds its matrix.
    matrices = {f"{module}.linear": name for module, name in products.items()}
    sources: Sources = {
        **_blocks("encoder.layers", products | matrices | norms),
        "patch_embedder.input_proj": Source(("v.patch_embd",), columns=_channels_last),
        "patch_embedder.position_embedding_table": "v.position_embd.weight",
        "std_bias": "v.std_bias",
        "std_scale": "v.std_scale",
    }
    return _within("vision_tower", sources) | _GEMMA4_PROJECTION


def _unified_settings(keys: Json, stored: Stored, text: Json) -> Json:
    vision = {
        "patch_size": keys["patch_size"],
        "pooling_kernel_size": keys.get("projector.scale_factor", 3),
        "mm_embed_dim": keys["embedding_length"],
        "mm_posemb_size": stored["v.position_embd.weight"].shape[1],
        "rms_norm_eps": keys["attention.layer_norm_epsilon"],
    }
    return {"vision_config": vision}


def _axes_interleaved(config: Json, count: int) -> Indices:
    """A checkpoint alternates the embeddings of columns and rows. A file has all of the columns' first."""
    return np.arange(count).reshape(2, -1).T.ravel()


def _unified_sources(config: Json, stored: Stored) -> Sources:
    sources: Sources = {
        "patch_ln1": Source(("v.patch_norm.1",), rows=_channels_last),
        "patch_dense.weight": Source(("v.patch_embd.weight",), columns=_channels_last),
        "patch_dense.bias": "v.patch_embd.bias",
        "patch_ln2": "v.patch_norm.2",
        "pos_norm": "v.patch_norm.3",
        "pos_embedding": Source(("v.position_embd.weight",), rows=_axes_interleaved),
    }
    return _within("embed_vision", sources) | _GEMMA4_PROJECTION


_GEMMA4_MARKERS = "<|image>", "<|image|>", "<image|>"
PROJECTOR_TYPES = {
    "idefics3": ProjectorType(
        model_types={"llama": "idefics3"},
        markers=("<image>", "<fake_token_around_image>"),
        settings=_idefics3_settings,
        sources=_idefics3_sources,
        preprocessor=_idefics3_preprocessor,
    ),
    "qwen3vl_merger": ProjectorType(
        model_types={
            "qwen3_vl": "qwen3_vl",
            "qwen3_vl_moe": "qwen3_vl_moe",
            "qwen3_5_text": "qwen3_5",
            "qwen3_5_moe_text": "qwen3_5_moe",
        },
        markers=("<|image_pad|>",),
        settings=_qwen_settings,
        sources=_qwen_sources,
        preprocessor=_qwen_preprocessor,
    ),
    "gemma3": ProjectorType(
        model_types={"gemma3_text": "gemma3"},
        markers=("<start_of_image>", "<end_of_image>"),
        settings=_gemma3_settings,
        sources=_gemma3_sources,
        # The converter may cut the vocabulary just before that token. Its embedding is never read, so any will do.
        stand_ins={"image_token": ("<image_soft_token>", "<pad>")},
    ),
    "gemma4v": ProjectorType(
        model_types={"gemma4_text": "gemma4"},
        markers=_GEMMA4_MARKERS,
        settings=_gemma4_settings,
        sources=_gemma4_sources,
    ),
    "gemma4uv": ProjectorType(
        model_types={"gemma4_text": "gemma4_unified"},
        markers=_GEMMA4_MARKERS,
        settings=_unified_settings,
        sources=_unified_sources,
    ),
}


def projector_type_name(metadata: Json) -> str:
    """A file that also holds an audio encoder has a key for each of the two."""
    return str(metadata.get("clip.vision.projector_type") or metadata.get("clip.projector_type"))
