"""The ranks of tensor parallelism, and their one collective: gathering a tensor from each.

Gathering only copies bytes, so the library's algorithm cannot change a result. Nothing here is pickled.
"""

import os
import time
from datetime import timedelta

import torch
from torch import Tensor, distributed

from forebay.backends.loading import BackendConfig
from forebay.backends.torch.devices import Device
from forebay.models.layers import Linear
from forebay.models.sharding import GatheredLinear, Shard
from forebay.runtime.errors import StartupError

LOOPBACK_ONLY = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "=lo",
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": "1",
    "NCCL_OOB_NET_ENABLE": "0",
    "NCCL_RAS_ENABLE": "0",
}
"""These replace whatever the environment says. GPUs still exchange data directly, or through shared memory."""
TIMEOUT = timedelta(days=1)
"""A rank may take long to load. The server's watchdog is what notices a rank that is stuck."""
PEER_EXIT_SECONDS = 5


class Group:
    """This rank's place among the ranks. A subclass gathers; a single rank has no layer that needs it."""

    def __init__(self, shard: Shard) -> None:
        self.shard = shard

    def join(self, device: Device) -> None:
        """Wait for the other ranks, and connect to them."""

    def all_gather(self, x: Tensor) -> Tensor:
        """Return every rank's x, as [ranks, *x.shape]."""
        return x[None]

    def gather_input(self, x: Tensor, layer: Linear) -> Tensor:
        """Return the layer's whole input."""
        if isinstance(layer, GatheredLinear) and layer.gathers_input:
            return self._gather_columns(x, (layer.inputs,))
        return x

    def gather_output(self, x: Tensor, layer: Linear) -> Tensor:
        """Return the layer's whole result, given this rank's share."""
        return self._gather_columns(x, layer.widths) if isinstance(layer, GatheredLinear) else x

    def own_columns(self, x: Tensor) -> Tensor:
        """Return the columns of a whole result that are this rank's share."""
        if self.shard.ranks == 1:
            return x
        return torch.cat([x[:, run.start : run.stop] for run in self.shard.outputs(x.shape[1])], 1)

    def _gather_columns(self, x: Tensor, widths: tuple[int, ...]) -> Tensor:
        """A rank's x is its share of each of the `widths` in turn."""
        pieces = []
        by_width = self.all_gather(x).split([self.shard.share(width) for width in widths], 2)
        for width, shares in zip(widths, by_width, strict=True):
            for rank, share in enumerate(shares):
                pieces.append(share[:, : max(0, width - rank * share.shape[1])])
        return torch.cat(pieces, 1)


class DistributedGroup(Group):
    """Ranks in separate processes, which talk through NCCL on GPUs and through Gloo on CPUs."""

    def __init__(self, shard: Shard, rendezvous: str) -> None:
        """The ranks find each other through the file `rendezvous`, since a TCPStore listens on every interface."""
        super().__init__(shard)
        self._rendezvous = rendezvous

    def join(self, device: Device) -> None:
        rank, ranks = self.shard
        os.environ.update(LOOPBACK_ONLY)
        os.environ.pop("NCCL_COMM_ID", None)  # It names an address for NCCL to listen on.
        store = distributed.FileStore(self._rendezvous, ranks)  # type: ignore[attr-defined]
        store.set_timeout(TIMEOUT)
        store.set(f"arithmetic {rank}", device.arithmetic)
        first = store.get("arithmetic 0").decode()
        if first != device.arithmetic:  # Every rank samples for itself, so all must round alike.
            raise StartupError(
                f"It has {device.arithmetic}, but rank 0 has {first}. "
                "Choose GPUs of one kind with CUDA_VISIBLE_DEVICES."
            )
        on_gpu = device.torch_device.type == "cuda"
        try:
            distributed.init_process_group(
                "nccl" if on_gpu else "gloo",
                store=store,
                rank=rank,
                world_size=ranks,
                timeout=TIMEOUT,
                device_id=device.torch_device if on_gpu else None,
            )
            self.all_gather(torch.zeros(1, device=device.torch_device))
        except RuntimeError as error:
            raise StartupError(
                f"The {ranks} ranks cannot connect ({error}). They need the loopback interface, and on GPUs "
                "about 1 GiB of /dev/shm. NCCL_DEBUG=WARN makes NCCL say more."
            ) from None

    def all_gather(self, x: Tensor) -> Tensor:
        every = x.new_empty((self.shard.ranks, *x.shape))
        try:
            distributed.all_gather(list(every.view(torch.uint8)), x.contiguous().view(torch.uint8))
        except RuntimeError:
            # Usually another rank has died. Rank 0 then reports that as the cause, and ends this process.
            time.sleep(PEER_EXIT_SECONDS)
            raise
        return every


def open_group(config: BackendConfig) -> Group:
    shard = Shard(config.rank, config.options.tensor_parallel_size)
    return Group(shard) if shard.ranks == 1 else DistributedGroup(shard, config.rendezvous)
