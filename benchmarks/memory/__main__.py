"""Each hostile load in turn, then all at once, against one server with 1 GiB. The exit status is 1 on any miss.

An answer is right if it is the one that another server gave to the same request under a light load.
"""

import argparse
import asyncio
import os
import re
import resource
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families

from benchmarks import report, servers
from benchmarks.memory.clients import DROPPED, REFUSED, Clients, Request
from benchmarks.memory.loads import (
    LENGTH,
    THIN,
    THIN_HYBRID,
    THIN_T5,
    Load,
    Sizes,
    make_hybrid_loads,
    make_loads,
    make_t5_loads,
    save_thin_model,
)
from benchmarks.memory.watch import Reading, Watch
from benchmarks.workloads import MODEL
from forebay.bench.local import LocalServer
from forebay.config.sizes import parse_size
from forebay.models.hub import locate
from forebay.models.registry import read_model

BUDGET = 1 << 30
MIB = 1 << 20
FLAGS = ["--memory", "1GiB", "--max-model-len", str(LENGTH), "--grpc-port", "0", "--served-model-name", MODEL]
MIN_USE = 0.8
SAME_PEAK = 0.03
RETRY_SECONDS = 20
"""When loads run together, a refused client tries again for this long, so that the flood does not spare the rest."""
LOAD_SECONDS = 1200
"""A request that has had no answer by then has hung."""
MakeLoads = Callable[[Path, int, Sizes, float], dict[str, Load]]
THIN_MODELS: dict[str, tuple[str, dict[str, Any], MakeLoads]] = {
    "dense": ("thin and random", THIN, make_loads),
    "hybrid": ("a thin and random hybrid", THIN_HYBRID, make_hybrid_loads),
    "t5": ("a thin and random T5", THIN_T5, make_t5_loads),
}
"""Each kind of model has a description, the fields of its config, and its loads."""


@contextmanager
def serving(model: Path, store: Path, wrapper: list[str], **variables: str) -> Iterator[LocalServer]:
    variables |= {"PREFIX_STORE_PATH": str(store), "PROMPT_CACHE_SIZE_MB": "64"}
    with servers.serve(
        [*wrapper, *servers.FOREBAY, str(model), servers.ON_CPU, *FLAGS], os.environ | variables
    ) as server:
        yield server


def stated(server: LocalServer, pattern: str) -> str:
    found = re.search(pattern, server.log.read_text())
    assert found
    return found[1].replace(",", "")


async def send(server: LocalServer, loads: list[Load], retry_seconds: float = 0) -> list[tuple[Request, str]]:
    clients = Clients(server.port, stated(server, r"Serving gRPC on (\S+)"))

    async def client(requests: Iterator[Request]) -> list[tuple[Request, str]]:
        results = []
        for request in requests:
            while (result := await clients.attempt(request)) == REFUSED and time.monotonic() < patience:
                await asyncio.sleep(1)
            results.append((request, result))
        return results

    patience = time.monotonic() + retry_seconds
    try:
        async with asyncio.timeout(LOAD_SECONDS):
            lines = [(iter(load.requests), load.at_once) for load in loads]
            parts = await asyncio.gather(*(client(line) for line, at_once in lines for _ in range(at_once)))
    finally:
        await clients.close()
    return [result for part in parts for result in part]


def becomes_idle(server: LocalServer) -> bool:
    """Nothing is charged but cached soft prompts and this very connection, and nothing is pinned, held or waiting."""
    for _ in range(60):
        text = httpx.get(f"http://127.0.0.1:{server.port}/metrics", trust_env=False, timeout=60).text
        samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
        allowed = {"kv": BUDGET, "adapters": 64 * MIB, "connections": 128 << 10}
        watched = ("memory_used_bytes", "memory_waiting", "pinned_bytes", "usage_perc", "num_requests_waiting")
        if all(s.value <= allowed.get(s.labels.get("account", ""), 0) for s in samples if s.name.endswith(watched)):
            return True
        time.sleep(0.5)
    return False


class Table:
    def __init__(self) -> None:
        self.rows: list[list[str]] = []
        self.met = True

    def add(self, name: str, reading: Reading, misses: list[str], counts: Counter[str] | None = None) -> None:
        misses = misses + ["over the budget"] * (reading.peak > BUDGET)
        sizes = reading.cgroup_peak, reading.marks_peak, median(reading.in_use or [0])
        cells = [f"{counts[key]:,}" if counts else "" for key in ("right", REFUSED)]
        cells += [report.number(size / MIB) if size else "" for size in sizes]
        self.rows.append([name, *cells, f"**{'; '.join(misses)}**" if misses else "met"])
        self.met &= not misses
        report.progress(" | ".join(self.rows[-1]))


def run(model: Path, scratch: Path, make: MakeLoads, share: float, only: list[str]) -> bool:
    (store := scratch / "store").mkdir()
    with serving(model, store, []) as server:
        # Less a little, since limits follow the measured runtime, which differs from one start to the next.
        limits = (stated(server, rf"{name} .* up to (.*)") for name in ("bodies", "tokenizing", "messages"))
        loads = make(
            store, read_model(model, LENGTH).shape.hidden, Sizes(*(parse_size(n) * 99 // 100 for n in limits)), share
        )
        loads = {name: load for name, load in loads.items() if not only or any(word in name for word in only)}
        distinct = dict.fromkeys(request for load in loads.values() for request in load.requests)
        report.progress("Taking the right answers from a server under a light load.")
        expected = dict(asyncio.run(send(server, [Load([r for r in distinct if not r.unread], 4, True)])))
        if REFUSED in expected.values():
            raise SystemExit("The server refused a request under a light load.")

    table = Table()
    with closing(Watch()) as watch, serving(model, store, watch.wrapper, FOREBAY_CACHE_DIR=str(scratch)) as server:

        def stage(name: str, loads: list[Load]) -> Reading:
            began = time.monotonic()
            together = len(loads) > 1
            results = asyncio.run(send(server, loads, RETRY_SECONDS * together))
            counts = Counter("right" if got == expected.get(request, DROPPED) else got for request, got in results)
            reading = watch.take()
            misses = [f"{count} of {got[:40]}" for got, count in counts.items() if got not in ("right", REFUSED)]
            misses += ["refused within the limits"] * (
                counts[REFUSED] > 0 and all(load.within_limits for load in loads)
            )
            misses += ["the ledger stayed charged"] * (not becomes_idle(server))
            misses += ["a traceback in the log"] * ("Traceback" in server.log.read_text())
            misses += [f"under {MIN_USE:.0%} in use"] * (together and median(reading.in_use) < MIN_USE * BUDGET)
            if any(load.fills_memory for load in loads) and reading.peak < MIN_USE * BUDGET:
                misses.append(f"a peak under {MIN_USE:.0%}")
            if peaks and reading.peak > peaks[0] + SAME_PEAK * BUDGET:
                misses.append("a higher peak")
            table.add(name, reading, misses, counts)
            report.progress(f"  in {time.monotonic() - began:.0f} s")
            return reading

        peaks: list[int] = []
        table.add("Compiling and loading", watch.take(), [])
        for name, load in loads.items():
            stage(name, [load])
        if len(loads) > 1:
            peaks.append(stage("All at once", list(loads.values())).peak)
            # With three times the clients: ten times would pass the usual limit on open files.
            stage("Ten times as many", [Load(x.requests * 10, x.at_once * 3, x.within_limits) for x in loads.values()])
    head = ["Load", "Right", "Refused", "Cgroup's peak, MiB", "High-water marks, MiB", "Median PSS, MiB", "Result"]
    report.print_table(head, table.rows)
    return table.met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="run only the loads whose names hold one of these words")
    models = parser.add_mutually_exclusive_group()
    models.add_argument("--real", action="store_true", help=f"briefly, on {MODEL}, in place of a thin random model")
    for kind, model_name in (("hybrid", "Qwen3.5"), ("t5", "T5")):
        flood = f"only a flood of distinct prefixes, on a thin {model_name}"
        models.add_argument(f"--{kind}", dest="kind", action="store_const", const=kind, help=flood)
    arguments = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    thin, shape, make = THIN_MODELS[arguments.kind or "dense"]
    report.print_setting({"Model": MODEL if arguments.real else thin})
    with tempfile.TemporaryDirectory() as name:
        model = locate(MODEL, None) if arguments.real else save_thin_model(Path(name, "model"), shape)
        return 0 if run(model, Path(name), make, 0.12 if arguments.real else 1, arguments.only) else 1


if __name__ == "__main__":
    raise SystemExit(main())
