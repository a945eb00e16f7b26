"""Copies, products and clamps of values, element by element."""

from forebay.backends.cpu.kernels.linear import activate
from forebay.backends.cpu.kernels.native import Floats, Ints, KernelJob, kernel
from forebay.backends.cpu.kernels.vector import PANEL, load, maximum, minimum, splat, store, store_first


@kernel()
def times(job: KernelJob, x: Floats, stride: int, width: int, factors: Floats, factor_stride: int, out: Floats) -> None:
    """Multiply each row by its own row of `factors`. If their stride is 0, one number multiplies everything."""
    for row in range(job.first, job.last):
        for i in range(0, width, PANEL):
            factor = load(factors + row * factor_stride + i) if factor_stride else splat(factors[0])
            store_first(out + row * stride + i, load(x + row * stride + i) * factor, width - i)


@kernel()
def clamp(
    job: KernelJob,
    x: Floats,
    stride: int,
    width: int,
    low: Floats,
    high: Floats,
    activation: int,
    out: Floats,
    out_stride: int,
) -> None:
    """Clamp every value between two numbers, and then apply the activation."""
    for row in range(job.first, job.last):
        for i in range(0, width, PANEL):
            clamped = minimum(splat(high[0]), maximum(splat(low[0]), load(x + row * stride + i)))
            store_first(out + row * out_stride + i, activate(clamped, activation), width - i)


@kernel()
def gather(job: KernelJob, x: Floats, stride: int, width: int, rows: Ints, out: Floats) -> None:
    """Copy the listed rows of x."""
    for row in range(job.first, job.last):
        for i in range(0, width, PANEL):
            store(out + row * stride + i, load(x + rows[row] * stride + i))


@kernel()
def add_rows(job: KernelJob, x: Floats, stride: int, width: int, rows: Ints, terms: Floats, term_stride: int) -> None:
    """Add the listed row of `terms` to each row of x, in place. A row that lists -1 stays as it is."""
    for row in range(job.first, job.last):
        if rows[row] >= 0:
            for i in range(0, width, PANEL):
                term = load(terms + rows[row] * term_stride + i)
                store_first(x + row * stride + i, load(x + row * stride + i) + term, width - i)
