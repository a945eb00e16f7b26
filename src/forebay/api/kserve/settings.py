"""Triton's trace and log settings. A client may read them, but a call that would change one is refused."""

import logging
from collections.abc import Mapping
from typing import Any

from forebay.api.kserve.control import Control
from forebay.api.transport.routes import Json
from forebay.runtime.errors import InvalidRequest, quoted
from forebay.runtime.logs import log


def trace_settings(control: Control, model_name: str, changes: Mapping[str, Any]) -> Json:
    """Forebay never writes Triton's trace files. Its OpenTelemetry spans are set up at start-up."""
    if model_name:
        control.find(model_name)
    current = {"trace_mode": "triton", "trace_level": ["OFF"], "trace_file": ""}
    _refuse_changes(current, changes, "For OpenTelemetry spans, start the server with --otlp-traces-endpoint.")
    return current


def log_settings(changes: Mapping[str, Any]) -> Json:
    current = {
        "log_file": "",
        "log_info": log.isEnabledFor(logging.INFO),
        "log_warning": log.isEnabledFor(logging.WARNING),
        "log_error": log.isEnabledFor(logging.ERROR),
        "log_verbose_level": int(log.isEnabledFor(logging.DEBUG)),
        "log_format": "default",
    }
    _refuse_changes(current, changes, "Start the server with --log-format or --log-requests.")
    return current


def as_strings(value: object) -> list[str]:
    """Return a setting as gRPC carries a trace setting."""
    return [str(each) for each in (value if isinstance(value, list) else [value])]


def _refuse_changes(current: Json, changes: Mapping[str, Any], remedy: str) -> None:
    """An empty value asks for the default, which every setting has."""
    for name, value in changes.items():
        if value not in (None, []) and (name not in current or as_strings(value) != as_strings(current[name])):
            raise InvalidRequest(f"Forebay cannot change the setting {quoted(name)} while it runs. {remedy}")
