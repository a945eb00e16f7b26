"""The limit on reasoning must act at the same token whether steps overlap or draft tokens are checked."""

import pytest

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
    engine.apply(generate(1, PROMPT, 20, reasoning_limit=ReasoningLimit(BUDGET, opener, CLOSER)))
    output = [token for _ in range(30) for update in engine.step() for token in update.tokens]
    reasoning = [*opener, *[WORD] * min(wanted, BUDGET), CLOSER]
    assert output == reasoning + [WORD] * (20 - len(reasoning))
