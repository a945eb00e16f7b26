"""What an output must look like, as the text that a grammar is compiled from."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["json_schema", "regex", "choice", "grammar"]


@dataclass(frozen=True)
class Constraint:
    """A caller's own. The source of a schema, or of choices, is JSON."""

    kind: Kind
    source: str
    field: str
    """What an error calls it."""


@dataclass(frozen=True)
class Grammar:
    """In llguidance's Lark, with a rule `start`. It refers to its parts as @g0, @g1 and so on."""

    lark: str
    parts: tuple[Constraint, ...]

    @staticmethod
    def of(constraint: Constraint | None) -> "Grammar | None":
        return Grammar("start: @g0", (constraint,)) if constraint else None

    @property
    def length(self) -> int:
        return len(self.lark) + sum(len(part.source) for part in self.parts)
