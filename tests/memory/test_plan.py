import random
import re

import pytest
from msgspec.structs import replace

from forebay.config.sizes import parse_size
from forebay.memory import machine
from forebay.memory.gpu import GpuPlan
from forebay.memory.kv_layout import KvLayout
from forebay.memory.limits import MIB, TEXT_PER_TOKEN
from forebay.memory.machine import choose_budget
from forebay.memory.plan import MATCHER_BYTES_PER_TOKEN, PAGE_RECORD_BYTES, Footprint, PlanInputs, plan_memory
from forebay.runtime.errors import StartupError

LAYOUT = KvLayout(page_tokens=32, step_tokens=512)
FOOTPRINT = Footprint(weights=200 * MIB, workspace=20 * MIB, starting=210 * MIB, page=MIB, layout=LAYOUT)
INPUTS = PlanInputs(FOOTPRINT, runtime=150 * MIB)


def random_inputs(rng):
    weights = rng.randint(1, 9000) * MIB
    cache = rng.choice([0, 64 * MIB, 512 * MIB])
    footprint = Footprint(weights, rng.randint(1, 99) * MIB, max(weights, 336 * MIB), rng.randint(5, 999) << 12, LAYOUT)
    adapters = (lambda length: {"adapters": cache, "loading": 999 * length}) if cache else lambda _: {}
    return PlanInputs(footprint, rng.randint(100, 400) * MIB, rng.random() < 0.5, adapters)


def test_the_image_cache_comes_out_of_the_budget_as_a_workspace_would():
    def plan(**sizes):
        return plan_memory(1024 * MIB, PlanInputs(replace(FOOTPRINT, **sizes), 150 * MIB), 2048, None)

    with_images = plan(image_cache=64 * MIB)
    assert with_images.pages == plan(workspace=FOOTPRINT.workspace + 64 * MIB).pages < plan().pages
    assert re.search(r"image cache +64 MiB", str(with_images)) and "image cache" not in str(plan())
    assert with_images.inputs.footprint.after(FOOTPRINT).image_cache == 64 * MIB


@pytest.mark.parametrize(
    ("text", "size"),
    [("4GiB", 2**32), (" 4 gib ", 2**32), ("4G", 2**32), ("4Gi", 2**32), ("1.5GB", 15 * 10**8), ("4096", 4096)],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "lots", "-1GiB", "1,5GB", "4GiBs", "101%", "%", "9" * 400, "9999TiB"])
def test_a_budget_that_is_no_size_or_is_not_there_is_refused(text):
    with pytest.raises(StartupError, match="--memory"):
        choose_budget(text)


def test_a_percentage_is_of_the_whole_and_the_default_of_what_is_free(monkeypatch, caplog):
    monkeypatch.setattr(machine, "usable_memory", lambda: 1000 * MIB)
    monkeypatch.setattr(machine, "free_memory", lambda: 500 * MIB)
    assert (choose_budget(" 12.5 %"), choose_budget(None), caplog.text) == (125 * MIB, 400 * MIB, "")
    assert choose_budget("90%") == 900 * MIB and "only 500 MiB is free" in caplog.text


@pytest.mark.parametrize("seed", range(60))
def test_a_plan_adds_up_and_a_refusal_names_flags_that_work(seed):
    rng = random.Random(seed)
    inputs = random_inputs(rng)
    context = 2 ** rng.randint(8, 17)
    budget = inputs.footprint.weights + rng.randint(0, 3000) * MIB
    length = rng.choice([None, context, context // 3])
    try:
        plan = plan_memory(budget, inputs, context, length)
    except StartupError as error:
        if shorter := re.search(r"--max-model-len (\d+)", str(error)):
            assert plan_memory(budget, inputs, context, int(shorter[1])).fits
        budget = parse_size(re.search(r"--memory (\w+)", str(error))[1])
        plan = plan_memory(budget, inputs, context, length)
        assert plan.max_model_len == (length or context)
    limits = plan.limits
    left = budget - sum(plan.fixed.values()) - sum(limits.accounts.values()) - plan.pages * plan.page_bytes
    assert 0 <= left < plan.page_bytes and plan.pages * 32 >= plan.max_model_len
    assert limits.accounts.items() >= inputs.adapters(plan.max_model_len).items()
    text = TEXT_PER_TOKEN * plan.max_model_len
    assert limits.text >= text and limits.body >= 3 * text - 1 and (not inputs.grpc or limits.message >= text)


def test_the_context_shrinks_to_the_longest_that_fits():
    longest = plan_memory(640 * MIB, INPUTS, 8192, None).max_model_len
    assert 32 < longest < 8192
    with pytest.raises(StartupError, match=r"weights 200 MiB.*set --max-model-len"):
        plan_memory(640 * MIB, INPUTS, 8192, longest + 1)


@pytest.mark.parametrize("on_gpu", [False, True])
def test_sliding_windows_give_a_longer_context_in_the_same_budget(on_gpu):
    """Both models have seven layers. In the second, six have a window of 512 tokens."""

    def plan(windows):
        layout = KvLayout(32, 512, windows)
        page = 7 * 128 * 1024 // len(windows)
        gpu = GpuPlan("card", 328 * MIB, runtime=0, weights=0, workspace=0, graphs=0, page=page, layout=layout)
        footprint = replace(FOOTPRINT, page=0 if on_gpu else page, layout=layout, gpu=gpu if on_gpu else None)
        return plan_memory((4096 if on_gpu else 800) * MIB, PlanInputs(footprint, 150 * MIB), 2**17, None)

    full = plan((None,))
    windowed = plan((None, *[512] * 6))
    assert windowed.max_model_len > 3 * full.max_model_len
    assert windowed.request_pages == -(-windowed.max_model_len // 32) + 6 * (16 + 17) <= windowed.pages


@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_recurrent_state_takes_its_pages_from_the_context_and_is_named(on_gpu):
    def plan(state_pages):
        layout = KvLayout(32, 512, state_pages=state_pages)
        gpu = GpuPlan("card", 328 * MIB, runtime=0, weights=0, workspace=0, graphs=0, page=MIB, layout=layout)
        footprint = replace(FOOTPRINT, page=0 if on_gpu else MIB, layout=layout, gpu=gpu if on_gpu else None)
        return plan_memory((4096 if on_gpu else 800) * MIB, PlanInputs(footprint, 150 * MIB), 2**17, None)

    hybrid = plan(50)
    assert hybrid.request_pages == -(-hybrid.max_model_len // 32) + 50 == hybrid.pages
    assert re.search(r"Recurrent state: 50(\.\d)? MiB", str(hybrid)) and "state" not in str(plan(0))
    with pytest.raises(StartupError, match=r"a recurrent state 50\d MiB"):
        plan(500)


def windowed_plan(windows):
    footprint = replace(FOOTPRINT, page=4096, layout=KvLayout(32, 2048, windows))
    return plan_memory(2**31, PlanInputs(footprint, 150 * MIB), 32_768, None)


@pytest.mark.parametrize(("windows", "held"), [((None,), 1024), ((512,), 17), ((None, 512, 512), 1024 + 2 * 17)])
def test_the_pages_that_a_request_holds_while_it_decodes_pay_for_its_matcher(windows, held):
    slack = windowed_plan(windows).page_bytes - 4096 - PAGE_RECORD_BYTES
    assert (slack - 1) * held < 32_768 * MATCHER_BYTES_PER_TOKEN <= slack * held


@pytest.mark.parametrize("windows", [(None,), (512,), (None, *[512] * 6)], ids=str)
def test_blocks_count_the_tokens_that_the_plan_prints(windows):
    plan = windowed_plan(windows)
    assert plan.blocks(plan.request_pages) * 32 == 32_768
    assert f" {plan.blocks(plan.pages) * 32:,} tokens" in str(plan)


def test_the_first_compile_must_fit_too():
    tiny = Footprint(weights=MIB, workspace=MIB, starting=336 * MIB, page=4096, layout=LAYOUT)
    with pytest.raises(StartupError, match="compiling and loading peak at 486 MiB"):
        plan_memory(400 * MIB, PlanInputs(tiny, 150 * MIB), 64, None)


def test_a_length_beyond_the_model_is_refused():
    with pytest.raises(StartupError, match="2048 positions"):
        plan_memory(2**32, INPUTS, 2048, 2049)
