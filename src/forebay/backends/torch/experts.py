"""A layer of experts: routing, a grouped product on each side of the activation, and the weighted sum.

Every tensor's shape follows from the number of tokens, and nothing is read on the host, so a graph can hold the layer.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from forebay.backends.torch.group import Group
from forebay.backends.torch.operands import Kernels
from forebay.backends.torch.routes import Routes
from forebay.backends.torch.weights import TorchWeights
from forebay.models.experts import Experts
from forebay.models.layers import Linear


@dataclass(frozen=True)
class ExpertsPass:
    layer: Experts
    kernels: Kernels
    weights: TorchWeights
    group: Group
    invariant: bool

    def run(self, x: Tensor, logits: Tensor, live: Tensor, shared: Tensor | None) -> Tensor:
        """Rows that are not `live` are padding. They go to no expert, and their results are undefined."""
        layer = self.layer
        routes = self._route(logits, live)
        inner = x.new_empty((routes.chosen.numel(), layer.first.stored.outputs))
        self.kernels.activate(inner, self._product(x, layer.first, routes), layer.clamp or layer.first.activation)
        inner = self.group.gather_output(inner, layer.first)
        results = self._product(inner, layer.last, routes).view(*routes.chosen.shape, -1)  # [tokens, top_k, hidden]
        out = x.new_empty((len(x), layer.last.stored.outputs))
        gates = None if shared is None else logits[:, layer.routing.experts]
        own_shared = None if shared is None else self.group.own_columns(shared)
        self.kernels.add_up(out, results, routes.weights, own_shared, gates)
        return self.group.gather_output(out, layer.last)

    def _route(self, logits: Tensor, live: Tensor) -> Routes:
        routing = self.layer.routing
        tokens = len(logits)
        routes = Routes(
            chosen=logits.new_empty((tokens, routing.top_k), dtype=torch.int32),
            weights=logits.new_empty((tokens, routing.top_k), dtype=torch.float32),
            counts=logits.new_zeros(routing.experts, dtype=torch.int32),
            pairs=logits.new_empty((routing.experts, tokens), dtype=torch.int32),
        )
        self.kernels.route(routes, logits, live, self.weights.routers[self.layer])
        return routes

    def _product(self, x: Tensor, layer: Linear, routes: Routes) -> Tensor:
        parts = self.weights.linears[layer.stored]
        out = x.new_empty((routes.chosen.numel(), parts[-1].columns.stop))
        for part in parts:
            self.kernels.grouped_linear(out[:, part.columns], x, part.matrix, part.bias, self.invariant, routes)
        return out
