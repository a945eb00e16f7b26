"""How many connections are accepted, which one gives way, and how long a client may take."""

import asyncio
import resource
import socket
import time
from types import SimpleNamespace
from unittest.mock import AsyncMock, MagicMock, Mock

import psutil
import pytest

from forebay.api.transport import client_timer
from forebay.api.transport.http import connections
from forebay.api.transport.http.connections import OVERFLOW_SLOTS, Acceptor
from forebay.cli import descriptors
from forebay.cli.descriptors import RESERVED, Connections, fit_connections
from forebay.runtime.errors import StartupError
from tests.support.server import PATIENCE


@pytest.mark.parametrize("opens_more", [False, True])
@pytest.mark.parametrize("planned", [Connections(300), Connections(4096, 2048), Connections(180, 2048)])
def test_connections_never_take_the_reserved_descriptors(monkeypatch, planned, opens_more):
    monkeypatch.setattr(psutil.Process, "num_fds", lambda _: 20)
    for limit in 132, 256, 1024, 1 << 20:
        monkeypatch.setattr(resource, "getrlimit", lambda _, limit=limit: (limit, limit))
        fitted = fit_connections(planned, opens_more)
        assert sum(fitted) <= (min(limit - 20 - RESERVED, limit // 2) if opens_more else limit - 20 - RESERVED)
        assert OVERFLOW_SLOTS < fitted.http <= planned.http
        assert min(planned.grpc, descriptors.MIN_GRPC_CONNECTIONS) <= fitted.grpc <= planned.grpc
    assert fitted == planned
    monkeypatch.setattr(resource, "getrlimit", lambda _: (64, 64))
    with pytest.raises(StartupError, match="ulimit -n"):
        fit_connections(planned, opens_more)


def test_a_connection_that_fails_to_open_gives_back_its_place_and_its_charge(monkeypatch):
    charge = MagicMock()
    monkeypatch.setattr(connections, "Connection", Mock(side_effect=OSError("Too many open files")))

    async def main(listener):
        account = Mock(reserve=AsyncMock(return_value=charge))
        acceptor = Acceptor(listener, account, OVERFLOW_SLOTS + 1, Mock(tls=None))
        for _ in range(OVERFLOW_SLOTS + 2):
            reader, writer = await asyncio.open_connection(*listener.getsockname())
            assert await asyncio.wait_for(reader.read(), PATIENCE) == b""
            writer.close()
        acceptor.close()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        asyncio.run(main(listener))
    assert charge.__exit__.call_count == OVERFLOW_SLOTS + 2


@pytest.mark.parametrize("pause_at_step", [None, 0, 7, client_timer.STEPS - 1])
def test_a_client_gets_its_time_while_the_server_runs(monkeypatch, pause_at_step):
    clock = SimpleNamespace(now=0.0)
    due = []
    expire = Mock()
    loop = Mock(time=lambda: clock.now, call_later=lambda seconds, callback: due.append((seconds, callback)))
    monkeypatch.setattr(client_timer, "asyncio", Mock(get_running_loop=lambda: loop))
    client_timer.ClientTimer(32, expire)
    running_seconds = 0
    for step, (seconds, callback) in enumerate(due):
        if step == pause_at_step:
            clock.now += 1000
        else:
            clock.now += seconds
            running_seconds += seconds
        callback()
    assert expire.call_count == 1 and running_seconds == 32


def test_a_flood_of_silent_connections_displaces_itself_and_unread_input_protects_a_connection():
    async def main(listener):
        acceptor = Acceptor(listener, Mock(), OVERFLOW_SLOTS + 1, Mock())
        behind, pooled, early, flood, speaking = (Mock(has_unread_input=lambda: False) for _ in range(5))
        behind.has_unread_input = speaking.has_unread_input = lambda: True
        acceptor.idle = dict.fromkeys([behind, pooled, early, flood, speaking], time.monotonic() - 60)
        acceptor.silent = dict.fromkeys([early, flood, speaking])
        for expected in flood, early, pooled, None:
            assert acceptor._choose_to_evict() is expected
            acceptor.idle.pop(expected, None)
            acceptor.silent.pop(expected, None)
        acceptor.close()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        asyncio.run(main(listener))
