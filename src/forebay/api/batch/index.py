"""An index of the input's lines. It is in a temporary database, so memory does not grow with the file."""

import os
import shutil
import sqlite3
import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing
from io import BufferedReader
from pathlib import Path
from typing import NamedTuple

from forebay.api.batch.lines import (
    MAX_ID_LENGTH,
    MAX_LINE_LENGTH,
    Addons,
    BatchLine,
    BatchRequest,
    LineError,
    parse,
    read_lines,
)
from forebay.models.files import encoding_of
from forebay.runtime.errors import ForebayError, StartupError

SCHEMA = """
pragma journal_mode = off;
create table lines (
    number integer primary key, offset, size, custom_id text unique, digest, model, prefix_id, has_images, code, message
);
create table finished (number integer primary key, offset, size);
"""
PENDING = "from lines where number not in (select number from finished)"


class PendingLine(NamedTuple):
    number: int
    offset: int
    size: int
    digest: str


class LineIndex:
    """A line has a digest if it can be run, and otherwise an error's code and message."""

    def __init__(self, path: Path, stack: ExitStack) -> None:
        if path.exists() and not path.is_file():
            raise StartupError(f"{path} is not a regular file, and a batch is read twice. Save it as one.")
        self.path = path
        try:
            self._file = stack.enter_context(path.open("rb"))
        except OSError as error:
            raise StartupError(f"Cannot read {path}: {error.strerror}. Give a file of requests.") from None
        encoding = encoding_of(self._file)
        if not encoding.startswith("utf-8"):
            self._file = _as_utf8(path, encoding, stack)
        self._db = stack.enter_context(closing(sqlite3.connect("")))
        self._db.executescript(SCHEMA)
        for line in read_lines(self._file, MAX_LINE_LENGTH):
            self._add(line, parse(line))
        self.total = self._count("from lines")
        if not self.total:
            raise StartupError(f"{path} is empty. Give a file with one request on each line.")

    @property
    def finished(self) -> int:
        return self._count("from finished")

    @property
    def runnable(self) -> int:
        return self._count(f"{PENDING} and digest not null")

    def models(self, besides: Collection[str], limit: int) -> list[str]:
        """Return up to `limit` of the names that the lines give as their `model`."""
        query = "select distinct model from lines where model not null limit ?"
        names = self._db.execute(query, [limit + len(besides)])
        return [name for (name,) in names if name not in besides][:limit]

    def has(self, custom_id: str) -> bool:
        return self._number(custom_id) is not None

    def addons(self, custom_id: str, digest: str) -> Addons | None:
        """Return what that line uses beside the language model, or None if the line has been edited."""
        query = "select model, prefix_id, has_images from lines where custom_id = ? and digest = ?"
        row = self._db.execute(query, [custom_id, digest]).fetchone()
        return Addons(*row) if row else None

    def finish(self, custom_id: str, digest: str, result: BatchLine) -> bool:
        """Record a result, and return whether it is the first for that line as the line reads now."""
        query = "insert or ignore into finished select number, ?, ? from lines where custom_id = ? and digest = ?"
        return self._db.execute(query, [result.offset, result.size, custom_id, digest]).rowcount == 1

    def results(self) -> Iterator[tuple[int, int]]:
        """Return each result's offset and size in the output file, in the order of the input."""
        return self._db.execute("select offset, size from finished order by number")

    def faults(self) -> Iterator[tuple[int, LineError]]:
        query = "select number, code, message, custom_id from lines where code not null"
        for number, code, message, custom_id in self._db.execute(query):
            yield number, LineError(code, message, custom_id)

    def pending(self) -> Iterator[PendingLine]:
        query = f"select number, offset, size, digest {PENDING} and digest not null order by number"
        return map(PendingLine._make, self._db.execute(query))

    def read(self, line: PendingLine) -> BatchRequest:
        number, offset, size, digest = line
        request = parse(BatchLine(number, offset, size, os.pread(self._file.fileno(), size, offset), True))
        if isinstance(request, LineError) or request.digest != digest:
            raise ForebayError(f"{self.path} changed while it was being run. Run the same command again.")
        return request

    def _add(self, line: BatchLine, parsed: BatchRequest | LineError) -> None:
        first = parsed.custom_id and self._number(parsed.custom_id)
        if first:
            # This line's result has no custom_id, or a reader would take it for the first line's.
            parsed = LineError(
                "duplicate_custom_id", f"Line {first} has the custom_id {parsed.custom_id!r} too. Change one."
            )
        if isinstance(parsed, LineError):
            rest: list[str | bool | None] = [None, None, None, None, parsed.code, parsed.message]
        else:
            names = [name and name[: 4 * MAX_ID_LENGTH] for name in (parsed.model, parsed.prefix_id)]
            rest = [parsed.digest, *names, parsed.addons.has_images, None, None]
        row = [line.number, line.offset, line.size, parsed.custom_id, *rest]
        self._db.execute("insert into lines values (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", row)

    def _number(self, custom_id: str) -> int | None:
        row = self._db.execute("select number from lines where custom_id = ?", [custom_id]).fetchone()
        return int(row[0]) if row else None

    def _count(self, rows: str) -> int:
        return int(self._db.execute(f"select count(*) {rows}").fetchone()[0])


def _as_utf8(path: Path, encoding: str, stack: ExitStack) -> BufferedReader:
    """Make a temporary copy, since lines are found by their bytes. A broken character fails only its own line."""
    try:
        with (
            path.open(encoding=encoding, errors="surrogatepass", newline="") as text,
            tempfile.TemporaryFile("w", encoding="utf-8", errors="surrogatepass", newline="") as copy,
        ):
            shutil.copyfileobj(text, copy)
            copy.seek(0)
            return stack.enter_context(os.fdopen(os.dup(copy.fileno()), "rb"))
    except UnicodeError:
        raise StartupError(f"{path} begins as {encoding.upper()}, but is cut off or mixed. Save it as UTF-8.") from None
    except OSError as error:
        raise StartupError(f"Cannot convert {path}: {error.strerror}. Set TMPDIR to a folder with room.") from None
