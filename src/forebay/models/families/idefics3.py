"""Idefics3 and SmolVLM: Llama behind a SigLIP tower. A token's embedding is a projection of its patches end to end."""

from typing import Any

import msgspec

from forebay.models.config import Count, unsupported
from forebay.models.families import Family, llama, towers
from forebay.models.files import parse
from forebay.models.model import Model
from forebay.models.vision import Connector, Projector, Tower

TOWER = "model.vision_model"


class VisionConfig(towers.SiglipConfig, kw_only=True):
    hidden_size: Count = 1152
    num_attention_heads: Count = 16
    patch_size: Count = 32


class Idefics3Config(towers.MultimodalConfig, kw_only=True):
    vision_config: VisionConfig = msgspec.field(default_factory=VisionConfig)
    scale_factor: Count = 2


def with_tower(model: Model, fields: dict[str, Any]) -> Model:
    config = parse(fields, Idefics3Config)
    vision = config.vision_config
    merge = config.scale_factor
    if vision.side % merge:
        raise unsupported("scale_factor", merge, f"It must divide the {vision.side} patches on a tile's side.")
    projection = {"model.connector.modality_projection.proj": model.shape.hidden}
    connector = Connector(
        after=vision.num_hidden_layers,
        norm=towers.siglip_norm(vision, TOWER),
        projector=Projector(None, (towers.linear(vision.hidden_size * merge**2, projection, bias=False),)),
    )
    tower = Tower(
        patch=vision.patch_size,
        merge=merge,
        max_tokens=(vision.side // merge) ** 2,
        embedding=towers.siglip_embedding(vision, TOWER, config.pixel_scaling),
        blocks=towers.siglip_blocks(vision, TOWER),
        connectors=(connector,),
    )
    return model.with_tower(tower)


def _with_llama_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """Published configs leave out the text model's sizes that equal those of transformers' LlamaConfig."""
    if config["model_type"] not in ("llama", "idefics3", "smolvlm"):
        raise unsupported("text_config.model_type", config["model_type"], "Choose a model whose text model is llama.")
    sizes = {"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008}
    return sizes | {"num_hidden_layers": 32, "num_attention_heads": 32} | config


FAMILIES = [
    Family(
        model_type,
        f"{stem}ForConditionalGeneration",
        llama.LlamaConfig,
        llama.build_llama,
        prepare_config=_with_llama_defaults,
        with_tower=with_tower,
    )
    for model_type, stem in (("idefics3", "Idefics3"), ("smolvlm", "SmolVLM"))
]
