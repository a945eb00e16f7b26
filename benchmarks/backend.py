"""Forebay's back end in this process, for the benchmarks whose peer has no server either."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from forebay.backends.cpu.backend import LOGIT_ROWS, CpuBackend
from forebay.backends.protocol import Backend, Chunk
from forebay.config.options import Precision
from forebay.memory.machine import usable_cores
from forebay.models.hub import locate
from forebay.models.registry import read_model
from forebay.models.weights.checkpoint import open_weights


@contextmanager
def open_backend(
    name: object,
    threads: int | None = None,
    cache_bytes: int = 0,
    max_model_len: int | None = None,
    lora_rank: int = 0,
    max_view_tokens: int = 0,
    **precision: str,
) -> Iterator[CpuBackend]:
    folder = locate(str(name), None)
    model = read_model(folder, max_model_len, max_view_tokens)
    sizes = {"threads": threads or usable_cores(), "sequences": 64, "max_kv_bytes": 1 << 30, "lora_rank": lora_rank}
    backend = CpuBackend(model, open_weights(folder, model), precision=Precision(**precision), **sizes)
    backend.load(cache_bytes=cache_bytes)
    with closing(backend):
        yield backend


def page_tables(backend: Backend, tokens: int) -> list[range]:
    """Return a table for each cache group, with pages of its own for one sequence of that many tokens."""
    groups = len(backend.cache_groups)
    pages = groups * -(-tokens // backend.page_tokens)
    return [range(group, pages, groups) for group in range(groups)]


def with_state(backend: Backend, chunk: Chunk) -> Chunk:
    """Give a chunk a recurrent state that it updates in place, in the pages after those of its tables."""
    first = 1 + max(max(table) for table in chunk.tables)
    pages = range(first, first + backend.state_pages)
    return replace(chunk, state=pages if chunk.start else (), saves=[(chunk.end, pages)]) if pages else chunk


def all_logits(backend: CpuBackend, ids: list[int], first: int = 0, **fields: Any) -> np.ndarray:
    """Return the logits at every position from `first`, taken from the buffer that scoring leaves them in.

    Every `Chunk` gets the `fields`, such as an adapter or an encoder's input.
    """
    tokens = [*ids, 0]
    pages = page_tables(backend, len(ids))
    rows = []
    if first:
        backend.run([with_state(backend, Chunk(tokens, 0, first, pages, **fields))])
    for start in range(first, len(ids), LOGIT_ROWS):
        end = min(len(ids), start + LOGIT_ROWS)
        backend.run([with_state(backend, Chunk(tokens, start, end, pages, scored=range(start, end), **fields))])
        rows.append(backend.logits.buffer[: end - start, : backend.shape.vocab].copy())
    return np.vstack(rows)


def divergence(expected: np.ndarray, found: np.ndarray) -> float:
    """Return the mean KL divergence of rows of logits, in nats."""

    def logs(logits: np.ndarray) -> np.ndarray:
        shifted = logits.astype(float) - logits.max(-1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))

    own = logs(expected)
    return float((np.exp(own) * (own - logs(found))).sum(-1).mean())
