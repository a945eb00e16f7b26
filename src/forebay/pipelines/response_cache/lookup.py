"""The stage before a model's queue that answers a request from the response cache, or has its answer stored there."""

import asyncio
import hashlib
import secrets
import time
from collections.abc import Callable
from functools import partial
from typing import Protocol

from forebay.memory.accounts import Account, Charge
from forebay.pipelines.config import Config
from forebay.pipelines.request import CANCELLED, InferRequest, InferResponse
from forebay.pipelines.response_cache.store import CachedResponse, ResponseCache
from forebay.pipelines.scheduling.queue import RequestQueue
from forebay.pipelines.signature import Signature
from forebay.pipelines.stats import ModelStats
from forebay.pipelines.tensors import MAX_INLINE_BYTES, ErrorInfo, Tensors, charge_all, data_size
from forebay.runtime.errors import ForebayError

SCHEDULING_PARAMETERS = "priority", "timeout"
"""These decide when a request runs, and not what its answer is."""


class CachingModel(Protocol):
    """A `RepositoryModel`, as its lookup sees it."""

    config: Config
    decoupled: bool
    signature: Signature
    queue: RequestQueue
    stats: ModelStats
    tensor_account: Account


class CacheLookup:
    def __init__(self, model: CachingModel, store: ResponseCache, enqueue: Callable[[InferRequest], None]) -> None:
        self._model = model
        self._store = store
        self._enqueue = enqueue
        self._copy_id = secrets.token_bytes(16)
        """A replaced copy of a model still finishes its work, and must share no key with the new copy."""
        self._unhashed: dict[InferRequest, int] = {}
        """The requests that wait for a large input to be hashed, in order, each with the store's generation."""
        self._hashing = False
        self._tasks: set[asyncio.Task[None]] = set()

    def submit(self, request: InferRequest) -> None:
        """Answer or queue a request, or raise. No answer comes before this has returned."""
        if self._model.decoupled or request.parameters.get("sequence_id"):
            self._enqueue(request)
        elif self._hashing or data_size(request.inputs) > MAX_INLINE_BYTES:
            self._unhashed[request] = self._store.generation
            request.on_cancel = partial(self._cancel, request)
            if not self._hashing:
                self._hashing = True
                self._keep(asyncio.create_task(self._hash_in_order()))
        else:
            generation = self._store.generation
            key = _digest(self._describe(request, generation), request.inputs)
            self._look_up(request, key, generation, time.monotonic_ns() - request.arrived_ns)

    def _describe(self, request: InferRequest, generation: int) -> bytes:
        """Spell out all that can change an answer but the inputs' data. The sizes show where each input's data ends."""
        inputs = sorted((name, each.datatype, each.shape, each.blob.size) for name, each in request.inputs.items())
        outputs = sorted(request.requested_outputs or self._model.signature.outputs)
        parameters = sorted(item for item in request.parameters.items() if item[0] not in SCHEDULING_PARAMETERS)
        return ascii((self._copy_id, generation, request.client.cache_scope, inputs, outputs, parameters)).encode()

    async def _hash_in_order(self) -> None:
        try:
            while self._unhashed:
                await self._hash_oldest()
        finally:
            self._hashing = False

    async def _hash_oldest(self) -> None:
        request, generation = next(iter(self._unhashed.items()))
        del self._unhashed[request]
        request.on_cancel = None  # Its inputs stay charged for as long as the thread has them.
        key = await asyncio.to_thread(_digest, self._describe(request, generation), request.inputs)
        if request.cancelled:
            request.respond(InferResponse(error=CANCELLED))
            return
        self._resume(request, key, generation, time.monotonic_ns() - request.arrived_ns)

    def _resume(self, request: InferRequest, key: bytes, generation: int, lookup_ns: int) -> None:
        """Look up a request that has been accepted already, so that a refusal has to be its response."""
        if request.finished:
            return
        request.on_cancel = None
        try:
            self._look_up(request, key, generation, lookup_ns)
        except ForebayError as error:
            request.respond(InferResponse(error=ErrorInfo.of(error)))

    def _cancel(self, request: InferRequest) -> None:
        del self._unhashed[request]
        request.respond(InferResponse(error=CANCELLED))

    def _look_up(self, request: InferRequest, key: bytes, generation: int, lookup_ns: int) -> None:
        entry = self._store.get(key)
        earlier = request.follows
        if entry and earlier and not (earlier.started_ns or earlier.finished):
            # The answer is not made yet, since it could take the memory that the earlier request needs to start.
            resume = partial(self._resume, request, key, generation, lookup_ns)
            earlier.on_finish.append(lambda _: asyncio.get_running_loop().call_soon(resume))
            request.on_cancel = partial(request.respond, InferResponse(error=CANCELLED))
            return
        if not (entry and self._may_answer_now(request, entry)):
            self._enqueue(request)
            request.on_answer = partial(self._on_answer, key, generation, lookup_ns)
            return
        response = entry.response()
        charge_all(response.outputs, self._model.tensor_account)
        request.started_ns = request.arrived_ns
        request.batch_size = 0  # As in Triton, a hit adds no rows to the count of inferences.
        self._model.stats.durations["cache_hit"].add(lookup_ns)
        asyncio.get_running_loop().call_soon(request.respond, response)

    def _may_answer_now(self, request: InferRequest, entry: CachedResponse) -> bool:
        """A request goes to the queue after all if it must stay behind those there, or unread answers fill memory."""
        model = self._model
        if model.config.dynamic_batching.preserve_ordering and len(model.queue) and not request.follows:
            return False
        return not model.tensor_account.used or entry.size <= model.tensor_account.free

    def _on_answer(self, key: bytes, generation: int, lookup_ns: int, response: InferResponse) -> None:
        if response.error or not response.final:
            return
        started_ns = time.monotonic_ns()
        if generation == self._store.generation:
            self._put(key, CachedResponse.of(response))
        self._model.stats.durations["cache_miss"].add(lookup_ns + time.monotonic_ns() - started_ns)

    def _put(self, key: bytes, entry: CachedResponse) -> None:
        account = self._model.tensor_account
        if entry.size <= MAX_INLINE_BYTES:
            if self._store.put(key, entry):
                entry.copy_data()
        elif entry.size <= account.free and self._store.put(key, entry):
            self._keep(asyncio.create_task(_copy_in_thread(entry, account.force(entry.size))))

    def _keep(self, task: "asyncio.Task[None]") -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


async def _copy_in_thread(entry: CachedResponse, charge: Charge) -> None:
    with charge:
        await asyncio.to_thread(entry.copy_data)


def _digest(description: bytes, inputs: Tensors) -> bytes:
    digest = hashlib.sha256(b"%d:%b" % (len(description), description))
    for name in sorted(inputs):
        digest.update(inputs[name].blob.view())
    return digest.digest()
