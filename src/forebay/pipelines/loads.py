"""The loads that are under way. A model may wait for one that in turn calls the model, and that must not deadlock."""

from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakValueDictionary

from forebay.pipelines.request import Dependency


class ModelLoad:
    """The loading of one model. It waits for the workers that are starting or, for an ensemble, for a member's load."""

    def __init__(self) -> None:
        self._parts: list[Dependency] = []

    @contextmanager
    def waiting_for(self, part: Dependency) -> Iterator[None]:
        self._parts.append(part)
        try:
            yield
        finally:
            self._parts.remove(part)

    def can_progress(self, waiting: frozenset[Dependency] = frozenset()) -> bool:
        return self not in waiting and all(part.can_progress(waiting | {self}) for part in self._parts)


class ModelLoads:
    """Each model's `ModelLoad`, by name. One exists only while it waits, or is waited for."""

    def __init__(self) -> None:
        self._loads: WeakValueDictionary[str, ModelLoad] = WeakValueDictionary()

    def __getitem__(self, name: str) -> ModelLoad:
        return self._loads.setdefault(name, ModelLoad())
