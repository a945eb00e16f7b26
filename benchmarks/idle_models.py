"""What two idle models cost: the `chat` workload on a server that has them too, and on one that does not.

The exit status is 1 if the target is missed.
"""

import argparse
import time
from dataclasses import replace
from functools import partial

import psutil

from benchmarks import report, servers
from benchmarks.paired import time_ratio
from benchmarks.report import Target, number
from benchmarks.tracing import run
from benchmarks.workloads import MODEL
from forebay.bench.local import LocalServer
from forebay.bench.workloads import WORKLOADS

TARGET = Target("<", 1.05)
IDLE = "sentence-transformers/all-mpnet-base-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
PAIRS = 6


def engine_seconds(server: LocalServer) -> list[float]:
    """Returns each engine's CPU time, in the order in which the engines started."""
    engines = sorted(psutil.Process(server.pid).children(), key=lambda engine: (engine.create_time(), engine.pid))
    return [sum(engine.cpu_times()[:2]) for engine in engines]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--idle", nargs=2, default=IDLE, metavar="MODEL")
    parser.add_argument("--quick", action="store_true", help="shorten the requests, only to see that this works")
    arguments = parser.parse_args()
    chat = replace(WORKLOADS["chat"], prompt_tokens=2, output_tokens=2) if arguments.quick else WORKLOADS["chat"]
    report.print_setting({"Model": arguments.model, "Idle models": " and ".join(arguments.idle), "Budget": "3 GiB"})
    flags = servers.ON_CPU, "--speculate=off", "--memory=3GiB"
    with (
        servers.serve([*servers.FOREBAY, arguments.model, *flags]) as alone,
        servers.serve([*servers.FOREBAY, arguments.model, *arguments.idle, *flags]) as shared,
    ):
        for server in (alone, shared):
            run(server, chat)
        began = time.monotonic()
        before = sum(engine_seconds(shared)[1:])
        ratio = time_ratio("With and without", partial(run, shared, chat), partial(run, alone, chat), PAIRS)
        idle_share = (sum(engine_seconds(shared)[1:]) - before) / (time.monotonic() - began)
    rows = [
        ["`chat`: time beside two idle models, over time alone", *ratio.cells(TARGET)],
        ["CPU time of the two idle engines (% of a core)", number(100 * idle_share), "", ""],
    ]
    report.print_table(["Figure", "Value (95% interval)", "Target", "Result"], rows)
    return 0 if TARGET.met(ratio.mean) else 1


if __name__ == "__main__":
    raise SystemExit(main())
