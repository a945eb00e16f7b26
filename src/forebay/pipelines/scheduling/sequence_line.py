"""The order of the requests that share a sequence id, and what becomes of them when one of them is lost."""

from abc import ABC, abstractmethod
from collections import OrderedDict
from dataclasses import dataclass, replace
from typing import NamedTuple

from forebay.memory.accounts import Account
from forebay.pipelines.request import InferRequest, Origin
from forebay.pipelines.scheduling.queue import QueuePolicy, RequestQueue
from forebay.pipelines.tensors import ErrorInfo, Parameters
from forebay.runtime.errors import Code, ForebayError, InvalidRequest, quoted

SequenceId = int | str
MAX_ID_LENGTH = 1024


class SequenceFlags(NamedTuple):
    """A request's place in a sequence. An id of 0 or "" means that it belongs to none."""

    id: SequenceId
    start: bool
    end: bool

    @staticmethod
    def of(parameters: Parameters) -> "SequenceFlags":
        id = parameters.get("sequence_id", 0)
        start = parameters.get("sequence_start", False)
        end = parameters.get("sequence_end", False)
        if not ((type(id) is int and 0 <= id < 2**64) or (type(id) is str and len(id) <= MAX_ID_LENGTH)):
            raise InvalidRequest(
                f"The parameter sequence_id must be a whole number, or a string of up to {MAX_ID_LENGTH:,} characters."
            )
        if not (isinstance(start, bool) and isinstance(end, bool)):
            raise InvalidRequest("The parameters sequence_start and sequence_end must be true or false.")
        return SequenceFlags(id, start, end)

    def as_parameters(self) -> Parameters:
        return {"sequence_id": self.id, "sequence_start": self.start, "sequence_end": self.end}


@dataclass(eq=False, slots=True)
class RequestSequence:
    """The requests from one START up to the next. Once it is broken, those numbered after `broken_at` get `error`."""

    error: ErrorInfo | None = None
    broken_at: int = 0


class Place(NamedTuple):
    sequence: RequestSequence
    number: int


class SequenceLine(ABC):
    """The waiting requests that have one sequence id. The model's queue holds each back until `advance` releases it.

    A request that is cancelled or times out leaves a gap in its sequence. Those after it fail, up to the next START,
    because they would run on a state that lacks it.
    """

    def __init__(self, id: SequenceId, queue: RequestQueue) -> None:
        self.id = id
        self.latest = RequestSequence()
        """The sequence that a further request would belong to."""
        self.owner: bytes | None = None
        """The digest of the token of the client that uses this id. It is None if only models have used it."""
        self._queue = queue
        self._places: OrderedDict[InferRequest, Place] = OrderedDict()
        self._count = 0

    @abstractmethod
    def advance(self) -> None:
        """Release the first request if it may start. This is called after every change."""

    def check_owner(self, request: InferRequest) -> None:
        if request.origin is Origin.CLIENT and self.owner not in (None, request.client.key):
            raise ForebayError(
                f"The sequence {shown(self.id)} was started with another Authorization header. Use another id.",
                code=Code.PERMISSION_DENIED,
            )

    def claim(self, request: InferRequest) -> None:
        if request.origin is Origin.CLIENT:
            self.owner = request.client.key

    def add(self, request: InferRequest, start: bool) -> None:
        """Put a request that the queue has just accepted at the back of the line."""
        if start:
            self.latest = RequestSequence()
        self.claim(request)
        self._count += 1
        self._places[request] = Place(self.latest, self._count)
        self._queue.hold(request)
        request.on_finish.append(self._on_finish)
        self.advance()

    def break_at(self, place: Place, code: Code, cause: str) -> None:
        """Have the requests of a sequence that come after a place fail. `cause` completes "because"."""
        sequence = place.sequence
        if not sequence.error or place.number < sequence.broken_at:
            sequence.broken_at = place.number
            sequence.error = ErrorInfo(
                code, f"The sequence {shown(self.id)} has ended because {cause}. Start it again with sequence_start."
            )

    def break_at_failure(self, place: Place, error: ErrorInfo) -> None:
        self.break_at(place, error.code, f"an earlier request did not run ({error.message.rstrip('.')})")

    def break_at_end(self, owner: bytes, error: ErrorInfo) -> None:
        """Have the latest sequence fail after the requests that are in the line, unless it is another client's."""
        if self.owner in (None, owner):
            self.break_at_failure(Place(self.latest, self._count), error)
            self.advance()

    def _first(self) -> InferRequest | None:
        """Return the first request, after failing any that come after a gap."""
        while self._places:
            request, (sequence, number) = next(iter(self._places.items()))
            if not sequence.error or number <= sequence.broken_at or request.started_ns:
                return request
            del self._places[request]
            self._queue.fail(request, sequence.error)
        return None

    def _on_finish(self, request: InferRequest) -> None:
        self._queue.release(request)
        place = self._places.pop(request, None)
        if place:
            error = request.error
            flags = SequenceFlags.of(request.parameters)
            # If an ensemble's step fails, the sequence goes on as after any refusal, unless its START or END is lost.
            if error and (error.code is Code.CANCELLED or not request.started_ns or flags.start or flags.end):
                self.break_at_failure(place, error)
            self.advance()


def enqueue(request: InferRequest, queue: RequestQueue, policy: QueuePolicy, inputs: Account) -> None:
    """Queue a request of a sequence. The limits fall on STARTs, so that a backlog cannot shut out open sequences."""
    if not SequenceFlags.of(request.parameters).start:
        policy = replace(policy, max_size=0)
    elif request.origin is Origin.CLIENT and len(queue) and inputs.used > inputs.free:
        raise inputs.refusal(0)
    queue.add(request, policy)


def shown(id: SequenceId) -> str:
    return quoted(id) if isinstance(id, str) else str(id)
