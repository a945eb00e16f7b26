"""One request's way through an ensemble.

Each step is a task, which starts once its tensors are there. Only the steps that need a tensor refer to it, so it is
freed at its last use. A local variable that outlived that use would keep its memory charged.
"""

import asyncio
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass

from forebay.pipelines.ensemble.graph import Graph, PlannedStep, stream_depth
from forebay.pipelines.ensemble.sequences import EnsembleLine, stateful_steps
from forebay.pipelines.ensemble.steps import StepRequest, StepScheduler
from forebay.pipelines.model import RepositoryModel
from forebay.pipelines.request import InferRequest, InferResponse, Origin
from forebay.pipelines.scheduling.sequence_line import SequenceFlags
from forebay.pipelines.signature import Dims, Signature
from forebay.pipelines.tensors import ErrorInfo, InferTensor, Parameters, charged_size
from forebay.runtime.errors import ForebayError

Values = dict[str, InferTensor | None]
"""Tensors by the ensemble's names for them. None stands for an optional tensor that was left out."""


class _Pass:
    """One pass of the steps of a scope: for the request itself, or for one response of a stream."""

    def __init__(self, plan: list[PlannedStep], stream: "_Stream | None" = None) -> None:
        self.inboxes: dict[PlannedStep, Values] = {planned: {} for planned in plan}
        """The tensors that have arrived for each step that has not started."""
        self.steps_left = len(plan)
        self.done = asyncio.Event()
        self.previous_done = stream.newest if stream else None
        """This pass responds only after the previous one, so that a stream keeps its order."""
        self._stream = stream

    @property
    def is_last(self) -> bool:
        """Whether it is certain that no pass will follow, in this stream or in any that encloses it."""
        stream = self._stream
        return not stream or (stream.newest is self.done and stream.request.exhausted and stream.outer.is_last)


@dataclass
class _Stream:
    """A request to a decoupled member, and the pass that made it."""

    request: InferRequest
    outer: _Pass
    newest: asyncio.Event | None = None
    """The `done` event of the newest pass."""


class EnsembleRun:
    def __init__(
        self,
        ensemble: RepositoryModel,
        scheduler: StepScheduler,
        graph: Graph,
        request: InferRequest,
        line: EnsembleLine | None,
    ) -> None:
        self._ensemble = ensemble
        self._scheduler = scheduler
        self._graph = graph
        self._request = request
        self._line = line
        """If the request is part of a sequence, the next one waits in this."""
        self._tasks: set[asyncio.Task[None]] = set()
        self._finished = asyncio.Event()
        self._error: ErrorInfo | None = None
        self._unexpected: BaseException | None = None
        self._final_response = InferResponse()
        self._parameters: Parameters = {}
        """The parameters of the members' responses so far, which the ensemble's response passes on."""
        if request.parameters.get("sequence_id"):  # As in Triton, a response shows its request's place in a sequence.
            self._parameters = SequenceFlags.of(request.parameters).as_parameters()

    async def run(self) -> InferResponse:
        """Run the steps, and return the final response."""
        signature = self._ensemble.signature
        self._publish(
            _Pass(self._graph.plan(self._request.requested_outputs)),
            dict.fromkeys(signature.inputs) | signature.reshape_inputs(self._request.inputs),
        )
        try:
            await self._finished.wait()
        finally:
            for task in self._tasks:
                task.cancel()
        if self._unexpected:
            raise self._unexpected
        response = self._final_response
        self._final_response = InferResponse()
        return InferResponse(error=self._error) if self._error else response

    def _publish(self, current: _Pass, values: Mapping[str, InferTensor | None]) -> None:
        """Give tensors to the steps that need them, and start each step that then has all of its own."""
        for planned, inbox in list(current.inboxes.items()):
            inbox |= {name: values[name] for name in planned.needs if name in values}
            if len(inbox) == len(planned.needs):
                task = asyncio.create_task(self._run_step(current, planned, current.inboxes.pop(planned)))
                self._tasks.add(task)
                task.add_done_callback(self._on_task_done)

    def _on_task_done(self, task: "asyncio.Task[None]") -> None:
        self._tasks.remove(task)
        if not (self._unexpected or task.cancelled()):
            self._unexpected = task.exception()
        if self._unexpected or not self._tasks:
            self._finished.set()

    async def _run_step(self, current: _Pass, planned: PlannedStep, values: Values) -> None:
        try:
            if planned.step.member:
                await self._call_member(current, planned, values)
            else:
                await self._respond(current, values)
        except ForebayError as error:
            self._error = self._error or ErrorInfo(error.code, f"in ensemble '{self._ensemble.name}', {error}")
            self._finished.set()
        except asyncio.CancelledError:  # Its traceback would keep tensors alive.
            pass
        finally:
            values.clear()
        current.steps_left -= 1
        if not current.steps_left:
            current.done.set()

    async def _call_member(self, current: _Pass, planned: PlannedStep, values: Values) -> None:
        account = self._ensemble.tensor_account
        asked = StepRequest(
            self._request,
            planned.step,
            depth=self._request.depth if self._graph.stream_depth else 0,
            freed_bytes=sum(each.blob.size for each in values.values() if each and each.blob.account is account),
        )
        await self._scheduler.acquire(asked)
        with self._submit(planned, asked, values) as request:
            if planned.step.decoupled:
                for name in values.keys() - {name for inner in planned.inner for name in inner.needs}:
                    del values[name]
                await self._consume_stream(planned, _Stream(request, current), values)
            else:
                values.clear()
                self._publish(current, self._take_outputs(planned, await request.next_response()))

    def _submit(self, planned: PlannedStep, asked: StepRequest, values: Values) -> InferRequest:
        step = planned.step
        parent = self._request
        assert step.member
        signature = step.member.signature
        inputs = {
            member_name: self._match_batch_axis(name, tensor, signature, signature.inputs[member_name].shape)
            for member_name, name in step.inputs.items()
            if (tensor := values[name])
        }
        request = InferRequest(inputs, planned.requested_outputs, parent.id, parent.parameters, Origin.STEP)
        request.output_account = self._ensemble.tensor_account
        request.consumers = (*planned.consumers, *parent.consumers)
        request.depth = parent.depth + stream_depth(step.scope)
        request.window = 1 if self._ensemble.limits.max_inflight_requests else parent.window
        scheduler = self._scheduler  # The callback must not keep this run, and so its tensors, alive.
        try:
            step.member.submit(request)
        except ForebayError:
            scheduler.release(asked)
            raise
        request.on_finish.append(lambda _: scheduler.release(asked))
        if self._line:
            self._line.on_step_submitted(parent, planned)
        return request

    def _take_outputs(self, planned: PlannedStep, response: InferResponse) -> Values:
        """Take the tensors out of a member's response, and give them the ensemble's names."""
        outputs = response.check().outputs
        response.outputs = {}
        planned.step.observe(charged_size(outputs))
        self._parameters |= response.parameters
        return {planned.step.outputs[name]: outputs.get(name) for name in planned.requested_outputs}

    async def _consume_stream(self, planned: PlannedStep, stream: _Stream, outer_values: Values) -> None:
        """Start a pass for each response. They are read only as fast as the passes go, which slows their producer."""
        passes: deque[asyncio.Event] = deque()
        final = False
        while not final:
            max_passes = self._max_passes(planned)
            while passes and (
                passes[0].is_set()
                or len(passes) >= max_passes
                or not self._scheduler.fits(planned.step.expected_bytes or 0)
            ):
                await passes.popleft().wait()
            response = (await stream.request.next_response()).check()
            final = response.final
            if response.outputs and planned.inner:
                current = _Pass(planned.inner, stream)
                stream.newest = current.done
                passes.append(current.done)
                self._publish(current, outer_values | self._take_outputs(planned, response))
        for done in passes:
            await done.wait()

    def _max_passes(self, planned: PlannedStep) -> int:
        if any(inner.step.decoupled for inner in planned.inner):  # Nested streams go one at a time, to keep order.
            return 1
        if self._line and stateful_steps(planned.inner):  # So do the passes of a stateful step.
            return 1
        return max((self._scheduler.max_outstanding(inner.step) for inner in planned.inner), default=1)

    async def _respond(self, current: _Pass, values: Values) -> None:
        signature = self._ensemble.signature
        response = InferResponse(parameters=dict(self._parameters))
        response.outputs = signature.reshape_outputs(
            {
                name: self._match_batch_axis(name, each, signature, signature.outputs[name].model_shape)
                for name, each in values.items()
                if each
            }
        )
        values.clear()
        if current.previous_done:
            await current.previous_done.wait()
        if current.is_last:
            self._final_response = response
            return
        read = asyncio.Event()
        response.final = False
        response.on_read = read.set
        self._request.respond(response)
        del response
        await read.wait()

    def _match_batch_axis(self, name: str, tensor: InferTensor, consumer: Signature, shape: Dims) -> InferTensor:
        """A batch of one gains or loses its axis between a model that batches and one that does not, and only there."""
        if self._graph.has_batch_axis(name) == bool(consumer.batch_axes):
            return tensor
        if consumer.batch_axes and len(tensor.shape) == len(shape) - 1:
            return tensor.reshaped((1, *tensor.shape))
        if not consumer.batch_axes and len(tensor.shape) == len(shape) + 1 and tensor.shape[0] == 1:
            return tensor.reshaped(tensor.shape[1:])
        return tensor
