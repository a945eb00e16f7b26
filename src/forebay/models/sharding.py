"""Rewrites a model into the shard that one rank runs under tensor parallelism.

Every matrix is cut by its outputs, and the ranks gather their results. No sum is ever split among ranks, so an output
takes the same arithmetic at any number of them. Attention and the gated delta rule are cut by heads, with their KV and
state. Everything else, such as a norm or a router, is repeated on every rank. All ranks' shards have the same shapes,
except that rank 0 alone has any vision tower, which is not cut. The other ranks get its outputs with their chunks.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

from forebay.models.layers import Alibi, Attention, KvSource, Linear, PositionBias, RelativeBias, Weight
from forebay.models.mixture import Mixture, MixtureBesideMlp
from forebay.models.model import KvProjection, Model, Recurrent, SelfAttention, find_all
from forebay.models.recurrent import DeltaRule
from forebay.runtime.errors import StartupError


@dataclass(frozen=True, kw_only=True)
class WeightSlice(Weight):
    """Some rows of a weight. Files know only the `whole`."""

    whole: Weight
    taken: tuple[range, ...]
    """The rows of the whole weight that the slice consists of, end to end."""


@dataclass(frozen=True, kw_only=True)
class GatheredLinear(Linear):
    """A layer of which each rank computes a share of the outputs. Gathering gives every rank the whole result."""

    widths: tuple[int, ...]
    """The whole width of each weight's outputs. A gated layer's result has only one."""
    gathers_input: bool = False
    """Whether a rank has only its own heads of the input, so that the input must be gathered first."""

    @property
    def outputs(self) -> int:
        return sum(self.widths)


def whole_of(weight: Weight) -> Weight:
    """Returns the weight as the files know it."""
    return replace(weight.whole, expert=weight.expert) if isinstance(weight, WeightSlice) else weight


def rows_of(weight: Weight) -> tuple[range, ...]:
    """Returns the rows of `whole_of(weight)` that the weight consists of."""
    return weight.taken if isinstance(weight, WeightSlice) else (range(weight.shape[0]),)


class Shard(NamedTuple):
    rank: int
    ranks: int

    def share(self, count: int) -> int:
        """Returns how many of `count` outputs each rank computes."""
        return -(-count // self.ranks)

    def outputs(self, count: int) -> list[range]:
        """Returns this rank's outputs. A rank that would have fewer pads with the first ones, which gathering drops."""
        share = self.share(count)
        own = range(count)[self.rank * share :][:share]
        return [own, range(share - len(own))]

    def heads(self, count: int, width: int = 1, first: int = 0) -> range:
        """Returns the columns of this rank's heads, of `count` that start at column `first`. Too few are repeated."""
        start = first + self.rank * count // self.ranks * width
        return range(start, start + self.share(count) * width)


def shard_model(model: Model, shard: Shard) -> Model:
    if shard.ranks == 1:
        return model
    _check_heads(find_all(model.without_tower, Attention), shard.ranks)
    result: Model = _cut(model.without_tower, shard)
    return replace(result, tower=model.tower) if shard.rank == 0 else result


def _check_heads(layers: list[Attention], ranks: int) -> None:
    def divides(layer: Attention, count: int) -> bool:
        return not layer.heads % count and not (layer.kv_heads % count and count % layer.kv_heads)

    for layer in layers:
        if not divides(layer, ranks):
            possible = [count for count in range(1, layer.heads + 1) if all(divides(each, count) for each in layers)]
            raise StartupError(
                f"--tensor-parallel-size is {ranks}, but {layer.heads} attention heads with {layer.kv_heads} KV heads "
                f"cannot be divided among {ranks} ranks. Give one of {', '.join(map(str, possible))}."
            )


def _cut(node: Any, shard: Shard) -> Any:
    match node:
        case SelfAttention(first, attention, last):
            queries = shard.heads(attention.heads, attention.query_stride)
            columns = [queries, *_kv_columns(attention, shard)]
            return replace(
                node,
                first=_select(first, columns),
                attention=_cut_attention(attention, shard),
                last=_cut_linear(last, shard, gathers_input=True),
            )
        case KvProjection(linear=linear, attention=attention):
            starts = 0, attention.kv_heads * attention.head_size
            columns = [shard.heads(attention.kv_heads, attention.head_size, start) for start in starts]
            return replace(node, linear=_select(linear, columns), attention=_cut_attention(attention, shard))
        case Recurrent(scan=DeltaRule() as rule) if not rule.key_heads % shard.ranks:
            return _cut_delta_net(node, rule, shard)
        case Mixture() | MixtureBesideMlp():
            return replace(_cut_fields(node, shard), router=node.router)
        case Linear():
            return _cut_linear(node, shard)
        case tuple() if not hasattr(node, "_fields"):
            return tuple(_cut(part, shard) for part in node)
    return _cut_fields(node, shard) if is_dataclass(node) else node


def _cut_fields(node: Any, shard: Shard) -> Any:
    return replace(node, **{field.name: _cut(getattr(node, field.name), shard) for field in fields(node)})


def _cut_linear(layer: Linear, shard: Shard, gathers_input: bool = False) -> GatheredLinear:
    def cut(weights: tuple[Weight, ...]) -> tuple[Weight, ...]:
        return tuple(_slice(weight, shard.outputs(weight.shape[0])) for weight in weights)

    widths = (layer.outputs,) if layer.gated else tuple(weight.shape[0] for weight in layer.weights)
    own = replace(layer, weights=cut(layer.weights), biases=cut(layer.biases))
    return GatheredLinear(**vars(own), widths=widths, gathers_input=gathers_input)


def _cut_attention(layer: Attention, shard: Shard) -> Attention:
    heads = shard.heads(layer.heads)
    return replace(
        layer,
        heads=len(heads),
        kv_heads=shard.share(layer.kv_heads),
        sinks=_slice(layer.sinks, [heads]) if layer.sinks else None,
        position_bias=_cut_position_bias(layer.position_bias, heads) if layer.position_bias else None,
    )


def _cut_position_bias(bias: PositionBias, heads: range) -> PositionBias:
    if isinstance(bias, RelativeBias):
        return replace(bias, table=_slice(bias.table, [heads]))
    return Alibi(bias.slopes[heads.start : heads.stop]) if isinstance(bias, Alibi) else bias


def _kv_columns(layer: Attention, shard: Shard) -> list[range]:
    starts = {
        KvSource.PROJECTED: [layer.first_key, layer.first_value],
        KvSource.KEYS_AS_VALUES: [layer.first_key],
        KvSource.EARLIER_LAYER: [],
    }
    return [shard.heads(layer.kv_heads, layer.head_size, start) for start in starts[layer.kv_source]]


def _cut_delta_net(body: Recurrent, rule: DeltaRule, shard: Shard) -> Recurrent:
    """Other recurrent layers are repeated between their products. Mamba-2's norm, for one, runs across its heads."""
    starts = rule.columns
    heads = shard.heads(rule.heads)
    channels = [
        shard.heads(rule.key_heads, rule.key_size, starts.queries),
        shard.heads(rule.key_heads, rule.key_size, starts.keys),
        shard.heads(rule.heads, rule.value_size, starts.values),
    ]
    others = [
        shard.heads(rule.heads, rule.value_size, starts.gates),
        shard.heads(rule.heads, 1, rule.strengths_column),
        shard.heads(rule.heads, 1, starts.steps),
    ]
    convolution = body.convolution
    return Recurrent(
        first=_select(body.first, channels + others),
        convolution=replace(
            convolution,
            filters=_slice(convolution.filters, channels),
            bias=_slice(convolution.bias, channels) if convolution.bias else None,
        ),
        scan=replace(
            rule,
            heads=len(heads),
            key_heads=shard.share(rule.key_heads),
            log_rates=_slice(rule.log_rates, [heads]),
            step_bias=_slice(rule.step_bias, [heads]),
        ),
        last=_cut_linear(body.last, shard, gathers_input=True),
    )


def _select(layer: Linear, columns: Sequence[range]) -> Linear:
    """Returns the layer that computes only these columns of the result, which must be in rising order."""

    def cut(weights: tuple[Weight, ...]) -> tuple[Weight, ...]:
        slices = []
        for weight, stop in zip(weights, accumulate(weight.shape[0] for weight in weights), strict=True):
            first = stop - weight.shape[0]
            rows = [range(max(run.start, first) - first, min(run.stop, stop) - first) for run in columns]
            slices.append(_slice(weight, rows))
        return tuple(slices)

    return replace(layer, weights=cut(layer.weights), biases=cut(layer.biases))


def _slice(weight: Weight, rows: Sequence[range]) -> WeightSlice:
    return WeightSlice(
        weight.name,
        (sum(map(len, rows)), *weight.shape[1:]),
        sensitive=weight.sensitive,
        exact=weight.exact,
        experts=weight.experts,
        whole=weight,
        taken=tuple(run for run in rows if run),
    )
