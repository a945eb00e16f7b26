"""The cached responses of all models. They use memory that nothing else needs, and are dropped when something does."""

from collections import OrderedDict
from dataclasses import dataclass

import numpy as np

from forebay.memory.repository_accounts import RepositoryAccount
from forebay.pipelines.request import InferResponse
from forebay.pipelines.signature import Dims
from forebay.pipelines.tensors import TENSOR_OVERHEAD, Blob, InferTensor, Parameters, charged_size

DEFAULT_FRACTION = 4
"""By default the cache may hold a quarter of what the models leave."""


@dataclass(slots=True)
class CachedResponse:
    outputs: dict[str, tuple[str, Dims, memoryview]]
    parameters: Parameters
    size: int

    @staticmethod
    def of(response: InferResponse) -> "CachedResponse":
        """The result refers to the response's own data until `copy_data` is called."""
        outputs = {name: (each.datatype, each.shape, each.blob.view()) for name, each in response.outputs.items()}
        parameter_bytes = sum(256 + 4 * len(f"{name}{value}") for name, value in response.parameters.items())
        size = TENSOR_OVERHEAD + charged_size(response.outputs) + parameter_bytes
        return CachedResponse(outputs, dict(response.parameters), size)

    def copy_data(self) -> None:
        """Let go of the response's data, which may hold a file descriptor or a larger buffer. NumPy frees the GIL."""
        self.outputs = {
            name: (datatype, shape, np.frombuffer(data, np.uint8).copy().data)
            for name, (datatype, shape, data) in self.outputs.items()
        }

    def response(self) -> InferResponse:
        outputs = {name: InferTensor(kind, shape, Blob(data)) for name, (kind, shape, data) in self.outputs.items()}
        return InferResponse(outputs, dict(self.parameters))


class ResponseCache:
    """The least recently used response is dropped first."""

    def __init__(self, memory: RepositoryAccount, max_size: int | None) -> None:
        self.enabled = max_size != 0
        self.generation = 0
        """This changes with each `clear`, so that work begun before one is not stored after it."""
        self._memory = memory
        self._max_size = max_size
        self._entries: OrderedDict[bytes, CachedResponse] = OrderedDict()
        memory.shrink_cache = self._shrink

    def get(self, key: bytes) -> CachedResponse | None:
        entry = self._entries.get(key)
        if entry:
            self._entries.move_to_end(key)
        return entry

    def put(self, key: bytes, entry: CachedResponse) -> bool:
        """Return whether the response was stored."""
        if key in self._entries or entry.size > self._room():
            return False
        self._entries[key] = entry
        self._memory.cached += entry.size
        self._shrink()
        return True

    def clear(self) -> None:
        self.generation += 1
        self._entries.clear()
        self._memory.cached = 0

    def _room(self) -> int:
        return min(self._max_size or self._memory.for_requests // DEFAULT_FRACTION, self._memory.free)

    def _shrink(self) -> None:
        room = self._room()
        while self._entries and self._memory.cached > room:
            _, entry = self._entries.popitem(last=False)
            self._memory.cached -= entry.size
