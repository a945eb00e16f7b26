"""Pinned memory, through which a step's inputs and results travel without the host waiting for the device."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from forebay.backends.torch.devices import Device


class Staging:
    """Two steps can be in flight, so there are two halves, which alternate."""

    def __init__(self, device: Device, size: int) -> None:
        self._halves = [device.pinned(size) for _ in range(2)]
        self._used = 0

    def begin_step(self) -> None:
        """Switch halves. The step before the last one must have been collected."""
        self._halves.reverse()
        self._used = 0

    def send(self, array: NDArray[Any], buffer: Tensor) -> Tensor:
        """Copy the array to the start of a flat buffer, and return that part of the buffer in the array's shape."""
        target = buffer[: array.size].view(array.shape)
        staged = self._take(target)
        np.copyto(staged.numpy(), array)
        return target.copy_(staged, non_blocking=True)

    def fetch(self, tensor: Tensor) -> NDArray[Any]:
        """Return an array that will hold the tensor's values once the device has got this far."""
        return self._take(tensor).copy_(tensor, non_blocking=True).numpy()

    def _take(self, like: Tensor) -> Tensor:
        start = self._used
        half = self._halves[0]
        if start + like.nbytes > len(half):
            # Only large images, thousands of biases or many masked draft tokens come here. Unpinned memory works, but
            # its copy waits.
            return torch.empty(like.shape, dtype=like.dtype)
        self._used += -(-like.nbytes // 64) * 64
        return half[start : start + like.nbytes].view(like.dtype).view(like.shape)
