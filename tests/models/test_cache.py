"""The notes of files' digests, which name packed weights."""

import hashlib
import os

import pytest

from forebay.models import cache


@pytest.fixture
def notes(tmp_path, monkeypatch):
    monkeypatch.setenv("FOREBAY_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache/digests"


def test_a_damaged_or_unwritable_note_never_gives_a_wrong_digest(tmp_path, notes):
    (file := tmp_path / "weights").write_bytes(b"weights")
    cache.digest_of(file)
    [note] = notes.iterdir()
    for damaged in b"", bytes(32), bytes(64), note.read_bytes()[:-1]:
        note.write_bytes(damaged)
        assert cache.digest_of(file) == hashlib.sha256(b"weights").digest()
    note.unlink()
    note.mkdir()
    assert cache.digest_of(file) == hashlib.sha256(b"weights").digest()


def test_the_notes_that_were_used_last_are_kept(tmp_path, notes, monkeypatch):
    monkeypatch.setattr(cache, "MOST_DIGESTS", 2)
    for name in "abc":
        (tmp_path / name).write_text(name)
    for name in "abac":
        cache.digest_of(tmp_path / name)
        for note in notes.iterdir():  # The file system's clock is coarse.
            os.utime(note, (0, note.stat().st_mtime - 10))
    assert {note.name for note in notes.iterdir()} == {cache.state_of(tmp_path / name) for name in "ac"}
