"""A request inside the engine: its known tokens, and how many of them have been computed."""

import hashlib
from array import array

from forebay.backends.protocol import Chunk, Draw, Outcome
from forebay.engine.messages import Finish, Submit, Update


class Sequence:
    def __init__(self, request: Submit, arrival: int) -> None:
        self.request, self.arrival = request, arrival
        self.tokens = list(request.prompt)
        self.computed = 0
        self.pages: list[int] = []
        self.cached = 0
        """Prompt tokens that it never had to compute."""
        self.overdue = False
        self.preemptions = 0
        self.admitted_at = 0.0
        self._unscored = range(0 if request.prompt_logprobs is None else len(request.prompt) - 1)
        self._root = hashlib.sha256(b"salt:" + request.cache_salt.encode()).digest()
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
    def scoring(self) -> bool:
        return bool(self._unscored)

    @property
    def skippable(self) -> int:
        """How many tokens may come from the cache: those before the first whose logits it needs."""
        return self._unscored.start if self._unscored else len(self.tokens) - 1

    def key(self, index: int, page_tokens: int) -> bytes:
        """The key of one of its pages, all of whose tokens must be known."""
        while (known := len(self._keys)) <= index:
            tokens = array("q", self.tokens[known * page_tokens : (known + 1) * page_tokens])
            self._keys.append(hashlib.sha256((self._keys[-1] if known else self._root) + tokens.tobytes()).digest())
        return self._keys[index]

    def chunk(self, count: int) -> Chunk:
        request, end, draw = self.request, self.computed + count, None
        if end == len(self.tokens) and request.max_tokens:
            banned = request.stop_ids if self.generated < request.min_tokens else ()
            draw = Draw(request.sampler, len(request.prompt), banned, request.logprobs)
        scored = range(self._unscored.start, min(end, self._unscored.stop))
        return Chunk(self.tokens, self.computed, end, self.pages, draw, scored, request.prompt_logprobs or 0)

    def record(self, chunk: Chunk, outcome: Outcome) -> Update | None:
        """Take in a chunk's outcome. Returns None if there is nothing to tell the client."""
        self.computed = chunk.end
        self._unscored = self._unscored[len(chunk.scored) :]
        tokens = [] if outcome.token is None else [outcome.token]
        complete = self.gap == 0
        self.tokens += tokens
        finish: Finish | None = None
        if not outcome.finite:
            finish = "error"
        elif outcome.token in self.request.stop_ids:
            finish = "stop"
        elif complete and self.generated == self.request.max_tokens:
            finish = "length"
        if not (tokens or outcome.scores or finish):
            return None
        scores = [outcome.score] if outcome.score else []
        return Update(self.request.id, tokens, scores, outcome.scores, finish, self.cached, self.admitted_at)
