"""Constraints on an output, as the source text that llguidance compiles."""

from dataclasses import dataclass
from typing import Literal

import msgspec

MAX_GRAMMAR_LENGTH = 512 << 10
"""The most characters in a grammar and its parts together."""
Kind = Literal["json_schema", "regex", "choice", "grammar", "structural_tag"]


@dataclass(frozen=True)
class Constraint:
    """One constraint of any kind. Schemas, choices and structural tags have JSON as their source."""

    kind: Kind
    source: str
    field: str
    """The request field that error messages name."""
    strict: bool = True
    """Whether a schema's keyword that no grammar can enforce is refused. Otherwise only that keyword is relaxed."""


@dataclass(frozen=True)
class Grammar:
    """A grammar in llguidance's Lark, whose first rule is `start`. It refers to its parts as @g0, @g1 and so on."""

    lark: str
    parts: tuple[Constraint, ...]

    @staticmethod
    def of(constraint: Constraint | None) -> "Grammar | None":
        return Grammar("start: @g0", (constraint,)) if constraint else None

    def after_space(self) -> "Grammar":
        """The grammar of the same texts with one space before them."""
        return Grammar(f'start: " " after_space\nafter_space{self.lark.removeprefix("start")}', self.parts)

    @property
    def field(self) -> str:
        """The request field that error messages name."""
        return self.parts[0].field if len(self.parts) == 1 else "tools"

    @property
    def length(self) -> int:
        return len(self.lark) + sum(len(part.source) for part in self.parts)


class Verdict(msgspec.Struct, frozen=True):
    """The result of compiling a grammar in the checking process."""

    definition: str = ""
    """The grammar as the engine gives it to llguidance."""
    compiling: int = 0
    """The bytes that compiling it takes."""
    copy: int = 0
    """The bytes of each sequence's own matcher, at first."""
    seconds: float = 0
    """The CPU time that compiling it takes."""
    error: str = ""
    field: str = ""
