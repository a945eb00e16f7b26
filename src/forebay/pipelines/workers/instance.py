"""One instance of a Python or ONNX model: its worker, the requests that the worker has, and the calls that it makes.

An instance runs one execution at a time. That execution may wait for other models, either because it calls them or
because they consume its stream, and for the loads that it asks for. A model's `initialize` may wait too. The instance
records each such wait, so that a deadlock is seen before it happens.
"""

import asyncio
import json
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from typing import TypeVar

import msgspec

from forebay.pipelines.model import RepositoryContext
from forebay.pipelines.request import CANCELLED, Dependency, InferRequest, InferResponse, Origin
from forebay.pipelines.scheduling.resources import ResourceLease
from forebay.pipelines.signature import Signature
from forebay.pipelines.tensors import ErrorInfo, charge_all
from forebay.pipelines.workers import wire
from forebay.pipelines.workers.environment import Environment
from forebay.pipelines.workers.process import WorkerProcess
from forebay.pipelines.workers.queries import QueryHandler
from forebay.runtime.errors import Code, ForebayError, InvalidRequest, quoted
from forebay.runtime.spans import Span
from forebay.serving.client import on_behalf_of

T = TypeVar("T")
MEASURE_WHILE_LOADING_SECONDS = 0.02
MAX_HEALTH_CHECK_SECONDS = 1
MAX_FINALIZE_SECONDS = 30
Responses = list[tuple[InferRequest, InferResponse]]
PhaseTimes = tuple[int, int, int]
OnExecuted = Callable[[Responses, PhaseTimes | None], None]
"""This takes the responses that came as an execution finished, and its times, or None if it could not be run."""


class _Execution(msgspec.Struct):
    keys: list[int]
    lease: ResourceLease
    on_executed: OnExecuted
    was_sent: bool = True
    waits: dict[object, Collection[Dependency]] = {}
    """For each call or stream that the execution is waiting for, the models that this needs."""


class Instance:
    _signature: Signature

    def __init__(
        self, context: RepositoryContext, environment: Environment, on_crash: Callable[["Instance", str], None]
    ) -> None:
        self.serving = False
        self.requests: dict[int, InferRequest] = {}
        """The unfinished requests, by the keys that the worker knows them by."""
        self.ahead: dict[InferRequest, int] = {}
        """The queued requests that the worker will go on to by itself, in order, with their keys."""
        self._context = context
        self._on_crash = on_crash
        self._keys = count()
        self._healthy = True
        self._checks_health = False
        self._exit_cause = ""
        self._answer: asyncio.Future[wire.WorkerMessage | None] | None = None
        self._execution: _Execution | None = None
        self._loading_waits: dict[object, Collection[Dependency]] = {}
        """As an execution's `waits`, but for the worker while it loads."""
        self._window_used: dict[int, int] = {}
        """For each stream, the part of its window that unread responses take."""
        self._calls: dict[int, asyncio.Task[None]] = {}
        self.process = WorkerProcess(environment, context.memory.models, self._on_message, self._on_exit)
        self.queries = QueryHandler(context, self.process.send, self._waiting_for_load)

    @property
    def idle(self) -> bool:
        return self.serving and not (self._execution or self.ahead)

    @property
    def executing(self) -> bool:
        return self.serving and self._execution is not None and self._execution.was_sent

    def can_progress(self, waiting: frozenset[Dependency] = frozenset()) -> bool:
        waits = self._execution.waits if self._execution else self._loading_waits
        return all(model.can_progress(waiting) for models in waits.values() for model in models)

    async def open(self, message: wire.Open) -> str:
        """Have the worker read the model's file, and return the config as JSON."""
        opened = await self._ask_while_loading(message, wire.Opened)
        self._checks_health = opened.checks_health
        return opened.config

    async def initialize(self, arguments: dict[str, str], signature: Signature) -> None:
        self._signature = signature
        await self._ask_while_loading(wire.Initialize(arguments), wire.HealthReport)
        self._loading_waits.clear()  # Any that remain are those of the model's threads.

    async def ready(self) -> bool:
        """Ask the model whether it is ready. A busy worker is not asked, and its last answer stands."""
        if self._checks_health and self.idle:
            if not self._answer or self._answer.done():
                self._answer = asyncio.get_running_loop().create_future()
                self.process.send(wire.HealthCheck())
            await asyncio.wait([self._answer], timeout=MAX_HEALTH_CHECK_SECONDS)
        return self.serving and self._healthy

    async def close(self) -> None:
        """Let the model finalize, and then kill its worker."""
        self.serving = False
        self.process.send(wire.Finalize())
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(self.process.exited.wait(), MAX_FINALIZE_SECONDS)
        finally:
            self.process.kill()
        await self.process.exited.wait()
        self.queries.metrics.close_all()  # A worker that crashed has kept them.

    async def kill(self) -> None:
        self.serving = False
        self.process.kill()
        await self.process.exited.wait()

    def execute(self, batch: list[InferRequest], lease: ResourceLease, on_executed: OnExecuted) -> None:
        """Start an execution. `on_executed` is never called before this returns."""
        execution = self._execution = _Execution([], lease, on_executed)
        works = []
        for request in batch:
            work = self._make_work(request)
            works.append(work)
            self._add_to_execution(execution, work.key, request)
        try:
            self.process.send(wire.Execute(works))
        except OSError as error:
            execution.was_sent = False
            message = f"Cannot put the inputs in shared memory: {error.strerror}. Retry shortly."
            asyncio.get_running_loop().call_soon(self._fail_unsent, execution, ErrorInfo(Code.UNAVAILABLE, message))

    def send_ahead(self, requests: list[InferRequest]) -> None:
        """Give the busy worker copies of queued requests. Their inputs must be too small for shared memory."""
        works = []
        for request in requests:
            works.append(self._make_work(request))
            self.ahead[request] = works[-1].key
        self.process.send(wire.ExecuteAhead(works))

    def follow_ahead(self, request: InferRequest, lease: ResourceLease, on_executed: OnExecuted) -> None:
        """Record that the worker has gone on to the first request that was sent ahead."""
        key = self.ahead.pop(request)
        self._execution = _Execution([], lease, on_executed)
        self._add_to_execution(self._execution, key, request)
        if request.finished:  # It was cancelled a moment ago, while it was queued.
            self._cancel(key)

    def _make_work(self, request: InferRequest) -> wire.Work:
        inputs = self._signature.reshape_inputs(request.inputs)
        work = wire.Work(
            next(self._keys), request.id, inputs, request.requested_outputs, request.parameters, request.window
        )
        if request.parent_span and request.span:
            work.trace_context = json.dumps(request.span.headers())
        return work

    def _add_to_execution(self, execution: _Execution, key: int, request: InferRequest) -> None:
        execution.keys.append(key)
        self.requests[key] = request
        request.on_cancel = partial(self._cancel, key)

    def _fail_unsent(self, execution: _Execution, failure: ErrorInfo) -> None:
        if self._execution is execution:
            self._finish_execution([wire.error_response(key, failure) for key in execution.keys], None)

    async def _ask_while_loading(self, message: wire.WorkerMessage, answer_type: type[T]) -> T:
        """Send a message and wait for its answer. Raise if the worker outgrows the room for models meanwhile."""
        memory = self._context.memory
        pending = asyncio.get_running_loop().create_future()
        self._answer = pending
        self.process.send(message)
        while not (pending.done() or self._exit_cause):
            await asyncio.wait([pending], timeout=MEASURE_WHILE_LOADING_SECONDS)
            size = self.process.measure()
            if size and memory.for_models < 0:
                raise memory.model_refusal(size, taken=size)
        answer = pending.result() if pending.done() else None
        if isinstance(answer, answer_type):
            return answer
        if isinstance(answer, wire.LoadFailed):
            raise InvalidRequest(answer.message)
        raise ForebayError(
            f"Its worker ended while loading ({self._exit_cause}). See the server's log.", code=Code.INTERNAL
        )

    def _on_message(self, message: wire.WorkerMessage) -> None:
        match message:
            case wire.Executed():
                if message.drops_ahead:
                    self.ahead.clear()
                for failed in message.responses:
                    if failed.error:  # The model's threads may still be producing for it.
                        self._cancel(failed.key)
                self._finish_execution(message.responses, message.phase_ns)
            case wire.WorkResponse(key) if key in self.requests:
                request, response = self._accept(message)
                request.respond(response)
                self._check_stream(key)
            case wire.ModelCall():
                key = message.work.key
                self._calls[key] = asyncio.create_task(self._serve_call(message))
                self._calls[key].add_done_callback(lambda _: self._calls.pop(key))
            case wire.CancelWork(key) if key in self._calls:
                if self._calls[key].cancel():
                    self.process.send(wire.error_response(key, CANCELLED))
            case wire.Opened() | wire.LoadFailed() | wire.HealthReport() if self._answer and not self._answer.done():
                if isinstance(message, wire.HealthReport):
                    self._healthy = message.ready
                self._answer.set_result(message)
            case wire.Query() | wire.UpdateMetric() | wire.CloseMetric():
                self.queries.handle(message, self.serving)

    def _on_exit(self, cause: str) -> None:
        crashed = self.serving
        self.serving = False
        self._exit_cause = cause
        self.ahead.clear()  # The worker never began these, and they are still queued for the next one.
        if self._answer and not self._answer.done():
            self._answer.set_result(None)
        for task in self._calls.values():
            task.cancel()
        message = f"The model's worker ended ({cause}) while it had this request. It is being restarted."
        failures = [wire.error_response(key, ErrorInfo(Code.INTERNAL, message)) for key in self.requests]
        if self._execution:
            self._finish_execution(failures, None)
        else:
            for request, response in map(self._accept, failures):
                request.respond(response)
        if crashed:
            self.queries.metrics.undo_gauges()
            self._on_crash(self, cause)
        else:
            self.queries.metrics.close_all()

    def _cancel(self, key: int) -> None:
        self.process.send(wire.CancelWork(key))

    def _finish_execution(self, responses: list[wire.WorkResponse], phase_ns: PhaseTimes | None) -> None:
        execution = self._execution
        assert execution
        self._execution = None
        execution.lease.release()
        execution.on_executed([self._accept(each) for each in responses if each.key in self.requests], phase_ns)

    def _accept(self, message: wire.WorkResponse) -> tuple[InferRequest, InferResponse]:
        """Count a worker's response against its request's window, and return the two, ready to be delivered."""
        key = message.key
        request = self.requests[key]
        response = InferResponse({}, message.parameters, message.error, message.final)
        try:
            response.outputs = self._signature.reshape_outputs(message.outputs)
        except ForebayError as error:
            response.error = ErrorInfo.of(error)
        if message.final:
            del self.requests[key]
            self._window_used.pop(key, None)
        elif message.outputs:
            cost = wire.credit_cost(message, request.window)
            self._window_used[key] = self._window_used.get(key, 0) + cost
            response.on_read = partial(self._give_credit, key, cost)
        return request, response

    def _give_credit(self, key: int, amount: int) -> None:
        amount = min(amount, self._window_used.get(key, 0))  # Some credit may have been given in advance.
        if amount:
            self._window_used[key] -= amount
            self.process.send(wire.Credit(key, amount))
            self._check_stream(key)

    def _check_stream(self, key: int) -> None:
        """A producer that waits for its reader holds this instance. If the reader needs the instance, it runs ahead."""
        request = self.requests.get(key)
        in_execution = self._execution and key in self._execution.keys
        if not (request and in_execution and self._window_used.get(key, 0) >= request.window):
            self._stop_waiting(key)
        elif not self._start_waiting(key, request.consumers):
            self._give_credit(key, self._window_used[key])

    def _start_waiting(self, reason: object, models: Collection[Dependency]) -> bool:
        """Record that the worker waits for these models. Return False instead if it would wait for ever."""
        execution = self._execution
        if self.serving and not execution:  # Only one of the model's threads waits.
            return True
        (execution.waits if execution else self._loading_waits)[reason] = models
        if not all(model.can_progress() for model in models):
            self._stop_waiting(reason)
            return False
        if execution:
            execution.lease.set_lent(True)
        return True

    def _stop_waiting(self, reason: object) -> None:
        self._loading_waits.pop(reason, None)
        execution = self._execution
        if execution and reason in execution.waits:
            del execution.waits[reason]
            execution.lease.set_lent(bool(execution.waits))

    @contextmanager
    def _waiting_for_load(self, name: str) -> Iterator[None]:
        reason = object()
        if not self._start_waiting(reason, [self._context.loads[name]]):
            raise ForebayError(
                f"The model {quoted(name)} is being loaded already, and that load is waiting for the caller. "
                "Break the cycle of loads and calls.",
                code=Code.UNAVAILABLE,
            )
        try:
            yield
        finally:
            self._stop_waiting(reason)

    async def _serve_call(self, call: wire.ModelCall) -> None:
        key = call.work.key
        reason = object()
        try:
            with self._submit_call(call, reason) as request:
                while not self._forward(key, await request.next_response()):
                    pass
        except ForebayError as error:
            self.process.send(wire.error_response(key, ErrorInfo.of(error)))
        except OSError as error:
            self.process.send(wire.error_response(key, ErrorInfo(Code.UNAVAILABLE, str(error))))
        finally:
            self._stop_waiting(reason)

    def _submit_call(self, call: wire.ModelCall, reason: object) -> InferRequest:
        model = self._context.find(call.model, None if call.version < 0 else call.version)
        if model.decoupled and not call.decoupled:
            raise ForebayError(
                f"The model {model.name!r} is decoupled. Call it with decoupled=True.", code=Code.UNSUPPORTED
            )
        if call.blocking and not self._start_waiting(reason, model.leaves):
            raise ForebayError(
                f"The call to {model.name!r} could never be served: every instance that it needs is waiting for the "
                "caller. Add instances, or break the cycle of calls.",
                code=Code.UNAVAILABLE,
            )
        work = call.work
        request = InferRequest(work.inputs, work.requested_outputs, work.id, work.parameters, Origin.CALL)
        request.client = on_behalf_of(parent.client for parent in self.requests.values())
        request.parent_span = self._parent_span(call)
        request.depth = max((parent.depth for parent in self.requests.values()), default=0)
        model.submit(request)
        charge_all(work.inputs, model.input_account)
        return request

    def _parent_span(self, call: wire.ModelCall) -> Span | None:
        """A call from a batch has no parent unless it names one, since it must not appear in another's trace."""
        if call.parent_key in self.requests:
            return self.requests[call.parent_key].span
        only_request = call.parent_key is None and len(self.requests) == 1
        return next(iter(self.requests.values())).span if only_request else None

    def _forward(self, key: int, response: InferResponse) -> bool:
        """Send the worker a response to its call, and return whether that was the final one."""
        self.process.send(wire.WorkResponse(key, response.outputs, response.parameters, response.error, response.final))
        return response.final
