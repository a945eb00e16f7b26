"""An encoder-decoder's encoder on the CPU: one recorded program for each pass."""

from collections.abc import Sequence

import numpy as np

from forebay.backends.cpu.batch import CpuBatch
from forebay.backends.cpu.kv import CpuKvCache
from forebay.backends.cpu.loras import CpuLoras
from forebay.backends.cpu.program import Call, ThreadPool
from forebay.backends.cpu.recorder import Recorder
from forebay.backends.cpu.target import PAGE
from forebay.backends.encoder_batch import EncoderBatch
from forebay.backends.protocol import TimedOperation
from forebay.models.model import Encoder


class CpuEncoder:
    def __init__(self, encoder: Encoder, recorder: Recorder, batch: CpuBatch, kv: CpuKvCache, loras: CpuLoras) -> None:
        """`recorder` must be new, and record over `batch`."""
        self._batch = batch
        self._loras = loras
        self._saved = kv.hidden_states()
        h = encoder.first_pass(recorder)
        self.programs = [recorder.take()]
        self._results = [h.buffer[:, : h.width]]
        """The place where each pass leaves the hidden state, and the next pass expects it."""
        for index in range(1, encoder.passes):
            h = encoder.later_pass(recorder, index, h)
            self.programs.append(recorder.take())
            self._results.append(h.buffer[:, : h.width])

    def run(self, batches: Sequence[EncoderBatch], threads: ThreadPool, timings: list[TimedOperation] | None) -> None:
        for step, passes in batches:
            attention = self._batch.fill(step)
            lora_runs = self._loras.arrange(step.loras) if self._loras.max_rank else 0
            counts = step.rows, attention.final, lora_runs, len(step.chunks), attention.partial
            places = np.divmod(step.slots[-1], PAGE)
            if passes.start:
                self._results[passes.start - 1][: step.rows] = self._saved[places]
            threads.finish([Call(self.programs[index], counts) for index in passes], timings)
            if passes.stop < len(self.programs):
                self._saved[places] = self._results[passes.stop - 1][: step.rows]
