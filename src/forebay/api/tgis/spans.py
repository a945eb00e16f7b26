"""The attributes that TGIS gives the spans `generate` and `generate_stream`."""

import time
from collections.abc import Mapping

from forebay.runtime.spans import Span
from forebay.serving.output import SequenceOutput

INPUT_CHARACTERS = 32
MAX_INPUTS = 8
"""An attribute has no room for the start of more inputs than this."""


def describe_call(span: Span, metadata: Mapping[str, str], texts: list[str], prefix_id: str) -> None:
    starts = [text[:INPUT_CHARACTERS] for text in texts[:MAX_INPUTS]]
    span.set(
        {
            "correlation_id": metadata.get("x-correlation-id", "<none>"),
            "prefix_id": prefix_id or None,
            "input_bytes": sum(len(text.encode()) for text in texts),
            "input": ", ".join(starts) if span.includes_prompts else None,
        }
    )


def describe_answer(span: Span, output: SequenceOutput, arrived_at: float) -> None:
    """In TGIS a batch's inputs overwrite each other's figures, so the caller gives the last."""
    admitted_at = output.admitted_at if output.tokens else time.monotonic()
    inference = output.last_token_at - admitted_at if output.tokens else 0
    seconds = {
        "validation_time": output.arrived_at - arrived_at,
        "queue_time": admitted_at - output.arrived_at,
        "inference_time": inference,
        "time_per_token": inference / max(1, len(output.tokens)),
        "total_time": time.monotonic() - arrived_at,
    }
    span.set({name: rust_duration(value) for name, value in seconds.items()})
    span.set({"input_toks": len(output.prompt)})


def rust_duration(seconds: float) -> str:
    """Write a time as Rust prints a `Duration`, such as "12.3ms"."""
    nanoseconds = max(0, round(seconds * 1e9))
    for unit, digits in (("s", 9), ("ms", 6), ("µs", 3)):
        whole, fraction = divmod(nanoseconds, 10**digits)
        if whole:
            return f"{whole}.{fraction:0{digits}}".rstrip("0").rstrip(".") + unit
    return f"{nanoseconds}ns"
