"""Tensor parallelism in the test's own process: each follower is a thread, which gets the real messages."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from queue import SimpleQueue
from unittest.mock import patch

import torch

from forebay.backends.choice import open_model
from forebay.backends.loading import BackendConfig
from forebay.backends.torch import plain_products
from forebay.backends.torch.devices import Device
from forebay.backends.torch.group import Group
from forebay.backends.torch.loader import TorchLoader
from forebay.config.options import Placement
from forebay.engine.ranks.backend import ShardedBackend
from forebay.engine.ranks.follower import follow
from forebay.models.sharding import Shard
from tests.support.server import PATIENCE


class ThreadGroup(Group):
    def __init__(self, shard, barrier, tensors):
        super().__init__(shard)
        self._barrier = barrier
        self._tensors = tensors

    def all_gather(self, x):
        self._tensors[self.shard.rank] = x
        self._barrier.wait(PATIENCE)
        every = torch.stack(self._tensors)
        self._barrier.wait(PATIENCE)
        return every


class FollowerThreads:
    def __init__(self, count):
        self.inboxes = [SimpleQueue() for _ in range(count)]
        self.outbox = SimpleQueue()

    def send(self, message):
        for inbox in self.inboxes:
            inbox.put(message)

    def answers(self):
        return [self.outbox.get(timeout=PATIENCE) for _ in self.inboxes]


@contextmanager
def open_ranks(folder, ranks, max_view_tokens=0, **options):
    """Yield the back end that the scheduler would get, and each rank's own."""
    barrier = threading.Barrier(ranks)
    tensors = [None] * ranks
    placement = Placement(tensor_parallel_size=ranks, batch_invariant=True, **options)
    backends = []
    for rank in range(ranks):
        config = BackendConfig(placement, 1, 8, 1 << 26, 256, lora_rank=8, lora_bytes=1 << 22, rank=rank)
        group = ThreadGroup(Shard(rank, ranks), barrier, tensors)
        files = open_model(folder, max_view_tokens=max_view_tokens)
        backends.append(TorchLoader([files], config, Device(), group).load().backend)
    followers = FollowerThreads(ranks - 1)

    def run(backend, inbox):
        try:
            follow([backend], iter(inbox.get, None), followers.outbox.put)
        finally:
            barrier.abort()

    # A process has one scratch buffer for its products, which threads cannot share.
    with patch.object(plain_products, "_scratch", plain_products._scratch.__wrapped__), ThreadPoolExecutor(8) as pool:
        running = [pool.submit(run, *each) for each in zip(backends[1:], followers.inboxes, strict=True)]
        try:
            yield ShardedBackend(backends[0], 0, followers), backends
            if ranks > 1:  # The followers confirm this call, and so have left their last collective.
                ShardedBackend(backends[0], 0, followers).keep_pages(0, {})
        finally:
            followers.send(None)
            barrier.abort()
            for each in running:
                if not isinstance(each.exception(), threading.BrokenBarrierError):
                    each.result()
