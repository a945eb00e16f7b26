"""`Executor`: enqueue requests of token ids, and collect their responses."""

import os
import threading
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from itertools import count
from typing import Any, Self, TypeVar, overload

from forebay.library.executor_core import ExecutorCore, IterationEvent, check_count
from forebay.library.host import CLOSED
from forebay.library.post_processors import BatchedPostProcessor, PostProcessor
from forebay.library.requests import Request, Response
from forebay.library.statistics import IterationStats, RequestStatsPerIteration
from forebay.library.token_job import TokenJob
from forebay.library.world_config import WorldConfig
from forebay.runtime.errors import Closed, InvalidRequest, Overloaded

T = TypeVar("T")
Timeout = float | timedelta | None


class _SharedState:
    """The state that the loop writes and callers read. It does not refer to the Executor, so that can be collected."""

    core: ExecutorCore

    def __init__(self, max_iteration_stats: int, max_request_stats: int) -> None:
        self.changed = threading.Condition()
        self.active: dict[int, TokenJob] = {}
        self.ready: dict[int, list[Response]] = {}
        self.iteration_stats: deque[IterationStats] = deque(maxlen=max_iteration_stats)
        self.request_stats: deque[RequestStatsPerIteration] = deque(maxlen=max_request_stats)

    def notify(self, event: Response | IterationEvent) -> None:
        with self.changed:
            if isinstance(event, Response):
                self.ready.setdefault(event.request_id, []).append(event)
                if event.is_final:
                    self.active.pop(event.request_id, None)
                self.changed.notify_all()
            elif event.stats:
                self.iteration_stats.append(event.stats)
                if self.request_stats.maxlen:
                    self.request_stats.append(RequestStatsPerIteration(event.iteration, self.core.request_stats()))


class Executor:
    """A model that takes requests of token ids. Any thread may use it. The options are those of `LLM`."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        exclude_input_in_output: bool = False,
        max_input_len: int | None = None,
        max_draft_len: int = 32,
        world_config: WorldConfig | None = None,
        logits_post_processor_map: Mapping[str, PostProcessor] | None = None,
        logits_post_processor_batched: BatchedPostProcessor | None = None,
        iter_stats_max_iterations: int = 1000,
        request_stats_max_iterations: int = 16,
        **options: Any,
    ) -> None:
        check_count("iter_stats_max_iterations", iter_stats_max_iterations)
        check_count("request_stats_max_iterations", request_stats_max_iterations)
        self._state = _SharedState(iter_stats_max_iterations, request_stats_max_iterations)
        self._core = ExecutorCore(
            self,
            model,
            options,
            self._state.notify,
            exclude_input=exclude_input_in_output,
            max_input_len=max_input_len,
            max_draft_len=max_draft_len,
            world_config=world_config,
            post_processors=logits_post_processor_map,
            batched_post_processor=logits_post_processor_batched,
        )
        self._state.core = self._core
        self._ids = count(1)
        self._open = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        """After an exception, such as Ctrl-C's, active requests are cancelled rather than waited for."""
        if failure:
            for id in list(self._state.active):
                self.cancel_request(id)
        self.shutdown()

    def enqueue_request(self, request: Request) -> int:
        return self.enqueue_requests([request])[0]

    def enqueue_requests(self, requests: Iterable[Request]) -> list[int]:
        """Start the requests, and return their ids.

        A bad request gets an error response. If the queue lacks room for all of them, none is taken.
        """
        state = self._state
        taken = [self._accept(request) for request in requests]
        jobs = [job for job in taken if isinstance(job, TokenJob)]
        with state.changed:
            if not self._open:
                raise Closed(CLOSED)
            if len(state.active) + len(jobs) > self._core.capacity:
                raise Overloaded(
                    f"The queue has {len(state.active)} requests and room for {self._core.capacity}, so it cannot "
                    f"take {len(jobs)} more. Await some responses first, or raise max_queued."
                )
            self._core.start(jobs)
            state.active |= {job.id: job for job in jobs}
            for refusal in taken:
                if isinstance(refusal, Response):
                    state.notify(refusal)
        return [each.id if isinstance(each, TokenJob) else each.request_id for each in taken]

    def can_enqueue_requests(self) -> bool:
        return self._open and len(self._state.active) < self._core.capacity

    @overload
    def await_responses(self, ids: int | None = None, timeout: Timeout = None) -> list[Response]: ...

    @overload
    def await_responses(self, ids: Sequence[int], timeout: Timeout = None) -> list[list[Response]]: ...

    def await_responses(
        self, ids: int | Sequence[int] | timedelta | None = None, timeout: Timeout = None
    ) -> list[Response] | list[list[Response]]:
        """Wait for a response to any request, to one, or to each of several, and take all that are ready for those.

        After the `timeout`, in seconds, a list may be empty. An id whose final response has been taken gets an error.
        """
        if isinstance(ids, timedelta):
            timeout = ids
            ids = None
        state = self._state
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        self._core.host.check_process()
        with state.changed:
            if ids is None:
                state.changed.wait_for(lambda: state.ready or not (self._open or state.active), seconds)
                return [response for id in list(state.ready) for response in state.ready.pop(id)]
            wanted = list(ids) if isinstance(ids, Iterable) else [ids]
            state.changed.wait_for(lambda: all(id in state.ready or id not in state.active for id in wanted), seconds)
            responses = list(map(self._take, wanted))
        return responses if isinstance(ids, Iterable) else responses[0]

    def get_num_responses_ready(self, id: int | None = None) -> int:
        with self._state.changed:
            return sum(map(len, self._state.ready.values())) if id is None else len(self._state.ready.get(id, ()))

    def cancel_request(self, id: int) -> None:
        """Cancel an active request, which still gets a final result with its output so far. Any other id is ignored."""
        job = self._state.active.get(id)
        if job:
            job.cancel()

    def get_latest_iteration_stats(self) -> list[IterationStats]:
        """Return the statistics since the last call, as far back as they are kept."""
        return self._drain(self._state.iteration_stats)

    def get_latest_request_stats(self) -> list[RequestStatsPerIteration]:
        return self._drain(self._state.request_stats)

    def shutdown(self) -> None:
        """Take no more requests, let the active ones finish, and stop the engine. Responses can still be awaited."""
        state = self._state
        try:
            self._core.host.check_process()
            with state.changed:
                self._open = False
                state.changed.notify_all()
                state.changed.wait_for(lambda: not state.active)
        finally:
            self._core.host.close()

    def _accept(self, request: Request) -> TokenJob | Response:
        if not isinstance(request, Request):
            raise InvalidRequest(f"An Executor takes a Request, not a {type(request).__name__}.")
        id = next(self._ids)
        try:
            if request.id is not None:
                raise InvalidRequest("The request has an id, but an Executor gives its own. Leave it out.")
            return self._core.accept(id, request)
        except InvalidRequest as error:
            return Response(id, None, str(error))

    def _take(self, id: int) -> list[Response]:
        if id in self._state.ready or id in self._state.active:
            return self._state.ready.pop(id, [])
        return [Response(id, None, f"Request {id} is unknown, or its final response has been taken already.")]

    def _drain(self, records: deque[T]) -> list[T]:
        with self._state.changed:
            return [records.popleft() for _ in range(len(records))]
