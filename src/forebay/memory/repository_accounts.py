"""The accounts of a model repository. `accounts.py` draws the tree that they are a part of."""

from collections.abc import Callable

from forebay.config.sizes import format_size
from forebay.memory.accounts import Account, ModelShare
from forebay.memory.limits import MIB
from forebay.runtime.errors import Code, ForebayError

MIN_FOR_REQUESTS = 32 * MIB
"""A repository's models leave at least this much for its requests."""


class RepositoryAccount(Account):
    """A model repository's part of the budget. Loaded models take what they measure, and requests share the rest.

    Inputs are refused when they do not fit. Tensors exist before their size is known, so they are forced in, and
    further work waits.
    """

    def __init__(self, limit: int) -> None:
        super().__init__(limit)
        self.models = Account(limit, self)
        self.inputs = _RequestAccount(self, fraction=0.85)
        self.tensors = _RequestAccount(self, fraction=0.5)
        self.cached = 0
        """The bytes of cached responses. They are not in `used`, because they give way to any charge."""
        self.shrink_cache: Callable[[], None] = lambda: None
        self._sleepers: dict[Callable[[], None], None] = {}

    @property
    def for_requests(self) -> int:
        """The bytes that the loaded models leave."""
        return self.limit - self.models.used

    @property
    def for_models(self) -> int:
        """The bytes that further models may take."""
        return min(self.free, self.for_requests - max(MIN_FOR_REQUESTS, self.limit // 16))

    def model_refusal(self, needed: int, taken: int = 0) -> ForebayError:
        """The error for a model that needs too much, of which it has `taken` some already."""
        return ForebayError(
            f"It needs at least {format_size(needed)}, but {format_size(max(0, self.for_models + taken))} is left: the "
            f"repository has {format_size(self.limit)}, of which other models take "
            f"{format_size(self.models.used - taken)} and requests {format_size(self.used - self.models.used)}. "
            "Unload a model, or raise --memory.",
            code=Code.UNAVAILABLE,
        )

    def when_freed(self, wake: Callable[[], None]) -> None:
        """Call `wake` once, the next time that any of the repository's memory is freed."""
        self._sleepers[wake] = None

    def add(self, change: int) -> None:
        self.used += change
        if self.cached and change > 0 and self.used + self.cached > self._limit:
            self.shrink_cache()
        while change < 0 and self._sleepers:
            wake, _ = self._sleepers.popitem()
            wake()


class _RequestAccount(Account):
    """The inputs or the tensors of a repository's requests. They may take a fraction of what the models leave."""

    parent: RepositoryAccount

    def __init__(self, parent: RepositoryAccount, fraction: float) -> None:
        super().__init__(parent.limit, parent)
        self._fraction = fraction

    @property
    def limit(self) -> int:
        repository = self.parent  # Every request checks this several times, so it avoids the parent's properties.
        share = int((repository._limit - repository.models.used) * self._fraction)
        return min(share, repository._limit - repository.used + self.used)

    def share(self) -> Account:
        """Open an account under this one, for the requests of one model."""
        return _RepositoryShare(self, self.parent.limit)


class _RepositoryShare(ModelShare):
    parent: _RequestAccount

    def _max_request_size(self) -> int:
        return self.parent.parent.for_requests * 2 // 3

    def add(self, change: int) -> None:
        self.used += change
        self.parent.used += change  # Every request comes here five times, so this saves a call to the parent.
        self.parent.parent.add(change)
