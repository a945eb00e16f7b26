"""`BatchManager`: a worker thread that takes requests from one callback and gives responses to another.

The engine runs ahead by itself. The worker replays what it did, in order, however slow the callbacks are.
"""

import atexit
import logging
import operator
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import IntEnum
from typing import Any, Self, TypeVar

import numpy as np

from forebay.library.executor_core import ExecutorCore, IterationEvent
from forebay.library.post_processors import BatchedPostProcessor, PostProcessor
from forebay.library.requests import Request, Response, Result
from forebay.library.statistics import IterationStats, as_json
from forebay.library.token_job import TokenJob
from forebay.library.world_config import WorldConfig
from forebay.runtime.errors import Closed, ForebayError, InvalidRequest, Overloaded, StartupError

T = TypeVar("T")
log = logging.getLogger(__name__)
POLL_SECONDS = 0.01
"""While the engine reports nothing, callbacks are polled this often."""
SLICE_SECONDS = 0.05
"""A backlog is sent for this long at a time, so that a slow callback does not keep the others from their turn."""


class BatchManagerStatus(IntEnum):
    SUCCESS = 0
    FAILED = 1
    NO_WORK = 2
    TERMINATE = 3


SUCCESS = BatchManagerStatus.SUCCESS
FAILED = BatchManagerStatus.FAILED
NO_WORK = BatchManagerStatus.NO_WORK
TERMINATE = BatchManagerStatus.TERMINATE


class BatchManager:
    """A model that is driven by callbacks. The options are those of `LLM`.

    The constructor starts the worker, so a subclass sets up its own state first.
    Callbacks and hooks are called one at a time. One that raises is logged, and its step returns FAILED.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        get_requests: Callable[[int], Iterable[Request] | None],
        send_response: Callable[[int, Result | None, bool, str], object],
        poll_stop: Callable[[], Iterable[int] | None] | None = None,
        return_stats: Callable[[str], object] | None = None,
        *,
        terminate_request_id: int | None = None,
        exclude_input_in_output: bool = False,
        max_input_len: int | None = None,
        max_draft_len: int = 32,
        world_config: WorldConfig | None = None,
        logits_post_processor_map: Mapping[str, PostProcessor] | None = None,
        logits_post_processor_batched: BatchedPostProcessor | None = None,
        **options: Any,
    ) -> None:
        if not all(map(callable, (get_requests, send_response, *filter(None, (poll_stop, return_stats))))):
            raise StartupError("get_requests, send_response, poll_stop and return_stats must be functions.")
        self._get_requests = get_requests
        self._send_response = send_response
        self._poll_stop = poll_stop
        self._return_stats = return_stats
        self._terminate_id = terminate_request_id
        self._events: deque[Response | IterationEvent] = deque()
        self._responses: deque[Response] = deque()
        self._stats: deque[IterationStats] = deque()
        self._active: dict[int, TokenJob] = {}
        self._broken: dict[int, str] = {}
        """The requests that lost a response to an exception, each with the error that it will finish with."""
        self._failing_callbacks: set[str] = set()
        self._lockstep_size = 0
        self._lockstep_remaining = 0
        self._fetching = True
        self._abandoning = False
        self._outcome = SUCCESS
        self._stepping = threading.RLock()
        self._wake = threading.Event()
        self._terminated = threading.Event()
        self._core = ExecutorCore(
            self,
            model,
            options,
            self._notify,
            exclude_input=exclude_input_in_output,
            max_input_len=max_input_len,
            max_draft_len=max_draft_len,
            world_config=world_config,
            post_processors=logits_post_processor_map,
            batched_post_processor=logits_post_processor_batched,
        )
        self._worker = threading.Thread(target=self._work, name="forebay-batch-manager", daemon=True)
        atexit.register(self._at_exit)
        self._worker.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        """After an exception, such as Ctrl-C's, active requests are cancelled rather than waited for."""
        if failure:
            self._abandoning = True
        self.shutdown()

    @property
    def num_active_requests(self) -> int:
        """The number of requests that have been accepted and have not had their final response."""
        return len(self._active)

    def fetch_new_requests(self) -> BatchManagerStatus:
        """Call `get_requests`, and start what it gives. TERMINATE means that it will not be called again."""
        with self._stepping:
            if not self._fetching:
                return TERMINATE
            given: list[Request] = []
            capacity = max(0, self._core.options.max_num_seqs - len(self._active))
            succeeded = [self._attempt("get_requests", lambda: given.extend(_each(self._get_requests(capacity))))]
            jobs: list[TokenJob] = []
            succeeded += [self._attempt("Taking a request", self._take, request, jobs) for request in given]
            try:
                if jobs:
                    self._core.start(jobs)
            except Closed as error:
                self._responses += [Response(job.id, None, str(error)) for job in jobs]
            return _status(succeeded, bool(given)) if self._fetching else TERMINATE

    def return_completed_requests(self) -> BatchManagerStatus:
        """Call `send_response` for the responses that are ready."""
        with self._stepping:
            self._sort_events()
            succeeded = [self._respond(response) for response in _slice(self._responses)]
            return _status(succeeded, bool(succeeded))

    def poll_stop_signals(self) -> BatchManagerStatus:
        """Call `poll_stop`, and stop the active requests that it names. Each gets a final response with no error."""

        def poll(poll_stop: Callable[[], Iterable[int] | None]) -> None:
            for id in _each(poll_stop()):
                job = self._active.get(id)
                if job:
                    job.cancel()
                    stopped.append(id)

        stopped: list[int] = []
        with self._stepping:
            if not (self._poll_stop and self._active):
                return NO_WORK
            return _status([self._attempt("poll_stop", poll, self._poll_stop)], bool(stopped))

    def return_batch_manager_stats(self) -> BatchManagerStatus:
        """Call `return_stats` with a JSON record for each iteration that has completed."""
        with self._stepping:
            if not self._return_stats:
                return NO_WORK
            self._sort_events()
            succeeded = [self._attempt("return_stats", self._return_stats, self._json(s)) for s in _slice(self._stats)]
            return _status(succeeded, bool(succeeded))

    def on_forward_start(self, iteration: int, request_ids: list[int]) -> None:
        """Override this to learn that a forward pass over these requests has begun. The engine does not wait for it."""

    def on_forward_end(self, iteration: int, request_ids: list[int]) -> None:
        """Override this to learn that a forward pass has completed. The responses from that pass follow."""

    def set_layer_profiler(self, enabled: bool = True) -> None:
        self._core.set_profiling(bool(enabled))

    def get_layer_profile_info(self) -> str:
        """Return the milliseconds spent in each layer since this was last called."""
        return self._core.read_profile()

    def wait_until_terminate(self, timeout: float | None = None) -> BatchManagerStatus:
        """Wait until every final response has been sent and the engine has exited. Return FAILED if a step raised."""
        self._core.host.check_process()
        if threading.current_thread() is self._worker:
            raise ForebayError("A callback cannot wait for the worker that runs it. Call shutdown there instead.")
        if not self._terminated.wait(timeout):
            raise TimeoutError(f"The batch manager is still running after {timeout} s.")
        self._worker.join()
        return self._outcome

    def shutdown(self) -> BatchManagerStatus:
        """Fetch no more, and wait until the active requests have finished. In a callback, it does not wait."""
        self._fetching = False
        self._wake.set()
        if threading.current_thread() is self._worker:
            return SUCCESS
        try:
            return self.wait_until_terminate()
        except KeyboardInterrupt:
            self._core.host.close()
            raise

    def _notify(self, event: Response | IterationEvent) -> None:
        self._events.append(event)
        self._wake.set()

    def _work(self) -> None:
        try:
            self._loop(type(self))
        except BaseException:
            log.exception("A step of the batch manager raised, so it is shutting down.")
            self._fetching = False
            self._abandoning = True
            self._outcome = FAILED
            self._loop(BatchManager)  # A subclass's steps might raise again.
        finally:
            self._core.host.close()
            atexit.unregister(self._at_exit)
            self._terminated.set()

    def _loop(self, steps: "type[BatchManager]") -> None:
        while self._fetching or self._active or self._stats:
            steps.fetch_new_requests(self)
            if not (self._events or self._responses or self._stats):
                self._wake.wait(POLL_SECONDS)
            self._wake.clear()
            steps.return_completed_requests(self)
            steps.poll_stop_signals(self)
            steps.return_batch_manager_stats(self)
            if self._abandoning:
                for job in list(self._active.values()):
                    job.cancel()

    def _at_exit(self) -> None:
        self._fetching = False
        self._abandoning = True
        self._terminated.wait(1)

    def _take(self, request: Request, jobs: list[TokenJob]) -> None:
        if not isinstance(request, Request):
            raise TypeError(f"get_requests must give Requests, but gave a {type(request).__name__}.")
        id: Any = request.id
        try:
            if hasattr(id, "__index__"):
                id = operator.index(id)
            if not (isinstance(id, int) and 0 <= id < 2**64):
                raise InvalidRequest(f"The request's id is {id!r}, but must be from 0 to 2**64 - 1.")
            if id == self._terminate_id:
                if np.size(request.input_ids):
                    raise InvalidRequest(f"The id {id} is terminate_request_id. Give the request another.")
                self._fetching = False
                return
            if id in self._active:
                raise InvalidRequest(f"The id {id} is in use by an active request. Give this one another.")
            if len(self._active) >= self._core.capacity:
                raise Overloaded("The queue is full. Hand over no more than get_requests is asked for.")
            self._active[id] = self._core.accept(id, request)
            jobs.append(self._active[id])
        except ForebayError as error:
            self._send_response(id, None, True, str(error))

    def _sort_events(self) -> None:
        for event in _slice(self._events):
            if isinstance(event, Response):
                self._responses.append(event)
            elif not event.stats:
                self._attempt("on_forward_start", self.on_forward_start, event.iteration, event.request_ids)
            else:
                self._attempt("on_forward_end", self.on_forward_end, event.iteration, event.request_ids)
                if self._return_stats:
                    self._stats.append(event.stats)

    def _respond(self, response: Response) -> bool:
        id = response.request_id
        final = response.is_final
        if final:
            del self._active[id]
            if id in self._broken:
                response = Response(id, None, self._broken.pop(id))
        elif id in self._broken:
            return True
        succeeded = self._attempt("send_response", self._send_response, id, response.result, final, response.error_msg)
        if not succeeded and not final:
            self._broken[id] = "send_response raised an exception, so the request was cancelled. See the log."
            self._active[id].cancel()
        return succeeded

    def _json(self, stats: IterationStats) -> str:
        if self._core.options.batching != "lockstep":
            return as_json(stats, None)
        # Only a new batch can be larger than what the last step left.
        if stats.num_active_requests > self._lockstep_remaining:
            self._lockstep_size = stats.num_active_requests
        self._lockstep_remaining = stats.num_active_requests - stats.num_completed_requests
        return as_json(stats, self._lockstep_size)

    def _attempt(self, name: str, callback: Callable[..., object], *arguments: object) -> bool:
        """Call a callback, and return whether it succeeded.

        Only the first of several failures in a row is logged, since polling may repeat one a hundred times a second.
        """
        try:
            callback(*arguments)
        except BaseException:
            if name not in self._failing_callbacks:
                log.exception("%s raised an exception.", name)
            self._failing_callbacks.add(name)
            return False
        self._failing_callbacks.discard(name)
        return True


def _each(given: Iterable[T] | None) -> Iterable[T]:
    return () if given is None else given


def _slice(backlog: deque[T]) -> Iterator[T]:
    """Take items from a backlog for at most SLICE_SECONDS."""
    deadline = time.monotonic() + SLICE_SECONDS
    while backlog and time.monotonic() < deadline:
        yield backlog.popleft()


def _status(succeeded: list[bool], worked: bool) -> BatchManagerStatus:
    if not all(succeeded):
        return FAILED
    return SUCCESS if worked else NO_WORK
