"""RMS and layer norms."""

import numpy as np

from forebay.backends.cpu.kernels.native import Floats, KernelJob, function, kernel
from forebay.backends.cpu.kernels.vector import PANEL, fma, keep, load, splat, store_first, total


@function
def normalize(
    x: Floats,
    width: int,
    gain: Floats,
    base: float,
    bias: Floats,
    centred: int,
    eps: float,
    residual: Floats,
    has_residual: int,
    out: Floats,
) -> None:
    """Normalize one run of `width` values. `out` may be `x`."""
    mean = np.float32(0)
    if centred:
        sums = splat(0.0)
        for i in range(0, width, PANEL):
            sums = sums + keep(load(x + i), 0, width - i, 0.0)
        mean = total(sums) / np.float32(width)
    squares = splat(0.0)
    for i in range(0, width, PANEL):
        value = keep(load(x + i) - mean, 0, width - i, 0.0)
        squares = fma(value, value, squares)
    scale = 1 / np.sqrt(total(squares) / width + eps)
    for i in range(0, width, PANEL):
        value = fma((load(x + i) - mean) * scale, load(gain + i) + base, load(bias + i))
        store_first(out + i, value + load(residual + i) if has_residual else value, width - i)


@kernel()
def norm(
    job: KernelJob,
    x: Floats,
    stride: int,
    width: int,
    run_stride: int,
    gain: Floats,
    base: float,
    bias: Floats,
    centred: int,
    eps: float,
    residual: Floats,
    has_residual: int,
    out: Floats,
) -> None:
    """Normalize one run of `width` values in each row: the whole row, or one head."""
    for row in range(job.first, job.last):
        start = row * stride + job.group * run_stride
        normalize(x + start, width, gain, base, bias, centred, eps, residual + start, has_residual, out + start)


@kernel()
def standardize(
    job: KernelJob,
    x: Floats,
    stride: int,
    width: int,
    factor: float,
    bias: Floats,
    scale: Floats,
    has_scale: int,
    zeros: Floats,
    eps: float,
    out: Floats,
) -> None:
    """Compute (factor * x - bias) * scale, and then its RMS norm without gains."""
    for row in range(job.first, job.last):
        result = out + row * stride
        for i in range(0, width, PANEL):
            centred = load(x + row * stride + i) * factor - load(bias + i)
            store_first(result + i, centred * load(scale + i) if has_scale else centred, width - i)
        normalize(result, width, zeros, 1.0, zeros, 0, eps, result, 0, result)
