"""The LoRA adapters that are loaded, end to end in one pool. Graphs hold its address, and find a step's runs as data.

Copies are enqueued behind the steps already submitted, so an adapter may be moved or dropped while a step uses it.
"""

from collections.abc import Sequence

import numpy as np
import torch

from forebay.backends.step_batch import lora_runs
from forebay.backends.torch.devices import Device
from forebay.backends.torch.operands import LoraOperands
from forebay.backends.torch.sizes import BUCKETS, MAX_LORA_RUN, Sizes
from forebay.backends.torch.staging import Staging
from forebay.models.adapters.lora_layout import layout
from forebay.models.layers import Linear
from forebay.models.model import Model


class TorchLoras:
    def __init__(self, model: Model, sizes: Sizes, device: Device, rank: int) -> None:
        """Under tensor parallelism an adapter comes as one blob for each rank, end to end. This keeps `rank`'s."""
        self._rank = rank
        layers = model.adaptable_layers
        self._sizes = sizes
        self._weights = model.adaptable_weights
        self._pool, self._release = device.pool(sizes.lora_bytes)
        self._bounce = self._pool.new_empty(sizes.bounce_bytes)
        max_runs = sizes.max_lora_runs(max(sizes.step_tokens, BUCKETS[-1]))
        self._runs = self._pool.new_zeros(3 * max_runs, dtype=torch.int64)
        self._first_weights = {layer: self._weights.index(layer.weights[0]) for layer in layers}
        counts = [np.array([weight.shape[0] for weight in layer.weights]) for layer in layers]
        columns = np.concatenate([np.stack([each.cumsum() - each, each], 1) for each in counts])
        self._columns = torch.tensor(columns, device=device.torch_device)
        self._offsets: dict[int, int] = {}
        self._lengths: dict[int, int] = {}

    def add(self, id: int, ranks: Sequence[int]) -> None:
        start = sum(self._lengths.values())
        size = layout(self._weights, ranks).size
        if max(ranks) > self._sizes.lora_rank or start + size > len(self._pool):
            raise ValueError(f"There is no room for an adapter of rank {max(ranks)} and {size} bytes")
        self._offsets[id] = start
        self._lengths[id] = size

    def fill(self, id: int, offset: int, data: bytes) -> None:
        length = self._lengths[id]
        start = offset - self._rank * length
        own = np.frombuffer(data, np.uint8)[max(0, -start) : max(0, length - start)]
        self._pool[self._offsets[id] + max(0, start) :][: len(own)].copy_(torch.from_numpy(own.copy()))

    def drop(self, id: int) -> None:
        """Close the gap by moving the later adapters down."""
        start = self._offsets.pop(id)
        gap = self._lengths.pop(id)
        end = sum(self._lengths.values())
        for at in range(start, end, len(self._bounce)):  # A copy may not overlap its source.
            size = min(len(self._bounce), end - at)
            self._pool[at : at + size].copy_(self._bounce[:size].copy_(self._pool[at + gap : at + gap + size]))
        self._offsets = {id: offset - gap if offset > start else offset for id, offset in self._offsets.items()}
        self._release(end)

    def arrange(self, staging: Staging, loras: Sequence[int | None], padded_rows: int) -> None:
        """Set each row's adapter for the next pass."""
        padded = np.zeros((self._sizes.max_lora_runs(padded_rows), 3), np.int64)
        runs = lora_runs(loras, MAX_LORA_RUN, self._offsets)
        if runs:
            padded[: len(runs)] = runs
        staging.send(padded, self._runs)

    def operands(self, layer: Linear, rows: int) -> LoraOperands | None:
        if layer not in self._first_weights:
            return None
        return LoraOperands(
            pool=self._pool,
            runs=self._runs.view(-1, 3)[: self._sizes.max_lora_runs(rows)],
            columns=self._columns,
            first=self._first_weights[layer],
            weights=len(layer.weights),
            max_rank=self._sizes.lora_rank,
        )
