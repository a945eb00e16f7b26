"""The messages between the server and a model's worker: msgpack frames, with large tensors as file descriptors.

A frame's header has the length of its body and the number of descriptors that go with it.
"""

import socket
import struct
from collections import deque
from collections.abc import Iterator
from typing import Any, Literal

import msgspec

from forebay.pipelines.tensors import Blob, ErrorInfo, Parameters, Tensors, data_size

MIN_SHARED_BYTES = 64 << 10
"""From this size on, shared memory is quicker than the socket."""
MAX_QUICK_NS = 10_000_000
"""After an execution that took longer, the requests that were sent ahead may have been cancelled or overtaken."""
MAX_FDS = 250
"""Linux passes up to 253 descriptors in one call."""
RESCHEDULE = "triton_reschedule"
"""A final response with this parameter ends only one execution of its request, which is to be run again."""
_HEADER = struct.Struct("II")
_ANCILLARY_BYTES = socket.CMSG_SPACE(4 * MAX_FDS)


class WorkerMessage(msgspec.Struct, array_like=True, tag=True, gc=False):
    pass


class Open(WorkerMessage):
    """Read the model's file. The worker answers with `Opened` or `LoadFailed`. Configs travel as JSON."""

    runtime: str
    file: str
    config: str
    complete_config: bool
    default_max_batch_size: int
    threads: int
    device: str | None
    """This is cpu or cuda:N, or None if the model chooses for itself."""


class Opened(WorkerMessage):
    config: str
    checks_health: bool


class Initialize(WorkerMessage):
    """The worker answers with `HealthReport` or `LoadFailed`."""

    arguments: dict[str, str]


class LoadFailed(WorkerMessage):
    message: str


class HealthCheck(WorkerMessage):
    """The worker answers with `HealthReport`."""


class HealthReport(WorkerMessage):
    ready: bool


class Work(WorkerMessage):
    """One request. A decoupled model may be `window` responses ahead of their reader, or one large response."""

    key: int
    id: str
    inputs: Tensors
    requested_outputs: list[str]
    parameters: Parameters
    window: int = 0
    trace_context: str = ""
    """The W3C headers of the request's span, as JSON, if it is traced."""


class Execute(WorkerMessage):
    """The worker answers with `Executed`, and may send any number of `WorkResponse` before and after that."""

    batch: list[Work]


class ExecuteAhead(WorkerMessage):
    """Requests to execute one by one after the current execution, so that the worker need not wait between them.

    The worker skips every such request from an `Executed` that has `drops_ahead` until the next `Execute`.
    """

    works: list[Work]


class WorkResponse(WorkerMessage):
    """A response to a request, or in the other direction to a call."""

    key: int
    outputs: Tensors
    parameters: Parameters
    error: ErrorInfo | None = None
    final: bool = True


class Executed(WorkerMessage):
    responses: list[WorkResponse]
    phase_ns: tuple[int, int, int]
    """The time taken by the inputs, by the model and by the outputs."""
    drops_ahead: bool = False


class Credit(WorkerMessage):
    """The reader has taken responses, so their producer may send so much more."""

    key: int
    amount: int


class CancelWork(WorkerMessage):
    """Cancel a request, or in the other direction a call."""

    key: int


class ModelCall(WorkerMessage):
    """A Python model's request to another model. It is `blocking` if the execution cannot finish without it."""

    model: str
    version: int
    work: Work
    decoupled: bool
    blocking: bool
    parent_key: int | None = None
    """The request that the call is made for, if the model has said so by passing that request's trace."""

    @property
    def key(self) -> int:
        return self.work.key


class Query(WorkerMessage):
    """A Python model's question to the server. The answer is a `WorkResponse`, with the parameter `value` or an error.

    Queries and calls take their keys from one count.
    """

    key: int


class LoadModel(Query):
    model: str
    config: str | None
    files: dict[str, bytes]


class UnloadModel(Query):
    model: str
    with_members: bool


class IsModelReady(Query):
    model: str
    version: int | None


class OpenMetric(Query):
    """Open a family of metrics, or with `labels` one of its series. The key is then the worker's handle for it."""

    name: str
    description: str
    kind: Literal["counter", "gauge", "histogram"]
    labels: dict[str, str] | None = None
    buckets: tuple[float, ...] = ()


class ReadMetric(Query):
    handle: int


class UpdateMetric(WorkerMessage):
    """Add to a metric or observe a value, or else set a gauge. This has no answer, so that a model need not wait."""

    handle: int
    value: float
    sets: bool = False


class CloseMetric(WorkerMessage):
    handle: int


class Finalize(WorkerMessage):
    pass


ToWorker = Open | Initialize | HealthCheck | Execute | ExecuteAhead | Credit | CancelWork | WorkResponse | Finalize
ControlQuery = LoadModel | UnloadModel | IsModelReady
MetricMessage = OpenMetric | ReadMetric | UpdateMetric | CloseMetric
ToServer = (
    Opened | LoadFailed | HealthReport | Executed | WorkResponse | ModelCall | CancelWork | ControlQuery | MetricMessage
)


def error_response(key: int, error: ErrorInfo) -> WorkResponse:
    return WorkResponse(key, {}, {}, error)


def credit_cost(response: WorkResponse, window: int) -> int:
    """Return how much of its request's window a response takes. A large response takes all of it."""
    return window if data_size(response.outputs) >= MIN_SHARED_BYTES else 1


def is_quick(responses: list[WorkResponse], total_ns: int) -> bool:
    """Whether an execution took so little time and memory that another may follow it without the server's word."""
    size = 0
    for response in responses:
        size += data_size(response.outputs)
    return size < MIN_SHARED_BYTES and total_ns < MAX_QUICK_NS


def pack(message: WorkerMessage) -> list[tuple[memoryview, list[Blob]]]:
    """Return the pieces to send, each with the shared memory that goes with its first byte."""
    shared: list[Blob] = []

    def encode(blob: Blob) -> object:
        if blob.size < MIN_SHARED_BYTES:
            return blob.view()
        shared.append(blob.shared())
        return None

    body = msgspec.msgpack.encode(message, enc_hook=encode)
    data = memoryview(_HEADER.pack(len(body), len(shared)) + body)
    pieces = []
    while len(shared) > MAX_FDS:  # Descriptors need at least one byte to travel with.
        pieces.append((data[:1], shared[:MAX_FDS]))
        data = data[1:]
        del shared[:MAX_FDS]
    return [*pieces, (data, shared)]


def send_some(sock: socket.socket, data: memoryview, blobs: list[Blob]) -> memoryview:
    """Send as much of a piece as the socket takes, with all of its descriptors, and return the rest."""
    if not blobs:
        return data[sock.send(data) :]
    return data[socket.send_fds(sock, [data], [blob.fd for blob in blobs if blob.fd is not None]) :]


class Unpacker:
    """Collects bytes and descriptors from a socket. Iterating yields the messages that are complete."""

    def __init__(self, message_type: Any) -> None:
        self._decoder = msgspec.msgpack.Decoder(message_type, dec_hook=self._decode_blob)
        self._scratch = memoryview(bytearray(MIN_SHARED_BYTES))
        self._buffer = bytearray()
        self._shared: deque[Blob] = deque()

    def receive(self, sock: socket.socket) -> bool:
        """Read from the socket once. Return False if the other side has closed it."""
        try:
            size, ancillary, _, _ = sock.recvmsg_into([self._scratch], _ANCILLARY_BYTES, socket.MSG_CMSG_CLOEXEC)
        except ConnectionError:
            return False
        self._buffer += self._scratch[:size]
        for _, _, fds in ancillary:
            self._shared += (Blob(fd=fd) for fd in memoryview(fds).cast("i"))
        return size > 0

    def __iter__(self) -> Iterator[Any]:
        while len(self._buffer) >= _HEADER.size:
            body_size, fd_count = _HEADER.unpack_from(self._buffer)
            frame_size = _HEADER.size + body_size
            if len(self._buffer) < frame_size:
                return
            if len(self._shared) < fd_count:
                raise OSError("There was no file descriptor left for a tensor. Raise the limit on open files.")
            body = self._buffer[_HEADER.size : frame_size]
            del self._buffer[:frame_size]
            yield self._decoder.decode(body)

    def drop_shared_memory(self) -> None:
        self._shared.clear()

    def _decode_blob(self, _: type, data: bytes | None) -> Blob:
        """The copy is writable, which spares a model's `as_numpy` a slower one."""
        return self._shared.popleft() if data is None else Blob(bytearray(data))
