"""The admission of sequences to an ensemble that has stateful steps.

A request is admitted only once the previous one of its sequence has reached those steps, so neither a priority nor a
faster step can reorder the two. It also needs a slot in each stateful model first, and takes all of those at once or
none. If it waited for a slot after admission, it would hold a place that the slots' owners need in order to finish.
"""

from collections.abc import Iterable

from forebay.pipelines.ensemble.graph import Graph, PlannedStep
from forebay.pipelines.model import RepositoryModel
from forebay.pipelines.request import InferRequest
from forebay.pipelines.scheduling.queue import RequestQueue
from forebay.pipelines.scheduling.sequence_line import SequenceFlags, SequenceId, SequenceLine
from forebay.pipelines.tensors import ErrorInfo
from forebay.pipelines.workers.sequences.model import SequenceModel
from forebay.pipelines.workers.sequences.slots import SlotPool
from forebay.runtime.errors import ForebayError


def stateful(models: Iterable[RepositoryModel]) -> list[SequenceModel]:
    """An iterative sequence is a single request, so it needs no order and always gives its slot back."""
    return [model for model in models if isinstance(model, SequenceModel) and not model.iterative]


class EnsembleLine(SequenceLine):
    """A request stays first in the line from its admission until it has reached every stateful step."""

    def __init__(
        self,
        id: SequenceId,
        queue: RequestQueue,
        graphs: dict[InferRequest, Graph],
        lines: dict[SequenceId, "EnsembleLine"],
    ) -> None:
        """The line adds itself to `lines`, and leaves when it is empty."""
        super().__init__(id, queue)
        self._graphs = graphs
        self._lines = lines
        self._members: list[SequenceModel] = []
        self._released: InferRequest | None = None
        self._steps_left: set[PlannedStep] = set()
        self._waiting_in: SlotPool | None = None
        lines[id] = self

    def add(self, request: InferRequest, start: bool) -> None:
        self._members = stateful(self._graphs[request].leaves)
        super().add(request, start)

    def advance(self) -> None:
        while first := self._first():
            try:
                if first is not self._released:
                    self._admit(first)
                return
            except ForebayError as error:
                del self._places[first]
                self._queue.fail(first, ErrorInfo.of(error))
        self._wait_in(None)
        self._released = None
        del self._lines[self.id]
        if self.latest.error:
            for member in self._members:
                line = member.copy_for(SequenceFlags(self.id, start=False, end=False)).table.lines.get(self.id)
                if line and line.owner in (None, self.owner):
                    line.close()

    def on_step_submitted(self, request: InferRequest, planned: PlannedStep) -> None:
        """A step in a stream, or an ensemble as a step, may submit more later. The line then waits for the finish."""
        if request is self._released and isinstance(planned.step.member, SequenceModel) and not planned.step.scope:
            self._steps_left.discard(planned)
            if not self._steps_left:
                del self._places[request]
                self._released = None
                self.advance()

    def _admit(self, request: InferRequest) -> None:
        """Reserve the request's slots and release it, or else wait in the backlog of a model that is full."""
        graph = self._graphs[request]
        flags = SequenceFlags.of(request.parameters)
        members = [member.copy_for(flags) for member in stateful(graph.leaves)]
        for member in members:
            member.check_owner(request, self.id)
        # Without START, a sequence that a member does not know needs no slot: that member will refuse the request.
        members = [member for member in members if flags.start or member.has_sequence(self.id)]
        for member in members:
            line = member.table.lines.get(self.id)
            needs_slot = not (line and line.slot) and (flags.start or not (line and line.latest.error))
            if needs_slot and not member.table.slots.has_free:
                self._wait_in(member.table.slots)
                return
        self._wait_in(None)
        self._released = request
        self._steps_left = stateful_steps(graph.plan(request.requested_outputs))
        for member in members:
            line = member.line(flags)
            line.claim(request)
            line.reserve(flags.start)
            request.on_finish.append(line.end_reservation)
        self._queue.release(request)

    def _wait_in(self, slots: SlotPool | None) -> None:
        if self._waiting_in and self._waiting_in is not slots:
            self._waiting_in.backlog.pop(self.advance, None)
        self._waiting_in = slots
        if slots:
            slots.backlog[self.advance] = None


def stateful_steps(plan: list[PlannedStep]) -> set[PlannedStep]:
    steps = {planned for planned in plan if planned.step.member and stateful(planned.step.member.leaves)}
    return steps.union(*(stateful_steps(planned.inner) for planned in plan))
