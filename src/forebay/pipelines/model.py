"""The base of every kind of model: a signature, a queue, limits, and a count of those who still need the model."""

import asyncio
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self

from forebay.memory.accounts import Account
from forebay.memory.repository_accounts import RepositoryAccount
from forebay.pipelines.config import Config, path_inside
from forebay.pipelines.config.limits import COMMON_LIMITS, QueueLimits, configured_limits
from forebay.pipelines.custom_metrics import CustomMetrics
from forebay.pipelines.loads import ModelLoads
from forebay.pipelines.request import Dependency, InferRequest, Origin
from forebay.pipelines.response_cache.lookup import CacheLookup
from forebay.pipelines.response_cache.store import ResponseCache
from forebay.pipelines.scheduling.queue import QueuePolicy, RequestQueue
from forebay.pipelines.scheduling.resources import Demand, ResourceClient, ResourcePools
from forebay.pipelines.scheduling.sequence_line import SequenceFlags, SequenceId
from forebay.pipelines.signature import Signature
from forebay.pipelines.stats import ModelStats
from forebay.pipelines.tensors import ErrorInfo
from forebay.runtime.errors import ForebayError
from forebay.runtime.pins import Pins


class ModelControl(Protocol):
    """The loading and unloading that a Python model may ask for."""

    async def load(self, name: str, config: str | None, files: Mapping[str, bytes], *, may_wait: bool) -> None: ...

    async def unload(self, name: str, with_members: bool, *, may_wait: bool) -> None: ...


@dataclass(frozen=True)
class RepositoryContext:
    """The things that all of a repository's models share."""

    memory: RepositoryAccount
    resources: ResourcePools
    responses: ResponseCache
    find: Callable[[str, int | None], "RepositoryModel"]
    cores: int
    control: ModelControl
    metrics: CustomMetrics
    device: str
    """The value of --device."""
    default_max_batch_size: int
    replicated: bool
    """Whether this server is one of several replicas."""
    loads: ModelLoads = field(default_factory=ModelLoads)


@dataclass(frozen=True)
class VersionState:
    """The state of one version of a model that outlasts a reload. The old copy and the new one share it."""

    input_account: Account
    tensor_account: Account
    stats: ModelStats = field(default_factory=ModelStats)


@dataclass(frozen=True, kw_only=True)
class ModelSource:
    """Everything that one version of a model is built from."""

    version: int
    folder: Path
    config: Config
    state: VersionState
    limit_overrides: dict[str, Any]
    """The limits that were set while serving. All versions of the model share this dictionary."""
    retiring: list["RepositoryModel"]
    """The model's replaced or unloaded copies that still have work. All versions of the model share this list."""
    upload: object
    """An uploaded folder is deleted when the last reference to this goes."""

    @property
    def version_folder(self) -> Path:
        return self.folder / str(self.version)

    @property
    def model_file(self) -> Path:
        return path_inside(self.version_folder, self.config.default_model_filename, "default_model_filename")


@dataclass(frozen=True)
class Throughput:
    """A model's recent speed. The times are 0 until it has been timed."""

    concurrency: int
    """How many requests the model can work on at once."""
    seconds: float
    """How long one execution takes."""
    interval: float
    """The seconds from one request's finish to the next, when the model is busy."""


class MovingAverage:
    """An exponential moving average. Its value is 0 until there has been a sample."""

    def __init__(self) -> None:
        self.value = 0.0

    def add(self, sample: float) -> None:
        self.value += (sample - self.value) / 8 if self.value else sample


class RepositoryModel(ABC):
    """One loaded version of a model. A waiting request is only an entry in its queue, until `_dispatch` starts it."""

    LIMITS: ClassVar[tuple[str, ...]] = COMMON_LIMITS
    """The fields of `QueueLimits` that this kind of model has."""
    HAS_COMPUTE_SPAN: ClassVar[bool] = True
    """Whether a request's time after the queue is one span. Otherwise the model makes finer spans itself."""

    def __init__(self, source: ModelSource, context: RepositoryContext) -> None:
        self.source = source
        self.context = context
        self.config = source.config
        self.name: str = source.config.name
        self.version = source.version
        self.decoupled: bool = source.config.model_transaction_policy.decoupled
        """Whether the model may give a request any number of responses."""
        self.stats = source.state.stats
        self.input_account = source.state.input_account
        self.tensor_account = source.state.tensor_account
        self.signature = Signature(self.config, source.folder)
        self._configured_limits = configured_limits(self.config, self.LIMITS)
        self.limits = QueueLimits(**self._configured_limits | source.limit_overrides)
        self.queue = RequestQueue(self.wake)
        caches = self.config.response_cache.enable and context.responses.enabled
        self.cache = CacheLookup(self, context.responses, self._enqueue) if caches else None
        self.pins = Pins()
        self._loop = asyncio.get_running_loop()
        self._loop_thread = threading.get_ident()
        self._dispatch_due = False
        self._cached_policy = lru_cache(16)(self._queue_policy)
        self._resource_clients: list[ResourceClient] = []

    @property
    @abstractmethod
    def throughput(self) -> Throughput: ...

    @property
    @abstractmethod
    def in_flight(self) -> int:
        """The number of requests that have left the queue and not yet finished."""

    @property
    def leaves(self) -> Collection["RepositoryModel"]:
        """The models that do this model's work. Only an ensemble has others do it."""
        return (self,)

    @property
    def stream_depth(self) -> int:
        """The number of streams, one inside another, that a response comes through."""
        return 1 if self.decoupled else 0

    def current_load(self) -> dict[str, int]:
        return {
            "queued": len(self.queue),
            "in_flight": self.in_flight,
            "input_bytes": self.input_account.used,
            "tensor_bytes": self.tensor_account.used,
        }

    def labels(self, output: str) -> Sequence[str]:
        return self.signature.outputs[output].labels

    def can_progress(self, waiting: frozenset[Dependency] = frozenset()) -> bool:
        """Whether the queue will move, given that the models in `waiting` wait for this one."""
        return True

    async def ready(self) -> bool:
        return True

    def has_sequence(self, id: SequenceId) -> bool:
        """Whether this copy of the model has to get the sequence's next request."""
        return False

    def copy_for(self, flags: SequenceFlags) -> "RepositoryModel":
        """Return the copy of the model that serves a request. After a reload, a sequence may stay with an old one."""
        return self

    def break_sequence(self, id: SequenceId, owner: bytes, error: ErrorInfo) -> None:  # noqa: B027
        """End a sequence that has lost a request, if it is `owner`'s. Those that came before still run."""

    def end_sequences(self) -> None:  # noqa: B027 (most models have none)
        """Expect no more requests for the sequences that are open."""

    def submit(self, request: InferRequest) -> None:
        """Queue a request, or raise. An accepted request always finishes, and the model stays loaded until it has."""
        request.span_name = self.name
        try:
            request.batch_size = self.signature.check_request(request.inputs, request.requested_outputs)
            request.requested_outputs = request.requested_outputs or list(self.signature.outputs)
            if self.cache:
                self.cache.submit(request)
            else:
                self._enqueue(request)
        except ForebayError as error:
            self._record_refusal(request, error)
            raise
        if request.origin is not Origin.STEP:
            request.output_account = self.tensor_account
        self.pins.pin()
        request.on_finish += [self.stats.record_request, self.pins.unpin]
        if request.parent_span:
            request.on_finish.append(lambda finished: self._end_span(finished, finished.error))

    def apply_limit_overrides(self) -> None:
        self.limits = QueueLimits(**self._configured_limits | self.source.limit_overrides)
        self._cached_policy.cache_clear()
        self.context.resources.wake()
        self.wake()

    def wake(self) -> None:
        """Have `_dispatch` run soon, once, however often this is called. A finalizer on any thread may call it."""
        if self._dispatch_due or self._loop.is_closed():
            return
        self._dispatch_due = True
        if threading.get_ident() == self._loop_thread:
            self._loop.call_soon(self._run_dispatch)
        else:
            self._loop.call_soon_threadsafe(self._run_dispatch)

    async def close(self) -> None:
        """Free what the model holds. The repository calls this once nobody pins the model, or when it stops."""
        self._remove_resource_clients()

    @abstractmethod
    def _dispatch(self) -> None:
        """Start whatever can start."""

    @abstractmethod
    def _queue_policy(self, priority: int, timeout: float) -> QueuePolicy:
        """Return the policy for a request that has this priority and timeout."""

    def _enqueue(self, request: InferRequest) -> None:
        """Take a request that has passed its checks. It must not finish before this returns."""
        self.queue.add(request, self._cached_policy(request.priority, request.timeout))

    def _older_copies_with(self, id: SequenceId) -> list[Self]:
        """Return the retiring copies that have a sequence, those of this version first."""
        copies = [copy for copy in reversed(self.source.retiring) if isinstance(copy, type(self)) and copy is not self]
        return sorted((copy for copy in copies if copy.has_sequence(id)), key=lambda copy: copy.version != self.version)

    def _record_refusal(self, request: InferRequest, error: ForebayError) -> None:
        request.span_name = self.name
        self.stats.record_failure(error.code)
        self._end_span(request, ErrorInfo.of(error))

    def _end_span(self, request: InferRequest, error: ErrorInfo | None) -> None:
        span = request.span
        if not span:
            return
        ended_at = time.monotonic()
        started_at = request.started_ns / 1e9 or ended_at
        span.child("queue", request.arrived_ns / 1e9).end(started_at)
        if request.started_ns and self.HAS_COMPUTE_SPAN:
            span.child("compute", started_at).end(ended_at)
        span.set(
            {
                "triton.model_name": self.name,
                "triton.model_version": self.version,
                "triton.request_id": request.id or None,
            }
        )
        if error:
            span.fail(error.code, error.message)
        span.end(ended_at)

    def _run_dispatch(self) -> None:
        self._dispatch_due = False
        self._dispatch()

    def _add_resource_client(self, rate_limiter: Any) -> ResourceClient:
        """Register the demand in an instance group's `rate_limiter`, or None. The limit `resources` overrides it."""
        configured = {resource.name: resource.count for resource in rate_limiter.resources} if rate_limiter else {}

        def demand() -> Demand:
            return configured if self.limits.resources is None else self.limits.resources

        client = ResourceClient(demand, self.wake, priority=max(1, rate_limiter.priority) if rate_limiter else 1)
        self._resource_clients.append(client)
        self.context.resources.clients.add(client)
        return client

    def _remove_resource_clients(self) -> None:
        for client in self._resource_clients:
            self.context.resources.stop_waiting(client)
            self.context.resources.clients.discard(client)

    def _queue_timeout(self, configured_microseconds: int, requested_seconds: float) -> float:
        """Return the seconds that a request may wait, or 0 for no limit. A request may shorten the model's timeout."""
        override = self.limits.queue_timeout_microseconds
        own_seconds = (configured_microseconds if override is None else override) / 1e6
        return min((seconds for seconds in (own_seconds, requested_seconds) if seconds), default=0)
