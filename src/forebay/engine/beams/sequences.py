"""A beam search as the scheduler sees it: one sequence that takes one place, and a sequence for each live beam.

Only the beams hold pages and are computed. They need not share a step: a beam that has its next token's alternatives
has no gap, and waits. Once all have theirs, the search moves on. A beam with no child releases its pages, the first
child of a beam takes its place, and any other child is a fork that shares its pages.

A preemption releases the pages of all beams and keeps the search, so each beam resumes as any sequence does.
"""

from copy import copy
from dataclasses import replace
from typing import Self

from llguidance import LLTokenizer

from forebay.backends.protocol import Chunk, ChunkOutput, SampleRow
from forebay.backends.scores import certain, record_size
from forebay.engine.beams.search import BeamSearch, Hypothesis
from forebay.engine.beams.stops import BeamStops
from forebay.engine.cache.manager import CacheManager
from forebay.engine.messages import BeamChoice, BeamUpdate, Finish, Ids, SequenceUpdate, Submit
from forebay.engine.prompt_images import PromptImages
from forebay.engine.resources import PromptEmbedsBuffer
from forebay.engine.sequence import Sequence

NO_BEAM_SCORE = -1e9
"""transformers gives this score to a result that the search did not find."""


class Beam(Sequence):
    def __init__(
        self, request: Submit, arrival: int, embeds: PromptEmbedsBuffer | None, images: PromptImages, alternatives: int
    ) -> None:
        super().__init__(request, arrival, embeds, None, images)
        self.next_tokens = b""
        """While the beam has no gap, this is a packed score with the alternatives for its next token."""
        self.prompt_scores = bytearray()
        self.failed = False
        self._alternatives = alternatives

    @property
    def can_overlap(self) -> bool:
        return False

    def record(self, chunk: Chunk, output: ChunkOutput) -> None:
        """A beam reports nothing itself."""
        self._unscored = self._unscored[len(chunk.scored) :]
        self.computed = chunk.end
        self.prompt_scores += output.scores
        self.failed |= not output.finite or None in output.sampled
        if output.sampled and output.sampled[0]:
            forced = self.task.forced_at(self.generated)
            self.next_tokens = output.sampled[0][1] if forced is None else certain(forced, self._alternatives)

    def fork(self) -> Self:
        """Return a beam with the same tokens, and no pages."""
        child = copy(self)
        child.tokens = Ids(self.tokens)
        child.tables = []
        child.encoding = None
        child.computed = 0
        child._keys = list(self._keys)
        return child

    def _sample_row(self) -> SampleRow:
        return replace(super()._sample_row(), top=self._alternatives, final=True, beam=True, allowed=b"")


class SearchSequence(Sequence):
    def __init__(
        self,
        request: Submit,
        arrival: int,
        embeds: PromptEmbedsBuffer | None,
        images: PromptImages,
        vocabulary: LLTokenizer | None,
    ) -> None:
        super().__init__(request, arrival, embeds, None, images)
        settings = self.task.beams
        assert settings
        self._search = BeamSearch(self.task, settings, BeamStops(self.task, settings.stop_strings, vocabulary))
        self._beams = [Beam(request, arrival, embeds, images, self._search.alternatives_needed)]
        self._choices = settings.choices
        self._reported = 0
        """How many settled tokens have been reported. An earlier engine may have given some choices more."""

    @property
    def beams(self) -> list[Sequence]:
        return list(self._beams)

    def advance(self, cache: CacheManager) -> list[SequenceUpdate]:
        """Move on by a token if every beam has been computed. Returns an update for each choice if so."""
        if any(beam.failed for beam in self._beams):
            return [self._update(choice, Hypothesis(Ids()), 0, "error") for choice in self._choices]
        if any(beam.gap for beam in self._beams):
            return []
        search = self._search
        if not search.length:
            self.cached = self._beams[0].cached
        parents = search.step([beam.next_tokens for beam in self._beams])
        if not parents:
            return self._results()
        self._branch(parents, cache)
        settled = search.settled()
        updates = [self._update(choice, search.live[0], settled, None) for choice in self._choices]
        self._reported = settled
        return updates

    def _branch(self, parents: list[int], cache: CacheManager) -> None:
        """Replace the beams by their children. A fork that finds no room gets its pages as if it had been preempted."""
        for index, beam in enumerate(self._beams):
            if index not in parents:
                cache.prune(beam)
        children: list[Beam] = []
        for index in parents:
            parent = self._beams[index]
            child = parent.fork() if parent in children else parent
            if child is not parent and cache.available >= cache.fork_pages:
                cache.fork(parent, child)
            children.append(child)
        for child, hypothesis in zip(children, self._search.live, strict=True):
            child.tokens.append(hypothesis.tokens[-1])
        self._beams = children

    def _results(self) -> list[SequenceUpdate]:
        """There are fewer results than choices only if the model allows hardly any token."""
        best = self._search.best()
        updates = []
        for choice in self._choices:
            if choice.rank < len(best):
                result = best[choice.rank]
                update = self._update(choice, result, len(result.tokens), result.finish)
                update.beam = BeamUpdate(self._search.length, self._search.score(result), result.logprob)
            else:
                update = self._update(choice, Hypothesis(Ids()), 0, "length")
                update.beam = BeamUpdate(self._search.length, NO_BEAM_SCORE, NO_BEAM_SCORE)
            updates.append(update)
        return updates

    def _update(self, choice: BeamChoice, source: Hypothesis, end: int, finish: Finish | None) -> SequenceUpdate:
        """The update that takes a choice up to the first `end` tokens of a beam."""
        start = max(choice.known_tokens, self._reported)
        size = record_size(self.task.logprobs)
        is_first = not start and (end or finish)
        return SequenceUpdate(
            id=choice.id,
            tokens=source.tokens[start:end].tolist(),
            scores=source.scores[start * size : end * size],
            prompt_scores=bytes(self._beams[0].prompt_scores) if is_first else b"",
            finish=finish,
            cached_tokens=self.cached,
            admitted_at=self.admitted_at,
            drafted=0,
            beam=BeamUpdate(self._search.length),
        )
