"""Reads a folder of soft prompts in PEFT's or TGIS's layout. Every call blocks, and checks a size before it reads."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forebay.models.adapters.files import (
    FLOATS,
    ITEM_BYTES,
    FileReplaced,
    Unreadable,
    open_safetensors,
    refuse_other_tensors,
    stamp_of,
)
from forebay.models.adapters.torch_file import MAX_METADATA, TorchTensor
from forebay.runtime.errors import InvalidRequest, Reason

FIELD = "prefix_id"
PEFT_KEY = "prompt_embeddings"
PEFT_FILES = "adapter_model.safetensors", "adapter_model.bin"
PEFT_CONFIG = "adapter_config.json"
ENCODER_FILE = "encoder.pt"
DECODER_FILE = "decoder.pt"
MAX_ID_LENGTH = 1024
PART_BYTES = 128 << 10


@dataclass(frozen=True)
class PrefixVersion:
    """A soft prompt's file as it was found. Replacing or rewriting it makes another version."""

    path: Path
    name: str
    """The file's name in the prefix's folder, where it may be a link to `path`."""
    stamp: tuple[int, ...]
    for_decoder: bool = False
    """Whether the rows go before an encoder-decoder's start token, and not before the request's input."""
    used_rows: int | None = None
    """If only the file's first rows are the prompt, their number."""


class _SafeTensor:
    def __init__(self, path: Path) -> None:
        self._tensors = open_safetensors(path, MAX_METADATA, "is damaged, or holds far more than a soft prompt")
        if PEFT_KEY not in self._tensors.keys():  # noqa: SIM118
            raise Unreadable(f"has no tensor named {PEFT_KEY}")
        refuse_other_tensors(self._tensors.keys(), PEFT_KEY)
        header = self._tensors.get_slice(PEFT_KEY)
        if header.get_dtype() not in ITEM_BYTES:
            raise Unreadable(f"does not hold {FLOATS} values")
        self.shape = tuple(header.get_shape())
        self.stored_bytes = prod(self.shape) * ITEM_BYTES[header.get_dtype()]

    def read(self) -> NDArray[Any]:
        array: NDArray[Any] = self._tensors.get_tensor(PEFT_KEY)
        return array


class PrefixStore:
    """Soft prompts of [at most `max_tokens`, `width`] values. `max_stored` bounds the bytes that one read may hold."""

    def __init__(self, root: Path, width: int, max_tokens: int, max_stored: int, has_encoder: bool = False) -> None:
        self._root = root
        self._width = width
        self._max_tokens = max_tokens
        self._max_stored = max_stored
        self._has_encoder = has_encoder

    def versions(self, id: str) -> tuple[PrefixVersion, ...]:
        """Returns the files of a prefix. An encoder-decoder's may have one for each stack, the encoder's first."""
        if not self._has_encoder:
            return (self.locate(id),)
        names = *PEFT_FILES, ENCODER_FILE, DECODER_FILE
        found = self._find(id, names)
        if not found:
            raise _not_found(id, names)
        if found[0].name in PEFT_FILES:  # PEFT's `generate` gives the encoder the first rows, and the decoder none.
            return (replace(found[0], used_rows=self._virtual_tokens(id)),)
        return tuple(replace(each, for_decoder=each.name == DECODER_FILE) for each in found)

    def locate(self, id: str) -> PrefixVersion:
        """Returns the one file of a prefix for a model that has no encoder."""
        names = *PEFT_FILES, DECODER_FILE
        for name in names:
            for version in self._find(id, [name]):
                return version
        if self._find(id, [ENCODER_FILE]):
            raise _refusal(id, f"has only an {ENCODER_FILE}, and this model has no encoder", Reason.PREFIX_NOT_FOUND)
        raise _not_found(id, names)

    def measure(self, id: str, version: PrefixVersion) -> tuple[int, int]:
        """Returns the prompt's length in tokens, and the bytes that reading it takes."""
        with self._open(id, version) as tensor:
            return version.used_rows or tensor.shape[0], tensor.stored_bytes

    def read(self, id: str, version: PrefixVersion, measured: tuple[int, int]) -> tuple[NDArray[Any], bytes]:
        """Returns the prompt's rows as they are stored, and a digest of their values as float32."""
        with self._open(id, version) as tensor:
            if (version.used_rows or tensor.shape[0], tensor.stored_bytes) != measured:
                raise FileReplaced
            rows = tensor.read()[: version.used_rows]
            if stamp_of(version.path) != version.stamp:
                raise FileReplaced
        digest = hashlib.sha256()
        for part in parts(rows):
            if not np.isfinite(part).all():
                raise _refusal(id, "holds NaN or infinite values. Tune it again", Reason.PREFIX_NOT_FINITE)
            digest.update(part.data)
        return rows, digest.digest()

    def _find(self, id: str, names: Iterable[str]) -> list[PrefixVersion]:
        """Returns those of the named files that the prefix's folder has."""
        if len(id) > MAX_ID_LENGTH or not re.fullmatch(r"[/\w-]+", id):
            raise _refusal(id, "is not a valid id. Use letters, digits, _, - and /", Reason.PREFIX_INVALID_ID)
        # The root is resolved each time, since a store is often updated by moving a link.
        root = Path(os.path.realpath(self._root))
        found = []
        for name in names:
            path = Path(os.path.realpath(root / id / name))
            if not path.is_relative_to(root):
                problem = "leads out of the prefix store. Name a folder inside it"
                raise _refusal(id, problem, Reason.PREFIX_OUTSIDE_STORE)
            stamp = stamp_of(path)
            if stamp:
                found.append(PrefixVersion(path, name, stamp))
        return found

    def _virtual_tokens(self, id: str) -> int:
        """Returns the length of an encoder-decoder's PEFT prompt. Its file may hold as many rows again."""
        for config in self._find(id, [PEFT_CONFIG]):
            with suppress(OSError, ValueError, RecursionError, LookupError, TypeError), config.path.open("rb") as file:
                count = json.loads(file.read(MAX_METADATA))["num_virtual_tokens"]
                if isinstance(count, int) and count > 0:
                    return count
        problem = f"has no {PEFT_CONFIG} with its num_virtual_tokens. Save it again"
        raise _refusal(id, problem, Reason.PREFIX_PEFT_FOR_ENCODER_DECODER)

    @contextmanager
    def _open(self, id: str, version: PrefixVersion) -> Iterator[TorchTensor | _SafeTensor]:
        name = version.name
        try:
            with version.path.open("rb") as file:
                key = PEFT_KEY if name in PEFT_FILES else None
                safe = name.endswith(".safetensors")
                tensor = _SafeTensor(version.path) if safe else TorchTensor(file, key)
                self._check(id, version, tensor.shape, tensor.stored_bytes)
                yield tensor
        except (InvalidRequest, FileReplaced):
            raise
        except Unreadable as error:
            raise _refusal(id, f"cannot be read: its {name} {error}. Save it again") from None
        except OSError as error:
            raise _refusal(id, f"cannot be read: {error.strerror or 'it is damaged'}. Check its {name}") from None
        except Exception:  # Three parsers run here, and each has its own ways to fail on a damaged file.
            raise _refusal(id, f"cannot be read: its {name} is damaged. Save it again") from None

    def _check(self, id: str, version: PrefixVersion, shape: tuple[int, ...], stored_bytes: int) -> None:
        wrong_shape = f"has shape {list(shape[:4])}, but this model takes [tokens, {self._width}]. Use one tuned for it"
        if len(shape) != 2:
            raise _refusal(id, wrong_shape, Reason.PREFIX_NOT_A_MATRIX)
        length = version.used_rows or shape[0]
        if length < 1:
            raise _refusal(id, wrong_shape, Reason.PREFIX_WRONG_LENGTH, length=length)
        if length > shape[0]:
            raise _refusal(id, f"has {shape[0]} rows, but its {PEFT_CONFIG} counts {length}. Save it again")
        if length > self._max_tokens:
            limit = "--max-prompt-prefix-length and --prompt-cache-size-mb allow"
            problem = f"has {length} tokens, but {limit} {self._max_tokens}. Raise them, or use a shorter one"
            raise _refusal(id, problem, Reason.PREFIX_WRONG_LENGTH, length=length)
        if shape[1] != self._width:
            raise _refusal(id, wrong_shape, Reason.PREFIX_WRONG_WIDTH, width=shape[1], hidden_size=self._width)
        if self._has_encoder and version.name not in PEFT_FILES and length % 2:
            problem = f"has {length} rows in {version.name}, and TGIS's layout takes an even number. Tune it again"
            raise _refusal(id, problem, Reason.PREFIX_ODD_LENGTH)
        if stored_bytes > self._max_stored:
            remedy = "Save a float32 copy that is no view of a larger tensor"
            raise _refusal(id, f"is stored in {stored_bytes} bytes, over the limit of {self._max_stored}. {remedy}")


def parts(rows: NDArray[Any]) -> Iterator[NDArray[np.float32]]:
    """Yields the rows as float32, a few at a time."""
    step = max(1, PART_BYTES // (4 * rows.shape[1]))
    for start in range(0, len(rows), step):
        with np.errstate(over="ignore"):
            part = np.ascontiguousarray(rows[start : start + step], np.float32)
        yield part


def _not_found(id: str, names: Iterable[str]) -> InvalidRequest:
    remedy = f"Name a folder there that holds one of {', '.join(names)}"
    return _refusal(id, f"is not in the prefix store. {remedy}", Reason.PREFIX_NOT_FOUND)


def _refusal(id: str, problem: str, reason: Reason = Reason.PREFIX_UNUSABLE, **facts: object) -> InvalidRequest:
    return InvalidRequest(f"The prefix {id[:200]!r} {problem}.", FIELD).because(reason, id=id[:200], **facts)
