"""The register tile, a tuple of up to ROWS vectors, and the one multiply-add loop that every product runs.

Each output is a single chain of fused multiply-adds in order of depth, so a tile's height cannot change its bits.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from forebay.backends.cpu.kernels.native import Floats, Stored, inline, primitive
from forebay.backends.cpu.kernels.vector import (
    PANEL,
    VECTOR,
    Vector,
    emit_fma,
    emit_load,
    emit_store,
    load,
    prefetch,
)
from forebay.backends.cpu.target import SEGMENT, STRIDE, host

ROWS = host().rows
Tile = tuple[Vector, ...]


def _with_tile(typing: Any, body: Any, rows: Any, arguments: Any) -> Any:
    calls = [body.get_call_type(typing, (types.UniTuple(VECTOR, n + 1), *arguments), {}) for n in range(ROWS)]

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        end = builder.append_basic_block()
        switch = builder.switch(values[1], end)
        for height, typed in enumerate(calls, 1):
            builder.position_at_end(builder.append_basic_block())
            switch.add_case(height, builder.block)
            zeros = context.get_constant_null(typed.args[0])
            context.get_function(body, typed)(builder, [zeros, *cgutils.unpack_tuple(builder, values[2])])
            builder.branch(end)
        builder.position_at_end(end)
        return context.get_dummy_value()

    return types.void(body, types.int64, arguments), generate


with_tile = intrinsic(_with_tile)
"""with_tile(body, rows, arguments) calls body(a tile of zeros, *arguments), compiled once for each height."""


def _row_addresses(builder: Any, tile: Any, pointer: Any, stride: Any) -> list[Any]:
    return [builder.gep(pointer, [builder.mul(stride, stride.type(row))]) for row in range(tile.type.count)]


@primitive(lambda tile, *_: tile)
def load_tile(builder: Any, like: Any, pointer: Any, stride: Any) -> Any:
    rows = [emit_load(builder, address) for address in _row_addresses(builder, like, pointer, stride)]
    return cgutils.pack_array(builder, rows)


@primitive(types.void)
def store_tile(builder: Any, tile: Any, pointer: Any, stride: Any) -> None:
    for row, address in enumerate(_row_addresses(builder, tile, pointer, stride)):
        emit_store(builder, address, builder.extract_value(tile, row))


@primitive(lambda tile, *_: tile)
def scale_tile(builder: Any, tile: Any, factors: Any) -> Any:
    return cgutils.pack_array(builder, [builder.fmul(row, factors) for row in cgutils.unpack_tuple(builder, tile)])


@primitive(lambda tile, *_: tile)
def _add_outer(builder: Any, tile: Any, x: Any, weights: Any) -> Any:
    addresses = _row_addresses(builder, tile, x, ir.IntType(64)(STRIDE))
    rows = [
        emit_fma(builder, builder.load(a), weights, builder.extract_value(tile, r)) for r, a in enumerate(addresses)
    ]
    return cgutils.pack_array(builder, rows)


@inline
def accumulate(tile: Tile, x: Floats, panel: Stored, depth: int, ahead: Stored, pace: int) -> Tile:
    """tile + x[rows, depth] @ panel[depth, PANEL], prefetching `pace` bytes from `ahead` for each step of depth."""
    for k in range(depth):
        prefetch(ahead, k * pace)
        tile = _add_outer(tile, x + k, load(panel + k * PANEL))
    return tile


@inline
def staged(row: int, column: int, rows: int) -> int:
    """Where a value lies in a left operand of `rows` rows, laid out as [segment, row, STRIDE]."""
    return (column // SEGMENT * rows + row) * STRIDE + column % SEGMENT


@inline
def split(count: int, parts: int, index: int) -> tuple[int, int]:
    """The bounds of one of `parts` nearly equal shares."""
    return count * index // parts, count * (index + 1) // parts
