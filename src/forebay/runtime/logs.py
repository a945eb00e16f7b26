"""How each of our processes writes its log: as text, or as one JSON object a line.

Once a process serves requests, any exception's message may quote a prompt, so tracebacks leave messages out.
"""

import io
import json
import logging
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

FORMAT_VARIABLE = "FOREBAY_LOG_FORMAT"
LEVEL_VARIABLE = "FOREBAY_LOG_LEVEL"
MESSAGES_VARIABLE = "FOREBAY_LOG_EXCEPTION_MESSAGES"
QUIET_VARIABLES = {"TQDM_DISABLE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "GRPC_VERBOSITY": "NONE"}
"""These silence progress bars and gRPC's core, which cannot write JSON."""
MAX_LINE_LENGTH = 16 << 10
log = logging.getLogger("forebay")


class _Formatter(logging.Formatter):
    """A record may have `fields`, which repeat its message for JSON, and a `request_id`."""

    as_json = False
    hide_messages = False

    def format(self, record: logging.LogRecord) -> str:
        message = record.getMessage().rstrip()
        request_id = getattr(record, "request_id", None)
        error = record.exc_info[1] if record.exc_info else None
        trace = ""
        if error:
            lines = _without_messages(error, set()) if self.hide_messages else traceback.format_exception(error)
            trace = "".join(lines)
        if not self.as_json:
            prefix = f"[{request_id}] " if request_id else ""
            return f"{prefix}{message}\n{trace}".rstrip()
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": message,
        }
        optional = {name: value for name, value in (("request_id", request_id), ("traceback", trace)) if value}
        return json.dumps(entry | optional | getattr(record, "fields", {}))


def _without_messages(error: BaseException, seen: set[int]) -> Iterator[str]:
    """Yield the tracebacks of an error and its causes, with their types but not their messages."""
    seen.add(id(error))
    cause = error.__cause__ if error.__suppress_context__ else error.__context__
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    for earlier in (cause, *members):
        if earlier is not None and id(earlier) not in seen:
            yield from _without_messages(earlier, seen)
    yield "Traceback (most recent call last):\n"
    yield from traceback.format_tb(error.__traceback__)
    number = error.errno if isinstance(error, OSError) else None
    detail = os.strerror(number) if type(number) is int and 0 < number < 256 else "(see --log-exception-messages)"
    yield f"{type(error).__name__}: {detail}\n"


class _LossyFile(io.FileIO):
    """A file that loses what is written on a full disk or a closed pipe. An error would fail whatever was printing."""

    def write(self, data: Any) -> int:
        rest = memoryview(data)
        with suppress(OSError):
            while rest and (written := super().write(rest)):
                rest = rest[written:]
        return len(data)


def _lossy_stream(descriptor: int) -> io.TextIOWrapper:
    return io.TextIOWrapper(_LossyFile(descriptor, "w", closefd=False), errors="backslashreplace", write_through=True)


class _LoggingStream(io.TextIOWrapper):
    """A stand-in for a standard stream, so that what models and libraries print becomes records."""

    def __init__(self, name: str, descriptor: int) -> None:
        super().__init__(io.FileIO(descriptor, "w", closefd=False), "utf-8")
        self._log = log.getChild(name)
        self._unfinished = ""

    def isatty(self) -> bool:
        return False

    def write(self, text: str) -> int:
        *lines, self._unfinished = (self._unfinished + text).split("\n")
        if len(self._unfinished) > MAX_LINE_LENGTH:
            lines.append(self._unfinished)
            self._unfinished = ""
        for line in filter(str.strip, lines):
            self._log.info("%s", line)
        return len(text)


_formatter = _Formatter()
handler = logging.StreamHandler(sys.__stderr__)


def set_up(as_json: bool = False) -> None:
    """Set up this process's log. The root logger is left to models and libraries, which may have their own handlers."""
    _formatter.as_json = as_json
    handler.setFormatter(_formatter)
    if sys.__stderr__:  # It may have been closed.
        sys.stderr = _lossy_stream(2)
        handler.stream = sys.stderr
    log.handlers = [handler]
    log.propagate = False
    log.setLevel(logging.INFO)
    logging.lastResort = handler
    sys.excepthook = lambda _, error, __: log.critical("The process failed.", exc_info=error)
    threading.excepthook = _log_thread_failure
    sys.unraisablehook = lambda failure: log.error("A finalizer failed.", exc_info=failure.exc_value)
    if as_json:
        os.environ.update(QUIET_VARIABLES | os.environ)
        sys.stdout = _LoggingStream("stdout", 1)
        sys.stderr = _LoggingStream("stderr", 2)


def _log_thread_failure(failure: threading.ExceptHookArgs) -> None:
    if failure.exc_type is not SystemExit:
        log.error("A thread failed.", exc_info=failure.exc_value)


def choose(format: str, exception_messages: bool, level: str = "info") -> None:
    """Choose how this process logs, and every process that it starts."""
    os.environ.update({FORMAT_VARIABLE: format, MESSAGES_VARIABLE: str(exception_messages), LEVEL_VARIABLE: level})
    follow_parent()


def follow_parent() -> None:
    """Set up the log as the parent process has chosen."""
    if sys.__stdout__:
        sys.stdout = _lossy_stream(1)
    set_up(os.environ.get(FORMAT_VARIABLE) == "json")
    log.setLevel(os.environ.get(LEVEL_VARIABLE, "info").upper())


def expect_requests() -> None:
    """Leave messages out of tracebacks from here on, unless --log-exception-messages keeps them."""
    _formatter.hide_messages = os.environ.get(MESSAGES_VARIABLE) != "True"
