"""Predicts how long a step takes, and so how much work it may be given. It learns from the measured steps.

A step lasts about max(decode_seconds * reading, rate * work). The first term is the time to read the weights, and a
unit of work is one token's trip through them. Times are mostly given relative to `decode_seconds`.

`reading` is 1 for a dense model. In a mixture it grows with the step, since more tokens choose more of the experts.
"""

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Callable
from statistics import median

from forebay.backends.protocol import CostModel
from forebay.engine.encoding import Encoding

MAX_STREAMING_TIME = 4
"""Streams are promised no pause over 10 decode steps. Aiming well below leaves room for a noisy machine."""
MAX_MIXTURE_SLOWDOWN = 2.5
"""Reading more experts may stretch a step by this factor, which takes it to the 10 decode steps that were promised.

Small chunks read many experts for a token or two each, so they would save little of the pause and waste most of it.
The room for noise comes from `CostModel.reading`, which overestimates what a real router reads.
"""
MAX_PREFILL_TIME = 32
"""With no stream to pause, a step only has to be short enough for new arrivals and cancellations.

This is in units of the time to read all the weights, so a mixture gets chunks that give each expert many tokens.
"""
HEAVY_FACTOR = 1.5
"""Light steps measure `decode_seconds`. Steps with this many times the work of a light one measure the rate."""
BISECTIONS = 16


class StepTimeModel:
    def __init__(self, costs: CostModel) -> None:
        self._costs = costs
        self.blocks = costs.blocks
        self._decode_work = self.work(0, 1, 1)
        # One token counts as light, even if its logits are most of its work.
        self._light_work = max(costs.light, 2 * self._decode_work)
        self._decode_times: deque[float] = deque(maxlen=15)
        self._rates: deque[float] = deque(maxlen=7)
        self._host_times: deque[float] = deque(maxlen=15)
        self.decode_seconds = 1.0
        """The time of a step with next to no work."""
        self.stall = 0.0
        """The relative time for which the device idles after a step that could be overlapped and is not."""
        self._saturation_work: float = self._light_work
        """The work whose arithmetic takes as long as reading one token's weights."""

    def work(self, start: int, count: int, logit_rows: int, encoder_length: int = 0) -> float:
        return self._costs.work(start, count, logit_rows, encoder_length)

    def encoder_work(self, encoding: Encoding, page_tokens: int, tiles: int) -> float:
        """The work of the encoder's next tiles."""
        return self._costs.encoding(encoding.length, page_tokens, encoding.computed, encoding.computed + tiles)

    def tiles_within(self, work: float, encoding: Encoding, page_tokens: int) -> int:
        """How many of the encoder's next tiles take no more than `work`."""
        counts = range(1, encoding.gap + 1)
        return bisect_right(counts, work, key=lambda tiles: self.encoder_work(encoding, page_tokens, tiles))

    def tokens_within(self, work: float, start: int, scoring: bool, encoder_length: int = 0) -> int:
        """The length of the longest chunk from `start` that takes no more than `work`."""
        counts = range(1, int(work) + 1)  # A token costs at least 1.
        return bisect_right(counts, work, key=lambda n: self.work(start, n, n if scoring else 0, encoder_length))

    def blocks_work(self, start: int, count: int, logit_rows: int, blocks: range) -> float:
        return self._costs.blocks_work(start, count, logit_rows, blocks)

    def blocks_within(self, work: float, start: int, count: int, scoring: bool, first: int) -> int:
        """How many of a chunk's blocks, from the `first` on, take no more than `work`."""
        rows = count if scoring else 0
        stops = range(first + 1, self.blocks + 1)
        return bisect_right(stops, work, key=lambda stop: self.blocks_work(start, count, rows, range(first, stop)))

    def work_budget(self, owed: float, streaming: bool) -> float:
        """The work that a whole step may have, of which `owed` is owed to the running streams."""
        factor = MAX_STREAMING_TIME if streaming else MAX_PREFILL_TIME
        reading = self._reading(owed if streaming else math.inf)
        by_arithmetic = factor * max(self._saturation_work * reading, owed)
        max_time = MAX_MIXTURE_SLOWDOWN * by_arithmetic / self._saturation_work
        budget = self._most_work(self.relative_time, max_time, by_arithmetic)
        minimum = 2 * self._light_work  # With much less, no step would measure the rate again.
        return max(budget, minimum)

    def relative_time(self, work: float) -> float:
        """The time of a step, in decode steps. Reading and arithmetic overlap in part, which rounds the corner."""
        return math.cbrt(self._reading(work) ** 3 + (work / self._saturation_work) ** 3)

    def seconds(self, work: float) -> float:
        return self.decode_seconds * self.relative_time(work)

    def work_within(self, relative_time: float) -> float:
        if_dense = self._saturation_work * math.cbrt(relative_time**3 - 1)
        return self._most_work(self.relative_time, relative_time, if_dense)

    def observe(self, work: float, seconds: float, only_images: bool = False) -> None:
        """A step with only the vision tower or an image's blocks does not read all weights, so it times no decode."""
        reading = self._reading(work)
        if not only_images and work < self._light_work * reading:
            self._decode_times.append(seconds / reading)
            self.decode_seconds = median(self._decode_times)
        if work > HEAVY_FACTOR * self._light_work:
            # A step that may have waited for its experts' weights shows only that the arithmetic is no slower.
            is_heavy = work > HEAVY_FACTOR * self._light_work * reading
            if is_heavy or seconds / work < self.decode_seconds / self._saturation_work:
                self._rates.append(seconds / work)
        if self._decode_times and self._rates:
            self._saturation_work = self.decode_seconds / median(self._rates)

    def observe_host(self, seconds: float) -> None:
        """Record the part of a step that was not spent waiting for the device."""
        self._host_times.append(seconds)
        self.stall = median(self._host_times) / self.decode_seconds

    def _reading(self, work: float) -> float:
        """The time to read the weights. Attention counts as further tokens here, as it too reads memory."""
        return self._costs.reading(work / self._decode_work)

    def _most_work(self, time_of: Callable[[float], float], max_time: float, if_dense: float) -> float:
        """The most work whose `time_of` is within `max_time`. Reading experts can only make it less than `if_dense`."""
        if not self._costs.experts or if_dense <= 0 or time_of(if_dense) <= max_time:
            return if_dense
        low = 0.0
        high = if_dense
        for _ in range(BISECTIONS):
            middle = (low + high) / 2
            if time_of(middle) <= max_time:
                low = middle
            else:
                high = middle
        return low
