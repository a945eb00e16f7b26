"""A folder's safetensors files. Opening them proves that they hold exactly the tensors that the model needs.

Tensors are matched by their plain names, which leave out whatever depends on how the checkpoint was saved.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import msgspec
import numpy as np
from safetensors import SafetensorError, safe_open

from forebay.models.cache import state_of
from forebay.models.files import how_to_restore, read_json
from forebay.models.layers import Weight
from forebay.models.model import Model, tensors
from forebay.models.pooling import PoolingHead
from forebay.models.weights.extents import FLOAT_TYPES, Extent, read_extents, same_values
from forebay.models.weights.formats import BFLOAT16, FLOAT16, FLOAT32, FLOATS, TensorData, WeightFormat
from forebay.models.weights.gguf.index import INDEX as GGUF_INDEX
from forebay.models.weights.gguf.weights import GgufWeights
from forebay.models.weights.quantized.config import read_method, settings_files
from forebay.models.weights.quantized.tensors import QuantizedTensors, expected_formats
from forebay.runtime.errors import StartupError

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
DTYPES = {"BF16": BFLOAT16, "F16": FLOAT16, "F32": FLOAT32}
HEAD = "lm_head.weight"
EMBEDDINGS = ("embed_tokens.weight", "wte.weight", "embed_in.weight", "word_embeddings.weight")
_TOWERS = "visual|vision_(tower|embedder|model)|embed_vision|multi_modal_projector|connector"
OF_TOWER = re.compile(rf"({_TOWERS})\.")
NOT_USED_FOR_TEXT = re.compile(rf"^({_TOWERS}|audio_(tower|embedder)|embed_audio|v_head\.summary)\.")
"""The last is the value head that PPO trains. Only images and audio pass through the others."""
_TOWER_BLOCKS = re.compile(rf"({_TOWERS})\.(.*\.)?(layers|blocks)\.\d")
"""A tower that is served must use all of these. It may have other tensors to spare, such as SigLIP's pooling head."""
_DERIVED_BUFFERS = re.compile(r"\.(attn\.(masked_)?bias|inv_freq|position_ids)$")
"""Older checkpoints store the causal mask, the rotary frequencies and the positions, which follow from the config."""
_NESTED_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|base_layer)\.")
"""torch.compile, FSDP, activation checkpointing and peft may each wrap a module at any depth."""
_TRAINER_PREFIXES = re.compile(r"^((module|_forward_module|pretrained_model|base_model\.model)\.)+")
"""These come from DistributedDataParallel and DeepSpeed, Lightning, TRL's model with a value head, and peft."""
_CLASS_PREFIXES = re.compile(
    r"^((base_model|model|language_model|text_model|transformer|gpt_neox|bert|roberta|mpnet|distilbert|nomic_bert)\.)+"
)
_OLD_NORM_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
_OLD_HEAD_NAME = re.compile(r"^embed_out\.")
"""GPT-NeoX's checkpoints have this name for the module that transformers now calls lm_head."""
_OTHER_TOWER_PREFIXES = {
    "vision_tower.vision_model.": "vision_tower.",
    "vision_embedder.": "embed_vision.",
    "embed_vision.multimodal_embedder.": "embed_vision.",
}
"""Gemma's published checkpoints and transformers' classes differ in these."""
_SCORING_HEADS = re.compile(r"^(score|classifier|qa_outputs|v_head|value_head|reward_head)\.")
_LORA_MATRICES = re.compile(r"\.lora_(embedding_)?[AB]\.")


class WeightSource(Protocol):
    """The files from which a back end reads a model's weights."""

    files: dict[Path, str]
    """Each file, with its `state_of` from before it was opened."""

    @property
    def format(self) -> WeightFormat:
        """The format that most of the weights have. In safetensors, that is among those that are not quantized."""
        ...

    def format_of(self, tensor: Weight) -> WeightFormat: ...

    def read(self, tensor: Weight) -> TensorData: ...


class DeclaredWeights:
    """Weights known only by the type and the quantization that config.json gives, which is enough to plan memory."""

    def __init__(self, folder: Path, model: Model) -> None:
        config = read_json(folder / "config.json", dict[str, Any])
        configs = config, config.get("text_config") or {}
        name = next((each[field] for each in configs for field in ("dtype", "torch_dtype") if each.get(field)), None)
        method = read_method(folder)
        self.format = FLOATS.get(str(name), BFLOAT16 if method else FLOAT32)
        self.files: dict[Path, str] = {}
        self._quantized = expected_formats(method, model) if method else {}

    def format_of(self, tensor: Weight) -> WeightFormat:
        return self._quantized.get(replace(tensor, expert=None), self.format)

    def read(self, tensor: Weight) -> TensorData:
        raise LookupError(f"{tensor.name} is only declared")


class _StoredTensor(NamedTuple):
    name: str
    extent: Extent


class Checkpoint:
    def __init__(self, folder: Path, model: Model) -> None:
        self._folder = folder
        prefixes = dict.fromkeys(map(folder.joinpath, shards(folder)), "")
        if isinstance(model.head, PoolingHead):
            prefixes |= {folder / file: f"{Path(file).parent}/" for file in model.head.files}
        self.files = {path: state_of(path) for path in prefixes}
        self._copies: dict[str, list[_StoredTensor]] = {}
        for path, prefix in prefixes.items():
            for name, extent in _read_header(path).items():
                self._copies.setdefault(plain_name(prefix + name), []).append(_StoredTensor(prefix + name, extent))
        _refuse_other_tasks(folder, self._copies, {tensor.name for tensor in model.head_tensors})
        self._used: dict[str, _StoredTensor] = {}
        settings = {path: state_of(path) for path in settings_files(folder)}
        method = read_method(folder)
        if method:  # The same tensors stand for other weights under other settings.
            self.files |= settings
        self._quantized = QuantizedTensors(method, model, self)
        self._layouts = _find_layouts(tensors(model), self._holds)
        self._formats = {tensor: self._check(tensor, layout) for tensor, layout in self._layouts.items()}
        for name, stored in self._copies.items():
            # A stored head is unused only if it is tied, and `read_model` unties one that differs from the embeddings.
            unused = name not in self._used and name != HEAD and not _is_ignored(name, model)
            if unused and not self._quantized.ignores(name, stored[0].extent):
                raise StartupError(
                    f"The weights in {folder} hold {stored[0].name}, which the model in config.json has no use for, "
                    "so its answers would be wrong. Check that config.json is theirs."
                )

    @property
    def format(self) -> WeightFormat:
        """The format of the largest plain tensor, since small ones are often wider."""
        plain = [tensor for tensor, stored in self._formats.items() if not stored.scales]
        return self.format_of(max(plain, key=lambda tensor: tensor.size))

    def format_of(self, tensor: Weight) -> WeightFormat:
        return self._formats[replace(tensor, expert=None)]

    def read(self, tensor: Weight) -> TensorData:
        layout = replace(self._layouts[replace(tensor, expert=None)], expert=tensor.expert)
        scheme = self._quantized.scheme(tensor, layout)
        if scheme:
            return self._quantized.read(scheme, layout)
        extent = self.take(layout.stored_name)
        if layout.stored_shape is not None:
            extent = replace(extent, shape=layout.whole_shape)
        expert = layout.expert if layout.stacked else None
        if layout.transposed:
            return extent.read(expert).T[layout.rows]
        return extent.rows(np.arange(layout.whole_shape[0])[layout.rows], expert)

    def find(self, name: str) -> Extent | None:
        copies = self._copies.get(plain_name(name))
        return copies[0].extent if copies else None

    def take(self, name: str) -> Extent:
        """Returns a stored tensor, and records that the model uses it."""
        plain = plain_name(name)
        if plain not in self._used:
            if plain not in self._copies:
                raise _lacking(self._folder, name)
            self._used[plain] = _only_copy(self._copies[plain])
        return self._used[plain].extent

    def _holds(self, tensor: Weight, layout: Weight) -> bool:
        extent = self.find(layout.stored_name)
        if extent and extent.shape != _stored_shape(layout):
            namesakes = (other for other in tensor.layouts if other.name == layout.name)
            if extent.shape in map(_stored_shape, namesakes):
                return False
        return bool(extent or self._quantized.scheme(tensor, layout))

    def _check(self, tensor: Weight, layout: Weight) -> WeightFormat:
        """Checks every stored tensor that holds a part of the weight, and returns a format that holds them all."""
        if layout.stacked or not layout.experts:
            return self._check_stored(tensor, layout)
        experts = range(layout.experts)
        formats = {self._check_stored(tensor.of_expert(index), layout.of_expert(index)) for index in experts}
        if len(formats) > 1 and any(each.scales for each in formats):
            raise StartupError(
                f"The experts of {layout.name} have different formats: {', '.join(sorted(f.name for f in formats))}. "
                "Choose a model in which a layer's experts were all quantized in the same way."
            )
        return formats.pop() if len(formats) == 1 else FLOAT32

    def _check_stored(self, tensor: Weight, layout: Weight) -> WeightFormat:
        scheme = self._quantized.scheme(tensor, layout)
        if scheme:
            self._quantized.check(scheme, layout)
            return scheme.format
        extent = self.take(layout.stored_name)
        name = self._used[plain_name(layout.stored_name)].name
        expected = _stored_shape(layout)
        if extent.dtype not in DTYPES:
            raise StartupError(
                f"{name} is stored as {extent.dtype}. Use weights in {', '.join(DTYPES)}, or a quantization_config "
                "that describes it."
            )
        if extent.shape != expected:
            raise StartupError(
                f"{name} has shape {list(extent.shape)}, but config.json implies {list(expected)}. "
                "Check that config.json belongs to these weights."
            )
        return DTYPES[extent.dtype]


def _stored_shape(layout: Weight) -> tuple[int, ...]:
    if layout.stored_shape is not None:
        return layout.stored_shape
    shape = layout.whole_shape[::-1] if layout.transposed else layout.whole_shape
    return (layout.experts, *shape) if layout.stacked else shape


def open_weights(folder: Path, model: Model, declared: bool = False) -> WeightSource:
    """Opens the model's weights. With `declared`, only their formats are wanted, so no safetensors file is needed."""
    if (folder / GGUF_INDEX).exists():
        return GgufWeights(folder, tensors(model))
    return DeclaredWeights(folder, model) if declared else Checkpoint(folder, model)


def held_bytes(source: WeightSource, tensor: Weight) -> int:
    """Returns the most memory that the result of `source.read` holds, for one expert.

    Rows are read as they are asked for, except from tensors that are transposed, or quantized in safetensors.
    """
    stored = source.format_of(tensor)
    whole = [each for each in (tensor, *tensor.layouts) if stored.scales or each.transposed]
    if isinstance(source, GgufWeights):
        return source.held_bytes(tensor)
    if not whole:
        return 0
    gathered = prod(tensor.shape) if any(each.transposed and each.runs > 1 for each in whole) else 0
    return stored.bytes_to_read(max(prod(each.whole_shape) for each in whole) + gathered)


def unwrapped_name(name: str) -> str:
    """Returns the name that transformers' own class has for the tensor or module."""
    return _TRAINER_PREFIXES.sub("", _NESTED_WRAPPERS.sub("", name))


def plain_name(name: str) -> str:
    """Returns a name that is the same whichever of transformers' classes saved the tensor."""
    name = _OLD_HEAD_NAME.sub("lm_head.", _CLASS_PREFIXES.sub("", unwrapped_name(name)))
    for old, new in _OTHER_TOWER_PREFIXES.items():
        if name.startswith(old):
            return new + name.removeprefix(old)
    for old, new in _OLD_NORM_NAMES.items():
        if name.endswith(old):
            return name.removesuffix(old) + new
    return name


class _ShardIndex(msgspec.Struct):
    weight_map: dict[str, str]


def shards(folder: Path) -> list[str]:
    """Returns the names of the weight files that the folder should hold. As in transformers, a whole file wins."""
    if (folder / INDEX).exists() and not (folder / SINGLE).exists():
        return indexed_shards(folder)
    return [SINGLE]


def indexed_shards(folder: Path) -> list[str]:
    return sorted(set(read_json(folder / INDEX, _ShardIndex).weight_map.values()))


def head_is_separate(folder: Path) -> bool:
    """Returns whether the checkpoint stores both an LM head and embeddings, with different values.

    The answer is False while files are missing or damaged, which `Checkpoint` reports.
    """
    try:
        stored = _stored_extents(folder)
        embeddings = [stored[name] for name in EMBEDDINGS if name in stored]
        return bool(embeddings) and HEAD in stored and not same_values(stored[HEAD], embeddings[0])
    except (OSError, StartupError):
        return False


def stored_names(folder: Path) -> set[str]:
    """Returns the tensors' names as they are stored. It returns none while files are missing or damaged."""
    try:
        return {name for shard in shards(folder) for name in read_extents(folder / shard)}
    except (OSError, StartupError):
        return set()


def lacks_tower(folder: Path) -> bool:
    """Returns whether the safetensors files are there, and hold nothing of a vision tower."""
    names = stored_names(folder)
    return bool(names) and not any(OF_TOWER.match(plain_name(name)) for name in names)


def _stored_extents(folder: Path) -> dict[str, Extent]:
    """Returns every tensor of the folder's safetensors files, by its plain name."""
    return extents_of(folder / shard for shard in shards(folder))


def extents_of(files: Iterable[Path]) -> dict[str, Extent]:
    return {plain_name(name): extent for file in files for name, extent in read_extents(file).items()}


def model_extents(folder: Path, needed: list[Weight]) -> dict[str, Extent]:
    """Returns the model's tensors by plain name, a tied head included, as far as they are stored as plain floats."""
    if (folder / GGUF_INDEX).exists():
        extents = GgufWeights(folder, needed).extents(needed)
        stored = {plain_name(name): extent for name, extent in extents.items()}
    else:
        stored = _stored_extents(folder)
    stored = {name: extent for name, extent in stored.items() if extent.dtype in FLOAT_TYPES}
    layouts = _find_layouts(needed, lambda _, layout: plain_name(layout.stored_name) in stored)
    names = {plain_name(tensor.name): plain_name(layout.name) for tensor, layout in layouts.items()}
    found = {name: stored[source] for name, source in names.items() if source in stored}
    embeddings = [found[name] for name in EMBEDDINGS if name in found]
    if embeddings and _is_tied(needed):
        found[HEAD] = embeddings[0]
    return found


def _is_tied(needed: list[Weight]) -> bool:
    return all(tensor.name != HEAD for tensor in needed)


def _find_layouts(needed: list[Weight], holds: Callable[[Weight, Weight], bool]) -> dict[Weight, Weight]:
    """Returns the first of each tensor's layouts that the files hold. A missing one keeps its own layout."""
    tied = _is_tied(needed)
    layouts = {}
    for tensor in needed:
        candidates = [tensor, *tensor.layouts]
        if tied and plain_name(tensor.name) in EMBEDDINGS:
            candidates.append(replace(tensor, name=HEAD))
        layouts[tensor] = next((each for each in candidates if holds(tensor, each)), tensor)
    return layouts


def _is_ignored(name: str, model: Model) -> bool:
    """Returns whether the tensor with this plain name cannot change the model's answers."""
    left_out = NOT_USED_FOR_TEXT.match(name) and not (model.tower and _TOWER_BLOCKS.match(name))
    if left_out or _DERIVED_BUFFERS.search(name):
        return True
    return any(re.search(pattern, name) for pattern in model.ignored_tensors)


def _refuse_other_tasks(folder: Path, copies: dict[str, list[_StoredTensor]], head: set[str]) -> None:
    for name, stored in copies.items():
        if _SCORING_HEADS.match(name) and name not in head and not NOT_USED_FOR_TEXT.match(name):
            raise StartupError(
                f"The weights in {folder} hold {stored[0].name}, so this is a classifier, a reward model or a "
                "reranker, but config.json does not describe that head. Forebay serves the classes of transformers "
                "that end in ForSequenceClassification, if `architectures` names them."
            )
        if _LORA_MATRICES.search(name):
            raise StartupError(
                f"The weights in {folder} hold {stored[0].name}, of a LoRA adapter that was not merged. Save the model "
                "that peft's merge_and_unload returns, or save the adapter by itself and give it with --lora-modules."
            )


def _lacking(folder: Path, name: str) -> StartupError:
    if name == HEAD:
        return StartupError(
            f"The weights in {folder} lack {HEAD}, and config.json does not tie it to the embeddings. A model that was "
            "saved without its head, as embedding models are, cannot generate. Save it through AutoModelForCausalLM."
        )
    return StartupError(f"The weights in {folder} lack {name}. Check that config.json is theirs.")


def _only_copy(copies: list[_StoredTensor]) -> _StoredTensor:
    first, *others = copies
    for other in others:
        if not same_values(first.extent, other.extent):
            raise StartupError(
                f"{first.name} in {first.extent.path} and {other.name} in {other.extent.path.name} are the same "
                "weight, with different values. Save the model again into an empty folder."
            )
    return first


def _read_header(path: Path) -> dict[str, Extent]:
    try:
        path.open("rb").close()  # safetensors calls any file that it cannot open missing.
        with safe_open(path, framework="numpy", backend="pread"):  # Opening checks the header against the file.
            return read_extents(path)
    except FileNotFoundError:
        raise StartupError(
            f"{path} is missing. Download it again; pickled weights (.bin, .pt) are never read, "
            "so convert those to safetensors."
        ) from None
    except PermissionError:
        raise StartupError(f"Cannot read {path}: Permission denied. Let the server's user read it.") from None
    except (SafetensorError, OSError) as error:
        raise StartupError(f"{path} is cut off or damaged ({error}). {how_to_restore(path)}") from None
