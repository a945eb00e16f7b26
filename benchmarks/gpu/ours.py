"""Forebay's engine on random weights, timed by the device's own clock."""

import time
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean
from typing import Any, NamedTuple

import torch

from benchmarks.gpu.shapes import Load, random_model
from forebay.backends.loading import BackendConfig
from forebay.backends.protocol import Chunk, Collect, SamplingParams
from forebay.backends.torch.devices import Device, DeviceEvent
from forebay.backends.torch.loader import TorchLoader
from forebay.backends.torch.sizes import PAGE, sizes_of
from forebay.config.options import Placement
from forebay.engine.loop import Engine
from forebay.engine.messages import Generate, Ids, Submit
from forebay.memory.machine import usable_cores

SPARE = 6 << 30


class Timing(NamedTuple):
    seconds: float
    step: float
    """In steady decode, the mean time from one step's end to the next's."""
    idle: float
    """The most of that time that the device can have waited: from a step's end until all of the next was enqueued."""


class Ours:
    def __init__(self, config: dict[str, Any], device: Device, loads: Sequence[Load], options: Placement) -> None:
        """The engine takes only the memory that the loads need, so that a peer fits beside it."""
        model = random_model(config)
        self._device = device
        self._pages = max(load.streams * (2 + (load.prompt + load.output) // PAGE) for load in loads)
        self._streams = max(load.streams for load in loads)

        def config_for(budget: int) -> BackendConfig:
            return BackendConfig(options, usable_cores(), self._streams, budget, default_gpu_memory=str(budget))

        needs = sizes_of([model], config_for(0), gpu=True)[0].bytes
        loader = TorchLoader([model], config_for(needs.weights + self._pages * needs.page + SPARE), device)
        self.roofline = loader.roofline()
        self.step_work = loader.step_work
        self._backend, _, footprint, _ = loader.load()
        if footprint.gpu:
            footprint.gpu.check(self._pages * PAGE)

    def seconds(self, load: Load) -> float:
        return self.run(load).seconds

    def run(self, load: Load) -> Timing:
        device = self._device
        backend = self._backend
        submit = self._backend.submit
        steady: list[tuple[DeviceEvent, DeviceEvent]] = []
        empty = torch.cuda.Stream(priority=-1) if device.card else None

        def marked(chunks: Sequence[Chunk], timings: None = None) -> Collect:
            collect = submit(chunks)
            if len(chunks) == load.streams and all(chunk.start >= load.prompt for chunk in chunks):
                with torch.cuda.stream(empty):  # A mark there is passed at once.
                    enqueued = device.record_event()
                steady.append((enqueued, device.record_event()))
            return collect

        engine = Engine(backend, self._pages, self._streams)
        engine.warm_up()
        prompts = load.prompts(backend.shape.vocab)
        greedy = SamplingParams(temperature=0)
        backend.submit = marked
        made = 0
        began = time.perf_counter()
        for id, prompt in enumerate(prompts):
            engine.apply(Submit(id, Ids(prompt), Generate(load.output, greedy)))
        while not engine.idle:
            made += sum(len(update.tokens) for update in engine.step())
        seconds = time.perf_counter() - began
        del backend.submit
        load.check(made)
        if not steady[1:]:
            return Timing(seconds, 0, 0)
        device.wait(steady[-1][1])
        step = device.nanoseconds(steady[0][1], steady[-1][1]) / (len(steady) - 1)
        late = fmean(max(0, device.nanoseconds(ended, enqueued)) for (_, ended), (enqueued, _) in pairwise(steady))
        return Timing(seconds, step / 1e9, late / step)
