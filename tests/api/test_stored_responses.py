"""Stored responses: through the official client, and the store's accounting on its own."""

import asyncio
import gc
import random
import tracemalloc
from functools import partial
from unittest.mock import patch

import openai
import pytest

from forebay.api.app import Application
from forebay.api.openai.responses import routes
from forebay.api.openai.responses import store as stores
from forebay.api.openai.responses.store import ResponseStore
from forebay.memory.accounts import Account
from forebay.memory.limits import KIB
from forebay.runtime.errors import InvalidRequest
from forebay.serving.client import CLIENT, Client
from tests.support.in_process import InProcessServer
from tests.support.server import HELLO, refusal

MORE = {"role": "user", "content": "And then?"}
LIMIT = 256 * KIB


@pytest.fixture(scope="module")
def keyed(fake):
    with InProcessServer(fake, keys=("other", "mine")) as server:
        yield server
        server.wait_until_idle()


def respond(server, input, **fields):
    return server.client.responses.create(model=server.name, input=input, temperature=0, max_output_tokens=6, **fields)


def gist(response):
    return response.output_text, response.usage.input_tokens


def test_references_stand_for_the_conversation_even_once_its_start_is_deleted(keyed):
    first = respond(keyed, HELLO, instructions="Not inherited.")
    history = [*HELLO, {"role": "assistant", "content": first.output_text}, MORE]
    expected = gist(respond(keyed, history, store=False))
    for reference in ({"type": "item_reference", "id": first.output[0].id}, {"id": first.output[0].id}):
        assert gist(respond(keyed, [*HELLO, reference, MORE])) == expected
    second = respond(keyed, [MORE], previous_response_id=first.id)
    assert (gist(second), second.previous_response_id) == (expected, first.id)

    keyed.client.responses.delete(first.id)
    history += [{"role": "assistant", "content": second.output_text}, MORE]
    assert gist(respond(keyed, [MORE], previous_response_id=second.id)) == gist(respond(keyed, history))
    with pytest.raises(openai.NotFoundError, match="evicted") as caught:
        respond(keyed, [MORE], previous_response_id=first.id)
    assert (caught.value.code, caught.value.param) == ("previous_response_not_found", "previous_response_id")


def test_a_stored_call_takes_its_output(keyed):
    tools = [{"type": "namespace", "name": "files", "description": "", "tools": [{"type": "custom", "name": "patch"}]}]
    with keyed.replying('<tool_call>{"name": "files__patch", "arguments": {"input": "a"}}</tool_call><|im_end|>'):
        first = keyed.client.responses.create(model=keyed.name, input=HELLO, tools=tools)
    result = {"type": "custom_tool_call_output", "call_id": first.output[0].call_id, "output": "Done."}
    continued = respond(keyed, [result], tools=tools, previous_response_id=first.id)
    assert gist(continued) == gist(respond(keyed, [*HELLO, *first.output, result], tools=tools))


def test_a_response_is_retrieved_as_it_was_sent(keyed):
    *_, last = respond(keyed, "Hello", stream=True, metadata={"a": "b"})
    for response in (last.response, respond(keyed, "Hello")):
        assert response.store is True
        assert keyed.client.responses.retrieve(response.id).to_dict() == response.to_dict()
    unstored = respond(keyed, "Hello", store=False)
    assert unstored.store is False
    assert refusal(keyed.http.get(f"/v1/responses/{unstored.id}"), 404)["code"] == "not_found"


def test_another_key_cannot_tell_that_a_response_exists(keyed):
    mine = respond(keyed, "Hello")
    other = keyed.client.with_options(api_key="other").responses
    attempts = [
        lambda: other.retrieve(mine.id),
        lambda: other.delete(mine.id),
        lambda: other.create(model=keyed.name, input="a", previous_response_id=mine.id),
        lambda: other.create(model=keyed.name, input=[{"type": "item_reference", "id": mine.output[0].id}]),
    ]
    for attempt in attempts:
        with pytest.raises(openai.NotFoundError, match="is not stored"):
            attempt()
    assert keyed.client.responses.retrieve(mine.id).id == mine.id


@pytest.mark.parametrize("index", ["1", "-1", "", "²", "9" * 5000])
def test_a_reference_to_no_item_is_a_404(keyed, index):
    id = respond(keyed, "Hello").output[0].id.removesuffix("0") + index
    assert refusal(keyed.http.post("/v1/responses", json={"input": [*HELLO, {"id": id}]}), 404)["param"] == "input[1]"


def test_references_cannot_expand_past_the_memory_for_a_body(keyed):
    with keyed.replying("=" * 20_000 + "<|im_end|>"):
        [item] = keyed.post("/v1/responses", input="Hello")["output"]
    error = refusal(keyed.http.post("/v1/responses", json={"input": [{"id": item["id"]}] * 10_000}))
    assert "once decoded" in error["message"]


def test_a_chain_has_a_bodys_limit_on_containers_and_text_does_not_count(keyed, monkeypatch):
    monkeypatch.setattr(routes, "MAX_CONTAINERS", 20)
    first = respond(keyed, "{[" * 20)
    second = respond(keyed, [MORE] * 20, previous_response_id=first.id)
    with pytest.raises(openai.BadRequestError, match="over 20 arrays and objects"):
        respond(keyed, [MORE], previous_response_id=second.id)


def test_a_tools_image_is_not_stored(keyed):
    image = {"type": "input_image", "image_url": "data:image/png;base64," + "A" * LIMIT}
    with patch.object(ResponseStore, "save", autospec=True, side_effect=ResponseStore.save) as saving:
        assert respond(keyed, [*HELLO, {"type": "function_call_output", "call_id": "a", "output": [image]}]).store
    assert sum(map(len, saving.call_args.args[3])) < KIB


def test_a_replica_stores_nothing_and_says_so(fake, monkeypatch):
    monkeypatch.setattr(Application, "open", partial(Application.open, replica=True))
    with InProcessServer(fake) as replica:
        first = respond(replica, "Hello")
        assert first.store is False
        attempts = [
            lambda: respond(replica, "a", store=True),
            lambda: respond(replica, "a", previous_response_id=first.id),
            lambda: respond(replica, [{"id": first.output[0].id}]),
            lambda: replica.client.responses.retrieve(first.id),
        ]
        for attempt in attempts:
            with pytest.raises(openai.BadRequestError, match="stores none with replicas"):
                attempt()


async def save(store, client, id, *input, text="a"):
    CLIENT.set(Client(client, b"", b"%d" % client))
    return await store.save(id, {"id": id.encode()}, input, lambda: [{"text": text}])


def find(store, client, id):
    CLIENT.set(Client(client, b"", b"%d" % client))
    try:
        return store.find(id, "id")
    except InvalidRequest:
        return None


def test_a_flood_evicts_its_own_least_recently_used_responses():
    async def run():
        store = ResponseStore(Account(LIMIT))
        await save(store, 1, "quiet", bytes(LIMIT // 3))
        for number in range(200):
            assert await save(store, 2, str(number), b"%8000d" % number)
            assert find(store, 2, "0")
        assert find(store, 1, "quiet") and find(store, 2, "199") and not find(store, 2, "1")
        assert await save(store, 3, "new", bytes(LIMIT // 4))
        assert not await save(store, 3, "huge", bytes(LIMIT // 2)) and find(store, 3, "new")

    asyncio.run(run())


def test_a_large_response_displaces_small_clients_only_once_they_are_long_gone(monkeypatch):
    async def run():
        store = ResponseStore(Account(LIMIT))
        small = [client for client in range(100) if await save(store, client, str(client))]
        kept = [client for client in small if find(store, client, str(client))]
        assert not await save(store, 100, "large", bytes(LIMIT // 4))
        assert all(find(store, client, str(client)) for client in kept)
        monkeypatch.setattr(stores, "ABANDONED_SECONDS", 0)
        assert await save(store, 100, "large", bytes(LIMIT // 4))

    asyncio.run(run())


def test_a_conversation_is_kept_once_and_its_charge_covers_it():
    async def run():
        account = Account(64 * LIMIT)
        store = ResponseStore(account)
        tracemalloc.start()
        try:
            for turn in range(100):
                await save(store, 1, str(turn), *(b"%4000d" % earlier for earlier in range(turn)), text=str(turn))
            gc.collect(0)
            held, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert 99 * 4000 < held <= account.used < 2 * 100 * 4000

    asyncio.run(run())


def test_a_deleted_conversation_is_freed_while_its_response_is_being_read():
    async def run():
        account = Account(64 * LIMIT)
        store = ResponseStore(account)
        tracemalloc.start()
        try:
            assert await save(store, 1, "long", *(b"%100d" % number for number in range(5000)))
            with store.reading(find(store, 1, "long")):
                store.delete(find(store, 1, "long"))
                held, _ = tracemalloc.get_traced_memory()
                assert held < account.used + 16 * KIB < 32 * KIB
        finally:
            tracemalloc.stop()

    asyncio.run(run())


def test_random_work_stays_in_the_account_and_gives_all_of_it_back():
    async def run():
        chance = random.Random(0)
        account = Account(LIMIT)
        store = ResponseStore(account)
        texts = [chance.randbytes(chance.randrange(20 * KIB)) for _ in range(40)]
        saved = []
        for number in range(500):
            client = chance.randrange(4)
            input = tuple(chance.choices(texts, k=chance.randrange(6)))
            if await save(store, client, str(number), *input):
                saved.append((client, str(number), input))
            assert account.used <= LIMIT
            client, id, input = chance.choice(saved[-20:])
            if response := find(store, client, id):
                assert response.input == input
                if chance.random() < 0.2:
                    with store.reading(response):
                        before = account.used
                        store.delete(response)
                        assert 0 < account.used < before
        for client, id, _ in saved:
            if response := find(store, client, id):
                store.delete(response)
        assert account.used == 0

    asyncio.run(run())
