"""A simulation of many cores: the jobs of real steps are timed on one core here, and replayed on 8, 32 and 64.

The model has the shape of Llama 3 8B, with random weights. Two of its layers are real, and one layer's instructions
stand for the other thirty. The replay follows the runner's policy, and takes its functions from `jobs.py`. It does not
share out memory bandwidth, so it shows what barriers, uneven jobs and serial code cost, and predicts no real speed.
"""

import argparse
import ctypes
import heapq
import json
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from statistics import median
from unittest.mock import patch

import numpy as np

from benchmarks import report
from forebay.backends.cpu import jobs
from forebay.backends.cpu.backend import CpuBackend
from forebay.backends.cpu.program import Call, Program, ThreadPool
from forebay.backends.protocol import SamplingParams
from forebay.config.options import Precision
from forebay.engine.loop import Engine
from forebay.engine.messages import Cancel, Generate, Ids, Submit
from forebay.models.layers import Weight
from forebay.models.registry import build_model
from forebay.models.weights.checkpoint import DeclaredWeights
from forebay.models.weights.formats import BFLOAT16, WeightFormat

LLAMA_8B = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128_256,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,  # This halves the loading, and changes no job.
}
REAL_LAYERS = 2
CONTEXT = 1024
CORES = 8, 32, 64
PAGES = 640
TARGET_CORES = 32
TARGET = report.Target("≥", 85)
SLOW_SPEED = 0.6
"""On the unequal machine, the second half of the cores has this speed."""
TRANSFER = 150e-9
"""The assumed seconds to fetch a cache line from another core, which is about what it takes between chiplets."""
PER_WAITER = 20e-9
"""Each core that waits at a barrier adds this much to the time for all to learn of its end."""
_KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_void_p, *[ctypes.c_int64] * 3, ctypes.c_void_p, ctypes.c_int64)


@dataclass(frozen=True)
class Measured:
    """The seconds of one instruction's jobs."""

    jobs: list[float]
    groups: int = 1
    staging: float = 0
    """A thread takes this much longer for a job whose rows differ from those of its previous one."""

    @classmethod
    def median_of(cls, rounds: Sequence["Measured"]) -> "Measured":
        """Each job gets its median time, which leaves out the interruptions of this machine."""
        last = rounds[-1]
        alike = [each for each in rounds if len(each.jobs) == len(last.jobs)]
        times = np.median([each.jobs for each in alike], axis=0).tolist()
        return cls(times, last.groups, median(each.staging for each in alike))


@dataclass
class Replay:
    """The seconds that something takes, and the seconds of a fast core that were spent in it."""

    seconds: float = 0
    busy: float = 0
    useful: float = 0
    """This leaves out the staging of rows that another thread has staged too."""


def replay(instruction: Measured, speeds: Sequence[float]) -> Replay:
    """Play one instruction, from the moment when every thread knows that the one before it is done."""
    total = len(instruction.jobs)
    if not total:
        return Replay()
    threads = len(speeds)
    starts = [jobs.stretch_start(total, threads, owner) for owner in range(threads + 1)]
    next_job = starts[:-1]
    last_reader = list(range(threads))
    counted: Counter[int | None] = Counter()
    free_at: dict[int | None, float] = {}
    result = Replay(useful=sum(instruction.jobs) + instruction.staging * (total // instruction.groups))

    def add(counter: int | None, amount: int, now: float) -> float:
        """A counter is a team's, or with None the pool's. Its cache line serves one thread at a time."""
        counted[counter] += amount
        free_at[counter] = max(now, free_at.get(counter, 0)) + TRANSFER
        return free_at[counter]

    def work(thread: int) -> Iterator[float]:
        """Yield the time before each access to shared state, so that accesses happen in order of time."""
        now = 0.0
        staged = None
        for turn in range(threads):
            owner = jobs.owner_at(thread, turn, threads)
            finished = 0
            while starts[owner] < starts[owner + 1]:
                if last_reader[owner] != thread or not finished:
                    now += TRANSFER
                yield now
                last_reader[owner] = thread
                job = next_job[owner]
                if job == starts[owner + 1]:
                    break
                next_job[owner] += 1
                block = job // instruction.groups
                seconds = instruction.jobs[job] + (instruction.staging if block != staged else 0)
                staged = block
                result.busy += seconds
                now += seconds / speeds[thread]
                finished += 1
            if finished and threads > jobs.TEAM:
                first = owner - owner % jobs.TEAM
                now = add(first, finished, now)
                whole = starts[min(first + jobs.TEAM, threads)] - starts[first]
                finished = whole if counted[first] == whole else 0
                yield now
            if finished:
                now = add(None, finished, now)

    workers = [work(thread) for thread in range(threads)]
    queue = [(0.0, thread) for thread in range(threads)]
    while counted[None] < total:
        _, thread = heapq.heappop(queue)
        now = next(workers[thread], None)
        if now is not None:
            heapq.heappush(queue, (now, thread))
    result.seconds = free_at[None] + TRANSFER + PER_WAITER * threads
    return result


class RandomWeights:
    """Rows are overlapping windows on one short array, so a matrix takes no time to make."""

    format = BFLOAT16

    def __init__(self) -> None:
        self.files: dict[Path, str] = {}
        self._values = np.random.default_rng(0).normal(0, 0.02, 1 << 18).astype(BFLOAT16.dtype)

    def format_of(self, tensor: Weight) -> WeightFormat:
        return BFLOAT16

    def read(self, tensor: Weight) -> np.ndarray:
        if len(tensor.shape) == 1:
            return np.ones(tensor.shape, BFLOAT16.dtype)
        return np.lib.stride_tricks.sliding_window_view(self._values, tensor.shape[1])[: tensor.shape[0]]


class Stopwatch(ThreadPool):
    """Runs a step's jobs one by one, cut as they would be for `cores` threads. With no cores it skips them."""

    def __init__(self, scratch: np.ndarray) -> None:
        super().__init__(scratch[:1])
        self.cores = 0
        self.measured: dict[Program, list[Measured]] = {}
        self.seconds = 0.0
        """The time spent on measuring, and on Python that would run beside the helpers' jobs."""
        self._started_at: float | None = None
        self._overhead = _seconds_per_timing()

    def start(self, call: Call) -> None:
        super().start(Call(call.program, ()))  # With no rows, this costs only its Python.
        self._measure(call)
        self._started_at = time.thread_time()

    def finish(self, calls: Sequence[Call] = (), timings: None = None) -> None:
        super().finish([Call(call.program, ()) for call in calls])
        if self._started_at is not None:
            self.seconds += time.thread_time() - self._started_at
            self._started_at = None
        for call in calls:
            self._measure(call)

    def _measure(self, call: Call) -> None:
        began = time.thread_time()
        if self.cores:
            self.measured[call.program] = [self._time(call, index) for index in range(len(call.program.instructions))]
        self.seconds += time.thread_time() - began

    def _time(self, call: Call, index: int) -> Measured:
        program = call.program
        header = program.code[index * jobs.HEADER :][: jobs.HEADER].tolist()
        kernel = _KERNEL(header[jobs.KERNEL])
        arguments = program.address + 8 * header[jobs.ARGUMENTS]
        scratch = self._scratch.ctypes.data
        rows = dict(enumerate(call.counts)).get(header[jobs.ROW_COUNT], 0)
        groups = header[jobs.GROUPS]
        blocks = jobs.block_count(rows, header[jobs.MAX_ROWS], header[jobs.MIN_ROWS], groups, self.cores)
        times = np.zeros((blocks, groups))
        for block, group in np.ndindex(blocks, groups):
            first = rows * block // blocks
            last = rows * (block + 1) // blocks
            began = time.thread_time()
            kernel(arguments, first, last, group, scratch, group == 0)
            times[block, group] = max(0, time.thread_time() - began - self._overhead)
        staging = 0.0
        if blocks and groups > 1:  # Only a block's first job staged its rows.
            usual = np.median(times[:, 1:], axis=1)
            staging = max(0.0, float(np.mean(times[:, 0] - usual)))
            times[:, 0] = usual
        return Measured(times.ravel().tolist(), groups, staging)


def _seconds_per_timing() -> float:
    """Time a call that does next to nothing, in the way that a job is timed."""
    nothing = _KERNEL(("abs", ctypes.CDLL(None)))
    times = []
    for _ in range(1000):
        began = time.thread_time()
        nothing(0, 0, 0, 0, 0, False)
        times.append(time.thread_time() - began)
    return median(times)


@dataclass(frozen=True)
class Step:
    instructions: list[tuple[Measured, int]]
    """Each instruction, with the number of times that the whole model has it."""
    serial: float
    """The seconds of the engine's Python, during which no job runs."""

    @classmethod
    def median_of(cls, steps: Sequence["Step"]) -> "Step":
        rounds = zip(*(step.instructions for step in steps), strict=True)
        instructions = [(Measured.median_of([each for each, _ in own]), own[0][1]) for own in rounds]
        return cls(instructions, median(step.serial for step in steps))

    def replay(self, speeds: Sequence[float]) -> Replay:
        total = Replay(self.serial)
        for instruction, repeats in self.instructions:
            one = replay(instruction, speeds)
            total.seconds += repeats * one.seconds
            total.busy += repeats * one.busy
            total.useful += repeats * one.useful
        return total

    @property
    def barriers(self) -> int:
        return sum(repeats for instruction, repeats in self.instructions if instruction.jobs)


class Rig:
    """An engine over the real layers, whose steps are measured and stretched to the whole model."""

    def __init__(self, quantize: str) -> None:
        sizes = {
            "precision": Precision(quantize=quantize),
            "threads": max(CORES),
            "sequences": 16,
            "max_kv_bytes": 1 << 28,
        }
        model = build_model(LLAMA_8B | {"num_hidden_layers": REAL_LAYERS})
        self._backend = CpuBackend(model, RandomWeights(), **sizes)
        self._backend.load()
        self._backend.close()
        self._backend.kv.pages[:PAGES] = 0  # Pages that were never touched would all read one page of zeros.
        self._stopwatch = Stopwatch(self._backend._scratch)
        self._backend._threads = self._stopwatch
        self._repeats = _repeats(self._backend._body.program, _whole_body(sizes))
        self._engine = Engine(self._backend, PAGES, max_running=16)
        self._ids = count()

    def close(self) -> None:
        self._backend.close()

    def prefill(self, cores: int) -> Iterator[Step]:
        """Each step is the second half of a prompt."""
        for _ in range(3):
            self._submit(max_tokens=1)
            self._step(0)
            yield self._step(cores)
            assert self._engine.idle

    def decode(self, cores: int, streams: int) -> Iterator[Step]:
        ids = [self._submit(max_tokens=CONTEXT) for _ in range(streams)]
        self._step(0)
        while self._engine.scheduler.waiting or any(each.gap > 1 for each in self._engine.scheduler.running.values()):
            self._step(0)
        for _ in range(9):
            yield self._step(cores)
        for id in ids:
            self._engine.apply(Cancel(id))

    def _submit(self, max_tokens: int) -> int:
        id = next(self._ids)
        prompt = Ids(np.random.default_rng(id).integers(LLAMA_8B["vocab_size"], size=CONTEXT).tolist())
        task = Generate(max_tokens=max_tokens, params=SamplingParams(top_p=0.9, seed=id))
        self._engine.apply(Submit(id=id, prompt=prompt, task=task))
        return id

    def _step(self, cores: int) -> Step:
        stopwatch = self._stopwatch
        stopwatch.cores = cores
        stopwatch.measured = {}
        stopwatch.seconds = 0
        for plan in self._backend._batch._plans.values():  # This saves loading the weights for each number of cores.
            plan._threads = cores or 1
        # The work budget is learnt from the clock, which means nothing here, so a prompt gets whole steps.
        with patch.object(self._engine.step_time, "work_budget", lambda *_, **__: 1e6):
            began = time.thread_time()
            self._engine.step()
            serial = time.thread_time() - began - stopwatch.seconds
        body = stopwatch.measured.pop(self._backend._body.program, [])
        rest = [(instruction, 1) for measured in stopwatch.measured.values() for instruction in measured]
        return Step([*zip(body, self._repeats, strict=bool(body)), *rest], serial)


def _whole_body(sizes: dict) -> Program:
    """Record the model with all its layers, which reads no weight."""
    model = build_model(LLAMA_8B)
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(LLAMA_8B))
        return CpuBackend(model, DeclaredWeights(Path(folder), model), **sizes)._body.program


def _repeats(real: Program, whole: Program) -> list[int]:
    """Return how often the whole body has each real instruction. The real body ends with one layer's worth of them."""
    missing_layers = LLAMA_8B["num_hidden_layers"] - REAL_LAYERS
    per_layer, rest = divmod(len(whole.instructions) - len(real.instructions), missing_layers)
    stretched = real.instructions + real.instructions[-per_layer:] * missing_layers
    assert not rest
    assert [each.grid.groups for each in stretched] == [each.grid.groups for each in whole.instructions]
    return [1] * (len(real.instructions) - per_layer) + [1 + missing_layers] * per_layer


def row(name: str, step: Step, cores: int) -> tuple[list[str], bool]:
    """Return the cells, and whether they meet any target. A slow core counts as that share of a core."""
    cells = [name, str(cores), str(step.barriers), report.number(1e3 * step.serial)]
    busy = []
    for speeds in ([1.0] * cores, [1.0] * (cores // 2) + [SLOW_SPEED] * (cores // 2)):
        played = step.replay(speeds)
        capacity = played.seconds * sum(speeds)
        busy.append(100 * played.busy / capacity)
        cells += [report.number(1e3 * played.seconds), f"{busy[-1]:.1f} ({100 * played.useful / capacity:.0f})"]
    if cores != TARGET_CORES:
        return [*cells, "", ""], True
    return [*cells, *TARGET.cells(busy[0])], TARGET.met(busy[0])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quantize", choices=["none", "int8", "int4"], default="none")
    quantize = parser.parse_args().quantize
    rows = []
    with closing(Rig(quantize)) as rig:
        workloads = {
            "Prefill": rig.prefill,
            "Decode, 1 stream": lambda cores: rig.decode(cores, 1),
            "Decode, 16 streams": lambda cores: rig.decode(cores, 16),
        }
        for name, measure in workloads.items():
            for cores in CORES:
                rows.append(row(name, Step.median_of(list(measure(cores))), cores))
                report.progress(" | ".join(rows[-1][0]))
    report.print_setting({"Simulation": "jobs timed on one core, and replayed", "Quantization": quantize})
    head = ["Step", "Simulated cores", "Barriers", "Serial Python, ms", "Equal cores: ms", "% busy (useful)"]
    report.print_table(
        [*head, "Unequal cores: ms", "% busy (useful)", "Target", "Result"], [cells for cells, _ in rows]
    )
    return int(not all(met for _, met in rows))


if __name__ == "__main__":
    sys.exit(main())
