"""The checks of an ensemble's steps against each other and against their members. They need no loaded model."""

from collections import Counter
from collections.abc import Iterator, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any

from forebay.pipelines.config import Config
from forebay.pipelines.signature import Dims, Signature, TensorSpec


def graph_problems(config: Config, own: Signature, members: Sequence[Signature | None]) -> Iterator[str]:
    """`members` has the signature of each step's model, or None where that is not known."""
    steps = config.ensemble_scheduling.step
    if not steps or not own.outputs:
        yield "An ensemble needs an output, and a step in ensemble_scheduling."
        return
    yield from _wiring_problems(steps, own)
    yield from _cycle_problems(steps)
    known = [(step, member) for step, member in zip(steps, members, strict=True) if member]
    for step, member in known:
        yield from _step_problems(step, member, own)
    yield from _tensor_problems(known, own)


def _wiring_problems(steps: Sequence[Any], own: Signature) -> Iterator[str]:
    """Check that each tensor has one source, and is used."""
    for step in steps:
        if not step.output_map:
            yield f"The step for {step.model_name!r} has no output_map, so it would never run. Add one."
    produced = [name for step in steps for name in step.output_map.values()]
    sources = Counter([*own.inputs, *produced])
    used = {name for step in steps for name in step.input_map.values()}
    for name in sorted(sources):
        if sources[name] > 1:
            yield f"The tensor {name!r} is produced twice. Give each output a name of its own."
    for name in sorted((used - sources.keys()) | (own.outputs.keys() - produced)):
        yield f"No step produces the tensor {name!r}. Check the names in the maps."
    for name in sorted(sources.keys() - used - own.outputs.keys()):
        yield f"The tensor {name!r} is never used. Remove it, or map it to a step or an output."


def _cycle_problems(steps: Sequence[Any]) -> Iterator[str]:
    producers = {name: index for index, step in enumerate(steps) for name in step.output_map.values()}
    feeders = {
        index: [producers[name] for name in step.input_map.values() if name in producers]
        for index, step in enumerate(steps)
    }
    try:
        TopologicalSorter(feeders).prepare()
    except CycleError as cycle:
        names = " → ".join(steps[index].model_name for index in cycle.args[1])
        yield f"The steps form a cycle, {names}. Break it."


def _step_problems(step: Any, member: Signature, own: Signature) -> Iterator[str]:
    if 0 < member.max_batch_size < own.max_batch_size:
        yield (
            f"The model {member.name!r} has max_batch_size {member.max_batch_size}, less than the ensemble's. "
            "Raise that, or lower the ensemble's."
        )
    for name, spec in member.inputs.items():
        if name not in step.input_map and not spec.optional:
            yield f"The step for {member.name!r} maps nothing to its input {name!r}. Add it."
    for side, mapped, specs in (("input", step.input_map, member.inputs), ("output", step.output_map, member.outputs)):
        for name in sorted(set(mapped) - specs.keys()):
            yield f"The model {member.name!r} has no {side} {name!r}. It has {', '.join(specs)}."


def _tensor_problems(known: Sequence[tuple[Any, Signature]], own: Signature) -> Iterator[str]:
    """Check that the ensemble and its members agree on each tensor's type and shape."""
    uses = [(name, spec, own) for name, spec in (*own.inputs.items(), *own.outputs.items())]
    for step, member in known:
        for mapped, specs in ((step.input_map, member.inputs), (step.output_map, member.outputs)):
            uses += [(mapped[name], spec, member) for name, spec in specs.items() if name in mapped]
    first_uses: dict[str, tuple[TensorSpec, Signature]] = {}
    for name, spec, owner in uses:
        first, first_owner = first_uses.setdefault(name, (spec, owner))
        shapes_agree = _compatible(first.shape, spec.shape) or _compatible(
            first.shape[first_owner.batch_axes :], spec.shape[owner.batch_axes :]
        )
        if spec.datatype != first.datatype or not shapes_agree:
            yield (
                f"The tensor {name!r} is {first.datatype} {list(first.shape)} for {first_owner.name!r}, but "
                f"{spec.datatype} {list(spec.shape)} for {owner.name!r}. Make them agree."
            )


def _compatible(first: Dims, second: Dims) -> bool:
    return len(first) == len(second) and all(a == b or -1 in (a, b) for a, b in zip(first, second, strict=True))
