"""Fair sharing of the engine: first between clients, then between the requests of one client.

This module only orders sequences and names victims. The scheduler acts on those answers.

A priority orders the requests of one client. Between clients a priority below 0 counts as 0, so a client can give way
to others but cannot put itself ahead of them.
"""

import heapq
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import count
from operator import attrgetter

from forebay.engine.sequence import Sequence

MAX_OVERTAKES = 32
"""After this many others have been admitted ahead of a waiting sequence, no more are."""
MAX_TOGETHER = 32
"""Up to this many choices of a long prompt run together. One that ran later might have to compute the prompt again."""
LONG_PROMPT = 128
"""A prompt counts as long from this many tokens."""
SHORTER_FACTOR = 8
"""Among one client's requests, such choices give way only to a sequence that is this many times shorter."""
_RANK = attrgetter("rank")
_ARRIVAL = attrgetter("arrival")
_ORDER = attrgetter("order")


@dataclass(eq=False)
class _Client:
    admission_turn: int
    """Clients that are otherwise equal are admitted in turn, lowest first."""
    prefill_turn: int = -1
    requests: int = 0
    running: dict[Sequence, None] = field(default_factory=dict)
    running_requests: dict["_Request", None] = field(default_factory=dict)
    queue: list["_Request"] = field(default_factory=list)
    """The requests that have waiting sequences, by their `order`."""


@dataclass(eq=False)
class _Request:
    client: _Client
    admission_turn: int
    running: dict[Sequence, None] = field(default_factory=dict)
    waiting: list[Sequence] = field(default_factory=list)
    """The waiting sequences, sorted by rank."""

    @property
    def order(self) -> tuple[bool, int, int, int]:
        """The request's position in its client's queue. A request that has something running is never overdue."""
        first = self.waiting[0]
        urgency = (True, first.request.priority) if self.running else first.rank[:2]
        return *urgency, len(self.running), self.admission_turn


class FairQueue:
    """Every sequence in the engine, by client and request. `len` and iteration cover only the waiting ones."""

    def __init__(self) -> None:
        self._clients: dict[int, _Client] = {}
        self._requests: dict[int, _Request] = {}
        self._by_age: list[Sequence] = []
        self._turns = count()
        self._overtakes = 0
        self._followers: dict[_Request, int] = {}
        """For each request whose next sequence may follow out of turn, how many more may."""

    def __len__(self) -> int:
        return len(self._by_age)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._by_age)

    def add(self, sequence: Sequence) -> None:
        """Take a new sequence, which waits."""
        if sequence.request.client not in self._clients:
            self._clients[sequence.request.client] = _Client(next(self._turns))
        if sequence.group not in self._requests:
            client = self._clients[sequence.request.client]
            client.requests += 1
            self._requests[sequence.group] = _Request(client, next(self._turns))
        self._move(sequence, waiting=True)

    def remove(self, sequence: Sequence) -> None:
        request = self._requests[sequence.group]
        was_running = sequence in request.running
        self._move(sequence)
        if not request.waiting:
            self._followers.pop(request, None)
        elif was_running and len(request.running) + len(request.waiting) < MAX_TOGETHER:
            self._let_follow(sequence, len(request.waiting))  # Preempted choices resume while the prompt is cached.
        if not (request.running or request.waiting):
            del self._requests[sequence.group]
            request.client.requests -= 1
            if not request.client.requests:
                del self._clients[sequence.request.client]

    def preempt(self, sequence: Sequence) -> None:
        self._followers.pop(self._requests[sequence.group], None)
        self._move(sequence, waiting=True)

    def admit(self, sequence: Sequence) -> None:
        oldest = self._by_age[0]
        request = self._requests[sequence.group]
        followers = self._followers.pop(request, 0 if request.running else MAX_TOGETHER) - 1
        self._move(sequence, running=True)
        self._let_follow(sequence, followers)
        self._overtakes = 0 if sequence is oldest else self._overtakes + 1
        if self._overtakes >= MAX_OVERTAKES and not oldest.overdue:
            self._move(oldest)
            oldest.overdue = True
            self._move(oldest, waiting=True)

    def candidates(self) -> Iterator[Sequence]:
        """The first waiting sequence of each request, in the order of admission. Any change invalidates this."""

        def order(request: _Request) -> tuple[int, int, int]:
            return max(0, request.order[1]), len(request.client.running), request.client.admission_turn

        queues = [client.queue for client in self._clients.values() if client.queue]
        return (request.waiting[0] for request in heapq.merge(*queues, key=order))

    def followers(self) -> list[Sequence]:
        """Waiting choices of prompts that have begun to run. By their own turn, the prompt's KV may be evicted."""
        return [request.waiting[0] for request in self._followers]

    def has_running(self, sequence: Sequence) -> bool:
        """Whether any sequence of the same request is running."""
        return bool(self._requests[sequence.group].running)

    def victim(self, claimant: Sequence, size: Callable[[Sequence], float], need: int, assured: int) -> Sequence | None:
        """A running sequence that should give way to the claimant, whose share would grow by `need`.

        `size` measures the contested resource: places or pages. The victim's client, or else its request, must keep
        at least as much as the claimant's would then hold, so the two never change roles. A client or request that
        already runs `assured` sequences displaces nothing more, which limits how many streams one arrival can pause.
        """

        @cache
        def held(party: _Client | _Request) -> float:
            return sum(map(size, party.running))

        def expendability(sequence: Sequence) -> tuple[int, int, tuple[bool, int, int]]:
            return sequence.request.priority, len(self._requests[sequence.group].running), sequence.rank

        request = self._requests[claimant.group]
        levels: list[tuple[_Client | _Request, Iterable[_Client | _Request]]]
        levels = [(request.client, self._clients.values()), (request, request.client.running_requests)]
        for own, others in levels:
            if len(own.running) >= assured:
                continue
            for other in sorted((other for other in others if len(other.running) > 1), key=held, reverse=True):
                victim = max(other.running, key=expendability)
                if held(other) - size(victim) < held(own) + need or not may_precede(claimant, victim):
                    continue
                if not (isinstance(other, _Request) and _stays_together(other, victim, claimant)):
                    return victim
        return None

    def share_decodes(self, decodes: list[Sequence]) -> tuple[list[Sequence], list[Sequence]]:
        """Split sequences, given longest-waiting first, into those that a step owes a token and those that may wait.

        The step owes each client the same number, and each of a client's requests the same number: as many as the
        smallest of them is running. So every sequence is owed a token unless some hold more places than others.
        """
        clients = {id: client for id, client in self._clients.items() if client.running}
        per_request = {id: min(len(each.running) for each in client.running_requests) for id, client in clients.items()}
        per_client = min((per_request[id] * len(client.running_requests) for id, client in clients.items()), default=0)
        if all(len(client.running) == per_client for client in clients.values()):
            return decodes, []
        request_round = _rounds(decodes, attrgetter("group"))
        decodes = sorted(decodes, key=request_round.__getitem__)
        client_round = _rounds(decodes, attrgetter("request.client"))
        owed = []
        optional = []
        for sequence in sorted(decodes, key=client_round.__getitem__):
            if client_round[sequence] < per_client and request_round[sequence] < per_request[sequence.request.client]:
                owed.append(sequence)
            else:
                optional.append(sequence)
        return owed, optional

    def order_prompts(self, prompts: list[Sequence]) -> list[Sequence]:
        """Clients go first in turn. Within a client, the request with the least left to compute goes first."""

        def order(sequence: Sequence) -> tuple[int, int, bool, int, int, int]:
            request = self._requests[sequence.group]
            on_time, priority, arrival = sequence.rank
            tokens = sequence.backlog * (len(request.running) + len(request.waiting))
            return max(0, priority), request.client.prefill_turn, on_time, priority, tokens, arrival

        return sorted(prompts, key=order)

    def note_prefill(self, sequence: Sequence) -> None:
        """The sequence had the first claim on a step, so its client now goes last."""
        self._requests[sequence.group].client.prefill_turn = next(self._turns)

    def _let_follow(self, sequence: Sequence, followers: int) -> None:
        request = self._requests[sequence.group]
        if followers > 0 and request.waiting and _share_long_prompt(sequence, request.waiting[0]):
            self._followers[request] = followers

    def _move(self, sequence: Sequence, *, waiting: bool = False, running: bool = False) -> None:
        """Take the sequence from wherever it is, and make it wait, or run, or neither."""
        request = self._requests[sequence.group]
        client = request.client
        if request.waiting:  # The request's order is about to change.
            del client.queue[bisect_left(client.queue, request.order, key=_ORDER)]
        if sequence in request.running:
            del request.running[sequence]
            del client.running[sequence]
        elif _discard(self._by_age, sequence, _ARRIVAL):
            _discard(request.waiting, sequence, _RANK)
        if waiting:
            insort(request.waiting, sequence, key=_RANK)
            insort(self._by_age, sequence, key=_ARRIVAL)
        if running:
            request.running[sequence] = None
            client.running[sequence] = None
            client.admission_turn = next(self._turns)
            if request.waiting:
                request.admission_turn = next(self._turns)
        if request.running:
            client.running_requests[request] = None
        else:
            client.running_requests.pop(request, None)
        if request.waiting:
            insort(client.queue, request, key=_ORDER)


def may_precede(sequence: Sequence, other: Sequence) -> bool:
    """Whether priorities allow the sequence to go ahead of the other."""
    if sequence.request.client == other.request.client:
        return sequence.request.priority <= other.request.priority
    return sequence.request.priority <= max(0, other.request.priority)


def _share_long_prompt(sequence: Sequence, other: Sequence) -> bool:
    return len(sequence.input) >= LONG_PROMPT and sequence.input == other.input


def _stays_together(request: _Request, victim: Sequence, claimant: Sequence) -> bool:
    """Whether the victim stays with its request's other choices, although the claimant's request holds less."""
    if len(request.running) > MAX_TOGETHER or claimant.request.priority < victim.request.priority:
        return False
    if SHORTER_FACTOR * (len(claimant.input) + claimant.generated) <= len(victim.input):
        return False
    return any(_share_long_prompt(victim, other) for other in request.running if other is not victim)


def _rounds(sequences: list[Sequence], party: Callable[[Sequence], Hashable]) -> dict[Sequence, int]:
    """Count, for each sequence, how many of the same party come before it."""
    seen: Counter[Hashable] = Counter()
    rounds = {}
    for sequence in sequences:
        key = party(sequence)
        rounds[sequence] = seen[key]
        seen[key] += 1
    return rounds


def _discard(ordered: list[Sequence], sequence: Sequence, key: "attrgetter[int]") -> bool:
    """Returns whether the sequence was there."""
    index = bisect_left(ordered, key(sequence), key=key)
    found = index < len(ordered) and ordered[index] is sequence
    if found:
        del ordered[index]
    return found
