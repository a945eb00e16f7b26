"""The page, in Chromium, against real servers."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

from tests.support.browser import chromium, visiting
from tests.support.repository import Folder, parameters
from tests.support.server import ENDLESS, EXACT, refusal, serving, until

MARKUP = "<img src=x onerror=alert(1)><b>&amp;"
HURRY = "const wait = setTimeout; window.setTimeout = (then, ms) => wait(then, ms / 10);"
"""The page asks for the status ten times as often."""
CUT_OFF = """() => {
  const overflows = (each) => each.scrollWidth > each.clientWidth + 1 || each.scrollHeight > each.clientHeight + 1;
  const named = document.querySelectorAll(".choice, .choice span, .name, .graph, .node, .node b, th, .card header");
  return [...named].filter(overflows).map((each) => each.textContent);
}"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, server):
    with visiting(browser, server.url) as page:
        page.evaluate(HURRY + "0")
        yield page


def say(page, text, most=None):
    """Returns the request that the page made."""
    if most:
        page.locator("#settings").evaluate("settings => settings.open = true")
        page.get_by_label("Temperature").fill("0")
        page.get_by_label("Most tokens").fill(str(most))
    with page.expect_request("**/completions") as asked:
        page.get_by_label("Message").fill(text)
        page.get_by_label("Message").press("Enter")
    return asked.value.post_data_json


def assert_nothing_is_cut_off(page):
    for width in (1280, 390, 360):
        page.set_viewport_size({"width": width, "height": 700})
        page.evaluate("new Promise(requestAnimationFrame)")  # The page handles a resize before its next frame.
        assert page.evaluate(CUT_OFF) == []
        assert page.evaluate("document.documentElement.scrollWidth") == width


def adding(page, **fields):
    """To the page's requests, to steer a model whose weights are random."""
    page.route(
        "**/completions", lambda route: route.continue_(post_data=json.dumps(route.request.post_data_json | fields))
    )


def box(page, selector):
    return page.locator(selector).bounding_box()


def test_the_status_agrees_with_the_metrics(server):
    for _ in range(2):
        server.complete([7] * 100)
    server.wait_until_idle()
    status = server.http.get("/status").json()
    [model], [memory] = status["languages"], status["memory"]
    assert model["generated_tokens"] == server.metric("generation_tokens_total")
    assert model["cached_tokens"] == server.metric("prefix_cache_hits_total") >= 96
    assert model["first_token"][-1] == [None, server.metric("time_to_first_token_seconds_count")]
    assert memory["parts"]["cache"] == server.metric("forebay:memory_used_bytes", account="kv") > 0
    assert memory["parts"]["weights"] == server.metric("forebay:memory_planned_bytes", account="weights")
    assert memory["parts"]["weights"] < status["models"][0]["used_bytes"] < sum(memory["parts"].values())
    assert sum(memory["parts"].values()) < memory["budget"] == 4 << 30
    assert "default-src 'none'" in server.http.get("/").headers["content-security-policy"]


def test_a_chat_is_the_models_and_moves_the_charts(page, server):
    expect(page.get_by_role("status")).to_have_text("Serving")
    expect(page.locator(".total")).to_contain_text("of 4 GiB")
    expect(page.locator("#repository")).to_be_hidden()
    messages = say(page, "Hello", most=12)["messages"]
    expect(page.locator(".assistant small")).to_contain_text("12 tokens")
    expect(page.locator(".chart", has_text="Latency").locator(".headline")).to_contain_text(re.compile(r"\d m?s"))
    expect(page.locator(".chart", has_text="Throughput").locator(".line")).to_have_attribute(
        "d", re.compile(r",\d\d?\.")
    )
    reply = server.chat(messages, max_tokens=12).choices[0].message.content
    assert page.locator(".answer").text_content() == reply
    assert say(page, "More")["messages"][1:] == [
        {"role": "assistant", "content": reply},
        {"role": "user", "content": "More"},
    ]
    page.locator(".plot").first.hover()
    expect(page.locator(".cursor")).to_have_count(4)
    page.locator("#charts").press("End")
    expect(page.locator(".cursor")).to_have_count(0)
    page.locator("#charts").press("Home")
    expect(page.locator("#moment")).to_contain_text("s ago")
    before, after = [[1, 5], [2, 5], [None, 5]], [[1, 6], [2, 10], [None, 10]]
    median = "async readings => (await import('./page/history.js')).quantile(0.5, ...readings)"
    assert page.evaluate(median, [before, after]) == 1 + 1.5 / 4


def test_a_stream_can_be_stopped_a_refusal_is_shown_and_output_stays_text(page, server):
    aborted = server.metric("request_success_total", finished_reason="abort")
    adding(page, ignore_eos=True)
    say(page, "Hello")
    expect(page.locator(".answer")).not_to_be_empty()
    page.get_by_label("Message").press("Escape")
    expect(page.locator(".assistant small")).to_have_text("Stopped")
    until(lambda: server.metric("request_success_total", finished_reason="abort") == aborted + 1)

    page.get_by_role("button", name="Clear").click()
    adding(page, min_tokens=10**6)
    say(page, "Too much", most=10**6)
    expect(page.locator(".assistant .error")).to_contain_text("maximum context length")
    expect(page.get_by_label("Message")).to_have_value("Too much")

    adding(page, guided_choice=[MARKUP])
    assert len(say(page, MARKUP, most=100)["messages"]) == 1
    expect(page.locator(".answer").last).to_have_text(MARKUP)
    expect(page.locator(".user").last).to_have_text(MARKUP)
    assert not page.locator("#turns img, #turns b").count()


def test_a_double_click_only_sends_and_an_invalid_setting_does_not_block_stop(page):
    held = []
    page.route("**/completions", lambda route: held.append(route))
    page.get_by_label("Message").fill("Hello")
    page.get_by_role("button", name="Send").dblclick()
    page.get_by_text("Settings").click()
    page.get_by_label("Temperature").fill("-1")
    page.get_by_label("Message").fill("A draft")
    expect(page.locator(".assistant")).to_have_attribute("aria-busy", "true")
    page.get_by_role("button", name="Stop").dblclick()
    expect(page.locator(".assistant small")).to_have_text("Stopped")
    expect(page.get_by_label("Message")).to_have_value("A draft")
    assert len(held) == 1
    held[0].abort()


@pytest.mark.parametrize(("width", "height", "least"), [(1280, 800, 500), (844, 390, 250), (568, 320, 180)])
def test_the_chat_fills_the_screen_and_no_more(page, width, height, least):
    page.set_viewport_size({"width": width, "height": height})
    page.get_by_role("button", name="Chat with").click()
    assert box(page, "#turns")["height"] >= least
    for _ in ("settings closed", "settings open"):
        for part in ("#speaker", "#turns", "#message", "#send"):
            expect(page.locator(part)).to_be_in_viewport(ratio=1)
        page.get_by_text("Settings").click()


def test_an_engines_fault_is_shown_while_it_lasts(page):
    """The fault is put into a real status, since a restart may be over between two polls."""
    page.route("**/status", lambda route: route.fulfill(json=route.fetch().json() | {"fault": MARKUP}))
    expect(page.get_by_role("status")).to_have_text("Engine down")
    expect(page.get_by_role("alert")).to_have_text(MARKUP)
    page.unroute_all(behavior="wait")
    expect(page.get_by_role("status")).to_have_text("Serving")
    expect(page.get_by_role("alert")).to_be_hidden()


def test_several_models_are_listed_and_the_chosen_one_loads_and_answers(browser, tiny, tmp_path):
    first, second = (f"an-organization/A-Model-With-A-Very-Long-Name-{size}-Instruct-2507" for size in ("1B", "30B"))
    config = tmp_path / "forebay.toml"
    config.write_text(f"""
        [models]
        "{first}" = {{model = "{tiny}", on_demand = true}}
        "{second}" = {{model = "{tiny}", on_demand = true, aliases = ["{MARKUP}"], max_num_seqs = 1, max_queued = 0}}
        broken = {{model = "{tmp_path}/absent", on_demand = true}}
    """)
    with (
        serving("--config", config, "--threads", 1, "--memory", "4GiB", *EXACT) as server,
        visiting(browser, server.url) as page,
    ):
        page.evaluate(HURRY + "0")
        rows = page.locator("#listed li")
        expect(rows.locator(".state")).to_have_text(["Not loaded"] * 3)
        expect(rows.nth(1)).to_contain_text(f"also named {MARKUP}")
        page.get_by_role("button", name="Chat with broken").click()
        say(page, "Hello")
        expect(rows.nth(2).locator(".error")).to_contain_text("absent")
        page.get_by_label("Model to talk to").select_option(second)
        expect(page.locator("#playground .choice span")).to_have_text(second)
        assert say(page, "Hello", most=3)["model"] == second
        expect(page.locator(".assistant small").last).to_contain_text(re.compile(f"3 tokens.*{second}"))
        expect(rows.locator(".state")).to_have_text(["Not loaded", "Ready", "Failed to load"])
        expect(rows.locator(".size")).to_have_text(["\u2013", re.compile(r"\d MiB"), "\u2013"])
        expect(page.locator(".legend")).to_contain_text(re.compile(r"Loaded models [\d.]+ MiB"))

        expect(page.locator("#refusals")).to_be_hidden()
        with server.http.stream("POST", "/v1/completions", json=ENDLESS | {"model": second, "stream": True}):
            for _ in range(2):
                refusal(server.http.post("/v1/completions", json={"model": second, "prompt": "Hi"}), 429)
        expect(page.locator("#refusals")).to_have_text("2 requests refused (429)")
        expect(page.locator(".chart", has_text="Queue").locator(".rose .line")).to_have_attribute(
            "d", re.compile(r",\d\d?\.")
        )
        assert server.metric("forebay:requests_refused_total") == 2
        assert_nothing_is_cut_off(page)


def test_a_guarded_pipeline_shows_where_requests_wait_until_its_server_has_gone(browser, tmp_path):
    folder, limits = Folder(tmp_path), parameters(max_requests_in_flight=4, max_inflight_requests=3)
    folder.python("slow")
    folder.python(MARKUP, inputs="X:INT32:-1 Z:INT32:-1")
    folder.ensemble("line", "slow X=X > Y=half", "JOIN X=half Z=X > Y=Y", config=limits)
    folder.write("line/config.pbtxt", (tmp_path / "line/config.pbtxt").read_text().replace("JOIN", MARKUP))
    folder.write("broken/config.pbtxt", "nonsense")
    with (
        serving("--model-repository", tmp_path, "--keep-going", "--api-key", "sesame") as server,
        visiting(browser, server.url, viewport={"width": 360, "height": 700}, color_scheme="dark") as page,
        ThreadPoolExecutor(9) as pool,
    ):
        page.evaluate(HURRY + "0")
        server.http.headers["Authorization"] = "Bearer sesame"
        for key, told in (("wrong", 0), (" sesame ", 1)):
            expect(page.get_by_label("API key")).to_be_focused()
            expect(page.get_by_role("alert")).to_have_text(["The server refused that key."] * told)
            page.keyboard.type(f"{key}\n")
        nodes = page.locator(".node")
        expect(nodes.locator("b")).to_have_text(["Queue", "slow", MARKUP, "Response"])
        assert page.locator(".edge").count() == 4 and not page.locator("main img").count()
        expect(page.locator("tr", has_text="broken")).to_contain_text("config.pbtxt")
        expect(page.locator("#playground")).to_be_hidden()
        expect(page.locator(".legend")).to_contain_text("Repository inputs and outputs")
        with folder.shut("slow"):
            answers = [pool.submit(server.post, "/v2/models/line/generate", X=[n]) for n in range(9)]
            expect(nodes.nth(0)).to_contain_text("4 of 4 admitted5 queued")
            expect(nodes.nth(1)).to_contain_text(re.compile("1 running.*2 queued, 1 held"))
            expect(page.locator(".pipeline figcaption")).to_contain_text("Most requests wait to be admitted")
            nodes.nth(1).press("Enter")
            expect(page.locator("#subject :checked")).to_have_text("slow v1")
            assert_nothing_is_cut_off(page)
            server.process.terminate()
            expect(page.get_by_role("status")).to_have_text("Stopping")
        assert [answer.result()["Y"] for answer in answers] == list(range(9))
        expect(page.get_by_role("status")).to_have_text("Unreachable")
