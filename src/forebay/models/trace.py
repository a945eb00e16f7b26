"""Runs a model over widths in place of tensors, to list the layers that a token passes through."""

from math import prod

from forebay.models.ops import Attention, Linear, Model, Norm, Shape


class ShapeTracer:
    """The operations protocol over widths alone. A layer is listed once for each time that it runs."""

    def __init__(self, shape: Shape) -> None:
        self._shape = shape
        self.linears: list[Linear] = []
        self.attentions: list[Attention] = []

    @property
    def products(self) -> int:
        """The multiply-adds of one token in the linear layers."""
        return sum(prod(weight.shape) for layer in self.linears for weight in layer.weights)

    @property
    def widest(self) -> int:
        return max(layer.inputs + layer.outputs * (3 if layer.gated else 1) for layer in self.linears)

    def embed_tokens(self, table: Linear, given_scale: float = 1.0) -> int:
        return table.inputs

    def embed_positions(self, table: Linear, residual: int) -> int:
        return residual

    def norm(self, x: int, layer: Norm, residual: int | None = None) -> int:
        return x

    def linear(self, x: int, layer: Linear, residual: int | None = None) -> int:
        self.linears.append(layer)
        return layer.outputs

    def attention(self, qkv: int, layer: Attention) -> int:
        self.attentions.append(layer)
        return self._shape.heads * self._shape.head_size


class ModelTrace:
    """The layers of a model's `hidden` method (the body) and of its `logits` method (the head)."""

    def __init__(self, model: Model) -> None:
        self.body = ShapeTracer(model.shape)
        self.head = ShapeTracer(model.shape)
        self.hidden_widths = model.hidden(self.body)
        model.logits(self.head, self.hidden_widths)
