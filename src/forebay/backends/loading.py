"""Opening a back end: its settings, what it will take, and the loading itself."""

from typing import NamedTuple, Protocol

import msgspec

from forebay.backends.protocol import Backend, CostModel
from forebay.config.options import Placement
from forebay.memory.plan import Footprint
from forebay.models.model import Model
from forebay.models.weights.checkpoint import WeightSource


class ModelFiles(NamedTuple):
    model: Model
    weights: WeightSource


class BackendConfig(msgspec.Struct, frozen=True):
    options: Placement
    threads: int
    sequences: int
    memory: int
    """The whole budget, which bounds a KV pool in this machine's memory."""
    max_model_len: int | None = None
    max_view_tokens: int = 0
    """The most tokens in one view of an image, for `read_model`. At 0 no vision tower is loaded."""
    default_gpu_memory: str | None = None
    """The value to use if --gpu-memory is not given. Unlike that flag, it does not ask for a GPU."""
    lora_rank: int = 0
    """The highest rank that an adapter may have. At 0 there are no adapters, and nothing is spent on them."""
    lora_bytes: int = 0
    """The most that the blobs of all loaded adapters take together."""
    rank: int = 0
    """This process's rank, under tensor parallelism. The other fields are for all ranks together."""
    rendezvous: str = ""
    """The path of an empty file through which the ranks find each other."""


class Loaded(NamedTuple):
    backend: Backend
    draft: Backend | None
    footprint: Footprint
    resident: int
    """The part of the footprint that loading has already added to the process."""


class Roofline(NamedTuple):
    bytes_per_second: float
    operations_per_second: float
    """A multiply-add counts as two operations."""
    instructions: str = "matrix products"
    """What reached that rate."""


class StepWork(NamedTuple):
    products: int
    """The multiply-adds that the cost model counts as 1."""
    read: int
    """The bytes of weights that a step of one token reads. `costs.reading` scales that to a larger step."""
    costs: CostModel


class Loader(Protocol):
    """A model, and perhaps its draft, of which nothing large is in memory yet.

    With a draft, both back ends have a single cache group. Every page number then has room for the draft's KV too,
    and with several groups most of that room would be wasted.
    """

    footprint: Footprint
    step_work: StepWork

    def load(self) -> Loaded: ...

    def roofline(self) -> Roofline:
        """Measure the device's limits for this model's arithmetic."""
        ...
