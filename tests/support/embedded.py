"""Helpers for tests of the Python API, some of which look inside a model to see what it still holds."""

import os
import threading
from contextlib import contextmanager

import psutil

from forebay import Sampling
from tests.support.server import CONTEXT, until

TEXT = "Once upon a time"
ENDLESS = Sampling(max_tokens=CONTEXT - 100, ignore_eos=True, seed=0)
KEPT_BETWEEN_REQUESTS = "adapters", "grammars", "vetting"
SMALL = {"threads": 1, "memory": "2GiB"}


def greedy(tokens, **more):
    return Sampling(**{"max_tokens": tokens, "temperature": 0, "ignore_eos": True} | more)


def host_of(owner):
    return owner._host if hasattr(owner, "_host") else owner._core.host


def engine_of(owner):
    return psutil.Process(host_of(owner).service.engine._engine.pid)


def kill_for_good(engine, folder):
    """Kill an engine after touching its model's files, so that it cannot be restarted."""
    os.utime(folder / "model.safetensors")
    engine.kill()


def wait_until_idle(owner):
    service = host_of(owner).service

    def holding():
        report = service.metrics._report
        accounts = service.ledger.accounts
        charged = [account.used for name, account in accounts.items() if name not in KEPT_BETWEEN_REQUESTS]
        return any([report.running, report.waiting, report.pages_held, service._dispatcher.sequences, *charged])

    until(lambda: not holding())


def our_threads():
    return [thread.name for thread in threading.enumerate() if thread.name.startswith("forebay-")]


@contextmanager
def leaving_nothing():
    """Check that the block leaves no thread, child process or open file behind."""

    def census():
        me = psutil.Process()
        return set(threading.enumerate()), {child.pid for child in me.children()}, me.num_fds()

    threads, children, files = census()
    yield
    assert census()[1] <= children
    until(lambda: census()[0] <= threads)
    assert census()[2] <= files


class Recorder:
    """A token streamer that answers with `verdict` on its `at`th piece, or raises it."""

    def __init__(self, at=None, verdict=None, each=lambda: None):
        self.ids = []
        self.ends = 0
        self.threads = set()
        self._at = at
        self._verdict = verdict
        self._each = each

    def write(self, ids):
        assert not self.ends
        self.ids += ids
        self.threads.add(threading.current_thread())
        self._each()
        if len(self.ids) == self._at and isinstance(self._verdict, BaseException):
            raise self._verdict
        return self._verdict if len(self.ids) == self._at else None

    def end(self):
        self.ends += 1
