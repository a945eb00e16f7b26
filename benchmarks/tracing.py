"""What OpenTelemetry tracing costs: the `chat` workload with and without it, and the CPU time that it adds.

The collector runs in this process, on the same cores. The exit status is 1 if the target is missed.
"""

import argparse
import time
from dataclasses import replace
from functools import partial

import psutil

from benchmarks import report, servers
from benchmarks.collector import Collector
from benchmarks.paired import PAIRS, time_ratio
from benchmarks.report import Target, number
from benchmarks.workloads import MODEL
from forebay.bench import client
from forebay.bench.local import LocalServer
from forebay.bench.workloads import WORKLOADS, Workload

TARGET = Target("<", 1.02)
SPANS_PER_REQUEST = 4
SHORT = Workload(clients=16, requests=128, prompt_tokens=1, output_tokens=1)
"""Tracing does nothing for a token, so these requests cost it as much as long ones, and show that cost more clearly."""
SHORT_ROUNDS = 8


def run(server: LocalServer, workload: Workload, _: int = 0) -> None:
    if client.measure(server.endpoint, workload)["output_tokens"] != workload.requests * workload.output_tokens:
        raise SystemExit("An answer ended early.")


def cpu_seconds(server: LocalServer) -> float:
    """Returns the CPU time of the server process, with the exporter's thread and without the engine."""
    return sum(psutil.Process(server.pid).cpu_times()[:2])


def microseconds_per_request(server: LocalServer) -> float:
    before = cpu_seconds(server)
    run(server, SHORT)
    return 1e6 * (cpu_seconds(server) - before) / SHORT.requests


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--quick", action="store_true", help="shorten the requests, only to see that this works")
    arguments = parser.parse_args()
    chat = replace(WORKLOADS["chat"], prompt_tokens=2, output_tokens=2) if arguments.quick else WORKLOADS["chat"]
    report.print_setting({"Model": arguments.model})
    serve = partial(servers.forebay, arguments.model, "--memory=2GiB")
    with (
        Collector() as collector,
        serve() as plain,
        serve(f"--otlp-traces-endpoint={collector.grpc_url}") as traced,
    ):
        for server in (plain, traced):
            run(server, chat)
        ratio = time_ratio("With and without", partial(run, traced, chat), partial(run, plain, chat))
        costs = [microseconds_per_request(traced) - microseconds_per_request(plain) for _ in range(SHORT_ROUNDS)]
        expected = SPANS_PER_REQUEST * ((PAIRS + 1) * chat.requests + SHORT_ROUNDS * SHORT.requests)
        deadline = time.monotonic() + 30
        while len(collector.spans) < expected:
            if time.monotonic() > deadline:
                raise SystemExit(f"The collector got {len(collector.spans)} spans of {expected}.")
            time.sleep(0.1)
    rows = [
        ["`chat`: time with tracing, over time without", *ratio.cells(TARGET)],
        ["CPU time that tracing adds to a request, export included (µs)", number(sum(costs) / len(costs)), "", ""],
    ]
    report.print_table(["Figure", "Value (95% interval)", "Target", "Result"], rows)
    return 0 if TARGET.met(ratio.mean) else 1


if __name__ == "__main__":
    raise SystemExit(main())
