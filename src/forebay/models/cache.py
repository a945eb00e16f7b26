"""The cache folder. Whatever is in it can be made again, and is named by all that it was made from."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import platformdirs

MOST_DIGESTS = 1024


def cache_folder() -> Path:
    return Path(os.environ.get("FOREBAY_CACHE_DIR") or platformdirs.user_cache_dir("forebay"))


def prune(folder: Path, keep: int) -> None:
    """Deletes all but the entries that were used last."""
    with suppress(OSError):  # Another process may be doing the same.
        for entry in sorted(folder.iterdir(), key=lambda entry: -entry.stat().st_mtime_ns)[keep:]:
            if entry.is_dir():
                shutil.rmtree(entry)
            else:
                entry.unlink()


def mark_used(entry: Path) -> None:
    with suppress(OSError):
        os.utime(entry)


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


def write_sealed(path: Path, body: bytes) -> None:
    with replacing(path) as file:
        file.write(hashlib.sha256(body).digest() + body)


def read_sealed(path: Path) -> bytes | None:
    """None if it is missing, unreadable or not as it was written."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    return stored[32:] if hashlib.sha256(stored[32:]).digest() == stored[:32] else None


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
    if known := read_sealed(note):
        mark_used(note)
        return known
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").digest()
    with suppress(OSError):
        write_sealed(note, digest)
    prune(note.parent, MOST_DIGESTS)
    return digest
