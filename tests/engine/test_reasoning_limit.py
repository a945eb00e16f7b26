"""The limit on reasoning must act at the same token whether steps overlap or draft tokens are checked."""

import pytest

from forebay.engine.grammar import index_vocabulary
from forebay.engine.reasoning_limit import ReasoningLimit
from tests.engine.simulation import simulate
from tests.support.engines import generate

OPENER, CLOSER, WORD = 1, 2, 3
PROMPT = [WORD] * 8
BUDGET = 6


@pytest.mark.parametrize("settings", [{}, {"overlaps": True}, {"lookup": True}])
@pytest.mark.parametrize("opener", [(), (OPENER,)])
@pytest.mark.parametrize("wanted", range(BUDGET - 2, BUDGET + 3))
def test_reasoning_is_closed_once_by_the_model_or_at_the_limit(settings, opener, wanted):
    def sample(tokens, row):
        output = tokens[len(PROMPT) :]
        if row.allowed:
            return int.from_bytes(row.allowed, "little").bit_length() - 1
        if len(output) < len(opener):
            return OPENER
        return CLOSER if len(output) == len(opener) + wanted and CLOSER not in output else WORD

    engine, backend = simulate(**settings)
    backend.sample = sample
    engine.apply(generate(1, PROMPT, 20, reasoning_limit=ReasoningLimit(BUDGET, opener, (CLOSER,))))
    output = [token for _ in range(30) for update in engine.step() for token in update.tokens]
    reasoning = [*opener, *[WORD] * min(wanted, BUDGET), CLOSER]
    assert output == reasoning + [WORD] * (20 - len(reasoning))


@pytest.mark.parametrize(
    ("written", "forced"),
    [
        ("<|think|>|a|a|a|a", "</|think|>"),
        ("<|think|>a|a|a|a|a", "</|think|>"),
        ("<|think|>|a|a|a|</", "think|>"),
        ("<|think|>|a</|think|>a|a", ""),
        ("<|think|>|a|a|a", ""),
        ("a|a|a|a|a|a|a", ""),
    ],
)
def test_markers_of_several_tokens_count_however_the_model_splits_them(written, forced):
    pieces = ["<", "</", "think", ">", "a", ">a", "a</"]
    vocabulary = index_vocabulary([piece.encode() for piece in pieces])
    limit = ReasoningLimit(4, (0, 2, 3), (1, 2, 3), (b"<think>", b"</think>"))
    output = [pieces.index(piece) for piece in written.split("|")]
    while limit.is_near(len(output)) and (token := limit.forced_token(output, vocabulary)) is not None:
        output.append(token)
    assert "|".join(pieces[token] for token in output) == f"{written}|{forced}".rstrip("|")
