"""Finds the tensor of an `mmproj` file that holds one of a vision tower's weights, and checks that the file fits."""

import re
from math import prod

import numpy as np

from forebay.models.layers import Weight
from forebay.models.weights.extents import FLOAT_TYPES
from forebay.models.weights.gguf.architectures.base import Json, Source
from forebay.models.weights.gguf.placement import WeightPlacement
from forebay.models.weights.gguf.projectors import ProjectorType, Stored
from forebay.runtime.errors import StartupError

_LAYER = re.compile(r"(?<=\.)\d+(?=\.)")
_AUDIO_PREFIXES = "a.", "mm.a."


class TowerPlacer:
    def __init__(self, projector: ProjectorType, config: Json, stored: Stored) -> None:
        self._config = config
        self._stored = stored
        self._sources = projector.sources(config, stored)

    def place(self, weight: Weight) -> WeightPlacement | None:
        """Returns None for a weight of the text model."""
        found = self._find(weight.name.removeprefix("model."))
        if not found:
            return None
        name, source = found
        self._check_shape(weight, name, source)
        total = weight.whole_shape[0]
        order = source.rows(self._config, total) if source.rows else np.arange(total)
        columns = source.columns(self._config, weight.shape[1]) if source.columns else None
        return WeightPlacement(name=name, row_count=total, rows=order[weight.rows], columns=columns, source=source)

    def check(self, needed: list[Weight], matrices: set[Weight]) -> None:
        """Refuses a file that holds too little or too much. Only `matrices` may be quantized."""
        used = set()
        for weight in needed:
            placement = self.place(weight)
            assert placement, weight.name
            used |= {placement.name, placement.source.beside}
            kind = self._stored[placement.name].kind
            is_plain_matrix = weight in matrices and placement.source.is_plain and not weight.stored_shape
            if kind not in FLOAT_TYPES and not is_plain_matrix:
                raise StartupError(
                    f"{placement.name} is stored as {kind}, and Forebay reads it only as F32, F16 or BF16."
                )
        for name in self._stored:
            if name not in used and not name.startswith(_AUDIO_PREFIXES):
                raise StartupError(f"It holds {name}, which Forebay's vision tower has no use for.")

    def _find(self, name: str) -> tuple[str, Source] | None:
        """Looks up the tensor's own name, and then its module's, each as it is and then for any layer."""
        module, dot, last = name.rpartition(".")
        layer = _LAYER.search(name)
        for key, suffix in ((name, ""), (module, dot + last)):
            found = self._sources.get(key) or self._sources.get(_LAYER.sub("#", key))
            if found:
                source = Source((found,)) if isinstance(found, str) else found
                return source.pieces[0].replace("#", layer[0] if layer else "") + suffix, source
        return None

    def _check_shape(self, weight: Weight, name: str, source: Source) -> None:
        names = [name, source.beside] if source.beside else [name]
        for each in names:
            if each not in self._stored:
                raise StartupError(f"It lacks {each}.")
            tensor = self._stored[each]
            expected = weight.whole_shape[::-1] if source.transposed else weight.whole_shape
            # A convolution or a table keeps axes that the weight has joined.
            fits = tensor.shape == expected if len(tensor.shape) <= 2 else tensor.size * len(names) == prod(expected)
            if not fits or tensor.kind != self._stored[name].kind:
                raise StartupError(f"{each} has shape {list(tensor.shape)}, but the model implies {list(expected)}.")
