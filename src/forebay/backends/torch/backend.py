"""The PyTorch back end. Submitting a step only enqueues work, and collecting it is the one wait for the device.

A step runs the model's body over all its tokens, and then the head and the sampler for each group of rows of logits.
All heads, and bodies up to the largest bucket, are graphs, which allocate nothing. An encoder's batches come before the
body. One of that size is a graph too if it takes all the encoder's passes, as short inputs do. A vision tower's
batches come before the body too, and are never graphs.
"""

import logging
import time
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise

import numpy as np
import torch

from forebay.backends.encoder_batch import EncoderBatch, encoder_batches
from forebay.backends.protocol import Chunk, ChunkOutput, Collect, EncoderChunk, TimedOperation, ViewChunk
from forebay.backends.step_batch import LogitRow, StepBatch
from forebay.backends.torch.batch import StepPacker, TorchBatch, flat_length, padding
from forebay.backends.torch.devices import Device, DeviceEvent, Graphed, Work, out_of_memory
from forebay.backends.torch.forward import Forward, StaticBuffers, TorchKvCache, TorchValue
from forebay.backends.torch.group import Group
from forebay.backends.torch.loras import TorchLoras
from forebay.backends.torch.recurrent import StatePieces, TorchStates
from forebay.backends.torch.sampler import TorchSampler
from forebay.backends.torch.sizes import BUCKETS, HISTORY_GROUP, PAGE, Sizes, StepShape, bucket
from forebay.backends.torch.staging import Staging
from forebay.backends.torch.tower import TorchTower
from forebay.backends.torch.weights import TorchWeights
from forebay.backends.tower_batch import TowerBatch
from forebay.models.model import Model
from forebay.models.pooling import PoolingHead

log = logging.getLogger(__name__)
SHRUNK_SECONDS = 60
"""Steps are run in pieces for this long after the device has run out of memory."""
Deliver = Callable[[], None]
"""Fills in chunks' outputs, once the device has finished the step."""
GraphKey = StepShape | int | tuple[StepShape, range]
"""A body's graph goes by its shape, a head's by its rows, and an encoder's by its shape and passes."""


class TorchBackend:
    page_tokens = PAGE
    overlaps = True

    def __init__(
        self, model: Model, sizes: Sizes, weights: TorchWeights, device: Device, dtype: torch.dtype, group: Group
    ) -> None:
        """The back end can run once `allocate_kv` has given it pages."""
        self.shape = model.shape
        self.cache_groups = sizes.layout.groups
        self.state_pages = sizes.states.pages
        self.tower_pages = sizes.tower.pages if sizes.tower else 0
        self.costs = sizes.step_work.costs
        self.step_tokens = sizes.step_tokens
        self.page_bytes = sizes.bytes.page
        self.arithmetic = repr((device.arithmetic, dtype, sizes.quantize, sizes.invariant, bool(sizes.lora_bytes)))
        self._model = model
        self._sizes = sizes
        self._device = device
        tokens = max(sizes.step_tokens, BUCKETS[-1])
        zeros = partial(torch.zeros, device=device.torch_device)
        self.buffers = StaticBuffers(
            sizes=sizes,
            kernels=device.kernels,
            group=group,
            dtype=dtype,
            weights=weights,
            kv=self._new_kv(dtype, 0),
            states=TorchStates(sizes, device),
            page_tables=zeros(sizes.table_entries, dtype=torch.int64),
            embeddings=zeros(tokens, self.shape.hidden),
            deepstack=zeros(tokens + 1, sizes.deepstack_width),
            previous_tokens=zeros(tokens, dtype=torch.int64),
            logits=zeros(sizes.logit_rows, self.shape.vocab),
            loras=TorchLoras(model, sizes, device, group.shard.rank) if sizes.lora_bytes else None,
        )
        largest = sizes.step_shape(tokens, tokens), sizes.head_shape(sizes.logit_rows)
        self._flat_batch = zeros(max(map(flat_length, largest)), dtype=torch.int64)
        self._body_outputs = [zeros(tokens, width) for width in sizes.hidden_widths]
        self._sampled_tokens = torch.zeros_like(self.buffers.previous_tokens)
        self._previous_rows = [0]
        self._staging = Staging(device, sizes.bytes.staging)
        self._sampler = TorchSampler(device.kernels, self._staging, self.buffers.logits)
        self._graphs: dict[GraphKey, Work] = {}
        self._encoder_batches: list[EncoderBatch] = []
        """The encoder's work for the next step."""
        self._tower = None
        if model.tower and sizes.tower:
            self._tower = TorchTower(model.tower, sizes.tower, device, self.buffers, self._staging)
        self._tower_batches: list[TowerBatch] = []
        self._piece_tokens = self.step_tokens
        self._shrunk_at = 0.0
        self._events: list[tuple[str, DeviceEvent]] | None = None
        """While a profiled step is submitted, this lists its start and the end of each operation."""

    def allocate_kv(self, pages: int) -> None:
        """Replace the KV pool. Graphs hold the old pool's address, so they go with it."""
        self._graphs = {}
        self._device.empty_cache()
        self.buffers.kv = self._new_kv(self.buffers.dtype, pages)

    def capture(self) -> None:
        """Capture the graphs. They are fed padding meanwhile, so no page is touched."""

        def feed(shape: StepShape) -> None:
            self._flat_batch[: flat_length(shape)] = torch.from_numpy(padding(shape, self.buffers.kv.spare_slot))
            self.buffers.states.clear()

        works: dict[GraphKey, Graphed] = {}
        passes = range(self.costs.encoder_passes)
        for shape in self._sizes.graph_shapes():
            works[shape] = partial(feed, shape), partial(self._run_body, shape)
            if passes:
                works[shape, passes] = partial(feed, shape), partial(self._run_encoder, shape, passes)
        for count in reversed(BUCKETS):
            if count <= self._sizes.logit_rows:
                works[count] = partial(feed, self._sizes.head_shape(count)), partial(self._run_head, count)
        self._graphs = dict(zip(works, self._device.capture(list(works.values())), strict=True))

    def encode(self, chunks: Sequence[EncoderChunk]) -> None:
        self._encoder_batches += encoder_batches(chunks, self._sizes.layout, self.step_tokens, self._sizes.sequences)

    def encode_views(self, chunks: Sequence[ViewChunk]) -> None:
        self._tower_batches += self.tower.batches(chunks)

    def read_view(self, size: tuple[int, int], table: Sequence[int]) -> bytes:
        return self.tower.read(size, table)

    def submit(self, chunks: Sequence[Chunk], timings: list[TimedOperation] | None = None) -> Collect:
        began = time.clock_gettime_ns(time.CLOCK_MONOTONIC)
        events = None if timings is None else [("", self._device.record_event())]
        self._events = events
        self._staging.begin_step()
        for batch in self._encoder_batches:
            self._launch_encoder(batch)
        self._encoder_batches = []
        for tower_batch in self._tower_batches:
            self.tower.launch(tower_batch, self._on_launch)
        self._tower_batches = []
        outputs, deliveries = self._launch_step(chunks) if chunks else ([], [])
        done = self._device.record_event()
        self._events = None

        def collect() -> list[ChunkOutput]:
            self._device.wait(done)
            for deliver in deliveries:
                deliver()
            if events and timings is not None:
                times = pairwise(began + self._device.nanoseconds(events[0][1], event) for _, event in events)
                for (name, _), (start, end) in zip(events[1:], times, strict=True):
                    timings.append(TimedOperation(name, start, end))
            return outputs

        return collect

    def sample(self, chunk: Chunk, logits: bytes) -> Collect:
        step = StepBatch([chunk], self._sizes.layout)
        self._staging.begin_step()
        self._staging.send(step.page_tables, self.buffers.page_tables)
        self._staging.send(np.frombuffer(logits, np.float32), self.buffers.logits[0])
        settings = self._sampler.describe(step.logit_rows, 0, step.table_origins[HISTORY_GROUP])
        deliver = self._sampler.sample(step.logit_rows, settings, self.buffers.page_tables, self.buffers.kv.token_ids)
        done = self._device.record_event()

        def collect() -> list[ChunkOutput]:
            self._device.wait(done)
            deliver()
            return step.outputs

        return collect

    def limit_threads(self, threads: int | None) -> None:
        """PyTorch's sums depend on its thread count, so the count stays."""

    def keep_pages(self, count: int, moves: Mapping[int, int]) -> None:
        self.buffers.kv.keep(count, moves)

    def read_page(self, page: int, into: memoryview) -> None:
        """Like `write_page`, this waits for the device, since the host's memory is not pinned."""
        for part, place in self.buffers.kv.page_parts(page, into):
            place.copy_(part)

    def populate_page(self, page: int) -> None:
        """A GPU's pool has all its memory from the start."""

    def write_page(self, page: int, data: memoryview) -> None:
        for part, place in self.buffers.kv.page_parts(page, data):
            part.copy_(place)

    def add_lora(self, id: int, ranks: Sequence[int]) -> None:
        self._loras.add(id, ranks)

    def fill_lora(self, id: int, offset: int, data: bytes) -> None:
        self._loras.fill(id, offset, data)

    def drop_lora(self, id: int) -> None:
        self._loras.drop(id)

    @property
    def _loras(self) -> TorchLoras:
        if not self.buffers.loras:
            raise ValueError("The back end was opened with no room for adapters")
        return self.buffers.loras

    @property
    def tower(self) -> TorchTower:
        if not self._tower:
            raise ValueError("The back end was opened without a vision tower")
        return self._tower

    def _new_kv(self, dtype: torch.dtype, pages: int) -> TorchKvCache:
        sizes = self._sizes
        return TorchKvCache(self._device, sizes.layout, sizes.page_bytes, dtype, pages, sizes.states.pages)

    def _launch_encoder(self, batch: EncoderBatch) -> None:
        """Running out of memory here restarts the engine: passes overwrite what they read, so they cannot run again."""
        step, passes = batch
        shape = self._send_rows(self._send_step(step), 0, step.rows)
        self._replay((shape, passes), partial(self._run_encoder, shape, passes))

    def _launch_step(self, chunks: Sequence[Chunk]) -> tuple[list[ChunkOutput], list[Deliver]]:
        step = StepBatch(chunks, self._sizes.layout)
        deliveries = self._launch_in_pieces(self._send_step(step))
        if isinstance(self._model.head, PoolingHead):
            states = self._staging.fetch(self.buffers.embeddings[: step.rows])
            deliveries.append(partial(step.pool, self._model.head, self.buffers.weights.host_tensors, states))
        self.buffers.previous_tokens.copy_(self._sampled_tokens)
        self._previous_rows = [stop - 1 for stop in accumulate(len(c.scored) + len(c.samples) for c in chunks)]
        return step.outputs, deliveries

    def _send_step(self, step: StepBatch) -> StepPacker:
        """Send what all the step's pieces share, and return the packer of those pieces."""
        self._staging.send(step.page_tables, self.buffers.page_tables)
        if step.embedded_rows:
            self._staging.send(step.embeddings, self.buffers.embeddings.view(-1))
        if any(chunk.deepstack for chunk in step.chunks):
            self._staging.send(step.deepstack, self.buffers.deepstack.view(-1))
        return StepPacker(step, self._sizes, self._previous_rows)

    def _send_rows(self, packer: StepPacker, first: int, stop: int) -> StepShape:
        shape, flat = packer.pack(first, stop, self.buffers.kv.spare_slot)
        self._staging.send(flat, self._flat_batch)
        if self.buffers.loras:
            self.buffers.loras.arrange(self._staging, packer.step.loras[first:stop], shape.tokens)
        return shape

    def _launch_in_pieces(self, packer: StepPacker) -> list[Deliver]:
        """Launch the step whole, or in halves of any piece that runs out of memory.

        A body is safe to repeat, because it writes again all that it wrote, unless it has overwritten a recurrent
        state. Once a body has been launched, only its heads are repeated. One of several ranks repeats nothing, since
        the others have gone on to the next collective.
        """
        if time.monotonic() > self._shrunk_at + SHRUNK_SECONDS:
            self._piece_tokens = self.step_tokens
        states = StatePieces(packer.step, self.buffers.kv.spare_state)
        deliveries = []
        launched = range(0)  # These are the rows of the latest body.
        first = 0
        while first < packer.step.rows:
            stop = packer.piece_stop(first, self._piece_tokens)
            stop = min(stop, launched.stop) if first in launched else states.safe_stop(first, stop)
            try:
                if first not in launched:
                    self._launch_body(packer, states, first, stop)
                    launched = range(first, stop)
                deliveries += self._launch_heads(packer, range(first, stop), launched.start)
                first = stop
                continue
            except RuntimeError as error:
                repeatable = first in launched or not states.overwrites(first, stop)
                alone = self.buffers.group.shard.ranks == 1
                if not (out_of_memory(error) and repeatable and alone) or stop == packer.piece_stop(first, 1):
                    raise
            # The traceback holds the failed piece's tensors, so they can be freed only outside the handler.
            self._piece_tokens = (stop - first) // 2
            self._shrunk_at = time.monotonic()
            log.warning("The GPU ran out of memory, so steps run %d tokens at a time for a while.", self._piece_tokens)
            self._device.empty_cache()
        return deliveries

    def _launch_body(self, packer: StepPacker, states: StatePieces, first: int, stop: int) -> None:
        shape = self._send_rows(packer, first, stop)
        self.buffers.states.send(self._staging, states.spans(first, stop))
        self._replay(shape, partial(self._run_body, shape))
        if isinstance(self._model.head, PoolingHead):
            # A pooled input has no prompt embeddings, so their buffer can gather the pieces' states.
            self.buffers.embeddings[first:stop] = self._body_outputs[0][: stop - first]

    def _launch_heads(self, packer: StepPacker, piece: range, first: int) -> list[Deliver]:
        """Launch the rows of logits within a piece of the latest body, which began at row `first`."""
        step = packer.step
        if isinstance(self._model.head, PoolingHead):
            return []
        low, high = (
            bisect_left(step.logit_rows, bound, key=lambda row: row.row) for bound in (piece.start, piece.stop)
        )
        deliveries = []
        for start in range(low, high, self._sizes.logit_rows):
            rows = step.logit_rows[start : min(high, start + self._sizes.logit_rows)]
            deliveries.append(self._launch_head(packer, rows, first))
            self._sampled_tokens[start : start + len(rows)] = self._sampler.tokens[: len(rows)]
            self._on_launch("sampling")
        return deliveries

    def _launch_head(self, packer: StepPacker, rows: list[LogitRow], first: int) -> Deliver:
        settings = self._sampler.describe(rows, first, packer.step.table_origins[HISTORY_GROUP])
        count = bucket(len(rows))
        if self._sizes.head_attends:
            flat = packer.pack_head(rows, self._sizes.head_shape(count), self.buffers.kv.spare_slot)
            self._staging.send(flat, self._flat_batch)
        if self.buffers.loras:
            self.buffers.loras.arrange(self._staging, [row.chunk.lora for row in rows], count)
        self._replay(count, partial(self._run_head, count))
        return self._sampler.sample(rows, settings, self.buffers.page_tables, self.buffers.kv.token_ids)

    def _replay(self, key: GraphKey, work: Work) -> None:
        """Replay the work's graph if it has one. A profiled step runs eagerly: a graph cannot be timed from inside."""
        if self._events or key not in self._graphs:
            work()
        else:
            self._graphs[key]()

    def _forward(self, shape: StepShape) -> Forward:
        return Forward(self.buffers, self._on_launch, TorchBatch.within(self._flat_batch, shape))

    def _run_encoder(self, shape: StepShape, passes: range) -> None:
        assert self._model.encoder
        self._forward(shape).run_encoder(self._model.encoder, passes)

    def _run_body(self, shape: StepShape) -> None:
        hidden = self._model.hidden(self._forward(shape))
        for output, value in zip(self._body_outputs, hidden, strict=True):
            output[: shape.tokens] = value.summed()

    def _run_head(self, count: int) -> None:
        hidden = tuple(TorchValue(output[self._sampler.token_rows[:count]]) for output in self._body_outputs)
        self._model.logits(self._forward(self._sizes.head_shape(count)), hidden)

    def _on_launch(self, name: str) -> None:
        if self._events:
            self._events.append((name, self._device.record_event()))
