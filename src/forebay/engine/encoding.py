"""The engine's record of one input to an encoder or a vision tower. The back end alone knows what its pages hold."""

from dataclasses import dataclass


@dataclass(slots=True, eq=False)
class Encoding:
    """All running sequences with the same input share this, and whichever of them has its turn advances it for all."""

    length: int
    """The number of tokens in the input, or of patches in a view."""
    table: list[int]
    tiles: int
    """The encoder's whole work, in the unit that `EncoderChunk` describes."""
    computed: int = 0
    """How many tiles have been planned. Steps run in order, so any later chunk finds them computed."""
    holders: int = 0

    @property
    def gap(self) -> int:
        return self.tiles - self.computed

    def tokens_for(self, tiles: int) -> int:
        """The share of the input's tokens that so many tiles stand for."""
        return self.length * tiles // self.tiles
