"""Decides which sequences run and which wait. `step_plan.py` then divides each step among those that run.

A running sequence holds pages, which the cache manager keeps track of, and a waiting one holds none. Steps run in
order, so a page may go to a later step while an earlier one still uses it.

A beam search is one sequence here, which is admitted and preempted as a whole. Its pages and chunks are its beams'.
"""

from collections.abc import Callable
from itertools import count, islice, zip_longest

from llguidance import LLTokenizer

from forebay.backends.protocol import ChunkOutput
from forebay.engine.beams.sequences import SearchSequence
from forebay.engine.cache.manager import CacheManager
from forebay.engine.cache.policies import AdmissionPolicy
from forebay.engine.fairness import MAX_OVERTAKES, FairQueue, may_precede
from forebay.engine.grammar import GrammarMatcher
from forebay.engine.images.gate import TowerGate
from forebay.engine.images.tower import TowerScheduler
from forebay.engine.mask_budget import MaskBudget
from forebay.engine.messages import Generate, SequenceUpdate, Submit
from forebay.engine.prompt_images import PromptImages
from forebay.engine.resources import PromptEmbedsBuffer
from forebay.engine.sequence import Sequence
from forebay.engine.step_plan import Row, StepPlan, StepPlanner
from forebay.engine.step_time import StepTimeModel

MAX_PREEMPTIONS = 3
"""After this many, a sequence outranks all priorities. A long prompt could otherwise never reach its first token."""
MAX_CANDIDATES = 8
"""How many waiting requests are tried before a step admits no more."""
ASSURED_FRACTION = 8
"""A client or a request may displace others until it has one in this many of the places."""


class Scheduler:
    def __init__(
        self,
        cache: CacheManager,
        step_time: StepTimeModel,
        policy: AdmissionPolicy,
        *,
        max_running: int,
        lockstep: bool,
        clock: Callable[[], float],
        vocabulary: LLTokenizer | None = None,
        tower: TowerScheduler | None = None,
    ) -> None:
        """A `lockstep` scheduler admits no sequence until all that were admitted together have finished."""
        self.cache = cache
        self.masks = MaskBudget()
        self.waiting = FairQueue()
        self.running: dict[int, Sequence] = {}
        self.preemptions = 0
        self.gate = TowerGate(cache, max_running, self._needs_tower)
        self._tower = tower
        self._planner = StepPlanner(cache, tower, step_time, self.waiting, self.masks, decodes_may_wait=policy.preempts)
        self._policy = policy
        self._max_running = max_running
        self._step_tokens = cache.layout.step_tokens
        self._lockstep = lockstep
        self._clock = clock
        self._vocabulary = vocabulary
        self._sequences: dict[int, Sequence] = {}
        self._with_own_draft: dict[int, Sequence] = {}
        self._arrivals = count()
        self._planning_ahead = False
        """Whether a step is running, so that none of its sequences can be preempted."""
        self._preemption_due = False
        """Whether a plan that was made ahead has left a preemption to the next one."""

    @property
    def idle(self) -> bool:
        return not self._sequences

    @property
    def pause_seconds(self) -> float:
        """How long to wait before the next step, which only slow grammars make necessary."""
        return self.masks.pause_seconds(self._sequences.values())

    def add(self, request: Submit, embeds: PromptEmbedsBuffer | None, matcher: GrammarMatcher | None) -> None:
        arrival = next(self._arrivals)
        images = self._tower.images_of(request) if self._tower else PromptImages(request, bidirectional=False)
        sequence: Sequence
        if isinstance(request.task, Generate) and request.task.beams:
            sequence = SearchSequence(request, arrival, embeds, images, self._vocabulary)
        else:
            sequence = Sequence(request, arrival, embeds, matcher, images, self._vocabulary)
        self._sequences[request.id] = sequence
        if not self.gate.detain(sequence):
            self.waiting.add(sequence)
        if sequence.task.draft:
            self._with_own_draft[request.id] = sequence

    def enqueue(self, sequence: Sequence) -> None:
        """Queue a sequence that was removed before it had finished."""
        self._sequences[sequence.request.id] = sequence
        self.waiting.add(sequence)

    def remove(self, request_id: int) -> None:
        """Remove a finished or cancelled sequence. A cancellation may cross a finish, so the id may be unknown."""
        self._with_own_draft.pop(request_id, None)
        sequence = self._sequences.pop(request_id, None)
        if sequence and not self.gate.remove(sequence):
            if request_id in self.running:
                self._vacate(sequence)
            self.waiting.remove(sequence)

    def compact(self, pages: int) -> dict[int, int]:
        """Get everything into the pool's first pages, by preemption if eviction is not enough. Returns the moves."""
        while self.cache.held > pages:
            self._preempt_last()
        return self.cache.compact(pages, self._beams())

    def plan(self) -> StepPlan:
        self._preemption_due = False
        sitting_out = self._extend_running()
        for sequence in self.gate.release():
            self.waiting.add(sequence)
        if not (self._lockstep and self.running):
            while self.waiting and (self._admit_follower() or self._admit_one()):
                pass
        sitting_out |= self.cache.sitting_out()
        return self._planner.plan(*self._ready(sitting_out))

    def room_for_drafts(self, plan: StepPlan) -> float:
        """How many draft tokens may be added to the plan."""
        return min(self._step_tokens - plan.tokens, self._policy.spare_tokens(self.cache, self.running.values()))

    def advance_early(self, plan: StepPlan, unless: Callable[[StepPlan], bool]) -> bool:
        """Move on as if a running step were done, so that the next can be planned. No command may precede `record`.

        This refuses, and changes nothing, if what comes next depends on the step's tokens or needs a preemption.
        """
        live = plan.live()
        if self._preemption_due:
            return False
        if not all(len(chunk.samples) <= 1 and sequence.can_overlap for _, sequence, chunk in live):
            return False
        if not self.cache.can_append(sequence for _, sequence, _ in live):
            return False
        if any(sequence.generated < len(sequence.task.draft) for sequence in self._with_own_draft.values()):
            return False
        if unless(plan):
            return False
        for index, sequence, chunk in live:
            sequence.advance_early(chunk, index)
            self.cache.commit(sequence, chunk.start, chunk.end)
            if not sequence.gap:
                self.remove(sequence.request.id)
        plan.advanced = live
        self._planning_ahead = True
        return True

    def record(self, plan: StepPlan, outputs: list[ChunkOutput]) -> list[SequenceUpdate]:
        self._planning_ahead = False
        updates = []
        rows = plan.live() if plan.advanced is None else plan.advanced
        for index, sequence, chunk in rows:
            if plan.advanced:
                update = sequence.resolve(chunk, outputs[index])
            else:
                update = sequence.record(chunk, outputs[index])
                self.cache.commit(sequence, chunk.start, chunk.end)
            if update:
                updates.append(update)
                if update.finish:
                    self.remove(update.id)
        return updates + self._advance_searches(rows)

    def _advance_searches(self, rows: list[Row]) -> list[SequenceUpdate]:
        """Forks claim pages, so this comes once the step's chunks have given back the states that they held."""
        updates = []
        for id in dict.fromkeys(sequence.request.id for _, sequence, _ in rows if sequence.task.beams):
            search = self.running[id]
            assert isinstance(search, SearchSequence)
            own = search.advance(self.cache)
            if any(update.finish for update in own):
                self.remove(id)
            updates += own
        return updates

    def _needs_tower(self, sequence: Sequence) -> bool:
        """Whether the prompt has a view that neither the prefix cache nor the tower's outputs cover."""
        beam = sequence.beams[0]
        spans = beam.images.spans
        for index in reversed(range(beam.images.first_after(beam.computed), len(spans))):
            if self.cache.has_cached(beam, spans[index].end - 1):
                break
            if self._tower and not self._tower.has_output(beam, index):
                return True
        return False

    def _beams(self) -> list[Sequence]:
        """The running sequences, with each search replaced by its beams."""
        return [beam for sequence in self.running.values() for beam in sequence.beams]

    def _ready(self, sitting_out: set[Sequence]) -> tuple[list[Sequence], list[Sequence]]:
        """Return a beam of each running sequence that can be computed, and further beams for the free places.

        A step has at most `max_running` chunks. A sequence with no gap waits for other beams or its post-processor.
        """
        ready = [
            [beam for beam in sequence.beams if beam.gap and beam.tables and beam not in sitting_out]
            for sequence in self.running.values()
        ]
        firsts = [beams[0] for beams in ready if beams]
        in_turn = zip_longest(*(beams[1:] for beams in ready if len(beams) > 1))
        further = [beam for turn in in_turn for beam in turn if beam]
        return firsts, further[: self._max_running - len(firsts)]

    def _extend_running(self) -> set[Sequence]:
        """Get each running sequence the pages for its next chunk, preempting from the back of the ranking.

        Returns the sequences that must sit out this step, because the preemption that they need has to wait.
        """
        beams = self._beams()
        for sequence in beams:  # Catching up may free pages, so it comes first.
            if sequence.gap > 1 and sequence.tables:
                self.cache.catch_up(sequence)
        sitting_out = set()
        for sequence in sorted(self.cache.lacking_pages(beams), key=lambda s: s.rank):
            while sequence.request.id in self.running and not self.cache.extend(sequence):
                if self._planning_ahead:
                    self._preemption_due = True
                    sitting_out.add(sequence)
                    break
                self._preempt_last()
        return sitting_out

    def _preempt_last(self) -> None:
        """Free the pages of the last in the ranking, unless another client or request holds far more."""
        client = max(self.running.values(), key=_rank_between_clients).request.client
        last = max((s for s in self.running.values() if s.request.client == client), key=lambda s: s.rank)
        victim = self.waiting.victim(last, self._share, 0, self._max_running) or last
        victim.overdue |= victim.preemptions + 1 >= MAX_PREEMPTIONS
        self._preempt(victim)

    def _preempt(self, sequence: Sequence) -> None:
        """The sequence keeps its tokens and seed, so it resumes exactly, from whatever KV is still cached by then."""
        self._vacate(sequence)
        sequence.preemptions += 1
        self.waiting.preempt(sequence)
        self.preemptions += 1

    def _vacate(self, sequence: Sequence) -> None:
        del self.running[sequence.request.id]
        for beam in sequence.beams:
            if beam.tables:
                self.cache.release(beam)
        if sequence.matcher:  # The memory plan counts a matcher only while its sequence holds pages.
            sequence.matcher.release()

    def _admit_follower(self) -> bool:
        """Admit another choice of a prompt that is running, so that the prompt is computed once."""
        followers = self.waiting.followers() if self._policy.preempts else []
        return any(self._admit(sequence, may_displace=False) for sequence in followers[:MAX_CANDIDATES])

    def _admit_one(self) -> bool:
        """A new request may pass those that do not fit yet, but only so often, or a large one could wait for ever."""
        passed: list[Sequence] = []
        for sequence in list(islice(self.waiting.candidates(), MAX_CANDIDATES)):
            stalled = not self.waiting.has_running(sequence)
            may_pass = stalled and not sequence.preemptions and all(may_precede(sequence, other) for other in passed)
            if (may_pass or not passed) and self._admit(sequence, may_displace=not self._lockstep):
                for other in passed:
                    other.overtaken += 1
                return True
            if stalled and (sequence.overdue or sequence.preemptions or sequence.overtaken >= MAX_OVERTAKES):
                break
            passed.append(sequence)
        return False

    def _admit(self, sequence: Sequence, may_displace: bool) -> bool:
        """Give the sequence a place and pages, displacing sequences that hold more than a fair share if it must."""
        if len(self.running) >= self._max_running and not (may_displace and self._displace(sequence, _places, 1)):
            return False
        first, *others = sequence.beams
        allocations = list(map(self.cache.look_up, sequence.beams))
        forks = sequence.task.beams.width - len(allocations) if sequence.task.beams else 0
        for_forks = forks * self.cache.fork_pages
        need = allocations[0].pages + len(others) * self.cache.fork_pages + for_forks
        running = self.running.values()
        while not self._policy.admits(self.cache, running, sequence, self.cache.cost(*allocations) + for_forks):
            if not (may_displace and self._displace(sequence, self._share, need)):
                return False
        self.waiting.admit(sequence)
        self.running[sequence.request.id] = sequence
        first.preemptions = sequence.preemptions
        self.cache.admit(first, allocations[0])
        for beam in others:  # One that does not fit after all is dealt with by `_extend_running`.
            self.cache.extend(beam)
        sequence.admitted_at = sequence.admitted_at or self._clock()
        return True

    def _share(self, sequence: Sequence) -> float:
        return sum(self.cache.share(beam) for beam in sequence.beams if beam.tables)

    def _displace(self, claimant: Sequence, size: Callable[[Sequence], float], need: int) -> bool:
        assured = max(1, self._max_running // ASSURED_FRACTION)
        victim = self.waiting.victim(claimant, size, need, assured) if self._policy.preempts else None
        if victim is None:
            return False
        if self._planning_ahead:
            self._preemption_due = True
            return False
        self._preempt(victim)
        return True


def _rank_between_clients(sequence: Sequence) -> tuple[bool, int, int]:
    on_time, priority, arrival = sequence.rank
    return on_time, max(0, priority), arrival


def _places(_: Sequence) -> int:
    return 1
