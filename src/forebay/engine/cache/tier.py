"""The interface between the cache manager and a slower cache behind the pool, such as the one in `disk/`."""

from collections.abc import Callable

from forebay.engine.messages import DiskCacheStats
from forebay.engine.sequence import Sequence


class CacheTier:
    """This base class keeps nothing, so the engine and the cache manager need no branch for the lack of a tier.

    The first six methods are called while the scheduler plans or records a step, so they must leave the pool as it is.
    The engine calls the others between steps.
    """

    wake: Callable[[], None] = staticmethod(lambda: None)
    """Another thread calls this when `save` has more to do."""

    def admitted(self, sequence: Sequence) -> None:
        """The sequence has its pages, and has skipped what the pool has cached."""

    def forked(self, parent: Sequence, child: Sequence) -> None:
        """A new beam holds the pages of a running one."""

    def restoring(self) -> set[Sequence]:
        """The running sequences that sit out the step being planned, because their prefix is on its way."""
        return set()

    def computed(self, sequence: Sequence, start: int) -> None:
        """The sequence has computed its tokens from `start`, and the pool has their whole pages under their keys."""

    def snapshot_kept(self, sequence: Sequence, page: int, *, new: bool) -> None:
        """The pool has a snapshot at the start of the page with this index, from which a later prompt may resume."""

    def released(self, sequence: Sequence) -> None:
        """The sequence has finished, or has been cancelled or preempted."""

    def restore(self, seconds: float) -> None:
        """Bring pages into the pool for up to that long, or until a sequence can go on."""

    def save(self) -> None:
        """Take copies of the pages that are to be kept, without waiting for anything."""

    def saving(self) -> bool:
        """Whether some pages have yet to be kept."""
        return False

    def take_stats(self) -> DiskCacheStats | None:
        return None
