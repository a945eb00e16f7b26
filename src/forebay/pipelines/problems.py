"""The problems that stop a model from loading. A check reports all that it finds, so that one edit can fix them."""

from collections.abc import Iterable

from forebay.runtime.errors import InvalidRequest


class LoadProblems(InvalidRequest):
    """Each of the `problems` names a cause and its remedy."""

    def __init__(self, problems: list[str]) -> None:
        super().__init__(" ".join(problems))
        self.problems = problems


def refuse(problems: Iterable[str]) -> None:
    """Raise `LoadProblems` if there are any."""
    distinct = list(dict.fromkeys(problems))
    if distinct:
        raise LoadProblems(distinct)


def problems_in(error: Exception) -> list[str]:
    return error.problems if isinstance(error, LoadProblems) else [str(error)]
