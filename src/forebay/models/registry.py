"""Builds the model that a config.json describes, with the family that serves it, or refuses and names the field."""

import importlib
import pkgutil
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from forebay.models import families
from forebay.models.config import SERVED_TASKS, unsupported
from forebay.models.families import Family
from forebay.models.families.encoder_decoders import EncoderDecoderConfig
from forebay.models.files import parse, read_json, read_settings
from forebay.models.heads import CLASSIFIER, asks_for_pooling, with_head
from forebay.models.model import LanguageHead, Model
from forebay.models.preprocessor import Preprocessor, read_preprocessor
from forebay.models.refusals import why_refused
from forebay.models.weights.checkpoint import head_is_separate, lacks_tower
from forebay.models.weights.quantized.config import read_method
from forebay.models.weights.token_tables import read_token_tables
from forebay.runtime.errors import StartupError

NEUTRAL: dict[str, object] = {
    "add_cross_attention": False,
    "attention_chunk_size": None,
    "attn_logit_softcapping": None,
    "clip_qkv": None,
    "dual_chunk_attention_config": None,
    "final_logit_softcapping": None,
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
_OUTER_FIELDS = ("tie_word_embeddings", "max_model_len", "architectures", "id2label", "problem_type")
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
    return dict(sorted(found.items(), key=lambda item: (item[1].classifier is not None, item[0])))


def read_model(folder: Path, max_model_len: int | None = None, max_view_tokens: int = 0) -> Model:
    """Builds the folder's model. It has its vision tower, if there is one, unless `max_view_tokens` is 0."""
    config = read_json(folder / "config.json", dict[str, Any]) | {"max_model_len": max_model_len}
    model = build_model(config)
    read_method(folder)  # This refuses an unsupported quantization before the weights are downloaded.
    if model.encoder:
        model = build_model(config | _encoder_decoder_fields(folder))
    elif _is_tied(model) and head_is_separate(folder):
        # Trainers untie the head without updating the config. transformers then uses the stored head too.
        model = build_model(config, untied=True)
    family = _find_family(config)
    fields = _text_config(config)
    classifier = None
    if family.classifier:
        classifier = partial(family.classifier, parse(family.prepare_config(fields), family.config))
    model = with_head(model, folder, fields, classifier)
    if max_view_tokens and has_tower(folder):
        with needed_only_for_images():
            return add_tower(model, config, read_preprocessor(folder), max_view_tokens)
    return model


@contextmanager
def needed_only_for_images() -> Iterator[None]:
    """Adds to a refusal the flag that serves the checkpoint without its vision tower."""
    try:
        yield
    except StartupError as error:
        raise StartupError(f"{error} To serve only text, add --language-model-only.") from None


def add_tower(model: Model, config: dict[str, Any], preprocessor: Preprocessor, max_view_tokens: int) -> Model:
    with_tower = _find_family(config).with_tower
    assert with_tower
    return with_tower(
        model, config | {"max_view_tokens": max_view_tokens, "pixel_scaling": preprocessor.normalization()}
    )


def has_tower(folder: Path) -> bool:
    """Returns whether the folder holds a language model with a vision tower that Forebay runs.

    Trainers that tune only the text model may save it without the tower, and leave the config as it was.
    """
    family = _declared_family(folder)
    if not (family and family.with_tower) or is_embedding_model(folder):
        return False
    return read_settings(folder / "config.json").get("vision_config") is not None and not lacks_tower(folder)


def _is_tied(model: Model) -> bool:
    return isinstance(model.head, LanguageHead) and model.head.output.weights == model.embedding.tokens.weights


def _encoder_decoder_fields(folder: Path) -> dict[str, Any]:
    """Returns the fields of an encoder-decoder's config that other files than config.json decide."""
    fields: dict[str, Any] = {"token_tables": read_token_tables(folder)}
    start = read_settings(folder / "generation_config.json").get("decoder_start_token_id")
    return fields if start is None else fields | {"decoder_start_token_id": start}


def is_embedding_model(folder: Path) -> bool:
    """Returns whether the files that are there show a model that embeds or classifies."""
    family = _declared_family(folder)
    if family is None:
        return False
    return family.classifier is not None or asks_for_pooling(folder, read_json(folder / "config.json", dict[str, Any]))


def is_encoder_decoder(folder: Path) -> bool:
    family = _declared_family(folder)
    return family is not None and issubclass(family.config, EncoderDecoderConfig)


def _declared_family(folder: Path) -> Family | None:
    return all_families().get(str(read_json(folder / "config.json", dict[str, Any]).get("model_type")))


def build_model(config: dict[str, Any], untied: bool = False) -> Model:
    """Builds a model from the fields of its config.json, with its family's own head. `read_model` may replace that."""
    family = _find_family(config)
    config = family.prepare_config(_text_config(config))
    if untied:
        config = config | {"tie_word_embeddings": False}
    for field, neutral in NEUTRAL.items():
        if field not in family.config.__struct_fields__ and config.get(field) not in (None, neutral):
            raise unsupported(field, config[field])
    model = family.build(parse(config, family.config))
    if model.causal and config.get("is_causal") not in (None, True):
        raise unsupported("is_causal", config["is_causal"])
    return replace(model, ignored_tensors=family.ignored_tensors + model.ignored_tensors)


def _text_config(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the config of a multimodal checkpoint's text model.

    The outer model owns the head, so its word on that counts.
    """
    text = parse(config.get("text_config") or {}, dict[str, Any], "text_config in config.json")
    return config | text | {field: config[field] for field in _OUTER_FIELDS if config.get(field) is not None}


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
            remedy = f"Forebay lacks that head. {SERVED_TASKS}"
            raise unsupported("architectures", named, remedy)
        raise unsupported("architectures", named, known)
    return family


def _class_names(architecture: str) -> set[str]:
    """Returns, in lower case, the classes of transformers whose checkpoints hold this architecture's weights.

    A decoder may have been saved without its head, through AutoModel, or with or without its multimodal wrapper. Tuned
    encoders often keep a pretraining name. A classifier holds the same weights, and those of its head.
    """
    stem = re.sub("(ForCausalLM|ForConditionalGeneration|LMHeadModel|Model)$", "", architecture)
    has_head = architecture != f"{stem}Model"
    decoders = "Model", "TextModel", "ForCausalLM", "ForConditionalGeneration"
    endings = decoders if has_head else ("ForMaskedLM", "ForPreTraining")
    return {architecture.lower(), *(f"{stem}{end}".lower() for end in (*endings, CLASSIFIER, f"Text{CLASSIFIER}"))}
