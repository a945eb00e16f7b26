"""Reads which steps the environment asks to have profiled. The profiler itself is `engine/profiler.py`."""

import logging
import os
import re
from pathlib import Path

from forebay.engine.messages import TraceConfig
from forebay.runtime.errors import StartupError

log = logging.getLogger(__name__)
TRACE_VARIABLES = "FOREBAY_PROFILE_START_STOP", "TLLM_PROFILE_START_STOP", "TLLM_GPTM_PROFILE_START_STOP"


def requested_trace(engine_pid: int) -> TraceConfig | None:
    """Return the steps to trace, if any, and create the trace's file."""
    name = next((name for name in TRACE_VARIABLES if os.environ.get(name, "").strip()), None)
    if name is None:
        return None
    if name == TRACE_VARIABLES[-1]:
        log.warning("%s is an old name. Set %s instead.", name, TRACE_VARIABLES[0])
    stretches = []
    for part in filter(str.strip, os.environ[name].split(",")):
        found = re.fullmatch(r"\s*(\d{1,18})\s*(?:-\s*(\d{1,18})\s*)?", part)
        if not found or int(found[1]) > int(found[2] or found[1]):
            raise StartupError(f"{name} has {part!r}. Give iterations and rising ranges, such as 0,10-20.")
        stretches.append((int(found[1]), int(found[2] or found[1])))
    path = Path(os.environ.get("FOREBAY_PROFILE_FILE") or f"forebay-trace-{engine_pid}.json").absolute()
    try:
        path.write_text("[]")
    except OSError as error:
        raise StartupError(f"Cannot write a trace to {path}: {error.strerror}. Set FOREBAY_PROFILE_FILE.") from None
    log.info("Tracing to %s", path)
    return TraceConfig(str(path), stretches)
