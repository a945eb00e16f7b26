"""The quantized matrices among a checkpoint's tensors."""

import logging
import re
from dataclasses import replace
from typing import Protocol

import numpy as np

from forebay.models.layers import Weight
from forebay.models.model import Model
from forebay.models.weights.extents import FLOAT_TYPES, Extent
from forebay.models.weights.formats import FP8, WeightFormat
from forebay.models.weights.quantized.matrix import QuantizedMatrix
from forebay.models.weights.quantized.method import Method, module_roles
from forebay.models.weights.quantized.scheme import MatrixPart, Scheme
from forebay.models.weights.quantized.tiled import TiledScheme
from forebay.runtime.errors import StartupError

log = logging.getLogger(__name__)
_ACTIVATION_SCALES = re.compile(r"[._](input|output|activation|[qkv]|kv|prob)_(global_)?(scale(_ub)?|zero_point)$")
"""Other runtimes round activations and the KV by these calibrated scales. Forebay finds each token's own instead."""
_ZEROS_IF_UNUSED = re.compile(r"\.(bias|weight_zero_point)$")
"""AutoGPTQ gives every module a bias, and compressed-tensors has saved zero points for floats."""


class StoredTensors(Protocol):
    def find(self, name: str) -> Extent | None: ...

    def take(self, name: str) -> Extent:
        """Returns a tensor and records that the model uses it, or refuses the checkpoint for lacking it."""
        ...


def expected_formats(method: Method, model: Model) -> dict[Weight, WeightFormat]:
    """Returns the format of each weight that the config leads one to expect quantized."""
    modules = {weight: method.module(weight, role) for weight, role in module_roles(model.without_tower).items()}
    schemes = {weight: method.scheme(module) for weight, module in modules.items() if not method.skips(module)}
    return {weight: scheme.format for weight, scheme in schemes.items() if scheme}


class QuantizedTensors:
    """The methods take one of the model's weights, or one expert of it, and the `layout` in which it is stored."""

    def __init__(self, method: Method | None, model: Model, stored: StoredTensors) -> None:
        self._method = method
        self._roles = module_roles(model)
        self._stored = stored
        self._has_warned = False

    def scheme(self, weight: Weight, layout: Weight) -> Scheme | None:
        """Returns None unless the files hold the weight's codes."""
        if not self._method:
            return None
        role = self._roles.get(replace(weight, expert=None))
        scheme = self._method.scheme(self._method.module(weight, role)) if role else None
        if not scheme:
            return None
        if layout.transposed and not weight.transposed:  # Qwen3-VL's experts are published so, in FP8 too.
            if not (isinstance(scheme, TiledScheme) and scheme.format is FP8):
                return None
            scheme = replace(scheme, transposed=True)
        codes = self._stored.find(_parts(scheme, layout)["codes"].names[0])
        return scheme if codes and codes.dtype not in FLOAT_TYPES else None

    def check(self, scheme: Scheme, layout: Weight) -> dict[str, Extent]:
        """Returns the matrix's tensors, once their types and shapes are known to be right."""
        extents = {}
        for key, part in _parts(scheme, layout).items():
            name = next(filter(self._stored.find, part.names), None)
            if name or not part.optional:
                extents[key] = self._stored.take(name or part.names[0])
                _check_part(name or part.names[0], extents[key], part, layout)
        return extents

    def read(self, scheme: Scheme, layout: Weight) -> QuantizedMatrix:
        expert = layout.expert if layout.stacked else None
        arrays = {key: extent.read(expert) for key, extent in self.check(scheme, layout).items() if key != "shape"}
        rows, inputs = layout.whole_shape
        unpacked = scheme.unpack(arrays, rows, inputs)
        matrix = QuantizedMatrix(layout.stored_name, scheme, unpacked, np.arange(rows)[layout.rows], inputs)
        if matrix.loses_precision and not self._has_warned:
            self._has_warned = True
            log.warning(
                "The scales of %s are too small for float16 to hold well, so its weights move by up to 4e-6. "
                "Other matrices may be the same.",
                layout.stored_name,
            )
        return matrix

    def ignores(self, name: str, extent: Extent) -> bool:
        """Returns whether a tensor that no weight uses is one that quantizers save and that Forebay does not need."""
        if not self._method:
            return False
        if _ZEROS_IF_UNUSED.search(name):
            return extent.is_zero()
        return bool(_ACTIVATION_SCALES.search(name))


def _parts(scheme: Scheme, layout: Weight) -> dict[str, MatrixPart]:
    return scheme.parts(layout.stored_name, *layout.whole_shape)


def _check_part(name: str, extent: Extent, part: MatrixPart, layout: Weight) -> None:
    if extent.dtype not in part.dtypes:
        raise StartupError(
            f"{name} is stored as {extent.dtype}, but the quantization_config implies {' or '.join(part.dtypes)}. "
            "Check that config.json belongs to these weights."
        )
    shapes = [(layout.experts, *shape) for shape in part.shapes] if layout.stacked else part.shapes
    if extent.shape not in shapes and not (layout.stacked and name.endswith("_shape")):
        raise StartupError(
            f"{name} has shape {list(extent.shape)}, but config.json implies {list(shapes[0])}. "
            "Check that config.json belongs to these weights."
        )
