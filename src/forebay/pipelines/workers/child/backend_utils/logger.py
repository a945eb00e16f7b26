"""A Python model's lines in the server's log."""

import logging

from forebay.pipelines.workers.child.backend_utils.text import read_text
from forebay.pipelines.workers.child.backend_utils.worker import context
from forebay.runtime import logs

_LEVELS = {"warning": logging.WARNING, "error": logging.ERROR, "verbose": logging.DEBUG}


class Logger:
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"
    VERBOSE = "verbose"

    @staticmethod
    def log(message: str, level: str = INFO) -> None:
        message = read_text(message)
        if not isinstance(level, str):
            raise TypeError(f"A level must be Logger.INFO, WARNING, ERROR or VERBOSE, not {level!r}.")
        number = _LEVELS.get(level, logging.INFO)
        logs.log.getChild("model").log(number, "%s (%s): %s", context.folder.parent.name, level, message)

    @staticmethod
    def log_info(message: str) -> None:
        Logger.log(message)

    @staticmethod
    def log_warn(message: str) -> None:
        Logger.log(message, Logger.WARNING)

    @staticmethod
    def log_error(message: str) -> None:
        Logger.log(message, Logger.ERROR)

    @staticmethod
    def log_verbose(message: str) -> None:
        Logger.log(message, Logger.VERBOSE)
