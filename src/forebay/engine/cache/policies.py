"""The scheduling policies. They differ only in how much of the pool the running sequences must be sure of."""

import math
from collections.abc import Collection
from typing import Protocol

from forebay.engine.cache.manager import CacheManager
from forebay.engine.sequence import Sequence


class AdmissionPolicy(Protocol):
    preempts: bool
    """Whether a running sequence may be made to wait, so that another gets its fair share."""

    def admits(self, cache: CacheManager, running: Collection[Sequence], newcomer: Sequence, pages: int) -> bool:
        """Whether a sequence that would take that many available pages may start."""
        ...

    def spare_tokens(self, cache: CacheManager, running: Collection[Sequence]) -> float:
        """How many tokens the sequences may gain in this step, in all, beyond one each."""
        ...


class MaxUtilization:
    preempts = True

    def admits(self, cache: CacheManager, running: Collection[Sequence], newcomer: Sequence, pages: int) -> bool:
        """A spare page for each running table keeps the newcomer from being preempted at once."""
        tables = sum(len(sequence.beams) for sequence in running) * len(cache.layout.windows)
        return pages + tables <= cache.available

    def spare_tokens(self, cache: CacheManager, running: Collection[Sequence]) -> float:
        return math.inf


class GuaranteedNoEvict:
    """The sequences' peak must fit in the guaranteed pages, with a shared page counted for each of its holders."""

    preempts = False

    def admits(self, cache: CacheManager, running: Collection[Sequence], newcomer: Sequence, pages: int) -> bool:
        return self.spare_tokens(cache, (*running, newcomer)) >= 0

    def spare_tokens(self, cache: CacheManager, running: Collection[Sequence]) -> float:
        """A sequence that gets ahead by a token raises the peak by at most one token.

        There are two upper bounds on the groups that have windows, and either may be the lower: they hold no more than
        a group that frees nothing, and no more than each sequence's own peak in them. Every sequence's recurrent
        state and encoder's input is counted until the last of them has finished, and so is a beam search's peak.
        """
        layout = cache.layout
        size = layout.page_tokens
        pages = cache.guaranteed_pages - cache.encoder_pages(running)
        for sequence in running:
            if sequence.task.beams:
                prompt = len(sequence.request.prompt)
                pages -= layout.search_pages(prompt, prompt + sequence.task.max_tokens, sequence.task.beams.width)
        running = [sequence for sequence in running if not sequence.task.beams]
        peak = _peak_tokens(cache, running)
        kv_pages = pages - len(running) * layout.state_pages

        def spare_within(pages_per_group: int) -> int:
            return (pages_per_group + 1) * size - 1 - peak

        spare = spare_within(kv_pages // len(layout.windows))
        if not any(layout.windows):
            return spare
        full_groups = layout.windows.count(None)
        lengths = map(_final_length, running)
        bounded_pages = sum(layout.peak_pages(length) - full_groups * layout.pages_for(length) for length in lengths)
        left = pages - bounded_pages
        if left < 0:
            return spare
        return max(spare, spare_within(left // full_groups)) if full_groups else math.inf


def _final_length(sequence: Sequence) -> int:
    """The most tokens that will have KV. The last token of the output is never computed."""
    return len(sequence.tokens) + max(sequence.remaining - 1, 0)


def _peak_tokens(cache: CacheManager, running: Collection[Sequence]) -> int:
    """A bound on the slots that the sequences will ever hold together in a group that frees nothing.

    Decoding sequences gain one token in every step, so their total peaks just as one of them finishes. Nobody knows
    when a prompt will be done, or how long a mask will be put off, so those sequences count at their final length.
    """
    page_tokens = cache.layout.page_tokens
    steady = []
    others = []
    for sequence in running:
        if sequence.gap > 1 or sequence.matcher or sequence.has_images_ahead or cache.may_sit_out(sequence):
            others.append(sequence)
        else:
            steady.append(sequence)
    tokens = 0
    peak = 0
    for count, sequence in enumerate(sorted(steady, key=lambda s: -s.remaining), 1):
        tokens += len(sequence.tokens) + page_tokens - 1
        peak = max(peak, tokens + count * max(sequence.remaining - 1, 0))
    return peak + page_tokens * sum(-(-_final_length(sequence) // page_tokens) for sequence in others)


max_utilization = MaxUtilization()
guaranteed_no_evict = GuaranteedNoEvict()
