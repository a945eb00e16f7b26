"""The values that requests and responses carry: tensors, parameters and errors.

A tensor is kept as the wire has it: little-endian, row-major, and with each BYTES element after its 32-bit length.
"""

import mmap
import os
import struct
from collections.abc import Iterable, Iterator
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

import ml_dtypes
import msgspec
import numpy as np
from numpy.typing import NDArray

from forebay.runtime import linux
from forebay.runtime.errors import Code, ForebayError, InvalidRequest

if TYPE_CHECKING:  # A worker keeps no accounts, so it is spared their imports.
    from forebay.memory.accounts import Account

DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    **{f"{kind}{bits}".upper(): np.dtype(f"{kind}{bits}") for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "BYTES": np.dtype(object),
}
_DATATYPES = {dtype: name for name, dtype in DTYPES.items()}
_LENGTH = struct.Struct("<I")
_MAX_COPIED_BYTES = 16 << 10
"""Copying an array up to this size is quicker than making a view of its bytes."""
TENSOR_OVERHEAD = 1024
"""The bytes that a tensor takes beside its data, with its share of the response that carries it."""
MAX_INLINE_BYTES = 256 << 10
"""More data than this is copied or hashed in a thread, so that the event loop is not held up."""
Parameters = dict[str, bool | int | float | str]


class ErrorInfo(NamedTuple):
    """An error as a plain value. Unlike an exception, it has no traceback to keep tensors alive."""

    code: Code
    message: str

    @staticmethod
    def of(error: ForebayError) -> "ErrorInfo":
        return ErrorInfo(error.code, str(error))


class Blob:
    """A tensor's bytes. They are in this process, or in shared memory that has no name and so cannot be left behind.

    The memory and its charge go with the last reference, so nothing may keep a blob in a cycle or a traceback.
    """

    __slots__ = ("_data", "account", "fd", "size")

    def __init__(self, data: bytes | bytearray | memoryview = b"", fd: int | None = None) -> None:
        self.account: Account | None = None
        self._data = data
        self.fd = fd
        self.size = len(data) if fd is None else os.fstat(fd).st_size

    def view(self) -> memoryview:
        """Return the bytes. Shared memory is mapped privately, so a write reaches no other reader."""
        return memoryview(self._data if self.fd is None else mmap.mmap(self.fd, self.size, access=mmap.ACCESS_COPY))

    def shared(self) -> "Blob":
        """Return a blob with the same bytes in shared memory."""
        if self.fd is not None:
            return self
        with os.fdopen(linux.memfd_create("tensor"), "wb") as file:
            file.write(self._data)
            file.flush()
            return Blob(fd=os.dup(file.fileno()))

    def charge_to(self, account: "Account") -> None:
        """Move the blob's charge to an account, whether or not that has room."""
        account.add(self.size + TENSOR_OVERHEAD)
        if self.account:
            self.account.add(-self.size - TENSOR_OVERHEAD)
        self.account = account

    def __del__(self) -> None:
        if self.fd is not None:
            os.close(self.fd)
        if self.account:
            self.account.add(-self.size - TENSOR_OVERHEAD)


class InferTensor(msgspec.Struct, frozen=True, array_like=True, gc=False):
    datatype: str
    shape: tuple[int, ...]
    blob: Blob

    def reshaped(self, shape: tuple[int, ...]) -> "InferTensor":
        return self if shape == self.shape else InferTensor(self.datatype, shape, self.blob)

    def array(self) -> NDArray[Any]:
        if self.datatype != "BYTES":
            flat = np.frombuffer(self.blob.view(), DTYPES[self.datatype])
            return flat if flat.shape == self.shape else flat.reshape(self.shape)
        return np.fromiter([*self.strings()], object, prod(self.shape)).reshape(self.shape)

    def strings(self) -> Iterator[bytes]:
        """Yield the elements of a BYTES tensor, and raise if they do not fill its data exactly."""
        data = self.blob.view()
        stop = 0
        for _ in range(prod(self.shape)):
            start = stop + _LENGTH.size
            stop = start + _LENGTH.unpack_from(data, stop)[0] if start <= len(data) else start
            if stop > len(data):
                raise InvalidRequest(
                    "A BYTES tensor has an element that runs past its end. Check the elements' lengths."
                )
            yield bytes(data[start:stop])
        if stop != len(data):
            raise InvalidRequest(f"A BYTES tensor has more data than the elements of its shape, {list(self.shape)}.")


Tensors = dict[str, InferTensor]


def data_size(tensors: Tensors) -> int:
    size = 0
    for tensor in tensors.values():  # This runs several times for each request, and a generator takes twice as long.
        size += tensor.blob.size
    return size


def charged_size(tensors: Tensors) -> int:
    return data_size(tensors) + TENSOR_OVERHEAD * len(tensors)


def charge_all(tensors: Tensors, account: "Account") -> None:
    for tensor in tensors.values():
        tensor.blob.charge_to(account)


def from_strings(strings: Iterable[bytes | bytearray], shape: tuple[int, ...]) -> InferTensor:
    data = bytearray()
    for string in strings:
        data += _LENGTH.pack(len(string))
        data += string
    return InferTensor("BYTES", shape, Blob(data))


def from_array(array: NDArray[Any]) -> InferTensor:
    """Make a tensor, which may share the array's memory."""
    datatype = _DATATYPES.get(array.dtype, "BYTES")
    if datatype != "BYTES" and array.nbytes <= _MAX_COPIED_BYTES:
        return InferTensor(datatype, array.shape, Blob(array.tobytes()))
    if array.dtype.kind in "OSU":
        return from_strings((x if isinstance(x, bytes) else str(x).encode() for x in array.flat), array.shape)
    dtype = array.dtype.newbyteorder("=") if array.dtype.byteorder == ">" else array.dtype
    if dtype not in _DATATYPES:
        raise TypeError(f"A tensor cannot hold {array.dtype}. Convert it to one of Triton's types.")
    data = np.ascontiguousarray(array, dtype).reshape(-1).view(np.uint8).data
    return InferTensor(_DATATYPES[dtype], array.shape, Blob(data))
