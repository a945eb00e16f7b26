"""How kernels are declared and called: raw pointers, jobs, and entry points that unpack an instruction's arguments."""

import inspect
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self, TypeVar, cast

import numba
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload

F = TypeVar("F", bound=Callable[..., Any])
OPTIONS = {"error_model": "numpy", "_nrt": False}


class Pointer(Protocol):
    def __add__(self, offset: int) -> Self: ...
    def __getitem__(self, index: int) -> Any: ...
    def __setitem__(self, index: int, value: Any) -> None: ...


class Floats(Pointer, Protocol): ...


class Doubles(Pointer, Protocol): ...


class Ints(Pointer, Protocol): ...


class Stored(Pointer, Protocol):
    """Weights or KV in their stored width. A kernel that takes them is compiled once for each width."""


# Numba has no 16-bit floats. These only carry the bits, and tell `load` how to widen them.
BF16, F16 = (types.Integer(name, bitwidth=16, signed=False) for name in ("bfloat16_bits", "float16_bits"))
STORED = {"bfloat16": BF16, "float16": F16, "float32": types.float32, "int16": types.int16}
FLOATS, INTS = types.CPointer(types.float32), types.CPointer(types.int64)
PARAMETERS = {
    int: types.int64,
    float: types.float64,
    Floats: FLOATS,
    Ints: INTS,
    Doubles: types.CPointer(types.float64),
}


class Job(NamedTuple):
    """One cell of an instruction's grid: rows first to last, and one group of columns or heads."""

    first: int
    last: int
    group: int
    scratch: Floats
    fresh: bool
    """False if this thread's previous job had the same instruction and rows, so that `scratch` still holds its data."""


class Entry(NamedTuple):
    function: Any
    signature: Any
    parameters: list[str]


JOB_SIGNATURE = types.void(INTS, types.int64, types.int64, types.int64, FLOATS, types.int64)
ENTRIES: dict[str, Entry] = {}


def function(source: F) -> F:
    return cast(F, numba.njit(source, no_cpython_wrapper=True, no_cfunc_wrapper=True, **OPTIONS))


def inline(source: F) -> F:
    return cast(F, numba.njit(source, no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True, **OPTIONS))


def primitive(returns: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Declare an operation by its LLVM code: `emit(builder, *values)`. Integers reach it as 64-bit values.

    `returns` is a Numba type, or a function of the argument types.
    """

    def declare(emit: Callable[..., Any]) -> Callable[..., Any]:
        def typer(_: Any, *kinds: Any) -> Any:
            result = returns if isinstance(returns, types.Type) else returns(*kinds)

            def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
                values = [
                    context.cast(builder, value, kind, types.int64) if isinstance(kind, types.Integer) else value
                    for value, kind in zip(cgutils.unpack_tuple(builder, packed[0]), kinds, strict=True)
                ]
                typed = {"kinds": kinds} if "kinds" in inspect.signature(emit).parameters else {}
                value = emit(builder, *values, **typed)
                return context.get_dummy_value() if result == types.void else value

            return result(types.StarArgTuple.from_types(kinds)), generate

        return cast(Callable[..., Any], intrinsic(typer))

    return declare


def call(builder: Any, name: str, returns: Any, *arguments: Any) -> Any:
    """Emit a call to an LLVM intrinsic or a C library function."""
    kind = cgutils.ir.FunctionType(returns, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def overload_operator(operation: Any, left: Any, implementation: Callable[..., Any]) -> None:
    def select(a: Any, b: Any) -> Any:
        def apply(a: Any, b: Any) -> Any:
            return implementation(a, b)

        return apply if isinstance(a, left) else None

    overload(operation, jit_options={**OPTIONS, "forceinline": True})(select)


@primitive(lambda pointer, _: pointer)
def _advance(builder: Any, pointer: Any, offset: Any) -> Any:
    return builder.gep(pointer, [offset])


overload_operator(operator.add, types.CPointer, _advance)


def kernel(*widths: str) -> Callable[[F], F]:
    """Make `source(job, ...)` callable from a program, as "name" or, for each stored width given, as "name_width"."""

    def declare(source: F) -> F:
        annotations = {name: kind for name, kind in source.__annotations__.items() if name not in ("job", "return")}
        for width in widths or [""]:
            kinds = [types.CPointer(STORED[width]) if a is Stored else PARAMETERS[a] for a in annotations.values()]
            name = f"{source.__name__}_{width}".rstrip("_")
            ENTRIES[name] = Entry(_entry(function(source), kinds), JOB_SIGNATURE, list(annotations))
        return source

    return declare


def _entry(body: Callable[..., None], kinds: list[Any]) -> Callable[..., None]:
    def unpack_words(_: Any, words: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            slots = (cgutils.gep_inbounds(builder, values[0], index) for index in range(len(kinds)))
            pointers = (context.get_value_type(kind).as_pointer() for kind in kinds)
            arguments = [builder.load(builder.bitcast(*pair)) for pair in zip(slots, pointers, strict=True)]
            return context.make_tuple(builder, signature.return_type, arguments)

        return types.Tuple(kinds)(words), generate

    unpack = intrinsic(unpack_words)

    def entry(words: Ints, first: int, last: int, group: int, scratch: Floats, fresh: int) -> None:
        body(Job(first, last, group, scratch, fresh != 0), *unpack(words))

    return entry
