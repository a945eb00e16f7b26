"""Writes a GGUF model's description to stdout: `python -m forebay.models.weights.gguf [--mmproj FILE] PART...`.

This runs as a process of its own, so that the memory that reading a vocabulary takes is given back.
"""

import argparse
import json
import sys
from functools import partial
from pathlib import Path

import msgspec
import numpy as np

from forebay.models.files import how_to_refetch
from forebay.models.gguf_outline import Mmproj, outline
from forebay.models.weights.gguf import config, vocabulary
from forebay.models.weights.gguf.architectures.base import DIVISORS
from forebay.models.weights.gguf.checks import join_parts, refuse_unknown_types, refuse_unusable
from forebay.models.weights.gguf.header import DamagedHeader, Header, read_header
from forebay.models.weights.gguf.index import StoredTensor
from forebay.models.weights.gguf.mmproj_files import MmprojFile
from forebay.models.weights.gguf.weights import decoder_for
from forebay.runtime.errors import StartupError


def describe(paths: list[Path], mmproj: MmprojFile | None = None) -> dict[str, str]:
    """Returns the text of each file of the description, by its name."""
    header = join_parts([path.name for path in paths], [_read_part(paths, part) for part in range(len(paths))])
    refuse_unusable(header)
    _check_lengths(paths, header)
    metadata = header.metadata
    divisors = _read_divisors(paths, header.tensors.get(DIVISORS))
    tower = None
    if mmproj:
        reader = partial(_read_mmproj, [*paths, mmproj.path])
        tower = Mmproj(mmproj.path.name, str(mmproj.path.resolve()), reader, mmproj.is_required)
    return outline(paths[0].name, header, [str(path.resolve()) for path in paths], divisors, tower) | {
        "generation_config.json": json.dumps(config.generation_config(metadata)),
        "tokenizer.json": vocabulary.tokenizer(metadata).to_str(),
    }


def _read_part(paths: list[Path], part: int) -> Header:
    try:
        with paths[part].open("rb") as file:
            return read_header(file, part)
    except DamagedHeader as error:
        raise _damaged(paths, part, str(error)) from None


def _read_mmproj(paths: list[Path]) -> Header:
    """Reads the last of the files."""
    try:
        header = _read_part(paths, len(paths) - 1)
    except OSError as error:
        raise StartupError(f"Cannot read it: {error.strerror}.") from None
    refuse_unknown_types(header)
    _check_lengths(paths, header)
    return header


def _check_lengths(paths: list[Path], header: Header) -> None:
    for tensor in header.tensors.values():
        decoder = decoder_for(tensor.kind)
        if tensor.offset + tensor.size // decoder.weights * decoder.size > paths[tensor.part].stat().st_size:
            raise _damaged(paths, tensor.part, "it ends before its tensors do")


def _read_divisors(paths: list[Path], tensor: StoredTensor | None) -> list[float] | None:
    if not tensor:
        return None
    dtype = decoder_for(tensor.kind).format.dtype
    return list(np.fromfile(paths[tensor.part], dtype, tensor.size, offset=tensor.offset).tolist())


def _damaged(paths: list[Path], part: int, cause: str) -> StartupError:
    subject = paths[part].name if len(paths) > 1 else "It"
    remedy = how_to_refetch(paths[part]) or "Download it again."
    return StartupError(f"{subject} is cut off, damaged or not GGUF ({cause}). {remedy}")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", type=Path, nargs="+")
    parser.add_argument("--mmproj", type=Path)
    parser.add_argument("--mmproj-required", action="store_true")
    arguments = parser.parse_args()
    paths = arguments.parts
    try:
        files = describe(paths, arguments.mmproj and MmprojFile(arguments.mmproj, arguments.mmproj_required))
    except (StartupError, OSError) as error:
        sys.exit(str(error))
    except Exception as error:  # Metadata has no schema, so damage shows as whatever then goes wrong.
        sys.exit(str(_damaged(paths, 0, f"{type(error).__name__}: {str(error)[:200]}")))
    sys.stdout.buffer.write(msgspec.msgpack.encode({name: text.encode() for name, text in files.items()}))


if __name__ == "__main__":
    main()
