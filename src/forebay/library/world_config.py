"""TensorRT-LLM's way to say which devices share a model, as options of the engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Self

from msgspec import Meta

from forebay.config.validation import validate
from forebay.runtime.errors import StartupError


@dataclass(frozen=True)
class WorldConfig:
    """Forebay starts the ranks itself, so the caller's program runs once, as rank 0."""

    tensor_parallelism: Annotated[int, Meta(ge=1)] = 1
    pipeline_parallelism: Annotated[int, Meta(ge=1)] = 1
    rank: int = 0
    gpus_per_node: Annotated[int, Meta(ge=1)] = 8
    device_ids: Sequence[int] | None = None

    def __post_init__(self) -> None:
        validate(self)

    @classmethod
    def mpi(
        cls,
        gpus_per_node: int = 8,
        tensor_parallelism: int = 1,
        pipeline_parallelism: int = 1,
        device_ids: Sequence[int] | None = None,
    ) -> Self:
        return cls(tensor_parallelism, pipeline_parallelism, 0, gpus_per_node, device_ids)

    @property
    def size(self) -> int:
        return self.tensor_parallelism * self.pipeline_parallelism

    @property
    def is_tensor_parallel(self) -> bool:
        return self.tensor_parallelism > 1

    @property
    def is_pipeline_parallel(self) -> bool:
        return self.pipeline_parallelism > 1


def with_world(options: dict[str, Any], world: WorldConfig | None) -> dict[str, Any]:
    """Return the options with those that the world stands for."""
    if world is None:
        return options
    if not isinstance(world, WorldConfig):
        raise StartupError(f"world_config is a {type(world).__name__}, but must be a WorldConfig.")
    if world.is_pipeline_parallel:
        raise StartupError(
            f"pipeline_parallelism is {world.pipeline_parallelism}, but Forebay has only tensor parallelism. "
            f"Set it to 1, and tensor_parallelism to {world.size}."
        )
    if world.rank:
        raise StartupError(f"rank is {world.rank}, but Forebay starts the other ranks itself. Run without mpirun.")
    if world.size > world.gpus_per_node:
        raise StartupError(f"tensor_parallelism is {world.size}, but all ranks share one node. Raise gpus_per_node.")
    implied: dict[str, Any] = {"tensor_parallel_size": world.size}
    if world.device_ids:
        first = world.device_ids[0]
        if list(world.device_ids[: world.size]) != list(range(first, first + world.size)):
            raise StartupError(
                f"device_ids is {world.device_ids}, but must begin with {world.size} consecutive ids. "
                "Choose and order the GPUs with CUDA_VISIBLE_DEVICES instead."
            )
        implied["device"] = f"cuda:{first}"
        if options.get("device") in ("auto", "cuda"):  # These name no GPU, so they agree with any.
            options = options | {"device": implied["device"]}
    for name, value in implied.items():
        if options.get(name, value) != value:
            raise StartupError(f"{name} is {options[name]!r}, but world_config makes it {value!r}. Leave one out.")
    return options | implied
