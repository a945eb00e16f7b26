"""The requests in flight over HTTP and gRPC: their ids, their lines in the log, and waiting for them to finish."""

import asyncio
import logging
import random
import re
import time
from contextlib import suppress
from typing import Any

from forebay.runtime.errors import Code, ForebayError
from forebay.runtime.spans import annotate

log = logging.getLogger("forebay.requests")
ID_HEADER = "x-request-id"
STOPPING = "The server is stopping. Send the request again once it is back."
MAX_LOGGED_PATH_LENGTH = 200
DRAIN_POLL_SECONDS = 0.01
_VALID_ID = re.compile(r"[\w.:=+/@-]{1,128}", re.ASCII)
_TASK_NAME_PREFIX = "request "
_RANDOM = random.Random()
"""An id must be unique, but is no secret. A library that seeds the global generator does not affect this one."""


def new_request_id() -> str:
    return _RANDOM.getrandbits(128).to_bytes(16).hex()


class RequestTracker:
    """A request is known by the task that serves it, whose name holds the request's id.

    A context variable would not do, since tasks that a request starts and that outlive it would inherit its id.
    """

    def __init__(self, logs_requests: bool = False) -> None:
        self.logs_requests = logs_requests
        self.stopping = False
        self.in_flight: set[asyncio.Task[Any]] = set()

    def assign_id(self, given: str) -> str:
        """Give the current request the id that its client sent, or a new one if that is not valid."""
        request_id = given if given and _VALID_ID.fullmatch(given) else new_request_id()
        _current_task().set_name(_TASK_NAME_PREFIX + request_id)
        annotate({"request_id": request_id})
        return request_id

    def add_id_to_record(self, record: logging.LogRecord) -> bool:
        """This is a filter for the log's handler, and lets every record through."""
        with suppress(RuntimeError):  # The record comes from a thread that has no event loop.
            task = asyncio.current_task()
            name = task.get_name() if task else ""
            record.request_id = name.removeprefix(_TASK_NAME_PREFIX) if name.startswith(_TASK_NAME_PREFIX) else None
        return True

    def check_running(self) -> None:
        if self.stopping:
            raise ForebayError(STOPPING, code=Code.UNAVAILABLE)

    def track(self, task: asyncio.Task[Any] | None = None) -> None:
        """Make a stopping server wait for a task, by default the current one."""
        task = task or _current_task()
        self.in_flight.add(task)
        task.add_done_callback(self.in_flight.discard)

    async def drain(self, seconds: float) -> None:
        """This polls, since an HTTP connection's task outlives its request."""
        deadline = time.monotonic() + seconds
        while self.in_flight and time.monotonic() < deadline:
            await asyncio.sleep(DRAIN_POLL_SECONDS)

    def log_request(self, method: str, path: str, status: int | str, started_at: float) -> None:
        if not self.logs_requests:
            return
        path = path[:MAX_LOGGED_PATH_LENGTH]
        seconds = round(time.monotonic() - started_at, 4)
        fields = {"method": method, "path": path, "status": status, "seconds": seconds}
        log.info("%s %a %s in %g s", method, path, status, seconds, extra={"fields": fields})


def _current_task() -> asyncio.Task[Any]:
    task = asyncio.current_task()
    assert task
    return task
