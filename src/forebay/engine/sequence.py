"""A request inside the engine: its known tokens, and how many of them have been computed."""

import hashlib
import math

from forebay.backends.protocol import Chunk, Draw, Outcome
from forebay.engine.messages import Finish, Ids, Submit, Update
from forebay.engine.rows import Rows


class Sequence:
    def __init__(self, request: Submit, arrival: int, rows: Rows | None) -> None:
        self.request, self.arrival, self._rows = request, arrival, rows
        self.tokens = Ids(request.prompt)
        self.computed = 0
        self.pages: list[int] = []
        self.cached = 0
        """Prompt tokens that it never had to compute."""
        self.overdue = False
        self.preemptions = 0
        self.admitted_at = 0.0
        self._unscored = range(request.scored_from, 0 if request.prompt_logprobs is None else len(request.prompt) - 1)
        self._given, digest = (request.embeddings.length, request.embeddings.digest) if request.embeddings else (0, b"")
        self._root = hashlib.sha256(b"salt:" + digest.hex().encode() + b":" + request.cache_salt.encode()).digest()
        self._keys: list[bytes] = []

    @property
    def rank(self) -> tuple[bool, int, int]:
        """Lower is admitted sooner and preempted later."""
        return not self.overdue, 0 if self.overdue else self.request.priority, self.arrival

    @property
    def gap(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def remaining(self) -> int:
        return self.request.max_tokens - self.generated

    @property
    def scoring(self) -> bool:
        return bool(self._unscored)

    @property
    def skippable(self) -> int:
        """How many tokens may come from the cache: those before the first whose logits it needs."""
        return self._unscored.start if self._unscored else len(self.tokens) - 1

    def key(self, index: int, page_tokens: int) -> bytes:
        """The key of one of its pages, all of whose tokens must be known."""
        while (known := len(self._keys)) <= index:
            tokens = self.tokens[known * page_tokens : (known + 1) * page_tokens]
            self._keys.append(hashlib.sha256((self._keys[-1] if known else self._root) + tokens.tobytes()).digest())
        return self._keys[index]

    def chunk(self, count: int) -> Chunk:
        request, start, end = self.request, self.computed, self.computed + count
        draw = self._draw() if end == len(self.tokens) and request.max_tokens else None
        scored = range(self._unscored.start, min(end, self._unscored.stop))
        rows = self._rows.read(start, min(end, self._given)) if self._rows and start < self._given else b""
        return Chunk(self.tokens, start, end, self.pages, draw, scored, request.prompt_logprobs or 0, rows)

    def record(self, chunk: Chunk, outcome: Outcome) -> Update | None:
        """Take in a chunk's outcome. Returns None if there is nothing to tell the client."""
        self.computed = chunk.end
        self._unscored = self._unscored[len(chunk.scored) :]
        tokens = [] if outcome.token is None else [outcome.token]
        complete = self.gap == 0
        self.tokens.extend(tokens)
        finish: Finish | None = None
        if not outcome.finite:
            finish = "error"
        elif outcome.token in self.request.stop_ids:
            finish = "stop"
        elif complete and not self.remaining:
            finish = "length"
        if not (tokens or outcome.scores or finish):
            return None
        scores = outcome.score, bytes(outcome.scores)
        return Update(self.request.id, tokens, *scores, finish, self.cached, self.admitted_at)

    def _draw(self) -> Draw:
        request, favour = self.request, 0.0
        if request.length_penalty and (past := self.generated - request.length_penalty[0]) > 0:
            favour = math.expm1(min(past * math.log(request.length_penalty[1]), 100))
        return Draw(
            request.sampler,
            len(request.prompt),
            banned=request.stop_ids if self.generated < request.min_tokens else (),
            top=request.logprobs,
            final=request.final_scores,
            favoured=request.stop_ids if favour else (),
            favour=favour,
            unseen=self._given,
        )
