"""Loads models onto the PyTorch back end. A GPU's KV pool gets what is left once all else has been run and measured."""

import time
from collections.abc import Callable
from contextlib import closing

import torch
from msgspec.structs import replace

from forebay.backends.loading import BackendConfig, Loaded, ModelFiles, Roofline
from forebay.backends.protocol import Chunk, EncoderChunk, SampleRow, SamplingParams
from forebay.backends.scores import MAX_ALTERNATIVES
from forebay.backends.torch.backend import TorchBackend
from forebay.backends.torch.devices import Device, out_of_memory
from forebay.backends.torch.group import Group, open_group
from forebay.backends.torch.reading import WeightReader
from forebay.backends.torch.shards import RankPlan
from forebay.backends.torch.sizes import LIBRARY_BYTES, PAGE, Sizes
from forebay.backends.torch.weights import TorchWeights
from forebay.memory.gpu import GpuPlan
from forebay.models.weights.formats import FLOAT16
from forebay.runtime.errors import StartupError

FULL_SAMPLE = SampleRow(
    SamplingParams({0: 1.0}, repetition_penalty=1.1, top_k=2, typical_p=0.9),
    prompt_length=0,
    banned=[0],
    top=MAX_ALTERNATIVES,
    favoured=[0],
    allowed=b"\xff" * 4,
)
"""This sample launches every kernel that the sampler has."""
ROOFLINE_SECONDS = 0.5


class TorchLoader:
    def __init__(
        self, models: list[ModelFiles], config: BackendConfig, device: Device, group: Group | None = None
    ) -> None:
        """A second model is the draft. With several ranks this loads one's shard, and all must load at once."""
        plan = RankPlan(models, config, device.card)
        self._models = plan.models
        self._config = plan.config
        self._device = device
        self._group = group or open_group(config)
        self._sizes = plan.sizes
        self.footprint = plan.footprint
        self.step_work = self._sizes[0].step_work
        torch.set_num_threads(plan.config.threads)

    def load(self) -> Loaded:
        card = self._device.card
        footprint = self.footprint
        self._group.join(self._device)
        try:
            backends = [self._open(files, sizes) for files, sizes in zip(self._models, self._sizes, strict=True)]
            if footprint.gpu:
                gpu = self._measure(backends, footprint.gpu)
                gpu.check(self._config.max_model_len or 1)
                libraries = self._group.shard.ranks * LIBRARY_BYTES
                footprint = replace(footprint, workspace=footprint.workspace - libraries, gpu=gpu)
            pages = footprint.gpu.pages if footprint.gpu else self._config.memory // footprint.page
            for backend in backends:  # A draft model warms up on a page and a state, however small the pool is.
                backend.allocate_kv(max(pages, 1 + backend.state_pages))
            # Capture comes last, because dropping any graph frees the cuBLAS workspace that all graphs use.
            for backend in backends:
                backend.capture()
            if footprint.gpu:
                self._run_largest_step(backends)  # The allocator keeps what this takes, so no other process can.
        except RuntimeError as error:
            if not (card and out_of_memory(error)):
                raise
            raise StartupError(
                f"The {card.name} ran out of memory while the model loaded. "
                "Stop what else is using it, or lower --gpu-memory or --max-num-seqs."
            ) from None
        return Loaded(backends[0], backends[1] if len(backends) > 1 else None, footprint, footprint.weights)

    def roofline(self) -> Roofline:
        measured = self._probe()
        self._device.empty_cache()
        return measured

    def _probe(self) -> Roofline:
        side, rows = (8192, 1 << 16) if self._device.card else (512, 1 << 14)
        x = torch.randn(rows, side, dtype=self._dtype(self._models[0]), device=self._device.torch_device)
        square = x[:side]
        out = torch.empty_like(square)
        reading = self._best_seconds(lambda: x.view(torch.float32).sum())
        multiplying = self._best_seconds(lambda: self._device.kernels.linear(out, square, square, None, False))
        return Roofline(x.nbytes / reading, 2 * side**3 / multiplying)

    def _dtype(self, files: ModelFiles) -> torch.dtype:
        asked = self._config.options.dtype
        half = files.weights.format is FLOAT16 if asked == "auto" else asked == "float16"
        return torch.float16 if half else torch.bfloat16

    def _open(self, files: ModelFiles, sizes: Sizes) -> TorchBackend:
        dtype = self._dtype(files)
        with closing(WeightReader(files.weights, self._device.torch_device, self._config.threads)) as reader:
            weights = TorchWeights(files.model, sizes.weight_layout, reader, dtype)
        return TorchBackend(files.model, sizes, weights, self._device, dtype, self._group)

    def _measure(self, backends: list[TorchBackend], plan: GpuPlan) -> GpuPlan:
        """Measure the workspace and the graphs with a pool of one page. The real pool needs new graphs."""
        for backend in backends:
            backend.allocate_kv(1)
        self._run_largest_step(backends)
        workspace = self._device.memory_used() - plan.weights - plan.adapters
        self._device.empty_cache()
        before = self._device.memory_used()
        for backend in backends:
            backend.capture()
        return replace(plan, workspace=max(0, workspace), graphs=max(0, self._device.memory_used() - before))

    def _run_largest_step(self, backends: list[TorchBackend]) -> None:
        """The step launches every kernel. Its chunks all write over one another, in the first page."""
        for backend, sizes in zip(backends, self._sizes, strict=True):
            samples = [FULL_SAMPLE] if sizes.logit_rows else []
            longest = min(sizes.context, -(-sizes.step_tokens // sizes.sequences))
            lengths = [min(longest, left) for left in range(sizes.step_tokens, 0, -longest)][: sizes.sequences]
            state = [0] * backend.state_pages
            inputs = []
            chunks = []
            for n in lengths:
                table = [0] * -(-n // PAGE)
                tables = [table] * len(backend.cache_groups)
                inputs.append(EncoderChunk([0] * n, table, 0, len(table) * backend.costs.encoder_passes))
                chunks.append(
                    Chunk([0] * n, 0, n, tables, samples, saves=[(n, state)], encoder_table=table, encoder_length=n)
                )
            if backend.costs.encoder_passes:
                backend.encode(inputs)
            if sizes.tower:
                for batch in backend.tower.trial_batches():
                    backend.tower.launch(batch, lambda _: None)
                    backend.submit([])()
            backend.submit(chunks)()

    def _best_seconds(self, work: Callable[[], object]) -> float:
        times: list[float] = []
        deadline = time.monotonic() + ROOFLINE_SECONDS
        while len(times) < 3 or time.monotonic() < deadline:
            start = self._device.record_event()
            work()
            end = self._device.record_event()
            self._device.wait(end)
            times.append(self._device.nanoseconds(start, end) / 1e9)
        return min(times)
