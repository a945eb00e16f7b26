"""Turns rows of logits into tokens and scores. Biases and penalties touch few ids, so NumPy applies them here."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forebay.backends.cpu.program import Argument, Call, Grid, Program, ThreadPool
from forebay.backends.cpu.target import host
from forebay.backends.protocol import SampleRow, TimedOperation
from forebay.backends.scores import LOWEST, MAX_ALTERNATIVES, MAX_FAVOUR
from forebay.backends.step_batch import LogitRow

SKIP = -1
"""A row with this temperature is not sampled, and a row with this number of alternatives is not scored."""


class CpuSampler:
    def __init__(self, logits: NDArray[np.float32], vocab: int) -> None:
        rows, stride = logits.shape
        width = 1 + MAX_ALTERNATIVES
        self._logits = logits
        self._vocab = vocab
        self._settings = np.zeros((rows, 6))
        self._keys, self._masks = np.zeros((2, rows, 2), np.uint64)
        self._tokens, self._tops = np.zeros((2, rows), np.int64)
        self._ids = np.zeros((rows, width), np.int64)
        self._values = np.zeros((rows, width), np.float32)
        shared: dict[str, Argument] = {"logits": logits, "stride": stride, "vocab": vocab, "tokens": self._tokens}
        grid = Grid(rows=1)
        self.sample_program = Program()
        self.sample_program.add(
            "sampling",
            "sample",
            grid,
            3 * stride + 2 * host().panels(vocab),
            settings=self._settings,
            keys=self._keys,
            masks=self._masks,
            **shared,
        )
        self.score_program = Program()
        self.score_program.add(
            "scoring", "score", grid, 0, tops=self._tops, ids=self._ids, values=self._values, width=width, **shared
        )

    def sample(
        self,
        threads: ThreadPool,
        rows: Sequence[LogitRow],
        timings: list[TimedOperation] | None,
        after: Sequence[Call] = (),
    ) -> None:
        """Sample or score each row, and deliver the result to its chunk's output. The calls in `after` make the logits.

        Unless some logits need adjusting, those calls and the sampling are a single native call.
        """
        adjusted = []
        scoring = False
        self._masks.fill(0)
        for index, row in enumerate(rows):
            if row.sample:
                self._describe(index, row.position, row.sample)
                if row.sample.returns_logits or row.sample.adjusts:
                    adjusted.append((index, row, row.sample))
            else:
                self._settings[index] = SKIP
                self._tokens[index] = row.chunk.tokens[row.position + 1]
            top = row.top
            self._tops[index] = SKIP if top is None else top
            scoring = scoring or top is not None
        originals = []
        if adjusted:
            threads.finish(after, timings)
            after = ()
        for index, row, sample in adjusted:
            if sample.returns_logits:
                row.output.logits = self._logits[index, : self._vocab].tobytes()
            if sample.beam:
                _normalize(self._logits[index, : self._vocab])
            changed = _adjust(self._logits[index], row, sample)
            if not sample.final:
                originals.append((index, *changed))
        threads.finish([*after, Call(self.sample_program, (len(rows),))], timings)
        if scoring:
            for index, ids, values in originals:  # Scores describe the model, not the request's adjustments.
                self._logits[index, ids] = values
            self._tops[self._tokens < 0] = SKIP
            threads.finish([Call(self.score_program, (len(rows),))], timings)
            for index, _, sample in adjusted:
                if sample.beam:  # The kernel has normalized the adjusted values again. It pads with -inf.
                    listed = self._values[index] > -np.inf
                    self._values[index, listed] = self._logits[index, self._ids[index, listed]]
        for index, (row, token, top) in enumerate(zip(rows, self._tokens.tolist(), self._tops.tolist(), strict=False)):
            row.deliver(token, b"" if top == SKIP else self._record(index, top))

    def _describe(self, index: int, position: int, sample: SampleRow) -> None:
        p = sample.params
        self._settings[index] = (p.temperature, p.min_p, p.top_k, p.top_p, p.typical_p, sample.final)
        self._keys[index] = (p.seed % 2**64, position)
        if sample.allowed:
            self._masks[index] = (np.frombuffer(sample.allowed, np.uint8).ctypes.data, 8 * len(sample.allowed))

    def _record(self, index: int, top: int) -> bytes:
        pairs = np.empty((1 + top, 2), np.int32)
        pairs[:, 0] = self._ids[index, : 1 + top]
        pairs[:, 1] = self._values[index, : 1 + top].view(np.int32)
        return pairs.tobytes()


def _normalize(logits: NDArray[np.float32]) -> None:
    """Turn logits into log probabilities in place. A logit that is not finite leaves one that is not."""
    with np.errstate(invalid="ignore"):
        logits -= logits.max()
        logits -= np.log(np.exp(logits).sum())


def _adjust(logits: NDArray[np.float32], row: LogitRow, sample: SampleRow) -> tuple[NDArray[Any], NDArray[Any]]:
    """Apply the sample's biases, penalties and bans in place. Return the ids changed and their former logits."""
    params = sample.params
    penalizes_seen = params.repetition_penalty != 1
    penalizes_generated = bool(params.frequency_penalty or params.presence_penalty)
    biased, banned, favoured = (np.array(list(ids), int) for ids in (params.logit_bias, sample.banned, sample.favoured))
    tokens = np.array(row.chunk.tokens[: row.position + 1] if penalizes_seen or penalizes_generated else (), int)
    seen = np.delete(tokens, np.array(sample.embedded_positions, int)) if penalizes_seen else tokens[:0]
    output = tokens[sample.prompt_length :] if penalizes_generated else tokens[:0]
    generated, counts = np.unique(output, return_counts=True)
    ids = np.concatenate([biased, favoured, seen, generated, banned])
    before = logits[ids]

    logits[biased] += np.array(list(params.logit_bias.values()), np.float32)
    logits[favoured] += (np.abs(logits[favoured].astype(float)) * sample.favour).clip(max=MAX_FAVOUR)
    values = logits[seen].astype(float)
    with np.errstate(over="ignore"):
        values = np.where(values > 0, values / params.repetition_penalty, values * params.repetition_penalty)
    logits[seen] = values.clip(LOWEST / 2, -LOWEST / 2)
    logits[generated] -= params.frequency_penalty * counts + params.presence_penalty
    logits[banned] = LOWEST
    return ids, before
