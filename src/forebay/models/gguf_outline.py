"""The part of a GGUF model's description that its headers give, which is enough to refuse it or to plan its memory."""

import json
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from forebay.models.layers import Linear, Weight
from forebay.models.model import find_all, tensors
from forebay.models.preprocessor import PREPROCESSOR_CONFIG, Preprocessor
from forebay.models.registry import add_tower, build_model
from forebay.models.weights.gguf import config, vocabulary
from forebay.models.weights.gguf.architectures import find_architecture
from forebay.models.weights.gguf.architectures.base import Json, under
from forebay.models.weights.gguf.checks import refuse_unknown_types
from forebay.models.weights.gguf.header import Header
from forebay.models.weights.gguf.index import INDEX, GgufIndex, StoredTensor
from forebay.models.weights.gguf.placement import Placer
from forebay.models.weights.gguf.projectors import PROJECTOR_TYPES, ProjectorType, projector_type_name
from forebay.models.weights.gguf.tower_placement import TowerPlacer
from forebay.models.weights.gguf.weights import decoder_for
from forebay.models.weights.gguf.widening import describe_widening
from forebay.runtime.errors import StartupError


class Mmproj(NamedTuple):
    """An mmproj file. Its tensors' `part` is the number of the model's own parts."""

    name: str
    file: str
    """Its path. Only loading needs this."""
    read_header: Callable[[], Header]
    is_required: bool


class _Tower(NamedTuple):
    projector_type: str
    config: Json
    preprocessor: Json
    named_tokens: Json
    tensors: dict[str, StoredTensor]


def outline(
    name: str, header: Header, files: list[str], divisors: list[float] | None, mmproj: Mmproj | None = None
) -> dict[str, str]:
    """Returns the text of the configs and of the index, by their names. Only loading needs `files` and `divisors`."""
    architecture = header.metadata["general.architecture"]
    settings = config.model_config(header.metadata, header.tensors, divisors)
    placer = Placer(find_architecture(architecture), settings, header.tensors)
    needed = tensors(build_model(settings))
    used = placer.check(needed)
    for weight in needed:
        _check_quantized(placer, weight)
    index = GgufIndex(files, architecture, header.tensors, describe_widening(name, used))
    tokenizer = vocabulary.tokenizer_config(header.metadata)
    preprocessor: Json = {}
    if mmproj:
        try:
            tower = _outline_tower(mmproj.read_header(), settings, header.metadata["tokenizer.ggml.tokens"])
        except Exception as error:  # Metadata has no schema, so damage shows as whatever then goes wrong.
            cause = str(error) if isinstance(error, StartupError) else f"It is damaged ({error!r:.200})."
            if mmproj.is_required:
                raise StartupError(f"--mmproj {mmproj.name} does not suit it. {cause}") from None
            reason = f"{name} takes no images, since Forebay cannot use {mmproj.name} with it. {cause}"
            index.note = " ".join(filter(None, (index.note, reason)))
        else:
            settings = tower.config
            preprocessor = tower.preprocessor
            tokenizer |= tower.named_tokens
            index.files = [*files, mmproj.file]
            index.tensors = header.tensors | tower.tensors
            index.projector_type = tower.projector_type
    documents = {"config.json": settings, PREPROCESSOR_CONFIG: preprocessor, "tokenizer_config.json": tokenizer}
    return {name: json.dumps(each) for name, each in documents.items()} | {INDEX: msgspec.json.encode(index).decode()}


def _outline_tower(header: Header, text: Json, tokens: list[str]) -> _Tower:
    """Raises StartupError unless the mmproj file holds a vision tower for this text model."""
    kind = projector_type_name(header.metadata)
    projector = _check_pairing(header, text, tokens)
    refuse_unknown_types(header)
    keys = under("clip.vision.", header.metadata)
    try:
        settings = text | projector.settings(keys, header.tensors, text)
        preprocessor = projector.preprocessor(keys) | {name: keys[name] for name in ("image_mean", "image_std")}
    except KeyError as error:
        raise StartupError(f"It lacks {error.args[0]}.") from None
    settings["model_type"] = projector.model_types[text["model_type"]]
    tower = add_tower(build_model(settings), settings, Preprocessor(), max_view_tokens=1).tower
    matrices = {weight for layer in find_all(tower, Linear) for weight in layer.weights}
    TowerPlacer(projector, settings, header.tensors).check(find_all(tower, Weight), matrices)
    named = {field: other for field, (usual, other) in projector.stand_ins.items() if usual not in tokens}
    return _Tower(kind, settings, preprocessor, named, header.tensors)


def _check_pairing(header: Header, text: Json, tokens: list[str]) -> ProjectorType:
    if not header.metadata.get("clip.has_vision_encoder"):
        raise StartupError("It holds no vision tower. Choose the model's mmproj file.")
    kind = projector_type_name(header.metadata)
    if kind not in PROJECTOR_TYPES:
        raise StartupError(f"Its projector type is {kind!r}, and Forebay runs {', '.join(PROJECTOR_TYPES)}.")
    projector = PROJECTOR_TYPES[kind]
    remedy = "Choose the mmproj file that was published with the model."
    if text["model_type"] not in projector.model_types:
        raise StartupError(f"Its projector type is {kind!r}, which is not for a {text['model_type']} model. {remedy}")
    width = header.metadata.get("clip.vision.projection_dim")
    if width != text["hidden_size"]:
        raise StartupError(f"It is for a model of width {width}, not {text['hidden_size']}. {remedy}")
    for marker in projector.markers:
        if marker not in tokens:
            raise StartupError(f"The model's vocabulary lacks {marker}. {remedy}")
    return projector


def _check_quantized(placer: Placer, weight: Weight) -> None:
    placement = placer.place(weight)
    kind = placer.stored[placement.name].kind
    if decoder_for(kind).format.scales and len(weight.shape) != 2:
        raise StartupError(f"{placement.name} is stored as {kind}, and Forebay reads it only as F32, F16 or BF16.")
