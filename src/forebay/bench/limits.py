"""The speed that this machine's bandwidth and arithmetic rate allow a model, and the share that a run reached."""

from dataclasses import dataclass, replace
from typing import Any, Self

from forebay.backends.loading import Loader, Roofline, StepWork
from forebay.bench.workloads import Workload
from forebay.memory.kv_layout import KvLayout


@dataclass(frozen=True)
class Limits:
    model: StepWork
    machine: Roofline
    kv: KvLayout
    page_bytes: int

    @classmethod
    def measure(cls, loader: Loader, ranks: int = 1) -> Self:
        """Under tensor parallelism the limits are those of one rank, since all ranks work at once."""
        machine = loader.roofline()  # This comes first, since it may change the instructions and the weights' layout.
        footprint = loader.footprint
        if footprint.gpu:
            return cls(loader.step_work, machine, footprint.gpu.layout, footprint.gpu.page)
        return cls(loader.step_work, machine, footprint.layout, footprint.page // ranks)

    def prefill_seconds(self, workload: Workload) -> float:
        """Returns the least time for the prompts and their first tokens. A shared prefix is computed once."""
        encoded, workload = self._by_stack(workload)
        shared = workload.shared_tokens
        work = self.model.costs.work(0, shared, 0)
        work += workload.requests * self._request_work(encoded, shared, workload.prompt_tokens, 1)
        return self._arithmetic_seconds(work)

    def decode_seconds(self, workload: Workload) -> float:
        """Returns the least time for all other tokens, in steps of one token for each client."""
        encoded, workload = self._by_stack(workload)
        streams = workload.clients
        prompt = workload.shared_tokens + workload.prompt_tokens
        seconds = 0.0
        for position in range(prompt, prompt + workload.output_tokens - 1):
            read = self._weight_bytes(streams) + self._kv_bytes(streams, encoded + position + 1, workload.shared_tokens)
            work = streams * self.model.costs.work(position, 1, 1, encoded)
            seconds += max(read / self.machine.bytes_per_second, self._arithmetic_seconds(work))
        return seconds * workload.requests / streams

    def tokens_per_second(self, workload: Workload) -> float:
        seconds = self.prefill_seconds(workload) + self.decode_seconds(workload)
        return workload.requests * workload.output_tokens / seconds

    def shares(self, workload: Workload, result: dict[str, Any]) -> dict[str, float | None]:
        """Returns the workload's limit, and the shares of it, of the bandwidth and of the arithmetic that a run used.

        Bandwidth counts the weights that a token for each client reads, over the median step. Arithmetic counts the
        work that was needed, over the whole time. Requests at a fixed rate have no limit, since that sets their pace.
        """
        costs = self.model.costs
        encoded, decoded = self._by_stack(workload)
        shared = decoded.shared_tokens
        served = workload.requests - result["failed"]
        own_tokens = decoded.prompt_tokens + workload.output_tokens - 1
        work = costs.work(0, shared, 0) + served * self._request_work(encoded, shared, own_tokens, 0)
        work += costs.logits * result["output_tokens"]
        step = result["inter_token_ms"]["p50"] / 1000
        reading = self._weight_bytes(workload.clients) / self.machine.bytes_per_second
        limit = None if workload.rate else self.tokens_per_second(workload)
        return {
            "limit_tokens_per_second": limit,
            "limit_share": result["tokens_per_second"] / limit if limit else None,
            "bandwidth_share": reading / step if step else 0.0,
            "arithmetic_share": self._arithmetic_seconds(work) / result["seconds"],
        }

    def _by_stack(self, workload: Workload) -> tuple[int, Workload]:
        """Returns the length of an encoder's input, which shares no prefix, and the workload that the decoder sees."""
        if not self.kv.encoder_passes:
            return 0, workload
        return workload.shared_tokens + workload.prompt_tokens, replace(workload, prompt_tokens=1, shared_tokens=0)

    def _request_work(self, encoded: int, start: int, count: int, logit_rows: int) -> float:
        """Returns the work of encoding an input of `encoded` tokens, and of these tokens of the decoder."""
        costs = self.model.costs
        tiles = self.kv.pages_for(encoded) * self.kv.encoder_passes
        encoding = costs.encoding(encoded, self.kv.page_tokens, 0, tiles) if tiles else 0
        return encoding + costs.work(start, count, logit_rows, encoded)

    def _arithmetic_seconds(self, work: float) -> float:
        return 2 * self.model.products * work / self.machine.operations_per_second

    def _weight_bytes(self, streams: int) -> float:
        return self.model.read * self.model.costs.reading(streams)

    def _kv_bytes(self, streams: int, length: int, shared_tokens: int) -> int:
        """Returns the KV and recurrent states that one step reads. The pages of a shared prefix count once."""
        total = self.kv.pages_for(length)
        prefix_pages = shared_tokens // self.kv.page_tokens
        visible = [policy.held(total - 1, total) for policy in self.kv.policies]
        shared = sum(len(range(pages.start, prefix_pages)) for pages in visible)
        return (shared + streams * (self.kv.decoding_pages(length) - shared)) * self.page_bytes
