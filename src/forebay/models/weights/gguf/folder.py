"""Makes and caches the folder that describes a GGUF file: its config, its tokenizer and an index of its tensors."""

import atexit
import hashlib
import logging
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec

from forebay import models
from forebay.models.cache import cache_folder, mark_used, name_for, prune, replacing, state_of
from forebay.models.weights.gguf.mmproj_files import MmprojFile
from forebay.models.weights.gguf.parts import PART_SUFFIX, part_names
from forebay.runtime.errors import StartupError

log = logging.getLogger(__name__)
FILES = (
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "gguf.json",
)
CHECKSUMS = "sha256"
MAX_FOLDERS = 64


def described(path: Path, mmproj: MmprojFile | None = None) -> Path:
    """Returns the folder that describes the model, and makes it if the cache has no sound one.

    `path` is the model's file, or any one of its parts.
    """
    parts = _find_parts(path)
    # The description depends on the families too, so its key covers the whole of this package.
    code = [source.read_bytes() for source in sorted(Path(models.__file__).parent.rglob("*.py"))]
    tower = (state_of(mmproj.path), mmproj.is_required) if mmproj else None
    folder = cache_folder() / "gguf" / name_for([state_of(part) for part in parts], tower, code)
    with suppress(OSError):
        if (folder / CHECKSUMS).read_bytes() == _checksums((folder / name).read_bytes() for name in FILES):
            mark_used(folder)
            return folder
    files = _describe(parts, mmproj)
    try:
        _write(folder, files | {CHECKSUMS: _checksums(files[name] for name in FILES)})
    except OSError as error:
        return _write_elsewhere(path, files, f"Cannot write to {folder.parent} ({error.strerror})")
    prune(folder.parent, MAX_FOLDERS)
    return folder


def _find_parts(path: Path) -> list[Path]:
    """A link with a plain name may lead to one of several parts. In the hub's cache, only the links have names."""
    named = path if PART_SUFFIX.search(path.name) or not PART_SUFFIX.search(path.resolve().name) else path.resolve()
    parts = [named.with_name(name) for name in part_names(named.name)]
    missing = [part.name for part in parts if not part.is_file()]
    if missing:
        raise StartupError(
            f"{path} is one of {len(parts)} parts, and its folder lacks {', '.join(missing)}. Download every part."
        )
    return parts


def _checksums(contents: Iterable[bytes]) -> bytes:
    return b"".join(hashlib.sha256(content).digest() for content in contents)


def _describe(parts: list[Path], mmproj: MmprojFile | None) -> dict[str, bytes]:
    path = parts[0]
    log.info("Reading the vocabulary of %s", path.name)
    command = [sys.executable, "-P", "-m", __package__, *(str(part.absolute()) for part in parts)]
    if mmproj:
        command += ["--mmproj", str(mmproj.path.absolute()), *["--mmproj-required"] * mmproj.is_required]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise StartupError(f"Cannot use {path}. {cause or f'Reading it ended with status {done.returncode}.'}")
    return msgspec.msgpack.decode(done.stdout, type=dict[str, bytes])


def _write(folder: Path, files: dict[str, bytes]) -> None:
    for name, content in files.items():
        with replacing(folder / name) as file:
            file.write(content)


def temporary_folder(files: dict[str, bytes]) -> Path:
    """Returns a folder with the files, which lasts as long as this process."""
    folder = Path(tempfile.mkdtemp(prefix="forebay-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    _write(folder, files)
    return folder


def _write_elsewhere(path: Path, files: dict[str, bytes], cause: str) -> Path:
    try:
        folder = temporary_folder(files)
    except OSError:
        raise StartupError(
            f"{cause} or to TMPDIR, and {path.name} needs room for its vocabulary. Make some, or set FOREBAY_CACHE_DIR."
        ) from None
    log.warning("%s, so every start reads it. Set FOREBAY_CACHE_DIR.", cause)
    return folder
