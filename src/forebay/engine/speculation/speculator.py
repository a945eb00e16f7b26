"""Adds draft tokens to a planned step, for as long as they raise the tokens that it is expected to yield per second.

A draft token is accepted only if it equals the model's own sample, so nothing here can change an answer. Draft tokens
take only what is left over: free pages, and room in the step. Times are relative to the model's decode step.
"""

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol
from weakref import WeakKeyDictionary

from forebay.backends.protocol import SampleRow
from forebay.engine.scheduler import Scheduler
from forebay.engine.sequence import Sequence
from forebay.engine.step_plan import StepPlan
from forebay.engine.step_time import StepTimeModel

MAX_DRAFT_LENGTH = 24
GAIN_DISCOUNT = 0.9
"""Gains count for this much. Costs are only estimated, and near the break-even point doing nothing is safer."""
PRIOR_WEIGHT = 4
"""A prior counts for as much as this many verified tokens."""


class Proposal(NamedTuple):
    """A draft token that a proposer could make, described before it is made."""

    kind: Hashable
    """Proposals of one kind are accepted about equally often."""
    prior: float
    """The chance of acceptance, until some of this kind have been verified."""
    work: float = 0
    """The proposer's own work for the token."""
    catch_up_time: float = 0
    """This token's share of the time that the proposer must first spend catching up."""
    source: int = 0
    """The position that the token is copied from, if it is a copy."""
    matched: int = 0
    """How many tokens before `source` equal the sequence's last ones."""


@dataclass(slots=True, eq=False, weakref_slot=True)
class Draft:
    """One sequence's draft tokens in one step. They also stand at the end of the sequence's `tokens`."""

    row: int
    """The index of the sequence's chunk in the step."""
    sequence: Sequence
    samples: list[SampleRow]
    tokens: list[tuple[int, Proposal]] = field(default_factory=list)
    chance: float = 1
    """The chance that all the tokens so far are accepted."""
    closed: bool = False

    @property
    def known(self) -> int:
        """How many of the sequence's tokens are not draft tokens."""
        return len(self.sequence.tokens) - max(len(self.samples) - 1, 0)

    @property
    def wants_more(self) -> bool:
        return not self.closed and len(self.tokens) < MAX_DRAFT_LENGTH and self.sequence.remaining > 1


class Proposer(Protocol):
    def propose(self, draft: Draft) -> Proposal | None: ...

    def relative_time(self, work: float) -> float:
        """How long it takes to make the tokens of proposals with this much work in all."""
        ...

    def draft(self, proposals: dict[Draft, Proposal], relative_time: float) -> Iterable[int | None]:
        """Make the proposed tokens, within about that time. None closes a draft."""
        ...


@dataclass
class _Round:
    """One more token for each of some drafts, and what the step would then be expected to yield."""

    proposer: Proposer
    proposals: dict[Draft, Proposal]
    tokens: float
    relative_time: float
    """The proposer's time and that of writing states, and in the first round the device's stall."""
    rate: float


class AcceptanceRates:
    """How often each kind of draft token has been accepted lately.

    Evidence fades as steps pass, so a kind that was given up drifts back to its prior and is tried again.
    """

    __slots__ = ("_counts", "_half_life")

    def __init__(self, half_life: int) -> None:
        self._half_life = half_life
        self._counts: dict[Hashable, tuple[float, float, int]] = {}

    def chance(self, kind: Hashable, prior: float, step: int) -> float:
        accepted, tried = self._faded(kind, step)
        return (accepted + PRIOR_WEIGHT * prior) / (tried + PRIOR_WEIGHT)

    def observe(self, kind: Hashable, was_accepted: bool, step: int) -> None:
        accepted, tried = self._faded(kind, step)
        if was_accepted:
            accepted += 1
        self._counts[kind] = accepted, tried + 1, step

    def _faded(self, kind: Hashable, step: int) -> tuple[float, float]:
        accepted, tried, counted_at = self._counts.get(kind, (0, 0, step))
        weight = 0.5 ** ((step - counted_at) / self._half_life)
        return accepted * weight, tried * weight


class Speculator:
    def __init__(
        self, scheduler: Scheduler, step_time: StepTimeModel, proposers: list[Proposer], state_time: float
    ) -> None:
        """Each draft token costs `state_time` beyond its work, to write the recurrent state for its rejection."""
        self._scheduler = scheduler
        self._step_time = step_time
        self._proposers = proposers
        self._state_time = state_time
        self._acceptance = AcceptanceRates(half_life=512)
        self._by_sequence: WeakKeyDictionary[Sequence, AcceptanceRates] = WeakKeyDictionary()
        self._step = 0
        self._room = 0.0

    def worth_drafting(self, plan: StepPlan) -> bool:
        """Whether drafts would pay in the next step, judging by this one. If so, the next must wait for its tokens."""
        if not self._could_pay(plan):
            return False
        drafts = [Draft(row, sequence, []) for row, sequence, chunk in plan.live() if chunk.samples]
        self._room = self._scheduler.room_for_drafts(plan)
        return any(self._best_round(plan, drafts, proposer, plan.tokens, 0) for proposer in self._proposers)

    def extend(self, plan: StepPlan) -> list[Draft]:
        """Lengthen the plan's chunks with draft tokens. Returns what `learn` takes once the step has been recorded."""
        proposers = self._proposers if self._could_pay(plan) else []
        drafts = [
            Draft(row, sequence, list(chunk.samples))
            for row, (sequence, chunk) in enumerate(zip(plan.sequences, plan.chunks, strict=True))
            if chunk.samples
            and not (sequence.task.post_processed or sequence.task.beams or chunk.blocks)
            and (proposers or sequence.generated < len(sequence.task.draft))
        ]
        if not drafts:
            return []
        self._room = self._scheduler.room_for_drafts(plan)
        budget = self._step_time.work_budget(plan.owed, streaming=True)
        tokens: float = plan.tokens + sum(self._add_request_draft(plan, draft) for draft in drafts)
        spent = 0.0
        while True:
            rounds = (self._best_round(plan, drafts, proposer, tokens, spent) for proposer in proposers)
            best = max(filter(None, rounds), key=lambda each: each.rate, default=None)
            if best is None:
                break
            self._run_round(plan, best, budget, spent)
            tokens = best.tokens
            spent += best.relative_time
        for draft in drafts:
            if len(draft.samples) > 1:
                end = len(draft.sequence.tokens)
                chunk = replace(plan.chunks[draft.row], end=end, samples=draft.samples)
                plan.chunks[draft.row] = self._scheduler.cache.with_drafts(draft.sequence, chunk)
        return drafts

    def learn(self, plan: StepPlan, drafts: list[Draft]) -> None:
        """Update the acceptance rates. Draft tokens after a rejected one were not verified, and do not count."""
        self._step += 1
        for draft in drafts:
            first = plan.chunks[draft.row].end - len(draft.tokens)
            for (drafted, proposal), token in zip(draft.tokens, draft.sequence.tokens[first:], strict=False):
                own = self._by_sequence.setdefault(draft.sequence, AcceptanceRates(half_life=64))
                for acceptance in (self._acceptance, own):
                    acceptance.observe(proposal.kind, drafted == token, self._step)

    def _could_pay(self, plan: StepPlan) -> bool:
        """Whether even certain draft tokens would pay, for one sequence or for all. A busy engine skips the search."""
        if not (self._proposers and plan.tokens):
            return False
        plain_rate = plan.tokens / self._step_time.relative_time(plan.work)
        for count in (1, plan.tokens):
            time = self._step_time.relative_time(plan.work * (1 + count / plan.tokens)) + self._step_time.stall
            time += count * self._state_time
            if (plan.tokens + GAIN_DISCOUNT * count) / time > plain_rate:
                return True
        return False

    def _add_request_draft(self, plan: StepPlan, draft: Draft) -> int:
        """Add the draft that came with the request, whatever its cost, unless the output has departed from it.

        Returns the number of tokens added.
        """
        sequence = draft.sequence
        own = sequence.task.draft
        generated = sequence.generated
        if generated >= len(own) or tuple(sequence.tokens[len(sequence.request.prompt) :]) != own[:generated]:
            return 0
        for token in own[generated:]:
            if not self._add(plan, draft, token, math.inf):
                break
        draft.closed = True
        return sequence.generated - generated

    def _best_round(
        self, plan: StepPlan, drafts: list[Draft], proposer: Proposer, tokens: float, spent: float
    ) -> _Round | None:
        """The proposer's likeliest proposals, as many as give the step its best rate. None if that is none.

        So far the step is expected to yield `tokens`, and drafting has taken the time `spent`.
        """
        candidates = [
            (draft.chance * self._chance(draft, proposal), draft, proposal)
            for draft in drafts
            if draft.wants_more and (proposal := proposer.propose(draft))
        ]
        candidates.sort(key=lambda candidate: candidate[2].catch_up_time - candidate[0])
        work = plan.work
        proposer_work = 0.0
        overhead = 0.0 if spent else self._step_time.stall
        best = _Round(proposer, {}, tokens, 0, tokens / (self._step_time.relative_time(work) + spent))
        best_count = 0
        for count, (gain, draft, proposal) in enumerate(candidates[: max(0, int(self._room))], 1):
            tokens += GAIN_DISCOUNT * gain
            work += self._work(draft)
            proposer_work += proposal.work
            overhead += proposal.catch_up_time + self._state_time
            time = proposer.relative_time(proposer_work) + overhead
            rate = tokens / (self._step_time.relative_time(work) + spent + time)
            if rate > best.rate:
                best.tokens = tokens
                best.relative_time = time
                best.rate = rate
                best_count = count
        best.proposals = {draft: proposal for _, draft, proposal in candidates[:best_count]}
        return best if best_count else None

    def _run_round(self, plan: StepPlan, chosen: _Round, budget: float, spent: float) -> None:
        """Have the proposer make the round's tokens, and add them to their drafts."""
        time_left = self._step_time.relative_time(budget) - self._step_time.relative_time(plan.work) - spent
        for draft in chosen.proposals:
            draft.closed = not self._scheduler.cache.reserve_draft(draft.sequence)
        proposals = {draft: proposal for draft, proposal in chosen.proposals.items() if not draft.closed}
        tokens = chosen.proposer.draft(proposals, time_left)
        for (draft, proposal), token in zip(proposals.items(), tokens, strict=True):
            if token is not None and self._add(plan, draft, token, budget):
                draft.chance *= self._chance(draft, proposal)
                draft.tokens.append((token, proposal))
            else:
                draft.closed = True

    def _chance(self, draft: Draft, proposal: Proposal) -> float:
        """The rate over all sequences is the prior for this sequence's own."""
        overall = self._acceptance.chance(proposal.kind, proposal.prior, self._step)
        own = self._by_sequence.get(draft.sequence)
        return own.chance(proposal.kind, overall, self._step) if own else overall

    def _work(self, draft: Draft) -> float:
        """The target model's work to verify one more token."""
        return self._step_time.work(len(draft.sequence.tokens), 1, 1, draft.sequence.encoder_length)

    def _add(self, plan: StepPlan, draft: Draft, token: int, budget: float) -> bool:
        sequence = draft.sequence
        work = self._work(draft)
        if self._room < 1 or plan.work + work > budget or not self._scheduler.masks.allows(sequence):
            return False
        if not self._scheduler.cache.reserve_draft(sequence):
            return False
        row = sequence.append_draft(token, draft.samples[-1])
        self._scheduler.masks.charge(sequence)
        if not row:
            return False
        draft.samples.append(row)
        self._room -= 1
        plan.work += work
        return True
