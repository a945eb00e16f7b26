"""Says which layers' KV a page holds. Each back end decides how the bytes of one layer lie within the page."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from math import gcd
from typing import Self

from forebay.models.cache_groups import CacheGroup
from forebay.models.layers import Attention, HeadShape
from forebay.models.model import Model, find_all
from forebay.models.vision import Tower
from forebay.runtime.errors import StartupError

LayerSize = Callable[[HeadShape], int]
"""Gives the room that one layer takes in a page, in a unit of the back end's choice."""


@dataclass(frozen=True, kw_only=True)
class PageLayout:
    """A page holds `page_tokens` tokens of one group's layers. Every page has room for the largest group."""

    groups: tuple[CacheGroup, ...]
    page_tokens: int
    head_shapes: Mapping[int, HeadShape]
    """The heads of each layer, by `Attention.layer`."""
    causal: bool
    encoder_layers: tuple[int, ...] = ()
    cross_layers: tuple[int, ...] = ()
    """The layers whose KV the pages of an encoder's input hold: first the encoder's own, and finally these instead."""
    hidden_bytes: int = 0
    """The size of one token's float32 hidden state, which such a page holds after the encoder's own KV."""

    @classmethod
    def of(cls, model: Model, groups: tuple[CacheGroup, ...], page_tokens: int) -> Self:
        layers = find_all(model.without_tower, Attention)
        head_shapes = {layer.layer: layer.head_shape for layer in layers}
        if any(layer.head_shape != head_shapes[layer.layer] for layer in layers):
            raise StartupError("Attention layers with different heads cannot share their KV. Choose another model.")
        if len({layer.causal for layer in model.attentions}) > 1:
            raise StartupError(
                "Only some of this model's attention layers are causal, and Forebay masks all alike. "
                "Choose another model."
            )
        layout = cls(groups=groups, page_tokens=page_tokens, head_shapes=head_shapes, causal=model.causal)
        if not model.encoder:
            return layout
        return replace(
            layout,
            encoder_layers=tuple(sorted({each.attention.layer for each in model.encoder.projections})),
            cross_layers=tuple(layer.layer for layer in model.cross_attentions),
            hidden_bytes=4 * model.shape.hidden,
        )

    @classmethod
    def of_tower(cls, tower: Tower, page_tokens: int) -> Self:
        """Return the layout of a vision tower's own pages. A view has only the table of an encoder's input."""
        head_shapes = {layer.layer: layer.head_shape for layer in find_all(tower, Attention)}
        return cls(
            groups=(),
            page_tokens=page_tokens,
            head_shapes=head_shapes,
            causal=False,
            encoder_layers=tuple(sorted(head_shapes)),
            hidden_bytes=4 * tower.width,
        )

    @property
    def has_encoder(self) -> bool:
        """Whether the last page table is that of an encoder's input."""
        return self.hidden_bytes > 0

    @property
    def tables(self) -> int:
        """The number of a sequence's page tables: one for each group, and then any table of an encoder's input."""
        return len(self.groups) + self.has_encoder

    @property
    def queries_per_kv_head(self) -> int:
        """The largest number that divides every layer's query heads per KV head."""
        return gcd(*(shape.group for shape in self.head_shapes.values()))

    def page_size(self, size_of: LayerSize) -> int:
        """Return the room that KV takes. An encoder also needs room for a page's tokens after `hidden_offset`."""
        return max(self._size(layers, size_of) for _, layers in self._contents)

    def hidden_offset(self, size_of: LayerSize) -> int:
        """Return the offset in a page at which an encoder keeps its hidden states between two passes."""
        return self._size(self.encoder_layers, size_of)

    def locate(self, attention: Attention, size_of: LayerSize) -> tuple[int, int]:
        """Return the index of the layer's page table, and the layer's offset within that table's pages."""
        index, layers = next((index, layers) for index, layers in self._contents if attention.layer in layers)
        return index, self._size(layers[: layers.index(attention.layer)], size_of)

    def max_table_entries(self, sequences: int, context: int, step_tokens: int) -> int:
        """Return the most pages that one step's tables can list, over all groups and any encoder's inputs."""
        whole = sequences * -(-context // self.page_tokens)
        entries = whole if self.has_encoder else 0
        for group in self.groups:
            # A chunk sees its own tokens and a window before them, with part of a page at either end.
            visible = (sequences * (group.window or context) + step_tokens) // self.page_tokens + 2 * sequences
            entries += min(whole, visible)
        return entries

    @property
    def _contents(self) -> list[tuple[int, tuple[int, ...]]]:
        """Each list of layers that a page may hold, after the index of the table that has such pages."""
        last = len(self.groups)
        own = [(index, group.layers) for index, group in enumerate(self.groups)]
        return [*own, (last, self.encoder_layers), (last, self.cross_layers)]

    def _size(self, layers: tuple[int, ...], size_of: LayerSize) -> int:
        return sum(size_of(self.head_shapes[layer]) for layer in layers)
