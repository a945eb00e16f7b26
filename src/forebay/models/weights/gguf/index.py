"""The index of a GGUF model's tensors, which its description keeps as gguf.json."""

from math import prod
from pathlib import Path

import msgspec

from forebay.models.files import read_json

INDEX = "gguf.json"


class StoredTensor(msgspec.Struct):
    kind: str
    shape: tuple[int, ...]
    """The shape in NumPy's order, which is the reverse of the file's."""
    part: int
    """The index of its file."""
    offset: int

    @property
    def size(self) -> int:
        return prod(self.shape)


class GgufIndex(msgspec.Struct):
    files: list[str]
    architecture: str
    tensors: dict[str, StoredTensor]
    note: str | None = None
    """What the user should know: which tensors take more room in memory than in the file, or why there is no tower."""
    projector_type: str | None = None
    """This is set if the model has a vision tower. The last of the files is then its mmproj file."""


def read_index(folder: Path) -> GgufIndex | None:
    """Returns the index, if the folder describes a GGUF model."""
    return read_json(folder / INDEX, GgufIndex) if (folder / INDEX).exists() else None


def gguf_note(folder: Path) -> str | None:
    index = read_index(folder)
    return index.note if index else None
