"""Chooses, by name alone, the `mmproj` file that holds a GGUF model's vision tower."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from forebay.models.weights.gguf.parts import PART_SUFFIX

AUTO = "auto"
"""The value of --mmproj that looks for the file."""
_TAG = re.compile(r"(?:^|[-._])(?:UD-|i1-)?(?:B?FP?|[IT]?Q|MXFP|NVFP)(?P<bits>\d+)(?:_[A-Z0-9]{1,3})*$", re.IGNORECASE)
"""The end of a name, such as -Q4_K_M or .f16."""


class MmprojFile(NamedTuple):
    path: Path
    is_required: bool
    """Whether the user named it. One that was only found is left out, with a warning, if it does not fit the model."""


def best_mmproj(model: str, files: Iterable[str]) -> str | None:
    """Chooses as llama.cpp does: from the model's folder or else the nearest above, with the nearest number of bits."""
    folders = list(PurePosixPath(model).parents)
    candidates = [file for file in sorted(files) if _is_mmproj(file) and PurePosixPath(file).parent in folders]

    def distance(file: str) -> tuple[int, int]:
        return folders.index(PurePosixPath(file).parent), abs(_bits(file) - _bits(model))

    return min(candidates, key=distance, default=None)


def mmproj_beside(model: Path) -> MmprojFile | None:
    """Returns a file from the model's folder. Where there are other models too, it must be named after this one."""
    names = [path.name for path in model.parent.glob("*.gguf") if path.is_file()]
    own = _model_name(model.name)
    if any(_model_name(name) != own for name in names if not _is_mmproj(name)):
        names = [name for name in names if _model_name(name) == own]
    best = best_mmproj(model.name, names)
    return MmprojFile(model.with_name(best), is_required=False) if best else None


def _is_mmproj(file: str) -> bool:
    return file.endswith(".gguf") and "mmproj" in PurePosixPath(file).name.lower()


def _stem(file: str) -> str:
    """Returns the name without its part's number, its suffix and the word mmproj."""
    name = PART_SUFFIX.sub(r"\2", PurePosixPath(file).name).lower().removesuffix(".gguf")
    return re.sub(r"^mmproj[-._]|[-._]mmproj", "", name)


def _model_name(file: str) -> str:
    return _TAG.sub("", _stem(file))


def _bits(file: str) -> int:
    tag = _TAG.search(_stem(file))
    return int(tag["bits"]) if tag else 0
