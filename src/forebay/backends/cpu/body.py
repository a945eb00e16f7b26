"""The decoder's body on the CPU: one recorded program, which a chunk may also go through a few blocks at a time."""

import numpy as np
from numpy.typing import NDArray

from forebay.backends.cpu.arena import Arena
from forebay.backends.cpu.program import Call, Program, RowCount, ThreadPool
from forebay.backends.cpu.recorder import CpuValue, Recorder
from forebay.backends.protocol import TimedOperation
from forebay.models.model import Model


class CpuBody:
    def __init__(self, model: Model, recorder: Recorder, workspace: Arena, suspended_tokens: int) -> None:
        """`recorder` must be new. One chunk of up to `suspended_tokens` can wait between two blocks."""
        parts: list[Program] = []
        self._inputs: list[NDArray[np.float32]] = []
        """The place where each block expects the hidden state."""

        def before_block(h: CpuValue) -> None:
            parts.append(recorder.take())
            self._inputs.append(h.buffer[:, : h.width])

        self.outputs = model.hidden(recorder, before_block if suspended_tokens else None)
        parts.append(recorder.take())
        self.program = Program.joined(parts)
        self._embedding, *self._blocks = parts
        self.blocks = max(1, len(self._blocks))
        self._saved = workspace.zeros((suspended_tokens, model.shape.hidden))

    def run_blocks(
        self, blocks: range, counts: tuple[int, ...], threads: ThreadPool, timings: list[TimedOperation] | None
    ) -> None:
        """Take the batch through these blocks. The embedding always runs, since blocks read per-layer embeddings."""
        rows = counts[RowCount.TOKENS]
        threads.finish([Call(self._embedding, counts)], timings)
        if blocks.start:
            self._inputs[blocks.start][:rows] = self._saved[:rows]
        threads.finish([Call(self._blocks[index], counts) for index in blocks], timings)
        if blocks.stop < self.blocks:
            self._saved[:rows] = self._inputs[blocks.stop][:rows]
