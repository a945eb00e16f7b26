"""The CPU back end. Creating it records the model and touches no memory, so its size is known before it loads."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial

import numpy as np

from forebay.backends.cpu import library, numa
from forebay.backends.cpu.arena import Arena
from forebay.backends.cpu.attention_plan import AttentionJobs
from forebay.backends.cpu.batch import CpuBatch
from forebay.backends.cpu.body import CpuBody
from forebay.backends.cpu.compression import header_sizes
from forebay.backends.cpu.encoder import CpuEncoder
from forebay.backends.cpu.kv import CpuKvCache
from forebay.backends.cpu.loras import CpuLoras
from forebay.backends.cpu.program import Call, Grid, RowCount, ThreadPool
from forebay.backends.cpu.recorder import Recorder
from forebay.backends.cpu.recurrent import CpuStates
from forebay.backends.cpu.sampler import CpuSampler
from forebay.backends.cpu.target import PAGE, host
from forebay.backends.cpu.tower import CpuTower
from forebay.backends.cpu.weight_cache import fill_or_map
from forebay.backends.cpu.weights import CpuWeights, OperandChoice
from forebay.backends.encoder_batch import encoder_batches
from forebay.backends.image_memory import image_memory
from forebay.backends.loading import StepWork
from forebay.backends.page_layout import PageLayout
from forebay.backends.protocol import Chunk, ChunkOutput, Collect, CostModel, EncoderChunk, TimedOperation, ViewChunk
from forebay.backends.scores import MAX_ALTERNATIVES, record_size
from forebay.backends.state_layout import min_page_bytes, stateful_layers
from forebay.backends.step_batch import LogitRow, StepBatch
from forebay.config.options import Precision
from forebay.memory import heap
from forebay.memory.kv_layout import KvLayout
from forebay.memory.plan import Footprint
from forebay.models.cache_groups import cache_groups, single_group, windows_of
from forebay.models.layers import Linear
from forebay.models.model import Model, find_all
from forebay.models.pooling import PoolingHead
from forebay.models.trace import ModelTrace
from forebay.models.weights.checkpoint import WeightSource

STEP_TOKENS = 512
"""Products reach their full rate well below this, so a longer step would only add workspace."""
LOGIT_ROWS = 48
"""Logits are computed this many rows at a time, so that scoring a whole prompt needs no more workspace."""
Encode = Callable[[ThreadPool, list[TimedOperation] | None], None]


class CpuBackend:
    """Runs a step as two recorded programs: the body over all its tokens, and the head over those that need logits."""

    page_tokens = PAGE
    overlaps = False  # A step that was planned ahead would keep every new request waiting for one step more.

    def __init__(
        self,
        model: Model,
        checkpoint: WeightSource,
        *,
        precision: Precision,
        threads: int,
        sequences: int,
        max_kv_bytes: int,
        budget: int = sys.maxsize,
        is_draft: bool = False,
        one_group: bool = False,
        lora_rank: int = 0,
    ) -> None:
        """Weights that cannot fit in `budget` are not read. Their size is then an estimate, and they cannot load."""
        trace = ModelTrace(model)
        layout = PageLayout.of(model, single_group(model) if one_group else cache_groups(model), PAGE)
        operands = OperandChoice(checkpoint, precision, is_draft)
        self.shape = model.shape
        self._head = model.head
        self.cache_groups = layout.groups
        self.costs = CostModel.of(model)
        self.step_tokens = max(STEP_TOKENS, 2 * sequences, model.min_step_tokens(sequences))
        stateful = stateful_layers(model)
        self.kv = CpuKvCache(layout, operands.for_kv, max_kv_bytes, min_page_bytes(stateful, host().panel))
        self.page_bytes = self.kv.page_bytes
        # Arithmetic limits a tower's speed, not the reading of its weights, so compressing those would only slow it.
        compressed = operands.to_compress(find_all(model.without_tower, Linear))
        headers = header_sizes(checkpoint, compressed, threads, budget)
        self._weights = CpuWeights(checkpoint, operands.for_weight, headers)
        self._head_tensors = {each: self._weights.plain(each) for each in model.head_tensors}
        self._checkpoint_files = checkpoint.files
        self._uncollected: Collect | None = None
        self._workspace = Arena()
        context = self.shape.context
        if any(group.window is None for group in layout.groups):
            context = min(context, len(self.kv.pages) * PAGE)
        new_batch = partial(CpuBatch, self._workspace, layout, self.step_tokens, sequences, context, threads)
        self._batch = new_batch()
        self._states = CpuStates(stateful, self.kv.pages, self._weights, self._workspace, self.step_tokens, sequences)
        self.state_pages = self._states.layout.pages
        self._loras = CpuLoras(model.adaptable_layers, self._workspace, self.step_tokens, lora_rank)

        recorder = partial(Recorder, self._weights, self.kv, self._batch, self._workspace, self._loras)
        suspended_tokens = 0 if stateful else self.costs.whole_tokens
        self._body = CpuBody(model, recorder(self.step_tokens, self._states), self._workspace, suspended_tokens)
        self.costs = replace(self.costs, blocks=self._body.blocks)
        head = recorder(LOGIT_ROWS)
        self._head_inputs = tuple(head.value(width) for width in trace.hidden_widths)
        self._head_rows = self._workspace.zeros((LOGIT_ROWS,), np.int64)
        """The rows of the body's outputs that the head takes."""
        for index, (source, copy) in enumerate(zip(self._body.outputs, self._head_inputs, strict=True)):
            head.program.add(
                f"rows of the head's input {index}",
                "gather",
                Grid(rows=8, min_rows=1),
                x=source.buffer,
                stride=source.stride,
                width=source.width,
                rows=self._head_rows,
                out=copy.buffer,
            )
        self.logits = model.logits(head, self._head_inputs)
        self._head_program = head.program
        self._head_attends = bool(trace.head.attentions)
        self._sampler = CpuSampler(self.logits.buffer, self.logits.width)
        programs = [self._body.program, head.program, self._sampler.sample_program, self._sampler.score_program]
        self._sequences = sequences
        self._encodings: list[Encode] = []
        """The work of the encoder or the vision tower for the next step."""
        if model.encoder:
            batch = new_batch()
            passes = Recorder(self._weights, self.kv, batch, self._workspace, self._loras, self.step_tokens)
            self._encoder = CpuEncoder(model.encoder, passes, batch, self.kv, self._loras)
            programs += self._encoder.programs
        self.tower_pages = 0
        tower_bytes = 0
        if model.tower and self.shape.vision:
            tower_kv = operands.for_tower_kv
            self._tower = CpuTower(model.tower, self.shape.vision, self._weights, tower_kv, self._workspace, threads)
            self.tower_pages = self._tower.pages
            tower_bytes = self._tower.temporary_bytes
            programs += self._tower.programs
        scratch_floats = max(program.scratch_floats for program in programs)
        self._scratch = self._workspace.zeros((threads, host().padded(scratch_floats)))
        self._kernels = self._weights.kernels.union(*(program.kernels for program in programs))

        mixtures = (*trace.body.mixtures, *trace.head.mixtures)
        dense = [*trace.body.linears, *trace.head.linears]
        self._products = [*dense, *(linear for mixture in mixtures for linear in mixture.linears)]
        self._products += (linear for part in (*trace.encoder, *trace.tower) for linear in part.linears)
        self.bytes_read = self._weights.bytes_by_operand(dense)
        """The bytes of packed weights that a step of one token reads, for each operand."""
        for layer in mixtures:
            for operand, size in self._weights.bytes_by_operand(layer.linears).items():
                self.bytes_read[operand] += size * layer.routing.top_k // layer.routing.experts
        self.step_work = StepWork(trace.body.products, self.bytes_read.total(), self.costs)
        self.resident = self._weights.arena.used + self._workspace.used
        """The bytes that loading will add to the process."""
        # A step also makes a list and an array of its page tables, arrays of one sequence's tokens, and its results.
        temporary = 2 * self._batch.page_tables.nbytes + self._states.temporary_bytes + 64 * context
        temporary += self.step_tokens * (8 * max(trace.hidden_widths) + 6 * record_size(MAX_ALTERNATIVES))
        self.footprint = Footprint(
            weights=self._weights.arena.used,
            workspace=self._workspace.used + temporary + tower_bytes,
            starting=max(library.memory_to_prepare(self._kernels), self._weights.loading_peak(threads)),
            page=self.kv.page_bytes,
            layout=KvLayout(
                PAGE,
                self.step_tokens,
                windows_of(layout.groups),
                self.state_pages,
                self.costs.encoder_passes,
                self.costs.whole_tokens,
            ),
            image_cache=image_memory(model.shape.vision, self.step_tokens),
        )

    @cached_property
    def _weight_layout(self) -> object:
        """The layout, with each weight's operand, is kept because filling the weights forgets it."""
        return self._weights.layout

    @property
    def arithmetic(self) -> str:
        return repr((library.key(), sorted(self._kernels), self._weight_layout, self.kv.operand))

    def load(self, share_threads_with: "CpuBackend | None" = None, cache_bytes: int = 0) -> None:
        """Link the kernels and read the weights. The cache of packed weights may take `cache_bytes` of disk."""
        library.prepare(self._kernels)
        if share_threads_with:
            self._threads: ThreadPool = share_threads_with._threads.with_scratch(self._scratch)
        else:
            self._threads = ThreadPool(self._scratch)
        fill = partial(self._weights.fill, self._threads)
        fill_or_map(self._weights.arena, self._checkpoint_files, self._weight_layout, cache_bytes, fill)
        self._workspace.touch()
        matrices = (packed.panels for layer in self._products for packed in self._weights.packed(layer))
        numa.place(matrices, self._threads.helper_ids, numa.divide_threads(self._threads.size))

    def encode(self, chunks: Sequence[EncoderChunk]) -> None:
        batches = encoder_batches(chunks, self.kv.layout, self.step_tokens, self._sequences)
        if batches:
            self._encodings.append(partial(self._encoder.run, batches))

    def encode_views(self, chunks: Sequence[ViewChunk]) -> None:
        if chunks:
            self._encodings.append(partial(self._tower.run, self._tower.batches(chunks)))

    def read_view(self, size: tuple[int, int], table: Sequence[int]) -> bytes:
        self._complete_step()
        return self._tower.read(size, table)

    def submit(self, chunks: Sequence[Chunk], timings: list[TimedOperation] | None = None) -> Collect:
        """The helpers begin the body at once, and the caller's thread joins them when it collects the step."""
        self._complete_step()
        collect: Collect
        if self._encodings or any(chunk.blocks for chunk in chunks):
            collect = partial(self._run_in_batches, self._encodings, chunks, timings)
            self._encodings = []
        else:
            collect = self._start(chunks, timings)
        self._uncollected = cache(collect)
        return self._uncollected

    def run(self, chunks: Sequence[Chunk], timings: list[TimedOperation] | None = None) -> list[ChunkOutput]:
        return self.submit(chunks, timings)()

    def _run_in_batches(
        self, encodings: list[Encode], chunks: Sequence[Chunk], timings: list[TimedOperation] | None
    ) -> list[ChunkOutput]:
        """The caller's thread prepares each batch, so a step that has several begins when it is collected."""
        self._uncollected = None
        for encode in encodings:
            encode(self._threads, timings)
        whole = [chunk for chunk in chunks if not chunk.blocks]
        outputs = iter(self._start(whole, timings)() if whole else [])
        return [self._run_blocks(chunk, chunk.blocks, timings) if chunk.blocks else next(outputs) for chunk in chunks]

    def _run_blocks(self, chunk: Chunk, blocks: range, timings: list[TimedOperation] | None) -> ChunkOutput:
        step, counts = self._fill([chunk])
        self._body.run_blocks(blocks, counts, self._threads, timings)
        if blocks.stop == self._body.blocks:
            self._collect(step, counts[RowCount.LORA_RUNS] > 0, timings)
        return step.outputs[0]

    def _fill(self, chunks: Sequence[Chunk]) -> tuple[StepBatch, tuple[int, ...]]:
        """Put the chunks where the body reads them. Returns their batch, and its counts for a `Call`."""
        step = StepBatch(chunks, self.kv.layout)
        attention = self._batch.fill(step)
        self._states.fill(step)
        lora_runs = self._loras.arrange(step.loras) if self._loras.max_rank else 0
        return step, (step.rows, attention.final, lora_runs, len(chunks), attention.partial)

    def _start(self, chunks: Sequence[Chunk], timings: list[TimedOperation] | None) -> Collect:
        step, counts = self._fill(chunks)
        body = Call(self._body.program, counts)
        if timings is None:
            self._threads.start(body)
        else:  # The caller's thread reads the clock, so it must be there from the start.
            self._threads.finish([body], timings)
        return partial(self._collect, step, counts[RowCount.LORA_RUNS] > 0, timings)

    def sample(self, chunk: Chunk, logits: bytes) -> Collect:
        row = LogitRow(chunk, chunk.end - 1, chunk.samples[0], ChunkOutput())
        self.logits.buffer[0, : self.logits.width] = np.frombuffer(logits, np.float32)
        self._sampler.sample(self._threads, [row], None)
        return lambda: [row.output]

    def _collect(self, step: StepBatch, has_loras: bool, timings: list[TimedOperation] | None) -> list[ChunkOutput]:
        self._uncollected = None
        for first in range(0, len(step.logit_rows), LOGIT_ROWS):
            self._run_head(step, step.logit_rows[first : first + LOGIT_ROWS], has_loras, timings)
        self._threads.finish()
        if isinstance(self._head, PoolingHead):
            step.pool(self._head, self._head_tensors, self._body.outputs[0].buffer[:, : self.shape.hidden])
        return step.outputs

    def _complete_step(self) -> None:
        """Finish any running step before its memory is changed or freed. Its outputs wait to be collected."""
        if self._uncollected:
            self._uncollected()

    def _run_head(
        self, step: StepBatch, rows: list[LogitRow], has_loras: bool, timings: list[TimedOperation] | None
    ) -> None:
        """The body may still be running while this prepares the head."""
        self._head_rows[: len(rows)] = [row.row for row in rows]
        if has_loras or self._head_attends:  # These overwrite arrays that the body reads.
            self._threads.finish()
        lora_runs = self._loras.arrange([row.chunk.lora for row in rows]) if has_loras else 0
        attention = self._batch.select(step, rows) if self._head_attends else AttentionJobs()
        head = Call(self._head_program, (len(rows), attention.final, lora_runs, 0, attention.partial))
        self._sampler.sample(self._threads, rows, timings, after=[head])

    def limit_threads(self, threads: int | None) -> None:
        self._threads.limit(threads)

    def keep_pages(self, count: int, moves: Mapping[int, int]) -> None:
        self._complete_step()
        self.kv.keep(count, moves)

    def read_page(self, page: int, into: memoryview) -> None:
        self._complete_step()
        into[:] = self.kv.pages[page].view("uint8").data

    def populate_page(self, page: int) -> None:
        heap.populate(self.kv.pages[page].ctypes.data, self.page_bytes)

    def write_page(self, page: int, data: memoryview) -> None:
        self._complete_step()
        self.kv.pages[page].view("uint8")[:] = data

    def add_lora(self, id: int, ranks: Sequence[int]) -> None:
        self._loras.add(id, ranks)

    def fill_lora(self, id: int, offset: int, data: bytes) -> None:
        self._loras.fill(id, offset, data)

    def drop_lora(self, id: int) -> None:
        self._complete_step()
        self._loras.drop(id)

    def close(self) -> None:
        self._threads.close()
