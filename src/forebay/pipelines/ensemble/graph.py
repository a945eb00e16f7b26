"""An ensemble's steps, checked against its members as they are at one moment.

A decoupled step produces a stream, and each response in it starts a pass of the steps after it. A tensor's scope is
the decoupled steps that it comes through, outermost first. A step runs once for each response in the deepest scope
among its inputs.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from graphlib import TopologicalSorter

from forebay.pipelines.config import Config
from forebay.pipelines.ensemble.checks import graph_problems
from forebay.pipelines.model import RepositoryModel
from forebay.pipelines.problems import refuse
from forebay.pipelines.signature import Signature
from forebay.runtime.errors import InvalidRequest
from forebay.runtime.pins import Pins

Scope = tuple["EnsembleStep", ...]
MAX_CACHED_PLANS = 64


@dataclass(eq=False)
class EnsembleStep:
    """One step. The maps go from the member's names to the ensemble's. The step with no member sends the response."""

    member: RepositoryModel | None
    inputs: dict[str, str]
    outputs: dict[str, str] = field(default_factory=dict)
    scope: Scope = ()
    outstanding: Counter[int] = field(default_factory=Counter)
    """The step's requests that its member has not finished, by the depth of the ensemble's request that each is for."""
    expected_bytes: float | None = None
    """The size to expect of a response, once there has been one. It rises at once, and falls slowly."""

    @property
    def decoupled(self) -> bool:
        return self.member is not None and self.member.decoupled

    def observe(self, size: int) -> None:
        expected = size if self.expected_bytes is None else self.expected_bytes
        self.expected_bytes = max(size, expected + (size - expected) / 16)


@dataclass(frozen=True, eq=False)
class PlannedStep:
    """A step's part in a request for certain outputs."""

    step: EnsembleStep
    requested_outputs: list[str]
    needs: frozenset[str]
    """The tensors that it waits for: its inputs, and whatever the `inner` steps need from outside its stream."""
    inner: list["PlannedStep"]
    """For a decoupled step, these are the steps that run for each of its responses."""
    consumers: frozenset[RepositoryModel]
    """The models that do the work of the `inner` steps."""


class Graph:
    def __init__(
        self, config: Config, signature: Signature, find: Callable[[str, int | None], RepositoryModel]
    ) -> None:
        self.pins = Pins()
        self._signature = signature
        self._plans: dict[frozenset[str], list[PlannedStep]] = {}
        self.members: dict[EnsembleStep, RepositoryModel] = {}
        for entry in config.ensemble_scheduling.step:
            member = find(entry.model_name, entry.model_version if entry.model_version > 0 else None)
            self.members[EnsembleStep(member, dict(entry.input_map), dict(entry.output_map))] = member
        refuse(graph_problems(config, signature, [member.signature for member in self.members.values()]))
        self._producers: dict[str, EnsembleStep | None] = dict.fromkeys(signature.inputs)
        """The step that produces each tensor. The ensemble's inputs have None."""
        self._producers |= {name: step for step in self.members for name in step.outputs.values()}
        self.steps = self._sorted_steps()
        """Each step comes after those that feed it."""
        for step in self.steps:
            step.scope = self._joint_scope(step.inputs.values(), f"The step for {self.members[step].name!r}")
        self.stream_depth = stream_depth(self._joint_scope(signature.outputs, "The ensemble's response"))
        self.leaves = frozenset(leaf for member in self.members.values() for leaf in member.leaves)
        self.fingerprint = ([(member, member.stream_depth) for member in self.members.values()], self.leaves)
        """Two graphs of one ensemble differ in this if a member has changed between them."""

    def plan(self, requested_outputs: Collection[str]) -> list[PlannedStep]:
        """Return the outermost steps that are needed for those outputs."""
        key = frozenset(requested_outputs)
        if key not in self._plans:
            if len(self._plans) >= MAX_CACHED_PLANS:
                self._plans.clear()
            self._plans[key] = self._plan_scope(self._needed_steps(requested_outputs), ())
        return self._plans[key]

    def has_batch_axis(self, tensor: str) -> bool:
        """Whether a tensor comes from a model that batches. The ensemble's inputs come from the ensemble."""
        producer = self._producers[tensor]
        return bool((self.members[producer].signature if producer else self._signature).batch_axes)

    def _needed_steps(self, requested_outputs: Collection[str]) -> dict[EnsembleStep, list[str]]:
        """Work back from the response, and return each step that it needs with the outputs to ask that step for."""
        scope = self._joint_scope(requested_outputs, "The ensemble's response")
        response = EnsembleStep(None, {name: name for name in requested_outputs}, scope=scope)
        needed = {response: list(requested_outputs)}
        used = set(requested_outputs)
        for step in reversed(self.steps):
            outputs = [member_name for member_name, name in step.outputs.items() if name in used]
            if outputs:
                needed[step] = outputs
                used.update(step.inputs.values())
        return needed

    def _plan_scope(self, needed: dict[EnsembleStep, list[str]], scope: Scope) -> list[PlannedStep]:
        plan = []
        for step, outputs in reversed(needed.items()):
            if step.scope != scope:
                continue
            inner = self._plan_scope(needed, (*scope, step)) if step.decoupled else []
            needs = set(step.inputs.values())
            consumers: set[RepositoryModel] = set()
            for planned in inner:
                needs.update(name for name in planned.needs if step not in self._scope(name))
                consumers.update(planned.consumers, planned.step.member.leaves if planned.step.member else ())
            plan.append(PlannedStep(step, outputs, frozenset(needs), inner, frozenset(consumers)))
        return plan

    def _scope(self, tensor: str) -> Scope:
        producer = self._producers[tensor]
        if not producer:
            return ()
        return (*producer.scope, producer) if producer.decoupled else producer.scope

    def _joint_scope(self, tensors: Iterable[str], consumer: str) -> Scope:
        """Return the deepest scope among some tensors. Every other must enclose it."""
        scopes = [self._scope(tensor) for tensor in tensors]
        deepest = max(scopes, key=len, default=())
        if any(scope != deepest[: len(scope)] for scope in scopes):
            raise InvalidRequest(
                f"{consumer} joins the streams of different decoupled models, whose responses cannot be paired."
            )
        return deepest

    def _sorted_steps(self) -> list[EnsembleStep]:
        feeders = {
            step: [producer for name in step.inputs.values() if (producer := self._producers[name])]
            for step in self.members
        }
        return list(TopologicalSorter(feeders).static_order())


def stream_depth(scope: Scope) -> int:
    return sum(step.member.stream_depth for step in scope if step.member)
