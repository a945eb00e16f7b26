"""Pinned memory, through which a step's inputs and results travel without the host waiting for the device."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from forebay.backends.torch.devices import Device


class Staging:
    """Two steps can be in flight, so they take turns with its halves."""

    def __init__(self, device: Device, size: int) -> None:
        self._halves, self._used = [device.pinned(size) for _ in range(2)], 0

    def turn(self) -> None:
        """The step before the last one must have been collected."""
        self._halves.reverse()
        self._used = 0

    def send(self, array: NDArray[Any], buffer: Tensor) -> Tensor:
        """To the start of a flat buffer. Returns that part, in the array's shape."""
        staged = self._take(target := buffer[: array.size].view(array.shape))
        np.copyto(staged.numpy(), array)
        return target.copy_(staged, non_blocking=True)

    def fetch(self, tensor: Tensor) -> NDArray[Any]:
        """It holds the values once the device has got this far."""
        return self._take(tensor).copy_(tensor, non_blocking=True).numpy()

    def _take(self, like: Tensor) -> Tensor:
        start, half = self._used, self._halves[0]
        self._used += -(-like.nbytes // 64) * 64
        if self._used > len(half):  # It takes thousands of biases, or many masked guesses. Such a copy only waits.
            return torch.empty(like.shape, dtype=like.dtype)
        return half[start : start + like.nbytes].view(like.dtype).view(like.shape)
