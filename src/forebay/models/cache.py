"""The cache folder. Whatever is in it can be made again, and is named by all that it was made from."""

import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import platformdirs


def cache_folder() -> Path:
    return Path(os.environ.get("FOREBAY_CACHE_DIR") or platformdirs.user_cache_dir("forebay"))


def make_writable(folder: Path) -> None:
    """Raises OSError if no file can be made there."""
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Readers see the old file or the whole new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.urandom(8).hex()}")
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def name_for(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def state_of(path: Path) -> str:
    """It changes with any write to the file, even one that puts its modification time back."""
    try:
        found = path.stat()
    except OSError:  # Whoever opens it will say why.
        return ""
    return name_for(path.resolve(), found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino)


def digest_of(path: Path) -> bytes:
    """Of its content, which is read only once for each state of the file."""
    note = cache_folder() / "digests" / state_of(path)
    with suppress(OSError):
        if len(known := note.read_bytes()) == 32:
            return known
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").digest()
    with replacing(note) as file:
        file.write(digest)
    return digest
