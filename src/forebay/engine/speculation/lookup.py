"""Prompt lookup: drafts the tokens that followed the last time that a sequence's final tokens appeared in it."""

from collections.abc import Iterable

from forebay.engine.messages import Ids
from forebay.engine.speculation.speculator import Draft, Proposal

PRIORS = {1: 0.15, 2: 0.3, 3: 0.45, 4: 0.55, 6: 0.7, 8: 0.8, 12: 0.9}
"""The chance of acceptance by the length of the match, which is a proposal's kind. Measured rates soon replace it."""
_MAX_MATCH = max(PRIORS)
_KINDS = {length: max(kind for kind in PRIORS if kind <= length) for length in range(1, _MAX_MATCH + 1)}


class PromptLookup:
    def propose(self, draft: Draft) -> Proposal | None:
        last = draft.tokens[-1][1] if draft.tokens else None
        if last and last.source:
            source = last.source + 1
            length = min(last.matched + 1, _MAX_MATCH)
        else:
            source, length = longest_match(draft.sequence.tokens)
        if not length or draft.sequence.images.overlapping(source, source + 1):  # A placeholder is no use as a draft.
            return None
        return Proposal(_KINDS[length], PRIORS[_KINDS[length]], source=source, matched=length)

    def relative_time(self, work: float) -> float:
        return 0

    def draft(self, proposals: dict[Draft, Proposal], relative_time: float) -> Iterable[int | None]:
        return [draft.sequence.tokens[proposal.source] for draft, proposal in proposals.items()]


def longest_match(tokens: Ids) -> tuple[int, int]:
    """The end and the length of the longest earlier copy of the last tokens. Among equals, the latest wins."""
    text = tokens.tobytes()
    size = tokens.itemsize
    end = len(tokens) - 1
    found = 0
    for length in PRIORS:  # A longer match never ends later than a shorter one, so the text is read about once.
        start, misaligned = divmod(text.rfind(text[-length * size :], 0, end * size), size)
        if misaligned:  # There is no match, or rarely one that straddles ids, which only costs a draft token.
            break
        end = start + length
        found = length
    return end, found
