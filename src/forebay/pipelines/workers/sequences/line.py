"""What a stateful model keeps for one sequence id: its waiting requests, its slot, its state and its idle timer."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from forebay.config.sizes import format_size
from forebay.memory.accounts import Account, Charge
from forebay.memory.limits import KIB
from forebay.memory.repository_accounts import RepositoryAccount
from forebay.pipelines.request import CANCELLED, InferRequest, InferResponse
from forebay.pipelines.scheduling.queue import RequestQueue
from forebay.pipelines.scheduling.sequence_line import Place, RequestSequence, SequenceFlags, SequenceId, SequenceLine
from forebay.pipelines.tensors import Blob, ErrorInfo, InferTensor, Tensors, charged_size
from forebay.pipelines.workers.sequences.slots import Slot, SlotPool
from forebay.pipelines.workers.sequences.step import SequenceStep
from forebay.pipelines.workers.sequences.tensors import ControlInputs
from forebay.pipelines.workers.wire import RESCHEDULE
from forebay.runtime.errors import Code
from forebay.runtime.pins import Pins

LINE_OVERHEAD = 6 * KIB
"""The bytes that an open sequence takes beside its state, if its id is of the longest kind."""


@dataclass(kw_only=True)
class SequenceTable:
    """The lines of one copy of a model, and the things that they share."""

    queue: RequestQueue
    pins: Pins
    slots: SlotPool
    memory: RepositoryAccount
    account: Account
    """The lines that have a slot are charged here. In the backlog, a line's waiting requests cover it."""
    controls: ControlInputs
    initial_state: Tensors
    state_inputs: dict[str, str]
    """For each output that is state, the input that it becomes."""
    idle_seconds: float
    iterative: bool
    lines: dict[SequenceId, "StatefulLine"] = field(default_factory=dict)


def max_state_bytes(memory: RepositoryAccount) -> int:
    """The most that one model's open sequences may take. The rest is left for the requests that will end them."""
    return memory.for_requests // 2


class StatefulLine(SequenceLine):
    """Runs one request at a time. It pins its copy of the model, and removes itself once it has no more use."""

    def __init__(self, id: SequenceId, table: SequenceTable) -> None:
        super().__init__(id, table.queue)
        self.slot: Slot | None = None
        self.expects_more = False
        """Whether the latest sequence has started, and has not had its END."""
        self.reservations = 0
        """How many requests that ensembles have admitted are on their way here. They keep the slot."""
        self._table = table
        self._charge = Charge(table.account)
        self._state: Tensors = {}
        self._released: InferRequest | None = None
        self._step: SequenceStep | None = None
        """The step that the next request has to wait for."""
        self._last_run: Place | None = None
        self._lost: RequestSequence | None = None
        """The sequence that a worker's death ended. Its client may not have been told yet."""
        self._newest_unread: InferResponse | None = None
        """For an iterative sequence, this is its latest response until that has been read."""
        self._idle_timer: asyncio.TimerHandle | None = None
        table.lines[id] = self
        table.pins.pin()

    @property
    def is_open(self) -> bool:
        return self.expects_more and not self.latest.error

    def advance(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
            self._idle_timer = None
        first = self._first()
        if self._step:
            return
        if not (first or self.reservations):
            self._rest()
            return
        slots = self._table.slots
        if not self.slot and (first or not self.latest.error):
            if not slots.has_free:
                slots.backlog[self.advance] = None
                return
            slots.backlog.pop(self.advance, None)
            self.slot = slots.take()
            self._charge.resize(LINE_OVERHEAD + charged_size(self._table.initial_state))
        if first and first is not self._released:
            self._released = first
            self._add_inputs(first)
            self._queue.release(first)

    def begin(self, request: InferRequest) -> SequenceStep:
        """Take the first request out of the line, as its batch is sent."""
        self._last_run = self._places.pop(request)
        self._released = None
        self._step = SequenceStep(request, list(self._table.state_inputs), self._deliver)
        return self._step

    def on_executed(self, step: SequenceStep, failure: ErrorInfo | None) -> None:
        """`failure` is given if the worker never finished the execution."""
        step.executed = True
        if failure and self._last_run:
            self._lost = self._last_run.sequence
            self.break_at_failure(self._last_run, failure)
        self._end_step_if_done(step)

    def lose_state(self, cause: str) -> None:
        """End the sequence that last ran. One that is still waiting to start has lost nothing."""
        if self._last_run:
            self._lost = self._last_run.sequence
            self.break_at(self._last_run, Code.INTERNAL, cause)
        self.advance()

    def close(self) -> None:
        """Accept no more of the latest sequence."""
        self.expects_more = False
        self.advance()

    def reserve(self, start: bool) -> None:
        if start and self.latest.error:
            self.latest = RequestSequence()
            self.expects_more = False
        self.reservations += 1
        self.advance()

    def end_reservation(self, _: InferRequest) -> None:
        self.reservations -= 1
        self.advance()

    def _add_inputs(self, request: InferRequest) -> None:
        flags = SequenceFlags.of(request.parameters)
        if flags.start:
            self._state = self._table.initial_state
        request.inputs = request.inputs | self._table.controls.tensors(flags) | self._state

    def _rest(self) -> None:
        """Wait for the sequence's next request. One whose worker died gives up its slot, and waits to say so."""
        table = self._table
        self._released = None
        table.slots.backlog.pop(self.advance, None)
        slot = None if self.is_open else self.slot
        if slot:
            self.slot = None
            self._state = {}
            self._charge.resize(LINE_OVERHEAD)
        if self.is_open or (self.expects_more and self.latest is self._lost):
            self._idle_timer = asyncio.get_running_loop().call_later(table.idle_seconds, self.close)
        elif table.lines.get(self.id) is self:
            del table.lines[self.id]
            self._charge.release()
            table.pins.unpin()
        if slot:
            table.slots.release(slot)

    def _deliver(self, step: SequenceStep, response: InferResponse) -> None:
        request = step.request
        if self._table.state_inputs and response.outputs:
            self._take_state(response, request)
            if not (response.outputs or response.final or response.error):
                response.mark_read()
                return
        if self._table.iterative and response.parameters.pop(RESCHEDULE, False):
            self._reschedule(step)
            return
        if self._table.iterative and not response.final:
            self._newest_unread = response
        request.respond(response)
        self._end_step_if_done(step)

    def _take_state(self, response: InferResponse, request: InferRequest) -> None:
        """Keep the outputs that are state. One that the model leaves out keeps its value."""
        state = dict(self._state)
        for output, name in self._table.state_inputs.items():
            tensor = response.outputs.get(output)
            if not tensor:
                continue
            if output in request.requested_outputs or tensor.blob.account:  # That blob counts as an unread answer.
                tensor = InferTensor(tensor.datatype, tensor.shape, Blob(bytes(tensor.blob.view())))
            if output not in request.requested_outputs:
                del response.outputs[output]
            state[name] = tensor
        table = self._table
        size = LINE_OVERHEAD + charged_size(state)
        growth = size - self._charge.size
        if growth > max(0, min(max_state_bytes(table.memory) - table.account.used, table.memory.free)):
            assert self._last_run
            cause = f"its state grew to {format_size(size)}, for which the server's --memory had no room"
            self.break_at(self._last_run, Code.UNAVAILABLE, cause)
            self._state = {}
            response.outputs = {}
            response.error = self._last_run.sequence.error
        else:
            self._charge.resize(size)
            self._state = state

    def _end_step_if_done(self, step: SequenceStep) -> None:
        """The next request waits for the execution, and also for the final response if that may change what it gets."""
        needs_answer = self._table.state_inputs or self._table.iterative
        if step is self._step and step.executed and (step.request.finished or not needs_answer):
            self._step = None
            self._newest_unread = None
            self.advance()

    def _reschedule(self, step: SequenceStep) -> None:
        """Queue a request of an iterative sequence again. If its reader is behind, wait until that has caught up."""
        request = step.request
        assert self._last_run
        unread = self._newest_unread
        self._newest_unread = None
        if unread and request.unread_count >= request.window:
            request.on_cancel = None  # Cancelling reads every response, which leads back here.
            unread.on_read = partial(_call_both, unread.on_read, partial(self._reschedule_soon, step))
        elif request.cancelled or self._last_run.sequence.error:
            request.respond(InferResponse(error=self._last_run.sequence.error or CANCELLED))
            self._end_step_if_done(step)
        else:
            request.parameters = request.parameters | {"sequence_start": False}
            self._places[request] = self._last_run
            self._places.move_to_end(request, last=False)
            self._queue.add_again(request)
            self._step = None
            self.advance()

    def _reschedule_soon(self, step: SequenceStep) -> None:
        asyncio.get_running_loop().call_soon(self._reschedule, step)


def _call_both(first: Callable[[], None] | None, second: Callable[[], None]) -> None:
    if first:
        first()
    second()
