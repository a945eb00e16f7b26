"""Builders for the families that have experts, and the layouts in which checkpoints store experts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from forebay.models.config import activation, unsupported
from forebay.models.experts import ClampedGlu, Experts, Routing
from forebay.models.families import Family, llama
from forebay.models.layers import Activation, Linear, Weight
from forebay.models.mixture import Mixture
from forebay.models.model import Mlp


class ExpertLayout(NamedTuple):
    """The names of the experts' tensors. If `gate` and `up` are one tensor, the gate is the first half of its rows."""

    gate: str
    up: str
    down: str
    transposed: bool = False


def one_by_one(module: str, gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj") -> ExpertLayout:
    """Returns the layout with three tensors for each expert, such as `module`.7.gate_proj.weight."""
    return ExpertLayout(f"{module}.*.{gate}.weight", f"{module}.*.{up}.weight", f"{module}.*.{down}.weight")


def fused(module: str) -> ExpertLayout:
    """Returns the layout that transformers keeps in memory, with two tensors for all the experts."""
    return ExpertLayout(f"{module}.gate_up_proj", f"{module}.gate_up_proj", f"{module}.down_proj")


def router(names: Sequence[str], experts: int, hidden: int, *, bias: bool = False, scale: float = 1.0) -> Linear:
    """Returns the product that gives the experts' logits. `names` are those that its module has in checkpoints."""

    def tensor(suffix: str, *shape: int) -> Weight:
        return _in_any_layout([Weight(f"{name}.{suffix}", shape, exact=True) for name in names])

    biases = (tensor("bias", experts),) if bias else ()
    return Linear((tensor("weight", experts, hidden),), biases, scale=scale)


def experts(
    routing: Routing, layouts: Sequence[ExpertLayout], hidden: int, inner: int, act: Activation, out_scale: float = 1.0
) -> Experts:
    """Returns experts of width `inner` that have no biases."""
    _check(routing)
    count = routing.experts
    gates = []
    ups = []
    for layout in layouts:
        other_half = inner if layout.gate == layout.up else 0
        gates.append(Weight(layout.gate, (inner, hidden), layout.transposed, after=other_half, experts=count))
        ups.append(Weight(layout.up, (inner, hidden), layout.transposed, before=other_half, experts=count))
    downs = [Weight(layout.down, (hidden, inner), layout.transposed, experts=count) for layout in layouts]
    return Experts(
        routing=routing,
        first=Linear((_in_any_layout(gates), _in_any_layout(ups)), activation=act, gated=True),
        last=Linear((_in_any_layout(downs),), scale=out_scale),
    )


def interleaved_experts(routing: Routing, module: str, hidden: int, inner: int, clamp: ClampedGlu) -> Experts:
    """Returns experts as gpt-oss stores them: transposed, with biases, and with the gate in the even outputs."""
    _check(routing)
    count = routing.experts

    def alternate(both: Weight) -> tuple[Weight, Weight]:
        return replace(both, runs=inner, after=1), replace(both, runs=inner, before=1)

    first = Linear(
        alternate(Weight(f"{module}.gate_up_proj", (inner, hidden), transposed=True, experts=count)),
        alternate(Weight(f"{module}.gate_up_proj_bias", (inner,), experts=count)),
        gated=True,
    )
    last = Linear(
        (Weight(f"{module}.down_proj", (hidden, inner), transposed=True, experts=count),),
        (Weight(f"{module}.down_proj_bias", (hidden,), experts=count),),
    )
    return Experts(routing=routing, first=first, last=last, clamp=clamp)


def mixture(
    config: llama.LlamaConfig,
    layer: int,
    routing: Routing,
    inner: int,
    *,
    shared: Mlp | None = None,
    shared_gate: str | None = None,
    may_transpose: bool = False,
) -> Mixture:
    """Returns a layer's mixture, under the names that Qwen and GLM use. `shared_gate` is a module's name within it."""
    name = f"model.layers.{layer}.mlp"
    hidden = config.hidden_size
    logits = router([f"{name}.gate"], routing.experts, hidden)
    if shared_gate:
        logits = Linear(logits.weights + router([f"{name}.{shared_gate}"], 1, hidden).weights)
    layouts = [one_by_one(f"{name}.experts"), fused(f"{name}.experts")]
    if may_transpose:
        layouts.append(layouts[-1]._replace(transposed=True))
    act = activation("hidden_act", config.hidden_act)
    return Mixture(logits, experts(routing, layouts, hidden, inner, act), shared)


def shared_expert(config: llama.LlamaConfig, layer: int, module: str, inner: int) -> Mlp:
    """Returns the gated MLP that is named `module` within a layer's mixture."""
    name = f"model.layers.{layer}.mlp.{module}"
    gate_and_up = {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}
    act = activation("hidden_act", config.hidden_act)
    return Mlp(
        first=llama.linear(config, config.hidden_size, gate_and_up, activation=act, gated=True),
        last=llama.linear(config, inner, {f"{name}.down_proj": config.hidden_size}),
    )


def granite_mixture(
    config: llama.LlamaConfig, layer: int, routing: Routing, out_scale: float, shared: Mlp | None = None
) -> Mixture:
    """Returns a layer's mixture, under the names that Granite uses. `out_scale` does not apply to `shared`."""
    name = f"model.layers.{layer}.block_sparse_moe"
    hidden = config.hidden_size
    original = ExpertLayout(
        f"{name}.input_linear.weight", f"{name}.input_linear.weight", f"{name}.output_linear.weight"
    )
    # GPTQModel and llm-compressor save each expert by itself.
    layouts = [original, fused(f"{name}.experts"), one_by_one(f"{name}.experts")]
    act = activation("hidden_act", config.hidden_act)
    return Mixture(
        router([f"{name}.router.layer", f"{name}.router"], routing.experts, hidden),
        experts(routing, layouts, hidden, config.intermediate_size, act, out_scale),
        shared,
    )


def _in_any_layout(weights: list[Weight]) -> Weight:
    return replace(weights[0], layouts=tuple(weights[1:]))


def _check(routing: Routing) -> None:
    group_size, remainder = divmod(routing.experts, routing.groups)
    if remainder or (routing.groups > 1 and group_size < 2):
        remedy = f"It must divide the {routing.experts} experts into equal groups of two or more."
        raise unsupported("n_group", routing.groups, remedy)
    if routing.top_groups > routing.groups:
        raise unsupported("topk_group", routing.top_groups, f"It must be at most n_group, {routing.groups}.")
    eligible = routing.top_groups * group_size
    if routing.top_k > eligible:
        remedy = f"It must be at most {eligible}, the number of experts that a token can choose from."
        raise unsupported("the number of experts for each token", routing.top_k, remedy)


FAMILIES: list[Family] = []
