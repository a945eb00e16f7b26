"""Whether a waiting sequence may start: the one question on which the scheduling policies differ."""

from collections.abc import Callable, Collection

from forebay.engine.pages import PagePool
from forebay.engine.sequence import Sequence

Policy = Callable[[PagePool, Collection[Sequence], Sequence, int], bool]
"""Takes the running sequences, the newcomer, and the pages that it needs now."""


def max_utilization(pool: PagePool, running: Collection[Sequence], _: Sequence, pages: int) -> bool:
    """A spare page for each running sequence keeps the newcomer from being preempted at once."""
    return pages + len(running) <= pool.available


def guaranteed_no_evict(pool: PagePool, running: Collection[Sequence], newcomer: Sequence, _: int) -> bool:
    """The most that they will ever hold together must fit in the floor, counting shared pages for each holder.

    Decoding sequences gain one token in every step, so their total peaks just as one of them ends. Nobody knows
    when a prompt will be done, so until then its sequence counts at its final length.
    """
    size, everyone = pool.page_tokens, (*running, newcomer)
    prompts = sum(-(-(len(s.tokens) + max(s.remaining - 1, 0)) // size) for s in everyone if s.gap > 1)
    tokens = peak = 0
    for count, s in enumerate(sorted((s for s in everyone if s.gap == 1), key=lambda s: -s.remaining), 1):
        tokens += len(s.tokens) + size - 1
        peak = max(peak, (tokens + count * max(s.remaining - 1, 0)) // size)
    return prompts + peak <= pool.floor
