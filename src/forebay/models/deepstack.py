"""DeepStack: features from the middle of a vision tower are added to an image's tokens after the first few blocks."""

from dataclasses import dataclass, replace

from forebay.models.layers import Norm
from forebay.models.model import Model, Residual
from forebay.models.ops import Ops, T


@dataclass(frozen=True)
class DeepStackSum:
    """A body that adds one level of `Chunk.deepstack` to the hidden state. Its result is the whole sum."""

    level: int
    levels: int

    mixes_tokens = True
    """The features are laid out by the step's rows, so the sum cannot wait for the rows that the head takes."""

    def begin(self, ops: Ops[T], x: T, norm: Norm | None = None) -> tuple[T, ...]:
        return (ops.add_deepstack(x, self.level, self.levels),)

    def finish(self, ops: Ops[T], begun: tuple[T, ...], residual: T | None) -> T:
        return begun[0]


def with_deepstack(model: Model, levels: int) -> Model:
    """Returns the model with a sum at the end of each of its first `levels` blocks."""
    first = ((*block, Residual(None, DeepStackSum(level, levels))) for level, block in enumerate(model.blocks[:levels]))
    return replace(model, blocks=(*first, *model.blocks[levels:]))
