"""Finds which bfloat16 matrices compress to 12 bits a weight, and how large they then are.

`kernels/compressed.py` describes the layout. All panels of a matrix have headers of one size, which must hold the
exceptions of its worst panel. Memory is planned before it is filled, so the weights are read once beforehand to count
those. The counts are cached.
"""

import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import msgspec
import numpy as np

from forebay.backends.cpu import packing
from forebay.backends.cpu.arena import LINE
from forebay.backends.cpu.operands import FIRST_EXCEPTION, MAX_COMPRESSED_PANEL, TABLE_SIZE
from forebay.backends.cpu.target import host
from forebay.memory.heap import reusing_blocks
from forebay.models.cache import cache_folder, mark_used, name_for, prune, read_sealed, write_sealed
from forebay.models.layers import Weight
from forebay.models.weights.checkpoint import WeightSource, held_bytes
from forebay.models.weights.formats import BFLOAT16, BLOCK, TensorData
from forebay.runtime.progress import progress

log = logging.getLogger(__name__)
MIN_WEIGHTS = 16 << 20
"""A smaller model stays in the CPU's cache, where decompressing would only cost time."""
USUAL_SHARE = 1 / 1024
"""Every header has room for this share of its panel as exceptions. Real models average a quarter of it."""
MAX_SHARE = 1 / 64
"""With more exceptions than this, restoring them takes longer than reading plain weights."""
MAX_CACHED_MODELS = 256
COUNTED_AT_ONCE = 1 << 15
"""NumPy widens what it counts to 64 bits. This many values then still fit in the second-level cache."""


def header_sizes(source: WeightSource, weights: list[Weight], threads: int, max_bytes: int) -> dict[Weight, int]:
    """Return the bytes in each panel's header, for those of the weights that compress.

    The usual sizes are assumed if there are no files to read, or if even those sizes would be over `max_bytes`.
    """
    weights = [weight for weight in weights if _panel_weights(weight) <= MAX_COMPRESSED_PANEL]
    total = sum(weight.size for weight in weights)
    if total < MIN_WEIGHTS:
        return {}
    counts = _cached_counts(source, weights, threads) if source.files and total * 3 // 2 <= max_bytes else None
    return {
        weight: header_size(max(count, int(USUAL_SHARE * _panel_weights(weight))))
        for weight, count in zip(weights, counts or [0] * len(weights), strict=True)
        if count <= MAX_SHARE * _panel_weights(weight)
    }


def header_size(exceptions: int) -> int:
    """One more word ends the list of exceptions."""
    return -(-4 * (FIRST_EXCEPTION + exceptions + 1) // LINE) * LINE


def _panel_weights(weight: Weight) -> int:
    return host().panel * -(-weight.shape[1] // BLOCK) * BLOCK


def _cached_counts(source: WeightSource, weights: list[Weight], threads: int) -> list[int]:
    path = cache_folder() / "exceptions" / name_for(source.files, weights, host().panel, packing.code_digest())
    known = read_sealed(path)
    if known:
        mark_used(path)
        return msgspec.msgpack.decode(known, type=list[int])
    log.info("Reading the weights to see how well they compress. Later starts reuse the result.")
    with reusing_blocks(), ThreadPoolExecutor(min(threads, packing.MAX_THREADS), "counting") as workers:
        # A tensor that is read whole is counted alone, so that this takes no more memory than loading will.
        counts = {weight: most_exceptions(source, weight) for weight in weights if held_bytes(source, weight)}
        others = [weight for weight in weights if weight not in counts]
        found = workers.map(partial(most_exceptions, source), others)
        counts.update(zip(others, progress("Reading weights", found, len(others)), strict=True))
    in_order = [counts[weight] for weight in weights]
    with suppress(OSError):
        write_sealed(path, msgspec.msgpack.encode(in_order))
    prune(path.parent, MAX_CACHED_MODELS)
    return in_order


def most_exceptions(source: WeightSource, weight: Weight) -> int:
    """Return the most weights that any one panel has outside its table."""
    matrices = [weight.of_expert(index) for index in range(weight.experts)] or [weight]
    return max(_most_in_matrix(source.read(matrix), weight) for matrix in matrices)


def _most_in_matrix(matrix: TensorData, weight: Weight) -> int:
    outputs, inputs = weight.shape
    panel = host().panel
    rows = packing.strip_rows(inputs)
    most = 0
    for first in range(0, outputs, rows):
        with np.errstate(over="ignore"):  # Packing reports a weight that is too large.
            strip = np.ascontiguousarray(matrix[first : first + rows], BFLOAT16.dtype)
        for row in range(0, len(strip), panel):
            high_bytes = strip[row : row + panel].view(np.uint8).ravel()[1::2]
            counts = np.zeros(256, np.int64)
            counts[0] = _panel_weights(weight) - len(high_bytes)  # Padding is zeros.
            for start in range(0, len(high_bytes), COUNTED_AT_ONCE):
                counts += np.bincount(high_bytes[start : start + COUNTED_AT_ONCE], minlength=256)
            most = max(most, int(np.sort(counts)[:-TABLE_SIZE].sum()))
    return most
