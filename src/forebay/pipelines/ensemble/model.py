"""An ensemble as a model: how many requests it admits, and which copies of its members each request uses."""

import asyncio
import math
from collections.abc import Callable, Collection, Sequence

from forebay.pipelines.config.limits import QueueLimits
from forebay.pipelines.ensemble.graph import Graph
from forebay.pipelines.ensemble.run import EnsembleRun
from forebay.pipelines.ensemble.sequences import EnsembleLine, stateful
from forebay.pipelines.ensemble.steps import StepScheduler
from forebay.pipelines.model import ModelSource, RepositoryContext, RepositoryModel, Throughput
from forebay.pipelines.request import InferRequest, InferResponse
from forebay.pipelines.scheduling.sequence_line import SequenceFlags, SequenceId, enqueue
from forebay.pipelines.task_model import TaskModel
from forebay.pipelines.tensors import ErrorInfo
from forebay.runtime.errors import ForebayError

MAX_LEARNT_IN_FLIGHT = 4096


class Ensemble(TaskModel):
    """A request pins the graph that it arrived to, and a graph pins its members. So a reload disturbs no request."""

    LIMITS = QueueLimits.__struct_fields__
    WAITS_FOR_MODELS = True

    def __init__(
        self, source: ModelSource, context: RepositoryContext, build_graph: Callable[["Ensemble"], Graph]
    ) -> None:
        super().__init__(source, context)
        self.steps = StepScheduler(self)
        self._graphs: dict[InferRequest, Graph] = {}
        self._lines: dict[SequenceId, EnsembleLine] = {}
        try:
            self._use_graph(build_graph(self))
        except ForebayError:
            self._remove_resource_clients()
            raise

    @property
    def graph(self) -> Graph:
        return self.steps.graph

    @property
    def leaves(self) -> Collection[RepositoryModel]:
        return self.graph.leaves

    @property
    def stream_depth(self) -> int:
        return self.graph.stream_depth

    @property
    def throughput(self) -> Throughput:
        interval = max(member.throughput.interval for member in self.graph.members.values())
        return Throughput(self.max_in_flight, self._seconds.value, interval)

    @property
    def max_in_flight(self) -> int:
        """The default is a batch in the slowest step, the next batch, and what the other steps hold meanwhile."""
        if self.limits.max_requests_in_flight:
            return self.limits.max_requests_in_flight
        speeds = sorted((member.throughput for member in self.graph.members.values()), key=lambda each: each.interval)
        if not speeds[0].interval:  # Some step has yet to be timed.
            return 2 * max(speed.concurrency for speed in speeds)
        *others, slowest = speeds
        in_other_steps = math.ceil(sum(speed.seconds for speed in others) / slowest.interval)
        return min(2 * slowest.concurrency + in_other_steps, MAX_LEARNT_IN_FLIGHT)

    def current_load(self) -> dict[str, int]:
        return super().current_load() | {"admits": self.max_in_flight, "admits_bytes": self.steps.max_bytes}

    def labels(self, output: str) -> Sequence[str]:
        """An output with no labels of its own has those of the member that produces it."""
        return super().labels(output) or next(
            member.labels(member_name)
            for step, member in self.graph.members.items()
            for member_name, name in step.outputs.items()
            if name == output
        )

    async def ready(self) -> bool:
        return all(await asyncio.gather(*(member.ready() for member in self.graph.members.values())))

    def has_sequence(self, id: SequenceId) -> bool:
        return id in self._lines

    def copy_for(self, flags: SequenceFlags) -> "Ensemble":
        """A request must not overtake those of its sequence that are waiting in an older copy."""
        return self if flags.id in self._lines else next(iter(self._older_copies_with(flags.id)), self)

    def break_sequence(self, id: SequenceId, owner: bytes, error: ErrorInfo) -> None:
        line = self.copy_for(SequenceFlags(id, start=False, end=False))._lines.get(id)
        if line:  # It ends the members' sequences once its requests have reached them.
            line.break_at_end(owner, error)
        else:
            for member in stateful(self.leaves):
                member.break_sequence(id, owner, error)

    def submit(self, request: InferRequest) -> None:
        if "sequence_id" in request.parameters and stateful(self.leaves):
            self._submit_in_sequence(request)
        else:
            self._accept(request)

    def replace_graph(self, graph: Graph) -> None:
        old = self.graph
        self._use_graph(graph)
        old.pins.unpin()

    async def close(self) -> None:
        await super().close()
        self.graph.pins.unpin()

    def _submit_in_sequence(self, request: InferRequest) -> None:
        try:
            flags = SequenceFlags.of(request.parameters)
            copy = self.copy_for(flags)
            line = copy._lines.get(flags.id)
            if line:
                line.check_owner(request)
            for member in stateful(copy.leaves):
                member.check_owner(request, flags.id)
        except ForebayError as error:
            self._record_refusal(request, error)
            raise
        copy._accept(request)
        if flags.id:
            (line or EnsembleLine(flags.id, copy.queue, copy._graphs, copy._lines)).add(request, flags.start)

    def _accept(self, request: InferRequest) -> None:
        super().submit(request)
        graph = self.graph
        graph.pins.pin()
        self._graphs[request] = graph
        request.on_finish += [self._graphs.pop, graph.pins.unpin]

    def _enqueue(self, request: InferRequest) -> None:
        if request.parameters.get("sequence_id") and stateful(self.leaves):
            enqueue(request, self.queue, self._cached_policy(request.priority, request.timeout), self.input_account)
        else:
            super()._enqueue(request)

    def _use_graph(self, graph: Graph) -> None:
        self.steps.graph = graph
        self.decoupled = graph.stream_depth > 0
        self.config.model_transaction_policy.decoupled = self.decoupled
        for member in graph.members.values():
            member.pins.pin()
            graph.pins.then.append(member.pins.unpin)

    def _has_room(self) -> bool:
        per_request = sum(step.expected_bytes or 0 for step in self.graph.steps)
        expected = max(self.in_flight * per_request, self.tensor_account.used)
        return self.in_flight < self.max_in_flight and expected + per_request <= self.steps.max_bytes

    def _blocking_request(self) -> InferRequest | None:
        if not self.decoupled:
            return super()._blocking_request()
        deepest = max((request.depth for request in self.running), default=-1)
        return next((request for request in self.queue.admitted if request.depth > deepest), None)

    def _dispatch(self) -> None:
        self.steps.dispatch()
        super()._dispatch()

    async def _serve(self, request: InferRequest) -> InferResponse:
        line = self._lines.get(SequenceFlags.of(request.parameters).id) if self._lines else None
        return await EnsembleRun(self, self.steps, self._graphs[request], request, line).run()
