"""Bounds the time that steps spend computing grammars' masks, during which every stream waits.

A step stops computing masks once it has used its limit, and the remaining constrained sequences wait for a later
step. One mask cannot be interrupted, and an ambiguous grammar can take 0.2 s for each. So after a slow mask, the
sequences of slow grammars also wait until the others have had as much time for themselves.
"""

from collections.abc import Collection

from forebay.engine.sequence import Sequence

MIN_STEP_SECONDS = 0.025
"""The limit is never below this. An ordinary mask takes under a millisecond."""


class MaskBudget:
    def __init__(self) -> None:
        self._left = 0.0
        self._debt = 0.0
        """Seconds of slow masks that the other sequences have yet to be given back."""
        self._slow_grammars: set[int] = set()
        self._holding_back = False

    def begin_step(self, running: Collection[Sequence], step_seconds: float) -> None:
        """Masks may take as long as the step itself is allowed to."""
        self._left = max(MIN_STEP_SECONDS, step_seconds)
        self._slow_grammars = {
            s.request.guidance.id for s in running if s.request.guidance and s.guide and s.guide.slow
        }
        if all(map(self.is_slow, running)):
            self._debt = 0
        self._holding_back = self._debt > 0

    def is_slow(self, sequence: Sequence) -> bool:
        """Whether its grammar's last mask was slow for any running sequence."""
        guidance = sequence.request.guidance
        return guidance is not None and guidance.id in self._slow_grammars

    def allows(self, sequence: Sequence) -> bool:
        """Whether the sequence may draw a token in this step."""
        return not sequence.guide or (self._left > 0 and not (self._holding_back and self.is_slow(sequence)))

    def charge(self, sequence: Sequence) -> None:
        """Count the mask of the draw that the sequence has just planned."""
        if guide := sequence.guide:
            self._left -= guide.seconds
            if guide.slow:
                self._debt += guide.seconds

    def end_step(self, step_seconds: float) -> None:
        self._debt = max(0, self._debt - step_seconds)
