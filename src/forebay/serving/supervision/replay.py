"""The record from which another replica can give a request the same answer, starting where this one has got to.

Only a cluster's requests have a replay log. It fixes their ids and seeds, and records each event as it is read.
"""

import hashlib
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any

import msgspec

from forebay.engine.messages import BeamUpdate, SequenceUpdate
from forebay.serving.output import SequenceOutput, TokenEvent

ID_PREFIX_LENGTH = 8


class ReplayEntry(msgspec.Struct, frozen=True, array_like=True, kw_only=True):
    """One event that a client has been sent."""

    generation: str
    """The first `ID_PREFIX_LENGTH` characters of the generation's id."""
    choice: int
    tokens: list[int]
    scores: bytes
    prompt_scores: bytes
    cached: int
    cut: str | None
    beam: BeamUpdate | None = None

    def apply(self, choice: SequenceOutput) -> None:
        finish: Any = self.cut
        update = SequenceUpdate(
            id=0,
            tokens=self.tokens,
            scores=self.scores,
            prompt_scores=self.prompt_scores,
            finish=finish,
            cached_tokens=self.cached,
            admitted_at=time.monotonic(),
            drafted=0,
            beam=self.beam,
        )
        choice.advance(update, allowance=None)


_ENTRIES = msgspec.msgpack.Decoder(list[ReplayEntry])


class ReplayLog:
    def __init__(self, nonce: str, created: int, past: Iterable[bytes] = ()) -> None:
        """`past` is what `take` returned on the replicas that had the request before."""
        self.created = created
        self._nonce = nonce
        self._times_named: Counter[bytes] = Counter()
        self._new_entries: list[ReplayEntry] = []
        self._past: defaultdict[str, list[ReplayEntry]] = defaultdict(list)
        for encoded in past:
            for entry in _ENTRIES.decode(encoded):
                self._past[entry.generation].append(entry)

    def name(self, facts: Iterable[bytes]) -> str:
        """Return an id for a generation, which does not depend on the order in which a pipeline's branches run."""
        digest = hashlib.sha256(self._nonce.encode())
        for fact in facts:
            digest.update(b"%d:%b" % (len(fact), fact))
        key = digest.digest()
        self._times_named[key] += 1
        return hashlib.sha256(b"%b%d" % (key, self._times_named[key])).hexdigest()[:32]

    def restore(self, id: str, choices: list[SequenceOutput]) -> list[SequenceOutput]:
        """Give a generation's choices the tokens that were read before, and return the choice of each event in turn."""
        entries = self._past.pop(id[:ID_PREFIX_LENGTH], [])
        for entry in entries:
            entry.apply(choices[entry.choice])
        return [choices[entry.choice] for entry in entries]

    def note(self, id: str, event: TokenEvent) -> None:
        """Record that an event of the generation `id` has been read."""
        choice = event.output
        is_ranked = event.finish and choice.beam_score is not None
        entry = ReplayEntry(
            generation=id[:ID_PREFIX_LENGTH],
            choice=choice.index,
            tokens=[] if event.token is None else [event.token],
            scores=choice.scores.record(event.position),
            prompt_scores=b"" if event.position else bytes(choice.prompt_scores.packed),
            cached=choice.cached_tokens and choice.cached_tokens + choice.request.soft_prompt_length,
            cut=choice.cutoff if event.finish else None,
            beam=BeamUpdate(choice.progress, choice.beam_score, choice.beam_logprob) if is_ranked else None,
        )
        self._new_entries.append(entry)

    def take(self) -> bytes:
        """Return the entries that have been recorded since the last call, encoded."""
        entries = self._new_entries
        self._new_entries = []
        return msgspec.msgpack.encode(entries) if entries else b""


REPLAY_LOG: ContextVar[ReplayLog | None] = ContextVar("replay_log", default=None)
