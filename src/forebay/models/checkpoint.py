"""A folder's safetensors files. Opening them proves that they hold exactly the tensors the model needs."""

import re
import zlib
from math import prod
from pathlib import Path
from typing import Any, Protocol

import ml_dtypes  # noqa: F401 (it gives NumPy the bfloat16 that safetensors asks for)
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from forebay.errors import StartupError
from forebay.models.cache import state_of
from forebay.models.files import shards
from forebay.models.formats import BFLOAT16, FLOAT16, FLOAT32, FLOATS, Format, TensorData
from forebay.models.gguf import weights as gguf_weights
from forebay.models.json_files import read_json
from forebay.models.ops import Tensor, plain_name
from forebay.models.reading import how_to_restore

DTYPES = {"BF16": BFLOAT16, "F16": FLOAT16, "F32": FLOAT32}
# Checkpoints also store values that follow from the config, an encoder's heads, and what reads images.
UNNEEDED = re.compile(
    r"(\.attn\.(masked_)?bias|\.inv_freq|\.position_ids)$"
    r"|^(pooler|cls|lm_head\.(dense|layer_norm|bias|decoder)|vision_tower|multi_modal_projector)\b"
)
HEAD, EMBEDDINGS = "lm_head.weight", ("embed_tokens.weight", "wte.weight")


class Source(Protocol):
    """Where a back end gets its weights."""

    files: dict[Path, str]
    """With the state in which each was found."""

    @property
    def format(self) -> Format: ...

    def format_of(self, tensor: Tensor) -> Format: ...

    def read(self, tensor: Tensor) -> TensorData: ...


class Declared:
    """Weights known only by the type that config.json gives them, which is enough to plan memory."""

    def __init__(self, folder: Path) -> None:
        config = read_json(folder / "config.json", dict[str, Any])
        name = config.get("dtype") or config.get("torch_dtype")
        self.format = FLOATS.get(str(name), FLOAT32)
        self.files: dict[Path, str] = {}

    def format_of(self, tensor: Tensor) -> Format:
        return self.format

    def read(self, tensor: Tensor) -> TensorData:
        raise LookupError(f"{tensor.name} is only declared")


class Checkpoint:
    def __init__(self, folder: Path, needed: list[Tensor]) -> None:
        self.files = {path: state_of(path) for path in map(folder.joinpath, shards(folder))}
        files = {plain_name(name): (file, name) for file in map(_open, self.files) for name in file.keys()}  # noqa: SIM118
        unused = dict(files)
        self._stored: dict[Tensor, tuple[Any, str]] = {}
        for tensor in needed:
            name = plain_name(tensor.name)
            if name not in files and name.endswith(EMBEDDINGS) and all(other.name != HEAD for other in needed):
                name = HEAD  # A tied pair may be stored under either name.
            if name not in files:
                raise StartupError(f"The weights in {folder} lack {tensor.name}. Check that config.json is theirs.")
            self._stored[tensor] = files[name]
            unused.pop(name, None)
            self._check(tensor)
        self._second_copy = unused.pop(HEAD, None)
        if extra := next((stored for name, (_, stored) in unused.items() if not UNNEEDED.search(name)), None):
            raise StartupError(
                f"The weights in {folder} hold {extra}, which the model in config.json has no use for, "
                "so its answers would be wrong. Check that config.json is theirs."
            )

    @property
    def format(self) -> Format:
        """The type of the largest tensor; small ones are often wider."""
        return self.format_of(max(self._stored, key=lambda tensor: prod(tensor.shape)))

    def format_of(self, tensor: Tensor) -> Format:
        file, name = self._stored[tensor]
        return DTYPES[file.get_slice(name).get_dtype()]

    def read(self, tensor: Tensor) -> TensorData:
        file, name = self._stored[tensor]
        tied = self._second_copy if name.endswith(EMBEDDINGS) else None
        expected = _checksum(tied[0].get_tensor(tied[1])) if tied else None  # First, to hold one at a time.
        array: NDArray[Any] = file.get_tensor(name)
        if tied and _checksum(array) != expected:
            raise StartupError(
                f"config.json ties the head to the embeddings, but {HEAD} differs from {name}. "
                "Set tie_word_embeddings to false."
            )
        return (array.T if tensor.transposed else array)[tensor.rows]

    def _check(self, tensor: Tensor) -> None:
        file, name = self._stored[tensor]
        header = file.get_slice(name)
        expected = list(tensor.whole_shape[:: -1 if tensor.transposed else 1])
        if header.get_dtype() not in DTYPES:
            raise StartupError(f"{name} is stored as {header.get_dtype()}. Use weights in {', '.join(DTYPES)}.")
        if header.get_shape() != expected:
            raise StartupError(
                f"{name} has shape {header.get_shape()}, but config.json implies {expected}. "
                "Check that config.json belongs to these weights."
            )


def open_weights(folder: Path, needed: list[Tensor], declared: bool = False) -> Source:
    """If `declared` will do, no safetensors file is needed."""
    if (folder / gguf_weights.INDEX).exists():
        return gguf_weights.GgufWeights(folder, needed)
    return Declared(folder) if declared else Checkpoint(folder, needed)


def _checksum(array: NDArray[Any]) -> int:
    return zlib.crc32(array.view(np.uint8).data)


def _open(path: Path) -> Any:
    try:
        path.open("rb").close()  # safetensors calls any file that it cannot open missing.
        # Mapped files would count as resident memory, beside the packed copy, until loading ends.
        return safe_open(path, framework="numpy", backend="pread")
    except FileNotFoundError:
        raise StartupError(
            f"{path} is missing. Download it again; pickled weights (.bin, .pt) are never read, "
            "so convert those to safetensors."
        ) from None
    except PermissionError:
        raise StartupError(f"Cannot read {path}: Permission denied. Let the server's user read it.") from None
    except (SafetensorError, OSError) as error:
        raise StartupError(f"{path} is cut off or damaged ({error}). {how_to_restore(path)}") from None
