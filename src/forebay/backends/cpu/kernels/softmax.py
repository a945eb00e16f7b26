"""Attention's softmax, one span at a time.

A partial result is a query's attention over some spans: its largest score (top), the total of its weights relative to
that (mass), and the values summed by those weights. Each span's is computed without regard to any other span, and they
are merged one by one in order of position. So no bit depends on which job computed a span, or for which other queries.
"""

from typing import Any

import numpy as np

from forebay.backends.cpu.kernels.attention_tile import coarse_exp2
from forebay.backends.cpu.kernels.native import Floats, Stored, inline
from forebay.backends.cpu.kernels.stored import sums_integers
from forebay.backends.cpu.kernels.vector import (
    LOG2_E,
    PANEL,
    Vector,
    exp2,
    fma,
    keep,
    largest,
    load,
    maximum,
    splat,
    store,
    store_shorts,
    tanh,
    total,
)
from forebay.backends.scores import LOWEST

MASS = np.float32(32_767)
"""A span's weights of 16-bit integers add up to this, so that their product with the values cannot overflow."""


@inline
def cap_scores(scores: Floats, start: int, stop: int, factor: Any, cap: float) -> None:
    """Replace each score by its capped value, in units of `cap`."""
    for i in range(start, stop, PANEL):
        store(scores + i, tanh(load(scores + i) * (factor / (cap * LOG2_E))))


@inline
def bias_scores(
    scores: Floats, start: int, stop: int, factor: Any, query: int, biases: Floats, reach: int, slope: Any
) -> None:
    """Scale the scores, and add the bias for each key's offset from the position `query`.

    `biases` is indexed by the offset, from -reach to reach. Beyond those ends the bias goes on with this `slope`.
    """
    for i in range(start, stop, PANEL):
        offset = i - query
        listed = max(-reach, min(offset, reach - PANEL))
        bias = load(biases + listed) + slope * np.float32(offset - listed)
        store(scores + i, fma(load(scores + i), factor / LOG2_E, bias))


@inline
def mask_scores(scores: Floats, start: int, stop: int, low: int, high: int) -> None:
    """Hide the scores outside low to high, up to the end of the panel that `stop` falls in."""
    for i in range(start, min(low, stop), PANEL):
        store(scores + i, keep(load(scores + i), low - i, PANEL, -np.inf))
    for i in range(max(start, high // PANEL * PANEL), stop, PANEL):
        store(scores + i, keep(load(scores + i), 0, high - i, -np.inf))


@inline
def top_score(scores: Floats, start: int, stop: int, factor: Any) -> Any:
    tops = splat(-np.inf)
    for i in range(start, stop, PANEL):
        tops = maximum(load(scores + i), tops)
    return max(np.float32(LOWEST), largest(tops) * factor)


@inline
def weigh_scores(
    like: Stored, scores: Floats, start: int, stop: int, factor: Any, top: Any, value_scales: Floats
) -> tuple[Any, Any]:
    """Turn scores into weights for the stored values. Return their mass, and their total with the values' scales."""
    mass = splat(0.0)
    scaled_mass = splat(1e-34)
    for i in range(start, stop, PANEL):
        below_top = fma(load(scores + i), factor, -top)
        weights = coarse_exp2(below_top) if sums_integers(like) else exp2(below_top)
        scaled = weights * load(value_scales + i)
        store(scores + i, scaled)
        mass = mass + weights
        scaled_mass = scaled_mass + scaled
    return total(mass), total(scaled_mass)


@inline
def stage_weights(like: Stored, weights: Floats, start: int, stop: int, scaled_mass: Any) -> Any:
    """Round the weights in place if the tile multiplies integers, and return the value of one unit."""
    if not sums_integers(like):
        return np.float32(1)
    inverse = MASS / scaled_mass
    for i in range(start, stop, PANEL):
        store_shorts(weights + i // 2, load(weights + i) * inverse)
    return scaled_mass * (np.float32(1) / MASS)


@inline
def merge(top: Vector, mass: Vector, later_top: Vector, later_mass: Vector) -> tuple[Vector, Vector, Vector, Vector]:
    """Merge two partial results in each lane. Return the top, the mass, and the factors for the two sums."""
    merged_top = maximum(later_top, top)
    old = exp2(top - merged_top)
    new = exp2(later_top - merged_top)
    return merged_top, fma(later_mass, new, mass * old), old, new
