"""The tests that need no cluster: routing keys, joining two replicas' answers, probes and refused flags."""

import asyncio
import gc
import json
import random
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import AsyncMock, MagicMock, patch

import httpx
import pytest
from ray.exceptions import RayActorError
from ray.serve.exceptions import RequestCancelledError
from ray.serve.experimental.consistent_hash_router import ConsistentHashRouter

from forebay.api.app import ServerConfig
from forebay.api.transport.access import AccessPolicy
from forebay.api.transport.http.guard import guard
from forebay.api.transport.http.responses import COMMENT, KEEP_ALIVE_SECONDS
from forebay.api.transport.request_tracker import RequestTracker
from forebay.cluster.gateway import Gateway
from forebay.cluster.messages import ForwardedRequest, ResponsePart
from forebay.cluster.relay import Relay
from forebay.cluster.routing import PrefixRouter, prefix_key
from forebay.config.catalog import ModelSpec
from forebay.config.options import Options
from forebay.config.server_options import AccessOptions, RepositoryOptions
from forebay.runtime.errors import ForebayError, Overloaded
from tests.support.clock import SkippingLoop
from tests.support.server import forebay

ANSWER = bytes(range(100))
EVENT = b"data: 1\n\n"
CALL = ForwardedRequest(
    method="POST", path="/", query=b"", headers=[], body=b"", nonce="", created=0, replay_entries=[]
)


async def relay(replica, send):
    """`replica` is called for each attempt, and yields the parts of a response."""
    handle = SimpleNamespace(options=lambda **_: SimpleNamespace(remote=replica))
    await Relay(handle, "", CALL._replace(replay_entries=[]), send).run()


def relayed(chance, *lives):
    """Each replica has an answer, and dies after so many bytes of it. Returns what is sent and replayed."""
    sent, given, lives = bytearray(), [], iter(lives)

    async def pieces(call):
        given.append(call.replay_entries)
        (answer, life), place = next(lives), 0
        while place < min(life, len(answer)):
            end = min(life, place + chance.randint(1, 20))
            yield ResponsePart(None if place else (200, []), answer[place:end], b"%d" % end, end >= len(answer))
            place = end
        raise RayActorError

    async def send(message):
        sent.extend(message.get("body", b""))

    asyncio.run(relay(pieces, send))
    return bytes(sent), given


@pytest.mark.parametrize("seed", range(20))
def test_no_byte_is_lost_or_repeated(seed):
    chance = random.Random(seed)
    lives = [(ANSWER, chance.randrange(100)) for _ in range(2)]
    sent, given = relayed(chance, *lives, (ANSWER, 100))
    assert sent == ANSWER and given[0] == [] and given[1][-1:] == [b"%d" % lives[0][1]] * bool(lives[0][1])


@pytest.mark.parametrize(
    ("lives", "message"),
    [
        ([(ANSWER, 50), (b"x" + ANSWER[1:], 100)], "same answer"),
        ([(ANSWER, 50), (ANSWER[:40], 100)], "same answer"),
        ([(ANSWER, 50), (ANSWER, 50), (ANSWER, 0)], "3 replicas in a row"),
    ],
)
def test_it_gives_up_on_another_answer_and_on_a_request_that_kills(lives, message):
    with pytest.raises(ForebayError, match=message):
        relayed(random.Random(0), *lives)


@pytest.mark.parametrize(
    ("replicas", "with_room", "tried"),
    [("ab", "b", "ab"), ("abcd", "c", "abc"), ("ab", "", "aba"), ("abcd", "d", "abc")],
)
def test_a_refused_request_goes_to_other_replicas_even_if_the_full_one_looks_least_busy(replicas, with_room, tried):
    router = PrefixRouter.__new__(PrefixRouter)
    router._replica_queue_len_cache = {}
    router.initialize_state(running=8)
    candidates = [MagicMock(**{"replica_id.unique_id": name}) for name in replicas]

    def options(session_id):
        async def pieces(_):
            request = SimpleNamespace(metadata=SimpleNamespace(session_id=session_id))
            groups = await router.choose_replicas(candidates, request)
            name = groups[0][0].replica_id.unique_id
            asked.append(name)
            yield ResponsePart((200 if name in with_room else 429, []), b"", b"", True, replica=name)

        return SimpleNamespace(remote=pieces)

    async def answer():
        await Relay(SimpleNamespace(options=options), "key", CALL, AsyncMock()).run()

    asked = []
    ring = AsyncMock(return_value=[candidates[:1]])
    outcome = nullcontext() if tried[-1] in with_room else pytest.raises(Overloaded)
    with patch.object(ConsistentHashRouter, "choose_replicas", ring), outcome:
        asyncio.run(answer())
    assert "".join(asked) == tried


def test_an_answer_that_stops_short_is_not_passed_off_as_whole():
    async def pieces(_):
        yield ResponsePart((200, []), b"a", b"", False)
        yield ResponsePart(None, b"", b"", True, broken=True)

    async def send(message):
        sent.append(message.get("more_body"))

    sent = []
    with pytest.raises(ForebayError, match="The server failed"):
        asyncio.run(relay(pieces, send))
    assert sent == [None, True]


@pytest.mark.parametrize("kind", [b"text/event-stream", b"application/json"])
@pytest.mark.parametrize("cut", range(1, len(EVENT) + 1))
def test_a_stream_with_no_replica_gets_comments_but_only_between_events(kind, cut):
    async def dying():
        yield ResponsePart(start, EVENT[:cut], b"", False)
        raise RayActorError

    async def slow():
        await asyncio.get_running_loop().skip(2 * KEEP_ALIVE_SECONDS)
        yield ResponsePart(start, EVENT, b"", False)
        await asyncio.get_running_loop().skip(2 * KEEP_ALIVE_SECONDS)
        yield ResponsePart(None, EVENT, b"", True)

    async def send(message):
        sent.extend(message.get("body", b""))

    sent, start, lives = bytearray(), (200, [(b"content-type", kind)]), [slow, dying]
    with asyncio.Runner(loop_factory=SkippingLoop) as runner:
        runner.run(relay(lambda _: lives.pop()(), send))
    assert sent.replace(COMMENT, b"") == 2 * EVENT
    assert sent.startswith(EVENT + (COMMENT if kind == b"text/event-stream" else EVENT))


@pytest.mark.parametrize(
    ("kind", "name", "sent_so_far", "expected"),
    [
        (b"text/event-stream", "error", EVENT, EVENT + b"PINGevent: error\ndata: {}\n\n"),
        (b"text/event-stream", None, b"data: ", b"data: \n\ndata: {}\n\n"),
        (b"application/x-ndjson", None, b"1\n", b"1\nPING{}\n"),
        (b"application/x-ndjson", None, b"1", b"1\n{}\n"),
        (b"application/json", None, b"1", b"1"),
    ],
)
def test_a_stream_gets_its_own_keep_alive_and_its_own_kind_of_error(kind, name, sent_so_far, expected):
    closing = b"\n\n" if kind == b"text/event-stream" else b"\n"

    async def pieces(_):
        yield ResponsePart((200, [(b"content-type", kind)]), sent_so_far, b"", False, keep_alive=b"PING" + closing)
        await asyncio.get_running_loop().skip(KEEP_ALIVE_SECONDS + 1)
        yield ResponsePart(None, b"", b"", True, broken=True)

    async def send(message):
        sent.extend(message.get("body", b""))

    async def fail():
        relay = Relay(SimpleNamespace(options=lambda **_: SimpleNamespace(remote=pieces)), "", CALL, send)
        with pytest.raises(ForebayError):
            await relay.run()
        await relay.end_with_error(b"{}", name)

    sent = bytearray()
    with asyncio.Runner(loop_factory=SkippingLoop) as runner:
        runner.run(fail())
    assert sent == expected.replace(b"PING", b"PING" + closing)


def test_a_client_that_leaves_during_a_wait_logs_nothing(caplog):
    async def pieces(_):
        try:
            yield await asyncio.Future()
        except asyncio.CancelledError:
            raise RequestCancelledError from None

    async def leave():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(relay(pieces, None), 0.01)

    asyncio.run(leave())
    gc.collect()
    assert not caplog.records


@pytest.mark.parametrize(("ready", "status"), [(True, 200), (False, 503)])
def test_a_gateway_with_no_repository_answers_every_probe_without_a_key(ready, status):
    replicas = MagicMock()
    replicas.broadcast.return_value.results_async = AsyncMock(return_value=[False, ready])
    gateway = Gateway(replicas, ServerConfig((ModelSpec("model", "model", Options()),), Options(), RepositoryOptions()))
    policy = AccessPolicy(AccessOptions(api_key=("secret",)), "localhost", loopback=True)
    transport = httpx.ASGITransport(guard(gateway.asgi, gateway.routes, policy, RequestTracker()))
    expected = {"/live": 200, "/v2/health/live": 200, "/health": status, "/v2/health/ready": status, "/metrics": 401}

    async def statuses():
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
            return {path: (await http.get(path)).status_code for path in expected}

    assert asyncio.run(statuses()) == expected


def test_keys_follow_long_openings_and_whole_chats():
    def key(*texts, **fields):
        roles = ["system", "user", "assistant", "user"]
        messages = [{"role": role, "content": text} for text, role in zip(texts, roles, strict=False)]
        return prefix_key("/v1/chat/completions", json.dumps({"messages": messages} | fields).encode())

    long = "Be kind. " * 200
    assert key(long, "a") == key(long, "b", seed=1) != key("!" + long, "a")
    assert key("Brief.", "a") == key("Brief.", "a", long, "b") != key("Brief.", "b")
    assert key(long, "a") != key(long, "a", cache_salt="mine")
    assert prefix_key("/v1/completions", b"[" * 100_000) == prefix_key("/v1/completions", b"{}") == ""


def test_keys_follow_a_chats_first_image():
    def key(fill, *later):
        image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + fill * 5000}}
        messages = [{"role": "user", "content": [image]}, *({"role": "assistant", "content": each} for each in later)]
        return prefix_key("/v1/chat/completions", json.dumps({"messages": messages}).encode())

    assert key("A") == key("A", "A cat.") != key("B")
    assert len({prefix_key("/api/generate", b'{"prompt": "a", "images": ["%d"]}' % each) for each in (1, 2)}) == 2


def test_keys_follow_anthropics_system_prompt_but_not_its_billing_header():
    def key(header, instructions):
        system = [{"type": "text", "text": text} for text in (f"x-anthropic-billing-header: {header}", instructions)]
        return prefix_key("/v1/messages", json.dumps({"system": system, "messages": []}).encode())

    assert key("cch=1;", "Be kind. " * 300) == key("cch=234;", "Be kind. " * 300) != key("cch=1;", "Be brief.")


@pytest.mark.parametrize(
    "flags", ["--replicas 3-2", "--ray-address auto", "--replicas 2 --grpc-port 0", "--replicas 2 --allow-lora-loading"]
)
def test_what_replicas_cannot_do_is_refused_by_name(flags):
    status, _, errors = forebay("serve", "model", *flags.split())
    assert status == 1 and [word for word in flags.split() if word.startswith("--")][-1] in errors
