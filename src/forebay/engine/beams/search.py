"""Chooses beams from their next tokens' log probabilities. It knows nothing of pages or steps.

One group is transformers' beam search. Several groups are OpenVINO GenAI's diverse beam search: each is such a search
of its own, in which a token is penalized once for each beam of an earlier group that has just taken it.

Ties go to the earlier beam and then to the likelier token, so the same scores always give the same beams.
"""

from collections import Counter
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from forebay.backends.scores import MAX_ALTERNATIVES, alternatives, as_alternative
from forebay.engine.beams.stops import BeamStops
from forebay.engine.messages import Beams, Finish, Generate, Ids


@dataclass(frozen=True, slots=True)
class Hypothesis:
    """An output so far, or a finished one."""

    tokens: Ids
    scores: bytes = b""
    """The tokens' packed scores, if the request wants logprobs."""
    logprob: float = 0
    """The sum of the tokens' log probabilities, after all penalties."""
    tail: bytes = b""
    """The end of the text, as far back as a stop string could begin."""
    finish: Finish | None = None


class _Candidate(NamedTuple):
    logprob: float
    parent: int
    """The index of the live beam that the token would follow."""
    place: int
    """The token's place among that beam's alternatives."""
    token: int


@dataclass
class _Group:
    live: list[int] = field(default_factory=lambda: [0])
    """The indices of the group's live beams. All groups start from one empty beam. A group that is done has none."""
    finished: list[Hypothesis] = field(default_factory=list)


class BeamSearch:
    def __init__(self, task: Generate, settings: Beams, stops: BeamStops) -> None:
        self.live = [Hypothesis(Ids())]
        """The beams that go on. The search is over when there are none."""
        self.length = 0
        """The number of tokens in each live beam."""
        self._task = task
        self._settings = settings
        self._stops = stops
        self._groups = [_Group() for _ in range(settings.groups)]
        self._group_width = settings.width // settings.groups
        self._candidates_kept = max(2, 1 + len(task.stop_ids)) * self._group_width
        self._settled = 0

    @property
    def alternatives_needed(self) -> int:
        """How many of a beam's likeliest tokens could matter, if stops and earlier groups rule out the first ones."""
        needed = self._settings.width + len(self._task.stop_ids)
        if self._task.stop_words or self._settings.stop_strings:
            needed = self._candidates_kept + self._settings.width - self._group_width
        return min(max(needed, self._task.logprobs or 0), MAX_ALTERNATIVES)

    def step(self, records: list[bytes]) -> list[int]:
        """Take each live beam's packed alternatives, and move on by a token. Returns each new live beam's parent."""
        self.length += 1
        options = list(map(alternatives, records))
        taken: Counter[int] = Counter()
        live: list[Hypothesis] = []
        parents: list[int] = []
        for group in self._groups:
            going_on = self._choose(group, self._candidates(group, options, taken), records)
            if self._is_done(group, going_on):
                going_on = []
            taken.update(candidate.token for candidate in going_on)
            if self.length == self._task.max_tokens:
                going_on = []
            group.live = list(range(len(live), len(live) + len(going_on)))
            live += [self._extend(candidate, records, None) for candidate in going_on]
            parents += [candidate.parent for candidate in going_on]
        self.live = live
        return parents

    def score(self, hypothesis: Hypothesis) -> float:
        return self._normalized(hypothesis.logprob, len(hypothesis.tokens))

    def best(self) -> list[Hypothesis]:
        """The finished beams that would be returned now, best first."""
        finished = [hypothesis for group in self._groups for hypothesis in group.finished]
        return sorted(finished, key=self.score, reverse=True)[: self._settings.returned]

    def settled(self) -> int:
        """How many first tokens are the same in every beam that could yet be returned. The search must not be over."""
        first, *others = [hypothesis.tokens for hypothesis in (*self.live, *self.best())]
        shortest = min(map(len, (first, *others)))
        while self._settled < shortest and all(other[self._settled] == first[self._settled] for other in others):
            self._settled += 1
        return self._settled

    def _candidates(
        self, group: _Group, options: list[list[tuple[int, float]]], taken: Counter[int]
    ) -> list[_Candidate]:
        penalty = self._settings.diversity_penalty
        candidates = [
            _Candidate(self.live[parent].logprob + logprob - penalty * taken.get(token, 0), parent, place, token)
            for parent in group.live
            for place, (token, logprob) in enumerate(options[parent])
        ]
        return sorted(candidates, key=attrgetter("logprob"), reverse=True)[: self._candidates_kept]

    def _choose(self, group: _Group, candidates: list[_Candidate], records: list[bytes]) -> list[_Candidate]:
        """Keep the candidates that finish and rank within the group's width. Returns the best that do not stop."""
        at_limit = self.length == self._task.max_tokens
        going_on: list[_Candidate] = []
        for rank, candidate in enumerate(candidates):
            parent = self.live[candidate.parent]
            stop = self._stops.reason(parent.tokens, parent.tail, candidate.token)
            if (stop or at_limit) and rank < self._group_width:
                group.finished.append(self._extend(candidate, records, stop or "length"))
            if not stop:
                going_on.append(candidate)
                if len(going_on) == self._group_width:
                    break
        group.finished = sorted(group.finished, key=self.score, reverse=True)[: self._group_width]
        return going_on

    def _is_done(self, group: _Group, going_on: list[_Candidate]) -> bool:
        """Whether the group has all its results, and its stop criterion expects no live beam to beat the worst."""
        settings = self._settings
        if len(group.finished) < self._group_width or not going_on or self.length == self._task.max_tokens:
            return False
        if settings.early_stopping is True:
            return True
        hopes_for_length = settings.early_stopping == "never" and settings.length_penalty > 0
        length = self._task.max_tokens if hopes_for_length else self.length
        return self._normalized(going_on[0].logprob, length) <= self.score(group.finished[-1])

    def _normalized(self, logprob: float, length: int) -> float:
        return logprob / float(length**self._settings.length_penalty)

    def _extend(self, candidate: _Candidate, records: list[bytes], finish: Finish | None) -> Hypothesis:
        parent = self.live[candidate.parent]
        tokens = Ids(parent.tokens)
        tokens.append(candidate.token)
        scores = parent.scores
        if self._task.logprobs is not None:
            scores += as_alternative(records[candidate.parent], candidate.place, self._task.logprobs)
        return Hypothesis(tokens, scores, candidate.logprob, self._stops.tail(parent.tail, candidate.token), finish)
