"""Load on an OpenAI-compatible server on loopback. It shares the server's cores, so it uses the lightest client."""

import json
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from http.client import HTTPConnection
from itertools import pairwise
from statistics import median

from benchmarks.workloads import MODEL, Workload


@dataclass
class Stream:
    """One request, and when each of its chunks arrived."""

    prompt: list[int]
    output_tokens: int
    sent_at: float = field(init=False)
    arrivals: list[float] = field(init=False, default_factory=list)

    @property
    def first_token_seconds(self) -> float:
        return self.arrivals[0] - self.sent_at

    def run(self, port: int, dropped: Callable[[], bool] = lambda: False) -> None:
        """Read the whole answer, or hang up after the first chunk at which `dropped` holds."""
        body = {
            "model": MODEL,
            "prompt": self.prompt,
            "max_tokens": self.output_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        self.sent_at, generated = time.perf_counter(), 0
        with closing(HTTPConnection("127.0.0.1", port, timeout=600)) as connection:
            connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
            with connection.getresponse() as response:
                if response.status != 200:
                    raise SystemExit(f"The server answered {response.status}: {response.read(500)!r}")
                for event in (json.loads(line[6:]) for line in response if line.startswith(b"data: {")):
                    if event.get("error"):
                        raise SystemExit(f"The server failed in mid-stream: {event['error']}")
                    if event.get("usage"):
                        generated = event["usage"]["completion_tokens"]
                    if event.get("choices"):
                        last = dropped()  # Asked first, so that the last arrival is later than the drop.
                        self.arrivals.append(time.perf_counter())
                        if last:
                            return
        if generated != self.output_tokens:
            raise SystemExit(f"The server returned {generated} tokens, but was asked for {self.output_tokens}.")


def measure(port: int, workload: Workload) -> dict[str, float]:
    """Throughput is output tokens over the whole wall time, prefill included."""
    streams = [Stream(prompt, workload.output_tokens) for prompt in workload.prompts()]
    start = time.perf_counter()
    with ThreadPoolExecutor(workload.clients) as clients:
        list(clients.map(lambda stream: stream.run(port), streams))
    seconds = time.perf_counter() - start
    return {
        "tokens_per_second": workload.requests * workload.output_tokens / seconds,
        "first_token_ms": 1000 * median(stream.first_token_seconds for stream in streams),
        "worst_gap_ms": 1000 * max(b - a for stream in streams for a, b in pairwise(stream.arrivals)),
    }
