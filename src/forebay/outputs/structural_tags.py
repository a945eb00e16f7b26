"""Translates a structural tag into Lark. The JSON format is xgrammar's, which composes a grammar from smaller ones.

The lexer takes the longest match and never goes back, so neighbouring strings and patterns become one lexeme.
"""

import json
from itertools import groupby
from typing import Annotated, Any

import msgspec
from llguidance import regex_to_lark
from msgspec import Meta, Struct

from forebay.outputs.grammars import Constraint, Grammar, Kind
from forebay.outputs.lark import EMPTY, Rules, any_of, quoted


class _Node(Struct, tag_field="type", forbid_unknown_fields=True):
    pass


class ConstString(_Node, tag="const_string"):
    value: str


class Regex(_Node, tag="regex"):
    pattern: str


class JsonSchema(_Node, tag="json_schema"):
    json_schema: dict[str, Any] | bool | str


class Ebnf(_Node, tag="grammar"):
    grammar: str


class AnyText(_Node, tag="any_text"):
    pass


class Concat(_Node, tag="sequence"):
    elements: "Annotated[list[Format], Meta(min_length=1)]"


class Or(_Node, tag="or"):
    elements: "Annotated[list[Format], Meta(min_length=1)]"


class Tag(_Node, tag="tag"):
    begin: str
    content: "Format"
    end: str


class TriggeredTags(_Node, tag="triggered_tags"):
    """Free text, in which each trigger must go on to become one of the tags that begin with it."""

    triggers: Annotated[list[Annotated[str, Meta(min_length=1)]], Meta(min_length=1)]
    tags: Annotated[list[Tag], Meta(min_length=1)]
    at_least_one: bool = False
    stop_after_first: bool = False


class TagsWithSeparator(_Node, tag="tags_with_separator"):
    tags: Annotated[list[Tag], Meta(min_length=1)]
    separator: str
    at_least_one: bool = False
    stop_after_first: bool = False


Format = ConstString | Regex | JsonSchema | Ebnf | AnyText | Concat | Or | Tag | TriggeredTags | TagsWithSeparator


def translate(constraint: Constraint, part_prefix: str) -> Grammar:
    """Return a grammar whose parts are the tag's schemas and grammars. Raise ValueError if the tag is invalid."""
    try:
        root = msgspec.json.decode(constraint.source, type=Format)
    except msgspec.DecodeError as error:
        raise ValueError(str(error)) from None
    rules = Rules({}, part_prefix)
    return rules.grammar(_Translator(rules, constraint).expression(root, end=""))


class _Translator:
    """Each expression matches a format and then `end`, the string that closes the tag around it, if there is one."""

    def __init__(self, rules: Rules, constraint: Constraint) -> None:
        self._rules = rules
        self._constraint = constraint

    def expression(self, format: Format, end: str) -> str:
        if pattern := _pattern(format):
            return self._rules.lexeme(f"{pattern} {quoted(end)}")
        match format:
            case JsonSchema(schema):
                source = schema if isinstance(schema, str) else json.dumps(schema, ensure_ascii=False)
                return f"{self._part('json_schema', source)} {quoted(end)}"
            case Ebnf(source):
                return f"{self._part('grammar', source)} {quoted(end)}"
            case Or(elements):
                return self._rules.rule(any_of(self.expression(element, end) for element in elements))
            case Concat(elements):
                return self._concat(elements, end)
            case Tag():
                return f"{self._tag(format, format.begin)} {quoted(end)}"
            case TriggeredTags():
                return self._triggered(format, end)
            case TagsWithSeparator():
                tag = self._any_tag(format.tags)
                more = EMPTY if format.stop_after_first else f"({quoted(format.separator)} {tag})*"
                return f"({tag} {more}){'' if format.at_least_one else '?'} {quoted(end)}"
            case _:
                return self._text([], end)

    def _part(self, kind: Kind, source: str) -> str:
        return self._rules.part(Constraint(kind, source, self._constraint.field, self._constraint.strict))

    def _concat(self, elements: list[Format], end: str) -> str:
        if any(map(_is_open_ended, elements[:-1])):
            raise ValueError("free text must be last in its sequence, or in a tag whose end closes it")
        runs: list[Format] = []
        for is_regular, group in groupby(elements, lambda element: bool(_pattern(element))):
            run = list(group)
            runs += [Concat(run)] if is_regular else run
        *first, last = runs
        return " ".join([*(self.expression(each, "") for each in first), self.expression(last, end)])

    def _tag(self, tag: Tag, begin: str) -> str:
        return self._concat([ConstString(begin), tag.content], tag.end)

    def _any_tag(self, tags: list[Tag], trigger: str = "") -> str:
        """One of the tags, without the trigger that begins them."""
        return self._rules.rule(any_of(self._tag(tag, tag.begin.removeprefix(trigger)) for tag in tags))

    def _triggered(self, format: TriggeredTags, end: str) -> str:
        triggers = format.triggers
        for tag in format.tags:
            if sum(map(tag.begin.startswith, triggers)) != 1:
                raise ValueError(f"the tag {tag.begin!r} must begin with exactly one of the triggers")
        stops = [*triggers, end] if end else triggers
        alternatives = []
        for trigger in triggers:
            tags = [tag for tag in format.tags if tag.begin.startswith(trigger)]
            if not tags:
                raise ValueError(f"no tag begins with the trigger {trigger!r}")
            alternatives.append(f"{self._rules.through(trigger, stops)} {self._any_tag(tags, trigger)}")
        text_and_tag = self._rules.rule(any_of(alternatives))
        first = self._any_tag(format.tags) if format.at_least_one else EMPTY
        if not format.stop_after_first:
            return f"{first} {text_and_tag}* {self._text(triggers, end)}"
        if format.at_least_one:
            return f"{first} {quoted(end)}"
        return any_of([f"{text_and_tag} {quoted(end)}", self._text(triggers, end)])

    def _text(self, stops: list[str], end: str) -> str:
        return self._rules.through(end, stops) if end else self._rules.text(stops)


def _pattern(format: Format) -> str | None:
    """Return the format as the expression of one lexeme, if it is made only of strings and regular expressions."""
    match format:
        case ConstString(value):
            return quoted(value)
        case Regex(pattern):
            return f"/{regex_to_lark(pattern, use_ascii='d')}/"
        case Concat(elements) | Or(elements):
            patterns = list(filter(None, map(_pattern, elements)))
            if len(patterns) == len(elements):
                return any_of(patterns) if isinstance(format, Or) else " ".join(patterns)
    return None


def _is_open_ended(format: Format) -> bool:
    """Whether the format may finish in free text, which would take in whatever was meant to follow it."""
    match format:
        case Concat(elements):
            return _is_open_ended(elements[-1])
        case Or(elements):
            return any(map(_is_open_ended, elements))
        case Tag():
            return not format.end and _is_open_ended(format.content)
        case TriggeredTags():
            return not (format.at_least_one and format.stop_after_first)
    return isinstance(format, AnyText)
