"""An answer is detokenized once, and the text that this keeps is charged to the output account."""

import asyncio
import time
import tracemalloc
from dataclasses import replace
from unittest.mock import patch

import pytest

from forebay.config.options import Options
from forebay.outputs.detokenizer import Detokenizer
from forebay.serving.output_text import MIN_TEXT_CHARGE
from forebay.serving.request import Chat, ModelRequest
from forebay.serving.sampling import Sampling
from forebay.serving.startup import open_service
from forebay.serving.supervision.replay import REPLAY_LOG, ReplayLog
from tests.support.in_process import OPTIONS, EngineThread
from tests.support.server import HELLO
from tests.support.tool_templates import THINKING, function

CALL = '<tool_call>\n{"name": "note", "arguments": {"text": "Zürich 🌊"}}\n</tool_call>'
REPLY = f"<think>\nLet me see.\n</think>\n\nHere it is.\n{CALL}\nDone. STOP and more"
TOOL = function("note", text={"type": "string"})
COMMON = {"temperature": 0, "stop": ["STOP"], "max_tokens": 200, "chat_template": THINKING}
BODIES = {
    "/v1/completions": {"prompt": "a", "logprobs": 2},
    "/v1/chat/completions": {"messages": HELLO, "tools": [TOOL], "logprobs": True, "top_logprobs": 2},
    "/v1/responses": {"input": "Hello", "tools": [{"type": "function", **TOOL["function"]}]},
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
def test_each_token_is_detokenized_once(narrow, path, stream):
    expected = narrow.encode(REPLY.removesuffix(" and more"))
    with narrow.replying(REPLY), patch.object(Detokenizer, "push", autospec=True, side_effect=Detokenizer.push) as push:
        response = narrow.http.post(path, json=COMMON | BODIES[path] | {"stream": stream})
    assert response.status_code == 200 and "more" not in response.text
    if path != "/v1/completions":
        assert "reasoning" in response.text and "note" in response.text
    assert [call.args[1] for call in push.call_args_list] == expected
    narrow.wait_until_idle()


@pytest.fixture(scope="module")
def service(fake):
    """A service on the fake model, with `run` for its event loop and `reply` to script its answers."""
    script = []
    opened = open_service(
        str(fake), Options(**OPTIONS, trust_request_chat_template=True), lambda: EngineThread(script=script)
    )
    with asyncio.Runner() as runner:
        service = runner.run(opened.__aenter__())
        service.run = runner.run
        service.reply = lambda text: script.__setitem__(slice(None), service.tokenizer.encode(text, False))
        yield service
        runner.run(opened.__aexit__(None, None, None))


def gist(event):
    return event.output.index, event.token, event.text, event.offset, event.blocks, event.finish


async def all_events(generation):
    return [gist(event) async for event in generation]


def test_the_text_of_an_unread_answer_is_charged_as_it_grows(service):
    account = service.ledger["output"]
    longest = max(range(service.limits.vocab), key=lambda token: len(service.tokenizer.token_bytes(token)))
    sampling = Sampling(n=4, max_tokens=500, logit_bias={longest: 100})

    async def run():
        with await service.submit(ModelRequest(inputs=["a"], task=sampling)) as generation:
            tracemalloc.start()
            try:
                await generation.finished()
                snapshot = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/serving/output*.py")])
            finally:
                tracemalloc.stop()
            held = sum(trace.size for trace in snapshot.traces)
            assert 3 * generation.request.output_bytes < held <= account.used < 2 * held
        await service.engine.wait_until_applied()
        assert account.used == 0

    service.run(run())


@pytest.mark.parametrize("stop", [[], ["STOP"], ["Zürich 🌊!"]], ids=["no stop", "a stop", "a stop that only begins"])
@pytest.mark.parametrize("room", [0, MIN_TEXT_CHARGE])
def test_an_answer_is_the_same_when_there_is_no_room_for_its_text(service, stop, room, monkeypatch):
    account = service.ledger["output"]
    # Text is also declined while its room is on loan to the KV pool, and the loan's size follows a timer.
    monkeypatch.setattr(account, "_loan_fits", lambda: True)
    service.reply("<think>\n" + "Zürich 🌊 " * 80 + REPLY)
    request = ModelRequest(inputs=[Chat(HELLO, template=THINKING)], task=Sampling(max_tokens=700, seed=0, stop=stop))

    async def answer(room):
        """Return the streamed events, and the bytes that their text was charged."""
        with await service.submit(request) as generation:
            await generation.start()
            with account.force(0 if room is None else account.largest - account.used - room):
                before = account.used
                events = await all_events(generation)
                assert [gist(event) for event in generation.outputs[0].events()] == events
                charged = account.used - before
        await service.engine.wait_until_applied()
        return events, charged

    expected, wanted = service.run(answer(None))
    assert wanted > room
    assert service.run(answer(room)) == (expected, room)


@pytest.mark.parametrize("stop", [[], ["STOP"]], ids=["no stop", "a stop"])
@pytest.mark.parametrize("read", [0, 30])
def test_kept_text_gives_way_to_a_request_that_needs_its_room(service, read, stop):
    account = service.ledger["output"]
    service.reply("<think>\n" + "Zürich 🌊 " * 80 + REPLY)
    request = ModelRequest(inputs=[Chat(HELLO, template=THINKING)], task=Sampling(max_tokens=700, seed=0, stop=stop))

    async def run():
        with await service.submit(request) as slow, await service.submit(request) as other:
            await slow.finished()
            expected = [gist(event) for event in slow.outputs[0].events()]
            events = [gist(await anext(slow)) for _ in range(read)]
            size = slow.request.output_bytes
            assert account.used > size
            with account.force(account.limit - 2 * size):
                assert await asyncio.wait_for(all_events(other), 60) == expected
                assert account.used == account.limit
            assert events + await all_events(slow) == expected
        await service.engine.wait_until_applied()

    service.run(run())


def test_no_text_is_kept_while_a_request_waits_for_room(service):
    account = service.ledger["output"]
    service.reply("Zürich 🌊 " * 80)

    async def run():
        with await service.submit(ModelRequest(inputs=["a"], task=Sampling(max_tokens=200))) as generation:
            with await account.reserve(account.limit // 4):
                waiting = asyncio.create_task(account.reserve(account.largest))
                await generation.finished()
                assert account.used == account.limit // 4 + generation.request.output_bytes
            (await waiting).release()
        await service.engine.wait_until_applied()

    service.run(run())


@pytest.mark.parametrize("given", [1, 25, None], ids=["one event", "many", "all"])
def test_a_replayed_answer_has_the_same_text_though_it_came_before_any_charge(service, given):
    service.reply(REPLY)
    request = ModelRequest(inputs=[Chat(HELLO, template=THINKING)], task=Sampling(max_tokens=200, stop=["STOP"]))

    async def answer(log, limit=None):
        token = REPLAY_LOG.set(log)
        with await service.submit(request) as generation:
            REPLAY_LOG.reset(token)
            events = []
            async for event in generation:
                events.append(gist(event))
                if len(events) == limit:
                    break
            return events

    first = ReplayLog("nonce", 0)
    service.run(answer(first, given))
    replayed = service.run(answer(ReplayLog("nonce", 0, [first.take()])))
    assert replayed == service.run(answer(None)) and replayed[-1][-1] == "stop"


def test_a_deadline_adds_one_event_with_the_text_that_was_held_back(service):
    service.reply("one two three four")
    request = ModelRequest(inputs=["a"], task=Sampling(max_tokens=200, stop=["two three four five"]))
    given = len(service.tokenizer.encode("one two", False))

    async def run():
        log = ReplayLog("nonce", 0)
        REPLAY_LOG.set(log)
        with await service.submit(request) as generation:
            before = [gist(await anext(generation)) for _ in range(given)]
        REPLAY_LOG.set(ReplayLog("nonce", 0, [log.take()]))
        with await service.submit(replace(request, deadline=time.monotonic())) as generation:
            *events, last = [event async for event in generation]
            assert list(map(gist, events)) == before
            assert (last.token, last.text, last.finish) == (None, "two", "time")
            assert "".join(last.output.texts()) == "one two"
        REPLAY_LOG.set(None)

    service.run(run())
