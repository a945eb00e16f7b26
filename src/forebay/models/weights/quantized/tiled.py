"""The scheme that FP8 and compressed-tensors share: rows of codes, with a scale for each tile of the matrix."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from forebay.models.weights.formats import MXFP4, NVFP4
from forebay.models.weights.quantized.scheme import (
    FLOAT_DTYPES,
    Arrays,
    MatrixPart,
    RowIndex,
    Scheme,
    Unpacked,
    unpack_rows,
)

_ONE_VALUE: list[tuple[int, ...]] = [(), (1,), (1, 1)]
_EXPONENTS = "U8", "F8_E8M0"


@dataclass(frozen=True, kw_only=True)
class TiledScheme(Scheme):
    tile_rows: int = 1
    packed: bool = False
    """Whether integers are packed into 32-bit words. Otherwise each takes a signed byte."""
    transposed: bool = False
    """Whether the codes and the scales are stored as [inputs, outputs]. Each code must then be a whole byte."""

    def parts(self, name: str, rows: int, inputs: int) -> dict[str, MatrixPart]:
        # A scale for each row, or for the whole matrix, is known by its shape. Older FP8 configs do not say which.
        shapes = [self._grid(rows, inputs), (rows, 1), (rows,), *_ONE_VALUE]
        scale_dtypes = _EXPONENTS if self.format is MXFP4 else (*FLOAT_DTYPES, *_EXPONENTS, "F8_E4M3")
        parts = {
            "codes": self._codes_part(name, rows, inputs),
            "scales": MatrixPart([f"{name}_scale", f"{name}_scale_inv"], scale_dtypes, shapes),
            "groups": MatrixPart([f"{name}_g_idx"], ("I32", "I64"), [(inputs,)], optional=not self.format.reordered),
            "shape": MatrixPart([f"{name}_shape"], ("I32", "I64"), [(2,)], optional=True),
        }
        if self.format.coding == "integer":
            packed_zeros = self.words(rows), self.groups(inputs)
            optional = not self.format.offset
            parts["zeros"] = MatrixPart([f"{name}_zero_point"], ("I8", "I32"), [packed_zeros, *shapes], optional)
        if self.format is NVFP4:
            parts["divisor"] = MatrixPart([f"{name}_global_scale"], FLOAT_DTYPES, _ONE_VALUE)
        if self.transposed:
            return {key: part._replace(shapes=[shape[::-1] for shape in part.shapes]) for key, part in parts.items()}
        return parts

    def unpack(self, arrays: Arrays, rows: int, inputs: int) -> Unpacked:
        if self.transposed:
            arrays = {key: array.T for key, array in arrays.items()}

        def codes(index: RowIndex) -> NDArray[np.uint8]:
            stored = arrays["codes"][index]
            return self._unsigned(stored) if stored.dtype == np.int8 else unpack_rows(stored, self.bits, inputs)

        scales = arrays["scales"]
        if scales.dtype == np.uint8:
            scales = scales.view(ml_dtypes.float8_e8m0fnu)
        if scales.shape == self._grid(rows, inputs):
            tile = self.tile_rows, self.group_size or inputs
        else:
            scales = scales.reshape(-1, 1)
            tile = rows // len(scales), inputs
        zeros = arrays.get("zeros")
        if zeros is not None:
            zeros = self._unsigned(zeros) if zeros.dtype == np.int8 else unpack_rows(zeros.T, self.bits, rows).T
        groups = arrays.get("groups")
        return Unpacked(
            codes=codes,
            tile=tile,
            scales=scales,
            zeros=None if zeros is None else zeros.reshape(scales.shape),
            groups=None if groups is None or (groups == -1).all() else groups,  # A quantizer leaves unused ones at -1.
            divisor=float(arrays["divisor"].item()) if "divisor" in arrays else 1.0,
        )

    def _grid(self, rows: int, inputs: int) -> tuple[int, int]:
        return -(-rows // self.tile_rows), self.groups(inputs)

    def _codes_part(self, name: str, rows: int, inputs: int) -> MatrixPart:
        if self.format.coding == "e2m1":
            return MatrixPart([f"{name}_packed"], ("U8",), [(rows, inputs // 2)])
        if self.packed:
            return MatrixPart([f"{name}_packed"], ("I32",), [(rows, self.words(inputs))])
        return MatrixPart([name], ("F8_E4M3",) if self.format.coding == "e4m3" else ("I8",), [(rows, inputs)])

    def _unsigned(self, signed: NDArray[Any]) -> NDArray[np.uint8]:
        return signed.view(np.uint8) + np.uint8(1 << self.bits - 1)
