"""Reads a GGUF model's tensors, through the index in its description, as the original checkpoint has them."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import lru_cache
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forebay.models.cache import state_of
from forebay.models.files import read_json
from forebay.models.layers import Weight
from forebay.models.weights.extents import FLOAT_TYPES, Extent
from forebay.models.weights.file_rows import FileRows, read_array
from forebay.models.weights.formats import BLOCK, FLOAT32, Blocks, TensorData, WeightFormat
from forebay.models.weights.gguf.architectures import find_architecture
from forebay.models.weights.gguf.blocks import KINDS, GgufType
from forebay.models.weights.gguf.index import INDEX, GgufIndex
from forebay.models.weights.gguf.placement import Placer, WeightPlacement
from forebay.models.weights.gguf.projectors import PROJECTOR_TYPES
from forebay.models.weights.gguf.tower_placement import TowerPlacer
from forebay.models.weights.gguf.widening import WidenedType


def decoder_for(kind: str) -> GgufType | WidenedType:
    return KINDS[kind] if kind in KINDS else WidenedType(kind)


@dataclass(frozen=True)
class _SideBySide:
    left: FileRows
    right: FileRows

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        return np.hstack([self.left[rows], self.right[rows]])


@dataclass(frozen=True, kw_only=True)
class _EncodedTensor:
    decoder: GgufType | WidenedType
    format: WeightFormat
    data: FileRows | _SideBySide | NDArray[np.uint8]
    """The bytes of the weight's rows."""
    placement: WeightPlacement
    row_shape: tuple[int, ...]
    scale: float | None

    def __getitem__(self, rows: slice) -> NDArray[Any] | Blocks:
        decoded = self.decoder.decode(self.data[rows])
        if isinstance(decoded, Blocks):
            return self._restore_blocks(decoded)
        if self.placement.columns is not None:
            decoded = decoded[:, self.placement.columns]
        if self.placement.source.values:
            decoded = self.placement.source.values(decoded.astype(np.float32))
        return decoded.reshape(-1, *self.row_shape)

    def _restore_blocks(self, blocks: Blocks) -> Blocks:
        columns = self.placement.columns
        if self.scale is not None:
            blocks = replace(blocks, factors=(blocks.float_factors() * self.scale).astype(blocks.factors.dtype))
        if columns is None:
            return blocks
        if self.format.reordered:
            return replace(blocks, order=np.argsort(columns).astype(np.int32))
        moved = columns[::BLOCK] // BLOCK
        return replace(blocks, codes=blocks.codes[:, moved], factors=blocks.factors[:, moved])


class GgufWeights:
    def __init__(self, folder: Path, needed: list[Weight]) -> None:
        index = read_json(folder / INDEX, GgufIndex)
        config = read_json(folder / "config.json", dict[str, Any])
        self._paths = [Path(file) for file in index.files]
        self._stored = index.tensors
        self.files = {path: state_of(path) for path in self._paths}
        self._placer = Placer(find_architecture(index.architecture), config, index.tensors)
        self._tower_placer = None
        if index.projector_type:
            self._tower_placer = TowerPlacer(PROJECTOR_TYPES[index.projector_type], config, index.tensors)
        self._place = lru_cache(maxsize=1)(self._locate)  # Experts are read in a row, and share a placement.
        self._decoders = {kind: decoder_for(kind) for kind in {tensor.kind for tensor in index.tensors.values()}}
        self._formats: dict[Weight, WeightFormat] = {}
        self._used: set[str] = set()
        sizes: Counter[WeightFormat] = Counter()
        for tensor in needed:
            placement = self._locate(tensor)  # This is not kept, since it has a number for each row.
            self._used.add(placement.name)
            self._formats[tensor] = self._format_at(placement)
            if tensor.quantizable:  # A vision tower has no say in the model's format.
                sizes[self._formats[tensor]] += tensor.size
        self.format = sizes.most_common(1)[0][0]

    def format_of(self, tensor: Weight) -> WeightFormat:
        return self._formats[replace(tensor, expert=None)]

    def extents(self, tensors: list[Weight]) -> dict[str, Extent]:
        """Returns, by name, the tensors that are stored as a checkpoint has them: neither quantized nor changed."""
        found = {}
        for tensor in tensors:
            placement = self._locate(tensor)
            stored = self._stored[placement.name]
            is_whole = stored.size == prod(tensor.whole_shape) and not tensor.experts
            if stored.kind in FLOAT_TYPES and is_whole and placement.source.is_plain and not tensor.transposed:
                found[tensor.name] = Extent(self._paths[stored.part], stored.offset, stored.kind, tensor.whole_shape)
        return found

    def read(self, tensor: Weight) -> TensorData:
        placement = self._place(replace(tensor, expert=None))
        stored = self._stored[placement.name]
        decoder = self._decoders[stored.kind]
        return _EncodedTensor(
            decoder=decoder,
            format=self.format_of(tensor),
            data=self._rows_of(tensor, placement),
            placement=placement,
            row_shape=tensor.shape[1:],
            scale=self._overall_scale(placement, tensor.expert or 0),
        )

    def held_bytes(self, tensor: Weight) -> int:
        """Returns the most memory that `read` takes. Only a transposed matrix is read whole, and then copied."""
        is_whole = self._place(replace(tensor, expert=None)).source.transposed
        return 2 * self.format_of(tensor).bytes_to_read(tensor.size) if is_whole else 0

    def _locate(self, tensor: Weight) -> WeightPlacement:
        in_tower = self._tower_placer.place(tensor) if self._tower_placer else None
        return in_tower or self._placer.place(tensor)

    def _rows_of(self, tensor: Weight, placement: WeightPlacement) -> FileRows | _SideBySide | NDArray[np.uint8]:
        stored = self._stored[placement.name]
        decoder = self._decoders[stored.kind]
        path = self._paths[stored.part]
        row_bytes = prod(tensor.shape[1:]) // decoder.weights * decoder.size

        def rows_at(offset: int, size: int) -> FileRows:
            return FileRows(path, offset, np.dtype(np.uint8), (size,), placement.rows)

        if placement.source.transposed:
            whole = read_array(path, stored.offset, decoder.format.dtype, stored.shape)
            return np.ascontiguousarray(whole.T[placement.rows]).view(np.uint8)
        if placement.source.beside:
            right = self._stored[placement.source.beside]
            return _SideBySide(rows_at(stored.offset, row_bytes // 2), rows_at(right.offset, row_bytes // 2))
        return rows_at(stored.offset + (tensor.expert or 0) * placement.row_count * row_bytes, row_bytes)

    def _format_at(self, placement: WeightPlacement) -> WeightFormat:
        """Columns are put back in order if that moves only whole blocks. Otherwise the product reorders its inputs."""
        stored = self._decoders[self._stored[placement.name].kind].format
        if placement.columns is None or not stored.scales:
            return stored
        moves_blocks = not stored.super_factors and (np.diff(placement.columns.reshape(-1, BLOCK)) == 1).all()
        return stored if moves_blocks else replace(stored, reordered=True)

    def _overall_scale(self, placement: WeightPlacement, expert: int) -> float | None:
        """Returns an NVFP4 matrix's scale, unless the model applies that itself, as Gemma 4 does for each expert."""
        stored = self._stored.get(placement.scale_name)
        if not stored or placement.scale_name in self._used:
            return None
        scales = read_array(self._paths[stored.part], stored.offset, FLOAT32.dtype, (stored.size,))
        return float(scales[expert % len(scales)])
