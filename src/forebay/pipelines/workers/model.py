"""A model whose instances are worker processes. It batches its queue onto them, and restarts any that crash."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import filterfalse, islice

import msgspec

from forebay.pipelines.model import ModelSource, MovingAverage, RepositoryContext, RepositoryModel, Throughput
from forebay.pipelines.request import Dependency, InferRequest, Origin
from forebay.pipelines.scheduling.batcher import Batcher
from forebay.pipelines.scheduling.dynamic_batching import DynamicBatcher
from forebay.pipelines.scheduling.queue import QueuePolicy
from forebay.pipelines.scheduling.resources import ResourceClient, ResourceLease
from forebay.pipelines.signature import Signature
from forebay.pipelines.tensors import ErrorInfo, charge_all, data_size
from forebay.pipelines.workers.instance import Instance, OnExecuted, PhaseTimes, Responses
from forebay.pipelines.workers.wire import MIN_SHARED_BYTES
from forebay.runtime.errors import Code, ForebayError

log = logging.getLogger(__name__)
MEASURE_SECONDS = 1
MIN_RETRY_SECONDS = 0.5
MAX_RETRY_SECONDS = 30
MAX_AHEAD = 16
MAX_AHEAD_SECONDS = 0.004
"""A busy worker is sent no more queued requests than it usually finishes in this time."""


@dataclass(eq=False)
class InstanceHandle:
    """One of a model's instances. The handle outlasts a crash of its worker, and then gets a new `Instance`."""

    resource_client: ResourceClient
    start_instance: Callable[[], Awaitable[Instance]]
    instance: Instance
    restart_error: str | None = None


class _SentBatch(msgspec.Struct, eq=False):
    instance: Instance
    requests: list[InferRequest]
    started: float
    responses: Responses | None = None
    """This is set once the worker has answered."""


class WorkerModel(RepositoryModel):
    def __init__(self, source: ModelSource, context: RepositoryContext) -> None:
        super().__init__(source, context)
        self.handles: list[InstanceHandle] = []
        """The launcher fills this."""
        self.group_clients = [self._add_resource_client(group.rate_limiter) for group in self.config.instance_group]
        self._batcher = self._make_batcher()
        self._first_come_first_served = not any(map(self.config.HasField, ("dynamic_batching", "sequence_batching")))
        """Whether each request runs alone, on any instance, and in order of arrival."""
        self._seconds = MovingAverage()
        self._requests_per_batch = MovingAverage()
        self._rows_per_request = MovingAverage()
        self._last_output_bytes = 0
        self._undelivered: deque[_SentBatch] = deque()
        """If the config preserves order, these are the batches whose responses have yet to go out, oldest first."""
        self._batch_timer: asyncio.TimerHandle | None = None
        self._measure_timer: asyncio.TimerHandle | None = None
        self._restarts: set[asyncio.Task[None]] = set()

    @property
    def worker_signature(self) -> Signature:
        """The inputs and outputs that a worker sees."""
        return self.signature

    @property
    def in_flight(self) -> int:
        return sum(len(handle.instance.requests) for handle in self.handles)

    @property
    def throughput(self) -> Throughput:
        instances = len(self.handles)
        concurrency = instances * max(1, round(self._batcher.max_batch_size / max(self._rows_per_request.value, 1)))
        if self.decoupled and any(handle.instance.idle for handle in self.handles):
            concurrency = max(concurrency, self.in_flight + 1)  # It answers from its own threads, and can take more.
        seconds = self._seconds.value
        return Throughput(concurrency, seconds, seconds / (instances * max(self._requests_per_batch.value, 1)))

    def can_progress(self, waiting: frozenset[Dependency] = frozenset()) -> bool:
        return self not in waiting and any(handle.instance.can_progress(waiting | {self}) for handle in self.handles)

    async def ready(self) -> bool:
        return any(await asyncio.gather(*(handle.instance.ready() for handle in self.handles)))

    def restart(self, instance: Instance, cause: str) -> None:
        log.error("A worker of the model %r ended (%s). Starting another.", self.name, cause)
        for handle in self.handles:
            if handle.instance is instance:
                task = asyncio.create_task(self._restart(handle))
                self._restarts.add(task)
                task.add_done_callback(self._restarts.discard)

    async def close(self) -> None:
        await super().close()
        for pending in (self._batch_timer, self._measure_timer, *self._restarts):
            if pending:
                pending.cancel()
        await asyncio.gather(
            *self._restarts, *(handle.instance.close() for handle in self.handles), return_exceptions=True
        )

    def _make_batcher(self) -> Batcher:
        max_batch_size = self.config.max_batch_size if self.config.HasField("dynamic_batching") else 0
        return DynamicBatcher(self.config.dynamic_batching, max_batch_size, self.signature)

    def _next_batch(self, handle: InstanceHandle, waiting: Iterator[InferRequest]) -> tuple[list[InferRequest], float]:
        """Return an instance's next batch, and the seconds for which it is worth waiting for a better one."""
        return self._batcher.next_batch(waiting)

    def _send(self, instance: Instance, batch: list[InferRequest], lease: ResourceLease, done: OnExecuted) -> None:
        instance.execute(batch, lease, done)

    def _queue_policy(self, priority: int, timeout: float) -> QueuePolicy:
        settings = self.config.dynamic_batching
        level = priority if 1 <= priority <= settings.priority_levels else settings.default_priority_level
        policies = settings.priority_queue_policy
        policy = policies[level] if level in policies else settings.default_queue_policy  # noqa: SIM401 (it has no get)
        requested_timeout = timeout if policy.allow_timeout_override else 0
        return QueuePolicy(
            level=level,
            max_size=policy.max_queue_size if self.limits.max_queue_size is None else self.limits.max_queue_size,
            size_per_level=True,
            timeout=self._queue_timeout(policy.default_timeout_microseconds, requested_timeout),
            delay_on_timeout=policy.timeout_action == policy.DELAY,
        )

    def _dispatch(self) -> None:
        if self.queue and self.handles and all(handle.restart_error for handle in self.handles):
            message = f"The model's worker cannot be restarted. {self.handles[0].restart_error}"
            self.queue.fail_all(ErrorInfo(Code.UNAVAILABLE, message))
        blocked: set[ResourceClient] = set()
        for handle in self.handles:
            if (
                self.queue
                and handle.instance.idle
                and handle.resource_client not in blocked
                and not self._offer_batch(handle)
            ):
                blocked.add(handle.resource_client)
        for client in self.group_clients:
            if client not in blocked:
                self.context.resources.stop_waiting(client)
        if self.queue and self._can_send_ahead():
            self._send_ahead(self.handles[0].instance)

    def _enqueue(self, request: InferRequest) -> None:
        if not self._start_at_once(request):
            super()._enqueue(request)

    def _start_at_once(self, request: InferRequest) -> bool:
        """Start a request that has no reason to queue, and return whether it did."""
        if not self._first_come_first_served or request.origin is not Origin.CLIENT or self.queue:
            return False
        for handle in self.handles:
            if handle.instance.idle and self._has_room_for_outputs():
                lease = self.context.resources.take(handle.resource_client, borrowing=False)
                if lease:
                    self._execute(handle.instance, [request], lease)
                return lease is not None
        return False

    def _can_send_ahead(self) -> bool:
        """Whether the order in which the queue's requests will run is settled, and nothing can hold one back."""
        if not self._first_come_first_served or self.decoupled or len(self.handles) != 1:
            return False
        [handle] = self.handles
        return (
            handle.instance.executing
            and self._seconds.value > 0
            and not (self.limits.queue_timeout_microseconds or handle.resource_client.demand())
            and not next(self.queue.admitted, None)
        )

    def _send_ahead(self, instance: Instance) -> None:
        """Let a quick model's worker go from one request to the next without waiting for the server.

        The requests stay in the queue until their turns come, so they count as queued, and outlive a crash.
        """
        room = min(MAX_AHEAD, int(MAX_AHEAD_SECONDS / self._seconds.value)) - len(instance.ahead)
        if room <= 0 or self.tensor_account.free < MAX_AHEAD * MIN_SHARED_BYTES:
            return
        requests = []
        for request in islice(filterfalse(instance.ahead.__contains__, self.queue), room):
            if data_size(request.inputs) >= MIN_SHARED_BYTES:
                break
            requests.append(request)
        if requests:
            instance.send_ahead(requests)

    def _has_room_for_outputs(self) -> bool:
        unread_bytes = self.tensor_account.used
        return not unread_bytes or self._last_output_bytes <= self.tensor_account.free

    def _offer_batch(self, handle: InstanceHandle) -> bool:
        """Give an idle instance a batch if one is due. Return False if that has to wait for resources."""
        resources = self.context.resources
        batch: list[InferRequest] = []
        if not self._has_room_for_outputs():
            self.context.memory.when_freed(self.wake)
        else:
            batch, wait_seconds = self._next_batch(handle, iter(self.queue))
            if wait_seconds:
                self._wake_within(wait_seconds)
                return True
        lease = resources.take(handle.resource_client, borrowing=False) if batch else None
        if not lease and next(self.queue.admitted, None):  # Admitted work may start where a client's request cannot.
            admitted, _ = self._next_batch(handle, self.queue.admitted)
            if admitted:
                batch = admitted
                lease = resources.take(handle.resource_client, borrowing=True)
        if lease:
            self._execute(handle.instance, batch, lease)
        return lease is not None or not batch

    def _wake_within(self, seconds: float) -> None:
        """With sequences, each instance waits for a batch of its own. The earliest of those waits has the timer."""
        timer = self._batch_timer
        if timer and timer.when() <= self._loop.time() + seconds:
            return
        if timer:
            timer.cancel()
        self._batch_timer = self._loop.call_later(seconds, self._on_batch_due)

    def _on_batch_due(self) -> None:
        self._batch_timer = None
        self.wake()

    def _execute(self, instance: Instance, batch: list[InferRequest], lease: ResourceLease) -> None:
        self._send(instance, batch, lease, self._note_start(instance, batch))

    def _note_start(self, instance: Instance, batch: list[InferRequest]) -> OnExecuted:
        now_ns = time.monotonic_ns()
        for request in batch:
            self.queue.remove(request)
            request.started_ns = now_ns
            self._rows_per_request.add(request.batch_size)
        sent = _SentBatch(instance, batch, now_ns / 1e9)
        if self._batcher.preserves_order:
            self._undelivered.append(sent)
        return partial(self._on_executed, sent)

    def _on_executed(self, sent: _SentBatch, responses: Responses, phase_ns: PhaseTimes | None) -> None:
        instance = sent.instance
        went_on = bool(instance.ahead)
        if went_on:
            following = next(iter(instance.ahead))
            lease = ResourceLease(self.context.resources)
            instance.follow_ahead(following, lease, self._note_start(instance, [following]))
        if phase_ns:
            self.stats.record_execution(sent.requests, phase_ns)
            self._seconds.add(time.monotonic() - sent.started)
            self._requests_per_batch.add(len(sent.requests))
        self._last_output_bytes = 0
        for _, response in responses:
            self._last_output_bytes += data_size(response.outputs)
        if self._batcher.preserves_order:
            self._deliver_in_order(sent, responses)
        else:
            _deliver(responses)
        self._measure_later()
        if went_on:  # The worker is busy, so one dispatch can serve all the answers of this read.
            self.wake()
        elif self.queue or not self._first_come_first_served:
            self._dispatch()

    def _deliver_in_order(self, sent: _SentBatch, responses: Responses) -> None:
        for request, response in responses:  # They may have a while to wait.
            charge_all(response.outputs, request.output_account)
        sent.responses = responses
        while self._undelivered and self._undelivered[0].responses is not None:
            _deliver(self._undelivered.popleft().responses or [])

    def _measure_later(self) -> None:
        if not self._measure_timer:
            self._measure_timer = self._loop.call_later(MEASURE_SECONDS, self._measure)

    def _measure(self) -> None:
        self._measure_timer = None
        for handle in self.handles:
            handle.instance.process.measure()
        if self.in_flight:
            self._measure_later()

    async def _restart(self, handle: InstanceHandle) -> None:
        delay = MIN_RETRY_SECONDS
        while True:
            try:
                instance = await handle.start_instance()
                instance.queries.metrics.inherit(handle.instance.queries.metrics)
                handle.instance = instance
                handle.restart_error = None
                return
            except (ForebayError, OSError) as error:
                log.error("A worker of the model %r could not be restarted. %s", self.name, error)
                handle.restart_error = str(error)
            finally:
                self.wake()
            await asyncio.sleep(delay)
            delay = min(2 * delay, MAX_RETRY_SECONDS)


def _deliver(responses: Responses) -> None:
    for request, response in responses:
        request.respond(response)
