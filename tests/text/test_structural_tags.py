"""Structural tags as grammars. Python's `re` says which texts a tag matches."""

import itertools
import json
import random
import re

import pytest

from forebay.engine.grammar import compile_grammar
from forebay.outputs.grammars import Constraint, Grammar
from forebay.serving.resources.grammar_check_worker import define, judge
from tests.text.test_schemas import VOCABULARY

ANY = {"type": "any_text"}
DIGIT = {"type": "json_schema", "json_schema": {"enum": [1]}}


def const(value):
    return {"type": "const_string", "value": value}


def regex(pattern):
    return {"type": "regex", "pattern": pattern}


def sequence(*elements):
    return {"type": "sequence", "elements": elements}


def either(*elements):
    return {"type": "or", "elements": elements}


def tag(begin, content, end):
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def triggered(**flags):
    tags = [tag("<a", DIGIT, ">"), tag("<b", ANY, ">")]
    return {"type": "triggered_tags", "triggers": ["<"], "tags": tags} | flags


def separated(**flags):
    return {"type": "tags_with_separator", "tags": [tag("<", DIGIT, ">")], "separator": "a"} | flags


def grammar_of(format):
    return Grammar.of(Constraint("structural_tag", json.dumps(format), "structural_tag"))


def check(format, pattern, alphabet, longest):
    """Compare every text that the grammar accepts, up to a length, with those that the pattern matches."""

    def accepted(matcher, text):
        if matcher.is_accepting():
            yield text
        for letter in alphabet if len(text) < longest else ():
            if matcher.validate_tokens([ord(letter)]):
                further = matcher.deep_copy()
                further.consume_token(ord(letter))
                yield from accepted(further, text + letter)

    matcher = compile_grammar(VOCABULARY, define(grammar_of(format)))
    assert not matcher.is_error(), matcher.get_error()
    texts = ("".join(each) for length in range(longest + 1) for each in itertools.product(alphabet, repeat=length))
    assert set(accepted(matcher, "")) == set(filter(re.compile(pattern).fullmatch, texts)), format


CALL = "(<a1>|<b[^>]*>)"


@pytest.mark.parametrize(
    ("format", "pattern"),
    [
        (sequence(const("ab"), DIGIT, const("a")), "ab1a"),
        (either(const("a"), DIGIT, {"type": "grammar", "grammar": 'root ::= "<" "b"* ">"'}), "a|1|<b*>"),
        (sequence(const("a"), ANY), "a.*"),
        (sequence(tag("<", ANY, "ab"), DIGIT), "<((?!ab).)*ab1"),
        (tag("<", regex("[ab]+"), "b"), "<[ab]+b"),
        (triggered(), f"([^<]*{CALL})*[^<]*"),
        (triggered(at_least_one=True), f"{CALL}([^<]*{CALL})*[^<]*"),
        (triggered(stop_after_first=True), f"[^<]*{CALL}?"),
        (triggered(at_least_one=True, stop_after_first=True), CALL),
        (tag("1", triggered(), "a"), f"1([^<a]*{CALL})*[^<a]*a"),
        (separated(), "(<1>(a<1>)*)?"),
        (separated(at_least_one=True, stop_after_first=True), "<1>"),
    ],
)
def test_a_tag_accepts_exactly_its_texts(format, pattern):
    free_text = "[^" in pattern or "." in pattern
    check(format, pattern, "<>ab1", longest=5 if free_text else 7)


@pytest.mark.parametrize("seed", range(10))
def test_strings_and_patterns_compose_however_they_overlap(seed):
    rng = random.Random(seed)

    def draw(depth):
        if not depth:
            text = rng.choice(["", "a", "ab", "aba", "b", "a*", "(ab)+", "[ab]?"])
            return (const(text) if re.fullmatch("[ab]*", text) else regex(text)), text
        formats, patterns = zip(*(draw(rng.randrange(depth)) for _ in range(3)), strict=True)
        if rng.random() < 0.5:
            return sequence(*formats), "".join(patterns)
        return either(*formats), f"({'|'.join(patterns)})"

    check(*draw(3), "ab", longest=6)


def test_a_string_stays_text():
    text = '"\\/ @g0 %json <[2]>\n\x7f'
    matcher = compile_grammar(VOCABULARY, define(grammar_of(sequence(const(text), DIGIT))))
    assert matcher.consume_tokens(list(f"{text}1".encode())) and matcher.is_accepting()


@pytest.mark.parametrize(
    ("format", "cause"),
    [
        ({"type": "qwen_xml_parameter"}, "qwen_xml_parameter"),
        (const("a") | {"other": 1}, "unknown field `other`"),
        (sequence(ANY, const("a")), "free text must be last"),
        (triggered(triggers=["<", "<a"]), "exactly one of the triggers"),
        (triggered(triggers=["<", "["]), "no tag begins with the trigger '['"),
        (regex("("), "regex"),
        (tag("<", {"type": "json_schema", "json_schema": "{"}, ">"), "Expecting"),
    ],
)
def test_a_bad_tag_is_refused_with_its_cause(format, cause):
    verdict = judge(VOCABULARY, grammar_of(format))
    assert verdict.field == "structural_tag" and cause in verdict.error
