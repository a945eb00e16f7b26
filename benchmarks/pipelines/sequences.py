"""The flood with a stateful step in it, and sequences that their clients abandon."""

import argparse
import queue
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx
import numpy as np
from tritonclient.grpc import InferInput

from benchmarks import report
from benchmarks.pipelines import servers
from benchmarks.pipelines.loads import photos
from benchmarks.pipelines.servers import Server
from benchmarks.report import Target

TURNS = 10
"""The requests in one sequence of the flood."""
MAX_UNANSWERED = 1000
SETTLE_SECONDS = 10


@contextmanager
def _stream(server: Server) -> Iterator[queue.SimpleQueue[Any]]:
    results: queue.SimpleQueue[Any] = queue.SimpleQueue()
    server.client.start_stream(lambda result, error: results.put(error or result))
    try:
        yield results
    finally:
        server.client.stop_stream(cancel_requests=True)


def _checked(result: Any) -> Any:
    if isinstance(result, Exception):
        raise SystemExit(f"A request got {result}.")
    return result


def flood_growth(server: Server, requests: int) -> float:
    """In MiB. Every sequence starts before any goes on, so most wait in the backlog of the model's four slots."""
    sent = photos(TURNS)
    count = requests // TURNS
    server.client.infer("stateful_flood", sent[0].inputs, sequence_id=1, sequence_start=True, sequence_end=True)
    idle = peak = server.mib()
    with _stream(server) as results:
        for turn, photo in enumerate(sent):
            for id in range(1, count + 1):
                place = {"sequence_id": id, "sequence_start": turn == 0, "sequence_end": turn == TURNS - 1}
                server.client.async_stream_infer("stateful_flood", photo.inputs, request_id=str(turn), **place)
        for _ in range(count * TURNS):
            result = _checked(results.get())
            turns = int(result.get_response().id) + 1
            if abs(result.as_numpy("SUM").item() - sum(photo.shade for photo in sent[:turns])) > 3 * turns:
                raise SystemExit("A sequence got a wrong sum.")
            peak = max(peak, server.mib())
    return peak - idle


def abandon(server: Server, ids: range) -> None:
    """Start sequences and end none. Then give the server time to drop them."""
    inputs = [InferInput("SHADE", [1, 1], "UINT8").set_data_from_numpy(np.ones((1, 1), np.uint8))]
    with _stream(server) as results:
        for start in range(0, len(ids), MAX_UNANSWERED):
            part = ids[start : start + MAX_UNANSWERED]
            for id in part:
                server.client.async_stream_infer("forgetful", inputs, sequence_id=id, sequence_start=True)
            for _ in part:
                _checked(results.get())
    deadline = time.monotonic() + SETTLE_SECONDS
    while _load(server)["sequences"] and time.monotonic() < deadline:
        time.sleep(0.1)


def _load(server: Server) -> dict[str, int]:
    url = f"http://127.0.0.1:{server.ports['http']}/v2/models/forgetful/limits"
    return httpx.get(url, trust_env=False).json()["load"]


def figures(requests: int, abandoned: int) -> list[tuple[str, float, Target | None]]:
    """The memory is compared between two equal rounds, because the first also grows the allocators' pools."""
    with servers.forebay() as server:
        growth = flood_growth(server, requests)
        abandon(server, range(1, abandoned + 1))
        before = server.mib()
        files = server.process.num_fds()
        abandon(server, range(abandoned + 1, 2 * abandoned + 1))
        load = _load(server)
        return [
            (f"Growth for {requests} requests with a stateful step, MiB", growth, Target("≤", 150)),
            (f"Sequences left of {abandoned:,} abandoned", load["sequences"], Target("≤", 0)),
            ("Bytes still charged for them", load["input_bytes"] + load["tensor_bytes"], Target("≤", 0)),
            ("Files still open for them", server.process.num_fds() - files, Target("≤", 0)),
            ("Growth for them, MiB", server.mib() - before, Target("≤", 5)),
        ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=400, help="the size of the flood (default: %(default)s)")
    parser.add_argument("--abandoned", type=int, default=10_000, help="sequences to abandon (default: %(default)s)")
    arguments = parser.parse_args()
    return int(bool(report.print_figures(figures(arguments.requests, arguments.abandoned))))


if __name__ == "__main__":
    raise SystemExit(main())
