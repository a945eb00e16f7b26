"""Turns rows of logits into tokens and scores. The sampler launches kernels, and reads their results only later."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from forebay.backends.protocol import SamplingParams
from forebay.backends.scores import LOWEST, MAX_ALTERNATIVES, MAX_FAVOUR
from forebay.backends.step_batch import LogitRow
from forebay.backends.torch.operands import MIN_GAP, FloatSetting, IntSetting, Kernels, RowSettings
from forebay.backends.torch.sizes import mask_words
from forebay.backends.torch.staging import Staging

MAX_EDITS = 1 << 16
"""Biases and bans are applied this many at a time."""
MIN_FACTOR = 1e-30
MAX_FACTOR = 1e30
"""Factors are held between these bounds, which float32 can multiply by."""
_GREEDY = SamplingParams(temperature=0)


class TorchSampler:
    def __init__(self, kernels: Kernels, staging: Staging, logits: Tensor) -> None:
        rows, self._vocab = logits.shape
        self._kernels = kernels
        self._staging = staging
        self._logits = logits
        self._adjusted = torch.empty_like(logits)
        self._counts = torch.zeros_like(logits, dtype=torch.int32)
        self._ints = logits.new_zeros(rows * len(IntSetting), dtype=torch.int64)
        self._floats = logits.new_zeros(rows * len(FloatSetting))
        self._edit_indices = logits.new_zeros(MAX_EDITS, dtype=torch.int64)
        self._edit_amounts = logits.new_zeros(MAX_EDITS)
        self._records = logits.new_zeros(rows * (1 + MAX_ALTERNATIVES) * 2, dtype=torch.int32)
        self._masks = logits.new_zeros(rows * mask_words(self._vocab), dtype=torch.int32)
        self.tokens = logits.new_zeros(rows, dtype=torch.int64)
        self.token_rows = self._ints.view(rows, len(IntSetting))[:, IntSetting.TOKEN_ROW]
        """Each row's index among the tokens just computed. Entries past the rows described are stale, but in bounds."""
        self._any_penalty = False
        self._max_top = -1

    def describe(self, rows: Sequence[LogitRow], first_row: int, table_origins: NDArray[np.int64]) -> RowSettings:
        """Send the rows' settings, for a piece of a step that begins at `first_row`. The head needs them first."""
        ints = np.array([_int_settings(row) for row in rows], np.int64)
        ints[:, IntSetting.TABLE_ORIGIN] = table_origins[ints[:, IntSetting.TOKEN_ROW]]
        ints[:, IntSetting.TOKEN_ROW] -= first_row
        all_params = [row.sample.params if row.sample else _GREEDY for row in rows]
        floats = np.array([_float_settings(params, self._vocab) for params in all_params], np.float32)
        self._any_penalty = bool((floats[:, FloatSetting.REPETITION :] != (1, 0, 0)).any())
        self._max_top = int(ints[:, IntSetting.TOP].max())
        return RowSettings(self._staging.send(ints, self._ints), self._staging.send(floats, self._floats))

    def sample(
        self, rows: Sequence[LogitRow], settings: RowSettings, page_tables: Tensor, history: Tensor
    ) -> Callable[[], None]:
        """Return a function that fills in the rows' outputs, once the device has got this far."""
        logits = self._logits[: len(rows)]
        tokens = self.tokens[: len(rows)]
        self._kernels.sample(tokens, logits, self._adjust(rows, settings, page_tables, history), settings)
        records = None
        if self._max_top >= 0:
            scores = self._records[: len(rows) * (1 + self._max_top) * 2].view(len(rows), -1, 2)
            self._kernels.score(scores, logits, tokens, settings)
            for index in _adjusted_beams(rows):  # The kernel has normalized their values again. It pads with -inf.
                values = scores[index, 1:, 1].view(torch.float32)
                ids = scores[index, 1:, 0].long().clamp(0, self._vocab - 1)
                values.copy_(self._adjusted[index, ids].where(values > -math.inf, values))
            records = self._staging.fetch(scores)
        wanted = [index for index, row in enumerate(rows) if row.sample and row.sample.returns_logits]
        returned = {index: self._staging.fetch(logits[index]) for index in wanted}
        return partial(_deliver, rows, self._staging.fetch(tokens), records, returned)

    def _adjust(self, rows: Sequence[LogitRow], settings: RowSettings, page_tables: Tensor, history: Tensor) -> Tensor:
        """Return the logits with biases, penalties, bans and masks. It is a copy, since scores describe the model."""
        logits = self._logits[: len(rows)]
        samples = [(index * self._vocab, row.sample) for index, row in enumerate(rows) if row.sample]
        biases = [(at + token, bias) for at, sample in samples for token, bias in sample.params.logit_bias.items()]
        favours = [(at + token, min(sample.favour, MAX_FACTOR)) for at, sample in samples for token in sample.favoured]
        bans = [(at + token, LOWEST) for at, sample in samples for token in sample.banned]
        masks = [(index, row.sample.allowed) for index, row in enumerate(rows) if row.sample and row.sample.allowed]
        if not (biases or favours or bans or masks or self._any_penalty):
            return logits
        adjusted = self._adjusted[: len(rows)].copy_(logits)
        for index in _adjusted_beams(rows):  # A copy of one row is summed in the same order wherever the row was.
            adjusted[index] = logits[index].clone().log_softmax(0)
        self._edit(biases, lambda old, bias: old + bias)
        self._edit(favours, lambda old, favour: old + (old.abs() * favour).clamp(max=MAX_FAVOUR))
        if self._any_penalty:
            self._kernels.penalize(adjusted, self._counts, settings, page_tables, history)
        self._edit(bans, lambda _, lowest: lowest)
        if masks:
            self._kernels.restrict(adjusted, self._staging.send(_pack_masks(masks, self._vocab), self._masks))
        return adjusted

    def _edit(self, edits: list[tuple[int, float]], change: Callable[[Tensor, Tensor], Tensor]) -> None:
        flat = self._adjusted.view(-1)
        for first in range(0, len(edits), MAX_EDITS):
            indices, amounts = zip(*edits[first : first + MAX_EDITS], strict=True)
            at = self._staging.send(np.array(indices), self._edit_indices)
            flat[at] = change(flat[at], self._staging.send(np.array(amounts, np.float32), self._edit_amounts))


def _adjusted_beams(rows: Sequence[LogitRow]) -> list[int]:
    return [index for index, row in enumerate(rows) if row.sample and row.sample.beam and row.sample.adjusts]


def _pack_masks(masks: list[tuple[int, bytes]], vocab: int) -> NDArray[np.int32]:
    packed = np.zeros((len(masks), mask_words(vocab)), np.int32)
    for mask, (index, allowed) in zip(packed, masks, strict=True):
        words = np.frombuffer(allowed, np.int32)[: len(mask) - 1]
        mask[0] = index
        mask[1 : 1 + len(words)] = words
    return packed


def _int_settings(row: LogitRow) -> tuple[int, ...]:
    top = -1 if row.top is None else row.top
    if not row.sample:
        return row.row, row.position, 0, row.chunk.tokens[row.position + 1], top, 0, 0, 0
    signed_seed = (row.sample.params.seed + 2**63) % 2**64 - 2**63
    return row.row, row.position, 0, -1, top, signed_seed, row.sample.prompt_length, row.sample.final


def _float_settings(params: SamplingParams, vocab: int) -> tuple[float, ...]:
    return (
        min(max(math.log2(math.e) / params.temperature, MIN_FACTOR), MAX_FACTOR) if params.temperature else 0,
        max(math.log2(params.min_p), MIN_GAP) if params.min_p else MIN_GAP,
        params.top_k if 0 < params.top_k < vocab else 0,
        params.top_p,
        params.typical_p,
        min(max(params.repetition_penalty, MIN_FACTOR), MAX_FACTOR),
        params.frequency_penalty,
        params.presence_penalty,
    )


def _deliver(
    rows: Sequence[LogitRow], tokens: NDArray[Any], records: NDArray[Any] | None, logits: dict[int, NDArray[Any]]
) -> None:
    for index, values in logits.items():
        rows[index].output.logits = values.tobytes()
    for index, (row, token) in enumerate(zip(rows, tokens.tolist(), strict=True)):
        row.deliver(token, b"" if records is None or row.top is None else records[index, : 1 + row.top].tobytes())
