"""How a chat's reply is laid out."""

from dataclasses import dataclass

from forebay.text.grammars import Constraint, Grammar


@dataclass(frozen=True)
class Style:
    size: int = 0
    """The bytes that it keeps."""

    def grammar(self, answer: Constraint | None) -> Grammar | None:
        return Grammar.of(answer)
