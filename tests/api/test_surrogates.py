"""Half an emoji in JSON is read as U+FFFD. Python's own parser, which keeps the half, is the reference."""

import asyncio
import codecs
import json
import random

import pytest

from forebay.api.batch.lines import BatchLine, parse
from forebay.api.transport.http import bodies
from forebay.runtime.errors import InvalidRequest

PARTS = [r"\ud83c", r"\uDF0A", r"\uD83D", r"\udc00", r"\udbff", r"\ud7ff", r"\ue000", r"\\", r"\"", r"\n", "ud83c", "é"]


def decode(body):
    return asyncio.run(bodies.decode(body, dict, explain=True))


def test_any_mix_of_halves_pairs_and_backslashes_in_a_body_or_a_batch_line():
    chance = random.Random(0)
    for _ in range(500):
        literal = '"' + "".join(chance.choices(PARTS, k=chance.randrange(8))) + '"'
        expected = json.loads(literal).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        mark = chance.choice([b"", codecs.BOM_UTF8])
        body = f"{{{literal}: [{literal}]}}".encode()
        assert decode(bytearray(mark + body)) == decode(mark + body) == {expected: [expected]}
        line = mark + b'{"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": %b}' % body
        assert json.loads(bytes(parse(BatchLine(1, 0, len(line), line, True)).body)) == {expected: [expected]}


def test_other_faults_are_still_named():
    with pytest.raises(InvalidRequest, match="b holds NaN"):
        decode(bytearray(rb'{"a": "\ud83c", "b": NaN}'))
    with pytest.raises(InvalidRequest, match="not valid JSON"):
        decode(bytearray(rb'{"a": "\ud83c'))


def test_a_clean_body_is_not_searched(monkeypatch):
    monkeypatch.delattr(bodies, "replace_lone_surrogates")
    assert decode(bytearray(rb'{"a": "\ud83c\udf0a"}')) == {"a": "🌊"}


def test_a_chat_gets_the_prompt_that_the_replacement_character_gives(server):
    def prompt_ids(text):
        body = {"messages": [{"role": "user", "content": text}], "max_tokens": 1, "return_token_ids": True}
        return server.http.post("/v1/chat/completions", content=json.dumps(body)).json()["prompt_token_ids"]

    assert prompt_ids("Lunch \ud83c") == prompt_ids("Lunch \ufffd") != prompt_ids("Lunch ")
