"""How a model's weights lie on a device, and the bytes that they take. Nothing here needs PyTorch.

A layer's weights lie end to end in as few matrices as their formats allow, and each matrix makes one product.
`packed.py` describes a quantized matrix.
"""

from math import prod
from typing import NamedTuple

from forebay.backends.cpu import library, packing
from forebay.backends.loading import ModelFiles
from forebay.backends.precision import FormatChoice
from forebay.config.options import Precision
from forebay.models.layers import Linear, Weight
from forebay.models.model import find_all, tensors
from forebay.models.sharding import whole_of
from forebay.models.trace import ModelTrace
from forebay.models.weights.checkpoint import held_bytes
from forebay.models.weights.formats import BLOCK, SUPER_BLOCK, WeightFormat

DEPTH = 64
"""A product takes this many inputs at a time. A quantized matrix is padded to a multiple of it."""
STRIP = 1 << 21
"""A tensor is read, converted and sent to the device this many weights at a time."""


class MatrixLayout(NamedTuple):
    weights: tuple[Weight, ...]
    format: WeightFormat | None
    """None stands for the back end's 16-bit type."""

    @property
    def outputs(self) -> int:
        """The outputs of one expert."""
        return sum(weight.shape[0] for weight in self.weights)

    @property
    def inputs(self) -> int:
        return self.weights[0].shape[1]

    @property
    def copies(self) -> int:
        """The number of experts, or 1 for a dense layer."""
        return self.weights[0].experts or 1

    @property
    def bytes(self) -> int:
        if not self.format:
            return 2 * self.copies * self.outputs * self.inputs
        codes = -(-self.inputs // DEPTH) * DEPTH * self.format.bits // 8
        factors = 4 * sum(map(sum, factor_words(self.format, self.inputs)))
        order = 4 * self.inputs if self.format.reordered else 0
        return self.copies * (self.outputs * (codes + factors) + order)


def strip_rows(weight: Weight) -> int:
    return max(1, STRIP // prod(weight.shape[1:]))


def plane_bits(weight_format: WeightFormat) -> list[int]:
    """Return the widths of the bit fields that a code is cut into, lowest first."""
    return [bits for bits in (8, 4, 2, 1) if weight_format.bits & bits]


def factor_words(weight_format: WeightFormat, inputs: int) -> tuple[list[int], list[int]]:
    """Return the 32-bit words of one output in each tensor of factors, and in each tensor of super-factors."""
    blocks = -(-inputs // DEPTH) * DEPTH // BLOCK
    words = -(-blocks * weight_format.scales * weight_format.factor_dtype.itemsize // 4)
    super_words = -(-blocks // SUPER_BLOCK)
    return [words] * (2 if weight_format.offset else 1), [super_words] * weight_format.super_factors


class WeightLayout:
    def __init__(self, files: ModelFiles, precision: Precision, is_draft: bool = False) -> None:
        self._source = files.weights
        self._tensors = tensors(files.model)
        self._choice = FormatChoice(files.weights, precision, is_draft)
        self.matrices = {layer.stored: self._matrices_of(layer) for layer in find_all(files.model, Linear)}

    @property
    def quantizes(self) -> bool:
        """Whether loading has to round any plain weights to codes."""
        quantized = (weight for matrix in self._all() if matrix.format for weight in matrix.weights)
        return any(not self._source.format_of(whole_of(weight)).scales for weight in quantized)

    @property
    def bytes(self) -> int:
        """The bytes on the device. Vectors count as float32."""
        in_matrices = {weight for matrix in self._all() for weight in matrix.weights}
        vectors = sum(tensor.size for tensor in self._tensors if tensor not in in_matrices)
        return sum(matrix.bytes for matrix in self._all()) + 4 * vectors

    @property
    def loading_bytes(self) -> int:
        """The most host memory that loading takes beside the weights."""
        compiler = library.memory_to_prepare(["run", packing.QUANTIZER]) if self.quantizes else 0
        return max(compiler, *map(self._reading_bytes, self._tensors))

    def bytes_read(self, trace: ModelTrace) -> int:
        """Return the bytes of weights that a step of one token reads."""
        layers = trace.body.linears + trace.head.linears
        for mixture in trace.body.mixtures + trace.head.mixtures:
            layers += mixture.linears * mixture.routing.top_k
        return sum(matrix.bytes // matrix.copies for layer in layers for matrix in self.matrices[layer.stored])

    def _reading_bytes(self, tensor: Weight) -> int:
        strip = min(tensor.shape[0], strip_rows(tensor)) * prod(tensor.shape[1:])
        return held_bytes(self._source, whole_of(tensor)) + strip * packing.STRIP_COPIES

    def _all(self) -> list[MatrixLayout]:
        return [matrix for matrices in self.matrices.values() for matrix in matrices]

    def _matrices_of(self, layer: Linear) -> list[MatrixLayout]:
        matrices: list[MatrixLayout] = []
        for weight in layer.weights:
            chosen = self._choice.for_weight(whole_of(weight))
            kept = chosen if chosen.scales else None
            if matrices and matrices[-1].format == kept and not chosen.reordered:
                matrices[-1] = MatrixLayout((*matrices[-1].weights, weight), kept)
            else:
                matrices.append(MatrixLayout((weight,), kept))
        return matrices
