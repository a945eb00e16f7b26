"""Runs a model over widths in place of tensors, to learn the sizes and costs that back ends plan with."""

from collections import Counter
from collections.abc import Iterable, Sequence
from math import prod

from forebay.models.experts import Experts
from forebay.models.layers import Attention, Clamp, Linear, Norm, Standardization, Weight
from forebay.models.model import Model
from forebay.models.recurrent import Convolution, Scan
from forebay.models.vision import Tower


class ShapeTracer:
    """An implementation of `Ops` whose values are widths. It lists a layer once for each time that the layer runs."""

    def __init__(self) -> None:
        self.linears: list[Linear] = []
        self.attentions: list[Attention] = []
        self.scans: list[Scan] = []
        self.mixtures: list[Experts] = []
        """The layers of experts, whose products are not among the `linears`."""

    @property
    def products(self) -> int:
        """The multiply-adds of one token. A scan decays its state, adds to it and multiplies it by the query."""
        return self.weights_read + 3 * sum(layer.state_size for layer in self.scans)

    @property
    def weights_read(self) -> int:
        """The weights that one token reads in the linear layers and in the experts that it chooses."""
        dense = sum(prod(weight.shape) for layer in self.linears for weight in layer.weights)
        return dense + sum(layer.routing.top_k * layer.expert_size for layer in self.mixtures)

    @property
    def widest(self) -> int:
        """The most values that one linear layer holds for a token: its input, its output and any gated halves."""
        return max(layer.inputs + layer.outputs * (3 if layer.gated else 1) for layer in self.linears)

    def embed_tokens(self, table: Linear, prompt_embeds_scale: float = 1.0) -> int:
        return table.inputs

    def embed_positions(self, table: Linear, residual: int) -> int:
        return residual

    def embed_segments(self, table: Linear, residual: int) -> int:
        return residual

    def embed_again(self, table: Linear, stand_in: int, residual: int) -> int:
        return residual

    def add_deepstack(self, x: int, level: int, levels: int) -> int:
        return x

    def multiply(self, x: int, factors: int, first_column: int) -> int:
        return x

    def scale(self, x: int, factor: Weight) -> int:
        return x

    def clamp(self, parts: Sequence[tuple[int, Clamp]]) -> int:
        return sum(width for width, _ in parts)

    def standardize(self, x: int, layer: Standardization) -> int:
        return x

    def norm(self, x: int, layer: Norm, residual: int | None = None) -> int:
        return x

    def linear(self, x: int, layer: Linear, residual: int | None = None, norm: Norm | None = None) -> int:
        self.linears.append(layer)
        return layer.outputs

    def experts(
        self, x: int, logits: int, layer: Experts, shared: int | None = None, residual: int | None = None
    ) -> int:
        self.mixtures.append(layer)
        return layer.last.outputs

    def convolve(self, projected: int, layer: Convolution) -> int:
        return layer.channels

    def scan(self, convolved: int, projected: int, layer: Scan) -> int:
        self.scans.append(layer)
        return layer.width

    def attention(self, qkv: int, layer: Attention) -> int:
        self.attentions.append(layer)
        return layer.heads * layer.head_size

    def write_kv(self, kv: int, layer: Attention) -> None:
        pass


class ModelTrace:
    """The layers of a model's `hidden` method (the body) and of its `logits` method (the head).

    A cost is an amount of arithmetic, where taking one token through the body's linear layers and scans counts as 1.
    """

    def __init__(self, model: Model) -> None:
        self.body = ShapeTracer()
        self.head = ShapeTracer()
        self.hidden_widths = model.hidden(self.body)
        model.logits(self.head, self.hidden_widths)
        self._cross_attentions = model.cross_attentions
        self.encoder: list[ShapeTracer] = []
        """The layers of each pass of an encoder-decoder's encoder."""
        if model.encoder:
            self.encoder = [ShapeTracer() for _ in range(model.encoder.passes)]
            width = model.encoder.first_pass(self.encoder[0])
            for index in range(1, model.encoder.passes):
                model.encoder.later_pass(self.encoder[index], index, width)
        self.tower: list[ShapeTracer] = []
        self.connectors: list[ShapeTracer] = []
        """For each pass of a vision tower, the layers that take its patches, and those that take its merged groups."""
        self._group = 1
        if model.tower:
            self._trace_tower(model.tower)

    def _trace_tower(self, tower: Tower) -> None:
        self._group = tower.merge**2
        self.tower = [ShapeTracer() for _ in range(tower.passes)]
        self.connectors = [ShapeTracer() for _ in range(tower.passes)]
        tower.first_pass(self.tower[0], tower.embedding.linear.inputs, tower.width)
        for index in range(1, tower.passes):
            tower.later_pass(self.tower[index], index, tower.width)
        for connector in tower.connectors:
            connector.projector(self.connectors[connector.after], connector.merged_width(tower.width, self._group))

    @property
    def weights_read(self) -> int:
        """The number of weights that a step of one token reads."""
        return self.body.weights_read + self.head.weights_read

    @property
    def expert_reads(self) -> dict[float, float]:
        """The share of `weights_read` that is in experts, by the chance that a token chooses a given one of them."""
        weights: Counter[float] = Counter()
        for layer in (*self.body.mixtures, *self.head.mixtures):
            weights[layer.routing.top_k / layer.routing.experts] += layer.routing.top_k * layer.expert_size
        return {chance: count / self.weights_read for chance, count in weights.items()}

    @property
    def logits_cost(self) -> float:
        """The cost of one row of logits."""
        return self.head.products / self.body.products

    def attention_costs(self, part: ShapeTracer) -> dict[int | None, float]:
        """The cost of attending to one token in the body or the head, for each sliding window. None means no window."""
        products: Counter[int | None] = Counter()
        for layer in part.attentions:
            if layer not in self._cross_attentions:
                products[layer.max_visible] += _attention_products([layer])
        return {window: count / self.body.products for window, count in products.items()}

    @property
    def cross_attention_cost(self) -> float:
        """The cost of attending to one token of the encoder's input, in all the decoder's layers."""
        return _attention_products(self._cross_attentions) / self.body.products

    @property
    def encoder_costs(self) -> tuple[tuple[float, float], ...]:
        """For each of the encoder's passes, the cost of one token and that of its attending to one token."""
        unit = self.body.products
        return tuple((part.products / unit, _attention_products(part.attentions) / unit) for part in self.encoder)

    @property
    def tower_costs(self) -> tuple[tuple[float, float], ...]:
        """For each of the tower's passes, the cost of one patch and that of its attending to one patch."""
        unit = self.body.products
        return tuple(
            ((part.products + merged.products / self._group) / unit, _attention_products(part.attentions) / unit)
            for part, merged in zip(self.tower, self.connectors, strict=True)
        )


def _attention_products(layers: Iterable[Attention]) -> int:
    return sum(2 * layer.heads * layer.head_size for layer in layers)
