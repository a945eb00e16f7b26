"""The requests that wait for a model, by priority level and then by arrival. Each timeout has a timer of its own."""

import asyncio
from bisect import insort
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from itertools import chain

from forebay.pipelines.request import CANCELLED, InferRequest, InferResponse, Origin
from forebay.pipelines.tensors import ErrorInfo
from forebay.runtime.errors import Code, ForebayError

CALL_LEVEL = -1
"""A call from a Python model goes ahead of every level, because its caller is holding an instance."""


class QueueState(IntEnum):
    WAITING = 0
    DELAYED = 1
    """The request has timed out, and has been put behind the others at its level."""
    PAUSED = 2
    """The request is passed over, because its reader is behind or because the model holds it back."""


_LineKey = tuple[int, QueueState]
"""The queue has one first-in, first-out line for each level and state, and serves the lowest first."""


@dataclass(frozen=True, slots=True, kw_only=True)
class QueuePolicy:
    """The terms on which one request waits. A size or timeout of 0 is no limit."""

    level: int
    max_size: int
    size_per_level: bool
    """Whether `max_size` counts only the requests at this level."""
    timeout: float
    delay_on_timeout: bool = False
    """Whether a request that times out goes to the back of its level, instead of failing."""
    timeout_message: str = "Request timeout expired"


class RequestQueue:
    """The length counts every waiting request. Truth and iteration cover only those that are not paused."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._lines: dict[_LineKey, OrderedDict[InferRequest, None]] = {}
        self._served_keys: list[_LineKey] = []
        """The keys of the lines that are not paused, in order."""
        self._entries: dict[InferRequest, tuple[_LineKey, asyncio.TimerHandle | None]] = {}
        self._admitted: OrderedDict[InferRequest, None] = OrderedDict()
        self._held: dict[InferRequest, bool] = {}
        """For each request that the model holds back, whether its reader has paused it too."""

    def __len__(self) -> int:
        return len(self._entries)

    def __bool__(self) -> bool:
        return bool(self._served_keys)

    def __iter__(self) -> Iterator[InferRequest]:
        return chain.from_iterable(map(self._lines.__getitem__, self._served_keys))

    @property
    def admitted(self) -> Iterator[InferRequest]:
        """The steps and calls that are part of work admitted elsewhere, oldest first."""
        return iter(self._admitted)

    def add(self, request: InferRequest, policy: QueuePolicy) -> None:
        """Only a client's request is subject to the policy's size and timeout."""
        level = policy.level
        match request.origin:
            case Origin.CLIENT:
                self._check_size(policy)
                timeout = policy.timeout
            case Origin.STEP:
                timeout = 0
            case Origin.CALL:
                level = CALL_LEVEL
                timeout = request.timeout
        timer = None
        if timeout:
            timer = asyncio.get_running_loop().call_later(timeout, self._expire, request, policy)
        self._insert(request, (level, QueueState.WAITING), timer)

    def remove(self, request: InferRequest) -> None:
        """Take a request out of the queue, if it is there."""
        if request not in self._entries:
            return
        timer = self._detach(request)
        if timer:
            timer.cancel()
        self._admitted.pop(request, None)
        request.on_cancel = None

    def set_paused(self, request: InferRequest, paused: bool) -> None:
        """Pause or resume a request if it is still queued. Its timeout runs on, and it resumes at the back."""
        if request in self._held:
            self._held[request] = paused
            return
        if request not in self._entries:
            return
        (level, old_state), _ = self._entries[request]
        state = QueueState.PAUSED if paused else QueueState.WAITING
        if old_state not in (state, QueueState.DELAYED):
            self._insert(request, (level, state), self._detach(request))

    def hold(self, request: InferRequest) -> None:
        """Pass over a request that has just been added, until `release`. That must be called even if it fails."""
        self.set_paused(request, True)
        self._held[request] = False
        self._admitted.pop(request, None)

    def release(self, request: InferRequest) -> None:
        if request in self._held:
            self.set_paused(request, self._held.pop(request))
            if request in self._entries and request.origin is not Origin.CLIENT:
                self._admitted[request] = None

    def add_again(self, request: InferRequest) -> None:
        """Queue a request that has run and is to run again. No limit applies to it."""
        self._insert(request, (0, QueueState.WAITING), None)

    def fail(self, request: InferRequest, error: ErrorInfo) -> None:
        self.remove(request)
        request.respond(InferResponse(error=error))
        self._on_change()

    def fail_all(self, error: ErrorInfo) -> None:
        for request in list(self._entries):
            if request in self._entries:  # One failure may have ended the rest of a sequence.
                self.fail(request, error)

    def _check_size(self, policy: QueuePolicy) -> None:
        if not policy.max_size:
            return
        size = len(self)
        if policy.size_per_level:
            size = sum(len(self._lines.get((policy.level, state), ())) for state in QueueState)
        if size >= policy.max_size:
            raise ForebayError(
                f"Exceeds maximum queue size, which is {policy.max_size}. Retry shortly.", code=Code.UNAVAILABLE
            )

    def _insert(self, request: InferRequest, key: _LineKey, timer: asyncio.TimerHandle | None) -> None:
        if key not in self._lines:
            self._lines[key] = OrderedDict()
            if key[1] is not QueueState.PAUSED:
                insort(self._served_keys, key)
        self._lines[key][request] = None
        self._entries[request] = (key, timer)
        if request.origin is not Origin.CLIENT:
            self._admitted[request] = None
        request.on_cancel = partial(self.fail, request, CANCELLED)
        self._on_change()

    def _detach(self, request: InferRequest) -> asyncio.TimerHandle | None:
        """Take a request out of its line, and return its timer, which is still running."""
        key, timer = self._entries.pop(request)
        del self._lines[key][request]
        if not self._lines[key]:
            del self._lines[key]
            if key[1] is not QueueState.PAUSED:
                self._served_keys.remove(key)
        return timer

    def _expire(self, request: InferRequest, policy: QueuePolicy) -> None:
        if policy.delay_on_timeout:
            (level, _), _ = self._entries[request]
            self.remove(request)
            self._insert(request, (level, QueueState.DELAYED), None)
        else:
            self.fail(request, ErrorInfo(Code.UNAVAILABLE, policy.timeout_message))
