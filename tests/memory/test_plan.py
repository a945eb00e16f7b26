import re

import pytest

from forebay.errors import StartupError
from forebay.memory.plan import RUNTIME, Footprint, choose_budget, plan_memory
from forebay.memory.sizes import parse_size

MIB = 2**20
FOOTPRINT = Footprint(weights=200 * MIB, workspace=20 * MIB, page=MIB, page_tokens=32)
FIXED = RUNTIME + 220 * MIB


@pytest.mark.parametrize(
    ("text", "size"),
    [("4GiB", 2**32), (" 4 gib ", 2**32), ("4G", 2**32), ("4Gi", 2**32), ("1.5GB", 15 * 10**8), ("4096", 4096)],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "lots", "-1GiB", "1,5GB", "4GiBs", "50%", "9" * 400, "9999TiB"])
def test_a_budget_that_is_no_size_or_is_not_there_is_refused(text):
    with pytest.raises(StartupError, match="--memory"):
        choose_budget(text)


def test_the_pool_gets_the_rest_and_the_context_shrinks_to_fit_it():
    plan = plan_memory(FIXED + 100 * MIB + 5, FOOTPRINT, 2048, None)
    assert (plan.pages, plan.max_model_len) == (100, 2048)
    assert plan_memory(FIXED + 10 * MIB, FOOTPRINT, 2048, None).max_model_len == 320


@pytest.mark.parametrize(("budget", "length"), [(FIXED + 10 * MIB, 321), (FIXED, None), (1, 100)])
def test_a_refusal_names_a_budget_that_works(budget, length):
    with pytest.raises(StartupError) as caught:
        plan_memory(budget, FOOTPRINT, 2048, length)
    advice = parse_size(re.search(r"--memory (\w+)", str(caught.value))[1])
    assert plan_memory(advice, FOOTPRINT, 2048, length).max_model_len == (length or 2048)


def test_a_length_beyond_the_model_is_refused():
    with pytest.raises(StartupError, match="2048 positions"):
        plan_memory(2**32, FOOTPRINT, 2048, 2049)
