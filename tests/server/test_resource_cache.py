"""The cache of grammars and adapters, without a server."""

import asyncio
import random
from contextlib import ExitStack, closing, nullcontext
from itertools import count
from types import SimpleNamespace

import pytest

from forebay.inputs.formats.reasoning import NO_REASONING
from forebay.inputs.formats.tool_calls import HERMES, LLAMA, MISTRAL, PYTHONIC, QWEN_CODER
from forebay.inputs.tools import read_tools
from forebay.memory.ledger import Ledger
from forebay.memory.limits import MODEL_ACCOUNTS
from forebay.outputs.grammars import Constraint, Grammar, Verdict
from forebay.outputs.reply_format import ReplyFormat
from forebay.serving.resources import grammar_check
from forebay.serving.resources.cache import MAX_OVERTAKES, Resource, ResourceCache
from forebay.serving.resources.grammars import Grammars

CAPACITY = 10_000


def fake_engine():
    sent = []
    return SimpleNamespace(
        sent=sent,
        send=sent.extend,
        on_restart=[],
        on_report=[],
        new_id=count().__next__,
        uploading=lambda _: nullcontext(),
        after_commands=lambda callback: callback(),
    )


def smallest_ledger():
    return Ledger({name: MODEL_ACCOUNTS[name].of(0, 0) for name in ("vetting", "grammars")}, 0, None)


def regex(source):
    return Grammar.of(Constraint("regex", source, "regex"))


async def settle():
    for _ in range(8):
        await asyncio.sleep(0)


class Clients:
    def __init__(self):
        self.account = Ledger({"cache": CAPACITY}, 0, None)["cache"]
        self.cache = ResourceCache(self.account, fake_engine(), 1 / 4)

    async def ask(self, key, size):
        async def load(metadata, id):
            return id

        held = ExitStack()
        task = asyncio.create_task(self.cache.pin(Resource(key, size, None, load), held))
        await settle()
        return SimpleNamespace(served=task.done, leave=lambda: (task.cancel(), held.close()))


@pytest.mark.parametrize("size", [300, 625, 1000, 2500, 7500])
def test_a_small_entry_waits_neither_for_pinned_nor_for_waiting_large_ones(size):
    async def run():
        clients = Clients()
        large = [await clients.ask(("large", number), size) for number in range(40)]
        assert not large[-1].served()
        for number in range(3 * MAX_OVERTAKES):
            small = [await clients.ask((name, number % 7), 100) for name in "ab"]
            assert all(each.served() for each in small)
            for each in small:
                each.leave()

    asyncio.run(run())


@pytest.mark.parametrize("size", [6000, CAPACITY])
@pytest.mark.parametrize("keys", [1, 1000])
def test_a_stream_of_other_requests_does_not_starve_a_large_entry(size, keys):
    async def run():
        clients = Clients()
        others = [await clients.ask(number % keys, 5000 // min(keys, 10)) for number in range(10)]
        large = await clients.ask("large", size)
        assert not large.served()
        for number in range(10, MAX_OVERTAKES + 30):
            others.append(await clients.ask(number % keys, 5000 // min(keys, 10)))
            others.pop(0).leave()
        await settle()
        assert large.served()

    asyncio.run(run())


def test_requests_for_two_entries_that_do_not_fit_together_run_in_batches():
    async def run():
        clients = Clients()
        first = await clients.ask("a", 6000)
        pairs = [(await clients.ask("b", 6000), await clients.ask("a", 6000)) for _ in range(10)]
        assert all(a.served() and not b.served() for b, a in pairs)
        for request in (first, *(a for _, a in pairs)):
            request.leave()
        await settle()
        assert all(b.served() for b, _ in pairs)

    asyncio.run(run())


@pytest.mark.parametrize("seed", range(5))
def test_random_requests_stay_in_the_budget_and_are_all_served(seed):
    async def run():
        rng, clients, requests = random.Random(seed), Clients(), []
        sizes = [rng.choice([50, 400, 2000, 7000, CAPACITY]) for _ in range(20)]
        for _ in range(300):
            key = rng.randrange(len(sizes))
            requests.append(await clients.ask(key, sizes[key]))
            while requests and rng.random() < 0.45:
                requests.pop(rng.randrange(len(requests))).leave()
            assert clients.cache.pinned_bytes <= CAPACITY and not clients.account.waiting
        while requests:
            await settle()
            served = next(each for each in requests if each.served())
            requests.remove(served)
            served.leave()
        await settle()
        assert clients.cache.pinned_bytes == 0

    asyncio.run(run())


def test_slow_grammars_compile_one_at_a_time_and_a_quick_one_beside_them(monkeypatch):
    async def check(self, grammar):
        source = grammar.parts[0].source
        return Verdict(source, seconds=1 if source.startswith("slow") else 0)

    async def run():
        engine = fake_engine()
        grammars = Grammars(smallest_ledger(), engine)

        async def compiling():
            await settle()
            return [command.definition for command in engine.sent if hasattr(command, "definition")]

        names = "slow1", "slow2", "slow3", "quick", "slow4"
        tasks = [asyncio.create_task(grammars.pin(regex(name), ExitStack())) for name in names[:4]]
        assert await compiling() == ["slow1", "quick"]
        tasks[0].cancel()
        assert await compiling() == ["slow1", "quick"]
        engine.on_report[0](SimpleNamespace(compiled={engine.sent[0].id: ""}))
        assert await compiling() == ["slow1", "quick", "slow2"]
        for observer in engine.on_restart:
            observer()
        tasks.append(asyncio.create_task(grammars.pin(regex(names[4]), ExitStack())))
        await settle()
        assert (await compiling())[3:] == ["slow4"]

    monkeypatch.setattr(grammar_check.GrammarChecker, "check", check)
    asyncio.run(run())


@pytest.mark.parametrize("call_format", [HERMES, LLAMA, MISTRAL, QWEN_CODER, PYTHONIC], ids=lambda each: each.names[0])
def test_128_ordinary_tools_fit_the_smallest_server(call_format):
    def tool(number):
        text, count = {"type": "string"}, {"type": "integer", "minimum": 1, "maximum": 100 + number}
        fields = {"owner": text, f"title_{number}": text, f"count_{number}": count, "draft": {"type": "boolean"}}
        fields |= {"state": {"enum": ["open", f"other{number}"]}, "labels": {"type": "array", "items": text}}
        fields["page"] = {"type": "object", "properties": {"size": count, f"cursor_{number}": text}}
        return {"function": {"name": f"action_{number}", "parameters": {"properties": fields}, "strict": True}}

    async def run():
        engine = fake_engine()
        engine.send = lambda commands: engine.on_report[0](SimpleNamespace(compiled={commands[0].id: ""}))
        calling = ReplyFormat.of(
            "no", NO_REASONING, read_tools(list(map(tool, range(128))), "required", None), call_format, {}
        )
        with closing(Grammars(smallest_ledger(), engine)) as grammars:
            assert await grammars.pin(calling.grammar(None), ExitStack())

    asyncio.run(run())
