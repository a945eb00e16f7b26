"""A server with two ranks in real processes, which are killed and stopped. One test ends the server that they share."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server.test_devices import STAND_IN
from tests.support.in_process import InProcessServer
from tests.support.loras import save_lora
from tests.support.server import ended, events, forebay, serving, until

RESTARTS = "forebay:engine_restarts_total"
STREAMS = 16
TOKENS = 16
IMPATIENT = """
import psutil
from forebay.cli import main
from forebay.serving.supervision.engine_client import Watchdog

def hurried(watchdog, tick=Watchdog._tick):
    if any(each.status() == psutil.STATUS_STOPPED for each in psutil.Process().children(recursive=True)):
        watchdog._silent_seconds += 1000
    tick(watchdog)

Watchdog._tick = hurried
main()
"""
"""A server whose watchdog's time passes quickly while a rank is stopped."""
WITH_STAND_IN = os.pathsep.join(filter(None, [str(STAND_IN), os.environ.get("PYTHONPATH")]))


@pytest.fixture(scope="module")
def adapter(tiny, tmp_path_factory):
    return f"adapted={save_lora(tiny, tmp_path_factory.mktemp('lora'))}"


@pytest.fixture(scope="module")
def sharded(tiny, adapter):
    flags = ["--tensor-parallel-size", 2, "--backend", "torch", "--device", "cpu", "--batch-invariant"]
    flags += ["--max-model-len", 256, "--max-num-seqs", STREAMS, "--memory", "3GiB", "--prompt-cache-size-mb", 1]
    command = sys.executable, "-c", IMPATIENT, "serve"
    with serving(tiny, *flags, "--lora-modules", adapter, command=command, GLOO_SOCKET_IFNAME="absent0") as server:
        yield server


@pytest.fixture(scope="module")
def expected(tiny, adapter):
    """The answers of one rank."""
    options = {"backend": "torch", "device": "cpu", "batch_invariant": True, "max_model_len": 256}
    with InProcessServer(tiny, real=True, lora_modules=(adapter,), **options) as server:
        return run_streams(server)


def ranks(server):
    [engine] = (child for child in server.main_process.children() if "forebay.engine" in child.cmdline())
    return [engine, *engine.children()]


def run_streams(server, after_second_token=lambda: None):
    def stream(seed):
        body = {"prompt": "Once upon a time", "max_tokens": TOKENS, "ignore_eos": True, "seed": seed, "logprobs": 2}
        body |= {"stream": True, "return_token_ids": True} | ({"model": "adapted"} if seed % 2 else {})
        lines = []
        with server.http.stream("POST", "/v1/completions", json=body) as response:
            for line in filter(None, response.iter_lines()):
                lines.append(line)
                if seed == 0 and len(lines) == 2:
                    after_second_token()
        return [event["choices"][0] for event in events(lines)]

    with ThreadPoolExecutor(STREAMS) as clients:
        return list(clients.map(stream, range(STREAMS)))


def test_ranks_listen_on_loopback_only(sharded):
    listening = [each.laddr.ip for rank in ranks(sharded) for each in rank.net_connections() if not each.raddr]
    assert listening and set(listening) <= {"127.0.0.1", "::1"}


def test_the_plan_counts_every_ranks_process(sharded):
    processes = [sharded.main_process, *ranks(sharded)]
    planned = sharded.metric("forebay:memory_planned_bytes", account="runtime")
    assert len(processes) == 3 and planned > 0.8 * sum(process.memory_info().rss for process in processes)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
def test_streams_lose_no_token_with_a_rank(sharded, expected, how):
    before = sharded.metric(RESTARTS)
    old = ranks(sharded)
    assert run_streams(sharded, lambda: old[1].send_signal(how)) == expected
    assert sharded.metric(RESTARTS) == before + 1 and all(map(ended, old))
    assert ("Rank 1 has ended (signal 9)" if how == signal.SIGKILL else "stopped making steps") in sharded.log
    sharded.wait_until_idle()


def test_no_rank_outlives_the_server_even_if_it_is_stopped(sharded):
    processes = ranks(sharded)
    for process in processes:
        process.suspend()
    sharded.process.kill()
    until(lambda: all(map(ended, processes)))


def test_on_stand_in_gpus_the_fuller_one_bounds_the_pool_and_a_draft_is_cut_too(tiny, expected):
    flags = ["--tensor-parallel-size", 2, "--device", "cuda:4", "--batch-invariant", "--draft-model", tiny]
    flags += ["--max-model-len", 256, "--max-num-seqs", 2, "--memory", "16GiB"]
    with serving(tiny, *flags, PYTHONPATH=WITH_STAND_IN) as server:
        assert "Stand-in 5 of each of the 2 ranks" in server.log
        found = server.ids(max_tokens=TOKENS, ignore_eos=True, seed=0, temperature=1)
        assert found == [token for event in expected[0] for token in event["token_ids"]]


def test_a_follower_that_cannot_start_says_why(tiny):
    flags = ["--tensor-parallel-size", 2, "--device", "cuda:6", "--max-model-len", 256, "--memory", "16GiB"]
    status, _, log = forebay("serve", tiny, "--port", 0, *flags, PYTHONPATH=WITH_STAND_IN)
    assert status == 1 and "Rank 1 cannot start. It has another kind, but rank 0 has the usual kind" in log
    assert "Traceback" not in log
