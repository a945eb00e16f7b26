"""The base of ensembles and language models, which run each admitted request as an asyncio task."""

import asyncio
import logging
import time
from abc import abstractmethod
from functools import partial
from typing import ClassVar

from forebay.pipelines.model import ModelSource, MovingAverage, RepositoryContext, RepositoryModel
from forebay.pipelines.request import CANCELLED, InferRequest, InferResponse
from forebay.pipelines.scheduling.queue import QueuePolicy
from forebay.pipelines.scheduling.resources import ResourceLease
from forebay.pipelines.tensors import ErrorInfo
from forebay.runtime.errors import UNEXPECTED, Code, ForebayError
from forebay.runtime.spans import SPAN
from forebay.serving.client import CLIENT
from forebay.serving.supervision.replay import REPLAY_LOG

log = logging.getLogger(__name__)
DEFAULT_PRIORITY = 100


class TaskModel(RepositoryModel):
    """Requests wait in the queue in the form in which they came, until the model has room for one more."""

    HAS_COMPUTE_SPAN = False
    WAITS_FOR_MODELS: ClassVar[bool]
    """Whether its requests spend their time waiting for other models. If so, they lend their resources meanwhile."""

    def __init__(self, source: ModelSource, context: RepositoryContext) -> None:
        super().__init__(source, context)
        self.running: dict[InferRequest, None] = {}
        """The requests in flight, oldest first."""
        self._seconds = MovingAverage()
        groups = self.config.instance_group
        self._resource_client = self._add_resource_client(groups[0].rate_limiter if groups else None)

    @property
    def in_flight(self) -> int:
        return len(self.running)

    @abstractmethod
    def _has_room(self) -> bool:
        """Whether the model has room for one more request."""

    @abstractmethod
    async def _serve(self, request: InferRequest) -> InferResponse:
        """Run a request, and return its final response."""

    def _extra_request(self) -> InferRequest | None:
        """Return a waiting request that may start although `_has_room` is false."""
        return None

    def _blocking_request(self) -> InferRequest | None:
        """Return admitted work that must start whatever the limits, since those who use them up may wait for it."""
        return None if self.running else next(self.queue.admitted, None)

    def _queue_policy(self, priority: int, timeout: float) -> QueuePolicy:
        return QueuePolicy(
            level=priority or DEFAULT_PRIORITY,
            max_size=self.limits.max_queue_size or 0,
            size_per_level=False,
            timeout=self._queue_timeout(0, timeout),
        )

    def _dispatch(self) -> None:
        resources = self.context.resources
        client = self._resource_client
        lease = None
        request = None
        while self.queue:
            request = self._next_request()
            lease = resources.take(client, borrowing=False) if request else None
            blocking = None if lease else self._blocking_request()
            if blocking:
                request = blocking
                lease = resources.force(client) if self.WAITS_FOR_MODELS else resources.take(client, borrowing=True)
            if not (request and lease):
                self.context.memory.when_freed(self.wake)
                break
            self._start(request, lease)
        waits_for_resources = request and not lease
        if not waits_for_resources:
            resources.stop_waiting(client)

    def _next_request(self) -> InferRequest | None:
        """Return the request that may start. An idle model always has room for one, unless unread answers take it."""
        if self._has_room() or not (self.running or self.tensor_account.used):
            return next(iter(self.queue))
        return self._extra_request()

    def _start(self, request: InferRequest, lease: ResourceLease) -> None:
        self.queue.remove(request)
        lease.set_lent(self.WAITS_FOR_MODELS)
        self.running[request] = None
        request.started_ns = time.monotonic_ns()
        task = asyncio.create_task(self._run(request))
        task.add_done_callback(partial(self._finish, request, lease))
        request.on_cancel = task.cancel

    async def _run(self, request: InferRequest) -> InferResponse:
        REPLAY_LOG.set(request.replay_log)  # The task has the context of whatever woke the queue.
        CLIENT.set(request.client)
        SPAN.set(request.span)
        try:
            return await self._serve(request)
        except ForebayError as error:
            return InferResponse(error=ErrorInfo.of(error))
        except asyncio.CancelledError:  # Its traceback would keep tensors alive.
            return InferResponse(error=CANCELLED)
        except Exception:
            log.exception("Serving a request to the model %r failed.", self.name)
            return InferResponse(error=ErrorInfo(Code.INTERNAL, UNEXPECTED))

    def _finish(self, request: InferRequest, lease: ResourceLease, task: "asyncio.Task[InferResponse]") -> None:
        del self.running[request]
        lease.release()
        response = InferResponse(error=CANCELLED) if task.cancelled() else task.result()
        if not response.error:
            ns = time.monotonic_ns() - request.started_ns
            self.stats.record_execution([request], (0, ns, 0))
            self._seconds.add(ns / 1e9)
        request.respond(response)
        self.wake()
