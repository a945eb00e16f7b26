"""A step's inputs where the recorded programs read them."""

from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forebay.backends.cpu.arena import Arena
from forebay.backends.cpu.attention_plan import AttentionJobs, AttentionPlan
from forebay.backends.cpu.target import host
from forebay.backends.page_layout import PageLayout
from forebay.backends.step_batch import LogitRow, StepBatch, run_bounds
from forebay.models.layers import Axis, HeadShape


class Mask(NamedTuple):
    """What decides the last position that a layer's queries see: its page table, and two fields of its `Attention`."""

    cache_group: int
    radius: int | None
    bidirectional_images: bool


class DeepStackInputs(NamedTuple):
    sources: NDArray[np.int64]
    """For each row of the step, its row of `features`, or -1 if it has none."""
    features: NDArray[np.float32]
    """[rows, levels * hidden]"""


class CpuBatch:
    """The arrays of a `StepBatch` at fixed addresses, and the plans of attention's jobs."""

    embeddings: NDArray[np.float32]
    """The output buffer of the embedding look-up. Prompt embeddings are written there before the program runs."""
    stand_in = 0
    """The id that `second_ids` has for prompt embeddings, where `ids` has -1."""

    def __init__(
        self, arena: Arena, layout: PageLayout, step_tokens: int, sequences: int, context: int, threads: int
    ) -> None:
        self.ids, self.second_ids, self.positions, self.segments = arena.zeros((4, step_tokens), np.int64)
        self._last_visible, self._last_in_image, self._last_encoded = arena.zeros((3, step_tokens), np.int64)
        self._last_by_table: list[NDArray[np.int64]] = [self._last_visible] * len(layout.groups) + [self._last_encoded]
        self._last_by_radius: dict[int, NDArray[np.int64]] = {}
        self._arena = arena
        self._rotary_positions: NDArray[np.int64] | None = None
        self._deepstack: DeepStackInputs | None = None
        self.slots, self.table_origins = arena.zeros((2, layout.tables, step_tokens), np.int64)
        self.page_tables = arena.zeros((layout.max_table_entries(sequences, context, step_tokens),), np.int64)
        self._new_plan = partial(
            AttentionPlan, arena, step_tokens=step_tokens, sequences=sequences, context=context, threads=threads
        )
        self._plans: dict[tuple[Mask, HeadShape, int], AttentionPlan] = {}

    def last_visible(self, mask: Mask) -> NDArray[np.int64]:
        """Return the last position that each row attends to."""
        return self._last_in_image if mask.bidirectional_images else self.window_ends(mask)

    def window_ends(self, mask: Mask) -> NDArray[np.int64]:
        """Return the position from which each row's window counts back."""
        radius = mask.radius
        if radius is None:
            return self._last_by_table[mask.cache_group]
        if radius not in self._last_by_radius:
            self._last_by_radius[radius] = self._arena.zeros(self.positions.shape, np.int64)
        return self._last_by_radius[radius]

    def rotary_positions(self) -> NDArray[np.int64]:
        """Return each row's positions as [axes, rows]. From now on, every step fills them."""
        if self._rotary_positions is None:
            self._rotary_positions = self._arena.zeros((len(Axis), len(self.positions)), np.int64)
        return self._rotary_positions

    def deepstack(self, width: int) -> DeepStackInputs:
        """Return the buffers for DeepStack's features. From now on, every step fills them."""
        if self._deepstack is None:
            rows = len(self.positions)
            features = self._arena.zeros((rows, width + host().panel))[:, :width]
            self._deepstack = DeepStackInputs(self._arena.zeros((rows,), np.int64), features)
        return self._deepstack

    def plan_for(self, mask: Mask, shape: HeadShape, window: int) -> AttentionPlan:
        """Return the plan that all such layers follow. From now on, every step fills it."""
        key = mask, shape, window
        if key not in self._plans:
            self._plans[key] = self._new_plan(shape, window)
        return self._plans[key]

    def fill(self, step: StepBatch) -> AttentionJobs:
        """Copy the step into the buffers, and return the most jobs that one attention layer has."""
        rows = step.rows
        self.ids[:rows] = step.ids
        self.second_ids[:rows] = step.ids
        self.positions[:rows] = step.positions
        self.segments[:rows] = step.segments
        self._last_visible[:rows] = step.last_visible
        self._last_in_image[:rows] = step.last_in_image
        self._last_encoded[:rows] = step.last_encoded
        for radius, last_visible in self._last_by_radius.items():
            last_visible[:rows] = np.minimum(step.last_visible, step.positions + radius)
        self.slots[:, :rows] = step.slots
        self.table_origins[:, :rows] = step.table_origins
        self.page_tables[: len(step.page_tables)] = step.page_tables
        if step.embedded_rows:
            self.ids[step.embedded_rows] = -1
            self.second_ids[step.embedded_rows] = self.stand_in
            self.embeddings[step.embedded_rows] = step.embeddings.reshape(len(step.embedded_rows), -1)
        if self._rotary_positions is not None:
            self._rotary_positions[:, :rows] = step.rotary_positions
        if self._deepstack:
            sources, features = self._deepstack
            sources[:rows] = -1
            if image_rows := step.deepstack_rows:
                sources[image_rows] = range(len(image_rows))
                features[: len(image_rows)] = step.deepstack.reshape(len(image_rows), -1)
        return self._plan(step.bounds)

    def select(self, step: StepBatch, rows: list[LogitRow]) -> AttentionJobs:
        """Keep only these rows of the step, for attention that writes no KV. Return the jobs as `fill` does."""
        indices = [row.row for row in rows]
        self.positions[: len(rows)] = step.positions[indices]
        self._last_visible[: len(rows)] = step.last_visible[indices]
        self._last_in_image[: len(rows)] = step.last_in_image[indices]
        self.table_origins[:, : len(rows)] = step.table_origins[:, indices]
        if self._rotary_positions is not None:
            self._rotary_positions[:, : len(rows)] = step.rotary_positions[:, indices]
        return self._plan(run_bounds(rows))

    def _plan(self, bounds: list[int]) -> AttentionJobs:
        most = AttentionJobs()
        for (mask, _, _), plan in self._plans.items():
            last_visible = self.last_visible(mask)[: bounds[-1]].tolist()
            origins = self.table_origins[mask.cache_group]
            jobs = plan.fill(bounds, last_visible, self.window_ends(mask), origins, self.page_tables)
            most = AttentionJobs(*map(max, most, jobs))
        return most
