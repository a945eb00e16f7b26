"""Builds the model that a config.json describes, with the family that serves it, or refuses and names the field."""

import importlib
import pkgutil
import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from forebay.models import families
from forebay.models.config import SERVED_TASKS, unsupported
from forebay.models.families import Family, ModelTask
from forebay.models.families.encoder_decoders import EncoderDecoderConfig
from forebay.models.files import parse, read_json, read_settings
from forebay.models.model import LanguageHead, Model
from forebay.models.pooling import PoolingHead, read_pooling, refuse_pooled_decoder
from forebay.models.refusals import why_refused
from forebay.models.weights.checkpoint import head_is_separate
from forebay.models.weights.quantized.config import read_method
from forebay.models.weights.token_tables import read_token_tables

NEUTRAL: dict[str, object] = {
    "add_cross_attention": False,
    "attention_chunk_size": None,
    "attn_logit_softcapping": None,
    "clip_qkv": None,
    "dual_chunk_attention_config": None,
    "final_logit_softcapping": None,
    "is_causal": True,
    "is_encoder_decoder": False,
    "per_layer_config": {},
    "pruned_heads": {},
    "rope_interleaved": False,
    "use_bidirectional_attention": False,
    "use_mrope": False,
}
"""Fields that change the maths in some runtime, each with the value that leaves the maths alone.

Any other value is refused, unless the family's config has the field.
"""
_OUTER_FIELDS = ("tie_word_embeddings", "max_model_len")
_OTHER_TASKS = re.compile("Classification|QuestionAnswering|MultipleChoice|Reward|Rank|Score")


@cache
def all_families() -> dict[str, Family]:
    """Returns the families that the files in `families/` declare, by model type."""
    found: dict[str, Family] = {}
    for module in pkgutil.iter_modules(families.__path__, prefix=f"{families.__name__}."):
        for family in importlib.import_module(module.name).FAMILIES:
            if family.model_type in found:
                raise ValueError(f"{module.name} declares the model type {family.model_type}, which is already taken")
            found[family.model_type] = family
    return dict(sorted(found.items(), key=lambda item: (item[1].task, item[0])))


def read_model(folder: Path, max_model_len: int | None = None) -> Model:
    config = read_json(folder / "config.json", dict[str, Any]) | {"max_model_len": max_model_len}
    model = build_model(config, partial(read_pooling, folder))
    read_method(folder)  # This refuses an unsupported quantization before the weights are downloaded.
    if isinstance(model.head, LanguageHead):
        refuse_pooled_decoder(folder)
        if model.encoder:
            return build_model(config | _encoder_decoder_fields(folder))
        # Trainers untie the head without updating the config. transformers then uses the stored head too.
        if model.head.output.weights == model.embedding.tokens.weights and head_is_separate(folder):
            return build_model(config, untied=True)
    return model


def _encoder_decoder_fields(folder: Path) -> dict[str, Any]:
    """Returns the fields of an encoder-decoder's config that other files than config.json decide."""
    fields: dict[str, Any] = {"token_tables": read_token_tables(folder)}
    start = read_settings(folder / "generation_config.json").get("decoder_start_token_id")
    return fields if start is None else fields | {"decoder_start_token_id": start}


def is_embedding_model(folder: Path) -> bool:
    family = _declared_family(folder)
    return family is not None and family.task is ModelTask.EMBED


def is_encoder_decoder(folder: Path) -> bool:
    family = _declared_family(folder)
    return family is not None and issubclass(family.config, EncoderDecoderConfig)


def _declared_family(folder: Path) -> Family | None:
    return all_families().get(str(read_json(folder / "config.json", dict[str, Any]).get("model_type")))


def build_model(
    config: dict[str, Any], read_head: Callable[[], PoolingHead] = PoolingHead, untied: bool = False
) -> Model:
    """Builds a model from the fields of its config.json. `read_head` is called only for an embedding model."""
    family = _find_family(config)
    config = family.prepare_config(_text_config(config))
    if untied:
        config = config | {"tie_word_embeddings": False}
    for field, neutral in NEUTRAL.items():
        if field not in family.config.__struct_fields__ and config.get(field) not in (None, neutral):
            raise unsupported(field, config[field])
    model = family.build(parse(config, family.config))
    model = replace(model, ignored_tensors=family.ignored_tensors + model.ignored_tensors)
    if family.task is ModelTask.GENERATE:
        return model
    head = read_head()
    positions = model.shape.context
    context = min(config.get("max_model_len") or head.max_tokens or positions, positions)
    return replace(model, head=head, shape=replace(model.shape, context=context))


def _text_config(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the config of a multimodal checkpoint's text model, which is the only part that is served.

    The outer model owns the head, so its word on that counts.
    """
    text = parse(config.get("text_config") or {}, dict[str, Any], "text_config in config.json")
    outer = {field: config[field] for field in _OUTER_FIELDS if config.get(field) is not None}
    return config | text | outer


def _find_family(config: dict[str, Any]) -> Family:
    known = f"Forebay runs {', '.join(family.architecture for family in all_families().values())}."
    named = parse(config.get("architectures") or [], list[str], "architectures in config.json")
    model_type = str(config.get("model_type"))
    family = all_families().get(model_type)
    if family is None:
        remedy = f"{why_refused(model_type, all_families())} {known}".lstrip()
        raise unsupported("model_type", f"{model_type} ({named[0]})" if named else model_type, remedy)
    accepted = _class_names(family.architecture).union(map(str.lower, family.other_architectures))
    if named and accepted.isdisjoint(name.lower().removeprefix("fsdp") for name in named):
        if any(map(_OTHER_TASKS.search, named)):
            remedy = f"That is a classifier, a reward model or a reranker. {SERVED_TASKS}"
            raise unsupported("architectures", named, remedy)
        raise unsupported("architectures", named, known)
    return family


def _class_names(architecture: str) -> set[str]:
    """Returns, in lower case, the classes of transformers whose checkpoints hold this architecture's weights.

    A decoder may have been saved without its head, through AutoModel, or with or without its multimodal wrapper. Tuned
    encoders often keep a pretraining name.
    """
    stem = re.sub("(ForCausalLM|ForConditionalGeneration|LMHeadModel|Model)$", "", architecture)
    has_head = architecture != f"{stem}Model"
    decoders = "Model", "TextModel", "ForCausalLM", "ForConditionalGeneration"
    endings = decoders if has_head else ("ForMaskedLM", "ForPreTraining")
    return {architecture.lower(), *(f"{stem}{ending}".lower() for ending in endings)}
