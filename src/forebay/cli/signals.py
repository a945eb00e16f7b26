"""What Ctrl-C and SIGTERM do while there is nothing to wind down."""

import os
import signal
import sys


def exit_at_once_on_signals() -> None:
    """An exception would have to wait for a download's threads. The engine needs no word: it ends with its socket."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _: os._exit(128 + received))


def raise_on_signals() -> None:
    """For a command that has something to clean up."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
