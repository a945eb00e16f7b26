"""The server's answers to what a Python model asks apart from inference: model control and custom metrics."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractContextManager

from forebay.pipelines.custom_metrics import WorkerMetrics
from forebay.pipelines.model import RepositoryContext
from forebay.pipelines.tensors import ErrorInfo
from forebay.pipelines.workers import wire
from forebay.runtime.errors import ForebayError


class QueryHandler:
    """Serves one worker."""

    def __init__(
        self,
        context: RepositoryContext,
        send: Callable[[wire.WorkerMessage], None],
        waiting_for_load: Callable[[str], AbstractContextManager[None]],
    ) -> None:
        """`waiting_for_load` records that the worker waits for a model's load, and raises if that would deadlock."""
        self.metrics = WorkerMetrics(context.metrics)
        self._context = context
        self._send = send
        self._waiting_for_load = waiting_for_load
        self._tasks: set[asyncio.Task[None]] = set()

    def handle(self, message: wire.WorkerMessage, serving: bool) -> None:
        """Carry out a message. A worker that is not `serving` may be part of a load, so it must not wait for one."""
        match message:
            case wire.UpdateMetric(handle, value, sets):
                self.metrics.update(handle, value, sets)
            case wire.CloseMetric(handle):
                self.metrics.close(handle)
            case wire.ReadMetric(key, handle):
                self._answer(key, self.metrics.read(handle))
            case wire.OpenMetric(key, name, description, kind, labels, buckets):
                try:
                    self.metrics.open(key, name, description, kind, labels, buckets)
                    self._answer(key, True)
                except ForebayError as error:
                    self._refuse(key, error)
            case wire.Query():
                task = asyncio.create_task(self._control(message, may_wait=serving))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)

    async def _control(self, query: wire.Query, may_wait: bool) -> None:
        control = self._context.control
        value = True
        try:
            match query:
                case wire.LoadModel(_, name, config, files):
                    with self._waiting_for_load(name):
                        await control.load(name, config, files, may_wait=may_wait)
                case wire.UnloadModel(_, name, with_members):
                    with self._waiting_for_load(name):  # An unload waits for any load of that model.
                        await control.unload(name, with_members, may_wait=may_wait)
                case wire.IsModelReady(_, name, version):
                    value = await self._is_ready(name, version)
        except ForebayError as error:
            self._refuse(query.key, error)
        else:
            self._answer(query.key, value)

    async def _is_ready(self, name: str, version: int | None) -> bool:
        try:
            return await self._context.find(name, version).ready()
        except ForebayError:
            return False

    def _answer(self, key: int, value: float) -> None:
        self._send(wire.WorkResponse(key, {}, {"value": value}))

    def _refuse(self, key: int, error: ForebayError) -> None:
        self._send(wire.error_response(key, ErrorInfo.of(error)))
