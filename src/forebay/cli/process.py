"""The set-up that every command gives its own process: signals, the heap, variables and the log."""

import os
import select
import signal
import sys
from collections.abc import Callable

from forebay.memory import heap
from forebay.runtime import logs
from forebay.runtime.errors import ForebayError

TGIS_VARIABLES = {
    "PREFIX_STORE_PATH": "FOREBAY_PREFIX_STORE_PATH",
    "PROMPT_CACHE_SIZE_MB": "FOREBAY_PROMPT_CACHE_SIZE_MB",
    "MAX_PROMPT_PREFIX_LENGTH": "FOREBAY_MAX_PROMPT_PREFIX_LENGTH",
    "OTLP_ENDPOINT": "FOREBAY_OTLP_TRACES_ENDPOINT",
    "OTLP_SERVICE_NAME": "FOREBAY_OTLP_SERVICE_NAME",
}
"""Every command reads these variables of TGIS where its own are not set."""
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_STDOUT = 1


def run(command: Callable[[], object]) -> None:
    """Set up the process and run a command. A `ForebayError` becomes one line in the log, and exit status 1."""
    exit_at_once_on_signals()
    heap.keep_compact()
    for name, value in list(os.environ.items()):
        # Compose files and shell scripts pass on an unset variable as an empty one.
        if name.startswith("FOREBAY_") and not value:
            del os.environ[name]
    for name, own_name in TGIS_VARIABLES.items():
        if os.environ.get(name):
            os.environ.setdefault(own_name, os.environ[name])
    logs.set_up()
    try:
        command()
    except ForebayError as error:
        logs.log.error("forebay: %s", error)
        sys.exit(1)
    except BrokenPipeError:
        if not _output_has_no_reader():
            raise
    finally:
        _flush_output()


def _output_has_no_reader() -> bool:
    """Return whether standard output is a pipe that its reader has closed, as `head` does."""
    poller = select.poll()
    poller.register(_STDOUT, select.POLLERR)
    return bool(poller.poll(0))


def _flush_output() -> None:
    """Drop any output that nobody will read. Python would otherwise report it as it exits."""
    try:
        print(end="", flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), _STDOUT)


def exit_at_once_on_signals() -> None:
    """Have Ctrl-C and SIGTERM exit with no cleanup, since an exception would have to wait for a download's threads.

    The engine exits by itself when its socket closes.
    """
    for number in STOP_SIGNALS:
        signal.signal(number, lambda received, _: os._exit(128 + received))


def raise_on_signals() -> None:
    """Have Ctrl-C and SIGTERM raise SystemExit, for a command that has something to clean up."""
    for number in STOP_SIGNALS:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
