"""A model's weights on a device, by the layers that use them."""

from typing import NamedTuple

import torch
from torch import Tensor

from forebay.backends.state_layout import stateful_layers
from forebay.backends.torch.operands import NormWeights
from forebay.backends.torch.packed import Matrix
from forebay.backends.torch.reading import WeightReader
from forebay.backends.torch.routes import RouterWeights
from forebay.backends.torch.weight_layout import WeightLayout
from forebay.models.experts import Experts
from forebay.models.layers import (
    Alibi,
    Clamp,
    Linear,
    LocalMask,
    Norm,
    PositionBias,
    RelativeBias,
    Rotary,
    Standardization,
    Weight,
)
from forebay.models.model import Model, find_all
from forebay.runtime.progress import progress


class LinearPart(NamedTuple):
    """The weights of a layer that make one product, and the columns of the layer's result that it gives."""

    matrix: Matrix
    bias: Tensor | None
    columns: slice


class TorchWeights:
    def __init__(self, model: Model, layout: WeightLayout, reader: WeightReader, dtype: torch.dtype) -> None:
        layers = progress("Loading weights", layout.matrices)
        self.linears = {layer: _parts(layer, layout, reader, dtype) for layer in layers}
        self.routers = {layer: _router(layer, reader) for layer in find_all(model, Experts)}
        self.norms = {layer: _norm(layer, reader) for layer in find_all(model, Norm)}
        positions = [model.tower.embedding.positions.table] if model.tower else []
        self.host_tensors = {each: reader.on_host(each) for each in (*model.head_tensors, *positions)}
        """A pooling head's layers, and a vision tower's position table."""
        sinks = tuple(layer.sinks for layer in model.attentions)
        scales = tuple(residual.scale for residual in model.residuals)
        users = *sinks, *scales, *stateful_layers(model), *find_all(model, Clamp), *find_all(model, Standardization)
        self.vectors = {each: reader.plain((each,)) for each in find_all(users, Weight)}
        """The tensors that belong to no product and no norm."""
        self.frequencies = {
            rotary: torch.tensor(rotary.frequencies, dtype=torch.float32, device=reader.device)
            for rotary in find_all(model, Rotary)
        }
        self.axes = {each: torch.tensor(each.axes, device=reader.device) for each in self.frequencies if each.axes}
        self.biases: dict[PositionBias | None, Tensor] = {
            bias: reader.plain((bias.table,))[:, list(bias.buckets(bias.max_distance))].contiguous()
            for bias in find_all(model, RelativeBias)
        }
        for layer in model.attentions:
            mask = layer.position_bias
            if isinstance(mask, LocalMask):
                self.biases[mask] = torch.from_numpy(mask.table(layer.heads, mask.radius + 1)).to(reader.device)
        self.slopes = {
            alibi: torch.tensor(alibi.slopes, dtype=torch.float32, device=reader.device)
            for alibi in find_all(model, Alibi)
        }


def _norm(layer: Norm, reader: WeightReader) -> NormWeights:
    """The kernels centre a row if they are given a bias, so a layer norm without one gets zeros."""
    gain = reader.plain((layer.gain,)).add_(layer.base)
    zeros = torch.zeros_like(gain) if layer.centred else None
    return NormWeights(gain, reader.plain((layer.bias,)) if layer.bias else zeros, float(layer.eps))


def _parts(layer: Linear, layout: WeightLayout, reader: WeightReader, dtype: torch.dtype) -> list[LinearPart]:
    biases = dict(zip(layer.weights, layer.biases, strict=False))
    parts = []
    first = 0
    for matrix in layout.matrices[layer]:
        bias = reader.plain(tuple(biases[weight] for weight in matrix.weights), dtype).flatten() if biases else None
        parts.append(LinearPart(reader.matrix(matrix, dtype), bias, slice(first, first + matrix.outputs)))
        first += matrix.outputs
    return parts


def _router(layer: Experts, reader: WeightReader) -> RouterWeights:
    routing = layer.routing
    scales = torch.full((routing.experts,), float(routing.scale * layer.last.scale), device=reader.device)
    if routing.expert_scales:
        scales *= reader.plain((routing.expert_scales,))
    return RouterWeights(routing, reader.plain((routing.choice_bias,)) if routing.choice_bias else None, scales)
