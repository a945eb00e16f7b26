"""Reads a LoRA adapter's folder, as PEFT saves it. Every call here blocks, and checks a size before it reads."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError

from forebay.models.adapters.files import FLOATS, ITEM_BYTES, FileReplaced, Unreadable, open_safetensors, stamp_of
from forebay.models.adapters.lora_config import CONFIG, MERGE, WITHOUT_EXPERTS, parse_config
from forebay.models.adapters.lora_layout import layout, pack, padded
from forebay.models.layers import Weight
from forebay.models.model import Model, tensors
from forebay.models.sharding import Shard, rows_of, shard_model, whole_of
from forebay.models.weights.checkpoint import (
    HEAD,
    NOT_USED_FOR_TEXT,
    OF_TOWER,
    model_extents,
    plain_name,
    unwrapped_name,
)
from forebay.models.weights.extents import read_extents, same_values
from forebay.runtime.errors import InvalidRequest, StartupError

FIELD = "lora_path"
WEIGHTS = "adapter_model.safetensors"
PICKLED = "adapter_model.bin"
PART_BYTES = 1 << 20
BASE_METADATA_BYTES = 64 << 10
METADATA_BYTES_PER_WEIGHT = 1 << 10
"""These two bound the size of the config, and that of the header. PEFT writes under 300 bytes for a weight."""
MAX_PARSING_GROWTH = 32
"""Parsed metadata takes at most this many times the bytes of its text."""
PEAK_EXPONENT = 8
"""Each matrix is scaled by a power of two to peak just below 2**this, so that float16's range costs it nothing."""
MAX_CHANGE = float(np.finfo(np.float16).max)
_MATRIX = re.compile(r"(?P<module>.+)\.lora_[AB](?P<adapter>\.[^.]+|)\.weight")
"""peft takes the adapter's name out of the keys. A trainer that writes its own state dict leaves it in."""
_VOCABULARY = re.compile(r"(lm_head|shared|((en|de)coder\.)?embed_(tokens|positions|in)|word_embeddings|wte|wpe)\.")


@dataclass(frozen=True)
class LoraFiles:
    """An adapter's two files as they were found. Replacing or rewriting either changes the stamp."""

    folder: Path
    stamp: tuple[int, ...]
    scale: float | None = None
    """A request may give this, to replace the scale that the config gives each module."""


@dataclass(frozen=True)
class Lora:
    files: LoraFiles
    ranks: tuple[int, ...]
    """The rank for each of the model's adaptable weights, or 0 for one that is left alone."""
    size: int
    """The bytes of its blobs."""
    scales: tuple[float, ...]
    changes_tower: bool = False
    """Whether training changed the vision tower too. That part is left out, which is exact only for text."""


class _AdaptedModule(NamedTuple):
    peft_name: str
    a_key: str
    b_key: str


class LoraReader:
    def __init__(self, model: Model, max_rank: int, base: Path | None = None, shards: int = 1) -> None:
        """`base` is the model's folder. Without it, an adapter that holds copies of the model's weights is refused.

        Under tensor parallelism there is a blob for each of the `shards`, with all of A and that shard's rows of B.
        """
        self._shards = [shard_model(model, Shard(rank, shards)).adaptable_weights for rank in range(shards)]
        self._base = base
        self._max_rank = max_rank
        self._base_tensors = tensors(model.without_tower)
        self._base_names = {HEAD, *(plain_name(tensor.name) for tensor in self._base_tensors)}
        self._ignored = model.ignored_tensors
        self._weights = model.adaptable_weights
        self._shapes = {_module_of(weight): weight.whole_shape for weight in self._weights}
        self._max_metadata = BASE_METADATA_BYTES + METADATA_BYTES_PER_WEIGHT * len(self._weights)
        widest = max((sum(map(padded, shape)) for shape in self._shapes.values()), default=0)
        self.reading_bytes = MAX_PARSING_GROWTH * self._max_metadata + 16 * max_rank * widest + 4 * PART_BYTES
        """The most memory that `measure` or `parts` takes at once."""

    def locate(self, folder: Path, scale: float | None = None) -> LoraFiles:
        config = stamp_of(folder / CONFIG)
        weights = stamp_of(folder / WEIGHTS)
        if config and weights:
            return LoraFiles(folder, config + weights, scale)
        if not weights and stamp_of(folder / PICKLED):
            raise _refusal(folder, f"has only {PICKLED}, a pickle. Save it again with safe_serialization=True")
        missing = WEIGHTS if config else CONFIG
        raise _refusal(folder, f"has no {missing}. Name a folder that peft's save_pretrained wrote")

    def measure(self, files: LoraFiles) -> Lora:
        """Checks the adapter against the model, and returns its ranks and size. It loads none of its matrices."""
        with self._refusing(files):
            if not self._weights:
                raise Unreadable(f"cannot be used, since an embedding model takes none. Instead, {MERGE}")
            with (files.folder / CONFIG).open("rb") as file:
                text = file.read(self._max_metadata + 1)
            if len(text) > self._max_metadata:
                raise Unreadable(f"has an {CONFIG} of over {self._max_metadata} bytes. Save it again")
            config = parse_config(text)
            stored = self._open(files)
            modules = self._adapted_modules(stored)
            peft_names = [module.peft_name for module in modules.values()]
            found = dict(zip(modules, config.ranks_and_scales(peft_names), strict=True))
            for name, module in modules.items():
                outputs, inputs = self._shapes[name]
                rank, _ = found[name]
                _check_matrix(stored, module.a_key, [rank, inputs])
                _check_matrix(stored, module.b_key, [outputs, rank])
            ranks, scales = zip(*(found.get(_module_of(weight), (0, 0.0)) for weight in self._weights), strict=True)
            if files.scale is not None:
                scales = (files.scale,) * len(ranks)
            if max(ranks) > self._max_rank:
                raise Unreadable(f"has rank {max(ranks)}, but --max-lora-rank is {self._max_rank}. Raise it")
            keys = stored.keys()
            self._check_copies(files, [key for key in keys if plain_name(key) in self._base_names])
            changes_tower = _changes_tower(files)
        size = sum(layout(weights, ranks).size for weights in self._shards)
        return Lora(files, ranks, size, scales, changes_tower)

    def parts(self, lora: Lora) -> Iterator[bytes]:
        """Yields the blobs in order. The parts are sound only if the iterator is exhausted without an error."""
        pending = bytearray()
        with self._refusing(lora.files):
            stored = self._open(lora.files)
            modules = self._adapted_modules(stored)
            self._check_unchanged(lora.files)  # These must be the tensors that were measured.
            for array in self._arrays(stored, modules, lora):
                for start in range(0, len(array), PART_BYTES):
                    pending += array[start : start + PART_BYTES].data
                    if len(pending) > PART_BYTES:
                        yield bytes(pending[:PART_BYTES])
                        del pending[:PART_BYTES]
        yield bytes(pending)

    def _arrays(self, stored: Any, modules: dict[str, _AdaptedModule], lora: Lora) -> Iterator[NDArray[np.uint8]]:
        for weights in self._shards:
            yield np.frombuffer(layout(weights, lora.ranks).header, np.uint8)
            for weight, rank, scale in zip(weights, lora.ranks, lora.scales, strict=True):
                if rank:
                    yield from _read(stored, modules[_module_of(weight)], weight, scale)

    def _open(self, files: LoraFiles) -> Any:
        problem = f"has an {WEIGHTS} that is damaged, or is for a far larger model. Save it again"
        return open_safetensors(files.folder / WEIGHTS, self._max_metadata, problem)

    def _adapted_modules(self, stored: Any) -> dict[str, _AdaptedModule]:
        """Returns the modules that the file has matrices for, by their plain names."""
        found: dict[str, _AdaptedModule] = {}
        keys = dict.fromkeys(stored.keys())
        adapters = set()
        for key in keys:
            name = plain_name(key)
            if NOT_USED_FOR_TEXT.match(name) or name in self._base_names:
                continue
            if any(re.search(pattern, name) for pattern in self._ignored):
                continue
            if _VOCABULARY.match(name):
                raise Unreadable(
                    f"holds {key:.200}, but the embeddings and lm_head cannot be adapted. "
                    f"Leave them out of target_modules, or {MERGE}"
                )
            if ".experts." in name:
                raise Unreadable(f"holds {key:.200}, but experts cannot be adapted. {WITHOUT_EXPERTS}")
            match = _MATRIX.fullmatch(key)
            if not match or plain_name(match["module"]) not in self._shapes:
                raise Unreadable(f"holds {key:.200}, which matches no module of this model. Use one trained for it")
            adapters.add(match["adapter"].removeprefix("."))
            if len(adapters) > 1:
                raise Unreadable(
                    f"holds several adapters, {sorted(adapters)!s:.200}. Save each with peft's save_pretrained"
                )
            a, b = (f"{match['module']}.lora_{side}{match['adapter']}.weight" for side in "AB")
            module = plain_name(match["module"])
            entry = _AdaptedModule(unwrapped_name(match["module"]), a, b)
            if a not in keys or b not in keys or found.setdefault(module, entry) != entry:
                raise Unreadable(f"does not hold exactly one lora_A and one lora_B for {module}. Save it again")
        if not found:
            raise Unreadable("adapts no module of this model, so it would change nothing. Use one trained for it")
        return found

    def _check_copies(self, files: LoraFiles, keys: list[str]) -> None:
        """Refuses copies of the model's tensors that differ from them, since peft would load those over the model's.

        A trainer may have held the model at another precision than the checkpoint's, which rounds its copies.
        """
        if not keys:
            return
        copies = read_extents(files.folder / WEIGHTS)
        try:
            originals = model_extents(self._base, self._base_tensors) if self._base else {}
        except (OSError, StartupError):
            originals = {}
        for key in keys:
            original = originals.get(plain_name(key))
            if original is None:
                raise Unreadable(
                    f"holds {key:.200}, which cannot be compared with the model's, since that is quantized or its "
                    "files are gone. If it was not trained, save the adapter with save_embedding_layers=False"
                )
            if key not in copies or not same_values(copies[key], original, allow_rounding=True):
                raise Unreadable(
                    f"holds {key:.200}, which differs from the model's, and an adapter cannot replace whole weights. "
                    f"Serve the model that it was trained on, or {MERGE}"
                )

    @contextmanager
    def _refusing(self, files: LoraFiles) -> Iterator[None]:
        try:
            yield
        except (Unreadable, OSError, SafetensorError) as error:
            self._check_unchanged(files)  # Files caught while they were being rewritten are not damaged.
            unread = f"cannot be read ({error!s:.200}). Check its files, or save it again"
            raise _refusal(files.folder, str(error) if isinstance(error, Unreadable) else unread) from None
        self._check_unchanged(files)

    def _check_unchanged(self, files: LoraFiles) -> None:
        if stamp_of(files.folder / CONFIG) + stamp_of(files.folder / WEIGHTS) != files.stamp:
            raise FileReplaced


def _module_of(weight: Weight) -> str:
    return plain_name(weight.name).removesuffix(".weight")


def _changes_tower(files: LoraFiles) -> bool:
    """peft starts every B at zero. Training on text alone leaves the tower's so, even if target_modules matches it."""
    extents = read_extents(files.folder / WEIGHTS)
    of_tower = [key for key in extents if OF_TOWER.match(plain_name(key)) and ".lora_A." not in key]
    return not all(".lora_B." in key and extents[key].is_zero() for key in of_tower)


def _check_matrix(stored: Any, key: str, shape: list[int]) -> None:
    header = stored.get_slice(key)
    if header.get_dtype() not in ITEM_BYTES:
        raise Unreadable(f"stores {key:.200} as {header.get_dtype()}. Save it with {FLOATS} values")
    if header.get_shape() != shape:
        raise Unreadable(
            f"has shape {header.get_shape()[:4]} for {key:.200}, but this model and its {CONFIG} imply {shape}. "
            "Use one trained for this model"
        )


def _read(stored: Any, module: _AdaptedModule, weight: Weight, scale: float) -> list[NDArray[np.uint8]]:
    """Returns one weight's part of the blob. B is scaled before it is cut, so that every shard rounds it alike."""
    matrices = []
    shifts = 0
    change = abs(scale)
    for key, rows in ((module.a_key, slice(None)), (module.b_key, whole_of(weight).rows)):
        with np.errstate(over="ignore"):
            matrix = np.array(stored.get_tensor(key)[rows], np.float32)
        peak = float(np.abs(matrix).max())
        if not math.isfinite(peak):
            raise Unreadable(f"holds NaN or infinite values in {key:.200}. Train it again")
        shift = PEAK_EXPONENT - math.frexp(peak)[1]
        matrices.append(np.ldexp(matrix, shift, out=matrix))
        shifts += shift
        change *= peak
    if not change <= MAX_CHANGE:
        raise Unreadable(
            f"changes {module.peft_name:.200} by more than 16 bits can hold. Check its lora_alpha, or train it again"
        )
    factor = math.ldexp(scale, -shifts) if change > 1e-20 else 0  # A denormal would slow the kernel.
    a, b = matrices
    return pack(a, np.concatenate([b[run.start : run.stop] for run in rows_of(weight)]), factor)


def _refusal(folder: Path, problem: str) -> InvalidRequest:
    return InvalidRequest(f"The adapter {str(folder)[:200]!r} {problem}.", FIELD)
