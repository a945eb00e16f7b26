"""Builds a grammar in llguidance's Lark from markup, whose markers may be tokens or plain text.

The lexer takes the longest match and never goes back, except that a lazy lexeme wins as soon as it is whole. Markup is
therefore always cut into lexemes at the same places, so that no lexeme runs past the point where two alternatives part.
"""

import json
import re
from collections.abc import Iterable, Mapping
from copy import copy
from typing import Self

from forebay.inputs.formats.markup import Markup, OneOf, is_gap, is_slot, pieces
from forebay.outputs.grammars import Constraint, Grammar

EMPTY = '""'
ANYTHING = "/(?s:.*)/"
GAP = r"/ |\n\n? {0,8}/?"
"""The whitespace that markup allows. It is short, since small models would otherwise write whitespace for ever."""
_ENTRY_BYTES = 320
"""The memory of one rule or part, apart from its text."""
_LEXEME = re.compile(r'<[^<>\s="]*>?|\[/?[A-Z_]+\]|\w+|(?s:.)')


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def any_of(expressions: Iterable[str]) -> str:
    return "(" + " | ".join(dict.fromkeys(expressions)) + ")"


class Rules:
    """Each method returns an expression, and adds the rules and parts that it refers to."""

    def __init__(self, tokens: dict[str, int], part_prefix: str = "g") -> None:
        """`tokens` has the ids of the pieces of markup that are added tokens. Parts' names begin with the prefix."""
        self.tokens = tokens
        self._part_prefix = part_prefix
        self._token = re.compile("(" + "|".join(map(re.escape, sorted(tokens, key=len, reverse=True) or ["\0"])) + ")")
        self._names: dict[tuple[str, str], str] = {}
        self._lines: list[str] = []
        self._parts: dict[Constraint, int] = {}
        self.length = 0
        """The characters in all the rules and parts."""

    @property
    def size(self) -> int:
        """The bytes of memory that the rules and parts hold. A rule is held both as a line and as a key."""
        sources = sum(len(part.source) for part in self._parts)
        return _ENTRY_BYTES * (len(self._lines) + len(self._parts)) + sources + 8 * (self.length - sources)

    def copy(self) -> Self:
        other = copy(self)
        other._names = dict(self._names)
        other._lines = list(self._lines)
        other._parts = dict(self._parts)
        return other

    def checkpoint(self) -> tuple[int, int, int, int]:
        return len(self._names), len(self._lines), len(self._parts), self.length

    def restore(self, checkpoint: tuple[int, int, int, int]) -> None:
        """Forgets all that has been added since the checkpoint."""
        names, lines, parts, self.length = checkpoint
        del self._lines[lines:]
        while len(self._names) > names:
            self._names.popitem()
        while len(self._parts) > parts:
            self._parts.popitem()

    def grammar(self, start: str) -> Grammar:
        return Grammar("\n".join([f"start: {start}", *self._lines]), tuple(self._parts))

    def part(self, constraint: Constraint) -> str:
        if constraint not in self._parts:
            self._parts[constraint] = len(self._parts)
            self.length += len(constraint.source)
        return f"@{self._part_prefix}{self._parts[constraint]}"

    def define(self, name: str, expression: str) -> None:
        self._lines.append(f"{name}: {expression}")
        self.length += len(self._lines[-1])

    def rule(self, expression: str) -> str:
        return self._named("r", expression)

    def lexeme(self, expression: str) -> str:
        return self._named("L", expression)

    def lazy(self, expression: str) -> str:
        return self._named("lazy", expression, "[lazy]")

    def has_token(self, text: str) -> bool:
        return bool(self._token.search(text))

    def literal(self, text: str) -> str:
        """Exactly this text, with its markers as tokens where the vocabulary has them."""
        lexemes = []
        for stretch in self._token.split(text):
            if stretch in self.tokens:
                lexemes.append(f"<[{self.tokens[stretch]}]>")
            else:
                lexemes += map(quoted, _LEXEME.findall(stretch))
        return self.rule(" ".join(lexemes)) if len(lexemes) > 1 else "".join(lexemes) or EMPTY

    def markup(self, markup: Markup, slots: Mapping[str, str] | None = None) -> str:
        """`slots` has an expression for each slot in the markup."""
        slots = slots or {}
        if isinstance(markup, OneOf):
            return self.rule(any_of(self.markup(option, slots) for option in markup.options))
        if isinstance(markup, tuple):
            return " ".join(self.markup(part, slots) for part in markup if part) or EMPTY
        gap = self.rule(GAP)
        parts = [
            slots[piece] if is_slot(piece) else gap if is_gap(piece) else self.literal(piece)
            for piece in pieces(markup)
        ]
        return " ".join(parts) or EMPTY

    def text(self, stops: Iterable[str], pattern: str = ANYTHING) -> str:
        """Text in which none of the stops is even spelt out, since the parser would take that for the token."""
        spelt = [quoted(self._up_to_token(stop)) for stop in stops]
        return self.lexeme(f"({pattern}) & ~({ANYTHING} {any_of(spelt)} {ANYTHING})" if spelt else pattern)

    def through(self, marker: str, stops: Iterable[str] = (), pattern: str = ANYTHING) -> str:
        """Such text, and the marker that ends it."""
        text = self.text((marker, *stops), pattern)
        spelt = self._token.split(marker)[0]
        if spelt == marker:
            return self.lazy(f"{text} {quoted(marker)}")
        # The text would swallow the start of the marker, so the two are one lexeme.
        first = self.lexeme(f"{text} {quoted(spelt)}") if spelt else text
        return f"{first} {self.literal(marker.removeprefix(spelt))}"

    def _up_to_token(self, marker: str) -> str:
        """An added token that is not special has a spelling, and must not be taken for text where it ends one."""
        return "".join(self._token.split(marker)[:2])

    def _named(self, prefix: str, expression: str, attributes: str = "") -> str:
        if (prefix, expression) not in self._names:
            name = f"{prefix}{len(self._names)}"
            self._names[prefix, expression] = name
            self.define(name + attributes, expression)
        return self._names[prefix, expression]
