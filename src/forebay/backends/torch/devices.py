"""Everything that differs between a GPU and CPU tensors. `Cuda` cannot run without a GPU, so it stays thin."""

import gc
import mmap
import time
from collections.abc import Callable
from subprocess import SubprocessError
from typing import Any

import torch
from torch import Tensor

from forebay.backends.torch import plain
from forebay.backends.torch.operands import Kernels
from forebay.memory.gpu import Card
from forebay.memory.heap import map_zeroed
from forebay.runtime.errors import Unsuited

Work = Callable[[], None]
Graphed = tuple[Work, Work]
"""A function that makes some work's inputs harmless, and then the work to capture."""
DeviceEvent = Any
"""A point in the device's work."""
MAX_BESIDE_TENSORS = 2 << 30
"""Only the driver sees what kernels' code and graphs take. More than this is another process that is starting."""


class Device:
    """CPU tensors as a device. Work is done when its call returns, and a graph is just the padded work itself."""

    card: Card | None = None
    kernels: Kernels = plain

    def __init__(self, name: str = "cpu") -> None:
        self.torch_device = torch.device(name)
        self.arithmetic = f"PyTorch {torch.__version__} with {torch.backends.cpu.get_cpu_capability()}"
        """Names the libraries and the processor that decide how results are rounded."""

    def pinned(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8)

    def pool(self, size: int) -> tuple[Tensor, Callable[[int], None]]:
        """Return a pool of bytes, and a function that gives back its memory from some offset on."""
        memory = map_zeroed(size)

        def release(offset: int) -> None:
            start = -(-offset // mmap.PAGESIZE) * mmap.PAGESIZE
            if start < size:
                memory.madvise(mmap.MADV_DONTNEED, start)

        return torch.frombuffer(memory, dtype=torch.uint8), release

    def capture(self, works: list[Graphed]) -> list[Work]:
        """Return a replay of each work. The replays share the memory of all tensors that do not outlive one."""
        return [work for _, work in works]

    def record_event(self) -> DeviceEvent:
        return time.clock_gettime_ns(time.CLOCK_MONOTONIC)

    def wait(self, event: DeviceEvent) -> None:
        pass

    def nanoseconds(self, first: DeviceEvent, second: DeviceEvent) -> int:
        return int(second - first)

    def memory_used(self) -> int:
        """Return the bytes taken of the `card` since it was opened. Another process's growth may count too."""
        return 0

    def empty_cache(self) -> None:
        """Give back the memory that is only cached."""
        gc.collect()


class Cuda(Device):
    def __init__(self, index: int) -> None:
        if not torch.cuda.is_available():
            cause = "finds no GPU. Check nvidia-smi" if torch.version.cuda else "is built without CUDA. Install another"
            raise Unsuited(f"PyTorch {torch.__version__} {cause}, or use --device cpu.")
        count = torch.cuda.device_count()
        if index >= count:
            raise Unsuited(f"--device is cuda:{index}, but the last GPU here is cuda:{count - 1}.")
        name = torch.cuda.get_device_name(index)
        if torch.cuda.get_device_capability(index) < (8, 0):
            raise Unsuited(f"The {name} is older than Ampere, which the kernels need. Use --device cpu.")
        import triton

        from forebay.backends.torch import kernels

        super().__init__(f"cuda:{index}")
        try:
            torch.cuda.set_device(index)
            torch.cuda.set_stream(torch.cuda.Stream())  # Graphs cannot be captured on the default one.
            self.empty_cache()
            self._free, total = torch.cuda.mem_get_info()
            self._reserved = torch.cuda.memory_reserved()
        except RuntimeError as error:  # The card is full, or another process has it to itself.
            raise Unsuited(
                f"Cannot open the {name} ({str(error).splitlines()[0]}). Free it, or use --device cpu."
            ) from None
        try:
            triton.runtime.driver.active.get_current_target()  # Triton builds its driver on first use.
        except AssertionError:  # Triton asserts that it has found the library to link with.
            raise Unsuited(
                "Triton cannot find libcuda.so.1. Run ldconfig, set TRITON_LIBCUDA_PATH to the folder that holds it, "
                "or use --device cpu."
            ) from None
        except ImportError as error:
            raise Unsuited(
                f"Triton cannot load the driver that it built ({error}). Set TRITON_CACHE_DIR to a folder that is not "
                "mounted noexec, update NVIDIA's driver, or use --device cpu."
            ) from None
        except (RuntimeError, OSError, SubprocessError) as error:
            raise Unsuited(
                f"Triton cannot build its driver ({error}). Install gcc and Python's headers, or use --device cpu."
            ) from None
        _accumulate_in_float32()
        self.card = Card(name, total, self._free)
        self.kernels = kernels
        self.arithmetic = f"PyTorch {torch.__version__} and Triton {triton.__version__} on {name}"

    def pinned(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, pin_memory=True)

    def pool(self, size: int) -> tuple[Tensor, Callable[[int], None]]:
        """None of the pool is ever given back, since graphs hold its address."""
        return torch.empty(size, dtype=torch.uint8, device=self.torch_device), lambda _: None

    def capture(self, works: list[Graphed]) -> list[Work]:
        for feed, work in works:  # Kernels compile, and cuBLAS sets itself up, on first use. Neither can be captured.
            feed()
            work()
        self.empty_cache()
        pool = torch.cuda.graph_pool_handle()
        graphs = [torch.cuda.CUDAGraph() for _ in works]
        for (feed, work), graph in zip(works, graphs, strict=True):
            feed()
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")  # NCCL's threads call CUDA meanwhile.
            work()
            graph.capture_end()
            graph.replay()  # The first replay uploads it, which takes memory.
        return [graph.replay for graph in graphs]

    def record_event(self) -> DeviceEvent:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def wait(self, event: DeviceEvent) -> None:
        event.synchronize()

    def nanoseconds(self, first: DeviceEvent, second: DeviceEvent) -> int:
        return int(1e6 * first.elapsed_time(second))

    def memory_used(self) -> int:
        torch.cuda.synchronize()
        tensors = torch.cuda.memory_reserved() - self._reserved
        return min(max(self._free - torch.cuda.mem_get_info()[0], tensors), tensors + MAX_BESIDE_TENSORS)

    def empty_cache(self) -> None:
        super().empty_cache()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()


def check_gpu_count(first: int, ranks: int) -> None:
    """Refuse more ranks than GPUs. If there is no GPU at all, `Cuda` says why."""
    count = torch.cuda.device_count()
    if first < count < first + ranks:
        raise Unsuited(
            f"--tensor-parallel-size is {ranks}, which needs cuda:{first} to cuda:{first + ranks - 1}, but the last "
            f"GPU here is cuda:{count - 1}. Lower it, or make more GPUs visible."
        )


def _accumulate_in_float32() -> None:
    """Stop cuBLAS from adding up the parts of a split product in 16 bits, which PyTorch allows by default."""
    matmul = torch.backends.cuda.matmul
    matmul.allow_bf16_reduced_precision_reduction = False
    matmul.allow_fp16_reduced_precision_reduction = False
    matmul.allow_fp16_accumulation = False


def out_of_memory(error: RuntimeError) -> bool:
    """The driver and cuBLAS report a lack of memory in their own ways, as when they load a kernel on first use."""
    return isinstance(error, torch.OutOfMemoryError) or any(
        words in str(error) for words in ("out of memory", "ALLOC_FAILED")
    )
