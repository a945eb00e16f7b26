"""The PyTorch back end in the test's own process: on a GPU with --gpu, and otherwise on stand-ins for one."""

import importlib
import os
import weakref
from collections import deque
from dataclasses import replace
from functools import cache, partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from forebay.backends.choice import open_model
from forebay.backends.loading import BackendConfig
from forebay.backends.torch import plain
from forebay.backends.torch.devices import Cuda, Device
from forebay.backends.torch.loader import TorchLoader
from forebay.backends.torch.operands import Kernels
from forebay.config.options import Placement
from forebay.memory.gpu import Card

ON_GPU = not os.environ.get("TRITON_INTERPRET")
KERNELS = [name for name in vars(Kernels) if not name.startswith("_")]
DTYPES = ["float16", "bfloat16"] if ON_GPU else ["float16"]
"""The interpreter's products are wrong in bfloat16."""
TRITON = pytest.param("triton", marks=pytest.mark.gpu)
GPU = pytest.param("GPU", marks=[pytest.mark.gpu, pytest.mark.skipif(not ON_GPU, reason="too slow to interpret")])


@cache
def triton_device():
    if ON_GPU:
        return Cuda(0)
    # Only CUDA has the product of 16-bit matrices in float32.
    torch.library.impl("aten::mm.dtype_out", "cpu", lambda a, b, wide, out: out.copy_(a.to(wide) @ b.to(wide)))
    device = Device()
    device.kernels = pytest.importorskip("forebay.backends.torch.kernels")
    # The interpreter spends almost half of its time on checks for overflow, whose results it then ignores.
    builder = importlib.import_module("triton.runtime.interpreter").interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    return device


def loader_for(
    folder,
    device,
    draft=None,
    sequences=8,
    max_model_len=None,
    threads=1,
    lora_rank=0,
    lora_bytes=1 << 20,
    max_view_tokens=0,
    **options,
):
    # Several back ends may be open at once, and each counts memory from when its device was opened.
    device, default_memory = (Cuda(0), "3GiB") if isinstance(device, Cuda) else (device, None)
    config = BackendConfig(
        Placement(**options),
        threads,
        sequences,
        1 << 28,
        max_model_len,
        max_view_tokens,
        default_memory,
        lora_rank,
        lora_bytes,
    )
    drafts = [open_model(draft)] if draft else []
    return TorchLoader([open_model(folder, max_view_tokens=max_view_tokens), *drafts], config, device)


def load_torch(folder, device, **options):
    loaded = loader_for(folder, device, **options).load()
    if isinstance(device, Stream):
        for name in ("submit", "sample", "keep_pages", "add_lora", "fill_lora", "drop_lora"):
            setattr(loaded.backend, name, device.enqueuing(getattr(loaded.backend, name)))
    return loaded


def open_torch(folder, device, **options):
    return load_torch(folder, device, **options).backend


def kv_pages(backend):
    """Return either back end's pool as floats, with a row for each page."""
    return backend.buffers.kv.pages if backend.overlaps else backend.kv.pages.view(np.float32)


def wrapped(kernels, wrapper):
    return SimpleNamespace(**{name: partial(wrapper, getattr(kernels, name)) for name in KERNELS})


def spoil(tensor):
    """Fill a tensor with NaN, or with an index far out of bounds."""
    tensor.fill_(torch.nan if tensor.is_floating_point() else 1 if tensor.dtype == torch.bool else 2**30)


class Stream(TorchDispatchMode, Device):
    """Like a GPU, this device does nothing until the host waits, and its graphs repeat calls on the same tensors.

    An operation that needs a value on the host fails, and memory is spoilt wherever a GPU's would hold anything.
    """

    def __init__(self):
        TorchDispatchMode.__init__(self)
        Device.__init__(self)
        self.kernels = wrapped(plain, lambda *call: self._queue.append(partial(*call)))
        self._queue = deque()
        self._fresh = []
        self._done = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        call = partial(op, *args, **kwargs or {})
        if op.is_view:
            return call()
        if op._schema.is_mutable:
            assert op != torch.ops.aten.index_put_.default or args[1][0].dtype != torch.bool, "A mask must be counted."
            self._queue.append(call)
            return args[0]
        shapes = tree_map_only(torch.Tensor, lambda each: each.to("meta"), (args, call.keywords))
        like = op(*shapes[0], **shapes[1] | ({"device": "meta"} if "device" in shapes[1] else {}))
        out = torch.empty_like(like, device="cpu")
        spoil(out)
        self._fresh.append(out)
        if "empty" not in op.name():
            self._queue.append(lambda: out.copy_(call()))
        return out

    def enqueuing(self, function):
        def call(*arguments):
            self._fresh = []
            with self:
                return function(*arguments)

        return call

    def pool(self, size):
        return torch.full((size,), 255, dtype=torch.uint8), lambda _: None

    def capture(self, works):
        return [self._graph(*each) for each in works]

    def _graph(self, feed, work):
        feed()
        self.enqueuing(work)()
        tape = [*self._queue, *(partial(spoil, each) for each in self._fresh)]  # Other graphs use that memory too.
        self._queue.clear()
        return partial(self._queue.extend, tape)

    def record_event(self):
        return self._done + len(self._queue)

    def wait(self, event):
        while self._done < event:
            self._queue.popleft()()
            self._done += 1


class Metered(TorchDispatchMode, Device):
    """While entered, this is a card of some size, which caches what is freed as PyTorch does. Kernels take nothing."""

    GRAPH = 1 << 20

    def __init__(self, size):
        TorchDispatchMode.__init__(self)
        Device.__init__(self)
        self.card = Card("Stand-in", size, size)
        self.kernels = wrapped(plain, self._apart)
        self.free = size
        self.held = 0
        self._cached = 0
        self._dropped = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if not (op.is_view or op._schema.is_mutable):
            for tensor in filter(torch.is_tensor, tree_leaves(result)):
                self._charge(tensor.untyped_storage(), tensor.untyped_storage().nbytes())
        return result

    def pinned(self, size):
        return self._apart(super().pinned, size)

    def pool(self, size):
        memory, _ = super().pool(size)
        self._charge(memory.untyped_storage(), size)
        return memory, lambda _: None

    def capture(self, works):
        replays = [partial(self._replay, work, len(self._dropped)) for _, work in works]
        for replay in replays:
            self._charge(replay, self.GRAPH)
            weakref.finalize(replay, self._dropped.append, None)
        return replays

    def _replay(self, work, dropped):
        assert len(self._dropped) == dropped, "A graph has been dropped since, and cuBLAS's workspace with it."
        self._apart(work)

    def memory_used(self):
        return self._cached

    def empty_cache(self):
        self._cached = self.held

    def _charge(self, owner, size):
        if self.held + size > self.free:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        self._add(size)
        weakref.finalize(owner, self._add, -size)

    def _add(self, size):
        self.held += size
        self._cached = max(self._cached, self.held)

    def _apart(self, function, *arguments):
        with _disable_current_modes():
            return function(*arguments)


DEVICES = {"CPU tensors": Device, "stream": Stream, "GPU": triton_device}
