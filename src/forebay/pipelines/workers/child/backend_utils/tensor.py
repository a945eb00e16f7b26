"""Tensors as a Python model sees them, and Triton's names and numbers for their types."""

import io
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from forebay.pipelines import tensors
from forebay.pipelines.workers.child.backend_utils.errors import (
    TritonModelException,
)
from forebay.pipelines.workers.child.backend_utils.text import read_name

TRITONSERVER_MEMORY_CPU = 0
TRITONSERVER_MEMORY_GPU = 1
TRITON_STRING_TO_NUMPY = {f"TYPE_{name.replace('BYTES', 'STRING')}": t.type for name, t in tensors.DTYPES.items()}
_ARRAY_TYPES = (np.ndarray, np.generic)
_BF16 = tensors.DTYPES["BF16"]
_TYPE_NAMES = "BOOL UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 FP16 FP32 FP64 BYTES BF16"
_TYPES_BY_NUMBER = {number: tensors.DTYPES[name].type for number, name in enumerate(_TYPE_NAMES.split(), 1)}


class PreferredMemory:
    """A preference for where a call's outputs go. They always come in CPU memory, as `Tensor.is_cpu` reports."""

    def __init__(self, preferred_memory_type: int, preferred_device_id: int = 0) -> None:
        if preferred_memory_type not in (TRITONSERVER_MEMORY_CPU, TRITONSERVER_MEMORY_GPU):
            raise TypeError("A memory type must be TRITONSERVER_MEMORY_CPU or TRITONSERVER_MEMORY_GPU.")


class Tensor:
    def __init__(self, name: str, numpy_array: NDArray[Any]) -> None:
        if not isinstance(numpy_array, _ARRAY_TYPES):
            raise TypeError(f"The tensor {name!r} needs a NumPy array, not a {type(numpy_array).__name__}.")
        self._name = read_name(name)
        self._array = np.asarray(numpy_array)

    @classmethod
    def from_dlpack(cls, name: str, dlpack_tensor: Any) -> Self:
        """Make a tensor from a DLPack capsule, or from an object that can make one. GPU memory is copied."""
        if hasattr(dlpack_tensor, "__dlpack__"):
            source = dlpack_tensor
        elif type(dlpack_tensor).__name__ == "PyCapsule":
            source = _Capsule(dlpack_tensor)
        else:
            raise TritonModelException(f"A {type(dlpack_tensor).__name__} does not support DLPack.")
        try:
            return cls(name, np.from_dlpack(source))
        except (BufferError, RuntimeError):  # NumPy imports neither BF16 nor GPU memory.
            return cls(name, _import_through_torch(dlpack_tensor))

    def name(self) -> str:
        return self._name

    def as_numpy(self) -> NDArray[Any]:
        if not self._array.flags.writeable:
            self._array = self._array.copy()
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def triton_dtype(self) -> int | None:
        return numpy_to_triton_type(self._array.dtype)

    def is_cpu(self) -> bool:
        return True

    def to_dlpack(self) -> Any:
        return self.__dlpack__()

    def __dlpack__(self, **arguments: Any) -> Any:
        array = self.as_numpy()
        if array.dtype != _BF16:
            return array.__dlpack__(**arguments)
        import torch  # NumPy cannot export BF16.

        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).__dlpack__(**arguments)

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()


@dataclass
class _Capsule:
    """Wraps a bare DLPack capsule, since NumPy takes only objects that can make one."""

    capsule: Any

    def __dlpack__(self, **_: Any) -> Any:
        return self.capsule


def _import_through_torch(dlpack_tensor: Any) -> NDArray[Any]:
    import torch.utils.dlpack

    tensor = torch.utils.dlpack.from_dlpack(dlpack_tensor).cpu()
    return tensor.view(torch.int16).numpy().view(_BF16) if tensor.dtype == torch.bfloat16 else tensor.numpy()


def read_tensors(given: Iterable[Tensor]) -> list[Tensor]:
    listed = list(given)
    for tensor in listed:
        if not isinstance(tensor, Tensor):
            raise TritonModelException(f"A list of tensors holds a {type(tensor).__name__}. Each must be a Tensor.")
    return listed


def packed(given: Iterable[Tensor]) -> tensors.Tensors:
    return {tensor._name: tensors.from_array(tensor._array) for tensor in given}


def unpacked(given: tensors.Tensors) -> list[Tensor]:
    return [Tensor(name, tensor.array()) for name, tensor in given.items()]


def triton_string_to_numpy(triton_type_string: str) -> Any:
    return TRITON_STRING_TO_NUMPY[triton_type_string]


def triton_to_numpy_type(data_type: int) -> Any:
    return _TYPES_BY_NUMBER.get(data_type)


def numpy_to_triton_type(data_type: Any) -> int | None:
    dtype = np.dtype(data_type)
    kind = np.object_ if dtype.kind in "SU" else dtype
    return next((number for number, own in _TYPES_BY_NUMBER.items() if kind == own), None)


def serialize_byte_tensor(input_tensor: NDArray[Any]) -> bytes:
    return bytes(tensors.from_array(input_tensor).blob.view())


def deserialize_bytes_tensor(encoded_tensor: bytes) -> NDArray[Any]:
    strings = []
    data = io.BytesIO(encoded_tensor)
    while length := data.read(4):
        strings.append(data.read(int.from_bytes(length, "little")))
    return np.array(strings, object)
