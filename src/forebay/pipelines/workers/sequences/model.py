"""A model with `sequence_batching`. All the requests of a sequence run on one instance, in order, one at a time."""

from collections.abc import Collection, Iterator
from functools import partial
from itertools import count

from forebay.memory.accounts import Account
from forebay.pipelines.model import ModelSource, RepositoryContext
from forebay.pipelines.request import Dependency, InferRequest
from forebay.pipelines.scheduling.batcher import Batcher
from forebay.pipelines.scheduling.queue import QueuePolicy
from forebay.pipelines.scheduling.resources import ResourceLease
from forebay.pipelines.scheduling.sequence_line import SequenceFlags, SequenceId, enqueue
from forebay.pipelines.signature import Signature
from forebay.pipelines.tensors import ErrorInfo, Tensors, charge_all, charged_size
from forebay.pipelines.workers.instance import Instance, OnExecuted, PhaseTimes, Responses
from forebay.pipelines.workers.model import InstanceHandle, WorkerModel
from forebay.pipelines.workers.sequences import tensors
from forebay.pipelines.workers.sequences.batchers import DirectBatcher, oldest_batcher
from forebay.pipelines.workers.sequences.line import SequenceTable, StatefulLine, max_state_bytes
from forebay.pipelines.workers.sequences.slots import Slot, SlotPool
from forebay.pipelines.workers.sequences.step import NullRequest, SequenceStep
from forebay.runtime.errors import Code, ForebayError, InvalidRequest


class SequenceModel(WorkerModel):
    def __init__(self, source: ModelSource, context: RepositoryContext) -> None:
        config = source.config
        settings = config.sequence_batching
        if context.replicated and not settings.iterative_sequence:
            raise InvalidRequest(
                "The config sets sequence_batching, but with replicas the requests of a sequence would reach different "
                "ones. Serve this model without replicas."
            )
        self._worker_signature = tensors.worker_signature(config, source.folder)
        state = tensors.initial_state(config, self._worker_signature, source.folder, max_state_bytes(context.memory))
        super().__init__(source, context)
        self.iterative: bool = settings.iterative_sequence
        """Whether a sequence is one request, which the model has run again until it is done."""
        self._direct = not settings.HasField("oldest")
        self._new_ids = count(1)
        self._initial_charge = context.memory.models.force(charged_size(state))
        slots_per_instance = settings.oldest.max_candidate_sequences or max(1, config.max_batch_size)
        self.table = SequenceTable(
            queue=self.queue,
            pins=self.pins,
            slots=SlotPool(self.handles, slots_per_instance, self._has_memory_for_sequence),
            memory=context.memory,
            account=Account(context.memory.limit, self.input_account),
            controls=tensors.ControlInputs(config, self._worker_signature),
            initial_state=state,
            state_inputs={entry.output_name: entry.input_name for entry in settings.state},
            idle_seconds=settings.max_sequence_idle_microseconds / 1e6,
            iterative=self.iterative,
        )

    @property
    def worker_signature(self) -> Signature:
        return self._worker_signature

    def current_load(self) -> dict[str, int]:
        return super().current_load() | {"sequences": len(self.table.lines), "backlog": len(self.table.slots.backlog)}

    def can_progress(self, waiting: frozenset[Dependency] = frozenset()) -> bool:
        """A sequence cannot move to another instance, so every instance has to make progress."""
        return self not in waiting and all(each.instance.can_progress(waiting | {self}) for each in self.handles)

    def has_sequence(self, id: SequenceId) -> bool:
        line = self.table.lines.get(id)
        return line is not None and bool(line.expects_more or line.reservations)

    def copy_for(self, flags: SequenceFlags) -> "SequenceModel":
        """A sequence stays with the copy that it started on."""
        if flags.start or self.iterative or self.has_sequence(flags.id):
            return self
        return next(iter(self._older_copies_with(flags.id)), self)

    def break_sequence(self, id: SequenceId, owner: bytes, error: ErrorInfo) -> None:
        line = self.copy_for(SequenceFlags(id, start=False, end=False)).table.lines.get(id)
        if line and not self.iterative:
            line.break_at_end(owner, error)

    def end_sequences(self) -> None:
        for line in list(self.table.lines.values()):
            line.close()

    def submit(self, request: InferRequest) -> None:
        try:
            flags = self._read_flags(request)
            copy = self.copy_for(flags)
            if copy is self:
                self._check(request, flags)
        except ForebayError as error:
            self._record_refusal(request, error)
            raise
        if copy is not self:
            copy.submit(request)
            return
        known = self.table.lines.get(flags.id)
        if (known and known.slot) or self.table.slots.has_free:
            request.timeout = 0  # As in Triton, a request's own timeout is for the backlog.
        super().submit(request)
        line = self.line(flags)
        line.expects_more = not (flags.end or self.iterative)
        line.add(request, flags.start)

    def line(self, flags: SequenceFlags) -> StatefulLine:
        """Return the line of an id, which is made if need be. A START also ends the id's sequence on older copies."""
        if flags.start and not self.iterative:
            for copy in self._older_copies_with(flags.id):
                copy.table.lines[flags.id].close()
        return self.table.lines.get(flags.id) or StatefulLine(flags.id, self.table)

    def check_owner(self, request: InferRequest, id: SequenceId) -> None:
        for copy in (self, *self._older_copies_with(id)):
            if id in copy.table.lines:
                copy.table.lines[id].check_owner(request)

    def restart(self, instance: Instance, cause: str) -> None:
        """An ONNX model has no state but the implicit state, which the server holds. Any other may have lost some."""
        if self.config.backend != "onnxruntime":
            for line in self._lines_on(instance):
                line.lose_state(f"the model's worker ended ({cause}), and its state is lost")
        super().restart(instance, cause)

    async def close(self) -> None:
        self.end_sequences()
        self._initial_charge.release()
        await super().close()

    def _lines_on(self, instance: Instance) -> Collection[StatefulLine]:
        return [line for line in self.table.lines.values() if line.slot and line.slot.handle.instance is instance]

    def _has_memory_for_sequence(self) -> bool:
        """New sequences get half of the limit. The other half is for the states that grow."""
        return self.table.account.used + self._initial_charge.size <= max_state_bytes(self.context.memory) // 2

    def _read_flags(self, request: InferRequest) -> SequenceFlags:
        """A request to an iterative model that has no sequence id is given one."""
        flags = SequenceFlags.of(request.parameters)
        if flags.id or not self.iterative:
            return flags
        ids = map(self.table.controls.id_from, self._new_ids)
        id = next(id for id in ids if id not in self.table.lines)
        flags = SequenceFlags(id, start=True, end=False)
        request.parameters = request.parameters | flags.as_parameters()
        return flags

    def _check(self, request: InferRequest, flags: SequenceFlags) -> None:
        """The errors begin as Triton's do."""
        if self.signature.check_request(request.inputs, request.requested_outputs) > 1:
            raise InvalidRequest(
                f"inference request to model '{self.name}' must specify batch-size 1 due to requirements of sequence "
                "batcher"
            )
        if not flags.id:
            raise InvalidRequest(
                f"inference request to model '{self.name}' must specify a non-zero or non-empty correlation ID. "
                "Send it as the parameter sequence_id."
            )
        self.table.controls.check_id(flags.id)
        self.check_owner(request, flags.id)
        if not flags.start:
            self._check_open(flags)
        if self._direct and self.config.max_batch_size > 1:
            _check_strings(request.inputs, must_be_text=self.config.backend != "python")

    def _check_open(self, flags: SequenceFlags) -> None:
        line = self.table.lines.get(flags.id)
        if not (line and line.expects_more):
            raise InvalidRequest(
                f"inference request for sequence {flags.id} to model '{self.name}' must specify the "
                "START flag on the first request of the sequence. If the sequence was started, it has ended, lost "
                f"a request, or been idle for over {self.table.idle_seconds:g} s."
            )
        if line.latest.error:
            if flags.end:
                line.close()
            raise ForebayError(line.latest.error.message, code=line.latest.error.code)

    def _enqueue(self, request: InferRequest) -> None:
        enqueue(request, self.queue, self._cached_policy(0, request.timeout), self.input_account)

    def _queue_policy(self, priority: int, timeout: float) -> QueuePolicy:
        return QueuePolicy(
            level=0,
            max_size=self.limits.max_queue_size or 0,
            size_per_level=False,
            timeout=self._queue_timeout(0, timeout),
            timeout_message="timeout of the corresponding sequence has been expired",
        )

    def _make_batcher(self) -> Batcher:
        strategy = oldest_batcher if self.config.sequence_batching.HasField("oldest") else DirectBatcher
        return strategy(self.config, self._worker_signature)

    def _line_of(self, request: InferRequest) -> StatefulLine:
        return self.table.lines[SequenceFlags.of(request.parameters).id]

    def _slot_of(self, request: InferRequest) -> Slot:
        slot = self._line_of(request).slot
        assert slot
        return slot

    def _dispatch(self) -> None:
        self.table.slots.serve_backlog()
        if any(handle.restart_error for handle in self.handles):
            self._fail_stranded()
        super()._dispatch()

    def _fail_stranded(self) -> None:
        """Fail the requests whose instance cannot be restarted, since no other instance will take them."""
        for request in list(self.queue):
            error = None if request.finished else self._slot_of(request).handle.restart_error
            if error:
                message = f"The model's worker cannot be restarted. {error}"
                self.queue.fail(request, ErrorInfo(Code.UNAVAILABLE, message))

    def _next_batch(self, handle: InstanceHandle, waiting: Iterator[InferRequest]) -> tuple[list[InferRequest], float]:
        own = [request for request in waiting if self._slot_of(request).handle is handle]
        return self._batcher.next_batch(iter(own)) if own else ([], 0)

    def _send(self, instance: Instance, batch: list[InferRequest], lease: ResourceLease, done: OnExecuted) -> None:
        lines = [self._line_of(request) for request in batch]
        steps = {line: line.begin(request) for line, request in zip(lines, batch, strict=True)}
        rows: list[InferRequest] = list(steps.values())
        if self._direct:
            rows = self._pad({self._slot_of(step).position: step for step in rows})
        instance.execute(rows, lease, partial(_on_executed, steps, done))

    def _pad(self, by_position: dict[int, InferRequest]) -> list[InferRequest]:
        """Put each request in the row of its slot, with null requests in the rows between."""
        size = max(by_position) + 1
        first = next(iter(by_position.values()))
        inputs = {}
        if size > len(by_position):
            inputs = {name: tensors.zeros(tensor.datatype, tensor.shape) for name, tensor in first.inputs.items()}
            charge_all(inputs, self.input_account)
            inputs |= self.table.controls.tensors(None)
        return [by_position.get(position) or NullRequest(inputs, first) for position in range(size)]


def _on_executed(
    steps: dict[StatefulLine, SequenceStep], done: OnExecuted, responses: Responses, phase_ns: PhaseTimes | None
) -> None:
    failures = {} if phase_ns else {step: response.error for step, response in responses}
    for line, step in steps.items():
        line.on_executed(step, failures.get(step))
    done(responses, phase_ns)


def _check_strings(inputs: Tensors, must_be_text: bool) -> None:
    """A worker leaves a request that it cannot read out of its batch, which would shift other sequences' rows."""
    for name, tensor in inputs.items():
        for string in tensor.strings() if tensor.datatype == "BYTES" else ():
            if must_be_text and string.decode(errors="replace").encode() != string:
                raise InvalidRequest(f"The strings of the input {name!r} must be UTF-8.")
