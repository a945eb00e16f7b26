"""The file of results, which is also the record of progress. A run that is killed leaves at most one torn line.

A result's `id` holds a hash of the model's name, a digest of the request and, since format 2, the `Fingerprint` of
what answered it. Results of format 1 have no fingerprint, and are matched by the name alone.
"""

import codecs
import fcntl
import hashlib
import os
import re
import shutil
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from io import FileIO
from itertools import chain
from pathlib import Path
from typing import IO

import msgspec

from forebay.api.batch.index import LineIndex
from forebay.api.batch.lines import MAX_ID_LENGTH, Addons, BatchLine, BatchRequest, LineError, read_lines
from forebay.api.batch.provenance import DIFFERENCES, Fingerprint, Provenance
from forebay.api.transport.http.responses import encode
from forebay.runtime.errors import StartupError

PIECE = 8 * MAX_ID_LENGTH
"""This is enough for a result's start, even with every character of its custom_id escaped."""
OPENING = b'{"id":"batch_req_'
START = re.compile(
    re.escape(OPENING)
    + rb'(?P<name>\w{8})_(?P<digest>line_\d+|[0-9a-f]+)(?:_(?P<fingerprint>[0-9a-f]+(?:_[0-9a-f]+){4}))?",'
    rb'"custom_id":(?P<custom_id>null|"(?:[^"\\]|\\.)*"),'
    rb'"response":(?:null|\{"status_code":(?P<status>\d+))'
)
ELSEWHERE = "Give another --output, or delete it."


class OutputFile:
    """Opening the file drops all but the results that are still valid, and records those in the index."""

    def __init__(self, path: Path, index: LineIndex, provenance: Provenance, stack: ExitStack) -> None:
        self.path = path
        self._stack = stack
        self.provenance = provenance
        self.unverified = 0
        """The number of kept results that are of format 1."""
        self._name = hashlib.sha256(os.fsencode(provenance.model)).hexdigest()[:8]
        if path.exists() and not path.is_file():
            raise StartupError(f"{path} is not a regular file, which resuming needs. Give another --output.")
        if path.exists() and path.samefile(index.path):
            raise StartupError(f"{path} is the input. Give another --output.")
        self._file = self._open_locked(path)
        with path.open("rb") as file:
            kept = sum(line.size for line in read_lines(file, PIECE) if self._is_valid(line, index))
        if kept < path.stat().st_size:
            self._keep_only(index.results())

    def add_fault(self, number: int, fault: LineError) -> None:
        start = self._start(f"line_{number}", fault.custom_id)
        self._append([start, b"null", _error_field(number, fault)])

    def add_response(
        self, number: int, request: BatchRequest, status: int, body: IO[bytes], fault: LineError | None
    ) -> None:
        digest = request.digest
        response = b'{"status_code":%d,"request_id":"req_%b","body":' % (status, digest.encode())
        fingerprint = self.provenance.fingerprint(request.addons)
        start = self._start("_".join([digest, *fingerprint]), request.custom_id) + response
        body.seek(0)
        self._append(chain([start], iter(partial(body.read, PIECE), b""), [b"}" + _error_field(number, fault)]))

    def sync(self) -> None:
        os.fsync(self._file)

    def _start(self, id_suffix: str, custom_id: str | None) -> bytes:
        return OPENING + f'{self._name}_{id_suffix}","custom_id":'.encode() + encode(custom_id) + b',"response":'

    def _append(self, pieces: Iterable[bytes]) -> None:
        """Append all the pieces or none, so that no line ever follows a torn one."""
        size = self._file.seek(0, os.SEEK_END)
        try:
            for piece in pieces:
                while piece:
                    piece = piece[self._file.write(piece) :]
        except OSError:
            self._file.truncate(size)
            raise

    def _open_locked(self, path: Path) -> FileIO:
        try:
            file = self._stack.enter_context(FileIO(path, "a+"))
        except OSError as error:
            raise StartupError(f"Cannot write {path}: {error.strerror}. Give another --output.") from None
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):  # Otherwise another run has just replaced it.
                return file
        except BlockingIOError:
            pass
        raise StartupError(f"Another batch is writing to {self.path}. Wait for it, or give another --output.")

    def _is_valid(self, line: BatchLine, index: LineIndex) -> bool:
        head = line.head.removeprefix(codecs.BOM_UTF8)
        opening = head[: len(OPENING)].rstrip(b"\0")  # A power cut can leave zeros.
        if not line.has_newline and OPENING.startswith(opening):
            return False
        result = START.match(head)
        if not result:
            raise StartupError(f"Line {line.number} of {self.path} is not a result of forebay batch. {ELSEWHERE}")
        if result["status"] != b"200":
            return False
        try:
            custom_id = msgspec.json.decode(result["custom_id"], type=str)
        except ValueError:
            return False
        digest = result["digest"].decode()
        if result["fingerprint"]:
            stored = Fingerprint(*result["fingerprint"].decode().split("_"))
            self._check_fingerprint(line, stored, index.addons(custom_id, digest))
        elif result["name"].decode() != self._name:
            raise StartupError(f"{self.path} holds the results of another model. {ELSEWHERE}")
        if not index.has(custom_id):
            raise StartupError(
                f"Line {line.number} of {self.path} is the result for {custom_id!r}, which {index.path} does not have. "
                f"{ELSEWHERE}"
            )
        is_first = index.finish(custom_id, digest, line)
        if is_first and not result["fingerprint"]:
            self.unverified += 1
        return is_first

    def _check_fingerprint(self, line: BatchLine, stored: Fingerprint, addons: Addons | None) -> None:
        if addons:
            current = self.provenance.fingerprint(addons)
        else:  # An edited line is run again, and may have other add-ons now.
            current = self.provenance.fingerprint(Addons())._replace(addons=stored.addons)
        differences = [text for text, old, new in zip(DIFFERENCES, stored, current, strict=True) if old != new]
        if differences:
            raise StartupError(
                f"Line {line.number} of {self.path} was answered with {' and '.join(differences)} than this run of "
                f"{self.provenance.model} has, so resuming would mix two models' answers. Restore what it was "
                "answered with, give another --output, or delete it."
            )

    def _keep_only(self, results: Iterable[tuple[int, int]]) -> None:
        """The new file is locked and whole before it takes the old one's name."""
        old = self._file
        real = self.path.resolve()
        fresh = real.with_name(f".{real.name}.new")
        self._file = self._open_locked(fresh)
        try:
            self._file.truncate(0)
            shutil.copymode(real, fresh)
            for offset, size in results:
                end = offset + size
                starts = range(offset, end, PIECE)
                self._append(os.pread(old.fileno(), min(PIECE, end - start), start) for start in starts)
            self.sync()
            fresh.replace(real)
        finally:
            fresh.unlink(missing_ok=True)
        old.close()


def _error_field(number: int, fault: LineError | None) -> bytes:
    return b',"error":%b}\n' % encode(fault and {"code": fault.code, "message": fault.message, "line": number})
